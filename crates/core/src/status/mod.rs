//! Stores a status without overwriting a concurrent change.

mod limits;
mod summary;

use std::{borrow::Cow, fmt::Debug, time::Duration};

use kube::{
    Api, Resource,
    api::{Patch, PatchParams},
    core::object::HasStatus,
};
use limits::SchemaLimits;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
pub use summary::{Summarize, Summary};

use crate::meta::MetaExt;

/// The number of attempts is the same as in client-go's `RetryOnConflict`. After that many
/// conflicts, it is better to reconcile the object again.
const MAX_ATTEMPTS: u32 = 5;
/// The first retry is immediate, and each later retry waits this much longer than the one before.
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// The reason why a status was not stored.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The object has no `resourceVersion` to use as the write's precondition.
    #[error("the object was not read from the API server")]
    NeverStored,
    /// The status does not serialize to JSON.
    #[error("cannot serialize the status")]
    Serialize(#[from] serde_json::Error),
    /// The object was deleted, and may have been recreated with another UID.
    #[error("the object no longer exists")]
    Gone,
    /// The fresh read after a conflict failed.
    #[error("cannot read the object again")]
    Read(#[source] kube::Error),
    /// The write failed, or the last attempt had a conflict.
    #[error("cannot write the status")]
    Write(#[source] kube::Error),
}

/// The result of a successful [`StatusWriter::update`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Stored<'a, K: Clone> {
    /// The newest version of the object that was seen.
    pub object: Cow<'a, K>,
    /// Whether a write was needed.
    pub written: bool,
}

/// Writes the statuses of one kind.
///
/// The writer learns from the API server's responses what the installed CRD does not store, so that
/// a controller can run on an older schema than its own. A pruned field never causes another write,
/// and a condition type or a phase that the schema refuses is left out. Use one writer for each
/// kind, because these limits differ between CRDs.
#[derive(Debug, Default)]
pub struct StatusWriter {
    limits: Mutex<SchemaLimits>,
}

impl StatusWriter {
    /// Whether the installed CRD is known to prune or refuse any part of a status.
    pub fn has_schema_limits(&self) -> bool {
        !self.limits.lock().is_empty()
    }

    /// Removes from the JSON of a status whatever the installed CRD is known not to store.
    pub fn prune(&self, status: &mut Value) {
        self.limits.lock().prune(status);
    }

    /// Stores the status that `edit` returns for `object`. Nothing is written if `edit` returns
    /// `None` or an unchanged status.
    ///
    /// The write has the object's `resourceVersion` as a precondition. After a conflict, the writer
    /// reads the object from the API server and calls `edit` again, so `edit` must derive its
    /// result from its argument. A field that the new status leaves out is cleared.
    ///
    /// ```no_run
    /// # use kube::{Api, CustomResource};
    /// # #[derive(Clone, CustomResource, Debug, schemars::JsonSchema, serde::Deserialize, serde::Serialize)]
    /// # #[kube(group = "example.com", version = "v1", kind = "Counter", status = "Count", namespaced)]
    /// # pub struct CounterSpec {}
    /// # #[derive(Clone, Debug, Default, schemars::JsonSchema, serde::Deserialize, serde::Serialize)]
    /// # pub struct Count { seen: i64 }
    /// # async fn example(api: Api<Counter>, counter: Counter) -> Result<(), drover_core::status::Error> {
    /// let writer = drover_core::status::StatusWriter::default();
    /// let add_one = |counter: &Counter| Some(Count { seen: counter.status.as_ref().map_or(0, |s| s.seen) + 1 });
    /// writer.update(&api, &counter, add_one).await?;
    /// # Ok(()) }
    /// ```
    pub async fn update<'a, K>(
        &self,
        api: &Api<K>,
        object: &'a K,
        mut edit: impl FnMut(&K) -> Option<K::Status>,
    ) -> Result<Stored<'a, K>, Error>
    where
        K: Resource + HasStatus<Status: Serialize> + Clone + Debug + DeserializeOwned,
    {
        let mut current = Cow::Borrowed(object);
        let mut attempt = 1;
        loop {
            let Some(wanted) = edit(&current) else {
                return Ok(Stored {
                    object: current,
                    written: false,
                });
            };
            let old = serde_json::to_value(current.status())?;
            let mut new = serde_json::to_value(wanted)?;
            {
                let limits = self.limits.lock();
                if !limits.differ(old.clone(), new.clone()) {
                    return Ok(Stored {
                        object: current,
                        written: false,
                    });
                }
                limits.drop_refused(&mut new);
            }
            let version = current
                .meta()
                .resource_version
                .as_ref()
                .ok_or(Error::NeverStored)?;
            let patch =
                json!({"metadata": {"resourceVersion": version}, "status": replacing(&old, &new)});
            let error = match api
                .patch_status(object.name(), &PatchParams::default(), &Patch::Merge(patch))
                .await
            {
                Ok(stored) => {
                    self.limits
                        .lock()
                        .learn_from_reply(&new, &serde_json::to_value(stored.status())?);
                    return Ok(Stored {
                        object: Cow::Owned(stored),
                        written: true,
                    });
                }
                Err(error) => error,
            };
            let kube::Error::Api(refusal) = &error else {
                return Err(Error::Write(error));
            };
            if refusal.is_conflict() && attempt < MAX_ATTEMPTS {
                tokio::time::sleep(RETRY_DELAY * (attempt - 1)).await;
                current = Cow::Owned(reread(api, object).await?);
            } else if refusal.is_not_found() {
                // A kind without a status subresource also gives a 404, so only a read can tell
                // whether the object is gone.
                reread(api, object).await?;
                return Err(Error::Write(error));
            } else if attempt >= MAX_ATTEMPTS
                || !self.limits.lock().learn_from_refusal(&new, refusal)
            {
                return Err(Error::Write(error));
            }
            attempt += 1;
        }
    }
}

/// Reads the object from the API server. Fails with [`Error::Gone`] if it was deleted or recreated.
async fn reread<K: Resource + Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    object: &K,
) -> Result<K, Error> {
    match api.get(object.name()).await {
        Ok(fresh) if fresh.uid_str() == object.uid_str() => Ok(fresh),
        Err(error) if !is_object_missing(&error) => Err(Error::Read(error)),
        _ => Err(Error::Gone),
    }
}

/// Whether `error` says that the object does not exist. A 404 that names no object says only that
/// its kind is not being served, which happens while an API server starts.
pub fn is_object_missing(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else {
        return false;
    };
    status.is_not_found()
        && status
            .details
            .as_ref()
            .is_some_and(|details| !details.name.is_empty())
}

/// Returns a JSON merge patch that turns `old` into `new`. The patch has every field of `new`, and
/// a null for each field that only `old` has.
pub fn replacing(old: &Value, new: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return new.clone();
    };
    let cleared = old
        .keys()
        .filter(|key| !new.contains_key(*key))
        .map(|key| (key.clone(), Value::Null));
    let set = new.iter().map(|(key, value)| {
        (
            key.clone(),
            replacing(old.get(key).unwrap_or(&Value::Null), value),
        )
    });
    cleared.chain(set).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_patch_clears_what_the_new_status_leaves_out_at_any_depth() {
        let old = json!({"phase": "A", "conditions": [1], "nested": {"kept": 1, "gone": 2}});
        let new = json!({"phase": "A", "nested": {"kept": 3}, "added": {"x": 1}});
        assert_eq!(
            replacing(&old, &new),
            json!({"phase": "A", "conditions": null, "nested": {"kept": 3, "gone": null}, "added": {"x": 1}})
        );
    }
}
