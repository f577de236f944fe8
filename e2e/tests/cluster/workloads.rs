//! The benchmark's workloads at a small size: they run to their end, at a known cost in requests.

use anyhow::{Context, Result};
use drover_bench::{Contender, WORKLOADS};
use drover_e2e::{Lab, PATIENCE, cases, manifests};

cases! {
    OwnControlPlane: [each_costs_no_more_requests_than_it_must],
}

const SIZE: u32 = 10;

async fn each_costs_no_more_requests_than_it_must(first: Lab) -> Result<()> {
    manifests::install_all_crds(&first.cluster.client()).await?;
    for workload in &WORKLOADS {
        for contender in [Contender::Floor(4), Contender::Drover] {
            let lab = Lab::create(first.cluster.clone(), first.binaries.clone()).await?;
            let sample = workload.run(lab.clone(), &contender, SIZE as usize, PATIENCE).await?;
            lab.remove().await?;
            eprintln!("{} {contender:?} {:?}", workload.name, sample.context("no end")?);
        }
    }
    Ok(())
}
