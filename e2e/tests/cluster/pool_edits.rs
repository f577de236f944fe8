//! Tests that a pod in use survives edits to its sandbox and its Pool, and that a Pool's update
//! keeps a ready pod.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A Pool keeps
//! idle pods ready, and grants (allocates) them to sandboxes. The sandbox that has a pool pod is
//! the pod's holder. The Pool first stores a grant in its `ledger` annotation, and later marks the
//! pod with an annotation that names the holder.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{
    Binary::Sandbox,
    Json, TestEnv, cases,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
    sandboxes::*,
};
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::{
    pool::{create_ready_sandbox, until_total_allocated_available},
    sandbox_files::until_warning,
};

cases! {
    Namespace: [
        an_edit_of_the_pool_ref_keeps_the_existing_pods,
        a_pool_ref_that_is_added_keeps_the_sandboxs_own_pods,
        deleting_a_pool_deletes_only_its_idle_pods,
        a_bad_template_deletes_no_ready_idle_pod,
        an_update_at_pool_max_keeps_the_last_ready_pod,
    ],
    Local: [a_deleted_pool_stays_until_its_granted_pods_are_annotated],
}

async fn edit_sandbox(env: &TestEnv, fields: Value) -> Result<Value> {
    env.api(SANDBOX).patch("s", spec(fields)).await?;
    env.api(SANDBOX)
        .until("s", "has seen the edit", |s| {
            s.is("AllReady") || s.is("Stalled")
        })
        .await
}

async fn an_edit_of_the_pool_ref_keeps_the_existing_pods(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    for name in [POOL_NAME, "other"] {
        env.api(POOL).create(name, pool(0, 9, "Delete")).await?;
    }
    let first = create_ready_sandbox(&env, "s", pooled_sandbox(1)).await?;
    for fields in [
        json!({"poolRef": "*"}),
        json!({"poolRef": null, "template": idle_pod()}),
        json!({"poolRef": "other"}),
    ] {
        let edited = edit_sandbox(&env, fields).await?;
        assert!(
            edited.is("AllReady") && allocated_pods(&edited) == first && !edited.is("PodReplaced"),
            "{edited}"
        );
    }

    let both = allocated_pods(&edit_sandbox(&env, json!({"replicas": 2})).await?);
    assert!(
        both[0] == first[0] && both[1].starts_with("other-"),
        "{both:?}"
    );
    env.api(POOL)
        .until("other", "has created one pod", |pool| {
            pool.is("Ready") && pool.at("/status/total") == 1
        })
        .await?;
    until_total_allocated_available(&env, [1, 1, 0]).await?;
    assert_eq!(env.api(POD).all().await?.len(), 2);

    env.api(SANDBOX).delete("s").await?;
    env.api(SANDBOX).until_gone("s").await?;
    env.api(POD)
        .until_all("each pool has recycled its pod", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn a_pool_ref_that_is_added_keeps_the_sandboxs_own_pods(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(1, 9, "Delete"))
        .await?;
    create_ready_sandbox(&env, "s", sandbox(1)).await?;
    let own = env.api(POD).get("s-0").await?;
    let edited = edit_sandbox(&env, json!({"poolRef": POOL_NAME})).await?;
    assert_eq!(endpoints(&edited), [own.text("/status/podIP")]);
    until_warning(&env, "s", "PoolRefIgnored").await?;
    until_total_allocated_available(&env, [1, 0, 1]).await?;
    assert!(!env.api(POD).get("s-0").await?.is_terminating());
    Ok(())
}

/// Waits until the garbage collector has dealt with the Pool's pods, and checks that `pod` is still
/// in use.
async fn assert_outlives_its_pool(env: &TestEnv, pod: &str) -> Result<()> {
    env.api(POOL).until_gone(POOL_NAME).await?;
    let is_collected = |all: &[Value]| {
        all.iter()
            .all(|it| it.text("/metadata/ownerReferences/0/kind") != "Pool")
    };
    assert_eq!(
        names(
            &env.api(POD)
                .until_all("none is owned by the Pool", is_collected)
                .await?
        ),
        [pod]
    );
    let later = edit_sandbox(env, json!({"expireTime": "2999-01-01T00:00:00Z"})).await?;
    assert!(
        later.is("AllReady") && allocated_pods(&later) == [pod],
        "{later}"
    );
    Ok(())
}

async fn deleting_a_pool_deletes_only_its_idle_pods(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    for deletion in [DeleteParams::background(), DeleteParams::foreground()] {
        env.api(POOL).create(POOL_NAME, pool(1, 9, "Noop")).await?;
        let pod = create_ready_sandbox(&env, "s", pooled_sandbox(1))
            .await?
            .remove(0);
        until_total_allocated_available(&env, [2, 1, 1]).await?;
        env.api(POD)
            .until(&pod, "is annotated with its holder", |pod| {
                !pod.annotation(HOLDER_ANNOTATION).is_empty()
            })
            .await?;
        env.api(POOL).delete_with(POOL_NAME, &deletion).await?;
        assert_outlives_its_pool(&env, &pod).await?;

        env.api(SANDBOX).delete_with("s", &deletion).await?;
        env.api(SANDBOX).until_gone("s").await?;
        env.api(POD).until_gone(&pod).await?;
    }
    Ok(())
}

async fn a_deleted_pool_stays_until_its_granted_pods_are_annotated(env: TestEnv) -> Result<()> {
    let mut controller = env.start(Sandbox).await?;
    env.api(POOL).create(POOL_NAME, pool(2, 2, "Noop")).await?;
    until_total_allocated_available(&env, [2, 0, 2]).await?;
    controller.stop().await?;

    // The first write stores the grant in the Pool's ledger.
    let proxy = Proxy::start(&env).await?;
    proxy.schedule(&[(0, Fault::KillAfter)]);
    let mut controller = proxy.spawn(Sandbox, &[])?.ready().await?;
    env.api(SANDBOX).create("s", pooled_sandbox(1)).await?;
    controller.exit().await?;
    assert!(
        env.api(POOL)
            .get(POOL_NAME)
            .await?
            .annotation("drover.dev/ledger")
            .contains("grants")
    );
    env.api(POOL).delete(POOL_NAME).await?;

    let _controller = env.start(Sandbox).await?;
    let pod = allocated_pods(&env.api(SANDBOX).until_is("s", "AllReady").await?).remove(0);
    assert_outlives_its_pool(&env, &pod).await
}

fn with_image(image: &str) -> Value {
    spec(json!({"template": {"spec": {"containers": [container("c", image, IDLE_SCRIPT)]}}}))
}

fn is_ready(pod: &&Value) -> bool {
    pod.is("Ready") && !pod.is_terminating()
}

async fn a_bad_template_deletes_no_ready_idle_pod(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(1, 9, "Delete"))
        .await?;
    until_total_allocated_available(&env, [1, 0, 1]).await?;
    let mut history = env.api(POD).history().await?;
    env.api(POOL)
        .patch(POOL_NAME, with_image(images::MISSING))
        .await?;
    let reports_pull_error = |pool: &Value| {
        pool.condition("Reconciling")
            .text("/reason")
            .contains("Image")
    };
    assert_eq!(
        env.api(POOL)
            .until(
                POOL_NAME,
                "reports the image pull error",
                reports_pull_error
            )
            .await?
            .at("/status/available"),
        1
    );

    env.api(POOL)
        .patch(POOL_NAME, with_image(images::OLD))
        .await?;
    let is_updated =
        |all: &[Value]| all.len() == 1 && all[0].image("/spec/containers/0/image") == images::OLD;
    for pods in history.until("one updated pod is left", is_updated).await? {
        assert!(pods.iter().any(|pod| is_ready(&pod)), "{:?}", names(pods));
    }
    until_total_allocated_available(&env, [1, 0, 1])
        .await
        .map(drop)
}

