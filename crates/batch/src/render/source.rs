//! What a batch's jobs are made from.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::conditions::Cause;
use drover_core::names::{LABEL_LIMIT, is_dns_subdomain};
use drover_runtime::{
    Undecodable, spec,
    template::{INVALID_TEMPLATE, PodTemplate, text},
};
use kube::Resource;
use serde_json::{Value, json};

use super::{Blueprint, component};
use crate::{
    Options,
    api::{RadixBatch, RadixBatchSpec},
    deployment::{Component, RadixDeployment},
    inputs::{Hold, Inputs},
};

pub(crate) const INVALID_REFERENCE: &str = "InvalidDeploymentReference";

pub(crate) enum Source {
    Template {
        pod: PodTemplate,
        payload_path: String,
    },
    Component {
        deployment: Arc<RadixDeployment>,
        position: usize,
        /// The component's name as the batch spells it, which is what the labels hold.
        referred_as: String,
    },
}

impl Source {
    pub(crate) fn of(
        batch: &RadixBatchSpec,
        deployment: Option<Result<Arc<RadixDeployment>, Arc<Undecodable>>>,
        options: &Options,
    ) -> Result<Self, Cause> {
        match (&batch.template, &batch.radix_deployment_job_ref) {
            (Some(_), None) if !options.allows_templates() => Err(Cause::new(
                "TemplatesNotAllowed",
                "spec.template is turned off on this cluster; see the controller's --inline-templates",
            )),
            (Some(template), None) => {
                let pod = PodTemplate::parse(&template.0)?;
                if !matches!(text(&pod.spec, "restartPolicy"), "" | "Never") {
                    let message = "spec.template.spec.restartPolicy: must be Never or unset; use backoffLimit for retries";
                    return Err(Cause::new(INVALID_TEMPLATE, message));
                }
                let payload_path = batch.payload_path.clone().filter(|path| !path.is_empty());
                Ok(Self::Template {
                    pod,
                    payload_path: payload_path.unwrap_or_else(|| "/mnt/payload".into()),
                })
            }
            (None, Some(reference)) => {
                let invalid = |fault: String| {
                    Cause::new(
                        INVALID_REFERENCE,
                        format!("radixdeployment '{}' {fault}", reference.name),
                    )
                };
                let deployment = deployment
                    .ok_or_else(|| invalid("not found".into()))?
                    .map_err(|undecodable| {
                        invalid(format!("cannot be read: {}", undecodable.fault))
                    })?;
                let position = (deployment.spec.jobs.iter())
                    .position(|component| component.name.eq_ignore_ascii_case(&reference.job))
                    .ok_or_else(|| {
                        invalid(format!(
                            "does not contain a job with name '{}'",
                            reference.job
                        ))
                    })?;
                let name = &deployment.spec.jobs[position].name;
                if !is_dns_subdomain(name) || name.len() > LABEL_LIMIT {
                    return Err(invalid(format!(
                        "calls its job {name:?}, which no container can be called"
                    )));
                }
                Ok(Self::Component {
                    deployment,
                    position,
                    referred_as: reference.job.clone(),
                })
            }
            _ => Err(spec::invalid(
                "spec",
                "exactly one of template and radixDeploymentJobRef is required",
            )),
        }
    }

    pub(crate) fn component(&self) -> Option<&Component> {
        match self {
            Self::Template { .. } => None,
            Self::Component {
                deployment,
                position,
                ..
            } => deployment.spec.jobs.get(*position),
        }
    }

    pub(crate) fn blueprint(&self, inputs: &Inputs, options: &Options) -> Result<Blueprint, Hold> {
        match self {
            Self::Template { pod, payload_path } => Ok(Blueprint {
                pod: pod.clone(),
                payload_path: payload_path.clone(),
                ..Blueprint::default()
            }),
            Self::Component {
                deployment,
                position,
                referred_as,
            } => component::blueprint(
                deployment,
                &deployment.spec.jobs[*position],
                referred_as,
                inputs,
                options,
            ),
        }
    }

    /// The Service of the job whose pods have `labels`; `None` if they have no ports.
    pub(crate) fn service(
        &self,
        batch: &RadixBatch,
        labels: &BTreeMap<String, String>,
    ) -> Option<Value> {
        let port = |name: &str, number: &Value, protocol: &str| json!({"name": name, "port": number, "targetPort": number, "protocol": protocol});
        let ports: Vec<_> = match self {
            Self::Component {
                deployment,
                position,
                ..
            } => deployment.spec.jobs[*position]
                .ports
                .iter()
                .map(|own| port(&own.name, &json!(own.port), "TCP"))
                .collect(),
            Self::Template { pod, .. } => {
                let declared = pod
                    .containers
                    .first()?
                    .get("ports")?
                    .as_array()?
                    .iter()
                    .map(|own| {
                        let (number, protocol) = (
                            &own["containerPort"],
                            own["protocol"].as_str().unwrap_or("TCP"),
                        );
                        // A Service with several ports needs a name for each.
                        port(
                            own["name"]
                                .as_str()
                                .unwrap_or(&format!("{}-{number}", protocol.to_lowercase())),
                            number,
                            protocol,
                        )
                    });
                declared.collect()
            }
        };
        let metadata =
            || json!({"labels": labels, "ownerReferences": [batch.controller_owner_ref(&())]});
        (!ports.is_empty()).then(|| json!({"metadata": metadata(), "spec": {"type": "ClusterIP", "selector": labels, "ports": ports}}))
    }
}
