//! Tests of pools, as their users see them.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{Binary::Sandbox, Json, Lab, cases, fixtures::*, kinds::*, sandboxes::*};
use kube::api::{DeleteParams, PropagationPolicy};
use serde_json::{Value, json};

cases! {
    Namespace: [
        grants_scales_and_replaces_released_pods,
        replaces_a_lost_pod_and_says_so,
        reports_why_a_sandbox_waits_and_serves_the_oldest_first,
        assigns_the_pool_that_fits_by_the_profile,
        updates_and_evicts_only_idle_pods,
        goes_on_when_a_pod_is_taken_out_of_it,
        replaces_idle_pods_that_end_ever_more_slowly,
        replaces_a_pod_that_is_stuck_terminating,
        a_sandbox_can_be_deleted_after_its_release_or_its_pool,
    ],
    Kubelet: [
        restarts_a_pod_for_each_tenant_or_deletes_it,
        replaces_an_idle_pod_whose_container_has_ended_for_good_but_none_in_use,
    ],
}

const EVICT: &str = "pool.opensandbox.io/evict";

/// Waits until the pool is ready with these counts of total, allocated and available pods.
pub async fn until_counts(lab: &Lab, counts: [usize; 3]) -> Result<Value> {
    let has_them = |pool: &Value| {
        pool.is("Ready")
            && ["total", "allocated", "available"].map(|count| &pool["status"][count]) == counts
    };
    lab.of(POOL)
        .until(POOL_NAME, &format!("has {counts:?} pods"), has_them)
        .await
}

/// Creates a sandbox, and returns its pods once it has them all.
pub async fn take(lab: &Lab, name: &str, sandbox: Value) -> Result<Vec<String>> {
    lab.of(SANDBOX).create(name, sandbox).await?;
    Ok(allocated_pods(
        &lab.of(SANDBOX).until_is(name, "AllReady").await?,
    ))
}

pub fn annotations(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

async fn grants_scales_and_replaces_released_pods(lab: Lab) -> Result<()> {
    let controller = lab.start(Sandbox).await?;
    let (sandboxes, pods) = (lab.of(SANDBOX), lab.of(POD));
    lab.of(POOL).create(POOL_NAME, pool(1, 9, "Delete")).await?;
    until_counts(&lab, [1, 0, 1]).await?;
    let mut annotated = pooled(2);
    annotated["metadata"] = json!({"annotations": {"opensandbox.io/secure-access-token": "t"}});
    let first = take(&lab, "s", annotated).await?;
    until_counts(&lab, [3, 2, 1]).await?;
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
                lab.namespace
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
            annotations(json!({ALLOC_RELEASE: json!({"pods": [first[0]]}).to_string()})),
        )
        .await?;
    let released = sandboxes
        .until("s", "has released it", |s| {
            listed(s, ALLOC_RELEASED) == first[..1] && s.at("/status/ready") == 1
        })
        .await?;
    assert_eq!(
        (allocated_pods(&released), endpoints(&released).len()),
        (second[1..].to_vec(), 1)
    );
    until_counts(&lab, [2, 1, 1]).await?;

    sandboxes.delete("s").await?;
    sandboxes.until_gone("s").await?;
    pods.until_gone(&second[1]).await?;
    until_counts(&lab, [1, 0, 1]).await.map(drop)
}

async fn replaces_a_lost_pod_and_says_so(lab: Lab) -> Result<()> {
    let mut controller = lab.start(Sandbox).await?;
    lab.of(POOL).create(POOL_NAME, pool(1, 9, "Delete")).await?;
    let mut pod = take(&lab, "s", pooled(1)).await?.remove(0);
    for loss in 1..=3 {
        until_counts(&lab, [2, 1, 1]).await?;
        if loss == 3 {
            controller.stop().await?;
        }
        lab.of(POD).delete(&pod).await?;
        if loss == 3 {
            controller = lab.start(Sandbox).await?;
        }
        let message = format!("pods lost with their files: {loss}; the last was {pod}");
        let says_so = |s: &Value| {
            s.is("AllReady")
                && s.condition("PodReplaced")["message"] == message
                && allocated_pods(s).len() == 1
        };
        let replaced = lab
            .of(SANDBOX)
            .until("s", "has another pod", says_so)
            .await?;
        pod = listed(&replaced, ALLOC_STATUS).concat();
        assert_eq!(
            endpoints(&replaced),
            [lab.of(POD).get(&pod).await?.text("/status/podIP")]
        );
    }
    lab.until_event("s", "PodLost").await?;
    until_counts(&lab, [2, 1, 1]).await.map(drop)
}

