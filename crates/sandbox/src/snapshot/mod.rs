//! The reconciler for SandboxSnapshot. A Job on the pod's node commits and pushes each container.

mod action;
mod children;
mod commit_result;
mod decide;
mod deletion;
mod image;
mod job;
mod observe;
mod outcome;
mod plan;
mod probes;
mod render;
mod stage;
mod status;
mod target;
#[cfg(test)]
mod tests;
mod thaw;
mod volumes;

use std::sync::Arc;

use drover_api::sandbox::{SandboxSnapshot, SnapshotPhase};
use drover_core::meta::MetaExt;
use drover_runtime::{Controller, Failure, Index, Key, Manager, Plan, StatusUpdate};
use jiff::Timestamp;

use self::{
    children::{Children, snapshot_of},
    decide::Decision,
    job::Role,
    observe::Observed,
};
use crate::{
    caches::Caches,
    model::{snapshots::POD_ANNOTATION, source::SourceLookup},
    options::SnapshotOptions,
};

pub(crate) fn register(
    manager: &mut Manager,
    caches: &Caches,
    find_source: SourceLookup,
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
    let siblings = by_sandbox.clone();
    let mut builder = manager
        .controller("sandboxsnapshot", &caches.snapshots)
        // Two snapshots of one sandbox must see each other start, or one would thaw what the other
        // has frozen.
        .with_lock(|snapshot| snapshot.spec.sandbox_name.clone())
        .watches_referenced(&caches.sandboxes, by_sandbox.clone())
        .watches(&caches.snapshots, move |changed| {
            pending_siblings(changed, &siblings)
        });
    if let Some(children) = &children {
        let pods = children.pods.clone();
        builder = builder
            .owns(&children.jobs)
            .watches(&children.jobs, snapshot_of)
            .watches(&children.pods, snapshot_of)
            .watches(&children.warnings, move |warning| {
                snapshot_of(&*pods.get(&Key::beside(warning, &warning.involved_object.name))?)
            });
        if let Some((legacy_pods, _)) = &children.legacy {
            builder = builder.watches(legacy_pods, snapshot_of);
        }
    }
    builder.build(
        manager,
        SnapshotReconciler {
            options: Arc::new(options),
            find_source,
            by_sandbox,
            children,
        },
    );
}

/// The other snapshots of the same sandbox that may be waiting for `changed`.
fn pending_siblings(changed: &SandboxSnapshot, by_sandbox: &Index<SandboxSnapshot>) -> Vec<Key> {
    by_sandbox
        .get(changed, &changed.spec.sandbox_name)
        .iter()
        .filter(|other| {
            other.stored_phase() == Some(SnapshotPhase::Pending)
                && other.uid_str() != changed.uid_str()
        })
        .map(|other| Key::of(&**other))
        .collect()
}

struct SnapshotReconciler {
    options: Arc<SnapshotOptions>,
    find_source: SourceLookup,
    by_sandbox: Index<SandboxSnapshot>,
    children: Option<Children>,
}

impl Controller for SnapshotReconciler {
    type Object = SandboxSnapshot;
    type Observed = Observed;
    type Decision<'a> = Decision<'a>;

    fn observe(&self, snapshot: Arc<SandboxSnapshot>) -> Observed {
        let children = self.children.as_ref();
        let job = |snapshot: &SandboxSnapshot, role| children?.job(snapshot, role, &self.options);
        let run = |role| Some(children?.run_of(job(&snapshot, role)?));
        let legacy_pods = |snapshot: &SandboxSnapshot| {
            children
                .map(|it| it.legacy_pods(snapshot))
                .unwrap_or_default()
        };
        let is_committing = |other: &Arc<SandboxSnapshot>| match other.stored_phase() {
            // The phase is stored some time after the Job is created.
            Some(SnapshotPhase::Pending) => {
                job(other, Role::Commit).is_some() || !legacy_pods(other).is_empty()
            }
            Some(SnapshotPhase::Committing) => true,
            _ => false,
        };
        let holds_the_pod = |other: &Arc<SandboxSnapshot>| {
            target::is_freezing_pod(other)
                && other.annotation(POD_ANNOTATION) == snapshot.annotation(POD_ANNOTATION)
        };
        let mut others = self.by_sandbox.get(&*snapshot, &snapshot.spec.sandbox_name);
        others.retain(|other| other.uid_str() != snapshot.uid_str());
        Observed {
            snapshot: snapshot.clone(),
            options: self.options.clone(),
            source: (self.find_source)(&Key::beside(&*snapshot, &snapshot.spec.sandbox_name)),
            commit: run(Role::Commit),
            unpause: run(Role::Unpause),
            legacy_pods: legacy_pods(&snapshot),
            is_behind_another: others.iter().any(is_committing),
            is_held_by_pause: others.iter().any(holds_the_pod),
        }
    }

    fn decide<'a>(observed: &'a Observed, failures: &'a [Failure], now: Timestamp) -> Decision<'a> {
        decide::decide(observed, failures, now)
    }

    fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
        plan::plan(observed, decision)
    }

    fn status(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<SandboxSnapshot> {
        // Each step waits for the stored status of the step before.
        status::build(observed, decision).map_or_else(StatusUpdate::skip, StatusUpdate::immediate)
    }
}
