//! The labels that say who holds a pod of a pool, and the patches that change them.

use std::collections::BTreeMap;

use drover_core::{conditions::stored_time, meta::MetaExt, pod::PodView};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{CNClaim, keys};

const RECORD_ANNOTATION: &str = "drover.dev/binding";

/// What a binding has done to its pod, so that a release can undo exactly that.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    /// Tells the claim from a later one of the same name.
    claim_uid: String,
    /// For each of `additionalPodLabels`, the value that the pod had before.
    replaced_labels: BTreeMap<String, Option<String>>,
}

fn record(pod: &PodView) -> Option<Record> {
    pod.json_annotation(RECORD_ANNOTATION)
}

/// Such a pod would look bound, yet never be put to work: that takes calls into the database.
pub(super) fn is_matrixones(pod: &PodView) -> bool {
    pod.label("matrixorigin.io/component") == Some("CNSet") && pod.annotation(RECORD_ANNOTATION).is_none()
}

pub(super) fn is_outdated(pod: &PodView) -> bool {
    pod.label(keys::OUTDATED).is_some()
}

fn is_idle(pod: &PodView) -> bool {
    pod.label(keys::PHASE) == Some("Idle")
}

pub(super) fn is_bindable(pod: &PodView) -> bool {
    is_idle(pod) && pod.is_serving() && !is_outdated(pod) && !is_matrixones(pod)
}

pub(super) fn is_held(pod: &PodView) -> bool {
    pod.label(keys::PHASE) == Some("Bound") && pod.label(keys::CLAIMED_BY).is_some()
}

pub(super) fn is_held_by(pod: &PodView, claim: &CNClaim) -> bool {
    is_held(pod)
        && pod.label(keys::CLAIMED_BY) == Some(claim.name())
        && record(pod).is_none_or(|record| record.claim_uid == claim.id())
}

/// The merge patch that makes `pod` the claim's, with the labels that the claim asks for now.
/// `None` if it is so already.
pub(super) fn holding_patch(pod: &PodView, claim: &CNClaim) -> Option<Value> {
    let own = [
        (keys::PHASE, Some("Bound")),
        (keys::CLAIMED_BY, Some(claim.name())),
        (keys::SET_NAME, claim.label(keys::SET_NAME)),
        (keys::OWNER, claim.spec.owner_name.as_deref()),
    ];
    let stored = record(pod).filter(|record| record.claim_uid == claim.id());
    // On a pod that another binder has bound, the additional labels are that binder's doing.
    let inherited = stored.is_none() && !is_idle(pod);
    let earlier = stored.unwrap_or_default().replaced_labels;

    let mut labels: BTreeMap<&str, Option<&str>> =
        earlier.iter().map(|(key, value)| (&**key, value.as_deref())).collect();
    let mut replaced_labels = BTreeMap::new();
    for (key, value) in
        claim.spec.additional_pod_labels.iter().filter(|(key, _)| own.iter().all(|(own, _)| own != key))
    {
        let present = || pod.label(key).filter(|_| !inherited).map(str::to_owned);
        replaced_labels.insert(key.clone(), earlier.get(key).cloned().unwrap_or_else(present));
        labels.insert(key, Some(value));
    }
    labels.extend(own);
    labels.retain(|key, value| pod.label(key) != *value);

    let record = json!(Record { claim_uid: claim.id().to_owned(), replaced_labels }).to_string();
    let changed = !labels.is_empty() || pod.annotation(RECORD_ANNOTATION) != Some(&record);
    changed.then(|| json!({"metadata": {"labels": labels, "annotations": {RECORD_ANNOTATION: record}}}))
}

/// The merge patch that takes `pod` from the claim.
pub(super) fn releasing_patch(pod: &PodView, claim: &CNClaim, now: Timestamp) -> Value {
    let unrecorded = || claim.spec.additional_pod_labels.keys().map(|key| (key.clone(), None)).collect();
    let mut labels = record(pod).map_or_else(unrecorded, |record| record.replaced_labels);
    let own = [
        (keys::PHASE, Some("Draining")),
        (keys::CLAIMED_BY, None),
        (keys::SET_NAME, None),
        (keys::OWNER, None),
        (keys::LAST_OWNER, pod.label(keys::OWNER)),
    ];
    labels.extend(own.map(|(key, value)| (key.to_owned(), value.map(str::to_owned))));
    json!({"metadata": {"labels": labels, "annotations": {RECORD_ANNOTATION: null, keys::RECLAIMED_AT: stored_time(now)}}})
}
