//! Reads a pod's claim and ReplicaSet from the caches.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::Key;

use crate::{
    model::{Caches, PoolPod, ReplicaSetView, deployment},
    options::Drain,
};

pub(super) struct Observed {
    pub(super) pod: Arc<PoolPod>,
    /// The UID of the claim that the pod's label names, even if that claim cannot be decoded.
    pub(super) labelled_claim_uid: Option<String>,
    /// The ReplicaSet that controls the pod.
    pub(super) replica_set: Option<Arc<ReplicaSetView>>,
    pub(super) replica_set_to_rejoin: Option<Arc<ReplicaSetView>>,
    pub(super) drain: Drain,
}

pub(super) fn observe(pod: Arc<PoolPod>, caches: &Caches, drain: Drain) -> Observed {
    let claim = pod
        .claim_name()
        .and_then(|name| caches.claims.lookup(&Key::beside(&*pod, name)));
    Observed {
        labelled_claim_uid: claim.map(|claim| match claim {
            Ok(claim) => claim.uid_str().to_owned(),
            Err(undecodable) => undecodable.uid().to_owned(),
        }),
        replica_set: deployment::replica_set_of(caches, &pod),
        replica_set_to_rejoin: deployment::replica_set_to_rejoin(caches, &pod),
        pod,
        drain,
    }
}
