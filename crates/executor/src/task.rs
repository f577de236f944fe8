//! One task, from its start to its removal.

use std::{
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
    group::Group,
    launch::{self, Launch},
    sidecar,
    store::Directory,
    wrapper,
};

/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(10);
/// How often a stopping group is looked at: not all its members are the executor's children.
const STOPPING_POLL: Duration = Duration::from_millis(100);
const KILLED: i32 = 137;

/// The content of `task.json`.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    /// Only what [`launch::without_secrets`] leaves of it.
    process: Option<Process>,
    started: SystemTime,
    /// Dropped once the group is seen to be gone, since its number may then be reused.
    group: Option<Group>,
    /// The groups that the wrapper's descendants made, as found during a stop. Dropped likewise.
    #[serde(default)]
    offshoots: Vec<Group>,
    outcome: Option<Terminated>,
    /// When the deletion or the time-out began, or the wrapper was found dead.
    stopping_since: Option<SystemTime>,
    /// Whether the stop began because the wrapper died.
    #[serde(default)]
    crashed: bool,
    deleted: bool,
}

pub(crate) struct Task {
    name: String,
    directory: Directory,
    record: Record,
    /// Not stored, so that a crash between the record and the signal does not lose the signal.
    asked_to_stop: bool,
    /// Whether an earlier executor started it, so that its wrapper is not this one's child.
    is_taken_over: bool,
    /// Whether it may have been started in sidecar mode, whose wrapper writes the file `steps`.
    has_steps: bool,
}

impl Task {
    /// A task that is yet to [`start`](Self::start) or [`fail`](Self::fail).
    pub(crate) fn new(task: api::Task, directory: Directory) -> Self {
        let record = Record {
            process: task.process.as_ref().map(launch::without_secrets),
            started: SystemTime::now(),
            group: None,
            offshoots: Vec::new(),
            outcome: None,
            stopping_since: None,
            crashed: false,
            deleted: false,
        };
        Self {
            name: task.name,
            directory,
            record,
            asked_to_stop: false,
            is_taken_over: false,
            has_steps: false,
        }
    }

    pub(crate) fn load(name: String, directory: Directory) -> io::Result<Self> {
        // An earlier executor may have stored the task's environment, also in a record that is damaged.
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
            .take_if(|group| !group.is_local() || !group.runs());
        record
            .offshoots
            .retain(|group| group.is_local() && group.runs());
        let task = Self {
            name,
            directory,
            record,
            asked_to_stop: false,
            is_taken_over: true,
            has_steps: true,
        };
        if stored != task.record.process {
            task.save();
        }
        Ok(task)
    }

    pub(crate) fn start(&mut self, launch: Launch) -> Result<(), StartError> {
        self.directory.create().map_err(StartError::Files)?;
        self.has_steps = !launch.redirections.is_empty();
        let (group, gate) = wrapper::spawn(launch, &self.directory)?;
        let pid = group.id;
        self.record.group = Some(group);
        self.directory
            .save_pid(pid)
            .and_then(|()| self.directory.save(&self.record))
            .map_err(StartError::Files)?;
        gate.open();
        info!(task = ?self.name, pid, "started");
        Ok(())
    }

