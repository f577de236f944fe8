//! The patches that take a pool's pod from one [`phase`] to the next. Each has a `resourceVersion`
//! precondition.
//!
//! A CNClaim binds an idle pod and later releases it. The pod then drains, which means that it finishes its
//! work, and may become idle again.

use std::collections::BTreeMap;

use drover_api::claimset::{CNClaim, CNPool, keys};
use drover_core::{conditions::stored_time, meta::MetaExt};
use drover_runtime::{Write, drain, service, template::controlled_by};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    owners,
    pod::{BindingRecord, PoolPod, phase},
    replica_set::{DeploymentRevision, ReplicaSetView, TEMPLATE_HASH_LABEL},
};

/// New values for labels. `None` removes a label.
pub(crate) type Labels = BTreeMap<String, Option<String>>;

/// Binds an idle pod, takes it out of `deployment`, and changes `more_labels`.
pub(crate) fn bind(
    pod: &PoolPod,
    claim: &CNClaim,
    deployment: Option<&DeploymentRevision>,
    more_labels: Labels,
) -> Write {
    let mut binding = BindingPatch::new(pod, claim, Labels::new(), deployment);
    binding.labels.extend(more_labels);
    let keeps_controller = binding.owners.is_none() && pod.controller().is_some();
    let mut metadata = binding.into_metadata();
    // A controller whose selector includes the phase label orphans a bound pod. After that, only this
    // annotation shows that the pod had a controller, and therefore serves only one claim.
    if keeps_controller && !pod.has_reuse_annotation() {
        metadata["annotations"][keys::DELETE_ON_RECLAIM_ANNOTATION] = json!("true");
    }
    if pod.is_surge() {
        metadata["annotations"][keys::SURGE_POD_ANNOTATION] = json!(null);
    }
    patch(pod, metadata).tagged("bind")
}

/// Gives a bound pod the labels and owners that its claim asks for. Returns `None` if it has them.
/// `held_pods` is the number of pods that the claim holds, and `more_labels` are changed too.
pub(crate) fn sync(
    pod: &PoolPod,
    claim: &CNClaim,
    held_pods: usize,
    more_labels: Labels,
) -> Option<Write> {
    let deployment = pod.former_deployment();
    let mut binding = BindingPatch::new(pod, claim, replaced_labels(pod, Some(claim)), deployment);
    binding.record.claim_holds_another_pod = held_pods > 1 && pod.leaves_its_controller();
    binding.labels.extend(more_labels);
    let is_recorded = pod.binding_record.as_deref() == Some(&binding.record);
    if is_recorded && binding.labels.is_empty() && binding.owners.is_none() {
        return None;
    }
    Some(patch(pod, binding.into_metadata()).tagged("sync"))
}

/// Transfers a pod from one claim to another in one write, so that no third claim can bind it in between.
pub(crate) fn transfer(pod: &PoolPod, from: &CNClaim, to: &CNClaim) -> Write {
    let own_labels = replaced_labels(pod, Some(from));
    let mut metadata =
        BindingPatch::new(pod, to, own_labels, pod.former_deployment()).into_metadata();
    metadata["labels"][keys::LAST_OWNER_LABEL] = json!(pod.label(keys::OWNER_LABEL));
    metadata["labels"][service::LABEL] = json!(null);
    metadata["labels"][drain::LABEL] = json!(null);
    patch(pod, metadata).tagged("transfer")
}

/// Changes some labels. Returns `None` if there are none.
pub(crate) fn relabel(pod: &PoolPod, labels: Labels) -> Option<Write> {
    (!labels.is_empty()).then(|| patch(pod, json!({"labels": labels})).tagged("labels"))
}

/// Undoes a pod's binding and starts its drain. `claim` is the claim that holds it, if that still exists.
pub(crate) fn release(pod: &PoolPod, claim: Option<&CNClaim>, now: Timestamp) -> Write {
    let mut metadata = released_metadata(pod, claim, now);
    disown_in(&mut metadata, pod);
    patch(pod, metadata).tagged("release")
}

