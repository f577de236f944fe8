//! Decides the annotations and finalizers that a sandbox should have.
//!
//! The annotations list the pods that the sandbox holds from a Pool ([`Allocation`]), the IPs that
//! clients connect to, and the reconciler's own state ([`StateAnnotation`]). They all change in one
//! write, so that they are always consistent. A new pod from a Pool thus costs only that write and
//! the status.

use std::collections::BTreeMap;

use drover_api::sandbox::{
    ENDPOINTS_ANNOTATION, KEPT_POOL_ANNOTATION, POOL_FINALIZER, TASK_FINALIZER,
};
use drover_core::meta::MetaExt;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::{
    assessment::Assessment,
    field_checks, lost_files,
    pause::step::PauseStep,
    pool_spec,
    task_control::{self, StopProgress},
    task_outcomes,
};
use crate::model::{
    allocation::Allocation, restore::Restore, state::StateAnnotation,
    template_record::TemplateRecord,
};

/// The merge patch for `metadata`, or `None` if the stored metadata is up to date.
pub(super) fn patch(assessed: &Assessment<'_>) -> Option<Map<String, Value>> {
    let (sandbox, allocated) = (&assessed.sandbox, &assessed.allocated);
    let finalizers = finalizers(assessed);
    // Until the snapshot has ended, it is not known whether a pod that is gone has lost its files.
    let awaits_snapshot = matches!(assessed.step, PauseStep::Saving) && !allocated.lost.is_empty();
    let mut annotations = BTreeMap::new();
    if sandbox.is_terminating() && sandbox.is_pooled() {
        // The Pool gives these pods to other sandboxes one by one, so their IPs are removed first.
        annotations.insert(ENDPOINTS_ANNOTATION, None);
        if !finalizers.contains(&POOL_FINALIZER) {
            annotations.extend(Allocation::ANNOTATIONS.map(|key| (key, None)));
        }
    } else if !sandbox.is_terminating() && allocated.error.is_none() && !awaits_snapshot {
        annotations = desired_annotations(assessed);
    }
    annotations.retain(|key, value| value.as_deref() != sandbox.annotation(key));

    let mut patch = Map::new();
    if !annotations.is_empty() {
        patch.insert("annotations".into(), json!(annotations));
    }
    if finalizers != sandbox.finalizers() {
        patch.insert("finalizers".into(), json!(finalizers));
    }
    (!patch.is_empty()).then_some(patch)
}

/// The value that the state annotation should have.
pub(super) fn state_annotation(assessed: &Assessment<'_>) -> Option<String> {
    desired_annotations(assessed).remove(StateAnnotation::ANNOTATION)?
}

