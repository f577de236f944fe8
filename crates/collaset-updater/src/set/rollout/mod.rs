//! The steps of a CollaSet's rollout, and its rollback.
//!
//! The pods follow only what `status.rollout` has stored. So no pod is updated for a step, and none is rolled back,
//! before that decision would survive a restart of the controller.

mod failure;
pub(super) mod requests;

use drover_core::{
    conditions::{Cause, Readiness, stored_time},
    meta::MetaExt,
};
use jiff::{SignedDuration, Timestamp};

use super::{
    inputs::{Desired, Inputs},
    instances::{Instance, Instances},
    update_limits::is_unavailable,
    update_spec::UpdateSpec,
};
use crate::{
    api::{CollaSetStatus, RolloutFailure, RolloutStatus, keys},
    model::{pod::Pod, revision::LazyRevision},
    reasons,
};

/// Where the pods of a rollout go.
#[derive(Clone, Copy)]
pub(super) enum Direction<'a> {
    Forward,
    /// No further update starts.
    Stopped,
    /// The pods go back to this revision.
    Back(&'a LazyRevision),
}

/// A rollout from the current revision to another one.
pub(super) struct Rollout<'a> {
    inputs: &'a Inputs<'a>,
    /// The stored state, with what has happened since.
    state: RolloutStatus,
    pub(super) direction: Direction<'a>,
    /// Why the pods cannot go back.
    obstacle: Option<&'static str>,
}

impl<'a> Rollout<'a> {
    /// Returns `None` if `updated` is the current revision.
    pub(super) fn of(inputs: &'a Inputs<'a>, updated: &LazyRevision) -> Option<Self> {
        let (set, name) = (inputs.set, updated.name());
        let current = Some(inputs.current_revision(name)).filter(|current| *current != name)?;
        let first_step = || RolloutStatus {
            revision: name.to_owned(),
            step: 1,
            ..RolloutStatus::default()
        };
        let mut state = set.rollout_of(name).cloned().unwrap_or_else(first_step);
        let way_back = way_back(inputs, current, name);
        let back = way_back.map_or(Direction::Stopped, Direction::Back);
        let direction = if set.annotation(keys::ABORT_ANNOTATION) == Some(name) {
            state.failure.get_or_insert_with(failure::aborted);
            back
        } else if set.annotation(keys::RETRY_ANNOTATION) == Some(name) {
            // The rollout waits until the request is removed, so that one request cannot retry two failures.
            if state.failure.is_some() {
                state = first_step();
            }
            Direction::Stopped
        } else if state.failure.is_some() {
            back
        } else {
            state.failure = failure::of_pods(inputs, name).filter(|_| !set.spec.paused);
            if state.failure.is_some() {
                Direction::Stopped
            } else {
                Direction::Forward
            }
        };
        Some(Self {
            inputs,
            state,
            direction,
            obstacle: way_back.err(),
        })
    }

    /// How many pods the current step updates. Returns `None` outside the steps.
    pub(super) fn step_size(&self, spec: &UpdateSpec) -> Option<usize> {
        let size = spec.step_sizes.get(position(&self.state)).copied();
        size.filter(|_| !matches!(self.direction, Direction::Back(_)))
    }

    /// Moves on to the next step if the current one is over, and adds the step to `readiness`. Returns the time at
    /// which a hold ends.
    pub(super) fn advance(
        &mut self,
        instances: &Instances,
        desired: &Desired<'_>,
        readiness: &mut Readiness,
    ) -> Option<Timestamp> {
        let size = self.step_size(&desired.spec.update)?;
        let (inputs, set, state) = (self.inputs, self.inputs.set, &mut self.state);
        let steps = &set.spec.update_strategy.rolling_update.steps;
        let step = steps.get(position(state))?;
        let is_updated = |instance: &&Instance| {
            instance
                .active_pod()
                .is_some_and(|it| it.variant.revision == desired.updated)
        };
        let updated = || instances.staying().filter(is_updated);
        let is_complete = updated().filter(|it| !is_unavailable(it, inputs)).count() >= size;
        // The hold starts again after a failure of an updated pod, but not after the set was scaled.
        let has_turned_unready = |pod: &Pod| {
            !pod.view.is_ready() && !pod.lifecycle.is_starting() && pod.progress.is_none()
        };
        let has_failed = |instance: &Instance| match instance.active_pod() {
            Some(pod) => has_turned_unready(pod),
            None => !instance.entry.is_new,
        };
        if instances
            .staying()
            .any(|it| it.variant().revision == desired.updated && has_failed(it))
        {
            state.hold_start_time = None;
        }

        let name = format!("step {} of {}", state.step, steps.len());
        let (mut wait, mut hold_end) = (Cause::new(reasons::UPDATING, &name), None);
        if is_complete && desired.may_start_updates {
            let since = state
                .hold_start_time
                .get_or_insert_with(|| stored_time(inputs.now))
                .0;
            let hold = SignedDuration::from_secs(step.hold_seconds.unwrap_or(0).into());
            hold_end = since.checked_add(hold).ok().filter(|end| *end > inputs.now);
            let approval = keys::approval(&state.revision, state.step);
            if set.annotation(keys::APPROVE_ANNOTATION) == Some(&approval)
                || desired.spec.replicas == 0
                || (!step.approval && hold_end.is_none())
            {
                (state.step, state.hold_start_time) = (state.step + 1, None);
            } else if let Some(end) = hold_end {
                wait = Cause::new(reasons::HOLDING, format!("{name} holds until {end}"));
            } else {
                let message = format!(
                    "{name} waits for approval (kubectl drover promote collaset/{})",
                    set.name()
                );
                wait = Cause::new(reasons::AWAITING_APPROVAL, message);
            }
        }
        let message = format!("{}; {}", wait.message, readiness.cause().message);
        match readiness {
            Readiness::Stalled(_) => {}
            Readiness::Working(cause) if wait.reason == reasons::UPDATING => {
                cause.message = message
            }
            _ => *readiness = Readiness::working(&wait.reason, message),
        }
        hold_end
    }

