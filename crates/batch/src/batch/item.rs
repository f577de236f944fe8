//! One item of `spec.jobs`, joined with its entry in the status and with its children.
//!
//! A job has one run for each value of `restart`. A new run begins in three steps, and each is stored
//! before the next, so that a crash neither repeats nor skips the run:
//!
//! 1. The old Job is deleted.
//! 2. The entry is reset, with the new value.
//! 3. A Job is created that has the new value in an annotation.

use std::{collections::HashSet, sync::Arc};

use drover_api::batch::{
    BATCH_UID_ANNOTATION, BatchJob, FailurePolicy, JobPhase, JobStatus, PodPhase, PodStatus,
    RUN_ANNOTATION,
};
use drover_core::{
    conditions::Cause,
    job::JobView,
    meta::MetaExt,
    pod::{Phase, PodView},
};
use drover_runtime::spec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::{
    model::{ServiceView, disruption, pod::JobPodExt},
    radix::{Component, takeover},
    reasons::{self, is_disruption},
};

/// The most bytes in a value of `restart`. There is a limit because each value is copied into the status.
const RESTART_LIMIT: usize = 128;

pub(super) struct Item<'a> {
    pub(super) spec: &'a BatchJob,
    /// The component that supplies the job's defaults, if the batch refers to one.
    pub(super) component: Option<&'a Component>,
    /// Whether the batch could create the Job of a new run.
    pub(super) can_restart: bool,
    /// The entry exactly as it is stored. Most code needs [`Self::entry`] instead.
    pub(super) stored_entry: Option<&'a JobStatus>,
    /// The name of the job's Job and Service.
    pub(super) child_name: String,
    /// The Job with that name, of any run.
    pub(super) job: Option<&'a JobView>,
    pub(super) service: Option<&'a ServiceView>,
    /// The pods of all Jobs that have had that name, oldest first.
    pub(super) pods: &'a [Arc<PodView>],
    /// How the current run has ended, if its result is not stored yet. `decide` sets this field first.
    pub(super) outcome: Option<Outcome>,
    pub(super) batch_uid: &'a str,
    /// The UIDs of the pods that were seen to end before their deletion.
    pub(super) undisrupted_pods: &'a HashSet<String>,
}

/// What the end of a Job means for its job.
#[derive(Debug)]
pub(super) struct Outcome {
    pub(super) kind: OutcomeKind,
    pub(super) cause: Cause,
    pub(super) time: Option<Time>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum OutcomeKind {
    /// The Job has ended, but the cache does not yet show how its pods ended.
    Unconfirmed,
    Succeeded,
    Failed,
    /// A disruption has ended the Job, and another Job replaces it.
    Rerun,
    /// Whether the job may run again depends on its RadixDeployment, which is missing.
    RetriesUnknown,
}

impl OutcomeKind {
    /// Whether the job has no result yet, so that a stop or a deadline can still end it.
    pub(super) fn may_run_again(self) -> bool {
        matches!(self, Self::Rerun | Self::RetriesUnknown)
    }

    pub(super) fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

impl<'a> Item<'a> {
    pub(super) fn backoff_limit(&self) -> i32 {
        self.spec
            .backoff_limit
            .or_else(|| self.component?.backoff_limit)
            .unwrap_or(0)
    }

    /// Whether the job's author has said that it may run more than once.
    pub(super) fn allows_rerun(&self) -> bool {
        let safe_to_restart = self
            .spec
            .safe_to_restart
            .or_else(|| self.component?.safe_to_restart);
        self.backoff_limit() > 0 || safe_to_restart == Some(true)
    }

    pub(super) fn failure_policy(&self) -> Option<&'a FailurePolicy> {
        self.spec
            .failure_policy
            .as_ref()
            .or_else(|| self.component?.failure_policy.as_ref())
    }

    pub(super) fn is_stop_requested(&self) -> bool {
        self.spec.stop == Some(true)
    }

    /// The value of `restart` that identifies the current run.
    pub(super) fn run(&self) -> &'a str {
        let of_job = self
            .job
            .filter(|job| !job.is_terminating())
            .and_then(|job| job.annotation(RUN_ANNOTATION));
        self.stored_entry
            .map(|entry| &*entry.restart)
            .or(of_job)
            .or(self.requested_run())
            .unwrap_or_default()
    }

