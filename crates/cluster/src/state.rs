//! A test cluster's state directory, from which everything that the cluster created can be found
//! and removed.
//!
//! The cluster's processes have the directory's path in their environment, and its containers are
//! in a cgroup with the directory's name. Mounts and networks are in namespaces that are destroyed
//! with their last process. The owning process holds a lock on the directory, so an unlocked
//! directory was left by a crash.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io,
    os::unix::{ffi::OsStrExt, fs::DirBuilderExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    process::Child,
    signal::unix::{SignalKind, signal},
};

use crate::{Error, Result, error::IoContext, kind, local::cgroup};

/// The environment variable that marks a process as part of a cluster. Its value is the path of the
/// state directory.
const MARKER_VARIABLE: &str = "DROVER_CLUSTER_DIRECTORY";

/// The state directories of this process. Code that starts anything must hold the lock. The signal
/// handler never releases the lock, so nothing can start during or after the handler's cleanup.
static OWN_DIRECTORIES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Returns the directory for tools and clusters: `DROVER_HOME`, or else `drover` in the user's
/// cache directory.
pub fn home() -> Result<PathBuf> {
    let path = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let cache = || path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
    let home = path("DROVER_HOME").or_else(|| Some(cache()?.join("drover")));
    let home = home.ok_or_else(|| {
        Error::Prerequisite("set DROVER_HOME to a directory for the local cluster".into())
    })?;
    std::path::absolute(home).context("resolve DROVER_HOME")
}

/// A locked state directory. Dropping it removes the cluster.
pub(crate) struct StateDirectory {
    directory: PathBuf,
    _lock: File,
}

impl StateDirectory {
    pub(crate) fn create() -> Result<Self> {
        let (clusters, _guard) = lock_clusters()?;
        let mut own = OWN_DIRECTORIES.lock();
        let directory = clusters.join(format!("drover-{:08x}", fastrand::u32(..)));
        // The directory is private, because it holds the administrator's token.
        let created = DirBuilder::new()
            .mode(0o700)
            .create(&directory)
            .and_then(|()| File::open(&directory));
        let lock = created
            .and_then(|lock| lock.lock().map(|()| lock))
            .context(format!("create {}", directory.display()))?;
        own.push(directory.clone());
        Ok(Self {
            directory,
            _lock: lock,
        })
    }

    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    /// Returns a name that is unique on this machine, and valid for a cgroup or a kind cluster.
    pub(crate) fn name(&self) -> String {
        name_of(&self.directory)
    }

    /// Returns the path of `file` in the directory, as a string for a flag or a configuration file.
    pub(crate) fn path(&self, file: &str) -> String {
        self.directory.join(file).to_string_lossy().into_owned()
    }

    /// Writes `file`, and returns its path.
    pub(crate) fn write(&self, file: &str, contents: impl AsRef<[u8]>) -> Result<String> {
        let path = self.directory.join(file);
        let parent = path.parent().map_or(Ok(()), fs::create_dir_all);
        parent
            .and_then(|()| fs::write(&path, contents))
            .context(format!("write {}", path.display()))?;
        Ok(self.path(file))
    }

    /// Sets [`MARKER_VARIABLE`] for `command`, so that its process and all descendants are killed
    /// when the cluster is removed.
    pub(crate) fn with_marker(&self, mut command: Command) -> Command {
        command.env(MARKER_VARIABLE, &self.directory);
        command
    }

    pub(crate) fn spawn(&self, command: Command, log: &Path) -> Result<Child> {
        let action = format!("start {}", command.get_program().display());
        let mut command = self.with_marker(command);
        let _cleanup_guard = OWN_DIRECTORIES.lock();
        let output = File::options()
            .create(true)
            .append(true)
            .open(log)
            .context(&action)?;
        command
            .stdin(Stdio::null())
            .stdout(output.try_clone().context(&action)?)
            .stderr(output);
        // A separate process group does not receive the terminal's Ctrl-C, so the cleanup is the
        // only way in which the process is stopped.
        command.process_group(0);
        tokio::process::Command::from(command)
            .kill_on_drop(true)
            .spawn()
            .context(action)
    }
}

impl Drop for StateDirectory {
    fn drop(&mut self) {
        let mut own = OWN_DIRECTORIES.lock();
        own.retain(|directory| *directory != self.directory);
        remove_or_warn(&self.directory);
    }
}

