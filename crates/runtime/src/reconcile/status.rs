//! Stores the status of a reconcile, at once or after a debounce.

use std::{collections::HashMap, time::Duration};

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    status::{self, StatusWriter, Summary},
    text::error_chain,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{ObjectState, ReconcileResult, log_failure};
use crate::{
    Cache, FailureReason, Key, StatusUpdate, View,
    clock::Clock,
    error::retry_after,
    reasons::FAILED_UPDATE_STATUS,
    spec::LIMIT_EXCEEDED,
    status_update::NewStatus,
    write::{RETRY, WriteTarget},
};

/// The debounce interval is this many times as long as the last status write took. The API server stores
/// and sends out the whole object for each write, so a large object is written less often.
const INTERVAL_PER_WRITE_TIME: u32 = 20;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
/// With N statuses of this size changing, the interval of each is N times as long. Otherwise a few large
/// objects would keep the API server busy.
const LARGE_STATUS_BYTES: usize = 16 * 1024;
const LONGEST_SHARED_INTERVAL: Duration = Duration::from_secs(30);

/// The state of one object's status writes, which is kept between reconciles.
#[derive(Default, PartialEq)]
pub(super) struct StatusState {
    debounce_until: Option<Instant>,
    /// The writes that have failed in a row.
    failures: u32,
    retry_at: Option<Instant>,
    refusal: Option<Cause>,
}

impl StatusState {
    pub(super) fn retry_now(&mut self) {
        self.retry_at = None;
    }

    /// Why the API server refuses the status. The refusal is published as an event, because it
    /// cannot be stored in the status.
    pub(super) fn warning(&self) -> Option<Cause> {
        self.refusal.clone()
    }
}

struct DueStatus<K> {
    status: Box<dyn NewStatus<K>>,
    bytes: usize,
}

/// Writes the statuses of one controller.
pub(super) struct StatusStore<K> {
    objects: Cache<K>,
    writer: StatusWriter,
    clock: Clock,
    is_rate_limited: bool,
    /// When the debounce interval of each large status ends.
    large: Mutex<HashMap<Key, Instant>>,
}

impl<K: View> StatusStore<K> {
    pub(super) fn new(objects: Cache<K>, clock: Clock, is_rate_limited: bool) -> Self {
        Self {
            objects,
            writer: StatusWriter::default(),
            clock,
            is_rate_limited,
            large: Mutex::default(),
        }
    }

    pub(super) async fn store(
        &self,
        object: &K,
        update: StatusUpdate<K>,
        state: &mut ObjectState,
        outcome: &mut ReconcileResult,
    ) {
        if state
            .status
            .retry_at
            .is_none_or(|at| at <= self.clock.instant())
        {
            match self
                .write_if_due(object, update, &mut state.status, outcome)
                .await
            {
                Ok(()) => {
                    let debounce_until = state.status.debounce_until;
                    state.status = StatusState {
                        debounce_until,
                        ..StatusState::default()
                    };
                }
                Err(error) => {
                    outcome.has_failed = true;
                    self.back_off(object, &error, state).await;
                }
            }
        }
        outcome.is_failing |= state.status.retry_at.is_some();
        outcome.requeue_by(state.status.retry_at);
    }

    async fn write_if_due(
        &self,
        object: &K,
        update: StatusUpdate<K>,
        state: &mut StatusState,
        outcome: &mut ReconcileResult,
    ) -> Result<(), status::Error> {
        let (start, cpu_before) = (self.clock.instant(), self.clock.cpu_time());
        let due = self.due_status(object, update, state, outcome);
        outcome.cpu += self.clock.cpu_time().saturating_sub(cpu_before);
        if let Some(DueStatus { status, bytes }) = due? {
            outcome.has_written = true;
            status.write(&self.objects, &self.writer, object).await?;
            state.debounce_until = Some(self.debounce_until(&Key::of(object), bytes, start));
        }
        Ok(())
    }