/// Like [`release`], for the pod from which `claim` has moved. The pod keeps its owners and its protection from
/// eviction, so that `kubectl drain` waits until the pod has finished its work.
pub(crate) fn release_after_move(pod: &PoolPod, claim: &CNClaim, now: Timestamp) -> Write {
    patch(pod, released_metadata(pod, Some(claim), now)).tagged("release")
}

/// Removes what [`release_after_move`] has left on a pod. Returns `None` if `claim` is not among the pod's owners.
pub(crate) fn disown(pod: &PoolPod, claim: &CNClaim) -> Option<Write> {
    let owners = pod.owner_references();
    owners.iter().find(|it| it.uid == claim.uid_str())?;
    let mut metadata = json!({});
    disown_in(&mut metadata, pod);
    Some(patch(pod, metadata).tagged("disown"))
}

/// If the claim stayed an owner, the garbage collector would end the drain as soon as the claim is gone.
fn disown_in(metadata: &mut Value, pod: &PoolPod) {
    metadata["labels"][drain::LABEL] = json!(null);
    if pod.leaves_its_controller() {
        metadata["ownerReferences"] = json!(owners::after_release(pod));
    }
}

fn released_metadata(pod: &PoolPod, claim: Option<&CNClaim>, now: Timestamp) -> Value {
    let mut restored = replaced_labels(pod, claim);
    restored.extend(labels([
        (keys::PHASE_LABEL, Some(phase::DRAINING)),
        (keys::CLAIMED_BY_LABEL, None),
        (keys::SET_NAME_LABEL, None),
        (keys::OWNER_LABEL, None),
        (keys::LAST_OWNER_LABEL, pod.label(keys::OWNER_LABEL)),
        (service::LABEL, None),
    ]));
    // A record without a claim keeps the pod from being bound again before the end of its drain.
    let record = pod.leaves_its_controller().then(|| BindingRecord {
        deployment: pod.former_deployment().cloned(),
        ..BindingRecord::default()
    });
    let annotations = json!({
        keys::BINDING_ANNOTATION: record.as_ref().map(as_annotation),
        keys::RECLAIMED_AT_ANNOTATION: stored_time(now),
        keys::CLAIMS_HASH_ANNOTATION: null,
    });
    if pod.former_deployment().is_some() {
        restored.insert(TEMPLATE_HASH_LABEL.to_owned(), None);
    }
    json!({"labels": restored, "annotations": annotations})
}

