//! The step that a pause or a resume has reached.

use std::sync::Arc;

use drover_api::sandbox::{BatchSandbox, SandboxPhase, SandboxSnapshot, SnapshotPhase};
use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
    pod::{Phase, PodView},
};

use super::{edits, pool_template};
use crate::{
    model::{
        containers,
        pause_state::{has_succeeded, is_own, is_resuming, stored_condition},
        snapshots,
    },
    reasons::{self, FAILED, PAUSE_FAILED},
    sandbox::{observe::Observed, pods::SandboxPod, render, spec::ParsedSandbox},
};

#[derive(Debug)]
pub(in crate::sandbox) enum PauseStep {
    /// The sandbox is not paused, and no pause is requested. The value is a snapshot that is no
    /// longer needed.
    Running(Option<Arc<SandboxSnapshot>>),
    /// A pause is requested. It waits for the sandbox to start, or for this earlier snapshot to be
    /// deleted.
    Requested(Option<Arc<SandboxSnapshot>>),
    /// A pause cannot start or has failed, and the sandbox keeps running.
    Refused(Cause),
    /// A pause can start, once the phase `Pausing` is stored.
    Accepted,
    /// The endpoints are withdrawn and the tasks are stopped. The snapshot is created after that.
    Quiescing,
    /// The snapshot is being committed.
    Saving,
    /// The files are saved, and the pod has yet to be deleted or to stop. The value is the sandbox
    /// as a resume will edit it, if that is known.
    Saved(Option<ParsedSandbox>),
    /// A pooled sandbox has no pod any more, and has yet to be edited into this sandbox, which has
    /// left its pool.
    Detaching(ParsedSandbox),
    /// The value says why a requested resume cannot start.
    Paused(Option<Cause>),
    /// A resume can start, once the phase `Resuming` is stored.
    ResumeAccepted,
    /// The value is what must happen before the pod is created.
    Resuming(Option<ResumeAction>),
}

#[derive(Debug)]
pub(in crate::sandbox) enum ResumeAction {
    /// Edit the sandbox into this one, which names the saved images.
    StoreImages(ParsedSandbox),
    /// Delete the pod of a resume that has failed.
    DeleteFailedPod(Arc<PodView>),
}

pub(in crate::sandbox) fn snapshot_name(sandbox: &BatchSandbox) -> String {
    format!("{}-pause", sandbox.name())
}

/// Why a pause is refused, given why the pod of its resume could not be created.
pub(in crate::sandbox) fn not_resumable(cause: &Cause) -> Cause {
    Cause::new(
        reasons::NOT_RESUMABLE,
        format!("the sandbox could not be resumed: {}", cause.message),
    )
}

impl PauseStep {
    /// `request` is the value of `spec.pause` that the status has not answered yet.
    pub(in crate::sandbox) fn of(observed: &Observed, request: Option<bool>) -> Self {
        PauseView(observed).step(request)
    }

    /// Whether the sandbox's files are in its snapshot, so that it no longer needs the pod that it
    /// had.
    pub(in crate::sandbox) fn is_saved(&self) -> bool {
        matches!(
            self,
            Self::Saved(_) | Self::Detaching(_) | Self::Paused(_) | Self::ResumeAccepted
        )
    }

    /// What the stored sandbox must be edited into, before anything else happens.
    pub(in crate::sandbox) fn edited_sandbox(&self) -> Option<&ParsedSandbox> {
        match self {
            Self::Detaching(edited) | Self::Resuming(Some(ResumeAction::StoreImages(edited))) => {
                Some(edited)
            }
            _ => None,
        }
    }

    /// Whether clients must be kept away from the pod.
    pub(in crate::sandbox) fn withdraws_endpoints(&self) -> bool {
        self.is_saved() || matches!(self, Self::Quiescing | Self::Saving)
    }

    /// Whether a pod that is created now would start with the right files.
    pub(in crate::sandbox) fn allows_new_pods(&self) -> bool {
        !matches!(
            self,
            Self::Accepted | Self::Paused(_) | Self::Resuming(Some(_))
        )
    }
}

/// The sandbox, its pods and its snapshot, as a pause sees them.
struct PauseView<'a>(&'a Observed);

