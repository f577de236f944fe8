//! Keeps a cache in step with the API server.

use std::time::Duration;

use drover_core::text::error_chain;
use futures::StreamExt;
use kube::{
    Api,
    runtime::watcher::{self, Event},
};
use tokio::{sync::oneshot, time::Instant};
use tracing::{debug, info, warn};

use super::{Cache, Decoded, View};
use crate::{
    Error,
    backoff::Backoff,
    error::{from_watcher, status_code},
};

/// Short, because nothing is noticed until the watch is back.
const RETRY: Backoff = Backoff {
    first: Duration::from_millis(100),
    longest: Duration::from_secs(5),
};
/// Long, because an optional kind may never be installed.
const RETRY_MISSING: Backoff = Backoff {
    first: Duration::from_secs(1),
    longest: Duration::from_secs(30),
};
/// The API server gives up on a list after a minute; a connection that has died does not.
const PAGE_TIMEOUT: Duration = Duration::from_secs(70);
/// A watch that comes back with nothing to report is silent, so only time tells two outages apart.
const OUTAGE_GAP: Duration = Duration::from_secs(90);
/// A refusal this soon after the first list is the answer to the first watch.
const FIRST_WATCH: Duration = Duration::from_secs(5);

impl<V: View> Cache<V> {
    /// Watches for ever, and signals `synced` after the first list. Returns only if its first
    /// requests show that the controller is not set up to work.
    pub(crate) async fn run(
        self,
        namespace: Option<String>,
        crds: &'static str,
        synced: oneshot::Sender<()>,
    ) -> Error {
        let client = self.0.client.clone();
        let api: Api<Decoded<V>> = match self.0.watch.namespace.as_ref().or(namespace.as_ref()) {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        };
        let mut config = watcher::Config::default().labels_from(&self.0.watch.selector);
        config.field_selector.clone_from(&self.0.watch.fields);
        let resource = format!("{}.{}", V::plural(&()), V::group(&()))
            .trim_end_matches('.')
            .to_owned();
        let start = || watcher::watcher(api.clone(), config.clone()).boxed();

        let (mut events, mut synced, mut outage) = (start(), Some(synced), Outage::default());
        // While a list is under way: the lock that holds back requests, and the objects so far.
        let mut listing = None;
        let mut first_listed: Option<Instant> = None;
        loop {
            let next = match listing {
                Some(_) => tokio::time::timeout(PAGE_TIMEOUT, events.next())
                    .await
                    .ok()
                    .flatten(),
                None => events.next().await,
            };
            match next {
                // The stream is lazy: it sends the list only when it is polled again.
                Some(Ok(Event::Init)) => {
                    drop(listing.take());
                    listing = Some((self.0.relist.write().await, Vec::new()));
                    continue;
                }
                Some(Ok(Event::InitApply(object))) => {
                    listing
                        .iter_mut()
                        .for_each(|(_, objects)| objects.push(object.clone()));
                    continue;
                }
                Some(Ok(Event::InitDone)) => {
                    if let Some((_lock, objects)) = listing.take() {
                        self.change(|store| store.relisted(objects));
                    }
                    first_listed.get_or_insert_with(Instant::now);
                    synced.take().map(|synced| synced.send(()));
                }
                Some(Ok(Event::Apply(object))) => self.change(|store| store.watch_applied(object)),
                Some(Ok(Event::Delete(object))) => {
                    self.change(|store| store.watch_deleted(&object))
                }
                Some(Err(error)) => {
                    listing = None;
                    let error = from_watcher(error);
                    let starting = synced.is_some()
                        || first_listed.is_some_and(|at| at.elapsed() < FIRST_WATCH);
                    match status_code(&error) {
                        Some(404) if self.0.watch.optional => {
                            synced.take().map(|synced| synced.send(()));
                        }
                        Some(404) if synced.is_some() => {
                            return Error::MissingCrd {
                                name: resource,
                                directory: crds,
                            };
                        }
                        Some(401 | 403) if starting => {
                            return Error::refused(format!("watch {resource}"), error);
                        }
                        _ => {}
                    }
                    let awaited = self.0.watch.optional
                        && first_listed.is_none()
                        && status_code(&error) == Some(404);
                    outage.wait(&resource, &error, awaited).await;
                    continue;
                }
                None => {
                    warn!(resource, "the list did not finish; starting over");
                    (listing, events) = (None, start());
                    continue;
                }
            }
            outage.end(&resource);
        }
    }
}

/// A run of failures of one watch. It is logged when it begins and when it ends.
#[derive(Default)]
struct Outage {
    failures: u32,
    reported: bool,
    latest: Option<Instant>,
}

impl Outage {
    /// `awaited` is for an optional kind that has not been installed yet.
    async fn wait(&mut self, resource: &str, error: &kube::Error, awaited: bool) {
        if self
            .latest
            .is_some_and(|latest| latest.elapsed() > OUTAGE_GAP)
        {
            *self = Self::default();
        }
        let (code, error) = (status_code(error), error_chain(error));
        // The API server asks for a new list with 410, and for a moment with 429 while it fills its cache.
        let is_routine = code == Some(410) || (code == Some(429) && self.failures < 4);
        // A missing kind is told at the second try, since the lack of another may end the process first.
        let report = !(self.reported || is_routine || (awaited && self.failures == 0));
        match (report, awaited) {
            (false, _) => debug!(resource, error, "the watch failed; retrying"),
            (true, true) => info!(resource, "the kind is not installed; watching for it"),
            (true, false) => warn!(resource, error, "the watch failed; retrying"),
        }
        let delay = if awaited { RETRY_MISSING } else { RETRY }.delay(self.failures);
        *self = Self {
            failures: self.failures + 1,
            reported: self.reported || report,
            latest: Some(Instant::now()),
        };
        tokio::time::sleep(delay).await;
    }

    fn end(&mut self, resource: &str) {
        if std::mem::take(self).reported {
            info!(resource, "the watch is working");
        }
    }
}
