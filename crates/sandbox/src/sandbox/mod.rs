//! The controller for BatchSandbox.

mod assign;
mod blueprint;
mod completion;
mod decide;
mod executors;
mod field_checks;
mod holdings;
mod image_pulls;
mod losses;
mod metadata;
mod observe;
mod ownership;
mod pause;
mod problems;
mod restarts;
mod source;
mod status;
mod task_outcomes;
mod tasks;
#[cfg(test)]
mod tests;
mod waiting;

use std::sync::Arc;

use drover_core::{conditions, meta::MetaExt, pod::PodView};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan, Queue, Watch};
use executors::{Executors, protection};
use holdings::PoolSight;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use observe::{Observed, Surroundings};
pub(crate) use pause::depends_on;
pub(crate) use source::{Source, SourcePod};
use waiting::Supply;

use crate::{
    Caches, Options,
    api::{ANY_POOL, BatchSandbox, BatchSandboxStatus, NAME_LABEL, Pool},
    options::SnapshotOptions,
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches, options: &Options) -> Sandboxes {
    let own_pods = manager.watch::<PodView>(Watch::labelled(NAME_LABEL));
    let profiles = options.profiles_namespace.as_deref().map(|namespace| {
        let cache = manager.watch(Watch::named(assign::CONFIG_MAP).in_namespace(Some(namespace)));
        (cache, Key::new(namespace, assign::CONFIG_MAP))
    });
    let executors = Executors::new(manager.fence(), caches.keys.clone());
    let sandboxes = Sandboxes {
        caches: caches.clone(),
        own_pods: own_pods.index_by_controller(),
        orphans: own_pods.index(orphan_of),
        all_pools: caches.pools.index_by_namespace(),
        profiles: profiles.clone(),
        executors: executors.clone(),
        options: Arc::new(options.snapshots.clone()),
    };
    let queue = manager.control(&caches.sandboxes, sandboxes.clone());
    queue
        .wake_controller_of(&own_pods)
        .wake_on(&caches.snapshots, |snapshot| {
            snapshot
                .name()
                .strip_suffix("-pause")
                .map(|sandbox| Key::beside(snapshot, sandbox))
                .into_iter()
                .collect()
        });
    queue.wake_on(&own_pods, |pod| {
        orphan_of(pod)
            .map(|sandbox| Key::beside(pod, sandbox))
            .into_iter()
            .collect()
    });
    queue.hurry_controller_of(&own_pods, PodView::is_serving);
    wake_on_pools(&queue, caches);
    if let Some((profiles, _)) = profiles {
        let sandboxes = caches.sandboxes.clone();
        queue.wake_on(&profiles, move |_| {
            sandboxes.scan(|sandbox| sandbox.pool() == ANY_POOL)
        });
    }
    caches.keys.wake_all_on_change(&queue, &caches.sandboxes);
    executors.report_to(queue);
    sandboxes
}

fn orphan_of(pod: &PodView) -> Option<&str> {
    pod.label(NAME_LABEL).filter(|_| pod.controller().is_none())
}

/// A pool has thousands of sandboxes, and each grant changes it, so only those that it concerns are woken.
fn wake_on_pools(queue: &Queue<BatchSandbox>, caches: &Caches) {
    let Caches {
        by_pool,
        ledgers,
        pools,
        ..
    } = caches.clone();
    queue.wake_on_difference(&caches.pools, move |old, new| {
        let Some(pool) = new.or(old) else {
            return Vec::new();
        };
        let mut sandboxes = by_pool.get(&**pool, ANY_POOL);
        let [before, after] = [old, new].map(|pool| Supply::of(pool.map(Arc::as_ref)));
        if before != after {
            let all = before == Supply::Missing || after == Supply::Missing;
            sandboxes.extend(
                by_pool
                    .get(&**pool, pool.name())
                    .into_iter()
                    .filter(|sandbox| all || waiting::may_wait(sandbox)),
            );
        }
        let [before, after] =
            [old, new].map(|pool| pool.map(|pool| ledgers.of(pool)).unwrap_or_default());
        let (before, after) = (&before.entries.grants, &after.entries.grants);
        let changed = after
            .iter()
            .chain(before)
            .filter(|(uid, _)| before.get(*uid) != after.get(*uid));
        let holders = changed.map(|(_, grant)| Key::beside(&**pool, &grant.name));
        sandboxes
            .iter()
            .map(|sandbox| Key::of(&**sandbox))
            .chain(holders)
            .collect()
    });
    let ledgers = caches.ledgers.clone();
    queue.wake_on(&caches.pool_pods, move |pod| {
        let pool = pod
            .controller()
            .and_then(|pool| pools.get(&Key::beside(pod, &pool.name)));
        let ledger = pool.map(|pool| ledgers.of(&pool)).unwrap_or_default();
        ledger
            .holder_of(pod)
            .map(|holder| Key::beside(pod, &holder.name))
            .into_iter()
            .collect()
    });
}

