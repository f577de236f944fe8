//! The first part of the decision: the state of the sandbox's pods, tasks and pause, as derived from
//! the observation. The writes and the status are both decided from it.

use std::{collections::HashSet, ops::Deref};

use drover_api::sandbox::{ANY_POOL, ENDPOINTS_ANNOTATION, PauseReason};
use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use jiff::Timestamp;
use serde_json::json;

use super::{
    assign, children,
    idle::Idleness,
    node_drain::NodeDrain,
    observe::Observed,
    own_pods,
    pause::{automatic::DuePauses, request, step::PauseStep},
    pods::SandboxPod,
    render,
    spec::MAX_REPLICAS,
    tasks::TaskSummary,
};
use crate::model::{
    network::PolicyChange,
    pod_records::{PodRecord, PodRecords},
    restore::Restore,
    state::PauseRequest,
};

/// The facts that follow from an observation. It dereferences to that observation.
pub(super) struct Assessment<'a> {
    pub(super) observed: &'a Observed,
    /// The best Pool, or why no Pool fits, if `spec.poolRef` is `*`.
    pub(super) assignment: Option<Result<String, Cause>>,
    /// The records of the pods that the sandbox has created, as they should be stored.
    pub(super) records: PodRecords,
    /// The names of the pods that were lost since the sandbox's annotations were last written.
    pub(super) lost: Vec<String>,
    pub(super) pause_request: Option<PauseRequest>,
    pub(super) step: PauseStep,
    /// What asks for a pause, if one starts now.
    pub(super) pause_reason: PauseReason,
    pub(super) tasks: TaskSummary,
    pub(super) idleness: Idleness,
    pub(super) node_drain: NodeDrain,
    pub(super) policy: PolicyChange,
    /// Why the sandbox can get no pod at all.
    pub(super) spec_error: Option<Cause>,
    /// The value that the endpoints annotation, which lists the pods' IPs for clients, should have.
    /// It is `None` if the annotation is up to date.
    pub(super) unpublished_endpoints: Option<String>,
}

impl Deref for Assessment<'_> {
    type Target = Observed;

    fn deref(&self) -> &Observed {
        self.observed
    }
}

impl<'a> Assessment<'a> {
    pub(super) fn new(observed: &'a Observed, now: Timestamp) -> Self {
        let (sandbox, inputs) = (&observed.sandbox, &observed.inputs);
        let pause_request = request::latest(sandbox, &observed.stored_state);
        let requested = request::pending(sandbox, pause_request.as_ref());
        let (tasks, node_drain) = (TaskSummary::new(observed), NodeDrain::of(observed, now));
        let idleness = Idleness::of(observed, &tasks, requested == Some(false), now);
        let due = DuePauses {
            idle: idleness.pause_due_since(),
            node_drain: node_drain.move_due_since(),
        };
        let automatic = due.reason_to_pause(sandbox).filter(|_| requested.is_none());
        let request = requested
            .or(automatic.and(Some(true)))
            .or(due.should_resume(sandbox, now).then_some(false));
        let step = PauseStep::of(observed, request);
        let (records, lost) = if !sandbox.is_pooled() {
            own_pods::compare(observed, &step)
        } else if step.is_saved() || matches!(step, PauseStep::Saving) {
            Default::default()
        } else {
            (PodRecords::default(), observed.allocated.lost.clone())
        };
        let (pools, profiles) = (&inputs.candidate_pools, inputs.profiles.as_deref());
        let takes_any_pool = sandbox.pool() == ANY_POOL;
        Self {
            observed,
            assignment: takes_any_pool.then(|| assign::choose(sandbox, pools, profiles)),
            records,
            lost,
            pause_request,
            pause_reason: automatic.unwrap_or_default(),
            tasks,
            idleness,
            node_drain,
            policy: children::policy_change(observed),
            spec_error: sandbox
                .validate()
                .err()
                .or(observed.allocated.error.clone()),
            unpublished_endpoints: unpublished_endpoints(observed, &step),
            step,
        }
    }

    /// What has to be ready before a pod is created: the snapshot of a fork, or the NetworkPolicy.
    pub(super) fn blocker(&self) -> Option<&Readiness> {
        self.sandbox
            .fork
            .as_ref()
            .err()
            .or(self.policy.blocker.as_ref())
    }

