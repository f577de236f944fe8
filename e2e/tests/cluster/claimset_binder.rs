//! Tests of how single claims bind, migrate between, release and drain pods that have no owner.
//!
//! A claim is a CNClaim, MatrixOne's resource that is bound to one pod from a pool of labelled idle
//! pods. A claim set (CNClaimSet) keeps a number of claims. A pod that a claim has released drains,
//! which means that the controller waits for its work to end. A migration moves a claim to another
//! pod.

use anyhow::Result;
use drover_e2e::{
    Binary::ClaimSet,
    Json, Process, TestEnv, cases,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
    poll,
};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, EvictParams};
use serde_json::{Value, json};

use crate::claimset::{
    CLAIMED_BY_LABEL, NO_DELAYS, PHASE_LABEL, bound_pod_names, create_idle_pods, metadata_patch,
    migrate_from, score_patch, start_with_bound_set, until_pool_phase,
};

cases! {
    Namespace: [
        a_migration_reports_the_drain_of_its_source_pod_and_then_ends,
        a_claim_that_migrates_to_a_bound_pod_waits_and_never_releases_that_pod,
        every_claim_that_names_a_deleted_pod_is_lost,
        a_deleted_claim_transfers_its_pod_to_another_that_names_it,
        an_evicted_pods_claim_is_lost_and_replaced,
        a_drain_lasts_the_minimum_delay_and_a_busy_pod_is_deleted_at_the_timeout,
        a_starting_pod_is_bound_once_it_is_ready_but_a_matrixone_database_pod_never,
        the_pod_of_a_claim_that_was_deleted_by_force_is_released,
        a_shard_reserves_no_pod_for_the_claims_of_another_shard_and_drains_released_pods,
        metrics_count_claims_by_phase_and_measure_the_time_to_bind,
    ],
    Local: [a_binding_that_is_repeated_on_a_stale_cache_takes_one_pod],
}

fn claim_for_pod(pod: &str) -> Value {
    spec(json!({"selector": {"matchLabels": {"pool": "a"}}, "podName": pod}))
}

/// Starts a controller, and for each pair creates a claim that is bound to the pod.
async fn start_with_bound_claims(
    env: &TestEnv,
    flags: &[&str],
    pairs: &[(&str, &str)],
) -> Result<Process> {
    let controller = env.start_with(ClaimSet, flags).await?;
    for (claim, pod) in pairs {
        create_idle_pods(env, &[pod]).await?;
        env.api(POD).until_is(pod, "Ready").await?;
        env.api(CLAIM).create(claim, claim_for_pod(pod)).await?;
        env.api(CLAIM).until_is(claim, "Ready").await?;
    }
    Ok(controller)
}

async fn until_reconciling(env: &TestEnv, claim: &str, reason: &str) -> Result<Value> {
    let waits = |claim: &Value| {
        claim.is("Reconciling") && claim.condition("Reconciling")["reason"] == reason
    };
    env.api(CLAIM).until(claim, reason, waits).await
}

async fn delete_claim(env: &TestEnv, name: &str) -> Result<()> {
    env.api(CLAIM).delete(name).await?;
    env.api(CLAIM).until_gone(name).await
}

