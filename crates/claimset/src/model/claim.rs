//! The rules for claims that both the binder and the set controller apply.

use drover_api::claimset::{CNClaim, CNClaimSpec, ClaimPhase, keys};
use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    names::{is_label_key, is_label_value},
};
use drover_runtime::spec;
use kube::core::{Expression, Selector};

/// The binder's finalizer, which keeps a deleted claim until its pods are released.
pub(crate) const FINALIZER: &str = "matrixorigin.io/cn-claim-manager";

/// The most bytes of JSON in a claim's spec. Its labels are copied to its pod, its status and its set's status.
pub(crate) const SPEC_SIZE_LIMIT: usize = 64 * 1024;

const NOT_A_LABEL_VALUE: &str = "must be a label value: up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

/// The pod in `spec.podName`, unless the claim is lost or terminating.
pub(crate) fn requested_pod(claim: &CNClaim) -> Option<&str> {
    if claim.spec.pod_name.is_empty() || claim.is_terminating() || claim.phase() == ClaimPhase::Lost
    {
        return None;
    }
    Some(&claim.spec.pod_name)
}

/// Whether the claim's `Ready` condition has this reason.
pub(crate) fn has_ready_reason(claim: &CNClaim, reason: &str) -> bool {
    claim
        .ready_condition()
        .is_some_and(|ready| ready.reason == reason)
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
        } else if key == keys::OUTDATED {
            "would have every pod replaced as soon as it is bound"
        } else {
            continue;
        };
        return invalid(&format!("additionalPodLabels[{key}]"), error);
    }
    let mut selector = spec::selector(&format!("{field}.selector"), &claim.selector)?;
    if !claim.pool_name.is_empty() {
        selector.extend([Expression::Equal(
            keys::POOL_NAME.into(),
            claim.pool_name.clone(),
        )]);
    }
    Ok(selector)
}
