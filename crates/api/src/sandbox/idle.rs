//! What happens to a BatchSandbox that is not in use.

use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema::is_default;

/// Any change of this annotation of a sandbox counts as activity, and wakes the sandbox.
pub const ACTIVE_AT_ANNOTATION: &str = "drover.dev/active-at";

/// What happens once the sandbox has had no activity for some time. Activity is an unfinished task, a probe that
/// does not succeed, or a change of the annotation drover.dev/active-at. Each time counts from the last activity.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct IdlePolicy {
    /// Lowers the requests of the containers in place, until the next activity. It needs Kubernetes 1.33.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shrink: Option<Shrink>,
    /// The time without activity after which the sandbox is paused, as pauseMode says. A change of the annotation
    /// drover.dev/active-at resumes the sandbox. If unset, the sandbox is not paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub pause_after_seconds: Option<i32>,
    /// The time without activity after which the sandbox is deleted with its files and PVCs, even if it is
    /// paused. If unset, the sandbox is not deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub delete_after_seconds: Option<i32>,
    /// An HTTP request that asks each pod whether it is idle. A status from 200 to 299 means idle. Any other
    /// answer, or none, counts as activity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probe: Option<IdleProbe>,
    /// Set it to true if the tasks are servers that never end, so that they do not count as activity. Defaults to
    /// false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ignore_tasks: bool,
}

/// Lower requests for an idle sandbox. Its processes, its memory and its limits stay as they are.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Shrink {
    /// The time without activity after which the requests are lowered.
    #[schemars(range(min = 1))]
    pub after_seconds: i32,
    /// The requests of each container. A request that is unset here, or is already lower, stays as it is.
    pub requests: IdleRequests,
}

/// The requests of an idle container.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct IdleRequests {
    /// The CPU request, such as 10m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Quantity>,
    /// The memory request, such as 64Mi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Quantity>,
}

/// An HTTP GET that the controller sends to each pod. A status from 200 to 299 means that the pod is idle. Any
/// other answer, or none, counts as activity.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct IdleProbe {
    /// The pod's port.
    #[schemars(range(min = 1, max = 65_535))]
    pub port: i32,
    /// The path, such as /idle.
    #[schemars(length(max = 256), pattern("^/[-A-Za-z0-9._~/?=&%]*$"))]
    pub path: String,
    /// The time between two probes. Defaults to 10.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub period_seconds: Option<i32>,
}

/// The activity of a sandbox that has an idlePolicy.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct IdleStatus {
    /// The time of the last activity. It is unset while the sandbox is active.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    /// The last value of the annotation drover.dev/active-at that the controller has seen.
    #[serde(default, skip_serializing_if = "is_default")]
    pub active_at: String,
}
