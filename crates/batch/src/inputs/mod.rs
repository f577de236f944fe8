//! Reads *inputs*: the objects that a job of a batch needs before it can start, such as Secrets and PVCs.
//!
//! These objects are read when a job is about to start, and are not watched. A watch would need permission
//! to list every Secret, and would stream all their contents through this process.
//!
//! `decide` does no I/O. It asks [`Inputs`] for an object, and a background task, the [`Reader`], fetches
//! the object for a later decision.

mod reader;

use std::{cell::RefCell, collections::HashMap};

use drover_core::conditions::Cause;
use drover_runtime::TaskStatus;
use jiff::{SignedDuration, Timestamp};
pub(crate) use reader::{InputObject, Kind, Query, ReadRequest, Reader, Response};

/// How long a response is fresh. A job that waits for an input therefore polls at this interval.
const RESPONSE_TTL: SignedDuration = SignedDuration::from_secs(10);

/// The state of each [`Reader`] task of one batch.
pub(crate) type Reads = HashMap<Query, TaskStatus<Reader>>;

/// Why a job's inputs do not let it start now.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Blocked {
    /// An input is being read.
    Reading,
    /// An input is missing or unusable, and may be corrected later.
    Waiting(Cause),
    /// The job can never start with its present spec.
    Terminal(Cause),
}

impl Blocked {
    pub(crate) fn waiting(reason: &str, message: String) -> Self {
        Self::Waiting(Cause::new(reason, message))
    }
}

/// Answers the queries of one decision from the responses that have arrived, and records those queries.
pub(crate) struct Inputs<'a> {
    reads: &'a Reads,
    /// This is passed to every `Reader` task that the round starts or restarts.
    request: ReadRequest,
    used: RefCell<Vec<Query>>,
}

impl<'a> Inputs<'a> {
    pub(crate) fn new(reads: &'a Reads, generation: Option<i64>, time: Timestamp) -> Self {
        Self {
            reads,
            request: ReadRequest { generation, time },
            used: RefCell::default(),
        }
    }

    /// The objects of the last response to `query`, even if that response is stale.
    pub(crate) fn get(&self, query: Query) -> Result<&'a [InputObject], Blocked> {
        let response = self.reads.get(&query).and_then(|read| read.output.as_ref());
        self.used.borrow_mut().push(query);
        let objects = response.ok_or(Blocked::Reading)?.objects.as_deref();
        objects.map_err(|cause| Blocked::Waiting(cause.clone()))
    }

    /// Runs `read`, and also returns whether every response that it has used is fresh.
    pub(crate) fn with_freshness<T>(&self, read: impl FnOnce() -> T) -> (T, bool) {
        let start = self.used.borrow().len();
        let result = read();
        let used = self.used.borrow();
        let is_fresh = |query| self.fresh_response(query).is_some();
        (result, used[start..].iter().all(is_fresh))
    }

    /// An edit of the batch makes all responses stale, because a user who edits a batch has often just
    /// created or corrected a Secret or another input.
    fn fresh_response(&self, query: &Query) -> Option<&'a Response> {
        let read = self.reads.get(query)?;
        let response = read.output.as_ref()?;
        let is_fresh = read.output_matches_input
            && read.input.generation == self.request.generation
            && self.request.time.duration_since(response.time).abs() < RESPONSE_TTL;
        is_fresh.then_some(response)
    }

    /// When the first of the fresh responses that were used becomes stale.
    pub(crate) fn next_expiry(&self) -> Option<Timestamp> {
        let used = self.used.borrow();
        let responses = used.iter().filter_map(|query| self.fresh_response(query));
        let oldest = responses.map(|response| response.time).min()?;
        oldest.checked_add(RESPONSE_TTL).ok()
    }

    /// The tasks that the plan must declare. A query is sent if it was used and has no fresh response. All
    /// earlier tasks are included, because the runtime discards the response of a task that is left out.
    pub(crate) fn into_tasks(self) -> HashMap<Query, ReadRequest> {
        let mut tasks = HashMap::new();
        for (query, read) in self.reads {
            tasks.insert(query.clone(), read.input);
        }
        for query in self.used.take() {
            let is_running = self.reads.get(&query).is_some_and(|read| read.is_running);
            if !is_running && self.fresh_response(&query).is_none() {
                tasks.insert(query, self.request);
            }
        }
        tasks
    }
}
