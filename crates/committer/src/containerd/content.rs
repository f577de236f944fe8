//! The node's images and the blobs that they are made of.

use std::collections::HashMap;

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use tonic::{Code, Streaming};

use super::{Containerd, Error, Method, PATIENCE, unless, wire};

const IMAGES: Method = Method("/containerd.services.images.v1.Images/List", "list images");
const INFO: Method = Method(
    "/containerd.services.content.v1.Content/Info",
    "look up a blob",
);
const READ: Method = Method(
    "/containerd.services.content.v1.Content/Read",
    "read a blob",
);

impl Containerd {
    /// Each image's name, and the digest of its manifest or index.
    pub(crate) async fn images(&self) -> Result<Vec<(String, String)>, Error> {
        let listed: wire::ListImagesResponse =
            self.call(IMAGES, wire::ListRequest::default()).await?;
        Ok(listed
            .images
            .into_iter()
            .filter_map(|image| Some((image.name, image.target?.digest)))
            .collect())
    }

    /// A blob's labels, if the node has it.
    pub(crate) async fn labels(
        &self,
        digest: &str,
    ) -> Result<Option<HashMap<String, String>>, Error> {
        let found: Option<wire::ContentInfoResponse> = unless(
            Code::NotFound,
            self.call(
                INFO,
                wire::Id {
                    id: digest.to_owned(),
                },
            )
            .await,
        )?;
        Ok(found.map(|found| found.info.unwrap_or_default().labels))
    }

    /// A blob in pieces, which containerd sends no faster than they are taken.
    pub(crate) fn read(
        &self,
        digest: &str,
    ) -> impl Stream<Item = Result<Bytes, Error>> + Send + use<> {
        let (containerd, request) = (
            self.clone(),
            wire::Id {
                id: digest.to_owned(),
            },
        );
        let next = |mut pieces: Streaming<wire::ReadContentResponse>| async move {
            let piece = READ.within(PATIENCE, pieces.message()).await?;
            Ok(piece.map(|piece| (piece.data, pieces)))
        };
        stream::once(async move { containerd.stream(READ, request).await })
            .map_ok(move |pieces| stream::try_unfold(pieces, next))
            .try_flatten()
    }

    /// A manifest or a config, if the node has it and it is a `T`.
    pub(crate) async fn read_json<T: DeserializeOwned>(
        &self,
        digest: &str,
    ) -> Result<Option<T>, Error> {
        let pieces: Option<Vec<Bytes>> =
            unless(Code::NotFound, self.read(digest).try_collect().await)?;
        Ok(pieces.and_then(|pieces| serde_json::from_slice(&pieces.concat()).ok()))
    }
}
