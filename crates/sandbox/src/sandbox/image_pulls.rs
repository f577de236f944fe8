//! Image pulls that fail. The kubelet tries them again, so they leave a sandbox `Pending`.

use drover_core::{
    conditions::{self, Cause, Condition},
    meta::MetaExt,
    pod::{self, PodView},
};

use super::{observe::Observed, pause::Step, status::PROGRESSING};

const BACK_OFF: &str = "ImagePullBackOff";
const REASONS: [&str; 2] = ["ErrImagePull", BACK_OFF];

/// Whether a pull is what is wrong with `pod`. At a resume that is a failure, since the images are the snapshot's.
pub(super) fn is_failing(observed: &Observed, pod: &PodView) -> bool {
    !matches!(observed.step, Step::Resuming(_) | Step::Refused(_))
        && pod::Failure::of(pod).is_some_and(|failure| REASONS.contains(&&*failure.reason))
}

/// The first failing pull, with its image and the registry's answer.
pub(super) fn cause(observed: &Observed, stored: &[Condition]) -> Option<Cause> {
    let pod = observed.views().find(|pod| is_failing(observed, pod))?;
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
    let earlier =
        conditions::find_true(stored, PROGRESSING).filter(|it| it.message.starts_with(&subject));
    Some(match earlier {
        Some(earlier) if wait.reason == BACK_OFF => Cause::new(&earlier.reason, &earlier.message),
        _ => Cause::new(
            &wait.reason,
            format!("{subject}: {}", wait.message).trim_end_matches([':', ' ']),
        ),
    })
}
