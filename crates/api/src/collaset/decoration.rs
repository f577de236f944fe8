//! The PodDecoration kind, which adds containers, volumes and other parts to the pods of CollaSets.

use std::collections::BTreeMap;

use crate::{
    cel::one_of_in_list,
    schema::{RawObject, is_default, keyed_by_type, not_negative},
};
use drover_core::{
    conditions::Condition,
    status::{Summarize, Summary},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::CustomResource;
use schemars::{JsonSchema, Schema, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// What to add to the pods of CollaSets, and to which pods.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "apps.kusionstack.io",
    version = "v1alpha1",
    kind = "PodDecoration"
)]
#[kube(namespaced, shortname = "pd", status = "PodDecorationStatus")]
#[kube(doc = "Containers, volumes and other parts that are added to the pods of CollaSets.")]
#[kube(printcolumn(name = "Matched", type_ = "integer", json_path = ".status.matchedPods"))]
#[kube(printcolumn(
    name = "Injected",
    type_ = "integer",
    json_path = ".status.injectedPods"
))]
#[kube(printcolumn(name = "Updated", type_ = "integer", json_path = ".status.updatedPods"))]
#[kube(printcolumn(
    name = "Updated_Ready",
    type_ = "integer",
    json_path = ".status.updatedReadyPods"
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
pub struct PodDecorationSpec {
    /// Selects the pods to decorate, among those of the CollaSets in this namespace. If unset, no pod is
    /// selected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// What to add to the selected pods. Each CollaSet rolls out a change with its own update policy and
    /// maxUnavailable.
    #[serde(default, skip_serializing_if = "is_default")]
    pub template: DecorationTemplate,
    /// Orders the decorations of a pod. They are applied by ascending weight and then by name, so the highest
    /// weight wins a conflict. Defaults to 0.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("default" = 0))]
    pub weight: i32,
    /// Which pods are updated when the template changes. By default all are.
    #[serde(default, skip_serializing_if = "is_default")]
    pub update_strategy: DecorationUpdateStrategy,
    /// The number of unused ControllerRevisions to keep. If unset or 0, 20 are kept.
    #[serde(default, skip_serializing_if = "is_default")]
    pub history_limit: i32,
    /// If true, status.details does not list individual pods.
    #[serde(default, skip_serializing_if = "is_default")]
    pub disable_pod_detail: bool,
}

/// What a decoration adds to a pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DecorationTemplate {
    /// Labels and annotations to add to the pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: Vec<MetadataPatch>,
    /// Init containers to append. An entry is skipped if the pod already has an init container with that
    /// name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub init_containers: Vec<RawObject>,
    /// Containers to add, such as sidecars. An entry replaces a container with the same name. Its
    /// injectPolicy puts it before the pod's own containers (BeforePrimaryContainer, the default) or after
    /// them (AfterPrimaryContainer).
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = with_inject_policy)]
    pub containers: Vec<RawObject>,
    /// Changes to the image, environment and volume mounts of the pod's own containers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub primary_containers: Vec<PrimaryContainerPatch>,
    /// Volumes to add. An entry replaces a volume with the same name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub volumes: Vec<RawObject>,
    /// Changes to the pod's affinity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<AffinityPatch>,
    /// Tolerations to add. An entry replaces a toleration with the same key and effect.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tolerations: Vec<RawObject>,
    /// Overrides the pod's runtimeClassName.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime_class_name: Option<String>,
}

/// Adds the field `injectPolicy` to the schema of a container.
///
/// The API server stores its default, and those of `weight` and `targetPolicy`, as the webhook of the
/// KusionStack project does. If a user went back to KusionStack's controller, it would take a missing default
/// for a change of the decoration, and would recreate the pods.
fn with_inject_policy(containers: &mut Schema) {
    let mut policy = json_schema!({
        "description": "BeforePrimaryContainer or AfterPrimaryContainer.",
        "type": "string",
        "default": "BeforePrimaryContainer",
    });
    one_of_in_list(&["BeforePrimaryContainer", "AfterPrimaryContainer"])(&mut policy);
    if let Some(Value::Object(container)) = containers.get_mut("items") {
        container.insert("properties".into(), json!({"injectPolicy": policy}));
    }
}

