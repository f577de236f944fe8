//! Reads a CNClaimSet's CNClaims and their pods from the caches.

use std::sync::Arc;

use drover_api::claimset::{CNClaim, CNClaimSet, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{Cache, Index, Key, drain::NodeView};
use kube::core::Selector;

use super::{
    members::{Members, MembersBySet, Replica, has_id},
    zones::IdlePodInZone,
};
use crate::model::PoolPod;

/// What [`observe`] reads from.
pub(super) struct Sources {
    pub(super) members: MembersBySet,
    pub(super) orphans: Index<CNClaim>,
    pub(super) idle_pods: Index<PoolPod>,
    /// This is `None` without `--watch-nodes`.
    pub(super) nodes: Option<Cache<NodeView>>,
    pub(super) binder_shard: Option<Selector>,
}

pub(super) struct Observed {
    pub(super) set: Arc<CNClaimSet>,
    pub(super) members: Arc<Members>,
    /// The position in the set's [sequence of IDs](super::ids) before which every ID is in use.
    pub(super) first_unused_id: u64,
    /// The namespace's claims that a set has created and that have no controller.
    pub(super) orphans: Vec<Arc<CNClaim>>,
    /// Selects the claims that this process binds to pods. It is `None` with `--binder=false`.
    pub(super) binder_shard: Option<Selector>,
    /// The namespace's idle pods. They are read only if the set [spreads over zones](Self::spreads_over_zones).
    pub(super) idle_pods: Vec<IdlePodInZone>,
    pub(super) are_nodes_watched: bool,
}

impl Observed {
    pub(super) fn new(set: Arc<CNClaimSet>, members: Arc<Members>) -> Self {
        Self {
            set,
            members,
            first_unused_id: 0,
            orphans: Vec::new(),
            binder_shard: None,
            idle_pods: Vec::new(),
            are_nodes_watched: false,
        }
    }

    pub(super) fn spreads_over_zones(&self) -> bool {
        self.set.spec.spread_over_zones && self.are_nodes_watched
    }

    pub(super) fn active_claims(&self) -> impl Iterator<Item = &CNClaim> {
        self.members.active.values().map(|replica| &*replica.claim)
    }

    /// The active claims that have no pod, or whose pod is not ready.
    pub(super) fn unready_claims(&self) -> impl Iterator<Item = &CNClaim> {
        self.members.unready.values().map(|replica| &*replica.claim)
    }

    pub(super) fn inactive_claims(&self) -> impl Iterator<Item = &CNClaim> {
        self.members.inactive.values().map(Arc::as_ref)
    }
}

pub(super) fn observe(set: Arc<CNClaimSet>, sources: &Sources) -> Observed {
    let (members, first_unused_id) = sources.members.of(&set);
    let mut observed = Observed {
        first_unused_id,
        orphans: sources.orphans.all(&*set),
        binder_shard: sources.binder_shard.clone(),
        are_nodes_watched: sources.nodes.is_some(),
        ..Observed::new(set.clone(), members)
    };
    if let Some(nodes) = sources
        .nodes
        .as_ref()
        .filter(|_| observed.spreads_over_zones())
    {
        read_zones(&mut observed, nodes, sources.idle_pods.all(&*set));
    }
    observed
}

/// Adds the zones of the claims and the idle pods. That takes time for each of them.
fn read_zones(observed: &mut Observed, nodes: &Cache<NodeView>, idle_pods: Vec<Arc<PoolPod>>) {
    let zone_of = |pod: &PoolPod| {
        let node = nodes.get(&Key::in_namespace_of(pod, &pod.view.spec.node_name))?;
        node.zone().map(str::to_owned)
    };
    for replica in Arc::make_mut(&mut observed.members).active.values_mut() {
        let (claim, pod) = (replica.claim.clone(), replica.pod.clone());
        let preferred = claim.annotation(keys::PREFERRED_ZONE_ANNOTATION);
        let zone = pod.as_deref().map_or(preferred.map(str::to_owned), zone_of);
        *replica = Arc::new(Replica { claim, pod, zone });
    }
    let in_zone = |pod: Arc<PoolPod>| {
        Some(IdlePodInZone {
            zone: zone_of(&pod)?,
            pod,
        })
    };
    observed.idle_pods = idle_pods.into_iter().filter_map(in_zone).collect();
}

pub(super) fn is_adoptable(claim: &CNClaim) -> bool {
    claim.controller().is_none() && !claim.is_terminating() && has_id(claim)
}
