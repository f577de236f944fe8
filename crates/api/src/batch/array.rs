//! The spec and the status of an array: a batch whose jobs are made from a numbered list of items.

use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{MAX_ITEMS, MAX_SOURCES};
use crate::{index_set::IndexSet, schema::is_default};

/// Up to a million items, numbered from 0, which are run in order.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "[has(self.count), has(self.matrix), has(self.itemsFrom)].exists_one(it, it)",
        "message": "exactly one of count, matrix and itemsFrom is required",
    },
    {
        "rule": "has(self.count) == has(oldSelf.count) && has(self.matrix) == has(oldSelf.matrix) \
            && self.?itemsPerJob.orValue(1) == oldSelf.?itemsPerJob.orValue(1)",
        "message": "the items and itemsPerJob cannot be changed",
    },
]))]
pub struct Array {
    /// The number of items. A job gets only its index, in the variable DROVER_INDEX.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1_000_000), transform = immutable)]
    pub count: Option<i32>,
    /// The items are all combinations of these variables' values. The last variable changes fastest.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = 16), transform = immutable)]
    pub matrix: Vec<MatrixVariable>,
    /// The items are the lines of these keys of immutable ConfigMaps, in order. Blank lines are skipped.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = MAX_SOURCES), transform = immutable)]
    pub items_from: Vec<ItemSource>,
    /// The number of consecutive items that one job gets. They succeed, fail and run again together. Defaults to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub items_per_job: Option<i32>,
    /// How many of the latest failed jobs keep their Kubernetes Job, their logs and their entry in
    /// status.jobStatuses. Defaults to 20.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 200))]
    pub failed_jobs_history_limit: Option<i32>,
    /// Requests to stop or to rerun items. Each is applied once, in the order of the IDs, and can then be removed.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 32))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["id"]))]
    pub requests: Vec<ArrayRequest>,
}

fn immutable(field: &mut Schema) {
    let rule = json!({"rule": "self == oldSelf", "message": "cannot be changed"});
    field.insert("x-kubernetes-validations".into(), json!([rule]));
}

/// One dimension of a matrix.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct MatrixVariable {
    /// The name of the environment variable.
    #[schemars(length(max = 63), pattern("^[A-Za-z_][A-Za-z0-9_]*$"))]
    pub name: String,
    /// The values of the variable.
    #[schemars(length(min = 1, max = 1000), inner(length(max = 1000)))]
    pub values: Vec<String>,
}

/// A key of an immutable ConfigMap in the batch's namespace.
#[derive(Clone, Debug, Deserialize, Eq, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ItemSource {
    /// The name of the ConfigMap.
    #[schemars(length(max = 253), pattern("^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub config_map: String,
    /// The key whose lines are items.
    #[schemars(length(max = 253))]
    pub key: String,
    /// With JSON, each line must be an object, and each of its fields becomes a variable. Defaults to Text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<ItemFormat>,
}

/// What a line of a ConfigMap holds.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, JsonSchema, PartialEq, Serialize)]
pub enum ItemFormat {
    /// Any text.
    Text,
    /// A JSON object.
    #[serde(rename = "JSON")]
    Json,
}

/// A request to stop or to rerun items.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ArrayRequest {
    /// The number of the request. It must be above status.array.lastRequest, or the request is ignored.
    #[schemars(range(min = 1))]
    pub id: i32,
    /// Stop ends the selected items that have not finished. Rerun runs the selected items that have finished again.
    pub action: RequestAction,
    /// Selects items by index, as in 3,17-20. If unset, all are selected. An index selects all items of its job.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(
        length(max = 65_536),
        pattern("^[0-9]{1,7}(-[0-9]{1,7})?(,[0-9]{1,7}(-[0-9]{1,7})?)*$")
    )]
    pub indexes: String,
    /// Limits a Rerun to the items in one of these phases. If unset, the Rerun applies to all finished items.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 3))]
    pub phases: Vec<FinalPhase>,
}

/// What a request does.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum RequestAction {
    /// The request ends unfinished items.
    Stop,
    /// The request runs finished items again.
    Rerun,
}

/// The result of a finished item.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum FinalPhase {
    /// The item has succeeded.
    Succeeded,
    /// The item has failed.
    Failed,
    /// The item was stopped.
    Stopped,
}

/// The state of an array's items. An item below next has succeeded, unless it is in queued, failed or stopped,
/// or its job is in jobStatuses. Those three fields hold lists such as 3,17-20. A long list is stored as
/// "bitmap:" and the base64 of one bit for each index.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ArrayStatus {
    /// The number of items. It is unset until all ConfigMaps have been read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub items: Option<i32>,
    /// All items from this index on are waiting.
    #[serde(default)]
    #[schemars(skip_serializing_if = "is_default")]
    pub next: i32,
    /// The items that are waiting although their index is below next, for example after a Rerun.
    #[serde(default, skip_serializing_if = "is_default")]
    pub queued: IndexSet,
    /// The items that have failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed: IndexSet,
    /// The items that were stopped, or are being stopped.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stopped: IndexSet,
    /// The number of failed items for each reason and exit code, most frequent first. Rerunning an item does
    /// not lower its count. The list is cleared once no failed item is left.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failures: Vec<FailureCount>,
    /// The ID of the last request that was applied.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_request: i32,
    /// The number of items and the hash of each entry in spec.array.itemsFrom.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sources: Vec<SourceStatus>,
}

impl ArrayStatus {
    /// The result of an item whose job has no entry, or `None` if the item waits.
    pub fn result_without_entry(&self, index: u32) -> Option<FinalPhase> {
        if i64::from(index) >= self.next.into() || self.queued.contains(index) {
            None
        } else if self.failed.contains(index) {
            Some(FinalPhase::Failed)
        } else if self.stopped.contains(index) {
            Some(FinalPhase::Stopped)
        } else {
            Some(FinalPhase::Succeeded)
        }
    }

    /// The items that wait, and whose jobs have no entry.
    pub fn waiting(&self) -> IndexSet {
        let [next, end] =
            [self.next, self.items.unwrap_or(0)].map(|it| it.max(0).cast_unsigned().min(MAX_ITEMS));
        self.queued.union(&(next..end).into())
    }
}

/// The items that have failed for one cause.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FailureCount {
    /// The reason of the last pod or of the job. Once the list has 20 causes, further causes are counted as
    /// Other.
    pub reason: String,
    /// The exit code of the last pod, if it has exited.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exit_code: i32,
    /// The number of items.
    pub count: i32,
}

/// The contents of one key of a ConfigMap, when it was first read.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct SourceStatus {
    /// The number of items.
    pub items: i32,
    /// A hash of the text. If the ConfigMap is recreated with another text, no further job starts from it.
    pub hash: String,
}
