//! A set's PVCs. A PVC is kept unless a retention policy clearly asks for its deletion.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt, pod::PvcVolume};
use drover_runtime::{Write, spec};
use kube::{ResourceExt, core::SelectorExt};
use serde_json::json;

use super::{observe::Observed, pvc_template::argo_cd_annotations, render::owners};
use crate::{
    api::{CollaSet, keys},
    model::{
        pod::{Pod, instance_id},
        pvc::{KEPT_BY, Pvc, SUPERSEDED, TEMPLATE_HASH, TemplateMatch},
        revision::{History, PvcTemplate, SetTemplates},
    },
    reasons,
};

/// Every deletion of a PVC is reported, with the `field` of the retention policy that asks for it.
fn deletion_event(pvc: &Pvc, field: &str) -> Cause {
    let policy = format!("persistentVolumeClaimRetentionPolicy.{field} is Delete");
    Cause::new(
        reasons::DELETED_PVC,
        format!("Deleted PVC {}, because {policy}", pvc.name()),
    )
}

fn delete(pvc: &Pvc, field: &str) -> Write {
    let event = deletion_event(pvc, field);
    Write::delete(pvc).with_warning(&event.reason, event.message)
}

pub(super) struct Pvcs {
    pub(super) set: Arc<CollaSet>,
    /// Whether `claimUpdatePolicy` lets an update give a pod new, empty PVCs.
    pub(super) may_recreate: bool,
    /// The set's PVCs and the PVCs that no set owns, by name.
    known: BTreeMap<String, Arc<Pvc>>,
    /// The owned and the adoptable PVCs by instance id, without terminating and excluded ones.
    by_id: BTreeMap<i64, Vec<Arc<Pvc>>>,
}

