//! A set and all that concerns it, read once for a decision.

use std::sync::Arc;

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::Write;
use jiff::Timestamp;

use super::{
    claims::{self, Claims},
    goal::Goal,
    render::{Renderer, trial_name},
    roster::{Revisions, Roster},
};
use crate::{
    api::{CollaSet, keys},
    caches::Namespace,
    claim::Claim,
    context::Context,
    decoration::Decorations,
    operation::Surroundings,
    pod::Pod,
    revision::{Content, History, Revision, Variant, content},
};

pub(crate) struct Observed {
    pub(super) set: Arc<CollaSet>,
    pub(super) now: Timestamp,
    /// Every pod that the set controls.
    pub(super) pods: Vec<Arc<Pod>>,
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

pub(crate) fn observe(set: Arc<CollaSet>, namespace: &impl Namespace, now: Timestamp) -> Observed {
    let mut observed = Observed {
        now,
        pods: namespace.pods_of(set.id()),
        context: namespace.context(set.context_name()),
        claims: Claims::of(&set, namespace),
        history: History::of(&*set, namespace),
        surroundings: Surroundings::of(namespace),
        updated: None,
        preparations: Vec::new(),
        stage: Stage::Terminating,
        set,
    };
    if !observed.set.is_terminating() {
        observed.stage = match Goal::of(&observed.set) {
            Ok((goal, content)) => observed.pursue(goal, &content, namespace),
            Err(cause) => Stage::Invalid(cause),
        };
    }
    observed
}

impl Observed {
    fn pursue(&mut self, goal: Goal, content: &Content, namespace: &impl Namespace) -> Stage {
        let set = self.set.clone();
        self.updated = self.history.find(content, set.updated_revision()).cloned();
        if let Some(finalizer) = Write::add_finalizer(&*set, keys::SET_FINALIZER) {
            self.preparations.push(finalizer);
            return Stage::Preparing;
        }
        let (renderer, decorations) =
            (Renderer::new(namespace, goal.selector.clone()), Decorations::of(namespace));
        if self.updated.is_none() {
            self.preparations = History::adoptions(&*set, set.spec.selector.as_ref(), namespace);
            if self.preparations.is_empty() {
                self.preparations.extend(self.new_revision(content, &goal, &renderer, &decorations));
            }
        }

        // A template that the API server has refused must not keep the set from replacing a lost pod.
        let was_tried =
            set.status.as_ref().is_some_and(|status| status.observed_generation == set.metadata.generation);
        let last_good = self.history.get(set.updated_revision()).filter(|_| was_tried);
        let Some(updated) = self.updated.as_ref().or(last_good) else { return Stage::Preparing };
        let revisions = Revisions {
            updated: updated.name().into(),
            current: self.history.get(set.current_revision()).unwrap_or(updated).name().into(),
            is_frozen: self.updated.is_none() || set.spec.paused,
        };
        let mut roster = Roster::gather(self, goal, revisions);
        roster.end_pairs();
        roster.settle_membership(self, namespace);
        roster.scale(self);
        roster.aim(&renderer, &decorations);
        roster.start_updates(&renderer);
        roster.tend_pairs(&self.claims.ids());
        roster.prepare_vacancies(&renderer);
        Stage::Running(Box::new(roster))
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
        let collisions = set.status.as_ref().map_or(0, |status| status.collision_count);
        let mut write = self.history.create(
            set,
            set.spec.selector.as_ref(),
            content::of_set(&set.spec),
            collisions,
            renderer.namespace,
        );
        let blueprint = content.blueprint()?;
        for template in &blueprint.claims {
            write =
                write.if_valid::<Claim>(&trial_name(set), claims::render(set, &goal.selector, template, 0));
        }
        // With the decorations, since the template may mount a volume that one of them adds.
        let decorations = decorations.latest_for(&blueprint.pod.labels);
        let rendered = (renderer.decorate(blueprint, &Variant::new("trial".into(), decorations), None))
            .or_else(|_| renderer.decorate(blueprint, &Variant::new("trial".into(), []), None));
        Some(rendered.ok()?.guard(set, write))
    }
}
