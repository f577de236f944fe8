//! The parts of a container image, as the OCI image specification defines them.

mod assemble;
mod base;

pub(crate) use assemble::Image;
pub(crate) use base::BaseImage;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

pub(crate) const OCI_GZIP_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

/// An OCI content descriptor. It has no `urls`, because a layer that is hosted elsewhere (a foreign
/// layer) is pushed like any other, so that the image is complete.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default)]
    pub(crate) media_type: String,
    pub(crate) digest: String,
    pub(crate) size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) annotations: Option<Value>,
}

#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub(crate) blob: Descriptor,
    /// The digest of the uncompressed layer.
    pub(crate) diff_id: String,
}

/// Returns the chain ID of these layers, which is the name under which containerd stores them
/// unpacked. It is empty if there are no layers.
pub(crate) fn chain_id(layers: &[Layer]) -> String {
    let ids = layers.iter().map(|layer| layer.diff_id.clone());
    ids.reduce(|below, id| digest(format!("{below} {id}").as_bytes()))
        .unwrap_or_default()
}

pub(crate) fn digest(bytes: &[u8]) -> String {
    digest_of(Sha256::new_with_prefix(bytes))
}

/// Returns the digest of the data that was written to `hasher`.
pub(crate) fn digest_of(hasher: Sha256) -> String {
    let hex: String = hasher
        .finalize()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    format!("sha256:{hex}")
}
