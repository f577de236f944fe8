//! The PodOpsLifecycle: a protocol by which any controller takes a pod out of service, works on it,
//! and puts it back. One such piece of work is an operation. Each has an id, and records its steps in
//! the pod's labels:
//!
//! ```text
//! operating → pre-check → pre-checked → preparing → operate → (the work)
//!           → operated → post-check → post-checked → completing → service-available
//! ```
//!
//! At `pre-check` and `post-check` the operation waits for PodTransitionRules, and at `preparing` it
//! waits for the pod's traffic to end.
//!
//! The protocol comes from KusionStack, the Go project that defines this API, which takes most steps in
//! a webhook. The steps depend only on the pod, so here one function takes all that are due, and the
//! result is one patch.

mod labels;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use jiff::Timestamp;
use labels::{
    Labels,
    Step::{self, *},
};

/// The id of a CollaSet's operations.
pub(crate) const SET_OPERATION: &str = "collaset";
/// The id of the operation that the label `to-delete` asks for.
pub(crate) const DELETE_OPERATION: &str = "pod-delete";

// The types of a set's operations.
pub(crate) const UPDATE: &str = "update";
pub(crate) const SCALE_IN: &str = "scale-in";

const AVAILABLE: &str = "service-available";
const STAY_OFFLINE: &str = "stay-offline";
const PREPARING_TO_DELETE: &str = "preparing-to-delete";
/// The first pod of a replica has this label until it is available.
const CREATING: &str = "creating";
/// Any later pod of a replica has this label until it is available.
const COMPLETING: &str = "completing";

/// The labels that an operation has after its work is done.
const POST_OPERATION_STEPS: [Step; 5] = [Operated, DoneType, PostCheck, PostChecked, Completing];

/// A point at which an operation waits for PodTransitionRules.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Stage {
    PreCheck,
    PostCheck,
}

impl Stage {
    pub(crate) const ALL: [Self; 2] = [Self::PreCheck, Self::PostCheck];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::PreCheck => "PreCheck",
            Self::PostCheck => "PostCheck",
        }
    }
}

/// An operation's request to pass the transition rules of one stage.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct RuleRequest<'a> {
    pub(crate) stage: Stage,
    pub(crate) id: &'a str,
    pub(crate) type_: &'a str,
    pub(crate) timestamp: &'a str,
}

/// What the steps depend on, apart from the labels.
pub(crate) struct PodState<'a> {
    /// No traffic reaches the pod.
    pub(crate) is_drained: bool,
    /// The pod is ready, its readiness gate is true, and all expected load balancers have
    /// registered it.
    pub(crate) is_in_service: bool,
    pub(crate) is_ready: bool,
    /// Whether the PodTransitionRules allow a request.
    pub(crate) passes: &'a dyn Fn(RuleRequest<'_>) -> bool,
}

/// The operations on one pod.
#[derive(Clone, Debug, Default)]
pub(crate) struct Lifecycle(Labels);

