//! Turns the decision for a pool into writes and background tasks. [`super::decide`] explains the
//! ledger, and what it means to mark and to recycle a pod.

use drover_api::sandbox::BatchSandbox;
use drover_core::{conditions::Readiness, meta::MetaExt};
use drover_runtime::{Plan, Write, names};
use serde_json::Value;

use super::{
    backoff::FAILURES_ANNOTATION,
    decide::{Action, Decision},
    holders::HeldPod,
    observe::Observed,
    recycle::RecycleStep,
    render,
    restarter::Restarter,
    scale::TemplateAction,
    update::REPLACES_ANNOTATION,
};
use crate::{model::pool_pod::PoolPod, reasons};

pub(super) fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
    let pool = &*observed.pool;
    let mut plan = Plan::default()
        .run_tasks::<Restarter>(decision.restarts.iter().cloned())
        .requeue_at(decision.requeue_at);
    if !pool.is_terminating() {
        let is_waiting = matches!(observed.spec.snapshot_problem, Some(Readiness::Working(_)));
        plan = plan
            .warn(observed.spec.error().cloned().filter(|_| !is_waiting))
            .warn(observed.policy.warning())
            .write(observed.policy.write.clone());
    }
    let mark = |held: &&HeldPod| held.pod.mark_held_by(&held.holder);
    match &decision.action {
        Action::StoreTemplateRecord(record) => plan.write([record.store(pool)]),
        Action::StoreLedger(entries) => plan.write([entries.store(pool)]),
        Action::MarkBeforeDeletion(to_mark) => plan.write(to_mark.iter().map(mark)),
        Action::SyncPods {
            recycling,
            scaling,
            to_mark,
        } => {
            let evictions = observed.evicted.iter().map(|pod| {
                let message = format!("Evicted pod {}", pod.name());
                Write::delete(&**pod).with_event(reasons::POD_EVICTED, message)
            });
            plan = plan
                .write(recycling.iter().filter_map(recycle))
                .write(evictions)
                .slow_start(render::missing_workspaces(observed))
                .write(scaling.deletions.iter().map(|(pod, why)| delete(pod, why)));
            if let Some(action) = &scaling.template_action {
                plan = use_template(plan, observed, action);
            }
            plan.write(to_mark.iter().map(mark))
        }
    }
}

fn recycle((HeldPod { pod, holder, .. }, step): &(&HeldPod, RecycleStep)) -> Option<Write> {
    Some(match step {
        RecycleStep::Delete => Write::delete(&**pod),
        RecycleStep::DeleteOrphan => Write::delete(&**pod)
            .if_gone::<BatchSandbox>(&holder.name, &holder.uid)
            .tagged("orphan"),
        RecycleStep::DeleteUnrestarted(attempts) => {
            let message = format!(
                "Deleted pod {}: it did not restart in {attempts} attempts. The restart command needs the permission \
                 pods/exec, which the chart's value allowExec gives",
                pod.name(),
            );
            Write::delete(&**pod).with_warning(reasons::SUCCESSFUL_DELETE, message)
        }
        RecycleStep::RecordRestart(record) => pod.store_restart_record(record),
        RecycleStep::Free => pod.free(holder),
        RecycleStep::WaitUntil(_) => return None,
    })
}

/// A write that depends on a dry run fails whenever pod creation does. Each such write therefore
/// has a tag of its own, so that it delays no other deletion or patch.
fn use_template(plan: Plan, observed: &Observed, action: &TemplateAction<'_>) -> Plan {
    let pool = &*observed.pool;
    let Ok(template) = &observed.spec.template else {
        return plan;
    };
    let new_pods = match action {
        TemplateAction::CreatePods(new_pods) => new_pods,
        TemplateAction::RaiseEpoch => {
            let mut entries = observed.ledger.entries.clone();
            entries.epoch = entries.epoch.wrapping_add(1);
            return plan.write([entries.store(pool)]);
        }
        TemplateAction::DryRun(record) => {
            let name = names::join(pool.name(), "trial");
            let write = record
                .store(pool)
                .if_valid::<PoolPod>(&name, render::new_pod(observed, template, &name));
            return plan.write([write.tagged("dry-run")]);
        }
    };
    let manifest = |name: &str| {
        let mut pod = render::new_pod(observed, template, name);
        if new_pods.failed_predecessors > 0 {
            let count = new_pods.failed_predecessors.to_string();
            pod["metadata"]["annotations"][FAILURES_ANNOTATION] = count.into();
        }
        pod
    };
    let validation = observed.field_validation();
    let create = |name: &str, pod: &Value| {
        Write::create::<PoolPod>(name, pod).with_field_validation(validation)
    };
    // A template that the API server refuses must not cost the pool the pods that it has.
    let deletions = new_pods.outdated.iter().map(|old| {
        let why = if observed.has_current_template(old) {
            "it lacks the current executor key"
        } else {
            "its template has changed"
        };
        let dry_run = create(&new_pods.dry_run_name, &manifest(&new_pods.dry_run_name));
        delete(old, why).if_accepted(dry_run).tagged("outdated")
    });
    let creates = new_pods.pods.iter().map(|(name, old)| {
        let mut pod = manifest(name);
        if let Some(old) = old {
            pod["metadata"]["annotations"][REPLACES_ANNOTATION] = old.name().into();
        }
        create(name, &pod).with_event(reasons::SUCCESSFUL_CREATE, format!("Created pod {name}"))
    });
    plan.slow_start(deletions).slow_start(creates)
}

fn delete(pod: &PoolPod, why: &str) -> Write {
    let message = format!("Deleted pod {}: {why}", pod.name());
    Write::delete(pod).with_event(reasons::SUCCESSFUL_DELETE, message)
}
