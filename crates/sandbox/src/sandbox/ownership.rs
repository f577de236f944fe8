//! Keeps a sandbox with the pods that it has, when its `poolRef` is edited or the sandbox itself is recreated.

use std::sync::Arc;

use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{Write, template::controlled_by};
use kube::ResourceExt;
use serde_json::json;

use super::observe::{Member, index_of};
use crate::api::{ANY_POOL, BatchSandbox, KEPT_POOL_ANNOTATION, LEFT_POOL_ANNOTATION, POOL_LABEL};

/// The writes that must come before the sandbox's pods can be counted.
///
/// `orphans` are the pods that have the sandbox's name in their label, and no controller.
pub(super) fn writes(
    sandbox: &BatchSandbox,
    own_pods: &[Arc<PodView>],
    pool_pods: &[Member],
    orphans: &[Arc<PodView>],
) -> Vec<Write> {
    if sandbox.is_terminating() {
        return Vec::new();
    }
    match keep_source(sandbox, own_pods, pool_pods) {
        Some(write) => vec![write],
        None if sandbox.is_pooled() => Vec::new(),
        None => orphans.iter().filter_map(|pod| adopt(sandbox, pod)).collect(),
    }
}

/// A sandbox has pods from pools or pods of its own, and never both. This stores which, if `poolRef` disagrees.
fn keep_source(sandbox: &BatchSandbox, own_pods: &[Arc<PodView>], pool_pods: &[Member]) -> Option<Write> {
    let annotate =
        |key: &str, value: &str| Write::patch(sandbox, json!({"metadata": {"annotations": {key: value}}}));
    if sandbox.has_left_pool() {
        return None;
    }
    let uses_own_pods =
        own_pods.iter().any(|pod| !pod.is_terminating()) && !pool_pods.iter().any(|member| member.is_listed);
    if uses_own_pods {
        let message = "spec.poolRef is ignored, since the sandbox already has pods from its template";
        return (sandbox.is_pooled() || !pool_pods.is_empty()).then(|| {
            annotate(LEFT_POOL_ANNOTATION, sandbox.id()).announce_as_warning("PoolRefIgnored", message)
        });
    }
    if !["", ANY_POOL].contains(&sandbox.pool()) {
        return None;
    }
    let pool =
        pool_pods.iter().find_map(|member| member.pod.label(POOL_LABEL).filter(|pool| !pool.is_empty()))?;
    let message = format!("The sandbox stays with pool {pool}, whose pods it has");
    Some(annotate(KEPT_POOL_ANNOTATION, &format!("{}/{pool}", sandbox.id())).announce("PoolKept", message))
}

/// A pod beyond `replicas` is left alone, since the sandbox would delete it.
fn adopt(sandbox: &BatchSandbox, pod: &PodView) -> Option<Write> {
    if pod.is_terminating() || index_of(pod) >= sandbox.replicas() {
        return None;
    }
    let owners: Vec<_> = pod.owner_references().iter().cloned().chain([controlled_by(sandbox)]).collect();
    let patch = Write::patch(pod, json!({"metadata": {"ownerReferences": owners}}));
    Some(patch.if_alive(sandbox).announce("Adopted", format!("Adopted pod {}", pod.name())))
}