impl Pvcs {
    pub(super) fn of(observed: &Observed) -> Self {
        let (set, options) = (&observed.set, &observed.options);
        let all = observed.pvcs.iter().cloned();
        let known: BTreeMap<_, _> = all.map(|pvc| (pvc.name().to_owned(), pvc)).collect();
        let mut by_id = BTreeMap::<_, Vec<_>>::new();
        let selector = set
            .spec
            .selector
            .as_ref()
            .and_then(|selector| spec::selector("", selector).ok());
        for pvc in known
            .values()
            .filter(|pvc| !pvc.is_terminating() && pvc.label(keys::ORPHANED).is_none())
        {
            let is_adoptable = pvc.label(TEMPLATE_HASH).is_some()
                && selector.as_ref().is_some_and(|s| s.matches(pvc.labels()));
            if (pvc.owner_uid() == Some(set.uid_str()) || is_adoptable)
                && let Some(id) = instance_id(&**pvc)
            {
                by_id.entry(id).or_default().push(pvc.clone());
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

    pub(super) fn get(&self, name: &str) -> Option<&Pvc> {
        self.known.get(name).map(|pvc| &**pvc)
    }

    pub(super) fn is_owned(&self, pvc: &Pvc) -> bool {
        pvc.owner_uid() == Some(self.set.uid_str())
    }

    /// The instance ids that have PVCs.
    pub(super) fn ids(&self) -> HashSet<i64> {
        self.by_id.keys().copied().collect()
    }

    /// The instance ids that have PVCs which none of `pods` mounts.
    pub(super) fn ids_except_mounted_by(&self, pods: &[Arc<Pod>]) -> HashSet<i64> {
        let mounted: HashSet<_> = pods
            .iter()
            .flat_map(|pod| self.mounted_by(pod))
            .map(|pvc| pvc.name())
            .collect();
        let has_others = |pvcs: &[Arc<Pvc>]| pvcs.iter().any(|pvc| !mounted.contains(pvc.name()));
        self.by_id
            .iter()
            .filter(|(_, pvcs)| has_others(pvcs))
            .map(|(id, _)| *id)
            .collect()
    }

    fn of_id(&self, id: i64) -> impl Iterator<Item = &Pvc> {
        self.by_id.get(&id).into_iter().flatten().map(|pvc| &**pvc)
    }

    fn mounted_by<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Pvc> {
        pod.view
            .spec
            .claims
            .iter()
            .filter_map(|volume| Some(&**self.known.get(&volume.claim_name)?))
    }

    fn pod_template<'a>(&'a self, id: i64, template: &str) -> impl Iterator<Item = &'a Pvc> {
        self.of_id(id)
            .filter(move |pvc| pvc.template_name(self.set.name()) == Some(template))
    }

    /// The set's PVC for `id` and `template` that `pod` mounts as the volume of that name.
    pub(super) fn mounted_as(&self, id: i64, pod: &Pod, template: &str) -> Option<&Pvc> {
        let volume = pod
            .view
            .spec
            .claims
            .iter()
            .find(|volume| volume.name == template)?;
        self.pod_template(id, template)
            .find(|pvc| pvc.name() == volume.claim_name && self.is_owned(pvc))
    }

    /// The PVC that most likely has the data, among the `usable` PVCs for `id` and `template`.
    pub(super) fn best(
        &self,
        id: i64,
        template: &PvcTemplate,
        history: &History<'_>,
        usable: impl Fn(&Pvc) -> bool,
    ) -> Option<&Pvc> {
        self.pod_template(id, &template.name)
            .filter(|pvc| usable(pvc))
            .min_by_key(|pvc| {
                let is_exact = pvc.compare(template, history, false) == TemplateMatch::Exact;
                // Among PVCs of one template the oldest was mounted, and among different templates
                // the newest.
                let created = pvc
                    .creation_timestamp()
                    .map_or(0, |time| time.0.as_second());
                (
                    pvc.is_superseded(),
                    !is_exact,
                    !self.is_owned(pvc),
                    if is_exact { created } else { -created },
                )
            })
    }

    /// The PVCs of `id` that `whenScaled` allows the set to delete.
    fn deletable(&self, id: i64) -> impl Iterator<Item = &Pvc> {
        self.of_id(id)
            .filter(|pvc| !self.set.retains_pvcs_when_scaled() && self.is_owned(pvc))
    }

    /// The deletions that are due when `id` is scaled in.
    pub(super) fn scale_in_deletions(&self, id: i64) -> impl Iterator<Item = Write> {
        self.deletable(id).map(|pvc| delete(pvc, "whenScaled"))
    }

    /// The PVCs that `whenDeleted` allows the set to delete.
    fn controlled(&self) -> impl Iterator<Item = &Pvc> {
        let all = self.known.values().map(|pvc| &**pvc);
        all.filter(|pvc| {
            !self.set.retains_pvcs_when_deleted()
                && self.is_owned(pvc)
                && pvc.controller().is_some()
        })
    }

    /// The deletions that are due when the set is deleted.
    pub(super) fn set_deletions(&self) -> impl Iterator<Item = Write> {
        self.controlled()
            .filter(|pvc| !pvc.is_terminating())
            .map(|pvc| delete(pvc, "whenDeleted"))
    }

    /// The events for those deletions, if the garbage collector makes them.
    pub(super) fn set_deletion_events(&self) -> impl Iterator<Item = Cause> {
        self.controlled()
            .map(|pvc| deletion_event(pvc, "whenDeleted"))
    }

    /// Makes the set the owner of `pvc`, by an owner reference or an annotation as `whenDeleted`
    /// requires.
    pub(super) fn adopt(&self, pvc: &Pvc, id: Option<i64>) -> Write {
        let (set, is_retained) = (&*self.set, self.set.retains_pvcs_when_deleted());
        let mut labels = json!({keys::ORPHANED: null});
        if let Some(id) = id {
            labels[keys::INSTANCE_ID] = id.to_string().into();
        }
        let mut annotations = if is_retained {
            argo_cd_annotations(|key| pvc.annotation(key))
        } else {
            Default::default()
        };
        annotations.insert(KEPT_BY.into(), json!(is_retained.then(|| set.uid_str())));
        let metadata = json!({
            "ownerReferences": owners(pvc, set, !is_retained),
            "labels": labels,
            "annotations": annotations,
        });
        let write = Write::patch(pvc, json!({"metadata": metadata})).tagged("owner");
        if is_retained {
            write
        } else {
            write.if_alive(set)
        }
    }

    /// Patches the PVCs whose form of ownership does not match `whenDeleted`.
    pub(super) fn ownership_patches(&self) -> impl Iterator<Item = Write> {
        let is_retained = self.set.retains_pvcs_when_deleted();
        let has_wrong_ownership = move |pvc: &&Arc<Pvc>| {
            let looks_prunable =
                || is_retained && !argo_cd_annotations(|key| pvc.annotation(key)).is_empty();
            self.is_owned(pvc)
                && !pvc.is_terminating()
                && (pvc.controller().is_some() == is_retained || looks_prunable())
        };
        let may_change = is_retained || !self.set.is_terminating();
        self.known
            .values()
            .filter(move |pvc| may_change && has_wrong_ownership(pvc))
            .map(|pvc| self.adopt(pvc, None))
    }

    /// If `id` has several PVCs of one template, marks those that its pod does not mount, so that
    /// the next pod mounts the same PVC.
    pub(super) fn superseded_patches<'a>(
        &'a self,
        id: i64,
        pod: &'a Pod,
    ) -> impl Iterator<Item = Write> {
        self.of_id(id)
            .filter(|pvc| self.is_owned(pvc))
            .filter_map(move |pvc| {
                let mounted = self.mounted_as(id, pod, pvc.template_name(self.set.name())?)?;
                let is_superseded = mounted.name() != pvc.name();
                let value = is_superseded.then_some("true");
                (is_superseded != pvc.is_superseded())
                    .then(|| Write::annotate(pvc, SUPERSEDED, value))
            })
    }

