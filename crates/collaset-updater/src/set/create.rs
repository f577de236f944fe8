//! Creates the PVCs and the pod of each instance that lacks them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{FieldValidation, WRITES_PER_RECONCILE, Write, names};
use kube::ResourceExt;

use super::{
    inputs::{Desired, Inputs},
    instances::{Action, Instance, Instances},
    pvc_template,
};
use crate::{
    api::keys,
    model::{
        context::Entry,
        failures::{is_name_taken, refusal},
        lifecycle::Lifecycle,
        pod::Pod,
        pod_template::RenderedTemplate,
        pvc::{Pvc, TemplateMatch},
        revision::{PvcTemplate, Variant},
    },
    reasons,
};

/// Gives each instance that needs a pod the action `Create`, and a suffix for the pod's name.
pub(super) fn prepare_missing_pods(instances: &mut Instances, desired: &Desired<'_>) {
    let inputs = desired.inputs;
    for (id, instance) in &mut instances.by_id {
        let entry = &mut instance.entry;
        if instance
            .pod
            .as_ref()
            .is_some_and(|pod| !pod.is_terminating())
        {
            (entry.is_new, entry.suffix) = (false, None);
        }
        if instance.pod.is_some()
            || instance.is_surplus
            || entry.is_scaling_in
            || !matches!(instance.action, Action::None)
        {
            continue;
        }
        if entry.suffix.is_none() || inputs.observed.ids_with_used_suffix.contains(id) {
            entry.suffix = Some(new_suffix(inputs, *id, entry));
        }
        instance.action = desired
            .renderer
            .target(&entry.variant)
            .map_or_else(Action::Blocked, Action::Create);
    }
    wait_for_pvcs_in_use(instances, desired);
}

/// Two pods must never use one PVC. A terminating pod may still run, indefinitely if its node is
/// lost.
fn wait_for_pvcs_in_use(instances: &mut Instances, desired: &Desired<'_>) {
    let mut needed_by = HashMap::new();
    for (id, instance) in &instances.by_id {
        if let Action::Create(rendered) = &instance.action {
            let pvcs = rendered
                .source
                .pvcs
                .iter()
                .filter_map(|template| existing_pvc(desired, *id, &instance.entry, template));
            needed_by.extend(pvcs.map(|pvc| (pvc.name(), *id)));
        }
    }
    if needed_by.is_empty() {
        return;
    }
    let observed = desired.inputs.observed;
    for pod in observed
        .pods
        .iter()
        .chain(&observed.ownerless_pods)
        .filter(|pod| !pod.view.is_finished())
    {
        for pvc in pod
            .view
            .spec
            .claims
            .iter()
            .map(|volume| &*volume.claim_name)
        {
            if let Some(instance) = needed_by
                .get(pvc)
                .and_then(|id| instances.by_id.get_mut(id))
            {
                let state = if pod.is_terminating() {
                    "terminating"
                } else {
                    "ownerless"
                };
                let message = format!("the {state} pod {} still uses its PVC {pvc}", pod.name());
                instance.action = Action::Wait(Cause::new(reasons::PVC_IN_USE, message));
            }
        }
    }
}

/// The PVC that the next pod of `id` mounts for `template`, or `None` if the pod gets a new PVC.
fn existing_pvc<'a>(
    desired: &Desired<'a>,
    id: i64,
    entry: &Entry,
    template: &PvcTemplate,
) -> Option<&'a Pvc> {
    let (inputs, updater) = (desired.inputs, desired.pvc_updater());
    let is_usable = |pvc: &Pvc| {
        let may_be_replaced = entry.variant.revision == desired.updated
            && (inputs.pvcs.may_recreate || !pvc.has_been_bound());
        !(may_be_replaced
            && matches!(
                updater.compare(pvc, template),
                TemplateMatch::Incompatible(_)
            ))
    };
    inputs.pvcs.best(id, template, &inputs.history, is_usable)
}

/// The suffix depends on resource versions, so it differs each time that an instance loses its pod.
fn new_suffix(inputs: &Inputs<'_>, id: i64, entry: &Entry) -> Arc<str> {
    let context_version = inputs
        .observed
        .context
        .as_ref()
        .and_then(|context| context.resource_version());
    let seed = format!(
        "{}/{:?}/{context_version:?}",
        inputs.set.uid_str(),
        inputs.set.resource_version()
    );
    names::suffix([
        &seed,
        &id.to_string(),
        entry.suffix.as_deref().unwrap_or_default(),
    ])
    .into()
}