    /// Keeps the reason why it could not start as its outcome.
    pub(crate) fn fail(&mut self, error: &StartError) {
        let code = if matches!(error, StartError::NotFound(_)) {
            127
        } else {
            126
        };
        // If this fails, so does the save, which says so.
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

    /// Catches up with its processes and the clock. `reaped` is its wrapper's exit code, if just learnt.
    pub(crate) fn advance(&mut self, reaped: Option<i32>) {
        if self
            .record
            .group
            .take_if(|group| !group.may_exist())
            .is_some()
            && self.record.outcome.is_some()
        {
            self.save();
        }
        if self
            .record
            .offshoots
            .extract_if(.., |group| !group.may_exist())
            .count()
            > 0
        {
            self.save();
        }
        if self.record.outcome.is_none() && self.record.stopping_since.is_none() {
            self.watch(reaped);
        }
        if let Some(since) = self.record.stopping_since {
            self.stop(since);
        }
    }

    fn watch(&mut self, reaped: Option<i32>) {
        // Asked first: a wrapper writes its file before it exits.
        let runs = self.record.group.as_ref().is_some_and(Group::leader_runs);
        // It may have exited since the children were reaped.
        let reaped = reaped.or_else(|| self.record.group.as_ref()?.reap_leader());
        let now = SystemTime::now();
        let exit = reaped
            .map(|code| (code, now))
            .or_else(|| if runs { None } else { self.stored_exit() });
        let overdue = |at| self.deadline().is_some_and(|deadline| deadline <= at);
        // With no executor to stop it, it may have exited after its deadline.
        let timed_out = exit.map_or(runs && overdue(now), |(_, at)| overdue(at));
        if timed_out {
            info!(task = ?self.name, "timed out");
            self.record.stopping_since = Some(now);
            self.save();
        } else if let Some((code, at)) = exit {
            let process = self.process().filter(|_| self.has_steps);
            match process.and_then(|process| sidecar::failure(&self.directory, process, code)) {
                Some((code, cause)) => self.finish(code, START_ERROR, cause, at),
                None if code == 0 => self.finish(0, "Succeeded", String::new(), at),
                None => self.finish(code, "Failed", format!("exited with code {code}"), at),
            }
        } else if !runs {
            info!(task = ?self.name, "lost its wrapper");
            self.record.crashed = true;
            self.record.stopping_since = Some(now);
            self.save();
        }
    }

    /// The content of the `exit` file. The task can write that file too, so it counts only where the executor
    /// cannot ask the kernel.
    fn stored_exit(&self) -> Option<(i32, SystemTime)> {
        self.is_taken_over.then(|| wrapper::exit(&self.directory))?
    }

    fn stop(&mut self, since: SystemTime) {
        if self.has_groups() {
            // Before any signal: a process whose parent has ended can no longer be traced.
            let found = self.find_offshoots();
            let asked = std::mem::replace(&mut self.asked_to_stop, true);
            for group in self
                .groups()
                .filter(|group| !asked || found.contains(&group.id))
            {
                group.signal(Signal::TERM);
                // A stopped process cannot act on it otherwise.
                group.signal(Signal::CONT);
            }
            if since.elapsed().is_ok_and(|waited| waited < GRACE) && self.groups().any(Group::runs)
            {
                return;
            }
            // Also when only zombies showed: a scan can miss a process that is forked meanwhile.
            self.groups().for_each(|group| group.signal(Signal::KILL));
            if self.groups().any(Group::runs) {
                return;
            }
            self.record.group = None;
            self.record.offshoots.clear();
        }
        if !self.is_active() {
            return;
        }
        if self.record.crashed {
            self.finish(
                KILLED,
                "ProcessCrashed",
                "ended without an exit code".into(),
                SystemTime::now(),
            );
        } else {
            let message = format!(
                "timed out after {} s",
                self.timeout().unwrap_or_default().as_secs()
            );
            let own_exit = self
                .stored_exit()
                .map(|(_, at)| at)
                .filter(|at| *at < since);
            self.finish(
                KILLED,
                "TaskTimeout",
                message,
                own_exit.unwrap_or_else(SystemTime::now),
            );
        }
    }

    /// Stores the groups that are new since the last look, and returns their numbers.
    fn find_offshoots(&mut self) -> Vec<i32> {
        let known: Vec<_> = self.groups().collect();
        let found = Group::offshoots(&known, self.record.group.as_ref().map(Group::session));
        let ids: Vec<_> = found.iter().map(|group| group.id).collect();
        if !found.is_empty() {
            self.record.offshoots.extend(found);
            self.save();
        }
        ids
    }

    fn groups(&self) -> impl Iterator<Item = &Group> {
        self.record.group.iter().chain(&self.record.offshoots)
    }

    /// Whether any of its processes may be left.
    pub(crate) fn has_groups(&self) -> bool {
        self.groups().next().is_some()
    }

    fn finish(&mut self, exit_code: i32, reason: &str, message: String, at: SystemTime) {
        info!(task = ?self.name, exit_code, reason, "ended");
        self.record.outcome = Some(Terminated {
            exit_code,
            reason: reason.to_owned(),
            message,
            started_at: rfc3339(self.record.started),
            // Files are stamped by a coarser clock.
            finished_at: rfc3339(at.max(self.record.started)),
        });
        self.save();
    }

    /// A full disk must not keep a task from being stopped or reported.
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

    /// How long it can go without [`advance`](Self::advance), if no child exits.
    pub(crate) fn patience(&self) -> Option<Duration> {
        match self.record {
            Record {
                stopping_since: Some(_),
                ..
            } if self.has_groups() => Some(STOPPING_POLL),
            Record { outcome: None, .. } => Some(
                self.deadline()?
                    .duration_since(SystemTime::now())
                    .unwrap_or_default(),
            ),
            _ => None,
        }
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

    /// Whether it keeps another task from starting.
    pub(crate) fn is_active(&self) -> bool {
        self.record.outcome.is_none() && !self.record.deleted
    }

    /// Whether it was running and nothing is left of it, not even an exit code.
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

    pub(crate) fn view(&self) -> api::Task {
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
