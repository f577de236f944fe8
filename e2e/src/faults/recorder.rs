//! Records every stored version of a namespace's objects, straight from the API server.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::task::JoinSet;

use crate::{Json, TestEnv, kinds::Kind, poll};

/// The objects of a namespace at one moment.
#[derive(Clone, Debug, Default)]
pub struct NamespaceState(BTreeMap<(Kind, String), Arc<Value>>);

impl NamespaceState {
    /// Returns the objects of `kind`, in order of name.
    pub fn all(&self, kind: Kind) -> Vec<&Value> {
        self.0
            .iter()
            .filter(|((of, _), _)| *of == kind)
            .map(|(_, object)| &**object)
            .collect()
    }

    /// Returns the objects of `kind` that are not terminating.
    pub fn live(&self, kind: Kind) -> Vec<&Value> {
        self.all(kind)
            .into_iter()
            .filter(|object| !object.is_terminating())
            .collect()
    }

    /// Returns the object of this kind and name.
    pub fn get(&self, kind: Kind, name: &str) -> Option<&Value> {
        self.0.get(&(kind, name.to_owned())).map(|object| &**object)
    }

    /// Applies `change`, and returns the version that it replaces.
    pub(super) fn apply(&mut self, change: &Change) -> Option<Arc<Value>> {
        let key = (change.kind, change.object.name().to_owned());
        if change.removed {
            self.0.remove(&key)
        } else {
            self.0.insert(key, change.object.clone())
        }
    }
}

/// One stored version, or the removal of an object.
#[derive(Clone)]
pub(super) struct Change {
    pub(super) kind: Kind,
    pub(super) object: Arc<Value>,
    pub(super) removed: bool,
}

pub(super) fn version(object: &Value) -> u64 {
    object
        .text("/metadata/resourceVersion")
        .parse()
        .unwrap_or(0)
}

struct Recording {
    namespace: NamespaceState,
    changes: Vec<Change>,
    last_change: Instant,
}

/// Records changes until it is dropped.
pub struct Recorder {
    env: TestEnv,
    kinds: Vec<Kind>,
    recording: Arc<Mutex<Recording>>,
    _watches: JoinSet<()>,
}

impl Recorder {
    /// Starts to record `kinds`. An object that exists already is recorded as if it had just been created.
    pub async fn start(env: &TestEnv, kinds: Vec<Kind>) -> Result<Self> {
        let recording = Arc::new(Mutex::new(Recording {
            namespace: NamespaceState::default(),
            changes: Vec::new(),
            last_change: Instant::now(),
        }));
        let mut watches = JoinSet::new();
        for &kind in &kinds {
            let (mut history, recording) = (env.api(kind).history().await?, recording.clone());
            watches.spawn(async move {
                let mut changes: Vec<_> =
                    history.latest().into_iter().map(|it| (it, false)).collect();
                loop {
                    for (object, removed) in changes {
                        let change = Change {
                            kind,
                            object: Arc::new(object),
                            removed,
                        };
                        let mut recording = recording.lock();
                        recording.namespace.apply(&change);
                        recording.changes.push(change);
                        recording.last_change = Instant::now();
                    }
                    changes = history.next_changes().await;
                }
            });
        }
        Ok(Self {
            env: env.clone(),
            kinds,
            recording,
            _watches: watches,
        })
    }

    /// Returns the latest state. Each kind has its own watch, so one kind may lag behind another.
    pub fn namespace(&self) -> NamespaceState {
        self.recording.lock().namespace.clone()
    }

    /// Returns how many changes have been recorded.
    pub(super) fn length(&self) -> usize {
        self.recording.lock().changes.len()
    }

    /// Returns the time since the last change.
    pub(super) fn since_last_change(&self) -> Duration {
        self.recording.lock().last_change.elapsed()
    }

    /// Waits until a version of the object called `name` that passes `test` has been recorded.
    pub(super) async fn until_seen(
        &self,
        kind: Kind,
        name: &str,
        test: impl Fn(&Change) -> bool + Sync,
    ) -> Result<()> {
        let is_match =
            |change: &Change| change.kind == kind && change.object.name() == name && test(change);
        poll("an edit to be recorded", || async {
            Ok(self
                .recording
                .lock()
                .changes
                .iter()
                .any(is_match)
                .then_some(()))
        })
        .await
    }

    /// Returns all changes so far, in the order in which they were stored. All kinds share one
    /// etcd, so their resource versions are comparable.
    pub(super) async fn changes(&self) -> Result<Vec<Change>> {
        for &kind in &self.kinds {
            let has_caught_up = || async {
                let stored = self.env.api(kind).all().await?;
                Ok(stored
                    .iter()
                    .map(version)
                    .eq(self.namespace().all(kind).into_iter().map(version))
                    .then_some(()))
            };
            poll("the recording to catch up", has_caught_up).await?;
        }
        let mut changes = self.recording.lock().changes.clone();
        changes.sort_by_key(|change| version(&change.object));
        Ok(changes)
    }
}
