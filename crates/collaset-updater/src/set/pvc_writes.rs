//! Decides the writes to the existing PVCs of each [`Instance`], which is one replica of a
//! CollaSet.

use std::collections::{HashMap, HashSet};

use drover_core::meta::MetaExt;
use drover_runtime::Write;

use super::{
    inputs::{Desired, Inputs},
    instances::{Action, Instance, Instances},
    pvcs::{is_exact_match, pvc_volumes},
    writes::Writes,
};
use crate::{
    api::keys,
    model::{context::EntryChanges, failures::refusal, pod::instance_id, pvc::Pvc},
};

/// The number of the set's pods that mount each PVC, by the PVC's name.
type MountCounts<'a> = HashMap<&'a str, usize>;

/// An instance in `unstored` is skipped until the ResourceContext has stored its new state.
pub(super) fn add_instances(
    writes: &mut Writes,
    desired: &Desired<'_>,
    instances: &Instances,
    unstored: &EntryChanges,
) {
    let inputs = desired.inputs;
    let mut mounts = MountCounts::new();
    let pods = inputs.observed.pods.iter();
    for pod in pods.filter(|pod| !pod.is_terminating()) {
        for volume in pvc_volumes(pod) {
            *mounts.entry(&volume.claim_name).or_default() += 1;
        }
    }
    for instance in instances
        .iter()
        .filter(|instance| !unstored.contains_key(&instance.id))
    {
        if instance.is_scaled_in() {
            let deletions = inputs.pvcs.scale_in_deletions(instance.id);
            writes.pvcs.extend(deletions);
        } else if !matches!(instance.action, Action::Adopt | Action::Exclude) {
            sync_with_pod(&mut writes.pvcs, desired, instance, &mounts);
        }
        if let Action::PatchPvcs(patches) = &instance.action {
            for patch in patches {
                match (refusal(&patch.write, inputs.failures), &patch.fallback) {
                    (Some(_), Some(fallback)) => writes.pvcs.push(fallback.clone()),
                    _ => writes.pvc_updates.push(patch.write.clone()),
                }
            }
        }
    }
    writes.pvcs.extend(inputs.pvcs.ownership_patches());
    // A second patch of one PVC would conflict with the first.
    let mut planned = HashSet::new();
    for group in [&mut writes.pvcs, &mut writes.pvc_updates] {
        group.retain(|write| planned.insert(write.to_string()));
    }
}

/// Adopts the PVCs that the instance's pod mounts, and annotates or deletes its other PVCs.
fn sync_with_pod(
    writes: &mut Vec<Write>,
    desired: &Desired<'_>,
    instance: &Instance,
    mounts: &MountCounts<'_>,
) {
    let Inputs { pvcs, history, .. } = desired.inputs;
    let (id, Some(pod)) = (instance.id, instance.active_pod()) else {
        return;
    };
    // A pod that has joined through `podToInclude` has the revision of another set.
    let own_revision = history.get(&pod.variant.revision);
    let revision = match own_revision {
        None if desired.is_template_stored => Some(desired.updated_revision),
        own => own,
    };
    let Some(templates) = revision.and_then(|revision| revision.set_templates()) else {
        return;
    };
    for (volume, pvc) in pvcs.mounted_by(pod) {
        // A PVC that the pod template mounts by name belongs to no single instance.
        let was_excluded_with_pod =
            own_revision.is_none() && pvc.label(keys::ORPHANED_LABEL).is_some();
        let is_per_pod = mounts.get(pvc.name()) == Some(&1)
            && (was_excluded_with_pod || templates.has_pvc(&volume.name))
            && pvcs.is_from_template(pvc, &volume.name);
        let is_adopted = pvcs.is_owned(pvc) && instance_id(pvc) == Some(id);
        if is_per_pod && !is_adopted && !pvc.is_terminating() {
            writes.push(pvcs.adopt(pvc, Some(id)));
        }
    }
    writes.extend(pvcs.superseded_patches(id, pod));
    if pvcs.may_recreate && own_revision.is_some() && pod.variant == instance.target {
        let is_needed = |pvc: &Pvc| {
            mounts.contains_key(pvc.name())
                || templates.pvcs.iter().any(|template| {
                    pvcs.is_from_template(pvc, &template.name)
                        && is_exact_match(pvc, template, history)
                })
        };
        writes.extend(pvcs.deletions_except(id, is_needed));
    }
}
