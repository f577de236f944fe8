//! The kinds of `sandbox.opensandbox.io/v1alpha1`, an API from the OpenSandbox project. Doc comments here are
//! the CRDs' descriptions.

mod batch_sandbox;
mod batch_sandbox_status;
mod idle;
mod network;
mod pool;
mod snapshot;

use crate::{cel, schema::crd_with_optional_spec as crd};
pub use batch_sandbox::*;
pub use batch_sandbox_status::*;
use drover_core::names::LABEL_LIMIT;
pub use idle::*;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
pub use network::*;
pub use pool::*;
pub use snapshot::*;

/// The label with the name of the sandbox that has created a pod.
pub const NAME_LABEL: &str = "batch-sandbox.sandbox.opensandbox.io/name";
/// The label with the index of a pod that a sandbox has created.
pub const INDEX_LABEL: &str = "batch-sandbox.sandbox.opensandbox.io/pod-index";
/// The annotation that lists a sandbox's addresses: a JSON array with an IP or `""` for each pod.
pub const ENDPOINTS_ANNOTATION: &str = "sandbox.opensandbox.io/endpoints";
/// The annotation with the labels to set on a sandbox's new pods: a JSON object, in which null removes a label.
pub const LABEL_OVERRIDES_ANNOTATION: &str = "sandbox.opensandbox.io/pod-label-overrides";
/// The label with the name of a pod's pool.
pub const POOL_LABEL: &str = "sandbox.opensandbox.io/pool-name";
/// The label with the revision of the template that a pool pod was created from.
pub const REVISION_LABEL: &str = "sandbox.opensandbox.io/pool-revision";
/// The label by which a user has a pool pod deleted, as soon as no sandbox holds it.
pub const EVICT_LABEL: &str = "pool.opensandbox.io/evict";
/// The annotation that names the sandbox which holds a pool pod: a JSON object with `name` and `uid`.
pub const HOLDER_ANNOTATION: &str = "drover.dev/holder";
/// The annotation that lists a sandbox's pool pods by index, as `{"pods": ["name"]}`.
pub const ALLOC_STATUS_ANNOTATION: &str = "sandbox.opensandbox.io/alloc-status";
/// The annotation that lists the pool pods which a sandbox releases, in the same form.
pub const ALLOC_RELEASE_ANNOTATION: &str = "sandbox.opensandbox.io/alloc-release";
/// The annotation that lists the released pods which the pool has taken back, in the same form.
pub const ALLOC_RELEASED_ANNOTATION: &str = "sandbox.opensandbox.io/alloc-released";
/// The annotation in which the controller stores the state of a sandbox as JSON, such as the outcomes of its tasks.
pub const STATE_ANNOTATION: &str = "drover.dev/state";
/// The finalizer of a sandbox whose tasks may be running.
pub const TASK_FINALIZER: &str = "batch-sandbox.sandbox.opensandbox.io/task-cleanup";
/// The finalizer of a sandbox that may hold pool pods.
pub const POOL_FINALIZER: &str = "pool.sandbox.opensandbox.io/pool-allocation";
/// The `poolRef` that asks for any pool that fits.
pub const ANY_POOL: &str = "*";
/// The most replicas of a sandbox that is pooled or has tasks. With this many pods, the three lists of names and
/// the task outcomes fit the API server's 256 KiB for annotations.
pub const MAX_POOLED: usize = 1000;

/// The CRDs of this API group.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let (mut sandbox, mut pool) = (crd::<BatchSandbox>(), crd::<Pool>());
    cel::require_at_creation(
        &mut sandbox,
        &format!(
            "size(self.metadata.name) <= {LABEL_LIMIT} || self.?spec.?poolRef.orValue('') != ''"
        ),
        &format!(
            "without a poolRef, metadata.name must have at most {LABEL_LIMIT} characters, since it goes into a label on the pods"
        ),
    );
    cel::limit_name(
        &mut pool,
        LABEL_LIMIT,
        "since it goes into a label on the pods",
    );
    vec![sandbox, pool, crd::<SandboxSnapshot>()]
}