async fn until_blocked(lab: &Lab, name: &str, reason: &str) -> Result<Value> {
    lab.of(SANDBOX)
        .until(name, reason, |s| {
            s.condition("PoolAllocationPending")["reason"] == reason
        })
        .await
}

async fn reports_why_a_sandbox_waits_and_serves_the_oldest_first(lab: Lab) -> Result<()> {
    let controller = lab.start(Sandbox).await?;
    let sandboxes = lab.of(SANDBOX);
    sandboxes.create("c", pooled(1)).await?;
    assert_eq!(
        until_blocked(&lab, "c", "PoolNotFound")
            .await?
            .text("/status/phase"),
        "Pending"
    );
    lab.until_event("c", "PoolNotFound").await?;
    lab.of(POOL).create(POOL_NAME, pool(0, 1, "Noop")).await?;
    let pod = allocated_pods(&sandboxes.until_is("c", "AllReady").await?);

    for name in ["b", "a"] {
        sandboxes.create(name, pooled(1)).await?;
        until_blocked(&lab, name, "PoolExhausted").await?;
    }
    lab.of(POOL)
        .until(POOL_NAME, "counts them", |pool| {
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
            .until_any("the next is served", |s| {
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

async fn assigns_the_pool_that_fits_by_the_profile(lab: Lab) -> Result<()> {
    let _controller = lab
        .start_with(Sandbox, &["--profiles-namespace", &lab.namespace])
        .await?;
    let any = |image| {
        spec(
            json!({"poolRef": "*", "template": {"spec": {"containers": [{"name": "x", "image": image}]}}}),
        )
    };
    lab.of(POOL).create("new", pool(0, 2, "Delete")).await?;
    lab.of(SANDBOX).create("s", any(images::OLD)).await?;
    let refused = |s: &Value| {
        s.condition("PoolAllocationPending")["message"]
            == "no pool fits: new fails the filter image"
    };
    lab.of(SANDBOX)
        .until("s", "says why none fits", refused)
        .await?;

    let mut old = pool(0, 2, "Delete");
    old["spec"]["template"]["spec"]["containers"][0]["image"] = json!(images::OLD);
    lab.of(POOL).create("old", old).await?;
    let served = lab.of(SANDBOX).until_is("s", "AllReady").await?;
    assert!(
        served.text("/spec/poolRef") == "old" && allocated_pods(&served)[0].starts_with("old-"),
        "{served}"
    );

    lab.of(SANDBOX).create("t", any("another")).await?;
    until_blocked(&lab, "t", "NoMatchingPool").await?;
    let profiles = json!([{"name": "default", "plugins": {"predicate": ["resource"]}}]).to_string();
    lab.of(CONFIG_MAP)
        .create(
            "pool-assign-profiles",
            json!({"data": {"profiles": profiles}}),
        )
        .await?;
    assert_eq!(
        lab.of(SANDBOX)
            .until_is("t", "AllReady")
            .await?
            .text("/spec/poolRef"),
        "new"
    );
    Ok(())
}

async fn updates_and_evicts_only_idle_pods(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    let pods = lab.of(POD);
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(
                pool(2, 9, "Noop"),
                json!({"updateStrategy": {"maxUnavailable": 1}}),
            ),
        )
        .await?;
    let used = take(&lab, "s", pooled(1)).await?.remove(0);
    let before = until_counts(&lab, [3, 1, 2]).await?;
    let idle = pods
        .until_any("an idle one", |pod| pod.name() != used)
        .await?;
    for name in [&*used, idle.name()] {
        pods.patch(name, json!({"metadata": {"labels": {EVICT: ""}}}))
            .await?;
    }
    assert!(
        lab.until_event(POOL_NAME, "PodEvicted")
            .await?
            .ends_with(idle.name())
    );
    pods.until_gone(idle.name()).await?;
    until_counts(&lab, [3, 1, 2]).await?;

    let mut history = pods.history().await?;
    let relabelled = spec(json!({"template": {"metadata": {"labels": {"version": "2"}}}}));
    lab.of(POOL).patch(POOL_NAME, relabelled).await?;
    let after = until_counts(&lab, [3, 1, 2]).await?;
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

    // Without the label, the pool would reuse the pod.
    lab.of(SANDBOX).delete("s").await?;
    pods.until_gone(&used).await
}

async fn replaces_idle_pods_that_end_ever_more_slowly(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    let mut ending = running("exit 1");
    ending["spec"]["restartPolicy"] = json!("Never");
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(1, 1, "Delete"), json!({"template": ending})),
        )
        .await?;
    let mut history = lab.of(POD).history().await?;
    let nth =
        |n: &'static str| move |pod: &&Value| pod.annotation("drover.dev/failed-predecessors") == n;
    let states = history
        .until("a third pod", |all| all.iter().any(|pod| nth("2")(&pod)))
        .await?
        .concat();
    let made = |n| {
        states
            .iter()
            .find(nth(n))
            .unwrap()
            .text("/metadata/creationTimestamp")
            .parse::<jiff::Timestamp>()
            .unwrap()
    };
    assert!(made("2").duration_since(made("1")).as_secs() >= 4);
    lab.of(POOL)
        .until(POOL_NAME, "says why", |pool| {
            pool.condition("Reconciling")
                .text("/message")
                .contains("exited with code 1")
        })
        .await?;

    lab.of(POOL)
        .patch(POOL_NAME, spec(json!({"template": idle()})))
        .await?;
    until_counts(&lab, [1, 0, 1]).await.map(drop)
}

async fn a_sandbox_can_be_deleted_after_its_release_or_its_pool(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    let sandboxes = lab.of(SANDBOX);
    lab.of(POOL).create(POOL_NAME, pool(0, 2, "Noop")).await?;
    let released = take(&lab, "released", pooled(1)).await?;
    let orphan = take(&lab, "poolless", pooled(1)).await?;
    let mut giving_back =
        annotations(json!({ALLOC_RELEASE: json!({"pods": released}).to_string()}));
    giving_back["metadata"]["finalizers"] = json!([
        "example.com/other",
        "pool.sandbox.opensandbox.io/pool-allocation"
    ]);
    sandboxes.patch("released", giving_back).await?;
    sandboxes
        .until("released", "has none", |s| {
            listed(s, ALLOC_RELEASED) == released
        })
        .await?;
    sandboxes.delete("released").await?;
    sandboxes
        .until("released", "keeps only the other's finalizer", |s| {
            *s.at("/metadata/finalizers") == json!(["example.com/other"])
        })
        .await?;

    lab.of(POD)
        .until(&orphan[0], "is marked", |pod| {
            !pod.annotation(HOLDER).is_empty()
        })
        .await?;
    let leaving_its_pods = DeleteParams {
        propagation_policy: Some(PropagationPolicy::Orphan),
        ..DeleteParams::default()
    };
    lab.of(POOL)
        .delete_with(POOL_NAME, &leaving_its_pods)
        .await?;
    lab.of(POOL).until_gone(POOL_NAME).await?;
    sandboxes.delete("poolless").await?;
    sandboxes.until_gone("poolless").await?;
    lab.of(POD).until_gone(&orphan[0]).await
}

async fn restarts_a_pod_for_each_tenant_or_deletes_it(lab: Lab) -> Result<()> {
    const CONFIG: &str = "sandbox.opensandbox.io/restart-config";
    let _controller = lab.start(Sandbox).await?;
    let mut restarting = pool(1, 1, "Restart");
    restarting["spec"]["template"]["spec"]["containers"] = json!([
        container("c", images::NEW, IDLE),
        container("spared", images::NEW, IDLE)
    ]);
    restarting["metadata"] = json!({"annotations": {CONFIG: r#"{"blacklist": ["spared"]}"#}});
    lab.of(POOL).create(POOL_NAME, restarting).await?;
    let leave = async || {
        lab.of(SANDBOX).delete("s").await?;
        lab.of(SANDBOX).until_gone("s").await
    };
    let pod = take(&lab, "s", pooled(1)).await?.remove(0);
    for container in ["c", "spared"] {
        lab.exec(&pod, container, "echo secret >/left").await?;
    }
    leave().await?;

    // The new sandbox has the same name. Its pod restarted before the allocation, so the sandbox
    // has lost nothing.
    assert_eq!(take(&lab, "s", pooled(1)).await?, [&*pod]);
    assert!(
        lab.exec(&pod, "c", "cat /left")
            .await?
            .contains("No such file")
    );
    assert_eq!(lab.exec(&pod, "spared", "cat /left").await?, "secret");

    let futile = r#"{"restartCommand": ["true"], "retryInterval": "1s", "maxRetries": 2}"#;
    lab.of(POOL)
        .patch(POOL_NAME, annotations(json!({CONFIG: futile})))
        .await?;
    leave().await?;
    assert!(
        lab.until_event(POOL_NAME, "SuccessfulDelete")
            .await?
            .contains("did not restart in 2 attempts")
    );
    lab.of(POD).until_gone(&pod).await
}

async fn goes_on_when_a_pod_is_taken_out_of_it(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    lab.of(POOL).create(POOL_NAME, pool(1, 1, "Delete")).await?;
    until_counts(&lab, [1, 0, 1]).await?;
    let taken = lab.of(POD).all().await?.remove(0);
    lab.of(POD)
        .patch(
            taken.name(),
            json!({"metadata": {"labels": null, "ownerReferences": null}}),
        )
        .await?;
    lab.of(POD)
        .until_any("another is made", |pod| pod.uid() != taken.uid())
        .await
        .map(drop)
}

async fn replaces_a_pod_that_is_stuck_terminating(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    lab.of(POOL).create(POOL_NAME, pool(1, 1, "Delete")).await?;
    until_counts(&lab, [1, 0, 1]).await?;
    // The finalizer keeps the pod, as a node that does not answer would.
    let stuck = lab.of(POD).all().await?.remove(0);
    lab.of(POD)
        .patch(
            stuck.name(),
            json!({"metadata": {"finalizers": ["test.drover.dev/hold"]}}),
        )
        .await?;
    lab.of(POD).delete(stuck.name()).await?;
    assert_ne!(take(&lab, "s", pooled(1)).await?, [stuck.name()]);
    lab.of(POD)
        .patch(stuck.name(), json!({"metadata": {"finalizers": null}}))
        .await
        .map(drop)
}

async fn replaces_an_idle_pod_whose_container_has_ended_for_good_but_none_in_use(
    lab: Lab,
) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    let mut template = idle();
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
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(1, 2, "Noop"), json!({"template": template})),
        )
        .await?;
    let in_use = take(&lab, "s", pooled(1)).await?.remove(0);
    until_counts(&lab, [2, 1, 1]).await?;
    let spare = lab
        .of(POD)
        .until_any("the idle one", |pod| pod.name() != in_use)
        .await?;

    lab.exec(&in_use, "worker", "touch /tmp/end").await?;
    lab.of(SANDBOX).until_is("s", "Stalled").await?;
    lab.exec(spare.name(), "worker", "touch /tmp/end").await?;
    lab.of(POD)
        .until_all("the idle one is gone", |all| {
            all.iter().all(|pod| pod.uid() != spare.uid())
        })
        .await?;
    until_counts(&lab, [2, 1, 1]).await?;
    assert_eq!(lab.exec(&in_use, "c", "echo alive").await?, "alive");

    lab.of(SANDBOX).delete("s").await?;
    lab.of(POD).until_gone(&in_use).await
}
