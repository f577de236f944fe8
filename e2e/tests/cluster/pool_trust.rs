//! Tests that no sandbox gets a pod that another sandbox has used or is using.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A Pool keeps
//! idle pods ready, and grants (allocates) them to sandboxes. The sandbox that has a pool pod is
//! the pod's holder.

use std::collections::BTreeSet;

use anyhow::Result;
use drover_e2e::{Binary::Sandbox, Json, TestEnv, cases, fixtures::*, kinds::*, sandboxes::*};
use serde_json::{Value, json};

use crate::pool::{annotations_patch, create_ready_sandbox, until_total_allocated_available};

cases! {
    Namespace: [
        a_pod_whose_holder_was_deleted_while_the_controller_was_down_is_not_granted,
        a_copied_manifest_neither_gets_nor_releases_the_pod,
        allocations_of_opensandbox_are_kept_and_an_unreadable_one_stalls_only_its_sandbox,
        two_shards_share_a_pool,
    ],
}

async fn a_pod_whose_holder_was_deleted_while_the_controller_was_down_is_not_granted(
    env: TestEnv,
) -> Result<()> {
    let mut controller = env.start(Sandbox).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(0, 1, "Delete"))
        .await?;
    let mut used = create_ready_sandbox(&env, "a", pooled_sandbox(1)).await?;
    for (leaving, next, forced) in [("a", "b", false), ("b", "c", true)] {
        controller.stop().await?;
        if forced {
            env.api(SANDBOX).force_delete(leaving).await?
        } else {
            env.api(SANDBOX).delete(leaving).await?
        }
        controller = env.start(Sandbox).await?;
        let granted = create_ready_sandbox(&env, next, pooled_sandbox(1)).await?;
        assert_ne!(granted, used);
        env.api(POD).until_gone(&used[0]).await?;
        env.api(SANDBOX).until_gone(leaving).await?;
        used = granted;
    }
    Ok(())
}

