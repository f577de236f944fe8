//! One job of a batch, with all that is known of it.
//!
//! A job has a *run* for each value of `restart`. The next begins in three stored steps, so that a crash
//! neither repeats nor skips it: the old Job is deleted, the entry starts over with the new value, and a
//! Job is made that carries that value.

use std::{collections::HashSet, sync::Arc};

use drover_core::{conditions::Cause, job::JobView, meta::MetaExt, pod::Phase};
use drover_runtime::spec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::{
    api::{
        BATCH_UID_ANNOTATION, BatchJob, FailurePolicy, JobPhase, JobStatus, PodPhase,
        RUN_ANNOTATION,
    },
    disruption,
    observe::ServiceView,
    outcome::Outcome,
    pod::JobPod,
};

pub(crate) const JOB_REFUSED: &str = "JobRefused";
pub(crate) const START_TIMEOUT: &str = "StartTimeout";
/// Each job's value is copied into the status.
const RESTART_LIMIT: usize = 128;

pub(crate) struct Item<'a> {
    pub(crate) spec: &'a BatchJob,
    pub(crate) recorded: Option<&'a JobStatus>,
    /// The name that its Job and its Service have or will have.
    pub(crate) child_name: String,
    /// Of whatever run.
    pub(crate) job: Option<&'a JobView>,
    pub(crate) service: Option<&'a ServiceView>,
    /// Those of any Job of that name, oldest first.
    pub(crate) pods: &'a [Arc<JobPod>],
    /// How the present run has ended, until the status holds that.
    pub(crate) outcome: Option<&'a Outcome>,
    /// The job's own, or else its component's.
    pub(crate) failure_policy: Option<&'a FailurePolicy>,
    pub(crate) batch_uid: &'a str,
    /// The UIDs of the pods that were seen to end before their deletion.
    pub(crate) clean_ends: &'a HashSet<String>,
}

/// Whether `time` is before the creation of `job`, and that names no run: only its age tells it from the last.
pub(crate) fn predates_radixs_job(time: Option<&Time>, job: &JobView) -> bool {
    job.annotation(RUN_ANNOTATION).is_none()
        && time.is_some()
        && time < job.metadata.creation_timestamp.as_ref()
}

