//! Chooses the instances that a rollout includes, and the revisions that each instance should run.

use std::{cmp::Ordering, sync::Arc};

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, Criterion},
};
use kube::ResourceExt;

use super::{
    inputs::Desired,
    instances::{Action, Instance, Instances},
};
use crate::{
    api::{UpgradePolicy, keys},
    model::{
        context::Entry, decoration::InstanceRef, lifecycle::UPDATE, pod::Pod, revision::Variant,
    },
};

/// A decoration may select a label that another one adds. Such chains are followed this far.
const DECORATION_DEPTH: usize = 3;

/// The ids of the instances that stay, in the order in which they are updated.
pub(super) fn update_order(instances: &Instances, desired: &Desired<'_>) -> Vec<i64> {
    let updated = &desired.updated;
    let priority = |instance: &Instance| {
        let replacement = instance
            .entry
            .replacement
            .and_then(|id| instances.by_id.get(&id));
        [
            instance.variant().revision == *updated,
            instance.operation() == Some(UPDATE),
            instance.has_label(keys::REPLACED_BY_UPDATE)
                || replacement.is_some_and(|new| new.entry.variant.revision == *updated),
            instance.entry.variant.revision == *updated,
            instance.active_pod().is_some(),
            // The canary of an earlier template comes before the pods on the current revision.
            instance.variant().revision != desired.current,
            instance
                .active_pod()
                .is_some_and(|pod| !pod.view.is_ready()),
            instance.target.decorations() != instance.variant().decorations(),
        ]
    };
    let mut staying: Vec<_> = instances
        .by_id
        .iter()
        .filter(|(_, instance)| instance.stays())
        .map(|(id, instance)| (priority(instance), instance, *id))
        .collect();
    staying.sort_by(|(a_priority, a, _), (b_priority, b, _)| {
        b_priority
            .cmp(a_priority)
            .then_with(|| match (a.active_pod(), b.active_pod()) {
                (Some(a), Some(b)) => pod::compare(
                    &[Criterion::RecentlyReady, Criterion::Newer],
                    &a.view,
                    &b.view,
                ),
                _ => Ordering::Equal,
            })
    });
    staying.into_iter().map(|(_, _, id)| id).collect()
}

/// Whether `maxUnavailable` pods are unavailable on revisions that are still being rolled out.
pub(super) fn is_rollout_stuck(instances: &Instances, desired: &Desired<'_>) -> bool {
    let is_failing = |pod: &&Arc<Pod>| {
        let is_new = pod.variant.revision == desired.updated && !desired.updated_is_current;
        !pod.is_available() && (is_new || desired.decorations.is_rolling_out(&pod.variant))
    };
    let pods = instances.by_id.values().filter_map(Instance::active_pod);
    pods.filter(is_failing).count() >= desired.spec.max_unavailable.max(1)
}

/// Whether some instance cannot move to the updated revision without losing a PVC.
pub(super) fn would_lose_data(instances: &Instances, desired: &Desired<'_>) -> bool {
    instances.by_id.iter().any(|(id, instance)| {
        let revision = &instance.variant().revision;
        *revision != desired.updated
            && !instance.entry.is_new
            && !update_keeps_data(desired, *id, revision)
    })
}

/// Sets the target of each instance. Decorations follow their own rollouts, not the set's.
pub(super) fn assign_target_revisions(instances: &mut Instances, desired: &Desired<'_>) {
    let set = desired.inputs.set;
    for (id, instance) in instances
        .by_id
        .iter_mut()
        .filter(|(_, instance)| instance.stays())
    {
        let Some(pod) = instance.active_pod() else {
            continue;
        };
        let decorations = desired.decorations.desired(InstanceRef {
            set: set.name(),
            id: *id,
            labels: pod.labels(),
            present: &pod.variant,
            lacks_pod: false,
        });
        instance.target = Variant::new(pod.variant.revision.clone(), decorations);
    }
    choose_scope(instances, desired);

    let is_held = instances
        .by_id
        .values()
        .any(|instance| instance.pod.is_none())
        && would_lose_data(instances, desired);
    for (id, instance) in instances
        .by_id
        .iter_mut()
        .filter(|(_, instance)| instance.stays())
    {
        if instance.active_pod().is_some() {
            if instance.in_scope {
                instance.target = instance.target.with_revision(&desired.updated);
            }
            continue;
        }
        instance.keeps_revision = if instance.entry.is_new {
            is_held
        } else {
            !update_keeps_data(desired, *id, &instance.entry.variant.revision)
        };
        match next_pod_variant(*id, instance, desired, instances.is_rollout_stuck) {
            Ok(variant) => (instance.target, instance.entry.variant) = (variant.clone(), variant),
            Err(cause) => instance.action = Action::Wait(cause),
        }
    }
}

