//! A task's process group, and telling it from a later one with the same number.

use rustix::{
    io::Errno,
    process::{Pid, Signal, WaitOptions, kill_process_group, test_kill_process_group, waitpid},
};
use serde::{Deserialize, Serialize};

use crate::procfs;

/// The group that a wrapper leads. The kernel does not reuse its number while it has a member.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Group {
    /// Also the wrapper's pid.
    pub(crate) id: i32,
    leader_started: u64,
    /// Identifies the members once the wrapper has gone.
    session: i32,
    pid_space: String,
}

impl Group {
    pub(crate) fn led_by(pid: u32) -> Option<Self> {
        let leader = procfs::stat(pid.try_into().ok()?)?;
        Some(Self {
            id: leader.pid,
            leader_started: leader.started,
            session: leader.session,
            pid_space: procfs::pid_space(),
        })
    }

    /// Whether a stored group may be trusted at all.
    pub(crate) fn is_local(&self) -> bool {
        self.pid_space == procfs::pid_space()
    }

    pub(crate) fn leader_runs(&self) -> bool {
        procfs::stat(self.id).is_some_and(|leader| leader.started == self.leader_started && !leader.zombie)
    }

    /// The wrapper's exit code, if it is this executor's child and waits to be reaped.
    pub(crate) fn reap_leader(&self) -> Option<i32> {
        waitpid(Some(self.pid()?), WaitOptions::NOHANG).ok()??.1.exit_status()
    }

    /// False once the number is free or has a new owner. This is cheap, and counts zombies.
    pub(crate) fn may_exist(&self) -> bool {
        self.pid().is_some_and(|id| test_kill_process_group(id) != Err(Errno::SRCH))
            && procfs::stat(self.id).is_none_or(|leader| leader.started == self.leader_started)
    }

    /// Whether any member is more than a zombie.
    pub(crate) fn runs(&self) -> bool {
        // The group exists, so if no member shows, one is hidden or was forked during the scan.
        self.members()
            .is_some_and(|members| members.is_empty() || members.iter().any(|member| !member.zombie))
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if let Some(id) = self.pid()
            && self.members().is_some()
        {
            // What cannot be signalled keeps its task listed, which is the report.
            let _ = kill_process_group(id, signal);
        }
    }

    /// None if the group has gone, or is a stranger's.
    fn members(&self) -> Option<Vec<procfs::Stat>> {
        if !self.may_exist() {
            return None;
        }
        let members: Vec<_> = procfs::processes().filter(|process| process.group == self.id).collect();
        members.iter().all(|member| member.session == self.session).then_some(members)
    }

    /// To `kill`, group 0 is the caller's own and group 1 is every process.
    fn pid(&self) -> Option<Pid> {
        if self.id > 1 { Pid::from_raw(self.id) } else { None }
    }
}
