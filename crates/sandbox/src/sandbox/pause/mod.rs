//! Pause and resume.
//!
//! ```text
//! Succeed ─▶ Pausing ─▶ Paused ─▶ Resuming ─▶ Succeed
//!              ╰─▶ Succeed, PauseFailed   ╰─▶ Failed, ResumeFailed ─▶ Succeed once the pod starts
//! ```
//!
//! A phase is stored before anything is done for it, the pod goes only once its snapshot has succeeded,
//! and the snapshot only once the sandbox runs again.

mod template;

use std::sync::Arc;

use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
    pod,
};
use drover_runtime::{Write, template::controlled_by};
use kube::ResourceExt;
use serde_json::json;

use super::{
    metadata,
    observe::{Member, Observed},
    restarts,
    tasks::{self, Stop},
};
use crate::{
    api::{BatchSandbox, SandboxPhase as Phase, SandboxSnapshot, SnapshotPhase},
    options::SnapshotOptions,
    snapshot,
};

pub(super) const PAUSE_FAILED: &str = "PauseFailed";
pub(super) const RESUME_FAILED: &str = "ResumeFailed";
pub(super) const SNAPSHOT_FAILED: &str = "SnapshotFailed";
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
    /// The pod is yet to be given up.
    Saved,
    /// With why a resume that was asked for cannot start.
    Paused(Option<Cause>),
    ResumeAccepted,
    /// With what must come before its pod: the saved images put into the template, or a failed attempt deleted.
    Resuming(Option<Write>),
}

pub(super) fn snapshot_name(sandbox: &BatchSandbox) -> String {
    format!("{}-pause", sandbox.name())
}

impl Step {
    /// `found` is whatever has the name of the sandbox's snapshot.
    pub(super) fn of(
        sandbox: &BatchSandbox,
        pods: &[Member],
        found: Option<Arc<SandboxSnapshot>>,
        options: &SnapshotOptions,
    ) -> Self {
        let stored = sandbox.status.as_ref();
        let is_new = stored.and_then(|status| status.pause_observed_generation) < sandbox.metadata.generation;
        let request = sandbox.spec.pause.filter(|_| is_new);
        let pause_failure = stored.and_then(|status| conditions::find_true(&status.conditions, PAUSE_FAILED));
        let pause_failure = pause_failure.map(|failed| Cause::new(&failed.reason, &failed.message));
        let resume_failed =
            stored.is_some_and(|status| conditions::is_true(&status.conditions, RESUME_FAILED));
        let living = || pods.iter().filter(|member| !member.is_given_back && !member.pod.is_terminating());
        let has_pod = living().next().is_some();

        // Anyone may create a snapshot of that name, of any sandbox.
        let is_own = |snapshot: &Arc<SandboxSnapshot>| {
            snapshot.controller().is_some_and(|owner| owner.uid == sandbox.id())
                && snapshot.spec.sandbox_name == sandbox.name()
        };
        let name_taken = || {
            Cause::new(SNAPSHOT_FAILED, format!("SandboxSnapshot {} is another's", snapshot_name(sandbox)))
        };
        let own = found.clone().filter(is_own);
        let present = own.as_ref().filter(|snapshot| !snapshot.is_terminating());
        let saved = present.filter(|snapshot| snapshot.stored_phase() == Some(SnapshotPhase::Succeed));
        let failure = present.and_then(|snapshot| failure(snapshot));
        let unusable = || match present {
            Some(snapshot) => Cause::new(
                "SnapshotNotReady",
                format!("SandboxSnapshot {} has not succeeded", snapshot.name()),
            ),
            None => Cause::new(
                "SnapshotNotFound",
                format!("SandboxSnapshot {}, which names the saved images, is gone", snapshot_name(sandbox)),
            ),
        };
        let lost = |cause: &str| {
            Self::Refused(Cause::new(POD_NOT_FOUND, format!("the pod was lost before it was saved: {cause}")))
        };

        match sandbox.stored_phase() {
            Some(Phase::Pausing) if saved.is_some() && (has_pod || sandbox.is_pooled()) => Self::Saved,
            Some(Phase::Pausing) if saved.is_some() => Self::Paused(None),
            Some(Phase::Pausing) => match (failure, &own) {
                (Some(cause), _) if !has_pod => lost(&cause.message),
                (Some(cause), _) => Self::Refused(cause),
                (None, Some(_)) => Self::Saving,
                (None, None) if !has_pod => lost("there is no snapshot"),
                (None, None) if found.is_some() => Self::Refused(name_taken()),
                (None, None) => {
                    let restarted = living().find_map(|member| restarts::while_pausing(sandbox, &member.pod));
                    let blank = |container| {
                        Cause::new(
                            SNAPSHOT_FAILED,
                            format!("container {container:?} has ended before it was saved"),
                        )
                    };
                    pause_failure.or(restarted.map(blank)).map_or(Self::Quiescing, Self::Refused)
                }
            },
            // Such a pod is blank: its creation was sent before the pause, and came late.
            Some(Phase::Paused) if saved.is_some() && has_pod && !sandbox.is_pooled() => Self::Saved,
            Some(Phase::Paused) if request != Some(false) => Self::Paused(None),
            Some(Phase::Paused) if saved.is_some() || has_pod => Self::ResumeAccepted,
            Some(Phase::Paused) => Self::Paused(Some(unusable())),
            Some(Phase::Failed)
                if resume_failed
                    && request == Some(true)
                    && saved.is_some()
                    && !living().any(|member| member.pod.is_serving()) =>
            {
                // It can go back to the same snapshot only from a pod in which nothing has run.
                match living()
                    .flat_map(|member| &member.pod.status.container_statuses)
                    .all(|container| container.container_id.is_empty())
                {
                    true => Self::Accepted,
                    false => Self::Refused(Cause::new(
                        SNAPSHOT_FAILED,
                        "the resumed pod has run in part; delete it to go back to the snapshot",
                    )),
                }
            }
            Some(phase) if phase == Phase::Resuming || (phase == Phase::Failed && resume_failed) => {
                match saved.map(|snapshot| template::pin(sandbox, snapshot, options)) {
                    Some(Ok(pin)) => {
                        let dead = living().find(|member| request == Some(false) && member.pod.is_finished());
                        Self::Resuming(pin.or(dead.map(|member| Write::delete(&*member.pod))))
                    }
                    Some(Err(cause)) if !has_pod => Self::Paused(Some(cause)),
                    None if !has_pod => Self::Paused(Some(unusable())),
                    _ => Self::Resuming(None),
                }
            }
            phase if request != Some(true) => {
                Self::Running(present.filter(|_| phase == Some(Phase::Succeed) && failure.is_none()).cloned())
            }
            // A blank pod must not pass for the lost one by being saved.
            _ if let Some(loss) = pause_failure.filter(|failure| failure.reason == POD_NOT_FOUND) => {
                Self::Refused(loss)
            }
            _ if sandbox.spec.replicas != 1 => Self::Refused(Cause::new(
                "UnsupportedReplicas",
                format!(
                    "only a sandbox of one pod can be paused, and spec.replicas is {}",
                    sandbox.spec.replicas
                ),
            )),
            _ if !options.is_configured() => {
                Self::Refused(Cause::new(SNAPSHOT_FAILED, snapshot::not_configured().message))
            }
            None | Some(Phase::Pending) => Self::Asked(None),
            _ if !living().any(|member| member.pod.status.phase == pod::Phase::Running) => {
                Self::Refused(Cause::new(SNAPSHOT_FAILED, "the sandbox has no running pod"))
            }
            _ if own.is_some() => Self::Asked(present.cloned()),
            _ if found.is_some() => Self::Refused(name_taken()),
            _ => Self::Accepted,
        }
    }

