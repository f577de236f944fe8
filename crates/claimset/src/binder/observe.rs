//! A claim and where it stands with the pods, read once for a decision.

use std::sync::Arc;

use drover_core::{
    conditions::{self, Cause, READY},
    meta::MetaExt,
    pod::{Phase, PodView},
};
use drover_runtime::{names::LABEL_LIMIT, spec};
use jiff::{SignedDuration, Timestamp};
use kube::{ResourceExt, core::SelectorExt};

use super::pool_pod;
use crate::{
    CLAIM_SIZE_LIMIT,
    api::{CNClaim, ClaimPhase, keys},
};

/// How long a pod that a client has named may take to reach our cache.
const GRACE: SignedDuration = SignedDuration::from_secs(10);

pub(super) struct Observed {
    pub(super) claim: Arc<CNClaim>,
    /// Every pod whose labels say that it is this claim's.
    pub(super) held: Vec<Arc<PodView>>,
    pub(super) standing: Standing,
}

pub(super) enum Standing {
    /// This pod is the claim's.
    Holds(Arc<PodView>),
    /// This pod can become the claim's.
    MayTake(Arc<PodView>),
    Waits(Cause),
    /// The named pod has not been seen. The claim is lost if that lasts until this time.
    Expects(Timestamp),
    Lost(Cause),
    /// The spec cannot be followed.
    Refused(Cause),
    /// It names one of MatrixOne's pods, and so is that operator's business.
    Foreign,
}

impl Observed {
    /// `labelled` are the pods that name the claim, `named` is the pod that the claim names, and
    /// `free` lists the bindable pods that no claim names.
    pub(super) fn new(
        claim: Arc<CNClaim>,
        labelled: Vec<Arc<PodView>>,
        named: Option<Arc<PodView>>,
        free: impl FnOnce() -> Vec<Arc<PodView>>,
    ) -> Self {
        let held: Vec<_> = labelled.into_iter().filter(|pod| pool_pod::is_held_by(pod, &claim)).collect();
        let standing = if held.iter().chain(&named).any(|pod| pool_pod::is_matrixones(pod)) {
            Standing::Foreign
        } else {
            standing(&claim, &held, named, free).unwrap_or_else(Standing::Refused)
        };
        Self { claim, held, standing }
    }
}

fn standing(
    claim: &CNClaim,
    held: &[Arc<PodView>],
    named: Option<Arc<PodView>>,
    free: impl FnOnce() -> Vec<Arc<PodView>>,
) -> Result<Standing, Cause> {
    if claim.phase() == ClaimPhase::Lost {
        let said = claim.status.as_ref().and_then(|status| conditions::find(&status.conditions, READY));
        return Ok(Standing::Lost(
            said.map_or_else(|| pod_gone(claim), |said| Cause::new(&said.reason, &said.message)),
        ));
    }
    match (!claim.spec.pod_name.is_empty()).then(|| standing_with(claim, named)) {
        // Whatever is wrong with its spec, a claim must not go on counting as ready.
        Some(lost @ Standing::Lost(_)) => return Ok(lost),
        Some(standing) => return check(claim).map(|()| standing),
        None => check(claim)?,
    }
    // A binding that was interrupted after its first write.
    if let Some(pod) = held.first() {
        return Ok(Standing::Holds(pod.clone()));
    }

    let selector = spec::selector("spec.selector", &claim.spec.selector)?;
    let pool = &*claim.spec.pool_name;
    let fits = |pod: &Arc<PodView>| {
        selector.matches(pod.labels()) && (pool.is_empty() || pod.label(keys::POOL_NAME) == Some(pool))
    };
    let served_owner = |pod: &PodView| {
        claim.spec.owner_name.as_deref().is_some_and(|owner| pod.label(keys::LAST_OWNER) == Some(owner))
    };
    let best = free()
        .into_iter()
        .filter(fits)
        .min_by_key(|pod| (!served_owner(pod), pod.metadata.creation_timestamp.clone()));
    Ok(best.map_or_else(
        || Standing::Waits(Cause::new("NoIdlePod", "no ready pod in phase Idle matches")),
        Standing::MayTake,
    ))
}

fn check(claim: &CNClaim) -> Result<(), Cause> {
    spec::refuse_unsupported([("spec.sourcePod", claim.spec.source_pod.is_some())])?;
    spec::within("the length of metadata.name", claim.name().len(), LABEL_LIMIT)?;
    spec::within("the size of spec in bytes", spec::json_size(&claim.spec), CLAIM_SIZE_LIMIT).map(drop)
}

/// Where a claim stands with the pod that it names.
fn standing_with(claim: &CNClaim, pod: Option<Arc<PodView>>) -> Standing {
    let name = &claim.spec.pod_name;
    let had_it = claim.is_ready()
        && claim.status.as_ref().is_some_and(|status| status.binding.store.pod_name == *name);
    let Some(pod) = pod else {
        let created = claim.metadata.creation_timestamp.as_ref().filter(|_| !had_it);
        let deadline = created.and_then(|created| created.0.checked_add(GRACE).ok());
        return deadline.map_or_else(|| Standing::Lost(pod_gone(claim)), Standing::Expects);
    };
    let lost = |reason: &str, what: &str| Standing::Lost(Cause::new(reason, format!("pod {name} {what}")));
    if pod.is_terminating() {
        lost("PodGone", "was deleted")
    } else if pod.is_finished() || pod.status.phase == Phase::Unknown {
        lost("PodEnded", &format!("is in phase {:?}", pod.status.phase))
    } else if pool_pod::is_held_by(&pod, claim) {
        Standing::Holds(pod)
    } else if had_it && !pool_pod::is_held(&pod) {
        lost("PodGone", "was replaced, or relabelled as not bound")
    } else if pool_pod::is_bindable(&pod) {
        Standing::MayTake(pod)
    } else {
        let why = pod
            .label(keys::CLAIMED_BY)
            .map_or("is not idle, ready and current".into(), |holder| format!("is held by claim {holder}"));
        Standing::Waits(Cause::new("PodUnavailable", format!("pod {name} {why}")))
    }
}

pub(super) fn pod_gone(claim: &CNClaim) -> Cause {
    Cause::new("PodGone", format!("there is no pod {} with the label {}", claim.spec.pod_name, keys::PHASE))
}
