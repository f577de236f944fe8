//! The SandboxSnapshot kind.

use crate::{
    cel,
    schema::{is_default, keyed_by_type},
};
use drover_core::conditions::Condition;
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

/// The sandbox whose files are saved.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "sandbox.opensandbox.io",
    version = "v1alpha1",
    kind = "SandboxSnapshot"
)]
#[kube(namespaced, shortname = "sbxsnap", status = "SandboxSnapshotStatus")]
#[kube(doc = "The root filesystems of a sandbox's containers, saved as images.")]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Sandbox", type_ = "string", json_path = ".spec.sandboxName"))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
pub struct SandboxSnapshotSpec {
    /// The name of a BatchSandbox in the same namespace. The containers of its first running pod are saved.
    #[schemars(transform = sandbox_name)]
    pub sandbox_name: String,
}

fn sandbox_name(field: &mut Schema) {
    cel::require(field, cel::IS_NAME, "must be the name of a BatchSandbox");
}

/// The most recently observed state of the snapshot.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct SandboxSnapshotStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The phase of the snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<SnapshotPhase>,
    /// The images that hold the saved files, one for each container.
    #[serde(default, skip_serializing_if = "is_default")]
    pub containers: Vec<ContainerSnapshot>,
    /// The name of the pod whose files are saved.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source_pod_name: String,
    /// The name of that pod's node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source_node_name: String,
    /// Reconciling means that the snapshot is in progress, and Ready that its images are in the registry.
    /// Failed and Stalled give the cause of a failure. A condition is listed only while it is true.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

/// The phase of the snapshot: Pending, Committing (the images are being built and pushed), Succeed or Failed.
/// Succeed and Failed are final.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum SnapshotPhase {
    /// The Job that saves the files has not been created yet.
    Pending,
    /// The images are being built and pushed.
    Committing,
    /// The images are in the registry.
    Succeed,
    /// The snapshot has failed, and is not retried.
    Failed,
}

/// The saved files of one container.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerSnapshot {
    /// The container's name.
    pub container_name: String,
    /// The reference of the image that holds the container's files.
    pub image_uri: String,
    /// The digest of that image.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image_digest: String,
}

impl SandboxSnapshot {
    /// `status.phase`.
    pub fn stored_phase(&self) -> Option<SnapshotPhase> {
        self.status.as_ref()?.phase
    }

    /// `status.containers`.
    pub fn containers(&self) -> &[ContainerSnapshot] {
        self.status
            .as_ref()
            .map_or(&[], |status| &status.containers)
    }
}
