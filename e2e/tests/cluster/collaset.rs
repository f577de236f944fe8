use anyhow::Result;
use drover_cluster::images::{MISSING, NEW, NEW_ALIAS, OLD};
use drover_e2e::{Json, Lab, cases, collasets::*, fixtures::*, kinds::*};
use serde_json::{Value, json};

cases! {
    Namespace: [
        scales_both_ways,
        an_image_change_restarts_only_its_container,
        a_new_tag_of_the_same_digest_finishes,
        a_metadata_change_leaves_what_others_wrote,
        any_other_change_recreates,
        a_bad_image_says_why_and_a_rollback_ends_clean,
        an_invalid_template_costs_no_pod,
        a_released_pod_does_not_block_its_name,
        an_invalid_scalar_is_refused_at_once,
        a_resize_that_the_api_server_refuses_recreates,
        a_resize_beyond_a_quota_keeps_no_pod_out_of_service,
        a_successor_that_admission_refuses_puts_a_draining_pod_back,
        a_lost_pod_comes_back_while_the_template_is_refused,
    ],
    Kubelet: [a_resize_that_the_node_refuses_says_why_and_is_rolled_back, a_native_sidecar_changes_its_image_in_place],
}

async fn scales_both_ways(lab: Lab) -> Result<()> {
    let (_controller, pods) = settled(&lab, collaset(3, on(NEW))).await?;
    assert_eq!(
        pods.iter().map(|pod| pod.label(ID)).collect::<Vec<_>>(),
        ["0", "1", "2"]
    );
    for replicas in [1, 2] {
        let scale = lab
            .of(COLLASET)
            .patch_subresource("s", "scale", spec(json!({"replicas": replicas})))
            .await?;
        assert_eq!(
            (
                rolled_out(&lab).await?.len(),
                scale.text("/status/selector")
            ),
            (replicas, "app=s")
        );
    }
    assert_eq!(lab.of(REVISION).all().await?.len(), 1);
    Ok(())
}

async fn an_image_change_restarts_only_its_container(lab: Lab) -> Result<()> {
    let containers = |image| {
        json!([
            container("first", NEW, IDLE),
            container("second", image, IDLE)
        ])
    };
    let (_controller, before) = settled(&lab, collaset(2, containers(OLD))).await?;
    let mut history = lab.of(POD).history().await?;
    set_containers(&lab, containers(NEW)).await?;
    let after = rolled_out(&lab).await?;

    for pointer in ["/metadata/uid", "/status/podIP"] {
        assert_eq!(each(&after, pointer), each(&before, pointer));
    }
    for (old, new) in before.iter().zip(&after) {
        assert_eq!(
            ["first", "second"].map(|name| &status_of(new, name)["restartCount"]),
            [0, 1]
        );
        assert_ne!(
            status_of(new, "second")["imageID"],
            status_of(old, "second")["imageID"]
        );
    }
    let is_written =
        |pod: &Value| pod.uid() == before[0].uid() && pod.text("/spec/containers/1/image") == NEW;
    history
        .until("the write", |all| all.iter().any(is_written))
        .await?;
    let written = history.latest().into_iter().find(is_written).unwrap();
    assert_eq!(
        serde_json::from_str::<Value>(written.annotation(LAST_STATUS))?["containerStates"],
        json!({"first": {"latestImage": NEW}, "second": {"latestImage": NEW, "lastImageID": status_of(&before[0], "second")["imageID"]}})
    );
    Ok(())
}

async fn a_new_tag_of_the_same_digest_finishes(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, collaset(2, on(NEW))).await?;
    set_containers(&lab, on(NEW_ALIAS)).await?;
    let after = rolled_out(&lab).await?;
    for pointer in ["/metadata/uid", "/status/containerStatuses/0/imageID"] {
        assert_eq!(each(&after, pointer), each(&before, pointer));
    }
    assert_eq!(
        each(&after, "/status/containerStatuses/0/restartCount"),
        [1, 1]
    );
    Ok(())
}

