//! What a decoration says of itself.

use drover_core::{
    conditions::{self, Editor, Readiness, STALLED},
    meta::MetaExt,
};
use drover_runtime::{Failure, Refusal, spec::count_i32};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{Members, Observed, Place, Updated};
use crate::{
    api::{CollaSet, DecoratedPod, DecoratedSet, PodDecorationStatus},
    pod::Pod,
};

/// So that the object stays well within what the API server stores.
const MOST_DETAILS: usize = 2000;

pub(crate) fn status(
    observed: &Observed,
    failures: &[Failure],
    now: Timestamp,
) -> PodDecorationStatus {
    let decoration = &*observed.decoration;
    let mut status = decoration.status.clone().unwrap_or_default();
    // New pods wait for a new decoration until its generation has been stored as a revision, or refused.
    let is_refused = failures
        .iter()
        .any(|failure| matches!(failure.refusal, Refusal::Invalid | Refusal::Forbidden));
    if decoration.is_terminating()
        || is_refused
        || !matches!(observed.updated, Ok(Updated::Missing(_)))
    {
        status.observed_generation = decoration.metadata.generation;
    }
    if let Ok(Updated::Stored(updated)) = &observed.updated {
        updated.name().clone_into(&mut status.updated_revision);
        status.collision_count = status.collision_count.max(updated.collision_count());
    }
    if failures
        .iter()
        .any(|failure| failure.refusal == Refusal::NameTaken)
    {
        status.collision_count = status.collision_count.saturating_add(1);
    }
    count(observed, &mut status);

    let readiness = match (&observed.updated, Failure::readiness(failures)) {
        (_, Some(failed)) => failed,
        _ if decoration.is_terminating() => match observed.bearers().next() {
            Some((set, pod)) => {
                Readiness::working("Terminating", awaited(set, pod, "still has it"))
            }
            None => Readiness::working("Terminating", "no pod has it"),
        },
        (Err(cause), _) => Readiness::Stalled(cause.clone()),
        (Ok(Updated::Missing(_)), _) => {
            Readiness::working("Updating", "the template is not stored as a revision yet")
        }
        (Ok(Updated::Stored(_)), _) => readiness(observed, &status),
    };
    Editor::standard(&mut status.conditions, decoration.metadata.generation, now)
        .readiness(&readiness);
    status
}

fn count(observed: &Observed, status: &mut PodDecorationStatus) {
    let name = observed.decoration.name();
    let mut room = if observed.decoration.spec.disable_pod_detail {
        0
    } else {
        MOST_DETAILS
    };
    let (mut matched, mut are_sets_whole) = (Vec::new(), true);
    status.details.clear();
    for Members { set, pods: all, .. } in &observed.sets {
        let pods: Vec<&Pod> = all
            .iter()
            .map(|pod| &**pod)
            .filter(|pod| observed.rollout.matches(pod.labels()))
            .collect();
        let is_affected = !pods.is_empty() || observed.rollout.matches(&set.template_labels());
        // A pod that is being recreated may yet come back with the current revision.
        are_sets_whole &= !is_affected || set.is_terminating() || count_i32(all) >= set.replicas();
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
    if are_sets_whole && running().count() == matched.len() {
        status.current_revision.clone_from(&status.updated_revision);
    }
}

fn readiness(observed: &Observed, status: &PodDecorationStatus) -> Readiness {
    let count = format!(
        "{} of {} pods are updated",
        status.updated_pods, status.matched_pods
    );
    let mut unavailable = None;
    for Members { set, pods, context } in &observed.sets {
        for pod in pods {
            let id = pod.instance.unwrap_or(-1);
            let place = Place {
                set: set.name(),
                id,
                labels: pod.labels(),
                held: &pod.variant,
                is_vacant: false,
            };
            let held = pod.variant.decoration(observed.decoration.name());
            if observed.rollout.wanted(place) != held {
                return Readiness::working(
                    "Updating",
                    format!("{count}; {}", awaited(set, pod, "has yet to be updated")),
                );
            }
            if held.is_some() && (!pod.is_available() || pod.progress.is_some()) {
                unavailable.get_or_insert_with(|| awaited(set, pod, "is not available"));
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
                format!("CollaSet {} lacks a pod{}", set.name(), hindrance(set))
            });
        }
    }
    match unavailable {
        Some(why) => Readiness::working("PodsNotReady", format!("{count}; {why}")),
        None => Readiness::done("PodsAvailable", count),
    }
}

fn awaited(set: &CollaSet, pod: &Pod, state: &str) -> String {
    format!(
        "pod {} of CollaSet {} {state}{}",
        pod.name(),
        set.name(),
        hindrance(set)
    )
}

/// Why a set will not get on by itself.
fn hindrance(set: &CollaSet) -> String {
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