/// Installs handlers for SIGINT, SIGTERM and SIGHUP that remove this process's clusters and exit.
/// Call it on a multi-threaded tokio runtime.
pub fn clean_up_on_signal() -> Result<()> {
    for kind in [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ] {
        let mut signals = signal(kind).context("handle signals")?;
        tokio::spawn(async move {
            signals.recv().await;
            let own = OWN_DIRECTORIES.lock();
            own.iter().for_each(|directory| remove_or_warn(directory));
            std::process::exit(128 + kind.as_raw_value());
        });
    }
    Ok(())
}

/// Removes the clusters whose owning process has died, and returns their number.
pub fn remove_abandoned() -> Result<usize> {
    let (clusters, _guard) = lock_clusters()?;
    let mut count = 0;
    for directory in subdirectories(&clusters).filter(|directory| is_state_directory(directory)) {
        if File::open(&directory).is_ok_and(|lock| lock.try_lock().is_ok()) && directory.exists() {
            eprintln!(
                "Removing {}, which an earlier run left behind",
                directory.display()
            );
            remove_or_warn(&directory);
            count += 1;
        }
    }
    Ok(count)
}

/// Whether the directory's name has the form that this crate generates. `DROVER_HOME` may already
/// contain a `clusters` directory of the user's.
fn is_state_directory(directory: &Path) -> bool {
    let name = name_of(directory);
    name.strip_prefix("drover-")
        .is_some_and(|id| id.len() == 8 && id.chars().all(|c| c.is_ascii_hexdigit()))
}

/// Locks the directory of all clusters. This keeps another process from treating a new cluster as
/// abandoned before its owner has locked it.
fn lock_clusters() -> Result<(PathBuf, File)> {
    let clusters = home()?.join("clusters");
    let lock = fs::create_dir_all(&clusters).and_then(|()| File::open(&clusters));
    let lock = lock
        .and_then(|lock| lock.lock().map(|()| lock))
        .context(format!("lock {}", clusters.display()))?;
    Ok((clusters, lock))
}

fn remove_or_warn(directory: &Path) {
    if let Err(error) = remove(directory) {
        eprintln!(
            "Cannot remove {}: {error}. The next run will try again.",
            directory.display()
        );
    }
}

/// Removes a cluster. The directory is removed last, because it is the only record of the other
/// resources.
fn remove(directory: &Path) -> io::Result<()> {
    let marker = [
        MARKER_VARIABLE.as_bytes(),
        b"=",
        directory.as_os_str().as_bytes(),
    ]
    .concat();
    let is_marked = |process: &PathBuf| {
        fs::read(process.join("environ")).is_ok_and(|environment| {
            environment
                .split(|byte| *byte == 0)
                .any(|entry| entry == marker)
        })
    };
    retry_until("its processes do not end", || {
        let marked = subdirectories(Path::new("/proc")).filter(is_marked);
        let mut none_left = true;
        for pid in marked.filter_map(|process| name_of(&process).parse().ok()) {
            kill(pid);
            none_left = false;
        }
        none_left
    })?;
    retry_until("its containers do not end", || {
        cgroup::try_remove(&name_of(directory))
    })?;
    kind::delete(directory)?;
    // An exiting process loses its environment, and so its marker, before its files are closed and
    // its mounts are gone.
    retry_until("its files are in use", || {
        fs::remove_dir_all(directory).is_ok() || !directory.exists()
    })
}

fn retry_until(failure: &str, mut is_done: impl FnMut() -> bool) -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_done() {
        if Instant::now() > deadline {
            return Err(io::Error::other(failure));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

pub(crate) fn kill(pid: i32) {
    // The error is ignored, because the process may have exited already.
    let _ = Pid::from_raw(pid).map(|pid| kill_process(pid, Signal::KILL));
}

/// Lists the subdirectories of `directory`. The list is empty if the directory cannot be read.
pub(crate) fn subdirectories(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

pub(crate) fn name_of(directory: &Path) -> String {
    directory
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_directory_that_this_crate_named_counts_as_a_state_directory() {
        assert!(is_state_directory(
            StateDirectory::create().unwrap().directory()
        ));
        for unrelated in ["production", "docker", "drover-staging1", "drover-"] {
            assert!(!is_state_directory(&Path::new("clusters").join(unrelated)));
        }
    }
}
