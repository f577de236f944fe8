//! Has Kubernetes count a set's pods again after some were released.
//!
//! A PodDisruptionBudget is recounted only when a pod changes that it selects after the change. It would go on
//! counting a released pod as healthy, and allow one eviction too many. So a pod that stays gets an annotation
//! before claims are deleted, and loses it once they have released their pods.

use std::collections::HashSet;

use drover_core::meta::MetaExt;
use drover_runtime::Write;
use serde_json::json;

use super::observe::Observed;
use crate::{api::keys, binder::FINALIZER, pod::PoolPod};

pub(super) fn writes(observed: &Observed) -> Vec<Write> {
    if observed.binder.is_none() {
        return Vec::new();
    }
    let annotate = |pod: &PoolPod, set: Option<&str>| {
        Write::patch(pod, json!({"metadata": {"annotations": {keys::RELEASING: set}}}))
    };
    let surplus = observed.surplus();
    let mut leaving = surplus.iter().copied().chain(&observed.lost);
    if !leaving.any(|member| member.claim.holds_finalizer(FINALIZER)) {
        return observed.annotated_pods.iter().map(|pod| annotate(pod, None)).collect();
    }
    let surplus: HashSet<_> = surplus.iter().map(|member| member.claim.id()).collect();
    let staying = observed.owned.iter().filter(|member| !surplus.contains(member.claim.id()));
    let mut pods = staying
        .filter_map(|member| member.pod.as_deref().filter(|pod| pod.is_held_by(&member.claim)))
        .filter(|pod| pod.origin().is_some() && pod.is_alive());
    let set = Some(observed.set.id());
    if pods.clone().any(|pod| pod.annotation(keys::RELEASING) == set) {
        return Vec::new();
    }
    pods.next().map(|pod| annotate(pod, set)).into_iter().collect()
}
