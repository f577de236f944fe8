//! Where a pod stands on its way into or out of its pool.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use crate::{
    api::keys,
    caches::Neighbours,
    deployment::{self, ReplicaSetView},
    options::Drain,
    pod::{PoolPod, phase},
};

pub(super) struct Observed {
    pub(super) pod: Arc<PoolPod>,
    pub(super) stage: Stage,
    pub(super) drain: Drain,
}

pub(super) enum Stage {
    /// Nothing is to be done, or not by the recycler.
    AtRest,
    /// It is in phase `Unknown`, and ready.
    Started,
    /// The same, but as an idle pod its ReplicaSet would replace it, and so its replacement, without end.
    SelectedAsStarting,
    /// It is in its pool and can never serve, and its workload may be counting it.
    Ended,
    /// Its claim is gone without having released it.
    Abandoned {
        claim: String,
        uid: String,
    },
    /// Somebody has changed the labels that bound it.
    Relabelled,
    Draining(Fate),
    /// It is labelled for deletion.
    Condemned,
}

/// What follows a drain that ends in time.
pub(super) enum Fate {
    /// With the ReplicaSet to go back to, if it came from one.
    Idle(Option<Arc<ReplicaSetView>>),
    Deleted,
}

impl Observed {
    pub(super) fn new(pod: Arc<PoolPod>, neighbours: &impl Neighbours, drain: Drain) -> Self {
        Self {
            stage: stage(&pod, neighbours),
            pod,
            drain,
        }
    }
}

fn stage(pod: &PoolPod, neighbours: &impl Neighbours) -> Stage {
    if pod.is_matrixones() || pod.is_terminating() {
        return Stage::AtRest;
    }
    match (pod.phase(), pod.holder(), pod.holder_uid()) {
        (phase::TERMINATING, ..) => Stage::Condemned,
        (_, Some(claim), Some(uid)) if neighbours.claim_uid(claim).as_deref() != Some(uid) => {
            Stage::Abandoned {
                claim: claim.to_owned(),
                uid: uid.to_owned(),
            }
        }
        (_, None, Some(_)) => Stage::Relabelled,
        (_, Some(_), Some(_)) => Stage::AtRest,
        (phase::DRAINING, ..) => Stage::Draining(fate(pod, neighbours)),
        // No label cuts short the drain of a Deployment's pod, or saves it from what follows.
        _ if pod.origin().is_some() => Stage::Draining(fate(pod, neighbours)),
        (phase::UNKNOWN, ..) if pod.view.is_serving() => started(pod, neighbours),
        _ if pod.is_spare() && needs_replacement(pod) => Stage::Ended,
        _ => Stage::AtRest,
    }
}

/// A ReplicaSet does not count a finished pod, and nothing replaces a pod that has no controller. Nor does a Job
/// count a finished pod, and its other pods [must not be deleted](PoolPod::deletion_counts_against_job).
fn needs_replacement(pod: &PoolPod) -> bool {
    let is_left = |kind: &str| kind == "Job" || (kind == "ReplicaSet" && pod.view.is_finished());
    pod.view.is_permanently_down() && pod.controller().is_some_and(|owner| !is_left(&owner.kind))
}

fn started(pod: &PoolPod, neighbours: &impl Neighbours) -> Stage {
    let Some(set) = deployment::replica_set_of(pod, neighbours) else {
        return if deployment::awaits_replica_set(pod) {
            Stage::AtRest
        } else {
            Stage::Started
        };
    };
    let mut labels = pod.labels().clone();
    labels.insert(keys::PHASE.into(), phase::IDLE.into());
    let keeps_it =
        Selector::try_from(set.spec.selector.clone()).is_ok_and(|it| it.matches(&labels));
    if keeps_it {
        Stage::Started
    } else {
        Stage::SelectedAsStarting
    }
}

fn fate(pod: &PoolPod, neighbours: &impl Neighbours) -> Fate {
    match pod.origin() {
        _ if !pod.is_reusable() => Fate::Deleted,
        None => Fate::Idle(None),
        // Its ReplicaSet would count it, and no claim could have it.
        Some(_) if !pod.is_alive() || pod.is_labelled_outdated() => Fate::Deleted,
        Some(origin) => origin
            .home(neighbours)
            .map_or(Fate::Deleted, |home| Fate::Idle(Some(home))),
    }
}
