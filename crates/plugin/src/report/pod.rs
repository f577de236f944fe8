//! Builds the tree node for a pod, and describes the pod's problem in plain words.

use drover_core::{
    conditions,
    health::{self, Code, Health, Lifetime},
    pod::{ContainerStatus, Failure, PodView, Terminated},
};
use serde::Deserialize;

use super::{
    ChildIndex, LogSource, Severity, TreeNode, dependencies,
    startup::{Problem, Startup},
};
use crate::{kind::Kind, object::Object};

pub(super) fn node(object: &Object, lifetime: Lifetime, index: &ChildIndex<'_>) -> TreeNode {
    let Ok(pod) = &PodView::deserialize(&object.json) else {
        return TreeNode::without_children(object);
    };
    let is_long_running = lifetime == Lifetime::LongRunning;
    let failure =
        Failure::of(pod).filter(|failure| is_long_running || failure.reason != "Completed");
    let mut health = match &failure {
        // Even a clean exit is a failure for a long-running pod.
        Some(failure) if is_long_running => Health {
            status: Code::Degraded,
            message: failure.message.clone(),
        },
        _ => health::of_pod(pod, lifetime),
    };
    // `PodView` keeps the condition `PodScheduled` only while it is not true.
    let unscheduled = conditions::find(&pod.status.conditions, "PodScheduled");
    let startup = Startup { object, pod, index };
    let is_starting =
        failure.is_none() && health.status == Code::Progressing && !object.is_terminating();
    let is_blocked = failure.is_some() || unscheduled.is_some();
    let from_events = is_starting
        .then(|| startup.problem(is_long_running))
        .flatten();
    let Problem {
        container,
        message,
        severity,
    } = from_events.unwrap_or_else(|| reword(&startup, &health.message, is_blocked));
    health.message = match container {
        Some(container) => format!("container {}: {message}", container.name),
        None => message,
    };
    let reason = failure.as_ref().map_or("", |failure| &failure.reason);
    let mut node = TreeNode::new(Kind::Pod, object.namespace(), object.name(), health, reason)
        .at_least(severity);
    if let (Some(cause), Some(container)) = (&mut node.cause, container) {
        cause.message = format!("pod {}, {}", object.name(), node.message);
        cause.log = LogSource::of(object, container);
    }
    if pod.is_scheduled() {
        return node;
    }
    let refusal = unscheduled.map_or("", |condition| &condition.message);
    dependencies::with_unbound_pvcs(node, pod, refusal, index)
}

/// Puts a health message into plain words. `drover-core` has already chosen the container that it is about.
fn reword<'a>(startup: &Startup<'a>, health_message: &str, is_blocked: bool) -> Problem<'a> {
    let about_container = startup.pod.all_container_statuses().find_map(|container| {
        let rest = health_message.strip_prefix(&format!("container {:?} ", container.name))?;
        Some((
            container,
            container_problem(startup, container).unwrap_or_else(|| rest.into()),
        ))
    });
    let (container, message) = about_container.unzip();
    Problem {
        container,
        message: message.unwrap_or_else(|| health_message.into()),
        severity: if is_blocked {
            Severity::Blocked
        } else {
            Severity::Normal
        },
    }
}

fn container_problem(startup: &Startup<'_>, container: &ContainerStatus) -> Option<String> {
    let (pod, last_exit) = (startup.pod, container.last_exit().map(describe_terminated));
    let stopped = || {
        Some(format!(
            "{}; it last {}",
            startup.stop_cause(container)?,
            last_exit.as_ref()?
        ))
    };
    let Some(waiting) = container.state.waiting.as_deref() else {
        return stopped().or(last_exit);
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
        "CrashLoopBackOff" => {
            stopped().unwrap_or(format!("keeps crashing; last {}", last_exit.as_ref()?))
        }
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
