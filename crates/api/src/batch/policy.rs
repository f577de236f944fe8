//! The policies that apply to all jobs of a batch.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema::is_default;

/// How often and when a failed job is tried again.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RetryPolicy {
    /// The number of retries for a job that has no backoffLimit. Defaults to 3.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub limit: Option<i32>,
    /// The number of seconds before the first retry. The delay doubles with each retry. Defaults to 10.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub delay_seconds: Option<i64>,
    /// The longest delay between retries, in seconds. Defaults to 600, or to delaySeconds if that is longer.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_delay_seconds: Option<i64>,
}

/// A few jobs that must succeed before the others start.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Trial {
    /// The number of jobs in the trial. The trial takes the first jobs that have no after field. Defaults to 5.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub jobs: Option<i32>,
    /// The number of the trial's jobs that may fail or be stopped. Defaults to 0.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 0))]
    pub max_failed: i32,
}

/// How a job that is killed for lack of memory gets more.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct OutOfMemoryPolicy {
    /// The most memory that a job gets, such as 16Gi.
    #[schemars(length(max = 20), pattern("^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$"))]
    pub max: String,
    /// The percentage by which a job's memory grows each time that it is OOMKilled. Defaults to 100, which
    /// doubles the memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 10, max = 1000))]
    pub increase_percent: Option<i32>,
    /// Once this many jobs have succeeded only with more memory, later jobs start with the smallest of their
    /// amounts. Defaults to 3. With 0, every job starts with the memory in the template.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100))]
    pub share_after: Option<i32>,
}

/// What a batch has learnt about the memory that its jobs need.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct MemoryStatus {
    /// The memory with which new jobs start, unless they have resources of their own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared: String,
    /// The amounts above shared with which jobs have succeeded. Once there are shareAfter of them, the smallest
    /// becomes the new value of shared.
    #[serde(default, skip_serializing_if = "is_default")]
    pub needed: Vec<String>,
}

/// A batch that must be complete first.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct BatchPredecessor {
    /// The name of a RadixBatch in the same namespace.
    #[schemars(length(max = 253), pattern("^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub batch: String,
}

/// A job that must have succeeded first.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct JobPredecessor {
    /// The name of another job of the batch.
    #[schemars(length(max = 63))]
    pub job: String,
}
