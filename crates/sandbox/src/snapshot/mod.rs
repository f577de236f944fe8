//! The controller for SandboxSnapshot: it has a Job on the pod's node commit and push each container.

mod decide;
mod deletion;
mod image;
mod job;
mod observe;
mod outcome;
mod pin;
mod pod_patch;
mod probes;
mod status;
#[cfg(test)]
mod tests;
mod thaw;
mod volumes;

use std::sync::Arc;

use drover_core::{conditions::Cause, job::JobView, meta::MetaExt};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan, View, Watch};
use jiff::Timestamp;
use job::{CommitPod, EarlierPod, Role};
use observe::{Observed, Surroundings};
use outcome::{JobRun, Warning};
pub(crate) use pin::{check_pod, pinning};
pub(crate) use pod_patch::PodPatch;
pub(crate) use volumes::{SavedVolumes, empty_dirs, saved_volumes};

use crate::{
    Caches,
    api::{ContainerSnapshot, SandboxSnapshot, SandboxSnapshotStatus, SnapshotPhase},
    options::SnapshotOptions,
    sandbox::Sandboxes,
};

pub(crate) const FAILED: &str = "Failed";
const FINALIZER: &str = "sandboxsnapshot.sandbox.opensandbox.io/cleanup";
/// Says `true` if the digests are those of manifests. OpenSandbox's committer reports local image IDs.
const PULLABLE_ANNOTATION: &str = "drover.dev/pullable-digests";

/// The name by which a node is to pull the saved `container`.
pub(crate) fn pinned_image(snapshot: &SandboxSnapshot, container: &ContainerSnapshot) -> String {
    match snapshot.annotation(PULLABLE_ANNOTATION) == Some("true")
        && !container.image_digest.is_empty()
    {
        true => format!("{}@{}", container.image_uri, container.image_digest),
        false => container.image_uri.clone(),
    }
}

pub(crate) fn not_configured() -> Cause {
    Cause::new(
        "RegistryNotConfigured",
        "the controller was started without --snapshot-registry",
    )
}

pub(crate) fn register(
    manager: &mut Manager,
    caches: &Caches,
    sandboxes: Sandboxes,
    options: &SnapshotOptions,
) {
    let options = options
        .clone()
        .with_own_namespace(manager.client().default_namespace());
    // Without a registry, the controller needs no permission on Jobs.
    let children = options
        .is_configured()
        .then(|| Children::watch(manager, options.job_namespace.as_deref()));
    let by_sandbox = caches
        .snapshots
        .index(|snapshot| Some(&snapshot.spec.sandbox_name));
    let snapshots = Snapshots {
        options: Arc::new(options),
        sandboxes,
        by_sandbox: by_sandbox.clone(),
        children: children.clone(),
    };
    let queue = manager.control(&caches.snapshots, snapshots);
    queue
        .wake_referrers_of(&caches.sandboxes, by_sandbox.clone())
        .wake_on(&caches.snapshots, move |changed| {
            let siblings = by_sandbox.get(changed, &changed.spec.sandbox_name);
            let waits = |sibling: &&Arc<SandboxSnapshot>| {
                sibling.stored_phase() == Some(SnapshotPhase::Pending)
                    && sibling.uid_str() != changed.uid_str()
            };
            siblings
                .iter()
                .filter(waits)
                .map(|sibling| Key::of(&**sibling))
                .collect()
        });
    if let Some(Children {
        jobs,
        pods,
        warnings,
        earlier,
        ..
    }) = children
    {
        queue
            .wake_controller_of(&jobs)
            .wake_on(&jobs, snapshot_of)
            .wake_on(&pods, snapshot_of);
        queue.wake_on(&warnings, move |warning| {
            let pod = pods.get(&Key::beside(warning, &warning.involved_object.name));
            pod.map(|pod| snapshot_of(&*pod)).unwrap_or_default()
        });
        if let Some((earlier_pods, _)) = &earlier {
            queue.wake_on(earlier_pods, snapshot_of);
        }
    }
}

/// The Jobs, and what tells how they fare.
#[derive(Clone)]
struct Children {
    jobs: Cache<JobView>,
    pods: Cache<CommitPod>,
    pods_by_job: Index<CommitPod>,
    warnings: Cache<Warning>,
    warnings_by_uid: Index<Warning>,
    /// With an index by the snapshot's key.
    earlier: Option<(Cache<EarlierPod>, Index<EarlierPod>)>,
}

