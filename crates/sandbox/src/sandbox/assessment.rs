//! The first part of the decision: what the observation says about the sandbox's pods, tasks and
//! pause.

use std::{collections::HashSet, ops::Deref};

use drover_api::sandbox::{ANY_POOL, ENDPOINTS_ANNOTATION};
use drover_core::{conditions::Cause, meta::MetaExt};
use serde_json::json;

use super::{
    assign,
    observe::Observed,
    own_pods,
    pause::{request, step::PauseStep},
    pods::SandboxPod,
    render,
    restore::Restore,
    spec::MAX_REPLICAS,
    tasks::TaskSummary,
};
use crate::model::{
    pod_records::{PodRecord, PodRecords},
    state::{PauseRequest, TaskOutcome},
};

/// It dereferences to the observation that it is about.
pub(super) struct Assessment<'a> {
    pub(super) observed: &'a Observed,
    /// The best pool, or why no pool fits, if the sandbox takes any pool.
    pub(super) assignment: Option<Result<String, Cause>>,
    /// The records of the sandbox's own pods, as they should be stored.
    pub(super) records: PodRecords,
    /// The names of the pods that were lost since the state annotation was stored.
    pub(super) lost: Vec<String>,
    pub(super) pause_request: Option<PauseRequest>,
    pub(super) step: PauseStep,
    pub(super) tasks: TaskSummary,
    /// Why the sandbox can get no pod at all.
    pub(super) spec_error: Option<Cause>,
    /// The error of the first missing pod whose shard patch or saved files make its template
    /// invalid.
    pub(super) shard_error: Option<Cause>,
    /// The value that the endpoints annotation should have, if it has another.
    pub(super) unpublished_endpoints: Option<String>,
}

impl Deref for Assessment<'_> {
    type Target = Observed;

    fn deref(&self) -> &Observed {
        self.observed
    }
}

impl<'a> Assessment<'a> {
    pub(super) fn new(observed: &'a Observed) -> Self {
        let sandbox = &observed.sandbox;
        let pause_request = request::latest(sandbox, &observed.stored_state);
        let step = PauseStep::of(observed, request::pending(sandbox, pause_request.as_ref()));
        let (records, lost) = match &observed.allocated {
            Some(_) if step.is_saved() || matches!(step, PauseStep::Saving) => Default::default(),
            Some(allocated) => (PodRecords::default(), allocated.lost.clone()),
            None => own_pods::compare(sandbox, &observed.stored_state, &observed.pods, &step),
        };
        let allocation_error = || observed.allocated.as_ref()?.stored.as_ref().err().cloned();
        let mut assessed = Self {
            observed,
            assignment: (sandbox.pool() == ANY_POOL).then(|| {
                assign::choose(
                    sandbox,
                    &observed.candidate_pools,
                    observed.profiles.as_deref(),
                )
            }),
            records,
            lost,
            pause_request,
            step,
            tasks: TaskSummary::new(observed),
            spec_error: sandbox.validate().err().or_else(allocation_error),
            shard_error: None,
            unpublished_endpoints: None,
        };
        let shard_error = assessed
            .patched_missing_indexes()
            .find_map(|index| render::full_template(sandbox, index).err());
        assessed.shard_error = shard_error;
        assessed.unpublished_endpoints = assessed.new_endpoints();
        assessed
    }

    /// Whether the sandbox has had all its pods, and needs none any more.
    pub(super) fn is_over(&self) -> bool {
        self.wanted() == 0 && self.sandbox.replicas() > 0
    }

    fn new_endpoints(&self) -> Option<String> {
        let is_offered = |member: &&SandboxPod| {
            // The write that releases a surplus pod must also withdraw its address. During a
            // resume, a terminating pod is the saved pod.
            let is_surplus = member.pool_pod.is_some() && member.index >= self.sandbox.replicas();
            let is_saved =
                matches!(self.step, PauseStep::Resuming(_)) && member.pod.is_terminating();
            !(self.step.withdraws_endpoints() || is_surplus || is_saved)
        };
        // The IP of a pod that has ended may belong to another tenant by now.
        let offered = self
            .active_pods()
            .filter(is_offered)
            .map(|member| &member.pod);
        let addresses: Vec<_> = offered
            .map(|pod| {
                if pod.is_finished() {
                    ""
                } else {
                    &pod.status.pod_ip
                }
            })
            .collect();
        let endpoints = json!(addresses).to_string();
        let has_changed = match self.sandbox.annotation(ENDPOINTS_ANNOTATION) {
            Some(published) => published != endpoints,
            None => addresses.iter().any(|address| !address.is_empty()),
        };
        has_changed.then_some(endpoints)
    }

    pub(super) fn has_completed(&self, index: usize) -> bool {
        self.records.0.get(&index) == Some(&PodRecord::Completed)
    }

    /// Whether the sandbox is done with its own pod at `index`, and does not replace it.
    fn is_done(&self, index: usize) -> bool {
        self.has_completed(index)
            || self
                .tasks
                .outcomes
                .get(&index)
                .is_some_and(TaskOutcome::is_pod_released)
    }

    /// How many ready pods the sandbox should have: its replicas, less the pods that it is done
    /// with.
    pub(super) fn wanted(&self) -> usize {
        let replicas = self.sandbox.replicas();
        match &self.allocated {
            Some(allocated) => allocated.current.wanted(replicas),
            None => {
                replicas
                    - (0..replicas.min(MAX_REPLICAS))
                        .filter(|index| self.is_done(*index))
                        .count()
            }
        }
    }

    /// The indexes to create a pod for. A pod that is finished or terminating still occupies its
    /// name.
    pub(super) fn missing_indexes(&self) -> impl Iterator<Item = usize> {
        let may_create = self.spec_error.is_none()
            && !self.sandbox.is_pooled()
            && self.sandbox.wants_pods()
            && self.step.allows_new_pods();
        let taken: HashSet<_> = self.pods.iter().map(|member| member.index).collect();
        let end = if may_create {
            self.sandbox.replicas()
        } else {
            0
        };
        (0..end).filter(move |index| !taken.contains(index) && !self.is_done(*index))
    }

    /// The missing indexes whose pod may differ from the others, by a shard patch or by saved
    /// files. They come first.
    pub(super) fn patched_missing_indexes(&self) -> impl Iterator<Item = usize> {
        let shards = self.sandbox.templates.pod_patch_count();
        let restored = usize::from(self.sandbox.annotation(Restore::ANNOTATION).is_some());
        self.missing_indexes()
            .take_while(move |index| *index < shards.max(restored))
    }
}
