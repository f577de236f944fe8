//! A task's process groups, and telling each from a later one with the same number.

use std::collections::{BTreeMap, BTreeSet};

use rustix::{
    io::Errno,
    process::{Pid, Signal, WaitOptions, kill_process_group, test_kill_process_group, waitpid},
};
use serde::{Deserialize, Serialize};

use crate::procfs;

/// The group that a wrapper leads, or one that its descendants made. The kernel does not reuse its
/// number while it has a member.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Group {
    /// Also the leader's pid.
    pub(crate) id: i32,
    /// None if the leader had gone when the group was found.
    leader_started: Option<u64>,
    /// Identifies the members once the leader has gone.
    session: i32,
    pid_space: String,
}

impl Group {
    pub(crate) fn led_by(pid: u32) -> Option<Self> {
        let leader = procfs::stat(pid.try_into().ok()?)?;
        Some(Self {
            id: leader.pid,
            leader_started: Some(leader.started),
            session: leader.session,
            pid_space: procfs::pid_space(),
        })
    }

    /// The further groups that descendants of the members of `known` have made. A group that one has
    /// merely joined is left out. `session` is the wrapper's, if it is still known.
    pub(crate) fn offshoots(known: &[&Self], session: Option<i32>) -> Vec<Self> {
        let Some(own) = procfs::own() else {
            return Vec::new();
        };
        let all: Vec<_> = procfs::processes().collect();
        let mut children = BTreeMap::<_, Vec<_>>::new();
        // A task may have started this executor, whose other tasks are not that one's.
        for process in all.iter().filter(|process| process.pid != own.pid) {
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
        let (mut family, mut groups) = (BTreeSet::new(), BTreeMap::new());
        while let Some(process) = pending.pop() {
            if family.insert(process.pid) {
                pending.extend(children.remove(&process.pid).unwrap_or_default());
                if !process.zombie {
                    groups.insert(process.group, process.session);
                }
            }
        }
        groups.retain(|id, _| {
            *id > 1 && *id != own.group && known.iter().all(|group| group.id != *id)
        });
        let made_by_family = |(id, its_session)| {
            let leader = all.iter().find(|process| process.pid == id);
            // A session cannot be joined, so any but the wrapper's was made by a descendant.
            let ours = session.is_some_and(|session| session != its_session)
                || match leader {
                    Some(_) => family.contains(&id),
                    None => all
                        .iter()
                        .all(|process| process.group != id || family.contains(&process.pid)),
                };
            ours.then(|| Self {
                id,
                leader_started: leader.map(|leader| leader.started),
                session: its_session,
                pid_space: procfs::pid_space(),
            })
        };
        groups.into_iter().filter_map(made_by_family).collect()
    }

    pub(crate) fn session(&self) -> i32 {
        self.session
    }

    /// Whether a stored group may be trusted at all.
    pub(crate) fn is_local(&self) -> bool {
        self.pid_space == procfs::pid_space()
            && procfs::own().is_none_or(|own| own.group != self.id)
    }

    pub(crate) fn leader_runs(&self) -> bool {
        procfs::stat(self.id)
            .is_some_and(|leader| Some(leader.started) == self.leader_started && !leader.zombie)
    }

    /// The wrapper's exit code, if it is this executor's child and waits to be reaped.
    pub(crate) fn reap_leader(&self) -> Option<i32> {
        waitpid(Some(self.pid()?), WaitOptions::NOHANG)
            .ok()??
            .1
            .exit_status()
    }

    /// False once the number is free or has a new owner. This is cheap, and counts zombies.
    pub(crate) fn may_exist(&self) -> bool {
        self.pid()
            .is_some_and(|id| test_kill_process_group(id) != Err(Errno::SRCH))
            && procfs::stat(self.id)
                .is_none_or(|leader| Some(leader.started) == self.leader_started)
    }

    /// Whether any member is more than a zombie.
    pub(crate) fn runs(&self) -> bool {
        // The group exists, so if no member shows, one is hidden or was forked during the scan.
        self.members().is_some_and(|members| {
            members.is_empty() || members.iter().any(|member| !member.zombie)
        })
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
        let members: Vec<_> = procfs::processes()
            .filter(|process| process.group == self.id)
            .collect();
        members
            .iter()
            .all(|member| member.session == self.session)
            .then_some(members)
    }

    /// To `kill`, group 0 is the caller's own and group 1 is every process.
    fn pid(&self) -> Option<Pid> {
        if self.id > 1 {
            Pid::from_raw(self.id)
        } else {
            None
        }
    }
}
