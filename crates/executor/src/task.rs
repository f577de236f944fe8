//! One task, from its start to its removal. A task is a command that the executor runs for the
//! sandbox controller.
//!
//! The task runs under a [wrapper], a shell that writes the task's exit code to a file. The task's
//! state is stored on disk too, so that a restarted executor can adopt the task.

use std::{
    env,
    io::{self, ErrorKind},
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::{
    api::{self, Process, ProcessStatus, Running, START_ERROR, Terminated},
    error::StartError,
    group::ProcessGroup,
    launch::{self, Launch},
    output, sidecar,
    signature::POD_UID_VARIABLE,
    store::TaskDirectory,
    wrapper,
};

/// The time between SIGTERM and SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(10);
/// The interval at which a stopping group is polled. Polling is needed because not all of its
/// members are the executor's children.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(100);
const SIGKILL_EXIT_CODE: i32 = 137;

/// The content of `task.json`.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    /// The fields of the process that [`launch::without_secrets`] keeps.
    process: Option<Process>,
    /// The UID of the pod in which the task was started.
    #[serde(default)]
    pod: Option<String>,
    started: SystemTime,
    /// The wrapper's process group. It is cleared once the group is gone, because its ID may then
    /// be reused.
    group: Option<ProcessGroup>,
    /// The groups that the wrapper's descendants created, as found while stopping the task. Each is
    /// removed once it is gone.
    #[serde(default, rename = "offshoots")]
    descendant_groups: Vec<ProcessGroup>,
    /// The result, which is set once the task has ended.
    outcome: Option<Terminated>,
    /// The time at which the task was deleted, timed out or lost its wrapper.
    stopping_since: Option<SystemTime>,
    /// Whether the task is being stopped because its wrapper died.
    #[serde(default)]
    crashed: bool,
    /// Whether a client has deleted the task. The task stays listed until its processes are gone.
    deleted: bool,
}

pub(crate) struct Task {
    name: String,
    directory: TaskDirectory,
    record: Record,
    /// Whether this executor has sent SIGTERM to the task. This flag is not stored, so that a crash
    /// between saving the record and signalling does not lose the signal.
    sigterm_sent: bool,
    /// Whether an earlier executor started the task, in which case the wrapper is not this
    /// executor's child.
    is_adopted: bool,
    /// Whether the task may have been started in sidecar mode, in which the file `steps` shows
    /// whether its program was reached.
    may_have_steps_file: bool,
}

impl Task {
    /// Creates a task. The caller must then call [`start`](Self::start) or [`fail`](Self::fail).
    pub(crate) fn new(task: api::Task, directory: TaskDirectory) -> Self {
        let record = Record {
            process: task.process.as_ref().map(launch::without_secrets),
            pod: env::var(POD_UID_VARIABLE).ok(),
            started: SystemTime::now(),
            group: None,
            descendant_groups: Vec::new(),
            outcome: None,
            stopping_since: None,
            crashed: false,
            deleted: false,
        };
        Self {
            name: task.name,
            directory,
            record,
            sigterm_sent: false,
            is_adopted: false,
            may_have_steps_file: false,
        }
    }

    pub(crate) fn load(name: String, directory: TaskDirectory) -> io::Result<Self> {
        // An earlier version of the executor may have stored the task's environment, which can hold
        // secrets. A damaged record is therefore removed, and a valid one is rewritten without
        // them.
        let mut record: Record = directory.load().inspect_err(|error| {
            if matches!(
                error.kind(),
                ErrorKind::InvalidData | ErrorKind::UnexpectedEof | ErrorKind::NotFound
            ) {
                directory.remove_record();
            }
        })?;
        let stored = record.process.take();
        record.process = stored.as_ref().map(launch::without_secrets);
        record
            .group
            .take_if(|group| !group.is_adoptable() || !group.is_running());
        record
            .descendant_groups
            .retain(|group| group.is_adoptable() && group.is_running());
        let task = Self {
            name,
            directory,
            record,
            sigterm_sent: false,
            is_adopted: true,
            may_have_steps_file: true,
        };
        if stored != task.record.process {
            task.save();
        }
        Ok(task)
    }

    pub(crate) fn start(&mut self, launch: Launch) -> Result<(), StartError> {
        self.directory.create().map_err(StartError::Files)?;
        self.may_have_steps_file = !launch.redirections.is_empty();
        let (group, start_pipe) = wrapper::spawn(launch, &self.directory)?;
        let pid = group.id;
        self.record.group = Some(group);
        self.directory
            .save_pid(pid)
            .and_then(|()| self.directory.save(&self.record))
            .map_err(StartError::Files)?;
        start_pipe.start_task();
        info!(task = ?self.name, pid, "started");
        Ok(())
    }

