//! The next write to each of a set's pods, with the dry runs that must come before it.

use drover_core::meta::MetaExt;
use drover_runtime::{FieldValidation, Plan, Verb, Write};
use jiff::{SignedDuration, Timestamp};

use super::{
    Observed, membership,
    render::Rendered,
    roster::{Course, Roster, Slot},
};
use crate::{
    api::{UpgradePolicy, keys},
    operation::{Intent, LabelChanges, Next, UPDATE},
    pod::Pod,
    updater::InPlace,
};

/// A pod that ends younger than this keeps its place until then, since its successor may end too.
const SHORTEST_LIFE: SignedDuration = SignedDuration::from_secs(10);

pub(super) struct Steps<'a> {
    observed: &'a Observed,
    pub(super) writes: Vec<Write>,
    /// Those that the API server may refuse for all pods alike.
    alike: Vec<Write>,
    /// The same for pods that are out of service, which a refusal for the others must not keep there.
    after_drain: Vec<Write>,
    wake_at: Option<Timestamp>,
    /// The most writes that the plan takes.
    share: usize,
}

impl<'a> Steps<'a> {
    pub(super) fn new(observed: &'a Observed) -> Self {
        let share = Plan::for_children(observed.pods.len()).write_budget();
        Self {
            observed,
            writes: Vec::new(),
            alike: Vec::new(),
            after_drain: Vec::new(),
            wake_at: None,
            share,
        }
    }

    pub(super) fn add_to(self, plan: Plan) -> Plan {
        plan.write(self.writes)
            .slow_start(self.after_drain)
            .slow_start(self.alike)
            .requeue_at(self.wake_at)
    }

    fn next(&mut self, pod: &Pod, intent: Intent<'_>, labels: LabelChanges) -> Next {
        let next = self
            .observed
            .surroundings
            .next(pod, intent, labels, self.observed.now);
        self.wake_at = self.wake_at.into_iter().chain(next.wake_at).min();
        next
    }

    pub(super) fn rest(&mut self, pod: &Pod, labels: LabelChanges) {
        self.pursue(pod, Intent::Rest, labels);
    }

    fn pursue(&mut self, pod: &Pod, intent: Intent<'_>, labels: LabelChanges) {
        // Beyond that, the plan would leave the write out, and the next pass follows at once.
        if self.writes.len() < self.share {
            let write = self.next(pod, intent, labels).write;
            self.writes.extend(write);
        }
    }

    /// Drains the pod first, if it is live.
    pub(super) fn delete(&mut self, pod: &Pod) {
        if pod.is_live() {
            let request = (!pod.has(keys::TO_DELETE)).then(|| {
                (
                    keys::TO_DELETE.into(),
                    Some(crate::lifecycle::stamp(self.observed.now)),
                )
            });
            self.rest(pod, request.into_iter().collect());
        } else if !pod.is_terminating() {
            self.writes.push(Write::delete(pod));
        }
    }

