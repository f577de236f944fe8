//! A snapshot, its sandbox and its Jobs.

use std::sync::Arc;

use drover_api::sandbox::SandboxSnapshot;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{Failure, Verb};

use super::{
    job::{self, CommitPod, Role},
    outcome::JobRun,
};
use crate::{
    model::{
        snapshots::POD_ANNOTATION,
        source::{SourcePod, SourceSandbox},
    },
    options::SnapshotOptions,
    reasons,
};

pub(super) struct Observed {
    pub(super) snapshot: Arc<SandboxSnapshot>,
    pub(super) options: Arc<SnapshotOptions>,
    /// `None` if there is no such sandbox.
    pub(super) source: Option<SourceSandbox>,
    pub(super) commit: Option<JobRun>,
    pub(super) unpause: Option<JobRun>,
    /// The pods of a commit Job in the snapshot's own namespace, if Jobs are now created in
    /// another.
    pub(super) legacy_pods: Vec<Arc<CommitPod>>,
    /// Whether another snapshot of the sandbox is being committed.
    pub(super) is_behind_another: bool,
    /// Whether another snapshot holds the same pod frozen for a pause.
    pub(super) is_held_by_pause: bool,
}

impl Observed {
    /// The failure to create the Job with this role. The dry run of the Job's pod has the same
    /// name.
    pub(super) fn create_failure<'a>(
        &self,
        role: Role,
        failures: &'a [Failure],
    ) -> Option<&'a Failure> {
        let name = job::name(&self.snapshot, role, &self.options);
        failures
            .iter()
            .find(|failure| failure.verb == Verb::Create && failure.name == name)
    }

    /// Whether a Job may be created to thaw the pod.
    pub(super) fn may_thaw(&self) -> bool {
        self.options.is_configured() && !self.is_held_by_pause
    }

    /// The pod to save, which is always a pod that the sandbox holds now. It is `None` while those
    /// pods are not known.
    pub(super) fn pod(&self) -> Result<Option<(&SourceSandbox, &SourcePod)>, Cause> {
        let (snapshot, name) = (&*self.snapshot, &self.snapshot.spec.sandbox_name);
        let is_meant = |source: &&SourceSandbox| {
            snapshot.controller().is_none_or(|owner| {
                owner.kind != "BatchSandbox" || owner.uid == source.sandbox.uid_str()
            })
        };
        let source = self.source.as_ref().filter(is_meant);
        let source = source.ok_or_else(|| {
            Cause::new(
                reasons::BATCH_SANDBOX_LOOKUP_FAILED,
                format!("there is no sandbox {name:?} in this namespace"),
            )
        })?;
        let Some(pods) = &source.pods else {
            return Ok(None);
        };
        let chosen = snapshot
            .status
            .as_ref()
            .filter(|status| !status.containers.is_empty())
            .map(|status| &*status.source_pod_name);
        let target_uid = snapshot.annotation(POD_ANNOTATION);
        let is_it = |pod: &&SourcePod| {
            chosen.is_none_or(|name| pod.view.name() == name)
                && target_uid.is_none_or(|uid| uid == pod.view.uid_str())
        };
        let missing = || match (chosen, target_uid) {
            (Some(pod), _) => format!("sandbox {name} no longer runs pod {pod}"),
            (None, Some(uid)) => format!("sandbox {name} has no running pod with the UID {uid:?}"),
            (None, None) => format!("sandbox {name} has no running pod"),
        };
        pods.iter()
            .find(is_it)
            .map(|pod| Some((source, pod)))
            .ok_or_else(|| Cause::new(reasons::SOURCE_POD_NOT_FOUND, missing()))
    }
}
