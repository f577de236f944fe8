//! The rules for a CNClaim that the reconcilers of both CNClaims and CNClaimSets apply.

use drover_api::claimset::{CNClaim, CNClaimSpec, ClaimPhase, keys};
use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    names::{is_label_key, is_label_value},
};
use drover_runtime::spec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::{Expression, Selector};

/// The finalizer that keeps a deleted claim until its pods are released.
pub(crate) const FINALIZER: &str = "matrixorigin.io/cn-claim-manager";

/// The maximum size of a claim's spec, in bytes of JSON. A limit is needed because the labels in the spec are
/// copied to the pod, to the claim's status and to the status of its set.
pub(crate) const SPEC_SIZE_LIMIT: usize = 64 * 1024;

const NOT_A_LABEL_VALUE: &str = "must be a label value: up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

/// The pod in `spec.podName`, unless the claim is lost or terminating.
pub(crate) fn requested_pod(claim: &CNClaim) -> Option<&str> {
    let name = &*claim.spec.pod_name;
    (!name.is_empty() && !has_ended(claim)).then_some(name)
}

/// Whether the claim is lost or terminating. Such a claim never gets another pod.
pub(crate) fn has_ended(claim: &CNClaim) -> bool {
    claim.is_terminating() || claim.phase() == ClaimPhase::Lost
}

/// When the claim got its first pod.
pub(crate) fn first_bound_at(claim: &CNClaim) -> Option<&Time> {
    claim.status.as_ref()?.binding.bound_time.as_ref()
}

/// Whether the claim's `Ready` condition has this reason.
pub(crate) fn has_ready_reason(claim: &CNClaim, reason: &str) -> bool {
    matches!(claim.ready_condition(), Some(ready) if ready.reason == reason)
}

/// Validates the claim spec at `field`, including everything that a binding would put in pod labels.
/// Returns one selector that combines `selector` and `poolName`.
pub(crate) fn validate(field: &str, claim: &CNClaimSpec) -> Result<Selector, Cause> {
    let invalid = |part: &str, error: &str| Err(spec::invalid(&format!("{field}.{part}"), error));
    let owner = claim.owner_name.as_deref().unwrap_or_default();
    for (part, value) in [("ownerName", owner), ("poolName", &claim.pool_name)] {
        if !is_label_value(value) {
            return invalid(part, NOT_A_LABEL_VALUE);
        }
    }
    for (key, value) in &claim.additional_pod_labels {
        let error = if !is_label_key(key) {
            "is not a label key"
        } else if !is_label_value(value) {
            NOT_A_LABEL_VALUE
        } else if key == keys::OUTDATED_LABEL {
            "would have every pod replaced as soon as it is bound"
        } else {
            continue;
        };
        return invalid(&format!("additionalPodLabels[{key}]"), error);
    }
    let mut selector = spec::selector(&format!("{field}.selector"), &claim.selector)?;
    if !claim.pool_name.is_empty() {
        let in_pool = Expression::Equal(keys::POOL_NAME_LABEL.into(), claim.pool_name.clone());
        selector.extend([in_pool]);
    }
    Ok(selector)
}
