//! Works out since when a sandbox has been idle, and which steps of its `spec.idlePolicy` are due.
//!
//! The status changes only when the sandbox turns idle or active, so a sandbox in use costs no writes.

pub(super) mod probe;
pub(super) mod shrink;

use drover_api::sandbox::{
    ACTIVE_AT_ANNOTATION, IdlePolicy, IdleStatus, PauseReason, SandboxPhase,
};
use drover_core::{conditions::stored_time, meta::MetaExt, text::shorten};
use drover_runtime::deadline::after;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{observe::Observed, tasks::TaskSummary};
use crate::model::pause_state;

/// The most bytes of the annotation that the status repeats.
const ACTIVE_AT_LIMIT: usize = 128;

#[derive(Default)]
pub(super) struct Idleness {
    /// This is `None` without a policy.
    pub(super) status: Option<IdleStatus>,
    /// Whether a probe has yet to answer. Nothing is changed meanwhile.
    pub(super) is_unknown: bool,
    pub(super) should_shrink: bool,
    should_pause: bool,
    pub(super) should_delete: bool,
    /// When the next step is due.
    pub(super) next_step_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Activity {
    Active,
    Unknown,
    Idle,
}

impl Idleness {
    /// A request to resume the sandbox counts as activity too.
    pub(super) fn of(
        observed: &Observed,
        tasks: &TaskSummary,
        is_resume_requested: bool,
        now: Timestamp,
    ) -> Self {
        let sandbox = &observed.sandbox;
        let Some(policy) = &sandbox.spec.idle_policy else {
            return Self::default();
        };
        let stored = sandbox.stored_status().idle.clone().unwrap_or_default();
        let active_at = shorten(
            sandbox.annotation(ACTIVE_AT_ANNOTATION).unwrap_or_default(),
            ACTIVE_AT_LIMIT,
        );
        let is_touched = active_at != stored.active_at || is_resume_requested;
        let activity = match sandbox.stored_phase() {
            None | Some(SandboxPhase::Pending | SandboxPhase::Resuming) => Activity::Active,
            // A sandbox that is touched during its pause stays active until it is resumed, however long the pause takes.
            Some(SandboxPhase::Pausing | SandboxPhase::Paused) => {
                let is_rerun_requested =
                    sandbox.spec.rerun_failed > observed.stored_state.rerun_failed;
                let should_wake = match pause_state::current(sandbox).unwrap_or_default().reason {
                    _ if sandbox.spec.pause == Some(true) => false,
                    PauseReason::Requested => false,
                    PauseReason::Idle => is_touched || is_rerun_requested || stored.since.is_none(),
                    PauseReason::NodeDrain => true,
                };
                if should_wake {
                    Activity::Active
                } else {
                    Activity::Idle
                }
            }
            _ => activity_of_pods(observed, tasks, policy),
        };
        let since = match (activity, stored.since) {
            (Activity::Active, _) | (Activity::Unknown, None) => None,
            (_, Some(since)) if !is_touched => Some(since),
            _ => Some(stored_time(now)),
        };
        // The stored time is rounded down, so a second is added, and no step comes early.
        let due_at = |seconds: Option<i32>| {
            after(&since, SignedDuration::from_secs(i64::from(seconds?) + 1))
        };
        let shrink_after = policy.shrink.as_ref().map(|it| it.after_seconds);
        let times = [
            shrink_after,
            policy.pause_after_seconds,
            policy.delete_after_seconds,
        ]
        .map(due_at);
        let [should_shrink, should_pause, should_delete] =
            times.map(|time| activity == Activity::Idle && time.is_some_and(|time| time <= now));
        Self {
            is_unknown: activity == Activity::Unknown && !is_touched,
            should_shrink,
            should_pause,
            should_delete,
            next_step_at: times.into_iter().flatten().filter(|time| *time > now).min(),
            status: Some(IdleStatus { since, active_at }),
        }
    }

    /// The time since which the sandbox is idle, if it should be paused for that.
    pub(super) fn pause_due_since(&self) -> Option<&Time> {
        self.status
            .as_ref()?
            .since
            .as_ref()
            .filter(|_| self.should_pause)
    }
}

fn activity_of_pods(observed: &Observed, tasks: &TaskSummary, policy: &IdlePolicy) -> Activity {
    let probes = &observed.inputs.related.probes;
    let answers =
        Vec::from_iter(probe::requests(observed).map(|(id, _)| probes.get(&id.pod_uid).copied()));
    let has_open_task = !policy.ignore_tasks && tasks.running + tasks.pending + tasks.unknown > 0;
    if has_open_task || answers.contains(&Some(false)) {
        Activity::Active
    } else if answers.contains(&None) {
        Activity::Unknown
    } else {
        Activity::Idle
    }
}
