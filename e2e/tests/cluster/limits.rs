//! Tests that an object beyond a limit is refused, and costs almost no memory or requests.
//!
//! The four controllers serve BatchSandboxes (sandboxes), RadixBatches (batches), CollaSets and
//! CNClaimSets (claim sets).

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{Binary, Json, TestEnv, audit, cases, fixtures::*, kinds::*};
use serde_json::json;

cases! {
    Local: [the_largest_replica_count_costs_neither_memory_nor_writes],
    Namespace: [a_huge_template_and_too_many_jobs_are_refused],
}

async fn the_largest_replica_count_costs_neither_memory_nor_writes(env: TestEnv) -> Result<()> {
    const RESIDENT: &str = "process_resident_memory_bytes";
    let max_replicas = usize::try_from(i32::MAX)?;
    for (binary, kind, object) in [
        (Binary::Sandbox, SANDBOX, sandbox(max_replicas)),
        (
            Binary::CollaSet,
            COLLASET,
            collaset(
                max_replicas,
                json!([container("c", images::NEW, IDLE_SCRIPT)]),
            ),
        ),
        (Binary::ClaimSet, CLAIM_SET, claim_set(max_replicas)),
    ] {
        let controller = env.start(binary).await?;
        let before = controller.metric(RESIDENT).await?;
        env.api(kind).create("huge", object).await?;
        let refused = env.api(kind).until_is("huge", "Stalled").await?;
        assert!(
            refused
                .condition("Stalled")
                .text("/message")
                .starts_with("spec.replicas is 2147483647, and the limit is ")
        );
        controller.until_idle_after_reconciles(1.0).await?;

        // The writes are the status, the event, and a claim set's finalizer.
        let writes = audit::writes(&env.cluster, binary, &env.namespace)?;
        assert!(writes.len() <= 3, "{writes:?}");
        assert!(controller.metric(RESIDENT).await? < before + f64::from(16 << 20));
    }
    Ok(())
}

async fn a_huge_template_and_too_many_jobs_are_refused(env: TestEnv) -> Result<()> {
    let _controller = env.start(Binary::Batch).await?;
    let jobs = |count| {
        (0..count)
            .map(|number| json!({"name": format!("j{number}")}))
            .collect()
    };
    assert!(
        env.api(BATCH)
            .create("many", batch(jobs(501)))
            .await
            .unwrap_err()
            .to_string()
            .contains("at most 500")
    );

    let mut huge = batch(jobs(500));
    huge["spec"]["template"]["metadata"] = json!({"annotations": {"padding": "x".repeat(300_000)}});
    env.api(BATCH).create("huge", huge).await?;
    assert_eq!(
        env.api(BATCH)
            .until_is("huge", "Stalled")
            .await?
            .condition("Stalled")["reason"],
        "LimitExceeded"
    );
    assert_eq!(env.api(JOB).all().await?.len(), 0);
    Ok(())
}
