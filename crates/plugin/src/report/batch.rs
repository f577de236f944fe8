//! Builds the tree nodes for the jobs of a RadixBatch.
//!
//! A RadixBatch lists jobs in `spec.jobs`, and its controller creates a Kubernetes Job for each.
//! The tree nodes come from the batch's spec and status, which also cover a job whose Job does not
//! exist yet or was deleted.

use std::collections::HashMap;

use drover_api::batch::{FailureCount, JOB_LABEL};
use drover_core::health::{Code, Health, Lifetime};
use serde::Serialize;

use super::{ChildIndex, Severity, TreeNode, pod};
use crate::{
    kind::Kind,
    object::{BatchJob, Fields, Object},
};

/// All failed items of an array. Only the latest of them have a tree node.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct FailedItems {
    /// A list such as `3,17-20`.
    pub(crate) indexes: String,
    pub(crate) causes: Vec<FailureCount>,
}

impl FailedItems {
    pub(super) fn of(batch: &Object) -> Option<Self> {
        let status = batch.array()?.status;
        (!status.failed.is_empty()).then(|| Self {
            indexes: status.failed.to_string(),
            causes: status.failures,
        })
    }
}

pub(super) fn jobs(batch: &Object, index: &ChildIndex<'_>) -> Vec<TreeNode> {
    let owned = index
        .children(batch)
        .into_iter()
        .filter(|child| child.kind == Kind::Job);
    let jobs_by_name: HashMap<_, _> = owned.map(|job| (job.label(JOB_LABEL), job)).collect();
    let node = |job: BatchJob<'_>| {
        let kubernetes_job = jobs_by_name.get(job.name());
        let mut pods = kubernetes_job
            .map(|object| index.children(object))
            .unwrap_or_default();
        pods.sort_by_key(|pod| pod.text("/metadata/creationTimestamp"));
        let has_open_pod = pods
            .iter()
            .any(|pod| matches!(pod.text("/status/phase"), "Pending" | "Running"));
        let pods = pods
            .into_iter()
            .map(|pod| pod::node(pod, Lifetime::FromSpec, index));
        let node = job_node(batch, job, pods.collect());
        match kubernetes_job {
            Some(object) if !has_open_pod && !job.is_done() => {
                with_refused_pod(node, object, index)
            }
            _ => node,
        }
    };
    batch.jobs().map(node).collect()
}

/// Makes it the cause of `node` that the API server has refused the next pod of `job`, if an event says so.
fn with_refused_pod(node: TreeNode, job: &Object, index: &ChildIndex<'_>) -> TreeNode {
    let pods = index.children(job);
    let last_created = pods
        .iter()
        .filter_map(|pod| pod.time("/metadata/creationTimestamp"))
        .max();
    let is_refusal = |event: &&Object| {
        event.text("/reason") == "FailedCreate" && event.last_seen() > last_created
    };
    let Some(event) = index.events(job).find(is_refusal) else {
        return node;
    };
    let refusal = event
        .text("/message")
        .trim_start_matches("Error creating: ");
    let health = Health {
        status: node.status,
        message: format!("cannot create a pod: {refusal}"),
    };
    TreeNode {
        children: node.children,
        ..TreeNode::new(
            Kind::Job,
            job.namespace(),
            job.name(),
            health,
            "FailedCreate",
        )
    }
    .at_least(Severity::Blocked)
    .with_quota(index)
}

fn job_node(batch: &Object, job: BatchJob<'_>, pods: Vec<TreeNode>) -> TreeNode {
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
    // The listed reasons are the normal steps before a job starts.
    let is_held = matches!(
        reason,
        "WaitingForPredecessor" | "WaitingForTrial" | "TrialFailed" | "MaxFailedExceeded"
    );
    let is_blocked = phase == "Waiting"
        && !is_held
        && !matches!(reason, "" | "Queued" | "PreviousRunEnding" | "Starting");
    let mut node = TreeNode::new(
        Kind::Job,
        batch.namespace(),
        &job.kubernetes_job_name(),
        Health { status, message },
        reason,
    );
    if is_blocked {
        node = node.at_least(Severity::Blocked);
    }

    // Only the latest pod can be the cause, and no pod is the cause if the job exceeded a deadline.
    let pod_from_status = if pods.is_empty() {
        last_pod_status(batch, job)
    } else {
        None
    };
    let latest_cause = pods
        .last()
        .or(pod_from_status.as_ref())
        .and_then(|pod| pod.cause.as_ref());
    if matches!(phase, "Active" | "Running" | "Failed")
        && !matches!(reason, "DeadlineExceeded" | "StartTimeout")
        && let Some(latest_cause) = latest_cause
        && latest_cause.severity > Severity::Normal
    {
        node.cause = Some(latest_cause.clone());
    }
    TreeNode {
        children: pods,
        ..node
    }
}

/// Builds a tree node from the last item of the job's `podStatuses`, if that shows a problem. This
/// covers a pod that was deleted or not listed.
fn last_pod_status(batch: &Object, job: BatchJob<'_>) -> Option<TreeNode> {
    let pod_status = job.status.list("/podStatuses").last()?;
    let (reason, message) = (pod_status.text("/reason"), pod_status.text("/message"));
    let (status, message) = match (
        pod_status.text("/phase"),
        pod_status["exitCode"].as_i64().unwrap_or(0),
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
        TreeNode::new(
            Kind::Pod,
            batch.namespace(),
            pod_status.text("/name"),
            Health { status, message },
            reason,
        )
        .at_least(Severity::Blocked),
    )
}
