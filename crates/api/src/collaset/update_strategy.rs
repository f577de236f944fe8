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
    /// The number of seconds without progress after which the set reports the condition Stalled.
    /// minReadySeconds is added to it, and time spent waiting at a step does not count. If unset or 0, it is
    /// 600 when onFailure.action is Rollback, and otherwise there is no deadline.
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
    /// How many seconds to wait for a node that has neither pulled the images nor reported an error. After
    /// that, the update continues without the pull. Defaults to 600.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub timeout_seconds: Option<i32>,
}

/// What happens when a rollout fails.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct OnFailure {
    /// Wait leaves the pods of a failing rollout as they are. Rollback returns them to
    /// status.currentRevision, without changing the spec. A rollout fails if an updated pod exceeds
    /// maxRestarts, if the progress deadline passes, or if a PostCheck webhook refuses an updated pod.
    /// Defaults to Wait.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = one_of(&["Wait", "Rollback"]))]
    pub action: String,
    /// With action Rollback, the rollout fails if the containers of an updated pod restart more than this
    /// many times in total. The update's own restart does not count. Defaults to 2.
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
    /// Set this to {} to update only the pods with the label collaset.kusionstack.io/update-included. It
    /// takes precedence over byPartition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by_label: Option<ByLabel>,
    /// The maximum number of pods that may be unavailable or being updated during a rollout. It is a number,
    /// or a percentage of replicas that is rounded up. It can be 0 only with maxSurge. Defaults to 25% of
    /// replicas rounded down (the controller's --default-max-unavailable). Without maxSurge, the default is
    /// at least 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = cel::number_or_percent)]
    pub max_unavailable: Option<IntOrString>,
    /// How many extra pods may run during an update. Each available extra pod lets one more pod be taken out
    /// of service. It is a number, or a percentage of replicas that is rounded up. Defaults to 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = cel::number_or_percent)]
    pub max_surge: Option<IntOrString>,
    /// Up to 20 steps, each of which updates some pods and then waits. After the last step, all pods are
    /// updated. Steps cannot be combined with byPartition or byLabel.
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
    /// How many seconds to wait once the pods of this step are updated and available. It cannot be combined
    /// with approval. Defaults to 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub hold_seconds: Option<i32>,
    /// If true, the rollout waits at this step until you run `kubectl drover promote`. Defaults to false.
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
