//! Keeps the [`Demand`] of each pool in memory. Only cache handlers change it, and `observe` reads it.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use drover_api::{
    claimset::CNPool,
    demand::{DemandStatus, WaitTarget},
    sandbox::Pool,
};
use drover_core::{
    conditions::{self, READY},
    meta::MetaExt,
    pod::PodView,
};
use drover_runtime::{Cache, Manager, View};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::Demand;

/// A kind of pool that can be sized by a waiting time.
pub trait SizedPool: View {
    /// The target in the spec.
    fn target(&self) -> Option<WaitTarget>;
    /// The summary in the status.
    fn stored_demand(&self) -> Option<&DemandStatus>;
}

impl SizedPool for Pool {
    fn target(&self) -> Option<WaitTarget> {
        self.spec.capacity_spec.target
    }

    fn stored_demand(&self) -> Option<&DemandStatus> {
        self.status.as_ref()?.demand.as_ref()
    }
}

impl SizedPool for CNPool {
    fn target(&self) -> Option<WaitTarget> {
        self.spec.strategy.scale_strategy.target
    }

    fn stored_demand(&self) -> Option<&DemandStatus> {
        self.status.as_ref()?.demand.as_ref()
    }
}

/// The demand of each pool that has a target.
#[derive(Clone)]
pub struct Recorder(Arc<Shared>);

struct Shared {
    /// By the UID of the pool.
    pools: Mutex<HashMap<String, Demand>>,
    /// The objects of a cache's first list are not new requests, so recording starts after it.
    is_started: AtomicBool,
    clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
}

impl Recorder {
    /// Records from the time at which the caches of `manager` have synced.
    pub fn new<P: SizedPool>(manager: &mut Manager, pools: &Cache<P>) -> Self {
        let shared = Arc::new(Shared {
            pools: Mutex::default(),
            is_started: AtomicBool::new(false),
            clock: Box::new(manager.clock()),
        });
        let (to_start, to_clean) = (shared.clone(), shared.clone());
        manager.before_reconciling(async move {
            to_start.is_started.store(true, Ordering::Relaxed);
            Ok(())
        });
        pools.on_change(move |old, new| {
            if let Some(old) = old
                && new.is_none_or(|new| new.uid_str() != old.uid_str() || new.target().is_none())
            {
                to_clean.pools.lock().remove(old.uid_str());
            }
        });
        Self(shared)
    }

    /// Records a request for `pods` pods of `pool`.
    pub fn record_request(&self, pool: &impl SizedPool, pods: usize) {
        let now = (self.0.clock)();
        self.update(pool, |demand, target| {
            demand.record_request(target, pods, now)
        });
    }

    /// Records the start time of a pod of `pool`, if the pod has become ready for the first time.
    pub fn record_pod_change(&self, pool: &impl SizedPool, old: &PodView, new: &PodView) {
        if let Some(seconds) = start_seconds(old, new) {
            self.update(pool, |demand, _| demand.record_start(seconds));
        }
    }

    /// The demand of `pool`, or `None` if it has no target.
    pub fn demand(&self, pool: &impl SizedPool) -> Option<Demand> {
        pool.target()?;
        let recorded = self.0.pools.lock().get(pool.uid_str()).cloned();
        Some(recorded.unwrap_or_else(|| stored(pool)))
    }

    fn update(&self, pool: &impl SizedPool, update: impl FnOnce(&mut Demand, WaitTarget)) {
        if let Some(target) = pool.target()
            && self.0.is_started.load(Ordering::Relaxed)
        {
            let mut pools = self.0.pools.lock();
            let entry = pools.entry(pool.uid_str().to_owned());
            update(entry.or_insert_with(|| stored(pool)), target);
        }
    }
}

fn stored(pool: &impl SizedPool) -> Demand {
    pool.stored_demand()
        .map(Demand::from_status)
        .unwrap_or_default()
}

/// The time from a pod's creation until it was ready, if the change from `old` to `new` made it ready for the first
/// time. Both times are whole seconds, so one second is added.
fn start_seconds(old: &PodView, new: &PodView) -> Option<i32> {
    let unready_since = conditions::find(&old.status.conditions, READY)
        .and_then(|ready| ready.last_transition_time.as_ref());
    let containers = old.status.container_statuses.iter();
    let started_at = containers.filter_map(|it| it.state.started_at()).max();
    // A pod that has never been ready has been unready since before its containers started.
    let was_ready_before = unready_since.zip(started_at).is_some_and(|(a, b)| a > b);
    if old.is_ready() || was_ready_before || new.restarts() > 0 {
        return None;
    }
    let created = new.metadata.creation_timestamp.as_ref()?;
    let seconds = new.ready_since()?.0.duration_since(created.0).as_secs();
    (seconds + 1).try_into().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_first_readiness_of_a_pod_is_a_start() {
        let pod = |ready: &str, since: u8| {
            let time = |second| format!("2026-01-01T00:00:{second:02}Z");
            let status = json!({
                "conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": time(since)}],
                "containerStatuses": [{"state": {"running": {"startedAt": time(3)}}}],
            });
            let pod = json!({"metadata": {"creationTimestamp": time(0)}, "status": status});
            serde_json::from_value(pod).unwrap()
        };
        assert_eq!(start_seconds(&pod("False", 1), &pod("True", 7)), Some(8));
        assert_eq!(start_seconds(&pod("False", 1), &pod("False", 1)), None);
        assert_eq!(start_seconds(&pod("True", 2), &pod("True", 2)), None);
        assert_eq!(start_seconds(&pod("False", 40), &pod("True", 50)), None);
    }
}
