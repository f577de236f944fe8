//! Finds the image that a container was made from.
//!
//! Its name is no guide, since a tag can move, and neither is the platform, since a node can run
//! several. The right manifest has the config that the CRI recorded and the layers that are mounted.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Descriptor, Layer, chain_id};
use crate::{
    containerd::{Container, Containerd},
    error::Cause,
};

#[derive(Clone)]
pub(crate) struct Base {
    /// As it is, with the fields that only some builders know.
    pub(super) config: Map<String, Value>,
    pub(super) config_type: String,
    pub(crate) layers: Vec<Layer>,
    /// The manifest's, in the content store.
    pub(super) labels: HashMap<String, String>,
}

/// A manifest or an index.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

impl Base {
    /// `parent` is the snapshot under the container's own.
    pub(crate) async fn find(
        containerd: &Containerd,
        container: &Container,
        parent: &str,
    ) -> Result<Self, Cause> {
        let mut images = containerd.images().await?;
        // They are taken from the end, so that the likely ones come first.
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
            // The other platforms of an index are usually absent.
            let Some(document) = containerd.read_json::<Document>(&digest).await? else {
                continue;
            };
            pending.extend(
                document
                    .manifests
                    .into_iter()
                    .flatten()
                    .map(|manifest| manifest.digest),
            );
            let is_recorded =
                |config: &Descriptor| container.image_id.iter().all(|id| *id == config.digest);
            let Some(blob) = document.config.filter(is_recorded) else {
                continue;
            };
            let Some(config) = containerd.read_json(&blob.digest).await? else {
                continue;
            };
            let layers = pair(document.layers.unwrap_or_default(), &config);
            if let Some(layers) = layers.filter(|layers| chain_id(layers) == parent) {
                let labels = containerd.labels(&digest).await?.unwrap_or_default();
                return Ok(Self {
                    config,
                    config_type: blob.media_type,
                    layers,
                    labels,
                });
            }
        }
        Err(Cause::NoBase(container.image.clone()))
    }

    /// The same image, to be run as `user` and with no environment but `variable`.
    pub(crate) fn running_as(&self, user: &str, variable: &str) -> Self {
        let mut base = self.clone();
        base.config
            .insert("config".into(), json!({"User": user, "Env": [variable]}));
        base
    }

    /// A repository on `host` that the node pulled this image from.
    pub(crate) fn pulled_from(&self, host: &str) -> Option<&str> {
        self.labels
            .get(&format!("containerd.io/distribution.source.{host}"))?
            .split(',')
            .next()
    }
}

fn pair(blobs: Vec<Descriptor>, config: &Map<String, Value>) -> Option<Vec<Layer>> {
    let ids = Option::<Vec<String>>::deserialize(&config.get("rootfs")?["diff_ids"])
        .ok()?
        .unwrap_or_default();
    (ids.len() == blobs.len()).then(|| {
        blobs
            .into_iter()
            .zip(ids)
            .map(|(blob, diff_id)| Layer { blob, diff_id })
            .collect()
    })
}
