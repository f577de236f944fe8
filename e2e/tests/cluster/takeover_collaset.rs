//! Tests of taking CollaSets over from KusionStack's controller, and of leaving them so that the
//! controller can take them back.

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{Binary::CollaSet, Json, Lab, cases, collasets::*, fixtures::*, kinds::*};
use jiff::Timestamp;
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_rollout_left_at_three_steps_ends_with_one_restart_each,
        a_set_gets_the_revision_name_that_kusionstack_gives_it,
        a_decoration_is_stored_and_named_as_kusionstack_reads_it,
    ],
}

fn selector() -> Value {
    json!({"matchLabels": {"app": "s"}})
}

/// The patch that leaves a pod in an update, with the labels of `steps`.
fn in_update(steps: &[&str]) -> Value {
    let stamp = json!(Timestamp::now().as_nanosecond().to_string());
    let mut labels =
        json!({step("operating", "collaset"): stamp, step("operation-type", "collaset"): "update"});
    steps
        .iter()
        .for_each(|name| labels[step(name, "collaset")] = stamp.clone());
    if steps.contains(&"pre-checked") {
        labels[step("operation-permission", "update")] = stamp;
        labels[AVAILABLE] = Value::Null;
    }
    json!({"metadata": {"labels": labels}})
}

async fn a_rollout_left_at_three_steps_ends_with_one_restart_each(lab: Lab) -> Result<()> {
    let template = json!({"containers": [container("side", OLD, IDLE)]});
    let decoration = lab
        .of(DECORATION)
        .create(
            "d",
            spec(json!({"selector": selector(), "template": template})),
        )
        .await?;
    let (mut controller, before) = settled(&lab, collaset(3, on(OLD))).await?;
    let partition = |held: u32| json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": "100%", "byPartition": {"partition": held}}}});
    edit(&lab, partition(3)).await?;
    set_containers(&lab, on(NEW)).await?;
    let is_stored =
        |set: &Value| set["status"]["updatedRevision"] != set["status"]["currentRevision"];
    let set = lab
        .of(COLLASET)
        .until("s", "has a second revision", is_stored)
        .await?;
    controller.stop().await?;
    edit(&lab, partition(0)).await?;

    // One pod has its new image, and only KusionStack's record of the update, which compares image
    // IDs.
    let mut written = in_update(&["pre-checked", "operate"]);
    let last = json!({"latestImage": NEW, "lastImageID": status_of(&before[0], "c")["imageID"]});
    let record = json!({"containerStates": {"c": last, "side": {"latestImage": OLD}}});
    written["metadata"]["annotations"] = json!({LAST_STATUS: record.to_string()});
    written["metadata"]["labels"]["controller-revision-hash"] =
        set["status"]["updatedRevision"].clone();
    written["spec"] = json!({"containers": before[0]["spec"]["containers"]});
    written["spec"]["containers"][1]["image"] = json!(NEW);
    // One pod waits for a load balancer, and one for a PodTransitionRule whose result has no
    // timestamp.
    let mut draining = in_update(&["pre-checked", "preparing"]);
    draining["metadata"]["finalizers"] = json!([HOLD]);
    let rules = json!([{"name": "one", "availablePolicy": {"maxUnavailableValue": 1}}]);
    lab.of(RULE)
        .create("r", spec(json!({"selector": selector(), "rules": rules})))
        .await?;
    let verdict = json!({"name": before[2].name(), "stage": "PreCheck", "passed": false});
    lab.of(RULE)
        .patch_subresource("r", "status", json!({"status": {"details": [verdict]}}))
        .await?;
    let owner = json!({"apiVersion": DECORATION.api_version, "kind": DECORATION.name, "name": "d", "uid": decoration.uid()});
    for (pod, mut patch) in before
        .iter()
        .zip([written, draining, in_update(&["pre-check"])])
    {
        patch["metadata"]["ownerReferences"] =
            json!([pod.at("/metadata/ownerReferences/0"), owner]);
        lab.of(POD).patch(pod.name(), patch).await?;
    }

    let _controller = lab.start(CollaSet).await?;
    lab.of(POD)
        .until(before[0].name(), "is back in service", is_clean)
        .await?;
    let held = live_pods(&lab).await?;
    assert_eq!(each(&held, "/spec/containers/1/image"), [NEW, OLD, OLD]);
    assert_eq!(held[2].label(&step("pre-checked", "collaset")), "");

    lab.of(POD)
        .patch(before[1].name(), json!({"metadata": {"finalizers": null}}))
        .await?;
    let after = rolled_out(&lab).await?;
    for pointer in ["/metadata/uid", "/metadata/ownerReferences"] {
        assert_eq!(each(&after, pointer), each(&before, pointer));
    }
    for pod in &after {
        assert_eq!(
            ["c", "side"].map(|name| &status_of(pod, name)["restartCount"]),
            [1, 0]
        );
    }
    Ok(())
}

/// KusionStack's controller would take another name for a new revision, and would update every pod.
async fn a_set_gets_the_revision_name_that_kusionstack_gives_it(lab: Lab) -> Result<()> {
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
    let _controller = lab.start(CollaSet).await?;
    lab.of(COLLASET)
        .create(
            "s",
            spec(json!({"replicas": 0, "selector": selector(), "template": template})),
        )
        .await?;
    assert_eq!(
        lab.of(COLLASET).until_is("s", "Ready").await?["status"]["updatedRevision"],
        "s-dbcc984b4"
    );
    Ok(())
}

/// KusionStack's controller hashes and applies a decoration as it is stored, and relies on a
/// webhook for defaults.
async fn a_decoration_is_stored_and_named_as_kusionstack_reads_it(lab: Lab) -> Result<()> {
    let template = json!({
        "containers": [{"name": "side", "image": "side:1"}],
        "primaryContainers": [{"env": [{"name": "A", "value": "1"}]}],
    });
    let _controller = lab.start(CollaSet).await?;
    lab.of(DECORATION)
        .create(
            "d",
            spec(json!({"selector": selector(), "template": template})),
        )
        .await?;
    let stored = lab.of(DECORATION).until_is("d", "Ready").await?;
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
