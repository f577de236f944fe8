//! Tests of the queue of pending claims on a simulated node: its order, its cost, and a claim that
//! cannot be bound.
//!
//! A claim is a CNClaim, MatrixOne's resource that is bound to one pod from a pool of labelled idle
//! pods. A claim set (CNClaimSet) keeps a number of claims. The binder is the reconciler that binds
//! claims.

use std::collections::HashSet;

use anyhow::Result;
use drover_e2e::{
    Binary::ClaimSet, Json, Process, TestEnv, audit, cases, fixtures::*, kinds::*, manifests, poll,
};
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, PostParams};
use serde_json::{Value, json};

use crate::claimset::{CLAIMED_BY_LABEL, bound_pod_names, create_idle_pods, metadata_patch};

cases! {
    OwnControlPlane: [
        new_pods_go_to_the_oldest_claims_with_few_writes_and_reconciles_per_pod,
        a_claim_whose_binding_is_refused_does_not_block_newer_claims,
    ],
}

async fn until_metric(controller: &Process, series: &str, value: f64) -> Result<()> {
    poll(series, || async {
        Ok(controller
            .metric(series)
            .await
            .ok()
            .filter(|it| *it == value)
            .map(drop))
    })
    .await?;
    controller.until_idle_after_reconciles(1.0).await
}

