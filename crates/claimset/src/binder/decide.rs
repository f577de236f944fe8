//! Decides the next step for a CNClaim. Each step is taken only once the one before it is stored:
//!
//! 1. Add the finalizer, without which a deletion could leave the pod bound.
//! 2. Bind the pod, by labelling it with the claim's name.
//! 3. Set the claim's `podName`.
//! 4. Store the status, so that it never directs the tenant to a pod that has been released.
//! 5. Release any other pod, such as `spec.sourcePod`, from which the claim is migrating.
//! 6. When that pod has finished its work, remove `status.migrate` and then `spec.sourcePod`.

use drover_api::claimset::{CNClaim, ClaimPhase};
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{Failure, Write};
use jiff::Timestamp;

use super::{
    children::{self, Children},
    expiry,
    idle_pods::IdlePod,
    node_drain::NodeDrain,
    observe::{HeldPod, Observed},
    readiness::{self, StatusChange},
    render,
    spec::ValidatedSpec,
    state::{self, BindingState, SourceState},
};
use crate::{
    compat,
    model::{PoolPod, claim::FINALIZER, pod_patch},
};

pub(super) struct Decision<'a> {
    pub(super) step: Step,
    /// The pod that the tenant should use.
    pub(super) serving: Option<&'a HeldPod>,
    /// The pod from which the claim is migrating, if any.
    pub(super) source: Option<SourceState<'a>>,
    pub(super) drain: NodeDrain<'a>,
    pub(super) status_change: StatusChange,
    pub(super) now: Timestamp,
}

/// What to do next. The writes do not depend on each other.
#[derive(Default)]
pub(super) struct Step {
    pub(super) writes: Vec<Write>,
    pub(super) requeue_at: Option<Timestamp>,
    pub(super) warning: Option<Cause>,
}

impl Step {
    fn write(writes: impl IntoIterator<Item = Write>) -> Self {
        Self {
            writes: writes.into_iter().collect(),
            ..Self::default()
        }
    }
}

pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Decision<'a> {
    let state = BindingState::of(observed, failures, now);
    let serving = state.serving_pod(observed);
    let drain = NodeDrain::of(observed, now);
    let claim = &*observed.claim;
    let step = match &state {
        _ if claim.is_terminating() => finalize(observed, now),
        BindingState::Unmanaged => Step::default(),
        // A pod is released only once the stored status no longer directs the tenant to it.
        BindingState::Lost(_) if claim.phase() != ClaimPhase::Lost => Step::default(),
        BindingState::Lost(_) => clean_up(observed, now),
        _ => active_step(observed, &state, &drain, serving, now),
    };
    Decision {
        step,
        drain,
        status_change: readiness::status_change(observed, &state, serving, failures),
        serving,
        source: state::source_state(observed),
        now,
    }
}

/// The step for a claim that is pending or bound. Its Service, budget and Lease do not hold up its binding.
fn active_step(
    observed: &Observed,
    state: &BindingState<'_>,
    drain: &NodeDrain<'_>,
    serving: Option<&HeldPod>,
    now: Timestamp,
) -> Step {
    let children = Children::new(observed, drain, serving.map(|held| &*held.pod));
    let mut step = binding_step(observed, state, drain, &children, now);
    for pod in observed.own_pods() {
        // Two patches of one pod would conflict.
        if step.writes.iter().all(|write| write.name() != pod.name()) {
            let labels = children.changed_labels(pod);
            step.writes.extend(pod_patch::relabel(pod, labels));
        }
    }
    step.writes.extend(children.writes());
    let deadlines = [
        step.requeue_at,
        drain.deadline(),
        expiry::deadline(observed),
    ];
    step.requeue_at = deadlines.into_iter().flatten().min();
    step.warning = step.warning.or_else(|| drain.problem());
    step
}

fn binding_step(
    observed: &Observed,
    state: &BindingState<'_>,
    drain: &NodeDrain<'_>,
    children: &Children<'_>,
    now: Timestamp,
) -> Step {
    let claim = &*observed.claim;
    match (state, render::finalizer_and_pool_label(claim)) {
        (BindingState::InvalidSpec(cause), _) => Step {
            warning: Some(cause.clone()),
            ..Step::default()
        },
        (BindingState::Unmanaged | BindingState::Lost(_), _) => Step::default(),
        (_, Some(patch)) => Step::write([patch]),
        (
            BindingState::Bindable(IdlePod {
                pod, deployment, ..
            }),
            None,
        ) => {
            let labels = children.changed_labels(pod);
            Step::write([pod_patch::bind(pod, claim, deployment.as_ref(), labels)])
        }
        (BindingState::Bound(HeldPod { pod, .. }), None) => {
            let labels = children.changed_labels(pod);
            let patch = pod_patch::sync(pod, claim, observed.held.len(), labels)
                .or_else(|| render::record_pod(claim, pod))
                .or_else(|| drain.next_write(pod));
            match patch {
                Some(patch) => Step::write([patch]),
                None => release_other_pods(observed, pod, now),
            }
        }
        (BindingState::NamedPodMissing(time) | BindingState::Delayed(time), None) => Step {
            requeue_at: Some(*time),
            ..Step::default()
        },
        (BindingState::Waiting(_), None) => match drain.undo_failed_move() {
            Some(patch) => Step::write([patch]),
            None => release_ended_pods(observed, now),
        },
    }
}

