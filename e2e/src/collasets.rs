//! Helpers for the tests of CollaSets. The set under test is called `s`.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! Before an update or a deletion, the controller drains the pod: it sets a readiness gate to
//! false, and waits for the pod's traffic to end.

use std::{cell::Cell, time::Duration};

use anyhow::{Result, ensure};
use drover_api::collaset::keys::PRE_PULL_LABEL;
use serde_json::{Value, json};

use crate::{
    Binary, History, Json, Process, TestEnv,
    fixtures::{IDLE_SCRIPT, container, spec},
    kinds::{COLLASET, POD, SERVICE},
    poll,
};

/// The label with a pod's instance ID, which identifies a replica and outlives its pods.
pub const INSTANCE_ID_LABEL: &str = "collaset.kusionstack.io/instance-id";
/// The annotation that a pod has during an in-place update.
pub const UPDATE_ANNOTATION: &str = "collaset.kusionstack.io/last-pod-status";
/// The readiness gate by which the controller takes a pod out of its Services.
pub const READINESS_GATE: &str = "pod.kusionstack.io/service-ready";
/// The label of a pod that is in service.
pub const IN_SERVICE_LABEL: &str = "podopslifecycle.kusionstack.io/service-available";
/// A finalizer by which a load balancer's controller delays an update until the pod has no traffic.
pub const TRAFFIC_FINALIZER: &str = "prot.podopslifecycle.kusionstack.io/test";

/// Returns a list with one idle container `c` that runs `image`.
pub fn idle_containers(image: &str) -> Value {
    json!([container("c", image, IDLE_SCRIPT)])
}

/// Returns a list with one PVC template, `data`.
pub fn pvc_templates(size: &str) -> Value {
    let spec =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    json!([{"metadata": {"name": "data"}, "spec": spec}])
}

/// Returns the key of the label that records that the operation `id` on a pod, such as an update,
/// has reached `step`. KusionStack calls this protocol PodOpsLifecycle.
pub fn lifecycle_label(step: &str, id: &str) -> String {
    format!("{step}.podopslifecycle.kusionstack.io/{id}")
}

/// Whether a pod is in service, with no label or annotation left from a lifecycle operation.
pub fn is_fully_in_service(pod: &Value) -> bool {
    let labels = pod.at("/metadata/labels").as_object().into_iter().flatten();
    labels
        .map(|(key, _)| key)
        .filter(|key| key.contains("podopslifecycle"))
        .eq([IN_SERVICE_LABEL])
        && pod.condition(READINESS_GATE)["status"] == "True"
        && pod.annotation(UPDATE_ANNOTATION).is_empty()
}

/// Starts a controller, creates `set`, waits until the set is ready, and returns the controller and
/// the pods.
pub async fn start_with_set(env: &TestEnv, set: Value) -> Result<(Process, Vec<Value>)> {
    let controller = env.start(Binary::CollaSet).await?;
    env.api(COLLASET).create("s", set).await?;
    Ok((controller, until_rolled_out(env).await?))
}

/// Whether `pod` only pulls the images for an update.
pub fn is_pull_pod(pod: &Value) -> bool {
    pod["metadata"]["labels"][PRE_PULL_LABEL].is_string()
}

/// Starts to record the states of all pods but those that only pull images.
pub async fn pod_history(env: &TestEnv) -> Result<History> {
    env.api(POD).history_of(&format!("!{PRE_PULL_LABEL}")).await
}

/// Returns a list with one container `c` that answers on port 8080 with the name of its pod. It exits instead if
/// its image has the file `/crash`.
pub fn server_containers(image: &str) -> Value {
    let script = "trap exit TERM; test -e /crash && exit 1; sleep 1; hostname >/tmp/index.html; httpd -f -p 8080 -h /tmp & wait";
    let mut server = container("c", image, script);
    server["readinessProbe"] = json!({"httpGet": {"port": 8080}, "periodSeconds": 1});
    json!([server])
}

/// Creates the Service `s` for port 8080 of the set's pods.
pub async fn create_service(env: &TestEnv) -> Result<Value> {
    let service = json!({"selector": {"app": "s"}, "ports": [{"port": 8080}]});
    env.api(SERVICE).create("s", spec(service)).await
}

/// Returns the replicas' pods that have an owner and are not terminating, in order of instance ID.
pub async fn live_pods(env: &TestEnv) -> Result<Vec<Value>> {
    let mut pods = env.api(POD).all().await?;
    pods.retain(|pod| {
        !pod.is_terminating()
            && !pod.list("/metadata/ownerReferences").is_empty()
            && !is_pull_pod(pod)
    });
    pods.sort_by_key(|pod| pod.label(INSTANCE_ID_LABEL).to_owned());
    Ok(pods)
}

