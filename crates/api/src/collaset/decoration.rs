use std::collections::BTreeMap;

use crate::{
    cel::one_of_in_list,
    schema::{RawObject, is_default, keyed_by_type, not_negative},
};
use drover_core::conditions::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::CustomResource;
use schemars::{JsonSchema, Schema, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// What to add, and to which pods.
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
    /// Selects the CollaSet pods of this namespace to decorate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// What to add to them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub template: DecorationTemplate,
    /// Decorations apply in order of rising weight, then of name, so the highest weight wins.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("default" = 0))]
    pub weight: i32,
    /// Which pods get a new revision. All of them if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    pub update_strategy: DecorationUpdateStrategy,
    /// How many revisions to keep in addition to those in use. 20 if unset or 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub history_limit: i32,
    /// True leaves the list of pods out of the status.
    #[serde(default, skip_serializing_if = "is_default")]
    pub disable_pod_detail: bool,
}

/// What a decoration adds to a pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DecorationTemplate {
    /// Labels and annotations.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: Vec<MetadataPatch>,
    /// Init containers to append, unless the pod has one of that name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub init_containers: Vec<RawObject>,
    /// Containers to add. Each may have an injectPolicy: BeforePrimaryContainer (the default) or
    /// AfterPrimaryContainer.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = with_inject_policy)]
    pub containers: Vec<RawObject>,
    /// Changes to the pod's own containers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub primary_containers: Vec<PrimaryContainerPatch>,
    /// Volumes to add, or to replace by name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub volumes: Vec<RawObject>,
    /// Changes to the pod's affinity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<AffinityPatch>,
    /// Tolerations to add, or to replace by key and effect.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tolerations: Vec<RawObject>,
    /// Replaces the pod's runtime class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime_class_name: Option<String>,
}

/// The schema stores this default, and those of `weight` and `targetPolicy`, as KusionStack's webhook does.
/// Its controller reads their absence as another decoration, and would recreate the pods on taking over.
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
    /// Retain adds only absent keys, Overwrite sets all, and MergePatchJson merges into annotations that
    /// hold JSON.
    #[schemars(transform = one_of_in_list(&["Retain", "Overwrite", "MergePatchJson"]))]
    pub patch_policy: String,
    /// The labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    /// The annotations.
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
}

/// A change to some of a pod's own containers.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PrimaryContainerPatch {
    /// Which containers: All (the default), First, Last or ByName.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("default" = "All"), transform = one_of_in_list(&["All", "First", "Last", "ByName"]))]
    pub target_policy: String,
    /// The container's name, for ByName.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Replaces the image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Environment variables to add, or to replace by name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: Vec<RawObject>,
    /// Mounts to add, or to replace by name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub volume_mounts: Vec<RawObject>,
}

/// A change to a pod's affinity.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AffinityPatch {
    /// Replaces the whole affinity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub override_affinity: Option<RawObject>,
    /// Terms to append to the required node affinity, which widens the choice of nodes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_selector_terms: Vec<RawObject>,
}

/// Which pods get a decoration's new revision.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DecorationUpdateStrategy {
    /// Holds some pods back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rolling_update: Option<DecorationRollingUpdate>,
}

/// Which pods are held back.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct DecorationRollingUpdate {
    /// How many pods, across all sets, to leave on old revisions.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative)]
    pub partition: Option<i32>,
    /// Selects the pods to update. Takes precedence over partition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
}

/// What the controller last observed.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct PodDecorationStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The last revision that all matched pods had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub current_revision: String,
    /// The revision of the present template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_revision: String,
    /// How often a revision's name was already taken. It goes into the next one's hash.
    #[serde(default, skip_serializing_if = "is_default")]
    pub collision_count: i32,
    /// The pods that the selector matches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub matched_pods: i32,
    /// The number of matched pods that have some revision of the decoration.
    #[serde(default, skip_serializing_if = "is_default")]
    pub injected_pods: i32,
    /// The number of matched pods that have the updated revision.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_pods: i32,
    /// The number of updated pods that are ready.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_ready_pods: i32,
    /// The number of updated pods that are available.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_available_pods: i32,
    /// The matched pods of each CollaSet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub details: Vec<DecoratedSet>,
    /// Ready when all pods that are not held back have the updated revision and are available;
    /// otherwise Reconciling or Stalled, with the cause.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

/// A CollaSet that a decoration affects.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DecoratedSet {
    /// Its name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub colla_set: String,
    /// How many of its pods match.
    #[serde(default, skip_serializing_if = "is_default")]
    pub affected_replicas: i32,
    /// Those pods, as far as the status has room.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pods: Vec<DecoratedPod>,
}

/// A pod that a decoration matches.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct DecoratedPod {
    /// Its name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// The revision of the decoration that it has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: String,
    /// True if it has none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub escaped: bool,
}
