//! Holds up the drain of a node while an object moves its pods elsewhere.
//!
//! A PodDisruptionBudget that allows no disruption selects the pods by a label. When a pod's node is cordoned, the
//! object's controller moves the pod. At a deadline it removes the label, so that no drain hangs.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use clap::{ArgAction, Args};
use drover_core::{
    conditions::{Cause, stored_time},
    meta::MetaExt,
    pod::PodView,
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::{
        core::v1::{Node, Taint},
        policy::v1::PodDisruptionBudget,
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Deserializer};
use serde_json::json;

use crate::{
    AppliedView, Cache, ControllerBuilder, Index, Manager, View, Watch, Write, names,
    template::controlled_by,
};

pub use crate::reasons::NODES_NOT_WATCHED;

/// The label of the budget and of the pods that it protects. Its value is the UID of the budget's owner.
pub const LABEL: &str = "drover.dev/budget-of";
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(10);
/// How long the name of a moved pod must stay free. `kubectl drain` retries a refused eviction by the pod's name
/// every 5 s, and the Cluster Autoscaler every 10 s. Each goes on until it finds no such pod, so a replacement of the
/// same name would hold up the drain, although it is on another node.
pub const NAME_REUSE_DELAY: SignedDuration = SignedDuration::from_secs(13);
/// Autoscalers put these taints on a node that they drain, and may not cordon it.
const DRAIN_TAINTS: [&str; 2] = ["karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"];

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

/// A cached PodDisruptionBudget.
pub type BudgetView = AppliedView<PodDisruptionBudget>;

/// A cached Node.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Node)]
pub struct NodeView {
    #[serde(deserialize_with = "with_only_the_zone")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: NodeSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
    taints: Vec<Taint>,
}

fn with_only_the_zone<'de, D: Deserializer<'de>>(json: D) -> Result<ObjectMeta, D::Error> {
    let metadata = drover_core::meta::slim(json)?;
    let zone = metadata
        .labels
        .and_then(|mut labels| labels.remove_entry(ZONE_LABEL));
    Ok(ObjectMeta {
        labels: zone.map(|zone| [zone].into()),
        annotations: None,
        ..metadata
    })
}

impl NodeView {
    /// The node's zone, if it has one.
    pub fn zone(&self) -> Option<&str> {
        self.label(ZONE_LABEL)
    }

    /// Whether the node is cordoned, or an autoscaler is about to remove it.
    pub fn is_draining(&self) -> bool {
        self.spec.unschedulable
            || self
                .spec
                .taints
                .iter()
                .any(|it| DRAIN_TAINTS.contains(&&*it.key))
    }
}

/// The flag of a controller whose objects have `spec.onNodeDrain`.
#[derive(Args, Clone, Debug, Default)]
#[command(about = None, long_about = None)]
pub struct NodeFlags {
    /// Watch Nodes and manage PodDisruptionBudgets. Needed for spec.onNodeDrain, and for a CNClaimSet's spreadOverZones
    #[arg(
        long,
        value_name = "BOOL",
        default_value = "false",
        default_missing_value = "true"
    )]
    #[arg(num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    watch_nodes: bool,
}

/// The nodes that are being drained, and the budgets of a controller's objects.
#[derive(Clone)]
pub struct DrainCaches {
    /// All nodes.
    pub nodes: Cache<NodeView>,
    draining_nodes: Index<NodeView>,
    budgets: Cache<BudgetView>,
    budgets_by_owner: Index<BudgetView>,
}

impl DrainCaches {
    /// Starts the watches, if `flags` allow them.
    pub fn watch(flags: &NodeFlags, manager: &mut Manager) -> Option<Self> {
        if !flags.watch_nodes {
            return None;
        }
        let nodes = manager.watch::<NodeView>(Watch::all());
        let budgets = manager.watch::<BudgetView>(Watch::labelled(LABEL));
        Some(Self {
            draining_nodes: nodes.index_if(NodeView::is_draining),
            budgets_by_owner: budgets.index_by_controller(),
            nodes,
            budgets,
        })
    }

    /// The names of the nodes that are being drained.
    pub fn draining_nodes(&self, object: &impl View) -> HashSet<String> {
        let nodes = self.draining_nodes.all(object);
        nodes.iter().map(|node| node.name().to_owned()).collect()
    }

    /// The budget of `owner`.
    pub fn budget(&self, owner: &impl View) -> Option<Arc<BudgetView>> {
        self.budgets_by_owner.first(owner, owner.uid_str())
    }
}

