//! Adds instances until there are `replicas`, and chooses the instances to scale in.

use std::{
    cmp::Ordering,
    collections::{BTreeSet, HashSet},
};

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, Criterion},
};

use super::{
    inputs::Desired,
    instances::{Action, Instance, Instances},
    targets,
};
use crate::{
    api::{CollaSet, keys},
    model::{drain_delay::Purpose, lifecycle::SCALE_IN, revision::Variant},
    reasons,
};

/// This is stored in place of a UID if `podToDelete` named a pod that did not exist.
const NO_UID: &str = "-";

pub(super) fn scale(instances: &mut Instances, desired: &Desired<'_>) {
    let (inputs, set) = (desired.inputs, desired.inputs.set);
    let listed = if desired.spec.has_valid_lists {
        listed_for_deletion(instances, set)
    } else {
        HashSet::new()
    };
    if !set.spec.paused {
        scale_out(instances, desired);
    }
    let surplus = surplus(instances, desired, &listed);
    let timestamp = inputs.timestamp();
    for (id, instance) in instances
        .by_id
        .iter_mut()
        .filter(|(_, instance)| !instance.is_scaled_in())
    {
        instance.is_surplus = surplus.contains(id);
        instance.entry.is_scaling_in = false;
        if matches!(instance.action, Action::Exclude | Action::Adopt) {
            continue;
        }
        if instance.is_surplus {
            scale_in(instance, desired);
        } else if listed.contains(id) {
            instance.add_label(keys::TO_DELETE, &timestamp);
        }
    }
}

fn scale_in(instance: &mut Instance, desired: &Desired<'_>) {
    let inputs = desired.inputs;
    let has_begun = instance.operation() == Some(SCALE_IN);
    if let Some(cause) = &instance.exclusion_blocker {
        instance.action = Action::Wait(cause.clone());
    } else if inputs.set.spec.paused && !has_begun {
        instance.action = Action::Wait(Cause::new(reasons::PAUSED, "it is to be scaled in"));
    } else if !desired.spec.may_scale_in {
        instance.action = Action::Wait(Cause::new(
            reasons::SCALING,
            "it is to be scaled in once the spec is valid",
        ));
    } else {
        instance.action = Action::ScaleIn;
        instance.entry.is_scaling_in = instance.active_pod().is_none_or(|pod| {
            let delay_end = inputs
                .operations
                .delay_end(pod, &pod.lifecycle, Purpose::ScaleIn);
            has_begun && delay_end.is_some_and(|end| end <= inputs.now)
        });
    }
}

fn scale_out(instances: &mut Instances, desired: &Desired<'_>) {
    let (set, spec) = (desired.inputs.set, &desired.spec);
    // A scaled-in instance whose pod still exists counts too, so that no sequence name is skipped.
    let present = instances
        .by_id
        .values()
        .filter(|instance| {
            instance.is_replica() || (instance.is_scaled_in() && instance.pod.is_some())
        })
        .count();
    let missing = spec.replicas.saturating_sub(present);
    if missing == 0 {
        return;
    }
    instances.scaled_out = missing;
    // Creating a pod on the updated revision is cheaper than updating an existing pod.
    let already_updated = instances
        .by_id
        .values()
        .filter(|instance| {
            instance.is_replica() && instance.entry.variant.revision == desired.updated
        })
        .count();
    let is_by_label = set.spec.update_strategy.rolling_update.by_label.is_some();
    let to_update = if is_by_label
        || instances.is_rollout_stuck
        || targets::would_lose_data(instances, desired)
    {
        0
    } else {
        spec.replicas
            .saturating_sub(spec.partition + already_updated)
    };
    // Ids with retained PVCs are reused first. With sequence names, the lowest id always comes
    // next.
    let ids_with_pvcs = desired.inputs.pvcs.ids().into_iter();
    let mut preferred: BTreeSet<_> = ids_with_pvcs
        .filter(|id| !set.has_sequence_names() && instances.is_free(*id))
        .collect();
    for remaining in (0..missing).rev() {
        let revision = if remaining < to_update {
            &desired.updated
        } else {
            &desired.current
        };
        let preferred = preferred.pop_first();
        instances.allocate(Variant::new(revision.clone(), []), |id| {
            preferred.is_none_or(|preferred| preferred == id)
        });
    }
}