async fn a_metadata_change_leaves_what_others_wrote(lab: Lab) -> Result<()> {
    let mut set = collaset(1, on(NEW));
    let labels = json!({"app": "s", "changed": "1", "dropped": "1", "drifts": "1"});
    set["spec"]["template"]["metadata"] =
        json!({"labels": labels, "finalizers": ["example.com/dropped"]});
    let (_controller, before) = settled(&lab, set).await?;
    let theirs = json!({"labels": {"drifts": "2", "theirs": "1"}, "finalizers": ["example.com/dropped", "example.com/theirs"]});
    lab.of(POD)
        .patch(before[0].name(), json!({"metadata": theirs}))
        .await?;

    let change = json!({"labels": {"changed": "2", "dropped": null}, "annotations": {"note": "new"}, "finalizers": null});
    lab.of(COLLASET)
        .patch("s", spec(json!({"template": {"metadata": change}})))
        .await?;
    let pod = rolled_out(&lab).await?.remove(0);
    lab.of(POD)
        .patch(pod.name(), json!({"metadata": {"finalizers": null}}))
        .await?;
    assert_eq!(
        ["changed", "dropped", "drifts", "theirs"].map(|key| pod.label(key)),
        ["2", "", "2", "1"]
    );
    assert_eq!(
        (pod.annotation("note"), pod.at("/metadata/finalizers")),
        ("new", &json!(["example.com/theirs"]))
    );
    assert_eq!(
        (pod.uid(), status_of(&pod, "c")),
        (before[0].uid(), status_of(&before[0], "c"))
    );
    Ok(())
}

async fn any_other_change_recreates(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, collaset(2, on(NEW))).await?;
    let mut containers = on(NEW);
    containers[0]["env"] = json!([{"name": "MODE", "value": "new"}]);
    set_containers(&lab, containers).await?;
    let after = rolled_out(&lab).await?;
    for (old, new) in before.iter().zip(&after) {
        assert_ne!(new.uid(), old.uid());
        assert_eq!(
            (new.label(ID), new.text("/spec/containers/0/env/0/value")),
            (old.label(ID), "new")
        );
    }
    Ok(())
}

async fn a_bad_image_says_why_and_a_rollback_ends_clean(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, collaset(1, on(NEW))).await?;
    set_containers(&lab, on(MISSING)).await?;
    let names_the_pull = |set: &Value| {
        set.condition("Reconciling")
            .text("/reason")
            .contains("ImagePull")
    };
    let stuck = lab
        .of(COLLASET)
        .until("s", "names the pull", names_the_pull)
        .await?;
    assert!(
        stuck
            .condition("Reconciling")
            .text("/message")
            .contains(before[0].name())
    );
    assert_eq!(
        (
            stuck.at("/status/updatedReplicas"),
            stuck.at("/status/updatedReadyReplicas")
        ),
        (&json!(1), &Value::Null)
    );

    set_containers(&lab, on(NEW)).await?;
    let after = rolled_out(&lab).await?;
    assert_eq!(
        (after[0].uid(), after[0].label("controller-revision-hash")),
        (before[0].uid(), before[0].label("controller-revision-hash"))
    );
    assert_eq!(
        lab.of(REVISION)
            .get(after[0].label("controller-revision-hash"))
            .await?["revision"],
        3
    );
    Ok(())
}

async fn an_invalid_template_costs_no_pod(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, collaset(1, on(NEW))).await?;
    let mut containers = on(NEW);
    containers[0]["volumeMounts"] = json!([{"name": "absent", "mountPath": "/data"}]);
    set_containers(&lab, containers).await?;
    let stalled = lab.of(COLLASET).until_is("s", "Stalled").await?;
    assert!(
        stalled
            .condition("Stalled")
            .text("/message")
            .contains("volumeMounts[0].name"),
        "{stalled}"
    );
    assert_eq!(stalled.condition("Update")["reason"], "UpdateFailed");

    // Admission refuses this pod, and a later attempt could succeed.
    let account = |name: Value| {
        spec(json!({"template": {"spec": {"serviceAccountName": name, "containers": on(NEW)}}}))
    };
    lab.of(COLLASET).patch("s", account(json!("typo"))).await?;
    let names_the_account = |set: &Value| {
        set.condition("Reconciling")
            .text("/message")
            .contains("typo")
    };
    lab.of(COLLASET)
        .until("s", "names the account", names_the_account)
        .await?;

    lab.of(COLLASET).patch("s", account(Value::Null)).await?;
    assert_eq!(rolled_out(&lab).await?[0].uid(), before[0].uid());
    assert_eq!(lab.of(REVISION).all().await?.len(), 1);
    Ok(())
}

