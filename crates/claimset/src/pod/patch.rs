//! The writes that take a pod from one phase to the next. Each is guarded by the pod's version.

use std::collections::BTreeMap;

use drover_core::{conditions::stored_time, meta::MetaExt};
use drover_runtime::{Write, template::controlled_by};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::json;

use super::{PoolPod, Record, owners, phase};
use crate::{
    api::{CNClaim, keys},
    deployment::{Origin, ReplicaSetView, TEMPLATE_HASH},
};

/// Values for labels; `None` removes one.
type Labels = BTreeMap<String, Option<String>>;

/// Binds an idle pod.
pub(crate) fn take(pod: &PoolPod, claim: &CNClaim, origin: Option<&Origin>) -> Write {
    // A workload whose selector has the phase gives up a bound pod. Only the annotation then tells that the pod
    // came from a workload, and so serves one claim.
    let serves_once = origin.is_none() && pod.controller().is_some() && !pod.asks_for_reuse();
    Change {
        serves_once,
        ..bind(pod, claim, Labels::new(), origin)
    }
    .write(pod)
}

/// Gives a pod the labels and the owners that its claim asks for now; `None` if it has them.
pub(crate) fn hold(pod: &PoolPod, claim: &CNClaim, claim_holds_another_pod: bool) -> Option<Write> {
    let mut change = bind(pod, claim, replaced_labels(pod, Some(claim)), pod.origin());
    change.record.claim_holds_another_pod = claim_holds_another_pod && pod.origin().is_some();
    (!change.labels.is_empty()
        || change.owners.is_some()
        || pod.record.as_deref() != Some(&change.record))
    .then(|| change.write(pod))
}

/// Passes a pod from one claim to another, with no moment at which a third could take it.
pub(crate) fn hand_over(pod: &PoolPod, from: &CNClaim, to: &CNClaim) -> Write {
    let mut change = bind(pod, to, replaced_labels(pod, Some(from)), pod.origin());
    change
        .labels
        .extend(labels([(keys::LAST_OWNER, pod.label(keys::OWNER))]));
    change.write(pod)
}

/// Starts the drain of a pod, and undoes its binding. `claim` is its holder, if that still exists.
pub(crate) fn release(pod: &PoolPod, claim: Option<&CNClaim>, now: Timestamp) -> Write {
    let mut restored = replaced_labels(pod, claim);
    restored.extend(labels([
        (keys::PHASE, Some(phase::DRAINING)),
        (keys::CLAIMED_BY, None),
        (keys::SET_NAME, None),
        (keys::OWNER, None),
        (keys::LAST_OWNER, pod.label(keys::OWNER)),
    ]));
    let record = pod.origin().map(|origin| Record {
        origin: Some(origin.clone()),
        ..Record::default()
    });
    let annotations = json!({
        keys::BINDING: record.as_ref().map(as_annotation),
        keys::RECLAIMED_AT: stored_time(now),
        keys::CLAIMS_HASH: null,
    });
    let mut metadata = json!({"labels": restored, "annotations": annotations});
    // Or the garbage collector would cut the drain short as soon as the claim is gone.
    if record.is_some() {
        metadata["ownerReferences"] = json!(owners::unrelated(pod, pod.origin()));
        metadata["labels"][TEMPLATE_HASH] = json!(null);
    }
    Write::patch(pod, json!({"metadata": metadata}))
}

/// Offers a pod that has started or drained. One that a binding took from a Deployment goes back to
/// `home` in the same write: were it left to be adopted, the pool's deletion could miss it.
pub(crate) fn make_idle(pod: &PoolPod, home: Option<&ReplicaSetView>) -> Write {
    let mut metadata = json!({
        "labels": {keys::PHASE: phase::IDLE},
        "annotations": {keys::BINDING: null, keys::RECLAIMED_AT: null},
    });
    if let Some(home) = home {
        metadata["ownerReferences"] = json!(
            [
                vec![controlled_by(home)],
                owners::unrelated(pod, pod.origin())
            ]
            .concat()
        );
        metadata["labels"][TEMPLATE_HASH] = json!(home.label(TEMPLATE_HASH));
    }
    Write::patch(pod, json!({"metadata": metadata}))
}

/// Starts the clock of a drain anew.
pub(crate) fn stamp(pod: &PoolPod, now: Timestamp) -> Write {
    Write::patch(
        pod,
        json!({"metadata": {"annotations": {keys::RECLAIMED_AT: stored_time(now)}}}),
    )
}

struct Change {
    labels: Labels,
    record: Record,
    /// `None` if they stay as they are.
    owners: Option<Vec<OwnerReference>>,
    serves_once: bool,
}

/// `earlier` is what the pod had under the labels that a claim has replaced so far.
fn bind(pod: &PoolPod, claim: &CNClaim, earlier: Labels, origin: Option<&Origin>) -> Change {
    let mut own = labels([
        (keys::PHASE, Some(phase::BOUND)),
        (keys::CLAIMED_BY, Some(claim.name())),
        (keys::SET_NAME, claim.label(keys::SET_NAME)),
        (keys::OWNER, claim.spec.owner_name.as_deref()),
    ]);
    // Without it no ReplicaSet adopts the pod, and so none deletes it, even if its selector lacks the phase.
    own.extend(origin.map(|_| (TEMPLATE_HASH.to_owned(), None)));
    let (mut labels, mut replaced_labels) = (earlier.clone(), Labels::new());
    for (key, value) in claim
        .spec
        .additional_pod_labels
        .iter()
        .filter(|(key, _)| !own.contains_key(*key))
    {
        let original = earlier
            .get(key)
            .cloned()
            .unwrap_or_else(|| pod.label(key).map(str::to_owned));
        replaced_labels.insert(key.clone(), original);
        labels.insert(key.clone(), Some(value.clone()));
    }
    labels.extend(own);
    labels.retain(|key, value| pod.label(key) != value.as_deref());
    Change {
        labels,
        record: Record {
            claim_uid: claim.uid_str().to_owned(),
            replaced_labels,
            claim_holds_another_pod: false,
            origin: origin.cloned(),
        },
        owners: origin
            .map(|origin| owners::while_held(pod, claim, origin))
            .filter(|wanted| !owners::are_stored(pod, wanted)),
        serves_once: false,
    }
}

impl Change {
    fn write(self, pod: &PoolPod) -> Write {
        let mut metadata = json!({"labels": self.labels, "annotations": {keys::BINDING: as_annotation(&self.record)}});
        if let Some(owners) = self.owners {
            metadata["ownerReferences"] = json!(owners);
        }
        if self.serves_once {
            metadata["annotations"][keys::DELETE_ON_RECLAIM] = json!("true");
        }
        Write::patch(pod, json!({"metadata": metadata}))
    }
}

/// A binding by another binder has no record, so its claim's labels are taken to have replaced none.
fn replaced_labels(pod: &PoolPod, holder: Option<&CNClaim>) -> Labels {
    let asked = holder
        .iter()
        .flat_map(|claim| claim.spec.additional_pod_labels.keys());
    let unrecorded = || asked.map(|key| (key.clone(), None)).collect();
    pod.record
        .as_ref()
        .map_or_else(unrecorded, |record| record.replaced_labels.clone())
}

fn labels<const N: usize>(pairs: [(&str, Option<&str>); N]) -> Labels {
    pairs
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value.map(str::to_owned)))
        .collect()
}

fn as_annotation(record: &Record) -> String {
    json!(record).to_string()
}
