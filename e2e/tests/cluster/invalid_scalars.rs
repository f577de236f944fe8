//! Tests of values in sandboxes, pools, snapshots and claims that can never work. New values are
//! refused, and stored values stop only the work that they govern.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A Pool keeps
//! idle pods ready, and grants (allocates) them to sandboxes. A claim is a CNClaim, MatrixOne's
//! resource that is bound to one pod from a pool of labelled idle pods. A claim set (CNClaimSet)
//! keeps a number of claims.

use anyhow::Result;
use drover_e2e::{
    Binary, Json, TestEnv, cases,
    fixtures::*,
    kinds::{Kind, *},
    manifests, poll, root,
    sandboxes::*,
};
use kube::api::{Api, DynamicObject, Patch, PatchParams};
use serde_json::{Value, json};

use crate::{
    claimset::{bound_pod_names, start_with_bound_set},
    pool::create_ready_sandbox,
};

cases! {
    Namespace: [
        the_api_server_refuses_invalid_values,
        a_set_with_an_invalid_selector_or_template_still_does_its_other_work,
        a_failed_snapshot_is_stalled_at_its_present_generation,
    ],
    OwnControlPlane: [
        stored_invalid_objects_are_reported_and_can_be_updated_and_deleted,
        a_pool_with_an_invalid_strategy_still_replaces_scales_and_grants_pods,
    ],
}

/// Returns each invalid object with its kind, its name and a part of the expected error.
fn invalid_objects() -> Vec<(Kind, String, Value, &'static str)> {
    let pool_with = |fields| with_spec(pool(0, 1, "Delete"), fields);
    let set_with = |fields| spec(json!({"replicas": 0, "template": with_spec(claim(), fields)}));
    let email = json!({"ownerName": "alice@example.com"});
    vec![
        (CLAIM, "c".repeat(64), claim(), "at most 63"),
        (
            CLAIM,
            "owner".into(),
            with_spec(claim(), email.clone()),
            "spec.ownerName",
        ),
        (
            CLAIM,
            "pool".into(),
            with_spec(claim(), json!({"poolName": "a/b"})),
            "spec.poolName",
        ),
        (
            CLAIM,
            "pod".into(),
            with_spec(claim(), json!({"podName": "Pod_1"})),
            "spec.podName",
        ),
        (CLAIM_SET, "s".repeat(58), claim_set(0), "at most 57"),
        (
            CLAIM_SET,
            "owner".into(),
            set_with(email),
            "spec.template.spec.ownerName",
        ),
        (
            CLAIM_SET,
            "pod".into(),
            set_with(json!({"podName": "p"})),
            "spec.template.spec.podName",
        ),
        (
            CLAIM_SET,
            "source".into(),
            set_with(json!({"sourcePod": {}})),
            "spec.template.spec.sourcePod",
        ),
        (SANDBOX, "s".repeat(64), sandbox(1), "at most 63"),
        (
            SANDBOX,
            "pool".into(),
            spec(json!({"poolRef": "My_Pool"})),
            "spec.poolRef",
        ),
        (
            SANDBOX,
            "policy".into(),
            with_spec(
                sandbox(0),
                json!({"taskResourcePolicyWhenCompleted": "release"}),
            ),
            "Retain or Release",
        ),
        (POOL, "p".repeat(64), pool(1, 1, "Delete"), "at most 63"),
        (
            POOL,
            "update".into(),
            pool_with(json!({"updateStrategy": {"maxUnavailable": "1"}})),
            "spec.updateStrategy.maxUnavailable",
        ),
        (
            POOL,
            "scale".into(),
            pool_with(json!({"scaleStrategy": {"maxUnavailable": -1}})),
            "spec.scaleStrategy.maxUnavailable",
        ),
        (
            SNAPSHOT,
            "empty".into(),
            spec(json!({"sandboxName": ""})),
            "spec.sandboxName",
        ),
    ]
}

