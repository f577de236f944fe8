//! Runs a scenario with each fault at each write, or runs random steps with random faults.
//!
//! The undisturbed run has no faults, and provides the states that the other runs must reach.

use std::ops::{AddAssign, Range};

use fastrand::Rng;
use futures::{StreamExt, stream};

use super::{Fault, Scenario, Subject, run::ScenarioRun};
use crate::{TestEnv, kinds::SNAPSHOT};

/// The runs mostly wait, for the Job controller or for a fault to end.
const RUNS_AT_ONCE: usize = 8;
const RANDOM_STEPS: usize = 7;
const RANDOM_FAULTS: usize = 5;

/// The totals of some runs.
#[derive(Debug, Default)]
pub struct Summary {
    /// The writes of the undisturbed runs.
    pub writes: usize,
    /// The runs with faults.
    pub runs: usize,
    /// The faults that were injected. A run with fewer writes than the undisturbed run may never
    /// reach the write at which its fault is scheduled.
    pub injected: usize,
    /// For each run that failed, the command that repeats the run and the error.
    pub violations: Vec<String>,
}

impl AddAssign for Summary {
    fn add_assign(&mut self, other: Self) {
        self.writes += other.writes;
        self.runs += other.runs;
        self.injected += other.injected;
        self.violations.extend(other.violations);
    }
}

impl Subject {
    /// The faults that a sweep tries at each write.
    pub fn faults(&self) -> Vec<Fault> {
        use Fault::*;
        let watch_faults = self
            .watched
            .iter()
            .flat_map(|kind| [HoldWatch(kind.plural), CutWatch(kind.plural)]);
        let write_faults = [
            KillBefore,
            KillAfter,
            LoseReply,
            Answer(409),
            Answer(429),
            Answer(500),
            LandLate,
            Outage,
            Lasting403,
            Lasting429 { retry_after: 1 },
            LastingHang,
        ];
        let container_faults = if self.watched.contains(&SNAPSHOT) {
            vec![Restart, RestartUnreported]
        } else {
            Vec::new()
        };
        write_faults
            .into_iter()
            .chain(watch_faults)
            .chain(container_faults)
            .collect()
    }
}

/// Runs `scenario` undisturbed, and then once for each write and fault that `choose` leaves in the
/// list.
pub async fn sweep(
    env: &TestEnv,
    subject: &Subject,
    scenario: &Scenario,
    choose: impl FnOnce(&mut Vec<(usize, Fault)>),
) -> Summary {
    let replay = |(write, fault): (usize, Fault)| {
        format!("--only {} --fault {fault} --write {write}", scenario.name)
    };
    compare(
        env,
        subject,
        scenario,
        &format!("--only {}", scenario.name),
        |writes| {
            let mut points = writes
                .flat_map(|write| {
                    subject
                        .faults()
                        .into_iter()
                        .map(move |fault| (write, fault))
                })
                .collect();
            choose(&mut points);
            points
                .into_iter()
                .map(|point| (replay(point), vec![point]))
                .collect()
        },
    )
    .await
}

/// For each seed, runs random steps undisturbed, and then with random faults.
pub async fn random(env: &TestEnv, subject: &Subject, seeds: Range<u64>) -> Summary {
    let run = async |seed| {
        let mut rng = Rng::with_seed(seed);
        let scenario = random_scenario(subject, &mut rng);
        let replay = format!("--only {} --seed {seed} --seeds 1", scenario.name);
        let mut faults = subject.faults();
        // No precondition can stop a create that is applied after a later edit, so such a run may
        // end differently.
        faults.retain(|fault| {
            *fault != Fault::LandLate || scenario.steps.iter().all(|step| !step.immediate)
        });
        // The positions are percentages of the number of writes. That number can vary, and the same
        // seed must draw the same faults.
        let draws: Vec<_> = (0..RANDOM_FAULTS)
            .map(|_| (rng.usize(..100), faults[rng.usize(..faults.len())]))
            .collect();
        let schedule = |writes: Range<usize>| {
            draws
                .iter()
                .map(|(percent, fault)| (writes.end * percent / 100, *fault))
                .collect()
        };
        compare(env, subject, &scenario, &replay, |writes| {
            vec![(replay.clone(), schedule(writes))]
        })
        .await
    };
    sum(stream::iter(seeds)
        .map(run)
        .buffer_unordered(RUNS_AT_ONCE)
        .collect()
        .await)
}

fn random_scenario(subject: &Subject, rng: &mut Rng) -> Scenario {
    let mut steps: Vec<_> = (subject.scenarios)()
        .into_iter()
        .take(1)
        .flat_map(|first| first.steps.into_iter().take(1))
        .collect();
    for _ in 0..RANDOM_STEPS {
        let mut step = (subject.random_step)(rng);
        step.immediate =
            rng.bool() && step.spec_only && steps.last().is_some_and(|last| last.spec_only);
        steps.push(step);
    }
    Scenario {
        name: format!("{}/random", subject.name),
        steps,
    }
}

/// The flags of `cargo xtask faults` that repeat a run, and the run's faults, each with the number
/// of its write.
type FaultyRun = (String, Vec<(usize, Fault)>);

/// Runs `scenario` undisturbed, passes the numbers of its writes to `faulty_runs`, and executes the
/// runs that `faulty_runs` returns.
async fn compare(
    env: &TestEnv,
    subject: &Subject,
    scenario: &Scenario,
    replay: &str,
    faulty_runs: impl FnOnce(Range<usize>) -> Vec<FaultyRun>,
) -> Summary {
    let violation =
        |replay: &str, error: anyhow::Error| format!("cargo xtask faults {replay}\n    {error:#}");
    let undisturbed = match ScenarioRun::execute(env, subject, scenario, &[], None)
        .await
        .0
    {
        Ok(outcome) => outcome,
        Err(error) => {
            return Summary {
                violations: vec![violation(replay, error.context("with no fault"))],
                ..Summary::default()
            };
        }
    };
    let run = async |(replay, faults): FaultyRun| {
        let (outcome, injected) =
            ScenarioRun::execute(env, subject, scenario, &faults, Some(&undisturbed)).await;
        Summary {
            writes: 0,
            runs: 1,
            injected,
            violations: outcome
                .err()
                .map(|error| violation(&replay, error))
                .into_iter()
                .collect(),
        }
    };
    let runs = stream::iter(faulty_runs(undisturbed.writes.clone()))
        .map(run)
        .buffer_unordered(RUNS_AT_ONCE);
    Summary {
        writes: undisturbed.writes.len(),
        ..sum(runs.collect().await)
    }
}

fn sum(summaries: Vec<Summary>) -> Summary {
    let mut sum = Summary::default();
    summaries.into_iter().for_each(|summary| sum += summary);
    sum
}
