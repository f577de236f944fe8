//! The patches that add or remove a CollaSet's owner reference on a pod or a PVC.

use drover_core::meta::MetaExt;
use drover_runtime::{View, Write, template::controlled_by};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::api::CollaSet;

/// Makes `set` the controller of `child`, and merges `metadata` into the child's metadata.
pub(super) fn add_reference(child: &impl View, set: &CollaSet, metadata: Value) -> Write {
    patch(child, set, Some(controlled_by(set)), metadata).if_alive(set)
}

/// Removes `set` from the owners of `child`, and merges `metadata` into the child's metadata.
pub(super) fn remove_reference(child: &impl View, set: &CollaSet, metadata: Value) -> Write {
    patch(child, set, None, metadata)
}

fn patch(child: &impl View, set: &CollaSet, new: Option<OwnerReference>, metadata: Value) -> Write {
    let mut owners = child.owner_references().to_vec();
    owners.retain(|owner| owner.uid != set.uid_str());
    owners.extend(new);
    let mut patch = json!({"metadata": metadata});
    patch["metadata"]["ownerReferences"] = json!(owners);
    Write::patch(child, patch).tagged("owner")
}
