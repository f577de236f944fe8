//! The writes that a claim needs. Each step is planned only once the one before it is stored:
//!
//! 1. The finalizer, or a deletion could strand the pod.
//! 2. The pod's labels.
//! 3. The claim's `podName`.
//! 4. Its status, so that the tenant is never pointed at a pod that has been released.
//! 5. The release of any other pod, such as the source of a move.
//! 6. When that has drained, the end of `status.migrate` and then of `sourcePod`.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::{Plan, Write};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::observe::{Held, Observed, Source, Standing};
use crate::{
    api::{CNClaim, ClaimPhase, keys},
    pod::{PoolPod, patch},
};

pub(crate) const FINALIZER: &str = "matrixorigin.io/cn-claim-manager";

pub(super) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let (claim, plan) = (&*observed.claim, Plan::default());
    if claim.is_terminating() {
        return finalize(observed, now);
    }
    match (&observed.standing, prepare(claim)) {
        (Standing::Foreign, _) => plan,
        (Standing::Lost(_), _) => plan.write(release_of_ended_pods(observed, now)),
        (Standing::Refused(cause), _) => plan.warn([cause.clone()]),
        (_, Some(preparation)) => plan.write([preparation]),
        (Standing::MayTake(pod, origin), _) => {
            plan.write([patch::take(pod, claim, origin.as_ref())])
        }
        (Standing::Holds(pod), _) => {
            match patch::hold(pod, claim, observed.held.len() > 1)
                .or_else(|| record_pod(claim, pod))
            {
                Some(write) => plan.write([write]),
                None => leave_others(observed, pod, now),
            }
        }
        (Standing::Expects(deadline), _) => {
            plan.requeue_at(Some(*deadline).filter(|deadline| *deadline > now))
        }
        (Standing::Rests(end), _) => plan.requeue_at(Some(*end)),
        (Standing::Waits(_), _) => plan.write(release_of_ended_pods(observed, now)),
    }
}

fn finalize(observed: &Observed, now: Timestamp) -> Plan {
    let claim = &*observed.claim;
    if observed.held.is_empty() {
        return Plan::default().write(Write::remove_finalizer(claim, FINALIZER));
    }
    let ours = observed
        .held
        .iter()
        .filter(|held| !held.pod.is_matrixones());
    Plan::default().write(ours.map(|held| let_go(held, claim, now)))
}

/// A pod that has ended must not go on counting as its workload's, or as one that a disruption budget expects.
/// It is released once the status says that the claim is lost or, for a claim that waits, no longer names it.
fn release_of_ended_pods(observed: &Observed, now: Timestamp) -> impl Iterator<Item = Write> {
    let claim = &*observed.claim;
    let is_due = |pod: &&Arc<PoolPod>| {
        let is_stored = match observed.standing {
            Standing::Lost(_) => claim.phase() == ClaimPhase::Lost,
            _ => claim.bound_pod() != Some(pod.name()),
        };
        is_stored && pod.view.is_permanently_down() && !pod.is_terminating()
    };
    observed
        .held
        .iter()
        .map(|held| &held.pod)
        .filter(is_due)
        .map(move |pod| patch::release(pod, Some(claim), now))
}

/// The finalizer, and the label by which a pool can count the claims that wait for it.
fn prepare(claim: &CNClaim) -> Option<Write> {
    let pool = &*claim.spec.pool_name;
    let mut metadata = json!({});
    if !claim.has_finalizer(FINALIZER) {
        metadata["finalizers"] = claim
            .finalizers()
            .iter()
            .map(String::as_str)
            .chain([FINALIZER])
            .collect();
    }
    if !pool.is_empty() && claim.label(keys::POOL_NAME) != Some(pool) {
        metadata["labels"] = json!({keys::POOL_NAME: pool});
    }
    (metadata != json!({})).then(|| Write::patch(claim, json!({"metadata": metadata})))
}

fn record_pod(claim: &CNClaim, pod: &PoolPod) -> Option<Write> {
    let (spec, node) = (&claim.spec, &pod.view.spec.node_name);
    let pool = pod
        .label(keys::POOL_NAME)
        .filter(|pool| *pool != spec.pool_name);
    let mut patch = json!({"spec": {"podName": pod.name(), "nodeName": node}});
    if let Some(pool) = pool {
        patch["spec"]["poolName"] = pool.into();
        patch["metadata"]["labels"] = json!({keys::POOL_NAME: pool});
    }
    (spec.pod_name != pod.name() || spec.node_name != *node || pool.is_some())
        .then(|| Write::patch(claim, patch))
}

fn leave_others(observed: &Observed, kept: &PoolPod, now: Timestamp) -> Plan {
    let (claim, plan) = (&*observed.claim, Plan::default());
    let Some(status) = claim
        .status
        .as_ref()
        .filter(|_| claim.bound_pod() == Some(kept.name()))
    else {
        return plan;
    };
    let bound = status.binding.store.bound_time.as_ref();
    let overlap_end = bound.and_then(|bound| bound.0.checked_add(observed.migration_delay).ok());
    let (spared, plan) = match (&observed.source, overlap_end) {
        (Some(Source::Held(pod)), Some(end)) if end > now => {
            (Some(pod.name()), plan.requeue_at(Some(end)))
        }
        (Some(Source::Left), _) if status.binding.migrate.is_none() => (
            None,
            plan.write([Write::patch(claim, json!({"spec": {"sourcePod": null}}))]),
        ),
        _ => (None, plan),
    };
    let others = observed
        .held
        .iter()
        .filter(|held| ![Some(kept.name()), spared].contains(&Some(held.pod.name())));
    plan.write(others.map(|held| let_go(held, claim, now)))
}

fn let_go(Held { pod, heir }: &Held, claim: &CNClaim, now: Timestamp) -> Write {
    match heir {
        Some(heir) => patch::hand_over(pod, claim, heir),
        None => patch::release(pod, Some(claim), now),
    }
}
