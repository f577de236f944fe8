//! The node's images, and their blobs in containerd's content store.

use std::collections::HashMap;

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use tonic::{Code, Streaming};

use super::{Containerd, Error, Method, TIMEOUT, ignore_code, proto};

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
    /// Lists each image's name and the digest of its manifest or index.
    pub(crate) async fn images(&self) -> Result<Vec<(String, String)>, Error> {
        let listed: proto::ListImagesResponse =
            self.call(IMAGES, proto::ListRequest::default()).await?;
        Ok(listed
            .images
            .into_iter()
            .filter_map(|image| Some((image.name, image.target?.digest)))
            .collect())
    }

    /// Returns a blob's labels, or `None` if the node does not have the blob.
    pub(crate) async fn blob_labels(
        &self,
        digest: &str,
    ) -> Result<Option<HashMap<String, String>>, Error> {
        let found: Option<proto::ContentInfoResponse> = ignore_code(
            Code::NotFound,
            self.call(
                INFO,
                proto::Id {
                    id: digest.to_owned(),
                },
            )
            .await,
        )?;
        Ok(found.map(|found| found.info.unwrap_or_default().labels))
    }

    /// Streams a blob in chunks. containerd sends them no faster than they are consumed.
    pub(crate) fn read(
        &self,
        digest: &str,
    ) -> impl Stream<Item = Result<Bytes, Error>> + Send + use<> {
        let containerd = self.clone();
        let request = proto::Id {
            id: digest.to_owned(),
        };
        let next = |mut chunks: Streaming<proto::ReadContentResponse>| async move {
            let chunk = READ.with_timeout(TIMEOUT, chunks.message()).await?;
            Ok(chunk.map(|chunk| (chunk.data, chunks)))
        };
        stream::once(async move { containerd.stream(READ, request).await })
            .map_ok(move |chunks| stream::try_unfold(chunks, next))
            .try_flatten()
    }

    /// Reads a manifest or a config. Returns `None` if the node does not have it or it is not a
    /// valid `T`.
    pub(crate) async fn read_json<T: DeserializeOwned>(
        &self,
        digest: &str,
    ) -> Result<Option<T>, Error> {
        let chunks: Option<Vec<Bytes>> =
            ignore_code(Code::NotFound, self.read(digest).try_collect().await)?;
        Ok(chunks.and_then(|chunks| serde_json::from_slice(&chunks.concat()).ok()))
    }
}
