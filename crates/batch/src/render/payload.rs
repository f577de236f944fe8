//! A job's input, which its pod finds as the file `payload`.

use drover_core::conditions::Cause;
use drover_core::names::is_dns_subdomain;
use drover_runtime::template::PodTemplate;
use serde_json::json;

use super::overrides::list_at;
use crate::{
    api::{BATCH_LABEL, BatchJob},
    deployment::Component,
    inputs::{Hold, Inputs, Kind, Query},
};

const VOLUME: &str = "job-payload";
/// The kubelet makes a file of it, so an inline payload needs no object of its own.
const ANNOTATION: &str = "drover.dev/payload";
const INVALID: &str = "InvalidPayload";

pub(super) fn check(
    job: &BatchJob,
    component: Option<&Component>,
    path: &str,
    inputs: &Inputs,
) -> Result<(), Hold> {
    if job.payload.is_some() && path.is_empty() {
        return Err(Hold::Hopeless(Cause::new(
            INVALID,
            "the job has a payload, and its component no payload.path",
        )));
    }
    let Some(reference) = &job.payload_secret_ref else {
        return Ok(());
    };
    let name = &reference.name;
    if !is_dns_subdomain(name) {
        return Err(Hold::Hopeless(Cause::new(
            INVALID,
            format!("payloadSecretRef.name: no Secret can be called {name:?}"),
        )));
    }
    let wait = |reason, message| Err(Hold::Waiting(Cause::new(reason, message)));
    let Some(secret) = inputs
        .get(Query::Named(Kind::Secret, name.clone()))?
        .first()
    else {
        return wait("PayloadNotFound", format!("there is no Secret {name}"));
    };
    // These labels are all that keeps a batch's author from mounting, or probing, any Secret.
    if let Some(component) = component
        && !(secret.label("radix-job-type") == Some("job-scheduler")
            && secret.label("radix-component") == Some(&component.name)
            && secret.label(BATCH_LABEL).is_some())
    {
        let labels = format!(
            "radix-job-type=job-scheduler, radix-component={} and {BATCH_LABEL}",
            component.name
        );
        return wait(
            INVALID,
            format!("Secret {name} is no payload: it needs the labels {labels}"),
        );
    }
    if !secret.data.contains_key(&reference.key) {
        return wait(
            "PayloadNotFound",
            format!("Secret {name} has no key {:?}", reference.key),
        );
    }
    Ok(())
}

pub(super) fn mount(pod: &mut PodTemplate, job: &BatchJob, path: &str) {
    let volume = match (&job.payload_secret_ref, &job.payload) {
        _ if path.is_empty() => return,
        (Some(secret), _) => {
            json!({"name": VOLUME, "secret": {"secretName": secret.name, "items": [{"key": secret.key, "path": "payload"}]}})
        }
        (None, Some(payload)) => {
            pod.annotations.insert(ANNOTATION.into(), payload.clone());
            let field = json!({"fieldPath": format!("metadata.annotations['{ANNOTATION}']")});
            json!({"name": VOLUME, "downwardAPI": {"items": [{"path": "payload", "fieldRef": field}]}})
        }
        (None, None) => return,
    };
    if let Some(volumes) = list_at(&mut pod.spec, "volumes") {
        volumes.push(volume);
    }
    if let Some(mounts) = pod
        .containers
        .first_mut()
        .and_then(|container| list_at(container, "volumeMounts"))
    {
        mounts.push(json!({"name": VOLUME, "mountPath": path, "readOnly": true}));
    }
}
