use std::collections::BTreeMap;

use crate::schema::is_default;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The instance ids that are in use.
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
    /// One entry for each id, in order of id.
    #[serde(default, skip_serializing_if = "is_default")]
    pub contexts: Vec<InstanceContext>,
}

/// One instance id.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct InstanceContext {
    /// The id.
    pub id: i64,
    /// Its owner, and what its next pod is made from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub data: BTreeMap<String, String>,
}
