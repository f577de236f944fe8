//! A set's PersistentVolumeClaims. In doubt, a claim is kept.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt, pod::PvcVolume};
use drover_runtime::{Write, spec};
use kube::{ResourceExt, core::SelectorExt};
use serde_json::json;

use super::{claim_template::argo_cd_annotations, membership::owners};
use crate::{
    Options,
    api::{CollaSet, keys},
    caches::Namespace,
    claim::{Claim, Fit, KEPT_BY, SUPERSEDED, TEMPLATE_HASH},
    pod::{Pod, instance_id},
    revision::{Blueprint, ClaimTemplate, History},
};

const DELETED_PVC: &str = "DeletedPVC";

/// Every deletion of a claim is reported, with the `field` of the retention policy that asks for it.
fn deletion_event(claim: &Claim, field: &str) -> Cause {
    let policy = format!("persistentVolumeClaimRetentionPolicy.{field} is Delete");
    Cause::new(
        DELETED_PVC,
        format!("Deleted PVC {}, because {policy}", claim.name()),
    )
}

fn delete(claim: &Claim, field: &str) -> Write {
    let event = deletion_event(claim, field);
    Write::delete(claim).with_warning(&event.reason, event.message)
}

pub(super) struct Claims {
    pub(super) set: Arc<CollaSet>,
    /// Whether `claimUpdatePolicy` lets an update give a pod new, empty claims.
    pub(super) may_recreate: bool,
    /// By name, the set's claims and those that no set holds.
    known: BTreeMap<String, Arc<Claim>>,
    /// The same by id, without those that are being deleted or were excluded.
    by_id: BTreeMap<i64, Vec<Arc<Claim>>>,
}

impl Claims {
    pub(super) fn of(set: &Arc<CollaSet>, namespace: &impl Namespace, options: &Options) -> Self {
        let mut ownerless = namespace.claims_of("");
        if ownerless
            .iter()
            .any(|claim| claim.holder().is_some_and(|uid| uid != set.uid_str()))
        {
            let sets = namespace.sets();
            let others: HashSet<_> = sets
                .iter()
                .map(|set| set.uid_str())
                .filter(|uid| *uid != set.uid_str())
                .collect();
            ownerless.retain(|claim| claim.holder().is_none_or(|uid| !others.contains(uid)));
        }
        let all = namespace
            .claims_of(set.uid_str())
            .into_iter()
            .chain(ownerless);
        let known: BTreeMap<_, _> = all.map(|claim| (claim.name().to_owned(), claim)).collect();
        let mut by_id = BTreeMap::<_, Vec<_>>::new();
        let selector = set
            .spec
            .selector
            .as_ref()
            .and_then(|selector| spec::selector("", selector).ok());
        for claim in known
            .values()
            .filter(|claim| !claim.is_terminating() && claim.label(keys::ORPHANED).is_none())
        {
            let is_adoptable = claim.label(TEMPLATE_HASH).is_some()
                && selector.as_ref().is_some_and(|s| s.matches(claim.labels()));
            if let Some(id) = instance_id(&**claim)
                .filter(|_| claim.holder() == Some(set.uid_str()) || is_adoptable)
            {
                by_id.entry(id).or_default().push(claim.clone());
            }
        }
        let policy = Some(&set.spec.claim_update_policy).filter(|policy| !policy.is_empty());
        let may_recreate = policy.unwrap_or(&options.claim_update_policy) == "Recreate";
        Self {
            set: set.clone(),
            may_recreate,
            known,
            by_id,
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<&Claim> {
        self.known.get(name).map(|claim| &**claim)
    }

    pub(super) fn is_ours(&self, claim: &Claim) -> bool {
        claim.holder() == Some(self.set.uid_str())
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
        let brought: HashSet<_> = pods
            .iter()
            .flat_map(|pod| self.mounted_by(pod))
            .map(|claim| claim.name())
            .collect();
        let has_others =
            |claims: &[Arc<Claim>]| claims.iter().any(|claim| !brought.contains(claim.name()));
        self.by_id
            .iter()
            .filter(|(_, claims)| has_others(claims))
            .map(|(id, _)| *id)
            .collect()
    }

    fn of_id(&self, id: i64) -> impl Iterator<Item = &Claim> {
        self.by_id
            .get(&id)
            .into_iter()
            .flatten()
            .map(|claim| &**claim)
    }

    fn mounted_by<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Claim> {
        pod.view
            .spec
            .claims
            .iter()
            .filter_map(|volume| Some(&**self.known.get(&volume.claim_name)?))
    }

    fn of_template<'a>(&'a self, id: i64, template: &str) -> impl Iterator<Item = &'a Claim> {
        self.of_id(id)
            .filter(move |claim| claim.template_name(self.set.name()) == Some(template))
    }

