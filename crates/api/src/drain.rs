//! The status of a node drain, which sandboxes, CollaSets and CNClaims share.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A node drain that affects some of the object's pods.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeDrainStatus {
    /// When the controller noticed the node drain. With several nodes, this is the time for the most recent node.
    pub start_time: Time,
    /// The names of the nodes that are being drained.
    pub nodes: Vec<String>,
}
