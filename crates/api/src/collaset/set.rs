//! The CollaSet kind, a workload that updates its pods in place where it can.

use std::collections::BTreeMap;

use crate::{
    cel::{self, one_of},
    schema::{RawObject, is_default, not_negative, preserve_unknown_fields},
};
use drover_core::{
    conditions::Condition,
    meta::MetaExt,
    status::{Summarize, Summary},
};
use k8s_openapi::apimachinery::pkg::{
    apis::meta::v1::{LabelSelector, Time},
    util::intstr::IntOrString,
};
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
    /// How changes to volumeClaimTemplates are applied. Patch updates the labels, annotations and size of the
    /// existing PVCs, and blocks any update in which a pod would lose a PVC. Recreate allows such an update,
    /// and gives the pod new, empty PVCs. The old PVCs are then kept or deleted as
    /// persistentVolumeClaimRetentionPolicy.whenScaled says. Defaults to Patch, unless the controller's
    /// --default-claim-update-policy says otherwise.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = one_of(&["Patch", "Recreate"]))]
    pub claim_update_policy: String,
    /// If true, the set does not start to scale or update. Updates in progress are completed, and lost pods
    /// are still replaced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    /// The number of unused ControllerRevisions to keep. Defaults to 20, which 0 also selects.
    #[serde(default, skip_serializing_if = "is_default")]
    pub history_limit: i32,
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

/// Which pods are updated, and how.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UpdateStrategy {
    /// How a pod is updated. InPlaceIfPossible patches the pod if it can, and otherwise recreates it.
    /// InPlaceOnly patches the pod if it can, and otherwise leaves it and reports Stalled. Recreate deletes
    /// the pod and then creates a new one. Replace creates a new pod, and deletes the old one once the new
    /// one is available. Defaults to InPlaceIfPossible.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "String", transform = one_of(&["InPlaceIfPossible", "InPlaceOnly", "Recreate", "Replace"]))]
    pub pod_upgrade_policy: UpgradePolicy,
    /// The number of seconds between taking a pod out of service and updating it, so that its connections can
    /// end. Defaults to 5 (the controller's --default-operation-delay) for a pod that a Service selects, and
    /// to 0 for any other.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative)]
    pub operation_delay_seconds: Option<i32>,
    /// The number of seconds without progress after which the set reports the condition Stalled. The
    /// controller keeps trying. If unset or 0, there is no deadline.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = not_negative)]
    pub progress_deadline_seconds: i32,
    /// Which pods are updated, and how many at a time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rolling_update: RollingUpdate,
}

/// How a pod is updated to a new template.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum UpgradePolicy {
    /// The pod is patched if that is possible, and is otherwise recreated.
    #[default]
    #[serde(alias = "")]
    InPlaceIfPossible,
    /// The pod is patched if that is possible, and is otherwise left as it is.
    InPlaceOnly,
    /// The pod is deleted, and then a new one is created.
    Recreate,
    /// A new pod is created, and then the old one is deleted.
    Replace,
    /// Any other value. The CRD of KusionStack, the project that this API comes from, accepts any string.
    #[serde(other)]
    Unknown,
}

/// Which pods are updated.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RollingUpdate {
    /// Keeps a given number of pods on their old revisions, and updates the rest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub by_partition: ByPartition,
    /// If set, as {}, only the pods with the label collaset.kusionstack.io/update-included are updated. It
    /// takes precedence over byPartition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by_label: Option<ByLabel>,
    /// No ready pod is taken out of service for an update while this many pods are unavailable or being
    /// updated. It is a number, or a percentage of replicas that is rounded up. Defaults to 25% of replicas,
    /// rounded down but at least 1, unless the controller's --default-max-unavailable says otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = above_zero)]
    pub max_unavailable: Option<IntOrString>,
}

/// Keeps a given number of pods on their old revisions.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ByPartition {
    /// The number of pods to keep on their old revisions. Raising it does not roll back updated pods; revert
    /// the template to do that. Defaults to 0, which updates all pods.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = not_negative)]
    pub partition: i32,
}

/// Updates only the pods with the label collaset.kusionstack.io/update-included.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ByLabel {}

/// How pods are added and removed.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ScaleStrategy {
    /// The name of the ResourceContext that records the instance IDs, which number the set's pods. Sets that
    /// share a context never use the same ID. It cannot be changed. Defaults to the set's name.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = name_or_empty)]
    pub context: String,
    /// The names of pods to delete. If replicas is lowered too, these pods are removed first. Otherwise they
    /// are replaced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_to_delete: Vec<String>,
    /// The names of pods to remove from the set without deleting them. They keep running and keep their PVCs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_to_exclude: Vec<String>,
    /// The names of pods to adopt into the set, with their PVCs. They must have no controller, and need the
    /// set's labels and the label kusionstack.io/control.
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

fn above_zero(schema: &mut Schema) {
    let condition = "(type(self) == int ? self > 0 : self.matches('^0*[1-9][0-9]*%$'))";
    cel::require(
        schema,
        condition,
        "must be a number or a percentage above 0, such as 1 or 25%",
    );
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

    /// `status.currentRevision`, or an empty string.
    pub fn current_revision(&self) -> &str {
        self.status
            .as_ref()
            .map_or("", |status| &status.current_revision)
    }
}

/// The most recently observed state of the set. A count of 0 is omitted.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct CollaSetStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The name of the last ControllerRevision that all pods ran and were ready with. It becomes
    /// updatedRevision when an update is complete.
    #[serde(default, skip_serializing_if = "is_default")]
    pub current_revision: String,
    /// The name of the ControllerRevision that pods are updated to, which holds the latest valid template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_revision: String,
    /// The number of times that the name of a new ControllerRevision was already taken. The controller uses
    /// it to choose another name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub collision_count: i32,
    /// The number of pods that are neither finished nor terminating. If podNamingSuffixPolicy is
    /// PersistentSequence, finished and terminating pods count too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replicas: i32,
    /// The number of pods that have a node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scheduled_replicas: i32,
    /// The number of pods that are ready.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ready_replicas: i32,
    /// The number of pods that are ready and in service, which the label
    /// podopslifecycle.kusionstack.io/service-available shows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub available_replicas: i32,
    /// The number of pods that are being updated or scaled in.
    #[serde(default, skip_serializing_if = "is_default")]
    pub operating_replicas: i32,
    /// The number of pods whose spec has been changed to updatedRevision, even if their containers have yet
    /// to restart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_replicas: i32,
    /// The number of pods that have completed their update to updatedRevision and are ready.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_ready_replicas: i32,
    /// The number of pods that have completed their update to updatedRevision and are available.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_available_replicas: i32,
    /// The number of pods that are being deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub terminating_replicas: i32,
    /// spec.selector as a string, for the scale subresource.
    #[serde(default, skip_serializing_if = "is_default")]
    pub selector: String,
    /// When the set last made progress towards its spec. It is set only if progressDeadlineSeconds is, and
    /// only while the set is not Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_progress_time: Option<Time>,
    /// Ready is true when the pods match the spec and are available. Otherwise Reconciling or Stalled gives
    /// the cause. Paused reflects spec.paused. Scale and Update say only whether the last attempt to scale or
    /// to update had an error.
    #[serde(default, skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,
}

impl Summarize for CollaSetStatus {
    fn summary(&self) -> Summary {
        Summary::new(self.observed_generation, &self.conditions)
    }
}