async fn a_migration_reports_the_drain_of_its_source_pod_and_then_ends(env: TestEnv) -> Result<()> {
    let (claims, pods) = (env.api(CLAIM), env.api(POD));
    let _controller = start_with_bound_claims(
        &env,
        &["--migration-delay=1s", "--drain-min-delay=0s"],
        &[("a", "p1")],
    )
    .await?;
    pods.patch("p1", score_patch(r#"{"sessionCount":3,"pipelineCount":1}"#))
        .await?;
    pods.patch(
        "p1",
        metadata_patch("labels", json!({"matrixorigin.io/outdated": "y"})),
    )
    .await?;
    claims
        .until("a", "is outdated", |claim| {
            claim.text("/status/phase") == "Outdated"
        })
        .await?;
    create_idle_pods(&env, &["p2"]).await?;
    let target = pods.until_is("p2", "Ready").await?;
    let mut history = claims.history().await?;

    claims.patch("a", migrate_from("p1", "p2")).await?;
    let work = json!({"source": {"connections": 3, "pipelines": 1}});
    let migrating = claims
        .until("a", "shows the work that is left", |a| {
            *a.at("/status/migrate") == work
        })
        .await?;
    assert_eq!(migrating.condition("Migrating")["reason"], "SourceDraining");
    assert_eq!(
        (
            migrating.text("/status/phase"),
            migrating.at("/status/podIP")
        ),
        ("Bound", target.at("/status/podIP"))
    );
    assert_eq!(pods.get("p1").await?.label(PHASE_LABEL), "Draining");

    pods.patch("p1", score_patch("0")).await?;
    let has_migrated = |all: &[Value]| {
        all[0].text("/spec/podName") == "p2" && all[0].at("/spec/sourcePod").is_null()
    };
    assert!(
        history
            .until("the migration has ended", has_migrated)
            .await?
            .iter()
            .all(|all| bound_pod_names(all).len() == 1)
    );
    assert!(history.latest()[0].at("/status/migrate").is_null());
    assert_eq!(pods.get("p1").await?.label(PHASE_LABEL), "Idle");
    Ok(())
}

async fn a_claim_that_migrates_to_a_bound_pod_waits_and_never_releases_that_pod(
    env: TestEnv,
) -> Result<()> {
    let _controller = start_with_bound_claims(&env, &[], &[("a", "p1"), ("b", "p2")]).await?;
    let mut history = env.api(POD).history().await?;
    env.api(CLAIM).patch("b", migrate_from("p2", "p1")).await?;
    let waiting = until_reconciling(&env, "b", "PodClaimed").await?;
    assert_eq!(
        waiting.condition("Reconciling")["message"],
        "pod p1 is held by claim a"
    );
    assert_eq!(bound_pod_names(&[waiting]), ["p2"]);

    delete_claim(&env, "b").await?;
    for pods in history
        .until("p2 is released", |all| {
            all[1].label(PHASE_LABEL) == "Draining"
        })
        .await?
    {
        assert_eq!(
            [PHASE_LABEL, CLAIMED_BY_LABEL].map(|key| pods[0].label(key)),
            ["Bound", "a"]
        );
    }
    assert_eq!(env.api(POD).get("p1").await?.label(CLAIMED_BY_LABEL), "a");
    Ok(())
}

async fn every_claim_that_names_a_deleted_pod_is_lost(env: TestEnv) -> Result<()> {
    // Another controller of this API can leave the claims in this state.
    create_idle_pods(&env, &["p1"]).await?;
    env.api(POD)
        .patch(
            "p1",
            metadata_patch(
                "labels",
                json!({PHASE_LABEL: "Bound", CLAIMED_BY_LABEL: "a"}),
            ),
        )
        .await?;
    let status =
        json!({"phase": "Bound", "boundTime": "2020-01-01T00:00:00Z", "store": {"string": "p1"}});
    for claim in ["a", "b"] {
        env.api(CLAIM).create(claim, claim_for_pod("p1")).await?;
        env.api(CLAIM)
            .patch_subresource(claim, "status", json!({"status": status}))
            .await?;
    }
    let controller = env.start(ClaimSet).await?;
    env.api(CLAIM).until_is("a", "Ready").await?;
    until_reconciling(&env, "b", "PodClaimed").await?;
    controller.until_idle_after_reconciles(1.0).await?;

    env.api(POD).delete("p1").await?;
    let are_lost = |all: &[Value]| {
        all.iter()
            .all(|claim| claim.text("/status/phase") == "Lost")
    };
    env.api(CLAIM)
        .until_all("both are lost", are_lost)
        .await
        .map(drop)
}

async fn a_deleted_claim_transfers_its_pod_to_another_that_names_it(env: TestEnv) -> Result<()> {
    let _controller = start_with_bound_claims(&env, &[], &[("a", "p1")]).await?;
    env.api(CLAIM).create("b", claim_for_pod("p1")).await?;
    until_reconciling(&env, "b", "PodClaimed").await?;
    let mut history = env.api(POD).history().await?;

    delete_claim(&env, "a").await?;
    let states = history
        .until("the pod is bound to claim b", |all| {
            all[0].label(CLAIMED_BY_LABEL) == "b"
        })
        .await?;
    assert!(
        states
            .iter()
            .all(|all| all[0].label(PHASE_LABEL) == "Bound")
    );
    env.api(CLAIM).until_is("b", "Ready").await.map(drop)
}

async fn a_binding_that_is_repeated_on_a_stale_cache_takes_one_pod(env: TestEnv) -> Result<()> {
    create_idle_pods(&env, &["p1", "p2"]).await?;
    env.api(POD)
        .until_all("both are ready", |all| {
            all.iter().all(|pod| pod.is("Ready"))
        })
        .await?;
    let proxy = Proxy::start(&env).await?;
    let controller = proxy.spawn(ClaimSet, &[])?.ready().await?;
    // Neither the watch nor the response tells the controller that the pod was bound, and then the
    // write to the claim fails.
    proxy.schedule(&[
        (0, Fault::HoldWatch("pods")),
        (1, Fault::LoseReply),
        (3, Fault::Answer(500)),
    ]);
    env.api(CLAIM).create("a", claim()).await?;
    let claim = env.api(CLAIM).until_is("a", "Ready").await?;
    proxy.end_lasting_faults();
    controller.until_idle_after_reconciles(1.0).await?;

    let faulted = proxy
        .requests()
        .into_iter()
        .filter(|request| request.fault.is_some());
    assert_eq!(
        faulted
            .map(|it| it.resource().to_owned())
            .collect::<Vec<_>>(),
        ["cnclaims", "pods", "cnclaims"]
    );
    for pod in env.api(POD).all().await? {
        let expected = if pod.name() == claim.text("/spec/podName") {
            ["Bound", "a"]
        } else {
            ["Idle", ""]
        };
        assert_eq!(
            [PHASE_LABEL, CLAIMED_BY_LABEL].map(|key| pod.label(key)),
            expected
        );
    }
    Ok(())
}

async fn an_evicted_pods_claim_is_lost_and_replaced(env: TestEnv) -> Result<()> {
    let _controller = start_with_bound_set(&env, &["p1"]).await?;
    let mut history = env.api(CLAIM).history().await?;
    Api::<Pod>::namespaced(env.cluster.client(), &env.namespace)
        .evict("p1", &EvictParams::default())
        .await?;
    let has_no_ready_claim =
        |set: &Value| set.at("/status/readyReplicas") == 0 && set.is("Reconciling");
    env.api(CLAIM_SET)
        .until("s", "does not count the lost claim", has_no_ready_claim)
        .await?;

    create_idle_pods(&env, &["p2"]).await?;
    let states = history
        .until("the only claim is bound to p2", |all| {
            all.len() == 1 && bound_pod_names(all) == ["p2"]
        })
        .await?;
    let lost = states
        .iter()
        .flatten()
        .find(|claim| claim.text("/status/phase") == "Lost")
        .unwrap();
    assert_eq!(
        (
            lost.text("/spec/podName"),
            lost.condition("Stalled").text("/reason")
        ),
        ("p1", "PodGone")
    );
    Ok(())
}

async fn a_drain_lasts_the_minimum_delay_and_a_busy_pod_is_deleted_at_the_timeout(
    env: TestEnv,
) -> Result<()> {
    let flags = ["--drain-min-delay=2s", "--drain-timeout=3s"];
    let _controller =
        start_with_bound_claims(&env, &flags, &[("a", "busy"), ("b", "quiet")]).await?;
    env.api(POD).patch("busy", score_patch("1")).await?;
    let mut history = env.api(POD).history().await?;
    for claim in ["a", "b"] {
        delete_claim(&env, claim).await?;
    }
    let states = history
        .until("the pod without work is idle", |all| {
            all.last().unwrap().label(PHASE_LABEL) == "Idle"
        })
        .await?;
    let released_at = states[states.len() - 2]
        .last()
        .unwrap()
        .annotation("matrixorigin.io/reclaimed-at");
    assert!(
        jiff::Timestamp::now()
            .duration_since(released_at.parse()?)
            .as_secs()
            >= 2
    );
    env.until_event("busy", "DrainTimedOut").await?;
    env.api(POD).until_gone("busy").await
}

async fn a_starting_pod_is_bound_once_it_is_ready_but_a_matrixone_database_pod_never(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(ClaimSet).await?;
    let mut matrixone_pods = Vec::new();
    for phase in ["Unknown", "Idle", "Draining", "Terminating"] {
        let (name, mut pod) = (phase.to_lowercase(), idle_pod());
        pod["metadata"] = json!({"labels": {"pool": "a", PHASE_LABEL: phase, "matrixorigin.io/component": "CNSet"}});
        env.api(POD).create(&name, pod).await?;
        matrixone_pods.push(env.api(POD).until_is(&name, "Ready").await?);
    }
    env.api(CLAIM).create("a", claim()).await?;
    let waiting = until_reconciling(&env, "a", "NoIdlePod").await?;
    assert!(
        waiting
            .condition("Reconciling")
            .text("/message")
            .ends_with("matches pool=a")
    );

    let mut starting = idle_pool_pod();
    starting["metadata"]["labels"][PHASE_LABEL] = json!("Unknown");
    env.api(POD).create("ours", starting).await?;
    assert_eq!(
        bound_pod_names(&[env.api(CLAIM).until_is("a", "Ready").await?]),
        ["ours"]
    );
    for before in matrixone_pods {
        let after = env.api(POD).get(before.name()).await?;
        assert_eq!(
            (after.at("/metadata/labels"), after.is_terminating()),
            (before.at("/metadata/labels"), false)
        );
    }
    Ok(())
}

async fn the_pod_of_a_claim_that_was_deleted_by_force_is_released(env: TestEnv) -> Result<()> {
    start_with_bound_claims(&env, &[], &[("a", "p1")])
        .await?
        .stop()
        .await?;
    env.api(CLAIM).force_delete("a").await?;
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    assert_eq!(
        until_pool_phase(&env, "p1", "Idle")
            .await?
            .label(CLAIMED_BY_LABEL),
        ""
    );
    Ok(())
}

async fn a_shard_reserves_no_pod_for_the_claims_of_another_shard_and_drains_released_pods(
    env: TestEnv,
) -> Result<()> {
    let _controller = env
        .start_with(
            ClaimSet,
            &[NO_DELAYS, &["--watch-label-selector=shard=1"]].concat(),
        )
        .await?;
    for (name, shard) in [("older", "2"), ("younger", "1")] {
        let mut claim = claim();
        claim["metadata"] = json!({"labels": {"shard": shard}});
        env.api(CLAIM).create(name, claim).await?;
    }
    create_idle_pods(&env, &["p1"]).await?;
    env.api(CLAIM).until_is("younger", "Ready").await?;
    delete_claim(&env, "younger").await?;
    until_pool_phase(&env, "p1", "Idle").await.map(drop)
}

async fn metrics_count_claims_by_phase_and_measure_the_time_to_bind(env: TestEnv) -> Result<()> {
    let controller = start_with_bound_claims(&env, &[], &[("a", "p1"), ("b", "p2")]).await?;
    env.api(CLAIM).create("c", claim()).await?;
    env.api(POD).delete("p2").await?;
    let until_counts = async |expected: [f64; 3]| {
        let has_counts = || async {
            let mut counts = Vec::new();
            for phase in ["Pending", "Bound", "Lost"] {
                let series = format!(
                    r#"drover_claims{{namespace="{}",phase="{phase}"}}"#,
                    env.namespace
                );
                counts.push(controller.metric(&series).await.unwrap_or(0.0));
            }
            Ok((counts == expected).then_some(()))
        };
        poll(&format!("the counts {expected:?}"), has_counts).await
    };
    until_counts([1.0, 1.0, 1.0]).await?;
    assert_eq!(
        controller
            .metric("drover_claim_time_to_bind_seconds_count")
            .await?,
        2.0
    );
    for claim in ["a", "b", "c"] {
        delete_claim(&env, claim).await?;
    }
    poll("the metric series to be removed", || async {
        Ok(controller.metric("drover_claims{").await.err().map(drop))
    })
    .await
}
