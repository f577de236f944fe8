//! Each example settles, and then costs the API server no write. Those of sandboxes are fit for untrusted code.

use anyhow::Result;
use drover_e2e::{
    Binary, Json, Lab, Process, audit, binaries, cases, images,
    kinds::{JOB, POD, SANDBOX},
    manifests, root,
    sandboxes::{held, task_counts},
};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{Api, Patch, PatchParams};
use serde_json::{Value, json};

cases! {
    Local: [sandbox_falls_quiet, batch_falls_quiet, collaset_falls_quiet, claimset_falls_quiet],
    LocalKubelet: [the_sandbox_examples_run_at_the_restricted_level],
}

async fn the_sandbox_examples_run_at_the_restricted_level(lab: Lab) -> Result<()> {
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
    // The image as it is shipped, under the name and the tag that it gets by default.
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
        .until("evaluation", "is done", |it| {
            task_counts(it) == [0, 3, 0, 0, 0]
        })
        .await?;
    let pod = &held(&done)[2];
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

async fn sandbox_falls_quiet(lab: Lab) -> Result<()> {
    falls_quiet(&lab, Binary::Sandbox).await
}

async fn batch_falls_quiet(lab: Lab) -> Result<()> {
    falls_quiet(&lab, Binary::Batch).await
}

async fn collaset_falls_quiet(lab: Lab) -> Result<()> {
    falls_quiet(&lab, Binary::CollaSet).await
}

async fn claimset_falls_quiet(lab: Lab) -> Result<()> {
    falls_quiet(&lab, Binary::ClaimSet).await
}

async fn falls_quiet(lab: &Lab, binary: Binary) -> Result<()> {
    let mut controller = lab.start(binary).await?;
    let (kind, name, done) = binary.example();
    lab.apply(manifests::example(binary)?).await?;
    lab.of(kind).until_is(name, done).await?;
    lab.of(JOB)
        .until_all("all may expire", |all| {
            all.iter()
                .all(|job| job.at("/spec/ttlSecondsAfterFinished").is_number())
        })
        .await?;
    let settled = assert_passes_write_nothing(lab, binary, &controller).await?;

    // A new process remembers nothing, and looks at every object afresh.
    controller.stop().await?;
    let restarted = lab.start(binary).await?;
    assert_eq!(
        assert_passes_write_nothing(lab, binary, &restarted).await?,
        settled
    );
    Ok(())
}

/// Provokes passes over the example's object, and returns the controller's writes so far.
pub async fn assert_passes_write_nothing(
    lab: &Lab,
    binary: Binary,
    controller: &Process,
) -> Result<Vec<String>> {
    let (kind, name, _) = binary.example();
    controller.until_idle(1.0).await?;
    let settled = audit::writes(&lab.cluster, binary, &lab.namespace)?;
    assert!(
        settled.iter().any(|write| write.contains("/status")),
        "the audit log shows its work: {settled:?}"
    );
    let unsettled = controller.passes().await?.unsettled;
    for _ in 0..3 {
        let passes = controller.passes().await?.all;
        let poke =
            json!({"metadata": {"annotations": {"poked": jiff::Timestamp::now().to_string()}}});
        lab.of(kind).patch(name, poke).await?;
        controller.until_idle(passes + 1.0).await?;
    }
    assert_eq!(
        audit::writes(&lab.cluster, binary, &lab.namespace)?,
        settled
    );
    assert_eq!(
        controller.passes().await?.unsettled,
        unsettled,
        "no pass has put off a write, or set itself a timer"
    );
    Ok(settled)
}
