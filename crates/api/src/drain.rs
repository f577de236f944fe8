//! The status of a node drain, which sandboxes, CollaSets and CNClaims share.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A drain of nodes that have, or had, some of the pods.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeDrainStatus {
    /// When the controller saw that the latest of the nodes is being drained.
    pub start_time: Time,
    /// The names of the nodes.
    pub nodes: Vec<String>,
}
