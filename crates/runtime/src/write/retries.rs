//! The failed writes of one object, and when each may be sent again.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use tokio::time::Instant;

use super::{Class, Failure, FailureReason, Target, Write};
use crate::backoff::Backoff;

/// Some fixes cause no watch event, such as a raised quota, so the delay stays short enough to wait for.
pub(crate) const RETRY: Backoff = Backoff {
    first: Duration::from_millis(50),
    longest: Duration::from_secs(60),
};

/// The failures that share a back-off and a Warning event.
type Kind = (Class, FailureReason);

fn kind_of(failure: &Failure) -> Kind {
    (failure.attempt.class, failure.reason)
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
    backoffs: HashMap<Kind, BackoffState>,
    /// The objects to which a write has failed since the last time that nothing was failing.
    failed_targets: HashSet<Target>,
}

impl Retries {
    /// The failures whose retry is not yet due.
    pub(crate) fn failures(&self) -> &[Failure] {
        &self.failures
    }

    /// Whether `write` has to wait, because it has failed or is likely to fail as a similar write did.
    pub(crate) fn delays(&self, write: &Write, is_slow_start: bool) -> bool {
        use FailureReason::*;
        let delays_similar = |(&(class, reason), backoff): (&Kind, &BackoffState)| {
            class == write.class()
                && backoff.retry_at.is_some()
                && (matches!(reason, Unavailable | Throttled | Unauthorized)
                    || (reason.is_refusal() && is_slow_start && backoff.is_slow_start))
        };
        self.backoffs.iter().any(delays_similar) || write.failure(&self.failures).is_some()
    }

    pub(super) fn has_failed_before(&self, write: &Write) -> bool {
        self.failed_targets.contains(&write.target)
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
        let backoff = self.backoffs.entry(kind_of(&failure)).or_default();
        if backoff.retry_at.is_none() {
            let delay = RETRY
                .delay(backoff.attempts)
                .max(took)
                .max(failure.retry_after);
            backoff.retry_at = Some(now + delay);
            backoff.attempts = backoff.attempts.saturating_add(1);
        }
        backoff.is_slow_start |= is_slow_start;
        self.failed_targets.insert(failure.attempt.target.clone());
        self.failures.push(failure);
    }

    /// Records a success, after which the next failure of a similar write is retried quickly again.
    pub(super) fn succeeded(&mut self, write: &Write) {
        for ((class, _), backoff) in &mut self.backoffs {
            if *class == write.class() {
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
        let due: HashSet<_> = due.map(|(kind, _)| *kind).collect();
        self.remove(|failure| due.contains(&kind_of(failure)));
    }

    /// Drops the failures that pass `test`, so that their writes may be sent at once.
    pub(crate) fn remove(&mut self, test: impl Fn(&Failure) -> bool) {
        self.failures.retain(|failure| !test(failure));
        for (kind, backoff) in &mut self.backoffs {
            if !self
                .failures
                .iter()
                .any(|failure| kind_of(failure) == *kind)
            {
                (backoff.retry_at, backoff.is_slow_start) = (None, false);
            }
        }
    }

    /// The objects that have a name which a failed create needs.
    pub(crate) fn taken_names(&self) -> impl Iterator<Item = &Target> {
        let taken = self
            .failures
            .iter()
            .filter(|failure| failure.reason == FailureReason::NameTaken);
        taken.map(|failure| &failure.attempt.target)
    }

    /// Drops the failures of writes to `target`.
    pub(crate) fn remove_target(&mut self, target: &Target) {
        self.remove(|failure| failure.attempt.target == *target);
    }

    /// Offers `publish` the first failure of each kind, unless it has accepted one of that kind before.
    pub(crate) fn report(&mut self, mut publish: impl FnMut(&Failure) -> bool) {
        for failure in &self.failures {
            if let Some(backoff) = self.backoffs.get_mut(&kind_of(failure))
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
