//! Chooses the instances (the replicas of a CollaSet) that a rollout includes, and their targets.
//!
//! An instance's target is the [`Variant`] that it should run: a revision of the set, together with
//! one revision of each decoration. A decoration is a PodDecoration, which adds containers and
//! other fields to the pods that it selects.

use std::{cmp::Ordering, collections::HashSet, sync::Arc};

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, Criterion},
};
use kube::ResourceExt;

use super::{
    inputs::Desired,
    instances::{Action, Instance, Instances},
    pvc_update,
    rollout::{self, Direction},
};
use crate::{
    api::{UpgradePolicy, keys},
    model::{decoration::InstanceRef, lifecycle::UPDATE, pod::Pod, revision::Variant},
};

/// A decoration may select a label that another one adds. Such a chain is followed through at most
/// this many decorations.
const DECORATION_DEPTH: usize = 3;

/// Among pods of equal priority, these criteria choose the pod that is updated first.
const POD_ORDER: [Criterion; 2] = [Criterion::RecentlyReady, Criterion::Newer];

/// The ids of the replicas that are not going to be scaled in, in the order of their updates.
pub(super) fn update_order(instances: &Instances, desired: &Desired<'_>) -> Vec<i64> {
    let is_updated = |variant: &Variant| variant.revision == desired.updated;
    // The criteria are in order of importance. An instance that meets one is updated before an
    // instance that does not.
    let priority = |instance: &Instance| {
        let (pod, replacement) = (instance.active_pod(), instances.replacement_of(instance));
        [
            // An updated pod that is being taken back, because its step has too many, comes after the others.
            is_updated(instance.variant())
                && is_updated(&instance.entry.variant)
                && replacement.is_none_or(|new| is_updated(&new.entry.variant)),
            is_updated(instance.variant()),
            instance.operation() == Some(UPDATE),
            instance.has_label(keys::REPLACED_BY_UPDATE_LABEL)
                || replacement.is_some_and(|new| is_updated(&new.entry.variant)),
            is_updated(&instance.entry.variant),
            pod.is_some(),
            // The canary of an earlier template comes before the pods on the current revision.
            instance.variant().revision != desired.current,
            pod.is_some_and(|pod| !pod.view.is_ready()),
            instance.target.decorations() != instance.variant().decorations(),
        ]
    };
    let break_tie = |a: &Instance, b: &Instance| match (a.active_pod(), b.active_pod()) {
        (Some(a), Some(b)) => pod::compare(&POD_ORDER, &a.view, &b.view),
        _ => Ordering::Equal,
    };
    let mut order: Vec<_> = instances
        .staying()
        .map(|instance| (priority(instance), instance))
        .collect();
    order.sort_by(|(a_priority, a), (b_priority, b)| {
        b_priority.cmp(a_priority).then_with(|| break_tie(a, b))
    });
    order.into_iter().map(|(_, instance)| instance.id).collect()
}

/// Whether `maxUnavailable` pods are unavailable on revisions that are still being rolled out, or a node
/// cannot pull the images of the updated revision.
pub(super) fn is_rollout_stuck(instances: &Instances, desired: &Desired<'_>) -> bool {
    let is_failing = |pod: &&Arc<Pod>| {
        let is_new = pod.variant.revision == desired.updated && !desired.updated_is_current;
        !pod.is_available() && (is_new || desired.decorations.is_rolling_out(&pod.variant))
    };
    let pods = instances.iter().filter_map(Instance::active_pod);
    pods.filter(is_failing).count() >= desired.spec.update.max_unavailable.max(1)
        || instances.pre_pulls.failure.is_some()
}

/// Whether some instance cannot move to the updated revision without losing a PVC.
pub(super) fn would_lose_data(instances: &Instances, desired: &Desired<'_>) -> bool {
    instances.iter().any(|instance| {
        let revision = &instance.variant().revision;
        *revision != desired.updated
            && !instance.entry.is_new
            && !pvc_update::allows_update(desired, instance.id, revision)
    })
}

/// Sets the target of each instance. Decorations follow their own rollouts, not the set's.
pub(super) fn assign_target_revisions(instances: &mut Instances, desired: &Desired<'_>) {
    for instance in instances.iter_mut().filter(|instance| instance.stays()) {
        if let Some(pod) = instance.active_pod() {
            let decorations = desired.decorations.desired(InstanceRef {
                set: desired.inputs.set.name(),
                id: instance.id,
                labels: pod.labels(),
                present: &pod.variant,
                lacks_pod: false,
            });
            instance.target = Variant::new(pod.variant.revision.clone(), decorations);
        }
    }
    select_for_rollout(instances, desired);

    let lacks_pods = instances.iter().any(|instance| instance.pod.is_none());
    let is_rollout_blocked = lacks_pods && would_lose_data(instances, desired);
    let is_rollout_stuck = instances.is_rollout_stuck;
    for instance in instances.iter_mut().filter(|instance| instance.stays()) {
        if instance.active_pod().is_some() {
            if instance.is_in_rollout {
                instance.target = instance.target.with_revision(&desired.updated);
            } else if goes_back(instance, desired) {
                instance.target = instance.target.with_revision(&desired.current);
            }
            continue;
        }
        instance.keeps_revision = if instance.entry.is_new {
            is_rollout_blocked
        } else {
            !pvc_update::allows_update(desired, instance.id, &instance.entry.variant.revision)
        };
        match next_pod_variant(instance, desired, is_rollout_stuck) {
            Ok(variant) => (instance.target, instance.entry.variant) = (variant.clone(), variant),
            Err(cause) => instance.action = Action::Wait(cause),
        }
    }
}

