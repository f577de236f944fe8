//! Builds the config and the manifest of a new image, which is a base image plus one layer.

use bytes::Bytes;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{BaseImage, Descriptor, Layer, OCI_GZIP_LAYER, digest};

const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";
const DOCKER_GZIP_LAYER: &str = "application/vnd.docker.image.rootfs.diff.tar.gzip";
const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const OCI_CONFIG: &str = "application/vnd.oci.image.config.v1+json";

pub(crate) struct Image {
    pub(crate) config: Bytes,
    pub(crate) config_digest: String,
    pub(crate) manifest: Bytes,
    pub(crate) media_type: &'static str,
    pub(crate) digest: String,
}

impl Image {
    /// Builds the config and the manifest. `layers` are the layers of `base`, some of which may
    /// have been rebuilt, followed by the new layer.
    pub(crate) fn assemble(base: &BaseImage, layers: &[Layer], now: Timestamp) -> Self {
        let mut blobs: Vec<_> = layers
            .iter()
            .map(|layer| with_oci_media_type(&layer.blob))
            .collect();
        // Docker's format is kept for registries that support no other, but it allows only gzip
        // layers.
        let is_docker = base.config_type == DOCKER_CONFIG
            && blobs.iter().all(|blob| blob.media_type == OCI_GZIP_LAYER);
        let (media_type, config_type) = if is_docker {
            blobs
                .iter_mut()
                .for_each(|blob| blob.media_type = DOCKER_GZIP_LAYER.into());
            (DOCKER_MANIFEST, DOCKER_CONFIG)
        } else {
            (OCI_MANIFEST, OCI_CONFIG)
        };
        let config = Bytes::from(config(base, layers, now).to_string());
        let config_digest = digest(&config);
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": media_type,
            "config": {"mediaType": config_type, "digest": config_digest, "size": config.len()},
            "layers": blobs,
        });
        let manifest = Bytes::from(manifest.to_string());
        Self {
            digest: digest(&manifest),
            config,
            config_digest,
            manifest,
            media_type,
        }
    }
}

fn config(base: &BaseImage, layers: &[Layer], now: Timestamp) -> Value {
    let mut config = Value::Object(base.config.clone());
    let mut history = config["history"].as_array().cloned().unwrap_or_default();
    // The history is optional, but tools reject a history that does not cover every layer.
    let covered = history
        .iter()
        .filter(|entry| entry["empty_layer"] != true)
        .count();
    history.extend((covered..base.layers.len()).map(|_| json!({})));
    history.push(json!({"created": now.to_string(), "created_by": "drover-image-committer"}));
    let diff_ids: Vec<_> = layers.iter().map(|layer| &layer.diff_id).collect();
    config["history"] = history.into();
    config["created"] = now.to_string().into();
    config["rootfs"] = json!({"type": "layers", "diff_ids": diff_ids});
    config
}

/// Converts a layer's media type to the OCI one. A foreign or non-distributable layer becomes an
/// ordinary layer, because it is pushed with the others.
fn with_oci_media_type(blob: &Descriptor) -> Descriptor {
    let distributable = blob
        .media_type
        .replace(".foreign.", ".")
        .replace(".nondistributable.", ".");
    let media_type =
        match distributable.strip_prefix("application/vnd.docker.image.rootfs.diff.tar") {
            Some(compression) => {
                format!(
                    "application/vnd.oci.image.layer.v1.tar{}",
                    compression.replace('.', "+")
                )
            }
            None => distributable,
        };
    Descriptor {
        media_type,
        ..blob.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the manifest and the config for a base image whose layers have these media types.
    fn assemble(config_type: &str, types: &[&str], config: Value) -> (Value, Value) {
        let layer = |(index, media_type): (usize, &&str)| Layer {
            blob: Descriptor {
                media_type: (*media_type).into(),
                digest: format!("blob{index}"),
                size: 1,
                annotations: None,
            },
            diff_id: format!("id{index}"),
        };
        let layers: Vec<_> = types
            .iter()
            .chain(&[OCI_GZIP_LAYER])
            .enumerate()
            .map(layer)
            .collect();
        let base = BaseImage {
            config: serde_json::from_value(config).unwrap(),
            config_type: config_type.into(),
            layers: layers[..types.len()].to_vec(),
            labels: Default::default(),
        };
        let image = Image::assemble(&base, &layers, Timestamp::UNIX_EPOCH);
        (
            serde_json::from_slice(&image.manifest).unwrap(),
            serde_json::from_slice(&image.config).unwrap(),
        )
    }

    #[test]
    fn uses_one_family_of_media_types() {
        let types = |config_type, layer_type| {
            let (manifest, _) = assemble(config_type, &[layer_type], json!({}));
            [
                &manifest,
                &manifest["config"],
                &manifest["layers"][0],
                &manifest["layers"][1],
            ]
            .map(|part| part["mediaType"].as_str().unwrap().to_owned())
        };
        let docker = [
            DOCKER_MANIFEST,
            DOCKER_CONFIG,
            DOCKER_GZIP_LAYER,
            DOCKER_GZIP_LAYER,
        ];
        let oci = |base| [OCI_MANIFEST, OCI_CONFIG, base, OCI_GZIP_LAYER];
        let zstd = "application/vnd.oci.image.layer.v1.tar+zstd";
        assert_eq!(types(DOCKER_CONFIG, DOCKER_GZIP_LAYER), docker);
        assert_eq!(
            types(
                DOCKER_CONFIG,
                "application/vnd.docker.image.rootfs.foreign.diff.tar.gzip"
            ),
            docker
        );
        assert_eq!(types(OCI_CONFIG, DOCKER_GZIP_LAYER), oci(OCI_GZIP_LAYER));
        assert_eq!(types(DOCKER_CONFIG, zstd), oci(zstd));
        assert_eq!(
            types(
                DOCKER_CONFIG,
                "application/vnd.docker.image.rootfs.diff.tar"
            ),
            oci("application/vnd.oci.image.layer.v1.tar")
        );
    }

    #[test]
    fn keeps_the_config_and_accounts_for_every_layer() {
        let settings = json!({"Entrypoint": ["a"], "Healthcheck": {"Test": ["NONE"]}});
        let base =
            json!({"config": settings, "history": [{"created_by": "ADD"}, {"empty_layer": true}]});
        let (_, config) = assemble(OCI_CONFIG, &[OCI_GZIP_LAYER; 2], base);
        let new_entry =
            json!({"created": "1970-01-01T00:00:00Z", "created_by": "drover-image-committer"});
        assert_eq!(config["config"], settings);
        assert_eq!(config["rootfs"]["diff_ids"], json!(["id0", "id1", "id2"]));
        assert_eq!(
            config["history"],
            json!([{"created_by": "ADD"}, {"empty_layer": true}, {}, new_entry])
        );
    }
}
