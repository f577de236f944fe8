//! Decides what a sandbox needs.

use std::sync::Arc;

use drover_api::sandbox::{SandboxPhase, SandboxSnapshot};
use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::{Failure, FailureReason};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Map, Value};

use super::{
    assessment::Assessment,
    executors::{access_check::Target, report::Desired, worker::ExecutorId},
    field_checks, losses, metadata,
    observe::Observed,
    ownership::{self, OwnershipChange},
    pause::step::{PauseStep, ResumeAction},
    phase,
    pods::SandboxPod,
    problems::Problems,
    protection,
    task_control::{self, StopProgress},
    task_spec, waiting,
};
use crate::model::{saved_volumes::UnsavedVolumes, template_record::TemplateRecord};

/// The most pods to dry-run after an edit. The shard patch of a later pod is checked when that pod
/// is created.
const DRY_RUN_LIMIT: usize = 16;

pub(super) struct Decision<'a> {
    pub(super) assessed: Assessment<'a>,
    pub(super) problems: Problems<'a>,
    pub(super) action: Action<'a>,
    pub(super) executor_requests: Vec<(ExecutorId, Desired)>,
    pub(super) access_checks: Vec<(Target, bool)>,
    /// The conditions about the executors' protection, by type.
    pub(super) executor_findings: [(&'static str, Option<Cause>); 2],
    pub(super) warnings: Vec<Cause>,
    pub(super) requeue_at: Option<Timestamp>,
    /// `None` if the stored status must stay as it is.
    pub(super) phase: Option<SandboxPhase>,
    pub(super) is_pause_answered: bool,
    pub(super) now: Timestamp,
}

pub(super) enum Action<'a> {
    /// Delete the sandbox, whose `expireTime` has passed.
    Expire,
    ChangeOwnership(OwnershipChange<'a>),
    /// Set `poolRef` to this pool.
    AssignPool(String),
    /// Store [`PauseStep::edited_sandbox`]. Everything else depends on that edit.
    EditForPause,
    Sync(Changes<'a>),
}

/// Changes that do not depend on each other.
#[derive(Default)]
pub(super) struct Changes<'a> {
    pub(super) pause: Option<PauseAction<'a>>,
    /// The merge patch for the sandbox's metadata.
    pub(super) metadata: Option<Map<String, Value>>,
    /// The template record to store, if dry runs of this many pods succeed.
    pub(super) dry_run: Option<(TemplateRecord, usize)>,
    /// The pods to delete, each with the reason in words.
    pub(super) deletions: Vec<(&'a SandboxPod, &'static str)>,
    /// The indexes to create a pod for, whose pods differ from the others.
    pub(super) patched_creates: Vec<usize>,
    /// The indexes to create a pod for from the plain template.
    pub(super) creates: Vec<usize>,
}

pub(super) enum PauseAction<'a> {
    CreateSnapshot(&'a SandboxPod),
    DeleteSnapshot(Arc<SandboxSnapshot>),
    /// Delete the pods whose files are saved. `checks_resume` asks for a dry run of the next pod
    /// first.
    DeleteSavedPods {
        checks_resume: bool,
    },
    DeleteFailedPod(Arc<PodView>),
}

pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Decision<'a> {
    let (sandbox, assessed) = (&*observed.sandbox, Assessment::new(observed));
    let problems = Problems::of(&assessed, failures, now);
    let executor_findings = protection::findings(observed);
    let ownership = ownership::change(observed);
    // A sandbox is not judged by pods that are not yet known to be its own.
    let is_reportable = ownership.is_none() && phase::is_reportable(&assessed, &problems, failures);

    let (mut warnings, mut deadlines) = (Vec::new(), Vec::new());
    let action = match (ownership, &assessed.assignment) {
        _ if sandbox.is_terminating() => sync(&assessed, failures),
        _ if sandbox.has_expired(now) => Action::Expire,
        (Some(change), _) => Action::ChangeOwnership(change),
        (None, Some(Ok(pool))) => Action::AssignPool(pool.clone()),
        (None, _) => {
            warnings.extend(self::warnings(&assessed, &problems));
            warnings.extend(
                executor_findings
                    .iter()
                    .filter_map(|(_, cause)| cause.clone()),
            );
            deadlines.extend([
                waiting::reported_from(&assessed, now),
                phase::next_check(&assessed, now),
            ]);
            sync(&assessed, failures)
        }
    };
    if !sandbox.is_terminating() && !sandbox.has_expired(now) {
        deadlines.push(sandbox.spec.expire_time.as_ref().map(|time| time.0));
    }
    // Nothing links the sandbox to a listed pod that the pool deletes or gives to another sandbox,
    // so no watch event would enqueue the sandbox.
    if observed.awaits_adoption() {
        deadlines.push(now.checked_add(SignedDuration::from_secs(1)).ok());
    }
    Decision {
        executor_requests: task_control::requests(&assessed),
        access_checks: protection::access_checks(observed),
        requeue_at: deadlines.into_iter().flatten().min(),
        phase: is_reportable.then(|| phase::of(&assessed, &problems)),
        is_pause_answered: phase::is_answered(&assessed),
        assessed,
        problems,
        action,
        executor_findings,
        warnings,
        now,
    }
}

fn warnings(
    assessed: &Assessment<'_>,
    problems: &Problems<'_>,
) -> impl Iterator<Item = Cause> + use<> {
    let unsaved_volumes = match &assessed.snapshot {
        Some(snapshot) if assessed.step.is_saved() => UnsavedVolumes::of(snapshot).warning(),
        _ => None,
    };
    let missing_pool = problems.wait.as_ref().filter(|wait| wait.is_pool_missing);
    [
        assessed.spec_error.clone(),
        assessed.shard_error.clone(),
        assessed.tasks.first_failure().cloned(),
        field_checks::ignored_task_field(&assessed.sandbox),
        task_spec::ignored_task_patches(&assessed.sandbox),
        problems.restart.clone(),
        losses::first_ended(assessed),
        unsaved_volumes,
        missing_pool.map(|wait| wait.cause.clone()),
    ]
    .into_iter()
    .flatten()
}

