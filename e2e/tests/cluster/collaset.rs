//! Tests of how a CollaSet scales and updates its pods.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! Before an update or a deletion, the controller drains the pod: it sets a readiness gate to
//! false, and waits for the pod's traffic to end.

use anyhow::Result;
use drover_cluster::images::{MISSING, NEW, NEW_ALIAS, OLD};
use drover_e2e::{Json, TestEnv, cases, collasets::*, fixtures::*, kinds::*};
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_set_scales_in_and_out,
        an_image_change_restarts_only_its_container,
        an_update_to_a_new_tag_of_the_same_digest_finishes,
        a_metadata_change_keeps_the_labels_and_finalizers_of_others,
        an_environment_change_recreates_the_pods,
        a_missing_image_is_reported_and_a_rollback_restores_the_pod,
        an_invalid_template_deletes_no_pod,
        a_pod_that_no_longer_matches_the_selector_does_not_block_its_replacement,
        an_invalid_scalar_is_refused_at_once,
        a_resize_that_the_api_server_refuses_recreates_the_pod,
        a_resize_beyond_a_quota_keeps_no_pod_out_of_service,
        a_draining_pod_returns_to_service_if_admission_refuses_its_replacement,
        a_deleted_pod_is_recreated_from_its_revision_while_the_template_is_invalid,
    ],
    Kubelet: [
        a_resize_that_the_node_refuses_is_reported_and_can_be_corrected,
        a_native_sidecar_changes_its_image_in_place_if_its_kubelet_can,
    ],
}

async fn a_set_scales_in_and_out(env: TestEnv) -> Result<()> {
    let (_controller, pods) = start_with_set(&env, collaset(3, idle_containers(NEW))).await?;
    assert_eq!(
        pods.iter()
            .map(|pod| pod.label(INSTANCE_ID_LABEL))
            .collect::<Vec<_>>(),
        ["0", "1", "2"]
    );
    for replicas in [1, 2] {
        let scale = env
            .api(COLLASET)
            .patch_subresource("s", "scale", spec(json!({"replicas": replicas})))
            .await?;
        assert_eq!(
            (
                until_rolled_out(&env).await?.len(),
                scale.text("/status/selector")
            ),
            (replicas, "app=s")
        );
    }
    assert_eq!(env.api(REVISION).all().await?.len(), 1);
    Ok(())
}

async fn an_image_change_restarts_only_its_container(env: TestEnv) -> Result<()> {
    let containers = |image| {
        json!([
            container("first", NEW, IDLE_SCRIPT),
            container("second", image, IDLE_SCRIPT)
        ])
    };
    let (_controller, before) = start_with_set(&env, collaset(2, containers(OLD))).await?;
    let mut history = pod_history(&env).await?;
    set_containers(&env, containers(NEW)).await?;
    let after = until_rolled_out(&env).await?;

    for pointer in ["/metadata/uid", "/status/podIP"] {
        assert_eq!(values_at(&after, pointer), values_at(&before, pointer));
    }
    for (old, new) in before.iter().zip(&after) {
        assert_eq!(
            ["first", "second"].map(|name| &container_status(new, name)["restartCount"]),
            [0, 1]
        );
        assert_ne!(
            container_status(new, "second")["imageID"],
            container_status(old, "second")["imageID"]
        );
    }
    let is_written =
        |pod: &Value| pod.uid() == before[0].uid() && pod.image("/spec/containers/1/image") == NEW;
    history
        .until("a pod has the new image", |all| all.iter().any(is_written))
        .await?;
    let written = history.latest().into_iter().find(is_written).unwrap();
    let record: Value = serde_json::from_str(written.annotation(UPDATE_ANNOTATION))?;
    // Admission may have rewritten the image.
    let image = written.at("/spec/containers/1/image");
    let last_id = &container_status(&before[0], "second")["imageID"];
    let states = &record["containerStates"];
    assert_eq!(states["first"], json!({"latestImage": image}));
    assert_eq!(
        states["second"],
        json!({"latestImage": image, "lastImageID": last_id})
    );
    Ok(())
}

async fn an_update_to_a_new_tag_of_the_same_digest_finishes(env: TestEnv) -> Result<()> {
    let (_controller, before) = start_with_set(&env, collaset(2, idle_containers(NEW))).await?;
    set_containers(&env, idle_containers(NEW_ALIAS)).await?;
    let after = until_rolled_out(&env).await?;
    for pointer in ["/metadata/uid", "/status/containerStatuses/0/imageID"] {
        assert_eq!(values_at(&after, pointer), values_at(&before, pointer));
    }
    assert_eq!(
        values_at(&after, "/status/containerStatuses/0/restartCount"),
        [1, 1]
    );
    Ok(())
}

