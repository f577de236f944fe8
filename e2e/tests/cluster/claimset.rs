//! Tests of claim sets on pods that have no owner, and the helpers that the other claim tests
//! share.

use anyhow::Result;
use drover_e2e::{
    Binary::ClaimSet,
    Json, Lab, Process, cases,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
};
use serde_json::{Value, json};

cases! {
    Namespace: [
        each_claim_gets_a_pod_of_its_own,
        scales_in_while_claims_are_pending,
        replaces_outdated_claims_without_dropping_below_its_replicas,
        deletes_the_claim_of_the_cheapest_pod_first,
        scales_in_around_a_claim_that_is_migrating,
        releases_its_pods_before_it_goes,
        orphans_its_claims_when_told_to_and_another_set_adopts_them,
        touches_no_claim_but_its_own_whatever_its_selector_matches,
        reports_bad_objects_and_serves_their_neighbour,
        binds_nothing_with_the_binder_off,
        lists_the_last_of_quick_changes_to_a_claim_that_alter_no_count,
    ],
    Local: [makes_and_deletes_each_claim_once_while_its_watch_of_them_lags],
}

pub const PHASE: &str = "pool.matrixorigin.io/phase";
pub const CLAIMED_BY: &str = "pool.matrixorigin.io/claimed-by";
pub const NO_DELAYS: &[&str] = &["--drain-min-delay=0s", "--migration-delay=0s"];

/// A patch of `labels` or `annotations`.
pub fn metadata(field: &str, values: Value) -> Value {
    json!({"metadata": {field: values}})
}

pub fn migrate_from(source: &str, target: &str) -> Value {
    spec(json!({"sourcePod": {"podName": source}, "podName": target}))
}

pub fn score(score: &str) -> Value {
    metadata("annotations", json!({"matrixorigin.io/score": score}))
}

pub async fn until_phase(lab: &Lab, pod: &str, phase: &str) -> Result<Value> {
    lab.of(POD)
        .until(pod, &format!("is {phase}"), |pod| pod.label(PHASE) == phase)
        .await
}

pub async fn add_pods(lab: &Lab, names: &[&str]) -> Result<()> {
    for name in names {
        lab.of(POD).create(name, idle_pool_pod()).await?;
    }
    Ok(())
}

/// Starts a controller, and creates a ready set `s` whose claims are bound to all of `pods`.
pub async fn holding(lab: &Lab, pods: &[&str]) -> Result<Process> {
    let controller = lab.start_with(ClaimSet, &["--migration-delay=0s"]).await?;
    add_pods(lab, pods).await?;
    lab.of(CLAIM_SET).create("s", claim_set(pods.len())).await?;
    lab.of(CLAIM_SET).until_is("s", "Ready").await?;
    Ok(controller)
}

pub fn held_pods(claims: &[Value]) -> Vec<&str> {
    let holds = |claim: &&Value| {
        matches!(claim.text("/status/phase"), "Bound" | "Outdated") && !claim.is_terminating()
    };
    let mut pods: Vec<_> = claims
        .iter()
        .filter(holds)
        .map(|claim| claim.text("/status/store/string"))
        .collect();
    pods.sort();
    pods
}

async fn until_holds(lab: &Lab, pods: &[&str]) -> Result<Vec<Value>> {
    lab.of(CLAIM)
        .until_all(&format!("just {pods:?} are held"), |all| {
            all.len() == pods.len() && held_pods(all) == pods
        })
        .await
}