/// Whether the instance is outside the rollout's step, and goes back to the current revision. That is so if the step
/// has too many updated pods, as after a scale-in, and for a failing pod of an earlier template.
fn goes_back(instance: &Instance, desired: &Desired<'_>) -> bool {
    let revision = &instance.variant().revision;
    desired.is_in_step
        && !instance.is_in_rollout
        && (*revision == desired.updated
            || instance
                .active_pod()
                .is_some_and(|pod| !pod.view.is_ready()))
        && rollout::keeps_pvcs(desired.inputs, revision, &desired.current)
}

/// Applies `rollingUpdate.byLabel`, or the partition.
fn select_for_rollout(instances: &mut Instances, desired: &Desired<'_>) {
    let (history, spec) = (&desired.inputs.history, &desired.spec);
    let mut by_partition = HashSet::new();
    if !spec.update.is_by_label && desired.partition > 0 {
        let count = spec.replicas.saturating_sub(desired.partition);
        by_partition.extend(update_order(instances, desired).into_iter().take(count));
    }
    for instance in instances.iter_mut() {
        let is_selected = if spec.update.is_by_label {
            instance.has_label(keys::UPDATE_INCLUDED_LABEL)
        } else {
            desired.partition == 0 || by_partition.contains(&instance.id)
        };
        // Reverting the template rolls back the canary pods, whatever the partition is. A pod that
        // has joined from another set is not a canary, so it keeps its revision.
        instance.is_in_rollout = is_selected
            || (desired.updated_is_current && history.get(&instance.variant().revision).is_some());
    }
}

/// The variant of the next pod of an instance that has no active pod.
fn next_pod_variant(
    instance: &Instance,
    desired: &Desired<'_>,
    is_rollout_stuck: bool,
) -> Result<Variant, Cause> {
    let entry = &instance.entry;
    let is_usable = |variant: &Variant| desired.renderer.render_target(variant).is_ok();
    let is_rollback = matches!(desired.direction, Direction::Back(_));
    // Under the policy `Replace`, a new revision never runs on the PVCs of an old instance.
    let is_updated = instance.is_in_rollout
        && !instance.keeps_revision
        && !is_rollout_stuck
        && desired.may_start_updates
        && (entry.is_new || desired.spec.policy != UpgradePolicy::Replace || is_rollback);
    let mut undecorated = Variant::new(entry.variant.revision.clone(), []);
    if is_updated || !is_usable(&undecorated) {
        undecorated.revision = desired.updated.clone();
    } else if goes_back(instance, desired) && desired.may_start_updates {
        undecorated.revision = desired.current.clone();
    }
    // The stored decorations are kept if the last pod was deleted in order to get them, perhaps
    // because of a label that admission adds. They are also kept while newer ones are failing.
    let keeps_decorations = entry.is_recreating || (is_rollout_stuck && !entry.is_new);
    let with_stored_decorations = entry.variant.with_revision(&undecorated.revision);
    if keeps_decorations && is_usable(&with_stored_decorations) {
        return Ok(with_stored_decorations);
    }
    with_decorations(undecorated, instance, desired)
}

/// Adds the decorations that select the instance's next pod, given the labels that they add
/// themselves.
fn with_decorations(
    mut variant: Variant,
    instance: &Instance,
    desired: &Desired<'_>,
) -> Result<Variant, Cause> {
    if desired.decorations.is_empty() {
        return Ok(variant);
    }
    for _ in 0..DECORATION_DEPTH {
        let Ok(rendered) = desired.renderer.render(&variant) else {
            break;
        };
        let mut labels = rendered.template.labels.clone();
        labels.insert(keys::INSTANCE_ID_LABEL.into(), instance.id.to_string());
        if instance.entry.is_new
            && let Some(cause) = desired.decorations.waiting_for(&labels)
        {
            return Err(cause);
        }
        let decorations = desired.decorations.desired(InstanceRef {
            set: desired.inputs.set.name(),
            id: instance.id,
            labels: &labels,
            present: &instance.entry.variant,
            lacks_pod: true,
        });
        let next = Variant::new(variant.revision.clone(), decorations);
        if next == variant {
            break;
        }
        variant = next;
    }
    Ok(variant)
}
