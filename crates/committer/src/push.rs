//! Pushes the blobs and the manifest of an image, and avoids uploads where it can.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tracing::info;

use crate::{
    containerd::Containerd,
    error::Cause,
    image::{BaseImage, Descriptor, Image, Layer, chain_id},
    registry::Repository,
};

/// Ensures that the repository has the layers of `base`, and returns the layers as they are stored
/// there. A layer whose blob the node has discarded is rebuilt from its unpacked files, and gets a
/// new digest.
pub(crate) async fn push_base(
    containerd: &Containerd,
    snapshotter: &str,
    base: &BaseImage,
    repository: &Repository,
) -> Result<Vec<Layer>, Cause> {
    let source = base.pulled_from(repository.host_name());
    let mut layers = Vec::new();
    for (index, layer) in base.layers.iter().enumerate() {
        let digest = &layer.blob.digest;
        if repository.has_blob(digest).await? || repository.mount(digest, source).await {
            layers.push(layer.clone());
        } else if containerd.add_to_lease(digest).await? {
            upload(containerd, &layer.blob, repository).await?;
            layers.push(layer.clone());
        } else {
            info!("Rebuilding layer {digest}, which the node has only unpacked");
            let without_layer = chain_id(&base.layers[..index]);
            let with_layer = chain_id(&base.layers[..=index]);
            let rebuilt = containerd
                .layer_between(snapshotter, &without_layer, &with_layer)
                .await?;
            upload_if_missing(containerd, &rebuilt.blob, repository).await?;
            layers.push(rebuilt);
        }
    }
    Ok(layers)
}

/// Pushes an image's config and manifest, and returns the manifest's digest. The layers must
/// already be in the repository: `base_layers` from [`push_base`], and `top`.
pub(crate) async fn push_manifest(
    base: &BaseImage,
    base_layers: &[Layer],
    top: Layer,
    repository: &Repository,
) -> Result<String, Cause> {
    let image = Image::assemble(
        base,
        &[base_layers, &[top]].concat(),
        jiff::Timestamp::now(),
    );
    let config = || stream::iter([Ok(Bytes::clone(&image.config))]).boxed();
    repository
        .upload(&image.config_digest, image.config.len() as u64, config)
        .await?;
    repository
        .put_manifest(image.media_type, &image.manifest)
        .await?;
    Ok(image.digest)
}

pub(crate) async fn upload_if_missing(
    containerd: &Containerd,
    blob: &Descriptor,
    repository: &Repository,
) -> Result<(), Cause> {
    if repository.has_blob(&blob.digest).await? {
        Ok(())
    } else {
        upload(containerd, blob, repository).await
    }
}

async fn upload(
    containerd: &Containerd,
    blob: &Descriptor,
    repository: &Repository,
) -> Result<(), Cause> {
    let contents = || containerd.read(&blob.digest).map_err(Into::into).boxed();
    repository.upload(&blob.digest, blob.size, contents).await
}
