//! The pods that a CNClaim can bind, and an index that keeps them in the order in which claims prefer them.

use std::{collections::BTreeMap, iter::once, sync::Arc};

use drover_api::claimset::keys;
use drover_core::meta::MetaExt;
use jiff::Timestamp;

use super::spec::ValidatedSpec;
use crate::{
    compat,
    model::{Caches, DeploymentRevision, PoolPod, cn_pool},
};

/// A pod that can be bound now.
#[derive(Clone)]
pub(super) struct IdlePod {
    pub(super) pod: Arc<PoolPod>,
    /// The pod's Deployment, if it has one.
    pub(super) deployment: Option<DeploymentRevision>,
    pub(super) zone: Option<String>,
    pub(super) class: PodClass,
}

/// The properties by which a claim may refuse a pod that it selects. Of the classes that a claim accepts, it
/// prefers the least.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct PodClass {
    pub(super) is_on_drained_node: bool,
    /// Whether the pod has an older template of its Deployment or CNPool.
    pub(super) is_outdated: bool,
    /// This is false for a [surge pod](PoolPod::is_surge).
    pub(super) is_for_any_claim: bool,
}

/// What a claim prefers among the pods of one class.
#[derive(Clone, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Preference {
    #[default]
    None,
    Zone(String),
    /// A pod whose previous claim had this `spec.ownerName`.
    LastOwner(String),
}

impl IdlePod {
    /// Returns `None` if the pod is not ready and idle, or if it may be deleted at any moment.
    pub(super) fn of(pod: &Arc<PoolPod>, caches: &Caches) -> Option<Self> {
        if !pod.is_bindable() || compat::is_database_pod(pod) {
            return None;
        }
        let replica_set = caches.replica_set_of(pod);
        if replica_set.is_none() && pod.expects_replica_set() {
            return None;
        }
        let (pool, node) = (caches.pool_of(pod), caches.node_of(pod));
        // The garbage collector is about to delete a pod whose CNPool is gone.
        if pod.pool_revision().is_some()
            && pod.controller().is_some()
            && !pod.is_controlled_by(pool.as_deref()?)
        {
            return None;
        }
        if pool
            .as_ref()
            .is_some_and(|it| cn_pool::is_on_trial(it, pod))
        {
            return None;
        }
        let mut idle = Self {
            pod: pod.clone(),
            deployment: replica_set.as_ref().and_then(|it| it.deployment_revision()),
            zone: node.as_ref().and_then(|it| Some(it.zone()?.to_owned())),
            class: PodClass {
                is_on_drained_node: node.is_some_and(|it| it.is_draining()),
                is_outdated: pool.is_some_and(|pool| cn_pool::is_outdated(&pool, pod)),
                is_for_any_claim: !pod.is_surge(),
            },
        };
        let Some((replica_set, deployment)) = replica_set.zip(idle.deployment.as_ref()) else {
            return Some(idle);
        };
        let newest = caches.newest_replica_set(pod, &deployment.name)?;
        idle.class.is_outdated = newest.uid_str() != replica_set.uid_str();
        // A Deployment keeps the pods of an older ReplicaSet only while its newest template has no ready pod.
        let may_be_deleted = idle.class.is_outdated
            && (replica_set.is_terminating()
                || replica_set.is_scaling_in()
                || newest.deployment() != replica_set.deployment()
                || caches.ready_pod_count(&newest) > 0);
        if may_be_deleted { None } else { Some(idle) }
    }

    pub(super) fn matches(&self, spec: &ValidatedSpec) -> bool {
        spec.selects(&self.pod) && spec.accepts(self.class)
    }
}

/// Each pod is indexed once for each preference that it meets.
#[derive(Default, Eq, Ord, PartialEq, PartialOrd)]
struct IndexKey {
    preference: Preference,
    created: Option<Timestamp>,
    name: String,
}

type SortedPods = BTreeMap<IndexKey, IdlePod>;

#[derive(Default)]
pub(super) struct IdlePodIndex(BTreeMap<PodClass, SortedPods>);

impl IdlePodIndex {
    pub(super) fn is_empty(&self) -> bool {
        self.0.values().all(SortedPods::is_empty)
    }

    pub(super) fn insert(&mut self, idle: &IdlePod) {
        let entries = index_keys(idle).map(|key| (key, idle.clone()));
        self.0.entry(idle.class).or_default().extend(entries);
    }

    /// `idle` must be the version that was inserted.
    pub(super) fn remove(&mut self, idle: &IdlePod) {
        if let Some(pods) = self.0.get_mut(&idle.class) {
            index_keys(idle).for_each(|key| drop(pods.remove(&key)));
        }
    }

    /// The best match: a pod of the best class, then one that meets the earliest of `preferences`, then the oldest.
    pub(super) fn best(
        &self,
        spec: &ValidatedSpec,
        preferences: &[Preference],
    ) -> Option<&IdlePod> {
        self.accepted_by(spec).find_map(|pods| {
            let mut preferences = preferences.iter().chain([&Preference::None]);
            preferences.find_map(|it| meeting(pods, it).find(|idle| spec.selects(&idle.pod)))
        })
    }

    /// The pods that match, of the best class that has any.
    pub(super) fn all_matching(&self, spec: &ValidatedSpec) -> Vec<Arc<PoolPod>> {
        self.accepted_by(spec)
            .map(|pods| meeting(pods, &Preference::None).map(|idle| &idle.pod))
            .map(|pods| Vec::from_iter(pods.filter(|pod| spec.selects(pod)).cloned()))
            .find(|matching| !matching.is_empty())
            .unwrap_or_default()
    }

    /// The pods of each class that `spec` accepts, the best class first.
    fn accepted_by(&self, spec: &ValidatedSpec) -> impl Iterator<Item = &SortedPods> {
        let accepted = self.0.iter().filter(|(class, _)| spec.accepts(**class));
        accepted.map(|(_, pods)| pods)
    }
}

/// The pods that meet `preference`, the oldest first.
fn meeting<'a>(pods: &'a SortedPods, preference: &Preference) -> impl Iterator<Item = &'a IdlePod> {
    let start = IndexKey {
        preference: preference.clone(),
        ..IndexKey::default()
    };
    pods.range(start..)
        .take_while(move |(key, _)| key.preference == *preference)
        .map(|(_, pod)| pod)
}

fn index_keys(IdlePod { pod, zone, .. }: &IdlePod) -> impl Iterator<Item = IndexKey> {
    let created = pod.view.metadata.creation_timestamp.as_ref();
    let last_owner = pod.label(keys::LAST_OWNER_LABEL);
    once(Preference::None)
        .chain(zone.clone().map(Preference::Zone))
        .chain(last_owner.map(|owner| Preference::LastOwner(owner.to_owned())))
        .map(move |preference| IndexKey {
            preference,
            created: created.map(|time| time.0),
            name: pod.name().to_owned(),
        })
}
