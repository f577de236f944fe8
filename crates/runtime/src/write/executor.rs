//! Sends the writes that a controller has planned in one reconcile, and sorts their replies into successes,
//! stale caches and failures.

use std::{any::TypeId, borrow::Cow, collections::HashMap, sync::Arc, time::Duration};

use drover_core::conditions::Cause;
use futures::future::join_all;
use parking_lot::RwLock;
use serde_json::Value;
use tracing::debug;

use super::{
    EventType, Failure, FailureReason, FieldValidation, Guard, Retries, UNKNOWN_FIELD, Verb, Write,
    WriteTarget,
    failure::{WriteFingerprint, unknown_fields},
};
use crate::{
    Key,
    cache::{AnyCache, LiveObject},
    clock::Clock,
};

/// A reconcile sends about this many writes and then requeues its object, so that a large object cannot
/// starve a small one.
pub const WRITES_PER_RECONCILE: usize = 128;
/// The most times that one reconcile decides and writes. That is enough for the longest chain of dependent
/// steps, with conflicts on the way.
const ROUNDS_PER_RECONCILE: usize = 12;
/// The most writes that one reconcile has in flight. HTTP/1.1 needs a connection for each.
const LARGEST_BATCH: usize = 16;
/// How often one reconcile waits out a 429 before it reports the 429 as a failure.
const THROTTLED_WAITS: u32 = 3;

/// The writes of one call to `Plan::write` or `Plan::slow_start`.
#[derive(Debug)]
pub(crate) struct WriteGroup {
    pub(crate) writes: Vec<Write>,
    pub(crate) is_slow_start: bool,
}

/// The process's caches, by the type of their view.
#[derive(Clone, Default)]
pub(crate) struct Caches(pub(crate) Arc<RwLock<HashMap<TypeId, Arc<dyn AnyCache>>>>);

impl Caches {
    pub(crate) fn of(&self, target: &WriteTarget) -> Option<Arc<dyn AnyCache>> {
        self.0.read().get(&target.view).cloned()
    }
}

/// The state of the writes of one reconcile.
pub(crate) struct Executor<'a> {
    caches: &'a Caches,
    clock: &'a Clock,
    object: &'a Key,
    pub(crate) retries: &'a mut Retries,
    /// The objects that a write may or may not have changed.
    unconfirmed: &'a mut Vec<WriteTarget>,
    /// The last write to each object.
    sent: HashMap<WriteTarget, SentWrite>,
    /// Tests set this, to stop a reconcile after any number of writes.
    pub(crate) write_limit: usize,
    pub(crate) writes: usize,
    rounds: usize,
    throttled_waits: u32,
    pub(crate) has_failed: bool,
    /// The events of the writes that have succeeded.
    pub(crate) events: Vec<(EventType, Cause)>,
}

/// A write whose outcome is in the cache. If the controller plans the write again, the write counts
/// as failed: a second request would have the same outcome, and the reconcile would never end.
struct SentWrite {
    write: Write,
    /// What to report if the write is planned again.
    failure: Failure,
}

impl SentWrite {
    fn is_repeated_by(&self, write: &Write) -> bool {
        match self.failure.reason {
            FailureReason::NoEffect | FailureReason::NameTaken if write.verb() != Verb::Delete => {
                self.failure.fingerprint.matches(write)
            }
            _ => self.write == *write,
        }
    }
}

enum Reply {
    /// The write has succeeded, possibly with a warning about fields that the API server has dropped.
    Done(Option<Cause>),
    /// The write was based on a stale cache, which is now up to date.
    Stale(Failure),
    NotApplied(Failure),
    /// The write may have been applied.
    Unconfirmed(Failure),
}

impl<'a> Executor<'a> {
    pub(crate) fn new(
        caches: &'a Caches,
        clock: &'a Clock,
        object: &'a Key,
        retries: &'a mut Retries,
        unconfirmed: &'a mut Vec<WriteTarget>,
    ) -> Self {
        Self {
            caches,
            clock,
            object,
            retries,
            unconfirmed,
            sent: HashMap::new(),
            write_limit: usize::MAX,
            writes: 0,
            rounds: 0,
            throttled_waits: 0,
            has_failed: false,
            events: Vec::new(),
        }
    }

    /// Reads the objects of unconfirmed writes into the caches. Nothing may be decided before that.
    pub(crate) async fn confirm_writes(&mut self) -> kube::Result<()> {
        while let Some(target) = self.unconfirmed.last() {
            self.refresh(target).await?;
            self.unconfirmed.pop();
        }
        Ok(())
    }

