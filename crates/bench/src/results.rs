//! The benchmark results. They are saved in a file, because running all workloads at all sizes
//! takes hours.
//!
//! A contender is what runs a workload: Drover, a peer (another controller of the same API), or the
//! floor (a client that sends only the minimum writes).

use std::{collections::BTreeMap, fs, io::ErrorKind, num::NonZeroUsize, path::Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// The number of runs that a series needs for the report in the docs.
pub(crate) const REPEATS: NonZeroUsize = NonZeroUsize::new(5).unwrap();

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
}

impl Sample {
    /// Returns the number of requests, not counting watches and Lease requests.
    pub fn request_count(&self) -> u32 {
        self.requests.values().sum()
    }
}

/// The runs of one contender in one workload at one size.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Series {
    pub(crate) workload: String,
    pub(crate) size: usize,
    pub(crate) contender: String,
    /// The processor model and the number of cores.
    pub(crate) machine: String,
    /// The timeout in seconds, if a run exceeded it.
    pub(crate) gave_up_after: Option<u64>,
    pub(crate) samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Spread {
    pub(crate) min: f64,
    pub(crate) median: f64,
    pub(crate) max: f64,
}

impl Series {
    fn is_comparable_to(&self, other: &Self) -> bool {
        (&self.workload, self.size) == (&other.workload, other.size)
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

/// Replaces all series in `file` for the workload and size of `new`, because only figures that were
/// measured together are comparable.
pub(crate) fn save(file: &Path, new: &[Series]) -> Result<()> {
    let mut all = load(file)?;
    all.retain(|old| !new.iter().any(|new| new.is_comparable_to(old)));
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

/// Returns the saved series for the workload and size of `planned`, or `planned` itself if `file`
/// has none.
pub(crate) fn resume(file: &Path, planned: Vec<Series>) -> Result<Vec<Series>> {
    let mut saved = load(file)?;
    saved.retain(|old| planned.iter().any(|new| new.is_comparable_to(old)));
    let Some(first) = saved.first() else {
        return Ok(planned);
    };
    let contenders = |all: &[Series]| -> Vec<_> {
        all.iter()
            .map(|series| format!("{} on {}", series.contender, series.machine))
            .collect()
    };
    let (old, new) = (contenders(&saved), contenders(&planned));
    ensure!(
        old == new,
        "cannot resume {} at {}: it ran {old:?}, not {new:?}",
        first.workload,
        first.size
    );
    Ok(saved)
}

/// Fails if a series has too few runs, because the benchmark was interrupted or had fewer repeats.
pub(crate) fn ensure_complete(all: &[Series]) -> Result<()> {
    for Series {
        workload,
        size,
        contender,
        gave_up_after,
        samples,
        ..
    } in all
    {
        ensure!(
            samples.len() >= REPEATS.get() || gave_up_after.is_some(),
            "{workload} at {size} has {} of {REPEATS} runs of {contender}; --resume takes the rest",
            samples.len()
        );
    }
    Ok(())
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
            machine: "Z80, 1 core".into(),
            gave_up_after: None,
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
    fn a_new_run_replaces_all_contenders_of_its_size_and_no_other() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("results");
        save(
            &file,
            &[
                series("a", 1, &[1.0]),
                series("b", 1, &[1.0]),
                series("a", 10, &[1.0]),
            ],
        )
        .unwrap();
        save(&file, &[series("a", 1, &[2.0])]).unwrap();
        assert_eq!(
            load(&file).unwrap(),
            [series("a", 10, &[1.0]), series("a", 1, &[2.0])]
        );
    }

    #[test]
    fn a_series_with_too_few_runs_is_accepted_only_after_a_timeout() {
        let (whole, short) = (series("a", 1, &[1.0; 5]), series("b", 1, &[1.0; 4]));
        ensure_complete(&[
            whole.clone(),
            Series {
                gave_up_after: Some(9),
                ..short.clone()
            },
        ])
        .unwrap();
        assert!(
            ensure_complete(&[whole, short])
                .unwrap_err()
                .to_string()
                .contains("4 of 5 runs of b")
        );
    }

    #[test]
    fn a_run_resumes_only_with_the_same_contenders_on_the_same_kind_of_machine() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("results");
        let saved = [
            series("a", 1, &[1.0]),
            series("b", 1, &[2.0]),
            series("a", 10, &[3.0]),
        ];
        save(&file, &saved).unwrap();
        let [a, b, new] =
            [("a", 1), ("b", 1), ("a", 5)].map(|(name, size)| series(name, size, &[]));
        assert_eq!(
            resume(&file, vec![a.clone(), b.clone()]).unwrap(),
            saved[..2]
        );
        assert_eq!(resume(&file, vec![new.clone()]).unwrap(), [new]);
        let elsewhere = Series {
            machine: "6502, 1 core".into(),
            ..b.clone()
        };
        for planned in [vec![a.clone()], vec![b, a.clone()], vec![a, elsewhere]] {
            assert!(
                resume(&file, planned)
                    .unwrap_err()
                    .to_string()
                    .contains("b on Z80")
            );
        }
    }
}
