//! The pods of a sandbox that a snapshot may save.

use std::sync::Arc;

use drover_api::sandbox::{BatchSandbox, SandboxSnapshot, SourceSpec};
use drover_core::{conditions::Cause, pod::PodView};
use drover_runtime::Key;

use super::pool_pod::PoolPod;

pub(crate) struct SourceSandbox {
    pub(crate) sandbox: Arc<BatchSandbox>,
    /// The running pods that are not being released or deleted, in order of index. It is `None` while
    /// it is not yet known which pods a Pool has assigned to the sandbox.
    pub(crate) pods: Option<Vec<SourcePod>>,
    /// What the first of those pods was created from.
    pub(crate) spec: Option<SourceSpec>,
    /// The snapshot that holds the sandbox's files, if the sandbox is paused.
    pub(crate) pause_snapshot: Option<Arc<SandboxSnapshot>>,
}

pub(crate) struct SourcePod {
    pub(crate) view: Arc<PodView>,
    /// The same pod, if it comes from a Pool.
    pub(crate) pool_pod: Option<Arc<PoolPod>>,
    /// The containers to save. A container that admission has injected is left out, because it is
    /// injected again into a pod that is created from the snapshot.
    pub(crate) containers: Result<Vec<String>, Cause>,
    /// The `emptyDir` volumes of the pod's template, if that template is known.
    pub(crate) template_volumes: Option<Vec<String>>,
}

/// A function that looks up a sandbox by its key. The sandbox reconciler provides the function, and
/// the snapshot reconciler calls it.
pub(crate) type SourceLookup = Box<dyn Fn(&Key) -> Option<SourceSandbox> + Send + Sync>;
