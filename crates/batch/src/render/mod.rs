//! Builds a Job: first what all jobs of a batch share, then one job's overrides.

mod component;
mod overrides;

use std::{collections::BTreeMap, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{
    Undecodable, spec,
    template::{INVALID_TEMPLATE, PodTemplate, text},
};
use kube::Resource;
use serde_json::{Value, json};

use crate::{
    api::{BATCH_LABEL, BatchJob, FailurePolicy, JOB_LABEL, RadixBatch, RadixBatchSpec, Runtime},
    deployment::RadixDeployment,
};

pub(crate) const INVALID_REFERENCE: &str = "InvalidDeploymentReference";
/// Each job's value is copied into the status.
pub(crate) const RESTART_LIMIT: usize = 128;

/// What the jobs of one batch share.
#[derive(Clone, Debug, Default)]
pub(crate) struct Blueprint {
    pod: PodTemplate,
    /// For the Job as well as its pod.
    labels: BTreeMap<String, String>,
    job_annotations: BTreeMap<String, String>,
    backoff_limit: Option<i32>,
    failure_policy: Option<FailurePolicy>,
    runtime: Runtime,
    origin: Origin,
}

#[derive(Clone, Debug, Default)]
enum Origin {
    #[default]
    Template,
    Component {
        safe_to_restart: Option<bool>,
    },
}

impl Blueprint {
    pub(crate) fn of(
        batch: &RadixBatchSpec,
        deployment: Option<Result<Arc<RadixDeployment>, Arc<Undecodable>>>,
    ) -> Result<Self, Cause> {
        let longest_restart = batch.jobs.iter().map(|job| job.restart.len()).max().unwrap_or(0);
        spec::within("the length of a value of restart", longest_restart, RESTART_LIMIT)?;
        match (&batch.template, &batch.radix_deployment_job_ref) {
            (Some(template), None) => Self::from_template(PodTemplate::parse(&template.0)?),
            (None, Some(reference)) => {
                let invalid = |fault: String| {
                    Cause::new(INVALID_REFERENCE, format!("radixdeployment '{}' {fault}", reference.name))
                };
                let deployment = deployment
                    .ok_or_else(|| invalid("not found".into()))?
                    .map_err(|undecodable| invalid(format!("cannot be read: {}", undecodable.fault)))?;
                let component = (deployment.spec.jobs.iter())
                    .find(|component| component.name.eq_ignore_ascii_case(&reference.job))
                    .ok_or_else(|| {
                        invalid(format!("does not contain a job with name '{}'", reference.job))
                    })?;
                component::blueprint(&deployment, component, &reference.job)
            }
            _ => Err(spec::invalid("spec", "exactly one of template and radixDeploymentJobRef is required")),
        }
    }

    fn from_template(pod: PodTemplate) -> Result<Self, Cause> {
        if !matches!(text(&pod.spec, "restartPolicy"), "" | "Never") {
            let message =
                "spec.template.spec.restartPolicy: must be Never or unset; use backoffLimit for retries";
            return Err(Cause::new(INVALID_TEMPLATE, message));
        }
        Ok(Self { pod, ..Self::default() })
    }

    /// Why `job` cannot be started, if it cannot.
    pub(crate) fn admit(&self, job: &BatchJob) -> Result<(), Cause> {
        // Radix's rules on which Secrets a payload may come from are what keeps tenants apart.
        let radix_payload =
            job.payload_secret_ref.is_some() && matches!(self.origin, Origin::Component { .. });
        spec::refuse_unsupported([
            ("payloadSecretRef with radixDeploymentJobRef", radix_payload),
            ("runtime.nodeType", !self.runtime_of(job).node_type.is_empty()),
            ("node.gpu", job.node.as_ref().is_some_and(|node| !node.gpu.is_empty())),
        ])
    }

    /// The Job called `name` that runs `job`.
    pub(crate) fn job(&self, batch: &RadixBatch, job: &BatchJob, name: &str) -> Value {
        let mut labels = self.labels.clone();
        labels.extend([(BATCH_LABEL.into(), batch.name().into()), (JOB_LABEL.into(), job.name.clone())]);
        let mut pod = self.pod.clone();
        pod.labels.extend(labels.clone());
        pod.spec.insert("restartPolicy".into(), json!("Never"));
        overrides::apply(&mut pod, job, name);
        overrides::require_architecture(&mut pod, &self.runtime_of(job).architecture);
        let safe_to_evict = match self.origin {
            Origin::Template => job.safe_to_restart,
            Origin::Component { safe_to_restart } => Some(
                job.safe_to_restart.or(safe_to_restart).unwrap_or_else(|| component::is_long_lived(&pod)),
            ),
        };
        let eviction_key = "cluster-autoscaler.kubernetes.io/safe-to-evict";
        pod.annotations.extend(safe_to_evict.map(|safe| (eviction_key.into(), safe.to_string())));
        if let Some(payload) = &job.payload_secret_ref {
            overrides::mount_payload(
                &mut pod,
                payload,
                batch.spec.payload_path.as_deref().unwrap_or("/mnt/payload"),
            );
        }

        let mut failure_policy = job.failure_policy.as_ref().or(self.failure_policy.as_ref()).cloned();
        failure_policy
            .iter_mut()
            .flat_map(|policy| &mut policy.rules)
            .for_each(|rule| rule.on_exit_codes.values.sort());
        json!({
            "metadata": {
                "labels": labels,
                "annotations": self.job_annotations,
                "ownerReferences": [batch.controller_owner_ref(&())],
            },
            "spec": {
                "backoffLimit": job.backoff_limit.or(self.backoff_limit).unwrap_or(0),
                "podFailurePolicy": failure_policy,
                "template": pod.into_json(),
            },
        })
    }

    fn runtime_of<'a>(&'a self, job: &'a BatchJob) -> &'a Runtime {
        job.runtime.as_ref().unwrap_or(&self.runtime)
    }
}