    /// Assigns the PVCs of an adopted pod to its instance. `is_per_pod` tells them from the PVCs
    /// that the pod template mounts by name.
    pub(super) fn adoptions_with_pod<'a>(
        &'a self,
        id: i64,
        pod: &'a Pod,
        is_per_pod: impl Fn(&PvcVolume, &Pvc) -> bool + 'a,
    ) -> impl Iterator<Item = Write> {
        let pvcs = pod.view.spec.claims.iter().filter_map(move |volume| {
            self.known.get(&volume.claim_name).filter(|pvc| {
                is_per_pod(volume, pvc) && pvc.template_name(self.set.name()) == Some(&volume.name)
            })
        });
        pvcs.filter(move |pvc| {
            !pvc.is_terminating() && (!self.is_owned(pvc) || instance_id(&***pvc) != Some(id))
        })
        .map(move |pvc| self.adopt(pvc, Some(id)))
    }

    /// Deletes the PVCs of `id` that new ones have superseded. `templates` are those of its pod.
    pub(super) fn outdated_deletions<'a>(
        &'a self,
        id: i64,
        templates: &'a SetTemplates,
        mounts: &'a HashMap<&str, usize>,
        history: &'a History<'_>,
    ) -> impl Iterator<Item = Write> {
        let is_wanted = move |pvc: &Pvc| {
            templates.pvcs.iter().any(|template| {
                pvc.template_name(self.set.name()) == Some(&template.name)
                    && pvc.compare(template, history, false) == TemplateMatch::Exact
            })
        };
        self.deletable(id)
            .filter(move |pvc| {
                self.may_recreate && !mounts.contains_key(pvc.name()) && !is_wanted(pvc)
            })
            .map(|pvc| delete(pvc, "whenScaled"))
    }

    /// Releases the PVCs of a pod that is excluded.
    pub(super) fn exclusions<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = Write> {
        let release = |pvc: &Pvc| {
            let mut annotations = argo_cd_annotations(|key| pvc.annotation(key));
            annotations.insert(KEPT_BY.into(), json!(null));
            let metadata = json!({
                "ownerReferences": owners(pvc, &self.set, false),
                "labels": {keys::ORPHANED: "true"},
                "annotations": annotations,
            });
            Write::patch(pvc, json!({"metadata": metadata})).tagged("owner")
        };
        self.mounted_by(pod)
            .filter(|pvc| self.is_owned(pvc))
            .map(release)
    }
}
