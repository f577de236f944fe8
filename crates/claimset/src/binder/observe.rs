//! A claim and where it stands with the pods, read once for a decision.

use std::{sync::Arc, time::Duration};

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{Failure, Phase},
};
use jiff::{SignedDuration, Timestamp};

use super::{line::Waiter, shelf::Spare};
use crate::{
    api::{CNClaim, ClaimPhase, Workload, keys},
    caches::Neighbours,
    demand::Demand,
    deployment::{Keeper, Origin},
    pod::{PoolPod, phase},
};

/// How long a pod that a client has named may take to reach our cache.
const GRACE: SignedDuration = SignedDuration::from_secs(10);

pub(super) struct Observed {
    pub(super) claim: Arc<CNClaim>,
    /// Every pod whose labels say that it is this claim's.
    pub(super) held: Vec<Held>,
    pub(super) standing: Standing,
    /// The pod that the tenant is to use. In a move, that is the old one until the new one is bound.
    pub(super) serving: Option<Serving>,
    /// Where `sourcePod` stands, if there is one.
    pub(super) source: Option<Source>,
    pub(super) migration_delay: Duration,
}

pub(super) struct Held {
    pub(super) pod: Arc<PoolPod>,
    /// Another claim that names the pod, and gets it in place of a release.
    pub(super) heir: Option<Arc<CNClaim>>,
}

pub(super) struct Serving {
    pub(super) pod: Arc<PoolPod>,
    pub(super) is_outdated: bool,
    /// Why the pods of the template that has replaced its own cannot start.
    pub(super) rollout_error: Option<String>,
}

/// With the pod that the claim is to have.
pub(super) enum Standing {
    /// This pod is the claim's.
    Holds(Arc<PoolPod>),
    /// This pod, of this Deployment if any, can become the claim's.
    MayTake(Arc<PoolPod>, Option<Origin>),
    Waits(Cause),
    /// Its binding was refused and no pod is to spare. It stays out of the line until this time.
    Rests(Timestamp),
    /// The named pod has not been seen. The claim is lost if that lasts until this time.
    Expects(Timestamp),
    Lost(Cause),
    /// The spec cannot be followed.
    Refused(Cause),
    /// It has or names one of MatrixOne's pods, and so is that operator's business.
    Foreign,
}

pub(super) enum Source {
    /// The claim still holds it.
    Held(Arc<PoolPod>),
    Draining(Workload),
    /// It is gone, idle, another's, or the very pod to move to.
    Left,
}

impl Observed {
    /// `offer` gives the pod to take, if the claim names none and holds none.
    pub(super) fn new(
        claim: Arc<CNClaim>,
        neighbours: &impl Neighbours,
        migration_delay: Duration,
        offer: impl FnOnce(&Demand) -> Option<Arc<PoolPod>>,
    ) -> Self {
        let held = held_pods(&claim, neighbours);
        let alive = |name: Option<&str>| {
            held.iter()
                .find(|pod| name == Some(pod.name()) && pod.is_alive())
        };
        let source_name = claim
            .spec
            .source_pod
            .as_ref()
            .map(|source| &*source.pod_name);
        let present = alive(claim.bound_pod()).or_else(|| alive(source_name));
        let named = neighbours.pod(&claim.spec.pod_name);
        let has_one_of_ours = !held.is_empty()
            || claim
                .bound_pod()
                .is_some_and(|pod| pod != claim.spec.pod_name);
        let standing = if held
            .iter()
            .chain(named.iter().filter(|_| !has_one_of_ours))
            .any(|pod| pod.is_matrixones())
        {
            Standing::Foreign
        } else if claim.phase() == ClaimPhase::Lost {
            let said = claim
                .ready_condition()
                .map(|said| Cause::new(&said.reason, &said.message));
            Standing::Lost(said.unwrap_or_else(|| pod_gone(&claim)))
        } else if claim.spec.pod_name.is_empty() {
            search(&claim, present.or(held.first()), neighbours, offer)
        } else {
            match (standing_with(&claim, named, neighbours), present) {
                // A move to a pod that is no good must not cost the claim the one that it has.
                (Standing::Lost(cause), Some(_)) => Standing::Waits(cause),
                (Standing::Expects(_), Some(_)) => Standing::Waits(pod_gone(&claim)),
                // Whatever is wrong with its spec, a claim must not go on counting as ready.
                (lost @ Standing::Lost(_), None) => lost,
                (standing, _) => Demand::of(&claim).map_or_else(Standing::Refused, |_| standing),
            }
        };

        let serving = match &standing {
            Standing::Holds(pod) if pod.name() == claim.spec.pod_name => Some(pod),
            Standing::Lost(_) | Standing::Foreign => None,
            _ => present,
        };
        let serving = serving.map(|pod| {
            let superseded = pod
                .origin()
                .filter(|origin| origin.is_superseded(neighbours));
            Serving {
                is_outdated: pod.is_labelled_outdated() || superseded.is_some(),
                rollout_error: superseded.and_then(|origin| origin.rollout_error(neighbours)),
                pod: pod.clone(),
            }
        });
        let held = held
            .into_iter()
            .map(|pod| Held {
                heir: heir(&pod, &claim, neighbours),
                pod,
            })
            .collect();
        Self {
            source: source(&claim, neighbours),
            claim,
            held,
            standing,
            serving,
            migration_delay,
        }
    }
}

