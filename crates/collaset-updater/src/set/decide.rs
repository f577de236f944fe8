//! Decides which writes a CollaSet needs, and what its status is.
//!
//! An [instance](super::instances::Instance) is one replica of the set. Its state is stored as an
//! entry in a ResourceContext, which is a custom resource that several sets may share.

use std::collections::BTreeMap;

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::{Failure, FieldValidation, Write, spec::LIMIT_EXCEEDED};
use jiff::Timestamp;

use super::{
    create,
    inputs::{Desired, Inputs},
    instances::Instances,
    membership,
    observe::Observed,
    pod_writes::PodWrites,
    progress, pvc_template, pvc_writes,
    readiness::{self, WriteErrors},
    render::Renderer,
    replace, scale,
    spec::ValidatedSpec,
    targets,
    teardown::{self, Teardown},
    update,
    writes::Writes,
};
use crate::{
    api::{CollaSetStatus, keys},
    model::{
        context::{self, SCALE_OUT_SIZE_LIMIT, UPDATE_SIZE_LIMIT},
        decoration::{Rollouts, latest_revisions},
        operation::LabelChanges,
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
    /// The status with its new generation, revisions and counts, but with the stored conditions.
    pub(super) progress: CollaSetStatus,
    pub(super) readiness: Readiness,
    /// `None` leaves the conditions `Scale` and `Update` as they are.
    pub(super) write_errors: Option<WriteErrors>,
    pub(super) teardown: Option<Teardown>,
}

impl Decision {
    fn new(inputs: &Inputs<'_>, writes: Writes, readiness: Readiness) -> Self {
        Self {
            now: inputs.now,
            writes,
            warnings: Vec::new(),
            progress: CollaSetStatus::default(),
            readiness,
            write_errors: None,
            teardown: None,
        }
    }
}

pub(super) fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> Decision {
    let (inputs, set) = (&Inputs::new(observed, failures, now), &*observed.set);
    let mut updated = None;
    let mut decision = if set.is_terminating() {
        for_terminating_set(inputs)
    } else {
        let replicas = observed.entries().filter(|(_, entry)| entry.is_replica());
        match ValidatedSpec::of(set, &observed.options, replicas.count()) {
            Ok(spec) => {
                if let Some(valid) = &spec.templates {
                    updated = inputs.history.find(&valid.content, set.updated_revision());
                }
                for_valid_set(inputs, spec, updated)
            }
            Err(error) => for_invalid_set(inputs, error),
        }
    };
    decision.progress = progress::count(inputs, updated);
    let deadline =
        progress::check_deadline(inputs, &mut decision.progress, &mut decision.readiness);
    decision.writes.requeue_by(deadline);
    decision
}

fn for_terminating_set(inputs: &Inputs<'_>) -> Decision {
    let mut out = PodWrites::new(inputs);
    let teardown = teardown::tear_down(inputs, &mut out);
    let readiness = Readiness::working(reasons::TERMINATING, &teardown.cause.message);
    Decision {
        warnings: teardown::warnings(inputs),
        teardown: Some(teardown),
        ..Decision::new(inputs, out.writes, readiness)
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
        ..Decision::new(inputs, out.writes, Readiness::Stalled(error))
    }
}

/// The set cannot create pods until `writes` have stored its finalizer or a revision.
fn for_unprepared_set(inputs: &Inputs<'_>, mut writes: Writes) -> Decision {
    writes.pvcs.extend(inputs.pvcs.ownership_patches());
    let readiness = Failure::readiness(inputs.failures).unwrap_or_else(readiness::without_revision);
    Decision {
        write_errors: Some(readiness::write_errors(inputs, &BTreeMap::new())),
        ..Decision::new(inputs, writes, readiness)
    }
}

/// `stored` is the revision of the template in the spec, if that revision exists.
fn for_valid_set<'a>(
    inputs: &'a Inputs<'a>,
    spec: ValidatedSpec,
    stored: Option<&'a LazyRevision>,
) -> Decision {
    let (set, observed, history) = (inputs.set, inputs.observed, &inputs.history);
    // A template that is invalid, or that the API server has refused, must not keep the set from
    // replacing lost pods. The set then goes on with its last valid revision.
    let observed_generation = set.status.as_ref().map(|status| status.observed_generation);
    let was_tried = observed_generation == Some(set.metadata.generation);
    let updated = match stored {
        None if was_tried || spec.templates.is_none() => history.get(set.updated_revision()),
        stored => stored,
    };
    if let (None, None, Some(error)) = (&spec.templates, updated, spec.errors.first()) {
        return for_invalid_set(inputs, error.clone());
    }
    let mut writes = Writes::default();
    if let Some(finalizer) = Write::add_finalizer(set, keys::SET_FINALIZER) {
        writes.set.push(finalizer);
        return for_unprepared_set(inputs, writes);
    }
    writes.revisions = history.adoptions(set, set.spec.selector.as_ref());
    // Updates wait for the adoptions. A revision's data is not cached until the revision is
    // adopted, and without that data its pods could only be recreated.
    let is_adopting = !writes.revisions.is_empty();
    if stored.is_none() && !is_adopting {
        writes.revisions.extend(create_revision(inputs, &spec));
    }
    let Some(updated) = updated else {
        return for_unprepared_set(inputs, writes);
    };

    let current = inputs.current_revision(updated.name());
    let revisions = &observed.revisions;
    let mut desired = Desired {
        inputs,
        updated_revision: updated,
        updated: updated.name().into(),
        current: history.get(current).unwrap_or(updated).name().into(),
        updated_is_current: current == updated.name(),
        is_template_stored: stored.is_some(),
        may_start_updates: stored.is_some() && !set.spec.paused && spec.may_update && !is_adopting,
        renderer: Renderer::new(revisions, spec.selector.clone()),
        decorations: Rollouts::new(&observed.decorations, revisions, &observed.partitioned_sets),
        spec,
    };
    let mut instances = plan_instances(&desired);
    if let Some(error) = scale_out_error(inputs, &instances) {
        let planned = instances.replicas().count();
        let size = planned.saturating_sub(instances.scaled_out);
        desired.spec.keep_size(set, &observed.options, size, error);
        instances = plan_instances(&desired);
    }
    let mut decision = for_instances(&desired, instances);
    decision.writes.revisions.extend(writes.revisions);
    decision
}

