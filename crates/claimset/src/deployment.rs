//! A Deployment as a pool. It is known by its ReplicaSets, which unlike it can be watched by label.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use k8s_openapi::{
    api::apps::v1::ReplicaSet,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, OwnerReference},
};
use kube::Resource;
use serde::{Deserialize, Serialize};

use crate::{caches::Neighbours, pod::PoolPod};

pub(crate) const TEMPLATE_HASH: &str = "pod-template-hash";
const REVISION: &str = "deployment.kubernetes.io/revision";

#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = ReplicaSet)]
#[serde(default)]
pub(crate) struct ReplicaSetView {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    pub(crate) spec: ReplicaSetSpec,
    status: ReplicaSetStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ReplicaSetSpec {
    pub(crate) selector: LabelSelector,
    replicas: Option<i32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ReplicaSetStatus {
    replicas: i32,
}

impl ReplicaSetView {
    pub(crate) fn deployment(&self) -> Option<&OwnerReference> {
        self.controller()
            .filter(|owner| is_built_in(owner, "Deployment"))
    }

    fn origin(&self) -> Option<Origin> {
        let deployment = self.deployment()?;
        Some(Origin {
            deployment: deployment.name.clone(),
            uid: deployment.uid.clone(),
            revision: self.revision(),
            template_hash: self.label(TEMPLATE_HASH).unwrap_or_default().to_owned(),
        })
    }

    fn revision(&self) -> u64 {
        self.annotation(REVISION)
            .and_then(|revision| revision.parse().ok())
            .unwrap_or(0)
    }

    /// The ready pods of its template, with those that claims have taken from it.
    pub(crate) fn ready_pod_count(&self, neighbours: &impl Neighbours) -> usize {
        let is_its = |pod: &&Arc<PoolPod>| match pod.origin() {
            Some(origin) => self
                .deployment()
                .is_some_and(|deployment| deployment.uid == origin.uid),
            None => pod
                .controller()
                .is_some_and(|owner| owner.uid == self.uid_str()),
        };
        neighbours
            .ready_pods(self.label(TEMPLATE_HASH).unwrap_or_default())
            .iter()
            .filter(is_its)
            .count()
    }

    /// Whether it is about to delete some of its pods.
    pub(crate) fn is_scaling_in(&self) -> bool {
        self.spec
            .replicas
            .is_some_and(|wanted| wanted == 0 || wanted < self.status.replicas)
    }

    /// Whether a change matters to the pods that have left it. Most are of the counts in its status, which each binding moves.
    pub(crate) fn differs(old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) -> bool {
        let [old, new] = [old, new]
            .map(|set| set.map(|set| (set.uid_str(), set.origin(), set.is_terminating())));
        old != new
    }
}

fn is_built_in(owner: &OwnerReference, kind: &str) -> bool {
    owner.kind == kind && owner.api_version == "apps/v1"
}

/// The Deployment and the template that a pod came from.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Origin {
    pub(crate) deployment: String,
    uid: String,
    revision: u64,
    pub(crate) template_hash: String,
}

impl Origin {
    /// A reference to the Deployment, as an owner that is not the controller.
    pub(crate) fn owner_reference(&self) -> OwnerReference {
        OwnerReference {
            api_version: "apps/v1".into(),
            kind: "Deployment".into(),
            name: self.deployment.clone(),
            uid: self.uid.clone(),
            ..OwnerReference::default()
        }
    }

    /// Why a pod of the Deployment's newest template cannot start.
    pub(crate) fn rollout_error(&self, neighbours: &impl Neighbours) -> Option<String> {
        let newest = newest(&self.deployment, neighbours)?;
        let is_its = |pod: &&Arc<PoolPod>| {
            pod.controller()
                .is_some_and(|owner| owner.uid == newest.uid_str())
        };
        neighbours.failing_pods().iter().find(is_its)?.start_error()
    }

    /// Whether the Deployment, or a later one of its name, has gone on to another template.
    pub(crate) fn is_superseded(&self, neighbours: &impl Neighbours) -> bool {
        let newest = newest(&self.deployment, neighbours).and_then(|set| set.origin());
        // While a Deployment is being deleted, an earlier revision can be the last that is left.
        newest.is_some_and(|newest| {
            newest.template_hash != self.template_hash
                && (newest.uid != self.uid || newest.revision > self.revision)
        })
    }

    /// The ReplicaSet that makes such pods now, if any does.
    pub(crate) fn home(&self, neighbours: &impl Neighbours) -> Option<Arc<ReplicaSetView>> {
        newest(&self.deployment, neighbours)
            .filter(|set| set.label(TEMPLATE_HASH) == Some(&self.template_hash))
    }
}

pub(crate) fn newest(
    deployment: &str,
    neighbours: &impl Neighbours,
) -> Option<Arc<ReplicaSetView>> {
    let mut sets = neighbours.replica_sets_of(deployment);
    sets.retain(|set| !set.is_terminating());
    // Those of a deleted Deployment of the same name may still be there, with higher revisions.
    let latest = sets
        .iter()
        .max_by_key(|set| &set.metadata.creation_timestamp)?;
    let siblings = sets
        .iter()
        .filter(|set| set.deployment() == latest.deployment());
    siblings.max_by_key(|set| set.revision()).cloned()
}

/// Who keeps a pod that is not bound.
pub(crate) enum Keeper {
    /// The newest ReplicaSet of a Deployment.
    Newest(Origin),
    /// An older one, which the Deployment keeps because its newest template has no ready pod.
    Older(Origin),
    /// An older one that is deleting its pods or may start to at any moment, or one that has not been seen.
    MayDelete,
    /// Any other workload, or none.
    Other,
}

impl Keeper {
    pub(crate) fn of(pod: &PoolPod, neighbours: &impl Neighbours) -> Self {
        let Some(set) = replica_set_of(pod, neighbours) else {
            return if awaits_replica_set(pod) {
                Self::MayDelete
            } else {
                Self::Other
            };
        };
        let Some(origin) = set.origin() else {
            return Self::Other;
        };
        let is_kept = !set.is_terminating() && !set.is_scaling_in();
        match newest(&origin.deployment, neighbours) {
            Some(newest) if newest.uid_str() == set.uid_str() => Self::Newest(origin),
            Some(newest)
                if is_kept
                    && newest.deployment() == set.deployment()
                    && newest.ready_pod_count(neighbours) == 0 =>
            {
                Self::Older(origin)
            }
            _ => Self::MayDelete,
        }
    }
}

pub(crate) fn replica_set_of(
    pod: &PoolPod,
    neighbours: &impl Neighbours,
) -> Option<Arc<ReplicaSetView>> {
    let owner = pod.controller()?;
    neighbours
        .replica_set(&owner.name)
        .filter(|set| set.uid_str() == owner.uid)
}

/// Whether the pod looks like a Deployment's, so that nothing is known of it without its ReplicaSet.
pub(crate) fn awaits_replica_set(pod: &PoolPod) -> bool {
    pod.label(TEMPLATE_HASH).is_some()
        && pod
            .controller()
            .is_some_and(|owner| is_built_in(owner, "ReplicaSet"))
}
