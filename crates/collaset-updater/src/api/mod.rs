//! The kinds of `apps.kusionstack.io/v1alpha1`. Doc comments here are the CRDs' descriptions.

mod collaset;
mod decoration;
mod resource_context;
mod transition_rule;

pub use collaset::*;
pub use decoration::*;
use drover_runtime::schema::crd_with_optional_spec as crd;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
pub use resource_context::*;
pub use transition_rule::*;

/// The label, always `true`, that every pod of a CollaSet has.
pub const CONTROL_LABEL: &str = "kusionstack.io/control";
/// The label that gives the whole name of a pod's revision.
pub const REVISION_LABEL: &str = "controller-revision-hash";
/// The label that gives a pod's number within its set.
pub const INSTANCE_ID_LABEL: &str = "collaset.kusionstack.io/instance-id";
/// The annotation that holds a pod's images and image IDs while it is updated in place.
pub const LAST_STATUS_ANNOTATION: &str = "collaset.kusionstack.io/last-pod-status";

/// The CRDs of this API group.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![crd::<CollaSet>(), crd::<PodDecoration>(), crd::<PodTransitionRule>(), crd::<ResourceContext>()]
}
