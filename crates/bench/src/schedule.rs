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
    Contender, WORKLOADS, Workload,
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
    /// The results of an interrupted benchmark, which are not measured again.
    pub(crate) earlier: Vec<Series>,
}

pub(crate) async fn new_env(provider: &Provider, binaries: &Path) -> Result<TestEnv> {
    let cluster = Cluster::start(provider).await?;
    manifests::install_all_crds(&cluster.client()).await?;
    TestEnv::create(Arc::new(cluster), binaries.to_owned()).await
}

pub(crate) fn machine() -> Result<String> {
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

    /// Returns the series of an interrupted benchmark, or an empty one.
    fn series(&self, workload: &Workload, size: usize, contender: &Contender) -> Series {
        let new = Series {
            workload: workload.name.into(),
            size,
            contender: contender.name().into(),
            origin: self.origin.clone(),
            ..Series::default()
        };
        let is_same = |it: &&Series| it.has_same_row(&new) && it.origin == new.origin;
        self.earlier.iter().find(is_same).cloned().unwrap_or(new)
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
        let sample = workload
            .run(env, contender, series.size, self.limit)
            .await?;
        let outcome = sample
            .as_ref()
            .map_or(Ok("did not end".into()), serde_json::to_string)?;
        eprintln!(
            "{} at {}, {}: {outcome}",
            workload.name, series.size, series.contender
        );
        match sample {
            Some(sample) => series.samples.push(sample),
            None => series.gave_up_after = Some(self.limit.as_secs()),
        }
        self.file
            .iter()
            .try_for_each(|file| results::save(file, std::slice::from_ref(series)))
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
