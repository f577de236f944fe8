//! The read-only inputs of the steps of a decision.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::{Failure, spec};
use jiff::Timestamp;
use kube::{ResourceExt, core::SelectorExt};

use super::{
    observe::Observed, pvc_update::PvcUpdater, pvcs::Pvcs, render::Renderer, spec::ValidatedSpec,
};
use crate::{
    api::{CollaSet, keys},
    model::{
        decoration::Rollouts,
        drain_delay::DrainDelays,
        lifecycle,
        operation::Operations,
        pod::Pod,
        revision::{History, LazyRevision},
    },
};

/// The inputs that every set has, even one that is terminating or has an invalid spec.
pub(super) struct Inputs<'a> {
    pub(super) observed: &'a Observed,
    pub(super) set: &'a CollaSet,
    pub(super) history: History<'a>,
    pub(super) pvcs: Pvcs,
    pub(super) operations: Operations<'a>,
    /// The ownerless pods that a set of this name has created and has not excluded. A restore from
    /// a backup and an orphaning deletion leave such pods.
    pub(super) adoptable_pods: Vec<&'a Arc<Pod>>,
    pub(super) failures: &'a [Failure],
    pub(super) now: Timestamp,
}

impl<'a> Inputs<'a> {
    pub(super) fn new(observed: &'a Observed, failures: &'a [Failure], now: Timestamp) -> Self {
        let set = &*observed.set;
        let selector = set
            .spec
            .selector
            .as_ref()
            .and_then(|selector| spec::selector("", selector).ok());
        let is_adoptable = |pod: &&Arc<Pod>| {
            pod.instance_id.is_some()
                && !pod.has_label(keys::ORPHANED)
                && !pod.is_terminating()
                && History::is_named_after(set, &pod.variant.revision)
                && selector
                    .as_ref()
                    .is_some_and(|selector| selector.matches(pod.labels()))
        };
        let delays = DrainDelays::of(set, &observed.options);
        Self {
            observed,
            set,
            history: History::of(set, &observed.revisions),
            pvcs: Pvcs::of(observed),
            operations: Operations::new(&observed.rules, &observed.services, delays, failures, now),
            adoptable_pods: observed
                .ownerless_pods
                .iter()
                .filter(is_adoptable)
                .collect(),
            failures,
            now,
        }
    }

    /// The pods that the set controls or is about to adopt.
    pub(super) fn members(&self) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.observed
            .pods
            .iter()
            .chain(self.adoptable_pods.iter().copied())
    }

    /// The last revision on which all pods were ready. A set that was restored without its status
    /// may be in the middle of a rollout, so it uses the revision of any pod that is not on
    /// `updated`.
    pub(super) fn current_revision<'r>(&'r self, updated: &'r str) -> &'r str {
        match self.set.current_revision() {
            "" => self
                .members()
                .map(|pod| &*pod.variant.revision)
                .find(|revision| *revision != updated)
                .unwrap_or(updated),
            stored => stored,
        }
    }

    /// The value for a label whose presence is all that matters.
    pub(super) fn timestamp(&self) -> String {
        lifecycle::timestamp(self.now)
    }
}

/// The further inputs of a set that has a revision from which it can create pods.
pub(super) struct Desired<'a> {
    pub(super) inputs: &'a Inputs<'a>,
    pub(super) spec: ValidatedSpec,
    /// The revision of the present template, or else the last valid revision.
    pub(super) updated_revision: &'a LazyRevision,
    /// The name of `updated_revision`.
    pub(super) updated: Arc<str>,
    /// The name of the last revision on which all pods were ready.
    pub(super) current: Arc<str>,
    /// The template is that of the current revision, as in a rollback or between rollouts.
    pub(super) updated_is_current: bool,
    /// The present template is valid and stored as a revision.
    pub(super) is_template_stored: bool,
    /// No update may start.
    pub(super) is_frozen: bool,
    pub(super) renderer: Renderer<'a>,
    pub(super) decorations: Rollouts,
}

impl Desired<'_> {
    pub(super) fn pvc_updater(&self) -> PvcUpdater<'_> {
        PvcUpdater {
            pvcs: &self.inputs.pvcs,
            history: &self.inputs.history,
            spec: &self.spec,
            updated_is_current: self.updated_is_current,
        }
    }
}
