//! Tests of [`StatusWriter`] against a real API server. No controller runs here, and any kind with
//! a status would do in place of BatchSandbox.

use anyhow::Result;
use drover_api::sandbox::{BatchSandbox, BatchSandboxStatus, SandboxPhase};
use drover_core::{
    conditions::{Cause, Editor},
    status::{Error, StatusWriter},
};
use drover_e2e::{Json, TestEnv, cases, fixtures::sandbox, kinds::SANDBOX};
use kube::Api;
use serde_json::json;

cases! {
    Namespace: [
        a_write_is_retried_after_a_conflict_and_keeps_the_other_writers_fields,
        concurrent_writers_lose_nothing,
        an_unchanged_status_is_not_written,
        every_optional_field_can_be_cleared,
        a_recreated_object_does_not_get_the_status_of_the_deleted_one,
    ],
}

async fn create_sandbox(env: &TestEnv) -> Result<(Api<BatchSandbox>, BatchSandbox)> {
    env.api(SANDBOX).create("s", sandbox(0)).await?;
    let api = Api::namespaced(env.cluster.client(), &env.namespace);
    let object = api.get("s").await?;
    Ok((api, object))
}

fn one_more_ready(sandbox: &BatchSandbox) -> Option<BatchSandboxStatus> {
    let status = sandbox.status.clone()?;
    Some(BatchSandboxStatus {
        ready: status.ready + 1,
        ..status
    })
}

async fn a_write_is_retried_after_a_conflict_and_keeps_the_other_writers_fields(
    env: TestEnv,
) -> Result<()> {
    let (api, stale) = create_sandbox(&env).await?;
    env.api(SANDBOX)
        .patch_subresource(
            "s",
            "status",
            json!({"status": {"ready": 10, "allocated": 7}}),
        )
        .await?;

    let mut seen = Vec::new();
    let edit =
        |sandbox: &BatchSandbox| one_more_ready(sandbox).inspect(|status| seen.push(status.ready));
    let stored = StatusWriter::default().update(&api, &stale, edit).await?;
    assert_eq!(seen, [1, 11], "expected a second edit, of a fresh read");
    let live = env.api(SANDBOX).get("s").await?;
    assert_eq!(
        [live.at("/status/ready"), live.at("/status/allocated")],
        [11, 7]
    );
    assert_eq!(
        stored.object.metadata.resource_version.as_deref(),
        Some(live.text("/metadata/resourceVersion"))
    );
    Ok(())
}

async fn concurrent_writers_lose_nothing(env: TestEnv) -> Result<()> {
    let ((api, stale), writer) = (create_sandbox(&env).await?, StatusWriter::default());
    // Of the writers that conflict, one always succeeds, so each of the four finishes within its
    // five attempts.
    futures::future::try_join_all((0..4).map(|_| writer.update(&api, &stale, one_more_ready)))
        .await?;
    assert_eq!(env.api(SANDBOX).get("s").await?.at("/status/ready"), 4);
    Ok(())
}

async fn an_unchanged_status_is_not_written(env: TestEnv) -> Result<()> {
    let (api, object) = create_sandbox(&env).await?;
    // Any request would fail after this deletion.
    env.api(SANDBOX).delete("s").await?;
    assert!(
        !StatusWriter::default()
            .update(&api, &object, |sandbox| sandbox.status.clone())
            .await?
            .written
    );
    Ok(())
}

async fn every_optional_field_can_be_cleared(env: TestEnv) -> Result<()> {
    let ((api, object), writer) = (create_sandbox(&env).await?, StatusWriter::default());
    let mut full = BatchSandboxStatus {
        observed_generation: Some(1),
        pause_observed_generation: Some(1),
        phase: Some(SandboxPhase::Failed),
        ..Default::default()
    };
    Editor::sparse(&mut full.conditions, Some(1), jiff::Timestamp::now()).set(
        "PodFailed",
        true,
        &Cause::new("Why", ""),
    );
    let filled = writer
        .update(&api, &object, |_| Some(full.clone()))
        .await?
        .object;
    assert_eq!(filled.status, Some(full));
    writer
        .update(&api, &filled, |_| Some(BatchSandboxStatus::default()))
        .await?;
    assert_eq!(
        env.api(SANDBOX).get("s").await?["status"],
        json!(BatchSandboxStatus::default())
    );
    Ok(())
}

async fn a_recreated_object_does_not_get_the_status_of_the_deleted_one(env: TestEnv) -> Result<()> {
    let ((api, deleted), writer) = (create_sandbox(&env).await?, StatusWriter::default());
    env.api(SANDBOX).delete("s").await?;
    assert!(matches!(
        writer.update(&api, &deleted, one_more_ready).await,
        Err(Error::Gone)
    ));
    create_sandbox(&env).await?;
    assert!(matches!(
        writer.update(&api, &deleted, one_more_ready).await,
        Err(Error::Gone)
    ));
    assert_eq!(env.api(SANDBOX).get("s").await?.at("/status/ready"), 0);
    Ok(())
}
