//! What the committer, the program that saves a pod's files as images, reports when it has pushed
//! those images.

use serde::Deserialize;

/// The committer's termination message.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct CommitResult {
    pub(super) containers: Vec<PushedImage>,
    pub(super) volumes: Option<Vec<PushedImage>>,
    /// Whether the digests are those of manifests, by which a node can pull the images.
    pub(super) pullable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct PushedImage {
    pub(super) name: String,
    pub(super) digest: String,
    /// For a volume, the container whose user restores it.
    pub(super) container: String,
}
