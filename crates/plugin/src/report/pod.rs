//! Describes a pod's problem in plain words.

use drover_core::{
    conditions,
    health::{self, Code, Health, Lifetime},
    pod::{ContainerStatus, Failure, PodView, Terminated},
};
use serde::Deserialize;

use super::Node;
use crate::{kind::Kind, object::Object};

pub(super) fn node(object: &Object, lifetime: Lifetime) -> Node {
    let Ok(pod) = PodView::deserialize(&object.json) else {
        return Node::without_children(object);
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
    let plain = describe_container(&pod, &health.message);
    health.message = plain.clone().unwrap_or(health.message);
    let is_unschedulable = conditions::find(&pod.status.conditions, "PodScheduled").is_some();
    let reason = failure.as_ref().map_or("", |failure| &failure.reason);
    let mut node = Node::new(Kind::Pod, object.name(), object, health, reason);
    if let (Some(cause), Some(plain)) = (&mut node.cause, plain) {
        cause.message = format!("pod {}, {plain}", object.name());
    }
    node.blocked_if(failure.is_some() || is_unschedulable)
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
        return last_exit.map(exit);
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
        "CrashLoopBackOff" => format!("keeps crashing; last {}", exit(last_exit?)),
        "ContainerCreating" | "PodInitializing" => "has not started yet".into(),
        _ => return None,
    })
}

fn exit(exit: &Terminated) -> String {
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