impl Lifecycle {
    pub(crate) fn of<'a>(labels: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
        Self(Labels::of(labels))
    }

    /// The key of the label that a new pod has until it is available.
    pub(crate) fn creation_label(is_first: bool) -> String {
        PodLevel.key(if is_first { CREATING } else { COMPLETING })
    }

    /// Whether the lifecycle writes this label, so that a template must not.
    pub(crate) fn manages_label(key: &String) -> bool {
        let labels = Labels::of([(key, key)]);
        !labels.has(PodLevel, STAY_OFFLINE) && !labels.changes_from(&Labels::default()).is_empty()
    }

    pub(crate) fn is_available(&self) -> bool {
        self.0.has(PodLevel, AVAILABLE)
    }

    /// Whether the pod has not been available yet.
    pub(crate) fn is_starting(&self) -> bool {
        self.0.has(PodLevel, CREATING) || self.0.has(PodLevel, COMPLETING)
    }

    /// Whether a label asks that the pod is not put back into service.
    pub(crate) fn stays_offline(&self) -> bool {
        self.0.has(PodLevel, STAY_OFFLINE)
    }

    /// The type of the operation `id`, from its beginning until its work is done.
    pub(crate) fn running(&self, id: &str) -> Option<&str> {
        self.0.get(Operating, id)?;
        Some(self.0.get(Type, id).unwrap_or_default())
    }

    /// The ids of all operations that have begun and whose work is not done.
    pub(crate) fn all_running(&self) -> impl Iterator<Item = &str> {
        self.0.at(Operating).map(|(id, _)| id)
    }

    pub(crate) fn has_running_operation(&self) -> bool {
        self.0.any(Operating)
    }

    /// Since when the work of `id` has been allowed.
    pub(crate) fn allowed_since(&self, id: &str) -> Option<Timestamp> {
        let nanos = self.0.get(Operate, id)?.parse::<i64>().unwrap_or(0);
        Timestamp::from_nanosecond(nanos.into()).ok()
    }

    pub(crate) fn is_preparing(&self) -> bool {
        self.0.any(Preparing)
    }

    pub(crate) fn requests(&self, stage: Stage) -> impl Iterator<Item = RuleRequest<'_>> {
        let (step, type_) = match stage {
            Stage::PreCheck => (PreCheck, Type),
            Stage::PostCheck => (PostCheck, DoneType),
        };
        let type_of = move |id| self.0.get(type_, id).unwrap_or_default();
        self.0.at(step).map(move |(id, timestamp)| RuleRequest {
            stage,
            id,
            timestamp,
            type_: type_of(id),
        })
    }

    /// Whether some operation needs the pod to be out of service.
    pub(crate) fn is_out_of_service(&self) -> bool {
        let mut operated = self.0.at(Operated);
        self.0.any(PreChecked) || operated.any(|(id, _)| !self.0.has(Completing, id))
    }

    /// The desired state of the readiness gate. `None` leaves the gate as it is.
    pub(crate) fn gate(&self) -> Option<bool> {
        if self.is_out_of_service() {
            Some(false)
        } else {
            (!self.stays_offline()).then_some(true)
        }
    }

    /// Begins an operation, or changes the type of a running one, which keeps the steps it has
    /// passed.
    pub(crate) fn begin(&mut self, id: &str, type_: &str, timestamp: &str) {
        if self.running(id) == Some(type_) {
            return;
        }
        // The pending pre-check was for the previous type.
        self.0.remove(&[Type, PreCheck, Undo], id);
        self.0.add(Operating, id, timestamp);
        self.0.add(Type, id, type_);
    }

    /// Records that the work of an operation is done.
    pub(crate) fn finish(&mut self, id: &str) {
        self.0.remove(&[Operating], id);
    }

    /// Ends an operation as if it had never begun.
    pub(crate) fn undo(&mut self, id: &str) {
        let keeps_post_check = self.awaits_post_check(id) && !self.0.has(Undo, id);
        let is_kept = |step| keeps_post_check && POST_OPERATION_STEPS.contains(&step);
        self.0
            .retain(|step, other| other != id || !step.is_per_operation() || is_kept(step));
    }

    /// Whether the earlier work of `id` has yet to pass its rules. The pod stays out of service then, also while
    /// another operation of that id begins or is undone.
    fn awaits_post_check(&self, id: &str) -> bool {
        self.0.has(PostCheck, id) && !self.0.has(PostChecked, id)
    }

    /// Adds or removes the label which says that the running operation ends in a deletion.
    pub(crate) fn set_preparing_to_delete(&mut self, timestamp: Option<&str>) {
        match timestamp {
            Some(timestamp) => self.0.add(PodLevel, PREPARING_TO_DELETE, timestamp),
            None => self.0.remove(&[PodLevel], PREPARING_TO_DELETE),
        }
    }

    /// Takes every step that is due.
    pub(crate) fn advance(&mut self, state: &PodState<'_>, timestamp: &str) {
        let ids = self.0.ids();
        for id in &ids {
            self.advance_before_work(id, state, timestamp);
        }
        // An operation that still waits for its rules does not keep other operations from
        // completing.
        if !self.all_running().any(|id| self.0.has(PreChecked, id)) {
            for id in &ids {
                self.advance_after_work(id, state, timestamp);
            }
        }
        self.grant_permissions(timestamp);
        if !self.has_running_operation() {
            self.set_preparing_to_delete(None);
        }

        if self.is_out_of_service() || !state.is_ready {
            self.0.remove(&[PodLevel], AVAILABLE);
        }
        if !self.is_out_of_service() && (state.is_in_service || self.stays_offline()) {
            self.0
                .retain(|step, _| !POST_OPERATION_STEPS.contains(&step));
            if !self.stays_offline() {
                self.0.add(PodLevel, AVAILABLE, timestamp);
                self.0.remove(&[PodLevel], CREATING);
                self.0.remove(&[PodLevel], COMPLETING);
            }
        }
    }

    /// The steps from the beginning of an operation until its work is allowed.
    fn advance_before_work(&mut self, id: &str, state: &PodState<'_>, timestamp: &str) {
        let has = |step| self.0.has(step, id);
        let is_abandoned = !has(Operating) && !has(Operate) && !has(Operated);
        if is_abandoned || has(Undo) {
            return self.undo(id);
        }
        if !self.0.has(Operating, id) {
            return;
        }
        if !self.awaits_post_check(id) {
            self.0.remove(&POST_OPERATION_STEPS, id);
        }
        if !self.check_rules(Stage::PreCheck, id, state, timestamp) {
            return;
        }
        if state.is_drained || self.0.has(Operate, id) {
            self.0.remove(&[Preparing], id);
            self.0.add(Operate, id, timestamp);
        } else {
            self.0.add(Preparing, id, timestamp);
        }
    }

    /// The steps from the end of the work until the pod may go back into service.
    fn advance_after_work(&mut self, id: &str, state: &PodState<'_>, timestamp: &str) {
        if self.0.has(Operating, id) || !(self.0.has(Operate, id) || self.0.has(Operated, id)) {
            return;
        }
        let type_ = self.0.get(Type, id).unwrap_or_default().to_owned();
        if self.0.has(Operate, id) && self.awaits_post_check(id) {
            self.0.remove(&POST_OPERATION_STEPS, id);
        }
        self.0
            .remove(&[Type, PreCheck, PreChecked, Preparing, Operate], id);
        self.0.add(Operated, id, timestamp);
        self.0.add(DoneType, id, &type_);
        if self.check_rules(Stage::PostCheck, id, state, timestamp) {
            self.0.add(Completing, id, timestamp);
        }
    }

    /// Records that the operation `id` waits for the rules of `stage`, or that it has passed them.
    /// Returns whether it has passed.
    fn check_rules(
        &mut self,
        stage: Stage,
        id: &str,
        state: &PodState<'_>,
        timestamp: &str,
    ) -> bool {
        let (waiting, passed) = match stage {
            Stage::PreCheck => (PreCheck, PreChecked),
            Stage::PostCheck => (PostCheck, PostChecked),
        };
        if !self.0.has(passed, id) {
            self.0.add(waiting, id, timestamp);
            let is_blocked =
                |request: RuleRequest<'_>| request.id == id && !(state.passes)(request);
            if self.requests(stage).any(is_blocked) {
                return false;
            }
            self.0.add(passed, id, timestamp);
        }
        self.0.remove(&[waiting], id);
        true
    }

    /// Keeps one permission label for each type of operation that has passed its rules.
    fn grant_permissions(&mut self, timestamp: &str) {
        let labels = &mut self.0;
        let types: Vec<_> = labels
            .at(Type)
            .filter(|(id, type_)| labels.has(PreChecked, id) && !type_.is_empty())
            .map(|(_, type_)| type_.to_owned())
            .collect();
        labels.retain(|step, id| step != Permission || types.iter().any(|type_| type_ == id));
        for type_ in &types {
            labels.add(Permission, type_, timestamp);
        }
    }

    /// The label changes that turn `old` into this state.
    pub(crate) fn changes_from(&self, old: &Self) -> BTreeMap<String, Option<String>> {
        self.0.changes_from(&old.0)
    }
}

/// The value of most labels: Unix time in nanoseconds.
pub(crate) fn timestamp(now: Timestamp) -> String {
    now.as_nanosecond().to_string()
}
