//! Restores an `emptyDir` volume from the archive that [`crate::volume`] saved. A paused sandbox
//! has no pod, and this code runs as an init container of the new pod that resumes it.
//!
//! The restore runs after the init containers that fill the volume, and replaces what they wrote.
//! Its container has the user and the capabilities of a container that wrote to the volume, so it
//! is not always root.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink},
    path::{Component, Path, PathBuf},
};

use flate2::read::MultiGzDecoder;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, mknodat, syncfs, utimensat};
use tar::{Archive, Entry, EntryType, Header};
use tracing::{info, warn};

use crate::volume::{ARCHIVE_PATH, WRITERS_VARIABLE};

const VOLUME_PATH: &str = "/volume";
/// The mount path of another `emptyDir`, which has a marker file for each volume that was restored
/// in this pod.
const MARKERS_PATH: &str = "/restored";

/// The prefix of the new name for another user's directory that is at the path of a saved file and
/// cannot be removed.
const REPLACED_PREFIX: &str = ".drover-replaced-";
/// The usual block size of a filesystem.
const BLOCK_SIZE: usize = 4096;

const SET_UID: u32 = 0o4000;
const SET_GID: u32 = 0o2000;

/// The error of a failed restore.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct RestoreError {
    path: PathBuf,
    cause: io::Error,
}

/// Returns a function that adds `path` to an I/O error.
fn error_at(path: &Path) -> impl FnOnce(io::Error) -> RestoreError {
    move |cause| RestoreError {
        path: path.to_owned(),
        cause,
    }
}

/// Restores the saved files of the volume called `name`, unless that was already done in this pod.
pub fn restore(name: &str) -> Result<(), RestoreError> {
    let writers = std::env::var(WRITERS_VARIABLE).unwrap_or_default();
    let writers: Vec<_> = writers
        .split_whitespace()
        .filter_map(|uid| uid.parse().ok())
        .collect();
    restore_once(
        Path::new(ARCHIVE_PATH),
        Path::new(VOLUME_PATH),
        &Path::new(MARKERS_PATH).join(name),
        &writers,
    )
}

/// Replaces the contents of `volume` with those of `archive`, unless `marker` exists. `writers` are
/// the UIDs of the containers that wrote to the saved volume.
fn restore_once(
    archive: &Path,
    volume: &Path,
    marker: &Path,
    writers: &[u32],
) -> Result<(), RestoreError> {
    // The kubelet reruns init containers when it recreates the pod's CRI sandbox, for example after
    // a reboot.
    if marker.try_exists().map_err(error_at(marker))? {
        info!("The volume has been restored before");
        return Ok(());
    }
    let mut files = Archive::new(MultiGzDecoder::new(
        File::open(archive).map_err(error_at(archive))?,
    ));
    let mut old_directories = Vec::new();
    remove_files(volume, &mut old_directories)?;

    let mut directories = BTreeMap::new();
    for entry in files.entries().map_err(error_at(archive))? {
        let mut entry = entry.map_err(error_at(archive))?;
        let path = entry
            .path()
            .and_then(|name| path_in_volume(volume, &name))
            .map_err(error_at(archive))?;
        let attributes = Attributes::of(entry.header()).map_err(error_at(&path))?;
        // Skip directories that an earlier restore renamed. Restoring them would add a copy at each
        // pause.
        if path.iter().any(|part| {
            part.as_encoded_bytes()
                .starts_with(REPLACED_PREFIX.as_bytes())
        }) {
            continue;
        }
        if writers.contains(&attributes.uid) {
            move_away_unwritable_directory(&path, entry.header()).map_err(error_at(&path))?;
        }
        match create(&mut entry, &path, volume) {
            Ok(()) if entry.header().entry_type().is_dir() => {
                directories.insert(path, attributes);
            }
            Ok(()) if entry.header().entry_type().is_hard_link() => {}
            Ok(()) => attributes
                .apply(&path, entry.header().entry_type())
                .map_err(error_at(&path))?,
            // No saved container could have changed this file, and the init container that created
            // it has run again.
            Err(error) if is_ownership_conflict(&error) && !writers.contains(&attributes.uid) => {
                warn!(
                    "{} is left as the init containers made it: {error}",
                    path.display()
                );
            }
            Err(error) => return Err(error_at(&path)(error)),
        }
    }
    for directory in old_directories
        .iter()
        .filter(|directory| !directories.contains_key(*directory))
    {
        // The directory may have been replaced by a file, or may contain another user's files.
        if fs::symlink_metadata(directory).is_ok_and(|metadata| metadata.is_dir())
            && has_no_symlink_ancestor(volume, directory)
        {
            let _ = fs::remove_dir(directory);
        }
    }
    // Children come first, because a directory's mode may forbid changes to its children.
    for (directory, attributes) in directories.iter().rev() {
        ignore_denied(attributes.apply(directory, EntryType::Directory))
            .map_err(error_at(directory))?;
    }

    File::open(volume)
        .and_then(|volume| Ok(syncfs(volume)?))
        .map_err(error_at(volume))?;
    File::create(marker)
        .and_then(|marker| marker.sync_all())
        .map_err(error_at(marker))
}

