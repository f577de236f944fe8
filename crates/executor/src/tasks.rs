//! The set of tasks (commands) that the executor runs or has run, and the rules for adding one.

use std::{
    collections::{BTreeMap, HashSet},
    ffi::OsString,
    io,
    time::Duration,
};

use rustix::process::{WaitOptions, wait};
use tracing::{info, warn};

use crate::{
    Flags, api,
    error::{CreateError, StartError},
    launch::{self, Launch},
    output, sidecar,
    store::{Store, TaskDirectory},
    task::Task,
};

const MAX_TASKS: usize = 100;

/// What to do with a task that cannot start.
#[derive(Clone, Copy)]
pub(crate) enum OnStartError {
    /// The task stays listed with its error, so that a controller can read it.
    Keep,
    /// The task is removed with its files.
    Discard,
}

pub(crate) struct Tasks {
    store: Store,
    /// In [sidecar mode](crate::sidecar), the name of the other container in which tasks run.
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
                // The outcome must not pass for that of this pod's task, which may have the same name.
                Ok(task) if task.is_of_another_pod() => {}
                Ok(task) => {
                    by_name.insert(name, task);
                }
                Err(error) => {
                    // Log only the error's kind, because its message could quote the file.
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

    /// Reaps every child that has exited, including orphans, and syncs each task.
    pub(crate) fn sync(&mut self) {
        let mut exit_codes = BTreeMap::new();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            exit_codes.extend(status.exit_status().map(|code| (pid.as_raw_pid(), code)));
        }
        self.by_name.retain(|name, task| {
            // The ID of a task's process group is the PID of the shell that waits for the task.
            let exit_code = task
                .group_id()
                .and_then(|pid| exit_codes.get(&pid).copied());
            task.sync(exit_code);
            let gone = task.is_deleted() && !task.has_groups();
            if gone {
                task.remove_files();
                info!(task = ?name, "deleted");
            }
            !gone
        });
    }

    /// Returns the time until [`sync`](Self::sync) is next needed, unless a child exits
    /// earlier.
    pub(crate) fn next_sync_in(&self) -> Option<Duration> {
        self.by_name.values().filter_map(Task::next_sync_in).min()
    }

    /// Lists the tasks. Deleted tasks come last, because a controller reads only the first task.
    pub(crate) fn list(&self) -> Vec<api::Task> {
        let mut tasks: Vec<_> = self.by_name.values().collect();
        tasks.sort_by_key(|task| task.is_deleted());
        tasks.into_iter().map(Task::to_api).collect()
    }

    pub(crate) fn get(&self, name: &str) -> Option<api::Task> {
        self.by_name.get(name).map(Task::to_api)
    }

    pub(crate) fn delete(&mut self, name: &str) {
        if let Some(task) = self.by_name.get_mut(name) {
            task.delete();
        }
        self.sync();
    }

    /// Deletes the tasks that are not in `desired`, and starts the new ones. Returns the tasks that
    /// failed, with their errors.
    pub(crate) fn set(&mut self, desired: Vec<api::Task>) -> Vec<(String, CreateError)> {
        let names: HashSet<_> = desired.iter().map(|task| task.name.as_str()).collect();
        self.by_name
            .values_mut()
            .filter(|task| !names.contains(task.name()))
            .for_each(Task::delete);
        self.sync();
        let mut rejected = Vec::new();
        for task in desired {
            let name = task.name.clone();
            if !self.by_name.contains_key(&name)
                && let Err(error) = self.create(task, OnStartError::Keep)
            {
                rejected.push((name, error));
            }
        }
        rejected
    }

    pub(crate) fn create(
        &mut self,
        task: api::Task,
        on_start_error: OnStartError,
    ) -> Result<api::Task, CreateError> {
        let name = task.name.clone();
        let directory = self.store.directory(&name).ok_or(CreateError::Name)?;
        if self.by_name.contains_key(&name) {
            return Err(CreateError::Duplicate);
        }
        if let Some(active) = self.by_name.values().find(|task| task.is_active()) {
            return Err(CreateError::Busy(active.name().to_owned()));
        }
        if self.by_name.len() >= MAX_TASKS {
            return Err(CreateError::Full(MAX_TASKS));
        }
        let mut launch = self.prepare_launch(&task);
        if let Ok(launch) = &mut launch
            && task
                .process
                .as_ref()
                .is_some_and(|it| it.output_bytes.is_some())
        {
            launch.env.insert(
                api::RESULT_FILE_VARIABLE.into(),
                self.result_file(&directory),
            );
        }
        let mut task = Task::new(task, directory);
        let started = launch.and_then(|launch| task.start(launch));
        let on_start_error = match started {
            // Do not keep the task: the main container may not have started yet, and a controller
            // does not resend a task that is listed.
            Err(StartError::NoMainProcess(_)) => OnStartError::Discard,
            _ => on_start_error,
        };
        if let Err(error) = &started {
            warn!(task = ?name, %error, "cannot start");
            match on_start_error {
                OnStartError::Keep => task.fail(error),
                OnStartError::Discard => task.remove_files(),
            }
        }
        let created = task.to_api();
        if started.is_ok() || matches!(on_start_error, OnStartError::Keep) {
            self.by_name.insert(name, task);
        }
        started.map(|()| created).map_err(CreateError::Start)
    }

    /// The path of a task's result file, as the task sees it.
    fn result_file(&self, directory: &TaskDirectory) -> OsString {
        let mut path = OsString::new();
        if self.main_container.is_some() {
            path.push(format!("/proc/{}/root", std::process::id()));
        }
        path.push(directory.path().join(output::RESULT_FILE));
        path
    }

    fn prepare_launch(&self, task: &api::Task) -> Result<Launch, StartError> {
        let process = task.process.as_ref().ok_or(StartError::NoProcess)?;
        let program = launch::validate(process)?;
        let Some(container) = &self.main_container else {
            return launch::in_own_container(process, program);
        };
        let groups: Vec<_> = self.by_name.values().filter_map(Task::group_id).collect();
        sidecar::launch(&task.name, process, program, container, &groups)
    }
}