async fn a_metadata_change_keeps_the_labels_and_finalizers_of_others(env: TestEnv) -> Result<()> {
    let mut set = collaset(1, idle_containers(NEW));
    let labels = json!({"app": "s", "changed": "1", "dropped": "1", "drifts": "1"});
    set["spec"]["template"]["metadata"] =
        json!({"labels": labels, "finalizers": ["example.com/dropped"]});
    let (_controller, before) = start_with_set(&env, set).await?;
    let foreign_metadata = json!({"labels": {"drifts": "2", "theirs": "1"}, "finalizers": ["example.com/dropped", "example.com/theirs"]});
    env.api(POD)
        .patch(before[0].name(), json!({"metadata": foreign_metadata}))
        .await?;

    let change = json!({"labels": {"changed": "2", "dropped": null}, "annotations": {"note": "new"}, "finalizers": null});
    env.api(COLLASET)
        .patch("s", spec(json!({"template": {"metadata": change}})))
        .await?;
    let pod = until_rolled_out(&env).await?.remove(0);
    env.api(POD)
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
        (pod.uid(), container_status(&pod, "c")),
        (before[0].uid(), container_status(&before[0], "c"))
    );
    Ok(())
}

async fn an_environment_change_recreates_the_pods(env: TestEnv) -> Result<()> {
    let (_controller, before) = start_with_set(&env, collaset(2, idle_containers(NEW))).await?;
    let mut containers = idle_containers(NEW);
    containers[0]["env"] = json!([{"name": "MODE", "value": "new"}]);
    set_containers(&env, containers).await?;
    let after = until_rolled_out(&env).await?;
    for (old, new) in before.iter().zip(&after) {
        assert_ne!(new.uid(), old.uid());
        assert_eq!(
            (
                new.label(INSTANCE_ID_LABEL),
                new.text("/spec/containers/0/env/0/value")
            ),
            (old.label(INSTANCE_ID_LABEL), "new")
        );
    }
    Ok(())
}

async fn a_missing_image_is_reported_and_a_rollback_restores_the_pod(env: TestEnv) -> Result<()> {
    let (_controller, before) = start_with_set(&env, collaset(1, idle_containers(NEW))).await?;
    patch_spec(
        &env,
        json!({"updateStrategy": {"prePull": {"enabled": false}}}),
    )
    .await?;
    set_containers(&env, idle_containers(MISSING)).await?;
    let reports_pull_error = |set: &Value| {
        set.condition("Reconciling")
            .text("/reason")
            .contains("ImagePull")
    };
    let stuck = env
        .api(COLLASET)
        .until("s", "reports the image pull error", reports_pull_error)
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

    set_containers(&env, idle_containers(NEW)).await?;
    let after = until_rolled_out(&env).await?;
    assert_eq!(
        (after[0].uid(), after[0].label("controller-revision-hash")),
        (before[0].uid(), before[0].label("controller-revision-hash"))
    );
    assert_eq!(
        env.api(REVISION)
            .get(after[0].label("controller-revision-hash"))
            .await?["revision"],
        3
    );
    Ok(())
}

async fn an_invalid_template_deletes_no_pod(env: TestEnv) -> Result<()> {
    let (_controller, before) = start_with_set(&env, collaset(1, idle_containers(NEW))).await?;
    let mut containers = idle_containers(NEW);
    containers[0]["volumeMounts"] = json!([{"name": "absent", "mountPath": "/data"}]);
    set_containers(&env, containers).await?;
    let stalled = env.api(COLLASET).until_is("s", "Stalled").await?;
    assert!(
        stalled
            .condition("Stalled")
            .text("/message")
            .contains("volumeMounts[0].name"),
        "{stalled}"
    );
    assert_eq!(stalled.condition("Update")["reason"], "UpdateFailed");

    // Admission refuses a pod whose ServiceAccount is missing. A retry could succeed, so the set is
    // `Reconciling` and not `Stalled`.
    let account = |name: Value| {
        spec(
            json!({"template": {"spec": {"serviceAccountName": name, "containers": idle_containers(NEW)}}}),
        )
    };
    env.api(COLLASET).patch("s", account(json!("typo"))).await?;
    let reports_the_account = |set: &Value| {
        set.condition("Reconciling")
            .text("/message")
            .contains("typo")
    };
    env.api(COLLASET)
        .until(
            "s",
            "reports the missing ServiceAccount",
            reports_the_account,
        )
        .await?;

    env.api(COLLASET).patch("s", account(Value::Null)).await?;
    assert_eq!(until_rolled_out(&env).await?[0].uid(), before[0].uid());
    assert_eq!(env.api(REVISION).all().await?.len(), 1);
    Ok(())
}

