//! Turns the decision for a snapshot into a write. [`Action`] describes each write.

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
    target::{FROZEN_ANNOTATION, Target, VOLUMES_ANNOTATION},
    thaw, volumes,
};
use crate::{
    model::{
        saved_volumes::{SAVED_ANNOTATION, UNSAVED_ANNOTATION},
        snapshots::{CONTAINERS_ANNOTATION, POD_ANNOTATION, PULLABLE_ANNOTATION},
    },
    reasons,
};

pub(super) fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
    let (next, action) = (&decision.next, decision.next.action.as_ref());
    Plan::default()
        .write(action.and_then(|action| write_of(observed, action)))
        .warn(next.warnings.iter().cloned())
        .requeue_at(next.requeue_at)
}

fn write_of(observed: &Observed, action: &Action<'_>) -> Option<Write> {
    let snapshot = &*observed.snapshot;
    let job_namespace = observed.options.job_namespace.as_deref();
    Some(match action {
        Action::StoreTarget(target) => store_target(snapshot, target),
        Action::AddFinalizer => Write::add_finalizer(snapshot, FINALIZER)?,
        Action::RemoveFinalizer => Write::remove_finalizer(snapshot, FINALIZER)?,
        Action::AnnotateAsSnapshotted(pod) => pod.annotate_as_snapshotted(),
        Action::SetKeepsFrozen(value) => {
            Write::annotate(snapshot, FROZEN_ANNOTATION, *value).tagged("keeps-frozen")
        }
        Action::SetNeedsThaw(why) => {
            Write::annotate(snapshot, thaw::ANNOTATION, why.as_deref()).tagged("needs-thaw")
        }
        Action::CreateCommitJob(target) => render::commit(observed, target).tagged("commit"),
        Action::CreateUnpauseJob(pod) => render::unpause(observed, &pod.view).tagged("unpause"),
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

fn store_target(snapshot: &SandboxSnapshot, target: &Target<'_>) -> Write {
    let annotations = json!({
        POD_ANNOTATION: target.pod.view.uid_str(),
        CONTAINERS_ANNOTATION: json!(target.ids).to_string(),
        FROZEN_ANNOTATION: null,
        UNSAVED_ANNOTATION: null,
        VOLUMES_ANNOTATION: target.is_for_pause.then(|| volumes::criteria(target)),
    });
    let mut finalizers = snapshot.finalizers().to_vec();
    finalizers.retain(|finalizer| finalizer != FINALIZER);
    finalizers.push(FINALIZER.into());
    let patch = json!({"metadata": {"annotations": annotations, "finalizers": finalizers}});
    let write = Write::patch(snapshot, patch);
    // The caches do not hold a pod's volumes, so they are chosen from a live read of the pod.
    match &target.pod.pool_pod {
        _ if !target.is_for_pause => write,
        Some(pod) => write.filled_from(&**pod, volumes::choose),
        None => write.filled_from(&*target.pod.view, volumes::choose),
    }
}
