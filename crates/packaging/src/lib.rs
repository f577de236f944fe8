//! Builds Drover's container images without a daemon. An image has one layer, with a program and
//! the libraries that it needs, copied from this machine. The same files always give the same
//! digest.

mod layer;
mod login;

use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::Path,
};

use drover_committer::push_image;
use layer::Layer;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// The tag of this version's images.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";
/// The UID and GID that distroless images call `nonroot`.
const USER: &str = "65532:65532";

/// An error in building or pushing an image.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be added to the image.
    #[error("cannot build the image of {0}")]
    Build(String, #[source] io::Error),
    /// An archive is not one that [`Image::archive`] has written.
    #[error("cannot read the image's archive")]
    Archive(#[from] io::Error),
    /// Docker's configuration names a credential helper that has failed.
    #[error("cannot log in to {0} through Docker's credential helper: {1}")]
    Login(String, String),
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
        let labels = json!({"org.opencontainers.image.version": VERSION, "org.opencontainers.image.licenses": "Apache-2.0"});
        let config = json!({
            "architecture": architecture(),
            "os": "linux",
            "config": {"User": USER, "Entrypoint": [entrypoint], "Env": ["PATH=/usr/local/bin:/bin"], "Labels": labels},
            "rootfs": {"type": "layers", "diff_ids": [digest(&uncompressed)]},
        });
        Ok(Self::new(config.to_string().into_bytes(), layer))
    }

    fn new(config: Vec<u8>, layer: Vec<u8>) -> Self {
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": descriptor("application/vnd.oci.image.config.v1+json", &config),
            "layers": [descriptor("application/vnd.oci.image.layer.v1.tar+gzip", &layer)],
        });
        Self {
            layer,
            config,
            manifest: manifest.to_string().into_bytes(),
        }
    }

    /// Reads an image back from its [archive](Self::archive).
    pub fn from_archive(archive: &[u8]) -> Result<Self, Error> {
        let mut files = BTreeMap::new();
        for entry in tar::Archive::new(archive).entries()? {
            let (mut entry, mut contents) = (entry?, Vec::new());
            entry.read_to_end(&mut contents)?;
            files.insert(entry.path()?.display().to_string(), contents);
        }
        let mut take = |name: Option<&str>| {
            let contents = name.and_then(|name| files.remove(name));
            contents.ok_or_else(|| io::Error::other("a file is missing"))
        };
        let manifest = take(Some("manifest.json"))?;
        let manifest: Value = serde_json::from_slice(&manifest).map_err(io::Error::from)?;
        let config = take(manifest[0]["Config"].as_str())?;
        Ok(Self::new(config, take(manifest[0]["Layers"][0].as_str())?))
    }

    /// Returns the architecture, such as `arm64`.
    pub fn architecture(&self) -> String {
        let config: Value = serde_json::from_slice(&self.config).unwrap_or_default();
        config["architecture"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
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

    /// Pushes the image as `name`. The directory `credentials` holds Docker's `config.json`, whose
    /// credential helpers are used, and a `ca.crt` to trust.
    pub async fn push(&self, name: &str, credentials: &Path, insecure: bool) -> Result<(), Error> {
        let blobs = [&self.layer, &self.config].map(|blob| (digest(blob), blob.clone()));
        let manifest = (MANIFEST, self.manifest.clone());
        let login = login::for_image(name, credentials)?;
        Ok(push_image(name, credentials, login, insecure, blobs, manifest).await?)
    }
}

/// Pushes each of `images` as `<name>-<architecture>`, and an index of them as `name`. Returns the
/// index's digest.
pub async fn push_index(
    images: &[Image],
    name: &str,
    credentials: &Path,
    insecure: bool,
) -> Result<String, Error> {
    let mut manifests = Vec::new();
    for image in images {
        let architecture = image.architecture();
        let own_name = format!("{name}-{architecture}");
        image.push(&own_name, credentials, insecure).await?;
        let mut manifest = descriptor(MANIFEST, &image.manifest);
        manifest["platform"] = json!({"os": "linux", "architecture": architecture});
        manifests.push(manifest);
    }
    let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests});
    let index = index.to_string().into_bytes();
    let (digest, login) = (digest(&index), login::for_image(name, credentials)?);
    push_image(name, credentials, login, insecure, [], (INDEX, index)).await?;
    Ok(digest)
}

/// Returns this machine's architecture under the name that Go and OCI give it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// Returns the SHA-256 of `bytes` in hexadecimal.
pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes)
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", sha256(bytes))
}

fn descriptor(media_type: &str, blob: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": digest(blob), "size": blob.len()})
}
