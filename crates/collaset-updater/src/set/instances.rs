//! A CollaSet's instances, the pod of each, and the action that each needs.
//!
//! An instance is one replica. It has a numeric id and PVCs, which outlive its pods. Its state is
//! stored as an [`Entry`] in a ResourceContext, which is a custom resource that sets may share.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt};
use kube::{ResourceExt, core::SelectorExt};

use super::{
    inputs::{Desired, Inputs},
    node_drain::NodeDrain,
    pre_pull::PrePulls,
    pvc_update::PvcPatch,
    pvcs::Pvcs,
    update_checks::UpdateChecks,
};
use crate::{
    api::keys,
    model::{
        context::{Entry, EntryChanges, ResourceContextView},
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
    pub(super) pre_pulls: PrePulls,
    pub(super) node_drain: NodeDrain,
    /// Whether `maxUnavailable` pods are unavailable on a new revision, or its images cannot be pulled. If
    /// so, no further pod gets that revision, not even a pod that is unready, lost or new.
    pub(super) is_rollout_stuck: bool,
    /// The number of instances that scaling out has added in this decision.
    pub(super) scaled_out: usize,
    pub(super) warnings: Vec<Cause>,
    set_name: Arc<str>,
    context: Option<Arc<ResourceContextView>>,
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

#[derive(Default)]
pub(super) struct Instance {
    pub(super) id: i64,
    /// The entry that should be stored.
    pub(super) entry: Entry,
    /// The pod may be finished. It may also be terminating, if the next pod needs its name.
    pub(super) pod: Option<Arc<Pod>>,
    pub(super) action: Action,
    /// The changes that the next write makes to the pod's labels.
    pub(super) labels: LabelChanges,
    /// Whether `rollingUpdate.byPartition` or `byLabel` lets the instance get the updated revision.
    pub(super) is_in_rollout: bool,
    /// The revisions of the set and of its PodDecorations that the instance should run.
    pub(super) target: Variant,
    /// Whether the instance has no pod, and a pod of the updated revision would not mount its PVCs.
    pub(super) keeps_revision: bool,
    /// Whether the instance exceeds `replicas`, or is a surge instance that is no longer needed.
    pub(super) is_surplus: bool,
    /// Whether an update is going to take the pod out of service, now or once the limits allow it.
    pub(super) awaits_downtime: bool,
    /// Whether the pod is replaced because its node is being drained.
    pub(super) is_leaving_node: bool,
    /// The name of the active pod that this instance is going to replace.
    pub(super) replaced_pod_name: Option<String>,
    /// Why the pod cannot leave the set as `podToExclude` or its label asks. Such a pod must not be
    /// scaled in instead.
    pub(super) exclusion_blocker: Option<Cause>,
}

#[derive(Clone, Default)]
pub(super) enum Action {
    #[default]
    None,
    /// Create the PVCs, and then the pod.
    Create(Arc<RenderedTemplate>),
    /// Make the set the pod's controller, and label the pod with the instance id.
    Adopt,
    /// Give up the set's ownership of the pod and its PVCs, and leave the pod running.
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

impl Action {
    pub(super) fn wait(reason: &str, message: impl Into<String>) -> Self {
        Self::Wait(Cause::new(reason, message))
    }

    /// Whether the action is an update for which the pod is drained.
    pub(super) fn takes_pod_out_of_service(&self) -> bool {
        match self {
            Self::InPlace(change, _) => change.restarts(),
            action => matches!(action, Self::Recreate(..)),
        }
    }

    /// Whether the action leaves the instance's pod serving as it is.
    pub(super) fn keeps_pod_in_service(&self) -> bool {
        matches!(
            self,
            Self::None | Self::Wait(_) | Self::Blocked(_) | Self::Replace | Self::PatchPvcs(_)
        )
    }
}

impl Instances {
    /// Matches the set's pods with its entries, and rebuilds the entries that are missing.
    pub(super) fn new(desired: &Desired<'_>) -> Self {
        let inputs = desired.inputs;
        let is_rollback =
            desired.is_template_stored && inputs.history.has_newer_than(desired.updated_revision);
        let from_entry = |(id, entry): (i64, &Entry)| (id, Instance::new(id, entry.clone()));
        let mut instances = Self {
            by_id: inputs.observed.entries().map(from_entry).collect(),
            unassigned: Vec::new(),
            update_checks: UpdateChecks::of(desired.updated_revision.cached.clone(), is_rollback),
            pre_pulls: PrePulls::new(desired),
            node_drain: NodeDrain::default(),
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
                pod.has_label(keys::TO_DELETE_LABEL),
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

    /// Gives `pod` to the instance whose id it has, or returns why that is impossible.
    fn assign(&mut self, pod: &Arc<Pod>, desired: &Desired<'_>) -> Option<Unassigned> {
        let (inputs, selector) = (desired.inputs, &desired.spec.selector);
        // A terminating pod matters only if the next pod of its instance needs the same name.
        if pod.is_terminating() && !inputs.set.has_sequence_names() {
            return None;
        }
        // Under the CRD of KusionStack, the project that defines this API, the selector may change.
        // The pods from before such a change stay in the set, and are updated.
        let predates_selector = || {
            let templates = inputs.history.set_templates(&pod.variant.revision);
            templates.is_some_and(|templates| !templates.is_selected_by(selector))
        };
        if !selector.matches(pod.labels()) && !predates_selector() {
            return Some(Unassigned::SelectorMismatch);
        }
        let belongs_to_other_set =
            |id: &i64| !self.by_id.contains_key(id) && self.stored(*id).is_some();
        let Some(id) = pod.instance_id.filter(|id| !belongs_to_other_set(id)) else {
            return Some(Unassigned::NoId);
        };
        if pod.is_terminating() && !self.by_id.contains_key(&id) {
            return None;
        }
        let instance = self.get_or_insert(id, &pod.variant);
        if instance.pod.is_some() {
            return Some(Unassigned::DuplicateId);
        }
        instance.pod = Some(pod.clone());
        if pod.controller().is_none() && pod.is_active() {
            instance.action = Action::Adopt;
        }
        None
    }

    fn get_or_insert(&mut self, id: i64, variant: &Variant) -> &mut Instance {
        self.by_id.entry(id).or_insert_with(|| {
            let entry = Entry {
                owner: self.set_name.clone(),
                variant: variant.clone(),
                ..Entry::default()
            };
            Instance::new(id, entry)
        })
    }

    /// A rebuilt entry does not say which instance it replaces (its origin). The labels of the two
    /// pods still do.
    fn restore_origins(&mut self) {
        let by_new_id = |origin: &Instance| {
            let pod = origin.active_pod()?;
            let new_id = pod.label(keys::PAIR_NEW_ID_LABEL)?.parse().ok()?;
            Some((new_id, (origin.id, pod.clone())))
        };
        let origins: HashMap<i64, _> = self.iter().filter_map(by_new_id).collect();
        for (new_id, (origin_id, origin_pod)) in origins {
            if self.stored(new_id).is_none()
                && let Some(new) = self.get_mut(new_id)
                && let Some(new_pod) = new.active_pod()
                && new_pod.label(keys::PAIR_ORIGIN_NAME_LABEL) == Some(origin_pod.name())
            {
                new.entry.origin = Some(origin_id);
            }
        }
    }

    pub(super) fn get_mut(&mut self, id: i64) -> Option<&mut Instance> {
        self.by_id.get_mut(&id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Instance> {
        self.by_id.values()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Instance> {
        self.by_id.values_mut()
    }

    /// The instances that count toward `replicas`.
    pub(super) fn replicas(&self) -> impl Iterator<Item = &Instance> {
        self.iter().filter(|instance| instance.is_replica())
    }

    /// The instances that count toward `replicas`, and are not going to be scaled in.
    pub(super) fn staying(&self) -> impl Iterator<Item = &Instance> {
        self.iter().filter(|instance| instance.stays())
    }

    /// The instance that is replacing `instance`.
    pub(super) fn replacement_of(&self, instance: &Instance) -> Option<&Instance> {
        self.by_id.get(&instance.entry.replacement?)
    }

    /// The entry that the ResourceContext has for `id`, which may be another set's.
    fn stored(&self, id: i64) -> Option<&Entry> {
        self.context.as_ref()?.get(id)
    }

    /// Whether no set that shares the ResourceContext has `id`.
    pub(super) fn is_free(&self, id: i64) -> bool {
        !self.by_id.contains_key(&id) && self.stored(id).is_none()
    }

    /// Adds an instance with the lowest free id that `is_suitable`.
    pub(super) fn allocate(
        &mut self,
        variant: &Variant,
        is_suitable: impl Fn(i64) -> bool,
    ) -> &mut Instance {
        let mut free = (self.next_id..).filter(|id| self.is_free(*id)).peekable();
        let lowest = free.peek().copied().unwrap_or_default();
        let id = free.find(|id| is_suitable(*id)).unwrap_or_default();
        self.next_id = lowest;
        let instance = self.get_or_insert(id, variant);
        instance.entry.is_new = true;
        instance
    }

    /// The entries that differ from the stored ones. The id of a scaled-in instance is freed once
    /// it has no pod, and no PVC left to delete.
    pub(super) fn changes(&self, pvcs: &Pvcs<'_>) -> EntryChanges {
        let mut changes = EntryChanges::new();
        for (&id, instance) in &self.by_id {
            let is_freed = instance.entry.is_scaling_in
                && instance.pod.is_none()
                && pvcs.scale_in_deletions(id).is_empty();
            let entry = (!is_freed).then_some(&instance.entry);
            if entry != self.stored(id) {
                changes.insert(id, entry.cloned());
            }
        }
        changes
    }
}

impl Instance {
    fn new(id: i64, entry: Entry) -> Self {
        Self {
            id,
            target: entry.variant.clone(),
            entry,
            ..Self::default()
        }
    }

    pub(super) fn has_action(&self) -> bool {
        !matches!(self.action, Action::None)
    }

    /// The pod, unless it is finished or terminating.
    pub(super) fn active_pod(&self) -> Option<&Arc<Pod>> {
        self.pod.as_ref().filter(|pod| pod.is_active())
    }

    /// The revisions of the active pod, or else of the next pod.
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
        self.entry.origin.is_none() && !self.entry.is_surge && !self.is_scaled_in()
    }

    /// Whether the instance is a replica that is not going to be scaled in.
    pub(super) fn stays(&self) -> bool {
        self.is_replica() && !self.is_surplus
    }

    /// Whether the instance replaces another, or is being replaced.
    pub(super) fn is_in_replacement(&self) -> bool {
        self.entry.origin.or(self.entry.replacement).is_some()
    }

    /// What the set is taking the pod out of service for: an update or a scale-in.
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
        self.has_label(keys::TO_DELETE_LABEL)
    }

    /// Whether the pod is available, and is not about to be deleted.
    pub(super) fn is_serving(&self, inputs: &Inputs<'_>) -> bool {
        self.active_pod()
            .is_some_and(|pod| inputs.is_available(pod))
            && !self.is_marked_for_deletion()
    }

    /// Whether the set is taking the pod out of service, or has done so.
    pub(super) fn is_draining(&self) -> bool {
        let pod = self.active_pod();
        self.operation().is_some() && pod.is_some_and(|pod| pod.lifecycle.is_out_of_service())
    }

    /// Whether a user or a node drain asks for the replacement of the pod, rather than the update policy.
    pub(super) fn is_replacement_requested(&self) -> bool {
        self.is_leaving_node
            || (self.has_label(keys::TO_REPLACE_LABEL)
                && !self.has_label(keys::REPLACED_BY_UPDATE_LABEL))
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
