//! Tests of pools on a simulated node: their cost in requests, and pod states that only a simulated
//! kubelet can report.

use std::collections::HashSet;

use anyhow::Result;
use drover_e2e::{
    Binary::Sandbox, Json, Lab, audit, cases, fixtures::*, kinds::*, manifests, root, sandboxes::*,
};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::pool::{annotations, take, until_counts};

cases! {
    OwnControlPlane: [
        an_allocation_takes_three_writes_for_one_pod_or_500,
        slow_pods_and_deleted_pending_sandboxes_cause_no_pod_churn,
        an_out_of_memory_restart_is_reported_unless_it_came_before_the_grant,
    ],
}

async fn an_allocation_takes_three_writes_for_one_pod_or_500(lab: Lab) -> Result<()> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    let controller = lab.start(Sandbox).await?;
    let pool = lab
        .of(POOL)
        .create(POOL_NAME, pool(502, 502, "Noop"))
        .await?;
    let mut held = 0;
    let mut ledgers = Vec::new();
    for (name, replicas) in [("one", 1), ("many", 500), ("last", 1)] {
        until_counts(&lab, [502, held, 502 - held]).await?;
        let is_marked = |pool: &Value| !pool.annotation("drover.dev/ledger").contains("grants");
        lab.of(POOL)
            .until(pool.name(), "has annotated all pods", is_marked)
            .await?;
        controller.until_idle_after_reconciles(1.0).await?;
        let (before, mut history) = (
            audit::writes(&lab.cluster, Sandbox, &lab.namespace)?.len(),
            lab.of(POOL).history().await?,
        );

        lab.of(SANDBOX).create(name, pooled(replicas)).await?;
        let delivered = lab
            .of(SANDBOX)
            .until(name, "has a phase", |s| s.at("/status/phase").is_string())
            .await?;
        assert_eq!(
            (delivered.text("/status/phase"), endpoints(&delivered).len()),
            ("Succeed", replicas)
        );
        history
            .until("the grant", |all| !is_marked(&all[0]))
            .await?;
        ledgers.push(history.latest()[0].annotation("drover.dev/ledger").len());
        held += replicas;
        history
            .until("the holder annotations", |all| is_marked(&all[0]))
            .await?;

        let mut writes = audit::writes(&lab.cluster, Sandbox, &lab.namespace)?.split_off(before);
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
        let pods = lab.of(POD).all().await?;
        let version = |object: &Value| {
            object
                .text("/metadata/resourceVersion")
                .parse::<u64>()
                .unwrap()
        };
        let marked = pods
            .iter()
            .filter(|pod| pod.annotation(HOLDER).contains(delivered.uid()));
        assert_eq!(
            marked
                .filter(|pod| version(pod) > version(&delivered))
                .count(),
            replicas
        );
    }
    assert_eq!(
        ledgers[2],
        ledgers[0] + "last".len() - "one".len(),
        "a grant does not rewrite the others"
    );
    let events = lab.of(EVENT).all().await?.len();
    assert!(
        (25..100).contains(&events),
        "{events} events for 502 new pods"
    );
    Ok(())
}

