//! Has Kubernetes count a set's pods again after some were released.
//!
//! A PodDisruptionBudget is recounted only when a pod changes that it selects after the change. It would go on
//! counting a released pod as healthy, and allow one eviction too many. So one pod that stays has an annotation
//! with a hash of the set's claims. It is updated only after the releases: a recount before them would set the
//! old number of healthy pods against the new `replicas`.

use drover_core::meta::MetaExt;
use drover_runtime::{Write, names};
use serde_json::json;

use super::observe::Observed;
use crate::{
    api::{CNClaim, keys},
    binder::FINALIZER,
    pod::PoolPod,
};

/// Whether `pod` is one that a budget counts among the pods of the set of `claim`.
pub(super) fn is_counted(pod: &PoolPod, claim: &CNClaim) -> bool {
    pod.is_held_by(claim) && pod.origin().is_some() && pod.is_alive()
}

pub(super) fn recount(observed: &Observed) -> Option<Write> {
    let pod = observed.counted_pod.as_deref()?;
    let awaits_release = observed.surplus_count() > 0
        || observed
            .lost
            .iter()
            .any(|member| member.claim.has_finalizer(FINALIZER));
    if awaits_release {
        return None;
    }
    // With the generation, a scale-out that is undone at once changes the hash too.
    let generation = observed
        .set
        .metadata
        .generation
        .unwrap_or_default()
        .to_string();
    let claims: String = observed
        .owned
        .iter()
        .map(|member| member.claim.uid_str())
        .collect();
    let hash = names::suffix([&*generation, &*claims]);
    (pod.annotation(keys::CLAIMS_HASH) != Some(&*hash)).then(|| {
        Write::patch(
            pod,
            json!({"metadata": {"annotations": {keys::CLAIMS_HASH: hash}}}),
        )
    })
}
