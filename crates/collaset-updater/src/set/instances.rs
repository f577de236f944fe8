//! A set's instances, the pod of each, and the action that each needs.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt};
use kube::{ResourceExt, core::SelectorExt};

use super::{inputs::Desired, pvc_update::PvcPatch, pvcs::Pvcs, update_checks::UpdateChecks};
use crate::{
    api::keys,
    model::{
        context::{Changes, Context, Entry},
        in_place::InPlaceChange,
        lifecycle::SET_OPERATION,
        operation::LabelChanges,
        pod::Pod,
        pod_template::RenderedTemplate,
        revision::Variant,
    },
};

pub(super) struct Instances {
    pub(super) by_id: BTreeMap<i64, Instance>,
    /// The set's pods that belong to no instance, except for terminating ones.
    pub(super) unassigned: Vec<(Arc<Pod>, Unassigned)>,
    pub(super) update_checks: UpdateChecks,
    /// `maxUnavailable` pods are unavailable on a new revision. No further pod gets that revision,
    /// not even one that is unready, lost or new.
    pub(super) is_rollout_stuck: bool,
    /// The number of instances that scaling out has added in this round.
    pub(super) scaled_out: usize,
    pub(super) warnings: Vec<Cause>,
    set_name: Arc<str>,
    context: Option<Arc<Context>>,
    /// No id below this one is free.
    next_id: i64,
}

/// Why a pod belongs to no instance.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unassigned {
    SelectorMismatch,
    /// Another pod has the same id.
    DuplicateId,
    /// The pod has no id, or an id of another set.
    NoId,
}

pub(super) struct Instance {
    /// The entry that should be stored.
    pub(super) entry: Entry,
    /// The pod may be finished. It may also be terminating, if the next pod needs its name.
    pub(super) pod: Option<Arc<Pod>>,
    pub(super) action: Action,
    pub(super) labels: LabelChanges,
    /// Whether the partition, or the label under `byLabel`, includes the instance in the rollout.
    pub(super) in_scope: bool,
    /// The revisions that the instance should run.
    pub(super) target: Variant,
    /// The instance has no pod, and a pod of the updated revision would not mount its PVCs.
    pub(super) keeps_revision: bool,
    /// The instance exceeds `replicas`.
    pub(super) is_surplus: bool,
    /// Why the pod cannot be excluded as requested. It must not be scaled in instead.
    pub(super) exclusion_blocker: Option<Cause>,
}

#[derive(Clone)]
pub(super) enum Action {
    None,
    /// Create the PVCs, and then the pod.
    Create(Arc<RenderedTemplate>),
    /// Make the set the pod's controller, and label the pod with the instance id.
    Adopt,
    Exclude,
    ScaleIn,
    /// Patch the PVCs before the pod is updated.
    PatchPvcs(Vec<PvcPatch>),
    /// Wait for the dry runs that tell whether the pod can be updated in place.
    AwaitDryRuns,
    /// Update the pod in place. If a template is given, the API server must accept it in a dry run.
    InPlace(Arc<InPlaceChange>, Option<Arc<RenderedTemplate>>),
    /// Delete the pod for the given reason, and create another from the given template.
    Recreate(Arc<str>, Arc<RenderedTemplate>),
    /// Create a pod under a new id, and delete this one when the new pod is available.
    Replace,
    /// The instance needs an action that has to wait.
    Wait(Cause),
    /// The instance needs an action that is impossible until someone intervenes.
    Blocked(Cause),
}

