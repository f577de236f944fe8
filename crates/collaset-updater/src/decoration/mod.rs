//! PodDecorations. Their controller keeps their revisions and their status; sets put them into pods.

mod apply;
mod goal;
mod rollout;
mod status;

use std::sync::Arc;

pub(crate) use apply::{apply, put, with_defaults};
use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
};
use drover_runtime::{Controller, Failure, Manager, Plan, Write};
use jiff::Timestamp;
use kube::{ResourceExt, core::SelectorExt};
use rollout::Rollout;
pub(crate) use rollout::{Decorations, Place};
pub(crate) use status::status;

use crate::{
    api::{CollaSet, PodDecoration, PodDecorationStatus, keys},
    caches::{Caches, Namespace, keys_of},
    context::Context,
    pod::Pod,
    revision::{Content, History, Revision, content},
    set::guard_decoration,
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches) {
    let (for_pods, for_sets) = (caches.clone(), caches.clone());
    manager
        .control(&caches.decorations, PodDecorations(caches.clone()))
        .wake_controller_of(&caches.revisions)
        .wake_on(&caches.pods, move |pod| {
            keys_of(for_pods.beside(pod).decorations(), |_| {
                pod.set_name().is_some()
            })
        })
        .wake_on(&caches.sets, move |set| {
            keys_of(for_sets.beside(set).decorations(), |_| true)
        });
}

struct PodDecorations(Caches);

pub(crate) struct Observed {
    decoration: Arc<PodDecoration>,
    history: History,
    updated: Result<Updated, Cause>,
    rollout: Rollout,
    sets: Vec<Members>,
}

/// The revision of a valid spec.
enum Updated {
    Stored(Arc<Revision>),
    /// These writes bring it about.
    Missing(Vec<Write>),
}

/// A set, and its live pods.
struct Members {
    set: Arc<CollaSet>,
    context: Option<Arc<Context>>,
    pods: Vec<Arc<Pod>>,
}

pub(crate) fn observe(decoration: Arc<PodDecoration>, namespace: &impl Namespace) -> Observed {
    let history = History::of(&*decoration, namespace);
    let updated = updated(&decoration, &history, namespace);
    let (name, is_stored) = match &updated {
        Ok(Updated::Stored(revision)) => (revision.name().to_owned(), true),
        _ => (
            decoration
                .status
                .as_ref()
                .map(|status| status.updated_revision.clone())
                .unwrap_or_default(),
            false,
        ),
    };
    let members = |set: Arc<CollaSet>| Members {
        context: namespace.context(set.context_name()),
        pods: namespace
            .pods_of(set.uid_str())
            .into_iter()
            .filter(|pod| pod.is_live())
            .collect(),
        set,
    };
    let sets = namespace.sets().into_iter().map(members).collect();
    Observed {
        rollout: Rollout::new(decoration.clone(), name, is_stored, namespace),
        decoration,
        history,
        updated,
        sets,
    }
}

fn updated(
    decoration: &PodDecoration,
    history: &History,
    namespace: &impl Namespace,
) -> Result<Updated, Cause> {
    goal::pace(decoration)?;
    let fields = content::of_decoration(&decoration.spec);
    let status = decoration.status.as_ref();
    let in_status = status.map_or("", |status| &status.updated_revision);
    let content = Content::parse_decoration(&fields)?;
    if let Some(stored) = history.find(&content, in_status) {
        return Ok(Updated::Stored(stored.clone()));
    }
    let (selector, collisions) = (
        decoration.spec.selector.as_ref(),
        status.map_or(0, |status| status.collision_count),
    );
    let mut writes = History::adoptions(decoration, selector, namespace);
    if let (true, Some(decor)) = (writes.is_empty(), content.decor()) {
        // A revision that no pod can have would keep lost pods from coming back.
        let (matcher, others) = (goal::selector(decoration)?, Decorations::of(namespace));
        let is_matched = |pod: &Arc<Pod>| {
            pod.is_live()
                && matcher
                    .as_ref()
                    .is_some_and(|matcher| matcher.matches(pod.labels()))
        };
        let affected = namespace.sets().into_iter().filter(|set| {
            matcher
                .as_ref()
                .is_some_and(|matcher| matcher.matches(&set.template_labels()))
                || namespace.pods_of(set.uid_str()).iter().any(is_matched)
        });
        let create = history.create(decoration, selector, fields, collisions, namespace);
        writes.push(affected.fold(create, |write, set| {
            guard_decoration(write, &set, (decoration.name(), decor), &others, namespace)
        }));
    }
    Ok(Updated::Missing(writes))
}

