//! Works out which step a pause or a resume has reached.
//!
//! A pause saves the files of the sandbox's pod in a SandboxSnapshot, and deletes the pod. A resume
//! creates a new pod from that snapshot. The step is not stored: it follows from the stored phase,
//! the snapshot and the pod.

use std::sync::Arc;

use drover_api::sandbox::{PauseMode, PauseReason, SandboxPhase, SandboxSnapshot, SnapshotPhase};
use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
    pod::{Phase, PodView},
};

use super::{edits, pool_template, volumes};
use crate::{
    model::{
        containers,
        pause_state::{self, has_succeeded, is_own_snapshot, is_resuming},
        snapshots,
    },
    reasons::{self, FAILED, PAUSE_FAILED},
    sandbox::{
        observe::{Observed, snapshot_name},
        pool_spec, render,
        spec::ParsedSandbox,
    },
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
    /// The pod's IP is removed from the endpoints annotation, and its task is stopped. The snapshot
    /// is created after that.
    StoppingTasks,
    /// With `pauseMode: Volumes`, the tasks are stopped in the same way, and the pods are then deleted. The value is
    /// the sandbox as it will be when it creates its next pods.
    RemovingPods(ParsedSandbox),
    /// The snapshot exists, and has yet to succeed or fail.
    Saving,
    /// The files are saved, and the pod has yet to be deleted or to stop. The value is the sandbox
    /// as a resume will edit it, if the deletion must wait for a dry run of that sandbox's pod.
    Saved(Option<ParsedSandbox>),
    /// The sandbox's pod came from a Pool, and is gone. The sandbox has yet to be edited into this
    /// value, which has a template in place of its `poolRef`.
    LeavingPool(ParsedSandbox),
    /// The value says why a requested resume cannot start.
    Paused(Option<Cause>),
    /// A resume can start, once the phase `Resuming` is stored.
    ResumeAccepted,
    /// The value is what must happen before the pod is created.
    Resuming(Option<ResumeAction>),
}

#[derive(Debug)]
pub(in crate::sandbox) enum ResumeAction {
    /// Edit the sandbox into this value, which names the saved images.
    StoreImages(Box<ParsedSandbox>),
    /// Delete the pod of a resume that has failed.
    DeleteFailedPod(Arc<PodView>),
}

/// Why a pause is refused, given why the pod of its resume could not be created.
pub(in crate::sandbox) fn not_resumable(cause: &Cause) -> Cause {
    let message = format!("the sandbox could not be resumed: {}", cause.message);
    Cause::new(reasons::NOT_RESUMABLE, message)
}

/// Checks that the sandbox's `pauseMode` suits its replicas and the controller's flags.
pub(in crate::sandbox) fn check_mode(observed: &Observed) -> Result<(), Cause> {
    let replicas = observed.sandbox.spec.replicas;
    if pause_state::mode(&observed.sandbox) == PauseMode::Volumes {
        Ok(())
    } else if replicas != 1 {
        let message = format!(
            "only a sandbox of one pod can be paused, and spec.replicas is {replicas}; pauseMode: Volumes works for any number"
        );
        Err(Cause::new(reasons::UNSUPPORTED_REPLICAS, message))
    } else if !observed.inputs.options.is_configured() {
        Err(snapshot_failed(snapshots::not_configured().message))
    } else {
        Ok(())
    }
}

impl PauseStep {
    /// `request` is `true` for a pause and `false` for a resume, if the controller has yet to handle one.
    pub(in crate::sandbox) fn of(observed: &Observed, request: Option<bool>) -> Self {
        let (sandbox, snapshot) = (&observed.sandbox, observed.inputs.snapshot.as_ref());
        let own_snapshot = snapshot.filter(|snapshot| is_own_snapshot(sandbox, snapshot));
        let facts = PauseFacts {
            observed,
            sandbox,
            request,
            has_pod: observed.live_pods().next().is_some(),
            stored_failure: sandbox.condition(PAUSE_FAILED),
            own_snapshot,
            live_snapshot: own_snapshot.filter(|snapshot| !snapshot.is_terminating()),
            saved_snapshot: own_snapshot.filter(|snapshot| has_succeeded(snapshot)),
        };
        facts.step()
    }