/// The creates for the instances whose entries are stored, in one group for each kind and variant.
///
/// A failed create may change entries instead. An instance whose name is taken gets a new suffix,
/// and instances whose old revision is refused move to the updated revision.
pub(super) fn create_missing(instances: &mut Instances, desired: &Desired<'_>) -> Vec<Vec<Write>> {
    let mut by_variant = BTreeMap::<Variant, Vec<i64>>::new();
    for (id, instance) in &instances.by_id {
        if matches!(instance.action, Action::Create(_))
            && instances.stored(*id) == Some(&instance.entry)
        {
            by_variant
                .entry(instance.entry.variant.clone())
                .or_default()
                .push(*id);
        }
    }
    by_variant
        .iter()
        .flat_map(|(variant, ids)| create_for_variant(instances, desired, variant, ids))
        .collect()
}

fn create_for_variant(
    instances: &mut Instances,
    desired: &Desired<'_>,
    variant: &Variant,
    ids: &[i64],
) -> [Vec<Write>; 2] {
    let inputs = desired.inputs;
    let (mut pvcs, mut pods, mut is_refused) = (Vec::new(), Vec::new(), false);
    for id in ids.iter().take(WRITES_PER_RECONCILE) {
        let Some(
            instance @ Instance {
                action: Action::Create(rendered),
                ..
            },
        ) = instances.by_id.get(id)
        else {
            continue;
        };
        let (writes, group, has_suffix) = match pvc_names(desired, *id, &instance.entry, rendered) {
            Ok(names) => (
                vec![create_pod(
                    instances,
                    inputs,
                    *id,
                    &instance.entry,
                    rendered,
                    &names,
                )],
                &mut pods,
                !inputs.set.has_sequence_names(),
            ),
            Err(writes) => (writes, &mut pvcs, true),
        };
        // With the variant as the tag, the refusal of one variant delays no other.
        let writes: Vec<_> = writes
            .into_iter()
            .map(|write| write.tagged(variant))
            .collect();
        is_refused |= writes
            .iter()
            .any(|write| refusal(write, inputs.failures).is_some());
        if has_suffix
            && writes
                .iter()
                .any(|write| is_name_taken(write, inputs.failures))
        {
            let suffix = Some(new_suffix(inputs, *id, &instance.entry));
            instances
                .by_id
                .entry(*id)
                .and_modify(|instance| instance.entry.suffix = suffix);
        } else {
            group.extend(writes);
        }
    }
    // This lets a corrected template help the instances whose revision has never worked.
    if is_refused && !desired.is_frozen {
        for id in ids {
            if let Some(instance) = instances.by_id.get_mut(id)
                && may_skip_revision(instance)
            {
                instance.entry.variant = variant.with_revision(&desired.updated);
            }
        }
    }
    [pvcs, pods]
}

fn may_skip_revision(instance: &Instance) -> bool {
    let entry = &instance.entry;
    (entry.is_new || entry.is_recreating || instance.in_scope)
        && entry.origin.is_none()
        && !instance.keeps_revision
}

/// The names of the PVCs for the pod of `id`, or else the writes that create or adopt the PVCs.
fn pvc_names<'a>(
    desired: &Desired<'a>,
    id: i64,
    entry: &Entry,
    rendered: &RenderedTemplate,
) -> Result<Vec<&'a str>, Vec<Write>> {
    let (set, pvcs) = (desired.inputs.set, &desired.inputs.pvcs);
    let (mut names, mut writes) = (Vec::new(), Vec::new());
    for template in &rendered.source.pvcs {
        match existing_pvc(desired, id, entry, template) {
            Some(pvc) if pvcs.is_owned(pvc) => names.push(pvc.name()),
            Some(pvc) => writes.push(pvcs.adopt(pvc, Some(id))),
            None => {
                let suffix =
                    names::suffix([entry.suffix.as_deref().unwrap_or_default(), &template.hash]);
                let name = names::join(&format!("{}-{}", set.name(), template.name), &suffix);
                let pvc = pvc_template::render(set, &desired.spec, template, id);
                writes.push(
                    Write::create::<Pvc>(&name, pvc).with_field_validation(FieldValidation::Warn),
                );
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
    instances: &Instances,
    inputs: &Inputs<'_>,
    id: i64,
    entry: &Entry,
    rendered: &RenderedTemplate,
    pvc_names: &[&str],
) -> Write {
    let set = inputs.set;
    let name = match &entry.suffix {
        Some(suffix) if !set.has_sequence_names() => names::join(set.name(), suffix),
        _ => format!("{}-{id}", set.name()),
    };
    let (creation_label, timestamp) = (Lifecycle::creation_label(entry.is_new), inputs.timestamp());
    let mut labels = vec![(&*creation_label, &*timestamp)];
    let origin = entry
        .origin
        .and_then(|id| instances.by_id.get(&id)?.active_pod());
    labels.extend(origin.map(|pod| (keys::PAIR_ORIGIN_NAME, pod.name())));
    // A revision that was stored without strict validation must still be able to replace lost pods.
    Write::create::<Pod>(&name, rendered.pod(set, id, &labels, pvc_names))
        .with_field_validation(FieldValidation::Warn)
}
