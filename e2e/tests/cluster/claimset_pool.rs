//! Tests of claims whose pool is a Deployment.
//!
//! A claim is a CNClaim, MatrixOne's resource that is bound to one pod from a pool of labelled idle
//! pods. A claim set (CNClaimSet) keeps a number of claims. A pod that a claim has released drains,
//! which means that the controller waits for its work to end.

use anyhow::{Context, Result, ensure};
use drover_cluster::images;
use drover_e2e::{Binary::ClaimSet, Json, TestEnv, cases, fixtures::*, kinds::*, manifests, root};
use serde_json::{Value, json};

use crate::claimset::{CLAIMED_BY_LABEL, NO_DELAYS, PHASE_LABEL, bound_pod_names, score_patch};

cases! {
    LocalKubelet: [the_example_keeps_three_ready_claims_in_a_rollout_and_scales],
    Namespace: [
        a_broken_template_stops_the_rollout_at_one_surge_claim_until_a_rollback,
        claims_bind_old_pods_and_report_the_error_while_new_pods_cannot_start,
        a_released_pod_drains_after_its_claim_is_gone_and_is_not_bound_again,
        a_pool_that_opts_into_reuse_gets_its_pod_back_until_it_is_deleted,
    ],
}

async fn kubectl(env: &TestEnv, line: &str) -> Result<String> {
    let mut command =
        tokio::process::Command::new(env.cluster.kubectl().context("there is no kubectl")?);
    command
        .env("KUBECONFIG", env.cluster.kubeconfig())
        .env("HOME", env.cluster.directory());
    let output = command
        .args(["--namespace", &env.namespace])
        .args(line.split(' '))
        .output()
        .await?;
    ensure!(
        output.status.success(),
        "kubectl {line}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

fn bound_pods(pods: &[Value]) -> Vec<&Value> {
    pods.iter()
        .filter(|pod| pod.label(PHASE_LABEL) == "Bound")
        .collect()
}

fn image(pod: &Value) -> &str {
    pod.text("/spec/containers/0/image")
}

async fn set_image(env: &TestEnv, image: &str) -> Result<()> {
    let template = spec(json!({"containers": [container("worker", image, IDLE_SCRIPT)]}));
    env.api(DEPLOYMENT)
        .patch("warm", spec(json!({"template": template})))
        .await
        .map(drop)
}

async fn the_example_keeps_three_ready_claims_in_a_rollout_and_scales(env: TestEnv) -> Result<()> {
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    let (sets, claims, pods) = (env.api(CLAIM_SET), env.api(CLAIM), env.api(POD));
    env.apply(manifests::example(ClaimSet)?).await?;
    kubectl(
        &env,
        "wait --for=condition=Ready --timeout=2m cnclaimset/tenant",
    )
    .await?;
    let (mut set_history, mut claim_history, mut pod_history) = (
        sets.history().await?,
        claims.history().await?,
        pods.history().await?,
    );
    let old = claim_history.latest();

    kubectl(
        &env,
        &format!("set image deployment/warm worker={}", images::NEW),
    )
    .await?;
    let are_new = |all: &[Value]| all.len() == 5 && all.iter().all(|pod| image(pod) == images::NEW);
    for all in pod_history
        .until("three bound and two idle pods have the new image", are_new)
        .await?
    {
        assert!(
            bound_pods(all)
                .iter()
                .filter(|pod| pod.is("Ready") && !pod.is_terminating())
                .count()
                >= 3
        );
    }
    let are_replaced = |all: &[Value]| {
        all.iter()
            .all(|claim| old.iter().all(|old| old.uid() != claim.uid()))
    };
    for all in claim_history
        .until("all are replaced", are_replaced)
        .await?
    {
        let live = all.iter().filter(|claim| !claim.is_terminating());
        assert!(
            bound_pod_names(all).len() >= 3 && live.count() <= 4,
            "{all:?}"
        );
    }
    set_history
        .until("the set reports the rollout", |all| {
            all[0].condition("Ready")["reason"] == "RollingOut"
        })
        .await?;
    let states = set_history
        .until("the set is Ready", |all| all[0].is("Ready"))
        .await?;
    assert!(
        states
            .iter()
            .all(|all| all[0].at("/status/readyReplicas").as_u64() >= Some(3))
    );
    assert_eq!(set_history.latest()[0].at("/status/updatedReplicas"), 3);

    for replicas in [5, 1] {
        kubectl(
            &env,
            &format!("scale cnclaimset/tenant --replicas={replicas}"),
        )
        .await?;
        let set = sets.until_is("tenant", "Ready").await?;
        pods.until_all("the pool is full", |all| all.len() == replicas + 2)
            .await?;
        let selected = kubectl(
            &env,
            &format!("get pods -o name -l {}", set.text("/status/labelSelector")),
        )
        .await?;
        assert_eq!(selected.lines().count(), replicas);
    }

    assert_kubectl_handles_a_bound_pod(&env).await?;

    kubectl(&env, "delete deployment/warm cnclaimset/tenant").await?;
    pods.until_all("none is left", <[Value]>::is_empty)
        .await
        .map(drop)
}

/// Checks that kubectl can drain a bound pod's node, and that it prints the claim's columns.
async fn assert_kubectl_handles_a_bound_pod(env: &TestEnv) -> Result<()> {
    let pods = env.api(POD);
    // `kubectl drain` would refuse a pod that has no controller.
    let pod = pods
        .until_any("one is bound", |pod| pod.label(PHASE_LABEL) == "Bound")
        .await?;
    let (node, claim) = (pod.text("/spec/nodeName"), pod.label(CLAIMED_BY_LABEL));
    let drained = kubectl(
        env,
        &format!("drain {node} --dry-run=client --pod-selector={CLAIMED_BY_LABEL}={claim}"),
    )
    .await?;
    assert!(drained.contains(pod.name()), "{drained}");
    let row = kubectl(env, &format!("get cnclaim {claim} --no-headers")).await?;
    let columns: Vec<_> = row.split_whitespace().collect();
    assert_eq!(
        columns[1..5],
        [pod.name(), "Bound", pod.text("/status/podIP"), "Bound"]
    );
    Ok(())
}

async fn a_broken_template_stops_the_rollout_at_one_surge_claim_until_a_rollback(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(ClaimSet).await?;
    env.apply(manifests::example(ClaimSet)?).await?;
    env.api(CLAIM_SET).until_is("tenant", "Ready").await?;
    env.api(POD)
        .until_all("the pool is full", |all| {
            all.len() == 5 && all.iter().all(|pod| pod.is("Ready"))
        })
        .await?;
    let before = env.api(CLAIM).all().await?;

    // The Deployment keeps its idle pods of the old template meanwhile.
    set_image(&env, images::MISSING).await?;
    let reports_no_idle_pod = |set: &Value| {
        set.at("/status/updatedReplicas") == 0
            && set
                .condition("Reconciling")
                .text("/message")
                .contains("no ready, idle")
    };
    let set = env
        .api(CLAIM_SET)
        .until("tenant", "reports that no pod is idle", reports_no_idle_pod)
        .await?;
    assert_eq!(
        [set.at("/status/replicas"), set.at("/status/readyReplicas")],
        [4, 3]
    );
    assert_eq!(
        bound_pod_names(&env.api(CLAIM).all().await?),
        bound_pod_names(&before)
    );

    set_image(&env, images::OLD).await?;
    let set = env.api(CLAIM_SET).until_is("tenant", "Ready").await?;
    assert_eq!(
        [
            set.at("/status/replicas"),
            set.at("/status/updatedReplicas")
        ],
        [3, 3]
    );
    Ok(())
}

async fn claims_bind_old_pods_and_report_the_error_while_new_pods_cannot_start(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    let (sets, claims) = (env.api(CLAIM_SET), env.api(CLAIM));
    env.apply(manifests::example(ClaimSet)?).await?;
    sets.until_is("tenant", "Ready").await?;
    let is_full = |all: &[Value]| all.len() == 5 && all.iter().all(|pod| pod.is("Ready"));
    env.api(POD).until_all("the pool is full", is_full).await?;
    let before = claims.all().await?;
    let mut history = claims.history().await?;
    set_image(&env, images::MISSING).await?;
    let reports_pull_error = |object: &Value| {
        let message = object.condition("Ready").text("/message");
        message.contains("ErrImagePull") || message.contains("ImagePullBackOff")
    };
    sets.until("tenant", "reports the image pull error", reports_pull_error)
        .await?;

    // More claims are bound than the pool has idle pods, because the old ReplicaSet keeps refilling
    // the pool.
    for name in ["u1", "u2", "u3"] {
        claims
            .create(name, spec(json!({"selector": {}, "poolName": "warm"})))
            .await?;
        let claim = claims
            .until(name, "is ready", |claim| {
                claim.is("Ready") && reports_pull_error(claim)
            })
            .await?;
        assert_eq!(claim.text("/status/phase"), "Outdated");
    }
    let states = history
        .until("all three are bound", |all| bound_pod_names(all).len() == 6)
        .await?;
    assert!(states.iter().all(|all| {
        bound_pod_names(all)
            .iter()
            .filter(|pod| bound_pod_names(&before).contains(pod))
            .count()
            == 3
    }));
    assert_eq!(
        history.latest().len(),
        7,
        "expected 6 bound claims, and the set's surge claim that waits for an updated pod"
    );

    // The set uses idle pods of the old template to replace a lost pod and to scale out.
    let lost = bound_pod_names(&before)[0];
    env.api(POD).delete(lost).await?;
    claims
        .until_all("the lost pod is replaced", |all| {
            bound_pod_names(all).len() == 6 && !bound_pod_names(all).contains(&lost)
        })
        .await?;
    sets.patch("tenant", spec(json!({"replicas": 4}))).await?;
    let has_grown =
        |set: &Value| set.at("/status/readyReplicas") == 4 && set.at("/status/replicas") == 5;
    sets.until("tenant", "has scaled out", has_grown).await?;

    set_image(&env, images::NEW).await?;
    assert_eq!(
        sets.until_is("tenant", "Ready")
            .await?
            .at("/status/updatedReplicas"),
        4
    );
    claims
        .until("u1", "no longer reports the image pull error", |claim| {
            claim.is("Ready") && !reports_pull_error(claim)
        })
        .await
        .map(drop)
}

async fn a_released_pod_drains_after_its_claim_is_gone_and_is_not_bound_again(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    let (claims, pods) = (env.api(CLAIM), env.api(POD));
    env.apply(manifests::example(ClaimSet)?[..1].to_vec())
        .await?;
    claims
        .create("first", spec(json!({"selector": {}})))
        .await?;
    let first = claims.until_is("first", "Ready").await?;
    let name = first.text("/spec/podName");
    let pod = pods.patch(name, score_patch("1")).await?;
    assert_eq!(
        (
            pod.list("/metadata/ownerReferences").len(),
            pod.text("/metadata/ownerReferences/0/uid")
        ),
        (2, first.uid())
    );
    claims
        .create("second", spec(json!({"selector": {}, "podName": name})))
        .await?;
    claims.until_is("second", "Reconciling").await?;
    let mut history = pods.history().await?;

    claims.delete("first").await?;
    claims.until_gone("first").await?;
    let draining = pods.get(name).await?;
    assert_eq!(
        (
            draining.label(PHASE_LABEL),
            draining.list("/metadata/ownerReferences")
        ),
        ("Draining", &[][..])
    );
    pods.patch(name, score_patch("0")).await?;
    let states = history
        .until("the released pod is gone", |all| {
            !names(all).contains(&name)
        })
        .await?;
    assert!(
        states
            .iter()
            .flatten()
            .all(|pod| pod.label(CLAIMED_BY_LABEL) != "second")
    );
    Ok(())
}

async fn a_pool_that_opts_into_reuse_gets_its_pod_back_until_it_is_deleted(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    let (claims, pods) = (env.api(CLAIM), env.api(POD));
    let example = manifests::read(&root().join("examples/claimset-reuse.yaml"))?;
    env.apply(example.clone()).await?;
    let first = claims.until_is("alice", "Ready").await?;
    let name = first.text("/spec/podName");
    // Once the pod is back in the pool, the ReplicaSet has one pod too many. The deletion cost
    // makes the ReplicaSet delete another pod.
    let cost = json!({"controller.kubernetes.io/pod-deletion-cost": "1"});
    assert_eq!(
        pods.patch(name, json!({"metadata": {"annotations": cost}}))
            .await?
            .label("app"),
        "alice"
    );
    pods.until_all("the pool is full", |all| all.len() == 3)
        .await?;

    claims.delete("alice").await?;
    claims.until_gone("alice").await?;
    pods.until_all("the pool has two idle pods", |all| {
        all.len() == 2 && all.iter().all(|pod| pod.label(PHASE_LABEL) == "Idle")
    })
    .await?;
    let back = pods.get(name).await?;
    assert_eq!(
        [
            back.text("/metadata/ownerReferences/0/kind"),
            back.label("app")
        ],
        ["ReplicaSet", ""]
    );
    env.apply(example[1..].to_vec()).await?;
    assert_eq!(
        claims
            .until_is("alice", "Ready")
            .await?
            .text("/spec/podName"),
        name
    );

    env.api(DEPLOYMENT).delete("shared").await?;
    pods.until_all("only the bound pod is left", |all| names(all) == [name])
        .await?;
    assert!(claims.get("alice").await?.is("Ready"));
    claims.delete("alice").await?;
    pods.until_all("none is left", <[Value]>::is_empty)
        .await
        .map(drop)
}
