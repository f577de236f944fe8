//! Turns the decision about a CNClaim into its status.

use drover_api::claimset::{Binding, CNClaim, ClaimPhase, Migration, Store};
use drover_core::{
    conditions::{Cause, Editor, Readiness, stored_time},
    meta::MetaExt,
};
use drover_runtime::{StatusUpdate, drain::NODES_NOT_WATCHED, service, spec::json_size};

use super::{decide::Decision, observe::Observed, readiness::StatusChange, state::SourceState};
use crate::{
    model::{PoolPod, claim::SPEC_SIZE_LIMIT},
    reasons::{self, MIGRATING, RESTARTED},
};

pub(super) fn status(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<CNClaim> {
    let claim = &*observed.claim;
    let generation = claim.metadata.generation;
    let mut status = claim.status.clone().unwrap_or_default();
    status.observed_generation = generation;
    let mut conditions = Editor::standard(&mut status.conditions, generation, decision.now);
    let binding = &mut status.binding;
    binding.pod_ip.clear();
    binding.address.clear();
    binding.migrate = None;
    match &decision.status_change {
        StatusChange::Unchanged => return StatusUpdate::skip(),
        StatusChange::Lost(cause) => {
            binding.phase = Some(ClaimPhase::Lost);
            conditions.readiness(&Readiness::Stalled(cause.clone()));
            conditions.remove(MIGRATING);
            status.node_drain = None;
            status.lost_time.get_or_insert(stored_time(decision.now));
        }
        StatusChange::Active(readiness) => {
            record_binding(binding, claim, decision);
            conditions.readiness(readiness);
            let drain = &decision.drain;
            let migration = record_migration(binding, decision).or_else(|| drain.waiting_cause());
            conditions.set_while(MIGRATING, migration.as_ref());
            conditions.set_while(NODES_NOT_WATCHED, drain.problem().as_ref());
            status.node_drain = drain.status();

            let pod = decision.serving.map(|held| &*held.pod);
            status.restarts = pod.map_or(0, PoolPod::restarts_since_binding);
            conditions.set_while(RESTARTED, pod.and_then(latest_restart).as_ref());
            let service = observed.service.as_deref();
            binding.address = service.map(service::address).unwrap_or_default();
            let lease = observed.lease.as_ref().map(|lease| lease.name().to_owned());
            status.lease_name = claim
                .spec
                .lease_duration_seconds
                .and(lease)
                .unwrap_or_default();
        }
    }
    // The release of a pod, the end of a migration and the queue of pending claims all wait for the stored
    // status.
    StatusUpdate::immediate(status)
}

/// The cause for the condition `Restarted`, or `None` if no container has restarted since the binding.
fn latest_restart(pod: &PoolPod) -> Option<Cause> {
    if pod.restarts_since_binding() == 0 {
        return None;
    }
    let containers = pod.view.status.container_statuses.iter();
    let exits = containers.filter_map(|it| Some((&it.name, it.last_state.terminated.as_ref()?)));
    let message = match exits.max_by_key(|(_, exit)| &exit.finished_at) {
        Some((name, exit)) => format!(
            "container {name} was restarted after it had exited with code {} ({})",
            exit.exit_code, exit.reason
        ),
        None => "a container was restarted".to_owned(),
    };
    Some(Cause::new(reasons::CONTAINER_RESTARTED, message))
}

/// Reports the work that is left on the pod from which the claim is migrating. Returns the cause for the
/// condition `Migrating`, or `None` if there is no migration.
fn record_migration(binding: &mut Binding, decision: &Decision<'_>) -> Option<Cause> {
    let (reason, pod, state) = match decision.source.as_ref()? {
        SourceState::Held(pod) => (reasons::SOURCE_HELD, pod, "has not been released yet"),
        SourceState::Draining(pod, work) => {
            let source = work.clone();
            binding.migrate = Some(Migration { source });
            (reasons::SOURCE_DRAINING, pod, "is draining")
        }
        SourceState::Done => return None,
    };
    Some(Cause::new(reason, format!("pod {} {state}", pod.name())))
}

/// Reports the phase and the pod. `status.store` is the API's name for the bound pod.
fn record_binding(binding: &mut Binding, claim: &CNClaim, decision: &Decision<'_>) {
    let Some(serving) = decision.serving else {
        (binding.phase, binding.store) = (Some(ClaimPhase::Pending), Store::default());
        return;
    };
    let (pod, now) = (&*serving.pod, stored_time(decision.now));
    if binding.store.pod_name != pod.name() {
        binding.store = Store::default();
        binding.store.pod_name = pod.name().to_owned();
    }
    binding.phase = Some(if serving.is_outdated {
        ClaimPhase::Outdated
    } else {
        ClaimPhase::Bound
    });
    binding.pod_ip.clone_from(&pod.view.status.pod_ip);
    binding.bound_time.get_or_insert(now.clone());
    binding.store.bound_time.get_or_insert(now);
    // A bound claim keeps its pod while its spec is invalid, so the labels may be over the size limit.
    if json_size(&claim.spec.cn_labels) <= SPEC_SIZE_LIMIT {
        binding.store.labels.clone_from(&claim.spec.cn_labels);
        binding.store.labels.sort_by(|a, b| a.key.cmp(&b.key));
    }
}
