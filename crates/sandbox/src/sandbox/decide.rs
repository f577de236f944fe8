//! Decides what to write for a sandbox, what to ask of the [executors](super::executors) that run
//! its tasks, and what its status says.

use std::sync::Arc;

use drover_api::sandbox::{PauseStatus, SandboxPhase, SandboxSnapshot};
use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
    pod::PodView,
};
use drover_runtime::{Failure, FailureReason, Write};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Map, Value};

use super::{
    assessment::Assessment,
    children, completion,
    conditions::{self, Conditions},
    executor_access,
    executors::{
        access_check::AccessCheckId,
        report::{ExecutorId, ExecutorRequest},
    },
    field_checks, lost_files, metadata,
    observe::Observed,
    ownership::{self, OwnershipChange},
    pause::{
        automatic,
        step::{PauseStep, ResumeAction},
    },
    phase,
    pods::SandboxPod,
    problems::Problems,
    readiness,
    task_control::{self, StopProgress},
    task_results, task_spec,
    waiting::{self, PoolAvailability},
    workspaces::WorkspaceChanges,
};
use crate::model::{pause_state, saved_volumes::UnsavedVolumes, template_record::TemplateRecord};

/// The most pods to dry-run after an edit. The entry in `spec.shardPatches` for a later pod is
/// checked when that pod is created.
const DRY_RUN_LIMIT: usize = 16;

pub(super) struct Decision<'a> {
    pub(super) assessed: Assessment<'a>,
    pub(super) action: Action<'a>,
    pub(super) executor_requests: Vec<(ExecutorId, ExecutorRequest)>,
    /// The access checks to run, each with whether its executor is known to be up.
    pub(super) access_checks: Vec<(AccessCheckId, bool)>,
    pub(super) warnings: Vec<Cause>,
    pub(super) requeue_at: Option<Timestamp>,
    /// This is `None` if the stored status must stay as it is.
    pub(super) status: Option<DesiredStatus>,
    pub(super) now: Timestamp,
}

/// The parts of the status that are not counts.
pub(super) struct DesiredStatus {
    pub(super) phase: SandboxPhase,
    pub(super) pause_observed_generation: Option<i64>,
    pub(super) pause: Option<PauseStatus>,
    pub(super) conditions: Conditions,
    pub(super) readiness: Option<Readiness>,
    /// The cause for the condition `Ready` of a completed sandbox, which is stored as false.
    pub(super) completion: Option<Cause>,
}

pub(super) enum Action<'a> {
    /// Delete the sandbox, whose `expireTime` has passed.
    Expire,
    /// Delete the sandbox, which has been idle for `deleteAfterSeconds`.
    DeleteIdle,
    ChangeOwnership(OwnershipChange<'a>),
    /// Set `poolRef` to this Pool.
    AssignPool(String),
    /// Store [`PauseStep::edited_sandbox`]. Everything else depends on that edit.
    EditForPause,
    Sync(Box<Changes<'a>>),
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
    pub(super) workspace_creates: Vec<Write>,
    /// The writes for the other children, and the labels and the requests of the pods.
    pub(super) others: Vec<Write>,
}

pub(super) enum PauseAction<'a> {
    CreateSnapshot(&'a SandboxPod),
    DeleteSnapshot(Arc<SandboxSnapshot>),
    /// Delete the pods whose files are in the snapshot.
    DeleteSavedPods,
    /// Delete the pods, and keep only their persistent volumes.
    RemovePods,
    DeleteFailedPod(Arc<PodView>),
}

pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &'a [Failure],
    now: Timestamp,
) -> Decision<'a> {
    let (sandbox, assessed) = (&observed.sandbox, Assessment::new(observed, now));
    let problems = Problems::of(&assessed, failures, now);
    let ownership = ownership::change(observed);
    // The status waits until it is settled which pods belong to the sandbox.
    let is_reportable = ownership.is_none() && phase::is_reportable(&assessed, &problems, failures);

    let in_a_second = now.checked_add(SignedDuration::from_secs(1)).ok();
    let (mut warnings, mut deadlines) = (Vec::new(), Vec::new());
    let action = match (ownership, &assessed.assignment) {
        _ if sandbox.is_terminating() => sync(&assessed, &problems, failures, now),
        _ if sandbox.has_expired(now) => Action::Expire,
        _ if assessed.idleness.should_delete => Action::DeleteIdle,
        (Some(change), _) => Action::ChangeOwnership(change),
        (None, Some(Ok(pool))) => Action::AssignPool(pool.clone()),
        (None, _) => {
            warnings = self::warnings(&assessed, &problems);
            deadlines.extend(waiting::grace_period_end(&assessed, now));
            // The next reconcile checks whether the installed CRD has kept the phase `Completed`.
            let stored = sandbox.stored_phase();
            let is_final = matches!(stored, Some(SandboxPhase::Completed | SandboxPhase::Failed));
            if !is_final && phase::has_completed(&assessed) {
                deadlines.extend(in_a_second);
            }
            sync(&assessed, &problems, failures, now)
        }
    };
    if !sandbox.is_terminating() && !sandbox.has_expired(now) {
        deadlines.extend(sandbox.spec.expire_time.as_ref().map(|time| time.0));
        deadlines.extend(assessed.idleness.next_step_at);
        deadlines.extend(assessed.node_drain.deadline());
        deadlines.extend(automatic::move_resumes_at(sandbox).filter(|time| *time > now));
    }
    // Nothing links the sandbox to a listed pod that the Pool deletes or gives to another sandbox,
    // so no watch event would enqueue the sandbox.
    if observed.allocated.awaits_adoption {
        deadlines.extend(in_a_second);
    }
    Decision {
        executor_requests: task_control::requests(&assessed),
        access_checks: executor_access::checks(observed),
        requeue_at: deadlines.into_iter().min(),
        status: is_reportable.then(|| desired_status(&assessed, &problems)),
        assessed,
        action,
        warnings,
        now,
    }
}

