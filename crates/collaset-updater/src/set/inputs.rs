//! The read-only inputs that all steps of a CollaSet's decision share.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::{Failure, spec};
use jiff::Timestamp;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::{observe::Observed, pvcs::Pvcs, render::Renderer, spec::ValidatedSpec};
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
    /// `spec.selector`, or `None` if it is missing or cannot be parsed.
    pub(super) selector: Option<Selector>,
    /// The set's ControllerRevisions.
    pub(super) history: History<'a>,
    pub(super) pvcs: Pvcs<'a>,
    /// Computes the writes that take a pod out of service, change it and bring it back.
    pub(super) operations: Operations<'a>,
    /// The ownerless pods that a set of this name has created and has not excluded. A restore from
    /// a backup leaves such pods, and so does `kubectl delete --cascade=orphan`.
    pub(super) adoptable_pods: Vec<&'a Arc<Pod>>,
    pub(super) failures: &'a [Failure],
    pub(super) now: Timestamp,
}

impl<'a> Inputs<'a> {
    pub(super) fn new(observed: &'a Observed, failures: &'a [Failure], now: Timestamp) -> Self {
        let set = &*observed.set;
        let selector = set.spec.selector.as_ref();
        let selector = selector.and_then(|selector| spec::selector("", selector).ok());
        let is_selected = |pod: &Pod| {
            selector
                .as_ref()
                .is_some_and(|selector| selector.matches(pod.labels()))
        };
        let adoptable_pods = observed.ownerless_pods.iter().filter(|pod| {
            pod.instance_id.is_some()
                && !pod.has_label(keys::ORPHANED_LABEL)
                && !pod.is_terminating()
                && History::is_named_after(set, &pod.variant.revision)
                && is_selected(pod)
        });
        let delays = DrainDelays::of(set, &observed.options);
        Self {
            observed,
            set,
            history: History::of(set, &observed.revisions),
            pvcs: Pvcs::of(observed, selector.as_ref()),
            operations: Operations::new(&observed.rules, &observed.services, delays, failures, now),
            adoptable_pods: adoptable_pods.collect(),
            selector,
            failures,
            now,
        }
    }

    /// The pods that the set controls or is about to adopt.
    pub(super) fn members(&self) -> impl Iterator<Item = &'a Arc<Pod>> {
        let adoptable = self.adoptable_pods.iter().copied();
        self.observed.pods.iter().chain(adoptable)
    }

    /// The last revision on which all pods were ready. A set that was restored without its status
    /// may be in the middle of a rollout, so it uses the revision of any pod that is not on
    /// `updated`.
    pub(super) fn current_revision<'r>(&'r self, updated: &'r str) -> &'r str {
        let mut of_pods = self.members().map(|pod| &*pod.variant.revision);
        match self.set.current_revision() {
            "" => of_pods.find(|name| *name != updated).unwrap_or(updated),
            stored => stored,
        }
    }

    /// The current time, formatted as the value of a label.
    pub(super) fn timestamp(&self) -> String {
        lifecycle::timestamp(self.now)
    }
}

/// The desired state of a set that has a revision from which it can create pods.
pub(super) struct Desired<'a> {
    pub(super) inputs: &'a Inputs<'a>,
    pub(super) spec: ValidatedSpec,
    /// The revision of the template in the spec, or else the last valid revision.
    pub(super) updated_revision: &'a LazyRevision,
    /// The name of `updated_revision`.
    pub(super) updated: Arc<str>,
    /// The name of the last revision on which all pods were ready.
    pub(super) current: Arc<str>,
    /// Whether the template is that of the current revision, as in a rollback or between rollouts.
    pub(super) updated_is_current: bool,
    /// Whether the template in the spec is valid and stored as a revision.
    pub(super) is_template_stored: bool,
    /// If this is false, only the updates that have already begun continue.
    pub(super) may_start_updates: bool,
    pub(super) renderer: Renderer<'a>,
    /// The rollouts of the namespace's PodDecorations, which add containers and other fields to
    /// pods.
    pub(super) decorations: Rollouts,
}
