//! Detects that a pod which the sandbox has created has completed: its main container, the first,
//! has exited with code 0 and will not be restarted.

use drover_api::sandbox::{BatchSandboxStatus, SandboxPhase};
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

/// The cause to report for a completed sandbox. A stored cause is kept, because the pod that it
/// describes may be deleted.
pub(super) fn cause(observed: &Observed) -> Cause {
    let message = stored_message(observed.sandbox.stored_status())
        .or_else(|| describe_last_exit(observed))
        .unwrap_or_else(|| "every pod has completed".into());
    Cause::new(reasons::COMPLETED, message)
}

fn describe_last_exit(observed: &Observed) -> Option<String> {
    let pods = observed.active_pods();
    let exits = pods.filter_map(|pod| Some((pod.name(), main_exit(pod)?)));
    let (pod, (container, exit)) = exits.max_by_key(|(_, (_, exit))| &exit.finished_at)?;
    let message = format!("pod {pod}: container {container:?} exited with code 0");
    match &exit.finished_at {
        Some(time) => Some(format!("{message} at {}", time.0)),
        None => Some(message),
    }
}

/// Whether `status` says that the sandbox has completed.
pub(super) fn is_stored(status: &BatchSandboxStatus) -> bool {
    status.phase == Some(SandboxPhase::Completed) || stored_message(status).is_some()
}

/// The message of the condition `Ready`, if that condition reports a completion.
fn stored_message(status: &BatchSandboxStatus) -> Option<String> {
    let ready = conditions::find(&status.conditions, READY)?;
    (ready.reason == reasons::COMPLETED).then(|| ready.message.clone())
}
