//! Decides the next write to each of a set's pods, and the dry runs that must precede it.

use drover_core::meta::MetaExt;
use drover_runtime::{FieldValidation, Plan, Verb, Write};
use jiff::{SignedDuration, Timestamp};

use super::{
    inputs::Inputs,
    instances::{Action, Instance, Instances, Unassigned},
    membership,
    update_checks::UpdateChecks,
    writes::Writes,
};
use crate::{
    api::{UpgradePolicy, keys},
    model::{
        failures::refusal,
        in_place::InPlaceChange,
        lifecycle::UPDATE,
        operation::{Intent, LabelChanges, NextStep},
        pod::Pod,
        pod_template::RenderedTemplate,
    },
};

/// A finished pod is not replaced before it has this age, because its successor may fail too.
const MIN_FINISHED_POD_AGE: SignedDuration = SignedDuration::from_secs(10);

pub(super) struct PodWrites<'a> {
    inputs: &'a Inputs<'a>,
    pub(super) writes: Writes,
    pub(super) requeue_at: Option<Timestamp>,
    /// The most writes that the plan takes from one group.
    budget: usize,
    is_update_start_refused: bool,
    /// The write that records the refused update of a drained pod.
    refusal_record: Option<Write>,
    /// The instances whose update starts in `writes`.
    starting: Vec<&'a Instance>,
}

impl<'a> PodWrites<'a> {
    pub(super) fn new(inputs: &'a Inputs<'a>) -> Self {
        Self {
            inputs,
            writes: Writes::default(),
            requeue_at: None,
            budget: Plan::for_children(inputs.observed.pods.len()).write_budget(),
            is_update_start_refused: false,
            refusal_record: None,
            starting: Vec::new(),
        }
    }

    /// Adds the writes that depend on the refusals among all pods.
    pub(super) fn finish(&mut self) {
        self.writes.revisions.extend(self.refusal_record.take());
        // One refusal delays the start of all updates. Meanwhile those pods must be kept in
        // service.
        if self.is_update_start_refused {
            for instance in std::mem::take(&mut self.starting) {
                if let Some(pod) = instance.active_pod() {
                    self.keep_in_service(pod, instance.labels.clone());
                }
            }
        }
    }

    fn requeue_by(&mut self, time: Option<Timestamp>) {
        self.requeue_at = self.requeue_at.into_iter().chain(time).min();
    }

    fn next_step(&mut self, pod: &Pod, intent: Intent<'_>, labels: LabelChanges) -> NextStep {
        let step = self.inputs.operations.next_step(pod, intent, labels);
        self.requeue_by(step.requeue_at);
        step
    }

    fn add_step(&mut self, pod: &Pod, intent: Intent<'_>, labels: LabelChanges) {
        // The plan would drop a write beyond the budget, and another reconcile follows at once.
        if self.writes.pods.len() < self.budget {
            let write = self.next_step(pod, intent, labels).write;
            self.writes.pods.extend(write);
        }
    }

    /// Finishes or undoes the set's operation on `pod`, and takes the lifecycle steps that are due.
    pub(super) fn keep_in_service(&mut self, pod: &Pod, labels: LabelChanges) {
        self.add_step(pod, Intent::None, labels);
    }

    /// Deletes `pod`. An active pod is drained first.
    pub(super) fn delete(&mut self, pod: &Pod) {
        if pod.is_active() {
            let label = (!pod.has_label(keys::TO_DELETE))
                .then(|| (keys::TO_DELETE.into(), Some(self.inputs.timestamp())));
            self.add_step(pod, Intent::None, label.into_iter().collect());
        } else if !pod.is_terminating() {
            self.writes.pods.push(Write::delete(pod));
        }
    }

    pub(super) fn add_unassigned(&mut self, pod: &Pod, why: Unassigned) {
        let set = self.inputs.set;
        match why {
            Unassigned::SelectorMismatch => self.writes.pods.push(membership::release(pod, set)),
            // The pod is adopted first, so that only the set writes to it while it drains.
            Unassigned::DuplicateId if pod.controller().is_none() && pod.is_active() => self
                .writes
                .pods
                .extend(pod.instance_id.map(|id| membership::adopt(pod, set, id))),
            Unassigned::DuplicateId | Unassigned::NoId => self.delete(pod),
        }
    }

