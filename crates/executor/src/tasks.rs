//! All the executor's tasks, and the rules for adding one.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    time::Duration,
};

use rustix::process::{WaitOptions, wait};
use tracing::{info, warn};

use crate::{
    Flags, api,
    error::{Refusal, StartError},
    launch::{self, Launch},
    sidecar,
    store::Store,
    task::Task,
};

const MAX_TASKS: usize = 100;

/// What becomes of a task that cannot start.
#[derive(Clone, Copy)]
pub(crate) enum OnFailure {
    /// It is listed with the cause, where a controller finds it.
    Keep,
    Forget,
}

pub(crate) struct Tasks {
    store: Store,
    /// Set in sidecar mode.
    main_container: Option<String>,
    by_name: BTreeMap<String, Task>,
}

impl Tasks {
    pub(crate) fn load(store: Store, flags: &Flags) -> io::Result<Self> {
        let mut by_name = BTreeMap::new();
        for name in store.names()? {
            let Some(directory) = store.directory(&name) else {
                continue;
            };
            match Task::load(name.clone(), directory) {
                Ok(task) if task.has_vanished() => {
                    info!(task = ?name, "forgetting a task whose processes are gone, so that it is sent again");
                    task.remove_files();
                }
                Ok(task) => drop(by_name.insert(name, task)),
                Err(error) => {
                    // The error's text could quote the file.
                    warn!(task = ?name, error = %error.kind(), "ignoring a directory without a readable task.json")
                }
            }
        }
        let main_container = flags
            .enable_sidecar_mode
            .then(|| flags.main_container_name.clone());
        Ok(Self {
            store,
            main_container,
            by_name,
        })
    }

    /// Reaps every child that has exited, orphans included, and brings each task up to date.
    pub(crate) fn advance(&mut self) {
        let mut codes = BTreeMap::new();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            codes.extend(status.exit_status().map(|code| (pid.as_raw_pid(), code)));
        }
        self.by_name.retain(|name, task| {
            task.advance(
                task.group_id()
                    .and_then(|wrapper| codes.get(&wrapper).copied()),
            );
            let gone = task.is_deleted() && !task.has_groups();
            if gone {
                task.remove_files();
                info!(task = ?name, "deleted");
            }
            !gone
        });
    }

    /// The time until [`advance`](Self::advance) is due, if no child exits.
    pub(crate) fn patience(&self) -> Option<Duration> {
        self.by_name.values().filter_map(Task::patience).min()
    }

    /// Deleted tasks come last, since a controller reads only the first.
    pub(crate) fn list(&self) -> Vec<api::Task> {
        let mut tasks: Vec<_> = self.by_name.values().collect();
        tasks.sort_by_key(|task| task.is_deleted());
        tasks.into_iter().map(Task::view).collect()
    }

    pub(crate) fn get(&self, name: &str) -> Option<api::Task> {
        self.by_name.get(name).map(Task::view)
    }

    pub(crate) fn delete(&mut self, name: &str) {
        if let Some(task) = self.by_name.get_mut(name) {
            task.delete();
        }
        self.advance();
    }

    /// Deletes the tasks that are not `wanted`, and starts the new ones. Returns those that failed.
    pub(crate) fn set(&mut self, wanted: Vec<api::Task>) -> Vec<(String, Refusal)> {
        let names: HashSet<_> = wanted.iter().map(|task| task.name.as_str()).collect();
        self.by_name
            .values_mut()
            .filter(|task| !names.contains(task.name()))
            .for_each(Task::delete);
        self.advance();
        let mut refused = Vec::new();
        for task in wanted {
            let name = task.name.clone();
            if !self.by_name.contains_key(&name) {
                refused.extend(
                    self.create(task, OnFailure::Keep)
                        .err()
                        .map(|refusal| (name, refusal)),
                );
            }
        }
        refused
    }

    pub(crate) fn create(
        &mut self,
        task: api::Task,
        on_failure: OnFailure,
    ) -> Result<api::Task, Refusal> {
        let name = task.name.clone();
        let directory = self.store.directory(&name).ok_or(Refusal::Name)?;
        if self.by_name.contains_key(&name) {
            return Err(Refusal::Duplicate);
        }
        if let Some(active) = self.by_name.values().find(|task| task.is_active()) {
            return Err(Refusal::Busy(active.name().to_owned()));
        }
        if self.by_name.len() >= MAX_TASKS {
            return Err(Refusal::Full(MAX_TASKS));
        }
        let launch = self.launch(&task);
        let mut task = Task::new(task, directory);
        let started = launch.and_then(|launch| task.start(launch));
        let on_failure = match started {
            // The main container may be yet to start, and a controller does not resend a listed task.
            Err(StartError::NoMainProcess(_)) => OnFailure::Forget,
            _ => on_failure,
        };
        if let Err(error) = &started {
            warn!(task = ?name, %error, "cannot start");
            match on_failure {
                OnFailure::Keep => task.fail(error),
                OnFailure::Forget => task.remove_files(),
            }
        }
        let view = task.view();
        if started.is_ok() || matches!(on_failure, OnFailure::Keep) {
            self.by_name.insert(name, task);
        }
        started.map(|()| view).map_err(Refusal::Start)
    }

    fn launch(&self, task: &api::Task) -> Result<Launch, StartError> {
        let process = task.process.as_ref().ok_or(StartError::NoProcess)?;
        let program = launch::check(process)?;
        let Some(container) = &self.main_container else {
            return launch::here(process, program);
        };
        let groups: Vec<_> = self.by_name.values().filter_map(Task::group_id).collect();
        sidecar::launch(&task.name, process, program, container, &groups)
    }
}
