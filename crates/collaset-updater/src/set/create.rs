//! Creates the PVCs and the pod of each [`Instance`] (one replica of a CollaSet) that lacks them.
//!
//! The suffix of the new names is first stored in the instance's entry in the ResourceContext, so
//! that a create which is repeated after a crash makes no second object.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use drover_core::meta::MetaExt;
use drover_runtime::{FieldValidation, WRITES_PER_RECONCILE, Write, names};
use kube::ResourceExt;

use super::{
    inputs::{Desired, Inputs},
    instances::{Action, Instance, Instances},
    pvc_template, pvc_update,
    pvcs::pvc_volumes,
};
use crate::{
    api::keys,
    model::{
        failures::{is_name_taken, refusal},
        lifecycle::Lifecycle,
        pod::Pod,
        pod_template::RenderedTemplate,
        pvc::Pvc,
        restart::{RESTARTED_FOR_ANNOTATION, passed_restart_time},
        revision::{PvcTemplate, Variant},
    },
    reasons,
};

/// Gives each instance that needs a pod the action `Create`, and a suffix for the pod's name.
pub(super) fn prepare_missing_pods(instances: &mut Instances, desired: &Desired<'_>) {
    let inputs = desired.inputs;
    for instance in instances.iter_mut() {
        if let Some(pod) = &instance.pod {
            if !pod.is_terminating() {
                (instance.entry.is_new, instance.entry.suffix) = (false, None);
            }
            continue;
        }
        if instance.is_surplus || instance.entry.is_scaling_in || instance.has_action() {
            continue;
        }
        let is_suffix_used = inputs.observed.ids_with_used_suffix.contains(&instance.id);
        if instance.entry.suffix.is_none() || is_suffix_used {
            instance.entry.suffix = Some(new_suffix(inputs, instance));
        }
        let rendered = desired.renderer.render_target(&instance.entry.variant);
        instance.action = rendered.map_or_else(Action::Blocked, Action::Create);
    }
    wait_for_pvcs_in_use(instances, desired);
}

/// Two pods must never use one PVC. A terminating pod may still run, indefinitely if its node is
/// lost.
fn wait_for_pvcs_in_use(instances: &mut Instances, desired: &Desired<'_>) {
    let mut needed_by = HashMap::new();
    for instance in instances.iter() {
        if let Action::Create(rendered) = &instance.action {
            let templates = rendered.source.pvcs.iter();
            let pvcs = templates.filter_map(|template| existing_pvc(desired, instance, template));
            needed_by.extend(pvcs.map(|pvc| (pvc.name(), instance.id)));
        }
    }
    if needed_by.is_empty() {
        return;
    }
    let observed = desired.inputs.observed;
    let pods = observed.pods.iter().chain(&observed.ownerless_pods);
    for pod in pods.filter(|pod| !pod.view.is_finished()) {
        let state = if pod.is_terminating() {
            "terminating"
        } else {
            "ownerless"
        };
        for pvc in pvc_volumes(pod).map(|volume| &*volume.claim_name) {
            if let Some(instance) = needed_by.get(pvc).and_then(|id| instances.get_mut(*id)) {
                let mut message =
                    format!("the {state} pod {} still uses its PVC {pvc}", pod.name());
                if pod.view.is_scheduled() {
                    message += &format!(" on node {}", pod.view.spec.node_name);
                }
                instance.action = Action::wait(reasons::PVC_IN_USE, message);
            }
        }
    }
}

/// The PVC that the instance's next pod mounts for `template`, or `None` if the pod gets a new PVC.
pub(super) fn existing_pvc<'a>(
    desired: &Desired<'a>,
    instance: &Instance,
    template: &PvcTemplate,
) -> Option<&'a Pvc> {
    let (pvcs, history) = (&desired.inputs.pvcs, &desired.inputs.history);
    let is_updated = instance.entry.variant.revision == desired.updated;
    let candidates = pvcs.candidates(instance.id, template, history);
    candidates.into_iter().find(|pvc| {
        let may_be_replaced = is_updated && (pvcs.may_recreate || !pvc.has_been_bound());
        !(may_be_replaced && pvc_update::is_incompatible(desired, pvc, template))
    })
}

/// The suffix depends on resource versions, so it differs each time that an instance loses its pod.
fn new_suffix(inputs: &Inputs<'_>, instance: &Instance) -> Arc<str> {
    let context = inputs.observed.context.as_ref();
    let context_version = context.and_then(|context| context.resource_version());
    let (uid, set_version) = (inputs.set.uid_str(), inputs.set.resource_version());
    let seed = format!("{uid}/{set_version:?}/{context_version:?}");
    let last_suffix = instance.entry.suffix.as_deref().unwrap_or_default();
    names::suffix([&seed, &instance.id.to_string(), last_suffix]).into()
}

