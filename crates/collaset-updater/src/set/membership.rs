//! Adopts pods into a set and excludes pods from it, while they keep running.

use std::{collections::HashSet, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt, pod::PvcVolume};
use drover_runtime::Write;
use kube::{ResourceExt, core::SelectorExt};
use serde_json::{Value, json};

use super::{
    inputs::{Desired, Inputs},
    instances::{Action, Instance, Instances, Unassigned},
    render::owners,
};
use crate::{
    api::{CollaSet, keys},
    model::pod::Pod,
    reasons,
};

/// Follows `podToExclude` and `podToInclude`, and gives an id to each pod that lacks one.
pub(super) fn sync_membership(instances: &mut Instances, desired: &Desired<'_>) {
    let inputs = desired.inputs;
    let without_id = instances
        .unassigned
        .extract_if(.., |(pod, why)| *why == Unassigned::NoId && pod.is_active());
    let mut joining: Vec<_> = without_id.map(|(pod, _)| pod).collect();
    if !inputs.set.spec.paused && desired.spec.has_valid_lists {
        exclude(instances, inputs);
        joining.extend(pods_to_include(desired, &mut instances.warnings));
    }
    if joining.is_empty() {
        return;
    }
    // A new id is stored before the pod is labelled, so the next round finds it among these ids.
    let ids_with_pvcs = inputs.pvcs.ids_except_mounted_by(&joining);
    let is_vacant = |(id, instance): &(&i64, &Instance)| {
        instance.is_replica()
            && instance.pod.is_none()
            && !instance.is_in_replacement()
            && !ids_with_pvcs.contains(id)
    };
    let mut vacant: Vec<_> = instances
        .by_id
        .iter()
        .filter(is_vacant)
        .map(|(id, _)| *id)
        .rev()
        .collect();
    for pod in joining {
        let id = vacant.pop().unwrap_or_else(|| {
            instances
                .allocate(pod.variant.clone(), |id| !ids_with_pvcs.contains(&id))
                .0
        });
        if let Some(instance) = instances.by_id.get_mut(&id) {
            instance.entry.variant = pod.variant.clone();
            instance.pod = Some(pod);
            instance.action = Action::Adopt;
        }
    }
}

fn exclude(instances: &mut Instances, inputs: &Inputs<'_>) {
    let scale = &inputs.set.spec.scale_strategy;
    let listed: HashSet<_> = scale.pod_to_exclude.iter().map(String::as_str).collect();
    for instance in instances.by_id.values_mut() {
        let Some(pod) = instance.active_pod().cloned() else {
            continue;
        };
        if matches!(instance.action, Action::Adopt)
            || !(pod.has_label(keys::TO_EXCLUDE) || listed.contains(pod.name()))
        {
            continue;
        }
        let error = exclusion_error(&pod, inputs);
        instances.warnings.extend(error.clone());
        if instance.is_marked_for_deletion()
            || scale.pod_to_delete.iter().any(|name| name == pod.name())
        {
            continue;
        }
        instance.exclusion_blocker = error.or_else(|| {
            instance
                .is_in_replacement()
                .then(|| cannot_exclude(&pod, "it is part of a replacement"))
        });
        if instance.exclusion_blocker.is_none() {
            instance.action = Action::Exclude;
        }
    }
}

fn exclusion_error(pod: &Pod, inputs: &Inputs<'_>) -> Option<Cause> {
    if inputs
        .set
        .spec
        .scale_strategy
        .pod_to_include
        .iter()
        .any(|name| name == pod.name())
    {
        return Some(Cause::new(
            reasons::DUP_EX_INCLUDED_TARGET,
            format!(
                "pod {} is both labelled to-exclude and in podToInclude",
                pod.name()
            ),
        ));
    }
    if inputs.set.has_sequence_names() {
        return Some(cannot_exclude(pod, "its successor needs its name"));
    }
    let can_release = |volume: &PvcVolume| {
        inputs.pvcs.get(&volume.claim_name).is_some_and(|pvc| {
            inputs.pvcs.is_owned(pvc)
                || (pvc.owner_uid().is_none() && pvc.label(keys::ORPHANED).is_some())
        })
    };
    let foreign = pod
        .view
        .spec
        .claims
        .iter()
        .find(|volume| !can_release(volume))?;
    Some(cannot_exclude(
        pod,
        &format!("its PVC {} is not the set's", foreign.claim_name),
    ))
}

