//! Counts the pods that a PodDecoration selects, and tells how far its rollout has come.

use std::sync::Arc;

use drover_core::{
    conditions::{self, Readiness, STALLED},
    meta::MetaExt,
};
use drover_runtime::spec::count_i32;
use kube::ResourceExt;

use super::observe::Observed;
use crate::{
    api::{CollaSet, DecoratedPod, DecoratedSet, PodDecorationStatus},
    model::{
        decoration::{InstanceRef, Rollout, SetWithPods},
        pod::Pod,
    },
    reasons,
};

/// This limit keeps the object well within the size that the API server stores.
const MAX_DETAILS: usize = 2000;

/// Updates the counts, the details and the current revision in `status`.
pub(super) fn count(observed: &Observed, rollout: &Rollout, status: &mut PodDecorationStatus) {
    let name = observed.decoration.name();
    let has_details = !observed.decoration.spec.disable_pod_detail;
    let mut room = if has_details { MAX_DETAILS } else { 0 };
    let detail = |pod: &&Pod| {
        let revision = pod.variant.decoration(name).unwrap_or_default();
        DecoratedPod {
            name: pod.name().into(),
            escaped: revision.is_empty(),
            revision: revision.into(),
        }
    };
    let mut matched = Vec::new();
    status.details.clear();
    for SetWithPods { set, pods, .. } in &observed.sets {
        let mut pods: Vec<_> = pods.iter().map(Arc::as_ref).collect();
        pods.retain(|pod| rollout.matches(pod.labels()));
        if !pods.is_empty() {
            status.details.push(DecoratedSet {
                colla_set: set.name().into(),
                affected_replicas: count_i32(&pods),
                pods: pods.iter().take(room).map(detail).collect(),
            });
            room = room.saturating_sub(pods.len());
            matched.extend(pods);
        }
    }

    let revisions = matched.iter().map(|pod| pod.variant.decoration(name));
    status.matched_pods = count_i32(&matched);
    status.injected_pods = count_i32(revisions.flatten());
    let mut updated = matched;
    updated.retain(|pod| pod.variant.decoration(name) == Some(&status.updated_revision));
    status.updated_pods = count_i32(&updated);
    // A pod runs its revision only once its in-place update is complete.
    updated.retain(|pod| pod.progress.is_none());
    status.updated_ready_pods = count_i32(updated.iter().filter(|pod| pod.view.is_serving()));
    status.updated_available_pods = count_i32(updated.iter().filter(|pod| pod.is_available()));

    // A pod that is being recreated may yet come back with the current revision.
    let lacks_pod = |set: &SetWithPods| {
        set.missing_pods() > 0 && !set.set.is_terminating() && rollout.affects(set)
    };
    if count_i32(&updated) == status.matched_pods && !observed.sets.iter().any(lacks_pod) {
        status.current_revision.clone_from(&status.updated_revision);
    }
}

/// The readiness of a decoration whose template has been stored as a revision.
pub(super) fn readiness(
    observed: &Observed,
    rollout: &Rollout,
    status: &PodDecorationStatus,
) -> Readiness {
    let name = observed.decoration.name();
    let (updated, matched) = (status.updated_pods, status.matched_pods);
    let count = format!("{updated} of {matched} pods are updated");
    let mut unavailable = None;
    for with_pods @ SetWithPods { set, pods, context } in &observed.sets {
        for pod in pods {
            let instance = InstanceRef {
                set: set.name(),
                id: pod.instance_id.unwrap_or(-1),
                labels: pod.labels(),
                present: &pod.variant,
                lacks_pod: false,
            };
            let present = pod.variant.decoration(name);
            if rollout.desired(instance) != present {
                let why = describe(set, pod, "has yet to be updated");
                return Readiness::working(reasons::UPDATING, format!("{count}; {why}"));
            }
            if present.is_some() && (!pod.is_available() || pod.progress.is_some()) {
                unavailable.get_or_insert_with(|| describe(set, pod, "is not available"));
            }
        }
        let mut entries = context
            .iter()
            .flat_map(|context| context.entries_of(set.name()));
        if with_pods.missing_pods() > 0
            && entries.any(|(_, entry)| entry.variant.decoration(name).is_some())
        {
            let why = format!("CollaSet {} lacks a pod{}", set.name(), set_blocker(set));
            unavailable.get_or_insert(why);
        }
    }
    match unavailable {
        Some(why) => Readiness::working(reasons::PODS_NOT_READY, format!("{count}; {why}")),
        None => Readiness::done(reasons::PODS_AVAILABLE, count),
    }
}

/// A phrase which says that `pod` is in `state`, and why its set makes no progress, if the set is
/// paused or stalled.
pub(super) fn describe(set: &CollaSet, pod: &Pod, state: &str) -> String {
    let (pod, blocker) = (pod.name(), set_blocker(set));
    format!("pod {pod} of CollaSet {} {state}{blocker}", set.name())
}

/// Why a set will not make progress until someone acts.
fn set_blocker(set: &CollaSet) -> String {
    let status = set.status.as_ref();
    match status.and_then(|status| conditions::find_true(&status.conditions, STALLED)) {
        _ if set.spec.paused => ", and the set is paused".into(),
        Some(stall) => format!(", and the set is stalled: {}", stall.message),
        None => String::new(),
    }
}
