//! Tests of claim sets on pods that have no owner, and the helpers that the other claim tests
//! share.
//!
//! A claim is a CNClaim, MatrixOne's resource that is bound to one pod from a pool of labelled idle
//! pods. A claim set (CNClaimSet) keeps a number of claims. A pod that a claim has released drains,
//! which means that the controller waits for its work to end. A migration moves a claim to another
//! pod. The binder is the part of the controller that binds claims to pods.

use anyhow::Result;
use drover_e2e::{
    Binary::ClaimSet,
    Json, Process, TestEnv, cases,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
};
use serde_json::{Value, json};

cases! {
    Namespace: [
        each_claim_gets_a_pod_of_its_own,
        a_set_scales_in_while_claims_are_pending,
        a_set_replaces_outdated_claims_without_dropping_below_its_replicas,
        a_scale_in_follows_the_pod_deletion_cost,
        a_scale_in_deletes_a_migrating_claim_last,
        a_deleted_set_releases_its_pods_first,
        another_set_adopts_orphaned_claims,
        a_set_touches_only_its_own_claims_whatever_its_selector_matches,
        invalid_objects_are_reported_and_do_not_affect_valid_ones,
        no_claim_is_bound_with_the_binder_off,
        a_debounced_status_ends_with_the_last_change_of_a_claim,
    ],
    Local: [each_claim_is_created_and_deleted_once_while_the_watch_lags],
}

pub const PHASE_LABEL: &str = "pool.matrixorigin.io/phase";
pub const CLAIMED_BY_LABEL: &str = "pool.matrixorigin.io/claimed-by";
pub const NO_DELAYS: &[&str] = &["--drain-min-delay=0s", "--migration-delay=0s"];

/// Returns a patch of `labels` or `annotations`.
pub fn metadata_patch(field: &str, values: Value) -> Value {
    json!({"metadata": {field: values}})
}

pub fn migrate_from(source: &str, target: &str) -> Value {
    spec(json!({"sourcePod": {"podName": source}, "podName": target}))
}

/// Returns a patch that says how much work a pod has. A released pod drains until the score is 0.
pub fn score_patch(score: &str) -> Value {
    metadata_patch("annotations", json!({"matrixorigin.io/score": score}))
}

pub async fn until_pool_phase(env: &TestEnv, pod: &str, phase: &str) -> Result<Value> {
    env.api(POD)
        .until(pod, &format!("is {phase}"), |pod| {
            pod.label(PHASE_LABEL) == phase
        })
        .await
}

pub async fn create_idle_pods(env: &TestEnv, names: &[&str]) -> Result<()> {
    for name in names {
        env.api(POD).create(name, idle_pool_pod()).await?;
    }
    Ok(())
}

/// Starts a controller, and creates a ready set `s` whose claims are bound to all of `pods`.
pub async fn start_with_bound_set(env: &TestEnv, pods: &[&str]) -> Result<Process> {
    let controller = env.start_with(ClaimSet, &["--migration-delay=0s"]).await?;
    create_idle_pods(env, pods).await?;
    env.api(CLAIM_SET)
        .create("s", claim_set(pods.len()))
        .await?;
    env.api(CLAIM_SET).until_is("s", "Ready").await?;
    Ok(controller)
}

/// Returns the sorted names of the pods that `claims` are bound to.
pub fn bound_pod_names(claims: &[Value]) -> Vec<&str> {
    let is_bound = |claim: &&Value| {
        matches!(claim.text("/status/phase"), "Bound" | "Outdated") && !claim.is_terminating()
    };
    let mut pods: Vec<_> = claims
        .iter()
        .filter(is_bound)
        .map(|claim| claim.text("/status/store/string"))
        .collect();
    pods.sort();
    pods
}

async fn until_bound_to(env: &TestEnv, pods: &[&str]) -> Result<Vec<Value>> {
    env.api(CLAIM)
        .until_all(&format!("exactly {pods:?} are bound"), |all| {
            all.len() == pods.len() && bound_pod_names(all) == pods
        })
        .await
}

