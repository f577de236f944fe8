//! Pause and resume.
//!
//! ```text
//! Succeed ─▶ Pausing ─▶ Paused ─▶ Resuming ─▶ Succeed
//!              ╰─▶ Succeed, PauseFailed   ╰─▶ Failed, ResumeFailed ─▶ Succeed once the pod starts
//! ```
//!
//! A phase is stored before anything is done for it. The pod is deleted only once its snapshot has succeeded
//! and the API server has accepted a dry run of the next pod. The snapshot is deleted only once the sandbox runs
//! again.

mod edits;
pub(super) mod pool_template;
pub(super) mod request;
mod restore;
mod writes;

use std::sync::Arc;

use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
    pod,
};
use drover_runtime::Write;
pub(super) use restore::{PAUSE_TAG, Restore};
pub(super) use writes::writes;

use super::{blueprint, observe::Member};
use crate::{
    api::{BatchSandbox, Pool, SandboxPhase as Phase, SandboxSnapshot, SnapshotPhase},
    containers,
    grant::PauseRequest,
    options::SnapshotOptions,
    snapshot,
};

pub(super) const PAUSE_FAILED: &str = "PauseFailed";
pub(super) const RESUME_FAILED: &str = "ResumeFailed";
pub(super) const SNAPSHOT_FAILED: &str = "SnapshotFailed";
const NOT_RESUMABLE: &str = "NotResumable";
/// The reason of a pause that has cost the sandbox its files.
pub(super) const POD_NOT_FOUND: &str = "PodNotFound";

#[derive(Debug)]
pub(super) enum Step {
    /// It is not paused, and no pause is asked for. With a snapshot that is of no more use.
    Running(Option<Arc<SandboxSnapshot>>),
    /// A pause is asked for, and waits for the sandbox to start or for this earlier snapshot to go.
    Asked(Option<Arc<SandboxSnapshot>>),
    /// A pause cannot start or has failed, and the sandbox runs on.
    Refused(Cause),
    Accepted,
    /// The endpoints are withdrawn and the tasks stopped, and then the snapshot is made.
    Quiescing,
    Saving,
    /// The pod is yet to be deleted, or to stop. With the sandbox as it will be at a resume, if that is known.
    Saved(Option<Box<BatchSandbox>>),
    /// A pooled sandbox has no pod any more, and is yet to become this one, which has left its pool.
    Detaching(Box<BatchSandbox>),
    /// With why a resume that was asked for cannot start.
    Paused(Option<Cause>),
    ResumeAccepted,
    /// With what must come before its pod: the saved images stored on the sandbox, or a failed attempt deleted.
    Resuming(Option<Write>),
}

pub(super) fn snapshot_name(sandbox: &BatchSandbox) -> String {
    format!("{}-pause", sandbox.name())
}

/// Why a pause does not go on, given why the pod of its resume could not be made.
pub(super) fn not_resumable(cause: &Cause) -> Cause {
    Cause::new(
        NOT_RESUMABLE,
        format!("the sandbox could not be resumed: {}", cause.message),
    )
}

/// Whether `snapshot` may hold the only copy of the files of `sandbox`.
pub(crate) fn depends_on(sandbox: &BatchSandbox, snapshot: &SandboxSnapshot) -> bool {
    let is_paused = matches!(sandbox.stored_phase(), Some(Phase::Pausing | Phase::Paused))
        || is_resuming(sandbox);
    is_paused && !sandbox.is_terminating() && is_own(sandbox, snapshot) && has_succeeded(snapshot)
}

/// Anyone may create a snapshot of that name, of any sandbox.
fn is_own(sandbox: &BatchSandbox, snapshot: &SandboxSnapshot) -> bool {
    snapshot
        .controller()
        .is_some_and(|owner| owner.uid == sandbox.uid_str())
        && snapshot.spec.sandbox_name == sandbox.name()
}

fn has_succeeded(snapshot: &SandboxSnapshot) -> bool {
    snapshot.stored_phase() == Some(SnapshotPhase::Succeed)
}

fn is_resuming(sandbox: &BatchSandbox) -> bool {
    match sandbox.stored_phase() {
        Some(Phase::Failed) => stored_condition(sandbox, RESUME_FAILED).is_some(),
        phase => phase == Some(Phase::Resuming),
    }
}

fn stored_condition(sandbox: &BatchSandbox, type_: &str) -> Option<Cause> {
    let condition = conditions::find_true(&sandbox.status.as_ref()?.conditions, type_)?;
    Some(Cause::new(&condition.reason, &condition.message))
}

/// What decides the [`Step`].
pub(super) struct Inputs<'a> {
    pub(super) sandbox: &'a BatchSandbox,
    pub(super) request: Option<&'a PauseRequest>,
    pub(super) pods: &'a [Member],
    /// Whether a container may still run in a pod that the sandbox has or had, even one that is being deleted.
    pub(super) has_containers: bool,
    pub(super) pool: Option<&'a Pool>,
    /// Whatever has the name of the sandbox's snapshot.
    pub(super) snapshot: Option<Arc<SandboxSnapshot>>,
    pub(super) options: &'a SnapshotOptions,
}