async fn the_api_server_refuses_invalid_values(env: TestEnv) -> Result<()> {
    for (kind, name, object, part) in invalid_objects() {
        let refusal = env
            .api(kind)
            .dry_run_create(&name, object)
            .await
            .err()
            .map(|error| error.to_string());
        assert!(
            refusal.as_ref().is_some_and(|it| it.contains(part)),
            "{} {name}: {refusal:?}",
            kind.name
        );
    }
    // A sandbox with pool pods may have a long name, because the name is not used as a label value.
    env.api(SANDBOX)
        .dry_run_create(&"s".repeat(64), spec(json!({"poolRef": "*"})))
        .await?;
    env.api(CLAIM)
        .dry_run_create(
            &"c".repeat(63),
            with_spec(claim(), json!({"ownerName": "Alice_1.b", "podName": ""})),
        )
        .await?;
    env.api(CLAIM_SET)
        .dry_run_create(&"s".repeat(57), claim_set(1))
        .await?;

    let mut set = json!({"apiVersion": CLAIM_SET.api_version, "kind": CLAIM_SET.name, "metadata": {"name": "s"}});
    set["spec"] = json!({"replicas": 1, "template": with_spec(claim(), json!({"poolname": "a"}))});
    assert!(
        env.apply(vec![set])
            .await
            .unwrap_err()
            .to_string()
            .contains("poolname")
    );
    Ok(())
}

/// Installs or updates the CRDs of both controllers, each changed by `edit`.
async fn install_crds(env: &TestEnv, edit: fn(&mut Value)) -> Result<()> {
    let api = Api::<DynamicObject>::all_with(env.cluster.client(), &CRD.resource());
    for directory in ["crds/claimset", "crds/sandbox"] {
        for mut crd in manifests::read(&root().join(directory))? {
            edit(&mut crd);
            api.patch(
                crd.name(),
                &PatchParams::apply("test").force(),
                &Patch::Apply(&crd),
            )
            .await?;
        }
    }
    for kind in [CLAIM, CLAIM_SET, SANDBOX, POOL, SNAPSHOT] {
        poll("the kind to be served", || async {
            Ok(env.api(kind).all().await.ok())
        })
        .await?;
    }
    Ok(())
}

async fn stored_invalid_objects_are_reported_and_can_be_updated_and_deleted(
    env: TestEnv,
) -> Result<()> {
    install_crds(&env, manifests::remove_cel_rules).await?;
    for (kind, name, object, _) in invalid_objects() {
        env.api(kind).create(&name, object).await?;
    }
    install_crds(&env, |_| {}).await?;
    for (kind, name, object, part) in invalid_objects() {
        let is_refused = || async {
            let refusal = env
                .api(kind)
                .dry_run_create(&name, object.clone())
                .await
                .err();
            Ok(refusal.filter(|error| error.to_string().contains(part)))
        };
        poll(&format!("the rule for {} {name}", kind.name), is_refused).await?;
    }

    let _controllers = (
        env.start(Binary::Sandbox).await?,
        env.start(Binary::ClaimSet).await?,
    );
    for (kind, name, ..) in invalid_objects() {
        let mut edit = spec(match kind {
            CLAIM => json!({"additionalPodLabels": {"a": "b"}}),
            CLAIM_SET => json!({"replicas": 1, "template": {"metadata": {"labels": {"a": "b"}}}}),
            SANDBOX => json!({"expireTime": "2999-01-01T00:00:00Z"}),
            POOL => json!({"capacitySpec": {"poolMax": 2}}),
            _ => json!({}),
        });
        edit["metadata"] = json!({"labels": {"edited": "yes"}});
        let generation = env.api(kind).patch(&name, edit).await?["metadata"]["generation"].take();
        env.api(kind)
            .until(&name, "has a status", |it| {
                *it.at("/status/observedGeneration") == generation
            })
            .await?;
        env.api(kind).delete(&name).await?;
        env.api(kind).until_gone(&name).await?;
    }
    Ok(())
}

