//! Turns the decision for a sandbox into writes and background tasks.
//!
//! A write that depends on a dry run fails whenever pod creation does. Each such write therefore
//! has a [tag](Write::tagged) of its own, so that its back-off delays no other deletion or patch.

use std::{cell::LazyCell, sync::Arc};

use drover_api::sandbox::{
    BatchSandbox, KEPT_POOL_ANNOTATION, LEFT_POOL_ANNOTATION, STATE_ANNOTATION, SandboxSnapshot,
};
use drover_core::meta::MetaExt;
use drover_runtime::{FieldValidation, Plan, View, Write, template::controlled_by};
use kube::ResourceExt;
use serde_json::json;

use super::{
    assessment::Assessment,
    decide::{Action, Changes, Decision, PauseAction},
    executors::{access_check::AccessCheck, worker::ExecutorWorker},
    field_checks,
    idle::probe::{self, IdleProber},
    lost_files, metadata,
    observe::{Observed, snapshot_name},
    ownership::OwnershipChange,
    pause::{edits, pool_template, step::PauseStep},
    pods::SandboxPod,
    pool_spec, render,
    spec::ParsedSandbox,
    workspaces,
};
use crate::{
    model::{restore, snapshots::target_annotations},
    reasons,
};

/// The grace period of a pod whose files a pause has saved. Its processes are frozen, and have
/// nothing left to finish. With 0, the API server would remove the pod while it still runs.
const GRACE_SECONDS: u32 = 1;

/// The server of OpenSandbox, the project that defines this API, recognizes its own snapshots by
/// these labels, which have the prefix `opensandbox.io/`. A pause's snapshot must not have them.
const SERVER_LABELS: [&str; 3] = ["snapshot-id", "snapshot-scope", "source-sandbox-id"];

pub(super) fn plan(decision: &Decision<'_>) -> Plan {
    let (assessed, sandbox) = (&decision.assessed, &*decision.assessed.sandbox);
    // The runtime cancels a background task that a plan leaves out, so the background tasks are
    // declared whatever the action is.
    let plan = Plan::default()
        .run_tasks::<ExecutorWorker>(decision.executor_requests.iter().cloned())
        .run_tasks::<AccessCheck>(decision.access_checks.iter().cloned())
        .run_tasks::<IdleProber>(probe::requests(assessed))
        .warn(decision.warnings.iter().cloned())
        .requeue_at(decision.requeue_at);
    match &decision.action {
        Action::Expire => {
            let message = "Deleted the sandbox with its files: spec.expireTime has passed";
            plan.write([Write::delete(sandbox).with_event(reasons::EXPIRED, message)])
        }
        Action::DeleteIdle => {
            let message = "Deleted the sandbox with its files: it was idle for spec.idlePolicy.deleteAfterSeconds";
            plan.write([Write::delete(sandbox).with_event(reasons::IDLE, message)])
        }
        Action::ChangeOwnership(change) => plan.write(ownership_writes(assessed, change)),
        Action::AssignPool(pool) => {
            plan.write([Write::patch(sandbox, json!({"spec": {"poolRef": pool}}))])
        }
        Action::EditForPause => {
            let edited = assessed.step.edited_sandbox();
            plan.write(edited.map(|edited| edits::patch(&assessed.sandbox, edited)))
        }
        Action::Sync(changes) => sync(plan, assessed, changes),
    }
}

fn sync(plan: Plan, assessed: &Assessment<'_>, changes: &Changes<'_>) -> Plan {
    let (sandbox, keys) = (&assessed.sandbox, &assessed.inputs.keys);
    let pause = changes.pause.as_ref().map(|it| pause_writes(assessed, it));
    let metadata = changes.metadata.as_ref().map(|patch| {
        let write = Write::patch(&**sandbox, json!({"metadata": patch}));
        match lost_files::event(assessed) {
            Some(message) => write.with_warning(reasons::POD_LOST, message),
            None => write,
        }
    });
    let dry_run = changes.dry_run.as_ref().map(|(record, pods)| {
        let store = record.store(&**sandbox).tagged("dry-run");
        (0..*pods)
            .filter_map(|index| render::create_pod(sandbox, index, keys, FieldValidation::Strict))
            .fold(store, Write::if_accepted)
    });
    let validation = LazyCell::new(|| field_checks::validation(sandbox));
    let create = |index: &usize| {
        let write = render::create_pod(sandbox, *index, keys, *validation)?;
        let message = format!("Created pod {}", render::pod_name(sandbox, *index));
        Some(write.with_event(reasons::SUCCESSFUL_CREATE, message))
    };
    plan.write(pause.unwrap_or_default())
        .write(metadata)
        .write(dry_run)
        .write(changes.others.iter().cloned())
        .slow_start(changes.workspace_creates.iter().cloned())
        .write(changes.deletions.iter().map(|(pod, why)| delete(pod, why)))
        // The refusal of a patched pod says nothing about the other pods.
        .write(changes.patched_creates.iter().filter_map(create))
        .slow_start(changes.creates.iter().filter_map(create))
}

fn delete(pod: &SandboxPod, why: &str) -> Write {
    let write = match pod.pool_pod.as_deref() {
        Some(pool_pod) => Write::delete(pool_pod),
        None => Write::delete(&*pod.view),
    };
    let message = format!("Deleted pod {}: {why}", pod.name());
    write.with_event(reasons::SUCCESSFUL_DELETE, message)
}