impl PauseView<'_> {
    fn step(&self, request: Option<bool>) -> PauseStep {
        match self.0.sandbox.stored_phase() {
            Some(SandboxPhase::Pausing) => self.pausing(),
            Some(SandboxPhase::Paused) => self.paused(request),
            // A new sandbox has a snapshot only by adoption. If it has also adopted a pod, the
            // pause is abandoned.
            None if self.saved().is_some() && (self.0.sandbox.is_pooled() || !self.has_pod()) => {
                self.adopted()
            }
            _ if is_resuming(&self.0.sandbox) => self.resuming(request),
            _ if request == Some(true) => self.requested(),
            phase => {
                // The snapshot of an abandoned pause keeps the pod frozen until the snapshot is
                // deleted. The snapshot of a resume stays until the new pod has been handed over.
                let is_running = self.has_pod()
                    && (matches!(phase, Some(SandboxPhase::Succeed | SandboxPhase::Pending))
                        || self.pause_failure().is_some());
                let unused = self
                    .present()
                    .filter(|snapshot| is_running && failure(snapshot).is_none());
                PauseStep::Running(unused.cloned())
            }
        }
    }

    fn adopted(&self) -> PauseStep {
        match self.saved() {
            Some(snapshot) if self.0.sandbox.is_pooled() => self.detaching(snapshot),
            _ => PauseStep::Paused(None),
        }
    }

    fn detaching(&self, snapshot: &SandboxSnapshot) -> PauseStep {
        PauseStep::Detaching(edits::detached(
            &self.0.sandbox,
            pool_template::saved(snapshot, self.0.pool.as_deref()),
        ))
    }

    fn requested(&self) -> PauseStep {
        let (sandbox, refused) = (&self.0.sandbox, |message: &str| {
            PauseStep::Refused(Cause::new(reasons::SNAPSHOT_FAILED, message))
        });
        // Saving the empty replacement would hide that the pod's files were lost.
        if let Some(loss) = self
            .pause_failure()
            .filter(|failure| failure.reason == reasons::POD_NOT_FOUND)
        {
            return PauseStep::Refused(loss);
        }
        if sandbox.spec.replicas != 1 {
            let message = format!(
                "only a sandbox of one pod can be paused, and spec.replicas is {}",
                sandbox.spec.replicas
            );
            return PauseStep::Refused(Cause::new(reasons::UNSUPPORTED_REPLICAS, message));
        }
        if !self.0.options.is_configured() {
            return refused(&snapshots::not_configured().message);
        }
        if matches!(sandbox.stored_phase(), None | Some(SandboxPhase::Pending)) {
            return PauseStep::Requested(None);
        }
        if !self
            .0
            .live_pods()
            .any(|member| member.pod.status.phase == Phase::Running)
        {
            return refused("the sandbox has no running pod");
        }
        match self.blocker() {
            Some(cause) => PauseStep::Refused(cause),
            None if self.own().is_some() => PauseStep::Requested(self.present().cloned()),
            None => PauseStep::Accepted,
        }
    }

    /// Why the current pod must not be saved.
    fn blocker(&self) -> Option<Cause> {
        let sandbox = &self.0.sandbox;
        if self.0.snapshot.is_some() && self.own().is_none() {
            let message = format!(
                "SandboxSnapshot {} belongs to something else",
                snapshot_name(sandbox)
            );
            return Some(Cause::new(reasons::SNAPSHOT_FAILED, message));
        }
        let of_pod = |member: &SandboxPod| {
            let down = member
                .pod
                .status
                .container_statuses
                .iter()
                .find(|status| containers::is_down(status));
            let down = down.map(|it| {
                Cause::new(
                    reasons::SNAPSHOT_FAILED,
                    format!("container {:?} is not running", it.name),
                )
            });
            down.or_else(|| member.lost_container())
                .or_else(|| snapshots::check_pod(&member.pod).err())
        };
        let of_template = || {
            (!sandbox.is_pooled())
                .then(|| render::full_template(sandbox, 0).err())
                .flatten()
        };
        self.0
            .live_pods()
            .find_map(of_pod)
            .or_else(|| of_template().as_ref().map(not_resumable))
    }

    fn pausing(&self) -> PauseStep {
        if let Some(snapshot) = self.saved() {
            return self.after_saving(snapshot);
        }
        let lost = |cause: &str| {
            PauseStep::Refused(Cause::new(
                reasons::POD_NOT_FOUND,
                format!("the pod was lost before it was saved: {cause}"),
            ))
        };
        match (
            self.present().and_then(|snapshot| failure(snapshot)),
            self.own(),
        ) {
            (Some(cause), _) if !self.has_pod() => lost(&cause.message),
            (Some(cause), _) => PauseStep::Refused(cause),
            (None, Some(_)) => PauseStep::Saving,
            (None, None) if !self.has_pod() => lost("there is no snapshot"),
            (None, None) => self
                .pause_failure()
                .or_else(|| self.blocker())
                .map_or(PauseStep::Quiescing, PauseStep::Refused),
        }
    }

    fn after_saving(&self, snapshot: &SandboxSnapshot) -> PauseStep {
        if self.has_pod() {
            let pool = self.0.live_pods().find_map(|member| member.pool.as_deref());
            return match (
                self.pause_failure(),
                edits::resumed(&self.0.sandbox, snapshot, pool, &self.0.options),
            ) {
                (Some(refusal), _) => PauseStep::Refused(refusal),
                (None, Err(cause)) => PauseStep::Refused(not_resumable(&cause)),
                (None, Ok(resumed)) => PauseStep::Saved(Some(resumed)),
            };
        }
        if self.0.sandbox.is_pooled() {
            return self.detaching(snapshot);
        }
        if self.0.has_containers {
            PauseStep::Saved(None)
        } else {
            PauseStep::Paused(None)
        }
    }

    fn paused(&self, request: Option<bool>) -> PauseStep {
        let is_saved = self.saved().is_some();
        // Such a pod lacks the saved files: its create was sent before the pause, and was applied
        // late.
        if is_saved && self.has_pod() && !self.0.sandbox.is_pooled() {
            PauseStep::Saved(None)
        } else if request != Some(false) {
            PauseStep::Paused(None)
        } else if is_saved || self.has_pod() {
            PauseStep::ResumeAccepted
        } else {
            PauseStep::Paused(Some(self.unusable_snapshot()))
        }
    }

    fn resuming(&self, request: Option<bool>) -> PauseStep {
        let (sandbox, saved) = (&self.0.sandbox, self.saved());
        let has_failed = sandbox.stored_phase() == Some(SandboxPhase::Failed)
            && !self.0.live_pods().any(|it| it.pod.is_serving());
        if has_failed && request == Some(true) && saved.is_some() {
            // The sandbox can return to the same snapshot only from a pod in which nothing has run.
            let mut containers = self
                .0
                .live_pods()
                .flat_map(|member| &member.pod.status.container_statuses);
            if containers.all(|container| container.container_id.is_empty()) {
                return PauseStep::Accepted;
            }
            let message = "the resumed pod has run in part; delete it to go back to the snapshot";
            return PauseStep::Refused(Cause::new(reasons::SNAPSHOT_FAILED, message));
        }
        // A `poolRef` that was added during the pause must not replace the template that the
        // sandbox has.
        let pool = if sandbox.spec.template.is_none() {
            self.0.pool.as_deref()
        } else {
            None
        };
        match saved.map(|snapshot| edits::resumed(sandbox, snapshot, pool, &self.0.options)) {
            Some(Ok(resumed)) if edits::differ(sandbox, &resumed) => {
                PauseStep::Resuming(Some(ResumeAction::StoreImages(resumed)))
            }
            Some(Ok(_)) => {
                let failed = self
                    .0
                    .live_pods()
                    .find(|member| request == Some(false) && member.pod.is_finished());
                PauseStep::Resuming(
                    failed.map(|member| ResumeAction::DeleteFailedPod(member.pod.clone())),
                )
            }
            Some(Err(cause)) if !self.has_pod() => PauseStep::Paused(Some(cause)),
            None if !self.has_pod() => PauseStep::Paused(Some(self.unusable_snapshot())),
            _ => PauseStep::Resuming(None),
        }
    }

    fn unusable_snapshot(&self) -> Cause {
        let name = snapshot_name(&self.0.sandbox);
        match self.present() {
            Some(_) => Cause::new(
                reasons::SNAPSHOT_NOT_READY,
                format!("SandboxSnapshot {name} has not succeeded"),
            ),
            None => Cause::new(
                reasons::SNAPSHOT_NOT_FOUND,
                format!("SandboxSnapshot {name}, which names the saved images, is gone"),
            ),
        }
    }

    fn has_pod(&self) -> bool {
        self.0.live_pods().next().is_some()
    }

    fn pause_failure(&self) -> Option<Cause> {
        stored_condition(&self.0.sandbox, PAUSE_FAILED)
    }

    fn own(&self) -> Option<&Arc<SandboxSnapshot>> {
        self.0
            .snapshot
            .as_ref()
            .filter(|snapshot| is_own(&self.0.sandbox, snapshot))
    }

    fn present(&self) -> Option<&Arc<SandboxSnapshot>> {
        self.own().filter(|snapshot| !snapshot.is_terminating())
    }

    /// A terminating snapshot still counts, because its finalizer stays while the sandbox depends
    /// on it.
    fn saved(&self) -> Option<&Arc<SandboxSnapshot>> {
        self.own().filter(|snapshot| has_succeeded(snapshot))
    }
}

fn failure(snapshot: &SandboxSnapshot) -> Option<Cause> {
    let status = snapshot
        .status
        .as_ref()
        .filter(|status| status.phase == Some(SnapshotPhase::Failed))?;
    let message = conditions::find_true(&status.conditions, FAILED)
        .map_or("snapshot failed", |failed| &failed.message);
    Some(Cause::new(reasons::SNAPSHOT_FAILED, message))
}
