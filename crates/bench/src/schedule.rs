//! Runs the contenders in turn, each time on a new cluster.

use std::{fs, path::Path, sync::Arc, thread, time::Duration};

use anyhow::Result;
use drover_cluster::{Cluster, Provider};
use drover_e2e::{Lab, manifests};

use crate::{
    Contender, Sample, Workload,
    results::{self, Series},
};

/// The floor is tried with each of these many requests in flight.
const CONCURRENCIES: [usize; 3] = [4, 16, 64];

pub(crate) struct Schedule<'a> {
    pub(crate) binaries: &'a Path,
    pub(crate) repeats: usize,
    pub(crate) limit: Duration,
    /// Gets the results after each round of turns.
    pub(crate) file: Option<&'a Path>,
    /// Whether the rounds that `file` has count.
    pub(crate) resumes: bool,
}

pub(crate) async fn new_lab(binaries: &Path) -> Result<Lab> {
    let cluster = Cluster::start(&Provider::Simulated).await?;
    manifests::install_all_crds(&cluster.client()).await?;
    Lab::create(Arc::new(cluster), binaries.to_owned()).await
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

/// Who runs at which size, and under which name. Baselines take turns with the rest, since a machine
/// drifts by more between two runs than the targets for growth allow.
fn turns<'a>(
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
    /// The floor at its best concurrency, found at `size`.
    pub(crate) async fn best_floor(&self, workload: &Workload, size: usize) -> Result<Contender> {
        let mut best = (f64::INFINITY, CONCURRENCIES[0]);
        for concurrency in CONCURRENCIES {
            let sample = self
                .once(workload, &Contender::Floor(concurrency), size)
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
        let (turns, names): (Vec<_>, Vec<_>) = turns(workload, size, contenders).unzip();
        let empty = |contender| Series {
            workload: workload.name.into(),
            size,
            contender,
            machine: machine.clone(),
            ..Series::default()
        };
        let mut all: Vec<_> = names.into_iter().map(empty).collect();
        if let Some(file) = self.file.filter(|_| self.resumes) {
            all = results::resume(file, all)?;
        }
        let done = all
            .iter()
            .map(|series| series.samples.len())
            .max()
            .unwrap_or(0);
        for repeat in done..self.repeats {
            let mut turns: Vec<_> = turns.iter().zip(&mut all).collect();
            // So that a drift of the machine favours nobody.
            if repeat % 2 == 1 {
                turns.reverse();
            }
            turns.retain(|(_, series)| series.gave_up_after.is_none());
            for (&(contender, size), series) in turns {
                match self.once(workload, contender, size).await? {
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

    async fn once(
        &self,
        workload: &Workload,
        contender: &Contender,
        size: usize,
    ) -> Result<Option<Sample>> {
        let sample = workload
            .run(new_lab(self.binaries).await?, contender, size, self.limit)
            .await?;
        let who = match contender {
            Contender::Floor(concurrency) => format!("floor, {concurrency} at once"),
            _ => contender.name().to_owned(),
        };
        let outcome = sample
            .as_ref()
            .map_or(Ok("did not end".into()), serde_json::to_string)?;
        eprintln!("{} at {size}, {who}: {outcome}", workload.name);
        Ok(sample)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::WORKLOADS;

    #[test]
    fn only_at_ten_times_the_size_does_drover_also_run_at_its_baselines() {
        let turns = |name, size| {
            let workload = const { &WORKLOADS }
                .iter()
                .find(|it| it.name == name)
                .unwrap();
            let turns = turns(workload, size, &[Contender::Floor(4)]);
            turns
                .map(|((who, size), name)| format!("{name}: {} {size}", who.name()))
                .collect::<Vec<_>>()
        };
        assert_eq!(turns("batch/complete", 500), ["floor: floor 500"]);
        assert_eq!(
            turns("batch/complete", 5000),
            ["floor: floor 5000", "drover at 500: drover 500"]
        );
        assert_eq!(
            turns("sandbox/start-up", 10_000),
            [
                "floor: floor 10000",
                "drover at 1000: drover 1000",
                "drover at 0: drover 0"
            ]
        );
    }
}
