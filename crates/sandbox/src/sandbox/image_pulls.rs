//! Reports image pulls that fail. The kubelet retries them, so the sandbox stays `Pending`.

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, PodView},
};

use super::{assessment::Assessment, pause::step::PauseStep};
use crate::reasons::PROGRESSING;

const BACK_OFF: &str = "ImagePullBackOff";
const REASONS: [&str; 2] = ["ErrImagePull", BACK_OFF];

/// Whether `pod` is waiting for a failing pull. During a resume, such a pull counts as a pod
/// failure instead, because the images are those of the snapshot.
pub(super) fn is_failing(assessed: &Assessment<'_>, pod: &PodView) -> bool {
    match assessed.step {
        PauseStep::Resuming(_) | PauseStep::Refused(_) => false,
        _ => pod::Failure::of(pod).is_some_and(|failure| REASONS.contains(&&*failure.reason)),
    }
}

/// The first failing pull, with its image and the registry's answer.
pub(super) fn cause(assessed: &Assessment<'_>) -> Option<Cause> {
    let mut pods = assessed.active_pods();
    let pod = pods.find(|pod| is_failing(assessed, pod))?;
    let init_statuses = pod.status.init_container_statuses.iter();
    let (name, wait) = init_statuses
        .chain(&pod.status.container_statuses)
        .filter_map(|status| Some((&status.name, status.state.waiting.as_deref()?)))
        .find(|(_, wait)| REASONS.contains(&&*wait.reason))?;
    let mut containers = pod.spec.init_containers.iter().chain(&pod.spec.containers);
    let pod = pod.name();
    let mut subject = format!("pod {pod}: container {name:?} cannot pull its image");
    if let Some(container) = containers.find(|container| container.name == *name) {
        subject += &format!(" {:?}", container.image);
    }
    // During the back-off, an older kubelet's message no longer has the registry's answer.
    if let Some(earlier) = assessed.sandbox.condition(PROGRESSING)
        && (wait.reason == BACK_OFF && earlier.message.starts_with(&subject))
    {
        return Some(earlier);
    }
    let message = format!("{subject}: {}", wait.message);
    let message = message.trim_end_matches([':', ' ']);
    Some(Cause::new(&wait.reason, message))
}
