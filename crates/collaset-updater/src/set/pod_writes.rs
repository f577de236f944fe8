//! Decides the next write to each of a CollaSet's pods, and the dry runs that must precede it.
//!
//! Before a pod is restarted or deleted, it is drained: it is taken out of service, and its traffic
//! gets time to end. This is not a node drain. An [`Instance`] is one replica of the set.

use drover_core::meta::MetaExt;
use drover_runtime::{Failure, FieldValidation, Plan, Verb, Write};
use jiff::SignedDuration;

use super::{
    inputs::Inputs,
    instances::{Action, Instance, Instances, Unassigned},
    membership,
    writes::Writes,
};
use crate::{
    api::{UpgradePolicy, keys},
    model::{
        context::EntryChanges,
        failures::refusal,
        in_place::InPlaceChange,
        lifecycle::UPDATE,
        operation::{DesiredOperation, LabelChanges, NextStep},
        pod::Pod,
        pod_template::RenderedTemplate,
    },
};

/// A finished pod is not replaced before it has this age, because the next pod may fail too.
const MIN_FINISHED_POD_AGE: SignedDuration = SignedDuration::from_secs(10);

pub(super) struct PodWrites<'a> {
    inputs: &'a Inputs<'a>,
    pub(super) writes: Writes,
    /// The most writes that the plan takes from one group of `writes`.
    budget: usize,
    /// The instances whose update starts in `writes`.
    starting: Vec<&'a Instance>,
    is_update_start_refused: bool,
    /// An instance whose pod is drained, and whose update the API server has refused.
    refused_update: Option<(&'a Instance, &'a Failure)>,
}

impl<'a> PodWrites<'a> {
    pub(super) fn new(inputs: &'a Inputs<'a>) -> Self {
        Self {
            inputs,
            writes: Writes::default(),
            budget: Plan::for_children(inputs.observed.pods.len()).write_budget(),
            starting: Vec::new(),
            is_update_start_refused: false,
            refused_update: None,
        }
    }

    /// Adds the next write for each pod. `changes` are the entries that the ResourceContext has yet
    /// to store, and `fitting` are those of them for which it has room.
    pub(super) fn add_instances(
        &mut self,
        instances: &'a Instances,
        changes: &EntryChanges,
        fitting: &EntryChanges,
    ) {
        for instance in instances.iter() {
            // An action waits until the instance's entry is stored. Otherwise the controller could
            // not tell after a crash why the action was taken.
            if !changes.contains_key(&instance.id) {
                self.add_action(instance);
            } else if let Some(pod) = instance.active_pod()
                && (instance.action.keeps_pod_in_service() || !fitting.contains_key(&instance.id))
            {
                // An entry that does not fit may wait indefinitely, so its pod serves meanwhile.
                self.keep_in_service(pod, LabelChanges::new());
            }
        }
        for (pod, why) in &instances.unassigned {
            self.add_unassigned(pod, *why);
        }
        if let Some((instance, failure)) = self.refused_update {
            let (from, to) = (instance.variant(), &instance.target);
            let (message, now) = (&failure.cause.message, self.inputs.now);
            let record = instances
                .update_checks
                .record_refusal(from, to, message, now);
            self.writes.revisions.push(record);
        }
        // One refusal delays the start of all updates, so the pods in `starting` must stay in
        // service.
        if self.is_update_start_refused {
            for instance in std::mem::take(&mut self.starting) {
                if let Some(pod) = instance.active_pod() {
                    self.keep_in_service(pod, instance.labels.clone());
                }
            }
        }
    }

    fn next_step(
        &mut self,
        pod: &Pod,
        desired_operation: DesiredOperation<'_>,
        labels: LabelChanges,
    ) -> NextStep {
        let step = self
            .inputs
            .operations
            .next_step(pod, desired_operation, labels);
        self.writes.requeue_by(step.requeue_at);
        step
    }

    fn add_step(
        &mut self,
        pod: &Pod,
        desired_operation: DesiredOperation<'_>,
        labels: LabelChanges,
    ) {
        // The plan would drop a write beyond the budget, and another reconcile follows at once.
        if self.writes.pods.len() < self.budget {
            let write = self.next_step(pod, desired_operation, labels).write;
            self.writes.pods.extend(write);
        }
    }

    /// Finishes or undoes the set's update or scale-in of `pod`, so that the pod serves traffic.
    pub(super) fn keep_in_service(&mut self, pod: &Pod, labels: LabelChanges) {
        self.add_step(pod, DesiredOperation::None, labels);
    }

    /// Deletes `pod`. An active pod is drained first.
    pub(super) fn delete(&mut self, pod: &Pod) {
        if pod.is_active() {
            let mut labels = LabelChanges::new();
            if !pod.has_label(keys::TO_DELETE_LABEL) {
                labels.insert(keys::TO_DELETE_LABEL.into(), Some(self.inputs.timestamp()));
            }
            self.add_step(pod, DesiredOperation::None, labels);
        } else if !pod.is_terminating() {
            self.writes.pods.push(Write::delete(pod));
        }
    }

