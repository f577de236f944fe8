//! Runs the contenders in rounds. A benchmark round runs each contender once, and each run gets a
//! new cluster.
//!
//! A contender is what runs a workload: Drover, a peer (another controller of the same API), or the
//! floor (a client that sends only the minimum writes).

use std::{fs, path::Path, sync::Arc, thread, time::Duration};

use anyhow::Result;
use drover_cluster::{Cluster, Provider};
use drover_e2e::{TestEnv, manifests};

use crate::{
    Contender, Sample, Workload,
    results::{self, Series},
};

/// The concurrencies at which the floor is tried.
const CONCURRENCIES: [usize; 3] = [4, 16, 64];

pub(crate) struct Schedule<'a> {
    pub(crate) binaries: &'a Path,
    pub(crate) repeats: usize,
    pub(crate) limit: Duration,
    /// The file in which the results are saved after each round.
    pub(crate) file: Option<&'a Path>,
    /// Whether to continue after the rounds that `file` already has.
    pub(crate) resumes: bool,
}

pub(crate) async fn new_env(binaries: &Path) -> Result<TestEnv> {
    let cluster = Cluster::start(&Provider::Simulated).await?;
    manifests::install_all_crds(&cluster.client()).await?;
    TestEnv::create(Arc::new(cluster), binaries.to_owned()).await
}

fn machine() -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    Ok(format!(
        "{model}, {} cores",
        thread::available_parallelism()?
    ))
}

/// Lists the runs of one round, each with its contender, size and name. Drover's baselines, which
/// are its runs at smaller sizes, are in the same round, because a machine's speed drifts between
/// two benchmarks by more than the growth targets allow.
fn runs<'a>(
    workload: &Workload,
    size: usize,
    contenders: &'a [Contender],
) -> impl Iterator<Item = ((&'a Contender, usize), String)> {
    let baseline = |size| ((&Contender::Drover, size), Contender::drover_at(size));
    let named = contenders
        .iter()
        .map(move |contender| ((contender, size), contender.name().to_owned()));
    named.chain(workload.baselines(size).into_iter().map(baseline))
}

impl Schedule<'_> {
    /// Returns the floor with the concurrency that is fastest at `size`.
    pub(crate) async fn best_floor(&self, workload: &Workload, size: usize) -> Result<Contender> {
        let mut best = (f64::INFINITY, CONCURRENCIES[0]);
        for concurrency in CONCURRENCIES {
            let sample = self
                .run_once(workload, &Contender::Floor(concurrency), size)
                .await?;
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
        let (runs, names): (Vec<_>, Vec<_>) = runs(workload, size, contenders).unzip();
        let empty = |contender| Series {
            workload: workload.name.into(),
            size,
            contender,
            machine: machine.clone(),
            ..Series::default()
        };
        let mut all: Vec<_> = names.into_iter().map(empty).collect();
        if self.resumes
            && let Some(file) = self.file
        {
            all = results::resume(file, all)?;
        }
        let done = all
            .iter()
            .map(|series| series.samples.len())
            .max()
            .unwrap_or(0);
        for repeat in done..self.repeats {
            let mut runs: Vec<_> = runs.iter().zip(&mut all).collect();
            // The order alternates, so that a drift in the machine's speed favours no contender.
            if repeat % 2 == 1 {
                runs.reverse();
            }
            runs.retain(|(_, series)| series.gave_up_after.is_none());
            for (&(contender, size), series) in runs {
                match self.run_once(workload, contender, size).await? {
                    Some(sample) => series.samples.push(sample),
                    None => series.gave_up_after = Some(self.limit.as_secs()),
                }
            }
            self.file
                .iter()
                .try_for_each(|file| results::save(file, &all))?;
        }
        Ok(all)
    }

    async fn run_once(
        &self,
        workload: &Workload,
        contender: &Contender,
        size: usize,
    ) -> Result<Option<Sample>> {
        let sample = workload
            .run(new_env(self.binaries).await?, contender, size, self.limit)
            .await?;
        let label = match contender {
            Contender::Floor(concurrency) => format!("floor, {concurrency} at once"),
            _ => contender.name().to_owned(),
        };
        let outcome = sample
            .as_ref()
            .map_or(Ok("did not end".into()), serde_json::to_string)?;
        eprintln!("{} at {size}, {label}: {outcome}", workload.name);
        Ok(sample)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::WORKLOADS;

    #[test]
    fn drover_also_runs_at_smaller_sizes_only_for_the_largest_size() {
        let runs = |name, size| {
            let workload = const { &WORKLOADS }
                .iter()
                .find(|it| it.name == name)
                .unwrap();
            let runs = runs(workload, size, &[Contender::Floor(4)]);
            runs.map(|((label, size), name)| format!("{name}: {} {size}", label.name()))
                .collect::<Vec<_>>()
        };
        assert_eq!(runs("batch/complete", 500), ["floor: floor 500"]);
        assert_eq!(
            runs("batch/complete", 5000),
            ["floor: floor 5000", "drover at 500: drover 500"]
        );
        assert_eq!(runs("batch/array", 20_000).len(), 2);
        assert_eq!(
            runs("sandbox/start-up", 10_000),
            [
                "floor: floor 10000",
                "drover at 1000: drover 1000",
                "drover at 0: drover 0"
            ]
        );
    }
}
