//! Which revision of a decoration each pod is to have. Sets and the decoration's status both ask here.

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

use super::goal::{self, Pace};
use crate::{
    api::{CollaSet, PodDecoration},
    caches::Namespace,
    pod::Pod,
    revision::{Applied, Content, Variant, content},
};

/// An instance id of a set, whether or not it has a pod.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) set: &'a str,
    pub(crate) id: i64,
    /// Those of its pod, or of the one that it is about to get.
    pub(crate) labels: &'a BTreeMap<String, String>,
    pub(crate) held: &'a Variant,
    pub(crate) is_vacant: bool,
}

/// The decorations of a namespace that apply.
#[derive(Default)]
pub(crate) struct Decorations(Vec<Rollout>);

impl Decorations {
    pub(crate) fn of(namespace: &impl Namespace) -> Self {
        let in_force = namespace
            .decorations()
            .into_iter()
            .filter(|decoration| !decoration.is_terminating());
        let rollout = |decoration: Arc<PodDecoration>| {
            let status = decoration.status.as_ref();
            let updated = status
                .map(|status| status.updated_revision.clone())
                .unwrap_or_default();
            // After a refusal, the status has the present generation and the last good revision.
            let content = Content::parse_decoration(&content::of_decoration(&decoration.spec)).ok();
            let is_current = is_observed(&decoration)
                && namespace
                    .revision(&updated)
                    .zip(content)
                    .is_some_and(|(revision, content)| revision.holds(&content));
            Rollout::new(decoration, updated, is_current, namespace)
        };
        Self(in_force.map(rollout).collect())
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

    /// What a pod with these labels has when all rollouts are over.
    pub(crate) fn latest_for(&self, labels: &BTreeMap<String, String>) -> Vec<Applied> {
        let matching = self
            .0
            .iter()
            .filter(|rollout| !rollout.updated.is_empty() && rollout.matches(labels));
        matching
            .map(|rollout| Applied {
                name: rollout.decoration.name().into(),
                revision: rollout.updated.clone(),
            })
            .collect()
    }

    /// Why a new id with these labels must wait: a new decoration is about to get its first revision. One
    /// that has been found invalid keeps no pod waiting.
    pub(crate) fn awaited(&self, labels: &BTreeMap<String, String>) -> Option<Cause> {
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
            "DecorationNotReady",
            format!("PodDecoration {} has no revision{why}", decoration.name()),
        ))
    }

    pub(crate) fn wanted(&self, place: Place<'_>) -> impl Iterator<Item = Applied> {
        self.0.iter().filter_map(move |rollout| {
            Some(Applied {
                name: rollout.decoration.name().into(),
                revision: rollout.wanted(place)?.into(),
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

pub(super) struct Rollout {
    decoration: Arc<PodDecoration>,
    selector: Option<Selector>,
    updated: String,
    /// `None` while the spec is invalid or has no revision, when pods keep what they have.
    pace: Option<Pace>,
    /// Under a partition, the ids of each set that are updated.
    chosen: HashMap<String, HashSet<i64>>,
}

impl Rollout {
    pub(super) fn new(
        decoration: Arc<PodDecoration>,
        updated: String,
        is_current: bool,
        namespace: &impl Namespace,
    ) -> Self {
        let mut rollout = Self {
            selector: goal::selector(&decoration).ok().flatten(),
            pace: goal::pace(&decoration)
                .ok()
                .filter(|_| is_current && !updated.is_empty()),
            chosen: HashMap::new(),
            decoration,
            updated,
        };
        if let Some(Pace::AllBut(partition)) = rollout.pace {
            let sets = namespace.sets();
            let mut candidates: Vec<_> = sets
                .iter()
                .flat_map(|set| rollout.candidates(set, namespace))
                .collect();
            candidates.sort_by(Candidate::compare);
            candidates.truncate(candidates.len().saturating_sub(partition));
            for Candidate { set, id, .. } in candidates {
                rollout.chosen.entry(set.to_owned()).or_default().insert(id);
            }
        }
        rollout
    }

    pub(super) fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.selector
            .as_ref()
            .is_some_and(|selector| selector.matches(labels))
    }

    pub(super) fn wanted<'a>(&'a self, place: Place<'a>) -> Option<&'a str> {
        let held = place.held.decoration(self.decoration.name());
        let current = self
            .decoration
            .status
            .as_ref()
            .map_or("", |status| &status.current_revision);
        let is_chosen = match &self.pace {
            None if !place.is_vacant => return held,
            _ if !self.matches(place.labels) => return None,
            None => false,
            Some(Pace::All) => true,
            // Reverting the template ends a canary.
            Some(_) if current == self.updated => true,
            Some(Pace::Selected(selector)) => selector.matches(place.labels),
            Some(Pace::AllBut(_)) => self
                .chosen
                .get(place.set)
                .is_some_and(|ids| ids.contains(&place.id)),
        };
        let is_paced = self
            .decoration
            .spec
            .update_strategy
            .rolling_update
            .is_some();
        let fallback = if is_paced { current } else { &self.updated };
        Some(if is_chosen {
            &self.updated
        } else {
            held.unwrap_or(fallback)
        })
        .filter(|revision| !revision.is_empty())
    }

    /// An id whose pod is gone keeps its place, and a pair of pods has one.
    fn candidates<'a>(&self, set: &'a CollaSet, namespace: &impl Namespace) -> Vec<Candidate<'a>> {
        let Some(context) = namespace.context(set.context_name()) else {
            return Vec::new();
        };
        let live = namespace
            .pods_of(set.uid_str())
            .into_iter()
            .filter(|pod| pod.is_live());
        let mut pods: HashMap<_, _> = live.filter_map(|pod| Some((pod.instance?, pod))).collect();
        let (name, matches_template) =
            (self.decoration.name(), self.matches(&set.template_labels()));
        let staying = context
            .entries_of(set.name())
            .filter(|(_, entry)| !entry.is_leaving && entry.origin.is_none());
        let candidates = staying.filter_map(|(id, entry)| {
            let pod = pods.remove(&id);
            let next = entry
                .replacement
                .and_then(|id| context.get(id))
                .unwrap_or(entry)
                .variant
                .decoration(name);
            let held = pod.as_ref().map_or(&entry.variant, |pod| &pod.variant);
            let rank = (
                held.decoration(name) != Some(&self.updated),
                next != Some(&self.updated),
                *held.revision != *set.updated_revision(),
                Reverse(held.decoration(name).map(str::to_owned)),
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
    /// The lesser is updated first.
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
