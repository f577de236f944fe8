//! Builds a job's Job and Service.

mod overrides;
pub(super) mod payload;

use std::collections::BTreeMap;

use drover_api::batch::{
    BATCH_LABEL, BATCH_UID_ANNOTATION, EARLIER_FAILURES_ANNOTATION, JOB_LABEL, POD_FINALIZER,
    RUN_ANNOTATION, RadixBatch,
};
use drover_core::{meta::MetaExt, pod::DISRUPTION_TARGET};
use drover_runtime::template::PodTemplate;
use kube::Resource;
use serde_json::{Value, json};

use super::{item::Item, observe::Observed, spec::ValidatedSpec};
use crate::{
    model::template::JobTemplate,
    radix::{Component, placement},
};

const SAFE_TO_EVICT_ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

/// The labels of a job's Job, Service and pods.
pub(super) fn labels(
    observed: &Observed,
    template: &JobTemplate,
    item: &Item<'_>,
) -> BTreeMap<String, String> {
    let mut labels = template.labels.clone();
    labels.insert(BATCH_LABEL.into(), observed.batch.name().into());
    labels.insert(JOB_LABEL.into(), item.spec.name.clone());
    labels
}

/// The Job for the current run of `item`.
pub(super) fn job(observed: &Observed, template: &JobTemplate, item: &Item<'_>) -> Value {
    let mut annotations = template.job_annotations.clone();
    annotations.insert(RUN_ANNOTATION.into(), item.run().into());
    // A Job that replaces another Job of the same run gets only the retries that are left.
    let earlier_failures = item.entry().map_or(0, |entry| entry.failed.max(0));
    if earlier_failures > 0 {
        annotations.insert(
            EARLIER_FAILURES_ANNOTATION.into(),
            earlier_failures.to_string(),
        );
    }
    json!({
        "metadata": {
            "labels": labels(observed, template, item),
            "annotations": annotations,
            "ownerReferences": [observed.batch.controller_owner_ref(&())],
        },
        "spec": {
            "backoffLimit": item.backoff_limit().saturating_sub(earlier_failures).max(0),
            "podFailurePolicy": pod_failure_policy(item),
            // With the default policy, a retry would start while a deleted pod is still terminating.
            "podReplacementPolicy": "Failed",
            "template": pod(observed, template, item).into_json(),
        },
    })
}

fn pod(observed: &Observed, template: &JobTemplate, item: &Item<'_>) -> PodTemplate {
    let (job, options) = (item.spec, &*observed.options);
    let mut pod = template.pod.clone();
    pod.labels.extend(labels(observed, template, item));
    pod.annotations
        .insert(BATCH_UID_ANNOTATION.into(), item.batch_uid.into());
    pod.annotations
        .insert(RUN_ANNOTATION.into(), item.run().into());
    pod.finalizers.push(POD_FINALIZER.into());
    pod.spec.insert("restartPolicy".into(), json!("Never"));
    overrides::apply(&mut pod, job, &item.child_name);
    payload::mount(&mut pod, job, &template.payload_path);
    placement::apply(&mut pod, job, item.component, options);
    let mut safe_to_evict = job.safe_to_restart;
    if let Some(component) = item.component {
        Component::raise_memory_limit(&mut pod, options);
        safe_to_evict.get_or_insert_with(|| component.is_safe_to_evict(&pod, options));
    }
    if let Some(is_safe) = safe_to_evict {
        pod.annotations
            .insert(SAFE_TO_EVICT_ANNOTATION.into(), is_safe.to_string());
    }
    pod
}

/// The user's rules. If the job may run again, a first rule retries a disrupted pod without counting it.
fn pod_failure_policy(item: &Item<'_>) -> Option<Value> {
    const RULES_LIMIT: usize = 20;
    let mut rules = Vec::new();
    for mut rule in item
        .failure_policy()
        .into_iter()
        .flat_map(|policy| policy.rules.clone())
    {
        rule.on_exit_codes.values.sort();
        rules.push(json!(rule));
    }
    // If there is no room for that rule, the disruption fails the Job, and the controller replaces the Job.
    if item.allows_rerun() && rules.len() < RULES_LIMIT {
        let condition = json!({"type": DISRUPTION_TARGET, "status": "True"});
        rules.insert(
            0,
            json!({"action": "Ignore", "onPodConditions": [condition]}),
        );
    }
    (!rules.is_empty()).then(|| json!({"rules": rules}))
}

/// The Service for the job whose pods have `labels`.
pub(super) fn service(
    batch: &RadixBatch,
    spec: &ValidatedSpec,
    labels: &BTreeMap<String, String>,
) -> Value {
    let service_port = |name: &str, number: &Value, protocol: &str| json!({"name": name, "port": number, "targetPort": number, "protocol": protocol});
    let mut ports = Vec::new();
    for port in spec
        .component()
        .into_iter()
        .flat_map(|component| &component.ports)
    {
        ports.push(service_port(&port.name, &json!(port.port), "TCP"));
    }
    for port in spec.inline_ports() {
        let (number, protocol) = (
            &port["containerPort"],
            port["protocol"].as_str().unwrap_or("TCP"),
        );
        // A Service with several ports needs a name for each.
        let default_name = format!("{}-{number}", protocol.to_lowercase());
        ports.push(service_port(
            port["name"].as_str().unwrap_or(&default_name),
            number,
            protocol,
        ));
    }
    json!({
        "metadata": {"labels": labels, "ownerReferences": [batch.controller_owner_ref(&())]},
        "spec": {"type": "ClusterIP", "selector": labels, "ports": ports},
    })
}
