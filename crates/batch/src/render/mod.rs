//! Builds a Job: first what all jobs of a batch share, then one job's overrides.

mod component;
mod mounts;
mod overrides;
mod payload;
mod placement;
mod source;

use std::collections::BTreeMap;

use drover_core::{meta::MetaExt, pod::DISRUPTION_TARGET};
use drover_runtime::template::PodTemplate;
use kube::Resource;
use serde_json::{Value, json};
pub(crate) use source::{INVALID_REFERENCE, Source};

use crate::{
    Options,
    api::{
        BATCH_LABEL, BATCH_UID_ANNOTATION, BatchJob, EARLIER_FAILURES_ANNOTATION, FailurePolicy,
        JOB_LABEL, POD_FINALIZER, RUN_ANNOTATION, RadixBatch,
    },
    deployment::Component,
    inputs::{Hold, Inputs},
    item::Item,
    options::Platform,
    outcome::Retries,
};

/// What the jobs of one batch share.
#[derive(Clone, Debug, Default)]
pub(crate) struct Blueprint {
    pod: PodTemplate,
    /// For the Job and the Service as well as the pod.
    labels: BTreeMap<String, String>,
    job_annotations: BTreeMap<String, String>,
    /// Where a payload appears; empty if nowhere.
    payload_path: String,
    /// `None` for a template, to which nothing is added unasked.
    component: Option<Component>,
}

impl Blueprint {
    /// Why `job` cannot be started, if it cannot.
    pub(crate) fn admit(&self, job: &BatchJob, inputs: &Inputs) -> Result<(), Hold> {
        payload::check(job, self.component.as_ref(), &self.payload_path, inputs)
    }

    pub(crate) fn labels(&self, batch: &RadixBatch, job: &BatchJob) -> BTreeMap<String, String> {
        let mut labels = self.labels.clone();
        labels.extend([
            (BATCH_LABEL.into(), batch.name().into()),
            (JOB_LABEL.into(), job.name.clone()),
        ]);
        labels
    }

    /// The Job of the present run of `item`.
    pub(crate) fn job(&self, batch: &RadixBatch, item: &Item<'_>, options: &Options) -> Value {
        let (job, component) = (item.spec, self.component.as_ref());
        let labels = self.labels(batch, job);
        let mut pod = self.pod.clone();
        pod.labels.extend(labels.clone());
        pod.annotations
            .insert(BATCH_UID_ANNOTATION.into(), batch.uid_str().into());
        pod.annotations
            .insert(RUN_ANNOTATION.into(), item.run().into());
        pod.finalizers.push(POD_FINALIZER.into());
        pod.spec.insert("restartPolicy".into(), json!("Never"));
        overrides::apply(&mut pod, job, &item.child_name);
        payload::mount(&mut pod, job, &self.payload_path);
        let runtime = job
            .runtime
            .as_ref()
            .or(component.map(|component| &component.runtime));
        let node = job
            .node
            .as_ref()
            .or(component.map(|component| &component.node));
        placement::apply(
            &mut pod,
            runtime,
            node,
            component.is_some() && options.platform == Platform::Radix,
        );
        if let Some(default) = options.default_memory_limit.filter(|_| component.is_some()) {
            overrides::raise_memory_limit(&mut pod, default);
        }

        // A pod that may run for long must not keep its node from being scaled away.
        let time_limit = pod
            .spec
            .get("activeDeadlineSeconds")
            .and_then(Value::as_i64);
        let is_long_lived =
            time_limit.is_none_or(|limit| limit >= options.safe_to_restart_threshold);
        let safe_to_evict = job
            .safe_to_restart
            .or(component.map(|component| component.safe_to_restart.unwrap_or(is_long_lived)));
        pod.annotations.extend(safe_to_evict.map(|safe| {
            (
                "cluster-autoscaler.kubernetes.io/safe-to-evict".into(),
                safe.to_string(),
            )
        }));

        let failure_policy = job
            .failure_policy
            .as_ref()
            .or_else(|| component?.failure_policy.as_ref());
        let retries = Retries::of(job, component);
        let mut annotations = self.job_annotations.clone();
        annotations.insert(RUN_ANNOTATION.into(), item.run().into());
        // This Job replaces one of the same run, and gets only the attempts that are left.
        let earlier_failures = item.entry().map_or(0, |entry| entry.failed);
        if earlier_failures > 0 {
            annotations.insert(
                EARLIER_FAILURES_ANNOTATION.into(),
                earlier_failures.to_string(),
            );
        }
        json!({
            "metadata": {"labels": labels, "annotations": annotations, "ownerReferences": [batch.controller_owner_ref(&())]},
            "spec": {
                "backoffLimit": retries.backoff_limit.saturating_sub(earlier_failures.max(0)).max(0),
                "podFailurePolicy": pod_failure_policy(failure_policy, retries),
                // Else a retry would start while a deleted pod is still terminating.
                "podReplacementPolicy": "Failed",
                "template": pod.into_json(),
            },
        })
    }
}

/// The user's rules. If the job may run again, they follow one that retries a disrupted pod without counting it.
fn pod_failure_policy(own: Option<&FailurePolicy>, retries: Retries) -> Option<Value> {
    const RULES_LIMIT: usize = 20;
    let mut own = own.map(|policy| policy.rules.clone()).unwrap_or_default();
    own.iter_mut()
        .for_each(|rule| rule.on_exit_codes.values.sort());
    // Without room for this rule, the Job fails by the disruption and is replaced.
    let on_disruption = (retries.allow_a_rerun() && own.len() < RULES_LIMIT).then(
        || json!({"action": "Ignore", "onPodConditions": [{"type": DISRUPTION_TARGET, "status": "True"}]}),
    );
    let rules: Vec<_> = on_disruption
        .into_iter()
        .chain(own.iter().map(|rule| json!(rule)))
        .collect();
    (!rules.is_empty()).then(|| json!({"rules": rules}))
}
