//! The conversation with one pod's executor.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use drover_core::text::shorten;
use drover_executor::api::{START_ERROR, Task, Terminated};
use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinSet, time::Instant};

use super::{
    Order, Report, Seen,
    client::{Client, Error},
};

/// Polls begin quick, for the short task, and slow down to upstream's pace.
const QUICKEST: Duration = Duration::from_millis(50);
const SLOWEST: Duration = Duration::from_secs(3);
/// A silence shorter than this is a hiccup, or an executor that is starting.
const PATIENCE: Duration = Duration::from_secs(5);
/// An executor kills what has ignored SIGTERM for 10 s.
const STOP_PATIENCE: Duration = Duration::from_secs(30);

/// It is closed when it is dropped.
pub(super) struct Line {
    pub(super) address: SocketAddr,
    shared: Arc<Shared>,
    _talk: JoinSet<()>,
}

struct Shared {
    state: Mutex<(Order, Report)>,
    ordered: Notify,
}

impl Line {
    pub(super) fn open(
        client: Client,
        address: SocketAddr,
        sandbox: &str,
        order: Order,
        wake: impl Fn() + Send + 'static,
    ) -> Self {
        let shared =
            Arc::new(Shared { state: Mutex::new((order, Report::default())), ordered: Notify::new() });
        let talk = Talk { client, address, prefix: format!("{sandbox}-"), shared: shared.clone() };
        Self { address, shared, _talk: JoinSet::from_iter([talk.run(wake)]) }
    }

    pub(super) fn report(&self) -> Report {
        self.shared.state.lock().1.clone()
    }

    pub(super) fn with_order(self, new: Order) -> Self {
        let mut state = self.shared.state.lock();
        let (order, report) = &mut *state;
        if *order != new {
            if *order == Order::Stop {
                report.has_given_up = false;
                if report.seen == Seen::Stopped {
                    report.seen = Seen::Stopping;
                }
            }
            // A look is due anyway.
            if *order == Order::Stop || new != Order::Look {
                self.shared.ordered.notify_one();
            }
            *order = new;
        }
        drop(state);
        self
    }
}

struct Talk {
    client: Client,
    address: SocketAddr,
    /// Of the names of the sandbox's tasks.
    prefix: String,
    shared: Arc<Shared>,
}

impl Talk {
    async fn run(self, wake: impl Fn()) {
        let mut last_news = Instant::now();
        let (mut silent_since, mut stopping_since) = (None, None);
        loop {
            let (order, seen) = {
                let (order, report) = &mut *self.shared.state.lock();
                // A stop that has begun is seen through, since the task's end would be taken for its own.
                if *order == Order::Stop && report.seen != Seen::Stopped {
                    report.seen = Seen::Stopping;
                }
                (order.clone(), report.seen.clone())
            };
            if order == Order::Stop && stopping_since.is_none() {
                (silent_since, last_news) = (None, Instant::now());
            }
            stopping_since = (order == Order::Stop).then(|| stopping_since.unwrap_or_else(Instant::now));
            let answer = match seen {
                Seen::Stopped | Seen::Ended(..) => {
                    self.shared.ordered.notified().await;
                    continue;
                }
                _ => self.ask(&order, &seen).await,
            };
            silent_since = answer.is_err().then(|| silent_since.unwrap_or_else(Instant::now));
            let is_silent = silent_since.is_some_and(|since| since.elapsed() >= PATIENCE);
            let is_overdue =
                stopping_since.is_some_and(|since| is_silent || since.elapsed() >= STOP_PATIENCE);
            if self.publish(answer, is_silent, is_overdue) {
                last_news = Instant::now();
                wake();
            }
            let pause = (last_news.elapsed() / 4).clamp(QUICKEST, SLOWEST);
            let _ = tokio::time::timeout(pause, self.shared.ordered.notified()).await;
        }
    }

    async fn ask(&self, order: &Order, seen: &Seen) -> Result<Seen, String> {
        let tasks = match (order, seen) {
            (_, Seen::Stopping) => {
                let left = self.client.set_tasks(self.address, &[]).await;
                left.map(|left| if left.is_empty() { Seen::Stopped } else { Seen::Stopping })
            }
            (Order::Run(index, process), Seen::Nothing) => {
                let task = Task {
                    name: format!("{}{index}", self.prefix),
                    process: Some((**process).clone()),
                    process_status: None,
                };
                match self.client.set_tasks(self.address, &[task]).await {
                    Err(Error::Refused(message)) => {
                        let end = Terminated {
                            exit_code: 128,
                            reason: START_ERROR.into(),
                            message,
                            ..Terminated::default()
                        };
                        Ok(Seen::Ended(*index, end))
                    }
                    answer => answer.map(|tasks| self.read(tasks)),
                }
            }
            _ => self.client.get_tasks(self.address).await.map(|tasks| self.read(tasks)),
        };
        tasks.map_err(|(Error::Refused(cause) | Error::Unanswered(cause))| shorten(&cause, 300))
    }

    fn read(&self, tasks: Vec<Task>) -> Seen {
        let ours = |task: Task| {
            Some((
                task.name.strip_prefix(&self.prefix)?.parse().ok()?,
                task.process_status.unwrap_or_default(),
            ))
        };
        match tasks.into_iter().find_map(ours) {
            None => Seen::Nothing,
            Some((index, status)) => match status.terminated {
                Some(end) => Seen::Ended(index, end),
                None if status.running.is_some() => Seen::Running(index),
                None => Seen::Starting(index),
            },
        }
    }

    /// Returns whether that is news.
    fn publish(&self, answer: Result<Seen, String>, is_silent: bool, is_overdue: bool) -> bool {
        let (order, report) = &mut *self.shared.state.lock();
        let seen = match &answer {
            // The next order may be to start a task.
            Ok(Seen::Stopped) if *order != Order::Stop => Seen::Nothing,
            Ok(seen) => seen.clone(),
            Err(_) if report.seen == Seen::Unasked => Seen::Silent,
            Err(_) => report.seen.clone(),
        };
        let trouble = answer.err().filter(|_| is_silent).map(|cause| report.trouble.clone().unwrap_or(cause));
        let new = Report { seen, trouble, has_given_up: is_overdue && *order == Order::Stop };
        std::mem::replace(report, new.clone()) != new
    }
}
