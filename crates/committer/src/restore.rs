//! Restores a saved volume, as an init container of the resumed pod.
//!
//! It runs after the init containers that fill the volume, and replaces what they wrote. It has the user
//! and the capabilities of a container that wrote to the volume, so it may not be root.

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

/// Where a volume's image has the volume's files.
pub(crate) const ARCHIVE: &str = "/volume.tar.gz";
/// Lists the users of the containers that wrote to the volume.
pub(crate) const WRITERS_VARIABLE: &str = "VOLUME_WRITERS";
const VOLUME: &str = "/volume";
/// Another `emptyDir`, with a file for each volume that has been restored in this pod.
const RESTORED: &str = "/restored";

/// Starts the name of a directory of another user that was in the way, and could not be removed.
const SET_ASIDE: &str = ".drover-replaced-";
/// The usual size of a filesystem's blocks.
const BLOCK: usize = 4096;

const SET_UID: u32 = 0o4000;
const SET_GID: u32 = 0o2000;

/// Why a volume could not be restored.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct RestoreError {
    path: PathBuf,
    cause: io::Error,
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> RestoreError {
    move |cause| RestoreError {
        path: path.to_owned(),
        cause,
    }
}

/// Gives the volume called `name` its saved files, unless that has been done in this pod.
pub fn restore(name: &str) -> Result<(), RestoreError> {
    let writers = std::env::var(WRITERS_VARIABLE).unwrap_or_default();
    let writers: Vec<_> = writers
        .split_whitespace()
        .filter_map(|uid| uid.parse().ok())
        .collect();
    restore_once(
        Path::new(ARCHIVE),
        Path::new(VOLUME),
        &Path::new(RESTORED).join(name),
        &writers,
    )
}

fn restore_once(
    archive: &Path,
    volume: &Path,
    marker: &Path,
    writers: &[u32],
) -> Result<(), RestoreError> {
    // The kubelet runs init containers again when it recreates a pod's sandbox, as after a reboot.
    if marker.try_exists().map_err(at(marker))? {
        info!("The volume has been restored before");
        return Ok(());
    }
    let mut files = Archive::new(MultiGzDecoder::new(
        File::open(archive).map_err(at(archive))?,
    ));
    let mut old_directories = Vec::new();
    remove_files(volume, &mut old_directories)?;

    let mut directories = BTreeMap::new();
    for entry in files.entries().map_err(at(archive))? {
        let mut entry = entry.map_err(at(archive))?;
        let path = entry
            .path()
            .and_then(|name| inside(volume, &name))
            .map_err(at(archive))?;
        let attributes = Attributes::of(entry.header()).map_err(at(&path))?;
        // An earlier restore set it aside. Restoring it would add a copy at each pause.
        if path
            .iter()
            .any(|part| part.as_encoded_bytes().starts_with(SET_ASIDE.as_bytes()))
        {
            continue;
        }
        if writers.contains(&attributes.uid) {
            set_aside_if_foreign(&path, entry.header()).map_err(at(&path))?;
        }
        match create(&mut entry, &path, volume) {
            Ok(()) if entry.header().entry_type().is_dir() => {
                drop(directories.insert(path, attributes))
            }
            Ok(()) if entry.header().entry_type().is_hard_link() => {}
            Ok(()) => attributes
                .apply(&path, entry.header().entry_type().is_symlink())
                .map_err(at(&path))?,
            // No saved container could have changed it, and the init container that made it has run again.
            Err(error) if is_in_the_way(&error) && !writers.contains(&attributes.uid) => {
                warn!(
                    "{} is left as the init containers made it: {error}",
                    path.display()
                );
            }
            Err(error) => return Err(at(&path)(error)),
        }
    }
    for directory in old_directories
        .iter()
        .filter(|directory| !directories.contains_key(*directory))
    {
        // It may have been replaced by a file, or hold files of another user.
        if fs::symlink_metadata(directory).is_ok_and(|it| it.is_dir())
            && is_plain_path(volume, directory)
        {
            let _ = fs::remove_dir(directory);
        }
    }
    // Children first: a directory's own mode may forbid changes to them.
    for (directory, attributes) in directories.iter().rev() {
        unless_denied(attributes.apply(directory, false)).map_err(at(directory))?;
    }

    File::open(volume)
        .and_then(|volume| Ok(syncfs(volume)?))
        .map_err(at(volume))?;
    File::create(marker)
        .and_then(|marker| marker.sync_all())
        .map_err(at(marker))
}

/// Removes all but directories, which it lists with children first. Those stay for now, since a sidecar
/// that runs already may have one mounted as its `subPath`.
fn remove_files(directory: &Path, found: &mut Vec<PathBuf>) -> Result<(), RestoreError> {
    let Some(entries) = unless_denied(fs::read_dir(directory)).map_err(at(directory))? else {
        return Ok(());
    };
    for entry in entries {
        let path = entry.map_err(at(directory))?.path();
        let Some(metadata) = unless_denied(fs::symlink_metadata(&path)).map_err(at(&path))? else {
            continue;
        };
        if metadata.is_dir() {
            let writable = Permissions::from_mode(metadata.mode() | 0o700);
            unless_denied(fs::set_permissions(&path, writable)).map_err(at(&path))?;
            remove_files(&path, found)?;
            found.push(path);
        } else {
            unless_denied(fs::remove_file(&path)).map_err(at(&path))?;
        }
    }
    Ok(())
}

/// The path in the volume of a name in the archive.
fn inside(volume: &Path, name: &Path) -> io::Result<PathBuf> {
    let path = volume.join(name.components().collect::<PathBuf>());
    let is_plain = name
        .components()
        .all(|part| matches!(part, Component::Normal(_)));
    (is_plain && is_plain_path(volume, &path))
        .then_some(path)
        .ok_or_else(|| io::Error::other(format!("{} leads out of the volume", name.display())))
}