/// Removes everything except directories, and appends the directories to `found`, children first.
/// Directories are not removed yet, because a sidecar that is already running may have mounted one
/// as its `subPath`.
fn remove_files(directory: &Path, found: &mut Vec<PathBuf>) -> Result<(), RestoreError> {
    let Some(entries) = ignore_denied(fs::read_dir(directory)).map_err(error_at(directory))? else {
        return Ok(());
    };
    for entry in entries {
        let path = entry.map_err(error_at(directory))?.path();
        let Some(metadata) = ignore_denied(fs::symlink_metadata(&path)).map_err(error_at(&path))?
        else {
            continue;
        };
        if metadata.is_dir() {
            let writable = Permissions::from_mode(metadata.mode() | 0o700);
            ignore_denied(fs::set_permissions(&path, writable)).map_err(error_at(&path))?;
            remove_files(&path, found)?;
            found.push(path);
        } else {
            ignore_denied(fs::remove_file(&path)).map_err(error_at(&path))?;
        }
    }
    Ok(())
}

/// Converts a name in the archive to a path in the volume. Fails if the path would leave the
/// volume.
fn path_in_volume(volume: &Path, name: &Path) -> io::Result<PathBuf> {
    let path = volume.join(name.components().collect::<PathBuf>());
    let is_plain = name
        .components()
        .all(|part| matches!(part, Component::Normal(_)));
    if is_plain && has_no_symlink_ancestor(volume, &path) {
        Ok(path)
    } else {
        Err(io::Error::other(format!(
            "{} leads out of the volume",
            name.display()
        )))
    }
}

/// Whether there is no symbolic link between the volume's root and `path`.
fn has_no_symlink_ancestor(volume: &Path, path: &Path) -> bool {
    !path
        .ancestors()
        .skip(1)
        .take_while(|parent| *parent != volume)
        .any(Path::is_symlink)
}

/// Removes or renames the directory at `path` if the current user cannot change it, and the archive
/// has a file or a directory with another owner there. That happens when the saved pod replaced an
/// init container's directory, and the init container has now run again.
fn move_away_unwritable_directory(path: &Path, saved: &Header) -> io::Result<()> {
    let Some(old) = fs::symlink_metadata(path).ok().filter(|old| old.is_dir()) else {
        return Ok(());
    };
    let is_the_same = saved.entry_type().is_dir() && saved.uid()? == u64::from(old.uid());
    // A user who can set the directory's mode can also make it writable, so the directory can stay.
    if is_the_same || ignore_denied(fs::set_permissions(path, old.permissions()))?.is_some() {
        return Ok(());
    }
    // Unlike emptying the directory, renaming it within its parent needs no permission on the
    // directory itself.
    let new_path = path.with_file_name(format!("{REPLACED_PREFIX}{:016x}", fastrand::u64(..)));
    if fs::remove_dir(path).is_err() && ignore_denied(fs::rename(path, &new_path))?.is_some() {
        warn!(
            "Moved the directory that an init container created at {} to {}",
            path.display(),
            new_path.display()
        );
    }
    Ok(())
}

/// Writes a file with a hole for each block of zeros. An archive stores a sparse file at its full
/// size, which may not fit in the volume.
fn write_sparse(contents: &mut impl Read, file: &File) -> io::Result<()> {
    const CHUNK_SIZE: u64 = 64 * BLOCK_SIZE as u64;
    let (mut chunk, mut offset) = (Vec::new(), 0);
    while contents.by_ref().take(CHUNK_SIZE).read_to_end(&mut chunk)? > 0 {
        for block in chunk.chunks(BLOCK_SIZE) {
            if block != &[0; BLOCK_SIZE][..block.len()] {
                file.write_all_at(block, offset)?;
            }
            offset += block.len() as u64;
        }
        chunk.clear();
    }
    file.set_len(offset)
}

