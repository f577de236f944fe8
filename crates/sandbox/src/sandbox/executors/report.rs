//! What a sandbox wants from an executor, and what is known about that executor. An executor is the
//! HTTP server in a pod that runs the sandbox's task, a user's command.

use std::{net::SocketAddr, sync::Arc};

use drover_core::{meta::MetaExt, pod::PodView};
use drover_executor::api::{PORT, Process, Terminated};

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(in crate::sandbox) struct ExecutorId {
    pub(in crate::sandbox) pod_uid: String,
    pub(in crate::sandbox) address: SocketAddr,
}

impl ExecutorId {
    /// Returns `None` if the pod has no IP.
    pub(in crate::sandbox) fn of(pod: &PodView) -> Option<Self> {
        let address = SocketAddr::new(pod.status.pod_ip.parse().ok()?, PORT);
        let pod_uid = pod.uid_str().to_owned();
        Some(Self { pod_uid, address })
    }
}

/// What the worker for an executor should do.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::sandbox) enum ExecutorRequest {
    /// Keep the report up to date.
    Poll,
    /// Poll at once, and set [`ExecutorReport::is_refreshed`] afterwards.
    Refresh,
    /// Start the sandbox's task of this index.
    Run(usize, Arc<Process>),
    Stop,
    /// Start nothing, and stop polling an executor that has no task.
    Idle,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::sandbox) struct ExecutorReport {
    pub(in crate::sandbox) state: TaskState,
    /// Why the executor has not answered for a while.
    pub(in crate::sandbox) error: Option<String>,
    /// Whether a stop has taken too long to wait for, or could still be undone by an unanswered
    /// start.
    pub(in crate::sandbox) is_stop_abandoned: bool,
    /// Whether the executor has answered since [`ExecutorRequest::Refresh`], or has been
    /// unreachable for a while.
    pub(in crate::sandbox) is_refreshed: bool,
}

impl ExecutorReport {
    /// Clears the parts of the report that answer an earlier request, so that they are not taken
    /// for the answer to `desired`.
    pub(super) fn invalidate(&mut self, desired: &ExecutorRequest) {
        self.is_stop_abandoned = false;
        // A pause goes from a refresh to a stop, and would return to the refresh if the stop
        // cleared `is_refreshed`.
        self.is_refreshed &= *desired == ExecutorRequest::Stop;
        if self.state == TaskState::Stopped {
            self.state = TaskState::Stopping;
        }
    }
}

/// What an executor last said about its task. A number is the index of one of the sandbox's tasks.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::sandbox) enum TaskState {
    #[default]
    NotPolled,
    /// The executor was called, and has never answered.
    NeverAnswered,
    NoTask,
    /// The executor has refused to start the task for a while, with this message, and lists no
    /// task.
    Refusing(usize, String),
    Starting(usize),
    Running(usize),
    Ended(usize, Terminated),
    /// The executor has just stopped listing the task. The pod's status may soon say why.
    Missing(usize),
    /// The executor had the task, and has not listed it for a while.
    Lost(usize),
    /// The executor's tasks are being stopped, so their exit codes are not their own results.
    Stopping,
    /// The executor lists no task, and no task has been sent since.
    Stopped,
}

impl TaskState {
    /// The task that the executor has or had.
    pub(in crate::sandbox) fn task(&self) -> Option<usize> {
        match self {
            Self::Starting(task) | Self::Running(task) | Self::Ended(task, _) => Some(*task),
            Self::Missing(task) | Self::Lost(task) => Some(*task),
            _ => None,
        }
    }
}
