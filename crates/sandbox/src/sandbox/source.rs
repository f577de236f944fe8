//! Tells the snapshot reconciler which of a sandbox's pods and containers it may save.

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{Phase, PodView},
};
use drover_runtime::template::{PodTemplate, text};

use super::{
    observe::Observed, pause::pool_template, pods::SandboxPod, protection, task_spec::Processes,
};
use crate::{
    model::{
        containers,
        source::{SourcePod, SourceSandbox},
    },
    reasons::{self, EXECUTOR_UNPROTECTED},
};

pub(super) fn of(observed: &Observed) -> SourceSandbox {
    let is_usable = |member: &&SandboxPod| {
        member.pod.status.phase == Phase::Running
            && !member.pod.is_terminating()
            && !observed.is_leaving(member)
    };
    let pod = |member: &SandboxPod| {
        let template = template(observed, member);
        SourcePod {
            view: member.pod.clone(),
            pool_pod: member.pool_pod.clone(),
            containers: check_executor(observed, member)
                .and_then(|()| containers_to_save(&member.pod, template.as_ref())),
            template_volumes: containers::template_volumes(&member.pod)
                .or_else(|| template.as_ref().map(containers::empty_dirs)),
        }
    };
    let pods = (!observed.awaits_adoption())
        .then(|| observed.pods.iter().filter(is_usable).map(pod).collect());
    SourceSandbox {
        sandbox: observed.sandbox.object.clone(),
        pods,
    }
}

/// An executor that accepts unsigned calls is OpenSandbox's or an old one, and keeps its task's
/// environment on disk. A pause is exempt from this check, because it deletes the task first.
fn check_executor(observed: &Observed, member: &SandboxPod) -> Result<(), Cause> {
    let has_environment = || {
        let process =
            Processes::of(&observed.sandbox).and_then(|processes| processes.get(member.index).ok());
        process.is_some_and(|process| !process.env.is_empty())
    };
    if observed.sandbox.is_suspended()
        || !protection::is_open(observed, &member.pod)
        || !has_environment()
    {
        return Ok(());
    }
    let message = format!(
        "the task executor of pod {} accepts unsigned calls, so it may be one that stores its task's environment in \
         the files to be saved; use a current drover-task-executor with its key",
        member.pod.name()
    );
    Err(Cause::new(EXECUTOR_UNPROTECTED, message))
}

/// The template that tells a pod's own containers from injected ones, if the pod does not list
/// them. A pool's template can do that only for pods of its current revision.
fn template(observed: &Observed, member: &SandboxPod) -> Option<PodTemplate> {
    if member.pod.annotation(containers::ANNOTATION).is_some() {
        return None;
    }
    if member.pool_pod.is_none() {
        return observed.sandbox.templates.pod_at(member.index).ok();
    }
    PodTemplate::parse(pool_template::unchanged(member)?).ok()
}

fn containers_to_save(pod: &PodView, template: Option<&PodTemplate>) -> Result<Vec<String>, Cause> {
    let running: Vec<_> = pod
        .spec
        .containers
        .iter()
        .map(|container| container.name.clone())
        .collect();
    let Some(template) = template else {
        return Ok(running);
    };
    let wanted: Vec<_> = template
        .containers
        .iter()
        .map(|container| text(container, "name"))
        .collect();
    let (own, others): (Vec<_>, Vec<_>) = running
        .into_iter()
        .partition(|name| wanted.contains(&&**name));
    match others.first() {
        Some(renamed) if own.len() < wanted.len() => Err(Cause::new(
            reasons::NO_CONTAINERS,
            format!(
                "the template has changed its containers since, so the files of {renamed:?} would be lost"
            ),
        )),
        _ => Ok(own),
    }
}
