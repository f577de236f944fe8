//! The ResourceContext kind, in which CollaSets record the numbers of their pods.

use std::collections::BTreeMap;

use crate::schema::is_default;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The instance IDs that are in use. An instance ID is a pod's number within its CollaSet, and passes to the
/// pod that is recreated in its place. The controller maintains this object.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "apps.kusionstack.io",
    version = "v1alpha1",
    kind = "ResourceContext",
    namespaced,
    shortname = "rc"
)]
#[kube(doc = "The instance ids that one or more CollaSets hold.")]
pub struct ResourceContextSpec {
    /// One entry for each instance ID, in ascending order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub contexts: Vec<InstanceContext>,
}

/// One instance ID and its state.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct InstanceContext {
    /// The instance ID, which the pod has in its label collaset.kusionstack.io/instance-id.
    pub id: i64,
    /// The controller's state for this ID, such as the CollaSet that uses it (Owner) and the revision that
    /// its next pod is created from (Revision).
    #[serde(default, skip_serializing_if = "is_default")]
    pub data: BTreeMap<String, String>,
}
