//! The annotations and finalizers that a sandbox should have. They change in one write, so that none
//! is ever ahead of another, and a delivery costs just that write and the status.

use drover_core::meta::MetaExt;
use drover_runtime::Write;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::{
    field_checks,
    holdings::Holdings,
    losses,
    observe::Observed,
    pause::{Restore, Step},
    tasks::{self, Stop},
};
use crate::{
    api::{ENDPOINTS_ANNOTATION, KEPT_POOL_ANNOTATION, POOL_FINALIZER, TASK_FINALIZER},
    grant::{Allocation, Notes},
    template_record::TemplateRecord,
};

pub(super) fn update(observed: &Observed) -> Option<Write> {
    let sandbox = &*observed.sandbox;
    let is_readable = observed
        .holdings
        .as_ref()
        .is_none_or(|holdings| holdings.stored.is_ok());
    // Until the snapshot has ended, it is not known whether a pool pod that is gone has lost its files.
    let is_pending = matches!(observed.step, Step::Saving)
        && observed
            .holdings
            .as_ref()
            .is_some_and(|it| !it.lost.is_empty());
    let mut patch = Map::new();
    if !sandbox.is_terminating() && is_readable && !is_pending {
        let mut annotations = annotations(observed);
        annotations.retain(|key, value| value.as_str() != sandbox.annotation(key));
        patch.extend((!annotations.is_empty()).then(|| ("annotations".into(), annotations.into())));
    }
    let finalizers = finalizers(observed);
    // Its pods become another sandbox's one by one, while it is still there.
    if sandbox.is_terminating() && sandbox.is_pooled() {
        let has_none = !finalizers.iter().any(|held| held == POOL_FINALIZER);
        let stale = Allocation::ANNOTATIONS
            .into_iter()
            .filter(|_| has_none)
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

    let write = (!patch.is_empty()).then(|| Write::patch(sandbox, json!({"metadata": patch})))?;
    Some(match losses::event(observed) {
        Some(message) if !sandbox.is_terminating() => write.with_warning("PodLost", message),
        _ => write,
    })
}

fn annotations(observed: &Observed) -> Map<String, Value> {
    let sandbox = &*observed.sandbox;
    let mut notes = Notes {
        uid: String::new(),
        lost: losses::total(observed),
        pods: (observed.notes.pods.is_some()
            || !observed.records.0.is_empty()
            || !observed.lost.is_empty())
        .then(|| observed.records.clone())
        .filter(|_| !sandbox.is_pooled()),
        pause: observed.pause_request.clone(),
        stopped: Default::default(),
        outcomes: observed.tasks.outcomes.clone(),
    };
    let mut annotations = Map::new();
    let mut has_pool_pods = false;
    if let Some(holdings) = &observed.holdings {
        let lists = allocation(observed, holdings, &mut notes);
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
    let first_pod = observed
        .pods
        .first()
        .filter(|member| member.index == 0 && member.grant.is_none());
    if let Some(restore) = first_pod.and_then(|member| Restore::recovered(sandbox, &member.pod)) {
        annotations.insert(Restore::ANNOTATION.into(), restore.into());
    }
    let has_notes = has_pool_pods || notes != Notes::default();
    let notes = has_notes.then(|| {
        json!(Notes {
            uid: sandbox.uid_str().into(),
            ..notes
        })
        .to_string()
    });
    annotations.insert(Notes::ANNOTATION.into(), json!(notes));
    annotations.extend(
        observed
            .unpublished_endpoints
            .as_ref()
            .map(|endpoints| (ENDPOINTS_ANNOTATION.into(), json!(endpoints))),
    );
    let has_endpoints = observed.unpublished_endpoints.is_some()
        || sandbox.annotation(ENDPOINTS_ANNOTATION).is_some();
    if has_endpoints && sandbox.annotation(TemplateRecord::ANNOTATION).is_none() {
        annotations.insert(
            TemplateRecord::ANNOTATION.into(),
            field_checks::record(sandbox).as_annotation(),
        );
    }
    annotations
}

/// The lists with the pods that are given back now, of which `notes` is told.
fn allocation(observed: &Observed, holdings: &Holdings, notes: &mut Notes) -> Allocation {
    let mut lists = holdings.current.clone();
    for member in observed
        .pods
        .iter()
        .filter(|member| member.grant.is_some() && member.is_listed)
    {
        let has_stopped = tasks::stop(observed, member) == Stop::Confirmed;
        if member.index >= observed.sandbox.replicas() {
            // Its index is free at once, for when the replicas are raised again.
            if has_stopped {
                lists
                    .release
                    .insert(std::mem::take(&mut lists.pods[member.index]));
            }
        } else if member.is_given_back {
            notes.stopped.extend(has_stopped.then_some(member.index));
        } else if notes
            .outcomes
            .get(&member.index)
            .is_some_and(|outcome| outcome.is_released())
        {
            lists.release.insert(member.pod.name().to_owned());
        }
    }
    while lists.pods.pop_if(|pod| pod.is_empty()).is_some() {}
    lists
}

fn finalizers(observed: &Observed) -> Vec<String> {
    let sandbox = &*observed.sandbox;
    let holds_pool_pods = observed.pods.iter().any(|member| member.grant.is_some());
    let (tasks, pool) = if sandbox.is_terminating() {
        // The pods that it made itself end with it.
        let may_run = |member| match tasks::stop(observed, member) {
            Stop::GivenUp => member.grant.is_some(),
            stop => stop == Stop::Awaited,
        };
        (observed.pods.iter().any(may_run), holds_pool_pods)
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
