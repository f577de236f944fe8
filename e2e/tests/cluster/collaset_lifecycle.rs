//! Tests of how a pod is taken out of service for an update and put back.

use anyhow::Result;
use drover_cluster::images::{MISSING, NEW, OLD};
use drover_e2e::{
    Binary::CollaSet,
    Json, Lab, audit, cases,
    collasets::*,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
    manifests, root,
};
use jiff::Timestamp;
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_rollback_while_the_pod_drains_restarts_nothing,
        a_rollback_while_the_controller_is_down_restarts_nothing,
        the_gate_moves_once_each_way_under_two_operations,
    ],
    Local: [
        an_update_costs_four_writes_and_one_event_and_a_label_one_write,
        a_delay_costs_no_write_and_survives_a_restart,
        a_failed_write_on_a_lagging_cache_lets_no_traffic_back,
    ],
    LocalKubelet: [a_rollout_fails_no_request_and_a_bad_image_stops_at_the_limit],
}

fn delayed(seconds: u32) -> Value {
    let mut set = collaset(1, on(OLD));
    set["spec"]["updateStrategy"] = json!({"operationDelaySeconds": seconds});
    set
}

async fn until_step(lab: &Lab, name: &str, id: &str) -> Result<Value> {
    lab.of(POD)
        .until_any(name, |pod| !pod.label(&step(name, id)).is_empty())
        .await
}

fn assert_untouched(before: &Value, after: &Value) {
    assert_eq!(
        (after.at("/metadata/generation"), after.uid()),
        (before.at("/metadata/generation"), before.uid())
    );
    assert_eq!(status_of(after, "c")["restartCount"], 0);
}

/// Returns each value that the readiness gate has had, and whether the pod then ran the image in
/// its spec.
fn gate_moves(states: &[Vec<Value>]) -> Vec<(&str, bool)> {
    let is_restarted = |pod: &Value| status_of(pod, "c")["restartCount"] == 1;
    let mut moves: Vec<_> = states
        .iter()
        .flatten()
        .map(|pod| (pod.condition(GATE).text("/status"), is_restarted(pod)))
        .collect();
    moves.dedup_by_key(|(gate, _)| *gate);
    moves
}

async fn a_rollback_while_the_pod_drains_restarts_nothing(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, delayed(300)).await?;
    for (finalizers, reached) in [(json!([HOLD]), "preparing"), (json!([]), "operate")] {
        lab.of(POD)
            .patch(
                before[0].name(),
                json!({"metadata": {"finalizers": finalizers}}),
            )
            .await?;
        set_containers(&lab, on(NEW)).await?;
        until_step(&lab, reached, "collaset").await?;
        set_containers(&lab, on(OLD)).await?;
        assert_untouched(&before[0], &rolled_out(&lab).await?[0]);
    }
    Ok(())
}

async fn a_rollback_while_the_controller_is_down_restarts_nothing(lab: Lab) -> Result<()> {
    let (mut controller, before) = settled(&lab, delayed(300)).await?;
    set_containers(&lab, on(NEW)).await?;
    until_step(&lab, "operate", "collaset").await?;
    controller.stop().await?;
    set_containers(&lab, on(OLD)).await?;
    let long_ago = json!({"metadata": {"labels": {step("operate", "collaset"): "1"}}});
    lab.of(POD).patch(before[0].name(), long_ago).await?;
    let _controller = lab.start(CollaSet).await?;
    assert_untouched(&before[0], &rolled_out(&lab).await?[0]);
    Ok(())
}

