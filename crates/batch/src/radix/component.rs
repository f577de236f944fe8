//! The job component to which `spec.radixDeploymentJobRef` refers.

use std::sync::Arc;

use drover_api::batch::DeploymentJobRef;
use drover_core::{
    conditions::Cause,
    names::{LABEL_LIMIT, is_dns_subdomain},
    quantity,
};
use drover_runtime::{Undecodable, template::PodTemplate};
use serde_json::Value;

use super::{
    deployment::{Component, RadixDeployment},
    template,
};
use crate::{
    inputs::{Blocked, Inputs},
    model::template::JobTemplate,
    options::Options,
    reasons,
};

/// A reference that has been resolved to a usable component.
pub(crate) struct ComponentRef {
    deployment: Arc<RadixDeployment>,
    /// The index of the component in the deployment's `spec.jobs`.
    position: usize,
    /// The component's name as the batch spells it. The labels hold this spelling.
    referred_as: String,
}

impl ComponentRef {
    pub(crate) fn resolve(
        reference: &DeploymentJobRef,
        deployment: Option<Result<Arc<RadixDeployment>, Arc<Undecodable>>>,
    ) -> Result<Self, Cause> {
        let invalid = |fault: String| {
            let message = format!("radixdeployment '{}' {fault}", reference.name);
            Cause::new(reasons::INVALID_DEPLOYMENT_REFERENCE, message)
        };
        let deployment = deployment
            .ok_or_else(|| invalid("not found".into()))?
            .map_err(|undecodable| invalid(format!("cannot be read: {}", undecodable.fault)))?;
        let components = &deployment.spec.jobs;
        let position = components
            .iter()
            .position(|component| component.name.eq_ignore_ascii_case(&reference.job))
            .ok_or_else(|| {
                invalid(format!(
                    "does not contain a job with name '{}'",
                    reference.job
                ))
            })?;
        let name = &components[position].name;
        if !is_dns_subdomain(name) || name.len() > LABEL_LIMIT {
            return Err(invalid(format!(
                "names its job {name:?}, which is not a valid container name"
            )));
        }
        Ok(Self {
            deployment,
            position,
            referred_as: reference.job.clone(),
        })
    }

    pub(crate) fn component(&self) -> &Component {
        &self.deployment.spec.jobs[self.position]
    }

    pub(crate) fn job_template(
        &self,
        inputs: &Inputs<'_>,
        options: &Options,
    ) -> Result<JobTemplate, Blocked> {
        template::render(
            &self.deployment,
            self.component(),
            &self.referred_as,
            inputs,
            options,
        )
    }
}

impl Component {
    /// Whether the cluster autoscaler may evict `pod`, if its job does not say. By default it may evict a
    /// pod that can run for long, because such a pod would keep its node from being removed.
    pub(crate) fn is_safe_to_evict(&self, pod: &PodTemplate, options: &Options) -> bool {
        let time_limit = pod
            .spec
            .get("activeDeadlineSeconds")
            .and_then(Value::as_i64);
        let is_long_lived =
            time_limit.is_none_or(|limit| limit >= options.safe_to_restart_threshold);
        self.safe_to_restart.unwrap_or(is_long_lived)
    }

    /// Sets a missing memory limit to the request, if the request is above the namespace's default limit.
    /// Otherwise that default would apply, and the API server would refuse the pod.
    pub(crate) fn raise_memory_limit(pod: &mut PodTemplate, options: &Options) {
        let resources = pod
            .containers
            .first_mut()
            .and_then(|container| container.get_mut("resources"));
        let Some((resources, default)) = resources.zip(options.default_memory_limit) else {
            return;
        };
        let request = resources["requests"]["memory"].clone();
        if resources["limits"]["memory"].is_null()
            && request
                .as_str()
                .and_then(quantity::nanos)
                .is_some_and(|request| request > default)
        {
            resources["limits"]["memory"] = request;
        }
    }
}
