//! What the controllers cost at rest, and whether that grows under churn.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use drover_e2e::{Binary, Json, Lab, Process, audit, manifests};
use futures::future::try_join_all;

use crate::schedule::new_lab;

const IDLE_LIMIT_MIB: f64 = 15.0;
const REST: Duration = Duration::from_secs(30);
/// How much memory may grow from the first third of the churn to its end.
const GROWTH_LIMIT_MIB: f64 = 0.5;

/// All four, each for a namespace of its own.
async fn start_all(binaries: &Path) -> Result<Vec<(Binary, Lab, Process)>> {
    let (first, mut all) = (new_lab(binaries).await?, Vec::new());
    for binary in Binary::ALL {
        let lab = Lab::create(first.cluster.clone(), first.binaries.clone()).await?;
        let drain: &[&str] = if binary == Binary::ClaimSet {
            &["--drain-min-delay=0s"]
        } else {
            &[]
        };
        let controller = lab
            .start_with(binary, &[&["--leader-elect"], drain].concat())
            .await?;
        all.push((binary, lab, controller));
    }
    Ok(all)
}

/// Each controller's memory and requests once its example has settled.
pub(crate) async fn idle(binaries: &Path) -> Result<()> {
    let measure = async |(binary, lab, controller): &(Binary, Lab, Process)| {
        let (kind, name, settled) = binary.example();
        lab.apply(manifests::example(*binary)?).await?;
        lab.of(kind).until_is(name, settled).await?;
        let requests = async || {
            tokio::time::sleep(REST).await;
            let all = audit::requests(&lab.cluster, *binary, &lab.namespace)?;
            let counts = |line: &str| !line.starts_with("watch ") && !line.contains(" leases ");
            anyhow::Ok(all.iter().filter(|(_, line)| counts(line)).count())
        };
        let (before, after) = (requests().await?, requests().await?);
        let resident =
            controller.metric("process_resident_memory_bytes").await? / f64::from(1 << 20);
        println!(
            "{:<24} {resident:5.1} MiB resident, {} requests in {REST:?}",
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

/// Makes and deletes each example under ever new names.
pub(crate) async fn churn(binaries: &Path, duration: Duration) -> Result<()> {
    let measure = async |(binary, lab, controller): &(Binary, Lab, Process)| {
        let (start, mut rounds, mut marks) = (Instant::now(), 0, Vec::new());
        let (kind, _, settled) = binary.example();
        let (main, others): (Vec<_>, _) = manifests::example(*binary)?
            .into_iter()
            .partition(|object| object["kind"] == kind.name);
        lab.apply(others).await?;
        for third in 1..=3 {
            while start.elapsed() < duration * third / 3 {
                rounds += 1;
                for object in &main {
                    let name = format!("{}-{rounds}", object.name());
                    lab.of(kind).create(&name, object.clone()).await?;
                    lab.of(kind).until_is(&name, settled).await?;
                    lab.of(kind).delete(&name).await?;
                    lab.of(kind).until_gone(&name).await?;
                }
            }
            // Not all resident memory: the kernel may drop pages of code, which would hide a leak.
            marks.push((controller.anonymous_mib()?, controller.series().await?));
        }
        let shown: Vec<_> = marks
            .iter()
            .map(|(mib, series)| format!("{mib:.2} MiB anonymous, {series} series"))
            .collect();
        println!(
            "{:<24} {rounds:5} rounds: {}",
            binary.name(),
            shown.join("; ")
        );
        // A series appears for each kind of answer that a controller gets for the first time.
        anyhow::Ok(marks[2].0 <= marks[0].0 + GROWTH_LIMIT_MIB && marks[2].1 <= marks[0].1 + 3)
    };
    let flat = try_join_all(start_all(binaries).await?.iter().map(measure)).await?;
    ensure!(
        !flat.contains(&false),
        "a controller's memory or series grew"
    );
    Ok(())
}