    /// Gives the rollout up if `readiness` says that its progress deadline has passed.
    pub(super) fn check_deadline(&mut self, readiness: &Readiness) {
        let Cause { reason, message } = readiness.cause().clone();
        if reason == reasons::PROGRESS_DEADLINE_EXCEEDED && self.has_deadline() {
            self.state.failure = Some(RolloutFailure { reason, message });
        }
    }

    /// Why the rollout was given up, and what the user can do.
    pub(super) fn failure(&self) -> Option<Cause> {
        let (revision, RolloutFailure { message, .. }) =
            (&self.state.revision, self.state.failure.as_ref()?);
        let set = self.inputs.set.name();
        let (reason, outcome) = match self.obstacle {
            None => (
                reasons::ROLLED_BACK,
                format!(
                    "is rolled back (change the template, or run kubectl drover retry collaset/{set})"
                ),
            ),
            Some(why) => (
                reasons::ROLLOUT_FAILED,
                format!("has failed, and is not rolled back because {why} (change the template)"),
            ),
        };
        Some(Cause::new(
            reason,
            format!("revision {revision} {outcome}: {message}"),
        ))
    }

    /// Whether the progress deadline would roll the rollout back.
    pub(super) fn has_deadline(&self) -> bool {
        matches!(self.direction, Direction::Forward)
            && self.inputs.set.spec.update_strategy.on_failure.rolls_back()
    }

    /// Records the count of updated, available pods in `status`, and tells whether it is the highest since the last
    /// change of the spec. A pod that turns ready again and again thus makes no progress.
    pub(super) fn record_progress(&mut self, status: &CollaSetStatus) -> bool {
        let set = self.inputs.set;
        let is_new_spec = set
            .status
            .as_ref()
            .is_none_or(|old| old.observed_generation != status.observed_generation);
        let has_progressed =
            is_new_spec || status.updated_available_replicas > self.state.most_available;
        if has_progressed {
            self.state.most_available = status.updated_available_replicas;
        }
        has_progressed
    }

    /// Whether the updated revision may become the current one.
    pub(super) fn may_complete(&self) -> bool {
        let steps = &self.inputs.set.spec.update_strategy.rolling_update.steps;
        matches!(self.direction, Direction::Forward) && position(&self.state) >= steps.len()
    }

    /// The state to store. A rollout without steps or `onFailure` has none unless it was aborted.
    pub(super) fn status(&self) -> Option<RolloutStatus> {
        let has_steps = !self
            .inputs
            .set
            .spec
            .update_strategy
            .rolling_update
            .steps
            .is_empty();
        (has_steps || self.has_deadline() || self.state.failure.is_some())
            .then(|| self.state.clone())
    }
}

/// The position of the current step in the list of steps.
fn position(state: &RolloutStatus) -> usize {
    usize::try_from(state.step.saturating_sub(1)).unwrap_or(0)
}

/// The revision called `current`, or why pods must not go back to it from `updated`.
fn way_back<'a>(
    inputs: &Inputs<'a>,
    current: &str,
    updated: &str,
) -> Result<&'a LazyRevision, &'static str> {
    let revision = inputs
        .history
        .get(current)
        .ok_or("the current revision is missing")?;
    let is_safe = keeps_pvcs(inputs, updated, current);
    is_safe
        .then_some(revision)
        .ok_or("the pods could lose the data in their new PVCs")
}

/// Whether a pod keeps its PVCs if it goes back from one of the set's revisions to another.
pub(super) fn keeps_pvcs(inputs: &Inputs<'_>, from: &str, to: &str) -> bool {
    match [from, to].map(|name| inputs.history.set_templates(name)) {
        [Some(from), Some(to)] if inputs.pvcs.may_recreate => from.has_same_pvcs(to),
        [Some(from), Some(to)] => from.has_same_pvc_names(to),
        _ => false,
    }
}
