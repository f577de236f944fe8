//! The caches of the snapshots' Jobs, of their pods, and of the Warning events about both.

use std::sync::Arc;

use drover_api::sandbox::SandboxSnapshot;
use drover_core::{job::JobView, meta::MetaExt};
use drover_runtime::{Cache, Index, Key, Manager, View, Watch};

use super::{
    job::{self, CommitPod, LegacyCommitPod, Role},
    outcome::{JobRun, WarningEvent},
    target,
};
use crate::{
    model::committer_pod::{POD_LABEL, SNAPSHOT_ANNOTATION},
    options::SnapshotOptions,
};

/// The Jobs, their pods, and the Warning events about both.
#[derive(Clone)]
pub(super) struct Children {
    pub(super) jobs: Cache<JobView>,
    pub(super) pods: Cache<CommitPod>,
    pods_by_job: Index<CommitPod>,
    pub(super) warnings: Cache<WarningEvent>,
    warnings_by_uid: Index<WarningEvent>,
    /// The pods of commit Jobs in all namespaces, with an index by the snapshot's key.
    pub(super) legacy: Option<(Cache<LegacyCommitPod>, Index<LegacyCommitPod>)>,
}

impl Children {
    pub(super) fn watch(manager: &mut Manager, namespace: Option<&str>) -> Self {
        let pods = manager.watch::<CommitPod>(Watch::labelled(POD_LABEL).in_namespace(namespace));
        let warnings = manager
            .watch::<WarningEvent>(Watch::with_field("type", "Warning").in_namespace(namespace));
        let legacy =
            namespace.map(|_| manager.watch::<LegacyCommitPod>(Watch::labelled(POD_LABEL)));
        Self {
            jobs: manager.watch(Watch::labelled(job::SNAPSHOT_LABEL).in_namespace(namespace)),
            pods_by_job: pods.index_by_controller(),
            pods,
            warnings_by_uid: warnings.index(|warning| Some(&warning.involved_object.uid)),
            warnings,
            legacy: legacy.map(|pods| {
                (
                    pods.clone(),
                    pods.index(|pod| pod.annotation(SNAPSHOT_ANNOTATION)),
                )
            }),
        }
    }

    pub(super) fn job(
        &self,
        snapshot: &SandboxSnapshot,
        role: Role,
        options: &SnapshotOptions,
    ) -> Option<Arc<JobView>> {
        let name = job::name(snapshot, role, options);
        match &options.job_namespace {
            Some(namespace) => self.jobs.get(&Key::new(namespace, &name)),
            None => (self.jobs.get(&Key::beside(snapshot, &name))).filter(|job| {
                job.controller()
                    .is_some_and(|owner| owner.uid == snapshot.uid_str())
            }),
        }
    }

    pub(super) fn run_of(&self, job: Arc<JobView>) -> JobRun {
        let pods = self.pods_by_job.get(&*job, job.uid_str());
        let uids = pods.iter().map(|pod| pod.uid_str()).chain([job.uid_str()]);
        let warnings = uids
            .flat_map(|uid| self.warnings_by_uid.get(&*job, uid))
            .collect();
        JobRun {
            job,
            pods,
            warnings,
        }
    }

    /// The pods of a commit Job that an earlier release has created. A pod that is older than the
    /// snapshot belongs to another snapshot of this name.
    pub(super) fn legacy_pods(&self, snapshot: &SandboxSnapshot) -> Vec<Arc<CommitPod>> {
        let (Some((_, index)), None) = (&self.legacy, target::stored_ids(snapshot)) else {
            return Vec::new();
        };
        let is_its_commit = |pod: &&Arc<LegacyCommitPod>| {
            pod.controller()
                .is_some_and(|job| job.name.ends_with("-commit"))
                && pod.view.metadata.creation_timestamp >= snapshot.metadata.creation_timestamp
        };
        let pods = index.get(snapshot, &Key::of(snapshot).to_string());
        pods.iter()
            .filter(is_its_commit)
            .map(|pod| pod.view.clone())
            .collect()
    }
}

/// An annotation names the snapshot, because an owner reference cannot cross namespaces.
pub(super) fn snapshot_of(child: &impl View) -> Option<Key> {
    let named = child
        .annotation(SNAPSHOT_ANNOTATION)
        .and_then(|key| key.split_once('/'));
    named.map(|(namespace, name)| Key::new(namespace, name))
}
