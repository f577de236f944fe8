//! The writes by which a CNClaimSet creates, adopts and orphans its CNClaims.

use std::collections::BTreeMap;

use drover_api::claimset::{CNClaim, CNClaimSet, CNClaimSpec, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{Write, template::controlled_by};
use kube::{ResourceExt, core::SelectorExt};
use serde_json::json;

use super::observe::Observed;
use crate::model::claim;

pub(super) fn claim_labels(set: &CNClaimSet, id: &str) -> BTreeMap<String, String> {
    let mut labels = set.spec.template.metadata.labels.clone();
    labels.insert(keys::SET_NAME_LABEL.into(), set.name().into());
    labels.insert(keys::INSTANCE_ID_LABEL.into(), id.into());
    labels
}

pub(super) fn claim_name(set: &CNClaimSet, id: &str) -> String {
    format!("{}-{id}", set.name())
}

/// Creates the claim with this instance ID. `accepts_outdated` says whether it may bind an outdated pod, and
/// `zone` where it prefers its pod.
pub(super) fn create(
    observed: &Observed,
    id: &str,
    spec: &CNClaimSpec,
    accepts_outdated: bool,
    zone: Option<&str>,
) -> Write {
    let set = &*observed.set;
    let labels = claim_labels(set, id);
    let mut annotations = set.spec.template.metadata.annotations.clone();
    if accepts_outdated {
        annotations.insert(keys::ACCEPTS_OUTDATED_ANNOTATION.into(), "true".into());
    } else {
        annotations.remove(keys::ACCEPTS_OUTDATED_ANNOTATION);
    }
    annotations.extend(zone.map(|zone| (keys::PREFERRED_ZONE_ANNOTATION.into(), zone.into())));
    // Adding the claim's finalizer here saves a write, but is safe only if this process will remove it again.
    let is_bound_here = matches!(&observed.binder_shard, Some(shard) if shard.matches(&labels));
    let metadata = json!({
        "labels": labels,
        "annotations": annotations,
        "ownerReferences": [controlled_by(set)],
        "finalizers": is_bound_here.then_some([claim::FINALIZER]),
    });
    let mut body = json!({"metadata": metadata, "spec": spec});
    if spec.owner_name.is_none() {
        body["spec"]["ownerName"] = set.name().into();
    }
    Write::create::<CNClaim>(&claim_name(set, id), body)
}

pub(super) fn adopt(set: &CNClaimSet, orphan: &CNClaim) -> Write {
    let mut owners = orphan.owner_references().to_vec();
    owners.push(controlled_by(set));
    let metadata = json!({"ownerReferences": owners, "labels": {keys::SET_NAME_LABEL: set.name()}});
    Write::patch(orphan, json!({"metadata": metadata}))
        .if_alive(set)
        .tagged("adopt")
}

pub(super) fn orphan(set: &CNClaimSet, claim: &CNClaim) -> Write {
    let mut owners = claim.owner_references().to_vec();
    owners.retain(|owner| owner.uid != set.uid_str());
    Write::patch(claim, json!({"metadata": {"ownerReferences": owners}})).tagged("orphan")
}
