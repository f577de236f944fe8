//! The pod and the containers that a snapshot saves, as its annotations store them.
//!
//! Users can edit these annotations, so each one is compared with the sandbox's own pod. An edit can
//! make the snapshot fail, but cannot point it at another pod.

use drover_api::sandbox::{BatchSandbox, SandboxSnapshot, SnapshotPhase};
use drover_core::{conditions::Cause, meta::MetaExt};

use crate::{
    model::{
        snapshots::{CONTAINERS_ANNOTATION, ContainerIds, POD_ANNOTATION, check_pod},
        source::SourcePod,
    },
    reasons,
};

/// The annotation of a snapshot that was taken to pause a sandbox, and that leaves the pod's
/// processes frozen. The annotation is set before the Job that saves the containers is created. It
/// is removed once the snapshot is being deleted and the processes run again.
pub(super) const FROZEN_ANNOTATION: &str = "drover.dev/keeps-frozen";

/// The annotation with a JSON list of the names of the volumes to save. Only a snapshot that saves
/// volumes has it.
pub(super) const VOLUMES_ANNOTATION: &str = "drover.dev/source-volumes";

/// The pod and the containers that a snapshot saves.
#[derive(Clone)]
pub(super) struct Target<'a> {
    pub(super) pod: &'a SourcePod,
    pub(super) ids: ContainerIds,
    pub(super) is_for_pause: bool,
    pub(super) saves_volumes: bool,
}

impl<'a> Target<'a> {
    /// The containers called `names` must be running, and must have the IDs that the snapshot's
    /// annotation records.
    pub(super) fn new<'n>(
        snapshot: &SandboxSnapshot,
        sandbox: &BatchSandbox,
        pod: &'a SourcePod,
        names: impl IntoIterator<Item = &'n String>,
    ) -> Result<Self, Cause> {
        check_pod(&pod.view)?;
        let stored = stored_ids(snapshot).unwrap_or_default();
        let id = |name: &String| {
            let status = pod.view.container_status(name);
            let running = status.filter(|status| status.state.is_running());
            let problem = match running.map(|status| &status.container_id) {
                None => "is not running",
                Some(id) if stored.get(name).is_some_and(|stored| stored != id) => {
                    "has been replaced since the snapshot was requested, so its files are gone"
                }
                Some(id) => return Ok((name.clone(), id.clone())),
            };
            let message = format!("container {name:?} of pod {} {problem}", pod.view.name());
            Err(Cause::new(reasons::CONTAINER_ENDED, message))
        };
        Ok(Self {
            pod,
            ids: names.into_iter().map(id).collect::<Result<_, _>>()?,
            is_for_pause: is_for_pause(snapshot, sandbox),
            saves_volumes: is_for_pause(snapshot, sandbox) || snapshot.spec.save_volumes,
        })
    }

    /// Whether the annotations of `snapshot` hold this target.
    pub(super) fn is_stored_in(&self, snapshot: &SandboxSnapshot) -> bool {
        snapshot.annotation(POD_ANNOTATION) == Some(self.pod.view.uid_str())
            && stored_ids(snapshot).as_ref() == Some(&self.ids)
            && snapshot.annotation(VOLUMES_ANNOTATION).is_some() == self.saves_volumes
            && !should_leave_pod_frozen(snapshot)
    }
}

/// The stored container IDs. A snapshot that an older version of the controller started has none.
pub(super) fn stored_ids(snapshot: &SandboxSnapshot) -> Option<ContainerIds> {
    snapshot.json_annotation(CONTAINERS_ANNOTATION)
}

/// Whether `sandbox` has created the snapshot in order to pause.
pub(super) fn is_for_pause(snapshot: &SandboxSnapshot, sandbox: &BatchSandbox) -> bool {
    let owner = snapshot.controller();
    owner.is_some_and(|owner| owner.uid == sandbox.uid_str())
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
