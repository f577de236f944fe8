//! Tests of pools on a simulated node: their cost in requests, and pod states that only a simulated
//! kubelet can report.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A Pool keeps
//! idle pods ready, and grants (allocates) them to sandboxes. The sandbox that has a pool pod is
//! the pod's holder. The Pool first stores a grant in its `ledger` annotation, and later marks the
//! pod with an annotation that names the holder.

use std::collections::HashSet;

use anyhow::Result;
use drover_e2e::{
    Binary::Sandbox, Json, TestEnv, audit, cases, fixtures::*, kinds::*, manifests, root,
    sandboxes::*,
};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::pool::{annotations_patch, create_ready_sandbox, until_total_allocated_available};

cases! {
    OwnControlPlane: [
        an_allocation_takes_three_writes_for_one_pod_or_500,
        slow_pods_and_deleted_pending_sandboxes_cause_no_pod_churn,
        an_out_of_memory_restart_is_reported_unless_it_came_before_the_grant,
    ],
}

async fn an_allocation_takes_three_writes_for_one_pod_or_500(env: TestEnv) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let controller = env.start(Sandbox).await?;
    let pool = env
        .api(POOL)
        .create(POOL_NAME, pool(502, 502, "Noop"))
        .await?;
    let mut allocated = 0;
    let mut ledger_sizes = Vec::new();
    for (name, replicas) in [("one", 1), ("many", 500), ("last", 1)] {
        until_total_allocated_available(&env, [502, allocated, 502 - allocated]).await?;
        let has_empty_ledger =
            |pool: &Value| !pool.annotation("drover.dev/ledger").contains("grants");
        env.api(POOL)
            .until(pool.name(), "has annotated all pods", has_empty_ledger)
            .await?;
        controller.until_idle_after_reconciles(1.0).await?;
        let (before, mut history) = (
            audit::writes(&env.cluster, Sandbox, &env.namespace)?.len(),
            env.api(POOL).history().await?,
        );

        env.api(SANDBOX)
            .create(name, pooled_sandbox(replicas))
            .await?;
        let ready_sandbox = env
            .api(SANDBOX)
            .until(name, "has a phase", |s| s.at("/status/phase").is_string())
            .await?;
        assert_eq!(
            (
                ready_sandbox.text("/status/phase"),
                endpoints(&ready_sandbox).len()
            ),
            ("Succeed", replicas)
        );
        history
            .until("the ledger has the grant", |all| !has_empty_ledger(&all[0]))
            .await?;
        ledger_sizes.push(history.latest()[0].annotation("drover.dev/ledger").len());
        allocated += replicas;
        history
            .until("the ledger is empty again", |all| has_empty_ledger(&all[0]))
            .await?;

        let mut writes = audit::writes(&env.cluster, Sandbox, &env.namespace)?.split_off(before);
        writes.retain(|write| !write.starts_with("patch pools/status"));
        let expected = [
            "patch pools p 200".to_owned(),
            format!("patch batchsandboxes {name} 200"),
            format!("patch batchsandboxes/status {name} 200"),
        ];
        // The audit log is in order of response, and the patch of a pod's holder annotation may be
        // answered before the status update.
        let others: Vec<_> = writes
            .iter()
            .filter(|write| !write.starts_with("patch pods"))
            .take(3)
            .cloned()
            .collect();
        assert_eq!(others, expected);
        let pods = env.api(POD).all().await?;
        let version = |object: &Value| {
            object
                .text("/metadata/resourceVersion")
                .parse::<u64>()
                .unwrap()
        };
        let marked = pods.iter().filter(|pod| {
            pod.annotation(HOLDER_ANNOTATION)
                .contains(ready_sandbox.uid())
        });
        assert_eq!(
            marked
                .filter(|pod| version(pod) > version(&ready_sandbox))
                .count(),
            replicas
        );
    }
    assert_eq!(
        ledger_sizes[2],
        ledger_sizes[0] + "last".len() - "one".len(),
        "expected the ledger to hold only the new grant"
    );
    let events = env.api(EVENT).all().await?.len();
    assert!(
        (25..100).contains(&events),
        "{events} events for 502 new pods"
    );
    Ok(())
}

