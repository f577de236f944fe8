//! Tests that each example reaches a steady state, after which its controller makes no API writes,
//! and that the sandbox examples are safe for untrusted code.
//!
//! The four controllers serve BatchSandboxes (sandboxes), RadixBatches (batches), CollaSets and
//! CNClaimSets (claim sets). A task is a command that a sandbox runs in each of its pods.

use std::collections::BTreeSet;

use anyhow::Result;
use drover_e2e::{
    Binary, Json, Process, TestEnv, audit, binaries, cases, images,
    kinds::{JOB, POD, SANDBOX},
    manifests, root,
    sandboxes::{ALLOC_STATUS_ANNOTATION, allocated_pods, pods_in_annotation},
};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{Api, Patch, PatchParams};
use serde_json::{Value, json};

use crate::{
    plugin::{run_json, run_ok},
    pool::create_ready_sandbox,
};

cases! {
    Local: [
        sandbox_stops_writing,
        batch_stops_writing,
        collaset_stops_writing,
        claimset_stops_writing,
    ],
    LocalKubelet: [the_sandbox_examples_return_every_output_under_restricted_pod_security],
}

async fn the_sandbox_examples_return_every_output_under_restricted_pod_security(
    env: TestEnv,
) -> Result<()> {
    let level =
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    let namespaces = Api::<Namespace>::all(env.cluster.client());
    namespaces
        .patch(
            &env.namespace,
            &PatchParams::default(),
            &Patch::Merge(level),
        )
        .await?;
    // The test uses the image as it is released, under its default name and tag.
    images::load(&env, binaries::EXECUTOR).await?;
    let _controller = env.start_in_cluster_network(Binary::Sandbox, &[]).await?;
    for file in ["sandbox.yaml", "sandbox-pool.yaml"] {
        env.apply(manifests::read(&root().join("examples").join(file))?)
            .await?;
    }
    let is_settled =
        |it: &Value| it.is("AllReady") || it.to_string().contains("violates PodSecurity");
    let agents = env
        .api(SANDBOX)
        .until("agents", "is ready or violates Pod Security", is_settled)
        .await?;
    assert!(agents.is("AllReady"), "{}", agents.at("/status"));
    // The pool has four pods, and each task needs a new one.
    run_ok(&env, "wait bsbx/evaluation").await?;
    let evaluation = env.api(SANDBOX).get("evaluation").await?;
    assert_eq!(allocated_pods(&evaluation), [""; 0]);
    let used = BTreeSet::from_iter(pods_in_annotation(&evaluation, ALLOC_STATUS_ANNOTATION));
    assert_eq!(used.len(), 20);
    let are_gone = |pods: &[Value]| pods.iter().all(|pod| !used.contains(pod.name()));
    env.api(POD)
        .until_all("the used pods are gone", are_gone)
        .await?;
    let results = run_json(&env, "results bsbx/evaluation").await?;
    let outputs = results
        .list("")
        .iter()
        .map(|row| format!("{}{}", row.text("/stdout"), row.text("/result")));
    assert_eq!(
        Vec::from_iter(outputs),
        Vec::from_iter((0..20).map(|n| format!("squaring {n}\n{}\n", n * n)))
    );

    let next = create_ready_sandbox(&env, "next", json!({"spec": {"poolRef": "warm"}})).await?;
    let pod = &next[0];
    let removal = env
        .exec(pod, "sandbox", "rm -f /opt/drover/executor")
        .await?;
    assert!(removal.contains("Read-only file system"), "{removal}");

    for pod in env.api(POD).all().await? {
        for container in pod
            .list("/spec/containers")
            .iter()
            .chain(pod.list("/spec/initContainers"))
        {
            let limits = container.at("/resources/limits");
            assert!(
                ["cpu", "memory", "ephemeral-storage"]
                    .iter()
                    .all(|it| limits[it].is_string()),
                "{container}"
            );
        }
    }
    Ok(())
}

async fn sandbox_stops_writing(env: TestEnv) -> Result<()> {
    assert_stops_writing(&env, Binary::Sandbox).await
}

async fn batch_stops_writing(env: TestEnv) -> Result<()> {
    assert_stops_writing(&env, Binary::Batch).await
}

async fn collaset_stops_writing(env: TestEnv) -> Result<()> {
    assert_stops_writing(&env, Binary::CollaSet).await
}

async fn claimset_stops_writing(env: TestEnv) -> Result<()> {
    assert_stops_writing(&env, Binary::ClaimSet).await
}

async fn assert_stops_writing(env: &TestEnv, binary: Binary) -> Result<()> {
    let mut controller = env.start(binary).await?;
    let (kind, name, final_condition) = binary.example();
    env.apply(manifests::example(binary)?).await?;
    env.api(kind).until_is(name, final_condition).await?;
    env.api(JOB)
        .until_all("every Job has ttlSecondsAfterFinished", |all| {
            all.iter()
                .all(|job| job.at("/spec/ttlSecondsAfterFinished").is_number())
        })
        .await?;
    let writes_before = assert_reconciles_write_nothing(env, binary, &controller).await?;

    // A new process has no state in memory, and reconciles every object again.
    controller.stop().await?;
    let restarted = env.start(binary).await?;
    assert_eq!(
        assert_reconciles_write_nothing(env, binary, &restarted).await?,
        writes_before
    );
    Ok(())
}

/// Triggers reconciles of the example's object, and returns the controller's writes so far.
pub async fn assert_reconciles_write_nothing(
    env: &TestEnv,
    binary: Binary,
    controller: &Process,
) -> Result<Vec<String>> {
    let (kind, name, _) = binary.example();
    controller.until_idle_after_reconciles(1.0).await?;
    let writes_before = audit::writes(&env.cluster, binary, &env.namespace)?;
    assert!(
        writes_before.iter().any(|write| write.contains("/status")),
        "expected a status write in the audit log: {writes_before:?}"
    );
    // A reconcile may requeue until the debounce interval of the last status write has ended.
    let reconcile_three_times = || async {
        let requeued = controller.reconciles().await?.requeued;
        for _ in 0..3 {
            let reconciles = controller.reconciles().await?.all;
            let now = jiff::Timestamp::now().to_string();
            let touch = json!({"metadata": {"annotations": {"touched": now}}});
            env.api(kind).patch(name, touch).await?;
            controller
                .until_idle_after_reconciles(reconciles + 1.0)
                .await?;
        }
        Ok((controller.reconciles().await?.requeued == requeued).then_some(()))
    };
    drover_e2e::poll("reconciles that do not requeue", reconcile_three_times).await?;
    assert_eq!(
        audit::writes(&env.cluster, binary, &env.namespace)?,
        writes_before
    );
    Ok(writes_before)
}
