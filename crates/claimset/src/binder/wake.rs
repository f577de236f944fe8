//! Which claims a change concerns. [`Offers`] wakes a claim that waits when it has a pod for it.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::{Index, Key, Queue};

use super::offers::Offers;
use crate::{
    api::CNClaim,
    caches::{Caches, Neighbours},
    deployment::{self, ReplicaSetView},
    pod::PoolPod,
};

#[derive(Clone)]
struct Waker {
    caches: Caches,
    offers: Arc<Offers>,
    claims_by_source: Index<CNClaim>,
    pods_by_deployment: Index<PoolPod>,
}

pub(super) fn register(queue: &Queue<CNClaim>, caches: &Caches, offers: Arc<Offers>) {
    offers.report_to(queue.clone());
    let waker = Waker {
        claims_by_source: caches
            .claims
            .index(|claim| Some(&claim.spec.source_pod.as_ref()?.pod_name)),
        pods_by_deployment: caches.pods.index(|pod| Some(&pod.origin()?.deployment)),
        caches: caches.clone(),
        offers,
    };
    let for_readiness = waker.clone();
    let [for_claims, for_pods, for_errors, for_sets] =
        [waker.clone(), waker.clone(), waker.clone(), waker];
    queue
        .wake_on(&caches.claims, move |claim| for_claims.claim_changed(claim))
        .wake_on(&caches.pods, move |pod| for_pods.pod_changed(pod))
        .wake_on_difference(&caches.pods, move |old, new| {
            match [old, new].map(|pod| pod.filter(|pod| pod.start_error().is_some())) {
                [Some(pod), None] | [None, Some(pod)] => for_errors.start_error_changed(pod),
                _ => Vec::new(),
            }
        })
        .wake_on_difference(&caches.pods, move |old, new| {
            match [old, new].map(|pod| pod.filter(|pod| pod.ready_template_hash().is_some())) {
                [Some(pod), None] | [None, Some(pod)] => for_readiness.readiness_changed(pod),
                _ => Vec::new(),
            }
        })
        .wake_on_difference(&caches.replica_sets, move |old, new| match (old, new) {
            _ if ReplicaSetView::differs(old, new) => old
                .into_iter()
                .chain(new)
                .flat_map(|set| for_sets.replica_set_changed(set))
                .collect(),
            (Some(old), Some(new)) if old.is_scaling_in() != new.is_scaling_in() => {
                let pods = for_sets
                    .caches
                    .pods_by_controller
                    .get(&**new, new.uid_str());
                pods.iter()
                    .flat_map(|pod| for_sets.pod_changed(pod))
                    .collect()
            }
            _ => Vec::new(),
        });
}

impl Waker {
    /// A pod that a claim names is barred to the others until that claim changes its mind or goes.
    fn claim_changed(&self, claim: &CNClaim) -> Vec<Key> {
        self.offers.review(
            Key::of(claim).namespace(),
            &[claim.name()],
            &[&claim.spec.pod_name],
        );
        Vec::new()
    }

    fn pod_changed(&self, pod: &PoolPod) -> Vec<Key> {
        self.offers.review(
            Key::of(pod).namespace(),
            pod.holder().as_slice(),
            &[pod.name()],
        );
        let naming = [&self.caches.claims_by_pod, &self.claims_by_source]
            .map(|index| index.get(pod, pod.name()));
        let holder = pod.holder().map(|name| Key::beside(pod, name));
        naming
            .iter()
            .flatten()
            .map(|claim| Key::of(&**claim))
            .chain(holder)
            .collect()
    }

    /// The claims whose status names, or is to name, the start error of `pod`. A status names the first failing
    /// pod only, and its wording is not followed, so that a crash loop does not rewrite every waiting claim.
    fn start_error_changed(&self, pod: &PoolPod) -> Vec<Key> {
        let neighbours = self.caches.beside(pod);
        let is_named_instead = |other: &Arc<PoolPod>| {
            other.name() < pod.name()
                && other.controller().is_some()
                && other.controller() == pod.controller()
        };
        if neighbours.failing_pods().iter().any(is_named_instead) {
            return Vec::new();
        }
        let set = deployment::replica_set_of(pod, &neighbours);
        let deployment = set.as_ref().and_then(|set| set.deployment());
        let taken = deployment
            .map(|it| self.pods_by_deployment.get(pod, &it.name))
            .unwrap_or_default();
        let outdated = taken
            .iter()
            .filter(|pod| pod.origin().is_some_and(|it| it.is_superseded(&neighbours)));
        let holders = outdated.filter_map(|pod| Some(Key::beside(&**pod, pod.holder()?)));
        holders.chain(self.offers.waiting_for(pod)).collect()
    }

    /// A template's first ready pod bars the spares of older ones, and the loss of its last offers them again.
    fn readiness_changed(&self, pod: &PoolPod) -> Vec<Key> {
        let neighbours = self.caches.beside(pod);
        let set = deployment::replica_set_of(pod, &neighbours);
        let name = set.as_ref().and_then(|set| Some(&*set.deployment()?.name));
        let Some(name) = name.or(pod.origin().map(|origin| &*origin.deployment)) else {
            return Vec::new();
        };
        let Some(newest) = deployment::newest(name, &neighbours) else {
            return Vec::new();
        };
        let mut older = neighbours.replica_sets_of(name);
        older.retain(|set| set.uid_str() != newest.uid_str() && !set.is_scaling_in());
        // If several turn ready at once, each old spare is still checked before its binding.
        if older.is_empty() || newest.ready_pod_count(&neighbours) > 1 {
            return Vec::new();
        }
        let spares = older
            .iter()
            .flat_map(|set| self.caches.pods_by_controller.get(pod, set.uid_str()));
        spares.flat_map(|spare| self.pod_changed(&spare)).collect()
    }

    /// Any pod of its Deployment may have become outdated, or current again.
    fn replica_set_changed(&self, set: &ReplicaSetView) -> Vec<Key> {
        let mut pods = self.caches.pods_by_controller.get(set, set.uid_str());
        if let Some(deployment) = set.deployment() {
            pods.extend(self.pods_by_deployment.get(set, &deployment.name));
            let siblings = self
                .caches
                .replica_sets_by_deployment
                .get(set, &deployment.name);
            for sibling in siblings
                .iter()
                .filter(|sibling| sibling.uid_str() != set.uid_str())
            {
                pods.extend(self.caches.pods_by_controller.get(set, sibling.uid_str()));
            }
        }
        pods.iter().flat_map(|pod| self.pod_changed(pod)).collect()
    }
}