async fn each_claim_gets_a_pod_of_its_own(env: TestEnv) -> Result<()> {
    let _controller = start_with_bound_set(&env, &["p1", "p2", "p3"]).await?;
    let by_name = until_bound_to(&env, &["p1", "p2", "p3"]).await?;
    for claim in &by_name {
        let pod = env.api(POD).get(claim.text("/spec/podName")).await?;
        assert_eq!(
            [PHASE_LABEL, CLAIMED_BY_LABEL, "matrixorigin.io/claimset"].map(|key| pod.label(key)),
            ["Bound", claim.name(), "s"]
        );
        assert_eq!(
            (
                claim.text("/status/store/string"),
                claim.at("/spec/nodeName")
            ),
            (pod.name(), pod.at("/spec/nodeName"))
        );
    }
    let set = env.api(CLAIM_SET).get("s").await?;
    assert_eq!(
        [
            set.at("/status/readyReplicas"),
            set.at("/status/updatedReplicas")
        ],
        [3, 3]
    );
    let listed: Vec<_> = set
        .list("/status/claims")
        .iter()
        .map(|claim| claim.at("/store/string"))
        .collect();
    assert_eq!(
        listed,
        by_name
            .iter()
            .map(|claim| claim.at("/spec/podName"))
            .collect::<Vec<_>>()
    );
    Ok(())
}

async fn a_set_scales_in_while_claims_are_pending(env: TestEnv) -> Result<()> {
    let _controller = start_with_bound_set(&env, &["p1", "p2"]).await?;
    for replicas in [6, 3] {
        env.api(CLAIM_SET)
            .patch_subresource("s", "scale", spec(json!({"replicas": replicas})))
            .await?;
        let claims = env
            .api(CLAIM)
            .until_all("their number matches the replicas", |all| {
                all.len() == replicas
            })
            .await?;
        assert_eq!(bound_pod_names(&claims), ["p1", "p2"]);
    }
    let reports_no_idle_pod = |set: &Value| {
        set.at("/status/replicas") == 3
            && set
                .condition("Reconciling")
                .text("/message")
                .contains("no ready, idle")
    };
    assert_eq!(
        env.api(CLAIM_SET)
            .until("s", "reports that no pod is idle", reports_no_idle_pod)
            .await?
            .at("/status/readyReplicas"),
        2
    );
    create_idle_pods(&env, &["p3"]).await?;
    until_bound_to(&env, &["p1", "p2", "p3"]).await.map(drop)
}

async fn a_set_replaces_outdated_claims_without_dropping_below_its_replicas(
    env: TestEnv,
) -> Result<()> {
    let _controller = start_with_bound_set(&env, &["old1", "old2"]).await?;
    let mut history = env.api(CLAIM).history().await?;
    for pod in ["old1", "old2"] {
        env.api(POD)
            .patch(
                pod,
                json!({"metadata": {"labels": {"matrixorigin.io/outdated": "y"}}}),
            )
            .await?;
    }
    history
        .until("there is one surge claim", |all| all.len() == 3)
        .await?;
    create_idle_pods(&env, &["new1", "new2"]).await?;
    for claims in history
        .until("both are bound to new pods", |all| {
            all.len() == 2 && bound_pod_names(all) == ["new1", "new2"]
        })
        .await?
    {
        assert!(bound_pod_names(claims).len() >= 2, "{claims:?}");
        assert!(
            claims
                .iter()
                .filter(|claim| !claim.is_terminating())
                .count()
                <= 3,
            "{claims:?}"
        );
    }
    env.api(CLAIM_SET).until_is("s", "Ready").await.map(drop)
}

async fn a_scale_in_follows_the_pod_deletion_cost(env: TestEnv) -> Result<()> {
    let controller = start_with_bound_set(&env, &["p1", "p2", "p3"]).await?;
    // A restarted controller is certain to see the deletion costs. A watch might deliver them after
    // the new replica count.
    drop(controller);
    for (pod, cost) in [("p1", "5"), ("p2", "-5")] {
        env.api(POD)
            .patch(
                pod,
                json!({"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": cost}}}),
            )
            .await?;
    }
    let _controller = env.start(ClaimSet).await?;
    for left in [&["p1", "p3"][..], &["p1"]] {
        env.api(CLAIM_SET)
            .patch("s", spec(json!({"replicas": left.len()})))
            .await?;
        until_bound_to(&env, left).await?;
    }
    Ok(())
}

