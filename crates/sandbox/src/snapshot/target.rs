//! The pod and the containers that a snapshot saves, as its annotations store them.
//!
//! Users can edit these annotations, so each one is compared with the sandbox's own pod. An edit can
//! make the snapshot fail, but cannot point it at another pod.

use drover_api::sandbox::{BatchSandbox, SandboxSnapshot, SnapshotPhase};
use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};

use crate::{
    model::snapshots::{CONTAINERS_ANNOTATION, ContainerIds, check_pod},
    reasons,
};

/// Marks a snapshot that was taken to pause a sandbox, and that leaves the pod's processes frozen. It
/// is set before the Job that saves the containers is created. It is removed once the snapshot is
/// being deleted and the processes run again.
pub(super) const FROZEN_ANNOTATION: &str = "drover.dev/keeps-frozen";

/// The IDs of the containers called `names`. The containers must be running, and must have the
/// IDs that the snapshot's annotation records.
pub(super) fn container_ids<'a>(
    snapshot: &SandboxSnapshot,
    pod: &PodView,
    names: impl IntoIterator<Item = &'a String>,
) -> Result<ContainerIds, Cause> {
    check_pod(pod)?;
    let stored = stored_ids(snapshot).unwrap_or_default();
    let id = |name: &String| {
        let running = pod
            .container_status(name)
            .filter(|status| status.state.is_running());
        let lost = |what| {
            Cause::new(
                reasons::CONTAINER_ENDED,
                format!("container {name:?} of pod {} {what}", pod.name()),
            )
        };
        match running.map(|status| &status.container_id) {
            None => Err(lost("is not running")),
            Some(id) if stored.get(name).is_some_and(|stored| stored != id) => Err(lost(
                "has been replaced since the snapshot was requested, so its files are gone",
            )),
            Some(id) => Ok((name.clone(), id.clone())),
        }
    };
    names.into_iter().map(id).collect()
}

/// The stored container IDs. A snapshot that an older version of the controller started has none.
pub(super) fn stored_ids(snapshot: &SandboxSnapshot) -> Option<ContainerIds> {
    snapshot.json_annotation(CONTAINERS_ANNOTATION)
}

pub(super) fn is_for_pause(snapshot: &SandboxSnapshot, sandbox: &BatchSandbox) -> bool {
    snapshot
        .controller()
        .is_some_and(|owner| owner.uid == sandbox.uid_str())
}

/// Whether the commit Job should leave the pod frozen.
pub(super) fn should_leave_pod_frozen(snapshot: &SandboxSnapshot) -> bool {
    snapshot.annotation(FROZEN_ANNOTATION).is_some()
}

/// Whether the snapshot's pod is frozen for a pause, or is about to be.
pub(super) fn is_freezing_pod(snapshot: &SandboxSnapshot) -> bool {
    should_leave_pod_frozen(snapshot)
        && !snapshot.containers().is_empty()
        && snapshot.stored_phase() != Some(SnapshotPhase::Failed)
}
