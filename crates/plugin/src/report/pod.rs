//! Builds the tree node for a pod, and describes the pod's problem in plain words.

use drover_core::{
    conditions,
    health::{self, Code, Health, Lifetime},
    pod::{ContainerStatus, Failure, PodView, Terminated},
};
use serde::Deserialize;

use super::TreeNode;
use crate::{kind::Kind, object::Object};

pub(super) fn node(object: &Object, lifetime: Lifetime) -> TreeNode {
    let Ok(pod) = PodView::deserialize(&object.json) else {
        return TreeNode::without_children(object);
    };
    let is_long_running = lifetime == Lifetime::LongRunning;
    let failure =
        Failure::of(&pod).filter(|failure| is_long_running || failure.reason != "Completed");
    let mut health = match &failure {
        // Even a clean exit is a failure for a long-running pod.
        Some(failure) if is_long_running => Health {
            status: Code::Degraded,
            message: failure.message.clone(),
        },
        _ => health::of_pod(&pod, lifetime),
    };
    let description = describe_container(&pod, &health.message);
    health.message = description.clone().unwrap_or(health.message);
    // `PodView` keeps the condition `PodScheduled` only while it is not true.
    let is_unschedulable = conditions::find(&pod.status.conditions, "PodScheduled").is_some();
    let reason = failure.as_ref().map_or("", |failure| &failure.reason);
    let mut node = TreeNode::new(Kind::Pod, object.namespace(), object.name(), health, reason);
    if let (Some(cause), Some(description)) = (&mut node.cause, description) {
        cause.message = format!("pod {}, {description}", object.name());
    }
    if failure.is_some() || is_unschedulable {
        node.into_blocked()
    } else {
        node
    }
}

/// Rewords a health message that is about a container. `drover-core` has already chosen the
/// container.
fn describe_container(pod: &PodView, health_message: &str) -> Option<String> {
    let mut containers = pod
        .status
        .init_container_statuses
        .iter()
        .chain(&pod.status.container_statuses);
    containers.find_map(|container| {
        let rest = health_message.strip_prefix(&format!("container {:?} ", container.name))?;
        Some(format!(
            "container {}: {}",
            container.name,
            container_problem(pod, container).unwrap_or_else(|| rest.into())
        ))
    })
}

fn container_problem(pod: &PodView, container: &ContainerStatus) -> Option<String> {
    let last_exit = container
        .state
        .terminated
        .as_deref()
        .or(container.last_state.terminated.as_deref());
    let Some(waiting) = container.state.waiting.as_deref() else {
        return last_exit.map(describe_terminated);
    };
    let mut specs = pod.spec.containers.iter().chain(&pod.spec.init_containers);
    let image = &specs.find(|spec| spec.name == container.name)?.image;
    let is_missing = [": not found", "manifest unknown"]
        .iter()
        .any(|phrase| waiting.message.contains(phrase));
    Some(match &*waiting.reason {
        "ErrImagePull" | "ImagePullBackOff" if is_missing => format!("image not found: {image}"),
        "ErrImagePull" | "ImagePullBackOff" => {
            with_detail(format!("cannot pull image {image}"), &waiting.message)
        }
        "InvalidImageName" => format!("invalid image name: {image}"),
        "CreateContainerConfigError" => {
            with_detail("cannot be configured".into(), &waiting.message)
        }
        "CrashLoopBackOff" => format!("keeps crashing; last {}", describe_terminated(last_exit?)),
        "ContainerCreating" | "PodInitializing" => "has not started yet".into(),
        _ => return None,
    })
}

fn describe_terminated(exit: &Terminated) -> String {
    describe_exit(exit.exit_code.into(), &exit.reason, &exit.message)
}

/// Describes how a container terminated.
pub(super) fn describe_exit(code: i64, reason: &str, message: &str) -> String {
    let how = match reason {
        "OOMKilled" => "ran out of memory".into(),
        "" | "Error" | "Completed" => format!("exited with code {code}"),
        reason => format!("exited with code {code} ({reason})"),
    };
    with_detail(how, message)
}

pub(super) fn with_detail(message: String, detail: &str) -> String {
    if detail.trim().is_empty() {
        message
    } else {
        format!("{message}: {}", detail.trim())
    }
}
