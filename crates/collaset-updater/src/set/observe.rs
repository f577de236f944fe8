//! Reads a CollaSet, and everything that the decision about it depends on, from the caches.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{
    Index, Key,
    drain::{BudgetView, DrainCaches},
    names,
};

use crate::{
    Options,
    api::{CollaSet, PodDecoration, PodTransitionRule},
    caches::{Caches, NO_CONTROLLER},
    model::{
        budget::Budget,
        context::{Entry, ResourceContextView},
        decoration::{SetWithPods, has_partition},
        pod::Pod,
        pvc::Pvc,
        revision::Revisions,
        traffic::Service,
    },
};

pub(super) struct Observed {
    pub(super) set: Arc<CollaSet>,
    pub(super) options: Options,
    /// Every pod that the set controls.
    pub(super) pods: Vec<Arc<Pod>>,
    /// The pods of the namespace that have no controller. Like all cached pods, they have the label
    /// [`CONTROL`](crate::api::keys::CONTROL_LABEL).
    pub(super) ownerless_pods: Vec<Arc<Pod>>,
    /// The pods that `podToInclude` names, by name.
    pub(super) pods_to_include: HashMap<String, Arc<Pod>>,
    /// The ResourceContext, which has an entry with the id and the state of each replica.
    pub(super) context: Option<Arc<ResourceContextView>>,
    /// The ids of the replicas whose next pod would get the name of an existing pod.
    pub(super) ids_with_used_suffix: HashSet<i64>,
    /// The PVCs that belong to this set or to no existing set.
    pub(super) pvcs: Vec<Arc<Pvc>>,
    /// The set's own revisions, and those that its pods, entries and decorations refer to.
    pub(super) revisions: Revisions,
    /// The namespace's PodDecorations, which add containers and other fields to pods.
    pub(super) decorations: Vec<Arc<PodDecoration>>,
    /// All sets of the namespace, if a decoration is rolled out to only some of their pods. The
    /// list is empty otherwise.
    pub(super) partitioned_sets: Vec<SetWithPods>,
    /// The namespace's PodTransitionRules, which can keep a pod from leaving or entering service.
    pub(super) rules: Vec<Arc<PodTransitionRule>>,
    pub(super) services: Vec<Arc<Service>>,
    /// The namespace's PodDisruptionBudgets, without those that Drover has made.
    pub(super) budgets: Vec<Arc<Budget>>,
    /// The budget by which the set holds up node drains.
    pub(super) drain_budget: Option<Arc<BudgetView>>,
    /// The names of the nodes that are being drained. It is `None` if Nodes are not watched, or if the set
    /// does not ask for them.
    pub(super) draining_nodes: Option<HashSet<String>>,
    /// The set's pods that pull images for its updates.
    pub(super) pull_pods: Vec<Arc<PodView>>,
}

/// The caches from which a set is observed.
pub(super) struct Observer {
    pub(super) caches: Caches,
    pub(super) options: Options,
    pub(super) budgets_by_namespace: Index<Budget>,
    pub(super) pull_pods_by_controller: Index<PodView>,
    /// `None` if Nodes are not watched.
    pub(super) drains: Option<DrainCaches>,
}

impl Observed {
    /// The set's entries in its ResourceContext.
    pub(super) fn entries(&self) -> impl Iterator<Item = (i64, &Entry)> {
        self.context
            .iter()
            .flat_map(|context| context.entries_of(self.set.name()))
    }
}

impl Observer {
    pub(super) fn observe(&self, set: Arc<CollaSet>) -> Observed {
        let (caches, drains) = (&self.caches, self.drains.as_ref());
        let pod_named = |name: &str| caches.pods.get(&Key::in_namespace_of(&*set, name));
        let pods = caches.pods_by_controller.get(&*set, set.uid_str());
        let ownerless_pods = caches.pods_by_controller.get(&*set, NO_CONTROLLER);
        let to_include = set.spec.scale_strategy.pod_to_include.iter();
        let pods_to_include = to_include
            .filter_map(|name| Some((name.clone(), pod_named(name)?)))
            .collect();

        let context = caches
            .contexts
            .get(&Key::in_namespace_of(&*set, set.context_name()));
        let entries = || {
            context
                .iter()
                .flat_map(|context| context.entries_of(set.name()))
        };
        let is_used = |suffix: &str| pod_named(&names::join(set.name(), suffix)).is_some();
        let ids_with_used_suffix = entries()
            .filter(|(_, entry)| entry.suffix.as_deref().is_some_and(is_used))
            .map(|(id, _)| id)
            .collect();

        let decorations = caches.decorations_by_namespace.all(&*set);
        let of_pods = pods.iter().chain(&ownerless_pods).map(|pod| &pod.variant);
        let of_pods_and_entries = of_pods
            .chain(entries().map(|(_, entry)| &entry.variant))
            .flat_map(|variant| variant.revision_names());
        let of_decorations = decorations
            .iter()
            .flat_map(|decoration| &decoration.status)
            .flat_map(|status| [&*status.current_revision, &status.updated_revision]);
        let revisions = caches.revisions_for(&*set, of_pods_and_entries.chain(of_decorations));
        let is_partitioned = decorations
            .iter()
            .any(|decoration| has_partition(decoration));

        let mut budgets = self.budgets_by_namespace.all(&*set);
        budgets.retain(|budget| !budget.is_for_drains());

        Observed {
            options: self.options.clone(),
            budgets,
            drain_budget: drains.and_then(|drains| drains.budget(&*set)),
            draining_nodes: drains
                .filter(|_| set.replaces_on_node_drain())
                .map(|it| it.draining_nodes(&*set)),
            pull_pods: self.pull_pods_by_controller.get(&*set, set.uid_str()),
            pvcs: pvcs(&set, caches),
            partitioned_sets: if is_partitioned {
                caches.sets_with_pods(&*set)
            } else {
                Vec::new()
            },
            rules: caches.rules_by_namespace.all(&*set),
            services: caches.services_by_namespace.all(&*set),
            pods,
            ownerless_pods,
            pods_to_include,
            context,
            ids_with_used_suffix,
            revisions,
            decorations,
            set,
        }
    }
}

fn pvcs(set: &CollaSet, caches: &Caches) -> Vec<Arc<Pvc>> {
    let mut pvcs = caches.pvcs_by_controller.get(set, NO_CONTROLLER);
    // A set that retains its PVCs owns them through an annotation, and is not their controller.
    let is_other = |uid: &str| uid != set.uid_str();
    if pvcs.iter().any(|pvc| pvc.owner_uid().is_some_and(is_other)) {
        let sets = caches.sets_by_namespace.all(set);
        let existing: HashSet<_> = sets.iter().map(|set| set.uid_str()).collect();
        let is_other_set = |uid: &str| is_other(uid) && existing.contains(uid);
        pvcs.retain(|pvc| !pvc.owner_uid().is_some_and(is_other_set));
    }
    pvcs.extend(caches.pvcs_by_controller.get(set, set.uid_str()));
    pvcs
}
