//! The rules for a CNClaim that the reconcilers of CNClaims, CNClaimSets and CNPools apply.

use drover_api::claimset::{CNClaim, CNClaimSpec, ClaimDrainPolicy, ClaimPhase, keys};
use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    names::{is_label_key, is_label_value},
};
use drover_runtime::{drain, service, spec};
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

/// Whether the claim needs an idle pod: its first one, or one to move to. It may have just bound that pod.
pub(crate) fn wants_pod(claim: &CNClaim) -> bool {
    !has_ended(claim) && (claim.spec.pod_name.is_empty() || must_move(claim))
}

/// Whether the stored status says that the node of the claim's pod is being drained. An earlier migration has to
/// end before the claim moves.
pub(crate) fn must_move(claim: &CNClaim) -> bool {
    let drain = claim.status.as_ref().and_then(|it| it.node_drain.as_ref());
    claim.moves_on_node_drain()
        && claim.spec.source_pod.is_none()
        && drain.is_some_and(|drain| drain.nodes.contains(&claim.spec.node_name))
}

/// Whether a set has created the claim to replace an outdated one, and the claim has no pod yet.
pub(crate) fn is_surge(claim: &CNClaim) -> bool {
    !claim.accepts_outdated_pod() && claim.spec.pod_name.is_empty()
}

/// The pool that the claim names, in `poolName` or in its selector. It is empty if there is none.
pub(crate) fn pool_name(claim: &CNClaim) -> &str {
    if !claim.spec.pool_name.is_empty() {
        return &claim.spec.pool_name;
    }
    let selector = claim.spec.selector.as_ref();
    let selected = selector.and_then(|it| it.match_labels.as_ref()?.get(keys::POOL_NAME_LABEL));
    selected.map_or("", String::as_str)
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
        } else if [service::LABEL, drain::LABEL, keys::POOL_REVISION_LABEL].contains(&&**key) {
            "is a label that only Drover sets"
        } else {
            continue;
        };
        return invalid(&format!("additionalPodLabels[{key}]"), error);
    }
    let chooses_pod =
        claim.pod_name.is_empty() || claim.on_node_drain == Some(ClaimDrainPolicy::Move);
    if chooses_pod && claim.selector.is_none() && claim.pool_name.is_empty() {
        return invalid(
            "poolName",
            "is required, because the claim has to choose a pod and has no selector",
        );
    }
    let selector = claim.selector.clone().unwrap_or_default();
    let mut selector = spec::selector(&format!("{field}.selector"), &selector)?;
    if !claim.pool_name.is_empty() {
        let in_pool = Expression::Equal(keys::POOL_NAME_LABEL.into(), claim.pool_name.clone());
        selector.extend([in_pool]);
    }
    Ok(selector)
}
