//! Turns the decision for a snapshot into a write. [`Action`] describes each write.

use drover_core::meta::MetaExt;
use drover_runtime::{Plan, Write};
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::{
    action::{Action, FINALIZER},
    decide::Decision,
    image_cleanup::record,
    observe::Observed,
    render,
    stage::COPIED_ANNOTATIONS,
    target::{FROZEN_ANNOTATION, Target, VOLUMES_ANNOTATION},
    thaw, volumes,
};
use crate::{
    model::{
        restore,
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
        Action::StoreTarget(target) => store_target(observed, target),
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
        Action::CopyAnnotations(source) => {
            let annotations = Map::from_iter(
                COPIED_ANNOTATIONS.map(|key| (key.into(), json!(source.annotation(key)))),
            );
            Write::patch(snapshot, json!({"metadata": {"annotations": annotations}}))
        }
        Action::RecordImages => record::create(snapshot, &observed.options)?,
        Action::RetainImagesOf(other) => {
            Write::patch(*other, json!({"spec": {"deletionPolicy": "Retain"}}))
        }
        Action::DeleteRecord(record) => Write::delete(*record).in_namespace(job_namespace),
        Action::DeleteJob(job) => Write::delete(*job).in_namespace(job_namespace),
        Action::StopJob(job) => Write::delete_in_foreground(*job).in_namespace(job_namespace),
    })
}

fn store_target(observed: &Observed, target: &Target<'_>) -> Write {
    let snapshot = &*observed.snapshot;
    let annotations = json!({
        POD_ANNOTATION: target.pod.view.uid_str(),
        CONTAINERS_ANNOTATION: json!(target.ids).to_string(),
        FROZEN_ANNOTATION: null,
        UNSAVED_ANNOTATION: null,
        VOLUMES_ANNOTATION: target.saves_volumes.then(|| volumes::criteria(target)),
    });
    let mut finalizers = snapshot.finalizers().to_vec();
    finalizers.retain(|finalizer| finalizer != FINALIZER);
    finalizers.push(FINALIZER.into());
    let patch = json!({"metadata": {"annotations": annotations, "finalizers": finalizers}});
    let write = Write::patch(snapshot, patch);
    // The caches hold neither a pod's volumes nor its pull Secrets, so they come from a live read of the pod. The
    // sandbox has already recorded the pull Secrets for a pause.
    let needs_secrets = !target.is_for_pause && !observed.options.pull_secret.is_empty();
    let fill: fn(&mut Value, Value) = match (target.saves_volumes, needs_secrets) {
        (false, false) => return write,
        (true, false) => volumes::choose,
        (false, true) => restore::record_pull_secrets,
        (true, true) => |patch, pod| {
            volumes::choose(patch, pod.clone());
            restore::record_pull_secrets(patch, pod);
        },
    };
    match &target.pod.pool_pod {
        Some(pod) => write.filled_from(&**pod, fill),
        None => write.filled_from(&*target.pod.view, fill),
    }
}
