//! Who holds a pool's pod.
//!
//! | Step | Writer | Where |
//! |---|---|---|
//! | Grant | the pool's controller | the pool's [`Ledger`]: one write for any number of pods |
//! | Deliver | the sandbox's controller | the sandbox's [`Allocation`] and endpoints, then its status |
//! | Mark | the pool's controller | the pod's [`Holder`], after which the ledger forgets the pod |
//! | Give back | the sandbox's controller, or a client | the [`Allocation`] |
//! | Recycle | the pool's controller | the pod is deleted, or loses its mark |
//!
//! So from its grant until it has been recycled, the ledger or the mark names a pod's holder by UID. The
//! allocation is the user's to edit, and only orders the pods that those two give to the sandbox.
//!
//! The mark also makes the sandbox a second owner of the pod, so that the garbage collector keeps the pod when the
//! Pool is deleted. Until all its grants are marked, a finalizer keeps the Pool.

mod allocation;
mod ledger;
mod notes;
mod pod;
mod pod_records;

pub(crate) use allocation::{Allocation, MAX_POOLED};
pub(crate) use ledger::{Alias, Entries, Ledger, Ledgers};
pub(crate) use notes::{Loss, Notes, Outcome, PauseRequest};
pub(crate) use pod::{Holder, PoolPod, RESTART_RECORD, RestartRecord, TEMPLATE_ANNOTATIONS};
pub(crate) use pod_records::{PodRecord, PodRecords};
