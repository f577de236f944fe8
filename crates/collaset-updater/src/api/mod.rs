//! The kinds of `apps.kusionstack.io/v1alpha1`. Doc comments here are the CRDs' descriptions.

mod collaset;
mod decoration;
pub(crate) mod keys;
mod resource_context;
mod transition_rule;

pub use collaset::*;
pub use decoration::*;
use drover_runtime::{
    names::LABEL_LIMIT, rules::limit_name, schema::crd_with_optional_spec as crd,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
pub use resource_context::*;
pub use transition_rule::*;

/// The name goes into the key of a label, after `pd-`.
pub(crate) const LONGEST_DECORATION_NAME: usize = LABEL_LIMIT - 3;

/// The CRDs of this API group.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let mut decoration = crd::<PodDecoration>();
    limit_name(
        &mut decoration,
        LONGEST_DECORATION_NAME,
        "since it goes into the key of a label",
    );
    vec![
        crd::<CollaSet>(),
        decoration,
        crd::<PodTransitionRule>(),
        crd::<ResourceContext>(),
    ]
}