impl Instances {
    /// Matches the set's pods with its entries, and rebuilds the entries that are missing.
    pub(super) fn gather(desired: &Desired<'_>) -> Self {
        let inputs = desired.inputs;
        let is_rollback =
            desired.is_template_stored && inputs.history.has_newer_than(desired.updated_revision);
        let mut instances = Self {
            by_id: inputs
                .observed
                .entries()
                .map(|(id, entry)| (id, Instance::new(entry.clone())))
                .collect(),
            unassigned: Vec::new(),
            update_checks: UpdateChecks::of(desired.updated_revision.cached.clone(), is_rollback),
            is_rollout_stuck: false,
            scaled_out: 0,
            warnings: Vec::new(),
            set_name: inputs.set.name().into(),
            context: inputs.observed.context.clone(),
            next_id: 0,
        };
        // Among several pods with one id, the first in this order keeps the id.
        let mut pods: Vec<_> = inputs.members().collect();
        pods.sort_by_cached_key(|pod| {
            (
                !pod.is_active(),
                pod.has_label(keys::TO_DELETE),
                pod.controller().is_none(),
                !pod.is_available(),
                &pod.view.metadata.creation_timestamp,
            )
        });
        for pod in pods {
            if let Some(why) = instances.assign(pod, desired)
                && !pod.is_terminating()
            {
                instances.unassigned.push((pod.clone(), why));
            }
        }
        instances.restore_origins();
        instances
    }

    fn assign(&mut self, pod: &Arc<Pod>, desired: &Desired<'_>) -> Option<Unassigned> {
        let (inputs, selector) = (desired.inputs, &desired.spec.selector);
        if pod.is_terminating() && !inputs.set.has_sequence_names() {
            return None;
        }
        // KusionStack's CRD lets the selector change. The pods from before that stay, and are
        // updated.
        let predates_selector = || {
            inputs
                .history
                .set_templates(&pod.variant.revision)
                .is_some_and(|templates| !templates.is_selected_by(selector))
        };
        if !selector.matches(pod.labels()) && !predates_selector() {
            return Some(Unassigned::SelectorMismatch);
        }
        let Some(id) = pod
            .instance_id
            .filter(|id| self.by_id.contains_key(id) || self.stored(*id).is_none())
        else {
            return Some(Unassigned::NoId);
        };
        if pod.is_terminating() && !self.by_id.contains_key(&id) {
            return None;
        }
        let rebuilt = || {
            Instance::new(Entry {
                owner: self.set_name.clone(),
                variant: pod.variant.clone(),
                ..Entry::default()
            })
        };
        let instance = self.by_id.entry(id).or_insert_with(rebuilt);
        if instance.pod.is_some() {
            return Some(Unassigned::DuplicateId);
        }
        instance.pod = Some(pod.clone());
        if pod.controller().is_none() && pod.is_active() {
            instance.action = Action::Adopt;
        }
        None
    }

    /// Restores the origin in the rebuilt entry of a replacement, from the labels of the two pods.
    fn restore_origins(&mut self) {
        let origin = |(id, instance): (&i64, &Instance)| {
            let pod = instance.active_pod()?;
            Some((
                pod.label(keys::PAIR_NEW_ID)?.parse().ok()?,
                (*id, pod.clone()),
            ))
        };
        let origins: HashMap<i64, _> = self.by_id.iter().filter_map(origin).collect();
        for (new_id, (origin_id, origin)) in origins {
            if self.stored(new_id).is_none()
                && let Some(new) = self.by_id.get_mut(&new_id)
                && new
                    .active_pod()
                    .and_then(|pod| pod.label(keys::PAIR_ORIGIN_NAME))
                    == Some(origin.name())
            {
                new.entry.origin = Some(origin_id);
            }
        }
    }

    pub(super) fn stored(&self, id: i64) -> Option<&Entry> {
        self.context.as_ref()?.get(id)
    }

    /// Whether no set that shares the context has `id`.
    pub(super) fn is_free(&self, id: i64) -> bool {
        !self.by_id.contains_key(&id) && self.stored(id).is_none()
    }

