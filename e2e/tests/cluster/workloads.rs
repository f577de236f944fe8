//! Tests that the benchmark's workloads, at a small size, run to their end at a known cost in
//! requests.
//!
//! `Contender::Floor`, the floor, is a client that stands in for a controller and sends only the
//! writes that a workload cannot do without.

use anyhow::{Context, Result};
use drover_bench::{Contender, WORKLOADS};
use drover_e2e::{TIMEOUT, TestEnv, cases, manifests};

cases! {
    OwnControlPlane: [each_workload_stays_within_its_request_limits],
}

const SIZE: u32 = 10;
/// On a busy machine, the last writes of a warm-up can come late enough to be counted.
const LATE_REQUESTS: u32 = 3;

/// Returns the floor's number of requests, and Drover's limit for each type of request whose number
/// does not depend on timing.
fn expected_requests(workload: &str) -> (u32, Vec<(&'static str, u32)>) {
    match workload {
        "sandbox/one-pooled" => (2, vec![("patch batchsandboxes", 1), ("patch pods", SIZE)]),
        "sandbox/burst-pooled" => (
            2 * SIZE,
            vec![
                ("patch batchsandboxes", SIZE),
                ("patch batchsandboxes/status", SIZE),
                ("patch pods", SIZE),
            ],
        ),
        // A status may be written for each of a pod's creation, scheduling and readiness.
        "sandbox/burst" => (
            3 * SIZE,
            vec![
                ("create pods", SIZE),
                ("patch batchsandboxes", SIZE),
                ("patch batchsandboxes/status", 3 * SIZE),
            ],
        ),
        "sandbox/start-up" => (
            3,
            vec![("list pods", 2), ("patch batchsandboxes/status", 1)],
        ),
        "batch/complete" => (SIZE + 1, vec![("create jobs", SIZE), ("patch jobs", SIZE)]),
        "batch/array" | "batch/array-end" => (
            2 * SIZE + 1,
            vec![
                ("create jobs", SIZE),
                ("delete jobs", SIZE),
                ("patch pods", SIZE),
                ("refused patch pods", 0),
            ],
        ),
        "batch/chunks" => (
            3,
            vec![
                ("create jobs", 1),
                ("delete jobs", 1),
                ("get configmaps", 1),
            ],
        ),
        // One patch of each pod is a dry run, and so is every create of a pod.
        "collaset/rollout" => (
            3 * SIZE + 1,
            vec![
                ("create pods", 5),
                ("patch pods", 3 * SIZE),
                ("patch pods/status", 2 * SIZE),
            ],
        ),
        "collaset/start-up" => (3, vec![("list pods", 1), ("patch pods", 1)]),
        "claimset/bind-and-roll" => (
            10 * SIZE + 1,
            vec![
                ("create cnclaims", 2 * SIZE),
                ("delete cnclaims", SIZE),
                ("patch cnclaims", 3 * SIZE),
                ("patch cnclaims/status", 3 * SIZE),
                ("patch pods", 3 * SIZE),
            ],
        ),
        "claimset/bind" => (
            3 * SIZE,
            vec![
                ("patch cnclaims", 2 * SIZE),
                ("patch cnclaims/status", SIZE),
                ("patch pods", SIZE),
            ],
        ),
        _ => panic!("{workload} has no known cost"),
    }
}

async fn each_workload_stays_within_its_request_limits(first: TestEnv) -> Result<()> {
    manifests::install_all_crds(&first.cluster.client()).await?;
    for workload in WORKLOADS.iter().filter(|it| !it.needs_real_node) {
        let run = async |contender| {
            let env = TestEnv::create(first.cluster.clone(), first.binaries.clone()).await?;
            let sample = workload
                .run(env.clone(), &contender, SIZE as usize, TIMEOUT * 2)
                .await?;
            env.remove().await?;
            sample.with_context(|| format!("{} did not end", workload.name))
        };
        let (floor_requests, limits) = expected_requests(workload.name);
        assert_eq!(
            run(Contender::Floor(4)).await?.request_count(),
            floor_requests,
            "{}",
            workload.name
        );
        if let Some(built_in) = workload.built_in() {
            run(built_in).await?;
        }
        let ours = run(Contender::Drover).await?;
        assert!(
            ours.request_count() >= floor_requests,
            "{}: {ours:?}",
            workload.name
        );
        for (request, limit) in limits {
            let sent = ours.requests.get(request).copied().unwrap_or(0);
            assert!(sent <= limit + LATE_REQUESTS, "{}: {ours:?}", workload.name);
        }
    }
    Ok(())
}
