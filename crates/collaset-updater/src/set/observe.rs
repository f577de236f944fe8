//! A set and all that concerns it, read once for a decision.

use std::sync::Arc;

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{FieldValidation, Write};
use jiff::Timestamp;
use kube::core::Selector;

use super::{
    claim_template,
    claim_update::ClaimUpdater,
    claims::Claims,
    goal::Goal,
    membership,
    render::{Renderer, trial_name},
    roster::{Revisions, Roster},
    update_checks::UpdateChecks,
};
use crate::{
    Options,
    api::{CollaSet, keys},
    caches::Namespace,
    claim::Claim,
    context::Context,
    decoration::Decorations,
    drain_delay::DrainDelays,
    operation::Surroundings,
    pod::Pod,
    revision::{Content, History, Revision, Variant, content},
};

pub(crate) struct Observed {
    pub(super) set: Arc<CollaSet>,
    pub(super) now: Timestamp,
    /// Every pod that the set controls.
    pub(super) pods: Vec<Arc<Pod>>,
    /// The pods of the namespace that have the control label and no controller.
    pub(super) ownerless: Vec<Arc<Pod>>,
    pub(super) context: Option<Arc<Context>>,
    pub(super) claims: Claims,
    pub(super) history: History,
    pub(super) surroundings: Surroundings,
    /// The revision of the present template, if that is valid and stored.
    pub(super) updated: Option<Arc<Revision>>,
    /// The finalizer and the revision, while either is missing.
    pub(super) preparations: Vec<Write>,
    pub(super) stage: Stage,
}

pub(super) enum Stage {
    Terminating,
    /// No pod is created or updated, and none deleted but by its own label.
    Invalid(Cause),
    Preparing,
    Running(Box<Roster>),
}

pub(crate) fn observe(
    set: Arc<CollaSet>,
    namespace: &impl Namespace,
    options: &Options,
    now: Timestamp,
) -> Observed {
    let mut observed = Observed {
        now,
        pods: namespace.pods_of(set.uid_str()),
        ownerless: namespace.pods_of(""),
        context: namespace.context(set.context_name()),
        claims: Claims::of(&set, namespace, options),
        history: History::of(&*set, namespace),
        surroundings: Surroundings::of(namespace, DrainDelays::of(&set, options)),
        updated: None,
        preparations: Vec::new(),
        stage: Stage::Terminating,
        set,
    };
    if !observed.set.is_terminating() {
        let entries = observed
            .context
            .iter()
            .flat_map(|context| context.entries_of(observed.set.name()));
        let present = entries
            .filter(|(_, entry)| !entry.is_leaving && entry.origin.is_none())
            .count();
        observed.stage = match Goal::of(&observed.set, options, present) {
            Ok((goal, content)) => observed.pursue(goal, content.as_ref(), namespace),
            Err(cause) => Stage::Invalid(cause),
        };
    }
    observed
}

