//! Pushes an image that is in memory. Drover's release tooling uses this to push its own images.

use std::path::Path;

use bytes::Bytes;
use futures::{StreamExt, stream};

use crate::{
    Error,
    error::Cause,
    registry::{Login, Reference, Repository, Settings},
};

/// Pushes an image as `name`, with `login` or else the `config.json` in the directory `credentials`.
/// This function is not part of the public API. `blobs` are pairs of digest and content, and `manifest` is a
/// media type and content.
#[doc(hidden)]
pub async fn push_image(
    name: &str,
    credentials: &Path,
    login: Option<Login>,
    insecure: bool,
    blobs: impl IntoIterator<Item = (String, Vec<u8>)>,
    manifest: (&str, Vec<u8>),
) -> Result<(), Error> {
    let reference =
        Reference::parse(name).ok_or(Cause::Usage("that is not the name of an image"))?;
    let mut access = Settings {
        directory: credentials.to_owned(),
        insecure,
        needs_credentials: false,
    }
    .load()?;
    access.given_login = login;
    let repository = Repository::open(&reference, &access).await?;
    for (digest, contents) in blobs {
        let contents = Bytes::from(contents);
        let chunks = || {
            stream::iter(
                contents
                    .chunks(1 << 16)
                    .map(|chunk| Ok(contents.slice_ref(chunk)))
                    .collect::<Vec<_>>(),
            )
            .boxed()
        };
        if !repository.has_blob(&digest).await? {
            repository
                .upload(&digest, contents.len() as u64, chunks)
                .await?;
        }
    }
    let (media_type, manifest) = manifest;
    Ok(repository
        .put_manifest(media_type, &manifest.into())
        .await?)
}
