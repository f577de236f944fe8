//! Restarts that have cost a sandbox's user a container's files and memory.
//!
//! A restart before the pod was handed over costs nothing. For a pool's pod, the count at its grant tells
//! the two apart. For another, the time at which the sandbox turned ready does; that time is lost with
//! the condition, so the finding is stored on the pod.

use drover_core::{
    conditions::{self, Cause, READY},
    meta::MetaExt,
    pod::{self, ContainerStatus, Terminated},
};
use drover_runtime::Write;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;

use super::{
    observe::{Member, Observed},
    status::{ALL_READY, PROGRESSING},
};
use crate::api::{BatchSandbox, SandboxPhase};

pub(crate) const ANNOTATION: &str = "drover.dev/restarted";

fn last_exit(container: &ContainerStatus) -> Option<&Terminated> {
    container.state.terminated.as_deref().or(container.last_state.terminated.as_deref())
}

fn pausing_since(sandbox: &BatchSandbox) -> Option<&Time> {
    let status = sandbox.status.as_ref().filter(|status| status.phase == Some(SandboxPhase::Pausing))?;
    conditions::find_true(&status.conditions, PROGRESSING)?.last_transition_time.as_ref()
}

/// A container of `pod` that has ended since the sandbox's pause began.
pub(super) fn while_pausing<'a>(sandbox: &BatchSandbox, pod: &'a pod::PodView) -> Option<&'a str> {
    let since = pausing_since(sandbox).filter(|_| !pod.is_terminating())?;
    let has_ended = |container: &&ContainerStatus| {
        last_exit(container).is_some_and(|exit| exit.finished_at.as_ref() > Some(since))
    };
    pod.status.container_statuses.iter().find(has_ended).map(|container| &*container.name)
}

fn is_newly_wiped(observed: &Observed, member: &Member) -> bool {
    let stored = observed.sandbox.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let since = |type_| conditions::find_true(stored, type_)?.last_transition_time.as_ref();
    let (all_ready, one_ready) = (since(ALL_READY).or(pausing_since(&observed.sandbox)), since(READY));
    // While only some pods are ready, a run that began later may have been a false start.
    let was_in_use = |exit: &Terminated| match (all_ready, one_ready) {
        (Some(since), _) => exit.finished_at.as_ref() > Some(since),
        (None, Some(since)) => {
            exit.finished_at.as_ref() > Some(since) && exit.started_at.as_ref() <= Some(since)
        }
        (None, None) => false,
    };
    let pod = &*member.pod;
    member.grant.is_none()
        && pod.annotation(ANNOTATION).is_none()
        && !pod.is_terminating()
        && pod.status.container_statuses.iter().filter_map(last_exit).any(was_in_use)
        && pod::Failure::of(pod).is_none_or(|failure| !failure.permanent)
}

/// The writes that store the findings.
pub(super) fn unrecorded(observed: &Observed) -> impl Iterator<Item = Write> {
    let wiped = observed
        .members()
        .filter(|member| !observed.sandbox.is_terminating() && is_newly_wiped(observed, member));
    wiped.map(|member| Write::patch(&*member.pod, json!({"metadata": {"annotations": {ANNOTATION: "true"}}})))
}

/// The first such restart in a pod that the sandbox still has.
pub(super) fn first(observed: &Observed) -> Option<Cause> {
    let is_wiped = |member: &&Member| match &member.grant {
        Some((_, at_grant)) => member.pod.restarts() > *at_grant,
        None => member.pod.annotation(ANNOTATION).is_some() || is_newly_wiped(observed, member),
    };
    let pod = &*observed.members().filter(|member| !member.pod.is_terminating()).find(is_wiped)?.pod;
    let restarted = pod
        .status
        .container_statuses
        .iter()
        .filter(|status| status.restart_count > 0 || last_exit(status).is_some());
    let container =
        restarted.max_by_key(|status| last_exit(status).and_then(|exit| exit.finished_at.as_ref()))?;
    let exit = last_exit(container);
    let reason =
        exit.filter(|exit| exit.reason == "OOMKilled").map_or("ContainerRestarted", |exit| &exit.reason);
    let how =
        exit.map(|exit| format!(" after exit code {} ({})", exit.exit_code, exit.reason)).unwrap_or_default();
    let (pod, container) = (pod.name(), &container.name);
    Some(Cause::new(
        reason,
        format!("pod {pod}: container {container:?} was restarted{how}, and has lost its files and memory"),
    ))
}
