//! Checks whether a repository allows anonymous pulls, before anything private is pushed to it.

use bytes::Bytes;
use futures::{StreamExt, stream};
use reqwest::{Method, StatusCode, header::ACCEPT};
use serde_json::{Value, json};

use super::{Error, Reference, Repository, error_for_status, with_retries};
use crate::{
    error::Cause,
    image::{OCI_GZIP_LAYER, digest},
};

/// The tag of an empty image that is pushed for the check. A registry may decide who can read a
/// repository only when the first push creates it.
const TEST_IMAGE_TAG: &str = "drover-access-check";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
/// An empty tar archive. [`EMPTY_LAYER`] is the same archive, compressed with gzip.
const EMPTY_ARCHIVE: [u8; 1024] = [0; 1024];
const EMPTY_LAYER: &[u8] = &[
    31, 139, 8, 0, 0, 0, 0, 0, 2, 3, 99, 96, 24, 5, 163, 96, 20, 140, 84, 0, 0, 46, 175, 181, 239,
    0, 4, 0, 0,
];

impl Repository {
    /// Fails if a push needs credentials but a pull does not. A registry that never asks for
    /// credentials is assumed to be protected by its network.
    pub(crate) async fn ensure_private(&self) -> Result<(), Cause> {
        let reference = Reference {
            tag: TEST_IMAGE_TAG.into(),
            ..self.reference.clone()
        };
        let anonymous = Self {
            reference: reference.clone(),
            session: self.session.without_credentials(),
        };
        let can_push_anonymously = || async {
            let Some(upload) = ignore_access_denied(anonymous.begin_upload().await)? else {
                return Ok(false);
            };
            anonymous.cancel(&upload).await;
            Ok(true)
        };
        if with_retries(&reference, can_push_anonymously).await? {
            return Ok(());
        }
        if !with_retries(&reference, || self.can_pull_test_image()).await? {
            self.push_test_image().await?;
        }
        if with_retries(&reference, || anonymous.can_pull_test_image()).await? {
            let cause = Error::Public(self.reference.repository.clone());
            return Err(Cause::Registry {
                host: reference.host,
                cause,
            });
        }
        Ok(())
    }

    async fn can_pull_test_image(&self) -> Result<bool, Error> {
        // Ask only for pull access. A token service may reject an anonymous request entirely if it
        // also asks for push access.
        let scope = [format!("repository:{}:pull", self.reference.repository)];
        let url = self.url(&format!("manifests/{TEST_IMAGE_TAG}"));
        let pull = async {
            error_for_status(
                self.session
                    .send(Method::GET, &url, &scope, |request| {
                        request.header(ACCEPT, MANIFEST)
                    })
                    .await?,
            )
            .await
        };
        Ok(ignore_access_denied(pull.await)?.is_some())
    }

    async fn push_test_image(&self) -> Result<(), Cause> {
        let rootfs = json!({"type": "layers", "diff_ids": [digest(&EMPTY_ARCHIVE)]});
        let config =
            json!({"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs});
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self.push_blob("application/vnd.oci.image.config.v1+json", config.to_string().into()).await?,
            "layers": [self.push_blob(OCI_GZIP_LAYER, EMPTY_LAYER.into()).await?],
        });
        self.put_manifest_as(TEST_IMAGE_TAG, MANIFEST, &manifest.to_string().into())
            .await
    }

    /// Pushes a blob, and returns its descriptor.
    async fn push_blob(&self, media_type: &str, blob: Bytes) -> Result<Value, Cause> {
        let (digest, size) = (digest(&blob), blob.len() as u64);
        self.upload(&digest, size, || stream::iter([Ok(blob.clone())]).boxed())
            .await?;
        Ok(json!({"mediaType": media_type, "digest": digest, "size": size}))
    }
}

/// Returns `None` if the registry denies access or hides the repository. Some registries return 401
/// for a missing manifest, even for credentials that they accept for a push.
fn ignore_access_denied<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(
            Error::CredentialsRequired
            | Error::CredentialsRejected
            | Error::Status(
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND,
                _,
            ),
        ) => Ok(None),
        result => result.map(Some),
    }
}
