//! Tests that an allocated pod of a pool survives edits to all other objects.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{
    Binary::Sandbox,
    Json, Lab, cases,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
    sandboxes::*,
};
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::{
    pool::{take, until_counts},
    sandbox_files::until_warning,
};

cases! {
    Namespace: [
        an_edit_of_the_pool_ref_keeps_the_existing_pods,
        a_pool_ref_that_is_added_keeps_the_sandboxs_own_pods,
        a_deleted_pool_takes_only_its_idle_pods,
        a_bad_template_costs_no_ready_idle_pod,
        an_update_at_pool_max_keeps_the_last_ready_pod,
    ],
    Local: [a_pool_that_is_deleted_before_a_grant_is_marked_waits_for_the_mark],
}

async fn edit(lab: &Lab, fields: Value) -> Result<Value> {
    lab.of(SANDBOX).patch("s", spec(fields)).await?;
    lab.of(SANDBOX)
        .until("s", "has seen the edit", |s| {
            s.is("AllReady") || s.is("Stalled")
        })
        .await
}

async fn an_edit_of_the_pool_ref_keeps_the_existing_pods(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    for name in [POOL_NAME, "other"] {
        lab.of(POOL).create(name, pool(0, 9, "Delete")).await?;
    }
    let first = take(&lab, "s", pooled(1)).await?;
    for fields in [
        json!({"poolRef": "*"}),
        json!({"poolRef": null, "template": idle()}),
        json!({"poolRef": "other"}),
    ] {
        let edited = edit(&lab, fields).await?;
        assert!(
            edited.is("AllReady") && allocated_pods(&edited) == first && !edited.is("PodReplaced"),
            "{edited}"
        );
    }

    let both = allocated_pods(&edit(&lab, json!({"replicas": 2})).await?);
    assert!(
        both[0] == first[0] && both[1].starts_with("other-"),
        "{both:?}"
    );
    lab.of(POOL)
        .until("other", "has made one pod", |pool| {
            pool.is("Ready") && pool.at("/status/total") == 1
        })
        .await?;
    until_counts(&lab, [1, 1, 0]).await?;
    assert_eq!(lab.of(POD).all().await?.len(), 2);

    lab.of(SANDBOX).delete("s").await?;
    lab.of(SANDBOX).until_gone("s").await?;
    lab.of(POD)
        .until_all("each pool has recycled its pod", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn a_pool_ref_that_is_added_keeps_the_sandboxs_own_pods(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    lab.of(POOL).create(POOL_NAME, pool(1, 9, "Delete")).await?;
    take(&lab, "s", sandbox(1)).await?;
    let own = lab.of(POD).get("s-0").await?;
    let edited = edit(&lab, json!({"poolRef": POOL_NAME})).await?;
    assert_eq!(endpoints(&edited), [own.text("/status/podIP")]);
    until_warning(&lab, "s", "PoolRefIgnored").await?;
    until_counts(&lab, [1, 0, 1]).await?;
    assert!(!lab.of(POD).get("s-0").await?.is_terminating());
    Ok(())
}

/// Waits until the garbage collector has dealt with the Pool's pods, and checks that `pod` is still
/// in use.
async fn outlives_its_pool(lab: &Lab, pod: &str) -> Result<()> {
    lab.of(POOL).until_gone(POOL_NAME).await?;
    let is_collected = |all: &[Value]| {
        all.iter()
            .all(|it| it.text("/metadata/ownerReferences/0/kind") != "Pool")
    };
    assert_eq!(
        names(
            &lab.of(POD)
                .until_all("none names the Pool", is_collected)
                .await?
        ),
        [pod]
    );
    let later = edit(lab, json!({"expireTime": "2999-01-01T00:00:00Z"})).await?;
    assert!(
        later.is("AllReady") && allocated_pods(&later) == [pod],
        "{later}"
    );
    Ok(())
}

async fn a_deleted_pool_takes_only_its_idle_pods(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    for deletion in [DeleteParams::background(), DeleteParams::foreground()] {
        lab.of(POOL).create(POOL_NAME, pool(1, 9, "Noop")).await?;
        let pod = take(&lab, "s", pooled(1)).await?.remove(0);
        until_counts(&lab, [2, 1, 1]).await?;
        lab.of(POD)
            .until(&pod, "is marked", |pod| !pod.annotation(HOLDER).is_empty())
            .await?;
        lab.of(POOL).delete_with(POOL_NAME, &deletion).await?;
        outlives_its_pool(&lab, &pod).await?;

        lab.of(SANDBOX).delete_with("s", &deletion).await?;
        lab.of(SANDBOX).until_gone("s").await?;
        lab.of(POD).until_gone(&pod).await?;
    }
    Ok(())
}

async fn a_pool_that_is_deleted_before_a_grant_is_marked_waits_for_the_mark(
    lab: Lab,
) -> Result<()> {
    let mut controller = lab.start(Sandbox).await?;
    lab.of(POOL).create(POOL_NAME, pool(2, 2, "Noop")).await?;
    until_counts(&lab, [2, 0, 2]).await?;
    controller.stop().await?;

    // The first write allocates the pod.
    let proxy = Proxy::start(&lab).await?;
    proxy.schedule(&[(0, Fault::KillAfter)]);
    let mut controller = proxy.spawn(Sandbox, &[])?.ready().await?;
    lab.of(SANDBOX).create("s", pooled(1)).await?;
    controller.exit().await?;
    assert!(
        lab.of(POOL)
            .get(POOL_NAME)
            .await?
            .annotation("drover.dev/ledger")
            .contains("grants")
    );
    lab.of(POOL).delete(POOL_NAME).await?;

    let _controller = lab.start(Sandbox).await?;
    let pod = allocated_pods(&lab.of(SANDBOX).until_is("s", "AllReady").await?).remove(0);
    outlives_its_pool(&lab, &pod).await
}

fn with_image(image: &str) -> Value {
    spec(json!({"template": {"spec": {"containers": [container("c", image, IDLE)]}}}))
}

fn is_ready(pod: &&Value) -> bool {
    pod.is("Ready") && !pod.is_terminating()
}

async fn a_bad_template_costs_no_ready_idle_pod(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    lab.of(POOL).create(POOL_NAME, pool(1, 9, "Delete")).await?;
    until_counts(&lab, [1, 0, 1]).await?;
    let mut history = lab.of(POD).history().await?;
    lab.of(POOL)
        .patch(POOL_NAME, with_image(images::MISSING))
        .await?;
    let says_why = |pool: &Value| {
        pool.condition("Reconciling")
            .text("/reason")
            .contains("Image")
    };
    assert_eq!(
        lab.of(POOL)
            .until(POOL_NAME, "names the pull", says_why)
            .await?
            .at("/status/available"),
        1
    );

    lab.of(POOL)
        .patch(POOL_NAME, with_image(images::OLD))
        .await?;
    let is_updated =
        |all: &[Value]| all.len() == 1 && all[0].text("/spec/containers/0/image") == images::OLD;
    for pods in history.until("one updated pod is left", is_updated).await? {
        assert!(pods.iter().any(|pod| is_ready(&pod)), "{:?}", names(pods));
    }
    until_counts(&lab, [1, 0, 1]).await.map(drop)
}

async fn an_update_at_pool_max_keeps_the_last_ready_pod(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    lab.of(POOL).create(POOL_NAME, pool(2, 2, "Delete")).await?;
    until_counts(&lab, [2, 0, 2]).await?;
    let mut history = lab.of(POD).history().await?;
    lab.of(POOL)
        .patch(POOL_NAME, with_image(images::OLD))
        .await?;
    let is_updated = |all: &[Value]| {
        all.iter()
            .filter(is_ready)
            .filter(|pod| pod.text("/spec/containers/0/image") == images::OLD)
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

    lab.of(POOL)
        .patch(POOL_NAME, spec(json!({"capacitySpec": {"poolMax": 1}})))
        .await?;
    until_counts(&lab, [1, 0, 1]).await?;
    lab.of(POOL)
        .patch(POOL_NAME, with_image(images::NEW))
        .await?;
    let waits = |pool: &Value| pool.condition("Reconciling")["reason"] == "UpdateNeedsRoom";
    assert_eq!(
        lab.of(POOL)
            .until(POOL_NAME, "waits for room", waits)
            .await?
            .at("/status/available"),
        1
    );
    lab.of(POOL)
        .patch(
            POOL_NAME,
            spec(json!({"updateStrategy": {"maxUnavailable": 1}})),
        )
        .await?;
    assert_eq!(
        until_counts(&lab, [1, 0, 1]).await?.at("/status/updated"),
        1
    );
    Ok(())
}