    /// Whether the sandbox's files are in its snapshot or on its volumes, so that it no longer needs the
    /// pods that it had.
    pub(in crate::sandbox) fn is_saved(&self) -> bool {
        matches!(
            self,
            Self::RemovingPods(_)
                | Self::Saved(_)
                | Self::LeavingPool(_)
                | Self::Paused(_)
                | Self::ResumeAccepted
        )
    }

    /// Whether this value of `spec.pause` has been handled. A request that arrives while another is
    /// in progress is not handled until that one has ended.
    pub(in crate::sandbox) fn has_handled(&self, pause: Option<bool>) -> bool {
        match self {
            Self::Running(_) | Self::Refused(_) | Self::Paused(Some(_)) => true,
            Self::Accepted | Self::ResumeAccepted => true,
            Self::Requested(_) | Self::StoppingTasks | Self::Saving => false,
            Self::RemovingPods(_) | Self::Saved(_) | Self::LeavingPool(_) => false,
            Self::Paused(None) => pause != Some(false),
            Self::Resuming(_) => pause != Some(true),
        }
    }

    /// What the stored sandbox must be edited into, before anything else happens.
    pub(in crate::sandbox) fn edited_sandbox(&self) -> Option<&ParsedSandbox> {
        match self {
            Self::LeavingPool(edited) => Some(edited),
            Self::Resuming(Some(ResumeAction::StoreImages(edited))) => Some(edited),
            _ => None,
        }
    }

    /// Whether the unfinished tasks are being stopped.
    pub(in crate::sandbox) fn stops_tasks(&self) -> bool {
        matches!(self, Self::StoppingTasks | Self::RemovingPods(_))
    }

    /// Whether clients must be kept away from the pod.
    pub(in crate::sandbox) fn removes_endpoints(&self) -> bool {
        self.is_saved() || matches!(self, Self::StoppingTasks | Self::Saving)
    }

    /// Whether a pod that is created now would start with the right files.
    pub(in crate::sandbox) fn allows_new_pods(&self) -> bool {
        !matches!(
            self,
            Self::Accepted | Self::Paused(_) | Self::Resuming(Some(_))
        )
    }
}

/// The facts that the step follows from.
struct PauseFacts<'a> {
    observed: &'a Observed,
    sandbox: &'a ParsedSandbox,
    /// The value of `spec.pause`, if the controller has not handled that value yet.
    request: Option<bool>,
    has_pod: bool,
    /// The stored condition `PauseFailed`.
    stored_failure: Option<Cause>,
    /// The snapshot with the [expected name](snapshot_name), if the sandbox controls it.
    own_snapshot: Option<&'a Arc<SandboxSnapshot>>,
    /// `own_snapshot`, unless it is being deleted.
    live_snapshot: Option<&'a Arc<SandboxSnapshot>>,
    /// `own_snapshot`, if it has succeeded. It counts even while it is being deleted, because its
    /// finalizer stays for as long as the sandbox depends on it.
    saved_snapshot: Option<&'a Arc<SandboxSnapshot>>,
}

