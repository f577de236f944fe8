//! The controller for SandboxSnapshot: it has a Job on the pod's node commit and push each container.

mod decide;
mod job;
mod observe;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use drover_core::{conditions::Cause, job::JobView, meta::MetaExt};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan, View, Watch};
use jiff::Timestamp;
use job::{CommitPod, Role};
use observe::{Observed, Surroundings};

use crate::{
    Caches,
    api::{ContainerSnapshot, SandboxSnapshot, SandboxSnapshotStatus, SnapshotPhase},
    options::SnapshotOptions,
    sandbox::Sandboxes,
};

pub(crate) const FAILED: &str = "Failed";
/// Says `true` if the digests are those of manifests. OpenSandbox's committer reports local image IDs.
const PULLABLE_ANNOTATION: &str = "drover.dev/pullable-digests";

/// The name by which a node is to pull the saved `container`.
pub(crate) fn pinned_image(snapshot: &SandboxSnapshot, container: &ContainerSnapshot) -> String {
    match snapshot.annotation(PULLABLE_ANNOTATION) == Some("true") && !container.image_digest.is_empty() {
        true => format!("{}@{}", container.image_uri, container.image_digest),
        false => container.image_uri.clone(),
    }
}

pub(crate) fn not_configured() -> Cause {
    Cause::new("RegistryNotConfigured", "the controller was started without --snapshot-registry")
}

pub(crate) fn register(
    manager: &mut Manager,
    caches: &Caches,
    sandboxes: Sandboxes,
    options: &SnapshotOptions,
) {
    // Without a registry, the controller needs no permission on Jobs.
    let watch = |label| Watch::labelled(label).in_namespace(options.job_namespace.as_deref());
    let children = options.is_configured().then(|| {
        (
            manager.watch::<JobView>(watch(job::SNAPSHOT_LABEL)),
            manager.watch::<CommitPod>(watch(job::POD_LABEL)),
        )
    });
    let by_sandbox = caches.snapshots.index(|snapshot| Some(&snapshot.spec.sandbox_name));
    let snapshots = Snapshots {
        options: Arc::new(options.clone()),
        sandboxes,
        by_sandbox: by_sandbox.clone(),
        children: children.as_ref().map(|(jobs, pods)| (jobs.clone(), pods.index_by_controller())),
    };
    let queue = manager.control(&caches.snapshots, snapshots);
    queue.wake_referrers_of(&caches.sandboxes, by_sandbox.clone()).wake_on(
        &caches.snapshots,
        move |changed| {
            let siblings = by_sandbox.get(changed, &changed.spec.sandbox_name);
            let waits = |sibling: &&Arc<SandboxSnapshot>| {
                sibling.stored_phase() == Some(SnapshotPhase::Pending) && sibling.id() != changed.id()
            };
            siblings.iter().filter(waits).map(|sibling| Key::of(&**sibling)).collect()
        },
    );
    if let Some((jobs, pods)) = &children {
        queue.wake_controller_of(jobs).wake_on(jobs, snapshot_of).wake_on(pods, snapshot_of);
    }
}

/// An owner reference cannot cross namespaces.
fn snapshot_of(child: &impl View) -> Vec<Key> {
    let named = child.annotation(job::SNAPSHOT_ANNOTATION).and_then(|key| key.split_once('/'));
    named.map(|(namespace, name)| Key::new(namespace, name)).into_iter().collect()
}

struct Snapshots {
    options: Arc<SnapshotOptions>,
    sandboxes: Sandboxes,
    by_sandbox: Index<SandboxSnapshot>,
    children: Option<(Cache<JobView>, Index<CommitPod>)>,
}

impl Controller for Snapshots {
    type Object = SandboxSnapshot;
    type Observed = Observed;
    const NAME: &'static str = "sandboxsnapshot";
    /// Two snapshots of one sandbox must see each other start, or one would thaw what the other has frozen.
    const MAX_WORKERS: usize = 1;

    fn observe(&self, snapshot: Arc<SandboxSnapshot>) -> Observed {
        let key = Key::of(&*snapshot);
        let namespace = self.options.job_namespace.as_deref().unwrap_or(key.namespace());
        let job = |snapshot: &SandboxSnapshot, role| {
            let job = self
                .children
                .as_ref()?
                .0
                .get(&Key::new(namespace, &job::name(snapshot, role, &self.options)))?;
            (self.options.job_namespace.is_some() || job.controller()?.uid == snapshot.id()).then_some(job)
        };
        let is_committing = |other: &SandboxSnapshot| match other.stored_phase() {
            // The phase is stored some time after the Job.
            Some(SnapshotPhase::Pending) => job(other, Role::Commit).is_some(),
            phase => phase == Some(SnapshotPhase::Committing),
        };
        let commit = job(&snapshot, Role::Commit);
        let pods =
            self.children.as_ref().zip(commit.as_ref()).map(|((_, pods), job)| pods.get(&**job, job.id()));
        let siblings = self.by_sandbox.get(&*snapshot, &snapshot.spec.sandbox_name);
        let surroundings = Surroundings {
            source: self.sandboxes.source(&Key::beside(&*snapshot, &snapshot.spec.sandbox_name)),
            unpause: job(&snapshot, Role::Unpause),
            commit,
            pods: pods.unwrap_or_default(),
            is_behind_another: siblings
                .iter()
                .any(|other| other.id() != snapshot.id() && is_committing(other)),
        };
        Observed { snapshot: snapshot.clone(), options: self.options.clone(), surroundings }
    }

    fn decide(observed: &Observed, now: Timestamp) -> Plan {
        decide::plan(observed, now)
    }

    fn status(observed: &Observed, failures: &[Failure], now: Timestamp) -> Option<SandboxSnapshotStatus> {
        status::status(observed, failures, now)
    }
}
