//! A CollaSet's PVCs. A PVC is kept unless a retention policy clearly asks for its deletion.
//!
//! As in a StatefulSet, each replica has PVCs of its own. A label on them holds the replica's id.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt, pod::PvcVolume};
use drover_runtime::Write;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use serde_json::json;

use super::{observe::Observed, ownership, pvc_template::argo_cd_annotations};
use crate::{
    Options,
    api::{CollaSet, keys},
    model::{
        pod::{Pod, instance_id},
        pvc::{KEPT_BY_ANNOTATION, Pvc, SUPERSEDED_ANNOTATION, TEMPLATE_HASH_LABEL, TemplateMatch},
        revision::{History, PvcTemplate},
    },
    reasons,
};

/// The volumes of `pod` that refer to a PVC.
pub(super) fn pvc_volumes(pod: &Pod) -> impl Iterator<Item = &PvcVolume> {
    pod.view.spec.claims.iter()
}

/// Whether `pvc` was created from `template`, or has been patched to match it.
pub(super) fn is_exact_match(pvc: &Pvc, template: &PvcTemplate, history: &History<'_>) -> bool {
    pvc.compare(template, history, false) == TemplateMatch::Exact
}

/// Whether `claimUpdatePolicy` lets an update give a pod new, empty PVCs.
pub(super) fn may_recreate(set: &CollaSet, options: &Options) -> bool {
    let policy = Some(&set.spec.claim_update_policy).filter(|policy| !policy.is_empty());
    policy.unwrap_or(&options.claim_update_policy) == "Recreate"
}

/// Every deletion of a PVC is reported, with the `field` of the retention policy that asks for it.
fn deletion_event(pvc: &Pvc, field: &str) -> Cause {
    let policy = format!("persistentVolumeClaimRetentionPolicy.{field} is Delete");
    let message = format!("Deleted PVC {}, because {policy}", pvc.name());
    Cause::new(reasons::DELETED_PVC, message)
}

fn delete(pvc: &Pvc, field: &str) -> Write {
    let event = deletion_event(pvc, field);
    Write::delete(pvc).with_warning(&event.reason, event.message)
}

pub(super) struct Pvcs<'a> {
    set: &'a CollaSet,
    /// Whether `claimUpdatePolicy` lets an update give a pod new, empty PVCs.
    pub(super) may_recreate: bool,
    /// The set's PVCs, and the PVCs that no set owns.
    by_name: BTreeMap<&'a str, &'a Pvc>,
    /// The PVCs that the set owns or may adopt, except for those that are terminating or whose pod
    /// was excluded from a set.
    by_id: BTreeMap<i64, Vec<&'a Pvc>>,
}

impl<'a> Pvcs<'a> {
    pub(super) fn of(observed: &'a Observed, selector: Option<&Selector>) -> Self {
        let set = &*observed.set;
        let by_name = BTreeMap::from_iter(observed.pvcs.iter().map(|pvc| (pvc.name(), &**pvc)));
        let mut by_id = BTreeMap::<_, Vec<_>>::new();
        for &pvc in by_name.values() {
            let is_adoptable = pvc.label(TEMPLATE_HASH_LABEL).is_some()
                && selector.is_some_and(|selector| selector.matches(pvc.labels()));
            if (pvc.owner_uid() == Some(set.uid_str()) || is_adoptable)
                && !pvc.is_terminating()
                && pvc.label(keys::ORPHANED_LABEL).is_none()
                && let Some(id) = instance_id(pvc)
            {
                by_id.entry(id).or_default().push(pvc);
            }
        }
        Self {
            set,
            may_recreate: may_recreate(set, &observed.options),
            by_name,
            by_id,
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<&'a Pvc> {
        self.by_name.get(name).copied()
    }

    pub(super) fn is_owned(&self, pvc: &Pvc) -> bool {
        pvc.owner_uid() == Some(self.set.uid_str())
    }

    /// Whether `pvc` was created from the item of `volumeClaimTemplates` that is called `template`.
    pub(super) fn is_from_template(&self, pvc: &Pvc, template: &str) -> bool {
        pvc.template_name(self.set.name()) == Some(template)
    }

    /// The ids that have PVCs.
    pub(super) fn ids(&self) -> HashSet<i64> {
        self.by_id.keys().copied().collect()
    }

    pub(super) fn has_id(&self, id: i64) -> bool {
        self.by_id.contains_key(&id)
    }

    /// The ids that have PVCs which none of `pods` mounts.
    pub(super) fn ids_except_mounted_by(&self, pods: &[Arc<Pod>]) -> HashSet<i64> {
        let volumes = pods.iter().flat_map(|pod| pvc_volumes(pod));
        let mounted: HashSet<_> = volumes.map(|volume| &*volume.claim_name).collect();
        let mut ids = self.ids();
        ids.retain(|id| self.of_id(*id).any(|pvc| !mounted.contains(pvc.name())));
        ids
    }

    fn of_id(&self, id: i64) -> impl Iterator<Item = &'a Pvc> {
        self.by_id.get(&id).into_iter().flatten().copied()
    }

    /// The volumes of `pod` whose PVC belongs to this set or to no set, each with that PVC.
    pub(super) fn mounted_by(&self, pod: &'a Pod) -> impl Iterator<Item = (&PvcVolume, &Pvc)> {
        pvc_volumes(pod).filter_map(|volume| Some((volume, self.get(&volume.claim_name)?)))
    }