    /// Whether clients are to be kept away from the pod.
    pub(super) fn withdraws_endpoints(&self) -> bool {
        matches!(self, Self::Quiescing | Self::Saving | Self::Saved | Self::Paused(_) | Self::ResumeAccepted)
    }

    /// Whether a pod that is made now has the files that it should.
    pub(super) fn allows_new_pods(&self) -> bool {
        !matches!(self, Self::Accepted | Self::Paused(_) | Self::Resuming(Some(_)))
    }
}

fn failure(snapshot: &SandboxSnapshot) -> Option<Cause> {
    let status = snapshot.status.as_ref().filter(|status| status.phase == Some(SnapshotPhase::Failed))?;
    let message = conditions::find_true(&status.conditions, snapshot::FAILED)
        .map_or("snapshot failed", |failed| &failed.message);
    Some(Cause::new(SNAPSHOT_FAILED, message))
}

/// The writes of the present step. One that changes the sandbox must be the only one of its round.
pub(super) fn writes(observed: &Observed) -> Vec<Write> {
    let sandbox = &*observed.sandbox;
    let living = || observed.members().filter(|member| !member.pod.is_terminating());
    match &observed.step {
        Step::Running(Some(snapshot)) | Step::Asked(Some(snapshot)) => vec![Write::delete(&**snapshot)],
        Step::Quiescing
            if metadata::update(observed).is_none()
                && living().all(|member| tasks::stop(observed, member) != Stop::Awaited) =>
        {
            vec![new_snapshot(sandbox)]
        }
        Step::Saved if sandbox.is_pooled() => {
            let pool = observed.holdings.as_ref().and_then(|holdings| holdings.pool.as_deref());
            vec![template::detach(
                sandbox,
                living().find_map(|member| Some(&*member.grant.as_ref()?.0)),
                pool,
            )]
        }
        Step::Saved => {
            let delete = |member: &Member| {
                Write::delete(&*member.pod)
                    .announce("SuccessfulDelete", format!("Deleted pod {}: it is saved", member.pod.name()))
            };
            living().map(delete).collect()
        }
        Step::Resuming(Some(pin)) => vec![pin.clone()],
        _ => Vec::new(),
    }
}

/// A warning of a restart that may have come before the freeze. The pause goes on, as it may have come after.
pub(super) fn restart(observed: &Observed) -> Option<Cause> {
    let container = observed.views().find_map(|pod| restarts::while_pausing(&observed.sandbox, pod))?;
    let message = format!(
        "container {container:?} has ended during the pause; if that was before the freeze, its files are lost"
    );
    matches!(observed.step, Step::Saving | Step::Saved).then(|| Cause::new("ContainerRestarted", message))
}

fn new_snapshot(sandbox: &BatchSandbox) -> Write {
    // The labels put it in the sandbox's shard. OpenSandbox's server knows its own snapshots by these three.
    let mut labels = sandbox.labels().clone();
    labels.retain(|key, _| {
        !["snapshot-id", "snapshot-scope", "source-sandbox-id"]
            .contains(&key.trim_start_matches("opensandbox.io/"))
    });
    let metadata = json!({"labels": labels, "ownerReferences": [controlled_by(sandbox)]});
    Write::create::<SandboxSnapshot>(
        &snapshot_name(sandbox),
        json!({"metadata": metadata, "spec": {"sandboxName": sandbox.name()}}),
    )
}
