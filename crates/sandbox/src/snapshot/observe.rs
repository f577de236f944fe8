//! What the snapshot reconciler reads: a snapshot, its sandbox and its Jobs.
//!
//! The commit Job freezes the pod's processes and saves each container's files as an image. The
//! unpause Job thaws the processes, which lets them continue.

use std::sync::Arc;

use drover_api::sandbox::{SandboxSnapshot, SnapshotPhase};
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{Index, Key};

use super::{
    children::Children,
    image_cleanup::{
        Records,
        record::{self, ImageRecord},
    },
    job::{CommitPod, JobRole},
    outcome::ObservedJob,
    target,
};
use crate::{
    caches::Caches,
    model::{
        fork,
        snapshots::POD_ANNOTATION,
        source::{SourceLookup, SourcePod, SourceSandbox},
    },
    options::SnapshotOptions,
    reasons,
};

/// The options, caches and indexes that [`observe`] reads.
pub(super) struct Sources {
    pub(super) options: Arc<SnapshotOptions>,
    pub(super) find_source: SourceLookup,
    pub(super) by_sandbox: Index<SandboxSnapshot>,
    pub(super) children: Option<Children>,
    pub(super) records: Option<Records>,
    pub(super) caches: Caches,
}

pub(super) fn observe(snapshot: Arc<SandboxSnapshot>, sources: &Sources) -> Observed {
    let children = sources.children.as_ref();
    let job = |snapshot: &SandboxSnapshot, role| children?.job(snapshot, role, &sources.options);
    let observed_job = |role| Some(children?.observe_job(job(&snapshot, role)?));
    let legacy_pods = |of: &SandboxSnapshot| children.map_or(vec![], |it| it.legacy_pods(of));
    let is_committing = |other: &Arc<SandboxSnapshot>| match other.stored_phase() {
        // The phase is stored some time after the Job is created.
        Some(SnapshotPhase::Pending) => {
            job(other, JobRole::Commit).is_some() || !legacy_pods(other).is_empty()
        }
        Some(SnapshotPhase::Committing) => true,
        _ => false,
    };
    let keeps_pod_frozen = |other: &Arc<SandboxSnapshot>| {
        target::is_freezing_pod(other)
            && other.annotation(POD_ANNOTATION) == snapshot.annotation(POD_ANNOTATION)
    };
    let mut others = sources
        .by_sandbox
        .get(&*snapshot, &snapshot.spec.sandbox_name);
    others.retain(|other| other.uid_str() != snapshot.uid_str());
    let record_key = record::key(&snapshot, &sources.options);
    Observed {
        fork: first_fork(&snapshot, &sources.caches).filter(|_| !fork::is_of_a_pause(&snapshot)),
        shared_pause: others
            .iter()
            .find(|other| fork::is_of_a_pause(other) && other.containers() == snapshot.containers())
            .cloned(),
        records_of_images: sources
            .records
            .as_ref()
            .map(|it| it.of_images(&snapshot))
            .unwrap_or_default(),
        has_image_record: sources
            .records
            .as_ref()
            .is_some_and(|it| it.cache.lookup(&record_key).is_some()),
        snapshot: snapshot.clone(),
        options: sources.options.clone(),
        source: (sources.find_source)(&Key::in_namespace_of(
            &*snapshot,
            &snapshot.spec.sandbox_name,
        )),
        commit: observed_job(JobRole::Commit),
        unpause: observed_job(JobRole::Unpause),
        legacy_pods: legacy_pods(&snapshot),
        is_another_snapshot_committing: others.iter().any(is_committing),
        is_pod_frozen_by_pause: others.iter().any(keeps_pod_frozen),
    }
}

/// The kind and the name of an object whose `snapshotRef` names `snapshot`.
fn first_fork(snapshot: &SandboxSnapshot, caches: &Caches) -> Option<String> {
    let sandboxes = caches.sandboxes_by_snapshot.get(snapshot, snapshot.name());
    if let Some(sandbox) = sandboxes.iter().find(|it| !it.is_terminating()) {
        return Some(format!("BatchSandbox {}", sandbox.name()));
    }
    let pools = caches.pools_by_snapshot.get(snapshot, snapshot.name());
    let pool = pools.iter().find(|it| !it.is_terminating())?;
    Some(format!("Pool {}", pool.name()))
}

pub(super) struct Observed {
    /// A sandbox or a Pool that starts its pods from the snapshot.
    pub(super) fork: Option<String>,
    /// Whether the snapshot's images are already recorded for deletion.
    pub(super) has_image_record: bool,
    /// The snapshot of a pause that has the same images.
    pub(super) shared_pause: Option<Arc<SandboxSnapshot>>,
    /// The records that list the snapshot's images.
    pub(super) records_of_images: Vec<Arc<ImageRecord>>,
    pub(super) snapshot: Arc<SandboxSnapshot>,
    pub(super) options: Arc<SnapshotOptions>,
    /// `None` if there is no such sandbox.
    pub(super) source: Option<SourceSandbox>,
    pub(super) commit: Option<ObservedJob>,
    pub(super) unpause: Option<ObservedJob>,
    /// The pods of a commit Job that an earlier release has created in the snapshot's own
    /// namespace. The list is empty unless this release creates Jobs in another namespace.
    pub(super) legacy_pods: Vec<Arc<CommitPod>>,
    /// Whether another snapshot of the sandbox is being committed.
    pub(super) is_another_snapshot_committing: bool,
    /// Whether another snapshot keeps the same pod frozen, in order to pause the sandbox.
    pub(super) is_pod_frozen_by_pause: bool,
}

impl Observed {
    /// Whether a Job may be created to thaw the pod.
    pub(super) fn may_thaw(&self) -> bool {
        self.options.is_configured() && !self.is_pod_frozen_by_pause
    }

    /// The pod to save, which is always a pod that the sandbox holds now. It is `None` while those
    /// pods are not known.
    pub(super) fn pod(&self) -> Result<Option<(&SourceSandbox, &SourcePod)>, Cause> {
        let (snapshot, name) = (&*self.snapshot, &self.snapshot.spec.sandbox_name);
        // The owner may be an earlier sandbox of the same name.
        let owner = snapshot.controller().filter(|it| it.kind == "BatchSandbox");
        let source = match &self.source {
            Some(source) if owner.is_none_or(|it| it.uid == source.sandbox.uid_str()) => source,
            _ => {
                let message = format!("there is no sandbox {name:?} in this namespace");
                return Err(Cause::new(reasons::BATCH_SANDBOX_LOOKUP_FAILED, message));
            }
        };
        let Some(pods) = &source.pods else {
            return Ok(None);
        };
        let status = snapshot.status.iter().find(|it| !it.containers.is_empty());
        let chosen_name = status.map(|status| &*status.source_pod_name);
        let chosen_uid = snapshot.annotation(POD_ANNOTATION);
        let is_chosen = |pod: &&SourcePod| {
            chosen_name.is_none_or(|name| name == pod.view.name())
                && chosen_uid.is_none_or(|uid| uid == pod.view.uid_str())
        };
        if let Some(pod) = pods.iter().find(is_chosen) {
            return Ok(Some((source, pod)));
        }
        let message = match (chosen_name, chosen_uid) {
            (Some(pod), _) => format!("sandbox {name} no longer runs pod {pod}"),
            (None, Some(uid)) => format!("sandbox {name} has no running pod with the UID {uid:?}"),
            (None, None) => format!("sandbox {name} has no running pod"),
        };
        Err(Cause::new(reasons::SOURCE_POD_NOT_FOUND, message))
    }
}
