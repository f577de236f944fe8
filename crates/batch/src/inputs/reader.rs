//! Answers a batch's queries in the background, and wakes it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use drover_core::{conditions::Cause, meta::MetaExt, text::error_chain};
use drover_runtime::{Key, Queue, with_timeout};
use kube::{
    Client,
    api::{GetParams, ListParams},
    core::Request,
};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::{Answer, Found, Kind, Query};
use crate::api::{BATCH_LABEL, RadixBatch};

/// How long an answer serves, and so how often a batch that waits for something looks again.
pub(crate) const FRESHNESS: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(35);
/// A payload Secret may be a megabyte.
const READS_AT_ONCE: usize = 8;

/// The UID and the generation of the batch that asked. An edit may be the sign of a new input.
type Version = (String, Option<i64>);
type Reading = Result<Arc<[Found]>, Cause>;

#[derive(Default)]
struct Entry {
    last: Option<(Reading, Instant)>,
    asked_by: Version,
    is_reading: bool,
}

#[derive(Clone)]
pub(crate) struct Reader {
    client: Client,
    entries: Arc<Mutex<HashMap<Key, HashMap<Query, Entry>>>>,
    reads: Arc<Semaphore>,
    queue: Arc<OnceLock<Queue<RadixBatch>>>,
}

fn version(batch: &RadixBatch) -> Version {
    (batch.uid_str().to_owned(), batch.metadata.generation)
}

impl Entry {
    fn answer(&self, asker: &Version) -> Option<Answer> {
        let (found, at) = self.last.as_ref()?;
        Some(Answer {
            found: found.clone(),
            is_fresh: !self.is_reading && self.asked_by == *asker && at.elapsed() < FRESHNESS,
        })
    }
}

impl Reader {
    pub(crate) fn new(client: Client) -> Self {
        Self {
            client,
            entries: Arc::default(),
            reads: Arc::new(Semaphore::new(READS_AT_ONCE)),
            queue: Arc::default(),
        }
    }

    pub(crate) fn report_to(&self, queue: Queue<RadixBatch>) {
        self.queue.get_or_init(|| queue);
    }

    pub(crate) fn answers(&self, batch: &RadixBatch) -> HashMap<Query, Answer> {
        let (entries, asker) = (self.entries.lock(), version(batch));
        let entries = entries.get(&Key::of(batch)).into_iter().flatten();
        entries
            .filter_map(|(query, entry)| Some((query.clone(), entry.answer(&asker)?)))
            .collect()
    }

    pub(crate) fn ask(&self, batch: &RadixBatch, queries: &BTreeSet<Query>) {
        let (mut entries, key, asker) = (self.entries.lock(), Key::of(batch), version(batch));
        for query in queries {
            let entry = entries
                .entry(key.clone())
                .or_default()
                .entry(query.clone())
                .or_default();
            if !entry.is_reading && entry.answer(&asker).is_none_or(|answer| !answer.is_fresh) {
                (entry.is_reading, entry.asked_by) = (true, asker.clone());
                tokio::spawn(self.clone().answer(key.clone(), query.clone()));
            }
        }
    }

    pub(crate) fn forget(&self, batch: &Key) {
        self.entries.lock().remove(batch);
    }

    async fn answer(self, batch: Key, query: Query) {
        let found = match self.read(batch.namespace(), &query).await {
            Ok(found) => Ok(found.into()),
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(Arc::default()),
            // It gives only an optional label, and a controller that is confined to a namespace may not read it.
            Err(kube::Error::Api(status))
                if status.code == 403
                    && matches!(query, Query::Named(Kind::RadixRegistration, _)) =>
            {
                Ok(Arc::default())
            }
            Err(error) => {
                let action = match &query {
                    Query::Named(kind, name) => format!("read the {kind:?} {name}"),
                    Query::OfComponent(kind, name) => {
                        format!("look for a {kind:?} of component {name}")
                    }
                    Query::PodsOfJob(_) => "list the pods of its Job".to_owned(),
                };
                Err(Cause::new(
                    "FailedRead",
                    format!("cannot {action}: {}", error_chain(&error)),
                ))
            }
        };
        if let Some(entry) = self
            .entries
            .lock()
            .get_mut(&batch)
            .and_then(|entries| entries.get_mut(&query))
        {
            (entry.last, entry.is_reading) = (Some((found, Instant::now())), false);
        }
        self.queue.get().inspect(|queue| queue.wake(batch));
    }

    async fn read(&self, namespace: &str, query: &Query) -> kube::Result<Vec<Found>> {
        #[derive(Deserialize)]
        struct List {
            items: Option<Vec<Found>>,
        }
        let _turn = self.reads.acquire().await;
        let request = match query {
            Query::Named(kind, name) => {
                collection(*kind, namespace).get(name, &GetParams::default())
            }
            Query::OfComponent(kind, component) => {
                let (all, selector) = (
                    collection(*kind, namespace),
                    ListParams::default().labels(&format!("radix-component={component}")),
                );
                if *kind == Kind::SecretProviderClass {
                    all.list(&selector)
                } else {
                    all.list_metadata(&selector)
                }
            }
            Query::PodsOfJob(uid) => {
                let selector = format!("{BATCH_LABEL},batch.kubernetes.io/controller-uid={uid}");
                collection(Kind::Pod, namespace)
                    .list_metadata(&ListParams::default().labels(&selector))
            }
        };
        let reply = with_timeout(
            TIMEOUT,
            self.client
                .request_text(request.map_err(kube::Error::BuildRequest)?),
        )
        .await?;
        let found = match query {
            Query::Named(..) => serde_json::from_str(&reply).map(|one| vec![one]),
            Query::OfComponent(..) | Query::PodsOfJob(_) => {
                serde_json::from_str(&reply).map(|list: List| list.items.unwrap_or_default())
            }
        };
        found.map_err(kube::Error::SerdeError)
    }
}

fn collection(kind: Kind, namespace: &str) -> Request {
    let (api, plural) = match kind {
        Kind::RadixRegistration => {
            return Request::new("/apis/radix.equinor.com/v1/radixregistrations");
        }
        Kind::ConfigMap => ("api", "configmaps"),
        Kind::Deployment => ("apis/apps", "deployments"),
        Kind::PersistentVolumeClaim => ("api", "persistentvolumeclaims"),
        Kind::Pod => ("api", "pods"),
        Kind::Secret => ("api", "secrets"),
        Kind::SecretProviderClass => ("apis/secrets-store.csi.x-k8s.io", "secretproviderclasses"),
    };
    Request::new(format!("/{api}/v1/namespaces/{namespace}/{plural}"))
}
