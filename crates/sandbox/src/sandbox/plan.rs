//! Turns the decision for a sandbox into writes and tasks.
//!
//! A write that depends on a dry run fails whenever pod creation does. Each such write therefore
//! has a tag of its own, so that it delays no other deletion or patch.

use std::cell::LazyCell;

use drover_api::sandbox::{
    BatchSandbox, KEPT_POOL_ANNOTATION, LEFT_POOL_ANNOTATION, SandboxSnapshot,
};
use drover_core::meta::MetaExt;
use drover_runtime::{FieldValidation, Plan, View, Write, template::controlled_by};
use kube::ResourceExt;
use serde_json::json;

use super::{
    assessment::Assessment,
    decide::{Action, Changes, Decision, PauseAction},
    executors::{access_check::AccessCheck, worker::ExecutorWorker},
    field_checks, losses,
    observe::Observed,
    ownership::OwnershipChange,
    pause::{
        edits, pool_template,
        step::{PauseStep, snapshot_name},
    },
    pods::SandboxPod,
    render, restore,
    spec::ParsedSandbox,
};
use crate::{model::snapshots::target_annotations, reasons};

/// A saved pod is frozen, and has nothing left to finish. With 0, the API server would remove the
/// pod while it still runs.
const GRACE_SECONDS: u32 = 1;

pub(super) fn plan(decision: &Decision<'_>) -> Plan {
    let (assessed, sandbox) = (&decision.assessed, &*decision.assessed.sandbox);
    // The runtime cancels a task that a plan leaves out, so the tasks are declared whatever the
    // action is.
    let plan = Plan::default()
        .run_tasks::<ExecutorWorker>(decision.executor_requests.iter().cloned())
        .run_tasks::<AccessCheck>(decision.access_checks.iter().cloned())
        .warn(decision.warnings.iter().cloned())
        .requeue_at(decision.requeue_at);
    match &decision.action {
        Action::Expire => {
            let message = "Deleted the sandbox with its files: spec.expireTime has passed";
            plan.write([Write::delete(sandbox).with_event(reasons::EXPIRED, message)])
        }
        Action::ChangeOwnership(change) => plan.write(ownership_writes(sandbox, change)),
        Action::AssignPool(pool) => {
            plan.write([Write::patch(sandbox, json!({"spec": {"poolRef": pool}}))])
        }
        Action::EditForPause => plan.write(
            assessed
                .step
                .edited_sandbox()
                .map(|edited| edits::patch(&assessed.sandbox, edited)),
        ),
        Action::Sync(changes) => sync(plan, assessed, changes),
    }
}

fn sync(plan: Plan, assessed: &Assessment<'_>, changes: &Changes<'_>) -> Plan {
    let sandbox = &assessed.sandbox;
    let metadata = changes.metadata.as_ref().map(|patch| {
        let write = Write::patch(&**sandbox, json!({"metadata": patch}));
        match losses::event(assessed) {
            Some(message) if !sandbox.is_terminating() => {
                write.with_warning(reasons::POD_LOST, message)
            }
            _ => write,
        }
    });
    let dry_run = changes.dry_run.as_ref().map(|(record, pods)| {
        (0..*pods)
            .filter_map(|index| {
                render::create_pod(sandbox, index, &assessed.keys, FieldValidation::Strict)
            })
            .fold(
                record.store(&**sandbox).tagged("dry-run"),
                Write::if_accepted,
            )
    });
    let validation = LazyCell::new(|| field_checks::validation(sandbox));
    let create = |index: &usize| {
        let message = format!("Created pod {}", render::pod_name(sandbox, *index));
        Some(
            render::create_pod(sandbox, *index, &assessed.keys, *validation)?
                .with_event(reasons::SUCCESSFUL_CREATE, message),
        )
    };
    plan.write(
        changes
            .pause
            .iter()
            .flat_map(|action| pause_writes(assessed, action)),
    )
    .write(metadata)
    .write(dry_run)
    .write(
        changes
            .deletions
            .iter()
            .map(|(member, why)| delete(member, why)),
    )
    // The refusal of a patched pod says nothing about the other pods.
    .write(changes.patched_creates.iter().filter_map(create))
    .slow_start(changes.creates.iter().filter_map(create))
}

fn delete(member: &SandboxPod, why: &str) -> Write {
    let write = member
        .pool_pod
        .as_deref()
        .map_or_else(|| Write::delete(&*member.pod), Write::delete);
    write.with_event(
        reasons::SUCCESSFUL_DELETE,
        format!("Deleted pod {}: {why}", member.pod.name()),
    )
}