impl Children {
    fn watch(manager: &mut Manager, namespace: Option<&str>) -> Self {
        let pods =
            manager.watch::<CommitPod>(Watch::labelled(job::POD_LABEL).in_namespace(namespace));
        let warnings =
            manager.watch::<Warning>(Watch::with_field("type", "Warning").in_namespace(namespace));
        let earlier =
            namespace.map(|_| manager.watch::<EarlierPod>(Watch::labelled(job::POD_LABEL)));
        Self {
            jobs: manager.watch(Watch::labelled(job::SNAPSHOT_LABEL).in_namespace(namespace)),
            pods_by_job: pods.index_by_controller(),
            pods,
            warnings_by_uid: warnings.index(|warning| Some(&warning.involved_object.uid)),
            warnings,
            earlier: earlier.map(|pods| {
                (
                    pods.clone(),
                    pods.index(|pod| pod.annotation(job::SNAPSHOT_ANNOTATION)),
                )
            }),
        }
    }

    fn job(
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

    fn run_of(&self, job: Arc<JobView>) -> JobRun {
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

    /// The pods of a commit Job that an earlier release has made. Older pods are of another snapshot of this name.
    fn earlier_pods(&self, snapshot: &SandboxSnapshot) -> Vec<Arc<CommitPod>> {
        let Some((_, index)) = self
            .earlier
            .as_ref()
            .filter(|_| pin::stored_ids(snapshot).is_none())
        else {
            return Vec::new();
        };
        let is_its_commit = |pod: &&Arc<EarlierPod>| {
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

/// An owner reference cannot cross namespaces.
fn snapshot_of(child: &impl View) -> Vec<Key> {
    let named = child
        .annotation(job::SNAPSHOT_ANNOTATION)
        .and_then(|key| key.split_once('/'));
    named
        .map(|(namespace, name)| Key::new(namespace, name))
        .into_iter()
        .collect()
}

struct Snapshots {
    options: Arc<SnapshotOptions>,
    sandboxes: Sandboxes,
    by_sandbox: Index<SandboxSnapshot>,
    children: Option<Children>,
}

impl Controller for Snapshots {
    type Object = SandboxSnapshot;
    type Observed = Observed;
    const NAME: &'static str = "sandboxsnapshot";
    /// Two snapshots of one sandbox must see each other start, or one would thaw what the other has frozen.
    const MAX_WORKERS: usize = 1;

    fn observe(&self, snapshot: Arc<SandboxSnapshot>) -> Observed {
        let children = self.children.as_ref();
        let job = |snapshot: &SandboxSnapshot, role| children?.job(snapshot, role, &self.options);
        let run = |role| Some(children?.run_of(job(&snapshot, role)?));
        let earlier_pods = |snapshot: &SandboxSnapshot| {
            children
                .map(|it| it.earlier_pods(snapshot))
                .unwrap_or_default()
        };
        let is_committing = |other: &Arc<SandboxSnapshot>| match other.stored_phase() {
            // The phase is stored some time after the Job.
            Some(SnapshotPhase::Pending) => {
                job(other, Role::Commit).is_some() || !earlier_pods(other).is_empty()
            }
            Some(SnapshotPhase::Committing) => true,
            _ => false,
        };
        let holds_the_pod = |other: &Arc<SandboxSnapshot>| {
            pin::holds_frozen(other)
                && other.annotation(pin::POD_ANNOTATION) == snapshot.annotation(pin::POD_ANNOTATION)
        };
        let mut others = self.by_sandbox.get(&*snapshot, &snapshot.spec.sandbox_name);
        others.retain(|other| other.uid_str() != snapshot.uid_str());
        let surroundings = Surroundings {
            source: self
                .sandboxes
                .source(&Key::beside(&*snapshot, &snapshot.spec.sandbox_name)),
            commit: run(Role::Commit),
            unpause: run(Role::Unpause),
            earlier_pods: earlier_pods(&snapshot),
            is_behind_another: others.iter().any(is_committing),
            is_held_by_pause: others.iter().any(holds_the_pod),
        };
        Observed {
            snapshot: snapshot.clone(),
            options: self.options.clone(),
            surroundings,
        }
    }

    fn decide(observed: &Observed, now: Timestamp) -> Plan {
        decide::plan(observed, now)
    }

    fn status(
        observed: &Observed,
        failures: &[Failure],
        now: Timestamp,
    ) -> Option<SandboxSnapshotStatus> {
        status::status(observed, failures, now)
    }
}

/// A warning, if the pod of a pause has volumes in memory, which its snapshot does not hold.
pub(crate) fn unsaved_volumes(snapshot: &SandboxSnapshot) -> Option<Cause> {
    volumes::Unsaved::of(snapshot).warning()
}