impl<'a> Item<'a> {
    /// The value of `restart` that the present run answers. A Job that names none is that run's.
    pub(crate) fn run(&self) -> &'a str {
        let begun = self
            .job
            .filter(|job| !job.is_terminating())
            .and_then(|job| job.annotation(RUN_ANNOTATION));
        self.recorded
            .map(|entry| &*entry.restart)
            .or(begun)
            .or(self.requested_run())
            .unwrap_or_default()
    }

    /// A stop wins, and leaves the request open.
    fn requested_run(&self) -> Option<&'a str> {
        Some(&*self.spec.restart)
            .filter(|value| (1..=RESTART_LIMIT).contains(&value.len()) && !self.is_stop_requested())
    }

    /// The value of the run that is to follow the present one.
    pub(crate) fn next_run(&self) -> Option<&'a str> {
        self.requested_run().filter(|value| *value != self.run())
    }

    /// Why a restart that is asked for is not made.
    pub(crate) fn refused_restart(&self) -> Option<Cause> {
        let what = format!("the length of restart in job {}", self.spec.name);
        spec::within(&what, self.spec.restart.len(), RESTART_LIMIT)
            .err()
            .filter(|_| self.spec.restart != self.run())
    }

    /// The present run's Job, unless it is being deleted: how it ends then is the deletion's doing.
    pub(crate) fn live_job(&self) -> Option<&'a JobView> {
        self.job.filter(|job| {
            !job.is_terminating()
                && job
                    .annotation(RUN_ANNOTATION)
                    .is_none_or(|run| run == self.run())
        })
    }

    pub(crate) fn pods_of(
        &self,
        job: &'a JobView,
    ) -> impl DoubleEndedIterator<Item = &'a JobPod> + use<'a> {
        self.pods.iter().map(|pod| &**pod).filter(|pod| {
            pod.controller()
                .is_some_and(|owner| owner.uid == job.uid_str())
        })
    }

    /// The pods of the present run's Job, or if that is gone, those that name the run.
    pub(crate) fn pods_of_run(&self) -> impl DoubleEndedIterator<Item = &'a JobPod> + use<'a> {
        let (job, run, batch) = (self.live_job(), self.run(), self.batch_uid);
        self.pods
            .iter()
            .map(|pod| &**pod)
            .filter(move |pod| match job {
                Some(job) => pod
                    .controller()
                    .is_some_and(|owner| owner.uid == job.uid_str()),
                None => {
                    pod.annotation(BATCH_UID_ANNOTATION) == Some(batch)
                        && pod.annotation(RUN_ANNOTATION) == Some(run)
                }
            })
    }

    /// What has disrupted `pod`, as far as the pod shows it.
    pub(crate) fn disruption(&self, pod: &JobPod) -> Option<Cause> {
        let is_suspended = self.live_job().is_some_and(|job| job.spec.suspend);
        let was_seen_to_end =
            self.clean_ends.contains(pod.uid_str()) || self.is_stored_as_ended(pod);
        disruption::of(pod, was_seen_to_end, is_suspended)
    }

    /// Whether the status already says that `pod` has ended by itself.
    fn is_stored_as_ended(&self, pod: &JobPod) -> bool {
        let attempts = self.entry().map_or(&[][..], |entry| &entry.pod_statuses);
        let stored = attempts
            .iter()
            .find(|it| it.name == pod.name() && !disruption::is_disruption(&it.reason));
        stored.is_some_and(|stored| match stored.phase {
            PodPhase::Failed => true,
            // That is the first container's success. A disruption may still cut the others short.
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

    /// Whether `job` has given the job its result, or may be about to.
    pub(crate) fn has_outcome(&self, job: &'a JobView) -> bool {
        if let Some(outcome) = self.outcome {
            return !outcome.kind.may_run_again();
        }
        // A failure may be the last attempt's, which the Job says before it lets go of the pod.
        let is_decisive = |pod: &JobPod| match pod.status.phase {
            Phase::Succeeded => true,
            Phase::Failed => pod.is_uncounted(),
            _ => false,
        };
        job.success().or(job.failure()).is_some()
            || self
                .pods_of(job)
                .any(|pod| is_decisive(pod) && !pod.is_terminating())
    }

    /// The final phase of the present run, once the status holds it.
    pub(crate) fn result(&self) -> Option<JobPhase> {
        self.entry()
            .map(|entry| entry.phase)
            .filter(|phase| phase.is_done())
    }

    /// The stored entry, unless it speaks of the run before. At a restart, Radix's operator can copy the
    /// result of the Job that it has just replaced, and that must not end the new one.
    pub(crate) fn entry(&self) -> Option<&'a JobStatus> {
        let is_of_earlier_job = |entry: &JobStatus| {
            matches!(entry.phase, JobPhase::Succeeded | JobPhase::Failed)
                && !entry.restart.is_empty()
                && self
                    .live_job()
                    .is_some_and(|job| predates_radixs_job(entry.creation_time.as_ref(), job))
        };
        self.recorded.filter(|entry| !is_of_earlier_job(entry))
    }

    pub(crate) fn is_stop_requested(&self) -> bool {
        self.spec.stop == Some(true)
    }

    /// Whether the present run is to start or go on.
    pub(crate) fn is_wanted(&self) -> bool {
        self.result().is_none() && !self.is_stop_requested() && self.next_run().is_none()
    }

    /// Whether a Job or a pod of it, of whatever run, has yet to end.
    pub(crate) fn holds_slot(&self) -> bool {
        self.job.is_some_and(|job| !job.is_finished())
            || self.pods.iter().any(|pod| !pod.is_finished())
    }

    /// Whether the API server would not have its Job or Service the last time.
    pub(crate) fn was_refused(&self) -> bool {
        self.recorded
            .is_some_and(|entry| entry.reason == JOB_REFUSED)
    }
}
