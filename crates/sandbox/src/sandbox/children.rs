//! Decides the writes for a sandbox's Service, NetworkPolicy and PodDisruptionBudget, and for the pod labels that
//! the Service and the budget select.

use std::collections::BTreeMap;

use drover_api::sandbox::{NAME_LABEL, SandboxPhase};
use drover_core::meta::MetaExt;
use drover_executor::api::PORT;
use drover_runtime::{Write, drain, json::items, service};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::{assessment::Assessment, observe::Observed, pods::SandboxPod, spec::ParsedSandbox};
use crate::model::{
    network::{PolicyChange, SelectedPods, Subject},
    pod_defaults,
};

/// The value of the Service's label on a pod that has left the Service. The label stays, and makes a Pool delete the pod
/// instead of reusing it, because clients may still be connected.
const WITHDRAWN: &str = "withdrawn";

pub(super) fn policy_change(observed: &Observed) -> PolicyChange {
    let (sandbox, policies) = (&observed.sandbox, &observed.inputs.related.policies);
    let network = match &sandbox.network {
        // The snapshot may supply a network.
        _ if sandbox.fork.is_err() => return PolicyChange::default(),
        // The copy of the Pool's spec has been removed, so the wanted network is not known, and the policy stays.
        None if sandbox.has_left_pool() && sandbox.templates.required_pod().is_err() => {
            return PolicyChange::default();
        }
        None => return policies.remove(),
        Some(network) => network,
    };
    let template = sandbox.templates.pod_at(0).ok();
    let runs_executor = sandbox.spec.task_template.is_some()
        || template.as_ref().is_some_and(pod_defaults::names_executor);
    let probe = sandbox
        .spec
        .idle_policy
        .as_ref()
        .and_then(|it| it.probe.as_ref());
    let ports = [
        runs_executor.then_some(PORT.into()),
        probe.map(|it| it.port),
    ];
    let future_labels = future_labels(sandbox);
    let pods = SelectedPods {
        subject: Subject::Sandbox,
        owner: sandbox.name(),
        template: template.as_ref(),
        labels: observed
            .pods
            .iter()
            .map(|pod| pod.view.labels())
            .chain(&future_labels)
            .collect(),
        controller_ports: ports.into_iter().flatten().collect(),
    };
    policies.apply(network, &pods)
}

/// The labels that a new pod gets from the template, and those that it gets with each shard patch that has labels.
fn future_labels(sandbox: &ParsedSandbox) -> Vec<BTreeMap<String, String>> {
    let overrides = json!(sandbox.label_overrides().unwrap_or_default());
    let template = sandbox.templates.required_pod().unwrap_or(&Value::Null);
    let patches = sandbox.templates.pod_patches.iter().flat_map(items);
    let patches = patches
        .map(|patch| &patch["metadata"]["labels"])
        .filter(|labels| labels.is_object());
    let with_patch = |patch: &Value| {
        let layers = [
            &template["metadata"]["labels"],
            patch,
            &overrides,
            &json!({NAME_LABEL: sandbox.name()}),
        ]
        .map(|it| it.as_object().cloned());
        let merged = Map::from_iter(layers.into_iter().flatten().flatten());
        merged
            .into_iter()
            .filter_map(|(key, value)| Some((key, value.as_str()?.to_owned())))
            .collect()
    };
    patches.chain([&Value::Null]).map(with_patch).collect()
}

pub(super) fn writes(assessed: &Assessment<'_>, now: Timestamp) -> Vec<Write> {
    let (sandbox, related) = (&*assessed.sandbox, &assessed.inputs.related);
    let ports = sandbox.spec.service.as_ref().map(|it| &it.ports);
    let needs_budget =
        assessed.node_drain.is_protected && sandbox.stored_phase() != Some(SandboxPhase::Paused);
    let protected_pods = if needs_budget {
        assessed.wanted_pods()
    } else {
        0
    };
    let children = [
        assessed.policy.write.clone(),
        service::sync(sandbox, ports, related.service.as_deref()),
        drain::sync_budget(sandbox, protected_pods, related.budget.as_deref()),
    ];
    let pods = assessed
        .pods
        .iter()
        .filter(|pod| pod.is_published && !pod.is_terminating());
    children
        .into_iter()
        .flatten()
        .chain(pods.filter_map(|pod| label_pod(assessed, pod, now)))
        .collect()
}

fn label_pod(assessed: &Assessment<'_>, pod: &SandboxPod, now: Timestamp) -> Option<Write> {
    let (sandbox, is_wanted) = (&assessed.sandbox, !assessed.is_unwanted(pod));
    let is_served =
        is_wanted && sandbox.spec.service.is_some() && !assessed.step.removes_endpoints();
    let is_protected = is_wanted
        && assessed.node_drain.is_protected
        && !assessed.node_drain.lets_go(assessed, pod, now);
    let uid = sandbox.uid_str();
    let desired = [
        (
            service::LABEL,
            is_served
                .then_some(uid)
                .or(pod.label(service::LABEL).and(Some(WITHDRAWN))),
        ),
        (drain::LABEL, is_protected.then_some(uid)),
    ];
    let changed = desired
        .into_iter()
        .filter(|(key, value)| pod.label(key) != *value);
    let labels = Map::from_iter(changed.map(|(key, value)| (key.to_owned(), json!(value))));
    (!labels.is_empty()).then(|| {
        pod.patch(json!({"metadata": {"labels": labels}}))
            .tagged("labels")
    })
}
