//! Turns the decision for a sandbox into its status.

use drover_api::sandbox::{BatchSandbox, BatchSandboxStatus, NAME_LABEL};
use drover_core::{
    conditions::{self, Editor, READY, RECONCILING, STALLED},
    meta::MetaExt,
};
use drover_runtime::{StatusUpdate, service, spec::count_i32};

use super::decide::Decision;
use crate::reasons::ALL_READY;

pub(super) fn update(decision: &Decision<'_>) -> StatusUpdate<BatchSandbox> {
    let Some(status) = build(decision) else {
        return StatusUpdate::skip();
    };
    // Later decisions read the reasons of the stored conditions, and so do clients. The installed
    // CRD may refuse some condition types, so only the stored conditions are compared.
    let stored = &decision.assessed.sandbox.stored_status().conditions;
    let has_new_reason = stored.iter().any(|old| {
        conditions::find(&status.conditions, &old.type_).is_some_and(|new| new.reason != old.reason)
    });
    // Deadlines count from these times, so they must not be lost.
    let old = decision.assessed.sandbox.stored_status();
    let has_new_time = old.idle != status.idle || old.node_drain != status.node_drain;
    if has_new_reason || has_new_time {
        StatusUpdate::immediate(status)
    } else {
        StatusUpdate::debounced(status)
    }
}

/// Returns `None` if the stored status must stay as it is.
pub(super) fn build(decision: &Decision<'_>) -> Option<BatchSandboxStatus> {
    let (desired, assessed) = (decision.status.as_ref()?, &decision.assessed);
    let (sandbox, tasks) = (&assessed.sandbox, &assessed.tasks);
    let generation = sandbox.metadata.generation;

    let mut conditions = sandbox.stored_status().conditions.clone();
    let mut editor = Editor::sparse(&mut conditions, generation, decision.now);
    for (type_, cause) in &desired.conditions {
        editor.set_while(type_, cause.as_ref());
    }
    if let Some(readiness) = &desired.readiness {
        editor.readiness_as(ALL_READY, readiness);
    } else {
        for type_ in [ALL_READY, RECONCILING, STALLED] {
            editor.remove(type_);
        }
    }
    if let Some(completion) = &desired.completion {
        Editor::standard(&mut conditions, generation, decision.now).set(READY, false, completion);
    }

    let pods = || assessed.active_pods();
    let allocated = pods().filter(|pod| pod.is_scheduled() || !pod.status.pod_ip.is_empty());
    let selector = (!sandbox.is_pooled()).then(|| format!("{NAME_LABEL}={}", sandbox.name()));
    Some(BatchSandboxStatus {
        observed_generation: generation,
        pause_observed_generation: desired.pause_observed_generation,
        phase: Some(desired.phase),
        replicas: count_i32(pods()),
        allocated: count_i32(allocated),
        ready: count_i32(pods().filter(|pod| pod.is_serving())),
        selector: selector.unwrap_or_default(),
        task_running: tasks.running,
        task_succeed: tasks.succeeded,
        task_failed: tasks.failed,
        task_pending: tasks.pending,
        task_unknown: tasks.unknown,
        address: assessed
            .inputs
            .related
            .service
            .as_deref()
            .filter(|_| sandbox.spec.service.is_some())
            .map(service::address)
            .unwrap_or_default(),
        pause: desired.pause,
        idle: assessed.idleness.status.clone(),
        node_drain: assessed.node_drain.status(),
        conditions,
    })
}