/// Labels and annotations to add.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MetadataPatch {
    /// How to treat keys that the pod already has. Retain keeps the pod's value, and Overwrite replaces it.
    /// MergePatchJson applies each annotation as a JSON merge patch to the pod's value, and does not allow
    /// labels.
    #[schemars(transform = one_of_in_list(&["Retain", "Overwrite", "MergePatchJson"]))]
    pub patch_policy: String,
    /// The labels to add.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    /// The annotations to add.
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
}

/// A change to some of a pod's own containers.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PrimaryContainerPatch {
    /// Which of the pod's containers to change: All, First, Last or ByName. Defaults to All.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("default" = "All"), transform = one_of_in_list(&["All", "First", "Last", "ByName"]))]
    pub target_policy: String,
    /// The name of the container to change, if targetPolicy is ByName.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Overrides the container's image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Environment variables to add. An entry replaces a variable with the same name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: Vec<RawObject>,
    /// Volume mounts to add. An entry replaces a mount with the same name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub volume_mounts: Vec<RawObject>,
}

/// A change to a pod's affinity.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AffinityPatch {
    /// Replaces the pod's whole affinity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub override_affinity: Option<RawObject>,
    /// Terms to append to the pod's required node affinity. A node has to match only one term, so this allows
    /// more nodes if the pod already has terms.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_selector_terms: Vec<RawObject>,
}

/// Which pods get a decoration's new revision.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DecorationUpdateStrategy {
    /// Limits the update to some of the pods. If unset, all pods are updated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rolling_update: Option<DecorationRollingUpdate>,
}

/// Limits an update to some of the pods.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct DecorationRollingUpdate {
    /// The number of pods to keep on their old revisions, counted across all CollaSets. Defaults to 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative)]
    pub partition: Option<i32>,
    /// If set, only the pods that it selects are updated. It takes precedence over partition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
}

/// The most recently observed state of the decoration.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct PodDecorationStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The name of the last ControllerRevision that all selected pods had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub current_revision: String,
    /// The name of the ControllerRevision that pods are updated to, which holds the latest valid template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_revision: String,
    /// The number of times that the name of a new ControllerRevision was already taken. The controller uses
    /// it to choose another name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub collision_count: i32,
    /// The number of pods that the selector matches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub matched_pods: i32,
    /// The number of selected pods that have any revision of the decoration.
    #[serde(default, skip_serializing_if = "is_default")]
    pub injected_pods: i32,
    /// The number of selected pods that have updatedRevision.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_pods: i32,
    /// The number of updated pods that are ready.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_ready_pods: i32,
    /// The number of updated pods that are available.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_available_pods: i32,
    /// The selected pods, grouped by CollaSet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub details: Vec<DecoratedSet>,
    /// Ready is true when all pods that updateStrategy covers have updatedRevision and are available.
    /// Otherwise Reconciling or Stalled gives the cause.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

impl Summarize for PodDecorationStatus {
    fn summary(&self) -> Summary {
        Summary::new(self.observed_generation, &self.conditions)
    }
}

/// A CollaSet that a decoration affects.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DecoratedSet {
    /// The name of the CollaSet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub colla_set: String,
    /// The number of the CollaSet's pods that the selector matches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub affected_replicas: i32,
    /// The selected pods. At most 2,000 are listed across all CollaSets, and none if spec.disablePodDetail is
    /// true.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pods: Vec<DecoratedPod>,
}

/// A pod that a decoration matches.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct DecoratedPod {
    /// The name of the pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// The revision of the decoration that the pod has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: String,
    /// True if the pod is selected but does not have the decoration.
    #[serde(default, skip_serializing_if = "is_default")]
    pub escaped: bool,
}
