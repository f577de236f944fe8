//! The objects from which a preview is made, in place of the controller's caches.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::spec::IntOrPercent;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Error;
use crate::{
    Options,
    api::CollaSet,
    model::{
        decoration::SetWithPods,
        pod::Pod,
        pvc::Pvc,
        revision::{Revision, Revisions},
    },
    set::observe::Observed,
};

/// The objects of one namespace, as JSON.
#[derive(Clone, Default)]
pub struct Objects {
    /// The set with the new spec, as the API server would store it.
    pub set: Value,
    /// The UIDs of all CollaSets.
    pub set_uids: Vec<String>,
    /// The ResourceContext that the set names.
    pub context: Option<Value>,
    /// The pods with the label `kusionstack.io/control`.
    pub pods: Vec<Value>,
    /// The PVCs with that label.
    pub pvcs: Vec<Value>,
    /// The ControllerRevisions.
    pub revisions: Vec<Value>,
    /// The PodDecorations.
    pub decorations: Vec<Value>,
}

pub(super) fn merge(objects: &mut [Value], name: &str, patch: &Value) {
    for object in objects
        .iter_mut()
        .filter(|it| it["metadata"]["name"] == name)
    {
        json_patch::merge(object, patch);
    }
}

/// Decodes from text, because the cached types keep parts of it.
pub(super) fn decode<T: DeserializeOwned>(object: &Value) -> serde_json::Result<T> {
    serde_json::from_str(&object.to_string())
}

fn decode_all<T: DeserializeOwned>(objects: &[Value]) -> serde_json::Result<Vec<Arc<T>>> {
    objects
        .iter()
        .map(|object| decode(object).map(Arc::new))
        .collect()
}

pub(super) fn observe(objects: &Objects, claim_update_policy: &str) -> Result<Observed, Error> {
    let mut set: CollaSet = decode(&objects.set)?;
    set.spec.update_strategy.pre_pull.enabled = None;
    let set = Arc::new(set);
    let context = objects
        .context
        .as_ref()
        .map(decode)
        .transpose()?
        .map(Arc::new);
    let all_pods = decode_all::<Pod>(&objects.pods)?;
    let controlled_by = |uid: Option<&str>| {
        let pods = all_pods
            .iter()
            .filter(|pod| pod.controller().map(|it| &*it.uid) == uid);
        Vec::from_iter(pods.cloned())
    };
    let pods = controlled_by(Some(set.uid_str()));
    let mut pvcs = decode_all::<Pvc>(&objects.pvcs)?;
    let is_free = |pvc: &Pvc| {
        pvc.controller().is_none()
            && objects
                .set_uids
                .iter()
                .all(|uid| pvc.owner_uid() != Some(uid))
    };
    pvcs.retain(|pvc| pvc.owner_uid() == Some(set.uid_str()) || is_free(pvc));
    let mut revisions = Revisions::default();
    revisions.extend(decode_all::<Revision>(&objects.revisions)?);
    let active = pods.iter().filter(|pod| pod.is_active()).cloned().collect();
    Ok(Observed {
        options: Options {
            max_unavailable: IntOrPercent::Percent(100),
            operation_delay: Default::default(),
            claim_update_policy: claim_update_policy.to_owned(),
            pre_pull: false,
            nodes: Default::default(),
            webhook_hosts: Vec::new(),
        },
        ownerless_pods: controlled_by(None),
        pods_to_include: all_pods
            .iter()
            .map(|pod| (pod.name().to_owned(), pod.clone()))
            .collect(),
        ids_with_used_suffix: Default::default(),
        decorations: decode_all(&objects.decorations)?,
        partitioned_sets: vec![SetWithPods {
            set: set.clone(),
            context: context.clone(),
            pods: active,
        }],
        rules: Vec::new(),
        services: Vec::new(),
        budgets: Vec::new(),
        drain_budget: None,
        draining_nodes: None,
        pull_pods: Vec::new(),
        pods,
        context,
        pvcs,
        revisions,
        set,
    })
}