/// Releases the pods of a deleted claim, and then removes its finalizer.
fn finalize(observed: &Observed, now: Timestamp) -> Step {
    let claim = &*observed.claim;
    if observed.held.is_empty() {
        let source = observed.released_source();
        let disown = source.and_then(|pod| pod_patch::disown(pod, claim));
        return Step::write(disown.or_else(|| Write::remove_finalizer(claim, FINALIZER)));
    }
    let is_managed = |held: &&HeldPod| !compat::is_database_pod(&held.pod);
    let managed = observed.held.iter().filter(is_managed);
    Step::write(managed.map(|held| transfer_or_release(held, claim, now)))
}

/// Frees what a lost claim has, and deletes the claim when its time has come.
fn clean_up(observed: &Observed, now: Timestamp) -> Step {
    let claim = &*observed.claim;
    // A pod in the phase `Unknown` may still have the tenant's files, so it stays bound.
    let is_unneeded = |pod: &&PoolPod| {
        expiry::has_expired(claim)
            || pod.view.is_permanently_down()
            || pod.name() != claim.spec.pod_name
    };
    let pods = observed.held.iter().map(|held| &*held.pod);
    let unneeded = pods.filter(is_unneeded).filter(|pod| !pod.is_terminating());
    let releases = unneeded.map(|pod| pod_patch::release(pod, Some(claim), now));
    let mut step = Step::write(releases.chain(children::deletions(observed)));
    match expiry::deletion_time(claim) {
        Some(time) if time <= now => step.writes.push(Write::delete(claim)),
        time => step.requeue_at = time,
    }
    step
}

/// Releases the pods that have ended, so that neither their controller nor a PodDisruptionBudget counts them.
/// The pod that the stored status names is kept until the status has changed.
fn release_ended_pods(observed: &Observed, now: Timestamp) -> Step {
    let claim = &*observed.claim;
    let pods = observed.held.iter().map(|held| &*held.pod);
    let ended = pods
        .filter(|pod| pod.view.is_permanently_down() && !pod.is_terminating())
        .filter(|pod| claim.bound_pod() != Some(pod.name()));
    Step::write(ended.map(|pod| pod_patch::release(pod, Some(claim), now)))
}

/// Releases every pod but `kept`, once the stored status names that pod, and ends a finished migration.
fn release_other_pods(observed: &Observed, kept: &PoolPod, now: Timestamp) -> Step {
    let claim = &*observed.claim;
    let stored = match &claim.status {
        Some(status) if claim.bound_pod() == Some(kept.name()) => &status.binding,
        _ => return Step::default(),
    };
    let bound_at = stored.store.bound_time.as_ref();
    let delay_end = bound_at.and_then(|time| time.0.checked_add(observed.migration_delay).ok());
    let is_ready = kept.view.is_ready();
    let (mut step, mut kept) = (Step::default(), vec![kept.name()]);
    match state::source_state(observed) {
        Some(SourceState::Held(pod)) if delay_end.is_some_and(|end| end > now) => {
            kept.push(pod.name());
            step.requeue_at = delay_end;
        }
        // Nobody has asked for a move, so it must not cost the claim its only ready pod.
        Some(SourceState::Held(pod)) if !is_ready && observed.is_on_drained_node(pod) => {
            kept.push(pod.name())
        }
        Some(SourceState::Done) if stored.migrate.is_none() => {
            step.writes.push(render::remove_source_pod(claim))
        }
        _ => {}
    }
    for held in &observed.held {
        if kept.contains(&held.pod.name()) {
            continue;
        }
        let is_source = matches!(&observed.source, Some(it) if it.name() == held.pod.name());
        step.writes
            .push(if is_source && observed.is_on_drained_node(&held.pod) {
                pod_patch::release_after_move(&held.pod, claim, now)
            } else {
                transfer_or_release(held, claim, now)
            });
    }
    step
}

fn transfer_or_release(held: &HeldPod, claim: &CNClaim, now: Timestamp) -> Write {
    match next_claim(held, claim) {
        Some(next) => pod_patch::transfer(&held.pod, claim, next),
        None => pod_patch::release(&held.pod, Some(claim), now),
    }
}

/// The claim that gets the pod after `claim`: the oldest other one that has it in `spec.podName`. A pod that is
/// outdated, or that may serve only one claim, is not passed on.
fn next_claim<'a>(held: &'a HeldPod, claim: &CNClaim) -> Option<&'a CNClaim> {
    let pod = &*held.pod;
    let has_newest_template = pod.former_deployment().is_none() || held.can_rejoin_replica_set;
    let is_current = has_newest_template && !held.is_outdated;
    if !(is_current && pod.is_alive() && pod.is_reusable()) {
        return None;
    }
    held.named_by
        .iter()
        .map(|other| &**other)
        .filter(|other| other.uid_str() != claim.uid_str() && ValidatedSpec::of(other).is_ok())
        .min_by_key(|other| &other.metadata.creation_timestamp)
}
