//! Decides what a set needs, and what state it is in.

use std::collections::{HashMap, HashSet};

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
    pod::PvcVolume,
};
use drover_runtime::{Failure, FieldValidation, Write, spec::LIMIT_EXCEEDED};
use jiff::Timestamp;

use super::{
    create,
    inputs::{Desired, Inputs},
    instances::{Action, Instance, Instances},
    membership,
    observe::Observed,
    pod_writes::PodWrites,
    progress, pvc_template,
    readiness::{self, WriteErrors},
    render::Renderer,
    replace, scale,
    spec::{ValidatedSpec, ValidatedTemplates},
    targets,
    teardown::{self, Teardown},
    update,
    writes::Writes,
};
use crate::{
    api::{CollaSetStatus, keys},
    model::{
        context::{self, Changes, SCALE_OUT_SIZE_LIMIT, UPDATE_SIZE_LIMIT},
        decoration::{Rollouts, latest_revisions},
        failures::refusal,
        operation::LabelChanges,
        pod::Pod,
        pod_template::{RenderedTemplate, dry_run_name},
        pvc::Pvc,
        revision::{LazyRevision, Variant},
    },
    reasons,
};

pub(super) struct Decision {
    pub(super) now: Timestamp,
    pub(super) writes: Writes,
    pub(super) warnings: Vec<Cause>,
    pub(super) requeue_at: Option<Timestamp>,
    /// The new generation, revisions and counts. The conditions are still the stored ones.
    pub(super) progress: CollaSetStatus,
    pub(super) readiness: Readiness,
    /// `None` leaves the conditions `Scale` and `Update` as they are.
    pub(super) write_errors: Option<WriteErrors>,
    pub(super) teardown: Option<Teardown>,
}

impl Decision {
    fn new(inputs: &Inputs<'_>, mut out: PodWrites<'_>, readiness: Readiness) -> Self {
        out.finish();
        Self {
            now: inputs.now,
            writes: out.writes,
            warnings: Vec::new(),
            requeue_at: out.requeue_at,
            progress: CollaSetStatus::default(),
            readiness,
            write_errors: None,
            teardown: None,
        }
    }

    fn requeue_by(&mut self, time: Option<Timestamp>) {
        self.requeue_at = self.requeue_at.into_iter().chain(time).min();
    }
}

pub(super) fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> Decision {
    let (inputs, set) = (&Inputs::new(observed, failures, now), &*observed.set);
    let mut updated = None;
    let mut decision = if set.is_terminating() {
        for_terminating_set(inputs)
    } else {
        let present = observed
            .entries()
            .filter(|(_, entry)| entry.is_replica())
            .count();
        match ValidatedSpec::of(set, &observed.options, present) {
            Ok(spec) => {
                updated = spec.templates.as_ref().and_then(|templates| {
                    inputs
                        .history
                        .find(&templates.content, set.updated_revision())
                });
                for_valid_set(inputs, spec, updated)
            }
            Err(error) => for_invalid_set(inputs, error),
        }
    };
    decision.progress = progress::count(inputs, updated);
    let deadline =
        progress::check_deadline(inputs, &mut decision.progress, &mut decision.readiness);
    decision.requeue_by(deadline);
    decision
}

fn for_terminating_set(inputs: &Inputs<'_>) -> Decision {
    let mut out = PodWrites::new(inputs);
    let teardown = teardown::tear_down(inputs, &mut out);
    let readiness = Readiness::working(reasons::TERMINATING, &teardown.cause.message);
    Decision {
        warnings: teardown::warnings(inputs),
        teardown: Some(teardown),
        ..Decision::new(inputs, out, readiness)
    }
}

/// No pod is created or updated, and a pod is deleted only if its own label asks for that.
fn for_invalid_set(inputs: &Inputs<'_>, error: Cause) -> Decision {
    let mut out = PodWrites::new(inputs);
    for pod in &inputs.observed.pods {
        out.keep_in_service(pod, LabelChanges::new());
    }
    out.writes.pvcs.extend(inputs.pvcs.ownership_patches());
    Decision {
        warnings: vec![error.clone()],
        ..Decision::new(inputs, out, Readiness::Stalled(error))
    }
}