    pub(crate) fn has_budget(&self) -> bool {
        self.writes < WRITES_PER_RECONCILE.min(self.write_limit)
            && self.rounds < ROUNDS_PER_RECONCILE
    }

    /// Sends the writes of one plan, group by group, in batches that double in size. A plan may exceed the
    /// usual write budget, but only while `is_spec_unchanged`.
    pub(crate) async fn execute(
        &mut self,
        groups: Vec<WriteGroup>,
        is_spec_unchanged: impl Fn() -> bool,
    ) {
        self.rounds += 1;
        for WriteGroup {
            mut writes,
            is_slow_start,
        } in groups
        {
            // A write that has failed goes last, or it would delay similar writes for ever. The creates and
            // updates of a slow start keep their order, which says which children matter most.
            writes.sort_by_key(|write| match write.verb() {
                Verb::Create | Verb::Update if is_slow_start => None,
                _ => self.retries.last_failed_at(write),
            });
            let mut size = 1;
            loop {
                writes.retain(|write| !self.retries.delays(write, is_slow_start));
                if writes.is_empty() {
                    break;
                }
                let batch = writes.drain(..size.min(writes.len())).collect();
                if let Some(wait) = self.send_batch(batch, is_slow_start).await {
                    // Sleeping keeps the worker busy, which slows the whole controller down as the API
                    // server has asked. The plan is stale afterwards, so the next round decides again.
                    self.throttled_waits += 1;
                    return self.clock.sleep(wait).await;
                }
                if self.writes >= self.write_limit
                    || (self.writes >= WRITES_PER_RECONCILE && !is_spec_unchanged())
                {
                    return;
                }
                if self.throttled_waits == 0 {
                    size = (size * 2).min(LARGEST_BATCH);
                }
            }
        }
    }

    /// Returns how long to wait, if the API server has throttled a write.
    async fn send_batch(&mut self, batch: Vec<Write>, is_slow_start: bool) -> Option<Duration> {
        let start = self.clock.instant();
        let replies = join_all(batch.iter().map(|write| self.send(write))).await;
        let (now, mut wait) = (self.clock.instant(), None);
        self.writes += batch.len();
        for (write, reply) in batch.into_iter().zip(replies) {
            let mut failure = match reply {
                Reply::Done(warning) => {
                    let warning = warning.map(|warning| (EventType::Warning, warning));
                    self.events
                        .extend(warning.filter(|warning| !self.events.contains(warning)));
                    self.events.extend(write.event.clone());
                    self.retries.succeeded(&write);
                    let failure = Failure::new(
                        &write,
                        "the write had no lasting effect",
                        FailureReason::NoEffect,
                    );
                    self.sent
                        .insert(write.target.clone(), SentWrite { write, failure });
                    continue;
                }
                Reply::Stale(failure) => {
                    self.sent
                        .insert(write.target.clone(), SentWrite { write, failure });
                    continue;
                }
                Reply::NotApplied(failure) => failure,
                Reply::Unconfirmed(failure) => {
                    self.unconfirmed.push(write.target.clone());
                    failure
                }
            };
            if failure.reason == FailureReason::Throttled && self.throttled_waits < THROTTLED_WAITS
            {
                wait = wait.max(Some(failure.retry_after));
            } else {
                failure.fingerprint = WriteFingerprint::of(&write);
                self.retries
                    .failed(failure, is_slow_start, now - start, now);
                self.has_failed = true;
            }
        }
        wait
    }

    async fn send(&self, write: &Write) -> Reply {
        if let Some(sent) = self
            .sent
            .get(&write.target)
            .filter(|sent| sent.is_repeated_by(write))
        {
            return Reply::NotApplied(sent.failure.clone());
        }
        let Some(cache) = self.caches.of(&write.target) else {
            let answer = "the controller does not watch that kind";
            return Reply::NotApplied(Failure::new(write, answer, FailureReason::Invalid));
        };
        if write.verb() == Verb::Create && cache.contains(&write.target.key(self.object)) {
            return Reply::Stale(name_taken(write));
        }
        let mut write = Cow::Borrowed(write);
        for guard in &write.clone().guards {
            if let Err(reply) = self.check(guard, &mut write).await {
                return reply;
            }
        }
        let (mut result, mut warning) = (self.request(&write).await, None);
        if write.field_validation == FieldValidation::Warn
            && let Some(fields) = result.as_ref().err().and_then(unknown_fields)
        {
            let message = format!(
                "the {} template has fields that are ignored: {fields}",
                write.target.kind
            );
            warning = Some(Cause::new(UNKNOWN_FIELD, message));
            write.to_mut().field_validation = FieldValidation::Ignore;
            result = self.request(&write).await;
        }
        match result {
            Ok(_) => {
                debug!(%write, "sent");
                Reply::Done(warning)
            }
            Err(error) => self.handle_error(&write, &error).await,
        }
    }

