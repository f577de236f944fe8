//! Tests of the number of requests that a large batch costs.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`.

use anyhow::Result;
use drover_e2e::{
    Binary::Batch, Json, TestEnv, audit, cases, fixtures::*, kinds::*, manifests, poll,
};
use jiff::Timestamp;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    OwnControlPlane: [five_hundred_jobs_cost_three_writes_each_and_do_not_delay_another_batch],
}

const JOBS: usize = 500;

async fn five_hundred_jobs_cost_three_writes_each_and_do_not_delay_another_batch(
    env: TestEnv,
) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    // With one worker, another batch gets a turn only because a reconcile makes a limited number of
    // writes.
    let controller = env
        .start_with(Batch, &["--max-concurrent-reconciles=1"])
        .await?;
    let batches = env.api(BATCH);
    env.api(RADIX_DEPLOYMENT)
        .create("d", radix_deployment("exit 0"))
        .await?;
    batches
        .create("small", batch(json!([job("x", IDLE_SCRIPT)])))
        .await?;
    batches
        .until("small", "runs", |small| phases(small) == ["Running"])
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;

    // The controller is suspended during both edits, so its watch delivers the large batch and then
    // the small batch's `stop: true`, however slowly the test runs.
    controller.signal(Signal::STOP)?;
    batches
        .create(
            "b",
            batch_from_deployment(
                (0..JOBS)
                    .map(|n| json!({"name": format!("j{n}")}))
                    .collect(),
            ),
        )
        .await?;
    batches
        .patch(
            "small",
            spec(json!({"jobs": [{"name": "x", "stop": true}]})),
        )
        .await?;
    controller.signal(Signal::CONT)?;
    // The test polls the audit log, because a watch of 500 Jobs would cost more CPU than the
    // controller does. Each tenth of the Jobs has its own timeout, so a busy machine fails the test
    // only if progress stops.
    for count in (1..=10).map(|tenths| JOBS * tenths / 10) {
        let is_reached = || async {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            let writes = audit::writes(&env.cluster, Batch, &env.namespace)?;
            Ok((writes
                .iter()
                .filter(|write| write.starts_with("patch jobs b-"))
                .count()
                >= count)
                .then_some(()))
        };
        poll(&format!("{count} Jobs to get a TTL"), is_reached).await?;
    }
    let has_succeeded_pod = |entry: &Value| entry.text("/podStatuses/0/phase") == "Succeeded";
    batches
        .until("b", "is complete", |b| {
            b.is("Complete") && b.list("/status/jobStatuses").iter().all(has_succeeded_pod)
        })
        .await?;
    let has_removed_finalizers = || async {
        let writes = audit::writes(&env.cluster, Batch, &env.namespace)?;
        let finalizer_removals = writes
            .iter()
            .filter(|write| write.starts_with("patch pods b-"));
        Ok((finalizer_removals.count() >= JOBS).then_some(()))
    };
    poll("each pod to lose its finalizer", has_removed_finalizers).await?;
    controller.until_idle_after_reconciles(1.0).await?;

    assert_request_counts(&env)
}

fn assert_request_counts(env: &TestEnv) -> Result<()> {
    let requests = audit::requests(&env.cluster, Batch, &env.namespace)?;
    let times = |start: &str| -> Vec<Timestamp> {
        requests
            .iter()
            .filter(|(_, line)| line.starts_with(start))
            .map(|(at, _)| at.parse().unwrap())
            .collect()
    };
    let (creates, job_deletions, status_writes) = (
        times("create jobs b-"),
        times("delete jobs small-x 200"),
        times("patch radixbatches/status b "),
    );
    assert_eq!((creates.len(), times("patch jobs b-").len()), (JOBS, JOBS));
    let finalizer_removals = requests
        .iter()
        .filter(|(_, line)| line.starts_with("patch pods b-") && line.ends_with(" 200"));
    assert_eq!(finalizer_removals.count(), JOBS);
    assert!(
        times("get ").len() + times("list ").len() < 20,
        "{:?}",
        requests
            .iter()
            .filter(|(_, line)| line.starts_with("get "))
            .collect::<Vec<_>>()
    );
    assert!(
        creates.iter().any(|at| *at > job_deletions[0]),
        "expected the Job small-x to be deleted before the large batch's last Job was created"
    );
    // A change of the batch's own phase is not debounced, and the phase changes twice.
    let undebounced = status_writes
        .windows(2)
        .filter(|pair| pair[1].duration_since(pair[0]).as_millis() < 250)
        .count();
    assert!(undebounced <= 2, "{status_writes:?}");
    Ok(())
}
