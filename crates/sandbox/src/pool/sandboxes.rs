//! What a pool needs to know of its sandboxes. It is worked out once for each version of a sandbox, because each
//! reconcile of a pool looks at all of them.

use std::{collections::HashMap, sync::Arc};

use drover_api::sandbox::BatchSandbox;
use drover_core::meta::MetaExt;
use drover_runtime::Cache;
use kube::ResourceExt;
use parking_lot::Mutex;

use crate::model::{allocation::Allocation, state::StateAnnotation};

/// A sandbox with its parsed annotations.
pub(super) struct PoolSandbox {
    pub(super) sandbox: Arc<BatchSandbox>,
    /// This is `None` if the annotations cannot be read.
    pub(super) allocation: Option<Allocation>,
    pub(super) stored_state: StateAnnotation,
    /// The first index at which the allocation lists each pod, by the name of the pod.
    pub(super) indexes: HashMap<String, usize>,
    /// The `resourceVersion` at which the sandbox was first seen. Creation times are whole seconds, so these versions
    /// order the sandboxes that were created in one second.
    first_version: u64,
}

impl PoolSandbox {
    pub(super) fn new(sandbox: Arc<BatchSandbox>) -> Self {
        let (allocation, stored_state) = Allocation::of(&sandbox);
        let listed = allocation.as_ref().map_or(&[][..], |lists| &lists.pods);
        let indexes = listed.iter().cloned().zip(0..listed.len());
        Self {
            first_version: sandbox
                .resource_version()
                .and_then(|it| it.parse().ok())
                .unwrap_or(0),
            indexes: indexes.rev().collect(),
            allocation: allocation.ok(),
            stored_state,
            sandbox,
        }
    }
}

/// The sandboxes that use a pool, by their UID.
#[derive(Clone, Default)]
pub(super) struct PoolSandboxes(Arc<Mutex<HashMap<String, Arc<PoolSandbox>>>>);

impl PoolSandboxes {
    pub(super) fn track(sandboxes: &Cache<BatchSandbox>) -> Self {
        let tracked = Self::default();
        let all = tracked.0.clone();
        sandboxes.on_change(move |old, new| {
            let mut all = all.lock();
            let earlier = old.and_then(|old| all.remove(old.uid_str()));
            if let Some(new) = new.filter(|sandbox| sandbox.is_pooled()) {
                let mut parsed = PoolSandbox::new(new.clone());
                if let Some(earlier) = earlier.filter(|it| it.sandbox.uid_str() == new.uid_str()) {
                    parsed.first_version = earlier.first_version;
                }
                all.insert(new.uid_str().to_owned(), Arc::new(parsed));
            }
        });
        tracked
    }

    /// Returns `sandboxes` from the oldest to the newest, which is the order in which a pool serves them.
    pub(super) fn oldest_first(&self, sandboxes: Vec<Arc<BatchSandbox>>) -> Vec<Arc<PoolSandbox>> {
        let all = self.0.lock();
        let parsed = |sandbox: Arc<BatchSandbox>| match all.get(sandbox.uid_str()) {
            Some(parsed) => parsed.clone(),
            None => Arc::new(PoolSandbox::new(sandbox)),
        };
        let mut sandboxes = Vec::from_iter(sandboxes.into_iter().map(parsed));
        sandboxes.sort_by_cached_key(|it| (it.sandbox.creation_timestamp(), it.first_version));
        sandboxes
    }
}