/// The claim as the line knows it, if it is looking for a pod.
pub(super) fn waiter(claim: &CNClaim, neighbours: &impl Neighbours) -> Option<Waiter> {
    let is_looking = claim.spec.pod_name.is_empty()
        && !claim.is_terminating()
        && claim.phase() != ClaimPhase::Lost
        && held_pods(claim, neighbours).is_empty();
    Some(Waiter {
        demand: is_looking.then(|| Demand::of(claim).ok())??,
        uid: claim.uid_str().to_owned(),
        created: claim
            .metadata
            .creation_timestamp
            .as_ref()
            .map(|time| time.0),
        version: claim
            .metadata
            .resource_version
            .as_ref()
            .and_then(|it| it.parse().ok())
            .unwrap_or(0),
        owner: claim.spec.owner_name.clone(),
    })
}

/// The pod as the line knows it, if a claim that names no pod may be given it.
pub(super) fn spare(pod: &Arc<PoolPod>, neighbours: &impl Neighbours) -> Option<Spare> {
    let is_outdated = match pod.is_bindable().then(|| Keeper::of(pod, neighbours))? {
        Keeper::Newest(_) | Keeper::Other => false,
        Keeper::Older(_) => true,
        Keeper::MayDelete => return None,
    };
    neighbours
        .claims_wanting(pod.name())
        .is_empty()
        .then(|| Spare {
            pod: pod.clone(),
            is_outdated,
        })
}

pub(super) fn pod_gone(claim: &CNClaim) -> Cause {
    Cause::new(
        "PodGone",
        format!(
            "there is no pod {} with the label {}",
            claim.spec.pod_name,
            keys::PHASE
        ),
    )
}

fn held_pods(claim: &CNClaim, neighbours: &impl Neighbours) -> Vec<Arc<PoolPod>> {
    neighbours
        .pods_claimed_by(claim.name())
        .into_iter()
        .filter(|pod| pod.is_held_by(claim))
        .collect()
}

fn takeable(pod: &Arc<PoolPod>, neighbours: &impl Neighbours) -> Option<Standing> {
    match pod.is_bindable().then(|| Keeper::of(pod, neighbours))? {
        Keeper::Newest(origin) | Keeper::Older(origin) => {
            Some(Standing::MayTake(pod.clone(), Some(origin)))
        }
        Keeper::Other => Some(Standing::MayTake(pod.clone(), None)),
        Keeper::MayDelete => None,
    }
}

/// Where a claim stands that names no pod. It has one if its binding was interrupted after the first write.
fn search(
    claim: &CNClaim,
    held: Option<&Arc<PoolPod>>,
    neighbours: &impl Neighbours,
    offer: impl FnOnce(&Demand) -> Option<Arc<PoolPod>>,
) -> Standing {
    match (Demand::of(claim), held) {
        (Err(cause), _) => Standing::Refused(cause),
        (Ok(_), Some(pod)) => Standing::Holds(pod.clone()),
        (Ok(demand), None) => offer(&demand)
            .and_then(|pod| takeable(&pod, neighbours))
            .unwrap_or_else(|| Standing::Waits(no_idle_pod(&demand, neighbours))),
    }
}