async fn a_scale_in_deletes_a_migrating_claim_last(env: TestEnv) -> Result<()> {
    let _controller = start_with_bound_set(&env, &["p1", "p2"]).await?;
    let migrating = env
        .api(POD)
        .patch("p2", score_patch("1"))
        .await?
        .label(CLAIMED_BY_LABEL)
        .to_owned();
    // By the deletion cost of its new pod alone, this claim would be deleted first.
    create_idle_pods(&env, &["p3"]).await?;
    env.api(POD)
        .patch(
            "p3",
            metadata_patch(
                "annotations",
                json!({"controller.kubernetes.io/pod-deletion-cost": "-1"}),
            ),
        )
        .await?;
    env.api(CLAIM)
        .patch(&migrating, migrate_from("p2", "p3"))
        .await?;
    until_pool_phase(&env, "p2", "Draining").await?;

    env.api(CLAIM_SET)
        .patch("s", spec(json!({"replicas": 1})))
        .await?;
    assert_eq!(until_bound_to(&env, &["p3"]).await?[0].name(), migrating);
    env.api(CLAIM_SET)
        .patch("s", spec(json!({"replicas": 0})))
        .await?;
    env.api(CLAIM_SET)
        .until("s", "waits for the migration", |set| {
            set.condition("Ready")["reason"] == "AwaitingMigration"
        })
        .await?;
    env.api(POD).delete("p2").await?;
    until_bound_to(&env, &[]).await.map(drop)
}

async fn a_deleted_set_releases_its_pods_first(env: TestEnv) -> Result<()> {
    let _controller = start_with_bound_set(&env, &["p1", "p2"]).await?;
    env.api(CLAIM_SET).delete("s").await?;
    env.api(CLAIM_SET).until_gone("s").await?;
    assert_eq!(env.api(CLAIM).all().await?.len(), 0);
    for pod in env.api(POD).all().await? {
        assert_eq!(
            [PHASE_LABEL, CLAIMED_BY_LABEL, "matrixorigin.io/last-owner"].map(|key| pod.label(key)),
            ["Draining", "", "s"]
        );
    }
    Ok(())
}

fn set_with_selector(replicas: usize, selector: Value) -> Value {
    let mut set = claim_set(replicas);
    set["spec"]["selector"] = selector;
    set["spec"]["template"]["metadata"] = json!({"labels": {"app": "x"}});
    set
}

async fn another_set_adopts_orphaned_claims(env: TestEnv) -> Result<()> {
    let (sets, claims) = (env.api(CLAIM_SET), env.api(CLAIM));
    let _controller = env.start(ClaimSet).await?;
    create_idle_pods(&env, &["p1"]).await?;
    sets.create("s", set_with_selector(1, Value::Null)).await?;
    let before = until_bound_to(&env, &["p1"]).await?;
    env.orphan(CLAIM_SET, "s", CLAIM).await?;
    assert_eq!(names(&claims.all().await?), names(&before));

    let new_set = sets
        .create(
            "t",
            set_with_selector(1, json!({"matchLabels": {"app": "x"}})),
        )
        .await?;
    sets.until_is("t", "Ready").await?;
    let [after] = claims.all().await?.try_into().unwrap();
    assert_eq!(
        [after.uid(), after.text("/metadata/ownerReferences/0/uid")],
        [before[0].uid(), new_set.uid()]
    );
    env.api(POD)
        .until("p1", "is labelled with the new set", |pod| {
            pod.label("matrixorigin.io/claimset") == "t"
        })
        .await
        .map(drop)
}

async fn a_set_touches_only_its_own_claims_whatever_its_selector_matches(
    env: TestEnv,
) -> Result<()> {
    let (sets, claims) = (env.api(CLAIM_SET), env.api(CLAIM));
    let _controller = env.start(ClaimSet).await?;
    let mut user_claim = claim();
    user_claim["metadata"] = json!({"labels": {"app": "x"}});
    claims.create("hand-made", user_claim).await?;
    for (name, selector) in [
        ("absent", Value::Null),
        ("empty", json!({})),
        ("wide", json!({"matchLabels": {"app": "x"}})),
    ] {
        sets.create(name, set_with_selector(1, selector)).await?;
        sets.until(name, "has a claim", |set| set.at("/status/replicas") == 1)
            .await?;
    }
    let before = claims.all().await?;
    assert_eq!(before.len(), 4);
    for name in ["empty", "wide"] {
        sets.delete(name).await?;
        sets.until_gone(name).await?;
    }
    assert_eq!(names(&claims.all().await?), [before[0].name(), "hand-made"]);
    Ok(())
}

