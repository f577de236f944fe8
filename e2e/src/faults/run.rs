//! Runs a [`Scenario`] once, with some faults, and compares its states with those of the
//! undisturbed run, which is the run without faults.
//!
//! A state is settled when the controller has done all that the steps so far ask of it. A lasting
//! fault, such as an outage, stays in force until the harness ends the fault.

use std::{
    collections::HashSet,
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::{
    Edit, Fault, NamespaceState, PARENT, Proxy, Recorder, Scenario, Step, Subject, containers,
    invariant, recorder::version,
};
use crate::{
    Json, Process, TestEnv,
    kinds::{NODE, POOL, SNAPSHOT},
    poll,
};

/// The timeout for settling. It is short, because a run takes a few seconds and a sweep may have
/// many runs that fail.
const TIMEOUT: Duration = Duration::from_secs(45);

/// How much longer a lasting 403 or 429 stays in force while the controller has not retried a
/// write. No retry comes if the write is no longer needed.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs a scenario's steps in a namespace, and records the objects there. The caller runs the
/// controller.
pub struct Driver {
    subject: Subject,
    env: TestEnv,
    recorder: Recorder,
    deleted_by_scenario: HashSet<String>,
    _containers: Option<JoinSet<()>>,
}

impl Driver {
    /// Starts to record an empty namespace.
    pub async fn new(env: &TestEnv, subject: &Subject) -> Result<Self> {
        let recorder = Recorder::start(env, [subject.watched, subject.recorded].concat()).await?;
        let needs_containers =
            subject.watched.contains(&POOL) || subject.watched.contains(&SNAPSHOT);
        let _containers = if needs_containers {
            Some(containers::start(env).await?)
        } else {
            None
        };
        Ok(Self {
            subject: subject.clone(),
            env: env.clone(),
            recorder,
            deleted_by_scenario: HashSet::new(),
            _containers,
        })
    }

    /// Sends a step's writes, and waits until the recorder has seen them.
    pub async fn run_step(&mut self, step: &Step) -> Result<()> {
        let namespace = self.recorder.namespace();
        for edit in (step.edits)(&namespace) {
            let (kind, stored) = match edit {
                Edit::Create(kind, name, object) => {
                    (kind, self.env.api(kind).create(&name, object).await?)
                }
                Edit::Patch(kind, name, patch) => {
                    (kind, self.env.api(kind).patch(&name, patch).await?)
                }
                Edit::PatchStatus(kind, name, status) => (
                    kind,
                    self.env
                        .api(kind)
                        .patch_subresource(&name, "status", json!({"status": status}))
                        .await?,
                ),
                Edit::PatchNode(name, patch) => {
                    let nodes = self.env.cluster_api(NODE);
                    // The create fails if the Node exists, and otherwise the patch reports the error.
                    let _ = nodes.create(name, json!({})).await;
                    nodes.patch(name, patch).await?;
                    continue;
                }
                Edit::Delete(kind, name) => {
                    let uid = namespace
                        .get(kind, &name)
                        .with_context(|| format!("there is no {name} to delete"))?
                        .uid();
                    self.deleted_by_scenario.insert(uid.to_owned());
                    self.env.api(kind).delete(&name).await?;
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
            Ok((self.subject.is_settled)(&self.recorder.namespace()).then_some(()))
        })
        .await
    }

    /// Checks the invariants on every version that has been stored so far.
    pub async fn check_invariants(&self) -> Result<()> {
        invariant::check(
            &self.subject,
            &self.recorder.changes().await?,
            &self.deleted_by_scenario,
        )
    }
}

/// The result of a run that passed.
pub(super) struct RunOutcome {
    /// What users could see each time that the controller had settled.
    pub(super) states: Vec<Value>,
    /// The numbers of the run's writes, without those of a setup step.
    pub(super) writes: Range<usize>,
}

pub(super) struct ScenarioRun<'a> {
    scenario: &'a Scenario,
    driver: Driver,
    proxy: Proxy,
    controller: Process,
    states: Vec<Value>,
    setup_writes: usize,
}

impl<'a> ScenarioRun<'a> {
    /// Runs `scenario` with `faults` in a new namespace of `env`'s cluster. Each settled state must
    /// equal the one in `undisturbed`, if that is given. Also returns how many of the faults were
    /// injected.
    pub(super) async fn execute(
        env: &TestEnv,
        subject: &Subject,
        scenario: &'a Scenario,
        faults: &[(usize, Fault)],
        undisturbed: Option<&RunOutcome>,
    ) -> (Result<RunOutcome>, usize) {
        let mut run = match Self::prepare(env, subject, scenario).await {
            Ok(run) => run,
            Err(error) => return (Err(error.context("the run could not be set up")), 0),
        };
        run.proxy.schedule(faults);
        let loses_data = faults.iter().any(|(_, fault)| fault.changes_the_outcome());
        let expected = if loses_data { None } else { undisturbed };
        let ended = run.run_steps(expected).await;
        // A broken invariant is reported first, because it is usually the cause of a wrong end
        // state.
        let result = run.driver.check_invariants().await.and(ended);
        let requests = run.proxy.requests();
        let request_log = || {
            requests
                .iter()
                .take(150)
                .map(|request| format!("\n      {request}"))
                .collect::<String>()
        };
        let outcome = result.map(|()| RunOutcome {
            writes: run.setup_writes..run.proxy.writes(),
            states: run.states,
        });
        let injected = requests
            .iter()
            .filter(|request| request.fault.is_some())
            .count();
        (
            outcome.map_err(|error| anyhow!("{error:#}\n    Its requests:{}", request_log())),
            injected,
        )
    }

    async fn prepare(env: &TestEnv, subject: &Subject, scenario: &'a Scenario) -> Result<Self> {
        let env = TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?;
        let (driver, proxy) = (Driver::new(&env, subject).await?, Proxy::start(&env).await?);
        let controller = proxy.spawn(subject.binary, subject.flags)?.ready().await?;
        Ok(Self {
            scenario,
            driver,
            proxy,
            controller,
            states: Vec::new(),
            setup_writes: 0,
        })
    }

    async fn run_steps(&mut self, undisturbed: Option<&RunOutcome>) -> Result<()> {
        let steps = &self.scenario.steps;
        for (position, step) in steps.iter().enumerate() {
            if step.while_down {
                self.proxy.kill();
                self.controller.exit().await?;
            }
            self.driver
                .run_step(step)
                .await
                .with_context(|| format!("cannot {}", step.description))?;
            let next = steps.get(position + 1);
            if next.is_some_and(|next| next.immediate) {
                continue;
            }
            let expected = undisturbed.map(|undisturbed| &undisturbed.states[self.states.len()]);
            // The undisturbed run provides the expected states, so its controller must be idle
            // whenever a state is read.
            let must_stop_writing =
                next.is_none_or(|next| next.deletes_parent) || undisturbed.is_none();
            let state = self.finish_step(expected, must_stop_writing).await;
            self.states.push(
                state.with_context(|| format!("after step {position} ({})", step.description))?,
            );
            if step.is_setup {
                self.setup_writes = self.proxy.writes();
            }
        }
        Ok(())
    }

    /// Waits for the settled state after a step, and returns that state. With `must_stop_writing`,
    /// also ends all faults and checks that further reconciles write nothing.
    async fn finish_step(
        &mut self,
        expected: Option<&Value>,
        must_stop_writing: bool,
    ) -> Result<Value> {
        let mut state = self.settle(expected).await?;
        if must_stop_writing {
            // No further fault is injected, because its retries would look like a controller that
            // never stops writing.
            self.proxy.suspend_faults();
            self.proxy.end_lasting_faults();
            poll(
                "the controller to list again after a dropped watch",
                || async {
                    Ok((!self.proxy.awaits_relist() || self.proxy.has_killed()).then_some(()))
                },
            )
            .await?;
        }
        if !self.proxy.deliver_withheld().await?.is_empty() || must_stop_writing {
            self.driver.recorder.changes().await?;
            state = self.settle(expected).await?;
        }
        if must_stop_writing {
            self.until_no_writes().await?;
            self.driver.recorder.changes().await?;
            state = self.settle(expected).await?;
        }
        self.proxy.resume_faults();
        Ok(state)
    }

    /// Waits until the state is settled and as `expected`. Restarts a killed controller, and ends a
    /// lasting fault once no object has changed for the subject's quiet period. A fault that does
    /// not keep the state from settling continues into the next step.
    async fn settle(&mut self, expected: Option<&Value>) -> Result<Value> {
        let subject = &self.driver.subject;
        let (began, mut healthy_at) = (Instant::now(), Instant::now());
        let mut checked_changes = None;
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
            if checked_changes.replace(length) != Some(length) {
                let namespace = self.driver.recorder.namespace();
                let state =
                    (subject.is_settled)(&namespace).then(|| self.visible_state(&namespace));
                if let Some(state) =
                    state.filter(|state| expected.is_none_or(|expected| state == expected))
                {
                    return Ok(state);
                }
            }
            let mut limit = subject.quiet_period;
            if self.proxy.awaits_retry() {
                limit += RETRY_TIMEOUT;
            }
            if !self.proxy.has_lasting_fault() {
                healthy_at = Instant::now();
            } else if healthy_at
                .elapsed()
                .min(self.driver.recorder.since_last_change())
                > limit
            {
                self.proxy.end_lasting_faults();
            }
            if began.elapsed() > TIMEOUT {
                let namespace = self.driver.recorder.namespace();
                let problem = if (subject.is_settled)(&namespace) {
                    "it settled differently"
                } else {
                    "it did not settle"
                };
                bail!(
                    "{problem}\n    seen:     {}\n    expected: {}",
                    self.visible_state(&namespace),
                    expected.unwrap_or(&Value::Null)
                );
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    fn visible_state(&self, namespace: &NamespaceState) -> Value {
        let subject = &self.driver.subject;
        let immediate = self.scenario.steps.iter().any(|step| step.immediate);
        json!([
            (subject.state)(namespace),
            (!immediate).then(|| (subject.side_effects)(namespace))
        ])
    }

    /// Triggers reconciles until one of them writes nothing and is not requeued.
    async fn until_no_writes(&mut self) -> Result<()> {
        let kind = self.driver.subject.watched[0];
        let began = Instant::now();
        for attempt in 0_u32.. {
            self.controller.until_idle_after_reconciles(0.0).await?;
            let (writes, before) = (self.proxy.writes(), self.controller.reconciles().await?);
            let exists = self.driver.recorder.namespace().get(kind, PARENT).is_some();
            if exists {
                let attempt = format!("{}.{attempt}", self.states.len());
                self.driver
                    .env
                    .api(kind)
                    .patch(
                        PARENT,
                        json!({"metadata": {"annotations": {"touched": attempt}}}),
                    )
                    .await?;
            }
            self.controller
                .until_idle_after_reconciles(before.all + f64::from(exists))
                .await?;
            if self.proxy.writes() == writes
                && self.controller.reconciles().await?.requeued == before.requeued
            {
                break;
            }
            ensure!(
                began.elapsed() < TIMEOUT / 3,
                "the controller does not stop writing"
            );
        }
        Ok(())
    }
}
