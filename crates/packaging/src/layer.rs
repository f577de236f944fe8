//! An image layer with a root filesystem. All files are owned by root and have a modification time
//! of 0.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::Command,
};

use flate2::{Compression, write::GzEncoder};
use tar::{Builder, EntryType, Header};

pub(crate) struct Layer {
    archive: Builder<Vec<u8>>,
    directories: BTreeSet<PathBuf>,
}

impl Layer {
    pub(crate) fn new() -> io::Result<Self> {
        let mut layer = Self {
            archive: Builder::new(Vec::new()),
            directories: BTreeSet::new(),
        };
        layer.add_writable_directory("/tmp")?;
        Ok(layer)
    }

    /// Adds a directory in which any user may write.
    pub(crate) fn add_writable_directory(&mut self, path: &str) -> io::Result<()> {
        let path = self.add_parents(path)?;
        self.archive.append_data(
            &mut header(EntryType::Directory, 0o1777, 0),
            path,
            io::empty(),
        )
    }

    /// Adds `program` at `path`, and the shared libraries that it needs.
    pub(crate) fn add_program(&mut self, program: &Path, path: &str) -> io::Result<()> {
        self.add_file(program, path)?;
        // For a static program, ldd lists no files.
        let ldd_output = Command::new("ldd").arg(program).output()?.stdout;
        let ldd_output = String::from_utf8_lossy(&ldd_output);
        for library in ldd_output
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
        {
            // The loader must be at the path that the program names. It finds the other libraries
            // in /usr/lib, its last default directory.
            let name = library.rsplit('/').next().unwrap_or(library);
            let path = if name.starts_with("ld-") {
                library.to_owned()
            } else {
                format!("/usr/lib/{name}")
            };
            self.add_file(Path::new(library), &path)?;
        }
        Ok(())
    }

    /// Adds busybox, and a link in `/bin` for each of its commands.
    pub(crate) fn add_busybox(&mut self, busybox: &Path) -> io::Result<()> {
        self.add_file(busybox, "/bin/busybox")?;
        let applets = Command::new(busybox).arg("--list").output()?.stdout;
        for applet in String::from_utf8_lossy(&applets)
            .lines()
            .filter(|applet| *applet != "busybox")
        {
            self.archive.append_link(
                &mut header(EntryType::Symlink, 0o777, 0),
                format!("bin/{applet}"),
                "busybox",
            )?;
        }
        Ok(())
    }

    fn add_file(&mut self, source: &Path, path: &str) -> io::Result<()> {
        let (path, contents) = (self.add_parents(path)?, fs::read(source)?);
        self.archive.append_data(
            &mut header(EntryType::Regular, 0o755, contents.len()),
            path,
            &contents[..],
        )
    }

    /// Adds the parent directories of `path`, and returns `path` as it is named in the archive.
    fn add_parents<'a>(&mut self, path: &'a str) -> io::Result<&'a Path> {
        let path = Path::new(path.trim_start_matches('/'));
        let parents: BTreeSet<_> = path
            .ancestors()
            .skip(1)
            .filter(|parent| *parent != Path::new(""))
            .collect();
        for parent in parents
            .into_iter()
            .filter(|parent| self.directories.insert(parent.to_path_buf()))
        {
            self.archive.append_data(
                &mut header(EntryType::Directory, 0o755, 0),
                parent,
                io::empty(),
            )?;
        }
        Ok(path)
    }

    /// Returns the layer's archive, first uncompressed and then compressed.
    pub(crate) fn finish(self) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let uncompressed = self.archive.into_inner()?;
        let mut compressor = GzEncoder::new(Vec::new(), Compression::default());
        compressor.write_all(&uncompressed)?;
        Ok((uncompressed, compressor.finish()?))
    }
}

pub(crate) fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}