async fn slow_pods_and_deleted_pending_sandboxes_cause_no_pod_churn(lab: Lab) -> Result<()> {
    const WAITERS: usize = 40;
    install_crds_with_fewer_status_fields(&lab).await?;

    let controller = lab.start(Sandbox).await?;
    let (sandboxes, pods) = (lab.of(SANDBOX), lab.of(POD));
    let mut history = pods.history().await?;
    let mut slow = idle();
    slow["spec"]["readinessGates"] = json!([{"conditionType": "example.com/started"}]);
    let capacity = json!({"bufferMin": 2, "bufferMax": 6, "poolMin": 0, "poolMax": 200});
    lab.of(POOL)
        .create(
            POOL_NAME,
            spec(json!({"template": slow, "capacitySpec": capacity})),
        )
        .await?;
    for serial in 0..WAITERS {
        sandboxes.create(&format!("s{serial}"), pooled(1)).await?;
    }

    // In each round five pending sandboxes are deleted and replaced, and then the starting pods
    // turn ready.
    let (mut serial, mut opened) = (WAITERS, HashSet::new());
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
        for pending in waiting.iter().rev().take(5).filter(|_| waiting.len() > 20) {
            sandboxes.delete(pending.name()).await?;
            sandboxes.create(&format!("s{serial}"), pooled(1)).await?;
            serial += 1;
        }
        if opened.len() >= WAITERS + 2 {
            break;
        }
        let is_starting =
            |pod: &Value| pod.text("/status/phase") == "Running" && !opened.contains(pod.name());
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
        opened.extend(starting);
        let served = opened.len().min(WAITERS);
        sandboxes
            .until_all("they are granted", |all| {
                all.iter().filter(|s| s.is("Ready")).count() >= served
            })
            .await?;
    }
    assert!(serial > WAITERS);
    let marked = |all: &[Value]| {
        all.iter()
            .filter(|pod| !pod.annotation(HOLDER).is_empty())
            .count()
            == WAITERS
    };
    for state in history.until("all are marked", marked).await? {
        assert!(
            state.len() <= WAITERS + 6 && state.iter().all(|pod| !pod.is_terminating()),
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
            && pool.at("/status/available") == opened.len() - WAITERS
    };
    lab.of(POOL)
        .until(POOL_NAME, "is counted", is_counted)
        .await?;
    assert_a_reconcile_writes_nothing(&lab, &controller).await
}

async fn an_out_of_memory_restart_is_reported_unless_it_came_before_the_grant(
    lab: Lab,
) -> Result<()> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    let mut controller = lab.start(Sandbox).await?;
    let kill = async |pod: &str, restarts: i32| {
        let mut container = lab
            .of(POD)
            .get(pod)
            .await?
            .at("/status/containerStatuses/0")
            .clone();
        let later = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(5);
        container["restartCount"] = json!(restarts);
        container["lastState"] = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled", "finishedAt": later.to_string()}});
        lab.of(POD)
            .patch_subresource(
                pod,
                "status",
                json!({"status": {"containerStatuses": [container]}}),
            )
            .await
    };
    lab.of(POOL).create(POOL_NAME, pool(1, 1, "Delete")).await?;
    until_counts(&lab, [1, 0, 1]).await?;
    let pod = lab.of(POD).all().await?.remove(0);
    controller.stop().await?;
    kill(pod.name(), 1).await?;
    let _controller = lab.start(Sandbox).await?;
    take(&lab, "pooled", pooled(1)).await?;
    take(&lab, "own", sandbox(1)).await?;

    for (name, pod) in [("pooled", pod.name()), ("own", "own-0")] {
        kill(pod, 2).await?;
        let failed = lab.of(SANDBOX).until_is(name, "PodFailed").await?;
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

async fn install_crds_with_fewer_status_fields(lab: &Lab) -> Result<()> {
    // The CRD lacks these fields, as the one in the Go controller's chart does.
    let mut crds = manifests::read(&root().join("crds/sandbox"))?;
    let status = crds[1]
        .pointer_mut("/spec/versions/0/schema/openAPIV3Schema/properties/status/properties")
        .unwrap();
    for pruned in ["updated", "waiting", "conditions"] {
        status.as_object_mut().unwrap().remove(pruned).unwrap();
    }
    let file = lab.cluster.directory().join("crds.yaml");
    std::fs::write(
        &file,
        crds.iter()
            .map(|crd| format!("---\n{crd}\n"))
            .collect::<String>(),
    )?;
    manifests::install_crds(&lab.cluster.client(), &file).await?;
    Ok(())
}

async fn assert_a_reconcile_writes_nothing(
    lab: &Lab,
    controller: &drover_e2e::Process,
) -> Result<()> {
    controller.until_idle_after_reconciles(1.0).await?;
    let at_rest = audit::writes(&lab.cluster, Sandbox, &lab.namespace)?;
    let reconciles = controller.reconciles().await?;
    lab.of(POOL)
        .patch(POOL_NAME, annotations(json!({"touched": "1"})))
        .await?;
    controller
        .until_idle_after_reconciles(reconciles.all + 1.0)
        .await?;
    assert_eq!(
        audit::writes(&lab.cluster, Sandbox, &lab.namespace)?.len(),
        at_rest.len()
    );
    assert_eq!(controller.reconciles().await?.requeued, reconciles.requeued);
    Ok(())
}
