//! The CollaSet kind, a workload that updates its pods in place where it can.

use std::collections::BTreeMap;

use super::{CollaSetStatus, RolloutStatus, UpdateStrategy};
use crate::{
    cel::{self, one_of},
    schema::{RawObject, is_default, not_negative, preserve_unknown_fields},
};
use drover_core::meta::MetaExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, Time};
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The desired pods, and how they are updated and scaled.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(group = "apps.kusionstack.io", version = "v1alpha1", kind = "CollaSet")]
#[kube(namespaced, shortname = "cls", status = "CollaSetStatus")]
#[kube(doc = "A set of pods that are updated in place where they can be.")]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[kube(printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas"))]
#[kube(printcolumn(name = "Current", type_ = "integer", json_path = ".status.replicas"))]
#[kube(printcolumn(
    name = "Available",
    type_ = "integer",
    json_path = ".status.availableReplicas"
))]
#[kube(printcolumn(
    name = "Updated",
    type_ = "integer",
    json_path = ".status.updatedReplicas"
))]
#[kube(printcolumn(
    name = "Updated_Ready",
    type_ = "integer",
    json_path = ".status.updatedReadyReplicas",
    priority = 1
))]
#[kube(printcolumn(
    name = "Updated_Available",
    type_ = "integer",
    json_path = ".status.updatedAvailableReplicas",
    priority = 1
))]
#[kube(printcolumn(
    name = "Current_Revision",
    type_ = "string",
    json_path = ".status.currentRevision",
    priority = 1
))]
#[kube(printcolumn(
    name = "Updated_Revision",
    type_ = "string",
    json_path = ".status.updatedRevision",
    priority = 1
))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "(has(self.scaleStrategy) && has(self.scaleStrategy.context) ? self.scaleStrategy.context : '') == \
        (has(oldSelf.scaleStrategy) && has(oldSelf.scaleStrategy.context) ? oldSelf.scaleStrategy.context : '')",
    "message": "scaleStrategy.context cannot be changed",
}, {
    "rule": "!has(oldSelf.selector) || !(has(oldSelf.selector.matchLabels) || has(oldSelf.selector.matchExpressions)) || \
        (has(self.selector) && self.selector == oldSelf.selector)",
    "message": "selector cannot be changed",
}]))]
pub struct CollaSetSpec {
    /// The desired number of pods. Defaults to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative, extend("default" = 1))]
    pub replicas: Option<i32>,
    /// Selects the set's pods. It must match the template's labels, and cannot be changed. A pod that stops
    /// matching leaves the set and is replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// The template for the pods. By default, changes to images, CPU, memory and metadata are applied to the
    /// existing pods where possible, and any other change recreates the pods.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "preserve_unknown_fields")]
    pub template: Option<RawObject>,
    /// Templates for PersistentVolumeClaims (PVCs). Each pod gets its own PVC from each template, as a volume
    /// with the template's name. A recreated pod keeps its PVCs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub volume_claim_templates: Vec<RawObject>,
    /// Whether an update may cost a pod the data in its PVCs. Both Patch and Recreate update the labels,
    /// annotations and size of existing PVCs. If a change needs new PVCs, Patch blocks the update, and
    /// Recreate gives the pod new, empty PVCs. persistentVolumeClaimRetentionPolicy.whenScaled decides
    /// whether the old PVCs are deleted. Defaults to Patch (the controller's --default-claim-update-policy).
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = one_of(&["Patch", "Recreate"]))]
    pub claim_update_policy: String,
    /// If true, the set does not start to scale or update. Updates in progress are completed, and lost pods
    /// are still replaced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    /// The number of unused ControllerRevisions to keep. If unset or 0, 20 are kept.
    #[serde(default, skip_serializing_if = "is_default")]
    pub history_limit: i32,
    /// How long a pod must have been ready before it counts as available. Defaults to 0.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = not_negative)]
    pub min_ready_seconds: i32,
    /// The name of a headless Service, under which each pod gets the DNS name `SET-ID.SERVICE`. A change
    /// recreates the pods.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = name_or_empty)]
    pub service_name: String,
    /// Set this to restart the containers of all pods that were created up to this time. maxUnavailable,
    /// maxSurge and PodDisruptionBudgets apply. If the time is in the future, the restart begins then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart_at: Option<Time>,
    /// What happens to the pods in a node drain. Evict lets them be evicted like any other pods. Replace
    /// blocks a pod's eviction until a replacement is available on another node. Replace needs the
    /// controller's --watch-nodes, and has no effect on pods with PVCs. Defaults to Evict.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = one_of(&["Evict", "Replace"]))]
    pub on_node_drain: String,
    /// How many seconds a node drain waits for a replacement pod under onNodeDrain: Replace. After that, the
    /// old pod can be evicted. Defaults to 600.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub node_drain_timeout_seconds: Option<i32>,
    /// How pods are named.
    #[serde(default, skip_serializing_if = "is_default")]
    pub naming_strategy: NamingStrategy,
    /// Which pods are updated, and how.
    #[serde(default, skip_serializing_if = "is_default")]
    pub update_strategy: UpdateStrategy,
    /// How pods are added and removed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scale_strategy: ScaleStrategy,
}

