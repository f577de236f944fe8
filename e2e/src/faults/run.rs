//! One run of a scenario.

use std::{
    collections::HashSet,
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::{
    Edit, Fault, MAIN, Proxy, Recorder, Scenario, Step, Subject, World, containers, invariant,
    recorder::version,
};
use crate::{
    Json, Lab, Process,
    kinds::{POOL, SNAPSHOT},
    poll,
};

/// A run takes a few seconds, and a sweep may have many that fail.
const TIMEOUT: Duration = Duration::from_secs(45);

/// How long a lasting 403 or 429 waits for a retry. None comes if the write is no longer needed.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);

/// A namespace in which steps are taken and recorded. The controller is the caller's to run.
pub struct Driver {
    subject: Subject,
    lab: Lab,
    recorder: Recorder,
    harmed: HashSet<String>,
    _containers: Option<JoinSet<()>>,
}

impl Driver {
    /// Starts to record an empty lab.
    pub async fn new(lab: &Lab, subject: &Subject) -> Result<Self> {
        let recorder = Recorder::start(lab, [subject.watched, subject.recorded].concat()).await?;
        let needs_containers =
            subject.watched.contains(&POOL) || subject.watched.contains(&SNAPSHOT);
        let _containers = if needs_containers {
            Some(containers::start(lab).await?)
        } else {
            None
        };
        Ok(Self {
            subject: subject.clone(),
            lab: lab.clone(),
            recorder,
            harmed: HashSet::new(),
            _containers,
        })
    }

    /// Makes a step's writes, and waits until they are on record.
    pub async fn take(&mut self, step: &Step) -> Result<()> {
        let world = self.recorder.world();
        for edit in (step.edits)(&world) {
            let (kind, stored) = match edit {
                Edit::Create(kind, name, object) => {
                    (kind, self.lab.of(kind).create(&name, object).await?)
                }
                Edit::Patch(kind, name, patch) => {
                    (kind, self.lab.of(kind).patch(&name, patch).await?)
                }
                Edit::PatchStatus(kind, name, status) => (
                    kind,
                    self.lab
                        .of(kind)
                        .patch_subresource(&name, "status", json!({"status": status}))
                        .await?,
                ),
                Edit::Delete(kind, name) => {
                    let uid = world
                        .get(kind, &name)
                        .with_context(|| format!("there is no {name} to delete"))?
                        .uid();
                    self.harmed.insert(uid.to_owned());
                    self.lab.of(kind).delete(&name).await?;
                    self.recorder
                        .until_seen(kind, &name, |seen| {
                            seen.object.uid() == uid
                                && (seen.removed || seen.object.is_terminating())
                        })
                        .await?;
                    continue;
                }
            };
            self.recorder
                .until_seen(kind, stored.name(), |seen| {
                    version(&seen.object) >= version(&stored)
                })
                .await?;
        }
        Ok(())
    }

    /// Waits until the controller has done what the steps so far ask of it.
    pub async fn until_settled(&self) -> Result<()> {
        poll("the controller to settle", || async {
            Ok((self.subject.is_settled)(&self.recorder.world()).then_some(()))
        })
        .await
    }

    /// Checks the invariants on every version that has been stored so far.
    pub async fn check_invariants(&self) -> Result<()> {
        invariant::check(&self.subject, &self.recorder.changes().await?, &self.harmed)
    }
}

/// What a run that passed has shown.
pub(super) struct Outcome {
    /// What users could see at each point of rest.
    pub(super) sights: Vec<Value>,
    /// The numbers of its writes, after those of a prelude.
    pub(super) writes: Range<usize>,
}

pub(super) struct Run<'a> {
    scenario: &'a Scenario,
    driver: Driver,
    proxy: Proxy,
    controller: Process,
    sights: Vec<Value>,
    prelude_writes: usize,
}

impl<'a> Run<'a> {
    /// Runs `scenario` in a new namespace beside `lab`, with `faults`. Each point of rest must look as
    /// in `undisturbed`, if that is given. Also returns how many of the faults met their write.
    pub(super) async fn play(
        lab: &Lab,
        subject: &Subject,
        scenario: &'a Scenario,
        faults: &[(usize, Fault)],
        undisturbed: Option<&Outcome>,
    ) -> (Result<Outcome>, usize) {
        let mut run = match Self::prepare(lab, subject, scenario).await {
            Ok(run) => run,
            Err(error) => return (Err(error.context("the run could not be set up")), 0),
        };
        run.proxy.schedule(faults);
        let is_comparable = !faults.iter().any(|(_, fault)| fault.changes_the_outcome());
        let ended = run.take_steps(undisturbed.filter(|_| is_comparable)).await;
        // A broken invariant comes first, as it is usually why a run went astray.
        let verdict = run.driver.check_invariants().await.and(ended);
        let requests = run.proxy.requests();
        let story = || {
            requests
                .iter()
                .take(150)
                .map(|request| format!("\n      {request}"))
                .collect::<String>()
        };
        let outcome = verdict.map(|()| Outcome {
            writes: run.prelude_writes..run.proxy.writes(),
            sights: run.sights,
        });
        let injected = requests
            .iter()
            .filter(|request| request.fault.is_some())
            .count();
        (
            outcome.map_err(|error| anyhow!("{error:#}\n    Its requests:{}", story())),
            injected,
        )
    }

