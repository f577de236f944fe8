//! Tests of pools, as their users see them.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A Pool keeps
//! idle pods ready, and grants (allocates) them to sandboxes. A sandbox releases a pod to give it
//! back to the Pool.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{Binary::Sandbox, Json, TestEnv, cases, fixtures::*, kinds::*, sandboxes::*};
use kube::api::{DeleteParams, PropagationPolicy};
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_pool_grants_pods_follows_scaling_and_replaces_released_pods,
        a_lost_pod_is_replaced_and_reported,
        waiting_sandboxes_report_the_reason_and_get_pods_oldest_first,
        a_wildcard_pool_ref_chooses_a_pool_by_the_configured_filters,
        a_pool_updates_and_evicts_only_idle_pods,
        a_pool_replaces_a_pod_whose_labels_and_owner_are_removed,
        a_pool_replaces_failing_idle_pods_with_a_backoff,
        a_pool_replaces_a_pod_that_is_stuck_terminating,
        a_sandbox_can_be_deleted_after_it_has_released_its_pods_or_its_pool_is_gone,
    ],
    Kubelet: [
        a_released_pod_is_restarted_for_the_next_sandbox_or_else_deleted,
        a_pod_whose_container_will_not_restart_is_replaced_only_if_it_is_idle,
    ],
}

const EVICT_LABEL: &str = "pool.opensandbox.io/evict";

/// Waits until the pool is ready with these counts of total, allocated and available pods.
pub async fn until_total_allocated_available(env: &TestEnv, counts: [usize; 3]) -> Result<Value> {
    let has_counts = |pool: &Value| {
        pool.is("Ready")
            && ["total", "allocated", "available"].map(|count| &pool["status"][count]) == counts
    };
    env.api(POOL)
        .until(POOL_NAME, &format!("has {counts:?} pods"), has_counts)
        .await
}

/// Creates a sandbox, waits until all its pods are ready, and returns the names of those that came
/// from a pool.
pub async fn create_ready_sandbox(
    env: &TestEnv,
    name: &str,
    sandbox: Value,
) -> Result<Vec<String>> {
    env.api(SANDBOX).create(name, sandbox).await?;
    Ok(allocated_pods(
        &env.api(SANDBOX).until_is(name, "AllReady").await?,
    ))
}

