//! Tests of PodDecorations and PodTransitionRules.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! A decoration (PodDecoration) adds sidecars and other fields to the pods that it selects. A
//! PodTransitionRule limits when pods may be taken out of service.

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    Binary::CollaSet, Json, TestEnv, cases, collasets::*, fixtures::*, kinds::*, manifests, root,
};
use serde_json::{Value, json};

cases! {
    Namespace: [
        the_example_adds_a_sidecar_to_one_pod_at_a_time_and_removes_it,
        a_change_restarts_only_its_container_and_a_partition_does_not_block_a_decoration,
        a_decoration_that_would_make_pods_invalid_deletes_no_pod,
        an_invalid_webhook_rule_blocks_the_update_and_is_reported,
    ],
}

fn selecting_the_set(mut fields: Value) -> Value {
    fields["selector"] = json!({"matchLabels": {"app": "s"}});
    spec(fields)
}

fn sidecar_decoration(image: &str) -> Value {
    selecting_the_set(json!({"template": {"containers": [container("side", image, IDLE_SCRIPT)]}}))
}

async fn the_example_adds_a_sidecar_to_one_pod_at_a_time_and_removes_it(
    env: TestEnv,
) -> Result<()> {
    let (_controller, _) = start_with_set(&env, manifests::example(CollaSet)?.remove(0)).await?;
    let mut history = env.api(POD).history().await?;
    let mut example = manifests::read(&root().join("examples/collaset-decoration.yaml"))?;
    env.apply(vec![example.remove(0)]).await?;
    env.api(TRANSITION_RULE)
        .until_is("one-at-a-time", "Ready")
        .await?;
    env.apply(example).await?;
    let decoration = env.api(DECORATION).until_is("logger", "Ready").await?;
    assert_eq!(decoration.at("/status/updatedAvailablePods"), 2);
    let is_decorated =
        |pod: &Value| pod.text("/spec/containers/1/name") == "logger" && is_fully_in_service(pod);
    let states = history
        .until("both have the sidecar", |all| {
            all.iter().filter(|pod| is_decorated(pod)).count() == 2
        })
        .await?;
    assert_eq!(
        states
            .iter()
            .map(|all| all
                .iter()
                .filter(|pod| !pod.label(IN_SERVICE_LABEL).is_empty())
                .count())
            .min(),
        Some(1)
    );

    env.api(DECORATION).delete("logger").await?;
    env.api(DECORATION).until_gone("logger").await?;
    assert!(
        live_pods(&env)
            .await?
            .iter()
            .all(|pod| pod.list("/spec/containers").len() == 1)
    );

    // KusionStack's own controller leaves this finalizer on a rule.
    let finalizers =
        json!({"metadata": {"finalizers": ["finalizer.operating.kusionstack.io/protected"]}});
    env.api(TRANSITION_RULE)
        .patch("one-at-a-time", finalizers)
        .await?;
    env.api(TRANSITION_RULE).delete("one-at-a-time").await?;
    env.api(TRANSITION_RULE).until_gone("one-at-a-time").await
}

async fn a_change_restarts_only_its_container_and_a_partition_does_not_block_a_decoration(
    env: TestEnv,
) -> Result<()> {
    env.api(DECORATION)
        .create("d", sidecar_decoration(OLD))
        .await?;
    let (_controller, before) = start_with_set(&env, collaset(1, idle_containers(OLD))).await?;
    let restarts = |pod: &Value| {
        json!([
            pod.uid(),
            container_status(pod, "c")["restartCount"],
            container_status(pod, "side")["restartCount"]
        ])
    };
    set_containers(&env, idle_containers(NEW)).await?;
    assert_eq!(
        restarts(&until_rolled_out(&env).await?[0]),
        json!([before[0].uid(), 1, 0])
    );

    patch_spec(
        &env,
        json!({"updateStrategy": {"rollingUpdate": {"byPartition": {"partition": 1}}}}),
    )
    .await?;
    env.api(DECORATION)
        .patch("d", sidecar_decoration(NEW))
        .await?;
    env.api(DECORATION).until_is("d", "Ready").await?;
    assert_eq!(
        restarts(&until_rolled_out(&env).await?[0]),
        json!([before[0].uid(), 1, 1])
    );
    Ok(())
}

async fn a_decoration_that_would_make_pods_invalid_deletes_no_pod(env: TestEnv) -> Result<()> {
    let (_controller, before) = start_with_set(&env, collaset(2, idle_containers(NEW))).await?;
    let mount = json!({"volumeMounts": [{"name": "absent", "mountPath": "/data"}]});
    env.api(DECORATION)
        .create(
            "d",
            selecting_the_set(json!({"template": {"primaryContainers": [mount]}})),
        )
        .await?;
    let stalled = env
        .api(DECORATION)
        .until("d", "is Stalled", |d| {
            d.condition("Stalled")["status"] == "True"
        })
        .await?;
    assert!(
        stalled
            .condition("Stalled")
            .text("/message")
            .contains("volumeMounts[0].name"),
        "{stalled}"
    );
    env.api(POD).delete(before[0].name()).await?;
    env.api(POD)
        .until_any("the deleted pod is replaced", |pod| {
            pod.label(INSTANCE_ID_LABEL) == "0"
                && pod.uid() != before[0].uid()
                && is_fully_in_service(pod)
        })
        .await?;
    assert_eq!(
        until_rolled_out(&env).await?[1]["metadata"],
        before[1]["metadata"]
    );
    Ok(())
}

async fn an_invalid_webhook_rule_blocks_the_update_and_is_reported(env: TestEnv) -> Result<()> {
    let (_controller, before) = start_with_set(&env, collaset(1, idle_containers(OLD))).await?;
    env.api(TRANSITION_RULE)
        .create(
            "r",
            selecting_the_set(json!({"rules": [{"name": "ask", "webhook": {}}]})),
        )
        .await?;
    assert_eq!(
        env.api(TRANSITION_RULE)
            .until_is("r", "Stalled")
            .await?
            .condition("Stalled")["reason"],
        "InvalidSpec"
    );
    set_containers(&env, idle_containers(NEW)).await?;
    let held =
        until_ready_message(&env, "the rule \"ask\" of PodTransitionRule r holds it").await?;
    assert!(
        held.condition("Ready")
            .text("/message")
            .contains(before[0].name())
    );
    assert_eq!(
        (
            held.at("/status/availableReplicas"),
            held.at("/status/updatedReplicas")
        ),
        (&json!(1), &Value::Null)
    );

    env.api(TRANSITION_RULE)
        .patch(
            "r",
            spec(json!({"rules": [{"name": "ask", "disabled": true, "webhook": {}}]})),
        )
        .await?;
    assert_eq!(
        images_at(&until_rolled_out(&env).await?, "/spec/containers/0/image"),
        [NEW]
    );
    Ok(())
}
