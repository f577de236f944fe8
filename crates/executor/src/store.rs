//! The executor's data directory, which has a subdirectory for each task (a command that it runs).
//!
//! | File | Content |
//! |---|---|
//! | `task.json` | The record: the state from which a restarted executor continues |
//! | `stdout.log`, `stderr.log` | The task's output. An earlier part may be in `<name>.1` |
//! | `result` | The result that the task has written, if any |
//! | `exit` | The exit code, written by the [wrapper](crate::wrapper) that waits for the task |
//! | `pid` | The wrapper's PID |
//! | `steps` | How far a start in [sidecar mode](crate::sidecar) has got |

use std::{
    env,
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::{self, Path, PathBuf},
    time::SystemTime,
};

use rustix::{
    fs::{Access, OFlags, access},
    process::geteuid,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::Error;

const RECORD_FILE: &str = "task.json";
const DEFAULT_ROOT: &str = "/var/lib/sandbox/tasks";

pub(crate) struct Store(PathBuf);

impl Store {
    /// Opens `root`, or else the first default location that is writable.
    pub(crate) fn open(root: Option<&Path>) -> Result<Self, Error> {
        let root = root.map_or_else(default_root, |root| Ok(root.to_owned()))?;
        // The path must be absolute, because wrappers run in other working directories.
        let opened = fs::create_dir_all(&root).and_then(|()| path::absolute(&root));
        opened
            .map(Self)
            .map_err(|error| Error::DataDir(root, error))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Lists the names of the subdirectories.
    pub(crate) fn names(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(&self.0)?.flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(directories
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect())
    }

    /// Returns `None` unless `name` is valid as the name of a direct subdirectory.
    pub(crate) fn directory(&self, name: &str) -> Option<TaskDirectory> {
        let is_valid =
            !matches!(name, "" | "." | "..") && name.len() <= 255 && !name.contains(['/', '\0']);
        is_valid.then(|| TaskDirectory(self.0.join(name)))
    }
}

/// Chooses the default data directory. The choice is the same at each start, so that the next
/// executor finds this one's tasks.
fn default_root() -> Result<PathBuf, Error> {
    let is_writable =
        |directory: &Path| access(directory, Access::WRITE_OK | Access::EXEC_OK).is_ok();
    if fs::create_dir_all(DEFAULT_ROOT).is_ok() && is_writable(Path::new(DEFAULT_ROOT)) {
        return Ok(DEFAULT_ROOT.into());
    }
    let variable = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let fixed = |path: &str| Some(PathBuf::from(path));
    // /dev/shm comes last, because it is small and counts towards the container's memory.
    let parents = [
        variable("TMPDIR"),
        fixed("/tmp"),
        fixed("/var/tmp"),
        variable("HOME"),
        fixed("/dev/shm"),
    ];
    let (user, mut tried) = (geteuid().as_raw(), DEFAULT_ROOT.to_owned());
    for parent in parents.into_iter().flatten() {
        let root = parent.join(format!("drover-tasks-{user}"));
        let _ = DirBuilder::new().mode(0o700).create(&root);
        // Check the owner, because another user could have created the directory to plant forged
        // task results.
        let is_own = root
            .symlink_metadata()
            .is_ok_and(|found| found.is_dir() && found.uid() == user);
        if is_own && is_writable(&root) {
            return Ok(root);
        }
        tried += &format!(", {}", parent.display());
    }
    Err(Error::NoDataDir(tried))
}

/// The directory with one task's files.
pub(crate) struct TaskDirectory(PathBuf);

impl TaskDirectory {
    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Creates the directory empty, so that an earlier task's `exit` file is not mistaken for this
    /// task's.
    pub(crate) fn create(&self) -> io::Result<()> {
        self.remove()?;
        fs::create_dir_all(&self.0)
    }

    pub(crate) fn remove(&self) -> io::Result<()> {
        match fs::remove_dir_all(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    pub(crate) fn load<T: DeserializeOwned>(&self) -> io::Result<T> {
        Ok(serde_json::from_slice(&fs::read(
            self.0.join(RECORD_FILE),
        )?)?)
    }

    pub(crate) fn save(&self, record: &impl Serialize) -> io::Result<()> {
        self.write_atomically(RECORD_FILE, &serde_json::to_vec(record)?, 0o600)
    }

    /// Removes the record and any partly written copy of it, and keeps the task's output.
    pub(crate) fn remove_record(&self) {
        for name in [RECORD_FILE.to_owned(), format!("{RECORD_FILE}.tmp")] {
            let _ = fs::remove_file(self.0.join(name));
        }
    }

    /// Writes the `pid` file for people and scripts. The executor itself uses only the record.
    pub(crate) fn save_pid(&self, pid: i32) -> io::Result<()> {
        self.write_atomically("pid", pid.to_string().as_bytes(), 0o644)
    }

    /// Opens a regular file. The task may have replaced the file, for example with a pipe that never ends.
    pub(crate) fn open_untrusted(&self, name: &str, options: &mut OpenOptions) -> Option<File> {
        let flags = (OFlags::NONBLOCK | OFlags::NOFOLLOW).bits().cast_signed();
        let file = options.custom_flags(flags).open(self.0.join(name)).ok()?;
        file.metadata().ok()?.is_file().then_some(file)
    }

    /// Returns the first KiB of a file and its modification time.
    pub(crate) fn read_untrusted(&self, name: &str) -> Option<(String, SystemTime)> {
        let file = self.open_untrusted(name, File::options().read(true))?;
        let modified = file.metadata().ok()?.modified().ok()?;
        Some((io::read_to_string(file.take(1024)).ok()?, modified))
    }

    /// Opens a log file for appending.
    pub(crate) fn log(&self, name: &str) -> io::Result<File> {
        File::options()
            .create(true)
            .append(true)
            .open(self.0.join(name))
    }

    fn write_atomically(&self, name: &str, content: &[u8], mode: u32) -> io::Result<()> {
        let temporary = self.0.join(format!("{name}.tmp"));
        File::options()
            .create(true)
            .write(true)
            .truncate(true)
            .mode(mode)
            .open(&temporary)?
            .write_all(content)?;
        fs::rename(temporary, self.0.join(name))
    }
}