fn desired_status(assessed: &Assessment<'_>, problems: &Problems<'_>) -> DesiredStatus {
    let (sandbox, stored) = (&assessed.sandbox, assessed.sandbox.stored_status());
    let phase = phase::of(assessed, problems);
    let mut status = DesiredStatus {
        phase,
        pause_observed_generation: stored.pause_observed_generation,
        pause: pause_status(assessed, phase),
        conditions: conditions::of(assessed, problems, phase),
        readiness: readiness::of(assessed, problems, phase),
        completion: None,
    };
    if assessed.step.has_handled(sandbox.spec.pause) {
        status.pause_observed_generation = sandbox.metadata.generation;
    }
    if phase == SandboxPhase::Completed {
        status.completion = Some(completion::cause(assessed));
        // An older CRD does not know the phase `Completed`, and has dropped it from the stored
        // status. Its clients know only `Failed` as a final phase.
        if stored.phase != Some(phase) && completion::is_stored(stored) {
            status.phase = SandboxPhase::Failed;
        }
    }
    status
}

/// The record of how a pause has begun, which is stored with the phase `Pausing` and kept until the sandbox runs again.
fn pause_status(assessed: &Assessment<'_>, phase: SandboxPhase) -> Option<PauseStatus> {
    let sandbox = &assessed.sandbox;
    let pause = match (&assessed.step, phase) {
        (PauseStep::Accepted, _) => Some(PauseStatus {
            mode: pause_state::mode(sandbox),
            reason: assessed.pause_reason,
        }),
        (_, SandboxPhase::Pausing | SandboxPhase::Paused | SandboxPhase::Resuming) => {
            pause_state::current(sandbox)
        }
        (_, SandboxPhase::Failed) if pause_state::is_resuming(sandbox) => {
            pause_state::current(sandbox)
        }
        _ => None,
    };
    pause.filter(|pause| *pause != PauseStatus::default())
}

fn warnings(assessed: &Assessment<'_>, problems: &Problems<'_>) -> Vec<Cause> {
    let mut warnings = problems.spec_errors.clone();
    warnings.extend(assessed.tasks.first_failure.clone());
    warnings.extend(field_checks::ignored_task_field(&assessed.sandbox));
    warnings.extend(task_spec::ignored_task_patches(&assessed.sandbox));
    warnings.extend(task_results::dropped_cause(&assessed.tasks));
    warnings.extend(problems.held_pods.as_ref().map(|it| it.cause().clone()));
    warnings.extend(problems.shrinking.problem.clone());
    warnings.extend(assessed.node_drain.problem.clone());
    warnings.extend(assessed.policy.warning());
    warnings.extend(problems.restart.clone());
    warnings.extend(lost_files::first_ended(assessed));
    if let Some(snapshot) = &assessed.inputs.snapshot
        && assessed.step.is_saved()
    {
        warnings.extend(UnsavedVolumes::of(snapshot).warning());
    }
    let pool_wait = problems.pool_wait.as_ref();
    let missing_pool = pool_wait.filter(|wait| wait.availability == PoolAvailability::Missing);
    warnings.extend(missing_pool.map(|wait| wait.cause.clone()));
    let executor_access = problems.executor_access.iter();
    warnings.extend(executor_access.filter_map(|(_, cause)| cause.clone()));
    warnings
}

