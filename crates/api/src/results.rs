//! The results of jobs and tasks, which are stored in ConfigMaps that their batch or their sandbox owns.
//!
//! Each key of such a ConfigMap is the name of a job or the index of a task, and its value is the result.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The label of a ConfigMap with results. Its value is the UID of the ConfigMap's owner.
pub const OWNER_LABEL: &str = "drover.dev/results-of";
/// The highest and the default value of `maxBytes`.
pub const MAX_RESULT_BYTES: usize = 4096;
const DEFAULT_MAX_TOTAL_BYTES: usize = 16 << 20;

/// Limits on the results that are stored.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ResultLimits {
    /// The maximum size of one result, in bytes. A longer result is dropped. For a sandbox's task, this is also
    /// how much of the end of standard output and of standard error is kept. Defaults to 4096.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = MAX_RESULT_BYTES))]
    pub max_bytes: Option<i32>,
    /// The maximum size of all results together, in bytes, counting 64 extra bytes for each result. A result
    /// that does not fit is dropped. Defaults to 16 MiB. With 0, no result is stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 67_108_864))]
    pub max_total_bytes: Option<i32>,
}

impl ResultLimits {
    /// `maxBytes`, or its default.
    pub fn max_bytes(&self) -> usize {
        self.max_bytes
            .map_or(MAX_RESULT_BYTES, |bytes| bytes.try_into().unwrap_or(0))
    }

    /// `maxTotalBytes`, or its default.
    pub fn max_total_bytes(&self) -> usize {
        self.max_total_bytes
            .map_or(DEFAULT_MAX_TOTAL_BYTES, |bytes| {
                bytes.try_into().unwrap_or(0)
            })
    }
}
