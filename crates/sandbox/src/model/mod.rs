//! The pods, annotations and snapshots that more than one reconciler reads. No reconciler is
//! imported here.
//!
//! A Pool keeps pods running, and assigns them to sandboxes. The sandbox to which a pod is assigned
//! is the pod's holder. A pod goes to a sandbox and back in these steps:
//!
//! | Step | Writer | Where |
//! |---|---|---|
//! | Grant | the pool reconciler | the pool's [ledger] annotation, in one write for any number of pods |
//! | Publish | the sandbox reconciler | the sandbox's [allocation] annotations and endpoints, and then its status |
//! | Mark | the pool reconciler | the pod's holder annotation, after which the ledger drops the pod |
//! | Release | the sandbox reconciler, or a client | the sandbox's [allocation] annotations |
//! | Recycle | the pool reconciler | the pod is deleted, or loses its holder annotation |
//!
//! From the grant until the pod is recycled, the ledger or the pod therefore names the holder by
//! UID. Users can edit the allocation, so it only orders the pods that the ledger and the pods
//! assign to the sandbox.
//!
//! Marking also makes the sandbox a second owner of the pod, so that the garbage collector keeps
//! the pod when the Pool is deleted. A finalizer keeps the Pool until all granted pods are marked.

pub(crate) mod allocation;
pub(crate) mod committer_pod;
pub(crate) mod containers;
pub(crate) mod fork;
pub(crate) mod hash;
pub(crate) mod json;
pub(crate) mod ledger;
pub(crate) mod network;
pub(crate) mod original_requests;
pub(crate) mod pause_state;
pub(crate) mod pod_defaults;
pub(crate) mod pod_records;
pub(crate) mod pool_pod;
pub(crate) mod restore;
pub(crate) mod saved_volumes;
pub(crate) mod snapshots;
pub(crate) mod source;
pub(crate) mod state;
pub(crate) mod template_record;
pub(crate) mod unready;
pub(crate) mod workspace;
