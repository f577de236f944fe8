//! Queries about a Deployment whose pods CNClaims can bind.
//!
//! The Deployment is known only through its ReplicaSets. They carry the labels of the pod template, so unlike
//! the Deployment they can be watched by label.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::Key;
use kube::ResourceExt;

use super::{
    caches::Caches,
    pod::PoolPod,
    replica_set::{ReplicaSetView, TEMPLATE_HASH_LABEL},
};

impl Caches {
    /// The newest ReplicaSet of the Deployment called `name`, in the namespace of `pod`.
    pub(crate) fn newest_replica_set(
        &self,
        pod: &PoolPod,
        name: &str,
    ) -> Option<Arc<ReplicaSetView>> {
        let mut all = self.replica_sets_by_deployment.get(pod, name);
        all.retain(|replica_set| !replica_set.is_terminating());
        // A deleted Deployment of the same name may have left ReplicaSets with higher revisions.
        let last_created = all.iter().max_by_key(|it| it.creation_timestamp())?;
        all.iter()
            .filter(|replica_set| replica_set.deployment() == last_created.deployment())
            .max_by_key(|replica_set| replica_set.revision())
            .cloned()
    }

    /// The ReplicaSet that controls `pod`.
    pub(crate) fn replica_set_of(&self, pod: &PoolPod) -> Option<Arc<ReplicaSetView>> {
        let owner = pod.controller()?;
        let replica_set = self
            .replica_sets
            .get(&Key::in_namespace_of(pod, &owner.name))?;
        (replica_set.uid_str() == owner.uid).then_some(replica_set)
    }

    /// The pods that `replica_set` controls.
    pub(crate) fn pods_of(&self, replica_set: &ReplicaSetView) -> Vec<Arc<PoolPod>> {
        self.pods_by_controller
            .get(replica_set, replica_set.uid_str())
    }

    /// The number of ready pods with the template of `replica_set`, including those that claims hold.
    pub(crate) fn ready_pod_count(&self, replica_set: &ReplicaSetView) -> usize {
        let deployment_uid = replica_set.deployment().map(|owner| &owner.uid);
        let came_from_it = |pod: &&Arc<PoolPod>| match pod.former_deployment() {
            Some(former) => deployment_uid == Some(&former.uid),
            None => pod.is_controlled_by(replica_set),
        };
        let hash = replica_set.label(TEMPLATE_HASH_LABEL).unwrap_or_default();
        let ready = self.ready_pods_by_template.get(replica_set, hash);
        ready.iter().filter(came_from_it).count()
    }

    /// The newest ReplicaSet of the Deployment that `pod` was taken from, or of a later Deployment of the same
    /// name, if its template is newer than the pod's.
    pub(crate) fn newer_replica_set(&self, pod: &PoolPod) -> Option<Arc<ReplicaSetView>> {
        let former = pod.former_deployment()?;
        let replica_set = self.newest_replica_set(pod, &former.name)?;
        let newest = replica_set.deployment_revision()?;
        // While a Deployment is being deleted, an earlier revision can be the last one that is left.
        let is_newer = newest.uid != former.uid || newest.revision > former.revision;
        (is_newer && newest.template_hash != former.template_hash).then_some(replica_set)
    }

    /// Why a pod of `replica_set` cannot start.
    pub(crate) fn start_error(&self, replica_set: &ReplicaSetView) -> Option<String> {
        let failing = self.failing_pods.all(replica_set);
        let first = failing.iter().find(|pod| pod.is_controlled_by(replica_set));
        first?.start_error()
    }

    /// The ReplicaSet that a bound or draining pod can return to: the newest one, if it has the pod's template.
    pub(crate) fn replica_set_to_rejoin(&self, pod: &PoolPod) -> Option<Arc<ReplicaSetView>> {
        let former = pod.former_deployment()?;
        let newest = self.newest_replica_set(pod, &former.name)?;
        (newest.label(TEMPLATE_HASH_LABEL) == Some(&former.template_hash)).then_some(newest)
    }
}