    pub(super) fn follow(&mut self, roster: &Roster, id: i64, slot: &Slot) {
        let Some(pod) = slot.pod.as_deref() else {
            return;
        };
        if !pod.is_live() {
            let created = pod.view.metadata.creation_timestamp.as_ref();
            let old_enough = created.and_then(|created| created.0.checked_add(SHORTEST_LIFE).ok());
            match old_enough.filter(|time| {
                *time > self.observed.now && !slot.entry.is_leaving && !pod.is_terminating()
            }) {
                Some(time) => self.wake_at = self.wake_at.into_iter().chain([time]).min(),
                None => self.delete(pod),
            }
            return;
        }
        let labels = slot.labels.clone();
        match &slot.course {
            Course::Seat => self.writes.push(membership::seat(pod, &roster.set, id)),
            Course::Exclude => self
                .writes
                .extend(membership::exclusion(pod, self.observed)),
            Course::ScaleIn => self.pursue(
                pod,
                Intent::ScaleIn {
                    is_recorded: slot.entry.is_leaving,
                },
                labels,
            ),
            Course::InPlace(change, None) if !change.restarts() => {
                self.pursue(
                    pod,
                    Intent::InPlace {
                        change,
                        to: &slot.target,
                    },
                    labels,
                );
            }
            Course::InPlace(..) | Course::Recreate(..)
                if self.alike.len() >= self.share && slot.operation().is_none() => {}
            Course::InPlace(change, trial) => {
                self.update_in_place(roster, slot, pod, change, trial.as_deref())
            }
            Course::Recreate(why, successor) => self.recreate(roster, slot, pod, why, successor),
            // A pod that has left service for the update stays out, rather than return for one round.
            Course::AwaitDryRuns if slot.operation() == Some(UPDATE) => {}
            Course::Rest
            | Course::AwaitDryRuns
            | Course::PatchClaims(_)
            | Course::Fill(_)
            | Course::Replace
            | Course::Wait(_)
            | Course::Blocked(_) => self.rest(pod, labels),
        }
    }

    /// No pod leaves service for a patch that the API server refuses in a dry run.
    fn update_in_place(
        &mut self,
        roster: &Roster,
        slot: &Slot,
        pod: &Pod,
        change: &InPlace,
        trial: Option<&Rendered>,
    ) {
        let next = self.next(
            pod,
            Intent::InPlace {
                change,
                to: &slot.target,
            },
            slot.labels.clone(),
        );
        let Some(mut write) = next.write else { return };
        if slot.operation() == Some(UPDATE) && change.restarts() {
            if !next.is_update {
                return self.writes.push(write);
            }
            let checks = &roster.update_checks;
            return self.after_drain.push(checks.storing_refusal(
                write,
                &pod.variant,
                &slot.target,
                roster.now,
            ));
        }
        if let Some(rendered) = trial {
            write = rendered.guard(&roster.set, write, FieldValidation::Ignore);
        }
        if !next.is_update {
            write = write.if_accepted(Write::strategic_patch(pod, change.patch(&pod.view)));
            // Under another policy, a pod whose resize is refused is recreated, and has to drain anyway.
            let is_in_place_only =
                roster.set.spec.update_strategy.pod_upgrade_policy == UpgradePolicy::InPlaceOnly;
            if let Some(resize) = change
                .restarting_resize(&pod.view)
                .filter(|_| is_in_place_only)
            {
                write =
                    write.if_accepted(Write::strategic_patch(pod, resize).to_subresource("resize"));
            }
        }
        self.keep_in_service_if_refused(slot, pod, write);
    }

    /// No pod is drained or deleted if the API server refuses its successor or its deletion in a dry run.
    fn recreate(
        &mut self,
        roster: &Roster,
        slot: &Slot,
        pod: &Pod,
        why: &str,
        successor: &Rendered,
    ) {
        let Some(write) = self
            .next(pod, Intent::Recreate { why }, slot.labels.clone())
            .write
        else {
            return;
        };
        let guarded = |write| successor.guard(&roster.set, write, FieldValidation::Ignore);
        if write.verb() == Verb::Delete {
            let checks = &roster.update_checks;
            self.after_drain.push(checks.storing_refusal(
                guarded(write),
                &pod.variant,
                &slot.target,
                roster.now,
            ));
        } else if slot.operation() == Some(UPDATE) {
            self.writes.push(write);
        } else {
            self.keep_in_service_if_refused(
                slot,
                pod,
                guarded(write).if_accepted(Write::delete(pod)),
            );
        }
    }

    fn keep_in_service_if_refused(&mut self, slot: &Slot, pod: &Pod, write: Write) {
        let write = match self.next(pod, Intent::Rest, slot.labels.clone()).write {
            Some(back_into_service) => write.if_refused(back_into_service, |_, _| ()),
            None => write,
        };
        self.alike.push(write);
    }
}
