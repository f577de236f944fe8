//! Which of a sandbox's executors to check, and what the sandbox reports of those that anyone can call, or that
//! the controller no longer can. Neither changes whether the sandbox is ready.

use std::{cell::LazyCell, net::IpAddr};

use drover_core::{
    conditions::{self, Cause, Editor},
    meta::MetaExt,
    pod::{Phase, PodView},
};
use drover_executor::api::PORT;
use drover_runtime::template::PodTemplate;

use super::{Access, access_check::Target};
use crate::{
    api::{REVISION_LABEL, TASK_FINALIZER},
    pod_defaults::{self, EXECUTOR_NAME, RUNS_EXECUTOR_ANNOTATION},
    sandbox::observe::Observed,
    signing_keys::KEY_ANNOTATION,
};

pub(in crate::sandbox) const UNPROTECTED: &str = "ExecutorUnprotected";
const KEY_MISSING: &str = "ExecutorKeyMissing";

/// The running pods that give a sign of having an executor. No other pod is called.
fn pods_with_executors(observed: &Observed) -> impl Iterator<Item = &PodView> {
    let sandbox = &*observed.sandbox;
    let has_tasks = sandbox.spec.task_template.is_some() || sandbox.has_finalizer(TASK_FINALIZER);
    let pool = observed
        .holdings
        .as_ref()
        .and_then(|holdings| holdings.pool.as_ref());
    let template_names_one = LazyCell::new(move || {
        let template = pool
            .map_or(&sandbox.spec.template, |pool| &pool.spec.template)
            .as_ref();
        template
            .and_then(|it| PodTemplate::parse(it).ok())
            .is_some_and(|it| pod_defaults::names_executor(&it))
    });
    // An earlier controller marked no pods, so their images and their template have to tell.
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

pub(in crate::sandbox) fn targets(observed: &Observed) -> Vec<Target> {
    let target = |pod: &PodView| {
        let statuses = pod
            .status
            .container_statuses
            .iter()
            .chain(&pod.status.init_container_statuses);
        Some(Target {
            pod: pod.uid_str().to_owned(),
            address: (pod.status.pod_ip.parse::<IpAddr>().ok()?, PORT).into(),
            restarts: statuses
                .map(|status| status.restart_count)
                .fold(0, i32::saturating_add),
        })
    };
    pods_with_executors(observed)
        .filter(|_| !observed.sandbox.is_terminating())
        .filter_map(target)
        .collect()
}

/// Whether the executor of `pod` accepts unsigned calls. Until it has answered, the stored condition decides.
pub(in crate::sandbox) fn is_open(observed: &Observed, pod: &PodView) -> bool {
    match observed.executor_access.get(pod.uid_str()) {
        Some(Access::Anyone) => true,
        Some(Access::SignedWith(_)) => false,
        _ => observed
            .sandbox
            .status
            .as_ref()
            .is_some_and(|status| conditions::is_true(&status.conditions, UNPROTECTED)),
    }
}

/// The standing warnings, which have the reasons and the messages of the conditions.
pub(in crate::sandbox) fn warnings(observed: &Observed) -> impl Iterator<Item = Cause> {
    findings(observed)
        .into_iter()
        .filter_map(|(_, cause)| cause)
}

pub(in crate::sandbox) fn set_conditions(conditions: &mut Editor<'_>, observed: &Observed) {
    for (type_, cause) in findings(observed) {
        conditions.set_while(type_, cause.as_ref());
    }
}

fn findings(observed: &Observed) -> [(&'static str, Option<Cause>); 2] {
    let (mut open, mut unreachable, mut is_incomplete) = (Vec::new(), Vec::new(), false);
    for pod in pods_with_executors(observed) {
        match observed.executor_access.get(pod.uid_str()) {
            Some(Access::Anyone) => open.push(pod.name()),
            Some(Access::SignedWith(key)) if observed.keys.get(key).is_none() => {
                unreachable.push(pod.name())
            }
            Some(Access::SignedWith(_)) => {}
            Some(Access::NoAnswer) | None => is_incomplete = true,
        }
    }
    let finding = |type_: &'static str, pods: &[&str], fault: &str| {
        // What is stored stands until every executor has answered. They are asked anew after a restart.
        let stored = observed.sandbox.status.as_ref().filter(|_| is_incomplete);
        if let Some(stored) =
            stored.and_then(|status| conditions::find_true(&status.conditions, type_))
        {
            return (type_, Some(Cause::new(&stored.reason, &stored.message)));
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
            UNPROTECTED,
            &open,
            "accepts unsigned calls, so whoever reaches its port can run commands in it; \
             a new pod with a current drover-task-executor accepts only the controller",
        ),
        finding(
            KEY_MISSING,
            &unreachable,
            &format!(
                "has a key that is not in the Secret {}, so its task cannot be started, watched or stopped; \
                 put the key back or replace the pod",
                observed.keys.secret
            ),
        ),
    ]
}
