//! The kinds of `sandbox.opensandbox.io/v1alpha1`. Doc comments here are the CRDs' descriptions.

mod batch_sandbox;
mod pool;
mod snapshot;

pub use batch_sandbox::*;
use drover_runtime::schema::crd_with_optional_spec as crd;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
pub use pool::*;
pub use snapshot::*;

/// The label that gives a non-pooled pod's sandbox.
pub const NAME_LABEL: &str = "batch-sandbox.sandbox.opensandbox.io/name";
/// The label that gives a non-pooled pod's index.
pub const INDEX_LABEL: &str = "batch-sandbox.sandbox.opensandbox.io/pod-index";
/// The annotation that lists a sandbox's addresses: a JSON array with an IP or `""` for each pod.
pub const ENDPOINTS_ANNOTATION: &str = "sandbox.opensandbox.io/endpoints";

/// The CRDs of this API group.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![crd::<BatchSandbox>(), crd::<Pool>(), crd::<SandboxSnapshot>()]
}
