//! How a CollaSet's pods are updated.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    cel::{self, one_of},
    schema::{is_default, not_negative},
};

/// The most steps of a rollout.
pub const MAX_STEPS: usize = 20;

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
    /// controller keeps trying. The wait of a step does not count. If unset or 0, there is no deadline,
    /// except that onFailure.action Rollback has one of 600.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = not_negative)]
    pub progress_deadline_seconds: i32,
    /// Which pods are updated, and how many at a time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rolling_update: RollingUpdate,
    /// How new images are pulled before a pod leaves service.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pre_pull: PrePull,
    /// What happens when a rollout fails.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_failure: OnFailure,
}

/// How new images are pulled before a pod leaves service.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PrePull {
    /// If true, a pod stays in service until a short-lived pod has pulled the new images onto its node.
    /// Defaults to true, unless the controller's --default-pre-pull says otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    /// The update goes on after this many seconds if the node has neither pulled the images nor reported an
    /// error. Defaults to 600.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub timeout_seconds: Option<i32>,
}

/// What happens when a rollout fails.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct OnFailure {
    /// With Rollback, the updated pods go back to status.currentRevision if one of them exceeds maxRestarts, if
    /// the progress deadline passes, or if the webhook of a PostCheck rule refuses one of them. The spec is not
    /// changed. With Wait, the pods stay as they are. Defaults to Wait.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = one_of(&["Wait", "Rollback"]))]
    pub action: String,
    /// How often the containers of one pod may be restarted after its update. Defaults to 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative)]
    pub max_restarts: Option<i32>,
}

impl OnFailure {
    /// Whether a failed rollout is rolled back.
    pub fn rolls_back(&self) -> bool {
        self.action == "Rollback"
    }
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
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.maxUnavailable) || !(self.maxUnavailable == 0 || self.maxUnavailable == '0%') || \
        (has(self.maxSurge) && self.maxSurge != 0 && self.maxSurge != '0%') || (oldSelf.hasValue() && \
        has(oldSelf.value().maxUnavailable) && oldSelf.value().maxUnavailable == self.maxUnavailable)",
    "message": "maxUnavailable or maxSurge must be above 0",
    "optionalOldSelf": true,
}]))]
pub struct RollingUpdate {
    /// Keeps a given number of pods on their old revisions, and updates the rest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub by_partition: ByPartition,
    /// If set, as {}, only the pods with the label collaset.kusionstack.io/update-included are updated. It
    /// takes precedence over byPartition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by_label: Option<ByLabel>,
    /// No ready pod is taken out of service for an update while this many pods are unavailable or being
    /// updated. It is a number, or a percentage of replicas that is rounded up. It can be 0 only with maxSurge.
    /// Defaults to 25% of replicas, rounded down, and without maxSurge to at least 1. The controller's
    /// --default-max-unavailable changes that default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = cel::number_or_percent)]
    pub max_unavailable: Option<IntOrString>,
    /// How many extra pods may run during an update. Each available one lets a further pod leave service. It is
    /// a number, or a percentage of replicas that is rounded up. Defaults to 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = cel::number_or_percent)]
    pub max_surge: Option<IntOrString>,
    /// The steps of each rollout. After the last step, all pods are updated. Steps cannot be combined with
    /// byPartition or byLabel.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = MAX_STEPS))]
    pub steps: Vec<RolloutStep>,
}

/// One step of a rollout. It updates some pods, and then waits.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.holdSeconds) || !has(self.approval) || !self.approval",
    "message": "a step has either holdSeconds or approval",
}]))]
pub struct RolloutStep {
    /// How many pods run the new revision in this step, including those of earlier steps. It is a number, or a
    /// percentage of replicas that is rounded up.
    #[schemars(extend("pattern" = "^[0-9]+%$"))]
    pub update: IntOrString,
    /// How long to wait once those pods are available.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub hold_seconds: Option<i32>,
    /// If true, the rollout waits until the step is approved, as by `kubectl drover promote`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub approval: bool,
}

/// Keeps a given number of pods on their old revisions.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ByPartition {
    /// The number of pods to keep on their old revisions, or a percentage of replicas that is rounded up.
    /// Raising it does not roll back updated pods; revert the template to do that. Defaults to 0, which updates
    /// all pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = cel::number_or_percent)]
    pub partition: Option<IntOrString>,
}

/// Updates only the pods with the label collaset.kusionstack.io/update-included.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ByLabel {}