impl Observed {
    /// The pods that have some revision of the decoration.
    fn bearers(&self) -> impl Iterator<Item = (&CollaSet, &Pod)> {
        let pods = self
            .sets
            .iter()
            .flat_map(|members| members.pods.iter().map(|pod| (&*members.set, &**pod)));
        pods.filter(|(_, pod)| pod.variant.decoration(self.decoration.name()).is_some())
    }

    fn revisions_in_use(&self) -> impl Iterator<Item = &str> {
        let entries = self
            .sets
            .iter()
            .flat_map(|members| &members.context)
            .flat_map(|context| context.entries());
        let variants = self
            .bearers()
            .map(|(_, pod)| &pod.variant)
            .chain(entries.map(|(_, entry)| &entry.variant));
        let in_status = self
            .decoration
            .status
            .iter()
            .flat_map(|status| [&*status.current_revision, &status.updated_revision]);
        variants
            .filter_map(|variant| variant.decoration(self.decoration.name()))
            .chain(in_status)
    }
}

pub(crate) fn plan(observed: &Observed) -> Plan {
    let (decoration, plan) = (&*observed.decoration, Plan::default());
    if decoration.is_terminating() {
        let is_unused = observed.bearers().next().is_none();
        return plan.write(
            Write::remove_finalizer(decoration, keys::PROTECTED_FINALIZER).filter(|_| is_unused),
        );
    }
    // Its revisions must outlive it while a pod has one, or that pod could only be recreated.
    match (
        &observed.updated,
        Write::add_finalizer(decoration, keys::PROTECTED_FINALIZER),
    ) {
        (Err(cause), _) => plan.warn([cause.clone()]),
        (Ok(_), Some(finalizer)) => plan.write([finalizer]),
        (Ok(Updated::Missing(writes)), None) => plan.write(writes.clone()),
        (Ok(Updated::Stored(updated)), None) => plan.write(observed.history.tend(
            updated,
            decoration.spec.history_limit,
            observed.revisions_in_use(),
        )),
    }
}

impl Controller for PodDecorations {
    type Object = PodDecoration;
    type Observed = Observed;
    const NAME: &'static str = "poddecoration";

    fn observe(&self, decoration: Arc<PodDecoration>) -> Observed {
        observe(decoration.clone(), &self.0.beside(&*decoration))
    }

    fn decide(observed: &Observed, _: Timestamp) -> Plan {
        plan(observed)
    }

    fn status(
        observed: &Observed,
        failures: &[Failure],
        now: Timestamp,
    ) -> Option<PodDecorationStatus> {
        Some(status(observed, failures, now))
    }

    fn is_milestone(old: &PodDecorationStatus, new: &PodDecorationStatus) -> bool {
        !conditions::same_verdicts(&old.conditions, &new.conditions)
            || old.current_revision != new.current_revision
            // Sets wait for these two.
            || old.updated_revision != new.updated_revision
            || old.observed_generation != new.observed_generation
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_sets_wait_for_is_stored_at_once() {
        let after = |change| {
            let status = serde_json::from_value(change).unwrap();
            PodDecorations::is_milestone(&PodDecorationStatus::default(), &status)
        };
        assert!(after(serde_json::json!({"updatedRevision": "d-1"})));
        assert!(after(serde_json::json!({"observedGeneration": 2})));
        assert!(!after(serde_json::json!({"matchedPods": 2})));
    }
}