    /// The set's claim for `id` and `template` that `pod` mounts as the volume of that name.
    pub(super) fn mounted_as(&self, id: i64, pod: &Pod, template: &str) -> Option<&Claim> {
        let volume = pod
            .view
            .spec
            .claims
            .iter()
            .find(|volume| volume.name == template)?;
        self.of_template(id, template)
            .find(|claim| claim.name() == volume.claim_name && self.is_ours(claim))
    }

    /// Of the claims for `id` and `template` that are `usable`, the one that has the data.
    pub(super) fn best(
        &self,
        id: i64,
        template: &ClaimTemplate,
        history: &History,
        usable: impl Fn(&Claim) -> bool,
    ) -> Option<&Claim> {
        self.of_template(id, &template.name)
            .filter(|claim| usable(claim))
            .min_by_key(|claim| {
                let is_exact = claim.fit(template, history, false) == Fit::Exact;
                // Of one template's claims the oldest was mounted, and of different templates' the newest.
                let created = claim
                    .creation_timestamp()
                    .map_or(0, |time| time.0.as_second());
                (
                    claim.is_superseded(),
                    !is_exact,
                    !self.is_ours(claim),
                    if is_exact { created } else { -created },
                )
            })
    }

    /// Those that `whenScaled` lets us delete.
    fn deletable(&self, id: i64) -> impl Iterator<Item = &Claim> {
        self.of_id(id)
            .filter(|claim| !self.set.retains_claims_when_scaled() && self.is_ours(claim))
    }

    /// The deletions that are due when `id` is given up.
    pub(super) fn leaving_with(&self, id: i64) -> impl Iterator<Item = Write> {
        self.deletable(id).map(|claim| delete(claim, "whenScaled"))
    }

    /// Those that `whenDeleted` lets us delete.
    fn owned(&self) -> impl Iterator<Item = &Claim> {
        let all = self.known.values().map(|claim| &**claim);
        all.filter(|claim| {
            !self.set.retains_claims_when_deleted()
                && self.is_ours(claim)
                && claim.controller().is_some()
        })
    }

    /// The deletions that are due when the set is deleted.
    pub(super) fn leaving_with_the_set(&self) -> impl Iterator<Item = Write> {
        self.owned()
            .filter(|claim| !claim.is_terminating())
            .map(|claim| delete(claim, "whenDeleted"))
    }

    /// The events for those, where the garbage collector deletes them.
    pub(super) fn events_of_the_sets_deletion(&self) -> impl Iterator<Item = Cause> {
        self.owned()
            .map(|claim| deletion_event(claim, "whenDeleted"))
    }

    /// Makes a claim the set's, in the way that `whenDeleted` asks for.
    pub(super) fn hold(&self, claim: &Claim, id: Option<i64>) -> Write {
        let (set, outlives) = (&*self.set, self.set.retains_claims_when_deleted());
        let mut labels = json!({keys::ORPHANED: null});
        id.into_iter()
            .for_each(|id| labels[keys::INSTANCE_ID] = id.to_string().into());
        let mut annotations = if outlives {
            argo_cd_annotations(|key| claim.annotation(key))
        } else {
            Default::default()
        };
        annotations.insert(KEPT_BY.into(), json!(outlives.then(|| set.uid_str())));
        let metadata = json!({"ownerReferences": owners(claim, set, !outlives), "labels": labels, "annotations": annotations});
        let write = Write::patch(claim, json!({"metadata": metadata}));
        if outlives { write } else { write.if_alive(set) }
    }

