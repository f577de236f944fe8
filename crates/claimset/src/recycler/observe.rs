//! Reads the CNClaim, the ReplicaSet and the CNPool of a pool's pod from the caches.

use std::sync::Arc;

use drover_api::claimset::CNPool;
use drover_core::meta::MetaExt;
use drover_runtime::Key;

use crate::{
    model::{Caches, PoolPod, ReplicaSetView, cn_pool},
    options::DrainLimits,
};

pub(super) struct Observed {
    pub(super) pod: Arc<PoolPod>,
    /// The UID of the claim that the pod's label names, even if that claim cannot be decoded.
    pub(super) labelled_claim_uid: Option<String>,
    /// The ReplicaSet that controls the pod.
    pub(super) replica_set: Option<Arc<ReplicaSetView>>,
    /// The ReplicaSet that the pod can return to after a claim has released it.
    pub(super) replica_set_to_rejoin: Option<Arc<ReplicaSetView>>,
    /// The CNPool that the pod can return to after a claim has released it.
    pub(super) pool_to_rejoin: Option<Arc<CNPool>>,
    pub(super) drain: DrainLimits,
}

pub(super) fn observe(pod: Arc<PoolPod>, caches: &Caches, drain: DrainLimits) -> Observed {
    let key = pod
        .claim_name()
        .map(|name| Key::in_namespace_of(&*pod, name));
    let claim = key.and_then(|key| caches.claims.lookup(&key));
    Observed {
        labelled_claim_uid: claim.map(|claim| match claim {
            Ok(claim) => claim.uid_str().to_owned(),
            Err(undecodable) => undecodable.uid().to_owned(),
        }),
        replica_set: caches.replica_set_of(&pod),
        replica_set_to_rejoin: caches.replica_set_to_rejoin(&pod),
        pool_to_rejoin: caches
            .pool_of(&pod)
            .filter(|pool| !cn_pool::is_outdated(pool, &pod)),
        pod,
        drain,
    }
}
