//! Turns the decision for a snapshot into a write.

use drover_api::sandbox::SandboxSnapshot;
use drover_core::meta::MetaExt;
use drover_runtime::{Plan, Write};
use kube::ResourceExt;
use serde_json::json;

use super::{
    action::{Action, FINALIZER},
    decide::Decision,
    observe::Observed,
    render,
    target::FROZEN_ANNOTATION,
    thaw,
    volumes::{self, CHOSEN_ANNOTATION},
};
use crate::{
    model::{
        saved_volumes::{SAVED_ANNOTATION, UNSAVED_ANNOTATION},
        snapshots::{CONTAINERS_ANNOTATION, ContainerIds, POD_ANNOTATION, PULLABLE_ANNOTATION},
        source::SourcePod,
    },
    reasons,
};

pub(super) fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
    let next = &decision.next;
    Plan::default()
        .write(
            next.action
                .as_ref()
                .and_then(|action| write_of(observed, action)),
        )
        .warn(next.warnings.iter().cloned())
        .requeue_at(next.requeue_at)
}

fn write_of(observed: &Observed, action: &Action<'_>) -> Option<Write> {
    let (snapshot, options) = (&*observed.snapshot, &*observed.options);
    let job_namespace = options.job_namespace.as_deref();
    Some(match action {
        Action::StoreTarget {
            pod,
            ids,
            is_for_pause,
        } => store_target(snapshot, pod, ids, *is_for_pause),
        Action::AddFinalizer => Write::add_finalizer(snapshot, FINALIZER)?,
        Action::RemoveFinalizer => Write::remove_finalizer(snapshot, FINALIZER)?,
        Action::MarkSnapshotted(pod) => pod.mark_snapshotted(),
        Action::SetKeepsFrozen(keeps) => {
            Write::annotate(snapshot, FROZEN_ANNOTATION, keeps.then_some("true"))
                .tagged("keeps-frozen")
        }
        Action::SetNeedsThaw(why) => {
            Write::annotate(snapshot, thaw::ANNOTATION, why.as_deref()).tagged("needs-thaw")
        }
        Action::CreateCommitJob(pod, ids) => {
            render::commit(snapshot, &pod.view, ids, options).tagged("commit")
        }
        Action::CreateUnpauseJob(pod) => {
            render::unpause(snapshot, &pod.view, options).tagged("unpause")
        }
        Action::StoreResult {
            is_pullable,
            saved_volumes,
        } => {
            let annotations = json!({PULLABLE_ANNOTATION: is_pullable.to_string(), SAVED_ANNOTATION: saved_volumes});
            Write::patch(snapshot, json!({"metadata": {"annotations": annotations}}))
                .with_event(reasons::JOB_SUCCEEDED, "The images are pushed")
        }
        Action::DeleteJob(job) => Write::delete(*job).in_namespace(job_namespace),
        Action::StopJob(job) => Write::delete_in_foreground(*job).in_namespace(job_namespace),
    })
}

fn store_target(
    snapshot: &SandboxSnapshot,
    pod: &SourcePod,
    ids: &ContainerIds,
    is_for_pause: bool,
) -> Write {
    let annotations = json!({
        POD_ANNOTATION: pod.view.uid_str(),
        CONTAINERS_ANNOTATION: json!(ids).to_string(),
        FROZEN_ANNOTATION: null,
        UNSAVED_ANNOTATION: null,
        CHOSEN_ANNOTATION: is_for_pause.then(|| volumes::criteria(ids, pod)),
    });
    let others = snapshot
        .finalizers()
        .iter()
        .map(String::as_str)
        .filter(|held| *held != FINALIZER);
    let finalizers: Vec<_> = others.chain([FINALIZER]).collect();
    let write = Write::patch(
        snapshot,
        json!({"metadata": {"annotations": annotations, "finalizers": finalizers}}),
    );
    // The caches do not hold a pod's volumes.
    match &pod.pool_pod {
        _ if !is_for_pause => write,
        Some(pod) => write.filled_from(&**pod, volumes::choose),
        None => write.filled_from(&*pod.view, volumes::choose),
    }
}