#[derive(Clone)]
pub(crate) struct Sandboxes {
    caches: Caches,
    own_pods: Index<PodView>,
    /// The pods without a controller, by the sandbox that their label names.
    orphans: Index<PodView>,
    all_pools: Index<Pool>,
    profiles: Option<(Cache<ConfigMap>, Key)>,
    executors: Executors,
    options: Arc<SnapshotOptions>,
}

impl Sandboxes {
    /// What a snapshot of the sandbox at `key` may be made of.
    pub(crate) fn source(&self, key: &Key) -> Option<Source> {
        Some(Source::of(&self.observe(self.caches.sandboxes.get(key)?)))
    }
}

impl Controller for Sandboxes {
    type Object = BatchSandbox;
    type Observed = Observed;
    const NAME: &'static str = "batchsandbox";

    fn observe(&self, sandbox: Arc<BatchSandbox>) -> Observed {
        let this = &*sandbox;
        // Before the pods: a grant leaves the ledger only once its pod is marked.
        let pool = self.caches.pools.get(&Key::beside(this, this.pool()));
        let surroundings = Surroundings {
            pool: PoolSight {
                ledger: pool
                    .as_ref()
                    .map(|pool| self.caches.ledgers.of(pool))
                    .unwrap_or_default(),
                pool,
                marked: self.caches.by_holder.get(this, this.uid_str()),
                find_pod: &|name| self.caches.pool_pods.get(&Key::beside(this, name)),
                find_pool: &|name| {
                    let pool = self.caches.pools.get(&Key::beside(this, name))?;
                    Some((pool.clone(), self.caches.ledgers.of(&pool)))
                },
            },
            orphans: self.orphans.get(this, this.name()),
            own_pods: self.own_pods.get(this, this.uid_str()),
            candidates: if this.pool() == ANY_POOL {
                self.all_pools.all(this)
            } else {
                Vec::new()
            },
            profiles: self
                .profiles
                .as_ref()
                .and_then(|(cache, key)| cache.get(key)),
            snapshot: self
                .caches
                .snapshots
                .get(&Key::beside(this, &pause::snapshot_name(this))),
            options: &self.options,
            reports: self.executors.reports(&Key::of(this)),
            executor_access: self.executors.access(&Key::of(this)),
            keys: self.caches.keys.get(),
        };
        Observed::new(sandbox.clone(), surroundings)
    }

    fn direct(&self, observed: &Observed) {
        self.executors
            .direct(Key::of(&*observed.sandbox), tasks::errands(observed));
        self.executors
            .check(Key::of(&*observed.sandbox), protection::targets(observed));
    }

    fn forget(&self, key: &Key) {
        self.executors.direct(key.clone(), Vec::new());
        self.executors.check(key.clone(), Vec::new());
    }

    fn decide(observed: &Observed, now: Timestamp) -> Plan {
        decide::plan(observed, now)
    }

    fn status(
        observed: &Observed,
        failures: &[Failure],
        now: Timestamp,
    ) -> Option<BatchSandboxStatus> {
        status::status(observed, failures, now)
    }

    fn is_milestone(old: &BatchSandboxStatus, new: &BatchSandboxStatus) -> bool {
        old.phase != new.phase || !conditions::same_verdicts(&old.conditions, &new.conditions)
    }
}
