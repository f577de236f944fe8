//! The order in which sandboxes were created, which is the order in which a pool serves them.

use std::{collections::HashMap, sync::Arc};

use drover_api::sandbox::BatchSandbox;
use drover_core::meta::MetaExt;
use drover_runtime::Cache;
use parking_lot::Mutex;

/// The `resourceVersion` at which each pooled sandbox was first seen, by its UID. Creation times
/// are whole seconds, so this orders the sandboxes of one second.
#[derive(Clone, Default)]
pub(super) struct Arrivals(Arc<Mutex<HashMap<String, u64>>>);

impl Arrivals {
    pub(super) fn track(sandboxes: &Cache<BatchSandbox>) -> Self {
        let arrivals = Self::default();
        let versions = arrivals.0.clone();
        sandboxes.on_change(move |old, new| {
            let mut versions = versions.lock();
            let first_seen = old.and_then(|old| versions.remove_entry(old.uid_str()));
            if let Some(new) = new.filter(|sandbox| sandbox.is_pooled()) {
                let (uid, version) = first_seen
                    .filter(|(uid, _)| uid == new.uid_str())
                    .unwrap_or_else(|| (new.uid_str().to_owned(), resource_version(new)));
                versions.insert(uid, version);
            }
        });
        arrivals
    }

    pub(super) fn oldest_first(
        &self,
        mut sandboxes: Vec<Arc<BatchSandbox>>,
    ) -> Vec<Arc<BatchSandbox>> {
        let versions = self.0.lock();
        sandboxes.sort_by_cached_key(|sandbox| {
            (
                sandbox.metadata.creation_timestamp.clone(),
                versions.get(sandbox.uid_str()).copied(),
            )
        });
        sandboxes
    }
}

fn resource_version(sandbox: &BatchSandbox) -> u64 {
    sandbox
        .metadata
        .resource_version
        .as_deref()
        .and_then(|version| version.parse().ok())
        .unwrap_or(0)
}