async fn a_released_pod_does_not_block_its_name(lab: Lab) -> Result<()> {
    let (_controller, _) = settled(&lab, collaset(1, on(NEW))).await?;
    let is_member = |pod: &Value| pod.label("app") == "s";
    for count in [2, 3] {
        let member = lab.of(POD).until_any("is a member", is_member).await?;
        lab.of(POD)
            .patch(
                member.name(),
                json!({"metadata": {"labels": {"app": "debug"}}}),
            )
            .await?;
        lab.of(POD)
            .until_all("it is replaced", |all| all.len() == count)
            .await?;
    }
    Ok(())
}

async fn an_invalid_scalar_is_refused_at_once(lab: Lab) -> Result<()> {
    for (bad, said) in [
        (json!({"replicas": -1}), "must not be negative"),
        (
            json!({"updateStrategy": {"podUpgradePolicy": "Sometimes"}}),
            "must be InPlaceIfPossible",
        ),
    ] {
        assert!(
            lab.of(COLLASET)
                .create("s", spec(bad))
                .await
                .unwrap_err()
                .to_string()
                .contains(said)
        );
    }
    lab.of(COLLASET).create("s", collaset(0, on(NEW))).await?;
    let moved = edit(&lab, json!({"scaleStrategy": {"context": "other"}})).await;
    assert!(moved.unwrap_err().to_string().contains("cannot be changed"));
    Ok(())
}

fn requesting(cpu: &str) -> Value {
    let mut containers = on(NEW);
    containers[0]["resources"] = json!({"requests": {"cpu": cpu}});
    containers
}

async fn a_resize_that_the_api_server_refuses_recreates(lab: Lab) -> Result<()> {
    // A pod's first resource request changes its QoS class.
    let (_controller, before) = settled(&lab, collaset(1, on(NEW))).await?;
    set_containers(&lab, requesting("10m")).await?;
    let after = rolled_out(&lab).await?;
    assert_ne!(after[0].uid(), before[0].uid());
    assert_eq!(
        after[0].text("/spec/containers/0/resources/requests/cpu"),
        "10m"
    );
    let explains = |event: &Value| event.text("/message").contains("QOS");
    lab.of(EVENT)
        .until_any("says why", explains)
        .await
        .map(drop)
}

async fn a_resize_that_the_node_refuses_says_why_and_is_rolled_back(lab: Lab) -> Result<()> {
    let mut set = collaset(1, requesting("10m"));
    set["spec"]["updateStrategy"] = json!({"podUpgradePolicy": "InPlaceOnly"});
    let (_controller, before) = settled(&lab, set).await?;
    set_containers(&lab, requesting("9000")).await?;
    assert!(
        until_ready_message(&lab, "the policy is InPlaceOnly")
            .await?
            .is("Stalled")
    );
    set_containers(&lab, requesting("20m")).await?;
    let after = rolled_out(&lab).await?;
    assert_eq!(
        status_of(&after[0], "c")["containerID"],
        status_of(&before[0], "c")["containerID"]
    );
    assert_eq!(
        status_of(&after[0], "c").text("/resources/requests/cpu"),
        "20m"
    );
    Ok(())
}

async fn a_native_sidecar_changes_its_image_in_place(lab: Lab) -> Result<()> {
    let sidecar = |image| {
        let mut sidecar = container("side", image, IDLE);
        sidecar["restartPolicy"] = json!("Always");
        json!([sidecar])
    };
    let mut set = collaset(1, on(NEW));
    set["spec"]["template"]["spec"]["initContainers"] = sidecar(OLD);
    let (_controller, before) = settled(&lab, set).await?;
    edit(
        &lab,
        json!({"template": {"spec": {"initContainers": sidecar(NEW)}}}),
    )
    .await?;
    let after = rolled_out(&lab).await?;
    assert_eq!(
        ["c", "side"].map(|name| &status_of(&after[0], name)["restartCount"]),
        [0, 1]
    );
    assert_ne!(
        status_of(&after[0], "side")["imageID"],
        status_of(&before[0], "side")["imageID"]
    );
    Ok(())
}