fn cannot_exclude(pod: &Pod, why: &str) -> Cause {
    Cause::new(
        reasons::EXCLUDE_NOT_ALLOWED,
        format!("pod {} cannot be excluded: {why}", pod.name()),
    )
}

/// The pods in `podToInclude` that can join the set and are not members yet.
fn pods_to_include(desired: &Desired<'_>, warnings: &mut Vec<Cause>) -> Vec<Arc<Pod>> {
    let inputs = desired.inputs;
    let adoptable: HashSet<_> = inputs
        .adoptable_pods
        .iter()
        .map(|pod| pod.uid_str())
        .collect();
    let (mut pods, mut seen) = (Vec::new(), HashSet::new());
    for name in &inputs.set.spec.scale_strategy.pod_to_include {
        let pod = inputs.observed.pods_to_include.get(name);
        let is_member = pod
            .and_then(|pod| pod.controller())
            .is_some_and(|owner| owner.uid == inputs.set.uid_str());
        if !seen.insert(name) || is_member {
            continue;
        }
        let error = match pod {
            Some(pod) => inclusion_error(pod, desired),
            None => Some(format!("there is none with the label {}", keys::CONTROL)),
        };
        match error {
            Some(why) => warnings.push(Cause::new(
                reasons::INCLUDE_NOT_ALLOWED,
                format!("pod {name:?} cannot be included: {why}"),
            )),
            None => pods.extend(
                pod.filter(|pod| !adoptable.contains(pod.uid_str()))
                    .cloned(),
            ),
        }
    }
    pods
}

fn inclusion_error(pod: &Pod, desired: &Desired<'_>) -> Option<String> {
    let selector = &desired.spec.selector;
    if !pod.is_active() {
        return Some("it is finished or terminating".into());
    }
    if pod.controller().is_some() {
        return Some("it has another controller".into());
    }
    if !selector.matches(pod.labels()) {
        return Some("spec.selector does not match it".into());
    }
    let can_adopt = |volume: &PvcVolume| {
        desired
            .inputs
            .pvcs
            .get(&volume.claim_name)
            .is_some_and(|pvc| selector.matches(pvc.labels()))
    };
    let foreign = pod
        .view
        .spec
        .claims
        .iter()
        .find(|volume| !can_adopt(volume))?;
    Some(format!(
        "its PVC {} has another owner, or lacks the set's labels",
        foreign.claim_name
    ))
}

/// Adopts `pod` as instance `id`. A later round adopts its PVCs.
pub(super) fn adopt(pod: &Pod, set: &CollaSet, id: i64) -> Write {
    let labels = json!({keys::INSTANCE_ID: id.to_string(), keys::ORPHANED: null});
    ownership_patch(pod, set, true, labels)
        .if_alive(set)
        .with_event(
            reasons::INCLUDE_TARGET,
            format!("Adopted pod {} as instance {id}", pod.name()),
        )
}

/// The next writes of an exclusion. The PVCs are released first, because the next pod of the
/// instance would otherwise mount them.
pub(super) fn exclusion(pod: &Pod, inputs: &Inputs<'_>) -> Vec<Write> {
    let mut writes: Vec<_> = inputs.pvcs.exclusions(pod).collect();
    if writes.is_empty() {
        let labels = json!({keys::ORPHANED: "true", keys::TO_EXCLUDE: null});
        writes.push(ownership_patch(pod, inputs.set, false, labels).with_event(
            reasons::EXCLUDE_TARGET,
            format!("Excluded pod {}", pod.name()),
        ));
    }
    writes
}

pub(super) fn release(pod: &Pod, set: &CollaSet) -> Write {
    ownership_patch(pod, set, false, json!({}))
}

fn ownership_patch(pod: &Pod, set: &CollaSet, is_owned: bool, labels: Value) -> Write {
    let metadata = json!({"ownerReferences": owners(pod, set, is_owned), "labels": labels});
    Write::patch(pod, json!({"metadata": metadata})).tagged("owner")
}
