//! The status that a controller asks the runtime to store.

use drover_core::status::{self, StatusWriter, Summarize, Summary};
use futures::{FutureExt, future::BoxFuture};
use kube::core::object::HasStatus;
use serde::Serialize;

use crate::{Cache, View};

/// The status to store for an object of kind `K`, and how soon.
///
/// The runtime sends nothing if the stored status would not change. It compares only the fields that the
/// installed CRD keeps, so a field that another project's CRD prunes never causes a write.
#[must_use]
pub struct StatusUpdate<K> {
    pub(crate) status: Option<LazyStatus<K>>,
    /// Whether the status is costly to complete.
    pub(crate) is_costly: bool,
    /// The summary of a status that may be debounced, and the function that takes the stored one.
    pub(crate) debounce: Option<(Summary, StoredSummary<K>)>,
    pub(crate) ignored_field: Option<&'static str>,
}

type LazyStatus<K> = Box<dyn FnOnce() -> Box<dyn NewStatus<K>> + Send>;
type StoredSummary<K> = fn(&K) -> Option<Summary>;

impl<K> StatusUpdate<K> {
    /// Leaves the stored status as it is.
    pub fn skip() -> Self {
        Self {
            status: None,
            is_costly: false,
            debounce: None,
            ignored_field: None,
        }
    }

    /// Stores a change of the top-level field `name`, such as a timestamp, only along with another change.
    pub fn ignoring_field(self, name: &'static str) -> Self {
        Self {
            ignored_field: Some(name),
            ..self
        }
    }
}

impl<K: View + HasStatus<Status: Clone + PartialEq + Serialize + Send + Sync>> StatusUpdate<K> {
    /// Stores `status` at once if its `phase`, its `observedGeneration` or the status of a condition has
    /// changed. Other changes, such as counters and messages, are debounced.
    pub fn debounced(status: K::Status) -> Self
    where
        K::Status: Summarize,
    {
        Self {
            debounce: Some((status.summary(), |object| {
                object.status().map(Summarize::summary)
            })),
            ..Self::immediate(status)
        }
    }

    /// Like [`debounced`](Self::debounced), for a status with a part that takes time for each child. `complete` adds
    /// that part, and is not called while a write is being debounced.
    pub fn debounced_with(
        mut status: K::Status,
        complete: impl FnOnce(&mut K::Status) + Send + 'static,
    ) -> Self
    where
        K::Status: Summarize,
    {
        let debounced = Self::debounced(status.clone());
        let completed = move || {
            complete(&mut status);
            Box::new(Typed(status)) as _
        };
        Self {
            status: Some(Box::new(completed)),
            is_costly: true,
            ..debounced
        }
    }

    /// Stores any change in `status` at once. Use it when a later step waits for the stored status.
    pub fn immediate(status: K::Status) -> Self {
        Self {
            status: Some(Box::new(|| Box::new(Typed(status)))),
            ..Self::skip()
        }
    }
}

/// Erases the type of a status, so that a kind without a status can have a controller too.
pub(crate) trait NewStatus<K>: Send + Sync {
    fn is_stored_in(&self, object: &K) -> bool;

    /// The JSON of the stored status and of the new one.
    fn old_and_new(&self, object: &K) -> serde_json::Result<[String; 2]>;

    fn write<'a>(
        &'a self,
        cache: &'a Cache<K>,
        writer: &'a StatusWriter,
        object: &'a K,
    ) -> BoxFuture<'a, Result<(), status::Error>>;
}

struct Typed<S>(S);

impl<K, S> NewStatus<K> for Typed<S>
where
    K: View + HasStatus<Status = S>,
    S: Clone + PartialEq + Serialize + Send + Sync,
{
    fn is_stored_in(&self, object: &K) -> bool {
        object.status() == Some(&self.0)
    }

    fn old_and_new(&self, object: &K) -> serde_json::Result<[String; 2]> {
        Ok([
            serde_json::to_string(&object.status())?,
            serde_json::to_string(&self.0)?,
        ])
    }

    fn write<'a>(
        &'a self,
        cache: &'a Cache<K>,
        writer: &'a StatusWriter,
        object: &'a K,
    ) -> BoxFuture<'a, Result<(), status::Error>> {
        cache.store_status(writer, object, &self.0).boxed()
    }
}
