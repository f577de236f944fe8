//! Tests of how a pod is taken out of service for an update and put back.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! Before an update or a deletion, the controller drains the pod: it sets a readiness gate to
//! false, and waits for the pod's traffic to end. Labels on the pod record each step of such an
//! operation.

use anyhow::Result;
use drover_cluster::images::{MISSING, NEW, OLD};
use drover_e2e::{
    Binary::CollaSet,
    Json, TestEnv, audit, cases,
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
        a_pod_leaves_service_once_for_two_overlapping_operations,
    ],
    Local: [
        an_image_update_costs_four_writes_and_a_label_update_one,
        the_drain_delay_costs_no_write_and_survives_a_controller_restart,
        a_failed_write_on_a_stale_cache_does_not_return_the_pod_to_service_early,
    ],
    LocalKubelet: [a_rollout_fails_no_request_and_a_bad_image_stops_at_max_unavailable],
}

fn set_with_drain_delay(seconds: u32) -> Value {
    let mut set = collaset(1, idle_containers(OLD));
    set["spec"]["updateStrategy"] = json!({"operationDelaySeconds": seconds});
    set
}

async fn until_step(env: &TestEnv, name: &str, id: &str) -> Result<Value> {
    env.api(POD)
        .until_any(name, |pod| {
            !pod.label(&lifecycle_label(name, id)).is_empty()
        })
        .await
}

fn assert_untouched(before: &Value, after: &Value) {
    assert_eq!(
        (after.at("/metadata/generation"), after.uid()),
        (before.at("/metadata/generation"), before.uid())
    );
    assert_eq!(container_status(after, "c")["restartCount"], 0);
}

/// Checks that the pod's readiness gate turned false once, before the container restarted, and
/// turned true again only after the restart.
#[track_caller]
fn assert_restarted_only_while_out_of_service(states: &[Vec<Value>]) {
    let is_restarted = |pod: &Value| container_status(pod, "c")["restartCount"] == 1;
    let mut gate_and_restart: Vec<_> = states
        .iter()
        .flatten()
        .map(|pod| {
            (
                pod.condition(READINESS_GATE).text("/status"),
                is_restarted(pod),
            )
        })
        .collect();
    gate_and_restart.dedup_by_key(|(gate, _)| *gate);
    assert_eq!(
        gate_and_restart,
        [("True", false), ("False", false), ("True", true)]
    );
}

async fn a_rollback_while_the_pod_drains_restarts_nothing(env: TestEnv) -> Result<()> {
    let (_controller, before) = start_with_set(&env, set_with_drain_delay(300)).await?;
    for (finalizers, reached) in [
        (json!([TRAFFIC_FINALIZER]), "preparing"),
        (json!([]), "operate"),
    ] {
        env.api(POD)
            .patch(
                before[0].name(),
                json!({"metadata": {"finalizers": finalizers}}),
            )
            .await?;
        set_containers(&env, idle_containers(NEW)).await?;
        until_step(&env, reached, "collaset").await?;
        set_containers(&env, idle_containers(OLD)).await?;
        assert_untouched(&before[0], &until_rolled_out(&env).await?[0]);
    }
    Ok(())
}

async fn a_rollback_while_the_controller_is_down_restarts_nothing(env: TestEnv) -> Result<()> {
    let (mut controller, before) = start_with_set(&env, set_with_drain_delay(300)).await?;
    set_containers(&env, idle_containers(NEW)).await?;
    until_step(&env, "operate", "collaset").await?;
    controller.stop().await?;
    set_containers(&env, idle_containers(OLD)).await?;
    let long_ago = json!({"metadata": {"labels": {lifecycle_label("operate", "collaset"): "1"}}});
    env.api(POD).patch(before[0].name(), long_ago).await?;
    let _controller = env.start(CollaSet).await?;
    assert_untouched(&before[0], &until_rolled_out(&env).await?[0]);
    Ok(())
}

