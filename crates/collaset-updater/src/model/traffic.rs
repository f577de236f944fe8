//! Tells whether traffic reaches a pod, from its readiness gate and the finalizers of traffic
//! controllers.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::{
    conditions::{self, Condition, stored_time},
    meta::MetaExt,
    pod::PodView,
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{api::core::v1 as corev1, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{Resource, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) const GATE: &str = "pod.kusionstack.io/service-ready";
const PROTECTION_PREFIX: &str = "prot.podopslifecycle.kusionstack.io";
pub(crate) const AVAILABLE_CONDITIONS: &str = "pod.kusionstack.io/available-conditions";

/// How long a node may take to report that a pod with a closed gate is unready. By then, Kubernetes
/// considers the node unreachable too.
const UNREADY_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = corev1::Service)]
pub(crate) struct Service {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: ServiceSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct ServiceSpec {
    #[serde(default)]
    selector: BTreeMap<String, String>,
}

impl Service {
    pub(crate) fn selects(&self, pod: &PodView) -> bool {
        let selector = &self.spec.selector;
        !selector.is_empty()
            && selector
                .iter()
                .all(|(key, value)| pod.label(key) == Some(value))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AvailableConditions {
    expected_finalizers: Option<BTreeMap<String, String>>,
}

fn gate(pod: &PodView) -> Option<&Condition> {
    conditions::find(&pod.status.conditions, GATE)
}

/// Returns `None` for a pod that was created without the gate, which cannot be added later.
pub(crate) fn is_gate_open(pod: &PodView) -> Option<bool> {
    let has_gate = pod
        .spec
        .readiness_gates
        .iter()
        .any(|gate| gate.condition_type == GATE);
    has_gate.then(|| gate(pod).is_some_and(Condition::is_true))
}

/// A strategic merge patch of the status that leaves all other conditions alone.
pub(crate) fn gate_patch(open: bool, now: Timestamp) -> Value {
    let status = if open { "True" } else { "False" };
    json!({"conditions": [{"type": GATE, "status": status, "lastTransitionTime": stored_time(now)}]})
}

/// When to stop waiting for a pod whose gate is closed to turn unready.
pub(crate) fn unready_deadline(pod: &PodView) -> Option<Timestamp> {
    if is_gate_open(pod) != Some(false) || !pod.is_ready() {
        return None;
    }
    gate(pod)?
        .last_transition_time
        .as_ref()
        .map_or(Timestamp::UNIX_EPOCH, |time| time.0)
        .checked_add(UNREADY_TIMEOUT)
        .ok()
}

/// Why traffic may still reach the pod.
pub(crate) fn drain_blocker(pod: &PodView, now: Timestamp) -> Option<String> {
    if let Some(finalizer) = pod
        .finalizers()
        .iter()
        .find(|held| held.starts_with(PROTECTION_PREFIX))
    {
        return Some(format!(
            "a traffic controller has yet to remove the finalizer {finalizer}"
        ));
    }
    let is_routed =
        is_gate_open(pod) == Some(true) || unready_deadline(pod).is_some_and(|end| end > now);
    is_routed.then(|| "it has yet to turn unready".to_owned())
}

/// Describes a finalizer that the pod expects from a traffic controller and does not have yet.
pub(crate) fn missing_finalizer(pod: &PodView, services: &[Arc<Service>]) -> Option<String> {
    let text = pod
        .annotation(AVAILABLE_CONDITIONS)
        .filter(|text| !text.is_empty())?;
    let Ok(AvailableConditions {
        expected_finalizers,
    }) = serde_json::from_str(text)
    else {
        return Some(format!(
            "its annotation {AVAILABLE_CONDITIONS} cannot be read"
        ));
    };
    let is_irrelevant = |key: &str| match key.split('/').collect::<Vec<_>>()[..] {
        ["Service", namespace, name] => {
            pod.metadata.namespace.as_deref() != Some(namespace)
                || !services
                    .iter()
                    .any(|service| service.name() == name && service.selects(pod))
        }
        _ => false,
    };
    let (_, finalizer) = expected_finalizers?
        .into_iter()
        .find(|(key, finalizer)| !pod.has_finalizer(finalizer) && !is_irrelevant(key))?;
    Some(format!(
        "a traffic controller has yet to add the finalizer {finalizer:?}"
    ))
}
