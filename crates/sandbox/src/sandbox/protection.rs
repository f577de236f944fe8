//! Decides which executors to check, and reports those that anyone can call or that the controller
//! can no longer call. Neither report affects the sandbox's readiness.

use std::cell::LazyCell;

use drover_api::{
    sandbox::{REVISION_LABEL, TASK_FINALIZER},
    schema::RawObject,
};
use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
    pod::{Phase, PodView},
};
use drover_runtime::template::PodTemplate;

use super::{
    executors::{access_check::Target, client::Access, report::TaskState},
    observe::Observed,
};
use crate::{
    model::{
        pause_state::stored_condition,
        pod_defaults::{self, EXECUTOR_NAME, RUNS_EXECUTOR_ANNOTATION},
    },
    reasons::{EXECUTOR_KEY_MISSING, EXECUTOR_UNPROTECTED},
    signing_keys::keyring::KEY_ANNOTATION,
};

/// The running pods that show a sign of having an executor. No other pod is called.
fn pods_with_executors(observed: &Observed) -> impl Iterator<Item = &PodView> {
    let sandbox = &*observed.sandbox;
    let has_tasks = sandbox.spec.task_template.is_some() || sandbox.has_finalizer(TASK_FINALIZER);
    let pool = observed
        .allocated
        .as_ref()
        .and_then(|allocated| allocated.pool.as_ref());
    let template_names_one = LazyCell::new(move || {
        let template = pool.map_or_else(
            || observed.sandbox.templates.pod.clone(),
            |pool| pool.spec.template.as_ref().map(RawObject::to_value),
        );
        template
            .and_then(|it| PodTemplate::parse(it).ok())
            .is_some_and(|it| pod_defaults::names_executor(&it))
    });
    // An earlier controller did not annotate its pods, so their images and their template have to
    // tell.
    let is_unmarked_executor = move |pod: &PodView| {
        let mut containers = pod.spec.containers.iter().chain(&pod.spec.init_containers);
        let revision = pool.and_then(|pool| Some(&*pool.status.as_ref()?.revision));
        containers.any(|container| container.image.contains(EXECUTOR_NAME))
            || (pod.label(REVISION_LABEL) == revision && *template_names_one)
    };
    let is_running = |pod: &&PodView| pod.status.phase == Phase::Running && !pod.is_terminating();
    observed.views().filter(is_running).filter(move |pod| {
        has_tasks
            || pod.annotation(RUNS_EXECUTOR_ANNOTATION).is_some()
            || (pod.annotation(KEY_ANNOTATION).is_none() && is_unmarked_executor(pod))
    })
}

/// The access checks that should run or have run, each with its input.
pub(super) fn access_checks(observed: &Observed) -> Vec<(Target, bool)> {
    if observed.sandbox.is_terminating() {
        return Vec::new();
    }
    let check = |pod: &PodView| {
        let target = Target::of(pod)?;
        let is_up = observed.reports.get(pod.uid_str()).is_some_and(|report| {
            !matches!(
                report.state,
                TaskState::NotPolled | TaskState::NeverAnswered
            )
        });
        // A new input repeats the check, which is of use only while the check has no answer.
        let input = observed.access_checks.get(&target).map_or(is_up, |check| {
            check.executor_was_up
                || (is_up && matches!(check.access, None | Some(Access::NoAnswer)))
        });
        Some((target, input))
    };
    pods_with_executors(observed).filter_map(check).collect()
}

fn access<'a>(observed: &'a Observed, pod: &PodView) -> Option<&'a Access> {
    observed
        .access_checks
        .get(&Target::of(pod)?)?
        .access
        .as_ref()
}

/// Whether the executor of `pod` accepts unsigned calls. Until the executor has answered, the
/// stored condition decides.
pub(super) fn is_open(observed: &Observed, pod: &PodView) -> bool {
    match access(observed, pod) {
        Some(Access::Anyone) => true,
        Some(Access::SignedWith(_)) => false,
        _ => observed
            .sandbox
            .status
            .as_ref()
            .is_some_and(|status| conditions::is_true(&status.conditions, EXECUTOR_UNPROTECTED)),
    }
}

/// The type of each of the two conditions, with its cause if it is true.
pub(super) fn findings(observed: &Observed) -> [(&'static str, Option<Cause>); 2] {
    let (mut open, mut unreachable, mut is_incomplete) = (Vec::new(), Vec::new(), false);
    for pod in pods_with_executors(observed) {
        match access(observed, pod) {
            Some(Access::Anyone) => open.push(pod.name()),
            Some(Access::SignedWith(key)) if observed.keys.get(key).is_none() => {
                unreachable.push(pod.name())
            }
            Some(Access::SignedWith(_)) => {}
            Some(Access::NoAnswer) | None => is_incomplete = true,
        }
    }
    let finding = |type_: &'static str, pods: &[&str], fault: &str| {
        // The stored condition stays until every executor has answered. All executors are checked
        // again after the controller restarts.
        if is_incomplete && let Some(stored) = stored_condition(&observed.sandbox, type_) {
            return (type_, Some(stored));
        }
        let others = if pods.len() > 1 {
            format!(" (and of {} more)", pods.len() - 1)
        } else {
            String::new()
        };
        let cause = |pod| {
            Cause::new(
                type_,
                format!("the task executor of pod {pod}{others} {fault}"),
            )
        };
        (type_, pods.first().map(cause))
    };
    [
        finding(
            EXECUTOR_UNPROTECTED,
            &open,
            "accepts unsigned calls, so whoever reaches its port can run commands in it; \
             a new pod with a current drover-task-executor accepts only the controller",
        ),
        finding(
            EXECUTOR_KEY_MISSING,
            &unreachable,
            &format!(
                "has a key that is not in the Secret {}, so its task cannot be started, watched or stopped; \
                 put the key back or replace the pod",
                observed.keys.secret
            ),
        ),
    ]
}
