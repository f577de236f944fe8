//! Tests of PodDecorations and PodTransitionRules.

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    Binary::CollaSet, Json, Lab, cases, collasets::*, fixtures::*, kinds::*, manifests, root,
};
use serde_json::{Value, json};

cases! {
    Namespace: [
        the_example_adds_a_sidecar_one_pod_at_a_time_and_takes_it_away,
        each_change_restarts_only_its_own_container_in_scope_or_not,
        a_decoration_that_no_pod_can_have_costs_no_pod,
        a_webhook_rule_holds_the_pod_and_says_so,
    ],
}

fn selecting(mut fields: Value) -> Value {
    fields["selector"] = json!({"matchLabels": {"app": "s"}});
    spec(fields)
}

fn sidecar(image: &str) -> Value {
    selecting(json!({"template": {"containers": [container("side", image, IDLE)]}}))
}

async fn the_example_adds_a_sidecar_one_pod_at_a_time_and_takes_it_away(lab: Lab) -> Result<()> {
    let (_controller, _) = settled(&lab, manifests::example(CollaSet)?.remove(0)).await?;
    let mut history = lab.of(POD).history().await?;
    let mut example = manifests::read(&root().join("examples/collaset-decoration.yaml"))?;
    lab.apply(vec![example.remove(0)]).await?;
    lab.of(RULE).until_is("one-at-a-time", "Ready").await?;
    lab.apply(example).await?;
    let decoration = lab.of(DECORATION).until_is("logger", "Ready").await?;
    assert_eq!(decoration.at("/status/updatedAvailablePods"), 2);
    let is_decorated =
        |pod: &Value| pod.text("/spec/containers/1/name") == "logger" && is_clean(pod);
    let states = history
        .until("both have it", |all| {
            all.iter().filter(|pod| is_decorated(pod)).count() == 2
        })
        .await?;
    assert_eq!(
        states
            .iter()
            .map(|all| all
                .iter()
                .filter(|pod| !pod.label(AVAILABLE).is_empty())
                .count())
            .min(),
        Some(1)
    );

    lab.of(DECORATION).delete("logger").await?;
    lab.of(DECORATION).until_gone("logger").await?;
    assert!(
        live_pods(&lab)
            .await?
            .iter()
            .all(|pod| pod.list("/spec/containers").len() == 1)
    );

    // KusionStack's controller leaves the object in this state.
    let finalizers =
        json!({"metadata": {"finalizers": ["finalizer.operating.kusionstack.io/protected"]}});
    lab.of(RULE).patch("one-at-a-time", finalizers).await?;
    lab.of(RULE).delete("one-at-a-time").await?;
    lab.of(RULE).until_gone("one-at-a-time").await
}

async fn each_change_restarts_only_its_own_container_in_scope_or_not(lab: Lab) -> Result<()> {
    lab.of(DECORATION).create("d", sidecar(OLD)).await?;
    let (_controller, before) = settled(&lab, collaset(1, on(OLD))).await?;
    let restarts = |pod: &Value| {
        json!([
            pod.uid(),
            status_of(pod, "c")["restartCount"],
            status_of(pod, "side")["restartCount"]
        ])
    };
    set_containers(&lab, on(NEW)).await?;
    assert_eq!(
        restarts(&rolled_out(&lab).await?[0]),
        json!([before[0].uid(), 1, 0])
    );

    edit(
        &lab,
        json!({"updateStrategy": {"rollingUpdate": {"byPartition": {"partition": 1}}}}),
    )
    .await?;
    lab.of(DECORATION).patch("d", sidecar(NEW)).await?;
    lab.of(DECORATION).until_is("d", "Ready").await?;
    assert_eq!(
        restarts(&rolled_out(&lab).await?[0]),
        json!([before[0].uid(), 1, 1])
    );
    Ok(())
}

async fn a_decoration_that_no_pod_can_have_costs_no_pod(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, collaset(2, on(NEW))).await?;
    let mount = json!({"volumeMounts": [{"name": "absent", "mountPath": "/data"}]});
    lab.of(DECORATION)
        .create(
            "d",
            selecting(json!({"template": {"primaryContainers": [mount]}})),
        )
        .await?;
    let stalled = lab
        .of(DECORATION)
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
    lab.of(POD).delete(before[0].name()).await?;
    lab.of(POD)
        .until_any("is back", |pod| {
            pod.label(ID) == "0" && pod.uid() != before[0].uid() && is_clean(pod)
        })
        .await?;
    assert_eq!(
        rolled_out(&lab).await?[1]["metadata"],
        before[1]["metadata"]
    );
    Ok(())
}

async fn a_webhook_rule_holds_the_pod_and_says_so(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, collaset(1, on(OLD))).await?;
    lab.of(RULE)
        .create(
            "r",
            selecting(json!({"rules": [{"name": "ask", "webhook": {}}]})),
        )
        .await?;
    assert_eq!(
        lab.of(RULE)
            .until_is("r", "Stalled")
            .await?
            .condition("Stalled")["reason"],
        "NotSupported"
    );
    set_containers(&lab, on(NEW)).await?;
    let held =
        until_ready_message(&lab, "the rule \"ask\" of PodTransitionRule r holds it").await?;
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

    lab.of(RULE)
        .patch(
            "r",
            spec(json!({"rules": [{"name": "ask", "disabled": true, "webhook": {}}]})),
        )
        .await?;
    assert_eq!(
        each(&rolled_out(&lab).await?, "/spec/containers/0/image"),
        [NEW]
    );
    Ok(())
}