    /// Adds the next write for the action of `instance`, whose entry must be stored.
    pub(super) fn add_instance(&mut self, instances: &Instances, id: i64, instance: &'a Instance) {
        let Some(pod) = instance.pod.as_deref() else {
            return;
        };
        if !pod.is_active() {
            return self.delete_finished(instance, pod);
        }
        let (labels, checks) = (instance.labels.clone(), &instances.update_checks);
        match &instance.action {
            Action::Adopt => self
                .writes
                .pods
                .push(membership::adopt(pod, self.inputs.set, id)),
            Action::Exclude => self
                .writes
                .pods
                .extend(membership::exclusion(pod, self.inputs)),
            Action::ScaleIn => self.add_step(
                pod,
                Intent::ScaleIn {
                    is_recorded: instance.entry.is_scaling_in,
                },
                labels,
            ),
            Action::InPlace(change, None) if !change.restarts() => self.add_step(
                pod,
                Intent::InPlace {
                    change,
                    to: &instance.target,
                },
                labels,
            ),
            Action::InPlace(..) | Action::Recreate(..)
                if self.starting.len() >= self.budget && instance.operation().is_none() => {}
            Action::InPlace(change, dry_run) => {
                self.update_in_place(checks, instance, pod, change, dry_run.as_deref())
            }
            Action::Recreate(why, successor) => {
                self.recreate(checks, instance, pod, why, successor)
            }
            // A pod that has left service for the update stays out, rather than return for one
            // round.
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
            self.requeue_by(due);
        } else {
            self.delete(pod);
        }
    }

    /// No pod leaves service for a patch that the API server refuses in a dry run.
    fn update_in_place(
        &mut self,
        checks: &UpdateChecks,
        instance: &'a Instance,
        pod: &Pod,
        change: &InPlaceChange,
        dry_run: Option<&RenderedTemplate>,
    ) {
        let set = self.inputs.set;
        let step = self.next_step(
            pod,
            Intent::InPlace {
                change,
                to: &instance.target,
            },
            instance.labels.clone(),
        );
        let Some(mut write) = step.write else { return };
        if instance.operation() == Some(UPDATE) && change.restarts() {
            if step.is_update {
                self.update_drained(checks, instance, pod, write);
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
                write =
                    write.if_accepted(Write::strategic_patch(pod, resize).to_subresource("resize"));
            }
        }
        self.start_update(instance, write);
    }

    /// No pod is drained or deleted if the API server refuses its successor or its deletion in a
    /// dry run.
    fn recreate(
        &mut self,
        checks: &UpdateChecks,
        instance: &'a Instance,
        pod: &Pod,
        why: &str,
        successor: &RenderedTemplate,
    ) {
        let Some(write) = self
            .next_step(pod, Intent::Recreate { why }, instance.labels.clone())
            .write
        else {
            return;
        };
        let set = self.inputs.set;
        let guarded = |write| successor.guard(set, write, FieldValidation::Ignore);
        if write.verb() == Verb::Delete {
            self.update_drained(checks, instance, pod, guarded(write));
        } else if instance.operation() == Some(UPDATE) {
            self.writes.pods.push(write);
        } else {
            self.start_update(instance, guarded(write).if_accepted(Write::delete(pod)));
        }
    }

    fn start_update(&mut self, instance: &'a Instance, write: Write) {
        let write = write.tagged("update-start");
        self.is_update_start_refused |= refusal(&write, self.inputs.failures).is_some();
        self.writes.update_starts.push(write);
        self.starting.push(instance);
    }

    /// `write` is the patch or the deletion of a drained pod.
    fn update_drained(
        &mut self,
        checks: &UpdateChecks,
        instance: &Instance,
        pod: &Pod,
        write: Write,
    ) {
        let write = write.tagged("drained-update");
        match refusal(&write, self.inputs.failures) {
            Some(failure) => {
                self.refusal_record = Some(checks.record_refusal(
                    &pod.variant,
                    &instance.target,
                    &failure.cause.message,
                    self.inputs.now,
                ))
            }
            None => self.writes.drained_updates.push(write),
        }
    }
}
