//! Builds the Job and the Service for one item of a batch's `spec.jobs`, which is called a *job*,
//! in lower case.

mod overrides;
pub(super) mod payload;

use std::collections::BTreeMap;

use drover_api::batch::{
    BATCH_LABEL, BATCH_UID_ANNOTATION, BatchJob, EARLIER_FAILURES_ANNOTATION, JOB_LABEL,
    MemoryStatus, POD_FINALIZER, RUN_ANNOTATION,
};
use drover_core::{job::JobView, meta::MetaExt, pod::DISRUPTION_TARGET};
use drover_runtime::template::PodTemplate;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::{array::items::JobInput, item::Item, memory};
use crate::{model::template::JobTemplate, radix};

const SAFE_TO_EVICT_ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

/// The labels of a job's Job, Service and pods.
pub(super) fn labels(template: &JobTemplate, item: &Item<'_>) -> BTreeMap<String, String> {
    let mut labels = template.labels.clone();
    labels.insert(BATCH_LABEL.into(), item.observed.batch.name().into());
    labels.insert(JOB_LABEL.into(), item.spec.name.clone());
    labels
}

/// The labels of `job` that its pods are sure to have too. `jobMetadata` or a webhook can have added others.
pub(super) fn pod_labels(job: &JobView) -> BTreeMap<String, String> {
    let mut labels = job.labels().clone();
    labels.retain(|key, _| {
        [BATCH_LABEL, JOB_LABEL].contains(&&**key) || radix::LABELS.contains(&&**key)
    });
    labels
}

/// The Job for `item`. An annotation holds the value of `restart` for which the Job is created. A job of
/// an array has an `input`.
pub(super) fn job(
    template: &JobTemplate,
    item: &Item<'_>,
    input: Option<&JobInput>,
    memory: &MemoryStatus,
) -> Value {
    let added = &item.observed.batch.spec.job_metadata;
    let mut job_labels = added.labels.clone();
    // A Service takes its selector from these labels of the Job.
    job_labels.retain(|key, _| !radix::LABELS.contains(&&**key));
    job_labels.extend(labels(template, item));
    let mut annotations = added.annotations.clone();
    annotations.remove(EARLIER_FAILURES_ANNOTATION);
    annotations.extend(template.job_annotations.clone());
    annotations.insert(RUN_ANNOTATION.into(), item.run().into());
    // A Job that replaces another Job of the same run gets only the retries that are left.
    let earlier_failures = item.entry().map_or(0, |entry| entry.failed.max(0));
    if earlier_failures > 0 {
        let count = earlier_failures.to_string();
        annotations.insert(EARLIER_FAILURES_ANNOTATION.into(), count);
    }
    let pod = pod(template, item, input, memory);
    let retries_left = item.backoff_limit().saturating_sub(earlier_failures).max(0);
    json!({
        "metadata": {
            "labels": job_labels,
            "annotations": annotations,
            "ownerReferences": [item.observed.batch.controller_owner_ref(&())],
        },
        "spec": {
            "backoffLimit": if item.retries_with_new_jobs() { 0 } else { retries_left },
            "podFailurePolicy": pod_failure_policy(item, &pod),
            // With the default policy, a retry would start while a deleted pod is still terminating.
            "podReplacementPolicy": "Failed",
            "template": pod.into_json(),
        },
    })
}

fn pod(
    template: &JobTemplate,
    item: &Item<'_>,
    input: Option<&JobInput>,
    memory: &MemoryStatus,
) -> PodTemplate {
    let with_input = input.map(|input| BatchJob {
        variables: input.variables.clone(),
        payload: input.payload.clone(),
        ..item.spec.clone()
    });
    let (job, options) = (
        with_input.as_ref().unwrap_or(item.spec),
        &*item.observed.options,
    );
    let mut pod = template.pod.clone();
    pod.labels.extend(labels(template, item));
    pod.finalizers.push(POD_FINALIZER.into());
    pod.spec.insert("restartPolicy".into(), json!("Never"));
    overrides::apply(&mut pod, job, &item.child_name);
    payload::mount(&mut pod, job, &template.payload_path);
    radix::placement::apply(&mut pod, job, item.component(), options);
    let mut safe_to_evict = job.safe_to_restart;
    if let Some(component) = item.component() {
        radix::raise_memory_limit(&mut pod, options);
        safe_to_evict.get_or_insert_with(|| component.is_safe_to_evict(&pod, options));
    }
    memory::apply(&mut pod, item, memory);
    let mut annotate = |key: &str, value: &str| pod.annotations.insert(key.into(), value.into());
    annotate(BATCH_UID_ANNOTATION, item.observed.batch.uid_str());
    annotate(RUN_ANNOTATION, item.run());
    if let Some(is_safe) = safe_to_evict {
        annotate(SAFE_TO_EVICT_ANNOTATION, &is_safe.to_string());
    }
    pod
}

/// The user's rules. If the job may run again, a first rule retries a disrupted pod without counting it.
fn pod_failure_policy(item: &Item<'_>, pod: &PodTemplate) -> Option<Value> {
    // The API server allows no more rules than this.
    const RULES_LIMIT: usize = 20;
    let mut rules = Vec::new();
    // If there is no room for the first rule, a disruption fails the Job, and the controller replaces the Job.
    if item.allows_rerun() && item.failure_rules().len() < RULES_LIMIT {
        let condition = json!({"type": DISRUPTION_TARGET, "status": "True"});
        rules.push(json!({"action": "Ignore", "onPodConditions": [condition]}));
    }
    // A rule without a container would also match an injected sidecar, which exits with 143 when it is stopped.
    let mut containers: Vec<_> = pod.all_containers().map(|it| it.get("name")).collect();
    if rules.len() + item.failure_rules().len() * containers.len() > RULES_LIMIT {
        containers = vec![None];
    }
    for mut rule in item.failure_rules().iter().cloned() {
        rule.on_exit_codes.values.sort();
        for name in &containers {
            let mut rule = json!(rule);
            if let Some(name) = name {
                rule["onExitCodes"]["containerName"] = json!(name);
            }
            rules.push(rule);
        }
    }
    (!rules.is_empty()).then(|| json!({"rules": rules}))
}

/// The Service for `item`, whose pods have `labels`.
pub(super) fn service(item: &Item<'_>, labels: &BTreeMap<String, String>) -> Value {
    let mut ports = Vec::new();
    let mut add_port = |name: &str, number: &Value, protocol: &str| {
        ports.push(
            json!({"name": name, "port": number, "targetPort": number, "protocol": protocol}),
        );
    };
    for port in item
        .component()
        .into_iter()
        .flat_map(|component| &component.ports)
    {
        add_port(&port.name, &json!(port.port), "TCP");
    }
    for port in item
        .observed
        .spec
        .iter()
        .flat_map(|spec| spec.inline_ports())
    {
        let number = &port["containerPort"];
        let protocol = port["protocol"].as_str().unwrap_or("TCP");
        // A Service with several ports needs a name for each.
        let default_name = format!("{}-{number}", protocol.to_lowercase());
        let name = port["name"].as_str().unwrap_or(&default_name);
        add_port(name, number, protocol);
    }
    json!({
        "metadata": {"labels": labels, "ownerReferences": [item.observed.batch.controller_owner_ref(&())]},
        "spec": {"type": "ClusterIP", "selector": labels, "ports": ports},
    })
}
