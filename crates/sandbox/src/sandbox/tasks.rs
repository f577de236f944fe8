//! Which task belongs in which pod, and what has come of each.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_executor::api::{PORT, Process};

use super::{
    blueprint::Processes,
    executors::{Errand, Order, Report, Seen, protection},
    holdings::Holdings,
    observe::{Member, Observed},
    pause::Step,
    task_outcomes,
};
use crate::{
    api::{BatchSandbox, TASK_FINALIZER},
    grant::{MAX_POOLED, Notes, Outcome},
};

#[derive(Default)]
pub(super) struct Tasks {
    /// The stored outcomes, and those that have become known since. Each is final.
    pub(super) outcomes: BTreeMap<usize, Outcome>,
    /// One for each index; none if the sandbox has no tasks.
    pub(super) states: Vec<State>,
    reports: HashMap<String, Report>,
}

#[derive(Debug, PartialEq)]
pub(super) enum State {
    /// It has no pod, or is starting.
    Pending,
    /// Its pod is known to run nothing, and is to run the task of this index.
    Due(usize, Arc<Process>),
    /// This process has not heard from its executor yet.
    Unheard,
    Running,
    Succeeded,
    Failed(Cause),
    /// Its executor does not answer, for this reason.
    Unreachable(Cause),
    /// Its pod was given back before it ended.
    Unknown,
}

impl Tasks {
    pub(super) fn new(
        sandbox: &BatchSandbox,
        notes: &Notes,
        pods: &[Member],
        holdings: Option<&Holdings>,
        reports: HashMap<String, Report>,
    ) -> Self {
        let processes = Processes::of(sandbox);
        if processes.is_none() && !sandbox.has_finalizer(TASK_FINALIZER) {
            return Self::default();
        }
        let count = sandbox.replicas().min(MAX_POOLED);
        let living = pods
            .iter()
            .filter(|member| member.index < count && !member.pod.is_terminating());
        let pods: BTreeMap<_, _> = living.map(|member| (member.index, member)).collect();
        let is_given_back =
            |index: usize| holdings.is_some_and(|holdings| holdings.has_given_back(index));
        let report = |index| reports.get(pods.get(&index)?.pod.uid_str());
        let counted = task_outcomes::counted(sandbox);
        let outcomes = task_outcomes::collect(sandbox, notes, &pods, holdings, &reports);

        // OpenSandbox's controller puts a task in any pod. The pod whose task is elsewhere takes that one's.
        let task_at = |index: usize| match outcomes.get(&index) {
            Some(outcome) => Some(outcome.task.unwrap_or(index)),
            None => report(index)?.seen.task(),
        };
        let places: HashMap<_, _> = (0..count)
            .filter_map(|index| Some((task_at(index)?, index)))
            .collect();
        let task_for = |index| {
            std::iter::successors(Some(index), |task| places.get(task).copied())
                .take(count + 1)
                .last()
                .unwrap_or(index)
        };
        let is_unasked = |(index, member): (&usize, &&Member)| {
            address(member).is_some()
                && !member.is_given_back
                && !outcomes.contains_key(index)
                && report(*index).is_none_or(|report| {
                    // Where tasks have run, one missed answer must not pass for an empty pod.
                    let may_answer =
                        counted != [0; 3] && report.trouble.is_none() && member.pod.is_serving();
                    report.seen == Seen::Unasked || (report.seen == Seen::Silent && may_answer)
                })
        };
        let all_have_been_asked = !pods.iter().any(is_unasked);

        let state = |index: usize| {
            if let Some(outcome) = outcomes.get(&index) {
                return if outcome.code == 0 {
                    State::Succeeded
                } else {
                    State::Failed(task_outcomes::failure(sandbox, index, outcome))
                };
            }
            if is_given_back(index) {
                return State::Unknown;
            }
            // A pause stops a task that has not ended, and the task runs anew after the resume.
            if sandbox.is_suspended() {
                return State::Pending;
            }
            let member = pods.get(&index).filter(|member| address(member).is_some());
            if let Some((member, trouble)) = member
                .filter(|member| member.pod.is_serving())
                .zip(report(index).and_then(|report| report.trouble.as_ref()))
            {
                let message = format!(
                    "the task executor of pod {} does not answer: {trouble}",
                    member.pod.name()
                );
                return State::Unreachable(Cause::new("ExecutorUnreachable", message));
            }
            let seen = member.map(|_| report(index).map_or(&Seen::Unasked, |report| &report.seen));
            let task = task_for(index);
            match (
                seen,
                processes
                    .as_ref()
                    .filter(|_| seen.and_then(Seen::task).is_none())
                    .map(|processes| processes.get(task)),
            ) {
                (Some(Seen::Running(_) | Seen::Missing(_)), _) => State::Running,
                (_, Some(Err(invalid))) => State::Failed(invalid),
                (Some(Seen::Unasked | Seen::Silent), _) => State::Unheard,
                (Some(Seen::Nothing | Seen::Refusing(..)), Some(Ok(process)))
                    if all_have_been_asked =>
                {
                    State::Due(task, process)
                }
                (Some(Seen::Nothing) | None, None) => State::Unknown,
                _ => State::Pending,
            }
        };
        Self {
            states: (0..count).map(state).collect(),
            outcomes,
            reports,
        }
    }

