//! The data directory, with a directory for each task.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::{self, Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

const RECORD: &str = "task.json";

pub(crate) struct Store(PathBuf);

impl Store {
    pub(crate) fn open(root: &Path) -> io::Result<Self> {
        fs::create_dir_all(root)?;
        // Wrappers run in other working directories.
        path::absolute(root).map(Self)
    }

    pub(crate) fn names(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(&self.0)?.flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(directories.filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    /// None if the name is not that of one directory directly inside the store.
    pub(crate) fn directory(&self, name: &str) -> Option<Directory> {
        let legal = !matches!(name, "" | "." | "..") && name.len() <= 255 && !name.contains(['/', '\0']);
        legal.then(|| Directory(self.0.join(name)))
    }
}

/// One task's files.
pub(crate) struct Directory(PathBuf);

impl Directory {
    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Makes it empty, so that an earlier task's `exit` is not taken for this one's.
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
        Ok(serde_json::from_slice(&fs::read(self.0.join(RECORD))?)?)
    }

    pub(crate) fn save(&self, record: &impl Serialize) -> io::Result<()> {
        // A task's environment may hold secrets.
        self.replace(RECORD, &serde_json::to_vec(record)?, 0o600)
    }

    /// For people and scripts: the executor goes by the record.
    pub(crate) fn save_pid(&self, pid: i32) -> io::Result<()> {
        self.replace("pid", pid.to_string().as_bytes(), 0o644)
    }

    pub(crate) fn log(&self, name: &str) -> io::Result<File> {
        File::options().create(true).append(true).open(self.0.join(name))
    }

    fn replace(&self, name: &str, content: &[u8], mode: u32) -> io::Result<()> {
        let draft = self.0.join(format!("{name}.tmp"));
        File::options()
            .create(true)
            .write(true)
            .truncate(true)
            .mode(mode)
            .open(&draft)?
            .write_all(content)?;
        fs::rename(draft, self.0.join(name))
    }
}