    async fn handle_error(&self, write: &Write, error: &kube::Error) -> Reply {
        let failure = Failure::of_error(write, error);
        debug!(error = failure.cause.message, "the write failed");
        match failure.reason {
            FailureReason::Conflict | FailureReason::NameTaken => {
                match self.refresh(&write.target).await {
                    Ok(Some(_)) if write.verb() == Verb::Create => Reply::Stale(name_taken(write)),
                    Ok(_) => Reply::Stale(Failure {
                        reason: FailureReason::Conflict,
                        ..failure
                    }),
                    Err(error) => Reply::Unconfirmed(Failure::of_read(write, &error)),
                }
            }
            FailureReason::Unavailable if !write.is_dry_run => Reply::Unconfirmed(failure),
            _ => Reply::NotApplied(failure),
        }
    }

    /// Sends the read or dry run that must come before `write`, and may complete the body of `write` from the
    /// answer. An error means that `write` must not be sent.
    async fn check(&self, guard: &Guard, write: &mut Cow<'_, Write>) -> Result<(), Reply> {
        let stale = |write: &Write, target: &WriteTarget, state: &str| {
            Reply::Stale(Failure::new(
                write,
                &format!("{} {state}", target.name),
                FailureReason::Conflict,
            ))
        };
        match guard {
            Guard::Accepted(dry_run) => {
                // A taken name or a full quota does not withhold the write, because the objects
                // that the write replaces may be the cause.
                if let Err(error) = self.request(dry_run).await
                    && !matches!(
                        FailureReason::of(&error),
                        FailureReason::NameTaken | FailureReason::QuotaExceeded
                    )
                {
                    return Err(self.handle_error(dry_run, &error).await);
                }
            }
            Guard::Gone(target, uid) => {
                if self.read(write, target, uid).await?.is_some() {
                    return Err(stale(write, target, "still exists"));
                }
            }
            Guard::Alive(target, uid) => {
                if self
                    .read(write, target, uid)
                    .await?
                    .is_none_or(|live| live.is_terminating)
                {
                    return Err(stale(write, target, "is being deleted"));
                }
            }
            Guard::FillFromDryRuns(dry_runs, fill) => {
                let mut objects = Vec::new();
                for dry_run in dry_runs {
                    objects.push(
                        match self
                            .request(dry_run)
                            .await
                            .map_err(|error| Failure::of_error(dry_run, &error))
                        {
                            Ok(json) => serde_json::from_str(&json).unwrap_or_default(),
                            Err(failure) if failure.reason.is_transient() => {
                                return Err(Reply::NotApplied(failure));
                            }
                            Err(_) => Value::Null,
                        },
                    );
                }
                fill.0(&mut write.to_mut().body, objects.into());
            }
            Guard::FillFromObject(target, uid, fill) => {
                let live = self.read(write, target, uid).await?;
                let source = live.and_then(|live| serde_json::from_str(&live.json).ok());
                let source = source.ok_or_else(|| stale(write, target, "is gone"))?;
                fill.0(&mut write.to_mut().body, source);
            }
        }
        Ok(())
    }

    /// Reads the object with this UID on behalf of `write`.
    async fn read(
        &self,
        write: &Write,
        target: &WriteTarget,
        uid: &str,
    ) -> Result<Option<LiveObject>, Reply> {
        match self.refresh(target).await {
            Ok(live) => Ok(live.filter(|live| live.uid == uid)),
            Err(error) => Err(Reply::NotApplied(Failure::of_read(write, &error))),
        }
    }

    async fn request(&self, write: &Write) -> kube::Result<String> {
        let (cache, key) = (self.cache(&write.target)?, write.target.key(self.object));
        let request = write.http_request(cache.collection(&key), &key);
        let request = request.map_err(kube::Error::BuildRequest)?;
        cache.send(&key, request, write.effect()).await
    }

    async fn refresh(&self, target: &WriteTarget) -> kube::Result<Option<LiveObject>> {
        self.cache(target)?.refresh(&target.key(self.object)).await
    }

    fn cache(&self, target: &WriteTarget) -> kube::Result<Arc<dyn AnyCache>> {
        let unwatched = || {
            kube::Error::Service(format!("the controller does not watch {}", target.kind).into())
        };
        self.caches.of(target).ok_or_else(unwatched)
    }
}

fn name_taken(write: &Write) -> Failure {
    Failure::new(
        write,
        "an object with that name already exists",
        FailureReason::NameTaken,
    )
}
