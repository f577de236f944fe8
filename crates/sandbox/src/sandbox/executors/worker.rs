//! The background worker that starts, polls and stops one pod's task. A task is a user's command. The
//! worker controls it through the executor, an HTTP server in that pod.

use std::{net::SocketAddr, time::Duration};

use drover_core::text::shorten;
use drover_executor::api::{Process, Task as ExecutorTask, Variable};
use drover_runtime::{Task, TaskContext, TaskStatus};
use tokio::time::Instant;

use super::{
    client::{Error, ExecutorClient},
    report::{ExecutorId, ExecutorReport, ExecutorRequest, TaskState},
};

/// The variable that holds the index of a task.
const INDEX_VARIABLE: &str = "DROVER_INDEX";
/// Polls begin at the shortest interval, for short tasks, and slow down to the longest one.
const SHORTEST_POLL_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_POLL_INTERVAL: Duration = Duration::from_secs(3);
/// Errors that last less than this are not reported, because the executor may be starting.
const ERROR_GRACE_PERIOD: Duration = Duration::from_secs(5);
/// How long to wait for a stop. This is well above the executor's 10 s between SIGTERM and SIGKILL.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the executor may omit a known task before the task counts as lost. The kubelet reports a
/// container's restart well within this time.
const MISSING_TIMEOUT: Duration = Duration::from_secs(20);

pub(in crate::sandbox) struct ExecutorWorker(pub(in crate::sandbox) ExecutorClient);

impl ExecutorWorker {
    /// The worker's last report, without the parts that the latest input has made stale.
    pub(in crate::sandbox) fn report(status: TaskStatus<Self>) -> ExecutorReport {
        let mut report = status.output.unwrap_or_default();
        if !status.output_matches_input {
            report.invalidate(&status.input);
        }
        report
    }
}

impl Task for ExecutorWorker {
    type Id = ExecutorId;
    type Input = ExecutorRequest;
    type Output = ExecutorReport;

    async fn run(&self, context: &TaskContext<Self>) {
        let ExecutorId { pod_uid, address } = context.id();
        let mut session = Session::new(self.0.for_pod(pod_uid), *address, context.object().name());
        session.set_desired(context.input());
        loop {
            let has_new_input = if session.is_idle() {
                context.input_changed().await;
                true
            } else {
                let wait = tokio::time::timeout_at(session.next_call_at, context.input_changed());
                wait.await.is_ok()
            };
            if has_new_input {
                session.set_desired(context.input());
            } else {
                session.call().await;
            }
            // If the input has changed during the call, the runtime marks this report as not
            // current.
            context.report(session.report.clone());
        }
    }
}

/// What the worker remembers between its calls.
struct Session {
    client: ExecutorClient,
    address: SocketAddr,
    /// A task's name is this prefix and the task's index.
    task_name_prefix: String,
    desired: ExecutorRequest,
    report: ExecutorReport,
    next_call_at: Instant,
    last_change_at: Instant,
    failing_since: Option<Instant>,
    stopping_since: Option<Instant>,
    refused_since: Option<Instant>,
    missing_since: Option<Instant>,
    /// Whether a start request got no HTTP response, and its task has not been seen. That request
    /// could still arrive after a stop.
    has_unconfirmed_start: bool,
}

impl Session {
    fn new(client: ExecutorClient, address: SocketAddr, sandbox: &str) -> Self {
        Self {
            client,
            address,
            task_name_prefix: format!("{sandbox}-"),
            desired: ExecutorRequest::Idle,
            report: ExecutorReport::default(),
            next_call_at: Instant::now(),
            last_change_at: Instant::now(),
            failing_since: None,
            stopping_since: None,
            refused_since: None,
            missing_since: None,
            has_unconfirmed_start: false,
        }
    }

