//! Runs the contenders in rounds. A benchmark round runs each contender once, and each run gets a
//! new cluster.
//!
//! A contender is what runs a workload: Drover, a peer (another controller of the same API), or the
//! floor (a client that sends only the minimum writes).

use std::{fs, path::Path, process::Command, sync::Arc, thread, time::Duration};

use anyhow::{Result, ensure};
use drover_cluster::{Cluster, Provider};
use drover_e2e::{TestEnv, manifests, root};

use crate::{
    Contender, Sample, WORKLOADS, Workload,
    results::{self, Origin, Series},
};

/// The runs of Drover and of the floor at the usual size. All others run once.
pub(crate) const REPEATS: usize = 3;

pub(crate) struct Schedule<'a> {
    pub(crate) binaries: &'a Path,
    pub(crate) origin: Origin,
    pub(crate) repeats: usize,
    pub(crate) limit: Duration,
    /// The file in which the results are saved after each run.
    pub(crate) file: Option<&'a Path>,
    /// The results that the file had at the start.
    pub(crate) earlier: Vec<Series>,
    /// Whether to skip the runs that `earlier` has.
    pub(crate) resume: bool,
}

pub(crate) async fn new_env(provider: &Provider, binaries: &Path) -> Result<TestEnv> {
    let cluster = Cluster::start(provider).await?;
    manifests::install_all_crds(&cluster.client()).await?;
    TestEnv::create(Arc::new(cluster), binaries.to_owned()).await
}

pub(crate) fn machine() -> Result<String> {
    Ok(format!(
        "{}, {} cores",
        processor(&fs::read_to_string("/proc/cpuinfo")?),
        thread::available_parallelism()?
    ))
}

/// Describes the first processor. Virtual machines give several generations one name, so the numbers are included.
fn processor(cpuinfo: &str) -> String {
    let fields = [
        "model name",
        "cpu family",
        "model",
        "CPU implementer",
        "CPU part",
    ];
    let value = |field| {
        let mut pairs = cpuinfo.lines().filter_map(|line| line.split_once(": "));
        let (_, value) = pairs.find(|(key, _)| key.trim() == field)?;
        Some(match field {
            "model name" => value.to_owned(),
            _ => format!("{field} {value}"),
        })
    };
    Vec::from_iter(fields.into_iter().filter_map(value)).join(", ")
}

/// Returns the last commit that has changed anything but the docs, or `None` if there are such changes since.
pub(crate) fn commit() -> Option<String> {
    let git = |args: &[&str]| {
        let mut git = Command::new("git");
        git.current_dir(root())
            .args(args)
            .args(["--", ":!docs", ":!*.md"]);
        String::from_utf8(git.output().ok()?.stdout).ok()
    };
    let commit = git(&["log", "-1", "--format=%h"])?.trim().to_owned();
    git(&["status", "--porcelain", "--untracked-files=no"])?
        .is_empty()
        .then_some(commit)
}

/// Returns how often `contender` runs `workload` at `size`, if the usual size gets `repeats` runs.
pub(crate) fn runs(workload: &Workload, size: usize, contender: &str, repeats: usize) -> usize {
    let is_usual = size == workload.size;
    match contender {
        _ if workload.needs_real_node && (!is_usual || contender == Contender::FLOOR) => 0,
        Contender::DROVER | Contender::FLOOR if is_usual => repeats,
        Contender::DROVER | Contender::FLOOR => 1,
        _ => (size < 10 * workload.size).into(),
    }
}

/// Fails if `results` lack any run of a whole benchmark. Peers are optional.
pub(crate) fn ensure_complete(results: &[Series]) -> Result<()> {
    for workload in &WORKLOADS {
        let built_in = workload.built_in().map(|_| Contender::BUILT_IN);
        for contender in [Contender::DROVER, Contender::FLOOR]
            .into_iter()
            .chain(built_in)
        {
            for size in [workload.size, 10 * workload.size] {
                let row = (workload.name, size, contender);
                let series = results
                    .iter()
                    .find(|it| (&*it.workload, it.size, &*it.contender) == row);
                ensure!(
                    series.is_some_and(|it| it.gave_up_after.is_some())
                        || series.map_or(0, |it| it.samples.len())
                            >= runs(workload, size, contender, REPEATS),
                    "{} at {size} lacks runs of {contender}; --resume takes the rest",
                    workload.name
                );
            }
        }
    }
    Ok(())
}