/// The ids of the instances that exceed `replicas`, and of their replacements.
fn surplus(instances: &Instances, desired: &Desired<'_>, listed: &HashSet<i64>) -> HashSet<i64> {
    // A pod that is being adopted becomes a candidate once it has its id.
    let mut candidates: Vec<_> = instances
        .by_id
        .iter()
        .filter(|(_, instance)| instance.is_replica() && !matches!(instance.action, Action::Adopt))
        .collect();
    let surplus = candidates.len().saturating_sub(desired.spec.replicas);
    if surplus > 0 {
        let ids_with_pvcs = desired.inputs.pvcs.ids();
        candidates.sort_by(|a, b| {
            deletion_order(
                *a,
                *b,
                instances,
                desired.inputs.set,
                listed,
                &ids_with_pvcs,
            )
        });
    }
    candidates[..surplus]
        .iter()
        .flat_map(|(id, instance)| [Some(**id), instance.entry.replacement])
        .flatten()
        .collect()
}

/// The ids of the instances whose pods `podToDelete` refers to.
fn listed_for_deletion(instances: &mut Instances, set: &CollaSet) -> HashSet<i64> {
    let names: HashSet<_> = set
        .spec
        .scale_strategy
        .pod_to_delete
        .iter()
        .map(String::as_str)
        .collect();
    let mut ids = HashSet::new();
    for (id, instance) in &mut instances.by_id {
        let pod = instance.active_pod().cloned();
        let sequence_name =
            (!names.is_empty() && set.has_sequence_names()).then(|| format!("{}-{id}", set.name()));
        let is_listed = pod
            .iter()
            .map(|pod| pod.name())
            .chain(sequence_name.as_deref())
            .any(|name| names.contains(name));
        // Every pod of the instance has the sequence name, and the request is only for the first
        // one.
        let first = || pod.as_ref().map_or(NO_UID, |pod| pod.uid_str()).into();
        let uid = &mut instance.entry.uid_to_delete;
        *uid = (is_listed && sequence_name.is_some()).then(|| uid.take().unwrap_or_else(first));
        if is_listed && pod.is_some_and(|pod| uid.as_deref().is_none_or(|uid| uid == pod.uid_str()))
        {
            ids.insert(*id);
        }
    }
    ids
}

/// The lesser instance is scaled in first.
fn deletion_order(
    a: (&i64, &Instance),
    b: (&i64, &Instance),
    instances: &Instances,
    set: &CollaSet,
    listed: &HashSet<i64>,
    ids_with_pvcs: &HashSet<i64>,
) -> Ordering {
    // As in a StatefulSet, the highest id is removed, whatever state the pods are in. The same ids,
    // and so the same PVCs, then come back when the set grows or is created again.
    let goes_by_ordinal = set.has_sequence_names() || !set.spec.volume_claim_templates.is_empty();
    let priority = |(id, instance): (&i64, &Instance)| {
        // A replacement counts under its origin, so a request for either pod applies to both.
        let new = instance
            .entry
            .replacement
            .and_then(|new| instances.by_id.get_key_value(&new));
        let pair = || [(id, instance)].into_iter().chain(new);
        [
            pair().any(|(id, _)| listed.contains(id)),
            instance.entry.is_scaling_in,
            pair().any(|(_, instance)| {
                matches!(instance.action, Action::Exclude) || instance.exclusion_blocker.is_some()
            }),
            !set.has_sequence_names()
                && instance.active_pod().is_none()
                && !ids_with_pvcs.contains(id),
            instance.operation() == Some(SCALE_IN),
            !goes_by_ordinal
                && (instance.active_pod().is_none() || instance.is_marked_for_deletion()),
        ]
    };
    priority(b)
        .cmp(&priority(a))
        .then_with(|| match (a.1.active_pod(), b.1.active_pod()) {
            (Some(a), Some(b)) if !goes_by_ordinal => pod::compare(
                &[
                    Criterion::NotReady,
                    Criterion::RecentlyReady,
                    Criterion::Newer,
                ],
                &a.view,
                &b.view,
            ),
            _ => b.0.cmp(a.0),
        })
}
