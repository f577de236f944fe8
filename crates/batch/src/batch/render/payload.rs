//! A job's payload: the input text in an item of `spec.jobs`, which is mounted in the pod as the file `payload`.

use drover_api::batch::BatchJob;
use drover_core::{conditions::Cause, names::is_dns_subdomain};
use drover_runtime::template::PodTemplate;
use serde_json::json;

use crate::{
    batch::item::Item,
    inputs::{Blocked, Inputs, Kind, Query},
    model::template::list_at,
    radix::resources::check_payload,
    reasons::{INVALID_PAYLOAD, PAYLOAD_NOT_FOUND},
};

const VOLUME: &str = "job-payload";
/// The kubelet projects this annotation into a file, so an inline payload needs no object of its own.
const ANNOTATION: &str = "drover.dev/payload";

/// Checks that the payload of `item`, if it has one, can be mounted at `path`.
pub(in crate::batch) fn check(
    item: &Item<'_>,
    path: &str,
    inputs: &Inputs<'_>,
) -> Result<(), Blocked> {
    if item.spec.payload.is_some() && path.is_empty() {
        let message = "the job has a payload, but its component has no payload.path";
        return Err(Blocked::Terminal(Cause::new(INVALID_PAYLOAD, message)));
    }
    let Some(reference) = &item.spec.payload_secret_ref else {
        return Ok(());
    };
    let name = &reference.name;
    if !is_dns_subdomain(name) {
        let message = format!("payloadSecretRef.name: {name:?} is not a valid name for a Secret");
        return Err(Blocked::Terminal(Cause::new(INVALID_PAYLOAD, message)));
    }
    let Some(secret) = inputs.get(Query::Get(Kind::SECRET, name.clone()))?.first() else {
        let message = format!("there is no Secret {name}");
        return Err(Blocked::waiting(PAYLOAD_NOT_FOUND, message));
    };
    if let Some(component) = item.component() {
        check_payload(secret, component)?;
    }
    if !secret.data.contains_key(&reference.key) {
        let message = format!("Secret {name} has no key {:?}", reference.key);
        return Err(Blocked::waiting(PAYLOAD_NOT_FOUND, message));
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
    if let Some(container) = pod.containers.first_mut()
        && let Some(mounts) = list_at(container, "volumeMounts")
    {
        mounts.push(json!({"name": VOLUME, "mountPath": path, "readOnly": true}));
    }
}