    /// For the claims that are held otherwise than `whenDeleted` asks.
    pub(super) fn policy_changes(&self) -> impl Iterator<Item = Write> {
        let outlives = self.set.retains_claims_when_deleted();
        let has_wrong_ownership = move |claim: &&Arc<Claim>| {
            let looks_prunable =
                || outlives && !argo_cd_annotations(|key| claim.annotation(key)).is_empty();
            self.is_ours(claim)
                && !claim.is_terminating()
                && (claim.controller().is_some() == outlives || looks_prunable())
        };
        let may_change = outlives || !self.set.is_terminating();
        self.known
            .values()
            .filter(move |_| may_change)
            .filter(has_wrong_ownership)
            .map(|claim| self.hold(claim, None))
    }

    /// Where `id` has several claims of one template, marks those that its pod does not mount, so that
    /// its next pod gets the same one.
    pub(super) fn superseded_patches<'a>(
        &'a self,
        id: i64,
        pod: &'a Pod,
    ) -> impl Iterator<Item = Write> {
        self.of_id(id).filter(|claim| self.is_ours(claim)).filter_map(move |claim| {
            let mounted = self.mounted_as(id, pod, claim.template_name(self.set.name())?)?;
            let is_superseded = mounted.name() != claim.name();
            let mark = || json!({"metadata": {"annotations": {SUPERSEDED: is_superseded.then_some("true")}}});
            (is_superseded != claim.is_superseded()).then(|| Write::patch(claim, mark()))
        })
    }

    /// Gives the claims of a pod that was taken in to its id. `is_per_pod` tells them from those that
    /// its template mounts by name.
    pub(super) fn followers<'a>(
        &'a self,
        id: i64,
        pod: &'a Pod,
        is_per_pod: impl Fn(&PvcVolume, &Claim) -> bool + 'a,
    ) -> impl Iterator<Item = Write> {
        let claims = pod.view.spec.claims.iter().filter_map(move |volume| {
            self.known.get(&volume.claim_name).filter(|claim| {
                is_per_pod(volume, claim)
                    && claim.template_name(self.set.name()) == Some(&volume.name)
            })
        });
        claims
            .filter(move |claim| {
                !claim.is_terminating()
                    && (!self.is_ours(claim) || instance_id(&***claim) != Some(id))
            })
            .map(move |claim| self.hold(claim, Some(id)))
    }

    /// Deletes the claims of `id` that its pod, of `blueprint`, has left behind for new ones.
    pub(super) fn outdated<'a>(
        &'a self,
        id: i64,
        blueprint: &'a Blueprint,
        mounts: &'a HashMap<&str, usize>,
        history: &'a History,
    ) -> impl Iterator<Item = Write> {
        let is_wanted = move |claim: &Claim| {
            blueprint.claims.iter().any(|template| {
                claim.template_name(self.set.name()) == Some(&template.name)
                    && claim.fit(template, history, false) == Fit::Exact
            })
        };
        self.deletable(id)
            .filter(move |claim| {
                self.may_recreate && !mounts.contains_key(claim.name()) && !is_wanted(claim)
            })
            .map(|claim| delete(claim, "whenScaled"))
    }

    pub(super) fn exclusions<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = Write> {
        self.mounted_by(pod).filter(|claim| self.is_ours(claim)).map(|claim| {
            let mut annotations = argo_cd_annotations(|key| claim.annotation(key));
            annotations.insert(KEPT_BY.into(), json!(null));
            let owners = owners(claim, &self.set, false);
            let metadata = json!({"ownerReferences": owners, "labels": {keys::ORPHANED: "true"}, "annotations": annotations});
            Write::patch(claim, json!({"metadata": metadata}))
        })
    }
}
