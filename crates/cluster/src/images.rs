//! The images that tests and examples use.
//!
//! A kind cluster or an existing cluster pulls the public images. A [local
//! cluster](crate::Provider::Local) has no external network, so its registry serves substitutes
//! under the same names, built from the system's static busybox.

use std::{io, path::Path};

use serde_json::json;
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

/// An image with a shell. Tests of an update start from this image.
pub const OLD: &str = "busybox:1.36";
/// The image to which tests update. Its digest differs from that of [`OLD`].
pub const NEW: &str = "busybox:1.37";
/// A second tag for the digest of [`NEW`].
pub const NEW_ALIAS: &str = "busybox:1.37.0";
/// An image that no registry has.
pub const MISSING: &str = "localhost:5000/busybox:missing";

/// Executable files for an image, as pairs of path and content.
pub type Files = Vec<(String, Vec<u8>)>;

/// Builds a single-layer image of busybox and `files`, in the format of `docker save`. The first
/// tag is written into the layer, which makes the digest unique.
pub(crate) fn archive(
    busybox: &Path,
    tags: &[String],
    command: &[&str],
    files: &Files,
) -> io::Result<Vec<u8>> {
    let mut layer = Builder::new(Vec::new());
    for (directory, mode) in [("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)] {
        layer.append_data(
            &mut header(EntryType::Directory, mode, 0),
            directory,
            io::empty(),
        )?;
    }
    add_file(&mut layer, "bin/busybox", &std::fs::read(busybox)?)?;
    add_file(
        &mut layer,
        "etc/version",
        tags.first().map_or(&[], String::as_bytes),
    )?;
    for (path, contents) in files {
        add_file(&mut layer, path.trim_start_matches('/'), contents)?;
    }
    let applets = std::process::Command::new(busybox)
        .arg("--list")
        .output()?
        .stdout;
    for applet in String::from_utf8_lossy(&applets)
        .lines()
        .filter(|applet| *applet != "busybox")
    {
        layer.append_link(
            &mut header(EntryType::Symlink, 0o777, 0),
            format!("bin/{applet}"),
            "busybox",
        )?;
    }
    let layer = layer.into_inner()?;

    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let config = json!({
        "architecture": architecture,
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": command},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": tags, "Layers": ["layer.tar"]}]);
    let mut image = Builder::new(Vec::new());
    add_file(&mut image, "manifest.json", manifest.to_string().as_bytes())?;
    add_file(&mut image, "config.json", config.to_string().as_bytes())?;
    add_file(&mut image, "layer.tar", &layer)?;
    image.into_inner()
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes)
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn add_file(archive: &mut Builder<Vec<u8>>, path: &str, contents: &[u8]) -> io::Result<()> {
    archive.append_data(
        &mut header(EntryType::Regular, 0o755, contents.len() as u64),
        path,
        contents,
    )
}

fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header
}
