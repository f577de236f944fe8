//! Recognizes the pods of a MatrixOne database, and their CNClaims.
//!
//! The CNClaim API comes from MatrixOne's operator, which may run in the same cluster. Only that operator can
//! manage these objects, so Drover leaves them alone.

use drover_api::claimset::CNClaim;
use drover_core::meta::MetaExt;

use crate::model::PoolPod;

/// Whether `pod` is part of a MatrixOne database. If Drover bound such a pod, the pod would never
/// get any work, because a pod gets work only through calls into the database, which Drover does
/// not make.
pub(crate) fn is_database_pod(pod: &PoolPod) -> bool {
    // On a pod that Drover has bound, the label comes from the claim's `additionalPodLabels`.
    pod.label("matrixorigin.io/component") == Some("CNSet") && pod.binding_record.is_none()
}

/// Whether `claim` names a database pod in `spec.podName`, and is not migrating to it from another pod.
/// `named` is the pod of that name.
pub(crate) fn names_database_pod(claim: &CNClaim, named: Option<&PoolPod>) -> bool {
    let is_first_pod = |pod: &str| pod == claim.spec.pod_name;
    named.is_some_and(is_database_pod) && claim.bound_pod().is_none_or(is_first_pod)
}