async fn the_gate_moves_once_each_way_under_two_operations(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, collaset(1, on(OLD))).await?;
    let (pods, name) = (lab.of(POD), before[0].name());
    let expected = json!({"expectedFinalizers": {"balancer": HOLD}}).to_string();
    let labels =
        json!({step("operating", "other"): "1", step("operation-type", "other"): "repair"});
    pods.patch(name, json!({"metadata": {"labels": labels, "annotations": {"pod.kusionstack.io/available-conditions": expected}}})).await?;
    until_step(&lab, "operate", "other").await?;
    pods.patch(
        name,
        json!({"metadata": {"labels": {step("operating", "other"): null}}}),
    )
    .await?;
    until_step(&lab, "completing", "other").await?;
    until_ready_message(&lab, HOLD).await?;

    let mut history = pods.history().await?;
    set_containers(&lab, on(NEW)).await?;
    until_step(&lab, "completing", "collaset").await?;
    pods.patch(name, json!({"metadata": {"finalizers": [HOLD]}}))
        .await?;
    let states = history
        .until("clean", |all| all.iter().all(is_clean))
        .await?;
    assert_eq!(
        gate_moves(states),
        [("True", false), ("False", false), ("True", true)]
    );
    pods.patch(name, json!({"metadata": {"finalizers": null}}))
        .await
        .map(drop)
}

async fn an_update_costs_four_writes_and_one_event_and_a_label_one_write(lab: Lab) -> Result<()> {
    let (controller, before) = settled(&lab, collaset(1, on(OLD))).await?;
    let stored = || {
        let writes = audit::writes(&lab.cluster, CollaSet, &lab.namespace)?;
        anyhow::Ok(
            writes
                .iter()
                .filter(|write| write.contains(before[0].name()) && write.ends_with(" 200"))
                .count(),
        )
    };
    let changes = [
        json!({"spec": {"containers": on(NEW)}}),
        json!({"metadata": {"labels": {"tier": "1"}}}),
    ];
    // The audit log has the dry run of the image's patch too.
    for ((change, cost), events) in changes.into_iter().zip([1 + 4, 1]).zip(1..) {
        let start = stored()?;
        edit(&lab, json!({"template": change})).await?;
        rolled_out(&lab).await?;
        controller.until_idle_after_reconciles(1.0).await?;
        assert_eq!(stored()? - start, cost);
        let is_ours = |event: &&Value| event.text("/involvedObject/kind") == "CollaSet";
        let all = lab
            .of(EVENT)
            .until_all("it is announced", |all| {
                all.iter().filter(is_ours).count() >= events
            })
            .await?;
        assert_eq!(
            all.iter()
                .filter(is_ours)
                .map(|event| event.text("/reason"))
                .collect::<Vec<_>>(),
            vec!["UpdateTarget"; events]
        );
    }
    Ok(())
}

async fn a_delay_costs_no_write_and_survives_a_restart(lab: Lab) -> Result<()> {
    let (mut controller, before) = settled(&lab, delayed(10)).await?;
    let mut history = lab.of(POD).history().await?;
    set_containers(&lab, on(NEW)).await?;
    until_ready_message(&lab, "operationDelaySeconds").await?;
    controller.until_idle_after_reconciles(1.0).await?;
    let waiting = audit::writes(&lab.cluster, CollaSet, &lab.namespace)?.len();
    controller.stop().await?;
    let _controller = lab.start(CollaSet).await?;

    let states = history
        .until("the image", |all| {
            all[0].text("/spec/containers/0/image") == NEW
        })
        .await?;
    let mut stamps: Vec<_> = states
        .iter()
        .map(|all| all[0].label(&step("operate", "collaset")))
        .filter(|stamp| !stamp.is_empty())
        .collect();
    stamps.dedup();
    assert_eq!(stamps.len(), 1);
    rolled_out(&lab).await?;
    let mut requests = audit::requests(&lab.cluster, CollaSet, &lab.namespace)?;
    requests.retain(|(_, line)| {
        !["get ", "list ", "watch "]
            .iter()
            .any(|verb| line.starts_with(verb))
    });
    let (time, next) = &requests[waiting];
    assert_eq!(*next, format!("patch pods {} 200", before[0].name()));
    assert!(
        time.parse::<Timestamp>()?.as_nanosecond() >= stamps[0].parse::<i128>()? + 10_000_000_000
    );
    Ok(())
}

