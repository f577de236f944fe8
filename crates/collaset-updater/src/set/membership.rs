//! Adopts running pods into a CollaSet, and excludes pods from it without deleting them.
//!
//! An adopted pod becomes the pod of an [`Instance`], which is one replica with an id and PVCs.

use std::{collections::HashSet, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{Write, drain};
use kube::{ResourceExt, core::SelectorExt};
use serde_json::json;

use super::{
    inputs::{Desired, Inputs},
    instances::{Action, Instance, Instances, Unassigned},
    ownership,
    pvcs::pvc_volumes,
};
use crate::{
    api::{CollaSet, keys},
    model::{pod::Pod, pvc::Pvc},
    reasons,
};

/// Follows `podToExclude` and `podToInclude`, and gives an id to each pod that lacks one.
pub(super) fn sync_membership(instances: &mut Instances, desired: &Desired<'_>) {
    let inputs = desired.inputs;
    let without_id = instances
        .unassigned
        .extract_if(.., |(pod, why)| *why == Unassigned::NoId && pod.is_active());
    let mut joining: Vec<_> = without_id.map(|(pod, _)| pod).collect();
    if !inputs.set.spec.paused && desired.spec.has_valid_pod_lists {
        exclude(instances, inputs);
        joining.extend(pods_to_include(desired, &mut instances.warnings));
    }
    if joining.is_empty() {
        return;
    }
    let ids_with_pvcs = inputs.pvcs.ids_except_mounted_by(&joining);
    // A new id is stored before the pod gets it as a label. The next decision therefore finds an
    // instance without a pod, and assigns the pod to that instance.
    let is_vacant = |instance: &&Instance| {
        instance.pod.is_none()
            && !instance.is_in_replacement()
            && !ids_with_pvcs.contains(&instance.id)
    };
    let vacant = instances.replicas().filter(is_vacant);
    let mut vacant_ids = Vec::from_iter(vacant.map(|instance| instance.id)).into_iter();
    for pod in joining {
        let instance = match vacant_ids.next().and_then(|id| instances.get_mut(id)) {
            Some(instance) => instance,
            None => instances.allocate(&pod.variant, |id| !ids_with_pvcs.contains(&id)),
        };
        instance.entry.variant = pod.variant.clone();
        instance.pod = Some(pod);
        instance.action = Action::Adopt;
    }
}

fn exclude(instances: &mut Instances, inputs: &Inputs<'_>) {
    let scale = &inputs.set.spec.scale_strategy;
    let listed: HashSet<_> = scale.pod_to_exclude.iter().map(String::as_str).collect();
    for instance in instances.by_id.values_mut() {
        let Some(pod) = instance.active_pod() else {
            continue;
        };
        let is_requested = pod.has_label(keys::TO_EXCLUDE_LABEL) || listed.contains(pod.name());
        if !is_requested || matches!(instance.action, Action::Adopt) {
            continue;
        }
        let error = exclusion_error(pod, inputs);
        instances.warnings.extend(error.clone());
        let is_listed_for_deletion = scale.pod_to_delete.iter().any(|name| name == pod.name());
        if is_listed_for_deletion || instance.is_marked_for_deletion() {
            continue;
        }
        if error.is_some() {
            instance.exclusion_blocker = error;
        } else if instance.is_in_replacement() {
            instance.exclusion_blocker = Some(cannot_exclude(pod, "it is part of a replacement"));
        } else {
            instance.action = Action::Exclude;
        }
    }
}

fn exclusion_error(pod: &Pod, inputs: &Inputs<'_>) -> Option<Cause> {
    let (name, scale) = (pod.name(), &inputs.set.spec.scale_strategy);
    if scale.pod_to_include.iter().any(|listed| listed == name) {
        let message = format!("pod {name} is both labelled to-exclude and in podToInclude");
        return Some(Cause::new(reasons::DUP_EX_INCLUDED_TARGET, message));
    }
    if inputs.set.has_sequence_names() {
        return Some(cannot_exclude(
            pod,
            "with PersistentSequence names, the set needs this name for the next pod",
        ));
    }
    let is_released =
        |pvc: &Pvc| pvc.owner_uid().is_none() && pvc.label(keys::ORPHANED_LABEL).is_some();
    let is_allowed = |pvc: &Pvc| inputs.pvcs.is_owned(pvc) || is_released(pvc);
    let pvc = pvc_names(pod).find(|name| !inputs.pvcs.get(name).is_some_and(is_allowed))?;
    let why = format!("its PVC {pvc} is not the set's");
    Some(cannot_exclude(pod, &why))
}

fn pvc_names(pod: &Pod) -> impl Iterator<Item = &str> {
    pvc_volumes(pod).map(|volume| &*volume.claim_name)
}

fn cannot_exclude(pod: &Pod, why: &str) -> Cause {
    let message = format!("pod {} cannot be excluded: {why}", pod.name());
    Cause::new(reasons::EXCLUDE_NOT_ALLOWED, message)
}

/// The pods in `podToInclude` that can join the set and are not members yet.
fn pods_to_include(desired: &Desired<'_>, warnings: &mut Vec<Cause>) -> Vec<Arc<Pod>> {
    let inputs = desired.inputs;
    let adoptable: HashSet<_> = inputs.adoptable_pods.iter().map(|pod| pod.name()).collect();
    let (mut pods, mut seen) = (Vec::new(), HashSet::new());
    for name in &inputs.set.spec.scale_strategy.pod_to_include {
        let pod = inputs.observed.pods_to_include.get(name);
        let controller = pod.and_then(|pod| pod.controller());
        if !seen.insert(name) || controller.is_some_and(|owner| owner.uid == inputs.set.uid_str()) {
            continue;
        }
        let error = match pod {
            Some(pod) => inclusion_error(pod, desired),
            None => Some(format!(
                "the pod does not exist, or lacks the label {}",
                keys::CONTROL_LABEL
            )),
        };
        if let Some(why) = error {
            let message = format!("pod {name:?} cannot be included: {why}");
            warnings.push(Cause::new(reasons::INCLUDE_NOT_ALLOWED, message));
        } else if !adoptable.contains(name.as_str()) {
            pods.extend(pod.cloned());
        }
    }
    pods
}

fn inclusion_error(pod: &Pod, desired: &Desired<'_>) -> Option<String> {
    let (selector, pvcs) = (&desired.spec.selector, &desired.inputs.pvcs);
    if !pod.is_active() {
        return Some("it is finished or terminating".into());
    }
    if pod.controller().is_some() {
        return Some("it has another controller".into());
    }
    if !selector.matches(pod.labels()) {
        return Some("spec.selector does not match it".into());
    }
    pvc_names(pod).find_map(|name| match pvcs.get(name) {
        Some(pvc) if selector.matches(pvc.labels()) => None,
        Some(_) => Some(format!(
            "the labels of its PVC {name} do not match {selector}"
        )),
        None => Some(format!(
            "its PVC {name} has another owner, or lacks the labels {selector} and {}",
            keys::CONTROL_LABEL
        )),
    })
}

/// Adopts `pod` as instance `id`. A later decision adopts its PVCs.
pub(super) fn adopt(pod: &Pod, set: &CollaSet, id: i64) -> Write {
    let metadata =
        json!({"labels": {keys::INSTANCE_ID_LABEL: id.to_string(), keys::ORPHANED_LABEL: null}});
    let message = format!("Adopted pod {} as instance {id}", pod.name());
    ownership::add_reference(pod, set, metadata).with_event(reasons::INCLUDE_TARGET, message)
}

/// The next writes of an exclusion. The set gives up the PVCs first, because the next pod of the
/// instance would otherwise mount them.
pub(super) fn exclusion(pod: &Pod, inputs: &Inputs<'_>) -> Vec<Write> {
    let pvcs = &inputs.pvcs;
    let owned = pvcs.mounted_by(pod).filter(|(_, pvc)| pvcs.is_owned(pvc));
    let mut writes: Vec<_> = owned.map(|(_, pvc)| pvcs.release(pvc)).collect();
    if writes.is_empty() {
        let metadata = json!({"labels": {keys::ORPHANED_LABEL: "true", keys::TO_EXCLUDE_LABEL: null, drain::LABEL: null}});
        let message = format!("Excluded pod {}", pod.name());
        let write = ownership::remove_reference(pod, inputs.set, metadata);
        writes.push(write.with_event(reasons::EXCLUDE_TARGET, message));
    }
    writes
}

/// Gives up the ownership of a pod that the set's selector no longer matches.
pub(super) fn release(pod: &Pod, set: &CollaSet) -> Write {
    ownership::remove_reference(pod, set, json!({"labels": {drain::LABEL: null}}))
}