pub fn annotations_patch(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

async fn a_pool_grants_pods_follows_scaling_and_replaces_released_pods(env: TestEnv) -> Result<()> {
    let controller = env.start(Sandbox).await?;
    let (sandboxes, pods) = (env.api(SANDBOX), env.api(POD));
    env.api(POOL)
        .create(POOL_NAME, pool(1, 9, "Delete"))
        .await?;
    until_total_allocated_available(&env, [1, 0, 1]).await?;
    let mut annotated = pooled_sandbox(2);
    annotated["metadata"] = json!({"annotations": {"opensandbox.io/secure-access-token": "t"}});
    let first = create_ready_sandbox(&env, "s", annotated).await?;
    until_total_allocated_available(&env, [3, 2, 1]).await?;
    let sandbox = sandboxes.get("s").await?;
    assert_eq!(
        (
            sandbox.text("/status/phase"),
            sandbox.annotation("opensandbox.io/secure-access-token")
        ),
        ("Succeed", "t")
    );
    for (name, address) in first.iter().zip(endpoints(&sandbox)) {
        assert_eq!(pods.get(name).await?.text("/status/podIP"), address);
    }
    assert_eq!(
        controller
            .metric(&format!(
                r#"drover_pool_pods{{namespace="{}",pool="p",state="allocated""#,
                env.namespace
            ))
            .await?,
        2.0
    );
    assert_eq!(
        controller
            .metric("drover_pool_time_to_grant_seconds_count")
            .await?,
        1.0
    );

    sandboxes
        .patch_subresource("s", "scale", spec(json!({"replicas": 1})))
        .await?;
    assert_eq!(
        allocated_pods(&sandboxes.until_is("s", "AllReady").await?),
        first[..1]
    );
    pods.until_gone(&first[1]).await?;
    sandboxes
        .patch_subresource("s", "scale", spec(json!({"replicas": 2})))
        .await?;
    let second = allocated_pods(&sandboxes.until_is("s", "AllReady").await?);
    assert!(
        second[0] == first[0] && !first.contains(&second[1]),
        "{second:?}"
    );

    // A pod that a client releases is not replaced.
    sandboxes
        .patch(
            "s",
            annotations_patch(
                json!({ALLOC_RELEASE_ANNOTATION: json!({"pods": [first[0]]}).to_string()}),
            ),
        )
        .await?;
    let released = sandboxes
        .until("s", "has released the pod", |s| {
            pods_in_annotation(s, ALLOC_RELEASED_ANNOTATION) == first[..1]
                && s.at("/status/ready") == 1
        })
        .await?;
    assert_eq!(
        (allocated_pods(&released), endpoints(&released).len()),
        (second[1..].to_vec(), 1)
    );
    until_total_allocated_available(&env, [2, 1, 1]).await?;

    sandboxes.delete("s").await?;
    sandboxes.until_gone("s").await?;
    pods.until_gone(&second[1]).await?;
    until_total_allocated_available(&env, [1, 0, 1])
        .await
        .map(drop)
}

async fn a_lost_pod_is_replaced_and_reported(env: TestEnv) -> Result<()> {
    let mut controller = env.start(Sandbox).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(1, 9, "Delete"))
        .await?;
    let mut pod = create_ready_sandbox(&env, "s", pooled_sandbox(1))
        .await?
        .remove(0);
    for loss in 1..=3 {
        until_total_allocated_available(&env, [2, 1, 1]).await?;
        if loss == 3 {
            controller.stop().await?;
        }
        env.api(POD).delete(&pod).await?;
        if loss == 3 {
            controller = env.start(Sandbox).await?;
        }
        let message = format!("pods lost with their files: {loss}; the last was {pod}");
        let reports_the_loss = |s: &Value| {
            s.is("AllReady")
                && s.condition("PodReplaced")["message"] == message
                && allocated_pods(s).len() == 1
        };
        let replaced = env
            .api(SANDBOX)
            .until("s", "has another pod", reports_the_loss)
            .await?;
        pod = pods_in_annotation(&replaced, ALLOC_STATUS_ANNOTATION).concat();
        assert_eq!(
            endpoints(&replaced),
            [env.api(POD).get(&pod).await?.text("/status/podIP")]
        );
    }
    env.until_event("s", "PodLost").await?;
    until_total_allocated_available(&env, [2, 1, 1])
        .await
        .map(drop)
}

async fn until_allocation_pending(env: &TestEnv, name: &str, reason: &str) -> Result<Value> {
    env.api(SANDBOX)
        .until(name, reason, |s| {
            s.condition("PoolAllocationPending")["reason"] == reason
        })
        .await
}

async fn waiting_sandboxes_report_the_reason_and_get_pods_oldest_first(env: TestEnv) -> Result<()> {
    let controller = env.start(Sandbox).await?;
    let sandboxes = env.api(SANDBOX);
    sandboxes.create("c", pooled_sandbox(1)).await?;
    assert_eq!(
        until_allocation_pending(&env, "c", "PoolNotFound")
            .await?
            .text("/status/phase"),
        "Pending"
    );
    env.until_event("c", "PoolNotFound").await?;
    env.api(POOL).create(POOL_NAME, pool(0, 1, "Noop")).await?;
    let pod = allocated_pods(&sandboxes.until_is("c", "AllReady").await?);

    for name in ["b", "a"] {
        sandboxes.create(name, pooled_sandbox(1)).await?;
        until_allocation_pending(&env, name, "PoolExhausted").await?;
    }
    env.api(POOL)
        .until(POOL_NAME, "counts two waiting sandboxes", |pool| {
            pool.is("Exhausted") && pool.at("/status/waiting") == 2
        })
        .await?;
    assert_eq!(
        controller.metric("drover_pool_waiting_sandboxes").await?,
        2.0
    );
    for (leaving, next) in [("c", "b"), ("b", "a")] {
        sandboxes.delete(leaving).await?;
        let served = sandboxes
            .until_any("the next sandbox is ready", |s| {
                s.name() != leaving && s.is("AllReady")
            })
            .await?;
        assert_eq!(
            (
                served.name(),
                allocated_pods(&served),
                served.is("PoolAllocationPending")
            ),
            (next, pod.clone(), false)
        );
    }
    Ok(())
}

