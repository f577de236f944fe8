//! Replaces a pod by creating a new pod first, and deleting the old pod once the new one is
//! available.
//!
//! The new pod belongs to a new [`Instance`] (a replica with an id and PVCs of its own), which is
//! called the replacement. The old instance is called the origin. The replacement's entry in the
//! ResourceContext names the origin, and is stored before anything else is done. The origin's entry
//! and the labels of both pods are derived from the replacement's entry.

use drover_core::meta::MetaExt;

use super::{
    inputs::Inputs,
    instances::{Action, Instance, Instances},
};
use crate::api::keys;

/// Ends the replacements that are inconsistent, or whose origin is gone.
pub(super) fn end_replacements(instances: &mut Instances, inputs: &Inputs<'_>) {
    for instance in instances.iter_mut() {
        instance.entry.replacement = None;
    }
    for_each_replacement(instances, |new, origin| {
        let origin =
            origin.filter(|origin| origin.is_replica() && origin.entry.replacement.is_none());
        match origin {
            Some(origin) if !new.is_scaled_in() => {
                // Until the new pod is available, the origin's PVCs may be needed for a rollback.
                if origin.active_pod().is_none() && new.is_serving(inputs) {
                    (new.entry.origin, origin.entry.is_scaling_in) = (None, true);
                } else {
                    origin.entry.replacement = Some(new.id);
                }
            }
            _ => new.entry.origin = None,
        }
    });
}

/// Begins the replacements that are needed, and advances each replacement by one step.
pub(super) fn sync_replacements(instances: &mut Instances, inputs: &Inputs<'_>) {
    let to_replace: Vec<_> = instances
        .iter()
        .filter(|instance| {
            matches!(instance.action, Action::Replace) && instance.entry.replacement.is_none()
        })
        .map(|instance| (instance.id, instance.target.clone()))
        .collect();
    // A replacement must not get an id that has PVCs, because its pod would mount another pod's
    // data.
    let ids_with_pvcs = inputs.pvcs.ids();
    for (origin_id, target) in to_replace {
        let new = instances.allocate(&target, |id| !ids_with_pvcs.contains(&id));
        new.entry.origin = Some(origin_id);
    }
    for_each_replacement(instances, |new, origin| {
        if let Some(origin) = origin {
            advance(origin, new, inputs);
        }
    });
    let timestamp = inputs.timestamp();
    for instance in instances.iter_mut() {
        sync_labels(instance, &timestamp);
    }
}

/// Calls `visit` with each replacement, and with its origin if that still exists.
fn for_each_replacement(
    instances: &mut Instances,
    mut visit: impl FnMut(&mut Instance, Option<&mut Instance>),
) {
    let ids = |instance: &Instance| Some((instance.id, instance.entry.origin?));
    for (new_id, origin_id) in Vec::from_iter(instances.iter().filter_map(ids)) {
        // The replacement leaves the map for the call, so that both instances can be changed.
        if let Some(mut new) = instances.by_id.remove(&new_id) {
            visit(&mut new, instances.get_mut(origin_id));
            instances.by_id.insert(new_id, new);
        }
    }
}

fn advance(origin: &mut Instance, new: &mut Instance, inputs: &Inputs<'_>) {
    let timestamp = &inputs.timestamp();
    origin.entry.replacement = Some(new.id);
    let origin_name = origin.active_pod().map(|pod| pod.name().to_owned());
    new.set_label(keys::PAIR_ORIGIN_NAME_LABEL, origin_name.as_deref());
    new.replaced_pod_name = origin_name;
    if origin.is_surplus {
        return;
    }
    let is_needed = matches!(origin.action, Action::Replace);
    let is_ending = new.is_marked_for_deletion()
        || origin.is_marked_for_deletion()
        || origin.active_pod().is_none();
    match new.active_pod() {
        Some(_) if is_ending => {}
        Some(_) if new.is_serving(inputs) => origin.add_label(keys::TO_DELETE_LABEL, timestamp),
        Some(pod) if is_needed && pod.variant == origin.target => {}
        Some(_) => new.add_label(keys::TO_DELETE_LABEL, timestamp),
        None if is_needed => new.entry.variant.clone_from(&origin.target),
        None => {
            (new.entry.origin, new.entry.is_scaling_in) = (None, true);
            origin.entry.replacement = None;
        }
    }
    new.target.clone_from(&origin.target);
}

/// Sets the labels that show a replacement to users, and to the controller of KusionStack, the
/// project that defines the CollaSet API.
fn sync_labels(instance: &mut Instance, timestamp: &str) {
    if instance.is_marked_for_deletion() {
        return;
    }
    let new_id = instance.entry.replacement.map(|id| id.to_string());
    instance.set_label(keys::PAIR_NEW_ID_LABEL, new_id.as_deref());
    if instance.entry.origin.is_none() {
        instance.set_label(keys::PAIR_ORIGIN_NAME_LABEL, None);
    }
    if instance.is_replacement_requested() {
        return;
    }
    if matches!(instance.action, Action::Replace) {
        let revision = instance.target.revision.clone();
        instance.add_label(keys::TO_REPLACE_LABEL, timestamp);
        instance.set_label(keys::REPLACED_BY_UPDATE_LABEL, Some(&revision));
    } else {
        instance.set_label(keys::TO_REPLACE_LABEL, None);
        instance.set_label(keys::REPLACED_BY_UPDATE_LABEL, None);
    }
}
