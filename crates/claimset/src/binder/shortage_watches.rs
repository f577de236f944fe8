//! Enqueues the CNClaims that wait for a pod when their [`Shortage`](super::shortage::Shortage) may have changed.
//!
//! A pool can have thousands of waiting claims, so a change that leaves the reason as it is enqueues none.

use std::sync::Arc;

use drover_api::claimset::{CNPool, keys::POOL_NAME_LABEL};
use drover_core::meta::MetaExt;
use drover_runtime::{Cache, Index, Key, Queue, View};
use kube::ResourceExt;

use super::shortage::pool_problems;
use crate::model::{Caches, MislabelledPod, ReplicaSetView, cn_pool};

pub(super) fn register(
    caches: &Caches,
    mislabelled: &Cache<MislabelledPod>,
    mislabelled_by_pool: Index<MislabelledPod>,
    work_queue: Queue,
) {
    let waiting_claims = caches.waiting_claims.clone();
    let enqueue: Enqueue = Arc::new(move |namespace, pool| {
        for claim in waiting_claims.get_in(namespace, pool) {
            work_queue.enqueue(Key::of(&*claim));
        }
    });
    on_first_of_pool(&caches.pods, caches.pods_by_pool.clone(), &enqueue);
    on_first_of_pool(mislabelled, mislabelled_by_pool, &enqueue);

    let for_replica_sets = enqueue.clone();
    caches.replica_sets.on_change(move |old, new| {
        if ReplicaSetView::is_revision_change(old, new) {
            for replica_set in old.into_iter().chain(new) {
                let deployment = replica_set.deployment().map(|owner| &*owner.name);
                for pool in replica_set
                    .label(POOL_NAME_LABEL)
                    .into_iter()
                    .chain(deployment)
                {
                    for_replica_sets(Key::of(&**replica_set).namespace(), pool);
                }
            }
        }
    });
    caches.pools.on_change(move |old, new| {
        let reported = |pool: &Arc<CNPool>| {
            let problems = pool_problems(pool).map(|it| it.map(|it| it.reason.clone()));
            let revisions = cn_pool::revisions(pool).map(|it| it.map(str::to_owned));
            (pool.uid(), pool.metadata.generation, revisions, problems)
        };
        if let Some(pool) = new.or(old)
            && old.map(reported) != new.map(reported)
        {
            // A claim that names no pool may count for this one.
            for name in [pool.name(), ""] {
                enqueue(Key::of(&**pool).namespace(), name);
            }
        }
    });
}

/// Enqueues the claims that wait in a namespace for the pool of a name.
type Enqueue = Arc<dyn Fn(&str, &str) + Send + Sync>;

/// Calls `enqueue` when a pool gets its first pod or loses its last.
fn on_first_of_pool<V: View>(pods: &Cache<V>, by_pool: Index<V>, enqueue: &Enqueue) {
    let enqueue = enqueue.clone();
    pods.on_change(move |old, new| {
        let [old_pool, new_pool] = [old, new].map(|pod| pod?.label(POOL_NAME_LABEL));
        let Some(pod) = new.or(old).filter(|_| old_pool != new_pool) else {
            return;
        };
        for pool in old_pool.into_iter().chain(new_pool) {
            // A list can add several pods before any handler runs. The first by name then stands for them all.
            let first = by_pool.first(&**pod, pool);
            if first.is_none_or(|first| first.name() == pod.name()) {
                enqueue(Key::of(&**pod).namespace(), pool);
            }
        }
    });
}
