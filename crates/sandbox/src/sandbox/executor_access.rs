//! Reports the executors that anyone can call, and those that the controller can no longer call.
//! Neither report affects the sandbox's readiness.
//!
//! An executor is the HTTP server in a pod that runs the sandbox's task. It should accept only calls
//! that the controller has signed, and an [access check](super::executors::access_check) finds out
//! whether it does.

use std::cell::LazyCell;

use drover_api::sandbox::{REVISION_LABEL, TASK_FINALIZER};
use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{Phase, PodView},
};
use drover_runtime::template::PodTemplate;

use super::{
    executors::{access_check::AccessCheckId, client::Access, report::TaskState},
    observe::Observed,
    pods::SandboxPod,
};
use crate::{
    model::pod_defaults::{self, EXECUTOR_NAME, RUNS_EXECUTOR_ANNOTATION},
    reasons::{EXECUTOR_KEY_MISSING, EXECUTOR_UNPROTECTED},
    signing_keys::keyring::KEY_ANNOTATION,
};

/// The running pods that show a sign of having an executor. No other pod is called.
fn pods_with_executors(observed: &Observed) -> impl Iterator<Item = &SandboxPod> {
    let (sandbox, pool) = (&observed.sandbox, observed.allocated.pool.as_ref());
    let has_tasks = sandbox.spec.task_template.is_some() || sandbox.has_finalizer(TASK_FINALIZER);
    let template_has_executor = LazyCell::new(move || {
        let template = match pool {
            Some(pool) => pool.spec.template.as_ref().map(|raw| raw.to_value()),
            None => sandbox.templates.required_pod().ok().cloned(),
        };
        let template = template.and_then(|template| PodTemplate::parse(template).ok());
        template.is_some_and(|template| pod_defaults::names_executor(&template))
    });
    // A pod from an earlier controller has neither `RUNS_EXECUTOR_ANNOTATION` nor `KEY_ANNOTATION`.
    // Its executor shows only in its images, or in the template that it was created from.
    let has_unannotated_executor = move |pod: &PodView| {
        let mut containers = pod.spec.containers.iter().chain(&pod.spec.init_containers);
        let revision = pool.and_then(|pool| Some(&*pool.status.as_ref()?.revision));
        containers.any(|container| container.image.contains(EXECUTOR_NAME))
            || (pod.label(REVISION_LABEL) == revision && *template_has_executor)
    };
    observed.live_pods().filter(move |pod| {
        pod.status.phase == Phase::Running
            && (has_tasks
                || pod.annotation(RUNS_EXECUTOR_ANNOTATION).is_some()
                || (pod.annotation(KEY_ANNOTATION).is_none() && has_unannotated_executor(pod)))
    })
}

/// The access checks that should run or have run, each with whether its executor is known to be up.
pub(super) fn checks(observed: &Observed) -> Vec<(AccessCheckId, bool)> {
    if observed.sandbox.is_terminating() {
        return Vec::new();
    }
    let check = |pod: &SandboxPod| {
        let id = AccessCheckId::of(pod)?;
        let is_up = !matches!(
            observed.report(pod).map(|report| &report.state),
            None | Some(TaskState::NotPolled | TaskState::NeverAnswered)
        );
        // A new input repeats the check, which is of use only while the check has no answer.
        let previous = observed.inputs.access_checks.get(&id);
        let was_up = previous.is_some_and(|check| check.input);
        let has_no_answer = matches!(access(observed, pod), None | Some(Access::NoAnswer));
        Some((id, was_up || (is_up && has_no_answer)))
    };
    pods_with_executors(observed).filter_map(check).collect()
}

fn access<'a>(observed: &'a Observed, pod: &PodView) -> Option<&'a Access> {
    let id = AccessCheckId::of(pod)?;
    observed.inputs.access_checks.get(&id)?.output.as_ref()
}

/// Whether the executor of `pod` accepts unsigned calls. Until the executor has answered, the
/// stored condition decides.
pub(super) fn is_unprotected(observed: &Observed, pod: &PodView) -> bool {
    match access(observed, pod) {
        Some(Access::Anyone) => true,
        Some(Access::SignedWith(_)) => false,
        _ => observed.sandbox.condition(EXECUTOR_UNPROTECTED).is_some(),
    }
}

/// The condition types `ExecutorUnprotected` and `ExecutorKeyMissing`, each with its cause if the
/// condition is true.
pub(super) fn conditions(observed: &Observed) -> [(&'static str, Option<Cause>); 2] {
    let keys = &observed.inputs.keys;
    let (mut unprotected, mut key_missing, mut is_incomplete) = (Vec::new(), Vec::new(), false);
    for pod in pods_with_executors(observed) {
        match access(observed, pod) {
            Some(Access::Anyone) => unprotected.push(pod.name()),
            Some(Access::SignedWith(key)) if keys.get(key).is_some() => {}
            Some(Access::SignedWith(_)) => key_missing.push(pod.name()),
            Some(Access::NoAnswer) | None => is_incomplete = true,
        }
    }
    let cause = |type_, pods: &[&str], fault: &str| {
        // The stored condition stays until every executor has answered. All executors are checked
        // again after the controller restarts.
        if is_incomplete && let Some(stored) = observed.sandbox.condition(type_) {
            return Some(stored);
        }
        let pods = match pods.split_first()? {
            (pod, []) => pod.to_string(),
            (pod, others) => format!("{pod} (and of {} more)", others.len()),
        };
        let message = format!("the task executor of pod {pods} {fault}");
        Some(Cause::new(type_, message))
    };
    let accepts_anyone = "accepts unsigned calls, so whoever reaches its port can run commands in it; \
         a new pod with a current drover-task-executor accepts only the controller";
    let has_unknown_key = format!(
        "has a key that is not in the Secret {}, so its task cannot be started, watched or stopped; \
         put the key back or replace the pod",
        keys.secret
    );
    [
        (EXECUTOR_UNPROTECTED, unprotected, accepts_anyone),
        (EXECUTOR_KEY_MISSING, key_missing, &has_unknown_key),
    ]
    .map(|(type_, pods, fault)| (type_, cause(type_, &pods, fault)))
}
