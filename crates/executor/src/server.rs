//! The executor's life: serving, watching its children, and leaving when told to.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustix::process::{getpid, set_child_subreaper};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::Notify,
};
use tracing::{info, warn};

use crate::{
    Error, Flags,
    admission::Admission,
    connections, http, listen, procfs,
    signature::{PUBLIC_KEY_VARIABLE, Verifier},
    store::Store,
    tasks::Tasks,
};

/// Serves until SIGTERM or SIGINT. Tasks are left running, for the next executor to take over.
///
/// It reaps every child of the process, so nothing else in the process may wait for one.
pub async fn serve(flags: Flags) -> Result<(), Error> {
    if !flags.ignored.is_empty() {
        warn!(arguments = ?flags.ignored, "ignoring what follows the flags; a boolean is -flag or -flag=false");
    }
    let verifier = Verifier::from_environment()?;
    if verifier.is_none() {
        warn!("{PUBLIC_KEY_VARIABLE} is not set, so whoever reaches the port can run commands");
    }
    // PID 1 gets only the signals that it handles.
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Signals)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Signals)?;
    let children = signal(SignalKind::child()).map_err(Error::Signals)?;
    if !procfs::is_ours() {
        return Err(Error::Proc);
    }
    // Tasks' orphans come here even when PID 1 is a program that never reaps.
    if let Err(error) = set_child_subreaper(Some(getpid())) {
        warn!(%error, "cannot adopt orphans");
    }

    // Bound first, so that a second executor fails before it touches the first one's tasks.
    let cannot_listen = |error| Error::Listen(flags.listen_addr, error);
    let listener = listen::bind(flags.listen_addr)
        .await
        .map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;
    let store = Store::open(flags.data_dir.as_deref())?;
    let data_dir = store.path().to_owned();
    let tasks =
        Tasks::load(store, &flags).map_err(|error| Error::DataDir(data_dir.clone(), error))?;
    let shared = Arc::new(Shared {
        tasks: Mutex::new(tasks),
        touched: Notify::new(),
    });
    info!(sidecar = flags.enable_sidecar_mode, data_dir = %data_dir.display(), %address, "listening");

    tokio::select! {
        _ = connections::serve(listener, http::router(shared.clone(), Admission::new(verifier))) => {}
        () = supervise(&shared, children) => {}
        _ = terminate.recv() => info!("exiting on SIGTERM"),
        _ = interrupt.recv() => info!("exiting on SIGINT"),
    }
    Ok(())
}

/// What requests and the supervisor have in common.
pub(crate) struct Shared {
    /// Also keeps a wrapper from being reaped while it is being started.
    tasks: Mutex<Tasks>,
    touched: Notify,
}

impl Shared {
    /// Lends the tasks, up to date: one taken over from an earlier executor sends no SIGCHLD.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Tasks) -> T) -> T {
        let mut tasks = self.tasks.lock();
        tasks.advance();
        let result = work(&mut tasks);
        if tasks.patience().is_some() {
            self.touched.notify_one();
        }
        result
    }
}

/// Wakes when a child exits or a task has something due, and otherwise not at all.
async fn supervise(shared: &Shared, mut children: Signal) {
    loop {
        let patience = {
            let mut tasks = shared.tasks.lock();
            tasks.advance();
            tasks.patience()
        };
        tokio::select! {
            _ = children.recv() => {}
            () = shared.touched.notified() => {}
            () = tokio::time::sleep(patience.unwrap_or_default().min(LONGEST_SLEEP)), if patience.is_some() => {}
        }
    }
}

/// Deadlines are by the wall clock, which can jump, and may be too far off for a timer.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);