    /// Records a failure to start as the task's outcome.
    pub(crate) fn fail(&mut self, error: &StartError) {
        // As in a shell, 127 means that a command was not found, and 126 that it cannot be
        // executed.
        let code = if matches!(error, StartError::NotFound(_)) {
            127
        } else {
            126
        };
        // If the directory cannot be created, saving the record fails too, and that error is
        // logged.
        let _ = self.directory.create();
        self.finish(code, START_ERROR, error.to_string(), SystemTime::now());
    }

    pub(crate) fn delete(&mut self) {
        if !self.record.deleted {
            info!(task = ?self.name, "deleting");
            self.record.deleted = true;
            self.record
                .stopping_since
                .get_or_insert_with(SystemTime::now);
            self.save();
        }
    }

    /// Updates the task from the state of its processes and the time. `reaped` is the wrapper's
    /// exit code, if the wrapper was just reaped.
    pub(crate) fn sync(&mut self, reaped: Option<i32>) {
        let ended_group = self.record.group.take_if(|group| !group.may_exist());
        if ended_group.is_some() && self.record.outcome.is_some() {
            self.save();
        }
        let count_before = self.record.descendant_groups.len();
        self.record
            .descendant_groups
            .retain(ProcessGroup::may_exist);
        if self.record.descendant_groups.len() < count_before {
            self.save();
        }
        if self.record.outcome.is_none() && self.record.stopping_since.is_none() {
            self.check_for_exit(reaped);
        }
        if let Some(stopping_since) = self.record.stopping_since {
            self.stop(stopping_since);
        }
        if let Err(error) = output::rotate_logs(&self.directory) {
            warn!(task = ?self.name, %error, "cannot rotate the task's log");
        }
    }

    /// Records the outcome if the task has exited. Begins to stop the task if it has timed out or
    /// its wrapper has died.
    fn check_for_exit(&mut self, reaped: Option<i32>) {
        // The wrapper is checked before the `exit` file is read. In the other order, the wrapper
        // could write the file and exit in between, and would seem to have crashed.
        let is_running = self
            .record
            .group
            .as_ref()
            .is_some_and(ProcessGroup::is_leader_running);
        // The wrapper may have exited since the children were last reaped.
        let reaped = reaped.or_else(|| self.record.group.as_ref()?.reap_leader());
        let now = SystemTime::now();
        let exit = match reaped {
            Some(code) => Some((code, now)),
            None if is_running => None,
            None => self.stored_exit(),
        };
        let is_past_deadline = |at| self.deadline().is_some_and(|deadline| deadline <= at);
        // The task may have exited after its deadline, if no executor was running to stop it.
        let timed_out = match exit {
            Some((_, at)) => is_past_deadline(at),
            None => is_running && is_past_deadline(now),
        };
        if timed_out {
            info!(task = ?self.name, "timed out");
            self.record.stopping_since = Some(now);
            self.save();
        } else if let Some((code, at)) = exit {
            let start_failure = match self.process() {
                Some(process) if self.may_have_steps_file => {
                    sidecar::start_failure(&self.directory, process, code)
                }
                _ => None,
            };
            match start_failure {
                Some((code, cause)) => self.finish(code, START_ERROR, cause, at),
                None if code == 0 => self.finish(0, "Succeeded", String::new(), at),
                None => self.finish(code, "Failed", format!("exited with code {code}"), at),
            }
        } else if !is_running {
            info!(task = ?self.name, "the task's wrapper has died");
            self.record.crashed = true;
            self.record.stopping_since = Some(now);
            self.save();
        }
    }

    /// Reads the `exit` file of an adopted task. The task can write that file too, so it is trusted
    /// only when the executor cannot get the exit code from the kernel.
    fn stored_exit(&self) -> Option<(i32, SystemTime)> {
        if self.is_adopted {
            wrapper::read_exit_file(&self.directory)
        } else {
            None
        }
    }

    /// Takes the next step in stopping the task: SIGTERM, then SIGKILL after the grace period, and
    /// then the outcome once no process is left.
    fn stop(&mut self, stopping_since: SystemTime) {
        if self.has_groups() {
            // Find descendants before sending any signal, because a process cannot be traced once
            // its parent has exited.
            let found = self.find_descendant_groups();
            let already_sent = std::mem::replace(&mut self.sigterm_sent, true);
            for group in self
                .groups()
                .filter(|group| !already_sent || found.contains(&group.id))
            {
                group.signal(Signal::TERM);
                // A stopped process handles SIGTERM only after SIGCONT.
                group.signal(Signal::CONT);
            }
            if stopping_since
                .elapsed()
                .is_ok_and(|waited| waited < GRACE_PERIOD)
                && self.groups().any(ProcessGroup::is_running)
            {
                return;
            }
            // Send SIGKILL even if only zombies were seen, because a scan can miss a process that
            // is forked during it.
            self.groups().for_each(|group| group.signal(Signal::KILL));
            if self.groups().any(ProcessGroup::is_running) {
                return;
            }
            self.record.group = None;
            self.record.descendant_groups.clear();
        }
        if !self.is_active() {
            return;
        }
        if self.record.crashed {
            self.finish(
                SIGKILL_EXIT_CODE,
                "ProcessCrashed",
                "ended without an exit code".into(),
                SystemTime::now(),
            );
        } else {
            let message = format!(
                "timed out after {} s",
                self.timeout().unwrap_or_default().as_secs()
            );
            let exited_at = self
                .stored_exit()
                .map(|(_, at)| at)
                .filter(|at| *at < stopping_since);
            self.finish(
                SIGKILL_EXIT_CODE,
                "TaskTimeout",
                message,
                exited_at.unwrap_or_else(SystemTime::now),
            );
        }
    }

