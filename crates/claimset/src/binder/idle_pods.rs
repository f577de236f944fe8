//! The pods that can be bound, and an index that keeps them in the order in which claims prefer them.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::claimset::keys;
use drover_core::meta::MetaExt;
use jiff::Timestamp;

use super::spec::ValidatedSpec;
use crate::{
    compat,
    model::{Caches, Origin, PoolPod, deployment},
};

/// A pod that can be bound now.
#[derive(Clone)]
pub(super) struct IdlePod {
    pub(super) pod: Arc<PoolPod>,
    /// The pod's Deployment, if it has one.
    pub(super) origin: Option<Origin>,
    /// Whether the pod has an older template of its Deployment.
    pub(super) is_outdated: bool,
}

impl IdlePod {
    /// Returns `None` if the pod is not ready and idle, or if its ReplicaSet may delete it at any moment.
    pub(super) fn of(pod: &Arc<PoolPod>, caches: &Caches) -> Option<Self> {
        if !pod.is_bindable() || compat::is_database_pod(pod) {
            return None;
        }
        let idle = |origin, is_outdated| {
            Some(Self {
                pod: pod.clone(),
                origin,
                is_outdated,
            })
        };
        let replica_set = match deployment::replica_set_of(caches, pod) {
            Some(replica_set) => replica_set,
            None if deployment::expects_replica_set(pod) => return None,
            None => return idle(None, false),
        };
        let Some(origin) = replica_set.origin() else {
            return idle(None, false);
        };
        let newest = deployment::newest_replica_set(caches, &**pod, &origin.deployment)?;
        if newest.uid_str() == replica_set.uid_str() {
            return idle(Some(origin), false);
        }
        // A Deployment keeps the pods of an older ReplicaSet only while its newest template has no ready pod.
        let is_kept = !replica_set.is_terminating()
            && !replica_set.is_scaling_in()
            && newest.deployment() == replica_set.deployment()
            && deployment::ready_pod_count(caches, &newest) == 0;
        if is_kept {
            idle(Some(origin), true)
        } else {
            None
        }
    }

    pub(super) fn matches(&self, spec: &ValidatedSpec) -> bool {
        spec.selects(&self.pod) && (spec.accepts_outdated || !self.is_outdated)
    }
}

/// Each pod is indexed without a `last_owner`, and again with one if it has that label.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct IndexKey {
    is_outdated: bool,
    last_owner: Option<String>,
    created: Option<Timestamp>,
    name: String,
}

#[derive(Default)]
pub(super) struct IdlePodIndex(BTreeMap<IndexKey, Arc<PoolPod>>);

impl IdlePodIndex {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn insert(&mut self, idle: &IdlePod) {
        for key in index_keys(&idle.pod, idle.is_outdated) {
            self.0.insert(key, idle.pod.clone());
        }
    }

    /// `pod` must be the version that was inserted.
    pub(super) fn remove(&mut self, pod: &PoolPod) {
        for key in index_keys(pod, false).chain(index_keys(pod, true)) {
            self.0.remove(&key);
        }
    }

    /// The best match: a current pod before an outdated one, then one that last served `owner`, then the oldest.
    pub(super) fn best(&self, spec: &ValidatedSpec, owner: Option<&str>) -> Option<&Arc<PoolPod>> {
        [false, true].into_iter().find_map(|is_outdated| {
            let mut owners = owner.into_iter().map(Some).chain([None]);
            owners.find_map(|owner| self.matching(spec, is_outdated, owner).next())
        })
    }

    /// The current pods that match, or the outdated ones if there are none.
    pub(super) fn all_matching(&self, spec: &ValidatedSpec) -> Vec<Arc<PoolPod>> {
        let current: Vec<_> = self.matching(spec, false, None).cloned().collect();
        if current.is_empty() {
            self.matching(spec, true, None).cloned().collect()
        } else {
            current
        }
    }

    /// The matching pods, oldest first. If `owner` is given, only those that last served it.
    fn matching(
        &self,
        spec: &ValidatedSpec,
        is_outdated: bool,
        owner: Option<&str>,
    ) -> impl Iterator<Item = &Arc<PoolPod>> {
        let is_accepted = !is_outdated || spec.accepts_outdated;
        let start = IndexKey {
            is_outdated,
            last_owner: owner.map(str::to_owned),
            created: None,
            name: String::new(),
        };
        self.0
            .range(start..)
            .take_while(move |(key, _)| {
                is_accepted && key.is_outdated == is_outdated && key.last_owner.as_deref() == owner
            })
            .map(|(_, pod)| pod)
            .filter(|pod| spec.selects(pod))
    }
}

fn index_keys(pod: &PoolPod, is_outdated: bool) -> impl Iterator<Item = IndexKey> {
    let created = pod.view.metadata.creation_timestamp.as_ref();
    let owners = [None]
        .into_iter()
        .chain(pod.label(keys::LAST_OWNER).map(Some));
    owners.map(move |owner| IndexKey {
        is_outdated,
        last_owner: owner.map(str::to_owned),
        created: created.map(|time| time.0),
        name: pod.name().to_owned(),
    })
}