fn no_idle_pod(demand: &Demand, neighbours: &impl Neighbours) -> Cause {
    let wanted = if demand.accepts_outdated {
        "ready, idle pod"
    } else {
        "ready, idle and current pod"
    };
    let error = neighbours
        .failing_pods()
        .iter()
        .find(|pod| demand.fits(pod))
        .and_then(|pod| pod.start_error());
    let error = error.map(|error| format!("; {error}")).unwrap_or_default();
    Cause::new("NoIdlePod", format!("no {wanted} matches {demand}{error}"))
}

/// Where a claim stands with the pod that it names.
fn standing_with(
    claim: &CNClaim,
    pod: Option<Arc<PoolPod>>,
    neighbours: &impl Neighbours,
) -> Standing {
    let name = &claim.spec.pod_name;
    let had_it = claim.bound_pod() == Some(name);
    let Some(pod) = pod else {
        let bound = claim
            .status
            .as_ref()
            .and_then(|status| status.binding.bound_time.as_ref());
        let since = bound
            .or(claim.metadata.creation_timestamp.as_ref())
            .filter(|_| !had_it);
        let deadline = since.and_then(|since| since.0.checked_add(GRACE).ok());
        return deadline.map_or_else(|| Standing::Lost(pod_gone(claim)), Standing::Expects);
    };
    let cause = |reason: &str, what: &str| Cause::new(reason, format!("pod {name} {what}"));
    if pod.is_terminating() {
        Standing::Lost(cause("PodGone", "was deleted"))
    } else if !pod.is_alive() {
        let why = Failure::of(&pod.view)
            .map(|failure| format!(": {}", failure.message))
            .unwrap_or_default();
        let state = match pod.view.status.phase {
            Phase::Running => "can never be ready again".to_owned(),
            phase => format!("is in phase {phase:?}"),
        };
        Standing::Lost(cause("PodEnded", &format!("{state}{why}")))
    } else if pod.is_held_by(claim) {
        Standing::Holds(pod)
    } else if let Some(holder) = pod.holder() {
        Standing::Waits(cause("PodClaimed", &format!("is held by claim {holder}")))
    } else if had_it {
        Standing::Lost(cause("PodGone", "was replaced, or relabelled as not bound"))
    } else {
        takeable(&pod, neighbours).unwrap_or_else(|| {
            Standing::Waits(cause(
                "PodUnavailable",
                "is not ready and idle, or is being replaced",
            ))
        })
    }
}

/// Naming a pod is no way round its pool's rule that it serves one claim only.
fn heir(pod: &PoolPod, holder: &CNClaim, neighbours: &impl Neighbours) -> Option<Arc<CNClaim>> {
    let is_current = !pod.is_labelled_outdated()
        && pod
            .origin()
            .is_none_or(|origin| origin.home(neighbours).is_some());
    let rivals = neighbours.claims_wanting(pod.name()).into_iter();
    rivals
        .filter(|rival| rival.uid_str() != holder.uid_str() && Demand::of(rival).is_ok())
        .min_by_key(|rival| rival.metadata.creation_timestamp.clone())
        .filter(|_| pod.is_alive() && pod.is_reusable() && is_current)
}

fn source(claim: &CNClaim, neighbours: &impl Neighbours) -> Option<Source> {
    let name = &claim.spec.source_pod.as_ref()?.pod_name;
    Some(
        match neighbours
            .pod(name)
            .filter(|pod| *name != claim.spec.pod_name && pod.is_alive())
        {
            Some(pod) if pod.is_held_by(claim) => Source::Held(pod),
            Some(pod) if pod.phase() == phase::DRAINING => {
                Source::Draining(pod.workload().unwrap_or_default())
            }
            _ => Source::Left,
        },
    )
}