fn sync<'a>(
    assessed: &Assessment<'a>,
    problems: &Problems<'_>,
    failures: &[Failure],
    now: Timestamp,
) -> Action<'a> {
    let mut changes = Changes::default();
    if assessed.allocated.awaits_adoption {
        return Action::Sync(Box::new(changes));
    }
    let is_terminating = assessed.sandbox.is_terminating();
    if !is_terminating && assessed.step.edited_sandbox().is_some() {
        return Action::EditForPause;
    }
    changes.metadata = metadata::patch(assessed);
    let workspaces = WorkspaceChanges::of(assessed);
    if !is_terminating {
        changes.pause = pause_action(assessed, changes.metadata.is_none());
        changes.workspace_creates.clone_from(&workspaces.creates);
        let (results, resizes) = (&assessed.tasks.results.writes, &problems.shrinking.writes);
        changes.others = [
            &results[..],
            &workspaces.others,
            &children::writes(assessed, now),
            resizes,
        ]
        .concat();
    }
    if !is_terminating && changes.metadata.is_none() {
        changes.dry_run = dry_run(assessed);
    }

    // The metadata patch records which pods are lost. Deleting an evicted pod, or replacing a pod
    // that has no record, would hide the loss. So both writes wait for the patch, unless the API
    // server refuses or undoes the patch.
    let is_refused = failures.iter().any(|it| {
        it.kind == "BatchSandbox"
            && (it.reason.is_refusal() || it.reason == FailureReason::NoEffect)
    });
    let awaits_patch = changes.metadata.is_some() && !is_refused;
    for pod in assessed.observed.pods.iter().rev() {
        let reason = if lost_files::is_evicted(assessed, pod) {
            (!awaits_patch).then_some("its node has stopped it")
        } else {
            deletion_reason(assessed, pod)
        };
        changes.deletions.extend(reason.map(|reason| (pod, reason)));
    }
    if !(awaits_patch && assessed.stored_state.pods.is_none() && !assessed.lost.is_empty()) {
        changes.patched_creates = assessed.patched_missing_indexes().collect();
        let missing = assessed.missing_indexes();
        changes.creates = missing.skip(changes.patched_creates.len()).collect();
        for indexes in [&mut changes.patched_creates, &mut changes.creates] {
            indexes.retain(|index| workspaces.are_ready(assessed, *index));
        }
    }
    if workspaces.delays_publishing && !is_terminating {
        changes.metadata = None;
    }
    Action::Sync(Box::new(changes))
}

/// Returns `None` if the pod stays, or is left to its Pool or to the garbage collector.
fn deletion_reason(assessed: &Assessment<'_>, pod: &SandboxPod) -> Option<&'static str> {
    if pod.is_terminating() || !assessed.is_unwanted(pod) {
        return None;
    }
    // A pod that is deleted while its record is stored would count as lost if `replicas` were
    // raised again.
    let is_recorded = assessed.stored_state.pod_record(pod.index).is_some();
    let may_delete_own_pod = !assessed.sandbox.is_terminating() && !is_recorded;
    match task_control::stop_progress(assessed, pod) {
        StopProgress::Pending => None,
        _ if pod.pool_pod.is_none() => may_delete_own_pod.then_some("it is no longer needed"),
        StopProgress::Abandoned => Some("its task could not be seen to stop"),
        StopProgress::Confirmed => pod.pool.is_none().then_some("it has no pool to go back to"),
    }
}

fn pause_action<'a>(
    assessed: &Assessment<'a>,
    is_metadata_stored: bool,
) -> Option<PauseAction<'a>> {
    // A pod from a Pool must name the sandbox in its holder annotation first. Once the sandbox has
    // left the Pool, that annotation is the only way to find the pod.
    let may_be_saved = |pod: &SandboxPod| {
        task_control::stop_progress(assessed, pod) != StopProgress::Pending
            && pod.pool_pod.as_ref().is_none_or(|pod| pod.holder.is_some())
    };
    let pods = || assessed.observed.live_pods();
    match &assessed.step {
        PauseStep::Running(Some(snapshot)) | PauseStep::Requested(Some(snapshot)) => {
            Some(PauseAction::DeleteSnapshot(snapshot.clone()))
        }
        PauseStep::StoppingTasks if is_metadata_stored && pods().all(may_be_saved) => {
            pods().next().map(PauseAction::CreateSnapshot)
        }
        PauseStep::RemovingPods(_) if is_metadata_stored && pods().all(may_be_saved) => {
            Some(PauseAction::RemovePods)
        }
        PauseStep::Saved(_) => Some(PauseAction::DeleteSavedPods),
        PauseStep::Resuming(Some(ResumeAction::DeleteFailedPod(pod))) => {
            Some(PauseAction::DeleteFailedPod(pod.clone()))
        }
        _ => None,
    }
}

/// An edited template gets a dry run while no pod is missing, so that an error shows before a lost
/// pod needs the template.
fn dry_run(assessed: &Assessment<'_>) -> Option<(TemplateRecord, usize)> {
    let sandbox = &assessed.sandbox;
    let is_due = !sandbox.is_pooled()
        && sandbox.metadata.generation > Some(1)
        && assessed.spec_error.is_none()
        && assessed.blocker().is_none()
        && matches!(assessed.step, PauseStep::Running(_))
        && assessed.missing_indexes().next().is_none();
    // The record is stored with the first endpoints, which a sandbox with no replicas does not get.
    let awaits_record =
        sandbox.annotation(TemplateRecord::ANNOTATION).is_none() && sandbox.replicas() > 0;
    if !is_due || awaits_record {
        return None;
    }
    let record = field_checks::record(sandbox);
    let checked = field_checks::pod_hash(&sandbox.templates);
    if checked == record.checked || checked == record.exempt_pod_template_hash {
        return None;
    }
    let distinct_pods =
        (sandbox.templates.pod_patch_count() + 1).min(sandbox.replicas().clamp(1, DRY_RUN_LIMIT));
    Some((TemplateRecord { checked, ..record }, distinct_pods))
}
