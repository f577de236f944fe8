//! Builds Drover's container images without a daemon. An image has one layer, with a program and
//! the libraries that it needs, copied from this machine. The same files always give the same
//! digest.

mod layer;

use std::{io, path::Path};

use layer::Layer;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// The tag of this version's images.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
/// The UID and GID that distroless images call `nonroot`.
const USER: &str = "65532:65532";

/// An error in building or pushing an image.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be added to the image.
    #[error("cannot build the image of {0}")]
    Build(String, #[source] io::Error),
    /// The push to the registry failed.
    #[error(transparent)]
    Push(#[from] drover_committer::Error),
}

/// An image in the OCI format.
pub struct Image {
    layer: Vec<u8>,
    config: Vec<u8>,
    manifest: Vec<u8>,
}

impl Image {
    /// Builds an image that runs `program`, installed at `entrypoint`. If `busybox`, which must be
    /// static, is given, the image has a shell. Any user may write in `/tmp` and in
    /// `writable_directory`.
    pub fn build(
        program: &Path,
        entrypoint: &str,
        busybox: Option<&Path>,
        writable_directory: Option<&str>,
    ) -> Result<Self, Error> {
        let build_layer = || {
            let mut layer = Layer::new()?;
            layer.add_program(program, entrypoint)?;
            if let Some(busybox) = busybox {
                layer.add_busybox(busybox)?;
            }
            if let Some(path) = writable_directory {
                layer.add_writable_directory(path)?;
            }
            layer.finish()
        };
        let (uncompressed, layer) =
            build_layer().map_err(|error| Error::Build(program.display().to_string(), error))?;
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        let labels = json!({"org.opencontainers.image.version": VERSION, "org.opencontainers.image.licenses": "Apache-2.0"});
        let config = json!({
            "architecture": architecture,
            "os": "linux",
            "config": {"User": USER, "Entrypoint": [entrypoint], "Env": ["PATH=/usr/local/bin:/bin"], "Labels": labels},
            "rootfs": {"type": "layers", "diff_ids": [digest(&uncompressed)]},
        });
        let config = config.to_string().into_bytes();
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": descriptor("application/vnd.oci.image.config.v1+json", &config),
            "layers": [descriptor("application/vnd.oci.image.layer.v1.tar+gzip", &layer)],
        });
        Ok(Self {
            layer,
            config,
            manifest: manifest.to_string().into_bytes(),
        })
    }

    /// Returns the number of bytes that a pull transfers.
    pub fn size(&self) -> usize {
        self.layer.len() + self.config.len()
    }

    /// Returns the digest of the manifest.
    pub fn digest(&self) -> String {
        digest(&self.manifest)
    }

    /// Returns an archive that `docker load`, `ctr images import` and `kind load image-archive`
    /// import as `name`.
    pub fn archive(&self, name: &str) -> io::Result<Vec<u8>> {
        let path = |blob: &[u8]| format!("blobs/{}", digest(blob).replace(':', "/"));
        let manifest = json!([{"Config": path(&self.config), "RepoTags": [name], "Layers": [path(&self.layer)]}]);
        let mut archive = tar::Builder::new(Vec::new());
        let manifest = manifest.to_string().into_bytes();
        for (path, contents) in [
            ("manifest.json".into(), &manifest),
            (path(&self.config), &self.config),
            (path(&self.layer), &self.layer),
        ] {
            archive.append_data(
                &mut layer::header(tar::EntryType::Regular, 0o644, contents.len()),
                path,
                &contents[..],
            )?;
        }
        archive.into_inner()
    }

    /// Pushes the image as `name`. The directory `credentials` holds a `config.json` with `auths`,
    /// and a `ca.crt` to trust.
    pub async fn push(&self, name: &str, credentials: &Path, insecure: bool) -> Result<(), Error> {
        let blobs = [&self.layer, &self.config].map(|blob| (digest(blob), blob.clone()));
        Ok(drover_committer::push_image(
            name,
            credentials,
            insecure,
            blobs,
            (MANIFEST, self.manifest.clone()),
        )
        .await?)
    }
}

fn digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes)
        .iter()
        .fold("sha256:".into(), |hex, byte| format!("{hex}{byte:02x}"))
}

fn descriptor(media_type: &str, blob: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": digest(blob), "size": blob.len()})
}
