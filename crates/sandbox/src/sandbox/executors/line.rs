//! The conversation with one pod's executor.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use drover_core::text::shorten;
use drover_executor::api::{Process, Task};
use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinSet, time::Instant};
use tracing::Instrument;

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

/// The kubelet reports a container's restart well within this.
const MISSING_PATIENCE: Duration = Duration::from_secs(20);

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
        let shared = Arc::new(Shared {
            state: Mutex::new((order, Report::default())),
            ordered: Notify::new(),
        });
        let talk = Talk {
            client,
            address,
            prefix: format!("{sandbox}-"),
            shared: shared.clone(),
            refused_since: None,
            missing_since: None,
            start_in_doubt: false,
        };
        Self {
            address,
            shared,
            _talk: JoinSet::from_iter([talk.run(wake).in_current_span()]),
        }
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
            if matches!(order, Order::Stop | Order::Rest) || new != Order::Look {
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
    refused_since: Option<Instant>,
    missing_since: Option<Instant>,
    /// A start got no answer, and its task has not been seen. It could still arrive after a stop.
    start_in_doubt: bool,
}

impl Talk {
    async fn run(mut self, wake: impl Fn()) {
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
            stopping_since =
                (order == Order::Stop).then(|| stopping_since.unwrap_or_else(Instant::now));
            let answer = match (&order, &seen) {
                (_, Seen::Stopped | Seen::Ended(..) | Seen::Lost(_))
                | (Order::Rest, Seen::Nothing) => {
                    self.shared.ordered.notified().await;
                    continue;
                }
                _ => self.ask(&order, &seen).await,
            };
            silent_since = answer
                .is_err()
                .then(|| silent_since.unwrap_or_else(Instant::now));
            let is_silent = silent_since.is_some_and(|since| since.elapsed() >= PATIENCE);
            let is_overdue = stopping_since.is_some_and(|since| {
                is_silent || self.start_in_doubt || since.elapsed() >= STOP_PATIENCE
            });
            if self.publish(answer, &order, is_silent, is_overdue) {
                last_news = Instant::now();
                wake();
            }
            let pause = (last_news.elapsed() / 4).clamp(QUICKEST, SLOWEST);
            let _ = tokio::time::timeout(pause, self.shared.ordered.notified()).await;
        }
    }

    async fn ask(&mut self, order: &Order, seen: &Seen) -> Result<Seen, String> {
        let answer = match (order, seen) {
            (_, Seen::Stopping) => {
                let is_trusted = !(self.start_in_doubt && *order == Order::Stop);
                let left = self.client.set_tasks(self.address, &[]).await;
                left.map(|left| {
                    if left.is_empty() && is_trusted {
                        Seen::Stopped
                    } else {
                        Seen::Stopping
                    }
                })
            }
            (Order::Run(index, process), Seen::Nothing | Seen::Refusing(..)) => {
                self.start(*index, process).await
            }
            _ => {
                let listed = self
                    .client
                    .get_tasks(self.address)
                    .await
                    .map(|tasks| self.read(tasks));
                listed.map(|listed| self.unless_missing(listed, seen))
            }
        };
        self.start_in_doubt &= !answer.as_ref().is_ok_and(|seen| seen.task().is_some());
        answer.map_err(
            |(Error::Refused(cause) | Error::Unsent(cause) | Error::Unanswered(cause))| {
                shorten(&cause, 300)
            },
        )
    }

    async fn start(&mut self, index: usize, process: &Process) -> Result<Seen, Error> {
        let task = Task {
            name: format!("{}{index}", self.prefix),
            process: Some(process.clone()),
            process_status: None,
        };
        let answer = self.client.set_tasks(self.address, &[task]).await;
        self.start_in_doubt |= matches!(answer, Err(Error::Unanswered(_)));
        let Err(Error::Refused(cause)) = answer else {
            return answer.map(|tasks| self.read(tasks));
        };
        // Our executor lists a task that can never start. OpenSandbox's does not tell that from a passing refusal.
        let is_lasting = self
            .refused_since
            .get_or_insert_with(Instant::now)
            .elapsed()
            >= PATIENCE;
        let listed = self.client.get_tasks(self.address).await?;
        Ok(match self.read(listed) {
            Seen::Nothing if is_lasting => Seen::Refusing(index, cause),
            seen => seen,
        })
    }

    /// A task that its executor has forgotten must not pass for one that was never sent.
    fn unless_missing(&mut self, listed: Seen, before: &Seen) -> Seen {
        let (Seen::Nothing, Some(task)) = (&listed, before.task()) else {
            self.missing_since = None;
            return listed;
        };
        let is_lasting = self
            .missing_since
            .get_or_insert_with(Instant::now)
            .elapsed()
            >= MISSING_PATIENCE;
        if is_lasting {
            Seen::Lost(task)
        } else {
            Seen::Missing(task)
        }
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
    fn publish(
        &self,
        answer: Result<Seen, String>,
        asked_for: &Order,
        is_silent: bool,
        is_overdue: bool,
    ) -> bool {
        let (order, report) = &mut *self.shared.state.lock();
        let seen = match &answer {
            // The next order may be to start a task.
            Ok(Seen::Stopped) if *order != Order::Stop => Seen::Nothing,
            Ok(seen) => seen.clone(),
            Err(_) if report.seen == Seen::Unasked => Seen::Silent,
            Err(_) => report.seen.clone(),
        };
        let is_checked = *asked_for == Order::Check && (answer.is_ok() || is_silent);
        let trouble = answer
            .err()
            .filter(|_| is_silent)
            .map(|cause| report.trouble.clone().unwrap_or(cause));
        let has_given_up = is_overdue && *order == Order::Stop;
        let new = Report {
            seen,
            trouble,
            has_given_up,
            is_checked,
        };
        std::mem::replace(report, new.clone()) != new
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
        sync::mpsc,
    };

    use super::*;

    #[tokio::test]
    async fn a_stop_is_not_trusted_after_a_start_that_got_no_answer() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (wake, mut woken) = mpsc::unbounded_channel();
        let start = Order::Run(0, Arc::default());
        let line = Line::open(
            Client::new(Default::default(), Default::default()),
            listener.local_addr().unwrap(),
            "s",
            start,
            move || _ = wake.send(()),
        );
        let serve = async |is_answered: bool| {
            let (mut connection, _) = listener.accept().await.unwrap();
            assert!(connection.read(&mut [0; 4096]).await.unwrap() > 0);
            if is_answered {
                connection
                    .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n[]")
                    .await
                    .unwrap();
            }
            connection
        };
        let _look = serve(true).await;
        let start = serve(false).await;
        let line = line.with_order(Order::Stop);
        drop(start);
        let _stop = serve(true).await;
        while !line.report().has_given_up {
            woken.recv().await;
            assert_ne!(line.report().seen, Seen::Stopped);
        }
    }
}
