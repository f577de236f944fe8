//! The results of jobs, which are stored in ConfigMaps that their batch owns.
//!
//! Each key of such a ConfigMap is the name of a job, and its value is the job's result.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The label of a ConfigMap with results. Its value is the UID of the ConfigMap's owner.
pub const OWNER_LABEL: &str = "drover.dev/results-of";

/// Limits on the results that are stored.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ResultLimits {
    /// A longer result is dropped. Defaults to 4096, which is all that Kubernetes keeps of a termination message.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 4096))]
    pub max_bytes: Option<i32>,
    /// A result is dropped if all results together would take more than this, with 64 bytes added for each.
    /// Defaults to 16 MiB. With 0, none is stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 67_108_864))]
    pub max_total_bytes: Option<i32>,
}