async fn a_pod_leaves_service_once_for_two_overlapping_operations(env: TestEnv) -> Result<()> {
    let (_controller, before) = start_with_set(&env, collaset(1, idle_containers(OLD))).await?;
    let (pods, name) = (env.api(POD), before[0].name());
    let expected = json!({"expectedFinalizers": {"balancer": TRAFFIC_FINALIZER}}).to_string();
    let labels = json!({lifecycle_label("operating", "other"): "1", lifecycle_label("operation-type", "other"): "repair"});
    pods.patch(name, json!({"metadata": {"labels": labels, "annotations": {"pod.kusionstack.io/available-conditions": expected}}})).await?;
    until_step(&env, "operate", "other").await?;
    pods.patch(
        name,
        json!({"metadata": {"labels": {lifecycle_label("operating", "other"): null}}}),
    )
    .await?;
    until_step(&env, "completing", "other").await?;
    until_ready_message(&env, TRAFFIC_FINALIZER).await?;

    let mut history = pod_history(&env).await?;
    set_containers(&env, idle_containers(NEW)).await?;
    until_step(&env, "completing", "collaset").await?;
    pods.patch(
        name,
        json!({"metadata": {"finalizers": [TRAFFIC_FINALIZER]}}),
    )
    .await?;
    let states = history
        .until("the pod is back in service", |all| {
            all.iter().all(is_fully_in_service)
        })
        .await?;
    assert_restarted_only_while_out_of_service(states);
    pods.patch(name, json!({"metadata": {"finalizers": null}}))
        .await
        .map(drop)
}

async fn an_image_update_costs_four_writes_and_a_label_update_one(env: TestEnv) -> Result<()> {
    let (controller, before) = start_with_set(&env, collaset(1, idle_containers(OLD))).await?;
    let stored = || {
        let writes = audit::writes(&env.cluster, CollaSet, &env.namespace)?;
        anyhow::Ok(
            writes
                .iter()
                .filter(|write| write.contains(before[0].name()) && write.ends_with(" 200"))
                .count(),
        )
    };
    let changes = [
        json!({"spec": {"containers": idle_containers(NEW)}}),
        json!({"metadata": {"labels": {"tier": "1"}}}),
    ];
    // The audit log has the dry run of the image's patch too.
    for ((change, cost), events) in changes.into_iter().zip([1 + 4, 1]).zip(1..) {
        let start = stored()?;
        patch_spec(&env, json!({"template": change})).await?;
        until_rolled_out(&env).await?;
        controller.until_idle_after_reconciles(1.0).await?;
        assert_eq!(stored()? - start, cost);
        let is_about_the_set = |event: &&Value| event.text("/involvedObject/kind") == "CollaSet";
        let all = env
            .api(EVENT)
            .until_all("the update has an event", |all| {
                all.iter().filter(is_about_the_set).count() >= events
            })
            .await?;
        assert_eq!(
            all.iter()
                .filter(is_about_the_set)
                .map(|event| event.text("/reason"))
                .collect::<Vec<_>>(),
            vec!["UpdateTarget"; events]
        );
    }
    Ok(())
}

async fn the_drain_delay_costs_no_write_and_survives_a_controller_restart(
    env: TestEnv,
) -> Result<()> {
    let (mut controller, before) = start_with_set(&env, set_with_drain_delay(10)).await?;
    let mut history = pod_history(&env).await?;
    set_containers(&env, idle_containers(NEW)).await?;
    until_ready_message(&env, "operationDelaySeconds").await?;
    controller.until_idle_after_reconciles(1.0).await?;
    let waiting = audit::writes(&env.cluster, CollaSet, &env.namespace)?.len();
    controller.stop().await?;
    let _controller = env.start(CollaSet).await?;

    let states = history
        .until("the pod has the new image", |all| {
            all[0].text("/spec/containers/0/image") == NEW
        })
        .await?;
    let mut timestamps: Vec<_> = states
        .iter()
        .map(|all| all[0].label(&lifecycle_label("operate", "collaset")))
        .filter(|timestamp| !timestamp.is_empty())
        .collect();
    timestamps.dedup();
    assert_eq!(timestamps.len(), 1);
    until_rolled_out(&env).await?;
    let mut requests = audit::requests(&env.cluster, CollaSet, &env.namespace)?;
    requests.retain(|(_, line)| {
        !["get ", "list ", "watch "]
            .iter()
            .any(|verb| line.starts_with(verb))
    });
    let (time, next) = &requests[waiting];
    assert_eq!(*next, format!("patch pods {} 200", before[0].name()));
    assert!(
        time.parse::<Timestamp>()?.as_nanosecond()
            >= timestamps[0].parse::<i128>()? + 10_000_000_000
    );
    Ok(())
}