async fn a_failed_write_on_a_lagging_cache_lets_no_traffic_back(lab: Lab) -> Result<()> {
    let proxy = Proxy::start(&lab).await?;
    let _controller = proxy.spawn(CollaSet, &[])?.ready().await?;
    lab.of(COLLASET).create("s", delayed(300)).await?;
    rolled_out(&lab).await?;
    let mut history = lab.of(POD).history().await?;
    set_containers(&lab, on(NEW)).await?;
    until_ready_message(&lab, "operationDelaySeconds").await?;

    // The next write is the patch of the image. The proxy refuses that patch, and holds the watch
    // from its retry on.
    proxy.schedule(&[(0, Fault::Answer(409)), (1, Fault::HoldWatch("pods"))]);
    edit(
        &lab,
        json!({"updateStrategy": {"operationDelaySeconds": 0}}),
    )
    .await?;
    let states = history
        .until("restarted", |all| {
            status_of(&all[0], "c")["restartCount"] == 1
        })
        .await?;
    let written = states
        .iter()
        .flatten()
        .find(|pod| pod.text("/spec/containers/0/image") == NEW)
        .unwrap();
    assert_eq!(
        [
            &written.condition(GATE)["status"],
            &written.condition("Ready")["status"]
        ],
        ["False"; 2]
    );
    let refused = proxy
        .requests()
        .into_iter()
        .find(|request| request.fault.is_some())
        .unwrap();
    assert!(refused.resource() == "pods" && proxy.is_impaired());

    proxy.heal();
    let states = history
        .until("clean", |all| all.iter().all(is_clean))
        .await?;
    assert_eq!(
        gate_moves(states),
        [("True", false), ("False", false), ("True", true)]
    );
    Ok(())
}

async fn a_rollout_fails_no_request_and_a_bad_image_stops_at_the_limit(lab: Lab) -> Result<()> {
    let mut example = manifests::read(&root().join("examples/collaset-service.yaml"))?;
    let set = example.remove(0);
    lab.apply(example).await?;
    let (_controller, before) = settled(&lab, set.clone()).await?;
    // The test only raises the limit. To lower a limit, the kubelet needs the container's usage,
    // which can be unknown for minutes.
    let with = |image: &str, mebibytes: u32| {
        let mut containers = set.at("/spec/template/spec/containers").clone();
        containers[0]["image"] = json!(image);
        containers[0]["resources"] = json!({
            "requests": {"memory": format!("{}Mi", mebibytes / 2)},
            "limits": {"memory": format!("{mebibytes}Mi")},
        });
        set_containers(&lab, containers)
    };

    let user = async {
        with(NEW, 64).await?;
        let updated = rolled_out(&lab).await?;
        assert_eq!(
            each(&updated, "/status/containerStatuses/0/restartCount"),
            [1; 3]
        );

        with(NEW, 96).await?;
        let resized = rolled_out(&lab).await?;
        assert_eq!(
            each(
                &resized,
                "/status/containerStatuses/0/resources/limits/memory"
            ),
            ["96Mi"; 3]
        );
        assert_eq!(
            each(&resized, "/status/containerStatuses/0/containerID"),
            each(&updated, "/status/containerStatuses/0/containerID")
        );

        let mut history = lab.of(POD).history().await?;
        with(MISSING, 128).await?;
        let stuck = until_ready_message(&lab, "ImagePull").await?;
        assert_eq!(stuck.at("/status/availableReplicas"), 2);
        with(NEW, 128).await?;
        let after = rolled_out(&lab).await?;
        let is_last = |all: &[Value]| {
            all.iter()
                .all(|pod| after.iter().any(|end| end["metadata"] == pod["metadata"]))
        };
        let is_bad = |pod: &&Value| pod.text("/spec/containers/0/image") == MISSING;
        assert_eq!(
            history
                .until("the end", is_last)
                .await?
                .iter()
                .map(|all| all.iter().filter(is_bad).count())
                .max(),
            Some(1)
        );
        Ok(after)
    };
    let after = without_a_failed_request(&lab, "shop", &before, user).await?;
    for pointer in ["/metadata/uid", "/status/podIP"] {
        assert_eq!(each(&after, pointer), each(&before, pointer));
    }
    Ok(())
}
