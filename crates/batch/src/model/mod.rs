//! The types and helpers that the batch reconciler shares with the other modules of this crate.

pub(crate) mod disruption;
pub(crate) mod pod;
pub(crate) mod template;
pub(crate) mod time;

use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use serde::Deserialize;

/// A Service as it is cached. The controller reads only its metadata.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Service)]
pub(crate) struct ServiceView {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
}
