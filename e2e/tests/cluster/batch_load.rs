//! Tests of the number of requests that a large batch costs.

use anyhow::Result;
use drover_e2e::{Binary::Batch, Json, Lab, audit, cases, fixtures::*, kinds::*, manifests, poll};
use jiff::Timestamp;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    OwnControlPlane: [five_hundred_jobs_cost_three_writes_each_and_hold_up_no_stop],
}

const JOBS: usize = 500;

async fn five_hundred_jobs_cost_three_writes_each_and_hold_up_no_stop(lab: Lab) -> Result<()> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    // With one worker, another batch gets a turn only because a reconcile makes a limited number of
    // writes.
    let controller = lab
        .start_with(Batch, &["--max-concurrent-reconciles=1"])
        .await?;
    let batches = lab.of(BATCH);
    lab.of(RADIX_DEPLOYMENT)
        .create("d", deployment("exit 0"))
        .await?;
    batches
        .create("small", batch(json!([job("x", IDLE)])))
        .await?;
    batches
        .until("small", "runs", |small| phases(small) == ["Running"])
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;

    // The controller is suspended during both edits, so its watch delivers the large batch and then
    // the stop, however slowly the test runs.
    controller.signal(Signal::STOP)?;
    batches
        .create(
            "b",
            referring(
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
    // controller does. Each tenth has its own timeout, so a busy machine fails the test only if
    // progress stops.
    for count in (1..=10).map(|tenths| JOBS * tenths / 10) {
        let is_reached = || async {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            let writes = audit::writes(&lab.cluster, Batch, &lab.namespace)?;
            Ok((writes
                .iter()
                .filter(|write| write.starts_with("patch jobs b-"))
                .count()
                >= count)
                .then_some(()))
        };
        poll(
            &format!("{count} Jobs to be given their expiry"),
            is_reached,
        )
        .await?;
    }
    let has_its_pod = |entry: &Value| entry.text("/podStatuses/0/phase") == "Succeeded";
    batches
        .until("b", "is complete", |b| {
            b.is("Complete") && b.list("/status/jobStatuses").iter().all(has_its_pod)
        })
        .await?;
    let is_released = || async {
        let writes = audit::writes(&lab.cluster, Batch, &lab.namespace)?;
        let releases = writes
            .iter()
            .filter(|write| write.starts_with("patch pods b-"));
        Ok((releases.count() >= JOBS).then_some(()))
    };
    poll("each pod to lose its finalizer", is_released).await?;
    controller.until_idle_after_reconciles(1.0).await?;

    assert_request_counts(&lab)
}

fn assert_request_counts(lab: &Lab) -> Result<()> {
    let requests = audit::requests(&lab.cluster, Batch, &lab.namespace)?;
    let times = |start: &str| -> Vec<Timestamp> {
        requests
            .iter()
            .filter(|(_, line)| line.starts_with(start))
            .map(|(at, _)| at.parse().unwrap())
            .collect()
    };
    let (creates, stops, statuses) = (
        times("create jobs b-"),
        times("delete jobs small-x 200"),
        times("patch radixbatches/status b "),
    );
    assert_eq!((creates.len(), times("patch jobs b-").len()), (JOBS, JOBS));
    let releases = requests
        .iter()
        .filter(|(_, line)| line.starts_with("patch pods b-") && line.ends_with(" 200"));
    assert_eq!(releases.count(), JOBS);
    assert!(
        times("get ").len() + times("list ").len() < 20,
        "{:?}",
        requests
            .iter()
            .filter(|(_, line)| line.starts_with("get "))
            .collect::<Vec<_>>()
    );
    assert!(
        creates.iter().any(|at| *at > stops[0]),
        "the stop waited until every Job was created"
    );
    // A change of the batch's own phase is not debounced, and the phase changes twice.
    let undebounced = statuses
        .windows(2)
        .filter(|pair| pair[1].duration_since(pair[0]).as_millis() < 250)
        .count();
    assert!(undebounced <= 2, "{statuses:?}");
    Ok(())
}
