//! The kinds of `apps.kusionstack.io/v1alpha1`, an API from the KusionStack project. Doc comments here are
//! the CRDs' descriptions.

mod decoration;
pub mod keys;
mod operation_job;
mod resource_context;
mod set;
mod set_status;
mod transition_rule;
mod update_strategy;

use crate::{cel::limit_name, schema::crd_with_optional_spec as crd};
pub use decoration::*;
use drover_core::names::LABEL_LIMIT;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
pub use operation_job::*;
pub use resource_context::*;
pub use set::*;
pub use set_status::*;
pub use transition_rule::*;
pub use update_strategy::*;

/// The maximum length of a PodDecoration's name, which goes into the key of a label after `pd-`.
pub const LONGEST_DECORATION_NAME: usize = LABEL_LIMIT - 3;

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
        crd::<OperationJob>(),
        decoration,
        crd::<PodTransitionRule>(),
        crd::<ResourceContext>(),
    ]
}
