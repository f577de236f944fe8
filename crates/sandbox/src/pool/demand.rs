//! Sizes the buffer of a pool that has `capacitySpec.target` by the pool's recent demand.

use drover_api::sandbox::{BatchSandbox, Capacity};
use drover_core::meta::MetaExt;
use drover_demand::{Demand, Recorder};
use drover_runtime::{Key, Manager, spec::count_i32};
use jiff::Timestamp;

use crate::caches::Caches;

/// Records the pods that sandboxes request, and the start times of the pools' pods.
pub(super) fn record(manager: &mut Manager, caches: &Caches) -> Recorder {
    let recorder = Recorder::new(manager, &caches.pools);
    let (for_requests, pools) = (recorder.clone(), caches.pools.clone());
    caches.sandboxes.on_change(move |old, new| {
        let Some(new) = new else { return };
        let old = old.filter(|old| old.uid_str() == new.uid_str() && old.pool() == new.pool());
        let added = wanted_pods(new).saturating_sub(old.map_or(0, |old| wanted_pods(old)));
        if added > 0
            && let Some(pool) = pools.get(&Key::in_namespace_of(&**new, new.pool()))
        {
            for_requests.record_request(&*pool, added);
        }
    });
    let (for_starts, pools) = (recorder.clone(), caches.pools.clone());
    caches.pool_pods.on_change(move |old, new| {
        if let Some((old, new)) = old.zip(new)
            && let Some(owner) = new.controller()
            && let Some(pool) = pools.get(&Key::in_namespace_of(&**new, &owner.name))
        {
            for_starts.record_pod_change(&*pool, &old.view, &new.view);
        }
    });
    recorder
}

fn wanted_pods(sandbox: &BatchSandbox) -> usize {
    sandbox.replicas().min(sandbox.max_pods())
}

/// `capacity` with the bounds of its buffer narrowed to the estimate, and the time at which they may fall.
pub(super) fn narrow(
    capacity: Capacity,
    demand: Option<&Demand>,
    now: Timestamp,
) -> (Capacity, Option<Timestamp>) {
    let Some((demand, target)) = demand.zip(capacity.target) else {
        return (capacity, None);
    };
    let estimate = demand.estimate(target, now);
    let within_bounds = |pods| {
        count_i32(0..pods)
            .max(capacity.buffer_min)
            .min(capacity.buffer_max)
    };
    // The upper bound is a quarter higher, so that a small change of the estimate deletes no pod.
    let spare_pods = estimate.spare_pods;
    let narrowed = Capacity {
        buffer_min: within_bounds(spare_pods),
        buffer_max: within_bounds(spare_pods + spare_pods.div_ceil(4)),
        ..capacity
    };
    (narrowed, estimate.recheck_at)
}
