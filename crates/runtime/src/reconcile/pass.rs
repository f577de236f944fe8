//! One pass over one object.

use std::{sync::Arc, time::Duration};

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    status::{self, StatusWriter},
    text::error_chain,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Resource, ResourceExt,
    core::{Selector, SelectorExt, object::HasStatus},
};
use tokio::time::Instant;
use tracing::{debug, warn};

use super::{
    Caches, Controller, Queue, Status,
    act::Actor,
    events::{Events, Severity},
    pace::{self, EventBudget, MergeWindows, metered},
    queue::Lane,
};
use crate::{
    Cache, Key, Verb, cache::Decoded, process::metrics::ControllerMetrics, spec::json_size,
    write::Target,
};

/// A farther deadline is approached in steps, which also bounds the effect of a changed clock.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// A controller, and what its passes need.
pub(crate) struct Reconciler<C: Controller> {
    pub(crate) controller: C,
    /// The most passes at once.
    pub(crate) workers: usize,
    pub(crate) objects: Cache<C::Object>,
    pub(crate) caches: Caches,
    /// The objects that this replica acts on.
    pub(crate) shard: Selector,
    pub(crate) writer: StatusWriter,
    pub(crate) windows: MergeWindows,
    pub(crate) events: Events,
    pub(crate) metrics: ControllerMetrics,
}

/// What one pass leaves for the next. Losing it, as in a restart, harms nothing.
#[derive(Default)]
pub(super) struct Memory {
    uid: String,
    /// Failed passes in a row.
    pub(super) failures: u32,
    /// No pass starts before this.
    pub(super) rests_until: Option<Instant>,
    /// The version of the object that our last status write made.
    pub(super) own_version: Option<String>,
    /// Objects that a write may or may not have changed. They are read before anything is decided.
    doubts: Vec<Target>,
    /// Warnings that have been published and still hold.
    warned: Vec<Cause>,
    event_budget: EventBudget,
    /// Whether it has once left its status to its next turn.
    has_given_way: bool,
    /// Until when a change of status that is no milestone waits.
    merges_until: Option<Instant>,
    has_put_off_status: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Outcome {
    /// The object is gone, or is another shard's.
    Gone,
    /// Nothing is left to do before this deadline or a change.
    Settled(Option<Instant>),
    /// The pass has done its share, and there is more.
    Unfinished,
    /// To be retried, at the latest by this deadline.
    Failed(Option<Instant>),
}

impl<C: Controller> Reconciler<C> {
    /// `lane` is that of the news that has started it.
    pub(super) async fn pass(
        &self,
        queue: &Queue<C::Object>,
        key: &Key,
        lane: Lane,
        memory: &mut Memory,
    ) -> Outcome {
        let Some(first) = self.current(key) else {
            return Outcome::Gone;
        };
        if memory.uid != first.uid_str() {
            *memory = Memory {
                uid: first.uid_str().to_owned(),
                ..Memory::default()
            };
        }
        let reference = first.object_ref(&());
        let mut actor = Actor::new(&self.caches, key, &mut memory.doubts);
        if let Err(error) = actor.resolve_doubts().await {
            self.log_failure(memory, &error_chain(&error));
            return Outcome::Failed(None);
        }

        let (mut acted_on, mut has_created, mut computing) = (None, false, Duration::ZERO);
        let mut is_hurried = lane == Lane::Fast;
        let (object, observed, plan, now) = loop {
            // Most is the echo of our own writes, which needs no further pass.
            let news = queue.take(key);
            is_hurried |= news.as_ref().is_some_and(|news| news.lane == Lane::Fast);
            let object = match self
                .current(key)
                .filter(|current| current.uid_str() == first.uid_str())
                .map(|current| current.0)
            {
                Some(Ok(object)) => object,
                Some(Err(undecodable)) => {
                    let message = format!(
                        "the object cannot be read, and is left alone until this is corrected: {}",
                        undecodable.fault
                    );
                    self.warn(
                        &reference,
                        memory,
                        vec![Cause::new("InvalidObject", message)],
                    );
                    self.controller.forget(key);
                    return Outcome::Settled(None);
                }
                None => {
                    // Another may have its name now.
                    queue.put_back(key, news);
                    return Outcome::Gone;
                }
            };
            let now = Timestamp::now();
            let (observed, plan) = metered(&mut computing, || {
                let observed = self.controller.observe(Arc::clone(&object));
                self.controller.direct(&observed);
                let plan = C::decide(&observed, now);
                (observed, plan)
            });
            if plan.groups.is_empty() || actor.must_stop() {
                queue.put_back(key, news.filter(|_| actor.must_stop()));
                break (object, observed, plan, now);
            }
            acted_on = Some(object.meta().generation);
            has_created |= plan.writes().any(|write| write.verb() == Verb::Create);
            let still_holds = || {
                let is_same = |it: Decoded<_>| {
                    it.uid_str() == object.uid_str()
                        && it.meta().generation == object.meta().generation
                };
                self.current(key).is_some_and(is_same)
            };
            for (severity, announcement) in actor.act(plan.groups, still_holds).await {
                if severity == Severity::Warning || memory.event_budget.spend(Instant::now()) {
                    self.events
                        .publish(C::NAME, &reference, severity, announcement);
                }
            }
        };
        let failures = actor.into_failures();

        let mut deadline = plan.wake_at.map(|at| {
            Instant::now()
                + Duration::try_from(at.duration_since(Timestamp::now()))
                    .unwrap_or_default()
                    .min(LONGEST_SLEEP)
        });
        let mut failed = !failures.is_empty();
        // A spec that arrived after the last round has not been acted on, and a pass for it is queued.
        let overtaken = !plan.groups.is_empty() && acted_on != Some(object.meta().generation);
        // In a burst, others are waiting for their children, and these have more to tell by the next turn.
        let gives_way = has_created
            && plan.groups.is_empty()
            && !failed
            && !is_hurried
            && queue.depth() > self.workers
            && !std::mem::replace(&mut memory.has_given_way, true);
        let last_write = memory.merges_until;
        if !overtaken
            && !gives_way
            && let Some(status) = metered(&mut computing, || C::status(&observed, &failures, now))
        {
            let has_new_failure = failures
                .iter()
                .any(|failure| !memory.warned.contains(&failure.cause));
            match self
                .store_status(&object, &observed, status, has_new_failure, now, memory)
                .await
            {
                Ok(postponed) => deadline = deadline.into_iter().chain(postponed).min(),
                Err(error) => {
                    memory.doubts.push(Target::of::<C::Object>(object.name()));
                    self.log_failure(memory, &error_chain(&error));
                    failed = true;
                }
            }
        }
        let warnings = plan
            .warnings
            .into_iter()
            .chain(failures.into_iter().map(|failure| failure.cause));
        self.warn(&reference, memory, warnings.collect());

        let was_in_vain = acted_on.is_none() && !failed && memory.merges_until == last_write;
        memory.rests_until = was_in_vain.then(|| Instant::now() + pace::rest(computing));

        match (failed, plan.groups.is_empty() && !gives_way) {
            (true, _) => Outcome::Failed(deadline),
            (false, true) => Outcome::Settled(deadline),
            (false, false) => Outcome::Unfinished,
        }
    }

