//! A pod from a template has completed once its main container, the first, has exited for good with
//! code 0.

use drover_api::sandbox::{BatchSandbox, BatchSandboxStatus, SandboxPhase};
use drover_core::{
    conditions::{self, Cause, READY},
    meta::MetaExt,
    pod::{PodView, Terminated},
};

use super::{observe::Observed, restarts};
use crate::reasons;

/// The name of the main container and its exit, if `pod` has completed.
pub(super) fn main_exit(pod: &PodView) -> Option<(&str, &Terminated)> {
    let main = pod.container_status(&pod.spec.containers.first()?.name)?;
    let exit = main.state.terminated.as_deref()?;
    // A program can also exit with 0 because the kubelet has told it to stop.
    let was_stopped = restarts::is_disrupted(pod) || !pod.status.reason.is_empty();
    let is_clean = exit.exit_code == 0 && exit.reason != reasons::OOM_KILLED;
    (is_clean && !was_stopped && pod.is_permanently_down()).then_some((&main.name, exit))
}

/// Describes the pod that completed last, as long as a completed pod exists.
pub(super) fn cause(observed: &Observed) -> Option<Cause> {
    let exits = observed
        .views()
        .filter_map(|pod| Some((pod, main_exit(pod)?)));
    let (pod, (container, exit)) = exits.max_by_key(|(_, (_, exit))| &exit.finished_at)?;
    let when = exit
        .finished_at
        .as_ref()
        .map(|time| format!(" at {}", time.0))
        .unwrap_or_default();
    Some(Cause::new(
        reasons::COMPLETED,
        format!(
            "pod {}: container {container:?} exited with code 0{when}",
            pod.name()
        ),
    ))
}

pub(super) fn was_completed(sandbox: &BatchSandbox) -> bool {
    sandbox.status.as_ref().is_some_and(|it| {
        it.phase == Some(SandboxPhase::Completed) || stored_completion(it).is_some()
    })
}

pub(super) fn stored_completion(status: &BatchSandboxStatus) -> Option<Cause> {
    let ready = conditions::find(&status.conditions, READY)
        .filter(|ready| ready.reason == reasons::COMPLETED)?;
    Some(Cause::new(reasons::COMPLETED, &ready.message))
}