async fn a_lost_pod_comes_back_while_the_template_is_refused(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, collaset(1, on(NEW))).await?;
    edit(
        &lab,
        json!({"template": {"spec": {"restartPolicy": "Sometimes"}}}),
    )
    .await?;
    lab.of(COLLASET).until_is("s", "Stalled").await?;
    lab.of(POD).delete(before[0].name()).await?;
    let successor = lab
        .of(POD)
        .until_any("is new", |pod| {
            pod.uid() != before[0].uid() && is_clean(pod)
        })
        .await?;
    assert_eq!(
        successor.label("controller-revision-hash"),
        before[0].label("controller-revision-hash")
    );
    Ok(())
}

async fn a_resize_beyond_a_quota_keeps_no_pod_out_of_service(lab: Lab) -> Result<()> {
    let mut set = collaset(1, requesting("10m"));
    set["spec"]["updateStrategy"] = json!({"podUpgradePolicy": "InPlaceOnly"});
    set["spec"]["template"]["spec"]["containers"][0]["resizePolicy"] =
        json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    set["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]["memory"] =
        json!("32Mi");
    let mut containers = set.at("/spec/template/spec/containers").clone();
    let (_controller, before) = settled(&lab, set).await?;
    let limit = async |cpu: &str| {
        let hard = json!({"requests.cpu": cpu, "requests.memory": "40Mi"});
        lab.apply(vec![json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": hard}})]).await?;
        lab.of(QUOTA)
            .until("q", "counts", |quota| {
                *quota.at("/status/hard") == hard && quota.at("/status/used").is_object()
            })
            .await
    };
    let until_refused_in_service = async || {
        let is_so = |set: &Value| {
            set.condition("Ready")
                .text("/message")
                .contains("exceeded quota")
                && set.at("/status/availableReplicas") == 1
                && set.at("/status/observedGeneration") == set.at("/metadata/generation")
        };
        lab.of(COLLASET)
            .until("s", "serves, and names the quota", is_so)
            .await
    };
    limit("15m").await?;
    containers[0]["image"] = json!(OLD);
    containers[0]["resources"]["requests"]["cpu"] = json!("20m");
    set_containers(&lab, containers.clone()).await?;
    until_refused_in_service().await?;
    limit("1").await?;
    assert_eq!(rolled_out(&lab).await?[0].uid(), before[0].uid());

    containers[0]["resources"]["requests"]["memory"] = json!("64Mi");
    set_containers(&lab, containers).await?;
    assert!(until_refused_in_service().await?.is("Stalled"));
    Ok(())
}

async fn a_successor_that_admission_refuses_puts_a_draining_pod_back(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, collaset(1, on(NEW))).await?;
    lab.of(SERVICE_ACCOUNT).create("next", json!({})).await?;
    let template = json!({"spec": {"serviceAccountName": "next"}});
    edit(
        &lab,
        json!({"template": template, "updateStrategy": {"operationDelaySeconds": 300}}),
    )
    .await?;
    until_ready_message(&lab, "operationDelaySeconds").await?;
    lab.of(SERVICE_ACCOUNT).delete("next").await?;
    let is_refused = || async {
        let trial = lab
            .of(POD)
            .try_create(
                "trial",
                json!({"spec": {"serviceAccountName": "next", "containers": on(NEW)}}),
            )
            .await;
        Ok(trial.err())
    };
    drover_e2e::poll("admission to miss the account", is_refused).await?;
    edit(
        &lab,
        json!({"updateStrategy": {"operationDelaySeconds": 0}}),
    )
    .await?;
    until_ready_message(&lab, "serviceaccount \"next\" not found").await?;
    lab.of(POD)
        .until(before[0].name(), "is back in service", is_clean)
        .await
        .map(drop)
}
