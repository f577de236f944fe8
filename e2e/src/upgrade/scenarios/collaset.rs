//! Scenarios with CollaSets. Each set is called `s`.

use anyhow::{Context, Result, ensure};
use drover_cluster::images::{NEW, OLD};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{
    Api,
    api::{DeleteParams, PostParams},
};
use serde_json::{Value, json};

use crate::{
    Binary, Json, Lab,
    collasets::*,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
    sandboxes::with,
    upgrade::driver::{Driver, has_real_node},
};

/// Two pods behind a Service, each with a PVC and a decoration's sidecar. There is no retention policy.
pub(super) async fn leave_at_rest(driver: &mut Driver) -> Result<()> {
    let lab = &driver.lab;
    if has_real_node(lab) {
        create_volumes(lab, 3).await?;
    }
    create_service(lab).await?;
    let sidecar = json!({"containers": [container("side", OLD, IDLE)]});
    let decoration = spec(json!({"selector": {"matchLabels": {"app": "s"}}, "template": sidecar}));
    lab.of(DECORATION).create("d", decoration).await?;
    lab.of(DECORATION).until_is("d", "Ready").await?;
    let mut containers = on(OLD);
    containers[0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    let set = with(
        collaset(2, containers),
        json!({"volumeClaimTemplates": pvc_templates("1Mi")}),
    );
    for pod in create_set(lab, set).await? {
        if has_real_node(lab) {
            lab.exec(
                pod.name(),
                "c",
                &format!("echo {} >/data/id", pod.label(ID)),
            )
            .await?;
        }
    }
    lab.of(DECORATION)
        .until("d", "is on both pods", |d| {
            d.at("/status/updatedAvailablePods") == 2
        })
        .await?;
    Ok(())
}

pub(super) async fn keeps_pods_and_pvcs(driver: &mut Driver) -> Result<()> {
    check_nothing_starts(driver).await?;
    edit(&driver.lab, json!({"replicas": 3})).await?;
    let lost = rolled_out(&driver.lab).await?.remove(0);
    driver.lab.of(DECORATION).until_is("d", "Ready").await?;
    driver.check_undisturbed().await?;

    let successor = replace(driver, &lost).await?;
    ensure!(
        pvc_of(&successor)? == pvc_of(&lost)?,
        "the new pod has another PVC: {successor}"
    );
    ensure!(
        status_of(&successor, "side")["ready"] == true,
        "the new pod has no sidecar: {successor}"
    );
    if has_real_node(&driver.lab) {
        let data = driver
            .lab
            .exec(successor.name(), "c", "cat /data/id")
            .await?;
        ensure!(
            data == lost.label(ID),
            "the volume has lost its file: {data}"
        );
    }

    // The release gave the PVCs an owner, and would have deleted them here.
    let lab = driver.lab.clone();
    driver.allow_changes(POD, "");
    edit(&lab, json!({"replicas": 1})).await?;
    rolled_out(&lab).await?;
    lab.of(COLLASET)
        .delete_with("s", &DeleteParams::foreground())
        .await?;
    lab.of(COLLASET).until_gone("s").await
}

/// Two pods from a template with misspelt fields, which the release accepts.
pub(super) async fn leave_misspelt(driver: &mut Driver) -> Result<()> {
    let mut set = collaset(2, on(OLD));
    let template = &mut set["spec"]["template"];
    template["spec"]["containers"][0]["imagePullPolcy"] = "Always".into();
    template["metadata"]["anotations"] = json!({"team": "a"});
    create_set(&driver.lab, set).await.map(drop)
}

pub(super) async fn replaces_a_lost_pod(driver: &mut Driver) -> Result<()> {
    check_nothing_starts(driver).await?;
    let set = driver.lab.of(COLLASET).get("s").await?;
    ensure!(
        set.at("/spec/template/spec/containers/0/imagePullPolcy") == "Always",
        "the misspelt field is gone"
    );
    let lost = live_pods(&driver.lab).await?.remove(0);
    replace(driver, &lost).await?;
    let warning = driver.lab.until_event("s", "UnknownField").await?;
    ensure!(
        warning.contains("imagePullPolcy"),
        "the warning does not name the field: {warning}"
    );
    Ok(())
}

/// Four pods in an in-place update: one is done, one has just got its new image, one is out of service and
/// waits for a load balancer's finalizer, and one has not started.
pub(super) async fn leave_mid_update(driver: &mut Driver) -> Result<()> {
    let (lab, pods) = (driver.lab.clone(), driver.lab.of(POD));
    create_service(&lab).await?;
    let strategy = json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": 2}}});
    for pod in create_set(&lab, with(collaset(4, on(OLD)), strategy)).await? {
        pods.patch(pod.name(), finalizers(&[HOLD])).await?;
    }
    set_containers(&lab, on(NEW)).await?;
    let two_wait = async || {
        let waits = |pod: &Value| !pod.is("Ready") && !pod.list("/metadata/finalizers").is_empty();
        let all = pods
            .until_all("two wait", |all| {
                all.iter().filter(|pod| waits(pod)).count() == 2
            })
            .await?;
        all.into_iter().find(waits).context("no pod waits")
    };
    let done = two_wait().await?;
    pods.patch(done.name(), finalizers(&[])).await?;
    pods.until(done.name(), "is updated", is_clean).await?;
    let written = two_wait().await?;

    // From here the controller is killed after each write, so that it stops right after the new image.
    driver.stop_controller().await?;
    pods.patch(written.name(), finalizers(&[])).await?;
    let proxy = Proxy::start(&lab).await?;
    while pods
        .get(written.name())
        .await?
        .text("/spec/containers/0/image")
        != NEW
    {
        proxy.schedule(&[(0, Fault::KillAfter)]);
        proxy.spawn(Binary::CollaSet, &[])?.exit().await?;
        ensure!(
            proxy.has_killed(),
            "the controller ended before it made a write"
        );
    }
    let has_restarted = |pod: &Value| status_of(pod, "c")["restartCount"] == 1;
    pods.until(written.name(), "has restarted", has_restarted)
        .await
        .map(drop)
}

pub(super) async fn finishes_the_update(driver: &mut Driver) -> Result<()> {
    for pod in driver.baseline.all(POD) {
        driver
            .lab
            .of(POD)
            .patch(pod.name(), finalizers(&[]))
            .await?;
    }
    check_each_pod_is_updated_once(driver).await
}

/// Three pods, of which a partition holds two on the old image.
pub(super) async fn leave_partitioned(driver: &mut Driver) -> Result<()> {
    let lab = &driver.lab;
    create_set(lab, with(collaset(3, on(OLD)), partition(2))).await?;
    set_containers(lab, on(NEW)).await?;
    let is_canary = |pod: &Value| is_updated(pod) && pod.is("Ready");
    lab.of(POD).until_any("one is updated", is_canary).await?;
    lab.of(COLLASET)
        .until("s", "counts it", |set| {
            set.at("/status/updatedAvailableReplicas") == 1
        })
        .await?;
    Ok(())
}

pub(super) async fn keeps_the_partition(driver: &mut Driver) -> Result<()> {
    check_nothing_starts(driver).await?;
    edit(&driver.lab, partition(0)).await?;
    check_each_pod_is_updated_once(driver).await
}

/// Two pods of a paused set whose template has a new image.
pub(super) async fn leave_paused(driver: &mut Driver) -> Result<()> {
    let lab = &driver.lab;
    create_set(lab, collaset(2, on(OLD))).await?;
    edit(lab, json!({"paused": true})).await?;
    let edited = set_containers(lab, on(NEW)).await?;
    let has_seen =
        |set: &Value| set.at("/status/observedGeneration") == edited.at("/metadata/generation");
    lab.of(COLLASET)
        .until("s", "has seen the new image", has_seen)
        .await
        .map(drop)
}

pub(super) async fn stays_paused(driver: &mut Driver) -> Result<()> {
    check_nothing_starts(driver).await?;
    edit(&driver.lab, json!({"paused": false})).await?;
    check_each_pod_is_updated_once(driver).await
}

/// This check also catches an update or a deletion that has begun but has not reached the
/// containers yet.
async fn check_nothing_starts(driver: &Driver) -> Result<()> {
    driver.check_undisturbed().await?;
    let pods = driver.lab.of(POD).all().await?;
    ensure!(
        names(&pods) == names(&driver.baseline.all(POD)),
        "the pods are now {:?}",
        names(&pods)
    );
    for pod in pods {
        ensure!(
            is_clean(&pod),
            "an operation has begun on {}: {}",
            pod.name(),
            pod.at("/metadata/labels")
        );
    }
    Ok(())
}

/// Waits for the rollout's end. A pod that the release had finished must stay undisturbed.
async fn check_each_pod_is_updated_once(driver: &mut Driver) -> Result<()> {
    let before = driver.baseline.all(POD);
    for pod in before.iter().filter(|pod| !is_updated(pod)) {
        driver.allow_changes(POD, pod.name());
    }
    rolled_out(&driver.lab).await?;
    let after = driver.lab.of(POD).all().await?;
    ensure!(
        each(&after, "/metadata/uid") == each(&before, "/metadata/uid"),
        "a pod was replaced"
    );
    for pod in after {
        let restarts = &status_of(&pod, "c")["restartCount"];
        ensure!(is_updated(&pod), "{} is not updated: {pod}", pod.name());
        ensure!(
            restarts == 1,
            "{} has restarted {restarts} times for one update",
            pod.name()
        );
    }
    Ok(())
}

/// Deletes a pod, and returns its successor once that is ready.
async fn replace(driver: &mut Driver, lost: &Value) -> Result<Value> {
    driver.allow_changes(POD, lost.name());
    driver.lab.of(POD).delete(lost.name()).await?;
    let succeeds =
        |pod: &Value| pod.label(ID) == lost.label(ID) && pod.uid() != lost.uid() && pod.is("Ready");
    driver
        .lab
        .of(POD)
        .until_any(&format!("{} is replaced", lost.name()), succeeds)
        .await
}

async fn create_set(lab: &Lab, set: Value) -> Result<Vec<Value>> {
    lab.of(COLLASET).create("s", set).await?;
    rolled_out(lab).await
}

async fn create_service(lab: &Lab) -> Result<Value> {
    lab.of(SERVICE)
        .create(
            "s",
            spec(json!({"selector": {"app": "s"}, "ports": [{"port": 8080}]})),
        )
        .await
}

/// Creates volumes by hand, because the local cluster has no provisioner.
async fn create_volumes(lab: &Lab, count: usize) -> Result<()> {
    for name in (0..count).map(|index| format!("volume-{index}")) {
        let volume = json!({"metadata": {"name": name}, "spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Mi"},
            "hostPath": {"path": lab.cluster.directory().join(&name), "type": "DirectoryOrCreate"},
        }});
        let volumes = Api::<PersistentVolume>::all(lab.cluster.client());
        volumes
            .create(&PostParams::default(), &serde_json::from_value(volume)?)
            .await?;
    }
    Ok(())
}

fn is_updated(pod: &Value) -> bool {
    is_clean(pod) && pod.text("/spec/containers/0/image") == NEW
}

fn pvc_of(pod: &Value) -> Result<&str> {
    let mut volumes = pod.list("/spec/volumes").iter();
    volumes
        .find_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str())
        .context("a pod has no PVC")
}

fn partition(held: u32) -> Value {
    json!({"updateStrategy": {"rollingUpdate": {"byPartition": {"partition": held}}}})
}

fn finalizers(finalizers: &[&str]) -> Value {
    json!({"metadata": {"finalizers": finalizers}})
}