async fn a_pod_that_no_longer_matches_the_selector_does_not_block_its_replacement(
    env: TestEnv,
) -> Result<()> {
    let (_controller, _) = start_with_set(&env, collaset(1, idle_containers(NEW))).await?;
    let is_member = |pod: &Value| pod.label("app") == "s";
    for count in [2, 3] {
        let member = env
            .api(POD)
            .until_any("one matches the selector", is_member)
            .await?;
        env.api(POD)
            .patch(
                member.name(),
                json!({"metadata": {"labels": {"app": "debug"}}}),
            )
            .await?;
        env.api(POD)
            .until_all("it is replaced", |all| all.len() == count)
            .await?;
    }
    Ok(())
}

async fn an_invalid_scalar_is_refused_at_once(env: TestEnv) -> Result<()> {
    for (bad, expected_part) in [
        (json!({"replicas": -1}), "must not be negative"),
        (
            json!({"updateStrategy": {"podUpgradePolicy": "Sometimes"}}),
            "must be InPlaceIfPossible",
        ),
    ] {
        assert!(
            env.api(COLLASET)
                .create("s", spec(bad))
                .await
                .unwrap_err()
                .to_string()
                .contains(expected_part)
        );
    }
    env.api(COLLASET)
        .create("s", collaset(0, idle_containers(NEW)))
        .await?;
    let moved = patch_spec(&env, json!({"scaleStrategy": {"context": "other"}})).await;
    assert!(moved.unwrap_err().to_string().contains("cannot be changed"));
    Ok(())
}

fn containers_requesting(cpu: &str) -> Value {
    let mut containers = idle_containers(NEW);
    containers[0]["resources"] = json!({"requests": {"cpu": cpu}});
    containers
}

async fn a_resize_that_the_api_server_refuses_recreates_the_pod(env: TestEnv) -> Result<()> {
    // A pod's first resource request changes its QoS class.
    if !env.api(LIMIT_RANGE).all().await?.is_empty() {
        return Err(
            drover_e2e::suite::Skipped("a LimitRange gives every pod requests".into()).into(),
        );
    }
    let (_controller, before) = start_with_set(&env, collaset(1, idle_containers(NEW))).await?;
    set_containers(&env, containers_requesting("10m")).await?;
    let after = until_rolled_out(&env).await?;
    assert_ne!(after[0].uid(), before[0].uid());
    assert_eq!(
        after[0].text("/spec/containers/0/resources/requests/cpu"),
        "10m"
    );
    if env.minor_version().await? < 33 {
        // These API servers refuse every resize.
        return Ok(());
    }
    let mentions_qos = |event: &Value| event.text("/message").contains("QOS");
    env.api(EVENT)
        .until_any("one mentions the QoS class", mentions_qos)
        .await
        .map(drop)
}

async fn a_resize_that_the_node_refuses_is_reported_and_can_be_corrected(
    env: TestEnv,
) -> Result<()> {
    env.skip_before(33, "resizing a pod").await?;
    let mut set = collaset(1, containers_requesting("10m"));
    set["spec"]["updateStrategy"] = json!({"podUpgradePolicy": "InPlaceOnly"});
    let (_controller, before) = start_with_set(&env, set).await?;
    set_containers(&env, containers_requesting("9000")).await?;
    assert!(
        until_ready_message(&env, "the policy is InPlaceOnly")
            .await?
            .is("Stalled")
    );
    set_containers(&env, containers_requesting("20m")).await?;
    let after = until_rolled_out(&env).await?;
    assert_eq!(
        container_status(&after[0], "c")["containerID"],
        container_status(&before[0], "c")["containerID"]
    );
    assert_eq!(
        container_status(&after[0], "c").text("/resources/requests/cpu"),
        "20m"
    );
    Ok(())
}

async fn a_native_sidecar_changes_its_image_in_place_if_its_kubelet_can(
    env: TestEnv,
) -> Result<()> {
    let sidecar = |image| {
        let mut sidecar = container("side", image, IDLE_SCRIPT);
        sidecar["restartPolicy"] = json!("Always");
        json!([sidecar])
    };
    // Under Kubernetes 1.33, only a pod with requests shows that its kubelet is new enough.
    let mut set = collaset(1, containers_requesting("10m"));
    set["spec"]["template"]["spec"]["initContainers"] = sidecar(OLD);
    let (_controller, before) = start_with_set(&env, set).await?;
    patch_spec(
        &env,
        json!({"template": {"spec": {"initContainers": sidecar(NEW)}}}),
    )
    .await?;
    let after = until_rolled_out(&env).await?;
    if env.minor_version().await? < 33 {
        assert_ne!(after[0].uid(), before[0].uid());
    } else {
        let restarts = |name| &container_status(&after[0], name)["restartCount"];
        assert_eq!(["c", "side"].map(restarts), [0, 1]);
    }
    assert_ne!(
        container_status(&after[0], "side")["imageID"],
        container_status(&before[0], "side")["imageID"]
    );
    Ok(())
}

