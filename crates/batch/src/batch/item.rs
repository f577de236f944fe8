//! One item of a batch's `spec.jobs`, joined with its status and with its children.
//!
//! A lower-case *job* is such an item, and a *Job* is the Kubernetes object that runs it. The job's *entry*
//! is its item in `status.jobStatuses`, and an *attempt* is the entry's record of one pod. A pod is
//! *disrupted* if something outside it ends it, such as an eviction.
//!
//! A job has one *run* for each value of its `restart` field. A new run begins in three steps. Each step is
//! stored before the next, so that a crash neither repeats nor skips the run:
//!
//! 1. The old Job is deleted.
//! 2. The entry is reset, with the new value.
//! 3. A Job is created that has the new value in an annotation.

use std::{collections::HashMap, sync::Arc};

use drover_api::batch::{
    BATCH_UID_ANNOTATION, BatchJob, FailureRule, JobPhase, JobStatus, PodPhase, PodStatus,
    RUN_ANNOTATION,
};
use drover_core::{
    conditions::Cause,
    job::JobView,
    meta::MetaExt,
    pod::{ContainerStatus, Phase, PodView},
};
use drover_runtime::spec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::observe::{Observed, child_name};
use crate::{
    model::{
        ServiceView, disruption,
        pod::{is_controlled_by, is_uncounted},
    },
    radix::{Component, takeover},
    reasons::{self, is_disruption},
};

/// The most bytes in a value of `restart`. There is a limit because each value is copied into the status.
const RESTART_LIMIT: usize = 128;
const DEFAULT_RETRIES: i32 = 3;

/// The words by which the message of an entry shows that a ResourceQuota has refused the job. The API server
/// uses them in its own message.
pub(super) const EXCEEDED_QUOTA: &str = "exceeded quota";

pub(super) struct Item<'a> {
    /// The batch that the job belongs to.
    pub(super) observed: &'a Observed,
    pub(super) spec: &'a BatchJob,
    /// The entry exactly as it is stored. Most code needs [`Self::entry`] instead.
    pub(super) stored_entry: Option<&'a JobStatus>,
    /// The name of the job's Job and Service.
    pub(super) child_name: String,
    /// The Job with that name, of any run.
    pub(super) job: Option<&'a JobView>,
    pub(super) service: Option<&'a ServiceView>,
    /// The pods of all Jobs that have had that name, oldest first.
    pub(super) pods: &'a [Arc<PodView>],
    /// The result of [`Self::current_job`], which nearly every decision starts from.
    current_job: Option<&'a JobView>,
    /// How the current run has ended, if its result is not stored yet. `decide` sets this field first.
    pub(super) outcome: Option<JobOutcome>,
}

/// What the end of a Job means for its job.
#[derive(Debug)]
pub(super) struct JobOutcome {
    pub(super) kind: OutcomeKind,
    pub(super) cause: Cause,
    pub(super) time: Option<Time>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum OutcomeKind {
    /// The Job has ended, but the cache does not yet show how its pods ended.
    Unconfirmed,
    /// The job has succeeded or failed, but its [result](super::results) is not stored yet.
    StoringResult,
    Succeeded,
    Failed,
    /// A disruption, or a failure that is retried, has ended the Job, and another Job replaces it within the same run.
    Rerun,
    /// The job takes its retry settings from a RadixDeployment that is missing, so it may or may not run again.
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
    /// The jobs of the batch, in the order of its spec.
    pub(super) fn all(observed: &'a Observed) -> Vec<Self> {
        let entries = &observed.previous_status().job_statuses;
        let entries: HashMap<_, _> = entries.iter().map(|entry| (&entry.name, entry)).collect();
        let item = |spec: &'a BatchJob| {
            let child_name = child_name(&observed.batch, &spec.name);
            let mut item = Self {
                observed,
                spec,
                stored_entry: entries.get(&spec.name).copied(),
                job: observed.jobs.get(&child_name).map(Arc::as_ref),
                service: observed.services.get(&child_name).map(Arc::as_ref),
                pods: observed.pods.get(&child_name).map_or(&[], Vec::as_slice),
                current_job: None,
                outcome: None,
                child_name,
            };
            item.current_job = item.live_job().filter(|job| {
                job.annotation(RUN_ANNOTATION)
                    .is_none_or(|run| run == item.run())
            });
            item
        };
        observed.job_specs().iter().map(item).collect()
    }