/// Whether no symbolic link lies between the volume and `path`.
fn is_plain_path(volume: &Path, path: &Path) -> bool {
    !path
        .ancestors()
        .skip(1)
        .take_while(|parent| *parent != volume)
        .any(Path::is_symlink)
}

/// Makes room if an init container has made a directory at `path`, as a user whose files this one cannot
/// change, and the saved pod had replaced that directory.
fn set_aside_if_foreign(path: &Path, saved: &Header) -> io::Result<()> {
    let Some(old) = fs::symlink_metadata(path).ok().filter(|old| old.is_dir()) else {
        return Ok(());
    };
    let is_the_same = saved.entry_type().is_dir() && saved.uid()? == u64::from(old.uid());
    // Only a user who may set its mode can open it up.
    if is_the_same || unless_denied(fs::set_permissions(path, old.permissions()))?.is_some() {
        return Ok(());
    }
    // Unlike emptying it, a new name in the same parent needs no permission on the directory itself.
    let aside = path.with_file_name(format!("{SET_ASIDE}{:016x}", fastrand::u64(..)));
    if fs::remove_dir(path).is_err() && unless_denied(fs::rename(path, &aside))?.is_some() {
        warn!(
            "What an init container made at {} is now at {}",
            path.display(),
            aside.display()
        );
    }
    Ok(())
}

/// Leaves a hole for each block of zeros. An archive has a sparse file in full, which may not fit the volume.
fn write_sparse(contents: &mut impl Read, file: &File) -> io::Result<()> {
    const PIECE: u64 = 64 * BLOCK as u64;
    let (mut piece, mut offset) = (Vec::new(), 0);
    while contents.by_ref().take(PIECE).read_to_end(&mut piece)? > 0 {
        for block in piece.chunks(BLOCK) {
            if block != &[0; BLOCK][..block.len()] {
                file.write_all_at(block, offset)?;
            }
            offset += block.len() as u64;
        }
        piece.clear();
    }
    file.set_len(offset)
}

fn create(entry: &mut Entry<'_, impl Read>, path: &Path, volume: &Path) -> io::Result<()> {
    let kind = entry.header().entry_type();
    match (
        kind.is_dir(),
        fs::symlink_metadata(path).is_ok_and(|old| old.is_dir()),
    ) {
        (true, true) => return Ok(()),
        (false, true) => fs::remove_dir_all(path)?,
        _ => {}
    }
    let link = entry
        .link_name()?
        .map(|name| name.into_owned())
        .unwrap_or_default();
    match kind {
        EntryType::Directory => fs::create_dir(path),
        EntryType::Regular => write_sparse(entry, &File::create_new(path)?),
        EntryType::Symlink => symlink(link, path),
        EntryType::Link => fs::hard_link(inside(volume, &link)?, path),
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

/// Whether a file could not be made because of one that belongs to another user.
fn is_in_the_way(error: &io::Error) -> bool {
    // A parent is not found if it could not be made either.
    matches!(
        error.kind(),
        ErrorKind::PermissionDenied | ErrorKind::AlreadyExists | ErrorKind::NotFound
    )
}

fn unless_denied<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
        other => other.map(Some),
    }
}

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

    /// The owner comes last, since only a file's owner may set its time and mode.
    fn apply(&self, path: &Path, is_symlink: bool) -> io::Result<()> {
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
            if is_symlink {
                Ok(())
            } else {
                fs::set_permissions(path, Permissions::from_mode(mode))
            }
        };
        set_mode(self.mode & !(SET_UID | SET_GID))?;
        let has_group = unless_denied(lchown(path, None, Some(self.gid)))?.is_some();
        let has_owner = unless_denied(lchown(path, Some(self.uid), None))?.is_some();
        // A change of owner clears these bits, and they must not pass to another owner.
        let lost = if has_owner { 0 } else { SET_UID } | if has_group { 0 } else { SET_GID };
        if self.mode & !lost & (SET_UID | SET_GID) != 0 {
            unless_denied(set_mode(self.mode & !lost))?;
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

    /// A directory with an empty `volume`, and an `archive` of entries of a type, a name and contents or a target.
    fn scene(entries: &[(EntryType, &str, &str)]) -> TempDir {
        scene_of(None, entries)
    }

    /// The same, with all of it owned by `user`.
    fn scene_of(user: Option<u32>, entries: &[(EntryType, &str, &str)]) -> TempDir {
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
            match kind.is_symlink() || kind.is_hard_link() {
                true => archive.append_link(&mut header, name, text).unwrap(),
                false => archive
                    .append_data(&mut header, name, text.as_bytes())
                    .unwrap(),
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
        let root = scene(&[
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
        let root = scene(&[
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
        let root = scene(&[(EntryType::Regular, "sparse", &contents)]);
        run(&root).unwrap();
        let path = root.path().join("volume/sparse");
        assert!(fs::read_to_string(&path).unwrap() == contents);
        assert!(path.metadata().unwrap().blocks() * 512 < 1 << 18);
    }

    /// Root sets the volume up, and runs this test again as another user for the restore.
    #[test]
    fn replaces_a_directory_that_root_has_made_again() {
        const USER: u32 = 1000;
        if let Some(root) = std::env::var_os("RESTORE_IN") {
            return run(root).unwrap();
        }
        if !rustix::process::geteuid().is_root() {
            return eprintln!("Skipped: only root can make files of two users");
        }
        let root = scene_of(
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
        let mut again = Command::new("/proc/self/exe");
        again
            .arg("replaces_a_directory_that_root_has_made_again")
            .env("RESTORE_IN", root.path());
        let output = again.uid(USER).gid(USER).output().unwrap();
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
