//! Gives each pod of a CollaSet the update that it needs, if that update may start now.
//!
//! Each [`Instance`] (one replica) has a target, which is the revisions that it should run: one of the
//! set, and one of each PodDecoration that adds to the pod.

use super::{
    inputs::Desired,
    instances::{Action, Instance, Instances},
    targets,
    update_choice::ActionChooser,
    update_limits::Limits,
};

pub(super) fn start_updates(instances: &mut Instances, desired: &Desired<'_>) {
    let order = order(instances, desired);
    let mut limits = Limits::new(instances, desired);
    let by_id = &mut instances.by_id;
    let mut chooser = ActionChooser::new(
        desired,
        &mut instances.update_checks,
        &mut instances.warnings,
    );
    for id in order {
        let replacement = by_id
            .get(&id)
            .and_then(|instance| by_id.get(&instance.entry.replacement?))
            .map(|new| new.entry.variant.clone());
        let Some(instance) = by_id.get_mut(&id) else {
            continue;
        };
        if !instance.stays() || instance.has_action() {
            continue;
        }
        let Some(pod) = instance.active_pod().cloned() else {
            continue;
        };
        instance.action = chooser.choose(instance, &pod, replacement);
        instance.awaits_downtime = instance.action.takes_pod_out_of_service();

        // A pod whose update a PodTransitionRule blocks keeps serving, and must not keep other pods
        // waiting.
        let wait = instances
            .pre_pulls
            .wait(instance, &pod, desired)
            .or_else(|| {
                let is_held = desired.inputs.operations.is_held_by_rule(&pod);
                (!is_held).then(|| limits.admit(instance, &pod).err())?
            });
        if let Some(cause) = wait {
            instance.action = Action::Wait(cause);
        }

        if !instance.is_marked_for_deletion() && !matches!(instance.action, Action::AwaitDryRuns) {
            instance.entry.variant = match instance.action {
                Action::InPlace(..) | Action::Recreate(..) => instance.target.clone(),
                _ => pod.variant.clone(),
            };
            instance.entry.is_recreating = matches!(instance.action, Action::Recreate(..));
        }
    }
}

fn order(instances: &Instances, desired: &Desired<'_>) -> Vec<i64> {
    let is_outdated = |instance: &Instance| {
        instance
            .active_pod()
            .is_some_and(|pod| pod.variant != instance.target)
    };
    let mut order = if instances.iter().any(is_outdated) {
        targets::update_order(instances, desired)
    } else {
        instances.by_id.keys().copied().collect()
    };
    // The updates that the ResourceContext has stored come first. Otherwise another pod could be
    // chosen between storing an update and starting it.
    let is_stored = |instance: &Instance| instance.entry.variant == instance.target;
    order.sort_by_cached_key(|id| !instances.by_id.get(id).is_some_and(is_stored));
    order
}