    pub(super) fn first_failure(&self) -> Option<&Cause> {
        self.states.iter().find_map(|state| {
            if let State::Failed(cause) = state {
                Some(cause)
            } else {
                None
            }
        })
    }
}

fn address(member: &Member) -> Option<SocketAddr> {
    let ip = member.pod.status.pod_ip.parse::<IpAddr>().ok()?;
    // An ended pod's address may be another pod's by now.
    (!member.pod.is_finished() && !member.pod.is_terminating()).then_some((ip, PORT).into())
}

/// Whether the sandbox is giving up this pod, by what is stored.
pub(super) fn is_leaving(observed: &Observed, member: &Member) -> bool {
    let is_done = || {
        observed
            .notes
            .outcomes
            .get(&member.index)
            .is_some_and(Outcome::is_released)
    };
    observed.sandbox.is_terminating()
        || member.is_given_back
        || member.index >= observed.sandbox.replicas()
        || is_done()
}

/// How far the task of a pod that is leaving, or about to be saved, is from having stopped.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Stop {
    Awaited,
    Confirmed,
    /// Its executor did not answer, or not in time. Only the pod's end can be trusted.
    GivenUp,
}

pub(super) fn stop(observed: &Observed, member: &Member) -> Stop {
    let report = observed.tasks.reports.get(member.pod.uid_str());
    let is_noted = member.is_given_back && observed.notes.stopped.contains(&member.index);
    let has_ended = observed.notes.outcomes.contains_key(&member.index)
        && !is_leaving(observed, member)
        && !must_delete_for_pause(observed, member);
    if !may_have_task(observed, member)
        || is_noted
        || has_ended
        || report.is_some_and(|report| report.seen == Seen::Stopped)
    {
        Stop::Confirmed
    } else if report.is_some_and(|report| report.has_given_up) {
        Stop::GivenUp
    } else {
        Stop::Awaited
    }
}

/// A task is started only after the finalizer and the pod's place are stored. A place that a user has
/// removed is stored again, unless the sandbox is being deleted.
fn may_have_task(observed: &Observed, member: &Member) -> bool {
    let lists_are_unreadable = observed
        .holdings
        .as_ref()
        .is_some_and(|holdings| holdings.stored.is_err());
    // `--cascade=orphan` leaves the sandbox's own pods running, and so their tasks.
    let is_orphaned = member.grant.is_none()
        && observed.sandbox.has_finalizer("orphan")
        && observed.sandbox.is_terminating();
    observed.sandbox.has_finalizer(TASK_FINALIZER)
        && !is_orphaned
        && (member.is_listed || lists_are_unreadable || observed.sandbox.is_terminating())
        && address(member).is_some()
}

/// A pause leaves a finished task as it is, with whatever that has started in the background. But an executor that
/// accepts unsigned calls has the task's environment on disk, which must not be saved.
fn must_delete_for_pause(observed: &Observed, member: &Member) -> bool {
    matches!(observed.step, Step::Quiescing) && protection::is_open(observed, &member.pod)
}

/// A stop deletes the task, so a task that has ended since the last poll must first have its outcome stored.
fn order_for_pause(observed: &Observed, member: &Member) -> Order {
    let report = observed.tasks.reports.get(member.pod.uid_str());
    let is_checked =
        report.is_some_and(|it| it.is_checked || matches!(it.seen, Seen::Stopping | Seen::Stopped));
    if is_checked && !observed.tasks.outcomes.contains_key(&member.index) {
        Order::Stop
    } else {
        Order::Check
    }
}

/// What to ask of each executor. One whose task has a stored outcome is left in peace.
pub(super) fn errands(observed: &Observed) -> Vec<Errand> {
    let errand = |member: &Member| {
        let is_recorded =
            |outcome: &Outcome| observed.notes.outcomes.get(&member.index) == Some(outcome);
        let order = if !member.is_listed && !observed.sandbox.is_terminating() {
            Order::Look
        } else if is_leaving(observed, member) {
            (!(member.is_given_back && observed.notes.stopped.contains(&member.index)))
                .then_some(Order::Stop)?
        } else if observed
            .tasks
            .outcomes
            .get(&member.index)
            .is_some_and(is_recorded)
        {
            must_delete_for_pause(observed, member).then_some(Order::Stop)?
        } else if observed.sandbox.is_suspended() {
            matches!(observed.step, Step::Quiescing).then(|| order_for_pause(observed, member))?
        } else if let Some(State::Due(task, process)) = observed
            .tasks
            .states
            .get(member.index)
            .filter(|_| !observed.is_undecided())
        {
            Order::Run(*task, process.clone())
        } else if matches!(
            observed.tasks.states.get(member.index),
            Some(State::Failed(_) | State::Unknown)
        ) {
            Order::Rest
        } else {
            Order::Look
        };
        Some(Errand {
            pod: member.pod.uid_str().to_owned(),
            address: address(member)?,
            order,
        })
    };
    observed
        .pods
        .iter()
        .filter(|member| may_have_task(observed, member))
        .filter_map(errand)
        .collect()
}
