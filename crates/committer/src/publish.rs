//! Pushes an image that is in memory.

use std::path::Path;

use bytes::Bytes;
use futures::{StreamExt, stream};

use crate::{
    Error,
    error::Cause,
    registry::{Reference, Repository, Settings},
};

/// For Drover's own packaging, and no part of the API. `blobs` are digests and contents, and `manifest`
/// is a media type and contents.
#[doc(hidden)]
pub async fn publish(
    name: &str,
    credentials: &Path,
    insecure: bool,
    blobs: impl IntoIterator<Item = (String, Vec<u8>)>,
    manifest: (&str, Vec<u8>),
) -> Result<(), Error> {
    let reference =
        Reference::parse(name).ok_or(Cause::Usage("that is not the name of an image"))?;
    let access = Settings {
        directory: credentials.to_owned(),
        insecure,
        needs_credentials: false,
    }
    .load()?;
    let repository = Repository::open(&reference, &access).await?;
    for (digest, contents) in blobs {
        let contents = Bytes::from(contents);
        let pieces = || {
            stream::iter(
                contents
                    .chunks(1 << 16)
                    .map(|piece| Ok(contents.slice_ref(piece)))
                    .collect::<Vec<_>>(),
            )
            .boxed()
        };
        if !repository.has(&digest).await? {
            repository
                .upload(&digest, contents.len() as u64, pieces)
                .await?;
        }
    }
    Ok(repository
        .put_manifest(manifest.0, &manifest.1.into())
        .await?)
}
