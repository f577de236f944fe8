//! Tests that no sandbox gets a pod that another sandbox has used or is using.

use std::collections::BTreeSet;

use anyhow::Result;
use drover_e2e::{Binary::Sandbox, Json, Lab, cases, fixtures::*, kinds::*, sandboxes::*};
use serde_json::{Value, json};

use crate::pool::{annotations, take, until_counts};

cases! {
    Namespace: [
        a_pod_whose_holder_went_while_the_controller_was_down_is_not_granted,
        a_copied_manifest_neither_gets_nor_releases_the_pod,
        takes_over_unannotated_allocations_and_isolates_unreadable_ones,
        two_shards_share_a_pool,
    ],
}

async fn a_pod_whose_holder_went_while_the_controller_was_down_is_not_granted(
    lab: Lab,
) -> Result<()> {
    let mut controller = lab.start(Sandbox).await?;
    lab.of(POOL).create(POOL_NAME, pool(0, 1, "Delete")).await?;
    let mut used = take(&lab, "a", pooled(1)).await?;
    for (leaving, next, forced) in [("a", "b", false), ("b", "c", true)] {
        controller.stop().await?;
        if forced {
            lab.of(SANDBOX).force_delete(leaving).await?
        } else {
            lab.of(SANDBOX).delete(leaving).await?
        }
        controller = lab.start(Sandbox).await?;
        let granted = take(&lab, next, pooled(1)).await?;
        assert_ne!(granted, used);
        lab.of(POD).until_gone(&used[0]).await?;
        lab.of(SANDBOX).until_gone(leaving).await?;
        used = granted;
    }
    Ok(())
}

async fn a_copied_manifest_neither_gets_nor_releases_the_pod(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    let sandboxes = lab.of(SANDBOX);
    lab.of(POOL).create(POOL_NAME, pool(0, 9, "Delete")).await?;
    let theirs = take(&lab, "original", pooled(1)).await?;
    let original = sandboxes.get("original").await?;
    let list = original.annotation(ALLOC_STATUS);
    let copies = [
        ("whole", original.at("/metadata/annotations").clone(), 1),
        (
            "list",
            json!({ALLOC_STATUS: list, ENDPOINTS: original.annotation(ENDPOINTS)}),
            1,
        ),
        (
            "releasing",
            json!({ALLOC_STATUS: list, ALLOC_RELEASE: list}),
            0,
        ),
    ];
    for (name, annotations, pods) in copies {
        let mut copy = pooled(1);
        copy["metadata"] =
            json!({"annotations": annotations, "finalizers": original.at("/metadata/finalizers")});
        let granted = take(&lab, name, copy).await?;
        assert!(
            granted.len() == pods && granted != theirs,
            "{name} has {granted:?}"
        );
        assert_ne!(endpoints(&sandboxes.get(name).await?), endpoints(&original));
        sandboxes.delete(name).await?;
        sandboxes.until_gone(name).await?;
    }
    until_counts(&lab, [1, 1, 0]).await?;
    assert!(!lab.of(POD).get(&theirs[0]).await?.is_terminating());
    assert_eq!(
        sandboxes
            .get("original")
            .await?
            .at("/metadata/resourceVersion"),
        original.at("/metadata/resourceVersion")
    );
    Ok(())
}

/// Starts from the state that OpenSandbox's controller leaves: its own revision hash, and no holder
/// annotation on any pod.
async fn takes_over_unannotated_allocations_and_isolates_unreadable_ones(lab: Lab) -> Result<()> {
    let (sandboxes, pods) = (lab.of(SANDBOX), lab.of(POD));
    let (before, address) = create_as_opensandbox(&lab).await?;
    let mut history = sandboxes.history().await?;

    let _controller = lab.start(Sandbox).await?;
    assert_eq!(
        until_counts(&lab, [3, 2, 1]).await?.at("/status/revision"),
        GO_REVISION
    );
    let holder = |all: &[Value]| {
        all.iter()
            .find(|sandbox| sandbox.name() == "holder")
            .cloned()
            .unwrap()
    };
    for state in history
        .until("the holder is served", |all| holder(all).is("AllReady"))
        .await?
    {
        assert!(
            holder(state).annotation(ENDPOINTS) == address
                && holder(state).text("/status/phase") != "Pending"
        );
    }
    assert_eq!(
        sandboxes
            .until_is("garbled", "Stalled")
            .await?
            .condition("Stalled")["reason"],
        "InvalidAllocation"
    );
    pods.until_gone("p-returned").await?;
    pods.until_gone("p-left").await?;
    sandboxes.until_gone("deleted").await?;

    // The idle pod has no executor key.
    pods.until_gone("p-idle").await?;
    let is_new = |pod: &Value| before.iter().all(|old| old.uid() != pod.uid());
    let replacement = pods.until_any("it is replaced", is_new).await?;

    // An edit that leaves the template alone replaces no pod.
    lab.of(POOL)
        .patch(POOL_NAME, spec(json!({"capacitySpec": {"poolMax": 3}})))
        .await?;
    assert_eq!(
        until_counts(&lab, [3, 2, 1]).await?.at("/status/revision"),
        GO_REVISION
    );
    assert_eq!(take(&lab, "new", pooled(1)).await?, [replacement.name()]);
    let now: BTreeSet<_> = pods
        .all()
        .await?
        .iter()
        .map(|pod| pod.uid().to_owned())
        .collect();
    assert_eq!(
        now,
        [&before[0], &before[1], &replacement]
            .map(|pod| pod.uid().to_owned())
            .into()
    );
    sandboxes.delete("garbled").await?;
    sandboxes.until_gone("garbled").await?;
    pods.until_gone("p-garbled").await
}