impl Schedule<'_> {
    pub(crate) async fn run(
        &self,
        workload: &Workload,
        size: usize,
        contenders: &[Contender],
    ) -> Result<Vec<Series>> {
        let runs = |contender: &Contender| runs(workload, size, contender.name(), self.repeats);
        let contenders = contenders.iter().filter(|it| runs(it) > 0);
        let mut all = Vec::from_iter(contenders.map(|it| (it, self.series(workload, size, it))));
        for round in 0..self.repeats {
            for (contender, series) in &mut all {
                if series.samples.len() == round
                    && round < runs(contender)
                    && series.gave_up_after.is_none()
                {
                    self.run_once(workload, contender, series).await?;
                }
            }
            // The order alternates, so that a drift in the machine's speed favours no contender.
            all.reverse();
        }
        Ok(all.into_iter().map(|(_, series)| series).collect())
    }

    /// Returns the series to which the runs are added.
    fn series(&self, workload: &Workload, size: usize, contender: &Contender) -> Series {
        let new = Series {
            workload: workload.name.into(),
            size,
            contender: contender.name().into(),
            origin: self.origin.clone(),
            ..Series::default()
        };
        let is_same = |it: &&Series| it.has_same_row(&new) && it.origin == new.origin;
        match self.earlier.iter().find(is_same).cloned() {
            Some(earlier) if self.resume => earlier,
            Some(Series { failures, .. }) => Series { failures, ..new },
            None => new,
        }
    }

    async fn run_once(
        &self,
        workload: &Workload,
        contender: &Contender,
        series: &mut Series,
    ) -> Result<()> {
        let provider = if workload.needs_real_node {
            Provider::Local
        } else {
            Provider::Simulated
        };
        let env = new_env(&provider, self.binaries).await?;
        let result = workload.run(env, contender, series.size, self.limit).await;
        self.record(series, result)
    }

    /// Adds the result of a run to `series`, and saves the series. The error of a failed run is also returned.
    fn record(&self, series: &mut Series, result: Result<Option<Sample>>) -> Result<()> {
        match &result {
            Ok(Some(sample)) => series.samples.push(sample.clone()),
            Ok(None) => series.gave_up_after = Some(self.limit.as_secs()),
            // The further lines are the controller's log.
            Err(error) => series
                .failures
                .extend(error.to_string().lines().next().map(String::from)),
        }
        if let Some(file) = self.file {
            results::save(file, std::slice::from_ref(series))?;
        }
        let outcome = result?
            .as_ref()
            .map_or(Ok("did not end".into()), serde_json::to_string)?;
        eprintln!(
            "{} at {}, {}: {outcome}",
            series.workload, series.size, series.contender
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::series;

    #[test]
    fn a_missing_row_or_run_is_named() {
        let mut all = Vec::new();
        for workload in &WORKLOADS {
            for contender in ["drover", "floor", "built-in"] {
                all.extend([workload.size, 10 * workload.size].map(|size| Series {
                    workload: workload.name.into(),
                    ..series(contender, size, &[1.0; 3])
                }));
            }
        }
        ensure_complete(&all).unwrap();
        let error = |all: &[Series]| ensure_complete(all).unwrap_err().to_string();
        all.remove(1);
        assert!(error(&all).starts_with("sandbox/one-pooled at 1000 lacks runs of drover"));
        all[0].samples.pop();
        assert!(error(&all).starts_with("sandbox/one-pooled at 100 lacks runs of drover"));
    }

    #[test]
    fn a_failed_run_stays_in_the_results_when_a_later_one_passes() {
        for resume in [false, true] {
            let directory = tempfile::tempdir().unwrap();
            let file = directory.path().join("results");
            let run = |result| {
                let schedule = Schedule {
                    binaries: directory.path(),
                    origin: Origin::default(),
                    repeats: 1,
                    limit: Duration::ZERO,
                    file: Some(&file),
                    earlier: results::load(&file).unwrap(),
                    resume,
                };
                let mut series = schedule.series(&WORKLOADS[0], 1, &Contender::Drover);
                schedule.record(&mut series, result)
            };
            run(Err(anyhow::anyhow!("lost the Lease\nits log"))).unwrap_err();
            run(Ok(Some(Sample::default()))).unwrap();
            run(Ok(Some(Sample::default()))).unwrap();
            let saved = &results::load(&file).unwrap()[0];
            assert_eq!(saved.failures, ["lost the Lease"]);
            assert_eq!(saved.samples.len(), if resume { 2 } else { 1 });
        }
    }

    #[test]
    fn processors_of_one_name_differ_by_their_numbers() {
        assert_eq!(
            processor("cpu family\t: 26\nmodel\t\t: 2\nmodel name\t: AMD EPYC\n"),
            "AMD EPYC, cpu family 26, model 2"
        );
    }

    #[test]
    fn only_drover_and_the_floor_repeat_and_run_at_ten_times_the_size() {
        let runs = |name, size| {
            let workload = Workload::named(name).unwrap();
            ["drover", "floor", "built-in", "peer"].map(|it| runs(workload, size, it, 3))
        };
        assert_eq!(runs("collaset/rollout", 500), [3, 3, 1, 1]);
        assert_eq!(runs("collaset/rollout", 5000), [1, 1, 0, 0]);
        assert_eq!(runs("collaset/serving", 30), [3, 0, 1, 1]);
        assert_eq!(runs("collaset/serving", 300), [0; 4]);
    }
}
