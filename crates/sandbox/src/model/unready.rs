//! Explains why pods that have not failed are not ready.

use drover_core::{
    conditions,
    health::{self, Lifetime},
    meta::MetaExt,
    pod::{Phase, PodView},
};

/// Returns `progress`, followed by the cause for the first of `pods` that has one.
pub(crate) fn with_cause<'a>(
    progress: String,
    mut pods: impl Iterator<Item = &'a PodView>,
) -> String {
    match pods.find_map(cause) {
        Some(cause) => format!("{progress}; {cause}"),
        None => progress,
    }
}

/// A scheduled pod that is still `Pending` gets no cause, since each step of its start would cost a status write.
fn cause(pod: &PodView) -> Option<String> {
    let (name, node) = (pod.name(), &pod.spec.node_name);
    // `PodView` keeps this condition only while it is not true.
    let is_unschedulable = conditions::find(&pod.status.conditions, "PodScheduled").is_some();
    let health = || health::of_pod(pod, Lifetime::LongRunning).message;
    if pod.is_terminating() {
        pod.is_scheduled()
            .then(|| format!("pod {name} is still terminating on node {node}"))
    } else if is_unschedulable {
        Some(format!("pod {name}: {}", health()))
    } else if pod.status.phase == Phase::Running && !pod.is_ready() {
        Some(format!("pod {name} on node {node}: {}", health()))
    } else {
        None
    }
}
