//! Builds the nodes for the jobs of a RadixBatch. They come from the batch's spec and status, which
//! also cover jobs whose Job does not exist yet or was deleted.

use std::collections::HashMap;

use drover_api::batch::JOB_LABEL;
use drover_core::health::{Code, Health, Lifetime};

use super::{ChildIndex, Node, Severity, pod};
use crate::{
    kind::Kind,
    object::{BatchJob, Fields, Object},
};

pub(super) fn jobs(batch: &Object, index: &ChildIndex<'_>) -> Vec<Node> {
    let owned = index
        .children(batch)
        .into_iter()
        .filter(|child| child.kind == Kind::Job);
    let by_entry: HashMap<_, _> = owned.map(|job| (job.label(JOB_LABEL), job)).collect();
    let node = |job: BatchJob<'_>| {
        let mut pods = by_entry
            .get(job.name())
            .map(|object| index.children(object))
            .unwrap_or_default();
        pods.sort_by_key(|pod| pod.text("/metadata/creationTimestamp"));
        job_node(
            batch,
            job,
            pods.into_iter()
                .map(|pod| pod::node(pod, Lifetime::FromSpec))
                .collect(),
        )
    };
    batch.jobs().map(node).collect()
}

fn job_node(batch: &Object, job: BatchJob<'_>, pods: Vec<Node>) -> Node {
    let phase = job.phase();
    // Ignore the reason and message of a success, which needs no explanation, and those of a
    // previous run.
    let is_relevant = job.status["phase"] == phase && phase != "Succeeded";
    let status_field = |field| {
        if is_relevant {
            job.status.text(field)
        } else {
            ""
        }
    };
    let (reason, message) = (status_field("/reason"), status_field("/message"));
    let status = match phase {
        "Succeeded" => Code::Healthy,
        "Failed" => Code::Degraded,
        "Stopped" => Code::Suspended,
        _ => Code::Progressing,
    };
    let message = pod::with_detail(
        phase.to_lowercase(),
        if message.is_empty() { reason } else { message },
    );
    let is_blocked_waiting =
        phase == "Waiting" && !matches!(reason, "" | "Queued" | "PreviousRunEnding" | "Starting");
    let mut node = Node::new(
        Kind::Job,
        &job.job_name(),
        batch,
        Health { status, message },
        reason,
    )
    .blocked_if(is_blocked_waiting);

    // Only the latest pod can be the cause, and no pod is the cause if the job exceeded a deadline.
    let from_status = pods
        .is_empty()
        .then(|| last_pod_status(batch, job))
        .flatten();
    let latest = pods
        .last()
        .or(from_status.as_ref())
        .and_then(|pod| pod.cause.as_ref());
    if matches!(phase, "Active" | "Running" | "Failed")
        && !matches!(reason, "DeadlineExceeded" | "StartTimeout")
        && let Some(latest) = latest.filter(|cause| cause.severity > Severity::Normal)
    {
        node.cause = Some(latest.clone());
    }
    Node {
        children: pods,
        ..node
    }
}

/// Builds a node from the job's last pod status, if that shows a problem. This covers a pod that
/// was deleted or not listed.
fn last_pod_status(batch: &Object, job: BatchJob<'_>) -> Option<Node> {
    let attempt = job.status.list("/podStatuses").last()?;
    let (reason, message) = (attempt.text("/reason"), attempt.text("/message"));
    let (status, message) = match (
        attempt.text("/phase"),
        attempt["exitCode"].as_i64().unwrap_or(0),
    ) {
        ("Failed", 0) => (
            Code::Degraded,
            pod::with_detail(pod::with_detail("failed".into(), reason), message),
        ),
        ("Failed", code) => (Code::Degraded, pod::describe_exit(code, reason, message)),
        ("Pending", _) if !matches!(reason, "" | "ContainerCreating" | "PodInitializing") => {
            (Code::Progressing, pod::with_detail(reason.into(), message))
        }
        _ => return None,
    };
    Some(
        Node::new(
            Kind::Pod,
            attempt.text("/name"),
            batch,
            Health { status, message },
            reason,
        )
        .blocked_if(true),
    )
}
