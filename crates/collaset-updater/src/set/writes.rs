//! The writes of one decision, grouped by how their failures affect each other.

use drover_runtime::Write;

#[derive(Default)]
pub(super) struct Writes {
    /// Writes to the set itself and to its ResourceContext.
    pub(super) set: Vec<Write>,
    pub(super) revisions: Vec<Write>,
    pub(super) pods: Vec<Write>,
    /// The updates of pods that are already out of service. A refusal in `update_starts` must not
    /// delay them, so they have another tag.
    pub(super) drained_updates: Vec<Write>,
    /// The first writes of updates, which the API server is likely to refuse for all pods or for
    /// none.
    pub(super) update_starts: Vec<Write>,
    pub(super) pvcs: Vec<Write>,
    /// The patches that make PVCs match a changed template.
    pub(super) pvc_updates: Vec<Write>,
    /// The creates of PVCs and of pods, in one group for each kind and variant.
    pub(super) creates: Vec<Vec<Write>>,
}
