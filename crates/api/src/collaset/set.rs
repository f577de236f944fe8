use std::collections::BTreeMap;

use crate::{
    cel::{self, one_of},
    schema::{RawObject, is_default, not_negative, unchecked},
};
use drover_core::{conditions::Condition, meta::MetaExt};
use k8s_openapi::apimachinery::pkg::{
    apis::meta::v1::{LabelSelector, Time},
    util::intstr::IntOrString,
};
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The pods that are wanted, and how to update them.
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
    json_path = ".status.updatedReadyReplicas"
))]
#[kube(printcolumn(
    name = "Updated_Available",
    type_ = "integer",
    json_path = ".status.updatedAvailableReplicas"
))]
#[kube(printcolumn(
    name = "Current_Revision",
    type_ = "string",
    json_path = ".status.currentRevision"
))]
#[kube(printcolumn(
    name = "Updated_Revision",
    type_ = "string",
    json_path = ".status.updatedRevision"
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
    /// How many pods. 1 if unset.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative, extend("default" = 1))]
    pub replicas: Option<i32>,
    /// Selects the set's pods, and must match the template's labels. It cannot be changed. The set
    /// releases a pod that stops matching.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// The pod template. A change of images, CPU, memory or metadata can go in place; any other needs new pods.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "unchecked")]
    pub template: Option<RawObject>,
    /// PersistentVolumeClaims to make for each pod, each mounted as the volume of its name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub volume_claim_templates: Vec<RawObject>,
    /// What a change of volumeClaimTemplates may do. Patch (the default) changes the labels, annotations and
    /// size of the existing PVCs, and holds any update that would take a PVC away from a pod. Recreate lets
    /// such an update give the pod new, empty PVCs; whenScaled says whether the old ones are deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = one_of(&["Patch", "Recreate"]))]
    pub claim_update_policy: String,
    /// If true, the set starts no scaling and no update. Updates in progress are completed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    /// How many revisions to keep in addition to those in use. 20 if unset or 0.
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
    /// Random (the default), or PersistentSequence for the pod's instance id.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "String", transform = one_of(&["Random", "PersistentSequence"]))]
    pub pod_naming_suffix_policy: NamingPolicy,
}

/// What follows the set's name in a pod's.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum NamingPolicy {
    /// Five characters.
    #[default]
    #[serde(alias = "")]
    Random,
    /// The instance id.
    PersistentSequence,
    /// Any other value, which KusionStack's CRD lets through.
    #[serde(other)]
    Unknown,
}

/// Which pods are updated, and how.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UpdateStrategy {
    /// InPlaceIfPossible (the default); InPlaceOnly, which never deletes a pod; Recreate; or Replace,
    /// which starts the new pod before it deletes the old.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "String", transform = one_of(&["InPlaceIfPossible", "InPlaceOnly", "Recreate", "Replace"]))]
    pub pod_upgrade_policy: UpgradePolicy,
    /// How long a pod stays out of service before it is updated. If unset, 5 for a pod that a Service
    /// selects and 0 for any other.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative)]
    pub operation_delay_seconds: Option<i32>,
    /// After this many seconds without progress the set is Stalled. It goes on trying. No limit if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = not_negative)]
    pub progress_deadline_seconds: i32,
    /// Which pods are updated, and how many at a time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rolling_update: RollingUpdate,
}

/// How a pod gets to a new revision.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum UpgradePolicy {
    /// In place, or else as `Recreate`.
    #[default]
    #[serde(alias = "")]
    InPlaceIfPossible,
    /// In place, or else not at all.
    InPlaceOnly,
    /// It is deleted, and another is made.
    Recreate,
    /// Another is made, and then it is deleted.
    Replace,
    /// Any other value, which KusionStack's CRD lets through.
    #[serde(other)]
    Unknown,
}

/// Which pods are updated.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RollingUpdate {
    /// Update all but a number of pods.
    #[serde(default, skip_serializing_if = "is_default")]
    pub by_partition: ByPartition,
    /// Update the pods labelled collaset.kusionstack.io/update-included. Takes precedence over byPartition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by_label: Option<ByLabel>,
    /// No ready pod is updated while this many are unavailable or being updated: a number, or a
    /// percentage of replicas, rounded up. If unset, 25% rounded down and at least 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = above_zero)]
    pub max_unavailable: Option<IntOrString>,
}

/// Update all but a number of pods.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ByPartition {
    /// How many pods to leave on old revisions. Raising it rolls nothing back; reverting the template does.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = not_negative)]
    pub partition: i32,
}

/// Update the pods that have a label.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ByLabel {}

/// How pods are added and removed.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ScaleStrategy {
    /// The ResourceContext to take instance ids from, which sets can share. The set's name if unset.
    /// It cannot be changed.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = name_or_empty)]
    pub context: String,
    /// Pods to delete. With fewer replicas they go first; otherwise they are replaced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_to_delete: Vec<String>,
    /// Pods to release from the set. They keep running.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_to_exclude: Vec<String>,
    /// Pods without a controller to adopt into the set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_to_include: Vec<String>,
    /// How long a pod stays out of service before it is scaled in. If unset, 5 for a pod that a Service
    /// selects and 0 for any other.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative)]
    pub operation_delay_seconds: Option<i32>,
    /// Whether the PVCs from volumeClaimTemplates outlive their pods.
    #[serde(default, skip_serializing_if = "is_default")]
    pub persistent_volume_claim_retention_policy: PvcRetentionPolicy,
}

/// Whether PVCs outlive their pods.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PvcRetentionPolicy {
    /// Retain (the default) keeps the PVCs when the set is deleted. Delete deletes them.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = one_of(&["Retain", "Delete"]))]
    pub when_deleted: String,
    /// Retain (the default) keeps a pod's PVCs when it is scaled in or replaced, or gets new ones. Delete
    /// deletes them.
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

/// What the controller last observed. A count of 0 is left out.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct CollaSetStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The last revision that all pods were ready on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub current_revision: String,
    /// The revision of the present template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_revision: String,
    /// How often the name of a new revision was already taken. It goes into later names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub collision_count: i32,
    /// The number of pods that are neither finished nor terminating. With PersistentSequence, those
    /// pods count too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replicas: i32,
    /// The number of pods that have a node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scheduled_replicas: i32,
    /// The number of pods that are ready.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ready_replicas: i32,
    /// The number of pods that are ready and labelled podopslifecycle.kusionstack.io/service-available.
    #[serde(default, skip_serializing_if = "is_default")]
    pub available_replicas: i32,
    /// The number of pods that are being updated or scaled in.
    #[serde(default, skip_serializing_if = "is_default")]
    pub operating_replicas: i32,
    /// The number of pods whose spec is that of the updated revision.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_replicas: i32,
    /// The number of pods that run the updated revision and are ready.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_ready_replicas: i32,
    /// The number of pods that run the updated revision and are available.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_available_replicas: i32,
    /// The pods that are being deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub terminating_replicas: i32,
    /// spec.selector as text, for the scale subresource.
    #[serde(default, skip_serializing_if = "is_default")]
    pub selector: String,
    /// When the set last came closer to its spec. Only with a progress deadline, and while it is not Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_progress_time: Option<Time>,
    /// Ready, Reconciling, Stalled and Paused say where the set stands. Scale and Update say only
    /// whether the last attempt at each met an error.
    #[serde(default, skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,
}