    /// A stop takes precedence over a restart, which stays pending until the stop is cleared.
    fn requested_run(&self) -> Option<&'a str> {
        let is_valid = (1..=RESTART_LIMIT).contains(&self.spec.restart.len());
        (is_valid && !self.is_stop_requested()).then_some(&self.spec.restart)
    }

    /// The run that the spec requests after the current run.
    pub(super) fn next_run(&self) -> Option<&'a str> {
        self.requested_run().filter(|value| *value != self.run())
    }

    /// The run that replaces the current run now. A run is not ended while no other can take its place.
    pub(super) fn due_restart(&self) -> Option<&'a str> {
        if self.can_restart {
            self.next_run()
        } else {
            None
        }
    }

    /// Why the requested restart is invalid, if it is.
    pub(super) fn invalid_restart(&self) -> Option<Cause> {
        if self.spec.restart.is_empty() || self.spec.restart == self.run() {
            return None;
        }
        let what = format!("the length of restart in job {}", self.spec.name);
        spec::within(&what, self.spec.restart.len(), RESTART_LIMIT).err()
    }

    /// The Job of the current run. A Job without a run annotation counts as that. A terminating Job does
    /// not, because its deletion determines how it ends.
    pub(super) fn current_job(&self) -> Option<&'a JobView> {
        self.job.filter(|job| {
            !job.is_terminating()
                && job
                    .annotation(RUN_ANNOTATION)
                    .is_none_or(|run| run == self.run())
        })
    }

    pub(super) fn pods_of(
        &self,
        job: &'a JobView,
    ) -> impl DoubleEndedIterator<Item = &'a PodView> + use<'a> {
        self.pods
            .iter()
            .map(|pod| &**pod)
            .filter(|pod| pod.is_controlled_by(job))
    }

    /// The pods of the current Job. If that Job is gone, these are the pods whose annotations name the run.
    pub(super) fn pods_of_run(&self) -> impl DoubleEndedIterator<Item = &'a PodView> + use<'a> {
        let (job, run, batch_uid) = (self.current_job(), self.run(), self.batch_uid);
        self.pods
            .iter()
            .map(|pod| &**pod)
            .filter(move |pod| match job {
                Some(job) => pod.is_controlled_by(job),
                None => {
                    pod.annotation(BATCH_UID_ANNOTATION) == Some(batch_uid)
                        && pod.annotation(RUN_ANNOTATION) == Some(run)
                }
            })
    }

    /// What has disrupted `pod`, as far as the pod shows.
    pub(super) fn disruption(&self, pod: &PodView) -> Option<Cause> {
        let is_suspended = self.current_job().is_some_and(|job| job.spec.suspend);
        let was_seen_to_end =
            self.undisrupted_pods.contains(pod.uid_str()) || self.is_stored_as_ended(pod);
        disruption::of(pod, was_seen_to_end, is_suspended)
    }

    /// Whether the status already says that `pod` has ended without a disruption.
    fn is_stored_as_ended(&self, pod: &PodView) -> bool {
        let mut attempts = self.stored_attempts().iter();
        let stored =
            attempts.find(|attempt| attempt.name == pod.name() && !is_disruption(&attempt.reason));
        stored.is_some_and(|stored| match stored.phase {
            PodPhase::Failed => true,
            // The phase describes only the first container. A disruption may still have ended the others.
            PodPhase::Succeeded => pod.status.container_statuses.iter().all(|container| {
                container
                    .state
                    .terminated
                    .as_ref()
                    .is_some_and(|exit| exit.finished_at <= stored.end_time)
            }),
            _ => false,
        })
    }

    pub(super) fn outcome_kind(&self) -> Option<OutcomeKind> {
        self.outcome.as_ref().map(|outcome| outcome.kind)
    }

    /// Whether `job` has determined the job's result, or may be about to.
    pub(super) fn is_concluded_by(&self, job: &'a JobView) -> bool {
        if let Some(kind) = self.outcome_kind() {
            return !kind.may_run_again();
        }
        let may_end_the_job = |pod: &PodView| match pod.status.phase {
            Phase::Succeeded => true,
            // If this was the last attempt, the Job says so before the Job controller has counted the pod.
            Phase::Failed => pod.is_uncounted(),
            _ => false,
        };
        has_end_condition(job)
            || self
                .pods_of(job)
                .any(|pod| may_end_the_job(pod) && !pod.is_terminating())
    }

    /// The stored entry, unless it describes the previous run.
    pub(super) fn entry(&self) -> Option<&'a JobStatus> {
        let job = self.current_job();
        self.stored_entry
            .filter(|entry| !job.is_some_and(|job| takeover::is_result_of_previous_run(entry, job)))
    }

    pub(super) fn stored_attempts(&self) -> &'a [PodStatus] {
        self.entry().map_or(&[], |entry| &entry.pod_statuses)
    }

    /// The final phase of the current run, once it is stored.
    pub(super) fn result(&self) -> Option<JobPhase> {
        self.entry()
            .map(|entry| entry.phase)
            .filter(|phase| phase.is_done())
    }

    /// Whether the current run should start or continue.
    pub(super) fn should_run(&self) -> bool {
        self.result().is_none() && !self.is_stop_requested() && self.next_run().is_none()
    }

    /// Whether the job's next Job would replace an earlier Job of the same run.
    pub(super) fn needs_replacement(&self) -> bool {
        self.should_run()
            && self
                .entry()
                .is_some_and(|entry| entry.creation_time.is_some())
    }

    /// Whether the job has an unfinished Job or pod, of any run.
    pub(super) fn holds_slot(&self) -> bool {
        self.job.is_some_and(|job| !job.is_finished())
            || self.pods.iter().any(|pod| !pod.is_finished())
    }

    /// Whether the stored entry says that the API server has refused the job's Job or Service.
    pub(super) fn was_refused(&self) -> bool {
        self.stored_entry
            .is_some_and(|entry| entry.reason == reasons::JOB_REFUSED)
    }

    /// Whether the job was refused for something other than a full quota, which refuses all jobs alike.
    /// Only the entry's message tells the two apart.
    pub(super) fn was_refused_for_itself(&self) -> bool {
        self.was_refused()
            && self
                .stored_entry
                .is_some_and(|entry| !entry.message.contains("exceeded quota"))
    }
}

/// Whether a condition of `job` says that it has succeeded or failed. Its pods may still be running.
pub(super) fn has_end_condition(job: &JobView) -> bool {
    job.success().or(job.failure()).is_some()
}
