//! Makes Kubernetes recount a set's PodDisruptionBudget after some of the set's pods were released.
//!
//! Kubernetes recounts a budget only when a pod changes that the budget still selects. The budget would go on
//! counting a released pod as healthy, and would allow one eviction too many. One remaining pod therefore has
//! an annotation with a hash of the set's claims. The annotation is updated only after the releases, because
//! an earlier recount would compare the old number of healthy pods with the new `replicas`.

use drover_api::claimset::{CNClaim, keys};
use drover_core::meta::MetaExt;
use drover_runtime::names;

use super::observe::Observed;
use crate::model::{PoolPod, claim};

/// The pod to annotate, and the new value of its annotation [`keys::CLAIMS_HASH`].
pub(super) struct Recount<'a> {
    pub(super) pod: &'a PoolPod,
    pub(super) hash: String,
}

/// Returns `None` if no recount is needed yet. The set must have no surplus claims.
pub(super) fn recount(observed: &Observed) -> Option<Recount<'_>> {
    let pod = observed.budgeted_pod.as_deref()?;
    let may_hold_pod = |inactive: &CNClaim| inactive.has_finalizer(claim::FINALIZER);
    if observed.inactive_claims().any(may_hold_pod) {
        return None;
    }
    // The generation makes the hash change even after a scale-out that was undone at once.
    let generation = observed.set.metadata.generation.unwrap_or_default();
    let uids: String = observed.active_claims().map(MetaExt::uid_str).collect();
    let hash = names::suffix([&*generation.to_string(), &*uids]);
    (pod.annotation(keys::CLAIMS_HASH) != Some(&*hash)).then_some(Recount { pod, hash })
}