async fn two_shards_share_a_pool(lab: Lab) -> Result<()> {
    let _pools = lab
        .start_with(Sandbox, &["--watch-label-selector=!shard"])
        .await?;
    let _sandboxes = lab
        .start_with(Sandbox, &["--watch-label-selector=shard"])
        .await?;
    lab.of(POOL).create(POOL_NAME, pool(1, 2, "Noop")).await?;
    let mut sharded = pooled(1);
    sharded["metadata"] = json!({"labels": {"shard": "b"}});
    let (ours, theirs) =
        tokio::try_join!(take(&lab, "a", pooled(1)), take(&lab, "b", sharded.clone()))?;
    assert_ne!(ours, theirs);
    lab.of(SANDBOX)
        .patch(
            "b",
            annotations(json!({ALLOC_RELEASE: json!({"pods": theirs}).to_string()})),
        )
        .await?;
    assert_eq!(take(&lab, "c", sharded).await?, theirs);
    Ok(())
}

const GO_REVISION: &str = "0123456789abcdef";

/// Creates a pool, its pods and its sandboxes as OpenSandbox's controller leaves them. Returns the pods
/// and the endpoints of the sandbox `holder`.
async fn create_as_opensandbox(lab: &Lab) -> Result<(Vec<Value>, String)> {
    let (sandboxes, pods) = (lab.of(SANDBOX), lab.of(POD));
    let pool = lab.of(POOL).create(POOL_NAME, pool(1, 9, "Delete")).await?;
    let status = json!({"observedGeneration": 1, "revision": GO_REVISION, "total": 4, "allocated": 3, "available": 1});
    lab.of(POOL)
        .patch_subresource(POOL_NAME, "status", json!({"status": status}))
        .await?;
    for name in ["p-evict", "p-garbled", "p-idle", "p-left", "p-returned"] {
        let mut pod = idle();
        let owner = json!({"apiVersion": POOL.api_version, "kind": "Pool", "name": POOL_NAME, "uid": pool.uid(), "controller": true});
        let labels = json!({"sandbox.opensandbox.io/pool-name": POOL_NAME, "sandbox.opensandbox.io/pool-revision": GO_REVISION});
        pod["metadata"] = json!({"ownerReferences": [owner], "labels": labels});
        pods.create(name, pod).await?;
    }
    pods.patch(
        "p-evict",
        json!({"metadata": {"labels": {"pool.opensandbox.io/evict": ""}}}),
    )
    .await?;
    let before = pods
        .until_all("all are ready", |all| {
            all.iter()
                .all(|pod| pod.condition("Ready")["status"] == "True")
        })
        .await?;
    let list = |pod: &str| json!({"pods": [pod]}).to_string();
    let address = json!([before[0].at("/status/podIP")]).to_string();
    for (name, annotations) in [
        // This sandbox has released the pod that the next sandbox now has.
        (
            "earlier",
            json!({ALLOC_STATUS: list("p-evict"), ALLOC_RELEASE: list("p-evict"), ALLOC_RELEASED: list("p-evict")}),
        ),
        (
            "holder",
            json!({ALLOC_STATUS: list("p-evict"), ENDPOINTS: address}),
        ),
        ("garbled", json!({ALLOC_STATUS: r#"{"pods":["p-garbled""#})),
        ("deleted", json!({ALLOC_STATUS: list("p-left")})),
        (
            "returning",
            json!({ALLOC_STATUS: list("p-returned"), ALLOC_RELEASE: list("p-returned")}),
        ),
    ] {
        let mut sandbox = pooled(1);
        sandbox["metadata"] = json!({"annotations": annotations, "finalizers": ["pool.sandbox.opensandbox.io/pool-allocation"]});
        sandboxes.create(name, sandbox).await?;
    }
    sandboxes.delete("deleted").await?;
    Ok((before, address))
}
