//! Each example settles, and then costs the API server no write.

use anyhow::Result;
use drover_e2e::{Binary, Json, Lab, Process, audit, cases, kinds::JOB, manifests};
use serde_json::json;

cases! {
    Local: [sandbox_falls_quiet, batch_falls_quiet, collaset_falls_quiet, claimset_falls_quiet],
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
            all.iter().all(|job| job.at("/spec/ttlSecondsAfterFinished").is_number())
        })
        .await?;
    let settled = assert_passes_write_nothing(lab, binary, &controller).await?;

    // A new process remembers nothing, and looks at every object afresh.
    controller.stop().await?;
    let restarted = lab.start(binary).await?;
    assert_eq!(assert_passes_write_nothing(lab, binary, &restarted).await?, settled);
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
        let poke = json!({"metadata": {"annotations": {"poked": jiff::Timestamp::now().to_string()}}});
        lab.of(kind).patch(name, poke).await?;
        controller.until_idle(passes + 1.0).await?;
    }
    assert_eq!(audit::writes(&lab.cluster, binary, &lab.namespace)?, settled);
    assert_eq!(
        controller.passes().await?.unsettled,
        unsettled,
        "no pass has put off a write, or set itself a timer"
    );
    Ok(settled)
}
