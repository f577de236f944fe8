//! The jobs of a RadixBatch. Its status knows of those that have no Job yet, or no more.

use std::collections::HashMap;

use drover_core::health::{Code, Health, Lifetime};

use super::{Family, Node, Weight, pod};
use crate::{
    kind::Kind,
    object::{BatchJob, Fields, Object},
};

const JOB_LABEL: &str = "radix-batch-job-name";

pub(super) fn jobs(batch: &Object, family: &Family<'_>) -> Vec<Node> {
    let owned = family
        .children(batch)
        .into_iter()
        .filter(|child| child.kind == Kind::Job);
    let by_entry: HashMap<_, _> = owned.map(|job| (job.label(JOB_LABEL), job)).collect();
    let node = |job: BatchJob<'_>| {
        let mut pods = by_entry
            .get(job.name())
            .map(|made| family.children(made))
            .unwrap_or_default();
        pods.sort_by_key(|pod| pod.text("/metadata/creationTimestamp"));
        of(
            batch,
            job,
            pods.into_iter()
                .map(|pod| pod::node(pod, Lifetime::FromSpec))
                .collect(),
        )
    };
    batch.jobs().map(node).collect()
}

fn of(batch: &Object, job: BatchJob<'_>, pods: Vec<Node>) -> Node {
    let phase = job.phase();
    // A success needs no explanation, and that of an earlier run is out of date.
    let is_telling = job.status["phase"] == phase && phase != "Succeeded";
    let said = |field| {
        if is_telling {
            job.status.text(field)
        } else {
            ""
        }
    };
    let (reason, message) = (said("/reason"), said("/message"));
    let status = match phase {
        "Succeeded" => Code::Healthy,
        "Failed" => Code::Degraded,
        "Stopped" => Code::Suspended,
        _ => Code::Progressing,
    };
    let message = pod::detailed(
        phase.to_lowercase(),
        if message.is_empty() { reason } else { message },
    );
    let is_held =
        phase == "Waiting" && !matches!(reason, "" | "Queued" | "PreviousRunEnding" | "Starting");
    let mut node = Node::new(
        Kind::Job,
        &job.full_name(),
        batch,
        Health { status, message },
        reason,
    )
    .obstructed_if(is_held);

    // Only the latest attempt counts, and the pod of a job whose time was up is not to blame.
    let remembered = pods.is_empty().then(|| last_attempt(batch, job)).flatten();
    let latest = pods
        .last()
        .or(remembered.as_ref())
        .and_then(|pod| pod.cause.as_ref());
    if matches!(phase, "Active" | "Running" | "Failed")
        && !matches!(reason, "DeadlineExceeded" | "StartTimeout")
        && let Some(latest) = latest.filter(|cause| cause.weight > Weight::Routine)
    {
        node.cause = Some(latest.clone());
    }
    Node {
        children: pods,
        ..node
    }
}

/// What the status says of a pod in trouble that is gone, or was not read.
fn last_attempt(batch: &Object, job: BatchJob<'_>) -> Option<Node> {
    let attempt = job.status.list("/podStatuses").last()?;
    let (reason, message) = (attempt.text("/reason"), attempt.text("/message"));
    let (status, message) = match (
        attempt.text("/phase"),
        attempt["exitCode"].as_i64().unwrap_or(0),
    ) {
        ("Failed", 0) => (
            Code::Degraded,
            pod::detailed(pod::detailed("failed".into(), reason), message),
        ),
        ("Failed", code) => (Code::Degraded, pod::ending(code, reason, message)),
        ("Pending", _) if !matches!(reason, "" | "ContainerCreating" | "PodInitializing") => {
            (Code::Progressing, pod::detailed(reason.into(), message))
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
        .obstructed_if(true),
    )
}
