//! The reconcile loop. One reconcile is a series of rounds, each of which observes, decides and writes.
//! After the last round, the loop stores the status and publishes the warnings.

pub(crate) mod events;
mod name_watches;
mod status;
#[cfg(test)]
mod tests;
mod workers;

use std::{collections::HashMap, sync::Arc, time::Duration};

use drover_core::{conditions::Cause, meta::MetaExt, text::error_chain};
use events::{EventState, Events};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use name_watches::NameWatches;
use parking_lot::Mutex;
use status::{StatusState, StatusStore};
use tokio::time::Instant;
use tracing::{debug, warn};
pub(crate) use workers::AnyReconciler;

use crate::{
    Controller, ControllerBuilder, Failure, FailureReason, Key, Plan, StatusUpdate,
    cache::Decoded,
    clock::Clock,
    error::retry_after,
    reasons::{FAILED_READ, INVALID_OBJECT},
    workqueue::Priority,
    write::{Caches, Executor, RETRY, Retries, WriteTarget},
};

/// An object with a later deadline is requeued after this time, in case the system clock has been changed.
const LONGEST_REQUEUE_DELAY: Duration = Duration::from_secs(3600);
/// A failing read is reported once it has outlasted a short outage, which takes about 10 s of retries.
const FAILED_READS_BEFORE_WARNING: u32 = 8;

/// What all reconcilers of a process share.
#[derive(Clone)]
pub(crate) struct Environment {
    pub(crate) caches: Caches,
    pub(crate) events: Events,
    pub(crate) clock: Clock,
    /// Whether statuses are debounced and reconciles are rate-limited. Only tests turn that off.
    pub(crate) is_rate_limited: bool,
}

/// A controller, and the state of its reconciles.
pub(crate) struct Reconciler<C: Controller> {
    controller: C,
    config: Arc<ControllerBuilder<C::Object>>,
    env: Environment,
    statuses: StatusStore<C::Object>,
    /// The state of each object that has any, and is not being reconciled.
    states: Mutex<HashMap<Key, ObjectState>>,
}

/// The state of one object that is kept between reconciles. Losing it, as in a restart, does no harm.
#[derive(Default)]
struct ObjectState {
    uid: String,
    generation: Option<i64>,
    retries: Retries,
    unconfirmed_writes: Vec<WriteTarget>,
    name_watches: NameWatches,
    status: StatusState,
    events: EventState,
    /// How many reconciles in a row have ended before a decision.
    aborts: u32,
}

impl ObjectState {
    /// Whether a later reconcile would do the same without this state.
    fn is_empty(&self) -> bool {
        self.retries.is_empty()
            && self.unconfirmed_writes.is_empty()
            && self.name_watches.is_empty()
            && self.status == StatusState::default()
            && self.events == EventState::default()
            && self.aborts == 0
    }
}

/// How a reconcile has ended, for an object that still exists.
#[derive(Default)]
struct ReconcileResult {
    requeue_at: Option<Instant>,
    /// Whether the reconcile reached its limit of writes or rounds before the work was done.
    is_unfinished: bool,
    /// Whether something has failed in this reconcile.
    has_failed: bool,
    /// Whether a failure of this or an earlier reconcile waits for its retry.
    is_failing: bool,
    has_written: bool,
    /// The CPU time of the last round's decision, and of comparing its status with the stored one.
    cpu: Duration,
}

/// The result of one round's decision.
struct Round<K> {
    plan: Plan,
    /// Whether the plan has writes that can be sent now, because no back-off delays them.
    has_writes: bool,
    /// The status, if this is the last round.
    status: Option<StatusUpdate<K>>,
}

impl<C: Controller> Reconciler<C> {
    pub(crate) fn new(
        controller: C,
        config: Arc<ControllerBuilder<C::Object>>,
        env: Environment,
    ) -> Self {
        let statuses = StatusStore::new(
            config.objects.clone(),
            env.clock.clone(),
            env.is_rate_limited,
        );
        Self {
            controller,
            config,
            env,
            statuses,
            states: Mutex::default(),
        }
    }

