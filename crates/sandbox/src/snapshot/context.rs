//! The inputs of a decision about a snapshot, which all parts of the decision share.

use drover_api::sandbox::SandboxSnapshot;
use drover_runtime::{Failure, Verb};
use jiff::{SignedDuration, Timestamp};

use super::{
    job::{self, JobRole},
    observe::Observed,
    outcome::{JobOutcome, ObservedJob},
};

#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) observed: &'a Observed,
    pub(super) snapshot: &'a SandboxSnapshot,
    pub(super) failures: &'a [Failure],
    pub(super) now: Timestamp,
}

impl<'a> Context<'a> {
    pub(super) fn outcome(self, job: &'a ObservedJob) -> JobOutcome<'a> {
        job.outcome(&self.observed.options, self.now)
    }

    /// The outcome of the Job that lets the pod's frozen processes continue, if that Job exists.
    pub(super) fn unpause_outcome(self) -> Option<JobOutcome<'a>> {
        Some(self.outcome(self.observed.unpause.as_ref()?))
    }

    /// The failure to create the Job with this role. A failed dry run of the Job's pod counts too,
    /// because that pod is given the Job's name.
    pub(super) fn create_failure(self, role: JobRole) -> Option<&'a Failure> {
        let name = job::name(self.snapshot, role, &self.observed.options);
        let is_create = |failure: &&Failure| failure.verb == Verb::Create && failure.name == name;
        self.failures.iter().find(is_create)
    }

    /// Whether the snapshot is older than `--commit-job-timeout`.
    pub(super) fn is_overdue(self) -> bool {
        let created = self.snapshot.metadata.creation_timestamp.as_ref();
        let age = created.map(|time| self.now.duration_since(time.0).unsigned_abs());
        age.is_some_and(|age| age > self.observed.options.timeout)
    }

    /// When to check again whether the sandbox's pods are known. They are unknown until a Pool has
    /// adopted the pods that the sandbox lists, and the adoption does not enqueue the snapshot.
    pub(super) fn next_pod_check(self) -> Option<Timestamp> {
        self.now.checked_add(SignedDuration::from_secs(1)).ok()
    }
}
