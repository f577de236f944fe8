//! What each held pod is to the sandbox that holds it, and which sandboxes wait for pods.

use std::{collections::HashMap, sync::Arc};

use drover_api::sandbox::{BatchSandbox, ENDPOINTS_ANNOTATION, SandboxPhase, TASK_FINALIZER};
use drover_core::meta::MetaExt;
use drover_runtime::Undecodable;

use crate::model::{
    allocation::{Allocation, MAX_POOLED},
    pool_pod::{Holder, PoolPod},
    state::StateAnnotation,
};

pub(super) type FoundSandbox = Result<Arc<BatchSandbox>, Arc<Undecodable>>;

pub(super) struct HeldPod {
    pub(super) pod: Arc<PoolPod>,
    pub(super) holder: Holder,
    pub(super) state: HeldState,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum HeldState {
    /// The holder has not published the pod to its user yet.
    Granted,
    InUse,
    /// The pod is released or has ended, but may still run a task or be among its holder's
    /// endpoints.
    Stopping,
    /// The pod is released, runs no task, and can be recycled.
    Released,
    /// The holder is gone, so it is unknown what runs in the pod.
    Orphaned,
    /// The pod has ended, or its holder has left the pool.
    Unusable,
}

pub(super) struct WaitingSandbox {
    pub(super) sandbox: Arc<BatchSandbox>,
    pub(super) allocation: Allocation,
    pub(super) shortfall: usize,
}

/// Sorts the held pods by state, and lists the sandboxes that lack pods.
pub(super) struct Holders {
    /// The pool's own sandboxes come first, oldest first. Other holders are appended when they are
    /// found.
    entries: Vec<SandboxEntry>,
    own_count: usize,
    positions_by_uid: HashMap<String, usize>,
}

impl Holders {
    pub(super) fn new(sandboxes: Vec<Arc<BatchSandbox>>) -> Self {
        let uids = sandboxes.iter().map(|sandbox| sandbox.uid_str().to_owned());
        Self {
            own_count: sandboxes.len(),
            positions_by_uid: uids.zip(0..).collect(),
            entries: sandboxes.into_iter().map(SandboxEntry::new).collect(),
        }
    }

    /// Each sandbox with its allocation, if that can be read.
    pub(super) fn allocations(&self) -> impl Iterator<Item = (&BatchSandbox, Option<&Allocation>)> {
        self.entries
            .iter()
            .map(|entry| (&*entry.sandbox, entry.allocation.as_ref()))
    }

    /// Counts `pod` for its holder, and returns the pod's state.
    pub(super) fn add_pod(
        &mut self,
        pod: &PoolPod,
        holder: &Holder,
        find_sandbox: &dyn Fn(&str) -> Option<FoundSandbox>,
    ) -> HeldState {
        if let Some(position) = self.positions_by_uid.get(&holder.uid) {
            return self.entries[*position].add_pod(pod);
        }
        match former_sandbox(holder, find_sandbox(&holder.name)) {
            Ok(sandbox) => {
                self.positions_by_uid
                    .insert(holder.uid.clone(), self.entries.len());
                self.entries
                    .push_mut(SandboxEntry::new(sandbox))
                    .add_pod(pod)
            }
            Err(state) => state,
        }
    }

