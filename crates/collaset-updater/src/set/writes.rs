//! The writes of one decision about a CollaSet, grouped by how their failures affect each other.

use drover_runtime::Write;
use jiff::Timestamp;

#[derive(Default)]
pub(super) struct Writes {
    /// Writes to the set itself, and to the ResourceContext that stores the state of its replicas.
    pub(super) set: Vec<Write>,
    pub(super) revisions: Vec<Write>,
    pub(super) pods: Vec<Write>,
    /// The updates of pods that are already out of service. They are a group of their own, because
    /// a refusal in `update_starts` must not delay them.
    pub(super) drained_updates: Vec<Write>,
    /// The first write of each pod's update. The API server is likely to refuse these for all pods
    /// or for none.
    pub(super) update_starts: Vec<Write>,
    pub(super) pvcs: Vec<Write>,
    /// The patches that make PVCs match a changed template.
    pub(super) pvc_updates: Vec<Write>,
    /// The creates of PVCs and of pods, in one group for each kind and pod template.
    pub(super) creates: Vec<Vec<Write>>,
    /// The time at which a further write, or a change of the status, becomes due.
    pub(super) requeue_at: Option<Timestamp>,
}

impl Writes {
    /// Asks for another reconcile no later than `time`.
    pub(super) fn requeue_by(&mut self, time: Option<Timestamp>) {
        self.requeue_at = self.requeue_at.into_iter().chain(time).min();
    }
}
