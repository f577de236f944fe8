//! The process groups of a task (a command that the executor runs).
//!
//! A task starts in the group of its [wrapper](crate::wrapper), the shell that waits for it, and
//! may create more groups. The kernel reuses group IDs, so each group is stored with enough detail
//! to tell it from a later group with the same ID.

use std::collections::{BTreeMap, BTreeSet};

use rustix::{
    io::Errno,
    process::{Pid, Signal, WaitOptions, kill_process_group, test_kill_process_group, waitpid},
};
use serde::{Deserialize, Serialize};

use crate::procfs;

/// A process group that a wrapper leads, or that one of its descendants created. The kernel does
/// not reuse the ID while the group has a member.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ProcessGroup {
    /// The process group ID, which is also the leader's PID.
    pub(crate) id: i32,
    /// The leader's start time, or `None` if the leader had exited before the group was found.
    leader_started: Option<u64>,
    /// The session ID, which identifies the members once the leader has exited.
    session: i32,
    /// The boot and the PID namespace in which `id` is valid. See [`procfs::pid_space`].
    pid_space: String,
}

impl ProcessGroup {
    /// Returns the group whose leader is the process `pid`.
    pub(crate) fn led_by(pid: u32) -> Option<Self> {
        let leader = procfs::stat(pid.try_into().ok()?)?;
        Some(Self {
            id: leader.pid,
            leader_started: Some(leader.started),
            session: leader.session,
            pid_space: procfs::pid_space(),
        })
    }

    /// Finds the other groups that descendants of the members of `known` have created. A group that
    /// a descendant only joined is left out. `session` is the wrapper's session, if it is still
    /// known.
    pub(crate) fn of_descendants(known: &[&Self], session: Option<i32>) -> Vec<Self> {
        let Some(executor) = procfs::current_process() else {
            return Vec::new();
        };
        let all: Vec<_> = procfs::processes().collect();
        let mut children = BTreeMap::<_, Vec<_>>::new();
        // Skip the executor itself. A task may have started this executor, and the executor's other
        // tasks must not count as that task's descendants.
        for process in all.iter().filter(|process| process.pid != executor.pid) {
            children.entry(process.parent).or_default().push(process);
        }
        let mut pending: Vec<_> = all
            .iter()
            .filter(|process| {
                known
                    .iter()
                    .any(|group| (group.id, group.session) == (process.group, process.session))
            })
            .collect();
        // Walk down the process tree, and collect the session of each group that has a live
        // descendant.
        let (mut descendants, mut groups) = (BTreeSet::new(), BTreeMap::new());
        while let Some(process) = pending.pop() {
            if descendants.insert(process.pid) {
                pending.extend(children.remove(&process.pid).unwrap_or_default());
                if !process.zombie {
                    groups.insert(process.group, process.session);
                }
            }
        }
        groups.retain(|id, _| {
            *id > 1 && *id != executor.group && known.iter().all(|group| group.id != *id)
        });
        let created_by_descendant = |(id, group_session)| {
            let leader = all.iter().find(|process| process.pid == id);
            // A process cannot join an existing session, so a descendant created any session other
            // than the wrapper's.
            let is_created_by_descendant = session.is_some_and(|session| session != group_session)
                || match leader {
                    Some(_) => descendants.contains(&id),
                    None => all
                        .iter()
                        .all(|process| process.group != id || descendants.contains(&process.pid)),
                };
            is_created_by_descendant.then(|| Self {
                id,
                leader_started: leader.map(|leader| leader.started),
                session: group_session,
                pid_space: procfs::pid_space(),
            })
        };
        groups
            .into_iter()
            .filter_map(created_by_descendant)
            .collect()
    }

    pub(crate) fn session(&self) -> i32 {
        self.session
    }

    /// Whether a group that an earlier executor stored may be signalled. The group must be from
    /// this boot and PID namespace, and must not be this executor's own group.
    pub(crate) fn is_adoptable(&self) -> bool {
        self.pid_space == procfs::pid_space()
            && procfs::current_process().is_none_or(|executor| executor.group != self.id)
    }

    pub(crate) fn is_leader_running(&self) -> bool {
        procfs::stat(self.id)
            .is_some_and(|leader| Some(leader.started) == self.leader_started && !leader.zombie)
    }

    /// Reaps the wrapper and returns its exit code, if it is this executor's child and has exited.
    pub(crate) fn reap_leader(&self) -> Option<i32> {
        waitpid(Some(self.pid()?), WaitOptions::NOHANG)
            .ok()??
            .1
            .exit_status()
    }

    /// Returns false once the group ID is free or has been reused. The check is cheap, and counts
    /// zombies as members.
    pub(crate) fn may_exist(&self) -> bool {
        self.pid()
            .is_some_and(|id| test_kill_process_group(id) != Err(Errno::SRCH))
            && procfs::stat(self.id)
                .is_none_or(|leader| Some(leader.started) == self.leader_started)
    }

    /// Whether the group has a member that is not a zombie.
    pub(crate) fn is_running(&self) -> bool {
        // The group exists, so an empty list means that a member is hidden or was forked during the
        // scan.
        self.members().is_some_and(|members| {
            members.is_empty() || members.iter().any(|member| !member.zombie)
        })
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if let Some(id) = self.pid()
            && self.members().is_some()
        {
            // The error is ignored: a process that cannot be signalled keeps its task listed, which
            // shows the problem.
            let _ = kill_process_group(id, signal);
        }
    }

    /// Returns `None` if the group no longer exists, or if unrelated processes have reused its ID.
    fn members(&self) -> Option<Vec<procfs::Stat>> {
        if !self.may_exist() {
            return None;
        }
        let members: Vec<_> = procfs::processes()
            .filter(|process| process.group == self.id)
            .collect();
        members
            .iter()
            .all(|member| member.session == self.session)
            .then_some(members)
    }

    /// Returns `None` for the IDs 0 and 1, which `kill` treats as the caller's own group and as
    /// every process.
    fn pid(&self) -> Option<Pid> {
        if self.id > 1 {
            Pid::from_raw(self.id)
        } else {
            None
        }
    }
}
