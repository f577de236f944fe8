//! Makes Kubernetes update the status of a PodDisruptionBudget after a CNClaimSet has released pods.
//!
//! A release changes a pod's labels, so the budget stops selecting it. But Kubernetes counts a budget's pods
//! again only when a pod changes that the budget still selects. The budget would go on counting a released pod
//! as healthy, and would allow one eviction too many. One remaining pod therefore has an annotation with a hash
//! of the set's CNClaims. The annotation is updated only after the releases, because an earlier count would
//! compare the old number of healthy pods with the new `replicas`.

use drover_api::claimset::{CNClaim, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{Write, names};

use super::observe::Observed;
use crate::model::claim;

/// Updates the annotation. Returns `None` if it is up to date, or if a pod has yet to be released. The set must
/// have no surplus claims.
pub(super) fn update_annotation(observed: &Observed) -> Option<Write> {
    // With `--binder=false`, another controller manages the pods.
    observed.binder_shard.as_ref()?;
    let pod = &**observed.members.controlled_pods.values().next()?;
    let may_hold_pod = |inactive: &CNClaim| inactive.has_finalizer(claim::FINALIZER);
    if observed.inactive_claims().any(may_hold_pod) {
        return None;
    }
    // The generation makes the hash change even after a scale-out that was undone at once.
    let generation = observed.set.metadata.generation.unwrap_or_default();
    let uids = observed.members.uids_hash.to_string();
    let hash = names::suffix([&*generation.to_string(), &*uids]);
    let is_changed = pod.annotation(keys::CLAIMS_HASH_ANNOTATION) != Some(&hash);
    is_changed.then(|| Write::annotate(pod, keys::CLAIMS_HASH_ANNOTATION, Some(&hash)))
}
