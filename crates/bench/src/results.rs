//! What was measured. It is kept in a file, since all workloads at all sizes take hours.

use std::{collections::BTreeMap, fs, io::ErrorKind, num::NonZeroUsize, path::Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// The runs that a published series has.
pub(crate) const REPEATS: NonZeroUsize = NonZeroUsize::new(5).unwrap();

/// One run.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Sample {
    /// From the user's first write until the API says that the work is done.
    pub seconds: f64,
    /// The controller's. The floor has none.
    pub cpu_seconds: Option<f64>,
    /// The controller's most resident memory since its start.
    pub peak_mib: Option<f64>,
    /// By verb and resource, such as `patch pods/status` or `refused patch pods`.
    pub requests: BTreeMap<String, u32>,
    /// From a pod's change to its owner's status, at the 99th percentile.
    pub latency_ms: Option<f64>,
}

impl Sample {
    /// All requests but watches and those for a Lease.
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
    /// The processor and its cores.
    pub(crate) machine: String,
    /// The time limit in seconds, if a run did not end within it.
    pub(crate) gave_up_after: Option<u64>,
    pub(crate) samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Spread {
    pub(crate) least: f64,
    pub(crate) median: f64,
    pub(crate) most: f64,
}

impl Series {
    fn is_rival_of(&self, other: &Self) -> bool {
        (&self.workload, self.size) == (&other.workload, other.size)
    }

    /// `None` also if a run was given up: those that ended would flatter it.
    pub(crate) fn spread(&self, measure: impl Fn(&Sample) -> Option<f64>) -> Option<Spread> {
        let mut values: Vec<_> = self.samples.iter().filter_map(measure).collect();
        values.sort_by(f64::total_cmp);
        let (least, most) = (
            *values.first().filter(|_| self.gave_up_after.is_none())?,
            *values.last()?,
        );
        let median = f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2]);
        Some(Spread {
            least,
            median,
            most,
        })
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

/// Replaces all that `file` has for the workload and size of `new`: only one run's figures compare.
pub(crate) fn save(file: &Path, new: &[Series]) -> Result<()> {
    let mut all = load(file)?;
    all.retain(|old| !new.iter().any(|new| new.is_rival_of(old)));
    all.extend_from_slice(new);
    let lines = all
        .iter()
        .map(|series| Ok(serde_json::to_string(series)? + "\n"));
    // In one step, so that an interruption loses no earlier run.
    let draft = file.with_added_extension("new");
    fs::write(&draft, lines.collect::<Result<String>>()?)
        .and_then(|()| fs::rename(&draft, file))
        .with_context(|| format!("cannot write {}", file.display()))
}

/// What `file` has of the run that `planned` would start, or else `planned`.
pub(crate) fn resume(file: &Path, planned: Vec<Series>) -> Result<Vec<Series>> {
    let mut kept = load(file)?;
    kept.retain(|old| planned.iter().any(|new| new.is_rival_of(old)));
    let Some(first) = kept.first() else {
        return Ok(planned);
    };
    let field = |all: &[Series]| -> Vec<_> {
        all.iter()
            .map(|series| format!("{} on {}", series.contender, series.machine))
            .collect()
    };
    let (old, new) = (field(&kept), field(&planned));
    ensure!(
        old == new,
        "cannot resume {} at {}: it ran {old:?}, not {new:?}",
        first.workload,
        first.size
    );
    Ok(kept)
}

/// Refuses what an interrupted or a short run has saved.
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
    fn the_median_is_of_complete_series_only() {
        let spread = |series: Series| series.spread(|sample| Some(sample.seconds));
        assert_eq!(
            spread(series("a", 1, &[9.0, 1.0, 2.0])),
            Some(Spread {
                least: 1.0,
                median: 2.0,
                most: 9.0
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
    fn too_few_runs_are_published_only_of_a_contender_that_was_given_up() {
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
        let kept = [
            series("a", 1, &[1.0]),
            series("b", 1, &[2.0]),
            series("a", 10, &[3.0]),
        ];
        save(&file, &kept).unwrap();
        let [a, b, new] =
            [("a", 1), ("b", 1), ("a", 5)].map(|(name, size)| series(name, size, &[]));
        assert_eq!(
            resume(&file, vec![a.clone(), b.clone()]).unwrap(),
            kept[..2]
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
