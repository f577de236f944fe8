//! Adds instances to a CollaSet until it has `replicas`, and chooses the instances to scale in. An
//! [`Instance`] is one replica, with an id that outlives its pods.
//!
//! A set "has sequence names" if it names its pods `<set>-<id>`, as a StatefulSet does.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashSet},
};

use drover_core::{
    meta::MetaExt,
    pod::{self, Criterion},
};

use super::{
    inputs::Desired,
    instances::{Action, Instance, Instances},
    rollout::Direction,
    targets,
};
use crate::{
    api::{CollaSet, keys},
    model::{drain_delay::DrainPurpose, lifecycle::SCALE_IN, revision::Variant},
    reasons,
};

/// This value is stored in place of a UID if `podToDelete` named a pod that did not exist.
const NO_UID: &str = "-";

/// Among pods of equal priority, these criteria choose the pod that is scaled in first.
const POD_ORDER: [Criterion; 3] = [
    Criterion::NotReady,
    Criterion::RecentlyReady,
    Criterion::Newer,
];

pub(super) fn scale(instances: &mut Instances, desired: &Desired<'_>) {
    let (inputs, set) = (desired.inputs, desired.inputs.set);
    let listed = if desired.spec.has_valid_pod_lists {
        listed_for_deletion(instances, set)
    } else {
        HashSet::new()
    };
    if !set.spec.paused {
        scale_out(instances, desired);
    }
    let surplus = surplus(instances, desired, &listed);
    let timestamp = inputs.timestamp();
    for instance in instances
        .iter_mut()
        .filter(|instance| !instance.is_scaled_in())
    {
        instance.is_surplus = surplus.contains(&instance.id);
        instance.entry.is_scaling_in = false;
        if matches!(instance.action, Action::Exclude | Action::Adopt) {
            continue;
        }
        if instance.is_surplus {
            scale_in(instance, desired);
        } else if listed.contains(&instance.id) {
            instance.add_label(keys::TO_DELETE_LABEL, &timestamp);
        }
    }
}

pub(super) fn scale_in(instance: &mut Instance, desired: &Desired<'_>) {
    let (inputs, operations) = (desired.inputs, &desired.inputs.operations);
    let has_begun = instance.operation() == Some(SCALE_IN);
    if let Some(cause) = &instance.exclusion_blocker {
        instance.action = Action::Wait(cause.clone());
    } else if inputs.set.spec.paused && !has_begun {
        instance.action = Action::wait(reasons::PAUSED, "it is to be scaled in");
    } else if !desired.spec.may_scale_in {
        let why = "it is to be scaled in once the spec is valid";
        instance.action = Action::wait(reasons::SCALING, why);
    } else {
        instance.action = Action::ScaleIn;
        instance.entry.is_scaling_in = instance.active_pod().is_none_or(|pod| {
            let delay_end = operations.delay_end(pod, &pod.lifecycle, DrainPurpose::ScaleIn);
            has_begun && delay_end.is_some_and(|end| end <= inputs.now)
        });
    }
}

fn scale_out(instances: &mut Instances, desired: &Desired<'_>) {
    let (set, spec) = (desired.inputs.set, &desired.spec);
    // A scaled-in instance whose pod still exists counts too, so that no sequence name is skipped.
    let counts = |instance: &&Instance| {
        instance.is_replica() || (instance.is_scaled_in() && instance.pod.is_some())
    };
    let existing = instances.iter().filter(counts).count();
    let mut missing = spec.replicas.saturating_sub(existing);
    // A surge instance becomes a replica, because its pod runs already and it has the next id.
    let is_spare =
        |instance: &&mut Instance| instance.entry.is_surge && !instance.entry.is_scaling_in;
    for instance in instances.iter_mut().filter(is_spare).take(missing) {
        instance.entry.is_surge = false;
        missing -= 1;
    }
    if missing == 0 {
        return;
    }
    instances.scaled_out = missing;
    // Creating a pod on the updated revision is cheaper than updating an existing pod.
    let mut to_update = 0;
    if !spec.update.is_by_label
        && !instances.is_rollout_stuck
        && !matches!(desired.direction, Direction::Stopped)
        && !targets::would_lose_data(instances, desired)
    {
        let is_updated = |instance: &&Instance| instance.entry.variant.revision == desired.updated;
        let updated = instances.replicas().filter(is_updated).count();
        to_update = spec
            .replicas
            .saturating_sub(desired.partition)
            .saturating_sub(updated);
    }
    // Ids with retained PVCs are reused first. With sequence names, the lowest id always comes
    // next.
    let mut reusable = BTreeSet::from_iter(desired.inputs.pvcs.ids());
    reusable.retain(|id| !set.has_sequence_names() && instances.is_free(*id));
    for remaining in (0..missing).rev() {
        let revision = if remaining < to_update {
            &desired.updated
        } else {
            &desired.current
        };
        let (variant, reused) = (Variant::new(revision.clone(), []), reusable.pop_first());
        instances.allocate(&variant, |id| reused.is_none_or(|reused| reused == id));
    }
}

