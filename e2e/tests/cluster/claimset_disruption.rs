//! Tests of claimed pods that end, or that a PodDisruptionBudget, the garbage collector or their
//! former ReplicaSet acts on.
//!
//! A claim is a CNClaim, MatrixOne's resource that is bound to one pod from a pool of labelled idle
//! pods. A claim set (CNClaimSet) keeps a number of claims. A pod that a claim has released drains,
//! which means that the controller waits for its work to end. A migration moves a claim to another
//! pod.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{Binary::ClaimSet, Json, TestEnv, cases, fixtures::*, kinds::*, poll};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Config,
    api::{Api, DeleteParams, EvictParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::{Value, json};

use crate::claimset::{
    NO_DELAYS, PHASE_LABEL, bound_pod_names, migrate_from, score_patch, until_pool_phase,
};

cases! {
    Namespace: [
        a_budget_allows_one_eviction_from_a_set_until_the_claim_is_replaced,
        a_budget_expects_one_pod_for_each_claim_without_a_set_even_during_a_migration,
        a_foreground_or_forced_deletion_waits_for_the_drain,
        the_pods_of_an_orphaned_set_pass_to_their_claims,
        a_deployment_whose_selector_lacks_the_phase_does_not_take_back_a_draining_pod,
        another_workloads_pod_serves_one_claim_only,
    ],
    Kubelet: [
        a_claim_whose_container_will_not_restart_is_lost_and_releases_its_pod,
        an_idle_pod_whose_container_will_not_restart_is_deleted_after_a_delay,
    ],
}

const POOL_NAME: &str = "warm";

/// Creates a Deployment of `replicas` pods, whose selector has these labels.
async fn add_pool(env: &TestEnv, replicas: usize, selected: Value) -> Result<()> {
    let pool = json!({"replicas": replicas, "selector": {"matchLabels": selected}, "template": idle_pool_pod()});
    env.api(DEPLOYMENT)
        .create(POOL_NAME, spec(pool))
        .await
        .map(drop)
}

fn selector_with_phase() -> Value {
    json!({"pool": "a", PHASE_LABEL: "Idle"})
}

async fn scale_pool(env: &TestEnv, replicas: usize) -> Result<()> {
    env.api(DEPLOYMENT)
        .patch(POOL_NAME, spec(json!({"replicas": replicas})))
        .await?;
    let is_scaled = |all: &[Value]| {
        let idle: Vec<_> = all
            .iter()
            .filter(|pod| pod.label(PHASE_LABEL) == "Idle")
            .collect();
        idle.len() == replicas && idle.iter().all(|pod| pod.is("Ready"))
    };
    env.api(POD)
        .until_all("the pool is scaled", is_scaled)
        .await
        .map(drop)
}

/// Creates a claim, and returns its pod's name.
async fn bind(env: &TestEnv, name: &str) -> Result<String> {
    env.api(CLAIM).create(name, claim()).await?;
    Ok(env
        .api(CLAIM)
        .until_is(name, "Ready")
        .await?
        .text("/spec/podName")
        .to_owned())
}

async fn add_budget(env: &TestEnv) -> Result<()> {
    let budget = json!({"maxUnavailable": 1, "selector": {"matchLabels": {PHASE_LABEL: "Bound"}}});
    env.api(DISRUPTION_BUDGET).create("b", spec(budget)).await?;
    // The disruption controller discovers a new CRD within 30 s, and syncs a budget again only when
    // the budget changes.
    let is_counted = || async {
        let second = jiff::Timestamp::now().as_second().to_string();
        let touch = json!({"metadata": {"annotations": {"test.drover.dev/second": second}}});
        let budget = env.api(DISRUPTION_BUDGET).patch("b", touch).await?;
        Ok((budget.at("/status/expectedPods").as_u64() > Some(0)).then_some(()))
    };
    poll("the budget to be counted", is_counted).await
}

/// Waits for the budget's expected pods, healthy pods and allowed disruptions.
async fn until_expected_healthy_allowed(env: &TestEnv, counts: [u64; 3]) -> Result<()> {
    let has_counts = |budget: &Value| {
        ["expectedPods", "currentHealthy", "disruptionsAllowed"]
            .map(|count| &budget["status"][count])
            == counts
    };
    env.api(DISRUPTION_BUDGET)
        .until("b", &format!("counts {counts:?}"), has_counts)
        .await
        .map(drop)
}

/// Evicts a pod, and returns whether the eviction was allowed.
async fn evict(env: &TestEnv, pod: &str) -> Result<bool> {
    // The shared client would retry a refusal for minutes.
    let kubeconfig = Kubeconfig::read_from(env.cluster.kubeconfig())?;
    let mut config =
        Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    config.default_retry = false;
    let pods = Api::<Pod>::namespaced(config.try_into()?, &env.namespace);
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
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    add_pool(&env, 3, selector_with_phase()).await?;
    env.api(CLAIM_SET).create("s", claim_set(3)).await?;
    env.api(CLAIM_SET).until_is("s", "Ready").await?;
    add_budget(&env).await?;
    until_expected_healthy_allowed(&env, [3, 3, 1]).await?;

    // A pod that drains is neither expected nor healthy.
    for pod in bound_pod_names(&env.api(CLAIM).all().await?) {
        env.api(POD).patch(pod, score_patch("1")).await?;
    }
    env.api(CLAIM_SET)
        .patch("s", spec(json!({"replicas": 2})))
        .await?;
    env.api(POD)
        .until_any("one drains", |pod| pod.label(PHASE_LABEL) == "Draining")
        .await?;
    until_expected_healthy_allowed(&env, [2, 2, 1]).await?;

    scale_pool(&env, 0).await?;
    let claims = env
        .api(CLAIM)
        .until_all("two are left", |all| all.len() == 2)
        .await?;
    let pods = bound_pod_names(&claims);
    assert!(evict(&env, pods[0]).await?);
    env.api(POD).until_gone(pods[0]).await?;
    env.api(CLAIM)
        .until_any("a new claim waits", |claim| {
            claim.text("/status/phase") == "Pending"
        })
        .await?;
    until_expected_healthy_allowed(&env, [2, 1, 0]).await?;
    assert!(!evict(&env, pods[1]).await?);

    scale_pool(&env, 1).await?;
    until_expected_healthy_allowed(&env, [2, 2, 1]).await?;
    assert!(evict(&env, pods[1]).await?);
    Ok(())
}

async fn a_budget_expects_one_pod_for_each_claim_without_a_set_even_during_a_migration(
    env: TestEnv,
) -> Result<()> {
    let mut controller = env.start_with(ClaimSet, &["--migration-delay=1h"]).await?;
    add_pool(&env, 1, selector_with_phase()).await?;
    let (source, other) = (bind(&env, "a").await?, bind(&env, "b").await?);
    add_budget(&env).await?;
    until_expected_healthy_allowed(&env, [2, 2, 1]).await?;
    let scaled = env
        .api(CLAIM)
        .patch_subresource("a", "scale", spec(json!({"replicas": 2})))
        .await;
    assert!(scaled.unwrap_err().to_string().contains("holds one pod"));

    let is_idle = |pod: &Value| pod.label(PHASE_LABEL) == "Idle" && pod.is("Ready");
    let target = env
        .api(POD)
        .until_any("one is idle and ready", is_idle)
        .await?;
    env.api(POD).patch(&source, score_patch("1")).await?;
    env.api(CLAIM)
        .patch("a", migrate_from(&source, target.name()))
        .await?;
    until_expected_healthy_allowed(&env, [2, 3, 2]).await?;
    controller.stop().await?;
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    until_pool_phase(&env, &source, "Draining").await?;
    until_expected_healthy_allowed(&env, [2, 2, 1]).await?;

    // The finalizer keeps the evicted pod terminating.
    env.api(POD)
        .patch(
            &other,
            json!({"metadata": {"finalizers": ["test.drover.dev/hold"]}}),
        )
        .await?;
    assert!(evict(&env, &other).await?);
    until_expected_healthy_allowed(&env, [2, 1, 0]).await?;
    assert!(!evict(&env, target.name()).await?);
    env.api(POD)
        .patch(&other, json!({"metadata": {"finalizers": null}}))
        .await
        .map(drop)
}

async fn a_foreground_or_forced_deletion_waits_for_the_drain(env: TestEnv) -> Result<()> {
    let mut controller = env.start(ClaimSet).await?;
    add_pool(&env, 3, selector_with_phase()).await?;
    env.api(CLAIM_SET).create("s", claim_set(1)).await?;
    env.api(CLAIM_SET).until_is("s", "Ready").await?;
    bind(&env, "foreground").await?;
    bind(&env, "forced").await?;
    let claims = env.api(CLAIM).all().await?;
    for pod in bound_pod_names(&claims) {
        env.api(POD).patch(pod, score_patch("1")).await?;
    }

    // With the controller stopped, the garbage collector is the first to act.
    controller.stop().await?;
    env.api(CLAIM_SET)
        .delete_with("s", &DeleteParams::foreground())
        .await?;
    env.api(CLAIM)
        .delete_with("foreground", &DeleteParams::foreground())
        .await?;
    env.api(CLAIM).force_delete("forced").await?;
    for name in bound_pod_names(&claims) {
        let is_collected = |all: &[Value]| {
            all.iter().all(|pod| {
                pod.name() != name || pod.is_terminating() || controller_kind(pod).is_empty()
            })
        };
        env.api(POD)
            .until_all("the garbage collector has acted", is_collected)
            .await?;
        assert!(!env.api(POD).get(name).await?.is_terminating(), "{name}");
    }
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    env.api(CLAIM)
        .until_all("none is left", <[Value]>::is_empty)
        .await?;
    for name in bound_pod_names(&claims) {
        assert!(
            !until_pool_phase(&env, name, "Draining")
                .await?
                .is_terminating(),
            "{name}"
        );
        env.api(POD).patch(name, score_patch("0")).await?;
        env.api(POD).until_gone(name).await?;
    }
    Ok(())
}

async fn the_pods_of_an_orphaned_set_pass_to_their_claims(env: TestEnv) -> Result<()> {
    let _controller = env.start(ClaimSet).await?;
    add_pool(&env, 1, json!({"pool": "a"})).await?;
    env.api(CLAIM_SET).create("s", claim_set(1)).await?;
    let set = env.api(CLAIM_SET).until_is("s", "Ready").await?;
    let pod = env
        .api(POD)
        .until_any("one is bound", |pod| pod.label(PHASE_LABEL) == "Bound")
        .await?;
    assert_eq!(pod.text("/metadata/ownerReferences/0/uid"), set.uid());

    env.api(DEPLOYMENT).delete(POOL_NAME).await?;
    env.orphan(CLAIM_SET, "s", CLAIM).await?;
    let is_owned_only_by_claim = |pod: &Value| {
        controller_kind(pod) == "CNClaim" && pod.list("/metadata/ownerReferences").len() == 1
    };
    assert!(
        !env.api(POD)
            .until(
                pod.name(),
                "is owned only by its claim",
                is_owned_only_by_claim
            )
            .await?
            .is_terminating()
    );
    Ok(())
}

async fn a_deployment_whose_selector_lacks_the_phase_does_not_take_back_a_draining_pod(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    add_pool(&env, 1, json!({"pool": "a"})).await?;
    let name = bind(&env, "a").await?;
    env.api(POD).patch(&name, score_patch("1")).await?;
    env.api(CLAIM).delete("a").await?;
    until_pool_phase(&env, &name, "Draining").await?;

    // At zero replicas, the ReplicaSet deletes every pod that it owns.
    scale_pool(&env, 0).await?;
    env.api(REPLICA_SET)
        .until_any("it is empty", |set| set.at("/status/replicas") == 0)
        .await?;
    let pod = env.api(POD).get(&name).await?;
    assert_eq!((controller_kind(&pod), pod.is_terminating()), ("", false));
    Ok(())
}

async fn another_workloads_pod_serves_one_claim_only(env: TestEnv) -> Result<()> {
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    let pool = json!({"replicas": 1, "selector": {"matchLabels": selector_with_phase()}, "template": idle_pool_pod()});
    env.api(REPLICA_SET).create(POOL_NAME, spec(pool)).await?;
    let name = bind(&env, "a").await?;
    let mut history = env.api(POD).history().await?;
    env.api(CLAIM).delete("a").await?;
    let is_reused = |all: &[Value]| {
        all.iter()
            .any(|pod| pod.name() == name && pod.label(PHASE_LABEL) == "Idle")
    };
    history
        .until("the drain ends", |all| {
            is_reused(all) || !names(all).contains(&&*name)
        })
        .await?;
    assert!(!is_reused(&history.latest()));
    Ok(())
}

/// Returns a pool pod that stays `Running` after its container `worker` has run `script`.
fn pod_with_worker(script: &str) -> Value {
    let mut pod = idle_pool_pod();
    pod["spec"]["restartPolicy"] = json!("Never");
    pod["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(container("worker", images::NEW, script));
    pod
}

async fn a_claim_whose_container_will_not_restart_is_lost_and_releases_its_pod(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(ClaimSet).await?;
    let pod = pod_with_worker("until [ -e /tmp/end ]; do sleep 1; done; exit 3");
    env.api(POD).create("lone", pod.clone()).await?;
    bind(&env, "a").await?;
    env.api(POD).create("first", pod.clone()).await?;
    env.api(CLAIM_SET).create("s", claim_set(1)).await?;
    env.api(CLAIM_SET).until_is("s", "Ready").await?;
    env.api(POD).create("second", pod).await?;

    for name in ["lone", "first"] {
        env.exec(name, "worker", "touch /tmp/end").await?;
    }
    let lost = env.api(CLAIM).until_is("a", "Stalled").await?;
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
        until_pool_phase(&env, "lone", "Draining")
            .await?
            .text("/status/phase"),
        "Running"
    );
    env.api(CLAIM)
        .until_all("the set has another pod", |all| {
            bound_pod_names(all) == ["second"]
        })
        .await
        .map(drop)
}

async fn an_idle_pod_whose_container_will_not_restart_is_deleted_after_a_delay(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(ClaimSet).await?;
    // Among the built-in workloads only a Job allows this restart policy, so the owner is a
    // ConfigMap.
    let workload = env.api(CONFIG_MAP).create(POOL_NAME, json!({})).await?;
    let mut pod = pod_with_worker("exit 3");
    pod["metadata"]["ownerReferences"] = json!([
        {"apiVersion": "v1", "kind": "ConfigMap", "name": POOL_NAME, "uid": workload.uid(), "controller": true},
    ]);
    env.api(POD).create("p", pod).await?;
    let has_ended = |pod: &Value| {
        pod.at("/status/containerStatuses/1/state/terminated")
            .is_object()
    };
    let pod = env
        .api(POD)
        .until_any("its worker has ended", has_ended)
        .await?;
    env.api(CLAIM).create("a", claim()).await?;
    let reports_exit_code = |claim: &Value| {
        claim
            .condition("Ready")
            .text("/message")
            .contains("exited with code 3")
    };
    env.api(CLAIM)
        .until("a", "reports the exit code", reports_exit_code)
        .await?;

    env.api(POD).until_gone(pod.name()).await?;
    let created: jiff::Timestamp = pod.text("/metadata/creationTimestamp").parse()?;
    assert!(jiff::Timestamp::now().duration_since(created).as_secs() >= 30);
    Ok(())
}