async fn a_copied_manifest_neither_gets_nor_releases_the_pod(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let sandboxes = env.api(SANDBOX);
    env.api(POOL)
        .create(POOL_NAME, pool(0, 9, "Delete"))
        .await?;
    let other_pods = create_ready_sandbox(&env, "original", pooled_sandbox(1)).await?;
    let original = sandboxes.get("original").await?;
    let list = original.annotation(ALLOC_STATUS_ANNOTATION);
    let copies = [
        ("whole", original.at("/metadata/annotations").clone(), 1),
        (
            "list",
            json!({ALLOC_STATUS_ANNOTATION: list, ENDPOINTS_ANNOTATION: original.annotation(ENDPOINTS_ANNOTATION)}),
            1,
        ),
        (
            "releasing",
            json!({ALLOC_STATUS_ANNOTATION: list, ALLOC_RELEASE_ANNOTATION: list}),
            0,
        ),
    ];
    for (name, annotations, pods) in copies {
        let mut copy = pooled_sandbox(1);
        copy["metadata"] =
            json!({"annotations": annotations, "finalizers": original.at("/metadata/finalizers")});
        let granted = create_ready_sandbox(&env, name, copy).await?;
        assert!(
            granted.len() == pods && granted != other_pods,
            "{name} has {granted:?}"
        );
        assert_ne!(endpoints(&sandboxes.get(name).await?), endpoints(&original));
        sandboxes.delete(name).await?;
        sandboxes.until_gone(name).await?;
    }
    until_total_allocated_available(&env, [1, 1, 0]).await?;
    assert!(!env.api(POD).get(&other_pods[0]).await?.is_terminating());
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
async fn allocations_of_opensandbox_are_kept_and_an_unreadable_one_stalls_only_its_sandbox(
    env: TestEnv,
) -> Result<()> {
    let (sandboxes, pods) = (env.api(SANDBOX), env.api(POD));
    let (before, address) = create_as_opensandbox(&env).await?;
    let mut history = sandboxes.history().await?;

    let _controller = env.start(Sandbox).await?;
    assert_eq!(
        until_total_allocated_available(&env, [3, 2, 1])
            .await?
            .at("/status/revision"),
        OPENSANDBOX_REVISION
    );
    let holder = |all: &[Value]| {
        all.iter()
            .find(|sandbox| sandbox.name() == "holder")
            .cloned()
            .unwrap()
    };
    for state in history
        .until("the holder is AllReady", |all| holder(all).is("AllReady"))
        .await?
    {
        assert!(
            holder(state).annotation(ENDPOINTS_ANNOTATION) == address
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

    // The idle pod is replaced, because it lacks the key with which its task executor verifies the
    // controller's calls.
    pods.until_gone("p-idle").await?;
    let is_new = |pod: &Value| before.iter().all(|old| old.uid() != pod.uid());
    let replacement = pods.until_any("it is replaced", is_new).await?;

    // An edit that leaves the template alone replaces no pod.
    env.api(POOL)
        .patch(POOL_NAME, spec(json!({"capacitySpec": {"poolMax": 3}})))
        .await?;
    assert_eq!(
        until_total_allocated_available(&env, [3, 2, 1])
            .await?
            .at("/status/revision"),
        OPENSANDBOX_REVISION
    );
    assert_eq!(
        create_ready_sandbox(&env, "new", pooled_sandbox(1)).await?,
        [replacement.name()]
    );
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

async fn two_shards_share_a_pool(env: TestEnv) -> Result<()> {
    let _pools = env
        .start_with(Sandbox, &["--watch-label-selector=!shard"])
        .await?;
    let _sandboxes = env
        .start_with(Sandbox, &["--watch-label-selector=shard"])
        .await?;
    env.api(POOL).create(POOL_NAME, pool(1, 2, "Noop")).await?;
    let mut sharded = pooled_sandbox(1);
    sharded["metadata"] = json!({"labels": {"shard": "b"}});
    let (ours, other_pods) = tokio::try_join!(
        create_ready_sandbox(&env, "a", pooled_sandbox(1)),
        create_ready_sandbox(&env, "b", sharded.clone())
    )?;
    assert_ne!(ours, other_pods);
    env.api(SANDBOX)
        .patch(
            "b",
            annotations_patch(
                json!({ALLOC_RELEASE_ANNOTATION: json!({"pods": other_pods}).to_string()}),
            ),
        )
        .await?;
    assert_eq!(create_ready_sandbox(&env, "c", sharded).await?, other_pods);
    Ok(())
}

const OPENSANDBOX_REVISION: &str = "0123456789abcdef";

/// Creates a pool, its pods and its sandboxes as OpenSandbox's controller leaves them. Returns the
/// pods and the endpoints of the sandbox `holder`.
async fn create_as_opensandbox(env: &TestEnv) -> Result<(Vec<Value>, String)> {
    let (sandboxes, pods) = (env.api(SANDBOX), env.api(POD));
    let pool = env
        .api(POOL)
        .create(POOL_NAME, pool(1, 9, "Delete"))
        .await?;
    let status = json!({"observedGeneration": 1, "revision": OPENSANDBOX_REVISION, "total": 4, "allocated": 3, "available": 1});
    env.api(POOL)
        .patch_subresource(POOL_NAME, "status", json!({"status": status}))
        .await?;
    for name in ["p-evict", "p-garbled", "p-idle", "p-left", "p-returned"] {
        let mut pod = idle_pod();
        let owner = json!({"apiVersion": POOL.api_version, "kind": "Pool", "name": POOL_NAME, "uid": pool.uid(), "controller": true});
        let labels = json!({"sandbox.opensandbox.io/pool-name": POOL_NAME, "sandbox.opensandbox.io/pool-revision": OPENSANDBOX_REVISION});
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
            json!({ALLOC_STATUS_ANNOTATION: list("p-evict"), ALLOC_RELEASE_ANNOTATION: list("p-evict"), ALLOC_RELEASED_ANNOTATION: list("p-evict")}),
        ),
        (
            "holder",
            json!({ALLOC_STATUS_ANNOTATION: list("p-evict"), ENDPOINTS_ANNOTATION: address}),
        ),
        (
            "garbled",
            json!({ALLOC_STATUS_ANNOTATION: r#"{"pods":["p-garbled""#}),
        ),
        ("deleted", json!({ALLOC_STATUS_ANNOTATION: list("p-left")})),
        (
            "returning",
            json!({ALLOC_STATUS_ANNOTATION: list("p-returned"), ALLOC_RELEASE_ANNOTATION: list("p-returned")}),
        ),
    ] {
        let mut sandbox = pooled_sandbox(1);
        sandbox["metadata"] = json!({"annotations": annotations, "finalizers": ["pool.sandbox.opensandbox.io/pool-allocation"]});
        sandboxes.create(name, sandbox).await?;
    }
    sandboxes.delete("deleted").await?;
    Ok((before, address))
}