    /// Finds and stores the groups that descendants have created since the last scan, and returns
    /// their IDs.
    fn find_descendant_groups(&mut self) -> Vec<i32> {
        let known: Vec<_> = self.groups().collect();
        let found = ProcessGroup::of_descendants(
            &known,
            self.record.group.as_ref().map(ProcessGroup::session),
        );
        let ids: Vec<_> = found.iter().map(|group| group.id).collect();
        if !found.is_empty() {
            self.record.descendant_groups.extend(found);
            self.save();
        }
        ids
    }

    fn groups(&self) -> impl Iterator<Item = &ProcessGroup> {
        self.record
            .group
            .iter()
            .chain(&self.record.descendant_groups)
    }

    /// Whether any of the task's processes may still exist.
    pub(crate) fn has_groups(&self) -> bool {
        self.groups().next().is_some()
    }

    fn finish(&mut self, exit_code: i32, reason: &str, message: String, at: SystemTime) {
        info!(task = ?self.name, exit_code, reason, "ended");
        let duration = at.duration_since(self.record.started).unwrap_or_default();
        let limit = self.process().and_then(|process| process.output_bytes);
        self.record.outcome = Some(Terminated {
            output: limit.map(|limit| Box::new(output::collect(&self.directory, limit, duration))),
            exit_code,
            reason: reason.to_owned(),
            message,
            started_at: rfc3339(self.record.started),
            // File timestamps come from a coarser clock, so `at` can be earlier than the start.
            finished_at: rfc3339(at.max(self.record.started)),
        });
        self.save();
    }

    /// Saves the record and only logs an error, because a full disk must not keep a task from being
    /// stopped or reported.
    fn save(&self) {
        if let Err(error) = self.directory.save(&self.record) {
            warn!(task = ?self.name, %error, "cannot store the task's state");
        }
    }

    pub(crate) fn remove_files(&self) {
        if let Err(error) = self.directory.remove() {
            warn!(task = ?self.name, %error, "cannot remove the task's directory");
        }
    }

    /// Returns the time until [`sync`](Self::sync) is next needed, unless a child exits
    /// earlier.
    pub(crate) fn next_sync_in(&self) -> Option<Duration> {
        let next = match self.record {
            Record {
                stopping_since: Some(_),
                ..
            } if self.has_groups() => Some(STOP_POLL_INTERVAL),
            Record { outcome: None, .. } => self
                .deadline()
                .map(|at| at.duration_since(SystemTime::now()).unwrap_or_default()),
            _ => None,
        };
        let log_check = self.has_groups().then_some(output::CHECK_INTERVAL);
        next.into_iter().chain(log_check).min()
    }

    fn timeout(&self) -> Option<Duration> {
        let seconds = self.process()?.timeout_seconds?;
        (seconds > 0).then(|| Duration::from_secs(seconds.unsigned_abs()))
    }

    fn deadline(&self) -> Option<SystemTime> {
        self.record.started.checked_add(self.timeout()?)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    fn process(&self) -> Option<&Process> {
        self.record.process.as_ref()
    }

    pub(crate) fn group_id(&self) -> Option<i32> {
        self.record.group.as_ref().map(|group| group.id)
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.record.deleted
    }

    /// Whether the task keeps other tasks from starting.
    pub(crate) fn is_active(&self) -> bool {
        self.record.outcome.is_none() && !self.record.deleted
    }

    /// Whether the task was running and has left neither a process nor an exit code.
    pub(crate) fn has_vanished(&self) -> bool {
        matches!(
            self.record,
            Record {
                outcome: None,
                stopping_since: None,
                group: None,
                ..
            }
        ) && self.stored_exit().is_none()
    }

    /// Whether the task's files have come with a snapshot of another pod.
    pub(crate) fn is_of_another_pod(&self) -> bool {
        self.record.pod.is_some() && self.record.pod != env::var(POD_UID_VARIABLE).ok()
    }

    pub(crate) fn to_api(&self) -> api::Task {
        let terminated = self.record.outcome.clone();
        let running = terminated.is_none().then(|| Running {
            started_at: rfc3339(self.record.started),
        });
        api::Task {
            name: self.name.clone(),
            process: None,
            process_status: Some(ProcessStatus {
                waiting: None,
                running,
                terminated,
            }),
        }
    }
}

fn rfc3339(time: SystemTime) -> Option<String> {
    Some(format!("{:.0}", Timestamp::try_from(time).ok()?))
}