async fn a_pool_with_an_invalid_strategy_still_replaces_scales_and_grants_pods(
    env: TestEnv,
) -> Result<()> {
    install_crds(&env, manifests::remove_cel_rules).await?;
    let _controller = env.start(Binary::Sandbox).await?;
    let (pools, pods) = (env.api(POOL), env.api(POD));
    let until_available = async |count: usize| {
        let has_count = |pool: &Value| pool.is("Stalled") && pool.at("/status/available") == count;
        pools
            .until(
                POOL_NAME,
                &format!("is stalled, with {count} available"),
                has_count,
            )
            .await
    };
    pools
        .create(
            POOL_NAME,
            with_spec(
                pool(1, 9, "Delete"),
                json!({"updateStrategy": {"maxUnavailable": "1"}}),
            ),
        )
        .await?;
    assert!(
        until_available(1)
            .await?
            .condition("Stalled")
            .text("/message")
            .starts_with("spec.updateStrategy")
    );
    create_ready_sandbox(&env, "s", pooled_sandbox(2)).await?;
    let all = pods
        .until_all("the pool is refilled", |all| {
            all.len() == 3 && all.iter().all(|pod| pod.is("Ready"))
        })
        .await?;

    // Only the rolling update is blocked.
    let edit = json!({"template": {"metadata": {"labels": {"v": "2"}}}, "capacitySpec": {"bufferMin": 2, "bufferMax": 2}});
    pools.patch(POOL_NAME, spec(edit)).await?;
    assert_eq!(until_available(2).await?.at("/status/updated"), 1);
    for pod in &all {
        assert!(!pods.get(pod.name()).await?.is_terminating());
    }

    let edit = json!({"updateStrategy": null, "scaleStrategy": {"maxUnavailable": "all"}, "capacitySpec": {"bufferMin": 3, "bufferMax": 3}});
    pools.patch(POOL_NAME, spec(edit)).await?;
    pools
        .until(POOL_NAME, "is updated", |pool| {
            pool.at("/status/updated") == 3
        })
        .await?;
    until_available(3).await?;
    let edit = json!({"template": {"spec": {"containers": []}}, "capacitySpec": {"bufferMin": 1, "bufferMax": 1}});
    pools.patch(POOL_NAME, spec(edit)).await?;
    until_available(1).await.map(drop)
}

async fn a_set_with_an_invalid_selector_or_template_still_does_its_other_work(
    env: TestEnv,
) -> Result<()> {
    let _controller = start_with_bound_set(&env, &["p1", "p2"]).await?;
    let sets = env.api(CLAIM_SET);
    sets.patch(
        "s",
        spec(json!({"selector": {"matchLabels": {"not": "in-the-template"}}})),
    )
    .await?;
    sets.until_is("s", "Stalled").await?;
    env.api(POD).create("p3", idle_pool_pod()).await?;
    env.api(POD).delete("p1").await?;
    env.api(CLAIM)
        .until_all("the lost claim is replaced", |all| {
            bound_pod_names(all) == ["p2", "p3"]
        })
        .await?;

    let template = spec(json!({"additionalPodLabels": {"a": "not a label value"}}));
    sets.patch(
        "s",
        spec(json!({"selector": null, "template": template, "replicas": 1})),
    )
    .await?;
    let set = sets
        .until("s", "has scaled in", |set| {
            set.is("Stalled") && set.at("/status/replicas") == 1
        })
        .await?;
    assert!(
        set.condition("Stalled")
            .text("/message")
            .starts_with("spec.template.spec.additionalPodLabels")
    );
    Ok(())
}

async fn a_failed_snapshot_is_stalled_at_its_present_generation(env: TestEnv) -> Result<()> {
    let _controller = env.start(Binary::Sandbox).await?;
    env.api(SNAPSHOT)
        .create("s", spec(json!({"sandboxName": "missing"})))
        .await?;
    env.api(SNAPSHOT).until_is("s", "Stalled").await?;
    env.api(SNAPSHOT)
        .patch("s", spec(json!({"sandboxName": "other"})))
        .await?;
    assert_eq!(
        env.api(SNAPSHOT)
            .until_is("s", "Stalled")
            .await?
            .condition("Stalled")["observedGeneration"],
        2
    );
    Ok(())
}
