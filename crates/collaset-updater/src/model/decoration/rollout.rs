//! Chooses the revision of a decoration that each pod should have.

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
        context::Context,
        pod::Pod,
        revision::{Content, DecorationRevision, Revisions, Variant, decoration_fields},
    },
    reasons,
};

/// A set with its ResourceContext and its active pods.
pub(crate) struct SetWithPods {
    pub(crate) set: Arc<CollaSet>,
    pub(crate) context: Option<Arc<Context>>,
    pub(crate) pods: Vec<Arc<Pod>>,
}

/// An instance of a set, which may or may not have a pod.
#[derive(Clone, Copy)]
pub(crate) struct InstanceRef<'a> {
    pub(crate) set: &'a str,
    pub(crate) id: i64,
    /// The labels of the instance's pod, or of the pod that it is about to get.
    pub(crate) labels: &'a BTreeMap<String, String>,
    pub(crate) present: &'a Variant,
    pub(crate) lacks_pod: bool,
}

/// Whether the rollout of `decoration` depends on the pods of all sets in the namespace.
pub(crate) fn has_partition(decoration: &PodDecoration) -> bool {
    decoration
        .spec
        .update_strategy
        .rolling_update
        .as_ref()
        .is_some_and(|rolling| rolling.partition.is_some())
}

/// The decorations that a pod with these labels has once all rollouts are complete.
pub(crate) fn latest_revisions(
    decorations: &[Arc<PodDecoration>],
    labels: &BTreeMap<String, String>,
) -> Vec<DecorationRevision> {
    let latest = |decoration: &Arc<PodDecoration>| {
        let (selector, revision) = (
            strategy::selector(decoration).ok()??,
            updated_revision(decoration),
        );
        let applies =
            !decoration.is_terminating() && !revision.is_empty() && selector.matches(labels);
        applies.then(|| DecorationRevision {
            name: decoration.name().into(),
            revision: revision.into(),
        })
    };
    decorations.iter().filter_map(latest).collect()
}

fn updated_revision(decoration: &PodDecoration) -> &str {
    decoration
        .status
        .as_ref()
        .map_or("", |status| &status.updated_revision)
}

/// The rollouts of the decorations of a namespace that are not terminating.
pub(crate) struct Rollouts(Vec<Rollout>);

impl Rollouts {
    pub(crate) fn new(
        decorations: &[Arc<PodDecoration>],
        revisions: &Revisions,
        sets: &[SetWithPods],
    ) -> Self {
        let rollout = |decoration: &Arc<PodDecoration>| {
            let updated = updated_revision(decoration);
            // After a refused spec, the status has the new generation and the last valid revision.
            let content = decoration_fields(&decoration.spec)
                .and_then(|fields| Content::parse_decoration(&fields));
            let is_stored =
                is_observed(decoration)
                    && revisions.get(updated).zip(content.ok()).is_some_and(
                        |(revision, content)| revision.is_equivalent_to(&content.normalized()),
                    );
            Rollout::new(decoration.clone(), is_stored.then_some(updated), sets)
        };
        Self(
            decorations
                .iter()
                .filter(|decoration| !decoration.is_terminating())
                .map(rollout)
                .collect(),
        )
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `variant` has the updated revision of a decoration whose rollout is not over.
    pub(crate) fn is_rolling_out(&self, variant: &Variant) -> bool {
        self.0.iter().any(|rollout| {
            let current = rollout
                .decoration
                .status
                .as_ref()
                .map_or("", |status| &status.current_revision);
            current != rollout.updated
                && variant.decoration(rollout.decoration.name()) == Some(&rollout.updated)
        })
    }

    /// Why a new instance with these labels must wait: a new decoration is about to get its first
    /// revision. A decoration that has been found invalid does not delay any pod.
    pub(crate) fn waiting_for(&self, labels: &BTreeMap<String, String>) -> Option<Cause> {
        let is_new =
            |rollout: &&Rollout| rollout.updated.is_empty() && !is_observed(&rollout.decoration);
        let decoration = &self
            .0
            .iter()
            .filter(is_new)
            .find(|rollout| rollout.matches(labels))?
            .decoration;
        let ready = decoration
            .status
            .as_ref()
            .and_then(|status| conditions::find(&status.conditions, READY));
        let why = ready
            .map(|ready| format!(": {}", ready.message))
            .unwrap_or_default();
        Some(Cause::new(
            reasons::DECORATION_NOT_READY,
            format!("PodDecoration {} has no revision{why}", decoration.name()),
        ))
    }

    pub(crate) fn desired(
        &self,
        instance: InstanceRef<'_>,
    ) -> impl Iterator<Item = DecorationRevision> {
        self.0.iter().filter_map(move |rollout| {
            Some(DecorationRevision {
                name: rollout.decoration.name().into(),
                revision: rollout.desired(instance)?.into(),
            })
        })
    }
}

fn is_observed(decoration: &PodDecoration) -> bool {
    decoration
        .status
        .as_ref()
        .is_some_and(|status| status.observed_generation == decoration.metadata.generation)
}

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