    /// Returns `None` if the object is gone, or is not this replica's.
    async fn reconcile(
        &self,
        key: &Key,
        state: &mut ObjectState,
        write_limit: usize,
    ) -> Option<ReconcileResult> {
        let Environment { caches, clock, .. } = &self.env;
        let reference = self.begin(key, state)?;
        let mut executor = Executor::new(
            caches,
            clock,
            key,
            &mut state.retries,
            &mut state.unconfirmed_writes,
        );
        executor.write_limit = write_limit;
        let mut sent_for_generation = None;
        let (object, round, status, cpu) = loop {
            if let Err(error) = executor.confirm_writes().await {
                return Some(self.abort_after(&error, &reference, state).await);
            }
            self.config.queue.drop_pending_request(key);
            for target in state.name_watches.take_freed() {
                executor.retries.remove_target(&target);
            }
            let Some(current) = self
                .current(key)
                .filter(|current| current.uid_str() == state.uid)
            else {
                // The object may have been recreated with another UID, and the new object needs a
                // reconcile of its own.
                if self.current(key).is_some() {
                    self.config.queue.add(key.clone(), Priority::Low);
                }
                return None;
            };
            let object = match current.0 {
                Ok(object) => object,
                Err(undecodable) => {
                    return Some(self.skip_undecodable(key, &reference, &undecodable.fault, state));
                }
            };
            let generation = object.meta().generation;
            if std::mem::replace(&mut state.generation, generation) != generation {
                // The edit may have removed the cause of a failure.
                *executor.retries = Retries::default();
                state.status.retry_now();
            }
            let has_budget = executor.has_budget();
            let cpu_before = clock.cpu_time();
            let mut round = self.decide(key, &object, executor.retries, has_budget);
            if let Some(status) = round.status.take() {
                break (
                    object,
                    round,
                    status,
                    clock.cpu_time().saturating_sub(cpu_before),
                );
            }
            sent_for_generation = Some(generation);
            let is_spec_unchanged = || {
                self.current(key).is_some_and(|now| {
                    now.uid_str() == state.uid && now.meta().generation == generation
                })
            };
            executor.execute(round.plan.groups, is_spec_unchanged).await;
            for (type_, event) in executor.events.drain(..) {
                self.publish(&reference, &mut state.events, type_, &event);
            }
        };
        let mut outcome = ReconcileResult {
            requeue_at: round
                .plan
                .requeue_at
                .map(|deadline| self.instant_of(deadline)),
            is_unfinished: round.has_writes,
            has_failed: executor.has_failed,
            has_written: executor.writes > 0,
            is_failing: false,
            cpu,
        };
        // A status has an `observedGeneration`, so the status is stored only if that generation of
        // the spec needs no writes, or some of its writes were sent.
        if !round.has_writes || sent_for_generation == Some(state.generation) {
            self.statuses
                .store(&object, status, state, &mut outcome)
                .await;
        }
        self.finish(key, &reference, round.plan.warnings, state, &mut outcome);
        Some(outcome)
    }

    /// Prepares `state` for a reconcile. Returns `None` if the object is gone.
    fn begin(&self, key: &Key, state: &mut ObjectState) -> Option<ObjectReference> {
        let object = self.current(key)?;
        if state.uid != object.uid_str() {
            *state = ObjectState {
                uid: object.uid_str().to_owned(),
                ..ObjectState::default()
            };
            self.cancel_tasks(key);
        }
        state.retries.expire(self.env.clock.instant());

        Some(object.object_ref(&()))
    }

    /// Observes and decides once, and brings the background tasks in line with the plan.
    fn decide(
        &self,
        key: &Key,
        object: &Arc<C::Object>,
        retries: &mut Retries,
        has_budget: bool,
    ) -> Round<C::Object> {
        let observed = self.controller.observe(object.clone());
        let now = self.env.clock.now();
        loop {
            let failures = retries.failures().to_vec();
            let decision = C::decide(&observed, &failures, now);
            let mut plan = C::plan(&observed, &decision);
            let has_writes = plan.groups.iter().any(|group| {
                group
                    .writes
                    .iter()
                    .any(|write| !retries.delays(write, group.is_slow_start))
            });
            if !has_writes {
                let obsolete = Self::obsolete_failures(&observed, &failures, &plan, now);
                if !obsolete.is_empty() {
                    retries.remove(|failure| obsolete.contains(&failure));
                    continue;
                }
            }
            for (task_type, tasks) in &self.config.tasks {
                tasks.sync(key, plan.tasks.remove(task_type));
            }
            self.controller.record_metrics(&observed, &decision);
            let is_last = !has_writes || !has_budget;
            let status = is_last.then(|| C::status(&observed, &decision));
            return Round {
                plan,
                has_writes,
                status,
            };
        }
    }

