//! Replacements, in which a pod under a new id takes the place of another pod, its origin.
//!
//! The entry of the new id names the origin, and is stored before anything else is done. The entry
//! of the origin and the labels of both pods are derived from it.

use drover_core::meta::MetaExt;

use super::{
    inputs::Inputs,
    instances::{Action, Instance, Instances},
};
use crate::api::keys;

/// Ends the replacements that are inconsistent, or whose origin is gone.
pub(super) fn end_replacements(instances: &mut Instances) {
    for instance in instances.by_id.values_mut() {
        instance.entry.replacement = None;
    }
    for (new_id, origin_id) in replacements(instances) {
        let Some(mut new) = instances.by_id.remove(&new_id) else {
            continue;
        };
        match instances.by_id.get_mut(&origin_id) {
            Some(origin)
                if origin.is_replica()
                    && origin.entry.replacement.is_none()
                    && !new.is_scaled_in() =>
            {
                // Until the new pod is available, the origin's PVCs may be needed for a rollback.
                if origin.active_pod().is_none() && is_serving(&new) {
                    (new.entry.origin, origin.entry.is_scaling_in) = (None, true);
                } else {
                    origin.entry.replacement = Some(new_id);
                }
            }
            _ => new.entry.origin = None,
        }
        instances.by_id.insert(new_id, new);
    }
}

/// Begins the replacements that are needed, and advances each replacement by one step.
pub(super) fn sync_replacements(instances: &mut Instances, inputs: &Inputs<'_>) {
    let unreplaced = instances.by_id.iter().filter(|(_, instance)| {
        matches!(instance.action, Action::Replace) && instance.entry.replacement.is_none()
    });
    let unreplaced: Vec<_> = unreplaced
        .map(|(id, instance)| (*id, instance.target.clone()))
        .collect();
    // A pod with one of these ids would mount another pod's data.
    let ids_with_pvcs = inputs.pvcs.ids();
    for (origin_id, target) in unreplaced {
        let (_, new) = instances.allocate(target, |id| !ids_with_pvcs.contains(&id));
        new.entry.origin = Some(origin_id);
    }
    let timestamp = inputs.timestamp();
    for (new_id, origin_id) in replacements(instances) {
        if let Some(mut new) = instances.by_id.remove(&new_id) {
            if let Some(origin) = instances.by_id.get_mut(&origin_id) {
                advance(origin, &mut new, new_id, &timestamp);
            }
            instances.by_id.insert(new_id, new);
        }
    }
    for instance in instances.by_id.values_mut() {
        sync_labels(instance, &timestamp);
    }
}

/// The new id and the origin's id of each replacement.
fn replacements(instances: &Instances) -> Vec<(i64, i64)> {
    instances
        .by_id
        .iter()
        .filter_map(|(id, instance)| Some((*id, instance.entry.origin?)))
        .collect()
}

fn is_serving(instance: &Instance) -> bool {
    instance.active_pod().is_some_and(|pod| pod.is_available())
        && !instance.is_marked_for_deletion()
}

fn advance(origin: &mut Instance, new: &mut Instance, new_id: i64, timestamp: &str) {
    origin.entry.replacement = Some(new_id);
    let origin_name = origin.active_pod().map(|pod| pod.name().to_owned());
    new.set_label(keys::PAIR_ORIGIN_NAME, origin_name.as_deref());
    if origin.is_surplus {
        return;
    }
    let is_needed = matches!(origin.action, Action::Replace);
    match new.active_pod().cloned() {
        Some(_)
            if new.is_marked_for_deletion()
                || origin.is_marked_for_deletion()
                || origin.active_pod().is_none() => {}
        Some(_) if is_serving(new) => origin.add_label(keys::TO_DELETE, timestamp),
        Some(pod) if !is_needed || pod.variant != origin.target => {
            new.add_label(keys::TO_DELETE, timestamp)
        }
        Some(_) => {}
        None if is_needed => new.entry.variant.clone_from(&origin.target),
        None => {
            (new.entry.origin, new.entry.is_scaling_in) = (None, true);
            origin.entry.replacement = None;
        }
    }
    new.target.clone_from(&origin.target);
}

/// Sets the labels that show a replacement to users and to KusionStack.
fn sync_labels(instance: &mut Instance, timestamp: &str) {
    if instance.is_marked_for_deletion() {
        return;
    }
    instance.set_label(
        keys::PAIR_NEW_ID,
        instance
            .entry
            .replacement
            .map(|id| id.to_string())
            .as_deref(),
    );
    if instance.entry.origin.is_none() {
        instance.set_label(keys::PAIR_ORIGIN_NAME, None);
    }
    if instance.is_replacement_requested() {
        return;
    }
    if matches!(instance.action, Action::Replace) {
        instance.add_label(keys::TO_REPLACE, timestamp);
        instance.set_label(
            keys::REPLACED_BY_UPDATE,
            Some(&instance.target.revision.clone()),
        );
    } else {
        [keys::TO_REPLACE, keys::REPLACED_BY_UPDATE]
            .into_iter()
            .for_each(|key| instance.set_label(key, None));
    }
}