/// The creates for the instances whose entries are stored, in one group for each kind and
/// [`Variant`] (a revision of the set, with the revisions of its PodDecorations).
///
/// A failed create may change entries instead. An instance whose name is taken gets a new suffix,
/// and instances whose old revision is refused move to the updated revision.
pub(super) fn create_missing(instances: &mut Instances, desired: &Desired<'_>) -> Vec<Vec<Write>> {
    let context = desired.inputs.observed.context.as_ref();
    let mut by_variant = BTreeMap::<Variant, Vec<_>>::new();
    for instance in instances.iter_mut() {
        if matches!(instance.action, Action::Create(_))
            && context.and_then(|context| context.get(instance.id)) == Some(&instance.entry)
        {
            let variant = instance.entry.variant.clone();
            by_variant.entry(variant).or_default().push(instance);
        }
    }
    by_variant
        .into_iter()
        .flat_map(|(variant, instances)| create_for_variant(desired, &variant, instances))
        .collect()
}

/// Returns the writes for PVCs, and those for pods.
fn create_for_variant(
    desired: &Desired<'_>,
    variant: &Variant,
    mut instances: Vec<&mut Instance>,
) -> [Vec<Write>; 2] {
    let (inputs, failures) = (desired.inputs, desired.inputs.failures);
    let (mut pvcs, mut pods, mut is_refused) = (Vec::new(), Vec::new(), false);
    for instance in instances.iter_mut().take(WRITES_PER_RECONCILE) {
        let Action::Create(rendered) = &instance.action else {
            continue;
        };
        let (writes, group, uses_suffix) = match pvc_names(desired, instance, rendered) {
            Ok(names) => {
                let pod = create_pod(inputs, instance, rendered, &names);
                (vec![pod], &mut pods, !inputs.set.has_sequence_names())
            }
            Err(writes) => (writes, &mut pvcs, true),
        };
        // With the variant as the tag, the refusal of one variant delays no other.
        let writes = Vec::from_iter(writes.into_iter().map(|write| write.tagged(variant)));
        is_refused |= writes
            .iter()
            .any(|write| refusal(write, failures).is_some());
        if uses_suffix && writes.iter().any(|write| is_name_taken(write, failures)) {
            instance.entry.suffix = Some(new_suffix(inputs, instance));
        } else {
            group.extend(writes);
        }
    }
    // A corrected template must also reach the instances whose revision has never worked.
    if is_refused && desired.may_start_updates {
        for instance in instances
            .into_iter()
            .filter(|it| may_skip_revision(it) && (!desired.is_in_step || it.is_in_rollout))
        {
            instance.entry.variant = variant.with_revision(&desired.updated);
        }
    }
    [pvcs, pods]
}

fn may_skip_revision(instance: &Instance) -> bool {
    let entry = &instance.entry;
    (entry.is_new || entry.is_recreating || instance.is_in_rollout)
        && entry.origin.is_none()
        && !entry.is_surge
        && !instance.keeps_revision
}

/// The names of the PVCs for the instance's pod, or else the writes that create or adopt the PVCs.
fn pvc_names<'a>(
    desired: &Desired<'a>,
    instance: &Instance,
    rendered: &RenderedTemplate,
) -> Result<Vec<&'a str>, Vec<Write>> {
    let (set, pvcs) = (desired.inputs.set, &desired.inputs.pvcs);
    let pod_suffix = instance.entry.suffix.as_deref().unwrap_or_default();
    let (mut names, mut writes) = (Vec::new(), Vec::new());
    for template in &rendered.source.pvcs {
        match existing_pvc(desired, instance, template) {
            Some(pvc) if pvcs.is_owned(pvc) => names.push(pvc.name()),
            Some(pvc) => writes.push(pvcs.adopt(pvc, Some(instance.id))),
            None => {
                let suffix = names::suffix([pod_suffix, &template.hash]);
                let name = names::join(&format!("{}-{}", set.name(), template.name), &suffix);
                let pvc = pvc_template::render(set, &desired.spec, template, instance.id);
                let create = Write::create::<Pvc>(&name, pvc);
                writes.push(create.with_field_validation(FieldValidation::Warn));
            }
        }
    }
    if writes.is_empty() {
        Ok(names)
    } else {
        Err(writes)
    }
}

fn create_pod(
    inputs: &Inputs<'_>,
    instance: &Instance,
    rendered: &RenderedTemplate,
    pvc_names: &[&str],
) -> Write {
    let (set, entry) = (inputs.set, &instance.entry);
    let name = match &entry.suffix {
        Some(suffix) if !set.has_sequence_names() => names::join(set.name(), suffix),
        _ => format!("{}-{}", set.name(), instance.id),
    };
    let (creation_label, timestamp) = (Lifecycle::creation_label(entry.is_new), inputs.timestamp());
    let mut labels = vec![(&*creation_label, &*timestamp)];
    if let Some(replaced) = &instance.replaced_pod_name {
        labels.push((keys::PAIR_ORIGIN_NAME_LABEL, replaced));
    }
    let mut pod = rendered.pod(set, instance.id, &labels, pvc_names);
    if let Some(time) = passed_restart_time(set, inputs.now) {
        pod["metadata"]["annotations"][RESTARTED_FOR_ANNOTATION] = time.to_string().into();
    }
    // Unknown fields give only a warning, because the set must be able to replace lost pods from a
    // revision that was stored without strict validation.
    Write::create::<Pod>(&name, pod).with_field_validation(FieldValidation::Warn)
}
