//! A set's PersistentVolumeClaims. In doubt, a claim is kept.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use drover_core::{meta::MetaExt, pod::ClaimVolume};
use drover_runtime::{Write, spec, template::controlled_by};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use serde_json::{Map, Value, json};

use super::membership::owners;
use crate::{
    api::{CollaSet, keys},
    caches::Namespace,
    claim::{Claim, KEPT_BY, TEMPLATE_HASH, TEMPLATE_NAME},
    pod::{Pod, instance_id},
    revision::{Blueprint, ClaimTemplate, History},
};

/// Anything but a plain request to delete keeps them.
fn retains(policy: &str) -> bool {
    !matches!(policy, "" | "Delete")
}

fn outlives(set: &CollaSet) -> bool {
    retains(&set.spec.scale_strategy.persistent_volume_claim_retention_policy.when_deleted)
}

pub(super) struct Claims {
    set: Arc<CollaSet>,
    /// By name, the set's claims and those that no set holds.
    known: BTreeMap<String, Arc<Claim>>,
    /// The same by id, without those that are being deleted or were excluded.
    by_id: BTreeMap<i64, Vec<Arc<Claim>>>,
}

/// How a new pod gets a claim.
pub(super) enum Supply<'a> {
    Ready(&'a str),
    Adopt(Box<Write>),
    Missing,
}

impl Claims {
    pub(super) fn of(set: &Arc<CollaSet>, namespace: &impl Namespace) -> Self {
        let mut ownerless = namespace.claims_of("");
        if ownerless.iter().any(|claim| claim.holder().is_some_and(|uid| uid != set.id())) {
            let sets = namespace.sets();
            let others: HashSet<_> = sets.iter().map(|set| set.id()).filter(|uid| *uid != set.id()).collect();
            ownerless.retain(|claim| claim.holder().is_none_or(|uid| !others.contains(uid)));
        }
        let all = namespace.claims_of(set.id()).into_iter().chain(ownerless);
        let known: BTreeMap<_, _> = all.map(|claim| (claim.name().to_owned(), claim)).collect();
        let mut by_id = BTreeMap::<_, Vec<_>>::new();
        let selector = set.spec.selector.as_ref().and_then(|selector| spec::selector("", selector).ok());
        for claim in
            known.values().filter(|claim| !claim.is_terminating() && claim.label(keys::ORPHANED).is_none())
        {
            let is_heirloom = claim.label(TEMPLATE_HASH).is_some()
                && selector.as_ref().is_some_and(|s| s.matches(claim.labels()));
            if let Some(id) =
                instance_id(&**claim).filter(|_| claim.holder() == Some(set.id()) || is_heirloom)
            {
                by_id.entry(id).or_default().push(claim.clone());
            }
        }
        Self { set: set.clone(), known, by_id }
    }

    fn is_ours(&self, claim: &Claim) -> bool {
        claim.holder() == Some(self.set.id())
    }

    pub(super) fn is_ours_or_unheld(&self, claim: &Claim) -> bool {
        self.known.contains_key(claim.name())
    }

    /// The ids whose next pod may find data.
    pub(super) fn ids(&self) -> HashSet<i64> {
        self.by_id.keys().copied().collect()
    }

    /// The same, not counting the claims that `pods` bring along.
    pub(super) fn ids_but_those_of(&self, pods: &[Arc<Pod>]) -> HashSet<i64> {
        let brought: HashSet<_> =
            pods.iter().flat_map(|pod| self.mounted_by(pod)).map(|claim| claim.name()).collect();
        let has_others = |claims: &[Arc<Claim>]| claims.iter().any(|claim| !brought.contains(claim.name()));
        self.by_id.iter().filter(|(_, claims)| has_others(claims)).map(|(id, _)| *id).collect()
    }

    fn of_id(&self, id: i64) -> impl Iterator<Item = &Claim> {
        self.by_id.get(&id).into_iter().flatten().map(|claim| &**claim)
    }

    fn mounted_by<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Claim> {
        pod.view.spec.claims.iter().filter_map(|volume| Some(&**self.known.get(&volume.claim_name)?))
    }

    /// Those to delete when `id` is given up.
    pub(super) fn leaving_with(&self, id: i64) -> impl Iterator<Item = &Claim> {
        let deletes =
            !retains(&self.set.spec.scale_strategy.persistent_volume_claim_retention_policy.when_scaled);
        self.of_id(id).filter(move |claim| deletes && self.is_ours(claim))
    }

    fn serves(&self, claim: &Claim, template: &ClaimTemplate, history: &History) -> bool {
        claim.template_name(self.set.name()) == Some(&template.name) && claim.serves(template, history)
    }

