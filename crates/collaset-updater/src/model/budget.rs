//! A cached PodDisruptionBudget, and how many pods it lets an update take out of service.

use drover_core::{
    conditions::{self, Condition},
    meta::MetaExt,
};
use drover_runtime::{drain, spec};
use k8s_openapi::{
    api::policy::v1::PodDisruptionBudget,
    apimachinery::pkg::{
        apis::meta::v1::{LabelSelector, ObjectMeta},
        util::intstr::IntOrString,
    },
};
use kube::{
    Resource, ResourceExt,
    core::{Selector, SelectorExt},
};
use serde::{Deserialize, Deserializer};

use super::pod::Pod;

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = PodDisruptionBudget)]
pub(crate) struct Budget {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    min_available: Option<IntOrString>,
    /// `None` selects no pod.
    #[serde(default, deserialize_with = "selector")]
    selector: Option<Selector>,
}

fn selector<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Selector>, D::Error> {
    let selector = Option::<LabelSelector>::deserialize(json)?;
    Ok(selector.and_then(|selector| spec::selector("", &selector).ok()))
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: Option<i64>,
    disruptions_allowed: i64,
    desired_healthy: i64,
    expected_pods: i64,
    conditions: Vec<Condition>,
}

/// The replicas of one CollaSet that a budget selects.
#[derive(Default)]
pub(crate) struct OwnPods {
    pub(crate) total: i64,
    /// The surge pods and replacements among them.
    pub(crate) extra: i64,
    /// The pods that are ready and stay in service.
    pub(crate) healthy: i64,
    /// The pods that are still ready, but are leaving service.
    pub(crate) leaving: i64,
}

impl Budget {
    /// Whether Drover has made this budget to hold up node drains.
    pub(crate) fn is_for_drains(&self) -> bool {
        self.label(drain::LABEL).is_some()
    }

    pub(crate) fn selects(&self, pod: &Pod) -> bool {
        let selector = self.spec.selector.as_ref();
        selector.is_some_and(|selector| selector.matches(pod.labels()))
    }

    /// How many more of the `own` pods may leave service. Returns `None` if Kubernetes cannot compute the budget.
    pub(crate) fn allowance(&self, own: &OwnPods) -> Option<i64> {
        let status = &self.status;
        let condition = conditions::find(&status.conditions, "DisruptionAllowed");
        if condition.is_some_and(|condition| condition.reason == "SyncFailed") {
            return None;
        }
        if status.observed_generation < self.metadata.generation {
            return Some(0);
        }
        // The status may not show yet that a pod has turned unready, so the set's own pods are counted afresh.
        let own_expected = match self.spec.min_available {
            Some(IntOrString::Int(_)) => own.total,
            // Any other budget expects as many pods as the replicas of their controllers add up to.
            _ => own.total - own.extra,
        };
        let others = (status.expected_pods - own_expected).max(0);
        let by_own_count = own.healthy + others - status.desired_healthy;
        Some(by_own_count.min(status.disruptions_allowed - own.leaving))
    }
}