/// How pods are named.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NamingStrategy {
    /// What follows the set's name in a pod's name. Random gives five random characters. PersistentSequence
    /// gives the pod's instance ID, a number from 0 up, as in a StatefulSet. Defaults to Random.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "String", transform = one_of(&["Random", "PersistentSequence"]))]
    pub pod_naming_suffix_policy: NamingPolicy,
}

/// What follows the set's name in a pod's name.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum NamingPolicy {
    /// Five characters that look random.
    #[default]
    #[serde(alias = "")]
    Random,
    /// The instance ID, which is the pod's number within the set.
    PersistentSequence,
    /// Any other value. The CRD of KusionStack, the project that this API comes from, accepts any string.
    #[serde(other)]
    Unknown,
}

/// How pods are added and removed.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ScaleStrategy {
    /// The name of the ResourceContext that records the instance IDs, which number the set's pods. Sets that
    /// share a context never use the same ID. It cannot be changed. Defaults to the set's name.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = name_or_empty)]
    pub context: String,
    /// The names of pods to take out of service and delete. If you also lower replicas, these pods are
    /// removed first. Otherwise they are recreated.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_to_delete: Vec<String>,
    /// The names of pods to remove from the set without deleting them. They keep running and keep their PVCs.
    /// It cannot be used with PersistentSequence names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_to_exclude: Vec<String>,
    /// The names of pods to adopt into the set, with their PVCs. They must have no controller, and need the
    /// set's labels and the label kusionstack.io/control. It cannot be used with PersistentSequence names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_to_include: Vec<String>,
    /// The number of seconds between taking a pod out of service and deleting it in a scale-in, so that its
    /// connections can end. Defaults to 5 (the controller's --default-operation-delay) for a pod that a
    /// Service selects, and to 0 for any other.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative)]
    pub operation_delay_seconds: Option<i32>,
    /// Whether the PVCs from volumeClaimTemplates are deleted when they are no longer used. By default they
    /// are kept.
    #[serde(default, skip_serializing_if = "is_default")]
    pub persistent_volume_claim_retention_policy: PvcRetentionPolicy,
}

/// Whether PVCs are deleted when they are no longer used.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PvcRetentionPolicy {
    /// What happens to the PVCs when the set is deleted: Retain keeps them, and Delete deletes them. Defaults
    /// to Retain.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = one_of(&["Retain", "Delete"]))]
    pub when_deleted: String,
    /// What happens to a pod's PVCs when the pod is scaled in, is replaced by a pod with another instance ID,
    /// or gets new PVCs: Retain keeps them, and Delete deletes them. Defaults to Retain.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = one_of(&["Retain", "Delete"]))]
    pub when_scaled: String,
}

fn name_or_empty(name: &mut Schema) {
    cel::require(
        name,
        &format!("self == '' || {}", cel::IS_NAME),
        "must be an object's name",
    );
}

impl CollaSet {
    /// The desired number of pods. KusionStack's CRD stores no default for it.
    pub fn replicas(&self) -> i32 {
        self.spec.replicas.unwrap_or(1)
    }

    /// Whether the PVCs outlive the set. An invalid policy counts as `Retain`.
    pub fn retains_pvcs_when_deleted(&self) -> bool {
        self.spec
            .scale_strategy
            .persistent_volume_claim_retention_policy
            .when_deleted
            != "Delete"
    }

    /// Whether PVCs outlive a pod that is scaled in. An invalid policy counts as `Retain`.
    pub fn retains_pvcs_when_scaled(&self) -> bool {
        self.spec
            .scale_strategy
            .persistent_volume_claim_retention_policy
            .when_scaled
            != "Delete"
    }

    /// The name of the ResourceContext that holds the set's instance ids.
    pub fn context_name(&self) -> &str {
        Some(&*self.spec.scale_strategy.context)
            .filter(|name| !name.is_empty())
            .unwrap_or(self.name())
    }

    /// Whether a pod's name ends with its instance id.
    pub fn has_sequence_names(&self) -> bool {
        self.spec.naming_strategy.pod_naming_suffix_policy == NamingPolicy::PersistentSequence
    }

    /// Whether the pods on a drained node are replaced before they are evicted.
    pub fn replaces_on_node_drain(&self) -> bool {
        self.spec.on_node_drain == "Replace"
    }

    /// The labels of the pod template. Values that are not strings are left out.
    pub fn template_labels(&self) -> BTreeMap<String, String> {
        #[derive(Deserialize)]
        struct Template {
            metadata: Value,
        }
        let template = self.spec.template.as_ref();
        let template = template.and_then(|template| template.parse::<Template>().ok());
        template
            .iter()
            .filter_map(|template| template.metadata["labels"].as_object())
            .flatten()
            .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())))
            .collect()
    }

    /// `status.updatedRevision`, or an empty string.
    pub fn updated_revision(&self) -> &str {
        self.status
            .as_ref()
            .map_or("", |status| &status.updated_revision)
    }

    /// `status.rollout`, if it is about `revision`.
    pub fn rollout_of(&self, revision: &str) -> Option<&RolloutStatus> {
        let rollout = self.status.as_ref()?.rollout.as_ref();
        rollout.filter(|rollout| rollout.revision == revision)
    }

    /// `status.currentRevision`, or an empty string.
    pub fn current_revision(&self) -> &str {
        self.status
            .as_ref()
            .map_or("", |status| &status.current_revision)
    }
}