fn sync<'a>(assessed: &Assessment<'a>, failures: &[Failure]) -> Action<'a> {
    if assessed.awaits_adoption() {
        return Action::Sync(Changes::default());
    }
    let is_terminating = assessed.sandbox.is_terminating();
    if !is_terminating && assessed.step.edited_sandbox().is_some() {
        return Action::EditForPause;
    }
    let metadata = metadata::patch(assessed);
    // An evicted pod, and the absence of a pod that has no record, are evidence that only the
    // metadata patch stores. The evidence is kept until then, unless the API server refuses or
    // undoes that patch.
    let is_refused = failures.iter().any(|it| {
        it.kind == "BatchSandbox"
            && (it.reason.is_refusal() || it.reason == FailureReason::NoEffect)
    });
    let keeps_evidence = metadata.is_some() && !is_refused;
    let deletion = |member: &'a SandboxPod| {
        if losses::is_evicted(assessed, member) {
            return (!keeps_evidence).then_some((member, "its node has stopped it"));
        }
        Some((member, deletion_reason(assessed, member)?))
    };
    let mut changes = Changes {
        pause: if is_terminating {
            None
        } else {
            pause_action(assessed, metadata.is_none())
        },
        dry_run: if metadata.is_none() {
            dry_run(assessed)
        } else {
            None
        },
        deletions: assessed
            .observed
            .pods
            .iter()
            .rev()
            .filter_map(deletion)
            .collect(),
        metadata,
        ..Changes::default()
    };
    if !(keeps_evidence && assessed.stored_state.pods.is_none() && !assessed.lost.is_empty()) {
        changes.patched_creates = assessed.patched_missing_indexes().collect();
        changes.creates = assessed
            .missing_indexes()
            .skip(changes.patched_creates.len())
            .collect();
    }
    Action::Sync(changes)
}

/// Returns `None` if the pod stays, or is left to its pool or to the garbage collector.
fn deletion_reason(assessed: &Assessment<'_>, member: &SandboxPod) -> Option<&'static str> {
    if member.pod.is_terminating() || !assessed.is_leaving(member) {
        return None;
    }
    // A pod that is deleted while its record is stored would count as lost if `replicas` were
    // raised again.
    let is_recorded = assessed.stored_state.pod_record(member.index).is_some();
    match (&member.pool_pod, task_control::stop(assessed, member)) {
        (_, StopProgress::Pending) => None,
        (Some(_), StopProgress::Abandoned) => Some("its task could not be seen to stop"),
        (Some(_), StopProgress::Confirmed) if member.pool.is_none() => {
            Some("it has no pool to go back to")
        }
        (None, _) if !assessed.sandbox.is_terminating() && !is_recorded => {
            Some("it is no longer needed")
        }
        _ => None,
    }
}

fn pause_action<'a>(
    assessed: &Assessment<'a>,
    is_metadata_stored: bool,
) -> Option<PauseAction<'a>> {
    // A pool pod must be marked, because the sandbox finds the pod by its holder after leaving the
    // pool.
    let may_be_saved = |member: &SandboxPod| {
        task_control::stop(assessed, member) != StopProgress::Pending
            && member
                .pool_pod
                .as_ref()
                .is_none_or(|pod| pod.holder.is_some())
    };
    match &assessed.step {
        PauseStep::Running(Some(snapshot)) | PauseStep::Requested(Some(snapshot)) => {
            Some(PauseAction::DeleteSnapshot(snapshot.clone()))
        }
        PauseStep::Quiescing if is_metadata_stored && assessed.live_pods().all(may_be_saved) => {
            assessed
                .observed
                .live_pods()
                .next()
                .map(PauseAction::CreateSnapshot)
        }
        PauseStep::Saved(_) => Some(PauseAction::DeleteSavedPods {
            checks_resume: assessed.sandbox.stored_phase() == Some(SandboxPhase::Pausing),
        }),
        PauseStep::Resuming(Some(ResumeAction::DeleteFailedPod(pod))) => {
            Some(PauseAction::DeleteFailedPod(pod.clone()))
        }
        _ => None,
    }
}

/// An edited template gets a dry run while no pod is due, so that an error shows before a lost pod
/// needs it.
fn dry_run(assessed: &Assessment<'_>) -> Option<(TemplateRecord, usize)> {
    let sandbox = &assessed.sandbox;
    let is_at_rest = !sandbox.is_pooled()
        && !sandbox.is_terminating()
        && sandbox.metadata.generation > Some(1)
        && assessed.spec_error.is_none()
        && matches!(assessed.step, PauseStep::Running(_))
        && assessed.missing_indexes().next().is_none();
    // The record is stored with the first endpoints, which a sandbox with no replicas does not get.
    let awaits_record =
        sandbox.annotation(TemplateRecord::ANNOTATION).is_none() && sandbox.replicas() > 0;
    if !is_at_rest || awaits_record {
        return None;
    }
    let (record, checked) = (
        field_checks::record(sandbox),
        field_checks::pod_hash(&sandbox.templates),
    );
    if [&record.checked, &record.exempt_pod_template_hash].contains(&&checked) {
        return None;
    }
    let distinct_pods =
        (sandbox.templates.pod_patch_count() + 1).min(sandbox.replicas().clamp(1, DRY_RUN_LIMIT));
    Some((TemplateRecord { checked, ..record }, distinct_pods))
}
