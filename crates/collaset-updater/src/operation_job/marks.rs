//! The marks by which an OperationJob asks a pod's set to replace or restart the pod.

use drover_core::meta::MetaExt;
use drover_runtime::Write;
use kube::ResourceExt;
use serde_json::json;

use crate::{
    api::{OperationJob, keys},
    model::{
        pod::Pod,
        restart::{DONE_ANNOTATION, REQUEST_ANNOTATION, RestartRequest},
    },
};

/// KusionStack's controller puts this finalizer on the pods that any job replaces, and gives the label
/// `to-replace` the value `true`.
const KUSIONSTACK_FINALIZER: &str = "finalizer.operationjob.kusionstack.io/replace-protected";

/// The finalizer keeps a replaced pod until the job has stored the name of its successor.
fn finalizer(job: &OperationJob) -> String {
    format!("drover.dev/operation-job-{}", job.uid_str())
}

/// Asks for the replacement of `pod`. Returns `None` if the pod has all marks.
pub(super) fn request_replacement(job: &OperationJob, pod: &Pod) -> Option<Write> {
    Write::add_finalizer(pod, &finalizer(job)).or_else(|| {
        let patch = json!({"metadata": {"labels": {keys::TO_REPLACE_LABEL: job.uid_str()}}});
        (!pod.has_label(keys::TO_REPLACE_LABEL)).then(|| Write::patch(pod, patch))
    })
}

pub(super) fn request_restart(job: &OperationJob, pod: &Pod, containers: &[String]) -> Write {
    let request = RestartRequest {
        job: job.uid_str().to_owned(),
        containers: containers.to_vec(),
        delay_seconds: job.spec.operation_delay_seconds,
    };
    Write::annotate(pod, REQUEST_ANNOTATION, Some(&json!(request).to_string()))
}

/// Removes the job's marks from `pod`, which cancels what has not been done. Returns `None` if it has none.
pub(super) fn release(job: &OperationJob, pod: &Pod) -> Option<Write> {
    let mut metadata = json!({});
    let mut finalizers = pod.finalizers().to_vec();
    finalizers.retain(|name| *name != finalizer(job) && name != KUSIONSTACK_FINALIZER);
    if finalizers != pod.finalizers() {
        metadata["finalizers"] = json!(finalizers);
    }
    let label = pod.label(keys::TO_REPLACE_LABEL);
    if label == Some(job.uid_str())
        || (label == Some("true") && pod.has_finalizer(KUSIONSTACK_FINALIZER))
    {
        metadata["labels"] = json!({keys::TO_REPLACE_LABEL: null});
    }
    if RestartRequest::of(&pod.view).is_some_and(|request| request.job == job.uid_str()) {
        metadata["annotations"] = json!({REQUEST_ANNOTATION: null, DONE_ANNOTATION: null});
    }
    (metadata != json!({})).then(|| Write::patch(pod, json!({"metadata": metadata})))
}
