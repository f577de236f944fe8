//! Decides which revisions a decoration needs, and what state it is in.

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::{Failure, FieldValidation, Write};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{
    counts,
    observe::Observed,
    spec::{self, ValidatedSpec},
};
use crate::{
    api::{CollaSet, PodDecorationStatus, keys},
    model::{
        decoration::{Rollout, latest_revisions},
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
    pub(super) progress: PodDecorationStatus,
    pub(super) readiness: Readiness,
}

pub(super) fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> Decision {
    let decoration = &*observed.decoration;
    let mut progress = decoration.status.clone().unwrap_or_default();
    let history = History::of(decoration, &observed.revisions);
    let spec = spec::validate(decoration);
    let updated = spec
        .as_ref()
        .ok()
        .and_then(|spec| history.find(&spec.content, &progress.updated_revision));
    let rollout = Rollout::new(
        observed.decoration.clone(),
        updated.map(|revision| revision.name()),
        &observed.sets,
    );
    let first_pod = decorated_pods(observed).next();

    // The finalizer keeps the revisions while a pod has one. Without them, it could only be
    // recreated.
    let writes = match (&spec, updated) {
        _ if decoration.is_terminating() && first_pod.is_some() => Vec::new(),
        _ if decoration.is_terminating() => Vec::from_iter(Write::remove_finalizer(
            decoration,
            keys::PROTECTED_FINALIZER,
        )),
        (Err(_), _) => Vec::new(),
        _ if !decoration.has_finalizer(keys::PROTECTED_FINALIZER) => {
            Vec::from_iter(Write::add_finalizer(decoration, keys::PROTECTED_FINALIZER))
        }
        (Ok(spec), None) => store_revision(observed, spec, &history, &rollout, failures),
        (Ok(_), Some(updated)) => history.renumber_and_truncate(
            updated,
            decoration.spec.history_limit,
            revisions_in_use(observed),
        ),
    };

    // New pods wait for a new decoration until its spec has been stored as a revision, or refused.
    let is_refused = spec.is_err() || failures.iter().any(|failure| failure.reason.is_refusal());
    if decoration.is_terminating() || is_refused || updated.is_some() {
        progress.observed_generation = decoration.metadata.generation;
    }
    if let Some(updated) = updated {
        updated.name().clone_into(&mut progress.updated_revision);
        progress.collision_count = progress.collision_count.max(updated.collision_count());
    }
    counts::count(observed, &rollout, &mut progress);

    let readiness = Failure::readiness(failures).unwrap_or_else(|| match (&spec, updated) {
        _ if decoration.is_terminating() => Readiness::working(
            reasons::TERMINATING,
            first_pod.map_or("no pod has it".into(), |(set, pod)| {
                counts::describe(set, pod, "still has it")
            }),
        ),
        (Err(cause), _) => Readiness::Stalled(cause.clone()),
        (Ok(_), None) => Readiness::working(
            reasons::UPDATING,
            "the template is not stored as a revision yet",
        ),
        (Ok(_), Some(_)) => counts::readiness(observed, &rollout, &progress),
    });
    let warning = if decoration.is_terminating() {
        None
    } else {
        spec.err()
    };
    Decision {
        now,
        writes,
        warning,
        progress,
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
    let collisions = decoration
        .status
        .as_ref()
        .map_or(0, |status| status.collision_count);
    let mut create = history.create(
        decoration,
        selector,
        spec.fields.clone(),
        collisions,
        failures,
    );
    // A revision that the API server refuses in a pod would keep lost pods from being recreated.
    for set in &observed.sets {
        let is_affected = rollout.matches(&set.set.template_labels())
            || set.pods.iter().any(|pod| rollout.matches(pod.labels()));
        if is_affected && let Some(rendered) = render_draft(observed, spec, &set.set) {
            create = rendered.guard(&set.set, create, FieldValidation::Strict);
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
    let templates = observed
        .revisions
        .get(set.updated_revision())?
        .set_templates()?;
    let others = latest_revisions(&observed.all, &templates.pod.labels)
        .into_iter()
        .filter(|other| other.name != name);
    let variant = Variant::new(set.updated_revision().into(), others);
    RenderedTemplate::new(
        templates,
        &variant,
        Some((name, spec.content.decoration()?)),
        &observed.revisions,
    )
    .ok()
}

/// The pods that have any revision of the decoration.
fn decorated_pods(observed: &Observed) -> impl Iterator<Item = (&CollaSet, &Pod)> {
    let pods = observed
        .sets
        .iter()
        .flat_map(|set| set.pods.iter().map(|pod| (&*set.set, &**pod)));
    pods.filter(|(_, pod)| pod.variant.decoration(observed.decoration.name()).is_some())
}

fn revisions_in_use(observed: &Observed) -> impl Iterator<Item = &str> {
    let entries = observed
        .sets
        .iter()
        .flat_map(|set| &set.context)
        .flat_map(|context| context.entries());
    let variants = decorated_pods(observed)
        .map(|(_, pod)| &pod.variant)
        .chain(entries.map(|(_, entry)| &entry.variant));
    let in_status = observed
        .decoration
        .status
        .iter()
        .flat_map(|status| [&*status.current_revision, &status.updated_revision]);
    variants
        .filter_map(|variant| variant.decoration(observed.decoration.name()))
        .chain(in_status)
}
