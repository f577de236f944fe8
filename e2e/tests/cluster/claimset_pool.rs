//! Tests of claims whose pool is a Deployment.

use anyhow::{Context, Result, ensure};
use drover_cluster::images;
use drover_e2e::{Binary::ClaimSet, Json, Lab, cases, fixtures::*, kinds::*, manifests, root};
use serde_json::{Value, json};

use crate::claimset::{CLAIMED_BY, NO_DELAYS, PHASE, held_pods, score};

cases! {
    LocalKubelet: [the_example_rolls_to_a_new_image_without_dropping_below_three_and_scales],
    Namespace: [
        a_broken_template_stalls_the_rollout_at_one_surge_and_a_rollback_ends_it,
        claims_bind_old_pods_while_the_new_template_cannot_start_and_say_why,
        a_released_pod_outlives_its_claim_for_its_drain_and_serves_no_other,
        a_pool_that_opts_into_reuse_gets_its_pod_back_until_it_is_deleted,
    ],
}

async fn kubectl(lab: &Lab, line: &str) -> Result<String> {
    let mut command =
        tokio::process::Command::new(lab.cluster.kubectl().context("there is no kubectl")?);
    command
        .env("KUBECONFIG", lab.cluster.kubeconfig())
        .env("HOME", lab.cluster.directory());
    let output = command
        .args(["--namespace", &lab.namespace])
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

fn bound(pods: &[Value]) -> Vec<&Value> {
    pods.iter()
        .filter(|pod| pod.label(PHASE) == "Bound")
        .collect()
}

fn image(pod: &Value) -> &str {
    pod.text("/spec/containers/0/image")
}

async fn set_image(lab: &Lab, image: &str) -> Result<()> {
    let template = spec(json!({"containers": [container("worker", image, IDLE)]}));
    lab.of(DEPLOYMENT)
        .patch("warm", spec(json!({"template": template})))
        .await
        .map(drop)
}

async fn the_example_rolls_to_a_new_image_without_dropping_below_three_and_scales(
    lab: Lab,
) -> Result<()> {
    let _controller = lab.start_with(ClaimSet, NO_DELAYS).await?;
    let (sets, claims, pods) = (lab.of(CLAIM_SET), lab.of(CLAIM), lab.of(POD));
    lab.apply(manifests::example(ClaimSet)?).await?;
    kubectl(
        &lab,
        "wait --for=condition=Ready --timeout=2m cnclaimset/tenant",
    )
    .await?;
    let (mut of_set, mut of_claims, mut of_pods) = (
        sets.history().await?,
        claims.history().await?,
        pods.history().await?,
    );
    let old = of_claims.latest();

    kubectl(
        &lab,
        &format!("set image deployment/warm worker={}", images::NEW),
    )
    .await?;
    let are_new = |all: &[Value]| all.len() == 5 && all.iter().all(|pod| image(pod) == images::NEW);
    for all in of_pods
        .until("three bound and two idle pods have the new image", are_new)
        .await?
    {
        assert!(
            bound(all)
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
    for all in of_claims.until("all are replaced", are_replaced).await? {
        let live = all.iter().filter(|claim| !claim.is_terminating());
        assert!(held_pods(all).len() >= 3 && live.count() <= 4, "{all:?}");
    }
    of_set
        .until("it says that it rolls", |all| {
            all[0].condition("Ready")["reason"] == "RollingOut"
        })
        .await?;
    let states = of_set.until("it is done", |all| all[0].is("Ready")).await?;
    assert!(
        states
            .iter()
            .all(|all| all[0].at("/status/readyReplicas").as_u64() >= Some(3))
    );
    assert_eq!(of_set.latest()[0].at("/status/updatedReplicas"), 3);

    for replicas in [5, 1] {
        kubectl(
            &lab,
            &format!("scale cnclaimset/tenant --replicas={replicas}"),
        )
        .await?;
        let set = sets.until_is("tenant", "Ready").await?;
        pods.until_all("the pool is full", |all| all.len() == replicas + 2)
            .await?;
        let selected = kubectl(
            &lab,
            &format!("get pods -o name -l {}", set.text("/status/labelSelector")),
        )
        .await?;
        assert_eq!(selected.lines().count(), replicas);
    }

    // The API server would refuse a pod that has no controller.
    let pod = pods
        .until_any("one is bound", |pod| pod.label(PHASE) == "Bound")
        .await?;
    let (node, claim) = (pod.text("/spec/nodeName"), pod.label(CLAIMED_BY));
    let drained = kubectl(
        &lab,
        &format!("drain {node} --dry-run=client --pod-selector={CLAIMED_BY}={claim}"),
    )
    .await?;
    assert!(drained.contains(pod.name()), "{drained}");
    let row = kubectl(&lab, &format!("get cnclaim {claim} --no-headers")).await?;
    let columns: Vec<_> = row.split_whitespace().collect();
    assert_eq!(
        columns[1..5],
        [pod.name(), "Bound", pod.text("/status/podIP"), "Bound"]
    );

    kubectl(&lab, "delete deployment/warm cnclaimset/tenant").await?;
    pods.until_all("none is left", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn a_broken_template_stalls_the_rollout_at_one_surge_and_a_rollback_ends_it(
    lab: Lab,
) -> Result<()> {
    let _controller = lab.start(ClaimSet).await?;
    lab.apply(manifests::example(ClaimSet)?).await?;
    lab.of(CLAIM_SET).until_is("tenant", "Ready").await?;
    lab.of(POD)
        .until_all("the pool is full", |all| {
            all.len() == 5 && all.iter().all(|pod| pod.is("Ready"))
        })
        .await?;
    let before = lab.of(CLAIM).all().await?;

    // The Deployment keeps its idle pods of the old template meanwhile.
    set_image(&lab, images::MISSING).await?;
    let waits = |set: &Value| {
        set.at("/status/updatedReplicas") == 0
            && set
                .condition("Reconciling")
                .text("/message")
                .contains("no ready, idle")
    };
    let set = lab
        .of(CLAIM_SET)
        .until("tenant", "says why it waits", waits)
        .await?;
    assert_eq!(
        [set.at("/status/replicas"), set.at("/status/readyReplicas")],
        [4, 3]
    );
    assert_eq!(held_pods(&lab.of(CLAIM).all().await?), held_pods(&before));

    set_image(&lab, images::OLD).await?;
    let set = lab.of(CLAIM_SET).until_is("tenant", "Ready").await?;
    assert_eq!(
        [
            set.at("/status/replicas"),
            set.at("/status/updatedReplicas")
        ],
        [3, 3]
    );
    Ok(())
}

async fn claims_bind_old_pods_while_the_new_template_cannot_start_and_say_why(
    lab: Lab,
) -> Result<()> {
    let _controller = lab.start_with(ClaimSet, NO_DELAYS).await?;
    let (sets, claims) = (lab.of(CLAIM_SET), lab.of(CLAIM));
    lab.apply(manifests::example(ClaimSet)?).await?;
    sets.until_is("tenant", "Ready").await?;
    let is_full = |all: &[Value]| all.len() == 5 && all.iter().all(|pod| pod.is("Ready"));
    lab.of(POD).until_all("the pool is full", is_full).await?;
    let before = claims.all().await?;
    let mut history = claims.history().await?;
    set_image(&lab, images::MISSING).await?;
    let names_the_error = |object: &Value| {
        let message = object.condition("Ready").text("/message");
        message.contains("ErrImagePull") || message.contains("ImagePullBackOff")
    };
    sets.until("tenant", "names the error", names_the_error)
        .await?;

    // The count exceeds the pool's size, because the old ReplicaSet keeps refilling the pool.
    for name in ["u1", "u2", "u3"] {
        claims
            .create(name, spec(json!({"selector": {}, "poolName": "warm"})))
            .await?;
        let claim = claims
            .until(name, "is ready", |claim| {
                claim.is("Ready") && names_the_error(claim)
            })
            .await?;
        assert_eq!(claim.text("/status/phase"), "Outdated");
    }
    let states = history
        .until("all three are bound", |all| held_pods(all).len() == 6)
        .await?;
    assert!(states.iter().all(|all| {
        held_pods(all)
            .iter()
            .filter(|pod| held_pods(&before).contains(pod))
            .count()
            == 3
    }));
    assert_eq!(
        history.latest().len(),
        7,
        "the set's fourth claim waits for a current pod"
    );

    // The set uses idle pods of the old template to replace a lost pod and to scale out.
    let lost = held_pods(&before)[0];
    lab.of(POD).delete(lost).await?;
    claims
        .until_all("the loss is made up for", |all| {
            held_pods(all).len() == 6 && !held_pods(all).contains(&lost)
        })
        .await?;
    sets.patch("tenant", spec(json!({"replicas": 4}))).await?;
    let has_grown =
        |set: &Value| set.at("/status/readyReplicas") == 4 && set.at("/status/replicas") == 5;
    sets.until("tenant", "has grown", has_grown).await?;

    set_image(&lab, images::NEW).await?;
    assert_eq!(
        sets.until_is("tenant", "Ready")
            .await?
            .at("/status/updatedReplicas"),
        4
    );
    claims
        .until("u1", "no longer names the error", |claim| {
            claim.is("Ready") && !names_the_error(claim)
        })
        .await
        .map(drop)
}

async fn a_released_pod_outlives_its_claim_for_its_drain_and_serves_no_other(
    lab: Lab,
) -> Result<()> {
    let _controller = lab.start_with(ClaimSet, NO_DELAYS).await?;
    let (claims, pods) = (lab.of(CLAIM), lab.of(POD));
    lab.apply(manifests::example(ClaimSet)?[..1].to_vec())
        .await?;
    claims
        .create("first", spec(json!({"selector": {}})))
        .await?;
    let first = claims.until_is("first", "Ready").await?;
    let name = first.text("/spec/podName");
    let pod = pods.patch(name, score("1")).await?;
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
            draining.label(PHASE),
            draining.list("/metadata/ownerReferences")
        ),
        ("Draining", &[][..])
    );
    pods.patch(name, score("0")).await?;
    let states = history
        .until("it is gone", |all| !names(all).contains(&name))
        .await?;
    assert!(
        states
            .iter()
            .flatten()
            .all(|pod| pod.label(CLAIMED_BY) != "second")
    );
    Ok(())
}

async fn a_pool_that_opts_into_reuse_gets_its_pod_back_until_it_is_deleted(lab: Lab) -> Result<()> {
    let _controller = lab.start_with(ClaimSet, NO_DELAYS).await?;
    let (claims, pods) = (lab.of(CLAIM), lab.of(POD));
    let example = manifests::read(&root().join("examples/claimset-reuse.yaml"))?;
    lab.apply(example.clone()).await?;
    let first = claims.until_is("alice", "Ready").await?;
    let name = first.text("/spec/podName");
    // The ReplicaSet then has one pod too many, and this keeps the ReplicaSet from deleting the pod
    // under test.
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
    pods.until_all("the pool has its size", |all| {
        all.len() == 2 && all.iter().all(|pod| pod.label(PHASE) == "Idle")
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
    lab.apply(example[1..].to_vec()).await?;
    assert_eq!(
        claims
            .until_is("alice", "Ready")
            .await?
            .text("/spec/podName"),
        name
    );

    lab.of(DEPLOYMENT).delete("shared").await?;
    pods.until_all("only the bound pod is left", |all| names(all) == [name])
        .await?;
    assert!(claims.get("alice").await?.is("Ready"));
    claims.delete("alice").await?;
    pods.until_all("none is left", <[Value]>::is_empty)
        .await
        .map(drop)
}
