//! Resolves `spec.radixDeploymentJobRef` to a component, and applies Radix's defaults to that component's pods.
//!
//! A *component* is a job definition in a RadixDeployment of the Radix application platform.

use std::sync::Arc;

use drover_api::batch::DeploymentJobRef;
use drover_core::{
    conditions::Cause,
    names::{LABEL_LIMIT, is_dns_subdomain},
    quantity,
};
use drover_runtime::{Undecodable, template::PodTemplate};
use serde_json::{Value, json};

use super::deployment::{Component, RadixDeployment};
use crate::{options::Options, reasons};

/// The result of a cache lookup. It is `None` if the RadixDeployment does not exist.
pub(crate) type CachedDeployment = Option<Result<Arc<RadixDeployment>, Arc<Undecodable>>>;

/// A reference that has been resolved to a usable component.
pub(crate) struct ComponentRef {
    pub(super) deployment: Arc<RadixDeployment>,
    /// The index of the component in the deployment's `spec.jobs`.
    position: usize,
    /// The component's name as the batch spells it, which may differ in case. The labels use this spelling.
    pub(super) referred_as: String,
}

impl ComponentRef {
    pub(crate) fn resolve(
        reference: &DeploymentJobRef,
        deployment: CachedDeployment,
    ) -> Result<Self, Cause> {
        let invalid = |fault: String| {
            let message = format!("radixdeployment '{}' {fault}", reference.name);
            Cause::new(reasons::INVALID_DEPLOYMENT_REFERENCE, message)
        };
        let deployment = deployment
            .ok_or_else(|| invalid("not found".into()))?
            .map_err(|undecodable| invalid(format!("cannot be read: {}", undecodable.fault)))?;
        let (components, wanted) = (&deployment.spec.jobs, &reference.job);
        let position = components
            .iter()
            .position(|component| component.name.eq_ignore_ascii_case(wanted))
            .ok_or_else(|| invalid(format!("does not contain a job with name '{wanted}'")))?;
        let name = &components[position].name;
        if !is_dns_subdomain(name) || name.len() > LABEL_LIMIT {
            let fault = format!("names its job {name:?}, which is not a valid container name");
            return Err(invalid(fault));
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
}

impl Component {
    /// Whether the cluster autoscaler may evict `pod`, for a job that does not set this itself. By default
    /// it may evict a pod that can run for long, because such a pod would keep its node from being removed.
    pub(crate) fn is_safe_to_evict(&self, pod: &PodTemplate, options: &Options) -> bool {
        let threshold = options.safe_to_restart_threshold;
        let time_limit = pod.spec.get("activeDeadlineSeconds");
        let seconds = time_limit.and_then(Value::as_i64);
        let is_long_lived = seconds.is_none_or(|seconds| seconds >= threshold);
        self.safe_to_restart.unwrap_or(is_long_lived)
    }
}

/// Sets a missing memory limit to the request, if the request is above the namespace's default limit.
/// Otherwise that default would apply, and the API server would refuse the pod.
pub(crate) fn raise_memory_limit(pod: &mut PodTemplate, options: &Options) {
    if let Some(default_limit) = options.default_memory_limit
        && let Some(container) = pod.containers.first_mut()
        && let Some(resources) = container.get_mut("resources")
        && resources["limits"]["memory"].is_null()
        && let Some(request) = resources["requests"]["memory"].as_str()
        && quantity::nanos(request).is_some_and(|request| request > default_limit)
    {
        resources["limits"]["memory"] = json!(request);
    }
}
