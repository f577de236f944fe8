//! Tests of taking CollaSets over from KusionStack's controller, and of leaving them so that
//! KusionStack's controller can take them back.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! Labels on a pod record the steps of its update. A decoration (PodDecoration) adds sidecars and
//! other fields to the pods that it selects.

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{Binary::CollaSet, Json, TestEnv, cases, collasets::*, fixtures::*, kinds::*};
use jiff::Timestamp;
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_rollout_with_pods_at_three_different_steps_restarts_each_pod_once,
        a_set_gets_the_revision_name_that_kusionstack_gives_it,
        a_decoration_is_stored_and_named_as_kusionstack_reads_it,
    ],
}

fn selector() -> Value {
    json!({"matchLabels": {"app": "s"}})
}

/// Returns the patch that leaves a pod in an update, with the labels of `steps`.
fn mid_update_patch(steps: &[&str]) -> Value {
    let timestamp = json!(Timestamp::now().as_nanosecond().to_string());
    let mut labels = json!({lifecycle_label("operating", "collaset"): timestamp, lifecycle_label("operation-type", "collaset"): "update"});
    steps
        .iter()
        .for_each(|name| labels[lifecycle_label(name, "collaset")] = timestamp.clone());
    if steps.contains(&"pre-checked") {
        labels[lifecycle_label("operation-permission", "update")] = timestamp;
        labels[IN_SERVICE_LABEL] = Value::Null;
    }
    json!({"metadata": {"labels": labels}})
}

async fn a_rollout_with_pods_at_three_different_steps_restarts_each_pod_once(
    env: TestEnv,
) -> Result<()> {
    let template = json!({"containers": [container("side", OLD, IDLE_SCRIPT)]});
    let decoration = env
        .api(DECORATION)
        .create(
            "d",
            spec(json!({"selector": selector(), "template": template})),
        )
        .await?;
    let (mut controller, before) = start_with_set(&env, collaset(3, idle_containers(OLD))).await?;
    // Otherwise the pods that still have the old image would first return to service, until it is pulled.
    patch_spec(
        &env,
        json!({"updateStrategy": {"prePull": {"enabled": false}}}),
    )
    .await?;
    let partition = |held: u32| json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": "100%", "byPartition": {"partition": held}}}});
    patch_spec(&env, partition(3)).await?;
    set_containers(&env, idle_containers(NEW)).await?;
    let is_stored =
        |set: &Value| set["status"]["updatedRevision"] != set["status"]["currentRevision"];
    let set = env
        .api(COLLASET)
        .until("s", "has a second revision", is_stored)
        .await?;
    controller.stop().await?;
    patch_spec(&env, partition(0)).await?;

    // One pod has its new image. Its only record of the update is KusionStack's annotation, which
    // holds the old image's ID.
    let mut written = mid_update_patch(&["pre-checked", "operate"]);
    let last =
        json!({"latestImage": NEW, "lastImageID": container_status(&before[0], "c")["imageID"]});
    let record = json!({"containerStates": {"c": last, "side": {"latestImage": OLD}}});
    written["metadata"]["annotations"] = json!({UPDATE_ANNOTATION: record.to_string()});
    written["metadata"]["labels"]["controller-revision-hash"] =
        set["status"]["updatedRevision"].clone();
    written["spec"] = json!({"containers": before[0]["spec"]["containers"]});
    written["spec"]["containers"][1]["image"] = json!(NEW);
    // One pod waits for a load balancer, and one for a PodTransitionRule whose result has no
    // timestamp.
    let mut draining = mid_update_patch(&["pre-checked", "preparing"]);
    draining["metadata"]["finalizers"] = json!([TRAFFIC_FINALIZER]);
    let rules = json!([{"name": "one", "availablePolicy": {"maxUnavailableValue": 1}}]);
    env.api(TRANSITION_RULE)
        .create("r", spec(json!({"selector": selector(), "rules": rules})))
        .await?;
    let rule_result = json!({"name": before[2].name(), "stage": "PreCheck", "passed": false});
    env.api(TRANSITION_RULE)
        .patch_subresource("r", "status", json!({"status": {"details": [rule_result]}}))
        .await?;
    let owner = json!({"apiVersion": DECORATION.api_version, "kind": DECORATION.name, "name": "d", "uid": decoration.uid()});
    for (pod, mut patch) in before
        .iter()
        .zip([written, draining, mid_update_patch(&["pre-check"])])
    {
        patch["metadata"]["ownerReferences"] =
            json!([pod.at("/metadata/ownerReferences/0"), owner]);
        env.api(POD).patch(pod.name(), patch).await?;
    }

    let _controller = env.start(CollaSet).await?;
    env.api(POD)
        .until(before[0].name(), "is back in service", is_fully_in_service)
        .await?;
    let held = live_pods(&env).await?;
    assert_eq!(
        images_at(&held, "/spec/containers/1/image"),
        [NEW, OLD, OLD]
    );
    assert_eq!(
        held[2].label(&lifecycle_label("pre-checked", "collaset")),
        ""
    );

    env.api(POD)
        .patch(before[1].name(), json!({"metadata": {"finalizers": null}}))
        .await?;
    let after = until_rolled_out(&env).await?;
    for pointer in ["/metadata/uid", "/metadata/ownerReferences"] {
        assert_eq!(values_at(&after, pointer), values_at(&before, pointer));
    }
    for pod in &after {
        assert_eq!(
            ["c", "side"].map(|name| &container_status(pod, name)["restartCount"]),
            [1, 0]
        );
    }
    Ok(())
}