    /// Returns the status if it has to be written now. If it is debounced, the object is requeued instead.
    fn due_status(
        &self,
        object: &K,
        update: StatusUpdate<K>,
        state: &StatusState,
        outcome: &mut ReconcileResult,
    ) -> serde_json::Result<Option<DueStatus<K>>> {
        let now = self.clock.instant();
        let is_debounced = self.is_rate_limited
            && state.debounce_until.is_some_and(|until| until > now)
            && update
                .debounce
                .is_some_and(|(new, stored)| self.pruned(stored(object)) == self.pruned(Some(new)));
        if is_debounced && update.is_costly {
            outcome.requeue_by(state.debounce_until);
            return Ok(None);
        }
        let Some(status) = update
            .status
            .map(|status| status())
            .filter(|it| !it.is_stored_in(object))
        else {
            return Ok(None);
        };
        // A status is serialized only when its write is due, so that its size does not add to each reconcile. If the
        // CRD prunes fields, only the JSON shows whether there is anything to write.
        if is_debounced && !self.writer.has_schema_limits() {
            outcome.requeue_by(state.debounce_until);
            return Ok(None);
        }
        let [old, new] = status.old_and_new(object)?;
        if !self.differ(&old, &new, update.ignored_field)? {
            return Ok(None);
        }
        if is_debounced {
            outcome.requeue_by(state.debounce_until);
            return Ok(None);
        }
        let bytes = new.len();
        Ok(Some(DueStatus { status, bytes }))
    }

    /// Whether two statuses differ in anything that the installed CRD stores, apart from the field
    /// `ignored`.
    fn differ(&self, old: &str, new: &str, ignored: Option<&str>) -> serde_json::Result<bool> {
        if ignored.is_none() && !self.writer.has_schema_limits() {
            return Ok(old != new);
        }
        let comparable = |status: &str| {
            let mut status: Value = serde_json::from_str(status)?;
            self.writer.prune(&mut status);
            if let Some((fields, ignored)) = status.as_object_mut().zip(ignored) {
                fields.remove(ignored);
            }
            serde_json::Result::Ok(status)
        };
        Ok(comparable(old)? != comparable(new)?)
    }

    /// The parts of `summary` that the installed CRD stores.
    fn pruned(&self, summary: Option<Summary>) -> Value {
        let mut summary = json!(summary);
        self.writer.prune(&mut summary);
        summary
    }

    /// The end of the debounce interval after a write of `bytes` that began at `start`.
    fn debounce_until(&self, key: &Key, bytes: usize, start: Instant) -> Instant {
        let now = self.clock.instant();
        let interval =
            ((now - start) * INTERVAL_PER_WRITE_TIME).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        if bytes < LARGE_STATUS_BYTES {
            return now + interval;
        }
        let mut large = self.large.lock();
        large.retain(|other, until| other != key && *until > now);
        let count = u32::try_from(large.len() + 1).unwrap_or(u32::MAX);
        let until = now + interval.saturating_mul(count).min(LONGEST_SHARED_INTERVAL);
        large.insert(key.clone(), until);
        until
    }

    async fn back_off(&self, object: &K, error: &status::Error, state: &mut ObjectState) {
        let (status::Error::Write(answer) | status::Error::Read(answer)) = error else {
            return self.schedule_retry(error, &mut state.status);
        };
        if let Some(wait) = retry_after(answer) {
            self.clock.sleep(wait).await;
            state.status.retry_at = Some(self.clock.instant());
            return;
        }
        match FailureReason::of(answer) {
            FailureReason::TooLarge => {
                state.status.refusal = Some(Cause::new(LIMIT_EXCEEDED, error_chain(error)))
            }
            reason if reason.is_refusal() => {
                state.status.refusal = Some(Cause::new(FAILED_UPDATE_STATUS, error_chain(error)));
            }
            _ => state
                .unconfirmed_writes
                .push(WriteTarget::of::<K>(object.name())),
        }
        self.schedule_retry(error, &mut state.status);
    }

    fn schedule_retry(&self, error: &status::Error, state: &mut StatusState) {
        log_failure(state.failures, &error_chain(error));
        state.retry_at = Some(self.clock.instant() + RETRY.delay(state.failures));
        state.failures = state.failures.saturating_add(1);
    }
}
