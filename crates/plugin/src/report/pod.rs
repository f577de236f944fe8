//! What is wrong with a pod, in plain words.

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
        return Node::own(object);
    };
    let serves = lifetime == Lifetime::LongRunning;
    let failure = Failure::of(&pod).filter(|failure| serves || failure.reason != "Completed");
    let mut health = match &failure {
        // Even a clean exit fails a pod that is meant to serve.
        Some(failure) if serves => Health {
            status: Code::Degraded,
            message: failure.message.clone(),
        },
        _ => health::of_pod(&pod, lifetime),
    };
    let plain = plain_words(&pod, &health.message);
    health.message = plain.clone().unwrap_or(health.message);
    let is_unschedulable = conditions::find(&pod.status.conditions, "PodScheduled").is_some();
    let reason = failure.as_ref().map_or("", |failure| &failure.reason);
    let mut node = Node::new(Kind::Pod, object.name(), object, health, reason);
    if let (Some(cause), Some(plain)) = (&mut node.cause, plain) {
        cause.words = format!("pod {}, {plain}", object.name());
    }
    node.obstructed_if(failure.is_some() || is_unschedulable)
}

/// Rewords a verdict that blames a container. Which one to blame is left to the core.
fn plain_words(pod: &PodView, verdict: &str) -> Option<String> {
    let mut containers = pod
        .status
        .init_container_statuses
        .iter()
        .chain(&pod.status.container_statuses);
    containers.find_map(|container| {
        let said = verdict.strip_prefix(&format!("container {:?} ", container.name))?;
        Some(format!(
            "container {}: {}",
            container.name,
            trouble(pod, container).unwrap_or_else(|| said.into())
        ))
    })
}

fn trouble(pod: &PodView, container: &ContainerStatus) -> Option<String> {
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
        .any(|words| waiting.message.contains(words));
    Some(match &*waiting.reason {
        "ErrImagePull" | "ImagePullBackOff" if is_missing => format!("image not found: {image}"),
        "ErrImagePull" | "ImagePullBackOff" => {
            detailed(format!("cannot pull image {image}"), &waiting.message)
        }
        "InvalidImageName" => format!("invalid image name: {image}"),
        "CreateContainerConfigError" => detailed("cannot be configured".into(), &waiting.message),
        "CrashLoopBackOff" => format!("keeps crashing; last {}", exit(last_exit?)),
        "ContainerCreating" | "PodInitializing" => "has not started yet".into(),
        _ => return None,
    })
}

fn exit(exit: &Terminated) -> String {
    ending(exit.exit_code.into(), &exit.reason, &exit.message)
}

/// How a container ended.
pub(super) fn ending(code: i64, reason: &str, message: &str) -> String {
    let how = match reason {
        "OOMKilled" => "ran out of memory".into(),
        "" | "Error" | "Completed" => format!("exited with code {code}"),
        reason => format!("exited with code {code} ({reason})"),
    };
    detailed(how, message)
}

pub(super) fn detailed(words: String, detail: &str) -> String {
    if detail.trim().is_empty() {
        words
    } else {
        format!("{words}: {}", detail.trim())
    }
}
