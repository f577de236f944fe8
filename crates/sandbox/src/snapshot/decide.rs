//! The writes that a snapshot needs.

use drover_core::{
    conditions::{self, Cause},
    job::JobView,
    meta::MetaExt,
};
use drover_runtime::{Plan, Write};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::{
    FAILED, PULLABLE_ANNOTATION,
    job::{self, Role},
    observe::{END_PATIENCE, Observed, SOURCE_ANNOTATION, Stage, written_off},
    status::JOB_REFUSED,
};
use crate::{api::SnapshotPhase, sandbox::depends_on};

const FINALIZER: &str = "sandboxsnapshot.sandbox.opensandbox.io/cleanup";

pub(super) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let Observed { snapshot, options, surroundings } = observed;
    let failing = surroundings.commit.iter().chain(&surroundings.unpause).filter_map(|job| written_off(job));
    let (plan, snapshot) = (Plan::default().wake_at(failing.filter(|time| *time > now).min()), &**snapshot);
    let delete = |job: &JobView| Write::delete(job).in_namespace(options.job_namespace.as_deref());
    if snapshot.is_terminating()
        && surroundings.source.as_ref().is_some_and(|it| depends_on(&it.sandbox, snapshot))
    {
        let message =
            "the snapshot holds the files of a paused sandbox, and stays until that is resumed or deleted";
        return plan.warn([Cause::new("SnapshotInUse", message)]);
    }
    if let Some(deleted) = &snapshot.metadata.deletion_timestamp {
        // One that was killed could not thaw the pod. A namespace that is going refuses the Job, so the wait has an end.
        let was_killed =
            surroundings.commit.as_ref().is_some_and(|job| job.status.failed > 0 && job.success().is_none())
                && snapshot.stored_phase() == Some(SnapshotPhase::Committing);
        let end = deleted.0.checked_add(END_PATIENCE).ok().filter(|end| was_killed && *end > now);
        if let (Some(_), Ok(Some((_, pod)))) = (end, observed.pod()) {
            match &surroundings.unpause {
                None => {
                    return plan.wake_at(end).write([job::create(
                        snapshot,
                        Role::Unpause,
                        pod.view.id(),
                        options,
                    )]);
                }
                Some(job) if !job.is_finished() => return plan.wake_at(end),
                Some(_) => {}
            }
        }
        // One that runs thaws the pod when it is told to stop.
        let jobs: Vec<_> = surroundings
            .commit
            .iter()
            .chain(&surroundings.unpause)
            .filter(|job| !job.is_terminating())
            .map(|job| delete(job))
            .collect();
        return if jobs.is_empty() {
            plan.write(Write::remove_finalizer(snapshot, FINALIZER))
        } else {
            plan.write(jobs)
        };
    }
    match observed.stage(now) {
        Stage::Chosen(pod, _) if snapshot.annotation(SOURCE_ANNOTATION) != Some(pod.view.id()) => {
            let others = snapshot.finalizers().iter().map(String::as_str).filter(|held| *held != FINALIZER);
            let finalizers: Vec<_> = others.chain([FINALIZER]).collect();
            plan.write([Write::patch(snapshot, json!({"metadata": {"annotations": {SOURCE_ANNOTATION: pod.view.id()}, "finalizers": finalizers}}))])
        }
        _ if !snapshot.holds_finalizer(FINALIZER) => plan.write(Write::add_finalizer(snapshot, FINALIZER)),
        Stage::Due(pod) => plan.write([match pod.pool_pod.as_ref().filter(|pod| !pod.is_snapshotted()) {
            Some(pod) => pod.mark_snapshotted(),
            None => job::create(snapshot, Role::Commit, pod.view.id(), options),
        }]),
        Stage::Committing(deadline) => plan.wake_at(deadline),
        Stage::Thawing(pod, _) if surroundings.unpause.is_none() => {
            plan.write([job::create(snapshot, Role::Unpause, pod.view.id(), options)])
        }
        Stage::Succeeded(report)
            if snapshot.annotation(PULLABLE_ANNOTATION) != Some(&report.pullable.to_string()) =>
        {
            let patch =
                json!({"metadata": {"annotations": {PULLABLE_ANNOTATION: report.pullable.to_string()}}});
            plan.write([Write::patch(snapshot, patch).announce("JobSucceeded", "The images are pushed")])
        }
        Stage::Over if snapshot.stored_phase() == Some(SnapshotPhase::Failed) => {
            let failure =
                snapshot.status.as_ref().and_then(|status| conditions::find_true(&status.conditions, FAILED));
            let event = |reason: &str| match reason {
                JOB_REFUSED => "FailedCreateJob".to_owned(),
                "CommitJobFailed" => "JobFailed".to_owned(),
                other => other.to_owned(),
            };
            // One that could not start must not freeze the pod later.
            let given_up =
                surroundings.commit.iter().filter(|job| !job.is_finished() && !job.is_terminating());
            plan.write(given_up.map(|job| delete(job)))
                .warn(failure.map(|failure| Cause::new(event(&failure.reason), &failure.message)))
        }
        _ => plan,
    }
}
