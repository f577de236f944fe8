//! Gets every part of an image into its repository, by the cheapest means there is.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tracing::info;

use crate::{
    containerd::Containerd,
    error::Cause,
    image::{Base, Descriptor, Image, Layer, chain_id},
    registry::Repository,
};

/// Gets the layers of `base` into the repository, and returns them as they are there.
pub(crate) async fn push_base(
    containerd: &Containerd,
    snapshotter: &str,
    base: &Base,
    repository: &Repository,
) -> Result<Vec<Layer>, Cause> {
    let source = base.pulled_from(repository.host_name());
    let mut layers = Vec::new();
    for (index, layer) in base.layers.iter().enumerate() {
        let digest = &layer.blob.digest;
        if repository.has(digest).await? || repository.mount(digest, source).await {
            layers.push(layer.clone());
        } else if containerd.hold(digest).await? {
            upload(containerd, &layer.blob, repository).await?;
            layers.push(layer.clone());
        } else {
            info!("Rebuilding layer {digest}, which the node has only unpacked");
            let (below, with) = (
                chain_id(&base.layers[..index]),
                chain_id(&base.layers[..=index]),
            );
            let rebuilt = containerd.layer_between(snapshotter, &below, &with).await?;
            upload_if_missing(containerd, &rebuilt.blob, repository).await?;
            layers.push(rebuilt);
        }
    }
    Ok(layers)
}

/// Pushes the config and the manifest of an image whose layers are in the repository: those that
/// [`push_base`] has returned, and `top`. Returns the manifest's digest.
pub(crate) async fn push_manifest(
    base: &Base,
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
    if repository.has(&blob.digest).await? {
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
