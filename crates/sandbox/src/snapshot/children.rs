//! The caches of the Jobs that snapshots create, of their pods, and of the Warning events about both.

use std::sync::Arc;

use drover_api::sandbox::SandboxSnapshot;
use drover_core::{job::JobView, meta::MetaExt};
use drover_runtime::{Cache, Index, Key, Manager, View, Watch};

use super::{
    job::{self, CommitPod, JobRole, LegacyCommitPod},
    outcome::{ObservedJob, WarningEvent},
    target,
};
use crate::{
    model::committer_pod::{POD_LABEL, SNAPSHOT_ANNOTATION},
    options::SnapshotOptions,
};

#[derive(Clone)]
pub(super) struct Children {
    pub(super) jobs: Cache<JobView>,
    pub(super) pods: Cache<CommitPod>,
    pods_by_job: Index<CommitPod>,
    pub(super) warnings: Cache<WarningEvent>,
    warnings_by_uid: Index<WarningEvent>,
    /// The pods of the Jobs in all namespaces, with an index by the snapshot's key. An earlier
    /// release created each Job in its snapshot's namespace.
    pub(super) legacy: Option<(Cache<LegacyCommitPod>, Index<LegacyCommitPod>)>,
}

impl Children {
    pub(super) fn watch(manager: &mut Manager, namespace: Option<&str>) -> Self {
        let pods = manager.watch::<CommitPod>(Watch::labelled(POD_LABEL).in_namespace(namespace));
        let only_warnings = Watch::with_field("type", "Warning").in_namespace(namespace);
        let warnings = manager.watch::<WarningEvent>(only_warnings);
        let legacy = namespace.map(|_| {
            let pods = manager.watch::<LegacyCommitPod>(Watch::labelled(POD_LABEL));
            let by_snapshot = pods.index(|pod| pod.annotation(SNAPSHOT_ANNOTATION));
            (pods, by_snapshot)
        });
        Self {
            jobs: manager.watch(Watch::labelled(job::SNAPSHOT_LABEL).in_namespace(namespace)),
            pods_by_job: pods.index_by_controller(),
            pods,
            warnings_by_uid: warnings.index(|warning| Some(&warning.involved_object.uid)),
            warnings,
            legacy,
        }
    }

    pub(super) fn job(
        &self,
        snapshot: &SandboxSnapshot,
        role: JobRole,
        options: &SnapshotOptions,
    ) -> Option<Arc<JobView>> {
        let name = job::name(snapshot, role, options);
        if let Some(namespace) = &options.job_namespace {
            return self.jobs.get(&Key::new(namespace, &name));
        }
        let job = self.jobs.get(&Key::in_namespace_of(snapshot, &name))?;
        (job.controller()?.uid == snapshot.uid_str()).then_some(job)
    }

    pub(super) fn observe_job(&self, job: Arc<JobView>) -> ObservedJob {
        let pods = self.pods_by_job.get(&*job, job.uid_str());
        let uids = pods.iter().map(|pod| pod.uid_str()).chain([job.uid_str()]);
        let warnings = uids.flat_map(|uid| self.warnings_by_uid.get(&*job, uid));
        ObservedJob {
            warnings: warnings.collect(),
            job,
            pods,
        }
    }

    /// The pods of the Job that an earlier release has created to save the snapshot's images. A pod
    /// that is older than the snapshot belongs to another snapshot of this name.
    pub(super) fn legacy_pods(&self, snapshot: &SandboxSnapshot) -> Vec<Arc<CommitPod>> {
        let (Some((_, index)), None) = (&self.legacy, target::stored_ids(snapshot)) else {
            return Vec::new();
        };
        let mut pods = index.get(snapshot, &Key::of(snapshot).to_string());
        pods.retain(|pod| {
            let job = pod.controller();
            job.is_some_and(|job| job.name.ends_with("-commit"))
                && pod.view.metadata.creation_timestamp >= snapshot.metadata.creation_timestamp
        });
        pods.iter().map(|pod| pod.view.clone()).collect()
    }
}

/// An annotation names the snapshot, because an owner reference cannot cross namespaces.
pub(super) fn snapshot_of(child: &impl View) -> Option<Key> {
    let (namespace, name) = child.annotation(SNAPSHOT_ANNOTATION)?.split_once('/')?;
    Some(Key::new(namespace, name))
}