    async fn prepare(lab: &Lab, subject: &Subject, scenario: &'a Scenario) -> Result<Self> {
        let lab = Lab::create(lab.cluster.clone(), lab.binaries.clone()).await?;
        let (driver, proxy) = (Driver::new(&lab, subject).await?, Proxy::start(&lab).await?);
        let controller = proxy.spawn(subject.binary, subject.flags)?.ready().await?;
        Ok(Self {
            scenario,
            driver,
            proxy,
            controller,
            sights: Vec::new(),
            prelude_writes: 0,
        })
    }

    async fn take_steps(&mut self, undisturbed: Option<&Outcome>) -> Result<()> {
        let steps = &self.scenario.steps;
        for (position, step) in steps.iter().enumerate() {
            if step.unattended {
                self.proxy.kill();
                self.controller.exit().await?;
            }
            self.driver
                .take(step)
                .await
                .with_context(|| format!("cannot {}", step.description))?;
            let next = steps.get(position + 1);
            if next.is_some_and(|next| next.immediate) {
                continue;
            }
            let expected = undisturbed.map(|undisturbed| &undisturbed.sights[self.sights.len()]);
            // The undisturbed run sets the standard, so it must be at rest whenever it is looked at.
            let sight = self
                .rest(
                    expected,
                    next.is_none_or(|next| next.ends_main) || undisturbed.is_none(),
                )
                .await;
            self.sights.push(
                sight.with_context(|| format!("after step {position} ({})", step.description))?,
            );
            if step.prelude {
                self.prelude_writes = self.proxy.writes();
            }
        }
        Ok(())
    }

    async fn rest(&mut self, expected: Option<&Value>, wholly: bool) -> Result<Value> {
        let mut sight = self.settle(expected).await?;
        // A fault now would be mistaken for restlessness.
        self.proxy.suspend(wholly);
        if wholly {
            self.proxy.heal();
            poll("a relist after the cut", || async {
                Ok((!self.proxy.awaits_relist() || self.proxy.has_killed()).then_some(()))
            })
            .await?;
        }
        if !self.proxy.deliver_withheld().await?.is_empty() || wholly {
            self.driver.recorder.changes().await?;
            sight = self.settle(expected).await?;
        }
        if wholly {
            self.fall_quiet().await?;
            self.driver.recorder.changes().await?;
            sight = self.settle(expected).await?;
        }
        self.proxy.suspend(false);
        Ok(sight)
    }

    /// Plays the kubelet for the controller, which it restarts, and ends a lasting fault once nothing
    /// more happens under it. Until then the fault goes on, also into the next step.
    async fn settle(&mut self, expected: Option<&Value>) -> Result<Value> {
        let subject = &self.driver.subject;
        let (began, mut healthy_at) = (Instant::now(), Instant::now());
        let mut judged = None;
        loop {
            if self.proxy.has_killed() {
                self.controller.exit().await?;
                self.controller = self.proxy.spawn(subject.binary, subject.flags)?;
            }
            ensure!(
                !self.controller.has_exited()? || self.proxy.has_killed(),
                "the controller has exited"
            );
            let length = self.driver.recorder.length();
            if judged.replace(length) != Some(length) {
                let world = self.driver.recorder.world();
                let sight = (subject.is_settled)(&world).then(|| self.sight(&world));
                if let Some(sight) =
                    sight.filter(|sight| expected.is_none_or(|expected| sight == expected))
                {
                    return Ok(sight);
                }
            }
            let mut limit = subject.lull;
            if self.proxy.awaits_retry() {
                limit += RETRY_TIMEOUT;
            }
            if !self.proxy.is_impaired() {
                healthy_at = Instant::now();
            } else if healthy_at.elapsed().min(self.driver.recorder.stillness()) > limit {
                self.proxy.heal();
            }
            if began.elapsed() > TIMEOUT {
                let world = self.driver.recorder.world();
                let how = if (subject.is_settled)(&world) {
                    "it settled differently"
                } else {
                    "it did not settle"
                };
                bail!(
                    "{how}\n    seen:     {}\n    expected: {}",
                    self.sight(&world),
                    expected.unwrap_or(&Value::Null)
                );
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    fn sight(&self, world: &World) -> Value {
        let subject = &self.driver.subject;
        let immediate = self.scenario.steps.iter().any(|step| step.immediate);
        json!([
            (subject.state)(world),
            (!immediate).then(|| (subject.traces)(world))
        ])
    }

    /// Waits for a pass that, though provoked, writes nothing and asks for no other.
    async fn fall_quiet(&mut self) -> Result<()> {
        let kind = self.driver.subject.watched[0];
        let began = Instant::now();
        for poke in 0_u32.. {
            self.controller.until_idle(0.0).await?;
            let (writes, before) = (self.proxy.writes(), self.controller.reconciles().await?);
            let exists = self.driver.recorder.world().get(kind, MAIN).is_some();
            if exists {
                let poke = format!("{}.{poke}", self.sights.len());
                self.driver
                    .lab
                    .of(kind)
                    .patch(MAIN, json!({"metadata": {"annotations": {"poked": poke}}}))
                    .await?;
            }
            self.controller
                .until_idle(before.all + f64::from(exists))
                .await?;
            if self.proxy.writes() == writes
                && self.controller.reconciles().await?.requeued == before.requeued
            {
                break;
            }
            ensure!(
                began.elapsed() < TIMEOUT / 3,
                "the controller does not fall quiet"
            );
        }
        Ok(())
    }
}