/// The variant of the next pod of an instance that has no active pod.
fn next_pod_variant(
    id: i64,
    instance: &Instance,
    desired: &Desired<'_>,
    is_rollout_stuck: bool,
) -> Result<Variant, Cause> {
    let entry = &instance.entry;
    // Under Replace, a new revision never runs on the PVCs of an old instance.
    let is_replace =
        desired.inputs.set.spec.update_strategy.pod_upgrade_policy == UpgradePolicy::Replace;
    let is_updated = instance.in_scope
        && !instance.keeps_revision
        && !is_rollout_stuck
        && !desired.is_frozen
        && (entry.is_new || !is_replace);
    let is_unusable = || {
        desired
            .renderer
            .target(&Variant::new(entry.variant.revision.clone(), []))
            .is_err()
    };
    let revision = if is_updated || is_unusable() {
        &desired.updated
    } else {
        &entry.variant.revision
    };
    // The recorded decorations are kept if the last pod was deleted to get them, perhaps because of
    // a label that admission adds. They are also kept if the newer ones have not worked so far.
    let keeps_decorations = entry.is_recreating || (is_rollout_stuck && !entry.is_new);
    let recorded = entry.variant.with_revision(revision);
    if keeps_decorations && desired.renderer.target(&recorded).is_ok() {
        return Ok(recorded);
    }
    with_decorations(Variant::new(revision.clone(), []), id, entry, desired)
}

fn choose_scope(instances: &mut Instances, desired: &Desired<'_>) {
    let (inputs, spec) = (desired.inputs, &desired.spec);
    let is_by_label = inputs
        .set
        .spec
        .update_strategy
        .rolling_update
        .by_label
        .is_some();
    if !is_by_label && spec.partition > 0 {
        for id in update_order(instances, desired)
            .into_iter()
            .take(spec.replicas.saturating_sub(spec.partition))
        {
            instances
                .by_id
                .entry(id)
                .and_modify(|instance| instance.in_scope = true);
        }
    }
    for instance in instances
        .by_id
        .values_mut()
        .filter(|instance| !instance.in_scope)
    {
        let is_selected = if is_by_label {
            instance.has_label(keys::UPDATE_INCLUDED)
        } else {
            spec.partition == 0
        };
        // Reverting the template ends a canary. A pod that was included from another set is no
        // canary.
        instance.in_scope = is_selected
            || (desired.updated_is_current
                && inputs.history.get(&instance.variant().revision).is_some());
    }
}

/// Whether the PVCs of `id` allow an update from the revision `old`.
fn update_keeps_data(desired: &Desired<'_>, id: i64, old: &str) -> bool {
    if desired.inputs.pvcs.may_recreate {
        return true;
    }
    let [old, new] = [old, &desired.updated].map(|name| desired.inputs.history.set_templates(name));
    old.zip(new)
        .is_none_or(|(old, new)| desired.pvc_updater().keeps_pvcs(id, old, new))
}

/// Adds the decorations that select the next pod of `id`, given the labels that they add
/// themselves.
fn with_decorations(
    mut variant: Variant,
    id: i64,
    entry: &Entry,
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
        labels.insert(keys::INSTANCE_ID.into(), id.to_string());
        if entry.is_new
            && let Some(cause) = desired.decorations.waiting_for(&labels)
        {
            return Err(cause);
        }
        let decorations = desired.decorations.desired(InstanceRef {
            set: desired.inputs.set.name(),
            id,
            labels: &labels,
            present: &entry.variant,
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