async fn binder_reconciles(controller: &Process) -> Result<f64> {
    controller
        .metric(r#"reconcile_time_seconds_count{controller="cnclaim"}"#)
        .await
}

async fn new_pods_go_to_the_oldest_claims_with_few_writes_and_reconciles_per_pod(
    env: TestEnv,
) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let (claims, pods) = (env.api(CLAIM), env.api(POD));
    let writes = || audit::writes(&env.cluster, ClaimSet, &env.namespace);

    create_idle_pods(&env, &["warm"]).await?;
    pods.until_is("warm", "Ready").await?;
    let controller = env.start(ClaimSet).await?;
    claims.create("lucky", claim()).await?;
    claims.until_is("lucky", "Ready").await?;
    controller.until_idle_after_reconciles(1.0).await?;
    let claim_patch = "patch cnclaims lucky 200";
    assert_eq!(
        writes()?,
        [
            claim_patch,
            "patch pods warm 200",
            claim_patch,
            "patch cnclaims/status lucky 200"
        ]
    );

    let by_age = create_pending_claims(&env, &controller).await?;
    // The API server logs a request after it has answered.
    let is_logged =
        |write: &&String| write.starts_with("patch cnclaims") && write.ends_with(" 200");
    poll("the audit log to have all writes", || async {
        Ok((writes()?.iter().filter(is_logged).count() >= 3 + 2 * 500).then_some(()))
    })
    .await?;
    let (writes_before, reconciles_before) =
        (writes()?.len(), binder_reconciles(&controller).await?);

    let create = async |number| {
        pods.create(&format!("p{number}"), idle_pool_pod())
            .await
            .map(drop)
    };
    stream::iter(0..250)
        .map(create)
        .buffer_unordered(8)
        .try_collect::<()>()
        .await?;
    until_metric(&controller, r#"phase="Bound""#, 251.0).await?;

    let mut all = claims.all().await?;
    all.retain(|claim| claim.is("Ready") && claim.name() != "lucky");
    let oldest: HashSet<_> = by_age[..250].iter().map(String::as_str).collect();
    assert_eq!(names(&all).into_iter().collect::<HashSet<_>>(), oldest);
    let stored = pods.all().await?;
    let pairs: HashSet<_> = stored
        .iter()
        .map(|pod| (pod.label(CLAIMED_BY_LABEL), pod.name()))
        .collect();
    assert!(
        all.iter()
            .all(|claim| pairs.contains(&(claim.name(), claim.text("/spec/podName"))))
    );

    let writes = writes()?.split_off(writes_before);
    let reconciles = binder_reconciles(&controller).await? - reconciles_before;
    let failed_writes: Vec<_> = writes
        .iter()
        .filter(|write| !write.ends_with(" 200"))
        .collect();
    eprintln!(
        "250 bindings took {} writes and {reconciles} reconciles; not 200: {failed_writes:?}",
        writes.len()
    );
    assert!(writes.len() <= 4 * 250, "{writes:?}");
    // No other claim may be patched. Other writes are ignored here, because the controller creates
    // an Event when a busy API server refuses a write.
    let to_claims = writes
        .iter()
        .filter(|write| write.starts_with("patch cnclaims"));
    let to_others: Vec<_> = to_claims
        .filter(|write| !oldest.contains(write.split(' ').nth(2).unwrap()))
        .collect();
    assert!(to_others.is_empty(), "{to_others:?}");
    // A claim is enqueued when a pod is reserved for it, and may be enqueued by the watch event of
    // each of its writes. If the other claims were enqueued too, one pod could cost 500 reconciles.
    assert!(reconciles <= 5.0 * 250.0);
    Ok(())
}

async fn a_claim_whose_binding_is_refused_does_not_block_newer_claims(env: TestEnv) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]});
    let check =
        json!({"expression": "!('banned' in object.metadata.labels)", "message": "not that label"});
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [check]});
    let binding = json!({"policyName": "labels", "validationActions": ["Deny"]});
    let group = "admissionregistration.k8s.io";
    for (kind, spec) in [
        ("ValidatingAdmissionPolicy", policy),
        ("ValidatingAdmissionPolicyBinding", binding),
    ] {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let object = DynamicObject::new("labels", &resource).data(json!({"spec": spec}));
        Api::all_with(env.cluster.client(), &resource)
            .create(&PostParams::default(), &object)
            .await?;
    }
    let (claims, pods) = (env.api(CLAIM), env.api(POD));
    pods.create("probe", idle_pod()).await?;
    let ban = || async {
        Ok(pods
            .patch("probe", metadata_patch("labels", json!({"banned": "y"})))
            .await
            .err()
            .map(drop))
    };
    poll("the policy to take effect", ban).await?;

    let _controller = env.start(ClaimSet).await?;
    claims
        .create(
            "older",
            spec(json!({"selector": {}, "additionalPodLabels": {"banned": "y"}})),
        )
        .await?;
    create_idle_pods(&env, &["p1"]).await?;
    let is_refused = |claim: &Value| claim.condition("Ready")["reason"] == "BindRefused";
    let refused = claims.until("older", "is refused", is_refused).await?;
    assert!(
        refused
            .condition("Ready")
            .text("/message")
            .contains("not that label")
    );
    claims.create("younger", claim()).await?;
    assert_eq!(
        bound_pod_names(&[claims.until_is("younger", "Ready").await?]),
        ["p1"]
    );

    claims
        .patch("older", spec(json!({"additionalPodLabels": null})))
        .await?;
    create_idle_pods(&env, &["p2"]).await?;
    claims.until_is("older", "Ready").await.map(drop)
}

/// Creates 500 claims, waits until all are pending, and returns their names with the oldest first.
async fn create_pending_claims(
    env: &TestEnv,
    controller: &drover_e2e::Process,
) -> Result<Vec<String>> {
    let claims = env.api(CLAIM);
    // The claims' names are not in order of age, and two different selectors match the same pods.
    let by_age: Vec<_> = (0..500)
        .map(|age| format!("c{:03}", age * 77 % 500))
        .collect();
    for (position, name) in by_age.iter().enumerate() {
        claims
            .create(
                name,
                if position % 3 == 0 {
                    spec(json!({"selector": {}}))
                } else {
                    claim()
                },
            )
            .await?;
    }
    until_metric(controller, r#"phase="Pending""#, 500.0).await?;
    poll("all claims to be Reconciling", || async {
        Ok((claims
            .all()
            .await?
            .iter()
            .filter(|claim| claim.is("Reconciling"))
            .count()
            == 500)
            .then_some(()))
    })
    .await?;
    controller.until_idle_after_reconciles(1.0).await?;
    Ok(by_age)
}