    pub(super) fn report_panic(&self, key: &Key, memory: &mut Memory, message: &str) {
        if let Some(object) = self.current(key) {
            let cause = Cause::new(
                "ReconcilePanicked",
                format!("the controller met a bug, and will retry: {message}"),
            );
            self.warn(&object.object_ref(&()), memory, vec![cause]);
        }
    }

    fn current(&self, key: &Key) -> Option<Decoded<C::Object>> {
        self.objects
            .decoded(key)
            .filter(|object| self.shard.matches(object.labels()))
    }

    /// Returns when to try again, if the write was put off to be merged with later changes.
    async fn store_status(
        &self,
        object: &C::Object,
        observed: &C::Observed,
        mut status: Status<C>,
        is_urgent: bool,
        now: Timestamp,
        memory: &mut Memory,
    ) -> Result<Option<Instant>, status::Error> {
        let stored = object.status();
        let was_put_off = std::mem::take(&mut memory.has_put_off_status);
        let may_wait = !is_urgent && stored.is_some_and(|stored| !C::is_milestone(stored, &status));
        let window_end = memory
            .merges_until
            .filter(|end| may_wait && *end > Instant::now());
        // The details and the comparison are slow for a large status, so a window has them once.
        let is_known = was_put_off && window_end.is_some();
        if !is_known {
            C::add_details(observed, &mut status);
            if stored == Some(&status) || !self.writer.would_change(stored, &status)? {
                return Ok(None);
            }
        }
        if window_end.is_some() {
            memory.has_put_off_status = true;
            return Ok(window_end);
        }
        C::stamp(&mut status, now);
        let start = Instant::now();
        memory.own_version = self
            .objects
            .store_status(&self.writer, object, &status)
            .await?;
        let (took, bytes) = (start.elapsed(), json_size(&status));
        memory.merges_until =
            Some(
                self.windows
                    .open(&Key::of(object), bytes, took, Instant::now()),
            );
        Ok(None)
    }

    fn warn(&self, object: &ObjectReference, memory: &mut Memory, warnings: Vec<Cause>) {
        for cause in warnings
            .iter()
            .filter(|cause| !memory.warned.contains(cause))
        {
            warn!(
                reason = cause.reason,
                detail = cause.message,
                "the object has a problem"
            );
            self.events
                .publish(C::NAME, object, Severity::Warning, cause.clone());
        }
        memory.warned = warnings;
    }

    /// Only the first failure of a run is worth a line: an outage fails every retry alike.
    fn log_failure(&self, memory: &Memory, error: &str) {
        if memory.failures == 0 {
            warn!(error, "the pass failed; retrying");
        } else {
            debug!(error, "the pass failed again");
        }
    }
}
