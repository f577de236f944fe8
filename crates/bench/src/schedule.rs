//! Runs the contenders in turn, each time on a new cluster.

use std::{fs, path::Path, sync::Arc, thread, time::Duration};

use anyhow::Result;
use drover_cluster::{Cluster, Provider};
use drover_e2e::{Lab, manifests};

use crate::{Contender, Sample, Workload, results::Series};

/// The floor is tried with each of these many requests in flight.
const CONCURRENCIES: [usize; 3] = [4, 16, 64];

pub(crate) struct Schedule<'a> {
    pub(crate) binaries: &'a Path,
    pub(crate) repeats: usize,
    pub(crate) limit: Duration,
}

pub(crate) async fn new_lab(binaries: &Path) -> Result<Lab> {
    let cluster = Cluster::start(&Provider::Simulated).await?;
    manifests::install_all_crds(&cluster.client()).await?;
    Lab::create(Arc::new(cluster), binaries.to_owned()).await
}

fn machine() -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    Ok(format!("{model}, {} cores", thread::available_parallelism()?))
}

impl Schedule<'_> {
    /// The floor at its best concurrency, found at `size`.
    pub(crate) async fn best_floor(&self, workload: &Workload, size: usize) -> Result<Contender> {
        let mut best = (f64::INFINITY, CONCURRENCIES[0]);
        for concurrency in CONCURRENCIES {
            let sample = self.once(workload, &Contender::Floor(concurrency), size).await?;
            if let Some(sample) = sample.filter(|sample| sample.seconds < best.0) {
                best = (sample.seconds, concurrency);
            }
        }
        Ok(Contender::Floor(best.1))
    }

    pub(crate) async fn run(
        &self,
        workload: &Workload,
        size: usize,
        contenders: &[Contender],
    ) -> Result<Vec<Series>> {
        let machine = machine()?;
        let empty = |contender: &Contender| Series {
            workload: workload.name.into(),
            size,
            contender: contender.name().into(),
            machine: machine.clone(),
            ..Series::default()
        };
        let mut all: Vec<_> = contenders.iter().map(empty).collect();
        for repeat in 0..self.repeats {
            let mut turns: Vec<_> = contenders.iter().zip(&mut all).collect();
            // So that a drift of the machine favours nobody.
            if repeat % 2 == 1 {
                turns.reverse();
            }
            for (contender, series) in turns.into_iter().filter(|(_, series)| series.gave_up_after.is_none())
            {
                match self.once(workload, contender, size).await? {
                    Some(sample) => series.samples.push(sample),
                    None => series.gave_up_after = Some(self.limit.as_secs()),
                }
            }
        }
        Ok(all)
    }

    async fn once(&self, workload: &Workload, contender: &Contender, size: usize) -> Result<Option<Sample>> {
        let sample = workload.run(new_lab(self.binaries).await?, contender, size, self.limit).await?;
        let who = match contender {
            Contender::Floor(concurrency) => format!("floor, {concurrency} at once"),
            _ => contender.name().to_owned(),
        };
        let outcome = sample.as_ref().map_or(Ok("did not end".into()), serde_json::to_string)?;
        eprintln!("{} at {size}, {who}: {outcome}", workload.name);
        Ok(sample)
    }
}
