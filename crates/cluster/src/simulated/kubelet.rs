//! A simulated kubelet, which takes the pods of its node through their lifecycle.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{
        ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions,
    },
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};

use super::pod_status::status;

/// The retry delay is fixed. With kube's exponential backoff, the node would be unavailable for
/// minutes after an outage.
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// What assigns pods to the node.
#[derive(Clone, Copy)]
pub(super) enum Binding {
    ByScheduler,
    /// The cluster has no scheduler, and this node takes every pod that has no node.
    ByThisNode,
}

/// Simulates the kubelet of `node`.
pub(super) async fn run(client: Client, node: String, binding: Binding) {
    let config = match binding {
        Binding::ByScheduler => watcher::Config::default().fields(&format!("spec.nodeName={node}")),
        Binding::ByThisNode => watcher::Config::default(),
    };
    let resource = ApiResource::erase::<Pod>(&());
    let pods = watcher(
        Api::<DynamicObject>::all_with(client.clone(), &resource),
        config,
    );
    // Tests listen on pod IPs, so concurrent clusters must start numbering them at different
    // offsets.
    let first_serial = RandomState::new().hash_one(&node) as u32 as usize;
    let pods = pods.applied_objects().filter_map(async |pod| {
        if pod.is_err() {
            tokio::time::sleep(RETRY_DELAY).await;
        }
        pod.ok()
    });
    let numbered = stream::iter(first_serial..).zip(pods);
    let synced = numbered.for_each_concurrent(32, move |(serial, pod)| {
        let (client, resource, node) = (client.clone(), resource.clone(), node.clone());
        async move {
            let api = Api::namespaced_with(client, &pod.namespace().unwrap_or_default(), &resource);
            // An HTTP status below 429 means that the pod has changed, so the watch will deliver
            // its next version.
            while sync_pod(&api, &node, &pod, serial)
                .await
                .is_err_and(|error| !matches!(error, kube::Error::Api(status) if status.code < 429))
            {
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    });
    synced.await;
}

/// Makes the next write in a pod's lifecycle. `serial` is unique to each call, and determines a new
/// pod's IP.
async fn sync_pod(
    api: &Api<DynamicObject>,
    node: &str,
    pod: &DynamicObject,
    serial: usize,
) -> kube::Result<()> {
    let name = pod.name_any();
    let old = &pod.data["status"];
    let is_terminating = pod.metadata.deletion_timestamp.is_some();
    let finished = old["phase"] == "Succeeded" || old["phase"] == "Failed";
    if pod.data["spec"]["nodeName"].is_null() {
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name, "uid": pod.uid()}, "target": {"name": node}});
        api.create_subresource::<_, Value>("binding", &name, &PostParams::default(), &binding)
            .await?;
    } else if pod.data["spec"]["nodeName"] != node {
        // The pod is on another node, for which a test acts as the kubelet.
    } else if !finished {
        let status = status(pod, serial);
        if status
            .as_object()
            .into_iter()
            .flatten()
            .any(|(key, value)| old[key] != *value)
        {
            let patch =
                json!({"metadata": {"resourceVersion": pod.resource_version()}, "status": status});
            api.patch_status(&name, &PatchParams::default(), &Patch::Merge(patch))
                .await?;
        }
    } else if is_terminating && pod.metadata.deletion_grace_period_seconds != Some(0) {
        let preconditions = Preconditions {
            uid: pod.uid(),
            resource_version: None,
        };
        api.delete(
            &name,
            &DeleteParams::default()
                .grace_period(0)
                .preconditions(preconditions),
        )
        .await?;
    }
    Ok(())
}