async fn an_update_at_pool_max_keeps_the_last_ready_pod(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(2, 2, "Delete"))
        .await?;
    until_total_allocated_available(&env, [2, 0, 2]).await?;
    let mut history = env.api(POD).history().await?;
    env.api(POOL)
        .patch(POOL_NAME, with_image(images::OLD))
        .await?;
    let is_updated = |all: &[Value]| {
        all.iter()
            .filter(is_ready)
            .filter(|pod| pod.image("/spec/containers/0/image") == images::OLD)
            .count()
            == 2
    };
    for pods in history.until("both are updated", is_updated).await? {
        assert!(
            pods.len() <= 2 && pods.iter().any(|pod| is_ready(&pod)),
            "{:?}",
            names(pods)
        );
    }

    env.api(POOL)
        .patch(POOL_NAME, spec(json!({"capacitySpec": {"poolMax": 1}})))
        .await?;
    until_total_allocated_available(&env, [1, 0, 1]).await?;
    env.api(POOL)
        .patch(POOL_NAME, with_image(images::NEW))
        .await?;
    let needs_room = |pool: &Value| pool.condition("Reconciling")["reason"] == "UpdateNeedsRoom";
    assert_eq!(
        env.api(POOL)
            .until(
                POOL_NAME,
                "reports that poolMax blocks the update",
                needs_room
            )
            .await?
            .at("/status/available"),
        1
    );
    env.api(POOL)
        .patch(
            POOL_NAME,
            spec(json!({"updateStrategy": {"maxUnavailable": 1}})),
        )
        .await?;
    assert_eq!(
        until_total_allocated_available(&env, [1, 0, 1])
            .await?
            .at("/status/updated"),
        1
    );
    Ok(())
}
