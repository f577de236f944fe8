//! Counts the pods that a decoration matches, and tells how far its rollout has come.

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
    let mut room = if observed.decoration.spec.disable_pod_detail {
        0
    } else {
        MAX_DETAILS
    };
    let (mut matched, mut have_sets_all_pods) = (Vec::new(), true);
    status.details.clear();
    for SetWithPods { set, pods: all, .. } in &observed.sets {
        let pods: Vec<&Pod> = all
            .iter()
            .map(|pod| &**pod)
            .filter(|pod| rollout.matches(pod.labels()))
            .collect();
        let is_affected = !pods.is_empty() || rollout.matches(&set.template_labels());
        // A pod that is being recreated may yet come back with the current revision.
        have_sets_all_pods &=
            !is_affected || set.is_terminating() || count_i32(all) >= set.replicas();
        if pods.is_empty() {
            continue;
        }
        let detail = |pod: &&Pod| {
            let revision = pod.variant.decoration(name).unwrap_or_default().to_owned();
            DecoratedPod {
                name: pod.name().into(),
                escaped: revision.is_empty(),
                revision,
            }
        };
        let details: Vec<_> = pods.iter().take(room).map(detail).collect();
        room -= details.len();
        status.details.push(DecoratedSet {
            colla_set: set.name().into(),
            affected_replicas: count_i32(&pods),
            pods: details,
        });
        matched.extend(pods);
    }
    let updated = || {
        matched
            .iter()
            .filter(|pod| pod.variant.decoration(name) == Some(&status.updated_revision))
    };
    let running = || updated().filter(|pod| pod.progress.is_none());
    status.matched_pods = count_i32(&matched);
    status.injected_pods = count_i32(
        matched
            .iter()
            .filter(|pod| pod.variant.decoration(name).is_some()),
    );
    status.updated_pods = count_i32(updated());
    status.updated_ready_pods = count_i32(running().filter(|pod| pod.view.is_serving()));
    status.updated_available_pods = count_i32(running().filter(|pod| pod.is_available()));
    if have_sets_all_pods && running().count() == matched.len() {
        status.current_revision.clone_from(&status.updated_revision);
    }
}

pub(super) fn readiness(
    observed: &Observed,
    rollout: &Rollout,
    status: &PodDecorationStatus,
) -> Readiness {
    let count = format!(
        "{} of {} pods are updated",
        status.updated_pods, status.matched_pods
    );
    let mut unavailable = None;
    for SetWithPods { set, pods, context } in &observed.sets {
        for pod in pods {
            let id = pod.instance_id.unwrap_or(-1);
            let instance = InstanceRef {
                set: set.name(),
                id,
                labels: pod.labels(),
                present: &pod.variant,
                lacks_pod: false,
            };
            let present = pod.variant.decoration(observed.decoration.name());
            if rollout.desired(instance) != present {
                return Readiness::working(
                    reasons::UPDATING,
                    format!("{count}; {}", describe(set, pod, "has yet to be updated")),
                );
            }
            if present.is_some() && (!pod.is_available() || pod.progress.is_some()) {
                unavailable.get_or_insert_with(|| describe(set, pod, "is not available"));
            }
        }
        let entries = context
            .iter()
            .flat_map(|context| context.entries_of(set.name()));
        let mut decorated = entries.filter(|(_, entry)| {
            entry
                .variant
                .decoration(observed.decoration.name())
                .is_some()
        });
        if count_i32(pods) < set.replicas() && decorated.next().is_some() {
            unavailable.get_or_insert_with(|| {
                format!("CollaSet {} lacks a pod{}", set.name(), set_blocker(set))
            });
        }
    }
    match unavailable {
        Some(why) => Readiness::working(reasons::PODS_NOT_READY, format!("{count}; {why}")),
        None => Readiness::done(reasons::PODS_AVAILABLE, count),
    }
}

pub(super) fn describe(set: &CollaSet, pod: &Pod, state: &str) -> String {
    format!(
        "pod {} of CollaSet {} {state}{}",
        pod.name(),
        set.name(),
        set_blocker(set)
    )
}

/// Why a set will not make progress until someone acts.
fn set_blocker(set: &CollaSet) -> String {
    match set
        .status
        .as_ref()
        .and_then(|status| conditions::find_true(&status.conditions, STALLED))
    {
        _ if set.spec.paused => ", and the set is paused".into(),
        Some(stall) => format!(", and the set is stalled: {}", stall.message),
        None => String::new(),
    }
}