    fn set_desired(&mut self, desired: ExecutorRequest) {
        let now = Instant::now();
        // A worker that is already polling keeps its interval.
        if desired != ExecutorRequest::Poll
            || matches!(self.desired, ExecutorRequest::Stop | ExecutorRequest::Idle)
        {
            self.next_call_at = now;
        }
        self.report.invalidate(&desired);
        self.stopping_since = None;
        if desired == ExecutorRequest::Stop {
            // A stop is finished even if the input changes. Otherwise the exit code that the stop
            // causes would be reported as the task's result.
            self.report.state = TaskState::Stopping;
            (self.stopping_since, self.failing_since, self.last_change_at) = (Some(now), None, now);
        }
        self.desired = desired;
    }

    fn is_idle(&self) -> bool {
        match self.report.state {
            TaskState::Stopped | TaskState::Ended(..) | TaskState::Lost(_) => true,
            TaskState::NoTask => self.desired == ExecutorRequest::Idle,
            _ => false,
        }
    }

    /// Makes the call that is due, and updates the report.
    async fn call(&mut self) {
        let before = self.report.clone();
        let answer = self.send_request(&before.state).await;
        if answer.is_ok() {
            self.failing_since = None;
        }
        let is_unreachable =
            answer.is_err() && has_lasted(&mut self.failing_since, ERROR_GRACE_PERIOD);
        self.report = ExecutorReport {
            is_refreshed: self.desired == ExecutorRequest::Refresh
                && (answer.is_ok() || is_unreachable),
            is_stop_abandoned: self.stopping_since.is_some_and(|since| {
                is_unreachable || self.has_unconfirmed_start || since.elapsed() >= STOP_TIMEOUT
            }),
            error: match &answer {
                Err(error) if is_unreachable => before.error.clone().or(Some(error.clone())),
                _ => None,
            },
            state: match answer {
                // The stop is no longer wanted, and `NoTask` allows a new start.
                Ok(TaskState::Stopped) if self.desired != ExecutorRequest::Stop => {
                    TaskState::NoTask
                }
                Ok(state) => state,
                Err(_) if before.state == TaskState::NotPolled => TaskState::NeverAnswered,
                Err(_) => before.state.clone(),
            },
        };
        if self.report != before {
            self.last_change_at = Instant::now();
        }
        let interval = self.last_change_at.elapsed() / 4;
        let interval = interval.clamp(SHORTEST_POLL_INTERVAL, LONGEST_POLL_INTERVAL);
        self.next_call_at = Instant::now() + interval;
    }

    async fn send_request(&mut self, state: &TaskState) -> Result<TaskState, String> {
        let answer = match (self.desired.clone(), state) {
            (_, TaskState::Stopping) => self.stop().await,
            (ExecutorRequest::Run(index, process), TaskState::NoTask | TaskState::Refusing(..)) => {
                self.start(index, &process).await
            }
            _ => self.poll(state).await,
        };
        self.has_unconfirmed_start &= !answer.as_ref().is_ok_and(|state| state.task().is_some());
        answer.map_err(|error| {
            let (Error::Refused(cause) | Error::Unsent(cause) | Error::Unanswered(cause)) = error;
            shorten(&cause, 300)
        })
    }

    async fn stop(&self) -> Result<TaskState, Error> {
        let may_be_undone = self.has_unconfirmed_start && self.desired == ExecutorRequest::Stop;
        let remaining_tasks = self.client.set_tasks(self.address, &[]).await?;
        if remaining_tasks.is_empty() && !may_be_undone {
            return Ok(TaskState::Stopped);
        }
        Ok(TaskState::Stopping)
    }

    async fn start(&mut self, index: usize, process: &Process) -> Result<TaskState, Error> {
        let mut process = process.clone();
        // The executor lets a later variable override an earlier one, so the user's own value wins.
        let variable = Variable {
            name: INDEX_VARIABLE.into(),
            value: index.to_string(),
            value_from: None,
        };
        process.env.insert(0, variable);
        let task = ExecutorTask {
            name: format!("{}{index}", self.task_name_prefix),
            process: Some(process),
            process_status: None,
        };
        let answer = self.client.set_tasks(self.address, &[task]).await;
        self.has_unconfirmed_start |= matches!(answer, Err(Error::Unanswered(_)));
        let Err(Error::Refused(cause)) = answer else {
            return answer.map(|tasks| self.state_from_tasks(tasks));
        };
        // Drover's executor keeps a task that can never start in its list. The executor of
        // OpenSandbox, the project that defines this API, rejects such a task with the same error as
        // for a temporary failure. So only rejections that persist are reported.
        let has_persisted = has_lasted(&mut self.refused_since, ERROR_GRACE_PERIOD);
        let listed = self.client.get_tasks(self.address).await?;
        Ok(match self.state_from_tasks(listed) {
            TaskState::NoTask if has_persisted => TaskState::Refusing(index, cause),
            state => state,
        })
    }

