//! Tests of claimed pods that end, or that a PodDisruptionBudget, the garbage collector or their
//! former ReplicaSet acts on.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{Binary::ClaimSet, Json, Lab, cases, fixtures::*, kinds::*, poll};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Config,
    api::{Api, DeleteParams, EvictParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::{Value, json};

use crate::claimset::{NO_DELAYS, PHASE, held_pods, migrate_from, score, until_phase};

cases! {
    Namespace: [
        a_budget_allows_one_eviction_from_a_set_until_the_claim_is_replaced,
        a_budget_counts_each_lone_claim_once_also_while_one_migrates,
        a_foreground_or_forced_deletion_waits_for_the_drain,
        the_pods_of_an_orphaned_set_pass_to_their_claims,
        a_deployment_whose_selector_lacks_the_phase_does_not_take_back_a_draining_pod,
        another_workloads_pod_serves_one_claim_only,
    ],
    Kubelet: [
        a_claim_whose_container_has_ended_for_good_is_lost_and_gives_up_its_pod,
        an_idle_pod_whose_container_has_ended_for_good_is_deleted_after_a_delay,
    ],
}

const POOL_NAME: &str = "warm";

/// A Deployment of `replicas` pods, whose selector has these labels.
async fn add_pool(lab: &Lab, replicas: usize, selected: Value) -> Result<()> {
    let pool = json!({"replicas": replicas, "selector": {"matchLabels": selected}, "template": idle_pool_pod()});
    lab.of(DEPLOYMENT)
        .create(POOL_NAME, spec(pool))
        .await
        .map(drop)
}

fn with_phase() -> Value {
    json!({"pool": "a", PHASE: "Idle"})
}

async fn scale_pool(lab: &Lab, replicas: usize) -> Result<()> {
    lab.of(DEPLOYMENT)
        .patch(POOL_NAME, spec(json!({"replicas": replicas})))
        .await?;
    let is_scaled = |all: &[Value]| {
        let idle: Vec<_> = all
            .iter()
            .filter(|pod| pod.label(PHASE) == "Idle")
            .collect();
        idle.len() == replicas && idle.iter().all(|pod| pod.is("Ready"))
    };
    lab.of(POD)
        .until_all("the pool is scaled", is_scaled)
        .await
        .map(drop)
}

/// Creates a claim, and returns its pod's name.
async fn bind(lab: &Lab, name: &str) -> Result<String> {
    lab.of(CLAIM).create(name, claim()).await?;
    Ok(lab
        .of(CLAIM)
        .until_is(name, "Ready")
        .await?
        .text("/spec/podName")
        .to_owned())
}

async fn add_budget(lab: &Lab) -> Result<()> {
    let budget = json!({"maxUnavailable": 1, "selector": {"matchLabels": {PHASE: "Bound"}}});
    lab.of(DISRUPTION_BUDGET).create("b", spec(budget)).await?;
    // The disruption controller discovers a new CRD within 30 s, and syncs a budget again only when
    // the budget changes.
    let is_counted = || async {
        let second = jiff::Timestamp::now().as_second().to_string();
        let touch = json!({"metadata": {"annotations": {"test.drover.dev/second": second}}});
        let budget = lab.of(DISRUPTION_BUDGET).patch("b", touch).await?;
        Ok((budget.at("/status/expectedPods").as_u64() > Some(0)).then_some(()))
    };
    poll("the budget to be counted", is_counted).await
}

/// Waits for the budget's expected pods, healthy pods and allowed disruptions.
async fn until_budget(lab: &Lab, counts: [u64; 3]) -> Result<()> {
    let has_them = |budget: &Value| {
        ["expectedPods", "currentHealthy", "disruptionsAllowed"]
            .map(|count| &budget["status"][count])
            == counts
    };
    lab.of(DISRUPTION_BUDGET)
        .until("b", &format!("counts {counts:?}"), has_them)
        .await
        .map(drop)
}

/// Whether the eviction was allowed.
async fn evict(lab: &Lab, pod: &str) -> Result<bool> {
    // The shared client would retry a refusal for minutes.
    let kubeconfig = Kubeconfig::read_from(lab.cluster.kubeconfig())?;
    let mut config =
        Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    config.default_retry = false;
    let pods = Api::<Pod>::namespaced(config.try_into()?, &lab.namespace);
    match pods.evict(pod, &EvictParams::default()).await {
        Ok(_) => Ok(true),
        Err(kube::Error::Api(status)) if status.code == 429 => Ok(false),
        Err(error) => Err(error.into()),
    }
}

fn controller_kind(pod: &Value) -> &str {
    let controller = pod
        .list("/metadata/ownerReferences")
        .iter()
        .find(|owner| owner["controller"] == true);
    controller.map_or("", |owner| owner.text("/kind"))
}

async fn a_budget_allows_one_eviction_from_a_set_until_the_claim_is_replaced(
    lab: Lab,
) -> Result<()> {
    let _controller = lab.start_with(ClaimSet, NO_DELAYS).await?;
    add_pool(&lab, 3, with_phase()).await?;
    lab.of(CLAIM_SET).create("s", claim_set(3)).await?;
    lab.of(CLAIM_SET).until_is("s", "Ready").await?;
    add_budget(&lab).await?;
    until_budget(&lab, [3, 3, 1]).await?;

    // A pod that drains is neither expected nor healthy.
    for pod in held_pods(&lab.of(CLAIM).all().await?) {
        lab.of(POD).patch(pod, score("1")).await?;
    }
    lab.of(CLAIM_SET)
        .patch("s", spec(json!({"replicas": 2})))
        .await?;
    lab.of(POD)
        .until_any("one drains", |pod| pod.label(PHASE) == "Draining")
        .await?;
    until_budget(&lab, [2, 2, 1]).await?;

    scale_pool(&lab, 0).await?;
    let claims = lab
        .of(CLAIM)
        .until_all("two are left", |all| all.len() == 2)
        .await?;
    let pods = held_pods(&claims);
    assert!(evict(&lab, pods[0]).await?);
    lab.of(POD).until_gone(pods[0]).await?;
    lab.of(CLAIM)
        .until_any("a new claim waits", |claim| {
            claim.text("/status/phase") == "Pending"
        })
        .await?;
    until_budget(&lab, [2, 1, 0]).await?;
    assert!(!evict(&lab, pods[1]).await?);

    scale_pool(&lab, 1).await?;
    until_budget(&lab, [2, 2, 1]).await?;
    assert!(evict(&lab, pods[1]).await?);
    Ok(())
}

async fn a_budget_counts_each_lone_claim_once_also_while_one_migrates(lab: Lab) -> Result<()> {
    let mut controller = lab.start_with(ClaimSet, &["--migration-delay=1h"]).await?;
    add_pool(&lab, 1, with_phase()).await?;
    let (source, other) = (bind(&lab, "a").await?, bind(&lab, "b").await?);
    add_budget(&lab).await?;
    until_budget(&lab, [2, 2, 1]).await?;
    let scaled = lab
        .of(CLAIM)
        .patch_subresource("a", "scale", spec(json!({"replicas": 2})))
        .await;
    assert!(scaled.unwrap_err().to_string().contains("holds one pod"));

    let is_idle = |pod: &Value| pod.label(PHASE) == "Idle" && pod.is("Ready");
    let target = lab.of(POD).until_any("an idle pod", is_idle).await?;
    lab.of(POD).patch(&source, score("1")).await?;
    lab.of(CLAIM)
        .patch("a", migrate_from(&source, target.name()))
        .await?;
    until_budget(&lab, [2, 3, 2]).await?;
    controller.stop().await?;
    let _controller = lab.start_with(ClaimSet, NO_DELAYS).await?;
    until_phase(&lab, &source, "Draining").await?;
    until_budget(&lab, [2, 2, 1]).await?;

    // The finalizer keeps the evicted pod terminating.
    lab.of(POD)
        .patch(
            &other,
            json!({"metadata": {"finalizers": ["test.drover.dev/hold"]}}),
        )
        .await?;
    assert!(evict(&lab, &other).await?);
    until_budget(&lab, [2, 1, 0]).await?;
    assert!(!evict(&lab, target.name()).await?);
    lab.of(POD)
        .patch(&other, json!({"metadata": {"finalizers": null}}))
        .await
        .map(drop)
}

async fn a_foreground_or_forced_deletion_waits_for_the_drain(lab: Lab) -> Result<()> {
    let mut controller = lab.start(ClaimSet).await?;
    add_pool(&lab, 3, with_phase()).await?;
    lab.of(CLAIM_SET).create("s", claim_set(1)).await?;
    lab.of(CLAIM_SET).until_is("s", "Ready").await?;
    bind(&lab, "foreground").await?;
    bind(&lab, "forced").await?;
    let claims = lab.of(CLAIM).all().await?;
    for pod in held_pods(&claims) {
        lab.of(POD).patch(pod, score("1")).await?;
    }

    // With the controller stopped, the garbage collector is the first to act.
    controller.stop().await?;
    lab.of(CLAIM_SET)
        .delete_with("s", &DeleteParams::foreground())
        .await?;
    lab.of(CLAIM)
        .delete_with("foreground", &DeleteParams::foreground())
        .await?;
    lab.of(CLAIM).force_delete("forced").await?;
    for name in held_pods(&claims) {
        let is_collected = |all: &[Value]| {
            all.iter().all(|pod| {
                pod.name() != name || pod.is_terminating() || controller_kind(pod).is_empty()
            })
        };
        lab.of(POD)
            .until_all("the garbage collector has acted", is_collected)
            .await?;
        assert!(!lab.of(POD).get(name).await?.is_terminating(), "{name}");
    }
    let _controller = lab.start_with(ClaimSet, NO_DELAYS).await?;
    lab.of(CLAIM)
        .until_all("none is left", <[Value]>::is_empty)
        .await?;
    for name in held_pods(&claims) {
        assert!(
            !until_phase(&lab, name, "Draining").await?.is_terminating(),
            "{name}"
        );
        lab.of(POD).patch(name, score("0")).await?;
        lab.of(POD).until_gone(name).await?;
    }
    Ok(())
}

async fn the_pods_of_an_orphaned_set_pass_to_their_claims(lab: Lab) -> Result<()> {
    let _controller = lab.start(ClaimSet).await?;
    add_pool(&lab, 1, json!({"pool": "a"})).await?;
    lab.of(CLAIM_SET).create("s", claim_set(1)).await?;
    let set = lab.of(CLAIM_SET).until_is("s", "Ready").await?;
    let pod = lab
        .of(POD)
        .until_any("one is bound", |pod| pod.label(PHASE) == "Bound")
        .await?;
    assert_eq!(pod.text("/metadata/ownerReferences/0/uid"), set.uid());

    lab.of(DEPLOYMENT).delete(POOL_NAME).await?;
    lab.orphan(CLAIM_SET, "s", CLAIM).await?;
    let is_the_claims = |pod: &Value| {
        controller_kind(pod) == "CNClaim" && pod.list("/metadata/ownerReferences").len() == 1
    };
    assert!(
        !lab.of(POD)
            .until(pod.name(), "is its claim's alone", is_the_claims)
            .await?
            .is_terminating()
    );
    Ok(())
}

async fn a_deployment_whose_selector_lacks_the_phase_does_not_take_back_a_draining_pod(
    lab: Lab,
) -> Result<()> {
    let _controller = lab.start_with(ClaimSet, NO_DELAYS).await?;
    add_pool(&lab, 1, json!({"pool": "a"})).await?;
    let name = bind(&lab, "a").await?;
    lab.of(POD).patch(&name, score("1")).await?;
    lab.of(CLAIM).delete("a").await?;
    until_phase(&lab, &name, "Draining").await?;

    // The ReplicaSet then deletes every pod that it owns.
    scale_pool(&lab, 0).await?;
    lab.of(REPLICA_SET)
        .until_any("it is empty", |set| set.at("/status/replicas") == 0)
        .await?;
    let pod = lab.of(POD).get(&name).await?;
    assert_eq!((controller_kind(&pod), pod.is_terminating()), ("", false));
    Ok(())
}

async fn another_workloads_pod_serves_one_claim_only(lab: Lab) -> Result<()> {
    let _controller = lab.start_with(ClaimSet, NO_DELAYS).await?;
    let pool = json!({"replicas": 1, "selector": {"matchLabels": with_phase()}, "template": idle_pool_pod()});
    lab.of(REPLICA_SET).create(POOL_NAME, spec(pool)).await?;
    let name = bind(&lab, "a").await?;
    let mut history = lab.of(POD).history().await?;
    lab.of(CLAIM).delete("a").await?;
    let is_reused = |all: &[Value]| {
        all.iter()
            .any(|pod| pod.name() == name && pod.label(PHASE) == "Idle")
    };
    history
        .until("the drain ends", |all| {
            is_reused(all) || !names(all).contains(&&*name)
        })
        .await?;
    assert!(!is_reused(&history.latest()));
    Ok(())
}

/// A pool's pod that stays `Running` after its container `worker` has run `script`.
fn pod_with_worker(script: &str) -> Value {
    let mut pod = idle_pool_pod();
    pod["spec"]["restartPolicy"] = json!("Never");
    pod["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(container("worker", images::NEW, script));
    pod
}

async fn a_claim_whose_container_has_ended_for_good_is_lost_and_gives_up_its_pod(
    lab: Lab,
) -> Result<()> {
    let _controller = lab.start(ClaimSet).await?;
    let pod = pod_with_worker("until [ -e /tmp/end ]; do sleep 1; done; exit 3");
    lab.of(POD).create("lone", pod.clone()).await?;
    bind(&lab, "a").await?;
    lab.of(POD).create("first", pod.clone()).await?;
    lab.of(CLAIM_SET).create("s", claim_set(1)).await?;
    lab.of(CLAIM_SET).until_is("s", "Ready").await?;
    lab.of(POD).create("second", pod).await?;

    for name in ["lone", "first"] {
        lab.exec(name, "worker", "touch /tmp/end").await?;
    }
    let lost = lab.of(CLAIM).until_is("a", "Stalled").await?;
    assert_eq!(
        [
            lost.text("/status/phase"),
            lost.condition("Stalled").text("/reason")
        ],
        ["Lost", "PodEnded"]
    );
    assert!(
        lost.condition("Stalled")
            .text("/message")
            .contains("\"worker\" exited with code 3"),
        "{lost}"
    );
    assert_eq!(
        until_phase(&lab, "lone", "Draining")
            .await?
            .text("/status/phase"),
        "Running"
    );
    lab.of(CLAIM)
        .until_all("the set has another pod", |all| {
            held_pods(all) == ["second"]
        })
        .await
        .map(drop)
}

async fn an_idle_pod_whose_container_has_ended_for_good_is_deleted_after_a_delay(
    lab: Lab,
) -> Result<()> {
    let _controller = lab.start(ClaimSet).await?;
    // Among the built-in workloads only a Job allows this restart policy, so a ConfigMap plays the
    // owner.
    let workload = lab.of(CONFIG_MAP).create(POOL_NAME, json!({})).await?;
    let mut pod = pod_with_worker("exit 3");
    pod["metadata"]["ownerReferences"] = json!([
        {"apiVersion": "v1", "kind": "ConfigMap", "name": POOL_NAME, "uid": workload.uid(), "controller": true},
    ]);
    lab.of(POD).create("p", pod).await?;
    let has_ended = |pod: &Value| {
        pod.at("/status/containerStatuses/1/state/terminated")
            .is_object()
    };
    let pod = lab
        .of(POD)
        .until_any("its worker has ended", has_ended)
        .await?;
    lab.of(CLAIM).create("a", claim()).await?;
    let says_why = |claim: &Value| {
        claim
            .condition("Ready")
            .text("/message")
            .contains("exited with code 3")
    };
    lab.of(CLAIM)
        .until("a", "names the error", says_why)
        .await?;

    lab.of(POD).until_gone(pod.name()).await?;
    let created: jiff::Timestamp = pod.text("/metadata/creationTimestamp").parse()?;
    assert!(jiff::Timestamp::now().duration_since(created).as_secs() >= 30);
    Ok(())
}