/// A template becomes a revision only if the API server accepts it in dry runs, so that no pod is
/// ever deleted in favour of one that cannot be created.
fn create_revision(inputs: &Inputs<'_>, spec: &ValidatedSpec) -> Option<Write> {
    let (set, observed, history) = (inputs.set, inputs.observed, &inputs.history);
    let valid = spec.templates.as_ref()?;
    let (templates, fields) = (valid.content.templates()?, valid.fields.clone());
    let (status, selector) = (set.status.as_ref(), set.spec.selector.as_ref());
    let collisions = status.map_or(0, |status| status.collision_count);
    let mut write = history.create(set, selector, fields, collisions, inputs.failures);
    for template in &templates.pvcs {
        let pvc = pvc_template::render(set, spec, template, 0);
        write = write.if_valid::<Pvc>(&dry_run_name(set), pvc);
    }
    // The dry run includes the PodDecorations, because the template may mount a volume that one of
    // them adds.
    let render = |decorations| {
        let variant = Variant::new("trial".into(), decorations);
        RenderedTemplate::new(templates, &variant, None, &observed.revisions)
    };
    let decorations = latest_revisions(&observed.decorations, &templates.pod.labels);
    let rendered = render(decorations).or_else(|_| render(Vec::new())).ok()?;
    Some(rendered.guard(set, write, FieldValidation::Strict))
}

/// Chooses the entry and the action of each instance. Each step builds on the steps before it.
fn plan_instances(desired: &Desired<'_>) -> Instances {
    let mut instances = Instances::new(desired);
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

/// A set adds either all missing instances or none. Adding only some would leave the set short of
/// `replicas` anyway, and their pods would use up quota that the set needs to replace lost pods.
fn scale_out_error(inputs: &Inputs<'_>, instances: &Instances) -> Option<Cause> {
    let context = inputs.observed.context.as_deref();
    if instances.scaled_out == 0
        || context::size_after(context, &instances.changes(&inputs.pvcs)) <= SCALE_OUT_SIZE_LIMIT
    {
        return None;
    }
    let (replicas, name) = (inputs.set.replicas(), inputs.set.context_name());
    let message = format!(
        "spec.replicas is {replicas}, which would make the ResourceContext {name} larger than the \
         limit of {SCALE_OUT_SIZE_LIMIT} bytes"
    );
    Some(Cause::new(LIMIT_EXCEEDED, message))
}

/// Turns the actions of the instances into writes, and into the set's readiness.
fn for_instances(desired: &Desired<'_>, mut instances: Instances) -> Decision {
    let (inputs, set) = (desired.inputs, desired.inputs.set);
    let (context, context_name) = (inputs.observed.context.as_deref(), set.context_name());
    let creates = create::create_missing(&mut instances, desired);
    let changes = instances.changes(&inputs.pvcs);
    let fitting = context::changes_that_fit(context, &changes);
    let mut errors = desired.spec.errors.clone();
    if fitting.len() < changes.len() {
        let message = format!(
            "the ResourceContext {context_name} has reached the limit of {UPDATE_SIZE_LIMIT} \
             bytes, so some instances have to wait"
        );
        errors.push(Cause::new(LIMIT_EXCEEDED, message));
    }

    let mut out = PodWrites::new(inputs);
    out.writes.set = Vec::from_iter(context::write(context, context_name, &fitting));
    out.writes.revisions = revision_patches_and_deletions(desired, &instances);
    out.writes.creates = creates;
    out.add_instances(&instances, &changes, &fitting);
    let mut writes = out.writes;
    pvc_writes::add_instances(&mut writes, desired, &instances, &changes);
    writes.requeue_by(instances.update_checks.next_retry(inputs.now));

    let readiness = match errors.first() {
        Some(error) => Readiness::Stalled(error.clone()),
        None => readiness::of_refused_pvc_update(inputs, &writes.pvc_updates)
            .or_else(|| Failure::readiness(inputs.failures))
            .unwrap_or_else(|| readiness::of(&instances, desired)),
    };
    Decision {
        write_errors: Some(readiness::write_errors(inputs, &instances.by_id)),
        warnings: [errors, instances.warnings].concat(),
        ..Decision::new(inputs, writes, readiness)
    }
}

fn revision_patches_and_deletions(desired: &Desired<'_>, instances: &Instances) -> Vec<Write> {
    let (inputs, set) = (desired.inputs, desired.inputs.set);
    let mut writes = Vec::from_iter(instances.update_checks.next_write(set));
    if desired.is_template_stored {
        let of_pods = inputs.observed.pods.iter().map(|pod| &pod.variant);
        let planned = instances.iter().map(|instance| &instance.entry.variant);
        // The stored entries count too, because the write to the ResourceContext may fail.
        let stored = inputs.observed.entries().map(|(_, entry)| &entry.variant);
        let in_use = of_pods
            .chain(planned)
            .chain(stored)
            .map(|variant| &*variant.revision)
            .chain([set.current_revision()]);
        let (updated, limit) = (desired.updated_revision, set.spec.history_limit);
        writes.extend(inputs.history.renumber_and_truncate(updated, limit, in_use));
    }
    writes
}