/// Creates the file, directory, link or device that an archive entry describes.
fn create(entry: &mut Entry<'_, impl Read>, path: &Path, volume: &Path) -> io::Result<()> {
    let kind = entry.header().entry_type();
    if fs::symlink_metadata(path).is_ok_and(|old| old.is_dir()) {
        if kind.is_dir() {
            return Ok(());
        }
        fs::remove_dir_all(path)?;
    }
    let link = entry
        .link_name()?
        .map(|name| name.into_owned())
        .unwrap_or_default();
    match kind {
        EntryType::Directory => fs::create_dir(path),
        EntryType::Regular => write_sparse(entry, &File::create_new(path)?),
        EntryType::Symlink => symlink(link, path),
        EntryType::Link => fs::hard_link(path_in_volume(volume, &link)?, path),
        EntryType::Fifo => Ok(mknodat(CWD, path, FileType::Fifo, Mode::RUSR, 0)?),
        EntryType::Char | EntryType::Block => {
            let header = entry.header();
            let [major, minor] =
                [header.device_major()?, header.device_minor()?].map(Option::unwrap_or_default);
            let kind = if kind == EntryType::Char {
                FileType::CharacterDevice
            } else {
                FileType::BlockDevice
            };
            Ok(mknodat(
                CWD,
                path,
                kind,
                Mode::RUSR,
                rustix::fs::makedev(major, minor),
            )?)
        }
        _ => Err(io::Error::other(format!(
            "a file of the type {kind:?} cannot be restored"
        ))),
    }
}

/// Whether a file could not be created because of another user's file.
fn is_ownership_conflict(error: &io::Error) -> bool {
    // `NotFound` means that the parent directory could not be created either.
    matches!(
        error.kind(),
        ErrorKind::PermissionDenied | ErrorKind::AlreadyExists | ErrorKind::NotFound
    )
}

fn ignore_denied<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
        other => other.map(Some),
    }
}

/// The owner, the mode and the modification time of an archive entry.
struct Attributes {
    uid: u32,
    gid: u32,
    mode: u32,
    modified: i64,
}

impl Attributes {
    fn of(header: &Header) -> io::Result<Self> {
        Ok(Self {
            uid: header.uid()?.try_into().map_err(io::Error::other)?,
            gid: header.gid()?.try_into().map_err(io::Error::other)?,
            mode: header.mode()? & 0o7777,
            modified: header.mtime()?.try_into().unwrap_or(0),
        })
    }

