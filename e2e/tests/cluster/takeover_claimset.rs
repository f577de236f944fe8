//! Tests of taking sets, claims and pods over from MatrixOne's operator, and of leaving them so
//! that the operator can take them back.

use anyhow::Result;
use drover_e2e::{Binary::ClaimSet, Json, Lab, cases, fixtures::*, kinds::*};
use serde_json::{Value, json};

use crate::claimset::{CLAIMED_BY, NO_DELAYS, PHASE, add_pods, held_pods, until_phase};

cases! {
    Namespace: [keeps_matrixones_claims_and_adds_one_that_it_would_count, finishes_a_binding_that_matrixone_could_not],
}

const ID: &str = "claim.matrixorigin.io/instance-id";
const SET_FINALIZER: &str = "matrixorigin.io/cn-claimset-manager";
const CLAIM_FINALIZER: &str = "matrixorigin.io/cn-claim-manager";

async fn add_set(lab: &Lab, replicas: usize) -> Result<Value> {
    let mut set = claim_set(replicas);
    set["metadata"] = json!({"finalizers": [SET_FINALIZER]});
    set["spec"]["selector"] = json!({"matchLabels": {"tenant": "t"}});
    set["spec"]["template"]["metadata"] = json!({"labels": {"tenant": "t"}});
    lab.of(CLAIM_SET).create("s", set).await
}

/// Creates a claim of `set` and the pod `id`, which is labelled as bound but has none of Drover's
/// annotations.
async fn add_claim(lab: &Lab, set: &Value, id: &str, is_database: bool) -> Result<()> {
    let (name, mut claim, mut pod) = (format!("s-{id}"), claim(), idle());
    pod["metadata"]["labels"] = json!({
        "pool": "a", PHASE: "Bound", CLAIMED_BY: name, "matrixorigin.io/claimset": "s", "matrixorigin.io/owner": "s", "extra": "x",
    });
    let owner = json!({"apiVersion": CLAIM_SET.api_version, "kind": CLAIM_SET.name, "name": "s", "uid": set.uid(), "controller": true});
    let labels = json!({"tenant": "t", "matrixorigin.io/claimset": "s", ID: id});
    claim["metadata"] =
        json!({"labels": labels, "ownerReferences": [owner], "finalizers": [CLAIM_FINALIZER]});
    claim["spec"]["ownerName"] = "s".into();
    claim["spec"]["additionalPodLabels"] = json!({"extra": "x"});
    // On any other pod, the operator gets no further than the pod's labels.
    let mut status = json!({"phase": "Pending"});
    if is_database {
        pod["metadata"]["labels"]["matrixorigin.io/component"] = "CNSet".into();
        claim["spec"]["podName"] = id.into();
        status = json!({"phase": "Bound", "store": {"string": id, "serviceID": "id", "sqlAddress": "cn:6001", "workState": 1}});
    }
    lab.of(POD).create(id, pod).await?;
    lab.of(CLAIM).create(&name, claim).await?;
    lab.of(CLAIM)
        .patch_subresource(&name, "status", json!({"status": status}))
        .await
        .map(drop)
}

async fn keeps_matrixones_claims_and_adds_one_that_it_would_count(lab: Lab) -> Result<()> {
    let set = add_set(&lab, 2).await?;
    add_claim(&lab, &set, "bcdfg", true).await?;
    let before = lab.of(CLAIM).get("s-bcdfg").await?;

    let controller = lab.start_with(ClaimSet, &["--binder=false"]).await?;
    let set = lab
        .of(CLAIM_SET)
        .until("s", "has both", |set| set.at("/status/replicas") == 2)
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(lab.of(CLAIM).get("s-bcdfg").await?, before);
    assert_eq!(set.at("/metadata/finalizers"), &json!([SET_FINALIZER]));
    assert!(
        set.list("/status/claims")
            .contains(&json!({"phase": "Bound", "store": before.at("/status/store")})),
        "{set}"
    );

    // The operator counts claims by the set's selector, and deletes those that have no id.
    let claims = lab.of(CLAIM).all().await?;
    assert_eq!(claims.len(), 2);
    for claim in &claims {
        assert_eq!(
            (claim.label("tenant"), claim.name()),
            ("t", &*format!("s-{}", claim.label(ID)))
        );
    }
    Ok(())
}

async fn finishes_a_binding_that_matrixone_could_not(lab: Lab) -> Result<()> {
    let set = add_set(&lab, 1).await?;
    add_pods(&lab, &["spare"]).await?;
    add_claim(&lab, &set, "hjklm", false).await?;
    lab.of(POD).until_is("spare", "Ready").await?;

    let _controller = lab.start_with(ClaimSet, NO_DELAYS).await?;
    lab.of(CLAIM_SET).until_is("s", "Ready").await?;
    let claims = lab.of(CLAIM).all().await?;
    assert_eq!(
        (names(&claims), held_pods(&claims)),
        (vec!["s-hjklm"], vec!["hjklm"])
    );

    // Both finalizers belong to the operator, and so does the label that is removed when the pod is
    // released.
    lab.of(CLAIM_SET).delete("s").await?;
    lab.of(CLAIM_SET).until_gone("s").await?;
    let released = until_phase(&lab, "hjklm", "Idle").await?;
    assert_eq!(
        released.at("/metadata/labels"),
        &json!({"pool": "a", PHASE: "Idle", "matrixorigin.io/last-owner": "s"})
    );
    Ok(())
}
