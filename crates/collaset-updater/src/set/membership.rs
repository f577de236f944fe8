//! Pods that join a set or leave it, and keep running.

use std::{collections::HashSet, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{View, Write, spec, template::controlled_by};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{ResourceExt, core::SelectorExt};
use serde_json::{Value, json};

use super::{
    Observed,
    roster::{Course, Extra, Roster, Slot},
};
use crate::{
    api::{CollaSet, keys},
    caches::Namespace,
    claim::Claim,
    pod::Pod,
    revision::History,
};

impl Roster {
    pub(super) fn settle_membership(&mut self, observed: &Observed, namespace: &impl Namespace) {
        let unnumbered = self.extras.extract_if(.., |(pod, extra)| {
            *extra == Extra::Unnumbered && pod.is_live()
        });
        let mut newcomers: Vec<_> = unnumbered.map(|(pod, _)| pod).collect();
        if !self.set.spec.paused && self.goal.has_valid_lists {
            self.exclude(namespace);
            let adopted: HashSet<_> = adoptable(observed).map(|pod| pod.uid_str()).collect();
            newcomers.extend(
                self.included(observed, namespace)
                    .into_iter()
                    .filter(|pod| !adopted.contains(pod.uid_str())),
            );
        }
        if newcomers.is_empty() {
            return;
        }
        // The id is stored first, so on the next pass it is found as a vacant one.
        let has_claims = observed.claims.ids_but_those_of(&newcomers);
        let is_open = |(id, slot): &(&i64, &Slot)| {
            slot.counts() && slot.pod.is_none() && !slot.is_paired() && !has_claims.contains(id)
        };
        let mut open: Vec<_> = self
            .slots
            .iter()
            .filter(is_open)
            .map(|(id, _)| *id)
            .rev()
            .collect();
        for pod in newcomers {
            let id = open.pop().unwrap_or_else(|| {
                self.allocate(pod.variant.clone(), |id| !has_claims.contains(&id))
                    .0
            });
            if let Some(slot) = self.slots.get_mut(&id) {
                (slot.entry.variant, slot.pod, slot.course) =
                    (pod.variant.clone(), Some(pod.clone()), Course::Seat);
            }
        }
    }

    fn exclude(&mut self, namespace: &impl Namespace) {
        let (set, scale) = (&*self.set, &self.set.spec.scale_strategy);
        let listed: HashSet<_> = scale.pod_to_exclude.iter().map(String::as_str).collect();
        for slot in self
            .slots
            .values_mut()
            .filter(|slot| !matches!(slot.course, Course::Seat))
        {
            let Some(pod) = slot
                .live()
                .filter(|pod| pod.has(keys::TO_EXCLUDE) || listed.contains(pod.name()))
            else {
                continue;
            };
            let name = pod.name().to_owned();
            let may_go = |claim: Arc<Claim>| {
                claim
                    .holder()
                    .map_or(claim.label(keys::ORPHANED).is_some(), |uid| {
                        uid == set.uid_str()
                    })
            };
            let foreign = pod
                .view
                .spec
                .claims
                .iter()
                .find(|volume| !namespace.claim(&volume.claim_name).is_some_and(may_go));
            let refusal = |why: &str| {
                Cause::new(
                    "ExcludeNotAllowed",
                    format!("pod {name} cannot be excluded: {why}"),
                )
            };
            let refused = if scale.pod_to_include.contains(&name) {
                Some(Cause::new(
                    "DupExIncludedTarget",
                    format!("pod {name} is both labelled to-exclude and in podToInclude"),
                ))
            } else if set.has_sequence_names() {
                Some(refusal("its successor needs its name"))
            } else {
                foreign.map(|volume| {
                    refusal(&format!("its claim {} is not the set's", volume.claim_name))
                })
            };
            self.warnings.extend(refused.clone());
            if !slot.is_doomed() && !scale.pod_to_delete.contains(&name) {
                slot.held_exclusion =
                    refused.or_else(|| slot.is_paired().then(|| refusal("it is one of a pair")));
                if slot.held_exclusion.is_none() {
                    slot.course = Course::Exclude;
                }
            }
        }
    }

    fn included(&mut self, observed: &Observed, namespace: &impl Namespace) -> Vec<Arc<Pod>> {
        let mut pods = Vec::<Arc<Pod>>::new();
        let mut seen = HashSet::new();
        for name in self
            .set
            .spec
            .scale_strategy
            .pod_to_include
            .iter()
            .filter(|name| seen.insert(*name))
        {
            let pod = namespace.pod(name);
            if pod
                .as_ref()
                .and_then(|pod| pod.controller())
                .is_some_and(|owner| owner.uid == self.set.uid_str())
            {
                continue;
            }
            let is_free = |claim: Arc<Claim>| {
                self.goal.selector.matches(claim.labels())
                    && observed.claims.is_ours_or_unheld(&claim)
            };
            let why =
                match pod {
                    None => format!("there is none with the label {}", keys::CONTROL),
                    Some(pod) if !pod.is_live() => "it has ended".into(),
                    Some(pod) if pod.controller().is_some() => "it has another controller".into(),
                    Some(pod) if !self.goal.selector.matches(pod.labels()) => {
                        "spec.selector does not match it".into()
                    }
                    Some(pod) => {
                        match pod.view.spec.claims.iter().find(|volume| {
                            !namespace.claim(&volume.claim_name).is_some_and(is_free)
                        }) {
                            Some(volume) => {
                                format!(
                                    "its claim {} is another's, or lacks the set's labels",
                                    volume.claim_name
                                )
                            }
                            None => {
                                pods.push(pod.clone());
                                continue;
                            }
                        }
                    }
                };
            self.warnings.push(Cause::new(
                "IncludeNotAllowed",
                format!("pod {name:?} cannot be included: {why}"),
            ));
        }
        pods
    }
}

/// The ownerless pods that a set of this name has made and has not excluded, as a restore from a backup or
/// an orphaning deletion leaves them.
pub(super) fn adoptable(observed: &Observed) -> impl Iterator<Item = &Arc<Pod>> {
    let set = &*observed.set;
    let selector = set
        .spec
        .selector
        .as_ref()
        .and_then(|selector| spec::selector("", selector).ok());
    observed.ownerless.iter().filter(move |pod| {
        pod.instance.is_some()
            && !pod.has(keys::ORPHANED)
            && !pod.is_terminating()
            && History::is_named_after(set, &pod.variant.revision)
            && selector
                .as_ref()
                .is_some_and(|selector| selector.matches(pod.labels()))
    })
}

/// The owners of `object`, with `set` among them or not.
pub(super) fn owners(object: &impl View, set: &CollaSet, is_owned: bool) -> Vec<OwnerReference> {
    let others = object
        .owner_references()
        .iter()
        .filter(|owner| owner.uid != set.uid_str());
    others
        .cloned()
        .chain(is_owned.then(|| controlled_by(set)))
        .collect()
}

/// Its claims follow it.
pub(super) fn seat(pod: &Pod, set: &CollaSet, id: i64) -> Write {
    let labels = json!({keys::INSTANCE_ID: id.to_string(), keys::ORPHANED: null});
    Write::patch(
        pod,
        json!({"metadata": {"ownerReferences": owners(pod, set, true), "labels": labels}}),
    )
    .if_alive(set)
    .with_event(
        "IncludeTarget",
        format!("Took in pod {} as instance {id}", pod.name()),
    )
}

/// The claims go first: with the pod gone, they would be given to its successor.
pub(super) fn exclusion(pod: &Pod, observed: &Observed) -> Vec<Write> {
    let mut writes: Vec<_> = observed.claims.exclusions(pod).collect();
    if writes.is_empty() {
        let labels = json!({keys::ORPHANED: "true", keys::TO_EXCLUDE: null});
        writes.push(
            release(pod, &observed.set, labels)
                .with_event("ExcludeTarget", format!("Excluded pod {}", pod.name())),
        );
    }
    writes
}

pub(super) fn release(pod: &Pod, set: &CollaSet, labels: Value) -> Write {
    Write::patch(
        pod,
        json!({"metadata": {"ownerReferences": owners(pod, set, false), "labels": labels}}),
    )
}
