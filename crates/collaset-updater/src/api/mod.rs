//! The kinds of `apps.kusionstack.io/v1alpha1`. Doc comments here are the CRDs' descriptions.

mod collaset;
mod decoration;
pub(crate) mod keys;
mod resource_context;
mod transition_rule;

pub use collaset::*;
pub use decoration::*;
use drover_runtime::schema::crd_with_optional_spec as crd;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
pub use resource_context::*;
pub use transition_rule::*;

/// The CRDs of this API group.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![crd::<CollaSet>(), crd::<PodDecoration>(), crd::<PodTransitionRule>(), crd::<ResourceContext>()]
}
