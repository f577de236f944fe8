//! Reads a CNClaimSet's CNClaims and their pods from the caches.

use std::sync::Arc;

use drover_api::claimset::{CNClaim, CNClaimSet, ClaimPhase, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{Cache, Index, Key, drain::NodeView};
use kube::core::Selector;

use super::zones::IdlePodInZone;
use crate::model::{PoolPod, claim::has_ended};

/// What [`observe`] reads from.
pub(super) struct Sources {
    pub(super) claims_by_set: Index<CNClaim>,
    pub(super) orphans: Index<CNClaim>,
    pub(super) pods: Cache<PoolPod>,
    pub(super) idle_pods: Index<PoolPod>,
    /// This is `None` without `--watch-nodes`.
    pub(super) nodes: Option<Cache<NodeView>>,
    pub(super) binder_shard: Option<Selector>,
}

pub(super) struct Observed {
    pub(super) set: Arc<CNClaimSet>,
    /// The claims that count as replicas, in order of name.
    pub(super) active: Vec<Replica>,
    /// The set's other claims, which are lost, are terminating or have no instance ID.
    pub(super) inactive: Vec<Arc<CNClaim>>,
    /// How many active claims hold a pod.
    pub(super) bound: usize,
    /// How many active claims hold a pod that is not outdated.
    pub(super) updated: usize,
    /// The namespace's claims that a set has created and that have no controller.
    pub(super) orphans: Vec<Arc<CNClaim>>,
    /// Selects the claims that this process binds to pods. It is `None` with `--binder=false`.
    pub(super) binder_shard: Option<Selector>,
    /// The first pod that has the set as its controller. [`disruption_budget`](super::disruption_budget)
    /// annotates this pod. It is `None` with `--binder=false`.
    pub(super) first_controlled_pod: Option<Arc<PoolPod>>,
    /// The namespace's idle pods. They are read only with `spec.spreadOverZones`.
    pub(super) idle_pods: Vec<IdlePodInZone>,
    pub(super) are_nodes_watched: bool,
}

/// A claim of the set.
pub(super) struct Replica {
    pub(super) claim: Arc<CNClaim>,
    /// The pod is read only with `spec.spreadOverZones`, or if there are more claims than `spec.replicas`.
    pub(super) pod: Option<Arc<PoolPod>>,
    /// The zone of the pod, or else the one that the claim prefers. It is read only with `spec.spreadOverZones`.
    pub(super) zone: Option<String>,
}

impl Replica {
    /// Whether the claim serves its tenant while it migrates to another pod.
    pub(super) fn is_migrating(&self) -> bool {
        self.claim.spec.source_pod.is_some() && self.claim.is_ready()
    }
}

impl Observed {
    /// Splits the set's `claims` into active and inactive ones, and counts them.
    pub(super) fn new(set: Arc<CNClaimSet>, claims: impl IntoIterator<Item = Replica>) -> Self {
        let (mut active, mut inactive, mut bound, mut updated) = (Vec::new(), Vec::new(), 0, 0);
        for replica in claims {
            let claim = &*replica.claim;
            if has_ended(claim) || !has_id(claim) {
                inactive.push(replica.claim);
            } else {
                bound += usize::from(claim.is_ready());
                updated += usize::from(claim.phase() == ClaimPhase::Bound);
                active.push(replica);
            }
        }
        Self {
            set,
            active,
            inactive,
            bound,
            updated,
            orphans: Vec::new(),
            binder_shard: None,
            first_controlled_pod: None,
            idle_pods: Vec::new(),
            are_nodes_watched: false,
        }
    }

    pub(super) fn active_claims(&self) -> impl Iterator<Item = &CNClaim> {
        self.active.iter().map(|replica| &*replica.claim)
    }

    pub(super) fn inactive_claims(&self) -> impl Iterator<Item = &CNClaim> {
        self.inactive.iter().map(Arc::as_ref)
    }
}

pub(super) fn observe(set: Arc<CNClaimSet>, sources: &Sources) -> Observed {
    let pod_named = |name: &str| sources.pods.get(&Key::in_namespace_of(&*set, name));
    let claims = sources.claims_by_set.get(&*set, set.uid_str());
    let replicas = claims.into_iter().map(|claim| Replica {
        claim,
        pod: None,
        zone: None,
    });
    let mut observed = Observed {
        orphans: sources.orphans.all(&*set),
        binder_shard: sources.binder_shard.clone(),
        are_nodes_watched: sources.nodes.is_some(),
        ..Observed::new(set.clone(), replicas)
    };
    let nodes = sources
        .nodes
        .as_ref()
        .filter(|_| set.spec.spread_over_zones);
    if nodes.is_some() || observed.active.len() > usize::try_from(set.spec.replicas).unwrap_or(0) {
        for Replica { claim, pod, .. } in &mut observed.active {
            *pod = pod_named(claim.bound_pod().unwrap_or(&claim.spec.pod_name));
        }
    }
    if let Some(nodes) = nodes {
        read_zones(&mut observed, nodes, sources.idle_pods.all(&*set));
    }
    if sources.binder_shard.is_some() {
        // Only a pod that came from a Deployment or a CNPool has the set as its controller.
        observed.first_controlled_pod =
            observed.active.iter().find_map(|Replica { claim, .. }| {
                let pod = pod_named(claim.bound_pod()?).filter(|pod| pod.is_held_by(claim))?;
                (pod.leaves_its_controller() && pod.is_alive()).then_some(pod)
            });
    }
    observed
}

fn read_zones(observed: &mut Observed, nodes: &Cache<NodeView>, idle_pods: Vec<Arc<PoolPod>>) {
    let zone_of = |pod: &PoolPod| {
        let node = nodes.get(&Key::in_namespace_of(pod, &pod.view.spec.node_name))?;
        node.zone().map(str::to_owned)
    };
    for Replica { claim, pod, zone } in &mut observed.active {
        let preferred = claim.annotation(keys::PREFERRED_ZONE_ANNOTATION);
        *zone = pod.as_deref().map_or(preferred.map(str::to_owned), zone_of);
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

/// Whether the claim has the instance ID that a set gives to each claim that it creates.
fn has_id(claim: &CNClaim) -> bool {
    matches!(claim.label(keys::INSTANCE_ID_LABEL), Some(id) if !id.is_empty())
}
