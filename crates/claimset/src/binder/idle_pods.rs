//! The pods that a CNClaim can bind, and an index that keeps them in the order in which claims prefer them.

use std::{collections::BTreeMap, iter::once, sync::Arc};

use drover_api::claimset::keys;
use drover_core::meta::MetaExt;
use jiff::Timestamp;

use super::spec::ValidatedSpec;
use crate::{
    compat,
    model::{Caches, DeploymentRevision, PoolPod},
};

/// A pod that can be bound now.
#[derive(Clone)]
pub(super) struct IdlePod {
    pub(super) pod: Arc<PoolPod>,
    /// The pod's Deployment, if it has one.
    pub(super) deployment: Option<DeploymentRevision>,
    /// Whether the pod has an older template of its Deployment.
    pub(super) is_outdated: bool,
}

impl IdlePod {
    /// Returns `None` if the pod is not ready and idle, or if its ReplicaSet may delete it at any moment.
    pub(super) fn of(pod: &Arc<PoolPod>, caches: &Caches) -> Option<Self> {
        if !pod.is_bindable() || compat::is_database_pod(pod) {
            return None;
        }
        let replica_set = caches.replica_set_of(pod);
        if replica_set.is_none() && pod.expects_replica_set() {
            return None;
        }
        let mut idle = Self {
            pod: pod.clone(),
            deployment: replica_set.as_ref().and_then(|it| it.deployment_revision()),
            is_outdated: false,
        };
        let Some((replica_set, deployment)) = replica_set.zip(idle.deployment.as_ref()) else {
            return Some(idle);
        };
        let newest = caches.newest_replica_set(pod, &deployment.name)?;
        idle.is_outdated = newest.uid_str() != replica_set.uid_str();
        // A Deployment keeps the pods of an older ReplicaSet only while its newest template has no ready pod.
        let may_be_deleted = idle.is_outdated
            && (replica_set.is_terminating()
                || replica_set.is_scaling_in()
                || newest.deployment() != replica_set.deployment()
                || caches.ready_pod_count(&newest) > 0);
        if may_be_deleted { None } else { Some(idle) }
    }

    pub(super) fn matches(&self, spec: &ValidatedSpec) -> bool {
        spec.selects(&self.pod) && (spec.accepts_outdated || !self.is_outdated)
    }
}

/// `last_owner` is the `spec.ownerName` of the pod's previous claim. Each pod is indexed once with
/// `last_owner` unset, and a second time with it set if the pod has had an owner.
#[derive(Default, Eq, Ord, PartialEq, PartialOrd)]
struct IndexKey {
    last_owner: Option<String>,
    created: Option<Timestamp>,
    name: String,
}

type SortedPods = BTreeMap<IndexKey, Arc<PoolPod>>;

#[derive(Default)]
pub(super) struct IdlePodIndex {
    current: SortedPods,
    outdated: SortedPods,
}

impl IdlePodIndex {
    pub(super) fn is_empty(&self) -> bool {
        self.current.is_empty() && self.outdated.is_empty()
    }

    pub(super) fn insert(&mut self, idle: &IdlePod) {
        let entries = index_keys(&idle.pod).map(|key| (key, idle.pod.clone()));
        if idle.is_outdated {
            self.outdated.extend(entries);
        } else {
            self.current.extend(entries);
        }
    }

    /// `pod` must be the version that was inserted.
    pub(super) fn remove(&mut self, pod: &PoolPod) {
        for key in index_keys(pod) {
            self.current.remove(&key);
            self.outdated.remove(&key);
        }
    }

    /// The best match: a current pod before an outdated one, then one that last served `owner`, then the
    /// oldest.
    pub(super) fn best(&self, spec: &ValidatedSpec, owner: Option<&str>) -> Option<&Arc<PoolPod>> {
        self.accepted_by(spec).find_map(|pods| {
            let mut owners = owner.into_iter().map(Some).chain([None]);
            owners.find_map(|owner| last_used_by(pods, owner).find(|pod| spec.selects(pod)))
        })
    }

    /// The current pods that match, or the outdated ones if there are none.
    pub(super) fn all_matching(&self, spec: &ValidatedSpec) -> Vec<Arc<PoolPod>> {
        self.accepted_by(spec)
            .map(|pods| last_used_by(pods, None).filter(|pod| spec.selects(pod)))
            .map(|matching| Vec::from_iter(matching.cloned()))
            .find(|matching| !matching.is_empty())
            .unwrap_or_default()
    }

    /// The current pods, and then the outdated ones if `spec` accepts those.
    fn accepted_by(&self, spec: &ValidatedSpec) -> impl Iterator<Item = &SortedPods> {
        let outdated = spec.accepts_outdated.then_some(&self.outdated);
        once(&self.current).chain(outdated)
    }
}

/// The pods that last served `owner`, or all pods if that is `None`. The oldest comes first.
fn last_used_by<'a>(
    pods: &'a SortedPods,
    owner: Option<&str>,
) -> impl Iterator<Item = &'a Arc<PoolPod>> {
    let start = IndexKey {
        last_owner: owner.map(str::to_owned),
        ..IndexKey::default()
    };
    pods.range(start..)
        .take_while(move |(key, _)| key.last_owner.as_deref() == owner)
        .map(|(_, pod)| pod)
}

fn index_keys(pod: &PoolPod) -> impl Iterator<Item = IndexKey> {
    let created = pod.view.metadata.creation_timestamp.as_ref();
    let last_owner = pod.label(keys::LAST_OWNER_LABEL).map(Some);
    once(None).chain(last_owner).map(move |owner| IndexKey {
        last_owner: owner.map(str::to_owned),
        created: created.map(|time| time.0),
        name: pod.name().to_owned(),
    })
}