async fn a_wildcard_pool_ref_chooses_a_pool_by_the_configured_filters(env: TestEnv) -> Result<()> {
    let _controller = env
        .start_with(Sandbox, &["--profiles-namespace", &env.namespace])
        .await?;
    let any = |image| {
        spec(
            json!({"poolRef": "*", "template": {"spec": {"containers": [{"name": "x", "image": image}]}}}),
        )
    };
    env.api(POOL).create("new", pool(0, 2, "Delete")).await?;
    env.api(SANDBOX).create("s", any(images::OLD)).await?;
    let refused = |s: &Value| {
        s.condition("PoolAllocationPending")["message"]
            == "no pool fits: new fails the filter image"
    };
    env.api(SANDBOX)
        .until("s", "reports why no pool fits", refused)
        .await?;

    let mut old = pool(0, 2, "Delete");
    old["spec"]["template"]["spec"]["containers"][0]["image"] = json!(images::OLD);
    env.api(POOL).create("old", old).await?;
    let served = env.api(SANDBOX).until_is("s", "AllReady").await?;
    assert!(
        served.text("/spec/poolRef") == "old" && allocated_pods(&served)[0].starts_with("old-"),
        "{served}"
    );

    env.api(SANDBOX).create("t", any("another")).await?;
    until_allocation_pending(&env, "t", "NoMatchingPool").await?;
    // A profile lists the filters by which `poolRef: "*"` chooses a pool. This profile ignores the
    // image.
    let profiles = json!([{"name": "default", "plugins": {"predicate": ["resource"]}}]).to_string();
    env.api(CONFIG_MAP)
        .create(
            "pool-assign-profiles",
            json!({"data": {"profiles": profiles}}),
        )
        .await?;
    assert_eq!(
        env.api(SANDBOX)
            .until_is("t", "AllReady")
            .await?
            .text("/spec/poolRef"),
        "new"
    );
    Ok(())
}

async fn a_pool_updates_and_evicts_only_idle_pods(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let pods = env.api(POD);
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(
                pool(2, 9, "Noop"),
                json!({"updateStrategy": {"maxUnavailable": 1}}),
            ),
        )
        .await?;
    let used = create_ready_sandbox(&env, "s", pooled_sandbox(1))
        .await?
        .remove(0);
    let before = until_total_allocated_available(&env, [3, 1, 2]).await?;
    let idle = pods
        .until_any("one is idle", |pod| pod.name() != used)
        .await?;
    for name in [&*used, idle.name()] {
        pods.patch(name, json!({"metadata": {"labels": {EVICT_LABEL: ""}}}))
            .await?;
    }
    assert!(
        env.until_event(POOL_NAME, "PodEvicted")
            .await?
            .ends_with(idle.name())
    );
    pods.until_gone(idle.name()).await?;
    until_total_allocated_available(&env, [3, 1, 2]).await?;

    let mut history = pods.history().await?;
    let relabelled = spec(json!({"template": {"metadata": {"labels": {"version": "2"}}}}));
    env.api(POOL).patch(POOL_NAME, relabelled).await?;
    let after = until_total_allocated_available(&env, [3, 1, 2]).await?;
    assert!(
        after.at("/status/revision") != before.at("/status/revision")
            && after.at("/status/updated") == 2,
        "{after}"
    );
    let is_ready =
        |pod: &&Value| !pod.is_terminating() && pod.condition("Ready")["status"] == "True";
    let updated = |all: &[Value]| {
        all.iter()
            .filter(is_ready)
            .filter(|pod| pod.label("version") == "2")
            .count()
            == 2
    };
    for state in history.until("both are updated", updated).await? {
        assert!(
            state.iter().filter(is_ready).count() >= 2
                && state.iter().filter(is_ready).any(|pod| pod.name() == used)
        );
    }

    // Without the eviction label, the pool would reuse the pod.
    env.api(SANDBOX).delete("s").await?;
    pods.until_gone(&used).await
}

