//! Tests of taking sets, claims and pods over from MatrixOne's operator, and of leaving them so
//! that the operator can take them back.
//!
//! A claim is a CNClaim, MatrixOne's resource that is bound to one pod from a pool of labelled idle
//! pods. A claim set (CNClaimSet) keeps a number of claims.

use anyhow::Result;
use drover_e2e::{Binary::ClaimSet, Json, TestEnv, cases, fixtures::*, kinds::*};
use serde_json::{Value, json};

use crate::claimset::{
    CLAIMED_BY_LABEL, NO_DELAYS, PHASE_LABEL, bound_pod_names, create_idle_pods, until_pool_phase,
};

cases! {
    Namespace: [
        matrixones_claims_are_kept_and_a_new_claim_has_the_labels_that_it_expects,
        a_binding_that_matrixone_left_pending_is_completed,
    ],
}

const CLAIM_ID_LABEL: &str = "claim.matrixorigin.io/instance-id";
const SET_FINALIZER: &str = "matrixorigin.io/cn-claimset-manager";
const CLAIM_FINALIZER: &str = "matrixorigin.io/cn-claim-manager";

async fn add_set(env: &TestEnv, replicas: usize) -> Result<Value> {
    let mut set = claim_set(replicas);
    set["metadata"] = json!({"finalizers": [SET_FINALIZER]});
    set["spec"]["selector"] = json!({"matchLabels": {"tenant": "t"}});
    set["spec"]["template"]["metadata"] = json!({"labels": {"tenant": "t"}});
    env.api(CLAIM_SET).create("s", set).await
}

/// MatrixOne's operator completes a binding only if the pod runs MatrixOne's database.
#[derive(Clone, Copy, Eq, PartialEq)]
enum PodRuns {
    Database,
    OtherProgram,
}

/// Creates a claim of `set` and the pod `id`, which is labelled as bound but has none of Drover's
/// annotations.
async fn add_claim(env: &TestEnv, set: &Value, id: &str, runs: PodRuns) -> Result<()> {
    let (name, mut claim, mut pod) = (format!("s-{id}"), claim(), idle_pod());
    pod["metadata"]["labels"] = json!({
        "pool": "a", PHASE_LABEL: "Bound", CLAIMED_BY_LABEL: name, "matrixorigin.io/claimset": "s", "matrixorigin.io/owner": "s", "extra": "x",
    });
    let owner = json!({"apiVersion": CLAIM_SET.api_version, "kind": CLAIM_SET.name, "name": "s", "uid": set.uid(), "controller": true});
    let labels = json!({"tenant": "t", "matrixorigin.io/claimset": "s", CLAIM_ID_LABEL: id});
    claim["metadata"] =
        json!({"labels": labels, "ownerReferences": [owner], "finalizers": [CLAIM_FINALIZER]});
    claim["spec"]["ownerName"] = "s".into();
    claim["spec"]["additionalPodLabels"] = json!({"extra": "x"});
    // For a pod without the database, the operator labels the pod and leaves the claim pending.
    let mut status = json!({"phase": "Pending"});
    if runs == PodRuns::Database {
        pod["metadata"]["labels"]["matrixorigin.io/component"] = "CNSet".into();
        claim["spec"]["podName"] = id.into();
        status = json!({"phase": "Bound", "store": {"string": id, "serviceID": "id", "sqlAddress": "cn:6001", "workState": 1}});
    }
    env.api(POD).create(id, pod).await?;
    env.api(CLAIM).create(&name, claim).await?;
    env.api(CLAIM)
        .patch_subresource(&name, "status", json!({"status": status}))
        .await
        .map(drop)
}

async fn matrixones_claims_are_kept_and_a_new_claim_has_the_labels_that_it_expects(
    env: TestEnv,
) -> Result<()> {
    let set = add_set(&env, 2).await?;
    add_claim(&env, &set, "bcdfg", PodRuns::Database).await?;
    let before = env.api(CLAIM).get("s-bcdfg").await?;

    let controller = env.start_with(ClaimSet, &["--binder=false"]).await?;
    let set = env
        .api(CLAIM_SET)
        .until("s", "has both claims", |set| {
            set.at("/status/replicas") == 2
        })
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(env.api(CLAIM).get("s-bcdfg").await?, before);
    assert_eq!(set.at("/metadata/finalizers"), &json!([SET_FINALIZER]));
    assert!(
        set.list("/status/claims")
            .contains(&json!({"phase": "Bound", "store": before.at("/status/store")})),
        "{set}"
    );

    // The operator counts claims by the set's selector, and deletes those that have no instance ID
    // label.
    let claims = env.api(CLAIM).all().await?;
    assert_eq!(claims.len(), 2);
    for claim in &claims {
        assert_eq!(
            (claim.label("tenant"), claim.name()),
            ("t", &*format!("s-{}", claim.label(CLAIM_ID_LABEL)))
        );
    }
    Ok(())
}

async fn a_binding_that_matrixone_left_pending_is_completed(env: TestEnv) -> Result<()> {
    let set = add_set(&env, 1).await?;
    create_idle_pods(&env, &["spare"]).await?;
    add_claim(&env, &set, "hjklm", PodRuns::OtherProgram).await?;
    env.api(POD).until_is("spare", "Ready").await?;

    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    env.api(CLAIM_SET).until_is("s", "Ready").await?;
    let claims = env.api(CLAIM).all().await?;
    assert_eq!(
        (names(&claims), bound_pod_names(&claims)),
        (vec!["s-hjklm"], vec!["hjklm"])
    );

    // Both finalizers belong to the operator, and so does the label that is removed when the pod is
    // released.
    env.api(CLAIM_SET).delete("s").await?;
    env.api(CLAIM_SET).until_gone("s").await?;
    let released = until_pool_phase(&env, "hjklm", "Idle").await?;
    assert_eq!(
        released.at("/metadata/labels"),
        &json!({"pool": "a", PHASE_LABEL: "Idle", "matrixorigin.io/last-owner": "s"})
    );
    Ok(())
}
