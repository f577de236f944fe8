//! Tells whether traffic reaches a pod.
//!
//! A pod is taken out of service by setting the condition of its readiness gate to false, which is
//! called closing the gate. A traffic controller is a third party that registers pods with a load
//! balancer. It keeps a finalizer on a pod for as long as it sends traffic there.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::{
    conditions::{self, stored_time},
    meta::MetaExt,
    pod::PodView,
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{api::core::v1 as corev1, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{Resource, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) const READINESS_GATE: &str = "pod.kusionstack.io/service-ready";
/// The prefix of the finalizers of traffic controllers.
const PROTECTION_PREFIX: &str = "prot.podopslifecycle.kusionstack.io";
/// An annotation with the finalizers that a pod must have before it counts as available.
pub(crate) const AVAILABLE_CONDITIONS_ANNOTATION: &str = "pod.kusionstack.io/available-conditions";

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
        let is_on_pod = |(key, value): (&String, &String)| pod.label(key) == Some(value);
        !selector.is_empty() && selector.iter().all(is_on_pod)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AvailableConditions {
    expected_finalizers: Option<BTreeMap<String, String>>,
}

/// Returns `None` for a pod that was created without the gate, which cannot be added later.
pub(crate) fn is_gate_open(pod: &PodView) -> Option<bool> {
    let gates = &pod.spec.readiness_gates;
    let has_gate = gates
        .iter()
        .any(|gate| gate.condition_type == READINESS_GATE);
    has_gate.then(|| conditions::is_true(&pod.status.conditions, READINESS_GATE))
}

/// A strategic merge patch of the status that leaves all other conditions alone.
pub(crate) fn gate_patch(open: bool, now: Timestamp) -> Value {
    let status = if open { "True" } else { "False" };
    json!({"conditions": [{"type": READINESS_GATE, "status": status, "lastTransitionTime": stored_time(now)}]})
}

/// When to stop waiting for a pod whose gate is closed to turn unready.
pub(crate) fn unready_deadline(pod: &PodView) -> Option<Timestamp> {
    if is_gate_open(pod) != Some(false) || !pod.is_ready() {
        return None;
    }
    let closed_at =
        match &conditions::find(&pod.status.conditions, READINESS_GATE)?.last_transition_time {
            Some(time) => time.0,
            None => Timestamp::UNIX_EPOCH,
        };
    closed_at.checked_add(UNREADY_TIMEOUT).ok()
}

/// Why traffic may still reach the pod.
pub(crate) fn drain_blocker(pod: &PodView, now: Timestamp) -> Option<String> {
    let mut finalizers = pod.finalizers().iter();
    if let Some(finalizer) = finalizers.find(|name| name.starts_with(PROTECTION_PREFIX)) {
        return Some(format!(
            "a traffic controller has yet to remove the finalizer {finalizer}"
        ));
    }
    let is_routed =
        is_gate_open(pod) == Some(true) || unready_deadline(pod).is_some_and(|end| end > now);
    is_routed.then(|| "waiting for it to become unready, so that it gets no new traffic".to_owned())
}

/// Describes a finalizer that the pod expects from a traffic controller and does not have yet.
pub(crate) fn missing_finalizer(pod: &PodView, services: &[Arc<Service>]) -> Option<String> {
    let text = pod.annotation(AVAILABLE_CONDITIONS_ANNOTATION)?;
    let expected = match serde_json::from_str::<AvailableConditions>(text) {
        Ok(conditions) => conditions.expected_finalizers?,
        Err(_) if text.is_empty() => return None,
        Err(_) => {
            return Some(format!(
                "its annotation {AVAILABLE_CONDITIONS_ANNOTATION} cannot be read"
            ));
        }
    };
    // A finalizer that is expected for a Service never comes unless that Service selects the pod.
    let is_relevant = |key: &str| match key.split('/').collect::<Vec<_>>()[..] {
        ["Service", namespace, name] => {
            let mut named = services.iter().filter(|service| service.name() == name);
            pod.metadata.namespace.as_deref() == Some(namespace)
                && named.any(|service| service.selects(pod))
        }
        _ => true,
    };
    let (_, finalizer) = expected
        .into_iter()
        .find(|(key, finalizer)| !pod.has_finalizer(finalizer) && is_relevant(key))?;
    Some(format!(
        "a traffic controller has yet to add the finalizer {finalizer:?}"
    ))
}