async fn a_pool_replaces_failing_idle_pods_with_a_backoff(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let mut ending = pod_running("exit 1");
    ending["spec"]["restartPolicy"] = json!("Never");
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(1, 1, "Delete"), json!({"template": ending})),
        )
        .await?;
    let mut history = env.api(POD).history().await?;
    let has_failed_predecessors =
        |n: &'static str| move |pod: &&Value| pod.annotation("drover.dev/failed-predecessors") == n;
    let states = history
        .until("a third pod exists", |all| {
            all.iter().any(|pod| has_failed_predecessors("2")(&pod))
        })
        .await?
        .concat();
    let created_at = |n| {
        states
            .iter()
            .find(has_failed_predecessors(n))
            .unwrap()
            .text("/metadata/creationTimestamp")
            .parse::<jiff::Timestamp>()
            .unwrap()
    };
    assert!(created_at("2").duration_since(created_at("1")).as_secs() >= 4);
    env.api(POOL)
        .until(POOL_NAME, "reports the exit code", |pool| {
            pool.condition("Reconciling")
                .text("/message")
                .contains("exited with code 1")
        })
        .await?;

    env.api(POOL)
        .patch(POOL_NAME, spec(json!({"template": idle_pod()})))
        .await?;
    until_total_allocated_available(&env, [1, 0, 1])
        .await
        .map(drop)
}

async fn a_sandbox_can_be_deleted_after_it_has_released_its_pods_or_its_pool_is_gone(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let sandboxes = env.api(SANDBOX);
    env.api(POOL).create(POOL_NAME, pool(0, 2, "Noop")).await?;
    let released = create_ready_sandbox(&env, "released", pooled_sandbox(1)).await?;
    let orphan = create_ready_sandbox(&env, "poolless", pooled_sandbox(1)).await?;
    let mut release_patch =
        annotations_patch(json!({ALLOC_RELEASE_ANNOTATION: json!({"pods": released}).to_string()}));
    release_patch["metadata"]["finalizers"] = json!([
        "example.com/other",
        "pool.sandbox.opensandbox.io/pool-allocation"
    ]);
    sandboxes.patch("released", release_patch).await?;
    sandboxes
        .until("released", "has released its pod", |s| {
            pods_in_annotation(s, ALLOC_RELEASED_ANNOTATION) == released
        })
        .await?;
    sandboxes.delete("released").await?;
    sandboxes
        .until("released", "has only the foreign finalizer", |s| {
            *s.at("/metadata/finalizers") == json!(["example.com/other"])
        })
        .await?;

    env.api(POD)
        .until(&orphan[0], "is annotated with its sandbox", |pod| {
            !pod.annotation(HOLDER_ANNOTATION).is_empty()
        })
        .await?;
    let orphan_deletion = DeleteParams {
        propagation_policy: Some(PropagationPolicy::Orphan),
        ..DeleteParams::default()
    };
    env.api(POOL)
        .delete_with(POOL_NAME, &orphan_deletion)
        .await?;
    env.api(POOL).until_gone(POOL_NAME).await?;
    sandboxes.delete("poolless").await?;
    sandboxes.until_gone("poolless").await?;
    env.api(POD).until_gone(&orphan[0]).await
}