async fn a_failed_write_on_a_stale_cache_does_not_return_the_pod_to_service_early(
    env: TestEnv,
) -> Result<()> {
    let proxy = Proxy::start(&env).await?;
    let _controller = proxy.spawn(CollaSet, &[])?.ready().await?;
    env.api(COLLASET)
        .create("s", set_with_drain_delay(300))
        .await?;
    until_rolled_out(&env).await?;
    let mut history = pod_history(&env).await?;
    set_containers(&env, idle_containers(NEW)).await?;
    until_ready_message(&env, "operationDelaySeconds").await?;

    // The next write is the patch of the image. The proxy refuses that patch, and holds back the
    // pods' watch events from the patch's retry on.
    proxy.schedule(&[(0, Fault::Answer(409)), (1, Fault::HoldWatch("pods"))]);
    patch_spec(
        &env,
        json!({"updateStrategy": {"operationDelaySeconds": 0}}),
    )
    .await?;
    let states = history
        .until("the container has restarted", |all| {
            container_status(&all[0], "c")["restartCount"] == 1
        })
        .await?;
    let written = states
        .iter()
        .flatten()
        .find(|pod| pod.text("/spec/containers/0/image") == NEW)
        .unwrap();
    assert_eq!(
        [
            &written.condition(READINESS_GATE)["status"],
            &written.condition("Ready")["status"]
        ],
        ["False"; 2]
    );
    let refused = proxy
        .requests()
        .into_iter()
        .find(|request| request.fault.is_some())
        .unwrap();
    assert!(refused.resource() == "pods" && proxy.has_lasting_fault());

    proxy.end_lasting_faults();
    let states = history
        .until("the pod is back in service", |all| {
            all.iter().all(is_fully_in_service)
        })
        .await?;
    assert_restarted_only_while_out_of_service(states);
    Ok(())
}

async fn a_rollout_fails_no_request_and_a_bad_image_stops_at_max_unavailable(
    env: TestEnv,
) -> Result<()> {
    let mut example = manifests::read(&root().join("examples/collaset-service.yaml"))?;
    let set = example.remove(0);
    env.apply(example).await?;
    let (_controller, before) = start_with_set(&env, set.clone()).await?;
    // The test only raises the limit. To lower a limit, the kubelet needs the container's usage,
    // which can be unknown for minutes.
    let set_image_and_memory = |image: &str, mebibytes: u32| {
        let mut containers = set.at("/spec/template/spec/containers").clone();
        containers[0]["image"] = json!(image);
        containers[0]["resources"] = json!({
            "requests": {"memory": format!("{}Mi", mebibytes / 2)},
            "limits": {"memory": format!("{mebibytes}Mi")},
        });
        set_containers(&env, containers)
    };

    let updates = async {
        set_image_and_memory(NEW, 64).await?;
        let updated = until_rolled_out(&env).await?;
        assert_eq!(
            values_at(&updated, "/status/containerStatuses/0/restartCount"),
            [1; 3]
        );

        set_image_and_memory(NEW, 96).await?;
        let resized = until_rolled_out(&env).await?;
        assert_eq!(
            values_at(
                &resized,
                "/status/containerStatuses/0/resources/limits/memory"
            ),
            ["96Mi"; 3]
        );
        assert_eq!(
            values_at(&resized, "/status/containerStatuses/0/containerID"),
            values_at(&updated, "/status/containerStatuses/0/containerID")
        );

        let mut history = pod_history(&env).await?;
        // The pod stays in service unless the pull is left to the update itself.
        patch_spec(
            &env,
            json!({"updateStrategy": {"prePull": {"enabled": false}}}),
        )
        .await?;
        set_image_and_memory(MISSING, 128).await?;
        let stuck = until_ready_message(&env, "ImagePull").await?;
        assert_eq!(stuck.at("/status/availableReplicas"), 2);
        set_image_and_memory(NEW, 128).await?;
        let after = until_rolled_out(&env).await?;
        let is_final_state = |all: &[Value]| {
            all.iter()
                .all(|pod| after.iter().any(|end| end["metadata"] == pod["metadata"]))
        };
        let is_bad = |pod: &&Value| pod.text("/spec/containers/0/image") == MISSING;
        assert_eq!(
            history
                .until("all are in their final state", is_final_state)
                .await?
                .iter()
                .map(|all| all.iter().filter(is_bad).count())
                .max(),
            Some(1)
        );
        Ok(after)
    };
    let after = without_a_failed_request(&env, "shop", &before, updates).await?;
    for pointer in ["/metadata/uid", "/status/podIP"] {
        assert_eq!(values_at(&after, pointer), values_at(&before, pointer));
    }
    Ok(())
}
