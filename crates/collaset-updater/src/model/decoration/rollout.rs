//! Chooses the revision of a PodDecoration that each pod should have.
//!
//! A PodDecoration adds parts to the pods of the CollaSets that it selects. As in a StatefulSet,
//! its updated revision is that of its present template, its current revision is the last one that
//! all pods had, and a partition keeps some pods on old revisions.

use std::{
    cmp::{Ordering, Reverse},
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use drover_core::{
    conditions::{self, Cause, READY},
    meta::MetaExt,
    pod::{self, Criterion::*},
};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::strategy::{self, Strategy};
use crate::{
    api::{CollaSet, PodDecoration},
    model::{
        context::ResourceContextView,
        pod::Pod,
        revision::{DecorationRevision, RevisionContent, Revisions, Variant, decoration_fields},
    },
    reasons,
};

/// A CollaSet with its ResourceContext and its active pods.
pub(crate) struct SetWithPods {
    pub(crate) set: Arc<CollaSet>,
    pub(crate) context: Option<Arc<ResourceContextView>>,
    pub(crate) pods: Vec<Arc<Pod>>,
}

impl SetWithPods {
    /// How many pods the set lacks to reach `spec.replicas`.
    pub(crate) fn missing_pods(&self) -> usize {
        let replicas = usize::try_from(self.set.replicas()).unwrap_or(0);
        replicas.saturating_sub(self.pods.len())
    }
}

/// An instance is one replica of a CollaSet. It has a numeric id, and may or may not have a pod.
#[derive(Clone, Copy)]
pub(crate) struct InstanceRef<'a> {
    pub(crate) set: &'a str,
    pub(crate) id: i64,
    /// The labels of the instance's pod, or of the pod that it is about to get.
    pub(crate) labels: &'a BTreeMap<String, String>,
    /// The revisions that the instance has at present.
    pub(crate) present: &'a Variant,
    pub(crate) lacks_pod: bool,
}

/// Whether the rollout of `decoration` depends on the pods of all sets in the namespace.
pub(crate) fn has_partition(decoration: &PodDecoration) -> bool {
    let rolling = decoration.spec.update_strategy.rolling_update.as_ref();
    rolling.is_some_and(|rolling| rolling.partition.is_some())
}

/// The decorations that a pod with these labels has once all rollouts are complete.
pub(crate) fn latest_revisions(
    decorations: &[Arc<PodDecoration>],
    labels: &BTreeMap<String, String>,
) -> Vec<DecorationRevision> {
    let latest = |decoration: &Arc<PodDecoration>| {
        let selector = strategy::selector(decoration).ok()??;
        let revision = updated_revision(decoration);
        let applies =
            !decoration.is_terminating() && !revision.is_empty() && selector.matches(labels);
        applies.then(|| DecorationRevision::new(decoration.name(), revision))
    };
    decorations.iter().filter_map(latest).collect()
}

fn updated_revision(decoration: &PodDecoration) -> &str {
    let status = decoration.status.as_ref();
    status.map_or("", |status| &status.updated_revision)
}

/// The rollouts of the decorations of a namespace that are not terminating.
pub(crate) struct Rollouts(Vec<Rollout>);

impl Rollouts {
    pub(crate) fn new(
        decorations: &[Arc<PodDecoration>],
        revisions: &Revisions,
        sets: &[SetWithPods],
    ) -> Self {
        let mut rollouts = Vec::new();
        for decoration in decorations {
            if !decoration.is_terminating() {
                let stored = stored_revision(decoration, revisions);
                rollouts.push(Rollout::new(decoration.clone(), stored, sets));
            }
        }
        Self(rollouts)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `variant` has the updated revision of a decoration whose rollout is not over.
    pub(crate) fn is_rolling_out(&self, variant: &Variant) -> bool {
        self.0.iter().any(|rollout| {
            rollout.current() != rollout.updated
                && variant.decoration(rollout.decoration.name()) == Some(&rollout.updated)
        })
    }

    /// Why a new instance with these labels must wait: a new decoration is about to get its first
    /// revision. A decoration that has been found invalid does not delay any pod.
    pub(crate) fn waiting_for(&self, labels: &BTreeMap<String, String>) -> Option<Cause> {
        let Rollout { decoration, .. } = self.0.iter().find(|rollout| {
            rollout.updated.is_empty()
                && !is_observed(&rollout.decoration)
                && rollout.matches(labels)
        })?;
        let mut message = format!("PodDecoration {} has no revision", decoration.name());
        if let Some(status) = &decoration.status
            && let Some(ready) = conditions::find(&status.conditions, READY)
        {
            message = format!("{message}: {}", ready.message);
        }
        Some(Cause::new(reasons::DECORATION_NOT_READY, message))
    }

    /// The revision of each decoration that `instance` should have.
    pub(crate) fn desired(
        &self,
        instance: InstanceRef<'_>,
    ) -> impl Iterator<Item = DecorationRevision> {
        self.0.iter().filter_map(move |rollout| {
            let revision = rollout.desired(instance)?;
            Some(DecorationRevision::new(rollout.decoration.name(), revision))
        })
    }
}

/// Whether the status describes the present spec.
fn is_observed(decoration: &PodDecoration) -> bool {
    let status = decoration.status.as_ref();
    status.is_some_and(|status| status.observed_generation == decoration.metadata.generation)
}

/// The name of the revision that holds the present spec of `decoration`, once the status names it.
fn stored_revision<'a>(decoration: &'a PodDecoration, revisions: &Revisions) -> Option<&'a str> {
    let updated = updated_revision(decoration);
    let content =
        RevisionContent::parse_decoration(&decoration_fields(&decoration.spec).ok()?).ok()?;
    // After a refused spec, the status has the new generation and the last valid revision.
    let is_equivalent = revisions
        .get(updated)?
        .is_equivalent_to(&content.normalized());
    (is_observed(decoration) && is_equivalent).then_some(updated)
}

