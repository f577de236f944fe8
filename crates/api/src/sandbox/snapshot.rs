//! The SandboxSnapshot kind.

use super::Network;
use crate::{
    cel,
    schema::{RawObject, is_default, keyed_by_type},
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
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "(has(self.saveVolumes) && self.saveVolumes) == (has(oldSelf.saveVolumes) && oldSelf.saveVolumes)",
    "message": "saveVolumes cannot be changed",
}]))]
pub struct SandboxSnapshotSpec {
    /// The name of a BatchSandbox in the same namespace. The containers of its first running pod are saved. If
    /// the sandbox is paused, the snapshot uses the images that the pause has saved.
    #[schemars(transform = sandbox_name)]
    pub sandbox_name: String,
    /// Also saves the emptyDir volumes that are on disk and that a container mounts as writable. Only pods that
    /// are created through snapshotRef get those files back. This field cannot be changed. Defaults to false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub save_volumes: bool,
    /// What happens to the images when the snapshot is deleted. Delete removes them from the registry once
    /// nothing refers to them. Retain keeps them. Defaults to Delete.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_policy: Option<DeletionPolicy>,
}

/// What happens to the images of a deleted snapshot.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum DeletionPolicy {
    /// The images are deleted.
    Delete,
    /// The images are kept.
    Retain,
}

/// A SandboxSnapshot in the same namespace.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct SnapshotReference {
    /// The name of the snapshot.
    #[schemars(length(max = 253), pattern("^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub name: String,
}

/// The fields of a BatchSandbox or a Pool that describe its pods.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SourceSpec {
    /// The pod template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<RawObject>,
    /// The templates of each pod's PersistentVolumeClaims.
    #[serde(default, skip_serializing_if = "is_default")]
    pub volume_claim_templates: Vec<RawObject>,
    /// The limits on the connections of the pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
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
    /// The name of the node of the pod whose files are saved.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source_node_name: String,
    /// The spec that the saved pod was created from. It lets a snapshotRef work after the sandbox is gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_spec: Option<SourceSpec>,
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
