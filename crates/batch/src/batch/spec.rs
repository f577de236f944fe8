//! Validates the part of a batch's spec from which its Jobs are made: `jobMetadata`, and `template` or
//! `radixDeploymentJobRef`.

use drover_api::batch::{JobMetadata, RadixBatchSpec};
use drover_core::{
    conditions::Cause,
    names::{is_label_key, is_label_value},
};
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
const JOB_METADATA_LIMIT: usize = 64 << 10;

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
        validate_job_metadata(&spec.job_metadata)?;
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

/// The API server's refusal would be taken for a fault of each single job, and fail it.
fn validate_job_metadata(metadata: &JobMetadata) -> Result<(), Cause> {
    let invalid =
        |map: &str, fault: String| Err(spec::invalid(&format!("spec.jobMetadata.{map}"), &fault));
    for (key, value) in &metadata.labels {
        if !is_label_key(key) || !is_label_value(value) {
            return invalid("labels", format!("{key:?}: {value:?} is not a valid label"));
        }
    }
    let mut keys = metadata.annotations.keys();
    if let Some(key) = keys.find(|key| !is_label_key(&key.to_lowercase())) {
        return invalid("annotations", format!("{key:?} is not a valid key"));
    }
    let size = spec::json_size(metadata);
    spec::within(
        "the size of spec.jobMetadata in bytes",
        size,
        JOB_METADATA_LIMIT,
    )
    .map(drop)
}
