//! The reconciler for SandboxSnapshot, which saves the files of a sandbox's containers as images.
//!
//! | Term | Meaning |
//! |---|---|
//! | Commit | To save a container's files as an image, as `docker commit` does |
//! | Committer | The program that does that. It runs in the commit Job, on the pod's node |
//! | Freeze | To stop all processes of a container. The committer does that during a commit |
//! | Thaw | To let them continue. If the committer has not done that, the unpause Job does |
//! | Pause | A sandbox takes a snapshot and then deletes its pod. That snapshot leaves the pod frozen |

mod action;
mod children;
mod commit_result;
mod context;
mod decide;
mod deletion;
mod image;
mod image_cleanup;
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

use drover_api::sandbox::{BatchSandbox, Pool, SandboxSnapshot, SnapshotPhase, SnapshotReference};
use drover_core::meta::MetaExt;
use drover_runtime::{Controller, Failure, Index, Key, Manager, Plan, StatusUpdate, View, Watch};
use jiff::Timestamp;

use self::{
    children::{Children, snapshot_of},
    decide::Decision,
    image_cleanup::record::{self, ImageRecord},
    observe::{Observed, Sources},
};
use crate::{caches::Caches, model::source::SourceLookup, options::SnapshotOptions};

pub(crate) fn register(
    manager: &mut Manager,
    caches: &Caches,
    find_source: SourceLookup,
    options: &SnapshotOptions,
) {
    let client = manager.client();
    let options = options.with_own_namespace(client.default_namespace());
    // Without a registry, the controller needs no permission on Jobs.
    let watch_children = || Children::watch(manager, options.job_namespace.as_deref());
    let children = options.is_configured().then(watch_children);
    let records = children.as_ref().map(|children| {
        let watch = Watch::labelled(record::LABEL).in_namespace(options.job_namespace.as_deref());
        let records = manager.watch::<ImageRecord>(watch);
        image_cleanup::register(manager, caches, children, &records, &options)
    });
    let by_sandbox = caches.snapshots.index(|it| Some(&it.spec.sandbox_name));
    let index = by_sandbox.clone();
    let to_siblings = move |changed: &SandboxSnapshot| pending_siblings(changed, &index);
    let mut builder = manager
        .controller("sandboxsnapshot", &caches.snapshots)
        // Two snapshots of one sandbox must see each other start, or one would thaw the pod that
        // the other has frozen.
        .with_lock(|snapshot| snapshot.spec.sandbox_name.clone())
        .watches_referenced(&caches.sandboxes, by_sandbox.clone())
        .watches(&caches.snapshots, to_siblings)
        .watches_changes(
            &caches.sandboxes,
            released_snapshot(|it: &BatchSandbox| &it.spec.snapshot_ref),
        )
        .watches_changes(
            &caches.pools,
            released_snapshot(|it: &Pool| &it.spec.snapshot_ref),
        );
    if let Some(children) = &children {
        let pods = children.pods.clone();
        builder = builder
            .owns(&children.jobs)
            .watches(&children.jobs, snapshot_of)
            .watches(&children.pods, snapshot_of)
            .watches(&children.warnings, move |warning| {
                snapshot_of(&*pods.get(&Key::in_namespace_of(
                    warning,
                    &warning.involved_object.name,
                ))?)
            });
        if let Some((legacy_pods, _)) = &children.legacy {
            builder = builder.watches(legacy_pods, snapshot_of);
        }
    }
    let sources = Sources {
        options: Arc::new(options),
        find_source,
        by_sandbox,
        children,
        records,
        caches: caches.clone(),
    };
    builder.build(manager, SnapshotReconciler(sources));
}

/// Maps a change of a sandbox or a Pool to the snapshot that it no longer uses.
fn released_snapshot<V: View>(
    reference: fn(&V) -> &Option<SnapshotReference>,
) -> impl Fn(Option<&Arc<V>>, Option<&Arc<V>>) -> Option<Key> {
    move |old, new| {
        let old = &**old?;
        let name = &reference(old).as_ref()?.name;
        let is_kept =
            new.is_some_and(|new| !new.is_terminating() && reference(new) == reference(old));
        (!is_kept).then(|| Key::in_namespace_of(old, name))
    }
}

/// The other snapshots of the same sandbox that may be waiting for `changed`.
fn pending_siblings(changed: &SandboxSnapshot, by_sandbox: &Index<SandboxSnapshot>) -> Vec<Key> {
    let mut others = by_sandbox.get(changed, &changed.spec.sandbox_name);
    others.retain(|other| other.uid_str() != changed.uid_str());
    others.retain(|other| other.stored_phase() == Some(SnapshotPhase::Pending));
    others.iter().map(|other| Key::of(&**other)).collect()
}

struct SnapshotReconciler(Sources);

impl Controller for SnapshotReconciler {
    type Object = SandboxSnapshot;
    type Observed = Observed;
    type Decision<'a> = Decision<'a>;

    fn observe(&self, snapshot: Arc<SandboxSnapshot>) -> Observed {
        observe::observe(snapshot, &self.0)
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
