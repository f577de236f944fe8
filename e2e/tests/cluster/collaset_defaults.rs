//! Tests of a CollaSet with no optional field set, and with ordinary mistakes.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! A decoration (PodDecoration) adds sidecars and other fields to the pods that it selects.

use anyhow::Result;
use drover_cluster::images::{MISSING, NEW, OLD};
use drover_e2e::{Binary::CollaSet, Json, TestEnv, cases, collasets::*, fixtures::*, kinds::*};
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_misspelt_field_is_reported_and_nothing_is_created,
        the_api_server_refuses_invalid_values,
        reverting_the_template_reverts_the_canary,
        an_invalid_decoration_is_reported_and_does_not_block_scaling,
        flags_can_make_all_pods_update_at_once,
    ],
    Kubelet: [a_pod_is_restarted_for_metadata_that_only_takes_effect_at_its_start],
    LocalKubelet: [no_update_fails_a_request_and_a_bad_tag_leaves_all_pods_serving],
}

const UID: &str = "/metadata/uid";
const IMAGE: &str = "/spec/containers/0/image";

async fn no_update_fails_a_request_and_a_bad_tag_leaves_all_pods_serving(
    env: TestEnv,
) -> Result<()> {
    let server = |image: &str, variables: Value| {
        let mut containers = server_containers(image);
        containers[0]["env"] = variables;
        containers
    };
    create_service(&env).await?;
    let (_controller, pods) = start_with_set(&env, collaset(4, server(OLD, Value::Null))).await?;
    let variables = json!([{"name": "MODE", "value": "new"}]);
    let updates = async {
        set_containers(&env, server(NEW, Value::Null)).await?;
        assert_eq!(images_at(&until_rolled_out(&env).await?, IMAGE), [NEW; 4]);

        set_containers(&env, server(NEW, variables.clone())).await?;
        assert_eq!(
            values_at(&until_rolled_out(&env).await?, "/spec/containers/0/env"),
            [&variables; 4]
        );

        let template = json!({"containers": [container("side", OLD, IDLE_SCRIPT)]});
        let decoration = json!({"selector": {"matchLabels": {"app": "s"}}, "template": template});
        env.api(DECORATION).create("d", spec(decoration)).await?;
        assert_eq!(
            env.api(DECORATION)
                .until_is("d", "Ready")
                .await?
                .at("/status/updatedAvailablePods"),
            4
        );

        let mut history = pod_history(&env).await?;
        set_containers(&env, server(MISSING, variables.clone())).await?;
        until_ready_message(&env, "ImagePull").await?;
        set_containers(&env, server(NEW, variables.clone())).await?;
        let after = until_rolled_out(&env).await?;
        let is_final_state = |all: &[Value]| {
            after
                .iter()
                .all(|end| all.iter().any(|pod| pod["metadata"] == end["metadata"]))
        };
        let serving = |all: &Vec<Value>| {
            all.iter()
                .filter(|pod| pod.condition("Ready")["status"] == "True")
                .count()
        };
        assert_eq!(
            history
                .until("all are in their final state", is_final_state)
                .await?
                .iter()
                .map(serving)
                .min(),
            Some(4)
        );
        Ok(())
    };
    without_a_failed_request(&env, "s", &pods, updates).await
}

async fn flags_can_make_all_pods_update_at_once(env: TestEnv) -> Result<()> {
    let flags = [
        "--default-max-unavailable=100%",
        "--default-operation-delay=10m",
    ];
    let _controller = env.start_with(CollaSet, &flags).await?;
    env.api(SERVICE)
        .create(
            "s",
            spec(json!({"selector": {"app": "s"}, "ports": [{"port": 80}]})),
        )
        .await?;
    env.api(COLLASET)
        .create("s", collaset(2, idle_containers(OLD)))
        .await?;
    until_rolled_out(&env).await?;
    set_containers(&env, idle_containers(NEW)).await?;
    let is_draining = |pod: &Value| {
        !pod.label(&lifecycle_label("operate", "collaset"))
            .is_empty()
    };
    let draining = env
        .api(POD)
        .until_all("both are out of service", |all| all.iter().all(is_draining))
        .await?;
    assert_eq!(images_at(&draining, IMAGE), [OLD; 2]);
    patch_spec(
        &env,
        json!({"updateStrategy": {"operationDelaySeconds": 0}}),
    )
    .await?;
    assert_eq!(images_at(&until_rolled_out(&env).await?, IMAGE), [NEW; 2]);
    Ok(())
}

