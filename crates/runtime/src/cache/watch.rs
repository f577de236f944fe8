//! Lists and watches a kind, to keep its cache up to date.
//!
//! kube's `watcher` is not used, because it hides the `resourceVersion` of a list, which the store needs,
//! and restarts a silent watch without telling its caller.

use std::{pin::pin, time::Duration};

use drover_core::text::error_chain;
use futures::TryStreamExt;
use kube::{
    Api, ResourceExt,
    api::{ListParams, WatchEvent, WatchParams},
};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};
use tracing::{debug, info, warn};

use super::{Cache, Decoded, View};
use crate::{
    Error,
    backoff::Backoff,
    error::{retry_after, status_code},
};

/// The delays are short, because the controller sees no changes until the watch is back.
const RETRY: Backoff = Backoff {
    first: Duration::from_millis(100),
    longest: Duration::from_secs(5),
};
/// The delays are long, because an optional CRD may never be installed.
const RETRY_MISSING: Backoff = Backoff {
    first: Duration::from_secs(1),
    longest: Duration::from_secs(30),
};
const PAGE_SIZE: u32 = 500;
/// The API server ends each watch after this time. A watch that stays silent for longer has been dropped.
const WATCH_SECONDS: u32 = 30;
const SILENCE_TIMEOUT: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);
/// A 401 or 403 this soon after the first list means that the permission to watch is missing.
const STARTUP_PERIOD: Duration = Duration::from_secs(5);

struct Reflector<V: View> {
    cache: Cache<V>,
    api: Api<Decoded<V>>,
    /// The name of the resource, such as `jobs.batch`.
    resource: String,
    /// The version from which to watch. It is `None` if a list is needed.
    version: Option<String>,
    /// How many requests have failed in a row.
    failures: u32,
    is_failure_logged: bool,
}

impl<V: View> Cache<V> {
    /// Watches for ever, and signals `synced` after the first list. Returns only if the first requests show
    /// that a CRD or a permission is missing.
    pub(crate) async fn run(
        self,
        namespace: Option<String>,
        crds: &'static str,
        synced: oneshot::Sender<()>,
    ) -> Error {
        let is_optional = self.0.watch.is_optional;
        let mut reflector = Reflector {
            api: self.api(self.0.watch.namespace.as_deref().or(namespace.as_deref())),
            resource: format!("{}.{}", V::plural(&()), V::group(&()))
                .trim_end_matches('.')
                .to_owned(),
            cache: self,
            version: None,
            failures: 0,
            is_failure_logged: false,
        };
        let (mut synced, mut first_listed) = (Some(synced), None);
        loop {
            let result = match reflector.version.clone() {
                None => reflector.list().await,
                Some(version) => reflector.watch(&version).await,
            };
            let Err(error) = result else {
                first_listed.get_or_insert_with(Instant::now);
                synced.take().map(|synced| synced.send(()));
                continue;
            };
            let is_starting =
                synced.is_some() || first_listed.is_some_and(|at| at.elapsed() < STARTUP_PERIOD);
            match status_code(&error) {
                Some(404) if is_optional && first_listed.is_none() => {
                    synced.take().map(|synced| synced.send(()));
                    reflector.wait_for_crd().await;
                }
                Some(404) if synced.is_some() => {
                    return Error::MissingCrd {
                        name: reflector.resource,
                        directory: crds,
                    };
                }
                Some(401 | 403) if is_starting => {
                    return Error::refused(format!("watch {}", reflector.resource), error);
                }
                _ => reflector.back_off(&error).await,
            }
        }
    }
}

impl<V: View> Reflector<V> {
    async fn list(&mut self) -> kube::Result<()> {
        let watch = &self.cache.0.watch;
        let mut params = ListParams::default()
            .labels_from(&watch.selector)
            .limit(PAGE_SIZE);
        params.field_selector.clone_from(&watch.fields);
        self.cache.0.store.write().begin_list();
        let mut objects = Vec::new();
        let version = loop {
            let page = self.api.list(&params).await?;
            objects.extend(page.items);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                break page.metadata.resource_version.unwrap_or_default();
            }
        };
        self.cache
            .change(|store| store.listed(objects, version.parse().unwrap_or(0)));
        self.version = Some(version);
        self.succeeded();
        Ok(())
    }

    /// Makes one watch request, and returns when it ends or goes silent.
    async fn watch(&mut self, version: &str) -> kube::Result<()> {
        let (api, watch) = (self.api.clone(), &self.cache.0.watch);
        let mut params = WatchParams::default()
            .labels(&watch.selector.to_string())
            .timeout(WATCH_SECONDS);
        params.field_selector.clone_from(&watch.fields);
        let started = Instant::now();
        let Ok(events) = timeout(SILENCE_TIMEOUT, api.watch(&params, version)).await else {
            return self.log_silence();
        };
        let mut events = pin!(events?);
        loop {
            let Ok(event) = timeout(SILENCE_TIMEOUT, events.try_next()).await else {
                return self.log_silence();
            };
            match event? {
                Some(WatchEvent::Added(object) | WatchEvent::Modified(object)) => {
                    self.version = object.resource_version();
                    self.cache.change(|store| store.watch_applied(object));
                }
                Some(WatchEvent::Deleted(object)) => {
                    self.version = object.resource_version();
                    self.cache.change(|store| store.watch_deleted(&object));
                }
                Some(WatchEvent::Bookmark(bookmark)) => {
                    self.version = Some(bookmark.metadata.resource_version)
                }
                Some(WatchEvent::Error(status)) => return Err(kube::Error::Api(status)),
                None => break,
            }
            self.succeeded();
        }
        // A server that ends each watch at once must not cause a busy loop.
        sleep(RETRY.first.saturating_sub(started.elapsed())).await;
        Ok(())
    }

    fn log_silence(&self) -> kube::Result<()> {
        warn!(
            resource = self.resource,
            "the watch has gone silent; restarting it"
        );
        Ok(())
    }

    async fn wait_for_crd(&mut self) {
        // The message waits for the second attempt. If a required CRD is missing too, the process
        // ends before then, and logs only that error.
        if self.failures > 0 && !std::mem::replace(&mut self.is_failure_logged, true) {
            info!(
                resource = self.resource,
                "the kind is not installed; watching for it"
            );
        }
        self.sleep(RETRY_MISSING.delay(self.failures)).await;
    }

    async fn back_off(&mut self, error: &kube::Error) {
        let code = status_code(error);
        if code == Some(410) {
            self.version = None;
        }
        // The API server asks for a new list with 410, and answers 429 for a moment while it fills its cache.
        let is_routine = code == Some(410) || (code == Some(429) && self.failures < 4);
        let (resource, message) = (&self.resource, error_chain(error));
        if is_routine || std::mem::replace(&mut self.is_failure_logged, true) {
            debug!(resource, error = message, "the watch failed; retrying");
        } else {
            warn!(resource, error = message, "the watch failed; retrying");
        }
        self.sleep(
            RETRY
                .delay(self.failures)
                .max(retry_after(error).unwrap_or_default()),
        )
        .await;
    }

    async fn sleep(&mut self, delay: Duration) {
        self.failures = self.failures.saturating_add(1);
        sleep(delay).await;
    }

    fn succeeded(&mut self) {
        self.failures = 0;
        if std::mem::take(&mut self.is_failure_logged) {
            info!(resource = self.resource, "the watch is working");
        }
    }
}