/// The controller that a drained pod returns to.
#[derive(Clone, Copy)]
pub(crate) enum Rejoin<'a> {
    ReplicaSet(&'a ReplicaSetView),
    Pool(&'a CNPool),
}

/// Labels a pod as idle once it has started or drained. A pod that has left its controller rejoins it in the same
/// write. If the pod waited for a ReplicaSet to adopt it, a deletion of the Deployment could miss the pod.
pub(crate) fn make_idle(pod: &PoolPod, rejoin: Option<Rejoin<'_>>) -> Write {
    let mut metadata = json!({
        "labels": {keys::PHASE_LABEL: phase::IDLE, drain::LABEL: null},
        "annotations": {keys::BINDING_ANNOTATION: null, keys::RECLAIMED_AT_ANNOTATION: null},
    });
    if let Some(rejoin) = rejoin {
        let mut owners = vec![match rejoin {
            Rejoin::ReplicaSet(replica_set) => {
                let hash = replica_set.label(TEMPLATE_HASH_LABEL);
                metadata["labels"][TEMPLATE_HASH_LABEL] = json!(hash);
                controlled_by(replica_set)
            }
            Rejoin::Pool(pool) => controlled_by(pool),
        }];
        owners.extend(owners::unrelated(pod, pod.former_deployment()));
        metadata["ownerReferences"] = json!(owners);
    }
    patch(pod, metadata).tagged("idle")
}

/// Sets the time from which a drain is measured.
pub(crate) fn restart_drain(pod: &PoolPod, now: Timestamp) -> Write {
    let annotations = json!({keys::RECLAIMED_AT_ANNOTATION: stored_time(now)});
    patch(pod, json!({"annotations": annotations}))
}

/// The changes that bind a pod to a claim.
struct BindingPatch {
    labels: Labels,
    record: BindingRecord,
    /// This is `None` if the owners do not change.
    owners: Option<Vec<OwnerReference>>,
}

impl BindingPatch {
    /// `own_labels` holds the pod's own values of the labels that a claim has already replaced.
    fn new(
        pod: &PoolPod,
        claim: &CNClaim,
        own_labels: Labels,
        deployment: Option<&DeploymentRevision>,
    ) -> Self {
        let mut reserved = labels([
            (keys::PHASE_LABEL, Some(phase::BOUND)),
            (keys::CLAIMED_BY_LABEL, Some(claim.name())),
            (keys::SET_NAME_LABEL, claim.label(keys::SET_NAME_LABEL)),
            (keys::OWNER_LABEL, claim.spec.owner_name.as_deref()),
        ]);
        // Without this label no ReplicaSet adopts and deletes the pod, even if its selector ignores the phase.
        if deployment.is_some() {
            reserved.insert(TEMPLATE_HASH_LABEL.to_owned(), None);
        }
        if let Some(pool) = pod.cn_pool_name() {
            reserved.insert(keys::POOL_NAME_LABEL.to_owned(), Some(pool.to_owned()));
        }
        let (mut labels, mut replaced_labels) = (own_labels.clone(), Labels::new());
        for (key, value) in &claim.spec.additional_pod_labels {
            if !reserved.contains_key(key) {
                let stored = pod.label(key).map(str::to_owned);
                replaced_labels.insert(key.clone(), own_labels.get(key).cloned().unwrap_or(stored));
                labels.insert(key.clone(), Some(value.clone()));
            }
        }
        labels.extend(reserved);
        labels.retain(|key, value| pod.label(key) != value.as_deref());
        let stored = pod.binding_record.as_deref();
        let stored = stored.filter(|record| record.claim_uid == claim.uid_str());
        Self {
            labels,
            record: BindingRecord {
                claim_uid: claim.uid_str().to_owned(),
                replaced_labels,
                claim_holds_another_pod: false,
                earlier_restarts: stored.map_or(pod.view.restarts(), |it| it.earlier_restarts),
                deployment: deployment.cloned(),
            },
            owners: owners::changed(pod, claim, deployment),
        }
    }

    fn into_metadata(self) -> Value {
        let mut metadata = json!({"labels": self.labels, "annotations": {keys::BINDING_ANNOTATION: as_annotation(&self.record)}});
        if let Some(owners) = self.owners {
            metadata["ownerReferences"] = json!(owners);
        }
        metadata
    }
}

/// The pod's own values of the labels that `claim` has replaced. MatrixOne's operator, which also binds
/// pods, leaves no record. A pod that it has bound is assumed to have had none of those labels.
fn replaced_labels(pod: &PoolPod, claim: Option<&CNClaim>) -> Labels {
    if let Some(record) = &pod.binding_record {
        return record.replaced_labels.clone();
    }
    let added = claim.map(|claim| claim.spec.additional_pod_labels.keys());
    Labels::from_iter(added.unwrap_or_default().map(|key| (key.clone(), None)))
}

fn patch(pod: &PoolPod, metadata: Value) -> Write {
    Write::patch(pod, json!({"metadata": metadata}))
}

fn labels<const N: usize>(pairs: [(&str, Option<&str>); N]) -> Labels {
    Labels::from(pairs.map(|(key, value)| (key.to_owned(), value.map(str::to_owned))))
}

fn as_annotation(record: &BindingRecord) -> String {
    json!(record).to_string()
}