    /// The pool's sandboxes that lack pods. `is_elsewhere` says whether a pod is alive in another
    /// pool.
    pub(super) fn into_waiting(self, is_elsewhere: impl Fn(&str) -> bool) -> Vec<WaitingSandbox> {
        let own = self.entries.into_iter().take(self.own_count);
        own.filter_map(|entry| entry.into_waiter(&is_elsewhere))
            .collect()
    }
}

/// Finds a holder whose `poolRef` no longer names this pool. If the sandbox cannot be used, the
/// error is the pod's state.
fn former_sandbox(
    holder: &Holder,
    found: Option<FoundSandbox>,
) -> Result<Arc<BatchSandbox>, HeldState> {
    match found {
        Some(Err(unreadable)) if unreadable.uid() == holder.uid => Err(HeldState::InUse),
        Some(Ok(sandbox)) if sandbox.uid_str() == holder.uid && sandbox.has_left_pool() => {
            Err(HeldState::Unusable)
        }
        Some(Ok(sandbox)) if sandbox.uid_str() == holder.uid => Ok(sandbox),
        _ => Err(HeldState::Orphaned),
    }
}

struct SandboxEntry {
    sandbox: Arc<BatchSandbox>,
    allocation: Option<Allocation>,
    stored_state: StateAnnotation,
    indexes: HashMap<String, usize>,
    pods_in_use: usize,
}

impl SandboxEntry {
    fn new(sandbox: Arc<BatchSandbox>) -> Self {
        let (allocation, stored_state) = Allocation::of(&sandbox);
        let indexes = allocation
            .iter()
            .flat_map(|lists| lists.pods.iter().cloned().enumerate().rev());
        let indexes = indexes.map(|(index, pod)| (pod, index)).collect();
        Self {
            sandbox,
            indexes,
            allocation: allocation.ok(),
            stored_state,
            pods_in_use: 0,
        }
    }

    /// Counts `pod` for this sandbox, and returns the pod's state.
    fn add_pod(&mut self, pod: &PoolPod) -> HeldState {
        let sandbox = &*self.sandbox;
        let index = self.indexes.get(pod.name());
        let is_released = self
            .allocation
            .as_ref()
            .is_some_and(|lists| lists.releases(pod.name()));
        if pod.view.is_finished() {
            // The pod's status says how the task has died. The sandbox stores that when it takes
            // the pod off its list.
            let is_evidence = sandbox.has_finalizer(TASK_FINALIZER)
                && !sandbox.is_terminating()
                && index.is_some()
                && !is_released;
            return if is_evidence {
                HeldState::Stopping
            } else {
                HeldState::Unusable
            };
        }
        if pod.restart_record(sandbox.uid_str()).is_some() {
            return HeldState::Released;
        }
        if sandbox.is_terminating() {
            let is_stopped = !sandbox.has_finalizer(TASK_FINALIZER)
                && sandbox.annotation(ENDPOINTS_ANNOTATION).is_none();
            return if is_stopped {
                HeldState::Released
            } else {
                HeldState::Stopping
            };
        }
        if is_released {
            // A pod that is not listed has neither a task nor an endpoint.
            let is_stopped = index.is_none_or(|index| self.stored_state.stopped.contains(index));
            return if is_stopped {
                HeldState::Released
            } else {
                HeldState::Stopping
            };
        }
        self.pods_in_use += 1;
        let is_published = index.is_some()
            && !matches!(sandbox.stored_phase(), None | Some(SandboxPhase::Pending));
        if is_published || pod.holder.is_some() {
            HeldState::InUse
        } else {
            HeldState::Granted
        }
    }

    fn into_waiter(self, is_elsewhere: impl Fn(&str) -> bool) -> Option<WaitingSandbox> {
        let Self {
            sandbox,
            allocation,
            pods_in_use,
            ..
        } = self;
        let replicas = usize::try_from(sandbox.spec.replicas)
            .ok()
            .filter(|replicas| *replicas <= MAX_POOLED)?;
        let allocation = allocation?;
        let mut shortfall = allocation.wanted(replicas).saturating_sub(pods_in_use);
        if shortfall > 0 {
            let kept = allocation
                .pods
                .iter()
                .take(replicas)
                .filter(|pod| !allocation.releases(pod));
            shortfall = shortfall.saturating_sub(kept.filter(|pod| is_elsewhere(pod)).count());
        }
        (shortfall > 0 && sandbox.wants_pods()).then_some(WaitingSandbox {
            sandbox,
            allocation,
            shortfall,
        })
    }
}
