//! The order in which sandboxes were created, which is the order in which a pool serves them.

use std::{collections::HashMap, sync::Arc};

use drover_api::sandbox::BatchSandbox;
use drover_core::meta::MetaExt;
use drover_runtime::Cache;
use kube::ResourceExt;
use parking_lot::Mutex;

/// The `resourceVersion` at which each sandbox that uses a pool was first seen, by its UID.
/// Creation times are whole seconds, so these versions order the sandboxes that were created in one
/// second.
#[derive(Clone, Default)]
pub(super) struct CreationOrder(Arc<Mutex<HashMap<String, u64>>>);

impl CreationOrder {
    pub(super) fn track(sandboxes: &Cache<BatchSandbox>) -> Self {
        let order = Self::default();
        let versions = order.0.clone();
        sandboxes.on_change(move |old, new| {
            let mut versions = versions.lock();
            let first_seen = old.and_then(|old| versions.remove_entry(old.uid_str()));
            if let Some(new) = new.filter(|sandbox| sandbox.is_pooled()) {
                let current = || new.resource_version()?.parse().ok();
                let (uid, version) = match first_seen {
                    Some((uid, version)) if uid == new.uid_str() => (uid, version),
                    _ => (new.uid_str().to_owned(), current().unwrap_or(0)),
                };
                versions.insert(uid, version);
            }
        });
        order
    }

    /// Sorts `sandboxes` from the oldest to the newest.
    pub(super) fn sort(&self, sandboxes: &mut [Arc<BatchSandbox>]) {
        let versions = self.0.lock();
        sandboxes.sort_by_cached_key(|sandbox| {
            let first_version = versions.get(sandbox.uid_str()).copied();
            (sandbox.creation_timestamp(), first_version)
        });
    }
}