async fn a_released_pod_is_restarted_for_the_next_sandbox_or_else_deleted(
    env: TestEnv,
) -> Result<()> {
    const CONFIG: &str = "sandbox.opensandbox.io/restart-config";
    let _controller = env.start(Sandbox).await?;
    let mut restarting = pool(1, 1, "Restart");
    restarting["spec"]["template"]["spec"]["containers"] = json!([
        container("c", images::NEW, IDLE_SCRIPT),
        container("spared", images::NEW, IDLE_SCRIPT)
    ]);
    restarting["metadata"] = json!({"annotations": {CONFIG: r#"{"blacklist": ["spared"]}"#}});
    env.api(POOL).create(POOL_NAME, restarting).await?;
    let delete_sandbox = async || {
        env.api(SANDBOX).delete("s").await?;
        env.api(SANDBOX).until_gone("s").await
    };
    let pod = create_ready_sandbox(&env, "s", pooled_sandbox(1))
        .await?
        .remove(0);
    for container in ["c", "spared"] {
        env.exec(&pod, container, "echo secret >/tmp/left").await?;
    }
    delete_sandbox().await?;

    // The new sandbox has the name of the deleted one. Its pod restarted before the grant, so the
    // sandbox has lost nothing.
    assert_eq!(
        create_ready_sandbox(&env, "s", pooled_sandbox(1)).await?,
        [&*pod]
    );
    assert!(
        env.exec(&pod, "c", "cat /tmp/left")
            .await?
            .contains("No such file")
    );
    assert_eq!(env.exec(&pod, "spared", "cat /tmp/left").await?, "secret");

    let ineffective_restart =
        r#"{"restartCommand": ["true"], "retryInterval": "1s", "maxRetries": 2}"#;
    env.api(POOL)
        .patch(
            POOL_NAME,
            annotations_patch(json!({CONFIG: ineffective_restart})),
        )
        .await?;
    delete_sandbox().await?;
    assert!(
        env.until_event(POOL_NAME, "SuccessfulDelete")
            .await?
            .contains("did not restart in 2 attempts")
    );
    env.api(POD).until_gone(&pod).await
}

async fn a_pool_replaces_a_pod_whose_labels_and_owner_are_removed(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(1, 1, "Delete"))
        .await?;
    until_total_allocated_available(&env, [1, 0, 1]).await?;
    let taken = env.api(POD).all().await?.remove(0);
    env.api(POD)
        .patch(
            taken.name(),
            json!({"metadata": {"labels": null, "ownerReferences": null}}),
        )
        .await?;
    env.api(POD)
        .until_any("another pod is created", |pod| pod.uid() != taken.uid())
        .await
        .map(drop)
}

async fn a_pool_replaces_a_pod_that_is_stuck_terminating(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(1, 1, "Delete"))
        .await?;
    until_total_allocated_available(&env, [1, 0, 1]).await?;
    // The finalizer keeps the pod, as a node that does not answer would.
    let stuck = env.api(POD).all().await?.remove(0);
    env.api(POD)
        .patch(
            stuck.name(),
            json!({"metadata": {"finalizers": ["test.drover.dev/hold"]}}),
        )
        .await?;
    env.api(POD).delete(stuck.name()).await?;
    assert_ne!(
        create_ready_sandbox(&env, "s", pooled_sandbox(1)).await?,
        [stuck.name()]
    );
    env.api(POD)
        .patch(stuck.name(), json!({"metadata": {"finalizers": null}}))
        .await
        .map(drop)
}

async fn a_pod_whose_container_will_not_restart_is_replaced_only_if_it_is_idle(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let mut template = idle_pod();
    template["spec"]["restartPolicy"] = json!("OnFailure");
    let worker = container(
        "worker",
        images::NEW,
        "until [ -e /tmp/end ]; do sleep 1; done",
    );
    template["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(worker);
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(1, 2, "Noop"), json!({"template": template})),
        )
        .await?;
    let in_use = create_ready_sandbox(&env, "s", pooled_sandbox(1))
        .await?
        .remove(0);
    until_total_allocated_available(&env, [2, 1, 1]).await?;
    let spare = env
        .api(POD)
        .until_any("one is idle", |pod| pod.name() != in_use)
        .await?;

    env.exec(&in_use, "worker", "touch /tmp/end").await?;
    env.api(SANDBOX).until_is("s", "Stalled").await?;
    env.exec(spare.name(), "worker", "touch /tmp/end").await?;
    env.api(POD)
        .until_all("the idle one is gone", |all| {
            all.iter().all(|pod| pod.uid() != spare.uid())
        })
        .await?;
    until_total_allocated_available(&env, [2, 1, 1]).await?;
    assert_eq!(env.exec(&in_use, "c", "echo alive").await?, "alive");

    env.api(SANDBOX).delete("s").await?;
    env.api(POD).until_gone(&in_use).await
}
