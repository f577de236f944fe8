//! The annotations and finalizers that a sandbox should have. They change in one write, so that
//! they are always consistent, and so that publishing a granted pod costs only that write and the
//! status.

use drover_api::sandbox::{
    ENDPOINTS_ANNOTATION, KEPT_POOL_ANNOTATION, POOL_FINALIZER, TASK_FINALIZER,
};
use drover_core::meta::MetaExt;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::{
    allocated_pods::AllocatedPods,
    assessment::Assessment,
    field_checks, losses,
    pause::step::PauseStep,
    restore::Restore,
    task_control::{self, StopProgress},
};
use crate::model::{
    allocation::Allocation, state::StateAnnotation, template_record::TemplateRecord,
};

/// The merge patch for `metadata`, or `None` if the stored metadata is up to date.
pub(super) fn patch(assessed: &Assessment<'_>) -> Option<Map<String, Value>> {
    let sandbox = &*assessed.sandbox;
    let is_readable = assessed
        .allocated
        .as_ref()
        .is_none_or(|allocated| allocated.stored.is_ok());
    // Until the snapshot has ended, it is not known whether a pool pod that is gone has lost its
    // files.
    let is_pending = matches!(assessed.step, PauseStep::Saving)
        && assessed
            .allocated
            .as_ref()
            .is_some_and(|it| !it.lost.is_empty());
    let mut patch = Map::new();
    if !sandbox.is_terminating() && is_readable && !is_pending {
        let mut annotations = annotations(assessed);
        annotations.retain(|key, value| value.as_str() != sandbox.annotation(key));
        patch.extend((!annotations.is_empty()).then(|| ("annotations".into(), annotations.into())));
    }
    let finalizers = finalizers(assessed);
    // The pods of a terminating sandbox go to other sandboxes one by one, so their addresses are
    // withdrawn first.
    if sandbox.is_terminating() && sandbox.is_pooled() {
        let has_none = !finalizers.iter().any(|held| held == POOL_FINALIZER);
        let stale = has_none
            .then_some(Allocation::ANNOTATIONS)
            .into_iter()
            .flatten()
            .chain([ENDPOINTS_ANNOTATION]);
        let cleared: Map<_, _> = stale
            .filter(|key| sandbox.annotation(key).is_some())
            .map(|key| (key.into(), Value::Null))
            .collect();
        patch.extend((!cleared.is_empty()).then(|| ("annotations".into(), cleared.into())));
    }
    patch.extend(
        (finalizers != sandbox.finalizers()).then(|| ("finalizers".into(), json!(finalizers))),
    );

    (!patch.is_empty()).then_some(patch)
}

fn annotations(assessed: &Assessment<'_>) -> Map<String, Value> {
    let sandbox = &*assessed.sandbox;
    let has_records = assessed.stored_state.pods.is_some()
        || !assessed.records.0.is_empty()
        || !assessed.lost.is_empty();
    let mut state = StateAnnotation {
        uid: String::new(),
        lost: losses::total(assessed),
        pods: (has_records && !sandbox.is_pooled()).then(|| assessed.records.clone()),
        pause: assessed.pause_request.clone(),
        stopped: Default::default(),
        outcomes: assessed.tasks.outcomes.clone(),
    };
    let mut annotations = Map::new();
    let mut has_pool_pods = false;
    if let Some(allocated) = &assessed.allocated {
        let lists = allocation(assessed, allocated, &mut state);
        has_pool_pods = lists != Allocation::default();
        annotations.extend(
            lists
                .annotations(sandbox.pool())
                .map(|(key, value)| (key.into(), json!(value))),
        );
    }
    if !has_pool_pods || sandbox.kept_pool().is_none() {
        annotations.insert(KEPT_POOL_ANNOTATION.into(), Value::Null);
    }
    let first_pod = assessed
        .pods
        .first()
        .filter(|member| member.index == 0 && member.pool_pod.is_none());
    if let Some(restore) = first_pod.and_then(|member| Restore::recovered(sandbox, &member.pod)) {
        annotations.insert(Restore::ANNOTATION.into(), restore.into());
    }
    let has_state = has_pool_pods || state != StateAnnotation::default();
    let state = has_state.then(|| {
        json!(StateAnnotation {
            uid: sandbox.uid_str().into(),
            ..state
        })
        .to_string()
    });
    annotations.insert(StateAnnotation::ANNOTATION.into(), json!(state));
    annotations.extend(
        assessed
            .unpublished_endpoints
            .as_ref()
            .map(|endpoints| (ENDPOINTS_ANNOTATION.into(), json!(endpoints))),
    );
    let has_endpoints = assessed.unpublished_endpoints.is_some()
        || sandbox.annotation(ENDPOINTS_ANNOTATION).is_some();
    if has_endpoints && sandbox.annotation(TemplateRecord::ANNOTATION).is_none() {
        annotations.insert(
            TemplateRecord::ANNOTATION.into(),
            field_checks::record(&assessed.sandbox).as_annotation(),
        );
    }
    annotations
}

/// The lists with the pods that are released now. The pods whose tasks have stopped are added to
/// `state`.
fn allocation(
    assessed: &Assessment<'_>,
    allocated: &AllocatedPods,
    state: &mut StateAnnotation,
) -> Allocation {
    let mut lists = allocated.current.clone();
    for member in assessed
        .pods
        .iter()
        .filter(|member| member.pool_pod.is_some() && member.is_listed)
    {
        let has_stopped = task_control::stop(assessed, member) == StopProgress::Confirmed;
        if member.index >= assessed.sandbox.replicas() {
            // The index is freed at once, in case `replicas` is raised again.
            if has_stopped {
                lists
                    .release
                    .insert(std::mem::take(&mut lists.pods[member.index]));
            }
        } else if member.is_released {
            state.stopped.extend(has_stopped.then_some(member.index));
        } else if state
            .outcomes
            .get(&member.index)
            .is_some_and(|outcome| outcome.is_pod_released())
        {
            lists.release.insert(member.pod.name().to_owned());
        }
    }
    while lists.pods.pop_if(|pod| pod.is_empty()).is_some() {}
    lists
}

fn finalizers(assessed: &Assessment<'_>) -> Vec<String> {
    let sandbox = &*assessed.sandbox;
    let holds_pool_pods = assessed.pods.iter().any(|member| member.pool_pod.is_some());
    let (tasks, pool) = if sandbox.is_terminating() {
        // The sandbox's own pods are deleted together with the sandbox, which ends their tasks.
        let may_run = |member| match task_control::stop(assessed, member) {
            StopProgress::Abandoned => member.pool_pod.is_some(),
            stop => stop == StopProgress::Pending,
        };
        (assessed.pods.iter().any(may_run), holds_pool_pods)
    } else {
        let has_tasks =
            sandbox.spec.task_template.is_some() && (holds_pool_pods || !sandbox.is_pooled());
        (
            has_tasks || sandbox.has_finalizer(TASK_FINALIZER),
            holds_pool_pods || (sandbox.is_pooled() && sandbox.has_finalizer(POOL_FINALIZER)),
        )
    };
    let mut finalizers = sandbox.finalizers().to_vec();
    for (finalizer, is_needed) in [(TASK_FINALIZER, tasks), (POOL_FINALIZER, pool)] {
        if !is_needed {
            finalizers.retain(|held| held != finalizer);
        } else if !sandbox.is_terminating() && !sandbox.has_finalizer(finalizer) {
            finalizers.push(finalizer.into());
        }
    }
    finalizers
}
