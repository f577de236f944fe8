//! Tests that status updates are debounced on the original projects' CRDs, which prune some of the
//! status fields that Drover writes.
//!
//! The original projects are OpenSandbox, Radix, KusionStack and MatrixOne, whose APIs Drover's
//! controllers serve.

use std::time::Instant;

use anyhow::Result;
use drover_cluster::images::NEW;
use drover_e2e::{
    Binary, Json, TestEnv, audit, cases, collasets, fixtures::*, kinds::*, manifests, poll,
};
use serde_json::{Value, json};

use crate::upstream::upstream;

cases! {
    OwnControlPlane: [changes_of_a_count_are_debounced_on_the_original_crds],
}

const PODS: usize = 40;
const READINESS_GATE: &str = "example.com/started";
const DEBOUNCE_MILLIS: u128 = 250;
/// A change of the phase or of a condition's status is not debounced, and each object has a few.
const IMMEDIATE_UPDATES: usize = 5;

async fn changes_of_a_count_are_debounced_on_the_original_crds(env: TestEnv) -> Result<()> {
    let gated = |mut object: Value| {
        object["spec"]["template"]["spec"]["readinessGates"] =
            json!([{"conditionType": READINESS_GATE}]);
        object
    };
    let mut report = Vec::new();
    for (binary, kind, object, ready) in [
        (
            Binary::Sandbox,
            SANDBOX,
            gated(sandbox(PODS)),
            "/status/ready",
        ),
        (
            Binary::CollaSet,
            COLLASET,
            gated(collaset(PODS, collasets::idle_containers(NEW))),
            "/status/readyReplicas",
        ),
        (
            Binary::ClaimSet,
            CLAIM_SET,
            claim_set(PODS),
            "/status/readyReplicas",
        ),
    ] {
        manifests::install_crds(
            &env.cluster.client(),
            &upstream(binary.short_name()).join("crds"),
        )
        .await?;
        let env = TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?;
        let controller = env.start(binary).await?;
        env.api(kind).create("x", object).await?;
        if kind == CLAIM_SET {
            for number in 0..PODS {
                let mut pod = idle_pool_pod();
                pod["spec"]["readinessGates"] = json!([{"conditionType": READINESS_GATE}]);
                env.api(POD).create(&format!("p{number}"), pod).await?;
            }
        }
        let all_run = |all: &[Value]| {
            all.len() == PODS && all.iter().all(|pod| pod.text("/status/phase") == "Running")
        };
        let pods = env.api(POD).until_all("all are Running", all_run).await?;
        controller.until_idle_after_reconciles(1.0).await?;
        let status_updates = || {
            let start = format!("patch {}/status x 200", kind.plural);
            let writes = audit::writes(&env.cluster, binary, &env.namespace)?;
            anyhow::Ok(writes.iter().filter(|write| **write == start).count())
        };

        let start = Instant::now();
        let before = status_updates()?;
        for pod in &pods {
            open_gate(&env, pod.name()).await?;
            controller.until_idle_after_reconciles(1.0).await?;
        }
        env.api(kind)
            .until("x", "counts all pods", |object| object.at(ready) == PODS)
            .await?;
        let updates = status_updates()? - before;
        // A slow machine can only raise the number of updates that are allowed.
        let allowed =
            usize::try_from(start.elapsed().as_millis() / DEBOUNCE_MILLIS)? + IMMEDIATE_UPDATES;
        eprintln!(
            "{}: {updates} status updates, of {allowed} that are allowed",
            kind.name
        );
        report.push((kind.name, updates, allowed));
    }
    assert!(
        report
            .iter()
            .all(|(_, updates, allowed)| updates <= allowed),
        "the status updates, and how many are allowed: {report:?}"
    );
    Ok(())
}

/// Sets the condition of a pod's readiness gate, and waits until the pod is ready.
async fn open_gate(env: &TestEnv, name: &str) -> Result<()> {
    let pods = env.api(POD);
    poll("the pod to be ready", || async {
        let pod = pods.get(name).await?;
        if pod.condition(READINESS_GATE).is_null() {
            let mut conditions = pod.list("/status/conditions").to_vec();
            conditions.push(json!({"type": READINESS_GATE, "status": "True"}));
            let metadata = json!({"resourceVersion": pod.at("/metadata/resourceVersion")});
            let patch = json!({"metadata": metadata, "status": {"conditions": conditions}});
            // After a conflict, the next attempt reads the pod again.
            let _ = pods.patch_subresource(name, "status", patch).await;
        }
        Ok(pod.is("Ready").then_some(()))
    })
    .await
}
