//! Measures the cost of idle controllers, and whether that cost grows under churn, which is the
//! repeated creation and deletion of objects.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use drover_cluster::Provider;
use drover_e2e::{Binary, Json, Process, TestEnv, audit, manifests};
use futures::future::try_join_all;

use crate::schedule::new_env;

const IDLE_LIMIT_MIB: f64 = 15.0;
const IDLE_PERIOD: Duration = Duration::from_secs(30);
/// The allowed memory growth from the end of the first third of the churn to its end.
const GROWTH_LIMIT_MIB: f64 = 0.5;

/// Starts all four controllers, each for its own namespace.
async fn start_all(binaries: &Path) -> Result<Vec<(Binary, TestEnv, Process)>> {
    let (first, mut all) = (new_env(&Provider::Simulated, binaries).await?, Vec::new());
    for binary in Binary::ALL {
        let env = TestEnv::create(first.cluster.clone(), first.binaries.clone()).await?;
        let drain: &[&str] = if binary == Binary::ClaimSet {
            &["--drain-min-delay=0s"]
        } else {
            &[]
        };
        let controller = env
            .start_with(binary, &[&["--leader-elect"], drain].concat())
            .await?;
        all.push((binary, env, controller));
    }
    Ok(all)
}

/// Measures each controller's memory and requests once its example from `examples/` has converged.
pub(crate) async fn idle(binaries: &Path) -> Result<()> {
    let measure = async |(binary, env, controller): &(Binary, TestEnv, Process)| {
        let (kind, name, ready_condition) = binary.example();
        env.apply(manifests::example(*binary)?).await?;
        env.api(kind).until_is(name, ready_condition).await?;
        let requests = async || {
            tokio::time::sleep(IDLE_PERIOD).await;
            let all = audit::requests(&env.cluster, *binary, &env.namespace)?;
            let is_counted = |line: &str| !line.starts_with("watch ") && !line.contains(" leases ");
            anyhow::Ok(all.iter().filter(|(_, line)| is_counted(line)).count())
        };
        let (before, after) = (requests().await?, requests().await?);
        let resident =
            controller.metric("process_resident_memory_bytes").await? / f64::from(1 << 20);
        println!(
            "{:<24} {resident:5.1} MiB resident, {} requests in {IDLE_PERIOD:?}",
            binary.name(),
            after - before
        );
        anyhow::Ok(resident < IDLE_LIMIT_MIB && after == before)
    };
    let passed = try_join_all(start_all(binaries).await?.iter().map(measure)).await?;
    ensure!(
        !passed.contains(&false),
        "a controller at rest makes requests, or takes {IDLE_LIMIT_MIB} MiB"
    );
    Ok(())
}

/// Repeatedly creates and deletes each controller's example from `examples/`, under a new name each
/// time.
pub(crate) async fn churn(binaries: &Path, duration: Duration) -> Result<()> {
    let measure = async |(binary, env, controller): &(Binary, TestEnv, Process)| {
        let (start, mut rounds, mut checkpoints) = (Instant::now(), 0, Vec::new());
        let (kind, _, ready_condition) = binary.example();
        let (main, others): (Vec<_>, _) = manifests::example(*binary)?
            .into_iter()
            .partition(|object| object["kind"] == kind.name);
        env.apply(others).await?;
        for third in 1..=3 {
            while start.elapsed() < duration * third / 3 {
                rounds += 1;
                for object in &main {
                    let name = format!("{}-{rounds}", object.name());
                    env.api(kind).create(&name, object.clone()).await?;
                    env.api(kind).until_is(&name, ready_condition).await?;
                    env.api(kind).delete(&name).await?;
                    env.api(kind).until_gone(&name).await?;
                }
            }
            // Only anonymous memory is measured. The kernel may drop resident pages of code, which
            // would hide a leak.
            checkpoints.push((controller.anonymous_mib()?, controller.series().await?));
        }
        let shown: Vec<_> = checkpoints
            .iter()
            .map(|(mib, series)| format!("{mib:.2} MiB anonymous, {series} series"))
            .collect();
        println!(
            "{:<24} {rounds:5} rounds: {}",
            binary.name(),
            shown.join("; ")
        );
        // A few new series are allowed, because a metric series appears for each kind of response
        // that a controller gets for the first time.
        anyhow::Ok(
            checkpoints[2].0 <= checkpoints[0].0 + GROWTH_LIMIT_MIB
                && checkpoints[2].1 <= checkpoints[0].1 + 3,
        )
    };
    let flat = try_join_all(start_all(binaries).await?.iter().map(measure)).await?;
    ensure!(
        !flat.contains(&false),
        "a controller's memory or series grew"
    );
    Ok(())
}