/// The ids of the instances that exceed `replicas`, and of the instances that are replacing those.
/// `listed` has the ids that `podToDelete` refers to.
fn surplus(instances: &Instances, desired: &Desired<'_>, listed: &HashSet<i64>) -> HashSet<i64> {
    let mut candidates = Vec::from_iter(instances.replicas());
    // A pod that is being adopted becomes a candidate once it has its id.
    candidates.retain(|instance| !matches!(instance.action, Action::Adopt));
    let count = candidates.len().saturating_sub(desired.spec.replicas);
    if count == 0 {
        return HashSet::new();
    }
    let (set, ids_with_pvcs) = (desired.inputs.set, desired.inputs.pvcs.ids());
    // As in a StatefulSet, the highest id is removed, whatever state the pods are in. The same ids,
    // and so the same PVCs, then come back when the set grows or is created again.
    let is_by_ordinal = set.has_sequence_names() || !set.spec.volume_claim_templates.is_empty();
    // The criteria are in order of importance. An instance that meets one is scaled in before an
    // instance that does not.
    let priority = |instance: &Instance| {
        // An instance and its replacement count as one, so a request for either applies to both.
        let replacement = instances.replacement_of(instance);
        let both = || [instance].into_iter().chain(replacement);
        let lacks_pod = instance.active_pod().is_none();
        [
            both().any(|instance| listed.contains(&instance.id)),
            instance.entry.is_scaling_in,
            both().any(|instance| {
                matches!(instance.action, Action::Exclude) || instance.exclusion_blocker.is_some()
            }),
            // An instance that is between the two pods of an update has been chosen to stay.
            !set.has_sequence_names()
                && lacks_pod
                && !instance.entry.is_recreating
                && !ids_with_pvcs.contains(&instance.id),
            instance.operation() == Some(SCALE_IN),
            !is_by_ordinal && (lacks_pod || instance.is_marked_for_deletion()),
        ]
    };
    let break_tie = |a: &Instance, b: &Instance| match (a.active_pod(), b.active_pod()) {
        (Some(a), Some(b)) if !is_by_ordinal => pod::compare(&POD_ORDER, &a.view, &b.view),
        _ => b.id.cmp(&a.id),
    };
    candidates.sort_by(|a, b| priority(b).cmp(&priority(a)).then_with(|| break_tie(a, b)));
    if !is_by_ordinal && !desired.updated_is_current && desired.partition > 0 {
        let keeping_share = keeping_share(&candidates, count, desired);
        let is_unready = |it: &Instance| it.active_pod().is_none_or(|pod| !pod.view.is_ready());
        candidates.sort_by_key(|it| {
            Reverse((priority(it), is_unready(it), keeping_share.contains(&it.id)))
        });
    }
    let ids = |instance: &&Instance| [Some(instance.id), instance.entry.replacement];
    candidates[..count].iter().flat_map(ids).flatten().collect()
}

/// The ids of the first `count` of the `candidates` without which the rollout has as many updated pods as its
/// partition asks for. The updated pods are the newest, and would otherwise all be removed first.
fn keeping_share(candidates: &[&Instance], count: usize, desired: &Desired<'_>) -> HashSet<i64> {
    let is_updated = |instance: &&&Instance| instance.variant().revision == desired.updated;
    let (updated, old): (Vec<&&Instance>, Vec<_>) = candidates.iter().partition(is_updated);
    let wanted = desired.spec.replicas.saturating_sub(desired.partition);
    let excess = updated.len().saturating_sub(wanted);
    let removed = updated.into_iter().take(excess).chain(old).take(count);
    removed.map(|instance| instance.id).collect()
}

/// The ids of the instances whose pods `podToDelete` refers to.
fn listed_for_deletion(instances: &mut Instances, set: &CollaSet) -> HashSet<i64> {
    let names = &set.spec.scale_strategy.pod_to_delete;
    let names: HashSet<_> = names.iter().map(String::as_str).collect();
    let uses_sequence_names = !names.is_empty() && set.has_sequence_names();
    let mut ids = HashSet::new();
    for instance in instances.iter_mut() {
        let (id, pod) = (instance.id, instance.active_pod().cloned());
        let is_listed = pod.as_ref().is_some_and(|pod| names.contains(pod.name()))
            || (uses_sequence_names && names.contains(&*format!("{}-{id}", set.name())));
        // All pods of the instance have the same sequence name, but the request is only for the pod
        // that existed when it was made. So the UID of that pod is stored.
        let uid = &mut instance.entry.uid_to_delete;
        if is_listed && uses_sequence_names {
            uid.get_or_insert_with(|| pod.as_ref().map_or(NO_UID, |pod| pod.uid_str()).into());
        } else {
            *uid = None;
        }
        if is_listed && pod.is_some_and(|pod| uid.as_deref().is_none_or(|uid| uid == pod.uid_str()))
        {
            ids.insert(id);
        }
    }
    ids
}