async fn slow_pods_and_deleted_pending_sandboxes_cause_no_pod_churn(env: TestEnv) -> Result<()> {
    const SANDBOXES: usize = 40;
    install_crds_with_fewer_status_fields(&env).await?;

    let controller = env.start(Sandbox).await?;
    let (sandboxes, pods) = (env.api(SANDBOX), env.api(POD));
    let mut history = pods.history().await?;
    create_pool_of_slow_pods(&env).await?;
    for serial in 0..SANDBOXES {
        sandboxes
            .create(&format!("s{serial}"), pooled_sandbox(1))
            .await?;
    }

    // In each iteration five pending sandboxes are deleted and replaced, and then the starting pods
    // turn ready.
    let (mut serial, mut made_ready) = (SANDBOXES, HashSet::new());
    loop {
        let all = sandboxes
            .until_all("all have a phase", |all| {
                all.iter().all(|s| s.at("/status/phase").is_string())
            })
            .await?;
        let waiting: Vec<_> = all
            .iter()
            .filter(|s| allocated_pods(s).is_empty())
            .collect();
        let to_replace = if waiting.len() > 20 { 5 } else { 0 };
        for pending in waiting.iter().rev().take(to_replace) {
            sandboxes.delete(pending.name()).await?;
            sandboxes
                .create(&format!("s{serial}"), pooled_sandbox(1))
                .await?;
            serial += 1;
        }
        if made_ready.len() >= SANDBOXES + 2 {
            break;
        }
        let is_starting = |pod: &Value| {
            pod.text("/status/phase") == "Running" && !made_ready.contains(pod.name())
        };
        let all = pods
            .until_all("one is starting", |all| all.iter().any(is_starting))
            .await?;
        let starting: Vec<_> = all
            .iter()
            .filter(|pod| is_starting(pod))
            .map(|pod| pod.name().to_owned())
            .collect();
        let open =
            json!({"status": {"conditions": [{"type": "example.com/started", "status": "True"}]}});
        try_join_all(
            starting
                .iter()
                .map(|name| pods.patch_subresource(name, "status", open.clone())),
        )
        .await?;
        made_ready.extend(starting);
        let served = made_ready.len().min(SANDBOXES);
        sandboxes
            .until_all("the ready pods are granted", |all| {
                all.iter().filter(|s| s.is("Ready")).count() >= served
            })
            .await?;
    }
    assert!(serial > SANDBOXES);
    let marked = |all: &[Value]| {
        all.iter()
            .filter(|pod| !pod.annotation(HOLDER_ANNOTATION).is_empty())
            .count()
            == SANDBOXES
    };
    for state in history
        .until("all granted pods are annotated", marked)
        .await?
    {
        assert!(
            state.len() <= SANDBOXES + 6 && state.iter().all(|pod| !pod.is_terminating()),
            "{:?}",
            names(state)
        );
    }

    let all = pods
        .until_all("all run", |all| {
            all.iter().all(|pod| pod.text("/status/phase") == "Running")
        })
        .await?;
    let is_counted = |pool: &Value| {
        pool.at("/status/total") == all.len()
            && pool.at("/status/available") == made_ready.len() - SANDBOXES
    };
    env.api(POOL)
        .until(POOL_NAME, "counts all pods", is_counted)
        .await?;
    assert_a_reconcile_writes_nothing(&env, &controller).await
}

/// Creates a Pool whose pods turn ready only when the test sets their readiness gate.
async fn create_pool_of_slow_pods(env: &TestEnv) -> Result<()> {
    let mut slow = idle_pod();
    slow["spec"]["readinessGates"] = json!([{"conditionType": "example.com/started"}]);
    let capacity = json!({"bufferMin": 2, "bufferMax": 6, "poolMin": 0, "poolMax": 200});
    env.api(POOL)
        .create(
            POOL_NAME,
            spec(json!({"template": slow, "capacitySpec": capacity})),
        )
        .await?;
    Ok(())
}

async fn an_out_of_memory_restart_is_reported_unless_it_came_before_the_grant(
    env: TestEnv,
) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let mut controller = env.start(Sandbox).await?;
    let report_oom_kill = async |pod: &str, restarts: i32| {
        let mut container = env
            .api(POD)
            .get(pod)
            .await?
            .at("/status/containerStatuses/0")
            .clone();
        let later = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(5);
        container["restartCount"] = json!(restarts);
        container["lastState"] = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled", "finishedAt": later.to_string()}});
        env.api(POD)
            .patch_subresource(
                pod,
                "status",
                json!({"status": {"containerStatuses": [container]}}),
            )
            .await
    };
    env.api(POOL)
        .create(POOL_NAME, pool(1, 1, "Delete"))
        .await?;
    until_total_allocated_available(&env, [1, 0, 1]).await?;
    let pod = env.api(POD).all().await?.remove(0);
    controller.stop().await?;
    report_oom_kill(pod.name(), 1).await?;
    let _controller = env.start(Sandbox).await?;
    create_ready_sandbox(&env, "pooled", pooled_sandbox(1)).await?;
    create_ready_sandbox(&env, "own", sandbox(1)).await?;

    for (name, pod) in [("pooled", pod.name()), ("own", "own-0")] {
        report_oom_kill(pod, 2).await?;
        let failed = env.api(SANDBOX).until_is(name, "PodFailed").await?;
        assert_eq!(
            (
                failed.text("/status/phase"),
                failed.condition("PodFailed").text("/reason")
            ),
            ("Failed", "OOMKilled")
        );
    }
    Ok(())
}

async fn install_crds_with_fewer_status_fields(env: &TestEnv) -> Result<()> {
    // The Pool's CRD loses the status fields that the CRD in OpenSandbox's chart lacks.
    let mut crds = manifests::read(&root().join("crds/sandbox"))?;
    let status = crds[1]
        .pointer_mut("/spec/versions/0/schema/openAPIV3Schema/properties/status/properties")
        .unwrap();
    for pruned in ["updated", "waiting", "conditions"] {
        status.as_object_mut().unwrap().remove(pruned).unwrap();
    }
    let file = env.cluster.directory().join("crds.yaml");
    std::fs::write(
        &file,
        crds.iter()
            .map(|crd| format!("---\n{crd}\n"))
            .collect::<String>(),
    )?;
    manifests::install_crds(&env.cluster.client(), &file).await?;
    Ok(())
}

async fn assert_a_reconcile_writes_nothing(
    env: &TestEnv,
    controller: &drover_e2e::Process,
) -> Result<()> {
    controller.until_idle_after_reconciles(1.0).await?;
    let writes_before = audit::writes(&env.cluster, Sandbox, &env.namespace)?;
    let reconciles = controller.reconciles().await?;
    env.api(POOL)
        .patch(POOL_NAME, annotations_patch(json!({"touched": "1"})))
        .await?;
    controller
        .until_idle_after_reconciles(reconciles.all + 1.0)
        .await?;
    assert_eq!(
        audit::writes(&env.cluster, Sandbox, &env.namespace)?.len(),
        writes_before.len()
    );
    assert_eq!(controller.reconciles().await?.requeued, reconciles.requeued);
    Ok(())
}
