//! Reports image pulls that fail. The kubelet retries them, so the sandbox stays `Pending`.

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, PodView},
};

use super::{assessment::Assessment, pause::step::PauseStep};
use crate::{model::pause_state::stored_condition, reasons::PROGRESSING};

const BACK_OFF: &str = "ImagePullBackOff";
const REASONS: [&str; 2] = ["ErrImagePull", BACK_OFF];

/// Whether `pod` is waiting for a failing pull. During a resume, such a pull counts as a pod
/// failure instead, because the images are those of the snapshot.
pub(super) fn is_failing(assessed: &Assessment<'_>, pod: &PodView) -> bool {
    !matches!(
        assessed.step,
        PauseStep::Resuming(_) | PauseStep::Refused(_)
    ) && pod::Failure::of(pod).is_some_and(|failure| REASONS.contains(&&*failure.reason))
}

/// The first failing pull, with its image and the registry's answer.
pub(super) fn cause(assessed: &Assessment<'_>) -> Option<Cause> {
    let pod = assessed.views().find(|pod| is_failing(assessed, pod))?;
    let statuses = pod
        .status
        .init_container_statuses
        .iter()
        .chain(&pod.status.container_statuses);
    let mut waits =
        statuses.filter_map(|status| Some((&status.name, status.state.waiting.as_deref()?)));
    let (name, wait) = waits.find(|(_, wait)| REASONS.contains(&&*wait.reason))?;
    let container = pod
        .spec
        .init_containers
        .iter()
        .chain(&pod.spec.containers)
        .find(|it| it.name == *name);
    let image = container
        .map(|container| format!(" {:?}", container.image))
        .unwrap_or_default();
    let subject = format!(
        "pod {}: container {name:?} cannot pull its image{image}",
        pod.name()
    );
    // During the back-off, an older kubelet's message no longer has the registry's answer.
    let earlier = stored_condition(&assessed.sandbox, PROGRESSING)
        .filter(|it| it.message.starts_with(&subject));
    Some(match earlier {
        Some(earlier) if wait.reason == BACK_OFF => earlier,
        _ => Cause::new(
            &wait.reason,
            format!("{subject}: {}", wait.message).trim_end_matches([':', ' ']),
        ),
    })
}