async fn each_claim_is_created_and_deleted_once_while_the_watch_lags(env: TestEnv) -> Result<()> {
    let proxy = Proxy::start(&env).await?;
    let _controller = proxy.spawn(ClaimSet, &[])?.ready().await?;
    // The first create is applied, but the controller gets neither the response nor the watch
    // event.
    proxy.schedule(&[(0, Fault::HoldWatch("cnclaims")), (1, Fault::LoseReply)]);
    env.api(CLAIM_SET).create("s", claim_set(4)).await?;
    env.api(CLAIM_SET)
        .until("s", "has its claims", |set| set.at("/status/replicas") == 4)
        .await?;
    assert_eq!(env.api(CLAIM).all().await?.len(), 4);
    env.api(CLAIM_SET)
        .patch("s", spec(json!({"replicas": 0})))
        .await?;
    until_bound_to(&env, &[]).await?;
    let sent = |start: &str| {
        let accepted = proxy
            .requests()
            .into_iter()
            .filter(|request| request.code != Some(409));
        accepted
            .filter(|request| request.to_string().starts_with(start))
            .count()
    };
    assert_eq!([sent("POST cnclaims"), sent("DELETE cnclaims")], [4, 4]);
    Ok(())
}

async fn invalid_objects_are_reported_and_do_not_affect_valid_ones(env: TestEnv) -> Result<()> {
    let mut mismatched = claim_set(2);
    mismatched["spec"]["template"]["spec"]["poolName"] = json!("other");
    mismatched["spec"]["selector"] = json!({"matchLabels": {"not": "in-the-template"}});
    env.api(CLAIM_SET).create("mismatched", mismatched).await?;
    env.api(CLAIM)
        .create(
            "bad",
            spec(json!({"selector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}})),
        )
        .await?;
    let _controller = start_with_bound_set(&env, &["p1"]).await?;
    for (kind, name) in [(CLAIM_SET, "mismatched"), (CLAIM, "bad")] {
        assert!(
            env.api(kind)
                .until_is(name, "Stalled")
                .await?
                .condition("Stalled")
                .text("/message")
                .starts_with("spec.selector")
        );
    }
    // The selector governs only adoption, so the set `mismatched` still has its two claims.
    assert_eq!(env.api(CLAIM).all().await?.len(), 4);
    Ok(())
}

async fn no_claim_is_bound_with_the_binder_off(env: TestEnv) -> Result<()> {
    create_idle_pods(&env, &["p1"]).await?;
    env.api(POD).until_is("p1", "Ready").await?;
    let controller = env.start_with(ClaimSet, &["--binder=false"]).await?;
    env.api(CLAIM_SET).create("s", claim_set(1)).await?;
    env.api(CLAIM_SET).until_is("s", "Reconciling").await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(
        env.api(CLAIM).all().await?[0]["status"],
        json!({"observedGeneration": -1})
    );
    assert_eq!(env.api(POD).get("p1").await?.label(PHASE_LABEL), "Idle");
    Ok(())
}

async fn a_debounced_status_ends_with_the_last_change_of_a_claim(env: TestEnv) -> Result<()> {
    let _controller = env.start_with(ClaimSet, &["--binder=false"]).await?;
    env.api(CLAIM_SET).create("s", claim_set(1)).await?;
    let claim = env
        .api(CLAIM)
        .until_any("the claim exists", |_| true)
        .await?;
    // The second group of changes comes just after an update of the set's status, so the update
    // that reports those changes is debounced.
    for addresses in [
        &["127.64.0.1"][..],
        &["127.64.0.2", "127.64.0.3", "127.64.0.4"],
    ] {
        for address in addresses {
            let status = json!({"status": {"phase": "Bound", "podIP": address}});
            env.api(CLAIM)
                .patch_subresource(claim.name(), "status", status)
                .await?;
        }
        let is_listed = |set: &Value| Some(&set.text("/status/claims/0/podIP")) == addresses.last();
        env.api(CLAIM_SET)
            .until("s", "lists the last address", is_listed)
            .await?;
    }
    Ok(())
}
