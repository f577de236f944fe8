//! Reacts to changes of CNClaims, pods, ReplicaSets, CNPools and Nodes. The handlers enqueue the claims that a change affects,
//! and update the [`Reservations`], which reserves idle pods for pending claims.

use std::sync::Arc;

use drover_api::claimset::CNPool;
use drover_core::meta::MetaExt;
use drover_runtime::{Key, Queue, drain::NodeView};
use jiff::Timestamp;

use super::reservations::Reservations;
use crate::model::{Caches, PoolPod, ReplicaSetView, cn_pool};

#[derive(Clone)]
struct Handlers {
    caches: Caches,
    reservations: Arc<Reservations>,
    work_queue: Queue,
}

pub(super) fn register(
    caches: &Caches,
    reservations: &Arc<Reservations>,
    work_queue: Queue,
    clock: impl Fn() -> Timestamp + Send + Sync + 'static,
) {
    let handlers = Handlers {
        caches: caches.clone(),
        reservations: reservations.clone(),
        work_queue,
    };
    let (for_claims, for_pods) = (reservations.clone(), handlers.clone());
    caches.claims.on_change(move |old, new| {
        let [old, new] = [old, new].map(|claim| claim.map(Arc::as_ref));
        for_claims.track_refusal(old, new, clock());
        // A pod that a claim names is not available to other claims until that claim is edited or deleted.
        for claim in old.into_iter().chain(new) {
            let key = Key::of(claim);
            for_claims.refresh(key.namespace(), Some(key.name()), &claim.spec.pod_name);
        }
    });
    caches.pods.on_change(move |old, new| {
        for_pods.pod_changed(old.map(Arc::as_ref), new.map(Arc::as_ref))
    });
    let for_pools = handlers.clone();
    caches.pools.on_change(move |old, new| {
        for_pools.pool_changed(old.map(Arc::as_ref), new.map(Arc::as_ref))
    });
    handlers.watch_nodes();
    caches.replica_sets.on_change(move |old, new| {
        if ReplicaSetView::is_revision_change(old, new) {
            for replica_set in old.into_iter().chain(new) {
                handlers.revision_changed(replica_set);
            }
        } else if let Some((old, new)) = old.zip(new)
            && old.is_scaling_in() != new.is_scaling_in()
        {
            handlers.refresh_pods(&handlers.caches.pods_of(new));
        }
    });
}

impl Handlers {
    /// Refreshes a node's idle pods when its zone changes, or when its drain begins or ends.
    fn watch_nodes(&self) {
        let Some(drains) = &self.caches.drains else {
            return;
        };
        let idle_pods_by_node = self.caches.pods.index_cluster_wide(|pod| {
            Vec::from_iter(
                pod.is_bindable()
                    .then_some(pod.view.spec.node_name.as_str().into()),
            )
        });
        let handlers = self.clone();
        drains.nodes.on_change(move |old, new| {
            let [before, after] = [old, new]
                .map(|node| node.map(|node: &Arc<NodeView>| (node.is_draining(), node.zone())));
            if let Some(node) = new.or(old).filter(|_| before != after) {
                handlers.refresh_pods(&idle_pods_by_node.get(&**node, node.name()));
            }
        });
    }

    /// Refreshes the pods of a CNPool if any of them may have become outdated or current.
    fn pool_changed(&self, old: Option<&CNPool>, new: Option<&CNPool>) {
        let [before, after] = [old, new].map(|pool| {
            let pool = pool.filter(|pool| cn_pool::is_managed(pool))?;
            Some((pool.uid_str(), cn_pool::revisions(pool)))
        });
        if let Some(pool) = new.or(old).filter(|_| before != after) {
            self.refresh_pods(&self.caches.pods_by_pool.get(pool, pool.name()));
        }
    }

    fn pod_changed(&self, old: Option<&PoolPod>, new: Option<&PoolPod>) {
        let versions = || old.into_iter().chain(new);
        versions().for_each(|pod| self.refresh_pod(pod));

        let [old_failing, new_failing] =
            [old, new].map(|pod| pod.filter(|pod| pod.start_error().is_some()));
        if let Some(pod) = old_failing.xor(new_failing) {
            self.start_error_changed(pod);
        }

        // These fields determine which ReplicaSet counts the pod in `Caches::ready_pod_count`.
        let [old_count, new_count] = [old, new].map(|pod| {
            let hash = pod?.ready_template_hash()?;
            Some((hash, pod?.former_deployment(), pod?.controller()))
        });
        if old_count != new_count {
            versions().for_each(|pod| self.ready_count_changed(pod));
        }
    }

    /// Updates the reservations for `pod`, and enqueues the claims that hold it or name it.
    fn refresh_pod(&self, pod: &PoolPod) {
        let (caches, key) = (&self.caches, Key::of(pod));
        self.reservations
            .refresh(key.namespace(), pod.claim_name(), pod.name());
        for index in [&caches.claims_by_pod, &caches.claims_by_source_pod] {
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
            self.work_queue.enqueue(Key::in_namespace_of(pod, claim));
        }
    }

    /// Enqueues the claims whose status quotes, or should quote, the reason why `pod` cannot start.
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
        if let Some(replica_set) = caches.replica_set_of(pod)
            && let Some(deployment) = replica_set.deployment()
        {
            for bound in caches.pods_by_deployment.get(pod, &deployment.name) {
                if caches.newer_replica_set(&bound).is_some() {
                    self.enqueue_claim_of(&bound);
                }
            }
        }
        self.reservations.enqueue_claims_selecting(pod);
    }

    /// Refreshes the pods of the Deployment's older templates, which can be bound only while the newest
    /// template has no ready pod.
    fn ready_count_changed(&self, pod: &PoolPod) {
        let caches = &self.caches;
        let replica_set = caches.replica_set_of(pod);
        let revision = replica_set.and_then(|it| it.deployment_revision());
        let Some(deployment) = revision.as_ref().or(pod.former_deployment()) else {
            return;
        };
        let Some(newest) = caches.newest_replica_set(pod, &deployment.name) else {
            return;
        };
        for older in caches.replica_sets_by_deployment.get(pod, &deployment.name) {
            if older.uid_str() == newest.uid_str() || older.is_scaling_in() {
                continue;
            }
            let mut pods = caches.pods_of(&older);
            // If the newest template has several ready pods, the older templates' pods have
            // normally left the reservations already. Some may remain, because a relist can report
            // several newly ready pods at once.
            if caches.ready_pod_count(&newest) > 1 {
                pods.retain(|pod| self.reservations.has_pod(pod));
            }
            self.refresh_pods(&pods);
        }
    }

    /// Refreshes every pod of the Deployment, since any of them may have become outdated or current.
    fn revision_changed(&self, changed: &ReplicaSetView) {
        let caches = &self.caches;
        self.refresh_pods(&caches.pods_of(changed));
        let Some(owner) = changed.deployment() else {
            return;
        };
        self.refresh_pods(&caches.pods_by_deployment.get(changed, &owner.name));
        for other in caches.replica_sets_by_deployment.get(changed, &owner.name) {
            if other.uid_str() != changed.uid_str() {
                self.refresh_pods(&caches.pods_of(&other));
            }
        }
    }
}
