use anyhow::Result;
use drover_e2e::{Binary::ClaimSet, Json, Lab, Process, cases, fixtures::*, kinds::*};
use kube::api::DeleteParams;
use serde_json::{Value, json};

cases! {
    Namespace: [
        each_claim_gets_a_pod_of_its_own,
        scales_in_while_claims_are_pending,
        replaces_outdated_claims_without_dropping_below_its_replicas,
        deletes_the_claim_of_the_cheapest_pod_first,
        replaces_a_lost_claim,
        releases_its_pods_before_it_goes,
        leaves_its_claims_when_told_to_orphan_them,
        reports_bad_objects_and_serves_their_neighbour,
        binds_nothing_with_the_binder_off,
    ],
}

const PHASE: &str = "pool.matrixorigin.io/phase";
const CLAIMED_BY: &str = "pool.matrixorigin.io/claimed-by";

async fn add_pods(lab: &Lab, names: &[&str]) -> Result<()> {
    for name in names {
        lab.of(POD).create(name, idle_pool_pod()).await?;
    }
    Ok(())
}

/// A running controller, and a ready set `s` that holds all of `pods`.
async fn holding(lab: &Lab, pods: &[&str]) -> Result<Process> {
    let controller = lab.start(ClaimSet).await?;
    add_pods(lab, pods).await?;
    lab.of(CLAIM_SET).create("s", claim_set(pods.len())).await?;
    lab.of(CLAIM_SET).until_is("s", "Ready").await?;
    Ok(controller)
}

fn held_pods(claims: &[Value]) -> Vec<&str> {
    let holds = |claim: &&Value| {
        matches!(claim.text("/status/phase"), "Bound" | "Outdated") && !claim.is_terminating()
    };
    let mut pods: Vec<_> = claims.iter().filter(holds).map(|claim| claim.text("/spec/podName")).collect();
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
    for claim in until_holds(&lab, &["p1", "p2", "p3"]).await? {
        let pod = lab.of(POD).get(claim.text("/spec/podName")).await?;
        assert_eq!(
            [PHASE, CLAIMED_BY, "matrixorigin.io/claimset"].map(|key| pod.label(key)),
            ["Bound", claim.name(), "s"]
        );
        assert_eq!(
            (claim.text("/status/store/string"), claim.at("/spec/nodeName")),
            (pod.name(), pod.at("/spec/nodeName"))
        );
    }
    let set = lab.of(CLAIM_SET).get("s").await?;
    assert_eq!((set.at("/status/readyReplicas"), set.list("/status/claims").len()), (&json!(3), 3));
    Ok(())
}

async fn scales_in_while_claims_are_pending(lab: Lab) -> Result<()> {
    let _controller = holding(&lab, &["p1", "p2"]).await?;
    for replicas in [6, 3] {
        lab.of(CLAIM_SET).patch_subresource("s", "scale", spec(json!({"replicas": replicas}))).await?;
        let claims = lab.of(CLAIM).until_all("scaled", |all| all.len() == replicas).await?;
        assert_eq!(held_pods(&claims), ["p1", "p2"]);
    }
    let says_why = |set: &Value| {
        set.at("/status/replicas") == 3
            && set.condition("Reconciling").text("/message").contains("no ready pod")
    };
    assert_eq!(
        lab.of(CLAIM_SET).until("s", "says why it waits", says_why).await?.at("/status/readyReplicas"),
        2
    );
    add_pods(&lab, &["p3"]).await?;
    until_holds(&lab, &["p1", "p2", "p3"]).await.map(drop)
}

async fn replaces_outdated_claims_without_dropping_below_its_replicas(lab: Lab) -> Result<()> {
    let _controller = holding(&lab, &["old1", "old2"]).await?;
    let mut history = lab.of(CLAIM).history().await?;
    for pod in ["old1", "old2"] {
        lab.of(POD).patch(pod, json!({"metadata": {"labels": {"matrixorigin.io/outdated": "y"}}})).await?;
    }
    history.until("the surge", |all| all.len() == 3).await?;
    add_pods(&lab, &["new1", "new2"]).await?;
    for claims in history.until("the end", |all| all.len() == 2 && held_pods(all) == ["new1", "new2"]).await?
    {
        assert!(held_pods(claims).len() >= 2, "{claims:?}");
        assert!(claims.iter().filter(|claim| !claim.is_terminating()).count() <= 3, "{claims:?}");
    }
    lab.of(CLAIM_SET).until_is("s", "Ready").await.map(drop)
}

async fn deletes_the_claim_of_the_cheapest_pod_first(lab: Lab) -> Result<()> {
    let controller = holding(&lab, &["p1", "p2", "p3"]).await?;
    // A restart shows it the costs for certain; a watch might bring them after the new replicas.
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
        lab.of(CLAIM_SET).patch("s", spec(json!({"replicas": left.len()}))).await?;
        until_holds(&lab, left).await?;
    }
    Ok(())
}

async fn replaces_a_lost_claim(lab: Lab) -> Result<()> {
    let _controller = holding(&lab, &["p1"]).await?;
    let mut history = lab.of(CLAIM).history().await?;
    add_pods(&lab, &["p2"]).await?;
    lab.of(POD).delete("p1").await?;
    let states = history.until("p2 is held", |all| all.len() == 1 && held_pods(all) == ["p2"]).await?;
    let lost = states.iter().flatten().find(|claim| claim.text("/status/phase") == "Lost").unwrap();
    assert_eq!((lost.text("/spec/podName"), lost.condition("Stalled").text("/reason")), ("p1", "PodGone"));
    Ok(())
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

async fn leaves_its_claims_when_told_to_orphan_them(lab: Lab) -> Result<()> {
    let _controller = holding(&lab, &["p1"]).await?;
    lab.of(CLAIM_SET).delete_with("s", &DeleteParams::orphan()).await?;
    lab.of(CLAIM_SET).until_gone("s").await?;
    assert_eq!(held_pods(&lab.of(CLAIM).all().await?), ["p1"]);
    Ok(())
}

async fn reports_bad_objects_and_serves_their_neighbour(lab: Lab) -> Result<()> {
    let mut mismatched = claim_set(2);
    mismatched["spec"]["selector"] = json!({"matchLabels": {"not": "in-the-template"}});
    lab.of(CLAIM_SET).create("mismatched", mismatched).await?;
    lab.of(CLAIM)
        .create("bad", spec(json!({"selector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}})))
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
    assert_eq!(lab.of(CLAIM).all().await?.len(), 2);
    Ok(())
}

async fn binds_nothing_with_the_binder_off(lab: Lab) -> Result<()> {
    add_pods(&lab, &["p1"]).await?;
    lab.of(POD).until_is("p1", "Ready").await?;
    let controller = lab.start_with(ClaimSet, &["--binder=false"]).await?;
    lab.of(CLAIM_SET).create("s", claim_set(1)).await?;
    lab.of(CLAIM_SET).until_is("s", "Reconciling").await?;
    controller.until_idle(1.0).await?;
    assert_eq!(lab.of(CLAIM).all().await?[0]["status"], json!({"observedGeneration": -1}));
    assert_eq!(lab.of(POD).get("p1").await?.label(PHASE), "Idle");
    Ok(())
}
