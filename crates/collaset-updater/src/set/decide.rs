//! Decides which writes a CollaSet needs, and what its status is.
//!
//! An [instance](super::instances::Instance) is one replica of the set. Its state is stored as an
//! entry in a ResourceContext, which is a custom resource that several sets may share.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::drain::NodeDrainStatus;
use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::{Failure, FieldValidation, Write, drain, spec::LIMIT_EXCEEDED};
use jiff::Timestamp;

use super::{
    create,
    inputs::{Desired, Inputs},
    instances::Instances,
    membership, node_drain,
    observe::Observed,
    pod_writes::PodWrites,
    pre_pull, progress, pvc_template, pvc_writes,
    readiness::{self, WriteErrors},
    replace,
    rollout::{self, Rollout},
    scale,
    spec::ValidatedSpec,
    surge, targets,
    teardown::{self, Teardown},
    update,
    writes::Writes,
};
use crate::{
    api::{CollaSetStatus, keys},
    model::{
        context::{self, SCALE_OUT_SIZE_LIMIT, UPDATE_SIZE_LIMIT},
        decoration::latest_revisions,
        operation::LabelChanges,
        pod_template::{RenderedTemplate, dry_run_name},
        pvc::Pvc,
        revision::{LazyRevision, SetTemplates, Variant},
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
    node_drain: Option<NodeDrainStatus>,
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
            node_drain: None,
        }
    }

    /// The readiness keeps what the rollback itself waits for.
    fn report_failed_rollout(&mut self, failure: Cause) {
        let Cause { reason, message } = self.readiness.cause();
        let message = match &**reason {
            reasons::PROGRESS_DEADLINE_EXCEEDED if failure.message.ends_with(message) => {
                failure.message.clone()
            }
            _ => format!("{}; {message}", failure.message),
        };
        self.readiness = Readiness::Stalled(Cause::new(&failure.reason, message));
        self.progress.last_progress_time = None;
        self.warnings.push(failure);
    }
}

pub(super) fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> Decision {
    let set = &*observed.set;
    let (of_pull_pods, others): (Vec<_>, Vec<_>) = failures
        .iter()
        .cloned()
        .partition(|it| pre_pull::is_for_pull_pod(set, it));
    let inputs = &Inputs::new(observed, [&others, &of_pull_pods], now);
    let (mut updated, mut rollout) = (None, None);
    let mut decision = if set.is_terminating() {
        for_terminating_set(inputs)
    } else {
        let replicas = observed.entries().filter(|(_, entry)| entry.is_replica());
        match ValidatedSpec::of(set, &observed.options, replicas.count()) {
            Ok(spec) => {
                if let Some(valid) = &spec.templates {
                    updated = inputs.history.find(&valid.content, set.updated_revision());
                }
                // The rollout of the last valid revision goes on while the template is invalid.
                let revision = updated.or_else(|| inputs.history.get(set.updated_revision()));
                rollout = revision.and_then(|revision| Rollout::of(inputs, revision));
                for_valid_set(inputs, spec, updated, rollout.as_mut())
            }
            Err(error) => for_invalid_set(inputs, error),
        }
    };
    decision.progress = progress::count(inputs, updated, rollout.as_ref());
    decision.progress.node_drain = decision.node_drain.take();
    rollout.take_if(|_| progress::is_rolled_out(&decision.progress));
    let deadline = progress::check_deadline(
        inputs,
        &mut decision.progress,
        &mut decision.readiness,
        rollout.as_mut(),
    );
    decision.writes.requeue_by(deadline);
    if let Some(mut rollout) = rollout {
        rollout.check_deadline(&decision.readiness);
        decision.progress.rollout = rollout.status();
        if let Some(failure) = rollout.failure() {
            decision.report_failed_rollout(failure);
        }
    }
    decision
}

fn for_terminating_set(inputs: &Inputs<'_>) -> Decision {
    let mut out = PodWrites::new(inputs);
    let teardown = teardown::tear_down(inputs, &mut out);
    delete_pull_pods_and_budget(inputs, &mut out.writes);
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
    delete_pull_pods_and_budget(inputs, &mut out.writes);
    Decision {
        warnings: vec![error.clone()],
        ..Decision::new(inputs, out.writes, Readiness::Stalled(error))
    }
}

