//! Validates the part of a batch's spec from which its Jobs are made: `template` or `radixDeploymentJobRef`.

use drover_api::batch::RadixBatchSpec;
use drover_core::conditions::Cause;
use drover_runtime::{
    spec,
    template::{INVALID_TEMPLATE, PodTemplate, text},
};
use serde_json::Value;

use crate::{
    inputs::{Blocked, Inputs},
    model::template::JobTemplate,
    options::Options,
    radix::{self, CachedDeployment, Component, ComponentRef},
    reasons,
};

const DEFAULT_PAYLOAD_PATH: &str = "/mnt/payload";

/// What the Jobs of a batch are made from.
pub(super) enum ValidatedSpec {
    /// The batch has a pod template in `spec.template`.
    Inline(JobTemplate),
    /// The batch refers to a component, which is a job definition in a RadixDeployment of the Radix platform.
    Component(ComponentRef),
}

impl ValidatedSpec {
    /// `template` is the parsed JSON of `spec.template`.
    pub(super) fn new(
        spec: &RadixBatchSpec,
        template: Option<Value>,
        deployment: CachedDeployment,
        options: &Options,
    ) -> Result<Self, Cause> {
        match (template, &spec.radix_deployment_job_ref) {
            (Some(_), None) if !options.allows_templates() => Err(Cause::new(
                reasons::TEMPLATES_NOT_ALLOWED,
                "spec.template is turned off on this cluster; see the controller's --inline-templates",
            )),
            (Some(template), None) => {
                let pod = PodTemplate::parse(template)?;
                if !matches!(text(&pod.spec, "restartPolicy"), "" | "Never") {
                    let message = "spec.template.spec.restartPolicy: must be Never or unset; use backoffLimit for retries";
                    return Err(Cause::new(INVALID_TEMPLATE, message));
                }
                let payload_path = spec.payload_path.as_deref().filter(|path| !path.is_empty());
                Ok(Self::Inline(JobTemplate {
                    pod,
                    payload_path: payload_path.unwrap_or(DEFAULT_PAYLOAD_PATH).to_owned(),
                    ..JobTemplate::default()
                }))
            }
            (None, Some(reference)) => {
                ComponentRef::resolve(reference, deployment).map(Self::Component)
            }
            _ => Err(spec::invalid(
                "spec",
                "exactly one of template and radixDeploymentJobRef is required",
            )),
        }
    }

    pub(super) fn component(&self) -> Option<&Component> {
        match self {
            Self::Inline(_) => None,
            Self::Component(reference) => Some(reference.component()),
        }
    }

    pub(super) fn job_template(
        &self,
        inputs: &Inputs<'_>,
        options: &Options,
    ) -> Result<JobTemplate, Blocked> {
        match self {
            Self::Inline(template) => Ok(template.clone()),
            Self::Component(reference) => radix::job_template(reference, inputs, options),
        }
    }

    /// The `ports` of the first container in an inline template.
    pub(super) fn inline_ports(&self) -> &[Value] {
        let container = match self {
            Self::Inline(template) => template.pod.containers.first(),
            Self::Component(_) => None,
        };
        let ports = container.and_then(|container| container.get("ports")?.as_array());
        ports.map_or(&[], Vec::as_slice)
    }

    /// Whether the pods declare ports, so that each Job gets a Service.
    pub(super) fn has_ports(&self) -> bool {
        !self.inline_ports().is_empty()
            || self
                .component()
                .is_some_and(|component| !component.ports.is_empty())
    }
}
