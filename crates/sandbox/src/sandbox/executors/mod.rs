//! Talks to the task executors in the background, so that a pod that does not answer holds up no pass.
//!
//! A pass says what it wants of each pod and reads what was last heard. Each pod has one line, so its
//! calls go one at a time, and only news wakes the sandbox.

mod client;
mod line;

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use client::Client;
use drover_executor::api::{Process, Terminated};
use drover_runtime::{Fence, Key, Queue};
use line::Line;
use parking_lot::Mutex;

use crate::api::BatchSandbox;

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
    /// Its tasks are being stopped, so how they end says nothing of them.
    Stopping,
    /// It lists no task, and none has been sent since.
    Stopped,
}

impl Seen {
    pub(super) fn task(&self) -> Option<usize> {
        match self {
            Self::Starting(task) | Self::Running(task) | Self::Ended(task, _) => Some(*task),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub(super) struct Executors {
    client: Client,
    /// For each sandbox, by the UID of the pod.
    lines: Arc<Mutex<HashMap<Key, HashMap<String, Line>>>>,
    queue: Arc<OnceLock<Queue<BatchSandbox>>>,
}

impl Executors {
    pub(super) fn new(fence: Fence) -> Self {
        Self { client: Client::new(fence), lines: Arc::default(), queue: Arc::default() }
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
            |Errand { pod, address, order }| match old.remove(&pod).filter(|line| line.address == address) {
                Some(line) => (pod, line.with_order(order)),
                None => {
                    let (queue, key) = (self.queue.clone(), sandbox.clone());
                    let wake = move || queue.get().into_iter().for_each(|queue| queue.wake(key.clone()));
                    (pod, Line::open(self.client.clone(), address, sandbox.name(), order, wake))
                }
            };
        let lines: HashMap<_, _> = errands.into_iter().map(open).collect();
        if !lines.is_empty() {
            all.insert(sandbox, lines);
        }
    }
}
