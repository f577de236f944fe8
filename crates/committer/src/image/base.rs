//! Finds the base image of a container, which is the image that it was started from, in
//! containerd's store.
//!
//! The image's name is not reliable, because a tag can move. Neither is the platform, because a
//! node can run several. The right manifest is the one with the config that containerd's CRI plugin
//! recorded and the layers that are mounted.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Descriptor, Layer, chain_id};
use crate::{
    containerd::{Container, Containerd},
    error::Cause,
};

#[derive(Clone)]
pub(crate) struct BaseImage {
    /// The unmodified config, including fields that only some builders know.
    pub(super) config: Map<String, Value>,
    pub(super) config_type: String,
    pub(crate) layers: Vec<Layer>,
    /// The labels of the manifest in the content store.
    pub(super) labels: HashMap<String, String>,
}

/// An image manifest or an image index.
#[derive(Deserialize)]
struct ManifestOrIndex {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

impl BaseImage {
    /// Finds the image of `container`. `parent` is the [chain ID](chain_id) of the layers below the
    /// container's writable layer.
    pub(crate) async fn find(
        containerd: &Containerd,
        container: &Container,
        parent: &str,
    ) -> Result<Self, Cause> {
        let mut images = containerd.images().await?;
        // Images are popped from the end of the list, so the likeliest are sorted last.
        images.sort_by_key(|(name, _)| {
            (
                Some(name) == container.image_id.as_ref(),
                *name == container.image,
            )
        });
        let mut pending: Vec<_> = images.into_iter().map(|(_, digest)| digest).collect();
        let mut seen = HashSet::new();
        while let Some(digest) = pending.pop() {
            if !seen.insert(digest.clone()) {
                continue;
            }
            // The node usually lacks the manifests for the other platforms of an index.
            let Some(document) = containerd.read_json::<ManifestOrIndex>(&digest).await? else {
                continue;
            };
            pending.extend(
                document
                    .manifests
                    .into_iter()
                    .flatten()
                    .map(|manifest| manifest.digest),
            );
            let matches_image_id =
                |config: &Descriptor| container.image_id.iter().all(|id| *id == config.digest);
            let Some(blob) = document.config.filter(matches_image_id) else {
                continue;
            };
            let Some(config) = containerd.read_json(&blob.digest).await? else {
                continue;
            };
            let layers = pair_with_diff_ids(document.layers.unwrap_or_default(), &config);
            if let Some(layers) = layers.filter(|layers| chain_id(layers) == parent) {
                let labels = containerd.blob_labels(&digest).await?.unwrap_or_default();
                return Ok(Self {
                    config,
                    config_type: blob.media_type,
                    layers,
                    labels,
                });
            }
        }
        Err(Cause::NoBaseImage(container.image.clone()))
    }

    /// Returns a copy of the image that runs as `user`, with `variable` as its only environment
    /// variable.
    pub(crate) fn with_user_and_env(&self, user: &str, variable: &str) -> Self {
        let mut base = self.clone();
        base.config
            .insert("config".into(), json!({"User": user, "Env": [variable]}));
        base
    }

    /// Returns a repository on `host` from which the node pulled this image.
    pub(crate) fn pulled_from(&self, host: &str) -> Option<&str> {
        self.labels
            .get(&format!("containerd.io/distribution.source.{host}"))?
            .split(',')
            .next()
    }
}

/// Pairs each layer's blob with its diff ID from the image's config. Returns `None` if their
/// numbers differ.
fn pair_with_diff_ids(blobs: Vec<Descriptor>, config: &Map<String, Value>) -> Option<Vec<Layer>> {
    let ids = Option::<Vec<String>>::deserialize(&config.get("rootfs")?["diff_ids"])
        .ok()?
        .unwrap_or_default();
    if ids.len() != blobs.len() {
        return None;
    }
    let pairs = blobs.into_iter().zip(ids);
    Some(
        pairs
            .map(|(blob, diff_id)| Layer { blob, diff_id })
            .collect(),
    )
}
