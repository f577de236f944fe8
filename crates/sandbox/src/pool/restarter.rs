//! Runs restart commands in the background, so that a slow one holds up no grant.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock},
    time::Duration,
};

use drover_core::text::error_chain;
use drover_runtime::{Key, Queue};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::AttachParams};
use parking_lot::Mutex;
use tracing::{Instrument, warn};

use crate::api::Pool;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub(super) struct Attempt {
    pub(super) pod: String,
    pub(super) uid: String,
    /// The UID of the pod's last holder, and the attempt's number.
    pub(super) id: (String, u32),
    pub(super) containers: Vec<String>,
    pub(super) command: Vec<String>,
}

struct Made {
    id: (String, u32),
    is_running: bool,
}

#[derive(Clone)]
pub(super) struct Restarter {
    client: Client,
    /// For each pool, the latest attempt on each pod, by its UID.
    made: Arc<Mutex<HashMap<Key, HashMap<String, Made>>>>,
    queue: Arc<OnceLock<Queue<Pool>>>,
}

impl Restarter {
    pub(super) fn new(client: Client) -> Self {
        Self {
            client,
            made: Arc::default(),
            queue: Arc::default(),
        }
    }

    pub(super) fn report_to(&self, queue: Queue<Pool>) {
        self.queue.get_or_init(|| queue);
    }

    /// The UIDs of the pods in which a command may be running. To free one would aim it at the next tenant.
    pub(super) fn busy(&self, pool: &Key) -> HashSet<String> {
        let made = self.made.lock();
        made.get(pool)
            .into_iter()
            .flatten()
            .filter(|(_, made)| made.is_running)
            .map(|(uid, _)| uid.clone())
            .collect()
    }

    /// Makes those of `attempts` that this process has not made yet.
    pub(super) fn direct(&self, pool: Key, attempts: Vec<Attempt>) {
        let mut all = self.made.lock();
        let mut made = all.remove(&pool).unwrap_or_default();
        let wanted: HashSet<_> = attempts.iter().map(|attempt| &attempt.uid).collect();
        made.retain(|uid, made| made.is_running || wanted.contains(uid));
        for attempt in attempts {
            if made
                .get(&attempt.uid)
                .is_none_or(|made| !made.is_running && made.id != attempt.id)
            {
                made.insert(
                    attempt.uid.clone(),
                    Made {
                        id: attempt.id.clone(),
                        is_running: true,
                    },
                );
                tokio::spawn(self.clone().make(pool.clone(), attempt).in_current_span());
            }
        }
        if !made.is_empty() {
            all.insert(pool, made);
        }
    }

    async fn make(self, pool: Key, attempt: Attempt) {
        let pods = Api::<Pod>::namespaced(self.client.clone(), pool.namespace());
        let run = async |container: &String| {
            let exec = tokio::time::timeout(TIMEOUT, exec(&pods, &attempt, container)).await;
            // Whether the container restarts is what counts, and the next attempt follows if it does not.
            if let Err(error) = exec.unwrap_or_else(|_| Err(format!("no answer in {TIMEOUT:?}"))) {
                warn!(
                    pod = attempt.pod,
                    container, error, "the restart command failed"
                );
            }
        };
        join_all(attempt.containers.iter().map(run)).await;
        if let Some(made) = self
            .made
            .lock()
            .get_mut(&pool)
            .and_then(|made| made.get_mut(&attempt.uid))
        {
            made.is_running = false;
        }
        self.queue.get().inspect(|queue| queue.wake(pool));
    }
}

async fn exec(pods: &Api<Pod>, attempt: &Attempt, container: &str) -> Result<(), String> {
    // The API server insists on one stream.
    let params = AttachParams::default().container(container).stdout(false);
    let mut process = pods
        .exec(&attempt.pod, &attempt.command, &params)
        .await
        .map_err(|error| error_chain(&error))?;
    if let Some(mut stderr) = process.stderr() {
        let _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
    }
    let Some(status) = process.take_status() else {
        return Ok(());
    };
    let failure = status
        .await
        .filter(|status| status.status.as_deref() == Some("Failure"));
    failure.map_or(Ok(()), |status| Err(status.message.unwrap_or_default()))
}