    pub(crate) fn desired<'a>(&'a self, instance: InstanceRef<'a>) -> Option<&'a str> {
        let present = instance.present.decoration(self.decoration.name());
        let current = self
            .decoration
            .status
            .as_ref()
            .map_or("", |status| &status.current_revision);
        let is_chosen = match &self.strategy {
            None if !instance.lacks_pod => return present,
            _ if !self.matches(instance.labels) => return None,
            None => false,
            Some(Strategy::All) => true,
            // Reverting the template ends a canary.
            Some(_) if current == self.updated => true,
            Some(Strategy::Selected(selector)) => selector.matches(instance.labels),
            Some(Strategy::Partition(_)) => self
                .chosen
                .get(instance.set)
                .is_some_and(|ids| ids.contains(&instance.id)),
        };
        let is_rolling_update = self
            .decoration
            .spec
            .update_strategy
            .rolling_update
            .is_some();
        let fallback = if is_rolling_update {
            current
        } else {
            &self.updated
        };
        Some(if is_chosen {
            &self.updated
        } else {
            present.unwrap_or(fallback)
        })
        .filter(|revision| !revision.is_empty())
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
        let mut pods: HashMap<_, _> = pods
            .iter()
            .filter_map(|pod| Some((pod.instance_id?, pod.clone())))
            .collect();
        let (name, matches_template) =
            (self.decoration.name(), self.matches(&set.template_labels()));
        let staying = context
            .entries_of(set.name())
            .filter(|(_, entry)| entry.is_replica());
        let candidates = staying.filter_map(|(id, entry)| {
            let pod = pods.remove(&id);
            let next = entry
                .replacement
                .and_then(|id| context.get(id))
                .unwrap_or(entry)
                .variant
                .decoration(name);
            let present = pod.as_ref().map_or(&entry.variant, |pod| &pod.variant);
            let rank = (
                present.decoration(name) != Some(&self.updated),
                next != Some(&self.updated),
                *present.revision != *set.updated_revision(),
                Reverse(present.decoration(name).map(str::to_owned)),
                pod.as_ref().map(|pod| pod.is_available()),
            );
            let matches = pod
                .as_ref()
                .map_or(matches_template || next.is_some(), |pod| {
                    self.matches(pod.labels())
                });
            matches.then(|| Candidate {
                rank,
                pod,
                set: set.name(),
                id,
            })
        });
        candidates.collect()
    }
}

struct Candidate<'a> {
    rank: (bool, bool, bool, Reverse<Option<String>>, Option<bool>),
    pod: Option<Arc<Pod>>,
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
        self.rank
            .cmp(&other.rank)
            .then_with(|| match (&self.pod, &other.pod) {
                (Some(a), Some(b)) => pod::compare(ORDER, &a.view, &b.view),
                _ => (self.set, self.id).cmp(&(other.set, other.id)),
            })
    }
}
