//! The cache handlers, which update the [`Matcher`] and enqueue the claims that a change affects.

use std::sync::Arc;

use drover_api::claimset::CNClaim;
use drover_core::meta::MetaExt;
use drover_runtime::{Key, Queue};
use jiff::Timestamp;

use super::matcher::Matcher;
use crate::model::{Caches, PoolPod, ReplicaSetView, deployment};

#[derive(Clone)]
struct Handlers {
    caches: Caches,
    matcher: Arc<Matcher>,
    work_queue: Queue,
}

pub(super) fn register(
    caches: &Caches,
    matcher: &Arc<Matcher>,
    work_queue: Queue,
    clock: impl Fn() -> Timestamp + Send + Sync + 'static,
) {
    let handlers = Handlers {
        caches: caches.clone(),
        matcher: matcher.clone(),
        work_queue,
    };
    let (for_claims, for_pods) = (handlers.clone(), handlers.clone());
    caches.claims.on_change(move |old, new| {
        for_claims.claim_changed(old.map(Arc::as_ref), new.map(Arc::as_ref), clock())
    });
    caches.pods.on_change(move |old, new| {
        for_pods.pod_changed(old.map(Arc::as_ref), new.map(Arc::as_ref))
    });
    caches
        .replica_sets
        .on_change(move |old, new| handlers.replica_set_changed(old, new));
}

impl Handlers {
    fn claim_changed(&self, old: Option<&CNClaim>, new: Option<&CNClaim>, now: Timestamp) {
        self.matcher.track_refusal(old, new, now);
        // A pod that a claim names is not available to other claims until that claim is edited or deleted.
        for claim in old.into_iter().chain(new) {
            self.matcher.refresh(
                Key::of(claim).namespace(),
                Some(claim.name()),
                &claim.spec.pod_name,
            );
        }
    }

    fn pod_changed(&self, old: Option<&PoolPod>, new: Option<&PoolPod>) {
        let versions = || old.into_iter().chain(new);
        versions().for_each(|pod| self.refresh_pod(pod));

        if let [Some(pod), None] | [None, Some(pod)] =
            [old, new].map(|pod| pod.filter(|pod| pod.start_error().is_some()))
        {
            self.start_error_changed(pod);
        }

        // These fields determine which ReplicaSet counts the pod in `deployment::ready_pod_count`.
        let [old_count, new_count] = [old, new].map(|pod| {
            let pod = pod?;
            Some((pod.ready_template_hash()?, pod.origin(), pod.controller()))
        });
        if old_count != new_count {
            versions().for_each(|pod| self.ready_count_changed(pod));
        }
    }

    fn replica_set_changed(
        &self,
        old: Option<&Arc<ReplicaSetView>>,
        new: Option<&Arc<ReplicaSetView>>,
    ) {
        if ReplicaSetView::is_revision_change(old, new) {
            for replica_set in old.into_iter().chain(new) {
                self.revision_changed(replica_set);
            }
        } else if let Some((old, new)) = old.zip(new)
            && old.is_scaling_in() != new.is_scaling_in()
        {
            self.refresh_pods(&self.pods_of(new));
        }
    }

    /// Updates the matcher for `pod`, and enqueues the claims that hold it or name it.
    fn refresh_pod(&self, pod: &PoolPod) {
        self.matcher
            .refresh(Key::of(pod).namespace(), pod.claim_name(), pod.name());
        for index in [
            &self.caches.claims_by_pod,
            &self.caches.claims_by_source_pod,
        ] {
            for claim in index.get(pod, pod.name()) {
                self.work_queue.enqueue(Key::of(&*claim));
            }
        }
        self.enqueue_claim_of(pod);
    }

    fn refresh_pods(&self, pods: &[Arc<PoolPod>]) {
        pods.iter().for_each(|pod| self.refresh_pod(pod));
    }

    fn enqueue_claim_of(&self, pod: &PoolPod) {
        if let Some(claim) = pod.claim_name() {
            self.work_queue.enqueue(Key::beside(pod, claim));
        }
    }

    fn pods_of(&self, replica_set: &ReplicaSetView) -> Vec<Arc<PoolPod>> {
        self.caches
            .pods_by_controller
            .get(replica_set, replica_set.uid_str())
    }

    /// Enqueues the claims whose status quotes, or should quote, the start error of `pod`.
    ///
    /// A status quotes only the first failing pod. A change in the error's text enqueues nothing, so that a
    /// crash loop does not rewrite the status of every pending claim.
    fn start_error_changed(&self, pod: &PoolPod) {
        let caches = &self.caches;
        let is_quoted_instead = |other: &Arc<PoolPod>| {
            other.name() < pod.name()
                && other.controller().is_some()
                && other.controller() == pod.controller()
        };
        if caches.failing_pods.all(pod).iter().any(is_quoted_instead) {
            return;
        }
        if let Some(replica_set) = deployment::replica_set_of(caches, pod)
            && let Some(owner) = replica_set.deployment()
        {
            for bound in caches.pods_by_origin.get(pod, &owner.name) {
                if deployment::has_newer_template(caches, &bound) {
                    self.enqueue_claim_of(&bound);
                }
            }
        }
        for claim in self.matcher.claims_selecting(pod) {
            self.work_queue.enqueue(claim);
        }
    }

    /// Refreshes the pods of older templates, which can be bound only while the newest has no ready pod.
    fn ready_count_changed(&self, pod: &PoolPod) {
        let caches = &self.caches;
        let origin = deployment::replica_set_of(caches, pod).and_then(|it| it.origin());
        let Some(origin) = origin.as_ref().or(pod.origin()) else {
            return;
        };
        let Some(newest) = deployment::newest_replica_set(caches, pod, &origin.deployment) else {
            return;
        };
        let replica_sets = caches
            .replica_sets_by_deployment
            .get(pod, &origin.deployment);
        for older in replica_sets {
            if older.uid_str() == newest.uid_str() || older.is_scaling_in() {
                continue;
            }
            let mut pods = self.pods_of(&older);
            // With several ready pods, the older ones have normally left the matcher already. After a relist
            // they may not have, because a relist can report several newly ready pods at once.
            if deployment::ready_pod_count(caches, &newest) > 1 {
                pods.retain(|pod| self.matcher.has_pod(pod));
            }
            self.refresh_pods(&pods);
        }
    }

    /// Refreshes every pod of the Deployment, since any of them may have become outdated or current.
    fn revision_changed(&self, replica_set: &ReplicaSetView) {
        self.refresh_pods(&self.pods_of(replica_set));
        let Some(owner) = replica_set.deployment() else {
            return;
        };
        self.refresh_pods(&self.caches.pods_by_origin.get(replica_set, &owner.name));
        let siblings = self
            .caches
            .replica_sets_by_deployment
            .get(replica_set, &owner.name);
        for sibling in siblings {
            if sibling.uid_str() != replica_set.uid_str() {
                self.refresh_pods(&self.pods_of(&sibling));
            }
        }
    }
}