/// The rollout of one decoration.
pub(crate) struct Rollout {
    decoration: Arc<PodDecoration>,
    selector: Option<Selector>,
    updated: String,
    /// This is `None` while the spec is invalid or has no revision. Pods then keep their revision.
    strategy: Option<Strategy>,
    /// With a partition, the ids of the instances to update, by the name of their set.
    chosen: HashMap<String, HashSet<i64>>,
}

impl Rollout {
    /// `stored` is the revision of the decoration's present spec, if that revision exists.
    pub(crate) fn new(
        decoration: Arc<PodDecoration>,
        stored: Option<&str>,
        sets: &[SetWithPods],
    ) -> Self {
        let mut rollout = Self {
            selector: strategy::selector(&decoration).ok().flatten(),
            strategy: stored.and_then(|_| strategy::validate(&decoration).ok()),
            chosen: HashMap::new(),
            updated: stored.unwrap_or(updated_revision(&decoration)).to_owned(),
            decoration,
        };
        if let Some(Strategy::Partition(partition)) = rollout.strategy {
            let mut candidates: Vec<_> = sets
                .iter()
                .flat_map(|set| rollout.candidates(set))
                .collect();
            candidates.sort_by(Candidate::compare);
            candidates.truncate(candidates.len().saturating_sub(partition));
            for Candidate { set, id, .. } in candidates {
                rollout.chosen.entry(set.to_owned()).or_default().insert(id);
            }
        }
        rollout
    }

    pub(crate) fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.selector
            .as_ref()
            .is_some_and(|selector| selector.matches(labels))
    }

    /// Whether the decoration selects the template of a set, or any of its pods.
    pub(crate) fn affects(&self, SetWithPods { set, pods, .. }: &SetWithPods) -> bool {
        pods.iter().any(|pod| self.matches(pod.labels())) || self.matches(&set.template_labels())
    }

    /// The last revision that all pods had.
    fn current(&self) -> &str {
        let status = self.decoration.status.as_ref();
        status.map_or("", |status| &status.current_revision)
    }

    /// The revision that `instance` should have. Returns `None` if it should not be decorated.
    pub(crate) fn desired<'a>(&'a self, instance: InstanceRef<'a>) -> Option<&'a str> {
        let present = instance.present.decoration(self.decoration.name());
        let is_chosen = match &self.strategy {
            None if !instance.lacks_pod => return present,
            _ if !self.matches(instance.labels) => return None,
            None => false,
            Some(Strategy::All) => true,
            // Reverting the template ends a canary.
            Some(_) if self.current() == self.updated => true,
            Some(Strategy::Selected(selector)) => selector.matches(instance.labels),
            Some(Strategy::Partition(_)) => self
                .chosen
                .get(instance.set)
                .is_some_and(|ids| ids.contains(&instance.id)),
        };
        let rolling_update = &self.decoration.spec.update_strategy.rolling_update;
        let revision = match present {
            Some(present) if !is_chosen => present,
            None if !is_chosen && rolling_update.is_some() => self.current(),
            _ => &self.updated,
        };
        (!revision.is_empty()).then_some(revision)
    }

    /// The instances that a partition counts. An instance without a pod counts too, and a pod and
    /// its replacement count once.
    fn candidates<'a>(
        &self,
        SetWithPods { set, context, pods }: &'a SetWithPods,
    ) -> Vec<Candidate<'a>> {
        let Some(context) = context else {
            return Vec::new();
        };
        let pods: HashMap<_, _> = pods.iter().map(|pod| (pod.instance_id, &**pod)).collect();
        let name = self.decoration.name();
        let matches_template = self.matches(&set.template_labels());
        let mut candidates = Vec::new();
        for (id, entry) in context.entries_of(set.name()) {
            let pod = pods.get(&Some(id)).copied();
            let present = pod.map_or(&entry.variant, |pod| &pod.variant);
            let replacement = entry.replacement.and_then(|id| context.get(id));
            let next = replacement.unwrap_or(entry).variant.decoration(name);
            let matches = match pod {
                Some(pod) => self.matches(pod.labels()),
                None => matches_template || next.is_some(),
            };
            if entry.is_replica() && matches {
                // Instances that have the updated revision, or are about to get it, go first, so that
                // the choice is stable.
                let rank = (
                    present.decoration(name) != Some(&self.updated),
                    next != Some(&self.updated),
                    *present.revision != *set.updated_revision(),
                    Reverse(present.decoration(name)),
                    pod.map(Pod::is_available),
                );
                let set = set.name();
                candidates.push(Candidate { rank, pod, set, id });
            }
        }
        candidates
    }
}

/// An instance that a partition may choose to update.
struct Candidate<'a> {
    rank: (bool, bool, bool, Reverse<Option<&'a str>>, Option<bool>),
    pod: Option<&'a Pod>,
    set: &'a str,
    id: i64,
}

impl Candidate<'_> {
    /// The lesser candidate is updated first.
    fn compare(&self, other: &Self) -> Ordering {
        const ORDER: &[pod::Criterion] = &[
            Unscheduled,
            NotRunning,
            NotReady,
            RecentlyReady,
            MoreRestarts,
            Newer,
        ];
        let tie_breaker = || match (self.pod, other.pod) {
            (Some(a), Some(b)) => pod::compare(ORDER, &a.view, &b.view),
            _ => (self.set, self.id).cmp(&(other.set, other.id)),
        };
        self.rank.cmp(&other.rank).then_with(tie_breaker)
    }
}