    pub(super) fn supply(&self, id: i64, template: &ClaimTemplate, history: &History) -> Supply<'_> {
        let serving = self.of_id(id).filter(|claim| self.serves(claim, template, history));
        // Of several, the oldest has the data.
        match serving.min_by_key(|claim| (!self.is_ours(claim), claim.creation_timestamp())) {
            Some(claim) if self.is_ours(claim) => Supply::Ready(claim.name()),
            Some(claim) => Supply::Adopt(Box::new(self.hold(claim, Some(id)))),
            None => Supply::Missing,
        }
    }

    /// Makes a claim the set's, in the way that `whenDeleted` asks for.
    fn hold(&self, claim: &Claim, id: Option<i64>) -> Write {
        let set = &*self.set;
        let mut labels = json!({keys::ORPHANED: null});
        id.into_iter().for_each(|id| labels[keys::INSTANCE_ID] = id.to_string().into());
        let annotations = json!({KEPT_BY: outlives(set).then(|| set.id())});
        let metadata = json!({"ownerReferences": owners(claim, set, !outlives(set)), "labels": labels, "annotations": annotations});
        let write = Write::patch(claim, json!({"metadata": metadata}));
        if outlives(set) { write } else { write.if_alive(set) }
    }

    /// For the claims that are held otherwise than `whenDeleted` asks.
    pub(super) fn policy_changes(&self) -> impl Iterator<Item = Write> {
        let outlives = outlives(&self.set);
        let is_misheld = move |claim: &&Arc<Claim>| {
            self.is_ours(claim) && !claim.is_terminating() && claim.controller().is_some() == outlives
        };
        let may_change = outlives || !self.set.is_terminating();
        self.known.values().filter(move |_| may_change).filter(is_misheld).map(|claim| self.hold(claim, None))
    }

    /// Gives the claims of a pod that was taken in to its id. `is_per_pod` tells them from those that
    /// its template mounts by name.
    pub(super) fn followers<'a>(
        &'a self,
        id: i64,
        pod: &'a Pod,
        is_per_pod: impl Fn(&ClaimVolume, &Claim) -> bool + 'a,
    ) -> impl Iterator<Item = Write> {
        let claims = pod.view.spec.claims.iter().filter_map(move |volume| {
            self.known.get(&volume.claim_name).filter(|claim| {
                is_per_pod(volume, claim) && claim.template_name(self.set.name()) == Some(&volume.name)
            })
        });
        claims
            .filter(move |claim| {
                !claim.is_terminating() && (!self.is_ours(claim) || instance_id(&***claim) != Some(id))
            })
            .map(move |claim| self.hold(claim, Some(id)))
    }

    /// Deletes the claims of `id` that its pod, of `blueprint`, neither mounts nor could.
    pub(super) fn outdated<'a>(
        &'a self,
        id: i64,
        blueprint: &'a Blueprint,
        mounts: &'a HashMap<&str, usize>,
        history: &'a History,
    ) -> impl Iterator<Item = Write> {
        self.leaving_with(id)
            .filter(|claim| !mounts.contains_key(claim.name()))
            .filter(|claim| !blueprint.claims.iter().any(|template| self.serves(claim, template, history)))
            .map(Write::delete)
    }

    pub(super) fn exclusions<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = Write> {
        self.mounted_by(pod).filter(|claim| self.is_ours(claim)).map(|claim| {
            let owners = owners(claim, &self.set, false);
            let metadata = json!({"ownerReferences": owners, "labels": {keys::ORPHANED: "true"}, "annotations": {KEPT_BY: null}});
            Write::patch(claim, json!({"metadata": metadata}))
        })
    }
}

/// The claim of `template` for `id`.
pub(super) fn render(set: &CollaSet, selector: &Selector, template: &ClaimTemplate, id: i64) -> Value {
    let part = |key: &str| template.written["metadata"][key].as_object().cloned().unwrap_or_else(Map::new);
    let (mut labels, mut annotations) = (part("labels"), part("annotations"));
    // Whatever the selector looks at, so that a later set with that selector finds the claim.
    let selected: HashSet<_> =
        selector.clone().into_iter().map(|expression| spec::key_of(&expression).to_owned()).collect();
    labels.extend(
        set.template_labels()
            .into_iter()
            .filter(|(key, _)| selected.contains(key))
            .map(|(key, value)| (key, value.into())),
    );
    labels.remove(keys::ORPHANED);
    let ours = [
        (keys::CONTROL, "true"),
        (keys::INSTANCE_ID, &id.to_string()),
        (TEMPLATE_NAME, &template.name),
        (TEMPLATE_HASH, &template.hash),
    ];
    labels.extend(ours.map(|(key, value)| (key.to_owned(), json!(value))));
    annotations.remove(KEPT_BY);
    annotations.extend(outlives(set).then(|| (KEPT_BY.to_owned(), json!(set.id()))));
    let metadata = json!({
        "generateName": format!("{}-{}-", set.name(), template.name),
        "labels": labels,
        "annotations": annotations,
        "finalizers": template.written["metadata"]["finalizers"],
        "ownerReferences": Vec::from_iter((!outlives(set)).then(|| controlled_by(set))),
    });
    json!({"metadata": metadata, "spec": template.written["spec"]})
}
