//! Follows a pod to its PVCs, and a refused write to its quota. Both are in a tree only while they are
//! in the way.

use drover_core::{
    health::{Code, Health},
    pod::PodView,
};

use super::{ChildIndex, Severity, TreeNode};
use crate::{
    kind::Kind,
    object::{Fields, Object},
};

/// Adds the PVCs that are not bound to the tree node of a pod without a node. `refusal` is the
/// scheduler's message, if there is one.
pub(super) fn with_unbound_pvcs(
    mut node: TreeNode,
    pod: &PodView,
    refusal: &str,
    index: &ChildIndex<'_>,
) -> TreeNode {
    let pvcs = pod.spec.claims.iter();
    let pvcs = pvcs.filter_map(|volume| index.get(Kind::PersistentVolumeClaim, &volume.claim_name));
    let mut unbound = Vec::from_iter(pvcs.filter(|pvc| pvc.text("/status/phase") != "Bound"));
    let has_warning = |pvc: &Object| {
        index
            .events(pvc)
            .any(|event| event.text("/type") == "Warning")
    };
    unbound.sort_by_key(|pvc| !has_warning(pvc));
    node.children
        .extend(unbound.iter().map(|pvc| unbound_pvc(pvc, index)));
    // A PVC can also be waiting for its pod, which has no node for another reason.
    let is_cause = refusal.contains("unbound immediate PersistentVolumeClaims")
        || unbound.first().is_some_and(|pvc| has_warning(pvc));
    if let Some(pvc) = node.children.first().filter(|_| is_cause) {
        node.cause.clone_from(&pvc.cause);
    }
    node
}

fn unbound_pvc(pvc: &Object, index: &ChildIndex<'_>) -> TreeNode {
    let mut message = match pvc.text("/spec/storageClassName") {
        "" => "has no volume, and no storage class".to_owned(),
        class => format!("has no volume from the storage class {class}"),
    };
    if let Some(event) = index.events(pvc).next() {
        message += &format!(": {}", event.text("/message"));
    }
    progressing(pvc, message).at_least(Severity::Blocked)
}

/// Returns the tree node for the quota that the API server names in `refusal`, with its current usage.
pub(super) fn quota(refusal: &str, index: &ChildIndex<'_>) -> Option<TreeNode> {
    let (_, rest) =
        (refusal.split_once("exceeded quota: ")).or(refusal.split_once("failed quota: "))?;
    let quota = index.get(Kind::ResourceQuota, rest.split([',', ':']).next()?)?;
    let limits = quota.at("/status/hard").as_object()?;
    let usage = limits.iter().map(|(resource, limit)| {
        let used = quota.at("/status/used")[resource].text("");
        format!("{resource}: {used} of {} used", limit.text(""))
    });
    Some(progressing(quota, Vec::from_iter(usage).join(", ")))
}

fn progressing(object: &Object, message: String) -> TreeNode {
    let health = Health {
        status: Code::Progressing,
        message,
    };
    TreeNode::new(object.kind, object.namespace(), object.name(), health, "")
}
