//! The executor's main loop, which serves HTTP, reaps children and exits on a signal.
//!
//! The executor runs commands, called tasks, for the sandbox controller. Each task is the child of
//! a [wrapper](crate::wrapper), a shell that is in turn the executor's child.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::Notify,
};
use tracing::{info, warn};

use crate::{
    Error, Flags, connections, http, listen, procfs,
    request_checks::RequestChecks,
    signature::{PUBLIC_KEY_VARIABLE, Verifier},
    store::Store,
    tasks::Tasks,
};

/// Serves until SIGTERM or SIGINT. Tasks are left running, so that the next executor can adopt
/// them.
///
/// This function reaps every child of the process, so no other code in the process may wait for a
/// child.
pub async fn serve(flags: Flags) -> Result<(), Error> {
    if !flags.ignored.is_empty() {
        warn!(arguments = ?flags.ignored, "ignoring what follows the flags; a boolean is -flag or -flag=false");
    }
    let verifier = Verifier::from_environment()?;
    if verifier.is_none() {
        warn!(
            "{PUBLIC_KEY_VARIABLE} is not set, so anyone who can reach the port can run commands"
        );
    }
    // PID 1 receives only the signals for which it has a handler.
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Signals)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Signals)?;
    let children = signal(SignalKind::child()).map_err(Error::Signals)?;
    if !procfs::matches_pid_namespace() {
        return Err(Error::Proc);
    }
    // As a subreaper, the executor reaps the orphans of tasks even if PID 1 is a program that never
    // reaps.
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::process::set_child_subreaper(Some(rustix::process::getpid())) {
        warn!(%error, "cannot become a subreaper for orphaned processes");
    }

    // Bind first, so that a second executor fails before it touches the first one's tasks.
    let cannot_listen = |error| Error::Listen(flags.listen_addr, error);
    let listener = listen::bind(flags.listen_addr)
        .await
        .map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;
    let store = Store::open(flags.data_dir.as_deref())?;
    let data_dir = store.path().to_owned();
    let tasks =
        Tasks::load(store, &flags).map_err(|error| Error::DataDir(data_dir.clone(), error))?;
    let shared = Arc::new(SharedTasks {
        tasks: Mutex::new(tasks),
        changed: Notify::new(),
    });
    info!(sidecar = flags.enable_sidecar_mode, data_dir = %data_dir.display(), %address, "listening");

    tokio::select! {
        _ = connections::serve(listener, http::router(shared.clone(), RequestChecks::new(verifier))) => {}
        () = supervise(&shared, children) => {}
        _ = terminate.recv() => info!("exiting on SIGTERM"),
        _ = interrupt.recv() => info!("exiting on SIGINT"),
    }
    Ok(())
}

/// The state that the request handlers share with [`supervise`].
pub(crate) struct SharedTasks {
    /// The lock also keeps a wrapper from being reaped while it is being started.
    tasks: Mutex<Tasks>,
    /// This notification wakes [`supervise`] when a request may have set a new deadline.
    changed: Notify,
}

impl SharedTasks {
    /// Updates the tasks from the state of their processes, and then runs `work` on them. The
    /// update is needed because a task that was adopted from an earlier executor sends no SIGCHLD.
    pub(crate) fn with_tasks<T>(&self, work: impl FnOnce(&mut Tasks) -> T) -> T {
        let mut tasks = self.tasks.lock();
        tasks.sync();
        let result = work(&mut tasks);
        if tasks.next_sync_in().is_some() {
            self.changed.notify_one();
        }
        result
    }
}

/// Syncs the tasks when a child exits or a task's timer is due. It does not poll otherwise.
async fn supervise(shared: &SharedTasks, mut children: Signal) {
    loop {
        let next_sync_in = {
            let mut tasks = shared.tasks.lock();
            tasks.sync();
            tasks.next_sync_in()
        };
        tokio::select! {
            _ = children.recv() => {}
            () = shared.changed.notified() => {}
            () = tokio::time::sleep(next_sync_in.unwrap_or_default().min(MAX_SLEEP)), if next_sync_in.is_some() => {}
        }
    }
}

/// Sleeps are capped because deadlines use the wall clock, which can jump, and may be too distant
/// for a timer.
const MAX_SLEEP: Duration = Duration::from_secs(3600);