impl Inputs<'_> {
    pub(super) fn step(&self) -> Step {
        let request = request::open(self.sandbox, self.request);
        match self.sandbox.stored_phase() {
            Some(Phase::Pausing) => self.pausing(),
            Some(Phase::Paused) => self.paused(request),
            // A new sandbox has a snapshot only by adoption. With an adopted pod beside it, the pause is given up.
            None if self.saved().is_some() && (self.sandbox.is_pooled() || !self.has_pod()) => {
                self.adopted()
            }
            _ if is_resuming(self.sandbox) => self.resuming(request),
            _ if request == Some(true) => self.asked(),
            phase => {
                // The snapshot of a pause that was given up keeps the pod frozen until it is deleted.
                // That of a resume stays until the new pod has been handed over.
                let is_running = self.has_pod()
                    && (matches!(phase, Some(Phase::Succeed | Phase::Pending))
                        || self.pause_failure().is_some());
                let unused = self
                    .present()
                    .filter(|snapshot| failure(snapshot).is_none());
                Step::Running(unused.filter(|_| is_running).cloned())
            }
        }
    }

    fn adopted(&self) -> Step {
        match self.saved().filter(|_| self.sandbox.is_pooled()) {
            Some(snapshot) => self.detaching(snapshot),
            None => Step::Paused(None),
        }
    }

    fn detaching(&self, snapshot: &SandboxSnapshot) -> Step {
        Step::Detaching(Box::new(edits::detached(
            self.sandbox,
            pool_template::saved(snapshot, self.pool),
        )))
    }

    fn asked(&self) -> Step {
        let (sandbox, refused) = (self.sandbox, |message: &str| {
            Step::Refused(Cause::new(SNAPSHOT_FAILED, message))
        });
        // A blank pod must not pass for the lost one by being saved.
        if let Some(loss) = self
            .pause_failure()
            .filter(|failure| failure.reason == POD_NOT_FOUND)
        {
            return Step::Refused(loss);
        }
        if sandbox.spec.replicas != 1 {
            let message = format!(
                "only a sandbox of one pod can be paused, and spec.replicas is {}",
                sandbox.spec.replicas
            );
            return Step::Refused(Cause::new("UnsupportedReplicas", message));
        }
        if !self.options.is_configured() {
            return refused(&snapshot::not_configured().message);
        }
        if matches!(sandbox.stored_phase(), None | Some(Phase::Pending)) {
            return Step::Asked(None);
        }
        if !self
            .living()
            .any(|member| member.pod.status.phase == pod::Phase::Running)
        {
            return refused("the sandbox has no running pod");
        }
        match self.obstacle() {
            Some(cause) => Step::Refused(cause),
            None if self.own().is_some() => Step::Asked(self.present().cloned()),
            None => Step::Accepted,
        }
    }

    /// Why no snapshot is to be made of the present pod.
    fn obstacle(&self) -> Option<Cause> {
        let sandbox = self.sandbox;
        if self.snapshot.is_some() && self.own().is_none() {
            let message = format!("SandboxSnapshot {} is another's", snapshot_name(sandbox));
            return Some(Cause::new(SNAPSHOT_FAILED, message));
        }
        let of_pod = |member: &Member| {
            let down = member
                .pod
                .status
                .container_statuses
                .iter()
                .find(|status| containers::is_down(status));
            let down = down.map(|it| {
                Cause::new(
                    SNAPSHOT_FAILED,
                    format!("container {:?} is not running", it.name),
                )
            });
            down.or_else(|| member.lost_container())
                .or_else(|| snapshot::check_pod(&member.pod).err())
        };
        let of_template = || {
            (!sandbox.is_pooled())
                .then(|| blueprint::full_template(sandbox, 0).err())
                .flatten()
        };
        self.living()
            .find_map(of_pod)
            .or_else(|| of_template().as_ref().map(not_resumable))
    }

    fn pausing(&self) -> Step {
        if let Some(snapshot) = self.saved() {
            return self.after_saving(snapshot);
        }
        let lost = |cause: &str| {
            Step::Refused(Cause::new(
                POD_NOT_FOUND,
                format!("the pod was lost before it was saved: {cause}"),
            ))
        };
        match (
            self.present().and_then(|snapshot| failure(snapshot)),
            self.own(),
        ) {
            (Some(cause), _) if !self.has_pod() => lost(&cause.message),
            (Some(cause), _) => Step::Refused(cause),
            (None, Some(_)) => Step::Saving,
            (None, None) if !self.has_pod() => lost("there is no snapshot"),
            (None, None) => self
                .pause_failure()
                .or_else(|| self.obstacle())
                .map_or(Step::Quiescing, Step::Refused),
        }
    }

    fn after_saving(&self, snapshot: &SandboxSnapshot) -> Step {
        if self.has_pod() {
            let pool = self.living().find_map(|member| member.pool.as_deref());
            return match (
                self.pause_failure(),
                edits::resumed(self.sandbox, snapshot, pool, self.options),
            ) {
                (Some(refusal), _) => Step::Refused(refusal),
                (None, Err(cause)) => Step::Refused(not_resumable(&cause)),
                (None, Ok(resumed)) => Step::Saved(Some(Box::new(resumed))),
            };
        }
        if self.sandbox.is_pooled() {
            return self.detaching(snapshot);
        }
        if self.has_containers {
            Step::Saved(None)
        } else {
            Step::Paused(None)
        }
    }

    fn paused(&self, request: Option<bool>) -> Step {
        let is_saved = self.saved().is_some();
        // Such a pod is blank: its creation was sent before the pause, and came late.
        if is_saved && self.has_pod() && !self.sandbox.is_pooled() {
            Step::Saved(None)
        } else if request != Some(false) {
            Step::Paused(None)
        } else if is_saved || self.has_pod() {
            Step::ResumeAccepted
        } else {
            Step::Paused(Some(self.unusable_snapshot()))
        }
    }

    fn resuming(&self, request: Option<bool>) -> Step {
        let (sandbox, saved) = (self.sandbox, self.saved());
        let has_failed = sandbox.stored_phase() == Some(Phase::Failed)
            && !self.living().any(|it| it.pod.is_serving());
        if has_failed && request == Some(true) && saved.is_some() {
            // It can go back to the same snapshot only from a pod in which nothing has run.
            let mut containers = self
                .living()
                .flat_map(|member| &member.pod.status.container_statuses);
            if containers.all(|container| container.container_id.is_empty()) {
                return Step::Accepted;
            }
            let message = "the resumed pod has run in part; delete it to go back to the snapshot";
            return Step::Refused(Cause::new(SNAPSHOT_FAILED, message));
        }
        // A `poolRef` that was added during the pause must not replace the template that the sandbox has.
        let pool = self.pool.filter(|_| sandbox.spec.template.is_none());
        match saved.map(|snapshot| edits::resumed(sandbox, snapshot, pool, self.options)) {
            Some(Ok(resumed)) => {
                let dead = self
                    .living()
                    .find(|member| request == Some(false) && member.pod.is_finished());
                Step::Resuming(
                    edits::patch(sandbox, &resumed)
                        .or(dead.map(|member| Write::delete(&*member.pod))),
                )
            }
            Some(Err(cause)) if !self.has_pod() => Step::Paused(Some(cause)),
            None if !self.has_pod() => Step::Paused(Some(self.unusable_snapshot())),
            _ => Step::Resuming(None),
        }
    }

    fn unusable_snapshot(&self) -> Cause {
        let name = snapshot_name(self.sandbox);
        match self.present() {
            Some(_) => Cause::new(
                "SnapshotNotReady",
                format!("SandboxSnapshot {name} has not succeeded"),
            ),
            None => Cause::new(
                "SnapshotNotFound",
                format!("SandboxSnapshot {name}, which names the saved images, is gone"),
            ),
        }
    }

    fn living(&self) -> impl Iterator<Item = &Member> {
        self.pods
            .iter()
            .filter(|member| !member.is_given_back && !member.pod.is_terminating())
    }

    fn has_pod(&self) -> bool {
        self.living().next().is_some()
    }

    fn pause_failure(&self) -> Option<Cause> {
        stored_condition(self.sandbox, PAUSE_FAILED)
    }

    fn own(&self) -> Option<&Arc<SandboxSnapshot>> {
        self.snapshot
            .as_ref()
            .filter(|snapshot| is_own(self.sandbox, snapshot))
    }

    fn present(&self) -> Option<&Arc<SandboxSnapshot>> {
        self.own().filter(|snapshot| !snapshot.is_terminating())
    }

    /// One that is being deleted still counts, since its finalizer stays while the sandbox [`depends_on`] it.
    fn saved(&self) -> Option<&Arc<SandboxSnapshot>> {
        self.own().filter(|snapshot| has_succeeded(snapshot))
    }
}

impl Step {
    /// Whether the sandbox's files are in its snapshot, so that it no longer needs the pod that it had.
    pub(super) fn is_saved(&self) -> bool {
        matches!(
            self,
            Self::Saved(_) | Self::Detaching(_) | Self::Paused(_) | Self::ResumeAccepted
        )
    }

    /// Whether clients are to be kept away from the pod.
    pub(super) fn withdraws_endpoints(&self) -> bool {
        self.is_saved() || matches!(self, Self::Quiescing | Self::Saving)
    }

    /// Whether a pod that is made now has the files that it should.
    pub(super) fn allows_new_pods(&self) -> bool {
        !matches!(
            self,
            Self::Accepted | Self::Paused(_) | Self::Resuming(Some(_))
        )
    }
}

fn failure(snapshot: &SandboxSnapshot) -> Option<Cause> {
    let status = snapshot
        .status
        .as_ref()
        .filter(|status| status.phase == Some(SnapshotPhase::Failed))?;
    let message = conditions::find_true(&status.conditions, snapshot::FAILED)
        .map_or("snapshot failed", |failed| &failed.message);
    Some(Cause::new(SNAPSHOT_FAILED, message))
}
