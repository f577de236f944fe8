//! Tests that each example reaches a steady state, after which its controller makes no API writes, and
//! that the sandbox examples are safe for untrusted code.

use anyhow::Result;
use drover_e2e::{
    Binary, Json, Lab, Process, audit, binaries, cases, images,
    kinds::{JOB, POD, SANDBOX},
    manifests, root,
    sandboxes::{allocated_pods, task_counts},
};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{Api, Patch, PatchParams};
use serde_json::{Value, json};

cases! {
    Local: [sandbox_stops_writing, batch_stops_writing, collaset_stops_writing, claimset_stops_writing],
    LocalKubelet: [the_sandbox_examples_pass_restricted_pod_security],
}

async fn the_sandbox_examples_pass_restricted_pod_security(lab: Lab) -> Result<()> {
    let level =
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    let namespaces = Api::<Namespace>::all(lab.cluster.client());
    namespaces
        .patch(
            &lab.namespace,
            &PatchParams::default(),
            &Patch::Merge(level),
        )
        .await?;
    // The test uses the image as it is shipped, under its default name and tag.
    images::load(&lab, binaries::EXECUTOR).await?;
    let _controller = lab.start_inside(Binary::Sandbox, &[]).await?;
    for file in ["sandbox.yaml", "sandbox-pool.yaml"] {
        lab.apply(manifests::read(&root().join("examples").join(file))?)
            .await?;
    }
    let is_settled =
        |it: &Value| it.is("AllReady") || it.to_string().contains("violates PodSecurity");
    let agents = lab
        .of(SANDBOX)
        .until("agents", "has settled", is_settled)
        .await?;
    assert!(agents.is("AllReady"), "{}", agents.at("/status"));
    let done = lab
        .of(SANDBOX)
        .until(
            "evaluation",
            "has three succeeded tasks, and no others",
            |it| task_counts(it) == [0, 3, 0, 0, 0],
        )
        .await?;
    // The third task writes the square of 3.
    let pod = &allocated_pods(&done)[2];
    assert_eq!(lab.exec(pod, "sandbox", "cat /tmp/result").await?, "9");
    let removal = lab
        .exec(pod, "sandbox", "rm -f /opt/drover/executor")
        .await?;
    assert!(removal.contains("Read-only file system"), "{removal}");

    for pod in lab.of(POD).all().await? {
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

async fn sandbox_stops_writing(lab: Lab) -> Result<()> {
    stops_writing(&lab, Binary::Sandbox).await
}

async fn batch_stops_writing(lab: Lab) -> Result<()> {
    stops_writing(&lab, Binary::Batch).await
}

async fn collaset_stops_writing(lab: Lab) -> Result<()> {
    stops_writing(&lab, Binary::CollaSet).await
}

async fn claimset_stops_writing(lab: Lab) -> Result<()> {
    stops_writing(&lab, Binary::ClaimSet).await
}

async fn stops_writing(lab: &Lab, binary: Binary) -> Result<()> {
    let mut controller = lab.start(binary).await?;
    let (kind, name, final_condition) = binary.example();
    lab.apply(manifests::example(binary)?).await?;
    lab.of(kind).until_is(name, final_condition).await?;
    lab.of(JOB)
        .until_all("every Job has ttlSecondsAfterFinished", |all| {
            all.iter()
                .all(|job| job.at("/spec/ttlSecondsAfterFinished").is_number())
        })
        .await?;
    let writes_before = assert_reconciles_write_nothing(lab, binary, &controller).await?;

    // A new process has no state in memory, and reconciles every object again.
    controller.stop().await?;
    let restarted = lab.start(binary).await?;
    assert_eq!(
        assert_reconciles_write_nothing(lab, binary, &restarted).await?,
        writes_before
    );
    Ok(())
}

/// Triggers reconciles of the example's object, and returns the controller's writes so far.
pub async fn assert_reconciles_write_nothing(
    lab: &Lab,
    binary: Binary,
    controller: &Process,
) -> Result<Vec<String>> {
    let (kind, name, _) = binary.example();
    controller.until_idle_after_reconciles(1.0).await?;
    let writes_before = audit::writes(&lab.cluster, binary, &lab.namespace)?;
    assert!(
        writes_before.iter().any(|write| write.contains("/status")),
        "expected a status write in the audit log: {writes_before:?}"
    );
    let requeued = controller.reconciles().await?.requeued;
    for _ in 0..3 {
        let reconciles = controller.reconciles().await?.all;
        let touch =
            json!({"metadata": {"annotations": {"touched": jiff::Timestamp::now().to_string()}}});
        lab.of(kind).patch(name, touch).await?;
        controller
            .until_idle_after_reconciles(reconciles + 1.0)
            .await?;
    }
    assert_eq!(
        audit::writes(&lab.cluster, binary, &lab.namespace)?,
        writes_before
    );
    assert_eq!(
        controller.reconciles().await?.requeued,
        requeued,
        "expected no reconcile to requeue"
    );
    Ok(writes_before)
}