    /// The job definition in a RadixDeployment that supplies the job's defaults, if the batch refers to one.
    pub(super) fn component(&self) -> Option<&'a Component> {
        self.observed.spec.as_ref().ok()?.component()
    }

    pub(super) fn backoff_limit(&self) -> i32 {
        let default = self
            .component()
            .and_then(|component| component.backoff_limit);
        let retry = self.observed.batch.spec.retry.as_ref();
        let of_batch = retry.map(|retry| retry.limit.unwrap_or(DEFAULT_RETRIES));
        self.spec
            .backoff_limit
            .or(of_batch)
            .or(default)
            .unwrap_or(0)
    }

    /// Whether each retry gets a new Job. A Job's own retries have a fixed back-off and a fixed amount of memory.
    pub(super) fn retries_with_new_jobs(&self) -> bool {
        let spec = &self.observed.batch.spec;
        spec.retry.is_some() || spec.on_out_of_memory.is_some()
    }

    /// The name of the container of `pod` that runs the job. A webhook may have inserted others before it.
    pub(super) fn first_container(&self, pod: &'a PodView) -> &'a str {
        match self.job {
            Some(job) => &job.spec.first_container,
            None => pod.spec.containers.first().map_or("", |first| &first.name),
        }
    }

    /// Whether the job's author has said that it may run more than once.
    pub(super) fn allows_rerun(&self) -> bool {
        let default = self
            .component()
            .and_then(|component| component.safe_to_restart);
        let of_batch = self.observed.batch.spec.retry.as_ref().map(|_| true);
        self.backoff_limit() > 0 || self.spec.safe_to_restart.or(of_batch).or(default) == Some(true)
    }

    /// The rules of the job's `failurePolicy`.
    pub(super) fn failure_rules(&self) -> &'a [FailureRule] {
        let default = self
            .component()
            .and_then(|component| component.failure_policy.as_ref());
        let policy = self.spec.failure_policy.as_ref().or(default);
        policy.map_or(&[], |policy| &policy.rules)
    }

    pub(super) fn is_stop_requested(&self) -> bool {
        self.spec.stop == Some(true)
    }

    /// The job's Job, of any run, unless it is terminating.
    pub(super) fn live_job(&self) -> Option<&'a JobView> {
        self.job.filter(|job| !job.is_terminating())
    }

    /// The value of `restart` that identifies the current run.
    pub(super) fn run(&self) -> &'a str {
        let stored = self.stored_entry.map(|entry| &*entry.restart);
        stored
            .or_else(|| self.live_job()?.annotation(RUN_ANNOTATION))
            .or_else(|| self.requested_run())
            .unwrap_or_default()
    }

    /// The value of `restart` in the spec, if it is valid. A stop takes precedence over a restart, which stays
    /// pending until the stop is cleared.
    fn requested_run(&self) -> Option<&'a str> {
        let is_valid = (1..=RESTART_LIMIT).contains(&self.spec.restart.len());
        (is_valid && !self.is_stop_requested()).then_some(&self.spec.restart)
    }

    /// The run that the spec requests after the current run.
    pub(super) fn next_run(&self) -> Option<&'a str> {
        self.requested_run().filter(|value| *value != self.run())
    }

    /// The run that replaces the current run now. While the batch cannot create Jobs, a restart waits, so that
    /// it does not end a run without starting another.
    pub(super) fn due_restart(&self) -> Option<&'a str> {
        let run = self.next_run()?;
        self.observed.validate().is_ok().then_some(run)
    }

    /// Why the requested restart is invalid, if it is.
    pub(super) fn invalid_restart(&self) -> Option<Cause> {
        if self.spec.restart.is_empty() || self.spec.restart == self.run() {
            return None;
        }
        let what = format!("the length of restart in job {}", self.spec.name);
        spec::within(&what, self.spec.restart.len(), RESTART_LIMIT).err()
    }

    /// The Job of the current run, which includes a Job without a run annotation. A terminating Job is left
    /// out, because its deletion determines how it ends.
    pub(super) fn current_job(&self) -> Option<&'a JobView> {
        self.current_job
    }

    /// The pods that `job` controls, oldest first.
    pub(super) fn pods_of(&self, job: &JobView) -> impl DoubleEndedIterator<Item = &'a PodView> {
        let pods = self.pods.iter().map(Arc::as_ref);
        pods.filter(|pod| is_controlled_by(pod, job))
    }

    /// The pods of the current Job. If that Job is gone, these are the pods whose annotations name the run.
    pub(super) fn pods_of_run(&self) -> impl DoubleEndedIterator<Item = &'a PodView> + use<'a> {
        let (job, run, batch) = (self.current_job(), self.run(), &self.observed.batch);
        let pods = self.pods.iter().map(Arc::as_ref);
        pods.filter(move |pod| match job {
            Some(job) => is_controlled_by(pod, job),
            None => {
                pod.annotation(BATCH_UID_ANNOTATION) == Some(batch.uid_str())
                    && pod.annotation(RUN_ANNOTATION) == Some(run)
            }
        })
    }

    /// What has disrupted `pod`, as far as the pod shows.
    pub(super) fn disruption(&self, pod: &PodView) -> Option<Cause> {
        let is_suspended = self.current_job().is_some_and(|job| job.spec.suspend);
        let was_seen_to_end =
            self.observed.undisrupted_pods.contains(pod.uid_str()) || self.is_stored_as_ended(pod);
        disruption::of(pod, was_seen_to_end, is_suspended)
    }

    /// Whether the status already says that `pod` has ended without a disruption.
    fn is_stored_as_ended(&self, pod: &PodView) -> bool {
        let Some(stored) = self.stored_attempt(pod.name()) else {
            return false;
        };
        let had_exited = |container: &ContainerStatus| {
            let exit = container.state.terminated.as_ref();
            exit.is_some_and(|exit| exit.finished_at <= stored.end_time)
        };
        match stored.phase {
            _ if is_disruption(&stored.reason) => false,
            PodPhase::Failed => true,
            // The phase describes only the first container. A disruption may still have ended the others.
            PodPhase::Succeeded => pod.status.container_statuses.iter().all(had_exited),
            _ => false,
        }
    }

    pub(super) fn outcome_kind(&self) -> Option<OutcomeKind> {
        self.outcome.as_ref().map(|outcome| outcome.kind)
    }

    /// Whether the Job has ended, or may be about to end, in a way that gives the job its result.
    pub(super) fn has_result_from(&self, job: &JobView) -> bool {
        if let Some(kind) = self.outcome_kind() {
            return !kind.may_run_again();
        }
        let may_end_the_job = |pod: &PodView| match pod.status.phase {
            _ if pod.is_terminating() => false,
            Phase::Succeeded => true,
            // If this pod was the last attempt, the Job gets its failure condition before the Job
            // controller removes its finalizer from the pod.
            Phase::Failed => is_uncounted(pod),
            _ => false,
        };
        has_end_condition(job) || self.pods_of(job).any(may_end_the_job)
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

    /// The stored attempt of the pod called `name`.
    pub(super) fn stored_attempt(&self, name: &str) -> Option<&'a PodStatus> {
        self.stored_attempts()
            .iter()
            .find(|attempt| attempt.name == name)
    }

    /// The final phase of the current run, once it is stored.
    pub(super) fn result(&self) -> Option<JobPhase> {
        let phase = self.entry()?.phase;
        phase.is_done().then_some(phase)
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

    /// Whether the job's next Job replaces one that was made from the same template. An earlier
    /// version of Drover accepted templates with unknown fields, and the jobs that it started must
    /// survive a disruption.
    pub(super) fn tolerates_unknown_fields(&self) -> bool {
        self.needs_replacement() && !self.observed.is_template_edited()
    }

    /// Whether the job needs a Service and has none.
    pub(super) fn lacks_service(&self) -> bool {
        self.service.is_none()
            && self
                .observed
                .spec
                .as_ref()
                .is_ok_and(|spec| spec.has_ports())
    }

    /// Whether the job has an unfinished Job or pod, of any run.
    pub(super) fn has_unfinished_children(&self) -> bool {
        self.job.is_some_and(|job| !job.is_finished())
            || self.pods.iter().any(|pod| !pod.is_finished())
    }

    /// Whether the stored entry has this `reason`.
    pub(super) fn has_stored_reason(&self, reason: &str) -> bool {
        self.stored_entry
            .is_some_and(|entry| entry.reason == reason)
    }

    /// Whether the stored entry says that the API server has refused the job's Job or Service.
    pub(super) fn was_refused(&self) -> bool {
        self.has_stored_reason(reasons::JOB_REFUSED)
    }

    /// Like [`Self::was_refused`], but false for a full ResourceQuota, which refuses all jobs alike.
    ///
    /// The order of the waiting jobs depends on this answer, so the answer comes from the stored
    /// entry. The runtime's `FailureReason` would not do, because the runtime forgets a failure
    /// when its retry is due or the process restarts. Every refusal has the reason `JobRefused`, so
    /// only the entry's message identifies a full quota.
    pub(super) fn has_non_quota_refusal(&self) -> bool {
        let names_quota = |entry: &JobStatus| entry.message.contains(EXCEEDED_QUOTA);
        self.was_refused() && !self.stored_entry.is_some_and(names_quota)
    }
}

/// Whether a condition of `job` says that it has succeeded or failed. Its pods may still be running.
pub(super) fn has_end_condition(job: &JobView) -> bool {
    job.success().or(job.failure()).is_some()
}