    /// Sets the time, the mode and the owner. The owner is set last, because only a file's owner
    /// may set its time and mode.
    fn apply(&self, path: &Path, kind: EntryType) -> io::Result<()> {
        let time = Timespec {
            tv_sec: self.modified,
            tv_nsec: 0,
        };
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        let set_mode = |mode| {
            if kind.is_symlink() {
                Ok(())
            } else {
                fs::set_permissions(path, Permissions::from_mode(mode))
            }
        };
        set_mode(self.mode & !(SET_UID | SET_GID))?;
        let has_group = ignore_denied(lchown(path, None, Some(self.gid)))?.is_some();
        let has_owner = ignore_denied(lchown(path, Some(self.uid), None))?.is_some();
        // Changing the owner clears the setuid and setgid bits. Restore each only if the saved
        // owner or group could be set.
        let dropped_bits =
            if has_owner { 0 } else { SET_UID } | if has_group { 0 } else { SET_GID };
        if self.mode & !dropped_bits & (SET_UID | SET_GID) != 0 {
            ignore_denied(set_mode(self.mode & !dropped_bits))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{os::unix::process::CommandExt, process::Command};

    use flate2::{Compression, write::GzEncoder};
    use tempfile::TempDir;

    use super::*;

    /// Creates a directory with an empty `volume` and an `archive`. Each entry is a type, a name,
    /// and the content or link target.
    fn fixture(entries: &[(EntryType, &str, &str)]) -> TempDir {
        fixture_owned_by(None, entries)
    }

    /// Like [`fixture`], with everything owned by `user`.
    fn fixture_owned_by(user: Option<u32>, entries: &[(EntryType, &str, &str)]) -> TempDir {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("volume")).unwrap();
        for directory in [root.path(), &root.path().join("volume")] {
            lchown(directory, user, user).unwrap();
        }
        let owner = root.path().metadata().unwrap();
        let file = File::create(root.path().join("archive")).unwrap();
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::fast()));
        for (kind, name, text) in entries {
            let mut header = Header::new_gnu();
            header.set_entry_type(*kind);
            header.set_uid(owner.uid().into());
            header.set_gid(owner.gid().into());
            header.set_mode(0o750);
            header.set_mtime(86400);
            header.set_size(if kind.is_file() { text.len() as u64 } else { 0 });
            if kind.is_symlink() || kind.is_hard_link() {
                archive.append_link(&mut header, name, text).unwrap();
            } else {
                archive
                    .append_data(&mut header, name, text.as_bytes())
                    .unwrap();
            }
        }
        archive.into_inner().unwrap().finish().unwrap();
        root
    }

    fn run(root: impl AsRef<Path>) -> Result<(), RestoreError> {
        let root = root.as_ref();
        let [archive, volume, marker] = ["archive", "volume", "marker"].map(|name| root.join(name));
        restore_once(
            &archive,
            &volume,
            &marker,
            &[root.metadata().unwrap().uid()],
        )
    }

    #[test]
    fn replaces_what_init_containers_wrote_and_does_so_once() {
        let root = fixture(&[
            (EntryType::Directory, "kept/", ""),
            (EntryType::Regular, "kept/file", "saved"),
            (EntryType::Link, "hard", "kept/file"),
            (EntryType::Symlink, "soft", "kept/file"),
            (EntryType::Fifo, "pipe", ""),
        ]);
        let path = |name| root.path().join("volume").join(name);
        for directory in ["kept", "deleted/deep", "soft/old"] {
            fs::create_dir_all(path(directory)).unwrap();
        }
        for file in ["kept/file", "deleted/deep/file"] {
            fs::write(path(file), "initial").unwrap();
        }
        let inode = path("kept").metadata().unwrap().ino();

        run(&root).unwrap();
        assert_eq!(fs::read_to_string(path("soft")).unwrap(), "saved");
        let [file, directory] = ["hard", "kept"].map(|name| path(name).metadata().unwrap());
        assert_eq!(
            (file.nlink(), file.mode() & 0o7777, file.mtime()),
            (2, 0o750, 86400)
        );
        assert_eq!((directory.ino(), directory.mtime()), (inode, 86400));
        assert!(path("pipe").exists() && !path("deleted").exists());

        fs::write(path("kept/file"), "newer").unwrap();
        run(&root).unwrap();
        assert_eq!(fs::read_to_string(path("kept/file")).unwrap(), "newer");
    }

    #[test]
    fn writes_nothing_through_a_link() {
        let root = fixture(&[
            (EntryType::Symlink, "up", ".."),
            (EntryType::Regular, "up/outside", "x"),
        ]);
        assert!(
            run(&root)
                .unwrap_err()
                .to_string()
                .contains("leads out of the volume")
        );
        assert!(!root.path().join("outside").exists() && !root.path().join("marker").exists());
    }

    #[test]
    fn leaves_holes_in_a_sparse_file() {
        let contents = format!("start{0}middle{0}", "\0".repeat(1 << 20));
        let root = fixture(&[(EntryType::Regular, "sparse", &contents)]);
        run(&root).unwrap();
        let path = root.path().join("volume/sparse");
        assert!(fs::read_to_string(&path).unwrap() == contents);
        assert!(path.metadata().unwrap().blocks() * 512 < 1 << 18);
    }

    /// The test sets up the volume as root, and then reruns itself as another user for the restore.
    #[test]
    fn replaces_a_directory_that_root_has_made_again() {
        const USER: u32 = 1000;
        if let Some(root) = std::env::var_os("RESTORE_IN") {
            return run(root).unwrap();
        }
        if !rustix::process::geteuid().is_root() {
            return eprintln!("Skipped: only root can make files of two users");
        }
        let root = fixture_owned_by(
            Some(USER),
            &[
                (EntryType::Directory, ".drover-replaced-0/", ""),
                (EntryType::Directory, "empty/", ""),
                (EntryType::Regular, "empty/file", "mine"),
                (EntryType::Regular, "now-a-file", "mine"),
                (EntryType::Directory, "tools/", ""),
                (EntryType::Regular, "tools/file", "mine"),
            ],
        );
        let path = |name| root.path().join("volume").join(name);
        for directory in ["empty", "now-a-file/deep", "tools/file"] {
            fs::create_dir_all(path(directory)).unwrap();
        }
        let mut rerun = Command::new("/proc/self/exe");
        rerun
            .arg("replaces_a_directory_that_root_has_made_again")
            .env("RESTORE_IN", root.path());
        let output = rerun.uid(USER).gid(USER).output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stdout)
        );
        for file in ["empty/file", "now-a-file", "tools/file"] {
            assert_eq!(fs::read_to_string(path(file)).unwrap(), "mine");
        }
        assert!(!path(".drover-replaced-0").exists());
    }
}
