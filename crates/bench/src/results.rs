//! The benchmark results. They are saved in a file, so that peers can be added later, and an
//! interrupted benchmark can go on.
//!
//! A contender is what runs a workload: Drover, a peer (another controller of the same API), or the
//! floor (a client that sends only the minimum writes).

use std::{collections::BTreeMap, fs, io::ErrorKind, path::Path};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// The measurements of one run.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Sample {
    /// The time from the user's first write until the API shows that the work is done.
    pub seconds: f64,
    /// The controller's CPU time, or `None` for the floor.
    pub cpu_seconds: Option<f64>,
    /// The controller's peak resident memory since its start.
    pub peak_mib: Option<f64>,
    /// The number of requests by verb and resource, such as `patch pods/status` or `refused patch
    /// pods`.
    pub requests: BTreeMap<String, u32>,
    /// The 99th percentile of the time from a pod's change to the update of its owner's status, or
    /// from a claim's creation to its binding.
    pub latency_ms: Option<f64>,
    /// The median of the same times, if the workload reports it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub median_latency_ms: Option<f64>,
    /// How many of a client's calls to the pods have failed, and how many it has sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_and_sent_calls: Option<[usize; 2]>,
}

impl Sample {
    /// Returns the number of requests, not counting watches and Lease requests.
    pub fn request_count(&self) -> u32 {
        self.requests.values().sum()
    }
}

/// What a result was measured on. Only results with the same origin can be compared.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Origin {
    /// The processor model and the number of cores.
    pub(crate) machine: String,
    /// The commit of the release build. It is empty for any other build, and if the code has uncommitted changes.
    pub(crate) commit: String,
}

/// The runs of one contender in one workload at one size.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Series {
    pub(crate) workload: String,
    pub(crate) size: usize,
    pub(crate) contender: String,
    #[serde(flatten)]
    pub(crate) origin: Origin,
    /// The timeout in seconds, if a run exceeded it.
    pub(crate) gave_up_after: Option<u64>,
    /// The error of each run that failed, such as by losing its Lease. A later run of the same origin keeps these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) failures: Vec<String>,
    pub(crate) samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Spread {
    pub(crate) min: f64,
    pub(crate) median: f64,
    pub(crate) max: f64,
}

impl Series {
    /// Whether both are runs of the same contender, in the same workload at the same size.
    pub(crate) fn has_same_row(&self, other: &Self) -> bool {
        (&self.workload, self.size, &self.contender)
            == (&other.workload, other.size, &other.contender)
    }

    /// Returns the minimum, median and maximum of a measure. Returns `None` if there are no values,
    /// or if a run timed out, because the other runs alone would look too good.
    pub(crate) fn spread(&self, measure: impl Fn(&Sample) -> Option<f64>) -> Option<Spread> {
        if self.gave_up_after.is_some() {
            return None;
        }
        let mut values: Vec<_> = self.samples.iter().filter_map(measure).collect();
        values.sort_by(f64::total_cmp);
        let (min, max) = (*values.first()?, *values.last()?);
        let median = f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2]);
        Some(Spread { min, median, max })
    }
}

pub(crate) fn load(file: &Path) -> Result<Vec<Series>> {
    match fs::read_to_string(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        text => text?
            .lines()
            .map(|line| Ok(serde_json::from_str(line)?))
            .collect::<Result<_>>(),
    }
    .with_context(|| format!("cannot read {}", file.display()))
}

/// Stores `new` in `file`, in place of any earlier series for the same rows.
pub(crate) fn save(file: &Path, new: &[Series]) -> Result<()> {
    let mut all = load(file)?;
    all.retain(|old| !new.iter().any(|new| new.has_same_row(old)));
    all.extend_from_slice(new);
    let lines = all
        .iter()
        .map(|series| Ok(serde_json::to_string(series)? + "\n"));
    // The file is replaced atomically, so that an interruption does not lose earlier results.
    let temporary = file.with_added_extension("new");
    fs::write(&temporary, lines.collect::<Result<String>>()?)
        .and_then(|()| fs::rename(&temporary, file))
        .with_context(|| format!("cannot write {}", file.display()))
}

/// Returns the origin that all results share. Fails if they have several, or no commit.
pub(crate) fn common_origin(all: &[Series]) -> Result<&Origin> {
    let first = all.first().context("there are no results")?;
    let describe = |it: &Series| {
        let Origin { machine, commit } = &it.origin;
        format!(
            "{} in {} at {} is of commit {commit:?} on {machine}",
            it.contender, it.workload, it.size
        )
    };
    if let Some(other) = all.iter().find(|it| it.origin != first.origin) {
        bail!(
            "{}, but {}; measure them again",
            describe(first),
            describe(other)
        );
    }
    ensure!(
        !first.origin.commit.is_empty(),
        "the results name no commit; measure a release build of committed code"
    );
    Ok(&first.origin)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn series(contender: &str, size: usize, seconds: &[f64]) -> Series {
        let samples = seconds
            .iter()
            .map(|&seconds| Sample {
                seconds,
                ..Sample::default()
            })
            .collect();
        Series {
            workload: "batch/complete".into(),
            size,
            contender: contender.into(),
            origin: Origin {
                machine: "Z80, 1 core".into(),
                commit: "abc".into(),
            },
            gave_up_after: None,
            failures: Vec::new(),
            samples,
        }
    }

    #[test]
    fn a_series_with_a_timeout_has_no_median() {
        let spread = |series: Series| series.spread(|sample| Some(sample.seconds));
        assert_eq!(
            spread(series("a", 1, &[9.0, 1.0, 2.0])),
            Some(Spread {
                min: 1.0,
                median: 2.0,
                max: 9.0
            })
        );
        assert_eq!(
            spread(series("a", 1, &[9.0, 1.0, 2.0, 4.0]))
                .unwrap()
                .median,
            3.0
        );
        assert_eq!(
            spread(Series {
                gave_up_after: Some(9),
                ..series("a", 1, &[1.0])
            }),
            None
        );
    }

    #[test]
    fn a_new_run_replaces_only_its_own_row() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("results");
        let [a, b, larger] =
            [("a", 1), ("b", 1), ("a", 10)].map(|(name, size)| series(name, size, &[1.0]));
        save(&file, &[a, b.clone(), larger.clone()]).unwrap();
        save(&file, &[series("a", 1, &[2.0])]).unwrap();
        assert_eq!(load(&file).unwrap(), [b, larger, series("a", 1, &[2.0])]);
    }

    #[test]
    fn results_of_several_commits_or_processors_are_refused() {
        let error = |edit: fn(&mut Origin)| {
            let mut all = [series("drover", 1, &[1.0]), series("drover", 10, &[1.0])];
            edit(&mut all[1].origin);
            let [both, second] =
                [&all[..], &all[1..]].map(|it| common_origin(it).err().map(|it| it.to_string()));
            both.unwrap_or_default() + &second.unwrap_or_default()
        };
        assert_eq!(error(|_| {}), "");
        assert!(error(|it| it.commit = "def".into()).contains("at 10 is of commit \"def\""));
        assert!(error(|it| it.machine = "6502".into()).contains("on 6502"));
        assert!(error(|it| it.commit.clear()).contains("name no commit"));
    }
}