/// The set has to store its finalizer or a revision before it can create pods.
fn for_unprepared_set(inputs: &Inputs<'_>, writes: Writes) -> Decision {
    let mut out = PodWrites::new(inputs);
    out.writes = Writes {
        pvcs: inputs.pvcs.ownership_patches().collect(),
        ..writes
    };
    let readiness = Failure::readiness(inputs.failures).unwrap_or_else(readiness::without_revision);
    Decision {
        write_errors: Some(readiness::write_errors(inputs, None)),
        ..Decision::new(inputs, out, readiness)
    }
}

/// `stored` is the revision of the present template.
fn for_valid_set<'a>(
    inputs: &'a Inputs<'a>,
    spec: ValidatedSpec,
    stored: Option<&'a LazyRevision>,
) -> Decision {
    let (set, observed, history) = (inputs.set, inputs.observed, &inputs.history);
    // A template that is invalid, or that the API server has refused, must not keep the set from
    // replacing lost pods. The set then goes on with its last valid revision.
    let was_tried = spec.templates.is_none()
        || set
            .status
            .as_ref()
            .is_some_and(|status| status.observed_generation == set.metadata.generation);
    let updated = match stored {
        None if was_tried => history.get(set.updated_revision()),
        stored => stored,
    };
    if let (None, None, Some(error)) = (&spec.templates, updated, spec.errors.first()) {
        return for_invalid_set(inputs, error.clone());
    }
    if let Some(finalizer) = Write::add_finalizer(set, keys::SET_FINALIZER) {
        return for_unprepared_set(
            inputs,
            Writes {
                set: vec![finalizer],
                ..Writes::default()
            },
        );
    }
    let mut revisions = history.adoptions(set, set.spec.selector.as_ref());
    // A revision cannot be read before it is adopted, so its pods could only be recreated.
    let is_adopting = !revisions.is_empty();
    if let (None, Some(templates), false) = (stored, &spec.templates, is_adopting) {
        revisions.extend(create_revision(inputs, &spec, templates));
    }
    let Some(updated) = updated else {
        return for_unprepared_set(
            inputs,
            Writes {
                revisions,
                ..Writes::default()
            },
        );
    };

    let current = inputs.current_revision(updated.name());
    let mut desired = Desired {
        inputs,
        updated_revision: updated,
        updated: updated.name().into(),
        current: history.get(current).unwrap_or(updated).name().into(),
        updated_is_current: current == updated.name(),
        is_template_stored: stored.is_some(),
        is_frozen: stored.is_none() || set.spec.paused || !spec.may_update || is_adopting,
        renderer: Renderer::new(&observed.revisions, spec.selector.clone()),
        decorations: Rollouts::new(
            &observed.decorations,
            &observed.revisions,
            &observed.partitioned_sets,
        ),
        spec,
    };
    let mut instances = plan_instances(&desired);
    if let Some(error) = scale_out_error(inputs, &instances) {
        let present = instances
            .by_id
            .values()
            .filter(|instance| instance.is_replica())
            .count()
            .saturating_sub(instances.scaled_out);
        desired
            .spec
            .limit_replicas(set, &observed.options, present, error);
        instances = plan_instances(&desired);
    }
    let mut decision = for_instances(&desired, instances);
    decision.writes.revisions.extend(revisions);
    decision
}

/// A template becomes a revision only if the API server accepts it in dry runs, so that no pod is
/// ever deleted for a successor that cannot be created.
fn create_revision(
    inputs: &Inputs<'_>,
    spec: &ValidatedSpec,
    validated: &ValidatedTemplates,
) -> Option<Write> {
    let (set, observed) = (inputs.set, inputs.observed);
    let templates = validated.content.templates()?;
    let collisions = set
        .status
        .as_ref()
        .map_or(0, |status| status.collision_count);
    let mut write = inputs.history.create(
        set,
        set.spec.selector.as_ref(),
        validated.fields.clone(),
        collisions,
        inputs.failures,
    );
    for template in &templates.pvcs {
        write = write.if_valid::<Pvc>(
            &dry_run_name(set),
            pvc_template::render(set, spec, template, 0),
        );
    }
    // The dry run includes the decorations, because the template may mount a volume that one adds.
    let render = |decorations| {
        RenderedTemplate::new(
            templates,
            &Variant::new("trial".into(), decorations),
            None,
            &observed.revisions,
        )
    };
    let rendered = render(latest_revisions(
        &observed.decorations,
        &templates.pod.labels,
    ))
    .or_else(|_| render(Vec::new()));
    Some(rendered.ok()?.guard(set, write, FieldValidation::Strict))
}

