//! Helpers for the tests of CollaSets. The set under test is called `s`.

use std::{cell::Cell, time::Duration};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    Binary, Json, Lab, Process,
    fixtures::{IDLE, container, spec},
    kinds::{COLLASET, POD, SERVICE},
    poll,
};

/// The label with a pod's instance id.
pub const ID: &str = "collaset.kusionstack.io/instance-id";
/// The annotation of an in-place update that is under way.
pub const LAST_STATUS: &str = "collaset.kusionstack.io/last-pod-status";
/// The condition that takes a pod out of its Services.
pub const GATE: &str = "pod.kusionstack.io/service-ready";
/// The label of a pod that is in service.
pub const AVAILABLE: &str = "podopslifecycle.kusionstack.io/service-available";
/// A traffic controller's finalizer.
pub const HOLD: &str = "prot.podopslifecycle.kusionstack.io/test";

/// Returns a list with one idle container `c` that runs `image`.
pub fn on(image: &str) -> Value {
    json!([container("c", image, IDLE)])
}

/// Returns a list with one PVC template, `data`.
pub fn pvc_templates(size: &str) -> Value {
    let spec =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    json!([{"metadata": {"name": "data"}, "spec": spec}])
}

/// The key of a lifecycle label.
pub fn step(step: &str, id: &str) -> String {
    format!("{step}.podopslifecycle.kusionstack.io/{id}")
}

/// Whether a pod is in service, with no label or annotation left from a lifecycle operation.
pub fn is_clean(pod: &Value) -> bool {
    let labels = pod.at("/metadata/labels").as_object().into_iter().flatten();
    labels
        .map(|(key, _)| key)
        .filter(|key| key.contains("podopslifecycle"))
        .eq([AVAILABLE])
        && pod.condition(GATE)["status"] == "True"
        && pod.annotation(LAST_STATUS).is_empty()
}

/// Starts a controller, creates `set`, waits until the set is ready, and returns the controller and
/// the pods.
pub async fn settled(lab: &Lab, set: Value) -> Result<(Process, Vec<Value>)> {
    let controller = lab.start(Binary::CollaSet).await?;
    lab.of(COLLASET).create("s", set).await?;
    Ok((controller, rolled_out(lab).await?))
}

/// Returns the pods that have an owner and are not terminating, in order of instance ID.
pub async fn live_pods(lab: &Lab) -> Result<Vec<Value>> {
    let mut pods = lab.of(POD).all().await?;
    pods.retain(|pod| !pod.is_terminating() && !pod.list("/metadata/ownerReferences").is_empty());
    pods.sort_by_key(|pod| pod.label(ID).to_owned());
    Ok(pods)
}

/// Merges `change` into the set's spec.
pub async fn edit(lab: &Lab, change: Value) -> Result<Value> {
    lab.of(COLLASET).patch("s", spec(change)).await
}

/// Replaces the template's containers.
pub async fn set_containers(lab: &Lab, containers: Value) -> Result<Value> {
    edit(
        lab,
        json!({"template": {"spec": {"containers": containers}}}),
    )
    .await
}

/// Waits for the rollout to end, checks that every pod is updated and in service, and returns the
/// pods.
pub async fn rolled_out(lab: &Lab) -> Result<Vec<Value>> {
    let set = lab.of(COLLASET).until_is("s", "Ready").await?;
    let (status, pods) = (&set["status"], live_pods(lab).await?);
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
            is_clean(pod) && status["updatedRevision"] == pod.label("controller-revision-hash"),
            "{pod}"
        );
    }
    Ok(pods)
}

/// Waits until the set's `Ready` has `part` in its message, and returns the set.
pub async fn until_ready_message(lab: &Lab, part: &str) -> Result<Value> {
    let says = |set: &Value| set.condition("Ready").text("/message").contains(part);
    lab.of(COLLASET)
        .until("s", &format!("says {part:?}"), says)
        .await
}

/// The value at `pointer` in each of `objects`.
pub fn each<'a>(objects: &'a [Value], pointer: &str) -> Vec<&'a Value> {
    objects.iter().map(|object| object.at(pointer)).collect()
}

/// The status of a pod's container.
pub fn status_of<'a>(pod: &'a Value, container: &str) -> &'a Value {
    let mut all = pod
        .list("/status/containerStatuses")
        .iter()
        .chain(pod.list("/status/initContainerStatuses"));
    all.find(|status| status["name"] == container)
        .unwrap_or(&Value::Null)
}

/// Requests `url`, and returns the name of the pod that answered.
async fn call(lab: &Lab, url: &str) -> Result<Option<String>> {
    let mut wget = tokio::process::Command::from(lab.cluster.tool("busybox")?);
    let request = wget.args(["wget", "-qO-", url]).kill_on_drop(true).output();
    let output = tokio::time::timeout(Duration::from_secs(10), request)
        .await
        .ok()
        .transpose()?;
    Ok(output
        .filter(|output| output.status.success())
        .map(|output| String::from_utf8_lossy(&output.stdout).into()))
}

/// Runs `work` while a client calls port 8080 of `service`, and fails if any request fails. The
/// work starts once each of `pods` has answered with its name.
pub async fn without_a_failed_request<T>(
    lab: &Lab,
    service: &str,
    pods: &[Value],
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let url = format!(
        "http://{}:8080",
        lab.of(SERVICE).get(service).await?.text("/spec/clusterIP")
    );
    for pod in pods {
        let answers = || async {
            Ok(call(lab, &url)
                .await?
                .filter(|name| name.trim() == pod.name()))
        };
        poll("each pod to answer", answers).await?;
    }
    let is_over = Cell::new(false);
    let client = async {
        let mut answers = Vec::new();
        while !is_over.get() {
            answers.push(call(lab, &url).await?.is_some());
            // The pause leaves the node enough CPU on a small machine.
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        anyhow::Ok(answers)
    };
    let work = async { work.await.inspect(|_| is_over.set(true)) };
    let (answers, result) = tokio::try_join!(client, work)?;
    let failed = answers.iter().filter(|is_answered| !**is_answered).count();
    ensure!(
        failed == 0 && answers.len() > 50,
        "{failed} of {} requests failed",
        answers.len()
    );
    Ok(result)
}
