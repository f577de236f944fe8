//! Tells the SandboxSnapshot reconciler which of a sandbox's pods and containers it may save as
//! images.

use drover_api::sandbox::{SandboxPhase, SourceSpec};
use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{Phase, PodView},
};
use drover_runtime::template::{PodTemplate, text};

use super::{
    executor_access, observe::Observed, pause::pool_template, pods::SandboxPod, pool_spec,
    task_spec::Processes,
};
use crate::{
    model::{
        containers, fork, pause_state,
        source::{SourcePod, SourceSandbox},
    },
    reasons::{self, EXECUTOR_UNPROTECTED},
};

pub(super) fn of(observed: &Observed) -> SourceSandbox {
    let sandbox = &observed.sandbox;
    let is_running =
        |pod: &&SandboxPod| pod.status.phase == Phase::Running && !observed.is_unwanted(pod);
    let pods = observed
        .live_pods()
        .filter(is_running)
        .map(|pod| source_pod(observed, pod));
    let is_paused = sandbox.stored_phase() == Some(SandboxPhase::Paused);
    SourceSandbox {
        spec: observed
            .live_pods()
            .find(is_running)
            .and_then(|pod| spec_of(observed, pod)),
        pause_snapshot: observed
            .inputs
            .snapshot
            .clone()
            .filter(|it| is_paused && pause_state::depends_on(sandbox, it)),
        sandbox: observed.sandbox.object.clone(),
        pods: (!observed.allocated.awaits_adoption).then(|| pods.collect()),
    }
}

/// What `pod` was created from. For a pool pod, that is the Pool's present spec.
fn spec_of(observed: &Observed, pod: &SandboxPod) -> Option<SourceSpec> {
    let sandbox = &observed.sandbox;
    let (template, spec) = if pod.pool_pod.is_some() {
        let Some(pool) = pod.pool.as_deref() else {
            return pool_spec::stored(sandbox);
        };
        let spec = fork::spec_of_pool(
            &pool.spec,
            pool_spec::fork_of(observed, pool).ok()?.as_deref(),
        );
        (fork::restored_template(spec.template.as_ref(), None), spec)
    } else {
        let (volume_claim_templates, network) =
            (sandbox.claim_templates.clone(), sandbox.network.clone());
        (
            sandbox.templates.pod_at(pod.index),
            SourceSpec {
                template: None,
                volume_claim_templates,
                network,
            },
        )
    };
    let template = template.ok().map(pool_template::for_fork);
    Some(SourceSpec {
        template: template.as_ref().map(Into::into),
        ..spec
    })
}

fn source_pod(observed: &Observed, pod: &SandboxPod) -> SourcePod {
    let template = template(observed, pod);
    SourcePod {
        view: pod.view.clone(),
        pool_pod: pod.pool_pod.clone(),
        containers: check_executor(observed, pod)
            .and_then(|()| containers_to_save(pod, template.as_ref())),
        template_volumes: containers::template_volumes(pod)
            .or_else(|| template.as_ref().map(containers::empty_dirs)),
    }
}

/// Refuses a pod whose files may include secrets from its task's environment. The executor is the
/// program in the pod that runs the task. An executor that accepts unsigned calls is old or not
/// Drover's, and keeps that environment on disk. A pause is exempt, because it deletes the task
/// first.
fn check_executor(observed: &Observed, pod: &SandboxPod) -> Result<(), Cause> {
    if observed.sandbox.is_pausing_or_paused() || !executor_access::is_unprotected(observed, pod) {
        return Ok(());
    }
    let process = Processes::of(&observed.sandbox).and_then(|all| all.get(pod.index).ok());
    if process.is_none_or(|process| process.env.is_empty()) {
        return Ok(());
    }
    let message = format!(
        "the task executor of pod {} accepts unsigned calls, so it may be one that stores its task's environment in \
         the files to be saved; use a current drover-task-executor with its key",
        pod.name()
    );
    Err(Cause::new(EXECUTOR_UNPROTECTED, message))
}

/// The template that tells a pod's own containers from injected ones, if the pod does not list
/// them. A Pool's template is used only for pods of its current revision.
fn template(observed: &Observed, pod: &SandboxPod) -> Option<PodTemplate> {
    if pod.annotation(containers::ANNOTATION).is_some() {
        return None;
    }
    match pod.pool_pod {
        Some(_) => PodTemplate::parse(pool_template::if_unchanged(observed, pod)?).ok(),
        None => observed.sandbox.templates.pod_at(pod.index).ok(),
    }
}

fn containers_to_save(pod: &PodView, template: Option<&PodTemplate>) -> Result<Vec<String>, Cause> {
    let names = pod.spec.containers.iter().map(|it| it.name.clone());
    let Some(PodTemplate { containers, .. }) = template else {
        return Ok(names.collect());
    };
    let (own, others): (Vec<_>, Vec<_>) =
        names.partition(|name| containers.iter().any(|it| text(it, "name") == name));
    match others.first() {
        Some(renamed) if own.len() < containers.len() => {
            let message = format!(
                "the template has changed its containers since, so the files of {renamed:?} would be lost"
            );
            Err(Cause::new(reasons::NO_CONTAINERS, message))
        }
        _ => Ok(own),
    }
}
