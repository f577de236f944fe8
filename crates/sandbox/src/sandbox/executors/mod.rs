//! Talks to the task executors in the background, so that a pod that does not answer holds up no pass.
//!
//! A pass says what it wants of each pod and reads what was last heard. Each pod has one line, so its
//! calls go one at a time, and only news wakes the sandbox.

mod access_check;
mod client;
mod line;
pub(super) mod protection;

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

pub(super) use access_check::Access;
use access_check::{AccessCheck, Target};
use client::Client;
use drover_executor::api::{Process, Terminated};
use drover_runtime::{Fence, Key, Queue};
use line::Line;
use parking_lot::Mutex;

use crate::{api::BatchSandbox, signing_keys::SigningKeys};

#[derive(Debug, PartialEq)]
pub(super) struct Errand {
    /// The pod's UID.
    pub(super) pod: String,
    pub(super) address: SocketAddr,
    pub(super) order: Order,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Order {
    Look,
    /// Look at once, and say so in the report.
    Check,
    /// Start the sandbox's task of this index.
    Run(usize, Arc<Process>),
    Stop,
    /// Nothing is to be started, and nothing is left to learn.
    Rest,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Report {
    pub(super) seen: Seen,
    /// Why it has not answered for a while.
    pub(super) trouble: Option<String>,
    /// Whether a stop has taken too long to wait for, or could still be undone by a start.
    pub(super) has_given_up: bool,
    /// Whether the executor has answered since the order [`Order::Check`], or has been silent for a while.
    pub(super) is_checked: bool,
}

/// An executor's last answer. A number is the index of one of the sandbox's tasks.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Seen {
    #[default]
    Unasked,
    /// It was asked, and has never answered.
    Silent,
    Nothing,
    /// It has refused to start the task for a while, in these words, and lists nothing.
    Refusing(usize, String),
    Starting(usize),
    Running(usize),
    Ended(usize, Terminated),
    /// It had the task, and has just stopped listing it. The pod's status may soon tell why.
    Missing(usize),
    /// It had the task, and has not listed it for a while.
    Lost(usize),
    /// Its tasks are being stopped, so how they end says nothing of them.
    Stopping,
    /// It lists no task, and none has been sent since.
    Stopped,
}

impl Seen {
    pub(super) fn task(&self) -> Option<usize> {
        match self {
            Self::Starting(task) | Self::Running(task) | Self::Ended(task, _) => Some(*task),
            Self::Missing(task) | Self::Lost(task) => Some(*task),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub(super) struct Executors {
    client: Client,
    /// For each sandbox, by the UID of the pod.
    lines: Arc<Mutex<HashMap<Key, HashMap<String, Line>>>>,
    /// Likewise.
    checks: Arc<Mutex<HashMap<Key, HashMap<String, AccessCheck>>>>,
    queue: Arc<OnceLock<Queue<BatchSandbox>>>,
}

impl Executors {
    pub(super) fn new(fence: Fence, keys: SigningKeys) -> Self {
        Self {
            client: Client::new(fence, keys),
            lines: Arc::default(),
            checks: Arc::default(),
            queue: Arc::default(),
        }
    }

    pub(super) fn report_to(&self, queue: Queue<BatchSandbox>) {
        self.queue.get_or_init(|| queue);
    }

    pub(super) fn reports(&self, sandbox: &Key) -> HashMap<String, Report> {
        self.lines
            .lock()
            .get(sandbox)
            .into_iter()
            .flatten()
            .map(|(pod, line)| (pod.clone(), line.report()))
            .collect()
    }

    /// Replaces the errands of `sandbox`.
    pub(super) fn direct(&self, sandbox: Key, errands: Vec<Errand>) {
        let mut all = self.lines.lock();
        let mut old = all.remove(&sandbox).unwrap_or_default();
        let open =
            |Errand {
                 pod,
                 address,
                 order,
             }| match old.remove(&pod).filter(|line| line.address == address) {
                Some(line) => (pod, line.with_order(order)),
                None => {
                    let client = self.client.for_pod(&pod);
                    (
                        pod,
                        Line::open(client, address, sandbox.name(), order, self.waker(&sandbox)),
                    )
                }
            };
        let lines: HashMap<_, _> = errands.into_iter().map(open).collect();
        if !lines.is_empty() {
            all.insert(sandbox, lines);
        }
    }

    /// Whom each executor of `sandbox` serves, by the UID of the pod. One that is still being asked is left out.
    pub(super) fn access(&self, sandbox: &Key) -> HashMap<String, Access> {
        let all = self.checks.lock();
        let checks = all.get(sandbox).into_iter().flatten();
        checks
            .filter_map(|(pod, check)| Some((pod.clone(), check.result()?.clone())))
            .collect()
    }

    /// Replaces the pods of `sandbox` whose [`access`](Self::access) is to be known.
    pub(super) fn check(&self, sandbox: Key, targets: Vec<Target>) {
        let (lines, mut all) = (self.lines.lock(), self.checks.lock());
        let mut old = all.remove(&sandbox).unwrap_or_default();
        let check = |target: Target| {
            let line = lines.get(&sandbox).and_then(|lines| lines.get(&target.pod));
            let is_heard = line
                .is_some_and(|line| !matches!(line.report().seen, Seen::Unasked | Seen::Silent));
            let (pod, kept) = (
                target.pod.clone(),
                old.remove(&target.pod)
                    .filter(|old| old.holds_for(&target, is_heard)),
            );
            (
                pod,
                kept.unwrap_or_else(|| {
                    AccessCheck::start(self.client.clone(), target, is_heard, self.waker(&sandbox))
                }),
            )
        };
        let checks: HashMap<_, _> = targets.into_iter().map(check).collect();
        if !checks.is_empty() {
            all.insert(sandbox, checks);
        }
    }

    fn waker(&self, sandbox: &Key) -> impl Fn() + Send + use<> {
        let (queue, key) = (self.queue.clone(), sandbox.clone());
        move || {
            queue
                .get()
                .into_iter()
                .for_each(|queue| queue.wake(key.clone()))
        }
    }
}