/// A set that neither updates nor replaces pods needs no pull pods, and its budget would make a drain hang.
fn delete_pull_pods_and_budget(inputs: &Inputs<'_>, writes: &mut Writes) {
    let observed = inputs.observed;
    let pull_pods = observed
        .pull_pods
        .iter()
        .filter(|pod| !pod.is_terminating());
    writes
        .pods
        .extend(pull_pods.map(|pod| Write::delete(&**pod)));
    writes.set.extend(drain::sync_budget(
        inputs.set,
        0,
        observed.drain_budget.as_deref(),
    ));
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
    rollout: Option<&mut Rollout<'a>>,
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

    let mut desired = Desired::new(inputs, spec, updated, stored.is_some(), rollout.as_deref());
    desired.may_start_updates &= !is_adopting;
    let mut instances = plan_instances(&desired);
    if let Some(error) = scale_out_error(inputs, &instances) {
        let planned = instances.replicas().count();
        let size = planned.saturating_sub(instances.scaled_out);
        desired.spec.keep_size(set, &observed.options, size, error);
        desired.set_partition(rollout.as_deref());
        instances = plan_instances(&desired);
    }
    let mut decision = for_instances(&desired, instances, rollout);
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
    Some(trial_template(observed, templates)?.guard(set, write, FieldValidation::Strict))
}

/// The template for the dry run of a new revision. It includes the PodDecorations, because the set's template may
/// mount a volume that one of them adds.
pub(super) fn trial_template(
    observed: &Observed,
    templates: &Arc<SetTemplates>,
) -> Option<RenderedTemplate> {
    let render = |decorations| {
        let variant = Variant::new("trial".into(), decorations);
        RenderedTemplate::new(templates, &variant, None, &observed.revisions)
    };
    let decorations = latest_revisions(&observed.decorations, &templates.pod.labels);
    render(decorations).or_else(|_| render(Vec::new())).ok()
}

/// Chooses the entry and the action of each instance. Each step builds on the steps before it.
pub(super) fn plan_instances(desired: &Desired<'_>) -> Instances {
    let mut instances = Instances::new(desired);
    replace::end_replacements(&mut instances, desired.inputs);
    membership::sync_membership(&mut instances, desired);
    instances.is_rollout_stuck = targets::is_rollout_stuck(&instances, desired);
    scale::scale(&mut instances, desired);
    targets::assign_target_revisions(&mut instances, desired);
    node_drain::sync(&mut instances, desired);
    update::start_updates(&mut instances, desired);
    surge::sync(&mut instances, desired);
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
fn for_instances(
    desired: &Desired<'_>,
    mut instances: Instances,
    rollout: Option<&mut Rollout<'_>>,
) -> Decision {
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
    instances.pre_pulls.add_writes(&mut writes, desired);
    let budget = inputs.observed.drain_budget.as_deref();
    writes.set.extend(drain::sync_budget(
        set,
        instances.node_drain.protected,
        budget,
    ));
    writes.set.extend(rollout::requests::removal(set));
    let min_ready_ends = inputs
        .observed
        .pods
        .iter()
        .map(|pod| inputs.min_ready_end(pod));
    let restart_time = set
        .spec
        .restart_at
        .as_ref()
        .map(|time| time.0)
        .filter(|time| *time > inputs.now);
    let retry_time = instances.update_checks.next_retry(inputs.now);
    for time in min_ready_ends.chain([retry_time, restart_time, instances.node_drain.deadline]) {
        writes.requeue_by(time);
    }

    let mut readiness = match errors.first() {
        Some(error) => Readiness::Stalled(error.clone()),
        None => readiness::of_refused_pvc_update(inputs, &writes.pvc_updates)
            .or_else(|| Failure::readiness(inputs.failures))
            .unwrap_or_else(|| readiness::of(&instances, desired)),
    };
    writes.requeue_by(rollout.and_then(|it| it.advance(&instances, desired, &mut readiness)));
    errors.extend(instances.pre_pulls.warning());
    Decision {
        write_errors: Some(readiness::write_errors(inputs, &instances.by_id)),
        node_drain: instances.node_drain.status,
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
            .chain([set.current_revision(), set.updated_revision()]);
        let (updated, limit) = (desired.updated_revision, set.spec.history_limit);
        writes.extend(inputs.history.renumber_and_truncate(updated, limit, in_use));
    }
    writes
}
