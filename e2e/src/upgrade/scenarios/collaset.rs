//! Upgrade scenarios with CollaSets. Each set is called `s`.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! A decoration (PodDecoration) adds sidecars and other fields to the pods that it selects.

use anyhow::{Context, Result, ensure};
use drover_cluster::images::{NEW, OLD};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{
    Api,
    api::{DeleteParams, PostParams},
};
use serde_json::{Value, json};

use crate::{
    Binary, Json, TestEnv,
    collasets::*,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
    sandboxes::with_spec,
    upgrade::driver::{Driver, has_real_node},
};

/// Leaves two pods behind a Service, each with a PVC and a decoration's sidecar. There is no
/// retention policy.
pub(super) async fn leave_at_rest(driver: &mut Driver) -> Result<()> {
    let env = &driver.env;
    if has_real_node(env) {
        create_volumes(env, 3).await?;
    }
    create_service(env).await?;
    let sidecar = json!({"containers": [container("side", OLD, IDLE_SCRIPT)]});
    let decoration = spec(json!({"selector": {"matchLabels": {"app": "s"}}, "template": sidecar}));
    env.api(DECORATION).create("d", decoration).await?;
    env.api(DECORATION).until_is("d", "Ready").await?;
    let mut containers = idle_containers(OLD);
    containers[0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    let set = with_spec(
        collaset(2, containers),
        json!({"volumeClaimTemplates": pvc_templates("1Mi")}),
    );
    for pod in create_set(env, set).await? {
        if has_real_node(env) {
            env.exec(
                pod.name(),
                "c",
                &format!("echo {} >/data/id", pod.label(INSTANCE_ID_LABEL)),
            )
            .await?;
        }
    }
    env.api(DECORATION)
        .until("d", "is on both pods", |d| {
            d.at("/status/updatedAvailablePods") == 2
        })
        .await?;
    Ok(())
}

pub(super) async fn keeps_pods_and_pvcs(driver: &mut Driver) -> Result<()> {
    check_nothing_starts(driver).await?;
    patch_spec(&driver.env, json!({"replicas": 3})).await?;
    let lost = until_rolled_out(&driver.env).await?.remove(0);
    driver.env.api(DECORATION).until_is("d", "Ready").await?;
    driver.check_undisturbed().await?;

    let replacement = replace(driver, &lost).await?;
    ensure!(
        pvc_of(&replacement)? == pvc_of(&lost)?,
        "the new pod has another PVC: {replacement}"
    );
    ensure!(
        container_status(&replacement, "side")["ready"] == true,
        "the new pod has no sidecar: {replacement}"
    );
    if has_real_node(&driver.env) {
        let data = driver
            .env
            .exec(replacement.name(), "c", "cat /data/id")
            .await?;
        ensure!(
            data == lost.label(INSTANCE_ID_LABEL),
            "the volume has lost its file: {data}"
        );
    }

    // The last release gave the PVCs an owner, and would have deleted them in the steps below. The
    // current build must keep them.
    let env = driver.env.clone();
    driver.allow_changes(POD, "");
    patch_spec(&env, json!({"replicas": 1})).await?;
    until_rolled_out(&env).await?;
    env.api(COLLASET)
        .delete_with("s", &DeleteParams::foreground())
        .await?;
    env.api(COLLASET).until_gone("s").await
}

/// Leaves two pods from a template with misspelt fields, which the release accepts.
pub(super) async fn leave_misspelt(driver: &mut Driver) -> Result<()> {
    let mut set = collaset(2, idle_containers(OLD));
    let template = &mut set["spec"]["template"];
    template["spec"]["containers"][0]["imagePullPolcy"] = "Always".into();
    template["metadata"]["anotations"] = json!({"team": "a"});
    create_set(&driver.env, set).await.map(drop)
}

pub(super) async fn replaces_a_lost_pod(driver: &mut Driver) -> Result<()> {
    check_nothing_starts(driver).await?;
    let set = driver.env.api(COLLASET).get("s").await?;
    ensure!(
        set.at("/spec/template/spec/containers/0/imagePullPolcy") == "Always",
        "the misspelt field is gone"
    );
    let lost = live_pods(&driver.env).await?.remove(0);
    replace(driver, &lost).await?;
    let warning = driver.env.until_event("s", "UnknownField").await?;
    ensure!(
        warning.contains("imagePullPolcy"),
        "the warning does not name the field: {warning}"
    );
    Ok(())
}

/// Leaves four pods in an in-place update: one is done, one has just got its new image, one is out
/// of service and waits for a load balancer's finalizer, and one has not started.
pub(super) async fn leave_mid_update(driver: &mut Driver) -> Result<()> {
    let (env, pods) = (driver.env.clone(), driver.env.api(POD));
    create_service(&env).await?;
    let strategy = json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": 2}}});
    for pod in create_set(&env, with_spec(collaset(4, idle_containers(OLD)), strategy)).await? {
        pods.patch(pod.name(), finalizers(&[TRAFFIC_FINALIZER]))
            .await?;
    }
    set_containers(&env, idle_containers(NEW)).await?;
    let until_two_are_draining = async || {
        let is_draining =
            |pod: &Value| !pod.is("Ready") && !pod.list("/metadata/finalizers").is_empty();
        let all = pods
            .until_all("two are out of service and wait for a finalizer", |all| {
                all.iter().filter(|pod| is_draining(pod)).count() == 2
            })
            .await?;
        all.into_iter().find(is_draining).context("no pod waits")
    };
    let done = until_two_are_draining().await?;
    pods.patch(done.name(), finalizers(&[])).await?;
    pods.until(done.name(), "is updated", is_fully_in_service)
        .await?;
    let written = until_two_are_draining().await?;

    // From here the controller is killed after each write, so that it stops right after it has
    // written the pod's new image.
    driver.stop_controller().await?;
    pods.patch(written.name(), finalizers(&[])).await?;
    let proxy = Proxy::start(&env).await?;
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
    let has_restarted = |pod: &Value| container_status(pod, "c")["restartCount"] == 1;
    pods.until(written.name(), "has restarted", has_restarted)
        .await
        .map(drop)
}

pub(super) async fn finishes_the_update(driver: &mut Driver) -> Result<()> {
    for pod in driver.baseline.all(POD) {
        driver
            .env
            .api(POD)
            .patch(pod.name(), finalizers(&[]))
            .await?;
    }
    check_each_pod_is_updated_once(driver).await
}

/// Leaves three pods, of which a partition holds two on the old image.
pub(super) async fn leave_partitioned(driver: &mut Driver) -> Result<()> {
    let env = &driver.env;
    create_set(
        env,
        with_spec(collaset(3, idle_containers(OLD)), partition(2)),
    )
    .await?;
    set_containers(env, idle_containers(NEW)).await?;
    let is_canary = |pod: &Value| is_updated(pod) && pod.is("Ready");
    env.api(POD).until_any("one is updated", is_canary).await?;
    env.api(COLLASET)
        .until("s", "counts the updated pod", |set| {
            set.at("/status/updatedAvailableReplicas") == 1
        })
        .await?;
    Ok(())
}

pub(super) async fn keeps_the_partition(driver: &mut Driver) -> Result<()> {
    check_nothing_starts(driver).await?;
    patch_spec(&driver.env, partition(0)).await?;
    check_each_pod_is_updated_once(driver).await
}

/// Leaves two pods of a paused set whose template has a new image.
pub(super) async fn leave_paused(driver: &mut Driver) -> Result<()> {
    let env = &driver.env;
    create_set(env, collaset(2, idle_containers(OLD))).await?;
    patch_spec(env, json!({"paused": true})).await?;
    let edited = set_containers(env, idle_containers(NEW)).await?;
    let has_seen =
        |set: &Value| set.at("/status/observedGeneration") == edited.at("/metadata/generation");
    env.api(COLLASET)
        .until("s", "has seen the new image", has_seen)
        .await
        .map(drop)
}

pub(super) async fn stays_paused(driver: &mut Driver) -> Result<()> {
    check_nothing_starts(driver).await?;
    patch_spec(&driver.env, json!({"paused": false})).await?;
    check_each_pod_is_updated_once(driver).await
}

/// Checks that no pod has changed. The check also catches an update or a deletion that has begun
/// but has not reached the containers yet.
async fn check_nothing_starts(driver: &Driver) -> Result<()> {
    driver.check_undisturbed().await?;
    let pods = driver.env.api(POD).all().await?;
    ensure!(
        names(&pods) == names(&driver.baseline.all(POD)),
        "the pods are now {:?}",
        names(&pods)
    );
    for pod in pods {
        ensure!(
            is_fully_in_service(&pod),
            "an operation has begun on {}: {}",
            pod.name(),
            pod.at("/metadata/labels")
        );
    }
    Ok(())
}

/// Waits for the rollout's end. A pod that the last release had already updated must stay
/// undisturbed.
async fn check_each_pod_is_updated_once(driver: &mut Driver) -> Result<()> {
    let before = driver.baseline.all(POD);
    for pod in before.iter().filter(|pod| !is_updated(pod)) {
        driver.allow_changes(POD, pod.name());
    }
    until_rolled_out(&driver.env).await?;
    let after = driver.env.api(POD).all().await?;
    ensure!(
        values_at(&after, "/metadata/uid") == values_at(&before, "/metadata/uid"),
        "a pod was replaced"
    );
    for pod in after {
        let restarts = &container_status(&pod, "c")["restartCount"];
        ensure!(is_updated(&pod), "{} is not updated: {pod}", pod.name());
        ensure!(
            restarts == 1,
            "{} has restarted {restarts} times for one update",
            pod.name()
        );
    }
    Ok(())
}

/// Deletes a pod, and returns its replacement once that is ready.
async fn replace(driver: &mut Driver, lost: &Value) -> Result<Value> {
    driver.allow_changes(POD, lost.name());
    driver.env.api(POD).delete(lost.name()).await?;
    let is_replacement = |pod: &Value| {
        pod.label(INSTANCE_ID_LABEL) == lost.label(INSTANCE_ID_LABEL)
            && pod.uid() != lost.uid()
            && pod.is("Ready")
    };
    driver
        .env
        .api(POD)
        .until_any(&format!("{} is replaced", lost.name()), is_replacement)
        .await
}

async fn create_set(env: &TestEnv, set: Value) -> Result<Vec<Value>> {
    env.api(COLLASET).create("s", set).await?;
    until_rolled_out(env).await
}

async fn create_service(env: &TestEnv) -> Result<Value> {
    env.api(SERVICE)
        .create(
            "s",
            spec(json!({"selector": {"app": "s"}, "ports": [{"port": 8080}]})),
        )
        .await
}

/// Creates PersistentVolumes, because the local cluster has no provisioner.
async fn create_volumes(env: &TestEnv, count: usize) -> Result<()> {
    for name in (0..count).map(|index| format!("volume-{index}")) {
        let volume = json!({"metadata": {"name": name}, "spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Mi"},
            "hostPath": {"path": env.cluster.directory().join(&name), "type": "DirectoryOrCreate"},
        }});
        let volumes = Api::<PersistentVolume>::all(env.cluster.client());
        volumes
            .create(&PostParams::default(), &serde_json::from_value(volume)?)
            .await?;
    }
    Ok(())
}

fn is_updated(pod: &Value) -> bool {
    is_fully_in_service(pod) && pod.text("/spec/containers/0/image") == NEW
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
