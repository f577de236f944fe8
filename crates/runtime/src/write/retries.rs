//! The failed writes of one object, and when each may be sent again.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use tokio::time::Instant;

use super::{Failure, FailureReason, Write, WriteClass, WriteTarget};
use crate::backoff::Backoff;

/// The longest delay is only a minute, because some fixes, such as a raised quota, cause no watch
/// event and are noticed only by a retry.
pub(crate) const RETRY: Backoff = Backoff {
    first: Duration::from_millis(50),
    longest: Duration::from_secs(60),
};

/// Failures with the same key share a back-off and a Warning event.
type BackoffKey = (WriteClass, FailureReason);

fn backoff_key(failure: &Failure) -> BackoffKey {
    (failure.fingerprint.class, failure.reason)
}

#[derive(Default)]
struct BackoffState {
    /// The retries that have failed in a row.
    attempts: u32,
    /// `None` while the retry is due.
    retry_at: Option<Instant>,
    /// Whether a write of a [slow start](crate::Plan::slow_start) is among the failures.
    is_slow_start: bool,
    is_reported: bool,
}

#[derive(Default)]
pub(crate) struct Retries {
    failures: Vec<Failure>,
    backoffs: HashMap<BackoffKey, BackoffState>,
    /// When a write to each object failed last. This is cleared once nothing is failing.
    failed_at: HashMap<WriteTarget, Instant>,
}

impl Retries {
    pub(crate) fn is_empty(&self) -> bool {
        self.failures.is_empty() && self.backoffs.is_empty() && self.failed_at.is_empty()
    }

    /// The failures whose retry is not yet due.
    pub(crate) fn failures(&self) -> &[Failure] {
        &self.failures
    }

    /// Whether `write` has to wait, because it has failed or is likely to fail as a similar write did.
    pub(crate) fn delays(&self, write: &Write, is_slow_start: bool) -> bool {
        use FailureReason::*;
        let delays_similar = |(&(class, reason), backoff): (&BackoffKey, &BackoffState)| {
            class == write.class()
                && backoff.retry_at.is_some()
                && (matches!(reason, Unavailable | Throttled | Unauthorized)
                    || (reason.is_refusal() && is_slow_start && backoff.is_slow_start))
        };
        self.backoffs.iter().any(delays_similar) || write.failure(&self.failures).is_some()
    }

    pub(super) fn last_failed_at(&self, write: &Write) -> Option<Instant> {
        self.failed_at.get(&write.target).copied()
    }

    /// Records a failure. The retry waits at least as long as the failed request `took`, so that an object
    /// whose requests hang has time for its other work.
    pub(super) fn failed(
        &mut self,
        failure: Failure,
        is_slow_start: bool,
        took: Duration,
        now: Instant,
    ) {
        let backoff = self.backoffs.entry(backoff_key(&failure)).or_default();
        if backoff.retry_at.is_none() {
            let delay = RETRY
                .delay(backoff.attempts)
                .max(took)
                .max(failure.retry_after);
            backoff.retry_at = Some(now + delay);
            backoff.attempts = backoff.attempts.saturating_add(1);
        }
        backoff.is_slow_start |= is_slow_start;
        self.failed_at
            .insert(failure.fingerprint.target.clone(), now);
        self.failures.push(failure);
    }

    /// Records a success, after which the next failure of a similar write is retried quickly again.
    pub(super) fn succeeded(&mut self, write: &Write) {
        for ((class, reason), backoff) in &mut self.backoffs {
            // A write that has no effect succeeds every time, so its success must not reset the
            // back-off.
            if *class == write.class() && *reason != FailureReason::NoEffect {
                backoff.attempts = 0;
            }
        }
    }

    /// Drops the failures whose retry is due.
    pub(crate) fn expire(&mut self, now: Instant) {
        let due = self
            .backoffs
            .iter()
            .filter(|(_, backoff)| backoff.retry_at.is_some_and(|at| at <= now));
        let due: HashSet<_> = due.map(|(key, _)| *key).collect();
        self.remove(|failure| due.contains(&backoff_key(failure)));
    }

    /// Drops the failures that pass `test`, so that their writes may be sent at once.
    pub(crate) fn remove(&mut self, test: impl Fn(&Failure) -> bool) {
        self.failures.retain(|failure| !test(failure));
        for (key, backoff) in &mut self.backoffs {
            if !self
                .failures
                .iter()
                .any(|failure| backoff_key(failure) == *key)
            {
                (backoff.retry_at, backoff.is_slow_start) = (None, false);
            }
        }
    }

    /// The objects that have a name which a failed create needs.
    pub(crate) fn taken_names(&self) -> impl Iterator<Item = &WriteTarget> {
        let taken = self
            .failures
            .iter()
            .filter(|failure| failure.reason == FailureReason::NameTaken);
        taken.map(|failure| &failure.fingerprint.target)
    }

    /// Drops the failures of writes to `target`.
    pub(crate) fn remove_target(&mut self, target: &WriteTarget) {
        self.remove(|failure| failure.fingerprint.target == *target);
    }

    /// Passes the first failure of each back-off to `publish`, until `publish` has returned `true` for one.
    pub(crate) fn report(&mut self, mut publish: impl FnMut(&Failure) -> bool) {
        for failure in &self.failures {
            if let Some(backoff) = self.backoffs.get_mut(&backoff_key(failure))
                && !backoff.is_reported
            {
                backoff.is_reported = publish(failure);
            }
        }
    }

    /// Resets the back-offs of writes that no longer fail, and returns the time of the next retry.
    pub(crate) fn finish_reconcile(&mut self) -> Option<Instant> {
        self.backoffs
            .retain(|_, backoff| backoff.retry_at.is_some());
        if self.backoffs.is_empty() {
            *self = Self::default();
        }
        self.backoffs
            .values()
            .filter_map(|backoff| backoff.retry_at)
            .min()
    }
}