async fn a_pod_is_restarted_for_metadata_that_only_takes_effect_at_its_start(
    env: TestEnv,
) -> Result<()> {
    env.api(CONFIG_MAP)
        .create("config", json!({"data": {"v": "one"}}))
        .await?;
    let mut containers = json!([container(
        "c",
        NEW,
        &format!("echo $V $TIER >/tmp/read; {IDLE_SCRIPT}")
    )]);
    containers[0]["env"] = json!([
        {"name": "V", "valueFrom": {"configMapKeyRef": {"name": "config", "key": "v"}}},
        {"name": "TIER", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['tier']"}}},
    ]);
    containers[0]["readinessProbe"] =
        json!({"exec": {"command": ["cat", "/tmp/read"]}, "periodSeconds": 1});
    let (_controller, _) = start_with_set(&env, collaset(1, containers)).await?;
    for (value, metadata, read) in [
        (
            "two",
            json!({"annotations": {"checksum/config": "2"}}),
            "two",
        ),
        (
            "three",
            json!({"annotations": {"kubectl.kubernetes.io/restartedAt": "now"}}),
            "three",
        ),
        ("three", json!({"labels": {"tier": "gold"}}), "three gold"),
    ] {
        env.api(CONFIG_MAP)
            .patch("config", json!({"data": {"v": value}}))
            .await?;
        patch_spec(&env, json!({"template": {"metadata": metadata}})).await?;
        assert_eq!(
            env.exec(
                until_rolled_out(&env).await?[0].name(),
                "c",
                "cat /tmp/read"
            )
            .await?,
            read
        );
    }
    Ok(())
}

async fn reverting_the_template_reverts_the_canary(env: TestEnv) -> Result<()> {
    let mut set = collaset(3, idle_containers(OLD));
    set["spec"]["updateStrategy"] = json!({"rollingUpdate": {"byPartition": {"partition": 2}}});
    let (_controller, before) = start_with_set(&env, set).await?;
    set_containers(&env, idle_containers(NEW)).await?;
    until_ready_message(&env, "3 of 3 pods are available, 1 updated").await?;
    set_containers(&env, idle_containers(OLD)).await?;
    let after = until_rolled_out(&env).await?;
    assert_eq!(
        (values_at(&after, UID), images_at(&after, IMAGE)),
        (values_at(&before, UID), vec![OLD; 3])
    );
    Ok(())
}

async fn a_misspelt_field_is_reported_and_nothing_is_created(env: TestEnv) -> Result<()> {
    let _controller = env.start(CollaSet).await?;
    let mut set = collaset(1, idle_containers(NEW));
    set["spec"]["volumeClaimTemplates"] = pvc_templates("1Gi");
    for (name, parent, field) in [
        ("probe", "/template/spec/containers/0", "readynessProbe"),
        ("labels", "/template/metadata", "lables"),
        ("indented", "/template", "volumes"),
        ("class", "/volumeClaimTemplates/0/spec", "storageClass"),
        ("claim-labels", "/volumeClaimTemplates/0/metadata", "lables"),
    ] {
        let mut set = set.clone();
        set["spec"].pointer_mut(parent).unwrap()[field] = json!({"a": "b"});
        env.api(COLLASET).create(name, set).await?;
        let stalled = env.api(COLLASET).until_is(name, "Stalled").await?;
        let message = stalled.condition("Stalled").text("/message");
        assert!(
            message.contains("unknown field") && message.contains(field),
            "{message}"
        );
    }
    assert_eq!(
        (
            env.api(POD).all().await?.len(),
            env.api(PVC).all().await?.len()
        ),
        (0, 0)
    );
    Ok(())
}

async fn the_api_server_refuses_invalid_values(env: TestEnv) -> Result<()> {
    env.api(COLLASET)
        .create("s", collaset(0, idle_containers(NEW)))
        .await?;
    let limit =
        |limit: Value| json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": limit}}});
    let retention =
        |policy: Value| json!({"scaleStrategy": {"persistentVolumeClaimRetentionPolicy": policy}});
    for (change, expected_part) in [
        (
            json!({"selector": {"matchLabels": {"tier": "1"}}}),
            "selector cannot be changed",
        ),
        (json!({"selector": null}), "selector cannot be changed"),
        (limit(json!(0)), "above 0"),
        (limit(json!("0%")), "above 0"),
        (limit(json!("1")), "a number or a percentage"),
        (
            json!({"updateStrategy": {"rollingUpdate": {"steps": [{"update": "half"}]}}}),
            "should match",
        ),
        (
            json!({"updateStrategy": {"rollingUpdate": {"steps": [{"update": 1, "holdSeconds": 1, "approval": true}]}}}),
            "either holdSeconds or approval",
        ),
        (
            retention(json!({"whenScaled": "retain"})),
            "must be Retain or Delete",
        ),
        (
            retention(json!({"whenDeleted": "keep"})),
            "must be Retain or Delete",
        ),
        (
            json!({"claimUpdatePolicy": "recreate"}),
            "must be Patch or Recreate",
        ),
    ] {
        let answer = patch_spec(&env, change.clone())
            .await
            .err()
            .map(|error| error.to_string());
        assert!(
            answer
                .as_ref()
                .is_some_and(|answer| answer.contains(expected_part)),
            "{change}: {answer:?}"
        );
    }
    patch_spec(&env, limit(json!("100%"))).await?;
    patch_spec(
        &env,
        json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": "1%"}}}),
    )
    .await?;
    assert_invalid_new_objects_are_refused(&env).await
}

async fn assert_invalid_new_objects_are_refused(env: &TestEnv) -> Result<()> {
    let template = |template: Value| spec(json!({"template": template}));
    for (kind, name, object, expected_part) in [
        (
            COLLASET,
            "t",
            spec(json!({"scaleStrategy": {"context": "Not a name"}})),
            "must be an object's name",
        ),
        (
            DECORATION,
            &"d".repeat(61),
            json!({}),
            "at most 60 characters",
        ),
        (
            DECORATION,
            "d",
            template(json!({"metadata": [{"patchPolicy": "retain"}]})),
            "must be Retain",
        ),
        (
            DECORATION,
            "d",
            template(json!({"primaryContainers": [{"targetPolicy": "all"}]})),
            "must be All",
        ),
        (
            DECORATION,
            "d",
            template(json!({"containers": [{"injectPolicy": "After"}]})),
            "must be Before",
        ),
        (
            DECORATION,
            "d",
            spec(json!({"updateStrategy": {"rollingUpdate": {"partition": -1}}})),
            "negative",
        ),
        (
            TRANSITION_RULE,
            "r",
            spec(json!({"rules": [{"stage": "precheck"}]})),
            "must be PreCheck",
        ),
    ] {
        let answer = env
            .api(kind)
            .dry_run_create(name, object)
            .await
            .err()
            .map(|error| error.to_string());
        assert!(
            answer
                .as_ref()
                .is_some_and(|answer| answer.contains(expected_part)),
            "{expected_part}: {answer:?}"
        );
    }
    Ok(())
}

async fn an_invalid_decoration_is_reported_and_does_not_block_scaling(env: TestEnv) -> Result<()> {
    let (_controller, before) = start_with_set(&env, collaset(1, idle_containers(NEW))).await?;
    let template = json!({"containers": [container("Logger_X", NEW, IDLE_SCRIPT)]});
    let decoration = json!({"selector": {"matchLabels": {"app": "s"}}, "template": template});
    env.api(DECORATION).create("d", spec(decoration)).await?;
    let stalled = env.api(DECORATION).until_is("d", "Stalled").await?;
    assert!(
        stalled
            .condition("Stalled")
            .text("/message")
            .contains("Logger_X"),
        "{stalled}"
    );
    patch_spec(&env, json!({"replicas": 2})).await?;
    let after = until_rolled_out(&env).await?;
    assert_eq!((after.len(), after[0].uid()), (2, before[0].uid()));
    Ok(())
}
