//! The state of each pod that a pool has assigned to a sandbox, and the sandboxes that wait for pods.
//!
//! That sandbox is the pod's holder. It releases the pod, which means that it gives the pod back,
//! through the annotations in [`Allocation`]. A task is a command that the sandbox runs in the pod.

use std::{collections::HashMap, sync::Arc};

use drover_api::sandbox::{BatchSandbox, ENDPOINTS_ANNOTATION, SandboxPhase, TASK_FINALIZER};
use drover_core::meta::MetaExt;
use drover_runtime::Undecodable;

use super::sandboxes::PoolSandbox;
use crate::model::{
    allocation::{Allocation, MAX_POOLED},
    pool_pod::{Holder, PoolPod},
};

pub(super) type FoundSandbox = Result<Arc<BatchSandbox>, Arc<Undecodable>>;

pub(super) struct HeldPod {
    pub(super) pod: Arc<PoolPod>,
    pub(super) holder: Holder,
    pub(super) state: HeldState,
}

impl HeldPod {
    /// Whether the holder uses the pod, or is about to.
    pub(super) fn is_needed(&self) -> bool {
        matches!(self.state, HeldState::Granted | HeldState::InUse)
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum HeldState {
    /// The holder has not published the pod yet.
    Granted,
    InUse,
    /// The pod is released or has ended, but may still run a task or be among its holder's
    /// endpoints.
    Stopping,
    /// The pod is released, runs no task, and can be deleted or reused.
    Released,
    /// The holder is gone, so it is unknown what runs in the pod.
    Orphaned,
    /// The pod has ended, or its holder has switched to pods from its own template.
    Unusable,
}

pub(super) struct WaitingSandbox {
    pub(super) sandbox: Arc<BatchSandbox>,
    pub(super) allocation: Allocation,
    /// The number of pods that the sandbox lacks.
    pub(super) shortfall: usize,
}

/// Sorts the held pods by state, and lists the sandboxes that lack pods.
pub(super) struct Holders {
    /// The sandboxes that take pods from this pool, oldest first.
    own: Vec<SandboxEntry>,
    positions_by_uid: HashMap<String, usize>,
    /// The holders whose `poolRef` no longer names this pool, by their UID.
    former: HashMap<String, SandboxEntry>,
}

impl Holders {
    pub(super) fn new(sandboxes: Vec<Arc<PoolSandbox>>) -> Self {
        let uids = sandboxes.iter().map(|it| it.sandbox.uid_str().to_owned());
        Self {
            positions_by_uid: uids.zip(0..).collect(),
            own: sandboxes.into_iter().map(SandboxEntry::new).collect(),
            former: HashMap::new(),
        }
    }

    /// Each sandbox with its allocation, if that can be read.
    pub(super) fn allocations(&self) -> impl Iterator<Item = (&BatchSandbox, Option<&Allocation>)> {
        let entries = self.own.iter();
        entries.map(|entry| (&*entry.parsed.sandbox, entry.parsed.allocation.as_ref()))
    }

    /// Counts `pod` for its holder, and returns the pod's state.
    pub(super) fn add_pod(
        &mut self,
        pod: &PoolPod,
        holder: &Holder,
        find_sandbox: &dyn Fn(&str) -> Option<FoundSandbox>,
    ) -> HeldState {
        if let Some(position) = self.positions_by_uid.get(&holder.uid) {
            return self.own[*position].add_pod(pod);
        }
        match find_sandbox(&holder.name) {
            Some(Err(unreadable)) if unreadable.uid() == holder.uid => HeldState::InUse,
            Some(Ok(sandbox)) if sandbox.uid_str() == holder.uid => {
                if sandbox.has_left_pool() {
                    return HeldState::Unusable;
                }
                let entry = self.former.entry(holder.uid.clone());
                entry
                    .or_insert_with(|| SandboxEntry::new(Arc::new(PoolSandbox::new(sandbox))))
                    .add_pod(pod)
            }
            _ => HeldState::Orphaned,
        }
    }

    /// The pool's sandboxes that lack pods. `is_elsewhere` says whether the pod with a given name
    /// is alive in another pool.
    pub(super) fn into_waiting(self, is_elsewhere: impl Fn(&str) -> bool) -> Vec<WaitingSandbox> {
        let to_waiting = |entry: SandboxEntry| entry.into_waiting(&is_elsewhere);
        self.own.into_iter().filter_map(to_waiting).collect()
    }
}

struct SandboxEntry {
    parsed: Arc<PoolSandbox>,
    pods_in_use: usize,
}

impl SandboxEntry {
    fn new(parsed: Arc<PoolSandbox>) -> Self {
        Self {
            parsed,
            pods_in_use: 0,
        }
    }

    /// Counts `pod` for this sandbox, and returns the pod's state.
    fn add_pod(&mut self, pod: &PoolPod) -> HeldState {
        let (sandbox, allocation) = (&*self.parsed.sandbox, self.parsed.allocation.as_ref());
        let index = self.parsed.indexes.get(pod.name());
        let is_released = allocation.is_some_and(|lists| lists.releases(pod.name()));
        let may_run_tasks = sandbox.has_finalizer(TASK_FINALIZER);
        if pod.view.is_finished() {
            // Only the pod's status says how the task has died. The sandbox stores the task's
            // outcome when it takes the pod off its list, so the pod must stay until then.
            if may_run_tasks && !sandbox.is_terminating() && index.is_some() && !is_released {
                return HeldState::Stopping;
            }
            return HeldState::Unusable;
        }
        if pod.restart_record(sandbox.uid_str()).is_some() {
            return HeldState::Released;
        }
        if sandbox.is_terminating() {
            if may_run_tasks || sandbox.annotation(ENDPOINTS_ANNOTATION).is_some() {
                return HeldState::Stopping;
            }
            return HeldState::Released;
        }
        if is_released {
            // A pod that is not published has neither a task nor an endpoint.
            if index.is_none_or(|index| self.parsed.stored_state.stopped.contains(index)) {
                return HeldState::Released;
            }
            return HeldState::Stopping;
        }
        self.pods_in_use += 1;
        let is_pending = matches!(sandbox.stored_phase(), None | Some(SandboxPhase::Pending));
        if pod.holder.is_some() || (index.is_some() && !is_pending) {
            return HeldState::InUse;
        }
        HeldState::Granted
    }

    fn into_waiting(self, is_elsewhere: impl Fn(&str) -> bool) -> Option<WaitingSandbox> {
        let (sandbox, allocation) = (&self.parsed.sandbox, self.parsed.allocation.as_ref()?);
        let replicas = usize::try_from(sandbox.spec.replicas).ok()?;
        let wanted = allocation.wanted(replicas).min(sandbox.max_pods());
        let missing = wanted.saturating_sub(self.pods_in_use);
        if missing == 0 || replicas > MAX_POOLED || !sandbox.wants_pods() {
            return None;
        }
        let listed = allocation.pods.iter().take(replicas);
        let elsewhere = listed.filter(|pod| !allocation.releases(pod) && is_elsewhere(pod));
        let shortfall = missing.saturating_sub(elsewhere.count());
        (shortfall > 0).then(|| WaitingSandbox {
            sandbox: sandbox.clone(),
            allocation: allocation.clone(),
            shortfall,
        })
    }
}