    /// Whether every pod of the sandbox has completed or was released, so that it needs none.
    pub(super) fn needs_no_more_pods(&self) -> bool {
        self.wanted_pods() == 0 && self.sandbox.replicas() > 0
    }

    /// Whether the main container of the pod at `index` has exited with code 0.
    pub(super) fn has_completed(&self, index: usize) -> bool {
        self.records.0.get(&index) == Some(&PodRecord::Completed)
    }

    /// The pods that are not released and have not completed.
    pub(super) fn uncompleted_pods(&self) -> impl Iterator<Item = &'a SandboxPod> {
        let pods = self.observed.active_pods();
        pods.filter(|pod| !self.has_completed(pod.index))
    }

    /// Whether a sandbox that creates its pods should have one at `index`. A pod is not replaced if
    /// it has completed, or was deleted because its task had ended.
    fn needs_pod_at(&self, index: usize) -> bool {
        let outcome = self.tasks.outcomes.get(&index);
        !self.has_completed(index) && outcome.is_none_or(|outcome| !outcome.is_pod_released())
    }

    /// How many ready pods the sandbox should have: its replicas, less the pods that it does not
    /// replace, and at most `maxParallel`.
    pub(super) fn wanted_pods(&self) -> usize {
        let replicas = self.sandbox.replicas();
        let remaining = if self.sandbox.is_pooled() {
            self.allocated.lists.wanted(replicas)
        } else {
            let indexes = 0..replicas.min(MAX_REPLICAS);
            replicas - indexes.filter(|index| !self.needs_pod_at(*index)).count()
        };
        remaining.min(self.sandbox.max_pods())
    }

    /// The indexes to create a pod for. A pod that is finished or terminating still occupies its
    /// name.
    pub(super) fn missing_indexes(&self) -> impl Iterator<Item = usize> {
        let sandbox = &self.sandbox;
        let may_create = self.spec_error.is_none()
            && self.blocker().is_none()
            && !sandbox.is_pooled()
            && sandbox.wants_pods()
            && self.step.allows_new_pods();
        let taken: HashSet<_> = self.pods.iter().map(|pod| pod.index).collect();
        let end = if may_create { sandbox.replicas() } else { 0 };
        let unfinished = self.pods.iter().filter(|pod| !pod.is_finished()).count();
        (0..end)
            .filter(move |index| !taken.contains(index) && self.needs_pod_at(*index))
            .take(sandbox.max_pods().saturating_sub(unfinished))
    }

    /// The missing indexes whose pod may differ from the others, because it has an entry in
    /// `spec.shardPatches` or starts from a snapshot. They are the first of the missing indexes.
    pub(super) fn patched_missing_indexes(&self) -> impl Iterator<Item = usize> {
        let patched = self.sandbox.templates.pod_patch_count();
        let restored = usize::from(self.sandbox.annotation(Restore::ANNOTATION).is_some());
        self.missing_indexes()
            .take_while(move |index| *index < patched.max(restored))
    }

    /// The first template error among the pods of [`Self::patched_missing_indexes`].
    pub(super) fn patched_pod_error(&self) -> Option<Cause> {
        self.patched_missing_indexes()
            .find_map(|index| render::full_template(&self.sandbox, index).err())
    }
}

fn unpublished_endpoints(observed: &Observed, step: &PauseStep) -> Option<String> {
    let mut addresses = Vec::new();
    for pod in observed.active_pods() {
        // The write that releases a surplus pod to its Pool must also remove the pod's address.
        let is_surplus = pod.pool_pod.is_some() && pod.index >= observed.sandbox.replicas();
        // During a resume, a terminating pod is the pod that the pause has saved.
        let is_saved = matches!(step, PauseStep::Resuming(_)) && pod.is_terminating();
        if !(step.removes_endpoints() || is_surplus || is_saved) {
            // The IP of a pod that has ended may belong to another tenant.
            let ip = &*pod.status.pod_ip;
            addresses.push(if pod.is_finished() { "" } else { ip });
        }
    }
    let endpoints = json!(addresses).to_string();
    let has_changed = match observed.sandbox.annotation(ENDPOINTS_ANNOTATION) {
        Some(published) => published != endpoints,
        None => addresses.iter().any(|address| !address.is_empty()),
    };
    has_changed.then_some(endpoints)
}
