//! Decides which ControllerRevisions a PodDecoration needs, and what state it is in. A
//! PodDecoration adds containers, volumes and other parts to the pods of CollaSets.

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::{Failure, FieldValidation, Write};
use jiff::Timestamp;

use super::{
    counts,
    observe::Observed,
    spec::{self, ValidatedSpec},
};
use crate::{
    api::{CollaSet, PodDecorationStatus, keys::PROTECTED_FINALIZER},
    model::{
        decoration::{Rollout, SetWithPods, latest_revisions},
        pod::Pod,
        pod_template::RenderedTemplate,
        revision::{History, Variant},
    },
    reasons,
};

pub(super) struct Decision {
    pub(super) now: Timestamp,
    pub(super) writes: Vec<Write>,
    pub(super) warning: Option<Cause>,
    /// The new generation, revisions and counts. The conditions are still the stored ones.
    pub(super) status: PodDecorationStatus,
    pub(super) readiness: Readiness,
}

pub(super) fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> Decision {
    let decoration = &*observed.decoration;
    let is_terminating = decoration.is_terminating();
    let mut status = decoration.status.clone().unwrap_or_default();
    let history = History::of(decoration, &observed.revisions);
    let spec = spec::validate(decoration);
    let updated = match &spec {
        Ok(spec) => history.find(&spec.content, &status.updated_revision),
        Err(_) => None,
    };
    let updated_name = updated.map(|revision| revision.name());
    let rollout = Rollout::new(observed.decoration.clone(), updated_name, &observed.sets);
    let first_pod = decorated_pods(observed).next();

    // The finalizer keeps the revisions while a pod has one. Without its revision, the pod could only
    // be recreated.
    let writes = match (&spec, updated) {
        _ if is_terminating && first_pod.is_some() => Vec::new(),
        _ if is_terminating => {
            Vec::from_iter(Write::remove_finalizer(decoration, PROTECTED_FINALIZER))
        }
        (Err(_), _) => Vec::new(),
        _ if let Some(write) = Write::add_finalizer(decoration, PROTECTED_FINALIZER) => vec![write],
        (Ok(spec), None) => store_revision(observed, spec, &history, &rollout, failures),
        (Ok(_), Some(updated)) => {
            let limit = decoration.spec.history_limit;
            history.renumber_and_truncate(updated, limit, revisions_in_use(observed))
        }
    };

    // New pods wait for a new decoration until its spec has been stored as a revision, or refused.
    let is_refused = spec.is_err() || failures.iter().any(|failure| failure.reason.is_refusal());
    if is_terminating || is_refused || updated.is_some() {
        status.observed_generation = decoration.metadata.generation;
    }
    if let Some(updated) = updated {
        updated.name().clone_into(&mut status.updated_revision);
        status.collision_count = status.collision_count.max(updated.collision_count());
    }
    counts::count(observed, &rollout, &mut status);

    let readiness = match (&spec, first_pod) {
        _ if let Some(readiness) = Failure::readiness(failures) => readiness,
        (_, Some((set, pod))) if is_terminating => {
            let message = counts::describe(set, pod, "still has it");
            Readiness::working(reasons::TERMINATING, message)
        }
        _ if is_terminating => Readiness::working(reasons::TERMINATING, "no pod has it"),
        (Err(cause), _) => Readiness::Stalled(cause.clone()),
        _ if updated.is_some() => counts::readiness(observed, &rollout, &status),
        _ => Readiness::working(
            reasons::UPDATING,
            "the template is not stored as a revision yet",
        ),
    };
    Decision {
        now,
        writes,
        warning: if is_terminating { None } else { spec.err() },
        status,
        readiness,
    }
}

/// Adopts the orphaned revisions, or else creates the revision of `spec`.
fn store_revision(
    observed: &Observed,
    spec: &ValidatedSpec,
    history: &History<'_>,
    rollout: &Rollout,
    failures: &[Failure],
) -> Vec<Write> {
    let decoration = &*observed.decoration;
    let selector = decoration.spec.selector.as_ref();
    let adoptions = history.adoptions(decoration, selector);
    if !adoptions.is_empty() {
        return adoptions;
    }
    let status = decoration.status.as_ref();
    let collisions = status.map_or(0, |status| status.collision_count);
    let fields = spec.fields.clone();
    let mut create = history.create(decoration, selector, fields, collisions, failures);
    // The revision is created only if the API server accepts a decorated pod in a dry run.
    // Otherwise the revision could keep lost pods from being recreated.
    for SetWithPods { set, .. } in observed.sets.iter().filter(|set| rollout.affects(set)) {
        if let Some(rendered) = render_draft(observed, spec, set) {
            create = rendered.guard(set, create, FieldValidation::Strict);
        }
    }
    vec![create]
}

/// Renders the template of `set` with the decoration's present spec. If that fails, the set reports
/// the failure itself and leaves its pods as they are.
fn render_draft(
    observed: &Observed,
    spec: &ValidatedSpec,
    set: &CollaSet,
) -> Option<RenderedTemplate> {
    let name = observed.decoration.name();
    let revision = observed.revisions.get(set.updated_revision())?;
    let templates = revision.set_templates()?;
    let mut others = latest_revisions(&observed.all, &templates.pod.labels);
    others.retain(|other| other.name != name);
    let variant = Variant::new(set.updated_revision().into(), others);
    let draft = (name, spec.content.decoration()?);
    RenderedTemplate::new(templates, &variant, Some(draft), &observed.revisions).ok()
}

/// The pods that have any revision of the decoration.
fn decorated_pods(observed: &Observed) -> impl Iterator<Item = (&CollaSet, &Pod)> {
    let sets = observed.sets.iter();
    sets.flat_map(|set| set.pods.iter().map(|pod| (&*set.set, &**pod)))
        .filter(|(_, pod)| pod.variant.decoration(observed.decoration.name()).is_some())
}

/// The revisions of the decoration that a pod, a ResourceContext or the status refers to.
fn revisions_in_use(observed: &Observed) -> impl Iterator<Item = &str> {
    let contexts = observed.sets.iter().flat_map(|set| &set.context);
    let entries = contexts.flat_map(|context| context.entries());
    let status = observed.decoration.status.iter();
    decorated_pods(observed)
        .map(|(_, pod)| &pod.variant)
        .chain(entries.map(|(_, entry)| &entry.variant))
        .filter_map(|variant| variant.decoration(observed.decoration.name()))
        .chain(status.flat_map(|status| [&*status.current_revision, &status.updated_revision]))
}
