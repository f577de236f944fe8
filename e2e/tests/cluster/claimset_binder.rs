//! Tests of how single claims bind, migrate between, release and drain pods that have no owner.

use anyhow::Result;
use drover_e2e::{
    Binary::ClaimSet,
    Json, Lab, Process, cases,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
    poll,
};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, EvictParams};
use serde_json::{Value, json};

use crate::claimset::{
    CLAIMED_BY, NO_DELAYS, PHASE, add_pods, held_pods, holding, metadata, migrate_from, score,
    until_phase,
};

cases! {
    Namespace: [
        a_migration_follows_the_drain_of_its_source_and_ends,
        a_migration_to_an_occupied_pod_waits_and_its_deletion_releases_only_its_own,
        every_claim_that_names_a_deleted_pod_is_lost,
        a_deleted_claim_transfers_its_pod_to_another_that_names_it,
        an_evicted_pods_claim_is_lost_and_replaced,
        a_drain_takes_its_delay_and_a_busy_pod_is_deleted_at_the_timeout,
        a_starting_pod_is_bound_once_it_is_ready_and_matrixones_never,
        the_pod_of_a_claim_that_was_deleted_by_force_is_released,
        a_shard_keeps_no_pod_for_anothers_claim_and_drains_all,
        metrics_count_claims_by_phase_and_their_waits,
    ],
    Local: [a_binding_that_is_repeated_on_a_stale_cache_takes_one_pod],
}

fn naming(pod: &str) -> Value {
    spec(json!({"selector": {"matchLabels": {"pool": "a"}}, "podName": pod}))
}

/// Starts a controller, and for each pair creates a claim that is bound to the pod.
async fn bound(lab: &Lab, flags: &[&str], pairs: &[(&str, &str)]) -> Result<Process> {
    let controller = lab.start_with(ClaimSet, flags).await?;
    for (claim, pod) in pairs {
        add_pods(lab, &[pod]).await?;
        lab.of(POD).until_is(pod, "Ready").await?;
        lab.of(CLAIM).create(claim, naming(pod)).await?;
        lab.of(CLAIM).until_is(claim, "Ready").await?;
    }
    Ok(controller)
}

async fn until_waits(lab: &Lab, claim: &str, reason: &str) -> Result<Value> {
    let waits = |claim: &Value| {
        claim.is("Reconciling") && claim.condition("Reconciling")["reason"] == reason
    };
    lab.of(CLAIM).until(claim, reason, waits).await
}

async fn delete_claim(lab: &Lab, name: &str) -> Result<()> {
    lab.of(CLAIM).delete(name).await?;
    lab.of(CLAIM).until_gone(name).await
}

