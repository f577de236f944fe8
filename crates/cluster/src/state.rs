//! A cluster's directory, from which everything that the cluster made can be found and removed.
//!
//! Its processes carry the directory's path in their environment, and its containers are in a
//! cgroup of the directory's name. Mounts and networks are in namespaces that go with the last
//! process. The owner holds a lock on the directory, so one that is not locked was left by a crash.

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

use crate::{Error, Result, error::Attempt, kind, local::cgroup};

const MARK: &str = "DROVER_CLUSTER_DIRECTORY";

/// The directories of this process. Whoever starts something holds the lock, and the signal handler
/// never gives it back, so nothing starts during or after its clean-up.
static OWN: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Where tools and clusters are kept: `DROVER_HOME`, or `drover` in the user's cache directory.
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
    std::path::absolute(home).attempt("resolve DROVER_HOME")
}

pub(crate) struct State {
    directory: PathBuf,
    _lock: File,
}

impl State {
    pub(crate) fn create() -> Result<Self> {
        let (clusters, _alone) = lock_clusters()?;
        let mut own = OWN.lock();
        let directory = clusters.join(format!("drover-{:08x}", fastrand::u32(..)));
        // It holds the administrator's token.
        let made = DirBuilder::new()
            .mode(0o700)
            .create(&directory)
            .and_then(|()| File::open(&directory));
        let lock = made
            .and_then(|lock| lock.lock().map(|()| lock))
            .attempt(format!("create {}", directory.display()))?;
        own.push(directory.clone());
        Ok(Self {
            directory,
            _lock: lock,
        })
    }

    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    /// Unique on this machine, and fit to name a cgroup or a kind cluster.
    pub(crate) fn name(&self) -> String {
        name_of(&self.directory)
    }

    /// The path of `file` in the directory, as text for a flag or a configuration.
    pub(crate) fn path(&self, file: &str) -> String {
        self.directory.join(file).to_string_lossy().into_owned()
    }

    /// Writes `file`, and returns its path.
    pub(crate) fn write(&self, file: &str, contents: impl AsRef<[u8]>) -> Result<String> {
        let path = self.directory.join(file);
        let parent = path.parent().map_or(Ok(()), fs::create_dir_all);
        parent
            .and_then(|()| fs::write(&path, contents))
            .attempt(format!("write {}", path.display()))?;
        Ok(self.path(file))
    }

    /// Makes `command`, and whatever it starts, end with the cluster.
    pub(crate) fn mark(&self, mut command: Command) -> Command {
        command.env(MARK, &self.directory);
        command
    }

    pub(crate) fn spawn(&self, command: Command, log: &Path) -> Result<Child> {
        let action = format!("start {}", command.get_program().display());
        let mut command = self.mark(command);
        let _not_stopping = OWN.lock();
        let output = File::options()
            .create(true)
            .append(true)
            .open(log)
            .attempt(&action)?;
        command
            .stdin(Stdio::null())
            .stdout(output.try_clone().attempt(&action)?)
            .stderr(output);
        // A group of its own keeps the terminal's Ctrl-C away, so that there is one way to stop.
        command.process_group(0);
        tokio::process::Command::from(command)
            .kill_on_drop(true)
            .spawn()
            .attempt(action)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let mut own = OWN.lock();
        own.retain(|directory| *directory != self.directory);
        remove_or_warn(&self.directory);
    }
}

/// From now on, SIGINT, SIGTERM and SIGHUP remove this process's clusters and end it. Call it on a
/// multi-threaded tokio runtime.
pub fn clean_up_on_signal() -> Result<()> {
    for kind in [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ] {
        let mut signals = signal(kind).attempt("handle signals")?;
        tokio::spawn(async move {
            signals.recv().await;
            let own = OWN.lock();
            own.iter().for_each(|directory| remove_or_warn(directory));
            std::process::exit(128 + kind.as_raw_value());
        });
    }
    Ok(())
}

/// Removes the clusters whose owner has died, and returns how many there were.
pub fn remove_abandoned() -> Result<usize> {
    let (clusters, _alone) = lock_clusters()?;
    let mut count = 0;
    for directory in children(&clusters).filter(|directory| is_ours(directory)) {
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

/// `DROVER_HOME` may be a directory in which the user has a `clusters` of their own.
fn is_ours(directory: &Path) -> bool {
    let name = name_of(directory);
    name.strip_prefix("drover-")
        .is_some_and(|id| id.len() == 8 && id.chars().all(|c| c.is_ascii_hexdigit()))
}

/// Keeps another process from taking a directory for abandoned before its owner has locked it.
fn lock_clusters() -> Result<(PathBuf, File)> {
    let clusters = home()?.join("clusters");
    let lock = fs::create_dir_all(&clusters).and_then(|()| File::open(&clusters));
    let lock = lock
        .and_then(|lock| lock.lock().map(|()| lock))
        .attempt(format!("lock {}", clusters.display()))?;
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

/// The directory goes last, since it is the only record of the rest.
fn remove(directory: &Path) -> io::Result<()> {
    let mark = [MARK.as_bytes(), b"=", directory.as_os_str().as_bytes()].concat();
    let is_marked = |process: &PathBuf| {
        fs::read(process.join("environ")).is_ok_and(|environment| {
            environment
                .split(|byte| *byte == 0)
                .any(|entry| entry == mark)
        })
    };
    persist("its processes do not end", || {
        let marked = children(Path::new("/proc")).filter(is_marked);
        marked
            .filter_map(|process| name_of(&process).parse().ok())
            .map(kill)
            .count()
            == 0
    })?;
    persist("its containers do not end", || {
        cgroup::try_remove(&name_of(directory))
    })?;
    kind::delete(directory)?;
    // A process that has lost its memory, and so its mark, may still have files open and mounts up.
    persist("its files are in use", || {
        fs::remove_dir_all(directory).is_ok() || !directory.exists()
    })
}

fn persist(failure: &str, mut attempt: impl FnMut() -> bool) -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !attempt() {
        if Instant::now() > deadline {
            return Err(io::Error::other(failure));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

pub(crate) fn kill(pid: i32) {
    // It may have ended by itself meanwhile.
    let _ = Pid::from_raw(pid).map(|pid| kill_process(pid, Signal::KILL));
}

/// The subdirectories of `directory`; none if it cannot be read.
pub(crate) fn children(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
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
    fn only_a_directory_that_we_named_can_be_abandoned() {
        assert!(is_ours(State::create().unwrap().directory()));
        for theirs in ["production", "docker", "drover-staging1", "drover-"] {
            assert!(!is_ours(&Path::new("clusters").join(theirs)));
        }
    }
}