impl<K: View> ControllerBuilder<K> {
    /// Enqueues an object when its budget changes. When a drain begins or ends, it enqueues the objects that pass
    /// `moves`.
    pub fn watches_drains(self, caches: Option<&DrainCaches>, moves: fn(&K) -> bool) -> Self {
        let Some(caches) = caches else { return self };
        let objects = self.objects.clone();
        self.owns(&caches.budgets)
            .watches_changes(&caches.nodes, move |old, new| {
                let [was, is] = [old, new].map(|node| node.is_some_and(|node| node.is_draining()));
                if was == is {
                    Vec::new()
                } else {
                    objects.scan(moves)
                }
            })
    }
}

/// Why `field` has no effect in a controller that does not watch Nodes.
pub fn nodes_not_watched(field: &str) -> Cause {
    let message = format!(
        "{field} needs the controller to watch Nodes; set the chart's value watchNodes to true"
    );
    Cause::new(NODES_NOT_WATCHED, message)
}

/// The write that gives `owner` a budget which keeps `pods` labelled pods from being evicted, or that deletes the
/// `existing` budget if `pods` is 0. Returns `None` if nothing has to change.
pub fn sync_budget(owner: &impl View, pods: usize, existing: Option<&BudgetView>) -> Option<Write> {
    if pods == 0 {
        return existing
            .filter(|it| !it.is_terminating())
            .map(Write::delete);
    }
    let labels = json!({LABEL: owner.uid_str()});
    // `maxUnavailable` would need the pods' controller to have a scale subresource.
    let budget = json!({
        "metadata": {"labels": labels, "ownerReferences": [controlled_by(owner)]},
        "spec": {"selector": {"matchLabels": labels}, "minAvailable": pods},
    });
    let name = names::join(
        owner.name(),
        &format!("drain-{}", names::suffix([owner.uid_str()])),
    );
    Write::apply(&name, budget, existing)
}

/// A drain that concerns pods of one object.
#[derive(Clone, Debug)]
pub struct Drain {
    /// When the controller first saw the drain of the latest node. The object's status must store it.
    pub start: Time,
    /// The nodes whose drain has concerned the object since it last had no pod on one. The status must store them too.
    pub nodes: Vec<String>,
    /// When the pods on the drained nodes lose their protection.
    pub deadline: Timestamp,
}

impl Drain {
    /// Continues the `stored` start and nodes, given the drained `nodes` that have pods now. A further node starts
    /// the drain anew, because a pod that was moved to it has to be moved again.
    pub fn new<'a>(
        stored: Option<(&Time, &[String])>,
        nodes: impl IntoIterator<Item = &'a String>,
        timeout_seconds: Option<i32>,
        now: Timestamp,
    ) -> Self {
        let mut all = BTreeSet::from_iter(stored.into_iter().flat_map(|(_, nodes)| nodes).cloned());
        let known = all.len();
        all.extend(nodes.into_iter().cloned());
        let stored_start = stored
            .filter(|_| all.len() == known)
            .map(|(start, _)| start.clone());
        let start = stored_start.unwrap_or_else(|| stored_time(now));
        let timeout = timeout_seconds.map_or(DEFAULT_TIMEOUT, |it| {
            Duration::from_secs(it.unsigned_abs().into())
        });
        Self {
            deadline: start.0.checked_add(timeout).unwrap_or(Timestamp::MAX),
            start,
            nodes: all.into_iter().collect(),
        }
    }

    /// Whether `pod`, which is on a drained node, should be moved and must not be evicted yet. A pod that has come
    /// to such a node during the drain tolerates it, and would come back after each move.
    pub fn waits_for(&self, pod: &PodView, now: Timestamp) -> bool {
        now < self.deadline
            && pod
                .creation_timestamp()
                .is_none_or(|created| created <= self.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_moved_off_each_further_node_but_not_again_off_the_same() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let pod = |second| {
            serde_json::from_value(
                json!({"metadata": {"creationTimestamp": at(second).to_string()}}),
            )
            .unwrap()
        };
        let next = |drain: &Drain, node: &str, second| {
            Drain::new(
                Some((&drain.start, &drain.nodes)),
                [&node.to_owned()],
                None,
                at(second),
            )
        };
        let first = Drain::new(None, [&"a".to_owned()], None, at(100));
        assert!(first.waits_for(&pod(0), at(699)) && !first.waits_for(&pod(0), at(700)));
        assert!(!next(&first, "a", 130).waits_for(&pod(120), at(130)));
        let second = next(&first, "b", 130);
        assert!(second.waits_for(&pod(120), at(130)));
        assert!(!next(&second, "a", 160).waits_for(&pod(150), at(160)));
    }
}