    /// The set's PVC for `id` and `template`, if `pod` mounts it as the volume of that name.
    pub(super) fn mounted_as(&self, id: i64, pod: &Pod, template: &str) -> Option<&'a Pvc> {
        let volume = pvc_volumes(pod).find(|volume| volume.name == template)?;
        let pvc = self.of_id(id).find(|pvc| pvc.name() == volume.claim_name);
        pvc.filter(|pvc| self.is_owned(pvc) && self.is_from_template(pvc, template))
    }

    /// The PVCs for `id` and `template`, starting with the one that most likely has the data.
    pub(super) fn candidates(
        &self,
        id: i64,
        template: &PvcTemplate,
        history: &History<'_>,
    ) -> Vec<&'a Pvc> {
        let mut pvcs = Vec::from_iter(self.of_id(id));
        pvcs.retain(|pvc| self.is_from_template(pvc, &template.name));
        pvcs.sort_by_cached_key(|pvc| {
            let is_exact = is_exact_match(pvc, template, history);
            // Among exact matches, the last pod has mounted the oldest PVC. Among PVCs from other
            // versions of the template, it has mounted the newest.
            let created = pvc
                .creation_timestamp()
                .map_or(0, |time| time.0.as_second());
            let by_age = if is_exact { created } else { -created };
            (pvc.is_superseded(), !is_exact, !self.is_owned(pvc), by_age)
        });
        pvcs
    }

    /// Deletes the PVCs of `id` that are not needed, if `whenScaled` allows that.
    pub(super) fn deletions_except(&self, id: i64, is_needed: impl Fn(&Pvc) -> bool) -> Vec<Write> {
        let may_delete = !self.set.retains_pvcs_when_scaled();
        self.of_id(id)
            .filter(|pvc| may_delete && self.is_owned(pvc) && !is_needed(pvc))
            .map(|pvc| delete(pvc, "whenScaled"))
            .collect()
    }

    /// The deletions that are due when `id` is scaled in.
    pub(super) fn scale_in_deletions(&self, id: i64) -> Vec<Write> {
        self.deletions_except(id, |_| false)
    }

    fn owned(&self) -> impl Iterator<Item = &'a Pvc> {
        let all = self.by_name.values().copied();
        all.filter(|pvc| self.is_owned(pvc))
    }

    /// The PVCs that `whenDeleted` allows the set to delete.
    fn deleted_with_set(&self) -> impl Iterator<Item = &'a Pvc> {
        self.owned()
            .filter(|pvc| !self.set.retains_pvcs_when_deleted() && pvc.controller().is_some())
    }

    /// The deletions that are due when the set is deleted.
    pub(super) fn teardown_deletions(&self) -> impl Iterator<Item = Write> {
        let remaining = self.deleted_with_set().filter(|pvc| !pvc.is_terminating());
        remaining.map(|pvc| delete(pvc, "whenDeleted"))
    }

    /// The events that report those deletions, if the garbage collector makes them.
    pub(super) fn teardown_events(&self) -> impl Iterator<Item = Cause> {
        self.deleted_with_set()
            .map(|pvc| deletion_event(pvc, "whenDeleted"))
    }

    /// Makes the set the owner of `pvc`. If `whenDeleted` retains PVCs, an annotation takes the
    /// place of the owner reference, so that the garbage collector leaves the PVC alone.
    pub(super) fn adopt(&self, pvc: &Pvc, id: Option<i64>) -> Write {
        let mut metadata = json!({"labels": {keys::ORPHANED_LABEL: null}});
        if let Some(id) = id {
            metadata["labels"][keys::INSTANCE_ID_LABEL] = id.to_string().into();
        }
        if self.set.retains_pvcs_when_deleted() {
            metadata["annotations"] = argo_cd_annotations(|key| pvc.annotation(key)).into();
            metadata["annotations"][KEPT_BY_ANNOTATION] = self.set.uid_str().into();
            ownership::remove_reference(pvc, self.set, metadata)
        } else {
            metadata["annotations"] = json!({KEPT_BY_ANNOTATION: null});
            ownership::add_reference(pvc, self.set, metadata)
        }
    }

    /// Patches the PVCs whose owner reference or annotations do not match `whenDeleted`.
    pub(super) fn ownership_patches(&self) -> impl Iterator<Item = Write> {
        let needs_patch = |pvc: &Pvc| {
            if self.set.retains_pvcs_when_deleted() {
                pvc.controller().is_some()
                    || !argo_cd_annotations(|key| pvc.annotation(key)).is_empty()
            } else {
                pvc.controller().is_none() && !self.set.is_terminating()
            }
        };
        self.owned()
            .filter(move |pvc| !pvc.is_terminating() && needs_patch(pvc))
            .map(|pvc| self.adopt(pvc, None))
    }

    /// If `id` has several PVCs of one template, annotates those that its pod does not mount, so
    /// that the next pod mounts the same PVC.
    pub(super) fn superseded_patches(&self, id: i64, pod: &Pod) -> impl Iterator<Item = Write> {
        let owned = self.of_id(id).filter(|pvc| self.is_owned(pvc));
        owned.filter_map(move |pvc| {
            let mounted = self.mounted_as(id, pod, pvc.template_name(self.set.name())?)?;
            let is_superseded = mounted.name() != pvc.name();
            let value = is_superseded.then_some("true");
            (is_superseded != pvc.is_superseded())
                .then(|| Write::annotate(pvc, SUPERSEDED_ANNOTATION, value))
        })
    }

    /// Gives up the ownership of `pvc`, whose pod is being excluded from the set.
    pub(super) fn release(&self, pvc: &Pvc) -> Write {
        let mut annotations = argo_cd_annotations(|key| pvc.annotation(key));
        annotations.insert(KEPT_BY_ANNOTATION.into(), json!(null));
        let metadata =
            json!({"labels": {keys::ORPHANED_LABEL: "true"}, "annotations": annotations});
        ownership::remove_reference(pvc, self.set, metadata)
    }
}