async fn a_migration_follows_the_drain_of_its_source_and_ends(lab: Lab) -> Result<()> {
    let (claims, pods) = (lab.of(CLAIM), lab.of(POD));
    let _controller = bound(
        &lab,
        &["--migration-delay=1s", "--drain-min-delay=0s"],
        &[("a", "p1")],
    )
    .await?;
    pods.patch("p1", score(r#"{"sessionCount":3,"pipelineCount":1}"#))
        .await?;
    pods.patch(
        "p1",
        metadata("labels", json!({"matrixorigin.io/outdated": "y"})),
    )
    .await?;
    claims
        .until("a", "is outdated", |claim| {
            claim.text("/status/phase") == "Outdated"
        })
        .await?;
    add_pods(&lab, &["p2"]).await?;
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
    assert_eq!(pods.get("p1").await?.label(PHASE), "Draining");

    pods.patch("p1", score("0")).await?;
    let has_migrated = |all: &[Value]| {
        all[0].text("/spec/podName") == "p2" && all[0].at("/spec/sourcePod").is_null()
    };
    assert!(
        history
            .until("the end", has_migrated)
            .await?
            .iter()
            .all(|all| held_pods(all).len() == 1)
    );
    assert!(history.latest()[0].at("/status/migrate").is_null());
    assert_eq!(pods.get("p1").await?.label(PHASE), "Idle");
    Ok(())
}

async fn a_migration_to_an_occupied_pod_waits_and_its_deletion_releases_only_its_own(
    lab: Lab,
) -> Result<()> {
    let _controller = bound(&lab, &[], &[("a", "p1"), ("b", "p2")]).await?;
    let mut history = lab.of(POD).history().await?;
    lab.of(CLAIM).patch("b", migrate_from("p2", "p1")).await?;
    let waiting = until_waits(&lab, "b", "PodClaimed").await?;
    assert_eq!(
        waiting.condition("Reconciling")["message"],
        "pod p1 is held by claim a"
    );
    assert_eq!(held_pods(&[waiting]), ["p2"]);

    delete_claim(&lab, "b").await?;
    for pods in history
        .until("p2 is released", |all| all[1].label(PHASE) == "Draining")
        .await?
    {
        assert_eq!(
            [PHASE, CLAIMED_BY].map(|key| pods[0].label(key)),
            ["Bound", "a"]
        );
    }
    assert_eq!(lab.of(POD).get("p1").await?.label(CLAIMED_BY), "a");
    Ok(())
}

async fn every_claim_that_names_a_deleted_pod_is_lost(lab: Lab) -> Result<()> {
    // Another binder can leave the claims in this state.
    add_pods(&lab, &["p1"]).await?;
    lab.of(POD)
        .patch(
            "p1",
            metadata("labels", json!({PHASE: "Bound", CLAIMED_BY: "a"})),
        )
        .await?;
    let status =
        json!({"phase": "Bound", "boundTime": "2020-01-01T00:00:00Z", "store": {"string": "p1"}});
    for claim in ["a", "b"] {
        lab.of(CLAIM).create(claim, naming("p1")).await?;
        lab.of(CLAIM)
            .patch_subresource(claim, "status", json!({"status": status}))
            .await?;
    }
    let controller = lab.start(ClaimSet).await?;
    lab.of(CLAIM).until_is("a", "Ready").await?;
    until_waits(&lab, "b", "PodClaimed").await?;
    controller.until_idle_after_reconciles(1.0).await?;

    lab.of(POD).delete("p1").await?;
    let are_lost = |all: &[Value]| {
        all.iter()
            .all(|claim| claim.text("/status/phase") == "Lost")
    };
    lab.of(CLAIM)
        .until_all("both are lost", are_lost)
        .await
        .map(drop)
}

async fn a_deleted_claim_transfers_its_pod_to_another_that_names_it(lab: Lab) -> Result<()> {
    let _controller = bound(&lab, &[], &[("a", "p1")]).await?;
    lab.of(CLAIM).create("b", naming("p1")).await?;
    until_waits(&lab, "b", "PodClaimed").await?;
    let mut history = lab.of(POD).history().await?;

    delete_claim(&lab, "a").await?;
    let states = history
        .until("b has it", |all| all[0].label(CLAIMED_BY) == "b")
        .await?;
    assert!(states.iter().all(|all| all[0].label(PHASE) == "Bound"));
    lab.of(CLAIM).until_is("b", "Ready").await.map(drop)
}

async fn a_binding_that_is_repeated_on_a_stale_cache_takes_one_pod(lab: Lab) -> Result<()> {
    add_pods(&lab, &["p1", "p2"]).await?;
    lab.of(POD)
        .until_all("both are ready", |all| {
            all.iter().all(|pod| pod.is("Ready"))
        })
        .await?;
    let proxy = Proxy::start(&lab).await?;
    let controller = proxy.spawn(ClaimSet, &[])?.ready().await?;
    // Neither the watch nor the response tells the controller that the pod was bound, and then the
    // write to the claim fails.
    proxy.schedule(&[
        (0, Fault::HoldWatch("pods")),
        (1, Fault::LoseReply),
        (3, Fault::Answer(500)),
    ]);
    lab.of(CLAIM).create("a", claim()).await?;
    let claim = lab.of(CLAIM).until_is("a", "Ready").await?;
    proxy.heal();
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
    for pod in lab.of(POD).all().await? {
        let expected = if pod.name() == claim.text("/spec/podName") {
            ["Bound", "a"]
        } else {
            ["Idle", ""]
        };
        assert_eq!([PHASE, CLAIMED_BY].map(|key| pod.label(key)), expected);
    }
    Ok(())
}

async fn an_evicted_pods_claim_is_lost_and_replaced(lab: Lab) -> Result<()> {
    let _controller = holding(&lab, &["p1"]).await?;
    let mut history = lab.of(CLAIM).history().await?;
    Api::<Pod>::namespaced(lab.cluster.client(), &lab.namespace)
        .evict("p1", &EvictParams::default())
        .await?;
    let is_short = |set: &Value| set.at("/status/readyReplicas") == 0 && set.is("Reconciling");
    lab.of(CLAIM_SET)
        .until("s", "does not count the lost claim", is_short)
        .await?;

    add_pods(&lab, &["p2"]).await?;
    let states = history
        .until("p2 is held", |all| {
            all.len() == 1 && held_pods(all) == ["p2"]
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

async fn a_drain_takes_its_delay_and_a_busy_pod_is_deleted_at_the_timeout(lab: Lab) -> Result<()> {
    let flags = ["--drain-min-delay=2s", "--drain-timeout=3s"];
    let _controller = bound(&lab, &flags, &[("a", "busy"), ("b", "quiet")]).await?;
    lab.of(POD).patch("busy", score("1")).await?;
    let mut history = lab.of(POD).history().await?;
    for claim in ["a", "b"] {
        delete_claim(&lab, claim).await?;
    }
    let states = history
        .until("quiet is idle", |all| {
            all.last().unwrap().label(PHASE) == "Idle"
        })
        .await?;
    let stamp = states[states.len() - 2]
        .last()
        .unwrap()
        .annotation("matrixorigin.io/reclaimed-at");
    assert!(
        jiff::Timestamp::now()
            .duration_since(stamp.parse()?)
            .as_secs()
            >= 2
    );
    lab.until_event("busy", "DrainTimedOut").await?;
    lab.of(POD).until_gone("busy").await
}

async fn a_starting_pod_is_bound_once_it_is_ready_and_matrixones_never(lab: Lab) -> Result<()> {
    let _controller = lab.start(ClaimSet).await?;
    let mut theirs = Vec::new();
    for phase in ["Unknown", "Idle", "Draining", "Terminating"] {
        let (name, mut pod) = (phase.to_lowercase(), idle());
        pod["metadata"] =
            json!({"labels": {"pool": "a", PHASE: phase, "matrixorigin.io/component": "CNSet"}});
        lab.of(POD).create(&name, pod).await?;
        theirs.push(lab.of(POD).until_is(&name, "Ready").await?);
    }
    lab.of(CLAIM).create("a", claim()).await?;
    let waiting = until_waits(&lab, "a", "NoIdlePod").await?;
    assert!(
        waiting
            .condition("Reconciling")
            .text("/message")
            .ends_with("matches pool=a")
    );

    let mut starting = idle_pool_pod();
    starting["metadata"]["labels"][PHASE] = json!("Unknown");
    lab.of(POD).create("ours", starting).await?;
    assert_eq!(
        held_pods(&[lab.of(CLAIM).until_is("a", "Ready").await?]),
        ["ours"]
    );
    for before in theirs {
        let after = lab.of(POD).get(before.name()).await?;
        assert_eq!(
            (after.at("/metadata/labels"), after.is_terminating()),
            (before.at("/metadata/labels"), false)
        );
    }
    Ok(())
}

async fn the_pod_of_a_claim_that_was_deleted_by_force_is_released(lab: Lab) -> Result<()> {
    bound(&lab, &[], &[("a", "p1")]).await?.stop().await?;
    lab.of(CLAIM).force_delete("a").await?;
    let _controller = lab.start_with(ClaimSet, NO_DELAYS).await?;
    assert_eq!(until_phase(&lab, "p1", "Idle").await?.label(CLAIMED_BY), "");
    Ok(())
}

async fn a_shard_keeps_no_pod_for_anothers_claim_and_drains_all(lab: Lab) -> Result<()> {
    let _controller = lab
        .start_with(
            ClaimSet,
            &[NO_DELAYS, &["--watch-label-selector=shard=1"]].concat(),
        )
        .await?;
    for (name, shard) in [("older", "2"), ("younger", "1")] {
        let mut claim = claim();
        claim["metadata"] = json!({"labels": {"shard": shard}});
        lab.of(CLAIM).create(name, claim).await?;
    }
    add_pods(&lab, &["p1"]).await?;
    lab.of(CLAIM).until_is("younger", "Ready").await?;
    delete_claim(&lab, "younger").await?;
    until_phase(&lab, "p1", "Idle").await.map(drop)
}

async fn metrics_count_claims_by_phase_and_their_waits(lab: Lab) -> Result<()> {
    let controller = bound(&lab, &[], &[("a", "p1"), ("b", "p2")]).await?;
    lab.of(CLAIM).create("c", claim()).await?;
    lab.of(POD).delete("p2").await?;
    let until_counts = async |expected: [f64; 3]| {
        let has_them = || async {
            let mut counts = Vec::new();
            for phase in ["Pending", "Bound", "Lost"] {
                let series = format!(
                    r#"drover_claims{{namespace="{}",phase="{phase}"}}"#,
                    lab.namespace
                );
                counts.push(controller.metric(&series).await.unwrap_or(0.0));
            }
            Ok((counts == expected).then_some(()))
        };
        poll(&format!("the counts {expected:?}"), has_them).await
    };
    until_counts([1.0, 1.0, 1.0]).await?;
    assert_eq!(
        controller
            .metric("drover_claim_time_to_bind_seconds_count")
            .await?,
        2.0
    );
    for claim in ["a", "b", "c"] {
        delete_claim(&lab, claim).await?;
    }
    poll("the series to go", || async {
        Ok(controller.metric("drover_claims{").await.err().map(drop))
    })
    .await
}
