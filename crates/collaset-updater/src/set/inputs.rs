//! The read-only inputs that all steps of a CollaSet's decision share.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::{Failure, spec};
use jiff::{SignedDuration, Timestamp};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::{
    observe::Observed,
    pvcs::Pvcs,
    render::Renderer,
    rollout::{Direction, Rollout},
    spec::ValidatedSpec,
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
    /// The failed writes, without those in `pull_pod_failures`.
    pub(super) failures: &'a [Failure],
    /// The failed writes to the pods that pull images.
    pub(super) pull_pod_failures: &'a [Failure],
    pub(super) now: Timestamp,
}

impl<'a> Inputs<'a> {
    pub(super) fn new(
        observed: &'a Observed,
        [failures, pull_pod_failures]: [&'a [Failure]; 2],
        now: Timestamp,
    ) -> Self {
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
            pull_pod_failures,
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

    /// When `pod` will have been ready for `minReadySeconds`, if that is still ahead.
    pub(super) fn min_ready_end(&self, pod: &Pod) -> Option<Timestamp> {
        let seconds = Some(self.set.spec.min_ready_seconds).filter(|seconds| *seconds > 0)?;
        let end = pod
            .view
            .ready_since()?
            .0
            .checked_add(SignedDuration::from_secs(seconds.into()));
        end.ok().filter(|end| *end > self.now)
    }

    /// Whether `pod` is in service, and has been ready for `minReadySeconds`.
    pub(super) fn is_available(&self, pod: &Pod) -> bool {
        pod.is_available() && self.min_ready_end(pod).is_none()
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
    /// The revision of the template in the spec, or else the last valid revision. After a failed rollout it is
    /// the current revision.
    pub(super) updated_revision: &'a LazyRevision,
    /// The name of `updated_revision`.
    pub(super) updated: Arc<str>,
    /// The name of the last revision on which all pods were ready.
    pub(super) current: Arc<str>,
    /// Whether the template is that of the current revision, as in a rollback or between rollouts.
    pub(super) updated_is_current: bool,
    pub(super) direction: Direction<'a>,
    /// How many pods stay on old revisions, because of `byPartition` or of the rollout's step.
    pub(super) partition: usize,
    /// Whether the rollout is in one of its steps.
    pub(super) is_in_step: bool,
    /// Whether the template in the spec is valid and stored as a revision.
    pub(super) is_template_stored: bool,
    /// If this is false, only the updates that have already begun continue.
    pub(super) may_start_updates: bool,
    pub(super) renderer: Renderer<'a>,
    /// The rollouts of the namespace's PodDecorations, which add containers and other fields to
    /// pods.
    pub(super) decorations: Rollouts,
}

impl<'a> Desired<'a> {
    /// `updated` is the revision of the template in the spec if `is_template_stored`, and else the last valid one.
    pub(super) fn new(
        inputs: &'a Inputs<'a>,
        spec: ValidatedSpec,
        mut updated: &'a LazyRevision,
        is_template_stored: bool,
        rollout: Option<&Rollout<'a>>,
    ) -> Self {
        let (observed, current) = (inputs.observed, inputs.current_revision(updated.name()));
        let direction = rollout.map_or(Direction::Forward, |rollout| rollout.direction);
        if let Direction::Back(revision) = direction {
            updated = revision;
        }
        let revisions = &observed.revisions;
        let mut desired = Self {
            inputs,
            updated_revision: updated,
            updated: updated.name().into(),
            current: inputs.history.get(current).unwrap_or(updated).name().into(),
            updated_is_current: current == updated.name(),
            partition: 0,
            is_in_step: false,
            is_template_stored,
            direction,
            may_start_updates: match direction {
                Direction::Forward => {
                    is_template_stored && spec.may_update && !inputs.set.spec.paused
                }
                Direction::Stopped => false,
                // Neither a pause nor a mistake in the spec may keep pods on a revision that has failed.
                Direction::Back(_) => true,
            },
            renderer: Renderer::new(revisions, spec.selector.clone()),
            decorations: Rollouts::new(
                &observed.decorations,
                revisions,
                &observed.partitioned_sets,
            ),
            spec,
        };
        desired.set_partition(rollout);
        desired
    }

    pub(super) fn set_partition(&mut self, rollout: Option<&Rollout<'_>>) {
        let step_size = rollout.and_then(|rollout| rollout.step_size(&self.spec.update));
        self.is_in_step = step_size.is_some();
        self.partition =
            step_size.map_or(self.spec.update.partition, |size| self.spec.replicas - size);
    }
}
