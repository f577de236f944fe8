//! Tests that a write which keeps hanging or failing delays only the work that depends on it.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A Pool keeps
//! idle pods ready, and grants (allocates) them to sandboxes. A snapshot of a sandbox is taken by a
//! Job. A batch is a RadixBatch, which runs a list of Jobs.

use anyhow::Result;
use drover_e2e::{
    Binary, Json, TestEnv,
    admission::Webhook,
    audit, cases,
    fixtures::*,
    kinds::*,
    manifests, poll,
    sandboxes::{POOL_NAME, allocated_pods, pool, pooled_sandbox},
};
use serde_json::{Value, json};

use crate::snapshot_freeze::set_quota;

cases! {
    OwnControlPlane: [
        a_hanging_webhook_delays_no_sandbox_in_another_namespace,
        a_hanging_job_create_delays_no_other_snapshot,
        a_pool_reuses_its_pods_while_the_pod_webhook_is_down,
    ],
    Local: [events_do_not_shorten_the_backoff_of_creates_that_a_quota_refuses],
}

/// Installs the CRDs, and creates a second namespace.
async fn second_namespace(env: &TestEnv) -> Result<TestEnv> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    TestEnv::create(env.cluster.clone(), env.binaries.clone()).await
}

async fn a_hanging_webhook_delays_no_sandbox_in_another_namespace(env: TestEnv) -> Result<()> {
    const WORKERS: usize = 8;
    let other = second_namespace(&env).await?;
    let workers = format!("--max-concurrent-reconciles={WORKERS}");
    let _controller = env.spawn(Binary::Sandbox, &[&workers])?.ready().await?;
    let webhook = Webhook::hanging(&env, POD, usize::MAX).await?;

    // These sandboxes are enqueued first, and there are enough of them to occupy every worker.
    for number in 0..WORKERS + 4 {
        env.api(SANDBOX)
            .create(&format!("s{number}"), sandbox(1))
            .await?;
    }
    webhook.until_called().await?;
    other.api(SANDBOX).create("s", sandbox(1)).await?;
    other.api(SANDBOX).until_is("s", "AllReady").await?;
    assert_eq!(
        webhook.abandoned(),
        0,
        "expected the sandbox to be ready before a create in another namespace timed out"
    );
    Ok(())
}

async fn a_hanging_job_create_delays_no_other_snapshot(env: TestEnv) -> Result<()> {
    let other = second_namespace(&env).await?;
    // The Jobs of all snapshots are in one namespace, as they are by default.
    let flags = [
        "--snapshot-registry=saved.test",
        "--commit-job-namespace",
        &env.namespace,
    ];
    let _controller = env.spawn(Binary::Sandbox, &flags)?.ready().await?;
    for tenant in [&env, &other] {
        tenant.api(SANDBOX).create("s", sandbox(1)).await?;
        tenant.api(SANDBOX).until_is("s", "AllReady").await?;
    }
    let webhook = Webhook::hanging(&env, JOB, 1).await?;

    let snapshot = spec(json!({"sandboxName": "s"}));
    env.api(SNAPSHOT).create("n", snapshot.clone()).await?;
    webhook.until_called().await?;
    other.api(SNAPSHOT).create("n", snapshot).await?;
    let names_the_other_namespace = |job: &Value| job.to_string().contains(&other.namespace);
    env.api(JOB)
        .until_any("the second snapshot has a Job", names_the_other_namespace)
        .await?;
    assert_eq!(
        webhook.abandoned(),
        0,
        "expected the second snapshot to get its Job before the first one's create timed out"
    );
    Ok(())
}

async fn a_pool_reuses_its_pods_while_the_pod_webhook_is_down(env: TestEnv) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let _controller = env.start(Binary::Sandbox).await?;
    let (pools, sandboxes) = (env.api(POOL), env.api(SANDBOX));
    pools.create(POOL_NAME, pool(2, 9, "Noop")).await?;
    pools
        .until(POOL_NAME, "has two idle pods", |pool| {
            pool.at("/status/available") == 2
        })
        .await?;
    let pods = env.api(POD).all().await?;

    // From here on the pool always needs more pods than it has, and cannot create them.
    let webhook = Webhook::failing(&env, POD).await?;
    let capacity = json!({"capacitySpec": {"bufferMin": 4, "bufferMax": 4}});
    pools.patch(POOL_NAME, spec(capacity)).await?;
    webhook.until_called().await?;

    // There are more sandboxes than pods, so the later sandboxes need a recycled pod.
    for name in ["a", "b", "c", "d"] {
        sandboxes.create(name, pooled_sandbox(1)).await?;
        let allocated = allocated_pods(&sandboxes.until_is(name, "AllReady").await?);
        assert!(names(&pods).contains(&&*allocated[0]), "{allocated:?}");
        sandboxes.delete(name).await?;
        sandboxes.until_gone(name).await?;
    }
    assert_eq!(names(&env.api(POD).all().await?), names(&pods));
    Ok(())
}

async fn events_do_not_shorten_the_backoff_of_creates_that_a_quota_refuses(
    env: TestEnv,
) -> Result<()> {
    const REFUSED_JOBS: usize = 8;
    // A backoff that doubles from 50 ms to 60 s needs more than five minutes for this many
    // attempts.
    const MAX_ATTEMPTS: usize = 16;
    const WARNING_BUDGET: usize = 25;
    set_quota(&env, json!({"count/jobs.batch": 1})).await?;
    let controller = env.start(Binary::Batch).await?;
    let jobs = (0..=REFUSED_JOBS).map(|number| job(&format!("j{number}"), IDLE_SCRIPT));
    env.api(BATCH).create("b", batch(jobs.collect())).await?;
    let pod = env
        .api(POD)
        .until_any("one job runs", |pod| pod.is("Ready"))
        .await?;
    let count = |start: &str, code: &str| {
        let writes = audit::writes(&env.cluster, Binary::Batch, &env.namespace)?;
        let matching = writes
            .iter()
            .filter(|write| write.starts_with(start) && write.ends_with(code));
        anyhow::Ok(matching.count())
    };
    poll("a refused create", || async {
        Ok((count("create jobs", " 403")? > 0).then_some(()))
    })
    .await?;

    // Each edit enqueues the batch, and none changes its spec.
    for edit in 0..50 {
        for (kind, name) in [(POD, pod.name()), (BATCH, "b")] {
            let annotations = json!({"metadata": {"annotations": {"edit": edit.to_string()}}});
            env.api(kind).patch(name, annotations).await?;
            controller.until_idle_after_reconciles(1.0).await?;
        }
    }

    let refused = count("create jobs", " 403")?;
    let events = env.api(EVENT).all().await?;
    let warnings = events
        .iter()
        .filter(|event| {
            event["type"] == "Warning" && event.text("/involvedObject/kind") == BATCH.name
        })
        .count();
    assert!(
        refused <= REFUSED_JOBS * MAX_ATTEMPTS && (1..=WARNING_BUDGET).contains(&warnings),
        "{refused} refused creates and {warnings} Warning events for 100 edits"
    );
    Ok(())
}