    /// Adds an instance with the lowest free id that `is_suitable`.
    pub(super) fn allocate(
        &mut self,
        variant: Variant,
        is_suitable: impl Fn(i64) -> bool,
    ) -> (i64, &mut Instance) {
        let is_free = |id: &i64| self.is_free(*id);
        let lowest = (self.next_id..).find(is_free).unwrap_or_default();
        let id = (lowest..)
            .filter(is_free)
            .find(|id| is_suitable(*id))
            .unwrap_or_default();
        self.next_id = lowest;
        let entry = Entry {
            owner: self.set_name.clone(),
            variant,
            is_new: true,
            ..Entry::default()
        };
        (id, self.by_id.entry(id).or_insert(Instance::new(entry)))
    }

    /// The entries that differ from the stored ones. An id is freed once it has nothing left to
    /// delete.
    pub(super) fn changes(&self, pvcs: &Pvcs) -> Changes {
        let entries = self.by_id.iter().map(|(id, instance)| {
            let is_freed = instance.entry.is_scaling_in
                && instance.pod.is_none()
                && pvcs.scale_in_deletions(*id).next().is_none();
            (*id, (!is_freed).then_some(&instance.entry))
        });
        entries
            .filter(|(id, entry)| *entry != self.stored(*id))
            .map(|(id, entry)| (id, entry.cloned()))
            .collect()
    }
}

impl Instance {
    fn new(entry: Entry) -> Self {
        Self {
            target: entry.variant.clone(),
            entry,
            pod: None,
            action: Action::None,
            labels: LabelChanges::new(),
            in_scope: false,
            keeps_revision: false,
            is_surplus: false,
            exclusion_blocker: None,
        }
    }

    pub(super) fn active_pod(&self) -> Option<&Arc<Pod>> {
        self.pod.as_ref().filter(|pod| pod.is_active())
    }

    /// The variant of the active pod, or else of the next pod.
    pub(super) fn variant(&self) -> &Variant {
        self.active_pod()
            .map_or(&self.entry.variant, |pod| &pod.variant)
    }

    /// Whether the pod has been deleted for a scale-in, so that no other pod will follow.
    pub(super) fn is_scaled_in(&self) -> bool {
        self.entry.is_scaling_in && self.active_pod().is_none()
    }

    /// Whether the instance counts toward `replicas`. An instance and its replacement count once.
    pub(super) fn is_replica(&self) -> bool {
        self.entry.origin.is_none() && !self.is_scaled_in()
    }

    /// Whether the instance is a replica that is not going to be scaled in.
    pub(super) fn stays(&self) -> bool {
        self.is_replica() && !self.is_surplus
    }

    /// Whether the instance replaces another, or is being replaced.
    pub(super) fn is_in_replacement(&self) -> bool {
        self.entry.origin.or(self.entry.replacement).is_some()
    }

    /// The type of the set's operation on the pod.
    pub(super) fn operation(&self) -> Option<&str> {
        self.active_pod()?.lifecycle.running(SET_OPERATION)
    }

    /// Whether the pod has the label once the pending label changes are written.
    pub(super) fn has_label(&self, key: &str) -> bool {
        match self.labels.get(key) {
            Some(value) => value.is_some(),
            None => self.active_pod().is_some_and(|pod| pod.has_label(key)),
        }
    }

    pub(super) fn is_marked_for_deletion(&self) -> bool {
        self.has_label(keys::TO_DELETE)
    }

    /// Whether a user has asked for the replacement of the pod, rather than the update policy.
    pub(super) fn is_replacement_requested(&self) -> bool {
        self.has_label(keys::TO_REPLACE) && !self.has_label(keys::REPLACED_BY_UPDATE)
    }

    pub(super) fn set_label(&mut self, key: &str, value: Option<&str>) {
        if self.active_pod().is_some_and(|pod| pod.label(key) != value) {
            self.labels.insert(key.into(), value.map(str::to_owned));
        }
    }

    /// Adds a label, unless the pod already has it with any value.
    pub(super) fn add_label(&mut self, key: &str, value: &str) {
        if !self.has_label(key) {
            self.set_label(key, Some(value));
        }
    }
}