impl PauseFacts<'_> {
    fn step(&self) -> PauseStep {
        match (self.sandbox.stored_phase(), self.saved_snapshot) {
            _ if pause_state::current(self.sandbox)
                .is_some_and(|it| it.mode == PauseMode::Volumes) =>
            {
                volumes::step(self.observed, self.request)
            }
            (Some(SandboxPhase::Pausing), Some(snapshot)) => self.after_saving(snapshot),
            (Some(SandboxPhase::Pausing), None) => self.before_saving(),
            (Some(SandboxPhase::Paused), _) => self.paused(),
            // A new sandbox has a snapshot only by adoption. If it has also adopted a pod, the
            // pause is abandoned.
            (None, Some(snapshot)) if self.sandbox.is_pooled() => self.leaving_pool(snapshot),
            (None, Some(_)) if !self.has_pod => PauseStep::Paused(None),
            _ if is_resuming(self.sandbox) => self.resuming(),
            _ if self.request == Some(true) => self.requested(),
            (phase, _) => {
                // The snapshot of an abandoned pause keeps the pod's processes frozen until the
                // snapshot is deleted. The snapshot of a resume stays until the new pod runs.
                let is_running = self.has_pod
                    && (matches!(phase, Some(SandboxPhase::Succeed | SandboxPhase::Pending))
                        || self.stored_failure.is_some());
                let is_unused = is_running && self.snapshot_failure().is_none();
                PauseStep::Running(if is_unused {
                    self.live_snapshot.cloned()
                } else {
                    None
                })
            }
        }
    }

    fn leaving_pool(&self, snapshot: &SandboxSnapshot) -> PauseStep {
        let template = pool_template::saved(self.observed, snapshot, self.observed.pool.as_deref());
        PauseStep::LeavingPool(edits::without_pool(self.observed, template))
    }

    fn requested(&self) -> PauseStep {
        // If the pod was lost during an earlier pause, saving its empty replacement would hide that
        // the files were lost.
        let stored_failure = self.stored_failure.clone();
        if let Some(loss) = stored_failure.filter(|it| it.reason == reasons::POD_NOT_FOUND) {
            return PauseStep::Refused(loss);
        }
        let phase = self.sandbox.stored_phase();
        let mut pods = self.observed.live_pods();
        if let Err(cause) = check_mode(self.observed) {
            PauseStep::Refused(cause)
        } else if matches!(phase, None | Some(SandboxPhase::Pending)) {
            PauseStep::Requested(None)
        } else if !pods.any(|pod| pod.status.phase == Phase::Running) {
            PauseStep::Refused(snapshot_failed("the sandbox has no running pod"))
        } else if let Err(cause) = self.check_saveable() {
            PauseStep::Refused(cause)
        } else if self.own_snapshot.is_some() {
            PauseStep::Requested(self.live_snapshot.cloned())
        } else {
            PauseStep::Accepted
        }
    }

    /// Checks that the current pod can be saved whole, and that a pod can be created from it later.
    fn check_saveable(&self) -> Result<(), Cause> {
        pool_spec::check_known(self.observed).map_err(|cause| not_resumable(&cause))?;
        if pause_state::mode(self.sandbox) == PauseMode::Volumes {
            return volumes::check(self.observed);
        }
        if self.observed.inputs.snapshot.is_some() && self.own_snapshot.is_none() {
            let name = snapshot_name(self.sandbox);
            let message = format!("SandboxSnapshot {name} belongs to something else");
            return Err(snapshot_failed(message));
        }
        for pod in self.observed.live_pods() {
            let mut statuses = pod.status.container_statuses.iter();
            if let Some(down) = statuses.find(|status| containers::is_down(status)) {
                let message = format!("container {:?} is not running", down.name);
                return Err(snapshot_failed(message));
            }
            pod.lost_container().map_or(Ok(()), Err)?;
            snapshots::check_pod(pod)?;
        }
        if !self.sandbox.is_pooled() {
            render::full_template(self.sandbox, 0).map_err(|cause| not_resumable(&cause))?;
        }
        Ok(())
    }

    fn before_saving(&self) -> PauseStep {
        let lost = |cause: &str| {
            let message = format!("the pod was lost before it was saved: {cause}");
            PauseStep::Refused(Cause::new(reasons::POD_NOT_FOUND, message))
        };
        match (self.snapshot_failure(), &self.stored_failure) {
            (Some(cause), _) if !self.has_pod => lost(&cause.message),
            (Some(cause), _) => PauseStep::Refused(cause),
            _ if self.own_snapshot.is_some() => PauseStep::Saving,
            _ if !self.has_pod => lost("there is no snapshot"),
            (None, Some(cause)) => PauseStep::Refused(cause.clone()),
            (None, None) => match self.check_saveable() {
                Ok(()) => PauseStep::StoppingTasks,
                Err(cause) => PauseStep::Refused(cause),
            },
        }
    }

    fn after_saving(&self, snapshot: &SandboxSnapshot) -> PauseStep {
        if self.has_pod {
            let mut pods = self.observed.live_pods();
            let pool = pods.find_map(|pod| pod.pool.as_deref());
            match (
                &self.stored_failure,
                edits::resumed(self.observed, snapshot, pool),
            ) {
                (Some(refusal), _) => PauseStep::Refused(refusal.clone()),
                (None, Err(cause)) => PauseStep::Refused(not_resumable(&cause)),
                (None, Ok(resumed)) => PauseStep::Saved(Some(resumed)),
            }
        } else if self.sandbox.is_pooled() {
            self.leaving_pool(snapshot)
        } else if self.observed.may_have_running_containers {
            PauseStep::Saved(None)
        } else {
            PauseStep::Paused(None)
        }
    }

    fn paused(&self) -> PauseStep {
        let is_saved = self.saved_snapshot.is_some();
        // A pod that exists while the sandbox is paused lacks the saved files: its create was sent
        // before the pause, and was applied late.
        if is_saved && self.has_pod && !self.sandbox.is_pooled() {
            PauseStep::Saved(None)
        } else if self.request != Some(false) {
            PauseStep::Paused(None)
        } else if let Some(cause) = self.automatic_resume_error() {
            PauseStep::Paused(Some(cause))
        } else if is_saved || self.has_pod {
            PauseStep::ResumeAccepted
        } else {
            PauseStep::Paused(Some(self.unusable_snapshot()))
        }
    }

    /// The controller's own request to resume never counts as handled, so it must not be accepted only to fail.
    fn automatic_resume_error(&self) -> Option<Cause> {
        pause_state::current(self.sandbox).filter(|it| it.reason != PauseReason::Requested)?;
        edits::resumed(
            self.observed,
            self.saved_snapshot?,
            self.observed.pool.as_deref(),
        )
        .err()
    }

    fn resuming(&self) -> PauseStep {
        let (sandbox, pods) = (self.sandbox, || self.observed.live_pods());
        let has_failed = sandbox.stored_phase() == Some(SandboxPhase::Failed)
            && !pods().any(|pod| pod.is_serving());
        if has_failed && self.request == Some(true) && self.saved_snapshot.is_some() {
            // The sandbox can return to the same snapshot only from a pod in which nothing has run.
            let mut containers = pods().flat_map(|pod| &pod.status.container_statuses);
            if containers.all(|container| container.container_id.is_empty()) {
                return PauseStep::Accepted;
            }
            let message = "the resumed pod has run in part; delete it to go back to the snapshot";
            return PauseStep::Refused(snapshot_failed(message));
        }
        // A `poolRef` that was added during the pause must not replace the template that the
        // sandbox has.
        let pool = match sandbox.spec.template {
            Some(_) => None,
            None => self.observed.pool.as_deref(),
        };
        let resumed = match self.saved_snapshot {
            Some(snapshot) => edits::resumed(self.observed, snapshot, pool),
            None => Err(self.unusable_snapshot()),
        };
        let failed_pod = pods().find(|pod| pod.is_finished());
        PauseStep::Resuming(match resumed {
            Ok(resumed) if edits::differ(sandbox, &resumed) => {
                Some(ResumeAction::StoreImages(Box::new(resumed)))
            }
            Ok(_) if self.request == Some(false) => {
                failed_pod.map(|pod| ResumeAction::DeleteFailedPod(pod.view.clone()))
            }
            Err(cause) if !self.has_pod => return PauseStep::Paused(Some(cause)),
            _ => None,
        })
    }

    fn unusable_snapshot(&self) -> Cause {
        let name = snapshot_name(self.sandbox);
        if self.live_snapshot.is_some() {
            let message = format!("SandboxSnapshot {name} has not succeeded");
            return Cause::new(reasons::SNAPSHOT_NOT_READY, message);
        }
        let message = format!("SandboxSnapshot {name}, which names the saved images, is gone");
        Cause::new(reasons::SNAPSHOT_NOT_FOUND, message)
    }

    fn snapshot_failure(&self) -> Option<Cause> {
        let status = self.live_snapshot?.status.as_ref()?;
        let failed = conditions::find_true(&status.conditions, FAILED);
        let message = failed.map_or("snapshot failed", |failed| &failed.message);
        (status.phase == Some(SnapshotPhase::Failed)).then(|| snapshot_failed(message))
    }
}

fn snapshot_failed(message: impl Into<String>) -> Cause {
    Cause::new(reasons::SNAPSHOT_FAILED, message)
}