    fn add_unassigned(&mut self, pod: &Pod, why: Unassigned) {
        let (set, writes) = (self.inputs.set, &mut self.writes.pods);
        match why {
            Unassigned::SelectorMismatch => writes.push(membership::release(pod, set)),
            // The pod is adopted first, so that only the set writes to it while it drains.
            Unassigned::DuplicateId if pod.controller().is_none() && pod.is_active() => {
                writes.extend(pod.instance_id.map(|id| membership::adopt(pod, set, id)));
            }
            Unassigned::DuplicateId | Unassigned::NoId => self.delete(pod),
        }
    }

    fn add_action(&mut self, instance: &'a Instance) {
        let Some(pod) = instance.pod.as_deref() else {
            return;
        };
        if !pod.is_active() {
            return self.delete_finished(instance, pod);
        }
        let (inputs, writes) = (self.inputs, &mut self.writes.pods);
        let (labels, to) = (instance.labels.clone(), &instance.target);
        match &instance.action {
            Action::Adopt => writes.push(membership::adopt(pod, inputs.set, instance.id)),
            Action::Exclude => writes.extend(membership::exclusion(pod, inputs)),
            Action::ScaleIn => {
                let is_recorded = instance.entry.is_scaling_in;
                self.add_step(pod, DesiredOperation::ScaleIn { is_recorded }, labels);
            }
            Action::InPlace(change, None) if !change.restarts() => {
                self.add_step(pod, DesiredOperation::InPlace { change, to }, labels);
            }
            Action::InPlace(..) | Action::Recreate(..)
                if self.starting.len() >= self.budget && instance.operation().is_none() => {}
            Action::InPlace(change, dry_run) => {
                self.update_in_place(instance, pod, change, dry_run.as_deref());
            }
            Action::Recreate(why, new) => self.recreate(instance, pod, why, new),
            // A pod that has left service for the update does not return just for the dry runs.
            Action::AwaitDryRuns if instance.operation() == Some(UPDATE) => {}
            Action::None
            | Action::AwaitDryRuns
            | Action::PatchPvcs(_)
            | Action::Create(_)
            | Action::Replace
            | Action::Wait(_)
            | Action::Blocked(_) => self.keep_in_service(pod, labels),
        }
    }

    fn delete_finished(&mut self, instance: &Instance, pod: &Pod) {
        let created = pod.view.metadata.creation_timestamp.as_ref();
        let due = created.and_then(|created| created.0.checked_add(MIN_FINISHED_POD_AGE).ok());
        if due > Some(self.inputs.now) && !instance.entry.is_scaling_in && !pod.is_terminating() {
            self.writes.requeue_by(due);
        } else {
            self.delete(pod);
        }
    }

    /// No pod leaves service for a patch that the API server refuses in a dry run.
    fn update_in_place(
        &mut self,
        instance: &'a Instance,
        pod: &Pod,
        change: &InPlaceChange,
        dry_run: Option<&RenderedTemplate>,
    ) {
        let (set, to) = (self.inputs.set, &instance.target);
        let step = self.next_step(
            pod,
            DesiredOperation::InPlace { change, to },
            instance.labels.clone(),
        );
        let Some(mut write) = step.write else { return };
        if instance.operation() == Some(UPDATE) && change.restarts() {
            if step.is_update {
                self.update_drained(instance, write);
            } else {
                self.writes.pods.push(write);
            }
            return;
        }
        if let Some(rendered) = dry_run {
            write = rendered.guard(set, write, FieldValidation::Ignore);
        }
        if !step.is_update {
            write = write.if_accepted(Write::strategic_patch(pod, change.patch(&pod.view)));
            // Under another policy, a pod whose resize is refused is recreated, and has to drain
            // anyway.
            if set.spec.update_strategy.pod_upgrade_policy == UpgradePolicy::InPlaceOnly
                && let Some(resize) = change.restarting_resize(&pod.view)
            {
                let resize = Write::strategic_patch(pod, resize).to_subresource("resize");
                write = write.if_accepted(resize);
            }
        }
        self.start_update(instance, write);
    }

    /// No pod is drained or deleted if the API server refuses its deletion, or the `new` pod, in a
    /// dry run.
    fn recreate(&mut self, instance: &'a Instance, pod: &Pod, why: &str, new: &RenderedTemplate) {
        let step = self.next_step(
            pod,
            DesiredOperation::Recreate { why },
            instance.labels.clone(),
        );
        let Some(write) = step.write else { return };
        let set = self.inputs.set;
        let with_dry_run = |write| new.guard(set, write, FieldValidation::Ignore);
        if write.verb() == Verb::Delete {
            self.update_drained(instance, with_dry_run(write));
        } else if instance.operation() == Some(UPDATE) {
            self.writes.pods.push(write);
        } else {
            let write = with_dry_run(write).if_accepted(Write::delete(pod));
            self.start_update(instance, write);
        }
    }

    fn start_update(&mut self, instance: &'a Instance, write: Write) {
        let write = write.tagged("update-start");
        self.is_update_start_refused |= refusal(&write, self.inputs.failures).is_some();
        self.writes.update_starts.push(write);
        self.starting.push(instance);
    }

    /// `write` is the patch or the deletion of a drained pod.
    fn update_drained(&mut self, instance: &'a Instance, write: Write) {
        let write = write.tagged("drained-update");
        match refusal(&write, self.inputs.failures) {
            Some(failure) => self.refused_update = Some((instance, failure)),
            None => self.writes.drained_updates.push(write),
        }
    }
}