/// Chooses the entry and the action of each instance. Each step builds on the steps before it.
fn plan_instances(desired: &Desired<'_>) -> Instances {
    let mut instances = Instances::gather(desired);
    replace::end_replacements(&mut instances);
    membership::sync_membership(&mut instances, desired);
    instances.is_rollout_stuck = targets::is_rollout_stuck(&instances, desired);
    scale::scale(&mut instances, desired);
    targets::assign_target_revisions(&mut instances, desired);
    update::start_updates(&mut instances, desired);
    replace::sync_replacements(&mut instances, desired.inputs);
    create::prepare_missing_pods(&mut instances, desired);
    instances
}

/// A set adds either all missing instances or none. Some of them would leave it short of `replicas`
/// anyway, and would compete with its lost pods for the room in quotas.
fn scale_out_error(inputs: &Inputs<'_>, instances: &Instances) -> Option<Cause> {
    if instances.scaled_out == 0 {
        return None;
    }
    let size = context::size_after(
        inputs.observed.context.as_deref(),
        &instances.changes(&inputs.pvcs),
    );
    (size > SCALE_OUT_SIZE_LIMIT).then(|| {
        let (replicas, context) = (inputs.set.replicas(), inputs.set.context_name());
        let message = format!(
            "spec.replicas is {replicas}, which would make the ResourceContext {context} larger \
             than the limit of {SCALE_OUT_SIZE_LIMIT} bytes"
        );
        Cause::new(LIMIT_EXCEEDED, message)
    })
}

fn for_instances(desired: &Desired<'_>, mut instances: Instances) -> Decision {
    let (inputs, set) = (desired.inputs, desired.inputs.set);
    let creates = create::create_missing(&mut instances, desired);
    let (context, changes) = (
        inputs.observed.context.as_deref(),
        instances.changes(&inputs.pvcs),
    );
    let fitting = context::changes_that_fit(context, &changes);
    let mut errors = desired.spec.errors.clone();
    if fitting.len() < changes.len() {
        let message = format!(
            "the ResourceContext {} has reached the limit of {UPDATE_SIZE_LIMIT} bytes, so some instances have to wait",
            set.context_name()
        );
        errors.push(Cause::new(LIMIT_EXCEEDED, message));
    }

    let mut out = pod_writes(inputs, &instances, &changes, &fitting);
    add_pvc_writes(desired, &instances, &changes, &mut out.writes);
    out.writes.creates = creates;
    out.writes
        .set
        .extend(context::write(context, set.context_name(), &fitting));
    out.writes
        .revisions
        .extend(instances.update_checks.next_write(set));
    if desired.is_template_stored {
        // The stored entries count too, because the write to the context may fail.
        let stored = inputs.observed.entries().map(|(_, entry)| &entry.variant);
        let variants = inputs.observed.pods.iter().map(|pod| &pod.variant).chain(
            instances
                .by_id
                .values()
                .map(|instance| &instance.entry.variant),
        );
        let in_use = variants
            .chain(stored)
            .map(|variant| &*variant.revision)
            .chain([set.current_revision()]);
        out.writes
            .revisions
            .extend(inputs.history.renumber_and_truncate(
                desired.updated_revision,
                set.spec.history_limit,
                in_use,
            ));
    }

    let readiness = errors
        .first()
        .cloned()
        .map(Readiness::Stalled)
        .or_else(|| readiness::of_refused_pvc_update(inputs, &out.writes.pvc_updates))
        .or_else(|| Failure::readiness(inputs.failures))
        .unwrap_or_else(|| readiness::of(&instances, desired));
    let mut decision = Decision::new(inputs, out, readiness);
    decision.write_errors = Some(readiness::write_errors(inputs, Some(&instances)));
    decision.requeue_by(instances.update_checks.next_retry(inputs.now));
    decision.warnings = [errors, instances.warnings].concat();
    decision
}