fn ownership_writes(assessed: &Assessment<'_>, change: &OwnershipChange<'_>) -> Vec<Write> {
    let (parsed, sandbox) = (&assessed.sandbox, &*assessed.sandbox);
    match change {
        OwnershipChange::AdoptWorkspaces(orphans) => {
            let adopted = orphans
                .iter()
                .map(|it| workspaces::adopt(parsed, it, it.index()));
            adopted.map(|write| write.if_alive(sandbox)).collect()
        }
        OwnershipChange::FollowWorkspaces(edited) => {
            let message = "The pool's pod is gone; the sandbox leaves the pool, and creates a pod with the same volumes";
            // The same write stores the loss, and the outcome of a task that has died with the pod.
            let mut edited = (**edited).clone();
            let state =
                metadata::state_annotation(assessed).map(|it| (STATE_ANNOTATION.into(), it));
            Arc::make_mut(&mut edited.object)
                .annotations_mut()
                .extend(state);
            vec![edits::patch(parsed, &edited).with_warning(reasons::POD_LOST, message)]
        }
        OwnershipChange::AdoptSnapshot(snapshot) => {
            vec![adopt(sandbox, *snapshot, "SandboxSnapshot")]
        }
        OwnershipChange::AdoptPods(pods) => {
            pods.iter().map(|pod| adopt(sandbox, *pod, "pod")).collect()
        }
        OwnershipChange::LeavePool(kept) => {
            let annotations =
                json!({LEFT_POOL_ANNOTATION: sandbox.uid_str(), pool_spec::ANNOTATION: kept});
            let write = Write::patch(sandbox, json!({"metadata": {"annotations": annotations}}));
            let message =
                "spec.poolRef is ignored, since the sandbox already has pods from its template";
            vec![write.with_warning(reasons::POOL_REF_IGNORED, message)]
        }
        OwnershipChange::KeepPool(pool) => {
            let value = format!("{}/{pool}", sandbox.uid_str());
            let write = Write::annotate(sandbox, KEPT_POOL_ANNOTATION, Some(&value));
            let message = format!("The sandbox stays with pool {pool}, whose pods it has");
            vec![write.with_event(reasons::POOL_KEPT, message)]
        }
    }
}

fn adopt(sandbox: &BatchSandbox, orphan: &impl View, kind: &str) -> Write {
    let owners = [orphan.owner_references(), &[controlled_by(sandbox)]].concat();
    let message = format!("Adopted {kind} {}", orphan.name());
    Write::patch(orphan, json!({"metadata": {"ownerReferences": owners}}))
        .if_alive(sandbox)
        .with_event(reasons::ADOPTED, message)
}

fn pause_writes(assessed: &Assessment<'_>, action: &PauseAction<'_>) -> Vec<Write> {
    match action {
        PauseAction::CreateSnapshot(pod) => vec![create_snapshot(assessed, pod)],
        PauseAction::DeleteSnapshot(snapshot) => vec![Write::delete(&**snapshot)],
        PauseAction::DeleteFailedPod(pod) => vec![Write::delete(&**pod)],
        PauseAction::RemovePods => {
            let resumed = match &assessed.step {
                PauseStep::RemovingPods(resumed) => Some(resumed),
                _ => None,
            };
            let remove = |pod| {
                if_resumable(
                    assessed,
                    delete(pod, "the sandbox is paused").tagged("saved"),
                    resumed,
                )
            };
            assessed.live_pods().map(remove).collect()
        }
        PauseAction::DeleteSavedPods => {
            let resumed = match &assessed.step {
                PauseStep::Saved(resumed) => resumed.as_ref(),
                _ => None,
            };
            let delete_saved = |pod| {
                let write = delete(pod, "it is saved").with_grace_period(GRACE_SECONDS);
                if_resumable(assessed, write.tagged("saved"), resumed)
            };
            assessed.live_pods().map(delete_saved).collect()
        }
    }
}

fn create_snapshot(observed: &Observed, pod: &SandboxPod) -> Write {
    let (sandbox, name) = (&observed.sandbox, snapshot_name(&observed.sandbox));
    // With the sandbox's labels, the snapshot matches the same `--watch-label-selector`.
    let mut labels = sandbox.labels().clone();
    labels.retain(|key, _| !SERVER_LABELS.contains(&key.trim_start_matches("opensandbox.io/")));
    let (annotations, owner) = (target_annotations(pod), controlled_by(&**sandbox));
    let snapshot = json!({
        "metadata": {"labels": labels, "annotations": annotations, "ownerReferences": [owner]},
        "spec": {"sandboxName": sandbox.name()},
    });
    let Some(pool_pod) = pod.pool_pod.as_deref() else {
        let create = Write::create::<SandboxSnapshot>(&name, snapshot)
            .filled_from(&*pod.view, restore::record_pull_secrets);
        return if_resumable(observed, create, Some(sandbox));
    };
    let create = pool_template::create_snapshot(observed, &name, snapshot, pod, pool_pod)
        .filled_from(pool_pod, restore::record_pull_secrets);
    let template = pool_template::if_unchanged(observed, pod);
    let resumed = template.map(|template| edits::without_pool(observed, Some(template)));
    if_resumable(observed, create, resumed.as_ref())
}

/// Makes `write` depend on a dry run of the pod that `resumed` would create.
fn if_resumable(observed: &Observed, write: Write, resumed: Option<&ParsedSandbox>) -> Write {
    let keys = &observed.inputs.keys;
    let create =
        resumed.and_then(|it| render::create_pod(it, 0, keys, field_checks::validation(it)));
    create.into_iter().fold(write, Write::if_accepted)
}