/// Merges `change` into the set's spec.
pub async fn patch_spec(env: &TestEnv, change: Value) -> Result<Value> {
    env.api(COLLASET).patch("s", spec(change)).await
}

/// Replaces the template's containers.
pub async fn set_containers(env: &TestEnv, containers: Value) -> Result<Value> {
    patch_spec(
        env,
        json!({"template": {"spec": {"containers": containers}}}),
    )
    .await
}

/// Waits for the rollout to end, checks that every pod is updated and in service, and returns the
/// pods.
pub async fn until_rolled_out(env: &TestEnv) -> Result<Vec<Value>> {
    let set = env.api(COLLASET).until_is("s", "Ready").await?;
    let (status, pods) = (&set["status"], live_pods(env).await?);
    ensure!(
        status["currentRevision"] == status["updatedRevision"],
        "{status}"
    );
    ensure!(
        status["updatedAvailableReplicas"].as_u64().unwrap_or(0) == set["spec"]["replicas"],
        "{status}"
    );
    for pod in &pods {
        ensure!(
            is_fully_in_service(pod)
                && status["updatedRevision"] == pod.label("controller-revision-hash"),
            "{pod}"
        );
    }
    Ok(pods)
}

/// Waits until the set's `Ready` has `part` in its message, and returns the set.
pub async fn until_ready_message(env: &TestEnv, part: &str) -> Result<Value> {
    let has_message = |set: &Value| set.condition("Ready").text("/message").contains(part);
    env.api(COLLASET)
        .until("s", &format!("says {part:?}"), has_message)
        .await
}

/// The value at `pointer` in each of `objects`.
pub fn values_at<'a>(objects: &'a [Value], pointer: &str) -> Vec<&'a Value> {
    objects.iter().map(|object| object.at(pointer)).collect()
}

/// The image at `pointer` in each of `pods`.
pub fn images_at<'a>(pods: &'a [Value], pointer: &str) -> Vec<&'a str> {
    pods.iter().map(|pod| pod.image(pointer)).collect()
}

/// The status of a pod's container.
pub fn container_status<'a>(pod: &'a Value, container: &str) -> &'a Value {
    let mut all = pod
        .list("/status/containerStatuses")
        .iter()
        .chain(pod.list("/status/initContainerStatuses"));
    all.find(|status| status["name"] == container)
        .unwrap_or(&Value::Null)
}

/// Requests `url`, and returns the name of the pod that answered.
pub async fn call(env: &TestEnv, url: &str) -> Result<Option<String>> {
    let mut wget = tokio::process::Command::from(env.cluster.tool_command("busybox")?);
    let request = wget.args(["wget", "-qO-", url]).kill_on_drop(true).output();
    let output = tokio::time::timeout(Duration::from_secs(10), request)
        .await
        .ok()
        .transpose()?;
    Ok(output
        .filter(|output| output.status.success())
        .map(|output| String::from_utf8_lossy(&output.stdout).into()))
}

/// Like [`with_traffic`], but fails if any request fails.
pub async fn without_a_failed_request<T>(
    env: &TestEnv,
    service: &str,
    pods: &[Value],
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let (result, [failed, sent]) = with_traffic(env, service, pods, work).await?;
    ensure!(failed == 0, "{failed} of {sent} requests failed");
    Ok(result)
}

/// Runs `work` while a client calls port 8080 of `service`, and also returns how many requests have failed and how many
/// were sent. The work starts once each of `pods` has answered with its name. The client sends at least 50 requests.
pub async fn with_traffic<T>(
    env: &TestEnv,
    service: &str,
    pods: &[Value],
    work: impl Future<Output = Result<T>>,
) -> Result<(T, [usize; 2])> {
    let url = format!(
        "http://{}:8080",
        env.api(SERVICE).get(service).await?.text("/spec/clusterIP")
    );
    for pod in pods {
        let answers = || async {
            Ok(call(env, &url)
                .await?
                .filter(|name| name.trim() == pod.name()))
        };
        poll("each pod to answer", answers).await?;
    }
    let is_over = Cell::new(false);
    let client = async {
        let mut answers = Vec::new();
        while !is_over.get() || answers.len() < 50 {
            answers.push(call(env, &url).await?.is_some());
            // The pause leaves the node enough CPU on a small machine.
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        anyhow::Ok(answers)
    };
    let work = async { work.await.inspect(|_| is_over.set(true)) };
    let (answers, result) = tokio::try_join!(client, work)?;
    let failed = answers.iter().filter(|is_answered| !**is_answered).count();
    Ok((result, [failed, answers.len()]))
}