/// The annotations to set, and with `None` the annotations to remove.
fn desired_annotations(assessed: &Assessment<'_>) -> BTreeMap<&'static str, Option<String>> {
    let sandbox = &assessed.sandbox;
    let has_records = assessed.stored_state.pods.is_some()
        || !assessed.records.0.is_empty()
        || !assessed.lost.is_empty();
    let mut state = StateAnnotation {
        lost: lost_files::total(assessed),
        pods: (has_records && !sandbox.is_pooled()).then(|| assessed.records.clone()),
        pause: assessed.pause_request.clone(),
        outcomes: assessed.tasks.outcomes.clone(),
        rerun_failed: task_outcomes::applied_rerun(assessed),
        ..StateAnnotation::default()
    };
    let mut annotations = BTreeMap::new();
    let mut lists = release_pods(assessed, &mut state);
    start_reruns(assessed, &mut state, &mut lists);
    while lists.pods.pop_if(|pod| pod.is_empty()).is_some() {}
    if sandbox.is_pooled() {
        annotations.extend(lists.annotations(sandbox.pool()));
    }
    let has_pool_pods = lists != Allocation::default();
    if has_pool_pods {
        annotations.insert(
            pool_spec::ANNOTATION,
            pool_spec::annotation(sandbox, pool_spec::current(assessed)),
        );
    }
    if !has_pool_pods || sandbox.kept_pool().is_none() {
        annotations.insert(KEPT_POOL_ANNOTATION, None);
    }
    let has_state = has_pool_pods || state != StateAnnotation::default();
    state.uid = sandbox.uid_str().into();
    let state = has_state.then(|| json!(state).to_string());
    annotations.insert(StateAnnotation::ANNOTATION, state);

    if let Some(pod) = assessed.pods.first()
        && (pod.index == 0 && pod.pool_pod.is_none())
        && let Some(restore) = Restore::recovered(sandbox, pod)
    {
        annotations.insert(Restore::ANNOTATION, Some(restore));
    }
    if let Some(endpoints) = &assessed.unpublished_endpoints {
        annotations.insert(ENDPOINTS_ANNOTATION, Some(endpoints.clone()));
    }
    let has_endpoints = assessed.unpublished_endpoints.is_some()
        || sandbox.annotation(ENDPOINTS_ANNOTATION).is_some();
    if has_endpoints && sandbox.annotation(TemplateRecord::ANNOTATION).is_none() {
        let record = json!(field_checks::record(sandbox));
        annotations.insert(TemplateRecord::ANNOTATION, Some(record.to_string()));
    }
    annotations
}

/// Returns the lists of pods, updated with the pods that go back to their Pool now. A released pod
/// whose task has stopped is also recorded in `state`, which allows the Pool to reuse it.
fn release_pods(assessed: &Assessment<'_>, state: &mut StateAnnotation) -> Allocation {
    let mut lists = assessed.allocated.lists.clone();
    let pool_pods = assessed.pods.iter().filter(|pod| pod.pool_pod.is_some());
    for pod in pool_pods.filter(|pod| pod.is_published) {
        let has_stopped = task_control::stop_progress(assessed, pod) == StopProgress::Confirmed;
        let outcome = state.outcomes.get(&pod.index);
        if pod.index >= assessed.sandbox.replicas() {
            // The index is freed at once, in case `replicas` is raised again.
            if has_stopped {
                lists.pods[pod.index].clear();
                lists.release.insert(pod.name().to_owned());
            }
        } else if pod.is_released {
            state.stopped.extend(has_stopped.then_some(pod.index));
        } else if outcome.is_some_and(|outcome| outcome.is_pod_released()) {
            lists.release.insert(pod.name().to_owned());
        }
    }
    lists
}

/// Forgets the outcome of each task that runs again, once nothing is left of its last run. The index then gets a pod
/// like any other.
fn start_reruns(assessed: &Assessment<'_>, state: &mut StateAnnotation, lists: &mut Allocation) {
    for (index, _) in assessed
        .stored_state
        .outcomes
        .iter()
        .filter(|(_, it)| it.rerun)
    {
        if assessed.pods.iter().all(|pod| pod.index != *index)
            && assessed.sandbox.workspaces_at(*index).is_empty()
        {
            state.outcomes.remove(index);
            lists
                .pods
                .get_mut(*index)
                .into_iter()
                .for_each(String::clear);
        }
    }
}

/// One finalizer keeps the sandbox until its tasks have stopped, and the other until its Pool has
/// taken back its pods.
fn finalizers<'a>(assessed: &Assessment<'a>) -> Vec<&'a str> {
    let sandbox = &assessed.observed.sandbox;
    let holds_pool_pods = assessed.pods.iter().any(|pod| pod.pool_pod.is_some());
    let (for_tasks, for_pool) = if sandbox.is_terminating() {
        // The pods that the sandbox has created are deleted with it, which ends their tasks.
        let may_run = |pod| match task_control::stop_progress(assessed, pod) {
            StopProgress::Abandoned => pod.pool_pod.is_some(),
            progress => progress == StopProgress::Pending,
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
    let mut finalizers: Vec<_> = sandbox.finalizers().iter().map(String::as_str).collect();
    for (finalizer, is_needed) in [(TASK_FINALIZER, for_tasks), (POOL_FINALIZER, for_pool)] {
        if !is_needed {
            finalizers.retain(|existing| *existing != finalizer);
        } else if !sandbox.is_terminating() && !sandbox.has_finalizer(finalizer) {
            finalizers.push(finalizer);
        }
    }
    finalizers
}
