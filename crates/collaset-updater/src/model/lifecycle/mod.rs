//! The PodOpsLifecycle: how any operator takes a pod out of service, works on it, and puts it back.
//!
//! KusionStack takes most steps in a webhook. They depend only on the pod, so here one function
//! takes all that are due, and the result is one patch.

mod labels;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use jiff::Timestamp;
use labels::{
    Labels,
    Step::{self, *},
};

/// The id of a set's operations.
pub(crate) const SET_OPERATION: &str = "collaset";
/// The id of the operation that the label `to-delete` asks for.
pub(crate) const DELETE_OPERATION: &str = "pod-delete";

// The types of a set's operations.
pub(crate) const UPDATE: &str = "update";
pub(crate) const SCALE_IN: &str = "scale-in";

const AVAILABLE: &str = "service-available";
const STAY_OFFLINE: &str = "stay-offline";
const PREPARING_TO_DELETE: &str = "preparing-to-delete";
/// The first pod of an instance has this label until it is available.
const CREATING: &str = "creating";
/// Any later pod of an instance has this label until it is available.
const COMPLETING: &str = "completing";

/// The labels that an operation has after its work is done.
const POST_OPERATION_STEPS: [Step; 5] = [Operated, DoneType, PostCheck, PostChecked, Completing];

/// A point at which an operation waits for transition rules.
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
pub(crate) struct Request<'a> {
    pub(crate) stage: Stage,
    pub(crate) id: &'a str,
    pub(crate) type_: &'a str,
    pub(crate) timestamp: &'a str,
}

/// What the steps depend on, apart from the labels.
pub(crate) struct PodState<'a> {
    /// No traffic reaches the pod.
    pub(crate) is_drained: bool,
    /// The pod is ready, its gate is open, and it has the finalizers of all expected traffic
    /// controllers.
    pub(crate) is_in_service: bool,
    pub(crate) is_ready: bool,
    pub(crate) passes: &'a dyn Fn(Request<'_>) -> bool,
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

    pub(crate) fn stays_offline(&self) -> bool {
        self.0.has(PodLevel, STAY_OFFLINE)
    }

    /// The type of the operation `id`, from its beginning until its work is done.
    pub(crate) fn running(&self, id: &str) -> Option<&str> {
        self.0
            .get(Operating, id)
            .map(|_| self.0.get(Type, id).unwrap_or_default())
    }

    /// The ids of all operations that have begun and whose work is not done.
    pub(crate) fn all_running(&self) -> impl Iterator<Item = &str> {
        self.0.at(Operating).map(|(id, _)| id)
    }

    /// Since when the work of `id` has been allowed.
    pub(crate) fn allowed_since(&self, id: &str) -> Option<Timestamp> {
        let nanos = self.0.get(Operate, id)?.parse::<i64>().unwrap_or(0);
        Timestamp::from_nanosecond(nanos.into()).ok()
    }

    pub(crate) fn is_preparing(&self) -> bool {
        self.0.any(Preparing)
    }

    pub(crate) fn requests(&self, stage: Stage) -> impl Iterator<Item = Request<'_>> {
        let (step, type_) = if stage == Stage::PreCheck {
            (PreCheck, Type)
        } else {
            (PostCheck, DoneType)
        };
        let type_of = move |id| self.0.get(type_, id).unwrap_or_default();
        self.0.at(step).map(move |(id, timestamp)| Request {
            stage,
            id,
            timestamp,
            type_: type_of(id),
        })
    }

    /// Whether some operation needs the pod to be out of service.
    pub(crate) fn is_out_of_service(&self) -> bool {
        self.0.any(PreChecked)
            || self
                .0
                .at(Operated)
                .any(|(id, _)| !self.0.has(Completing, id))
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
        self.0
            .retain(|step, other| other != id || !step.is_per_operation());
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
        ids.iter()
            .for_each(|id| self.advance_before_work(id, state, timestamp));
        // An operation that still waits for its rules does not keep other operations from
        // completing.
        let is_worked_on = self
            .0
            .at(PreChecked)
            .any(|(id, _)| self.0.has(Operating, id));
        if !is_worked_on {
            ids.iter()
                .for_each(|id| self.advance_after_work(id, state, timestamp));
        }
        self.grant_permissions(timestamp);
        if !self.0.any(Operating) {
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
                self.0
                    .retain(|step, id| step != PodLevel || ![CREATING, COMPLETING].contains(&id));
            }
        }
    }

    /// The steps from the beginning of an operation until its work is allowed.
    fn advance_before_work(&mut self, id: &str, state: &PodState<'_>, timestamp: &str) {
        let is_abandoned = [Operating, Operate, Operated]
            .iter()
            .all(|step| !self.0.has(*step, id));
        if is_abandoned || self.0.has(Undo, id) {
            return self.undo(id);
        }
        if !self.0.has(Operating, id) {
            return;
        }
        self.0.remove(&POST_OPERATION_STEPS, id);
        if !self.0.has(PreChecked, id) {
            self.0.add(PreCheck, id, timestamp);
            if !self.passes(Stage::PreCheck, id, state) {
                return;
            }
            self.0.add(PreChecked, id, timestamp);
        }
        self.0.remove(&[PreCheck], id);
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
        self.0
            .remove(&[Type, PreCheck, PreChecked, Preparing, Operate], id);
        self.0.add(Operated, id, timestamp);
        self.0.add(DoneType, id, &type_);
        if !self.0.has(PostChecked, id) {
            self.0.add(PostCheck, id, timestamp);
            if !self.passes(Stage::PostCheck, id, state) {
                return;
            }
            self.0.add(PostChecked, id, timestamp);
        }
        self.0.remove(&[PostCheck], id);
        self.0.add(Completing, id, timestamp);
    }

    fn passes(&self, stage: Stage, id: &str, state: &PodState<'_>) -> bool {
        self.requests(stage)
            .filter(|request| request.id == id)
            .all(state.passes)
    }

    /// Keeps one permission label for each type of operation that has passed its rules.
    fn grant_permissions(&mut self, timestamp: &str) {
        let passed = self
            .0
            .at(PreChecked)
            .filter_map(|(id, _)| self.0.get(Type, id));
        let types: Vec<_> = passed
            .filter(|type_| !type_.is_empty())
            .map(str::to_owned)
            .collect();
        self.0
            .retain(|step, type_| step != Permission || types.iter().any(|passed| passed == type_));
        types
            .iter()
            .for_each(|type_| self.0.add(Permission, type_, timestamp));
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