    /// The failures of writes that are no longer wanted. A write that is missing from `plan` may
    /// still be wanted, because a controller can leave out a write that has failed. So a write also
    /// counts as wanted if the controller would plan it had nothing failed, or would plan it as the
    /// fallback for a wanted write that has failed.
    fn obsolete_failures<'a>(
        observed: &C::Observed,
        failures: &'a [Failure],
        plan: &Plan,
        now: Timestamp,
    ) -> Vec<&'a Failure> {
        let is_in = |plan: &Plan, failure| {
            plan.writes()
                .any(|write| write.failure(std::slice::from_ref(failure)).is_some())
        };
        let mut obsolete: Vec<_> = failures
            .iter()
            .filter(|failure| !is_in(plan, failure))
            .collect();
        let mut wanted = Vec::new();
        while !obsolete.is_empty() {
            let plan = C::plan(observed, &C::decide(observed, &wanted, now));
            let known = wanted.len();
            for failure in failures {
                if is_in(&plan, failure) && !wanted.contains(failure) {
                    wanted.push(failure.clone());
                }
            }
            if wanted.len() == known {
                break;
            }
            obsolete.retain(|failure| !wanted.contains(failure));
        }
        obsolete
    }

    /// Publishes the new warnings, and schedules the retries.
    fn finish(
        &self,
        key: &Key,
        reference: &ObjectReference,
        mut warnings: Vec<Cause>,
        state: &mut ObjectState,
        outcome: &mut ReconcileResult,
    ) {
        warnings.extend(state.status.warning());
        self.warn(reference, &mut state.events, warnings);
        state.retries.report(|failure| {
            // Throttling is not the object's fault, and an event would add to the load.
            failure.reason == FailureReason::Throttled
                || self.publish_warning(reference, &mut state.events, &failure.cause)
        });
        state.name_watches.sync(
            state.retries.taken_names(),
            key,
            &self.env.caches,
            &self.config.queue,
        );
        let retry_at = state.retries.finish_reconcile();
        outcome.is_failing |= retry_at.is_some();
        outcome.requeue_by(retry_at);
        state.aborts = 0;
    }

    fn skip_undecodable(
        &self,
        key: &Key,
        reference: &ObjectReference,
        fault: &str,
        state: &mut ObjectState,
    ) -> ReconcileResult {
        let message = format!(
            "the object cannot be read, and is left alone until this is corrected: {fault}"
        );
        self.warn(
            reference,
            &mut state.events,
            vec![Cause::new(INVALID_OBJECT, message)],
        );
        self.cancel_tasks(key);
        ReconcileResult::default()
    }

    /// Ends a reconcile that cannot find out whether an earlier write was applied.
    async fn abort_after(
        &self,
        error: &kube::Error,
        reference: &ObjectReference,
        state: &mut ObjectState,
    ) -> ReconcileResult {
        log_failure(state.aborts, &error_chain(error));
        if let Some(wait) = retry_after(error) {
            self.env.clock.sleep(wait).await;
        } else if state.aborts == FAILED_READS_BEFORE_WARNING {
            let message = format!(
                "cannot check whether an earlier write was applied: {}",
                error_chain(error)
            );
            self.publish_warning(
                reference,
                &mut state.events,
                &Cause::new(FAILED_READ, message),
            );
        }
        self.abort(state)
    }

    fn abort(&self, state: &mut ObjectState) -> ReconcileResult {
        let requeue_at = Some(self.env.clock.instant() + RETRY.delay(state.aborts));
        state.aborts = state.aborts.saturating_add(1);
        ReconcileResult {
            requeue_at,
            has_failed: true,
            is_failing: true,
            ..ReconcileResult::default()
        }
    }

    fn cancel_tasks(&self, key: &Key) {
        for (_, tasks) in &self.config.tasks {
            tasks.sync(key, None);
        }
    }

    fn current(&self, key: &Key) -> Option<Decoded<C::Object>> {
        self.config
            .objects
            .decoded(key)
            .filter(|object| self.config.selects(object))
    }

    fn instant_of(&self, deadline: Timestamp) -> Instant {
        let delay =
            Duration::try_from(deadline.duration_since(self.env.clock.now())).unwrap_or_default();
        self.env.clock.instant() + delay.min(LONGEST_REQUEUE_DELAY)
    }
}

impl ReconcileResult {
    fn requeue_by(&mut self, time: Option<Instant>) {
        self.requeue_at = self.requeue_at.into_iter().chain(time).min();
    }
}

/// Only the first failure in a row is logged as a warning, because an outage fails every retry alike.
fn log_failure(earlier_failures: u32, error: &str) {
    if earlier_failures == 0 {
        warn!(error, "the reconcile failed; retrying");
    } else {
        debug!(error, "the reconcile failed again");
    }
}