impl Observed {
    /// `content` is `None` if the templates are invalid.
    fn pursue(
        &mut self,
        goal: Goal,
        content: Option<&Content>,
        namespace: &impl Namespace,
    ) -> Stage {
        let set = self.set.clone();
        self.updated = content
            .and_then(|content| self.history.find(content, set.updated_revision()))
            .cloned();
        // A template that is invalid, or that the API server has refused, must not keep the set from
        // replacing a lost pod.
        let was_tried = content.is_none()
            || set
                .status
                .as_ref()
                .is_some_and(|status| status.observed_generation == set.metadata.generation);
        let last_good = self
            .history
            .get(set.updated_revision())
            .filter(|_| was_tried);
        let updated = self.updated.as_ref().or(last_good).cloned();
        if let (None, None, Some(fault)) = (content, &updated, goal.faults.first()) {
            return Stage::Invalid(fault.clone());
        }

        if let Some(finalizer) = Write::add_finalizer(&*set, keys::SET_FINALIZER) {
            self.preparations.push(finalizer);
            return Stage::Preparing;
        }
        self.preparations = History::adoptions(&*set, set.spec.selector.as_ref(), namespace);
        // Until a revision is adopted it cannot be read, and its pods could only be recreated.
        let is_adopting = !self.preparations.is_empty();
        let (renderer, decorations) = (
            Renderer::new(namespace, goal.selector.clone()),
            Decorations::of(namespace),
        );
        if let (None, Some(content), false) = (&self.updated, content, is_adopting) {
            self.preparations
                .extend(self.new_revision(content, &goal, &renderer, &decorations));
        }
        let Some(updated) = updated else {
            return Stage::Preparing;
        };

        let current = self.current_revision(updated.name());
        let revisions = Revisions {
            updated: updated.name().into(),
            current: self.history.get(current).unwrap_or(&updated).name().into(),
            updated_is_current: current == updated.name(),
            is_frozen: self.updated.is_none() || set.spec.paused || !goal.may_update || is_adopting,
        };
        let is_outdated = self.updated.is_some() && self.history.is_overtaken(&updated);
        let selector = goal.selector.clone();
        let mut roster = Roster::gather(
            self,
            goal,
            revisions,
            UpdateChecks::of(updated, is_outdated),
        );
        let claims = self.claim_updater(&selector, &roster.revisions);
        roster.end_pairs();
        roster.settle_membership(self, namespace);
        roster.is_rollout_stuck = roster.has_reached_its_limit(&decorations);
        roster.scale(self, &claims);
        roster.aim(&renderer, &decorations, &claims);
        roster.start_updates(&renderer, &claims, &self.surroundings);
        roster.tend_pairs(&self.claims.ids());
        roster.prepare_vacancies(&renderer, self);
        Stage::Running(Box::new(roster))
    }

    pub(super) fn claim_updater<'a>(
        &'a self,
        selector: &'a Selector,
        revisions: &Revisions,
    ) -> ClaimUpdater<'a> {
        ClaimUpdater {
            claims: &self.claims,
            history: &self.history,
            selector,
            updated_is_current: revisions.updated_is_current,
        }
    }

    /// The last revision that all pods were ready on. A set that was restored without its status may be in
    /// the middle of a rollout, so it takes the revision of any pod that is not on `updated`.
    pub(super) fn current_revision<'a>(&'a self, updated: &'a str) -> &'a str {
        Some(self.set.current_revision())
            .filter(|stored| !stored.is_empty())
            .unwrap_or_else(|| {
                let pods = self.pods.iter().chain(membership::adoptable(self));
                pods.map(|pod| &*pod.variant.revision)
                    .find(|revision| *revision != updated)
                    .unwrap_or(updated)
            })
    }

    /// Only a template that the API server accepts becomes a revision, so no pod is ever deleted for a
    /// successor that cannot exist.
    fn new_revision(
        &self,
        content: &Content,
        goal: &Goal,
        renderer: &Renderer<'_, impl Namespace>,
        decorations: &Decorations,
    ) -> Option<Write> {
        let set = &*self.set;
        let collisions = set
            .status
            .as_ref()
            .map_or(0, |status| status.collision_count);
        let mut write = self.history.create(
            set,
            set.spec.selector.as_ref(),
            content::of_set(&set.spec),
            collisions,
            renderer.namespace,
        );
        let blueprint = content.blueprint()?;
        for template in &blueprint.claims {
            write = write.if_valid::<Claim>(
                &trial_name(set),
                claim_template::render(set, &goal.selector, template, 0),
            );
        }
        // With the decorations, since the template may mount a volume that one of them adds.
        let decorations = decorations.latest_for(&blueprint.pod.labels);
        let rendered =
            (renderer.decorate(blueprint, &Variant::new("trial".into(), decorations), None))
                .or_else(|_| renderer.decorate(blueprint, &Variant::new("trial".into(), []), None));
        Some(rendered.ok()?.guard(set, write, FieldValidation::Strict))
    }
}