async fn each_claim_gets_a_pod_of_its_own(lab: Lab) -> Result<()> {
    let _controller = holding(&lab, &["p1", "p2", "p3"]).await?;
    let by_name = until_holds(&lab, &["p1", "p2", "p3"]).await?;
    for claim in &by_name {
        let pod = lab.of(POD).get(claim.text("/spec/podName")).await?;
        assert_eq!(
            [PHASE, CLAIMED_BY, "matrixorigin.io/claimset"].map(|key| pod.label(key)),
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
    let set = lab.of(CLAIM_SET).get("s").await?;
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

async fn scales_in_while_claims_are_pending(lab: Lab) -> Result<()> {
    let _controller = holding(&lab, &["p1", "p2"]).await?;
    for replicas in [6, 3] {
        lab.of(CLAIM_SET)
            .patch_subresource("s", "scale", spec(json!({"replicas": replicas})))
            .await?;
        let claims = lab
            .of(CLAIM)
            .until_all("scaled", |all| all.len() == replicas)
            .await?;
        assert_eq!(held_pods(&claims), ["p1", "p2"]);
    }
    let says_why = |set: &Value| {
        set.at("/status/replicas") == 3
            && set
                .condition("Reconciling")
                .text("/message")
                .contains("no ready, idle")
    };
    assert_eq!(
        lab.of(CLAIM_SET)
            .until("s", "says why it waits", says_why)
            .await?
            .at("/status/readyReplicas"),
        2
    );
    add_pods(&lab, &["p3"]).await?;
    until_holds(&lab, &["p1", "p2", "p3"]).await.map(drop)
}

async fn replaces_outdated_claims_without_dropping_below_its_replicas(lab: Lab) -> Result<()> {
    let _controller = holding(&lab, &["old1", "old2"]).await?;
    let mut history = lab.of(CLAIM).history().await?;
    for pod in ["old1", "old2"] {
        lab.of(POD)
            .patch(
                pod,
                json!({"metadata": {"labels": {"matrixorigin.io/outdated": "y"}}}),
            )
            .await?;
    }
    history.until("the surge", |all| all.len() == 3).await?;
    add_pods(&lab, &["new1", "new2"]).await?;
    for claims in history
        .until("the end", |all| {
            all.len() == 2 && held_pods(all) == ["new1", "new2"]
        })
        .await?
    {
        assert!(held_pods(claims).len() >= 2, "{claims:?}");
        assert!(
            claims
                .iter()
                .filter(|claim| !claim.is_terminating())
                .count()
                <= 3,
            "{claims:?}"
        );
    }
    lab.of(CLAIM_SET).until_is("s", "Ready").await.map(drop)
}

async fn deletes_the_claim_of_the_cheapest_pod_first(lab: Lab) -> Result<()> {
    let controller = holding(&lab, &["p1", "p2", "p3"]).await?;
    // A restarted controller is certain to see the deletion costs. A watch might deliver them after
    // the new replica count.
    drop(controller);
    for (pod, cost) in [("p1", "5"), ("p2", "-5")] {
        lab.of(POD)
            .patch(
                pod,
                json!({"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": cost}}}),
            )
            .await?;
    }
    let _controller = lab.start(ClaimSet).await?;
    for left in [&["p1", "p3"][..], &["p1"]] {
        lab.of(CLAIM_SET)
            .patch("s", spec(json!({"replicas": left.len()})))
            .await?;
        until_holds(&lab, left).await?;
    }
    Ok(())
}

async fn scales_in_around_a_claim_that_is_migrating(lab: Lab) -> Result<()> {
    let _controller = holding(&lab, &["p1", "p2"]).await?;
    let migrating = lab
        .of(POD)
        .patch("p2", score("1"))
        .await?
        .label(CLAIMED_BY)
        .to_owned();
    // If only its pod counted, this claim would be deleted first.
    add_pods(&lab, &["p3"]).await?;
    lab.of(POD)
        .patch(
            "p3",
            metadata(
                "annotations",
                json!({"controller.kubernetes.io/pod-deletion-cost": "-1"}),
            ),
        )
        .await?;
    lab.of(CLAIM)
        .patch(&migrating, migrate_from("p2", "p3"))
        .await?;
    until_phase(&lab, "p2", "Draining").await?;

    lab.of(CLAIM_SET)
        .patch("s", spec(json!({"replicas": 1})))
        .await?;
    assert_eq!(until_holds(&lab, &["p3"]).await?[0].name(), migrating);
    lab.of(CLAIM_SET)
        .patch("s", spec(json!({"replicas": 0})))
        .await?;
    lab.of(CLAIM_SET)
        .until("s", "waits", |set| {
            set.condition("Ready")["reason"] == "AwaitingMigration"
        })
        .await?;
    lab.of(POD).delete("p2").await?;
    until_holds(&lab, &[]).await.map(drop)
}

async fn releases_its_pods_before_it_goes(lab: Lab) -> Result<()> {
    let _controller = holding(&lab, &["p1", "p2"]).await?;
    lab.of(CLAIM_SET).delete("s").await?;
    lab.of(CLAIM_SET).until_gone("s").await?;
    assert_eq!(lab.of(CLAIM).all().await?.len(), 0);
    for pod in lab.of(POD).all().await? {
        assert_eq!(
            [PHASE, CLAIMED_BY, "matrixorigin.io/last-owner"].map(|key| pod.label(key)),
            ["Draining", "", "s"]
        );
    }
    Ok(())
}

fn selecting(replicas: usize, selector: Value) -> Value {
    let mut set = claim_set(replicas);
    set["spec"]["selector"] = selector;
    set["spec"]["template"]["metadata"] = json!({"labels": {"app": "x"}});
    set
}

async fn orphans_its_claims_when_told_to_and_another_set_adopts_them(lab: Lab) -> Result<()> {
    let (sets, claims) = (lab.of(CLAIM_SET), lab.of(CLAIM));
    let _controller = lab.start(ClaimSet).await?;
    add_pods(&lab, &["p1"]).await?;
    sets.create("s", selecting(1, Value::Null)).await?;
    let before = until_holds(&lab, &["p1"]).await?;
    lab.orphan(CLAIM_SET, "s", CLAIM).await?;
    assert_eq!(names(&claims.all().await?), names(&before));

    let new_set = sets
        .create("t", selecting(1, json!({"matchLabels": {"app": "x"}})))
        .await?;
    sets.until_is("t", "Ready").await?;
    let [after] = claims.all().await?.try_into().unwrap();
    assert_eq!(
        [after.uid(), after.text("/metadata/ownerReferences/0/uid")],
        [before[0].uid(), new_set.uid()]
    );
    lab.of(POD)
        .until("p1", "is the new set's", |pod| {
            pod.label("matrixorigin.io/claimset") == "t"
        })
        .await
        .map(drop)
}

async fn touches_no_claim_but_its_own_whatever_its_selector_matches(lab: Lab) -> Result<()> {
    let (sets, claims) = (lab.of(CLAIM_SET), lab.of(CLAIM));
    let _controller = lab.start(ClaimSet).await?;
    let mut hand_made = claim();
    hand_made["metadata"] = json!({"labels": {"app": "x"}});
    claims.create("hand-made", hand_made).await?;
    for (name, selector) in [
        ("absent", Value::Null),
        ("empty", json!({})),
        ("wide", json!({"matchLabels": {"app": "x"}})),
    ] {
        sets.create(name, selecting(1, selector)).await?;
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

async fn makes_and_deletes_each_claim_once_while_its_watch_of_them_lags(lab: Lab) -> Result<()> {
    let proxy = Proxy::start(&lab).await?;
    let _controller = proxy.spawn(ClaimSet, &[])?.ready().await?;
    // The first create is applied, but the controller gets neither the response nor the watch
    // event.
    proxy.schedule(&[(0, Fault::HoldWatch("cnclaims")), (1, Fault::LoseReply)]);
    lab.of(CLAIM_SET).create("s", claim_set(4)).await?;
    lab.of(CLAIM_SET)
        .until("s", "has its claims", |set| set.at("/status/replicas") == 4)
        .await?;
    assert_eq!(lab.of(CLAIM).all().await?.len(), 4);
    lab.of(CLAIM_SET)
        .patch("s", spec(json!({"replicas": 0})))
        .await?;
    until_holds(&lab, &[]).await?;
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

async fn reports_bad_objects_and_serves_their_neighbour(lab: Lab) -> Result<()> {
    let mut mismatched = claim_set(2);
    mismatched["spec"]["template"]["spec"]["poolName"] = json!("other");
    mismatched["spec"]["selector"] = json!({"matchLabels": {"not": "in-the-template"}});
    lab.of(CLAIM_SET).create("mismatched", mismatched).await?;
    lab.of(CLAIM)
        .create(
            "bad",
            spec(json!({"selector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}})),
        )
        .await?;
    let _controller = holding(&lab, &["p1"]).await?;
    for (kind, name) in [(CLAIM_SET, "mismatched"), (CLAIM, "bad")] {
        assert!(
            lab.of(kind)
                .until_is(name, "Stalled")
                .await?
                .condition("Stalled")
                .text("/message")
                .starts_with("spec.selector")
        );
    }
    // The selector governs only adoption, so that set has its two claims.
    assert_eq!(lab.of(CLAIM).all().await?.len(), 4);
    Ok(())
}

async fn binds_nothing_with_the_binder_off(lab: Lab) -> Result<()> {
    add_pods(&lab, &["p1"]).await?;
    lab.of(POD).until_is("p1", "Ready").await?;
    let controller = lab.start_with(ClaimSet, &["--binder=false"]).await?;
    lab.of(CLAIM_SET).create("s", claim_set(1)).await?;
    lab.of(CLAIM_SET).until_is("s", "Reconciling").await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(
        lab.of(CLAIM).all().await?[0]["status"],
        json!({"observedGeneration": -1})
    );
    assert_eq!(lab.of(POD).get("p1").await?.label(PHASE), "Idle");
    Ok(())
}

async fn lists_the_last_of_quick_changes_to_a_claim_that_alter_no_count(lab: Lab) -> Result<()> {
    let _controller = lab.start_with(ClaimSet, &["--binder=false"]).await?;
    lab.of(CLAIM_SET).create("s", claim_set(1)).await?;
    let claim = lab.of(CLAIM).until_any("the claim", |_| true).await?;
    // The second change comes just after an update of the set's status, so its own update is
    // debounced.
    for addresses in [
        &["127.64.0.1"][..],
        &["127.64.0.2", "127.64.0.3", "127.64.0.4"],
    ] {
        for address in addresses {
            let status = json!({"status": {"phase": "Bound", "podIP": address}});
            lab.of(CLAIM)
                .patch_subresource(claim.name(), "status", status)
                .await?;
        }
        let is_listed = |set: &Value| Some(&set.text("/status/claims/0/podIP")) == addresses.last();
        lab.of(CLAIM_SET)
            .until("s", "lists the last address", is_listed)
            .await?;
    }
    Ok(())
}