/// KusionStack's controller would mistake any other name for a new revision, and would update every
/// pod.
async fn a_set_gets_the_revision_name_that_kusionstack_gives_it(env: TestEnv) -> Result<()> {
    let probe =
        json!({"port": 80, "path": "", "host": "", "scheme": "", "httpHeaders": [{"name": "A"}]});
    let container = json!({
        "name": "c", "image": "main:1", "args": [],
        "env": [{"name": "A", "value": ""}],
        "envFrom": [{"prefix": "", "configMapRef": {"name": "x"}}],
        "ports": [{"name": "", "containerPort": 80}],
        "readinessProbe": {"httpGet": probe, "initialDelaySeconds": 0},
        "resources": {"requests": {"cpu": "0.005"}},
    });
    let pod = json!({
        "containers": [container],
        "dnsConfig": {"options": [{"name": "edns0", "value": ""}]},
        "tolerations": [{"key": "", "operator": "Exists"}],
    });
    let template = json!({"metadata": {"labels": {"app": "s"}, "annotations": {"note": "a<b&c"}}, "spec": pod});
    let _controller = env.start(CollaSet).await?;
    env.api(COLLASET)
        .create(
            "s",
            spec(json!({"replicas": 0, "selector": selector(), "template": template})),
        )
        .await?;
    assert_eq!(
        env.api(COLLASET).until_is("s", "Ready").await?["status"]["updatedRevision"],
        "s-dbcc984b4"
    );
    Ok(())
}

/// KusionStack's controller hashes and applies a decoration as it is stored, and relies on a
/// webhook for defaults.
async fn a_decoration_is_stored_and_named_as_kusionstack_reads_it(env: TestEnv) -> Result<()> {
    let template = json!({
        "containers": [{"name": "side", "image": "side:1"}],
        "primaryContainers": [{"env": [{"name": "A", "value": "1"}]}],
    });
    let _controller = env.start(CollaSet).await?;
    env.api(DECORATION)
        .create(
            "d",
            spec(json!({"selector": selector(), "template": template})),
        )
        .await?;
    let stored = env.api(DECORATION).until_is("d", "Ready").await?;
    let defaults = [
        "weight",
        "template/containers/0/injectPolicy",
        "template/primaryContainers/0/targetPolicy",
    ];
    assert_eq!(
        json!(defaults.map(|field| stored.at(&format!("/spec/{field}")))),
        json!([0, "BeforePrimaryContainer", "All"])
    );
    assert_eq!(stored["status"]["updatedRevision"], "d-7485484764");
    Ok(())
}