    async fn poll(&mut self, before: &TaskState) -> Result<TaskState, Error> {
        let listed = self.client.get_tasks(self.address).await?;
        let state = self.state_from_tasks(listed);
        // A task that its executor has forgotten must not count as one that was never started.
        let (TaskState::NoTask, Some(task)) = (&state, before.task()) else {
            self.missing_since = None;
            return Ok(state);
        };
        if has_lasted(&mut self.missing_since, MISSING_TIMEOUT) {
            return Ok(TaskState::Lost(task));
        }
        Ok(TaskState::Missing(task))
    }

    /// Tasks that do not have the sandbox's prefix are ignored.
    fn state_from_tasks(&self, tasks: Vec<ExecutorTask>) -> TaskState {
        let state = tasks.into_iter().find_map(|task| {
            let suffix = task.name.strip_prefix(&self.task_name_prefix)?;
            let (index, status) = (
                suffix.parse().ok()?,
                task.process_status.unwrap_or_default(),
            );
            Some(match status.terminated {
                Some(end) => TaskState::Ended(index, end),
                None if status.running.is_some() => TaskState::Running(index),
                None => TaskState::Starting(index),
            })
        });
        state.unwrap_or(TaskState::NoTask)
    }
}

/// Whether `duration` has passed since `start`, which is set to the present if it is `None`.
fn has_lasted(start: &mut Option<Instant>, duration: Duration) -> bool {
    start.get_or_insert_with(Instant::now).elapsed() >= duration
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    #[tokio::test]
    async fn a_stop_is_confirmed_unless_a_start_got_no_answer() {
        for (answers_start, state) in [(true, TaskState::Stopped), (false, TaskState::Stopping)] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let client = ExecutorClient::new(Default::default(), Default::default());
            let mut session = Session::new(client, listener.local_addr().unwrap(), "s");
            let serve = async |is_answered: bool| {
                let (mut connection, _) = listener.accept().await.unwrap();
                assert!(connection.read(&mut [0; 4096]).await.unwrap() > 0);
                if is_answered {
                    connection
                        .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n[]")
                        .await
                        .unwrap();
                }
            };
            session.set_desired(ExecutorRequest::Run(0, Arc::default()));
            tokio::join!(session.call(), serve(true));
            tokio::join!(session.call(), serve(answers_start));
            session.set_desired(ExecutorRequest::Stop);
            tokio::join!(session.call(), serve(true));
            assert_eq!(session.report.state, state);
            assert_eq!(session.report.is_stop_abandoned, !answers_start);
        }
    }

    #[test]
    fn a_report_for_an_earlier_request_confirms_neither_a_stop_nor_a_refresh() {
        let answered = ExecutorReport {
            state: TaskState::Stopped,
            error: None,
            is_stop_abandoned: true,
            is_refreshed: true,
        };
        let read = |input, output_matches_input| {
            ExecutorWorker::report(TaskStatus {
                input,
                output: Some(answered.clone()),
                output_matches_input,
                is_running: true,
            })
        };
        assert_eq!(read(ExecutorRequest::Stop, true), answered);
        let stop = read(ExecutorRequest::Stop, false);
        assert_eq!(
            (stop.state, stop.is_stop_abandoned, stop.is_refreshed),
            (TaskState::Stopping, false, true)
        );
        assert!(!read(ExecutorRequest::Refresh, false).is_refreshed);
    }
}