fn pod_writes<'a>(
    inputs: &'a Inputs<'a>,
    instances: &'a Instances,
    changes: &Changes,
    fitting: &Changes,
) -> PodWrites<'a> {
    let mut out = PodWrites::new(inputs);
    for (id, instance) in &instances.by_id {
        // An action is skipped until its entry is stored, or a crash could lose the reason for it.
        if !changes.contains_key(id) {
            out.add_instance(instances, *id, instance);
        } else if let Some(pod) = instance.active_pod()
            && (!fitting.contains_key(id)
                || matches!(
                    instance.action,
                    Action::None
                        | Action::Wait(_)
                        | Action::Blocked(_)
                        | Action::Replace
                        | Action::PatchPvcs(_)
                ))
        {
            // A change for which the context has no room may wait indefinitely, so its pod serves meanwhile.
            out.keep_in_service(pod, LabelChanges::new());
        }
    }
    for (pod, why) in &instances.unassigned {
        out.add_unassigned(pod, *why);
    }
    out
}

fn add_pvc_writes(
    desired: &Desired<'_>,
    instances: &Instances,
    changes: &Changes,
    writes: &mut Writes,
) {
    let inputs = desired.inputs;
    let mut mounts = HashMap::new();
    for volume in inputs
        .observed
        .pods
        .iter()
        .filter(|pod| !pod.is_terminating())
        .flat_map(|pod| &pod.view.spec.claims)
    {
        *mounts.entry(&*volume.claim_name).or_default() += 1;
    }
    for (id, instance) in instances
        .by_id
        .iter()
        .filter(|(id, _)| !changes.contains_key(id))
    {
        if instance.is_scaled_in() {
            writes.pvcs.extend(inputs.pvcs.scale_in_deletions(*id));
        } else if let Some(pod) = instance.active_pod()
            && !matches!(instance.action, Action::Adopt | Action::Exclude)
        {
            writes
                .pvcs
                .extend(mounted_pvc_writes(desired, &mounts, *id, instance, pod));
        }
        let Action::PatchPvcs(patches) = &instance.action else {
            continue;
        };
        for patch in patches {
            match (refusal(&patch.write, inputs.failures), &patch.fallback) {
                (Some(_), Some(fallback)) => writes.pvcs.push(fallback.clone()),
                _ => writes.pvc_updates.push(patch.write.clone()),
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

/// Adopts, marks or deletes the PVCs of an instance with an active pod. `mounts` has the number of
/// the set's pods that mount each PVC.
fn mounted_pvc_writes(
    desired: &Desired<'_>,
    mounts: &HashMap<&str, usize>,
    id: i64,
    instance: &Instance,
    pod: &Pod,
) -> Vec<Write> {
    let Inputs { pvcs, history, .. } = desired.inputs;
    // The revision of an included pod belongs to another set.
    let own = history.get(&pod.variant.revision);
    let revision = own.or(desired
        .is_template_stored
        .then_some(desired.updated_revision));
    let Some(templates) = revision.and_then(|revision| revision.set_templates()) else {
        return Vec::new();
    };
    let is_per_pod = |volume: &PvcVolume, pvc: &Pvc| {
        let was_excluded_with_pod = own.is_none() && pvc.label(keys::ORPHANED).is_some();
        mounts.get(&*volume.claim_name) == Some(&1)
            && (was_excluded_with_pod || templates.has_pvc(&volume.name))
    };
    let mut writes: Vec<_> = pvcs.adoptions_with_pod(id, pod, is_per_pod).collect();
    writes.extend(pvcs.superseded_patches(id, pod));
    if own.is_some() && pod.variant == instance.target {
        writes.extend(pvcs.outdated_deletions(id, templates, mounts, history));
    }
    writes
}
