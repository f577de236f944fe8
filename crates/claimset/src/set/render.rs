//! The bodies of a set's writes to its claims.

use std::collections::BTreeMap;

use drover_api::claimset::{CNClaim, CNClaimSet, CNClaimSpec, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{Write, template::controlled_by};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use serde_json::json;

use crate::model::claim;

/// A claim to create.
pub(super) struct NewClaim<'a> {
    pub(super) name: String,
    pub(super) id: String,
    pub(super) template: &'a CNClaimSpec,
    pub(super) accepts_outdated: bool,
}

pub(super) fn claim_labels(set: &CNClaimSet, id: &str) -> BTreeMap<String, String> {
    let mut labels = set.spec.template.metadata.labels.clone();
    labels.insert(keys::SET_NAME.into(), set.name().into());
    labels.insert(keys::INSTANCE_ID.into(), id.into());
    labels
}

pub(super) fn create(
    set: &CNClaimSet,
    new: &NewClaim<'_>,
    binder_shard: Option<&Selector>,
) -> Write {
    let labels = claim_labels(set, &new.id);
    let mut annotations = set.spec.template.metadata.annotations.clone();
    if new.accepts_outdated {
        annotations.insert(keys::ACCEPTS_OUTDATED.into(), "true".into());
    } else {
        annotations.remove(keys::ACCEPTS_OUTDATED);
    }
    // Adding the binder's finalizer here saves a write, but is safe only if this process will remove it again.
    let is_bound_here = binder_shard.is_some_and(|shard| shard.matches(&labels));
    let metadata = json!({
        "labels": labels,
        "annotations": annotations,
        "ownerReferences": [controlled_by(set)],
        "finalizers": is_bound_here.then_some([claim::FINALIZER]),
    });
    let mut body = json!({"metadata": metadata, "spec": new.template});
    if new.template.owner_name.is_none() {
        body["spec"]["ownerName"] = set.name().into();
    }
    Write::create::<CNClaim>(&new.name, body)
}

pub(super) fn adopt(set: &CNClaimSet, orphan: &CNClaim) -> Write {
    let mut owners = orphan.owner_references().to_vec();
    owners.push(controlled_by(set));
    let metadata = json!({"ownerReferences": owners, "labels": {keys::SET_NAME: set.name()}});
    Write::patch(orphan, json!({"metadata": metadata}))
        .if_alive(set)
        .tagged("adopt")
}

pub(super) fn orphan(set: &CNClaimSet, claim: &CNClaim) -> Write {
    let mut owners = claim.owner_references().to_vec();
    owners.retain(|owner| owner.uid != set.uid_str());
    Write::patch(claim, json!({"metadata": {"ownerReferences": owners}})).tagged("orphan")
}