fn ownership_writes(sandbox: &BatchSandbox, change: &OwnershipChange<'_>) -> Vec<Write> {
    match change {
        OwnershipChange::AdoptSnapshot(snapshot) => {
            vec![adopt(sandbox, *snapshot, "SandboxSnapshot")]
        }
        OwnershipChange::AdoptPods(pods) => {
            pods.iter().map(|pod| adopt(sandbox, *pod, "pod")).collect()
        }
        OwnershipChange::LeavePool => {
            let message =
                "spec.poolRef is ignored, since the sandbox already has pods from its template";
            vec![
                Write::annotate(sandbox, LEFT_POOL_ANNOTATION, Some(sandbox.uid_str()))
                    .with_warning(reasons::POOL_REF_IGNORED, message),
            ]
        }
        OwnershipChange::KeepPool(pool) => {
            let value = format!("{}/{pool}", sandbox.uid_str());
            let message = format!("The sandbox stays with pool {pool}, whose pods it has");
            vec![
                Write::annotate(sandbox, KEPT_POOL_ANNOTATION, Some(&value))
                    .with_event(reasons::POOL_KEPT, message),
            ]
        }
    }
}

fn adopt(sandbox: &BatchSandbox, orphan: &impl View, kind: &str) -> Write {
    let owners: Vec<_> = orphan
        .owner_references()
        .iter()
        .cloned()
        .chain([controlled_by(sandbox)])
        .collect();
    Write::patch(orphan, json!({"metadata": {"ownerReferences": owners}}))
        .if_alive(sandbox)
        .with_event(
            reasons::ADOPTED,
            format!("Adopted {kind} {}", orphan.name()),
        )
}

fn pause_writes(assessed: &Assessment<'_>, action: &PauseAction<'_>) -> Vec<Write> {
    match action {
        PauseAction::CreateSnapshot(member) => vec![create_snapshot(assessed, member)],
        PauseAction::DeleteSnapshot(snapshot) => vec![Write::delete(&**snapshot)],
        PauseAction::DeleteFailedPod(pod) => vec![Write::delete(&**pod)],
        PauseAction::DeleteSavedPods { checks_resume } => {
            let resumed = match &assessed.step {
                PauseStep::Saved(resumed) if *checks_resume => resumed.as_ref(),
                _ => None,
            };
            let delete_saved = |member| {
                delete(member, "it is saved")
                    .with_grace_period(GRACE_SECONDS)
                    .tagged("saved")
            };
            assessed
                .live_pods()
                .map(|member| if_resumable(assessed, delete_saved(member), resumed))
                .collect()
        }
    }
}

fn create_snapshot(observed: &Observed, member: &SandboxPod) -> Write {
    let sandbox = &observed.sandbox;
    // The labels put the snapshot in the sandbox's shard. OpenSandbox's server recognizes its own
    // snapshots by these three labels.
    let mut labels = sandbox.labels().clone();
    labels.retain(|key, _| {
        !["snapshot-id", "snapshot-scope", "source-sandbox-id"]
            .contains(&key.trim_start_matches("opensandbox.io/"))
    });
    let metadata = json!({"labels": labels, "annotations": target_annotations(&member.pod), "ownerReferences": [controlled_by(&**sandbox)]});
    let (name, snapshot) = (
        snapshot_name(sandbox),
        json!({"metadata": metadata, "spec": {"sandboxName": sandbox.name()}}),
    );
    match &member.pool_pod {
        None => {
            let create = Write::create::<SandboxSnapshot>(&name, snapshot)
                .filled_from(&*member.pod, restore::note_pull_secrets);
            if_resumable(observed, create, Some(sandbox))
        }
        Some(pod) => {
            let detached = pool_template::unchanged(member)
                .map(|template| edits::detached(sandbox, Some(template)));
            if_resumable(
                observed,
                pool_template::create_with(&name, snapshot, member, pod)
                    .filled_from(&**pod, restore::note_pull_secrets),
                detached.as_ref(),
            )
        }
    }
}

/// Withholds `write` if the API server would refuse the pod of `resumed`.
fn if_resumable(observed: &Observed, write: Write, resumed: Option<&ParsedSandbox>) -> Write {
    let create = resumed
        .and_then(|it| render::create_pod(it, 0, &observed.keys, field_checks::validation(it)));
    create.into_iter().fold(write, Write::if_accepted)
}