async fn a_deleted_pod_is_recreated_from_its_revision_while_the_template_is_invalid(
    env: TestEnv,
) -> Result<()> {
    let (_controller, before) = start_with_set(&env, collaset(1, idle_containers(NEW))).await?;
    patch_spec(
        &env,
        json!({"template": {"spec": {"restartPolicy": "Sometimes"}}}),
    )
    .await?;
    env.api(COLLASET).until_is("s", "Stalled").await?;
    env.api(POD).delete(before[0].name()).await?;
    let replacement = env
        .api(POD)
        .until_any("a new pod is in service", |pod| {
            pod.uid() != before[0].uid() && is_fully_in_service(pod)
        })
        .await?;
    assert_eq!(
        replacement.label("controller-revision-hash"),
        before[0].label("controller-revision-hash")
    );
    Ok(())
}

async fn a_resize_beyond_a_quota_keeps_no_pod_out_of_service(env: TestEnv) -> Result<()> {
    env.skip_before(33, "resizing a pod").await?;
    let mut set = collaset(1, containers_requesting("10m"));
    set["spec"]["updateStrategy"] = json!({"podUpgradePolicy": "InPlaceOnly"});
    set["spec"]["template"]["spec"]["containers"][0]["resizePolicy"] =
        json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    set["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]["memory"] =
        json!("32Mi");
    let mut containers = set.at("/spec/template/spec/containers").clone();
    let (_controller, before) = start_with_set(&env, set).await?;
    let limit = async |cpu: &str| {
        let hard = json!({"requests.cpu": cpu, "requests.memory": "40Mi"});
        env.apply(vec![json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": hard}})]).await?;
        env.api(QUOTA)
            .until("q", "is enforced", |quota| {
                *quota.at("/status/hard") == hard && quota.at("/status/used").is_object()
            })
            .await
    };
    let until_refused_in_service = async || {
        let is_reported = |set: &Value| {
            set.condition("Ready")
                .text("/message")
                .contains("exceeded quota")
                && set.at("/status/availableReplicas") == 1
                && set.at("/status/observedGeneration") == set.at("/metadata/generation")
        };
        env.api(COLLASET)
            .until("s", "is available, and reports the quota", is_reported)
            .await
    };
    limit("15m").await?;
    containers[0]["image"] = json!(OLD);
    containers[0]["resources"]["requests"]["cpu"] = json!("20m");
    set_containers(&env, containers.clone()).await?;
    until_refused_in_service().await?;
    limit("1").await?;
    assert_eq!(until_rolled_out(&env).await?[0].uid(), before[0].uid());

    containers[0]["resources"]["requests"]["memory"] = json!("64Mi");
    set_containers(&env, containers).await?;
    assert!(until_refused_in_service().await?.is("Stalled"));
    Ok(())
}

async fn a_draining_pod_returns_to_service_if_admission_refuses_its_replacement(
    env: TestEnv,
) -> Result<()> {
    let (_controller, before) = start_with_set(&env, collaset(1, idle_containers(NEW))).await?;
    env.api(SERVICE_ACCOUNT).create("next", json!({})).await?;
    let template = json!({"spec": {"serviceAccountName": "next"}});
    patch_spec(
        &env,
        json!({"template": template, "updateStrategy": {"operationDelaySeconds": 300}}),
    )
    .await?;
    until_ready_message(&env, "operationDelaySeconds").await?;
    env.api(SERVICE_ACCOUNT).delete("next").await?;
    let is_refused = || async {
        let trial = env
            .api(POD)
            .dry_run_create(
                "trial",
                json!({"spec": {"serviceAccountName": "next", "containers": idle_containers(NEW)}}),
            )
            .await;
        Ok(trial.err())
    };
    drover_e2e::poll("admission to notice the deleted ServiceAccount", is_refused).await?;
    patch_spec(
        &env,
        json!({"updateStrategy": {"operationDelaySeconds": 0}}),
    )
    .await?;
    until_ready_message(&env, "serviceaccount \"next\" not found").await?;
    env.api(POD)
        .until(before[0].name(), "is back in service", is_fully_in_service)
        .await
        .map(drop)
}
