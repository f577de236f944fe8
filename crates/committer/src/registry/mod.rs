//! A client for pushing and deleting images through the OCI distribution API.
//!
//! The `oci-client` crate is not suitable: it panics if the system has no root certificates, cannot
//! check push access in advance, and cannot distinguish a long upload from a stalled one.

mod credentials;
mod delete;
mod error;
mod privacy;
mod reference;
mod session;
#[cfg(test)]
mod tests;
mod tls;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
pub use credentials::Login;
pub(crate) use credentials::{CredentialsError, RegistryAccess, Settings};
pub(crate) use delete::delete_image;
pub(crate) use error::Error;
use futures::{StreamExt, stream::BoxStream};
pub(crate) use reference::Reference;
use reqwest::{
    Body, Method, RequestBuilder, Response, StatusCode, Url,
    header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION},
};
use session::{Session, TIMEOUT};
use tokio::{sync::watch, time::timeout};

use crate::{error::Cause, retry::retry};

/// A stream of a blob's bytes, from its start.
pub(crate) type BlobStream =
    BoxStream<'static, Result<Bytes, Box<dyn std::error::Error + Send + Sync>>>;

/// The slowest rate, in bytes per second, at which a registry is assumed to hash or copy a blob
/// between receiving its last byte and responding.
const MIN_FINALIZE_RATE: u64 = 5 << 20;
/// This long timeout replaces the default one for an upload, so that an upload fails only if it
/// stalls.
const UPLOAD_TIMEOUT: Duration = Duration::from_hours(24);

/// A repository to which the credentials allow a push.
pub(crate) struct Repository {
    reference: Reference,
    session: Session,
}

impl Repository {
    /// Opens a repository. It starts an upload and cancels it, because that is the only way to
    /// check that the credentials allow a push.
    pub(crate) async fn open(
        reference: &Reference,
        access: &RegistryAccess,
    ) -> Result<Self, Cause> {
        let login = access.login(reference)?;
        with_retries(reference, || async {
            let session = Session::open(reference, access, login.as_ref()).await?;
            let repository = Self {
                reference: reference.clone(),
                session,
            };
            let upload = repository.begin_upload().await?;
            repository.cancel(&upload).await;
            Ok(repository)
        })
        .await
    }

    pub(crate) fn host_name(&self) -> &str {
        self.reference.host_name()
    }

    pub(crate) async fn has_blob(&self, digest: &str) -> Result<bool, Cause> {
        with_retries(&self.reference, || async {
            let response = self
                .send(
                    Method::HEAD,
                    &self.url(&format!("blobs/{digest}")),
                    |request| request,
                )
                .await?;
            match response.status() {
                // Some storage backends return 403 for a missing blob.
                StatusCode::NOT_FOUND | StatusCode::FORBIDDEN => Ok(false),
                _ => error_for_status(response).await.map(|_| true),
            }
        })
        .await
    }

    /// Tries to mount a blob from another repository of the registry, which avoids uploading the
    /// same base image for every saved container.
    pub(crate) async fn mount(&self, digest: &str, source: Option<&str>) -> bool {
        let Some(source) = source.filter(|source| *source != self.reference.repository) else {
            return false;
        };
        let mut url = self.url("blobs/uploads/");
        url.query_pairs_mut()
            .append_pair("mount", digest)
            .append_pair("from", source);
        let scopes = [self.scope(), format!("repository:{source}:pull")];
        let Ok(response) = self
            .session
            .send(Method::POST, &url, &scopes, with_empty_body)
            .await
        else {
            return false;
        };
        // A registry that declines the mount starts an upload instead.
        if let (StatusCode::ACCEPTED, Ok(upload)) = (response.status(), location(&response)) {
            self.cancel(&upload).await;
        }
        response.status() == StatusCode::CREATED
    }

    /// Uploads a blob as a stream. `contents` is called once for each attempt.
    pub(crate) async fn upload(
        &self,
        digest: &str,
        size: u64,
        contents: impl Fn() -> BlobStream,
    ) -> Result<(), Cause> {
        with_retries(&self.reference, || async {
            let mut url = self.begin_upload().await?;
            url.query_pairs_mut().append_pair("digest", digest);
            let (progress, sent) = watch::channel(0);
            let progress = Arc::new(progress);
            let with_body = |request: RequestBuilder| {
                let (progress, mut total) = (progress.clone(), 0);
                let chunks = contents().inspect(move |chunk| {
                    total += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
                    progress.send_replace(total);
                });
                let request = request.header(CONTENT_TYPE, "application/octet-stream").header(CONTENT_LENGTH, size);
                request.timeout(UPLOAD_TIMEOUT).body(Body::wrap_stream(chunks))
            };
            tokio::select! {
                result = async { error_for_status(self.send(Method::PUT, &url, with_body).await?).await } => result.map(drop),
                () = wait_until_stalled(sent, size) => Err(Error::Timeout),
            }
        })
        .await
    }

    pub(crate) async fn put_manifest(
        &self,
        media_type: &str,
        manifest: &Bytes,
    ) -> Result<(), Cause> {
        self.put_manifest_as(&self.reference.tag, media_type, manifest)
            .await
    }

    async fn put_manifest_as(
        &self,
        tag: &str,
        media_type: &str,
        manifest: &Bytes,
    ) -> Result<(), Cause> {
        let url = self.url(&format!("manifests/{tag}"));
        let with_body = |request: RequestBuilder| {
            request
                .header(CONTENT_TYPE, media_type)
                .body(manifest.clone())
        };
        let attempt =
            || async { error_for_status(self.send(Method::PUT, &url, with_body).await?).await };
        with_retries(&self.reference, attempt).await.map(drop)
    }

    /// Starts an upload, and returns the URL for its content.
    async fn begin_upload(&self) -> Result<Url, Error> {
        let url = self.url("blobs/uploads/");
        let response = self.send(Method::POST, &url, with_empty_body).await?;
        location(&error_for_status(response).await?)
    }

    /// Cancels an upload and ignores errors. Not every registry supports this, and all of them
    /// expire abandoned uploads.
    async fn cancel(&self, upload: &Url) {
        let _ = self.send(Method::DELETE, upload, |request| request).await;
    }

    async fn send(
        &self,
        method: Method,
        url: &Url,
        customize: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Error> {
        self.session
            .send(method, url, &[self.scope()], customize)
            .await
    }

    fn url(&self, path: &str) -> Url {
        let mut url = self.session.root.clone();
        url.set_path(&format!("/v2/{}/{path}", self.reference.repository));
        url
    }

    /// Returns the access that is requested from a token service.
    fn scope(&self) -> String {
        format!("repository:{}:pull,push", self.reference.repository)
    }
}

async fn with_retries<T, F: Future<Output = Result<T, Error>>>(
    reference: &Reference,
    attempt: impl FnMut() -> F,
) -> Result<T, Cause> {
    retry(Error::retry, attempt)
        .await
        .map_err(|cause| Cause::Registry {
            host: reference.host.clone(),
            cause,
        })
}

/// Completes when an upload of `size` bytes has made no progress for too long.
async fn wait_until_stalled(mut sent: watch::Receiver<u64>, size: u64) {
    loop {
        let finalize_seconds = if *sent.borrow_and_update() >= size {
            size / MIN_FINALIZE_RATE
        } else {
            0
        };
        let limit = TIMEOUT + Duration::from_secs(finalize_seconds);
        if !matches!(timeout(limit, sent.changed()).await, Ok(Ok(()))) {
            return;
        }
    }
}

/// Sets a content length of 0, because some registries reject a POST without one.
fn with_empty_body(request: RequestBuilder) -> RequestBuilder {
    request.header(CONTENT_LENGTH, 0)
}

async fn error_for_status(response: Response) -> Result<Response, Error> {
    if response.status().is_success() {
        Ok(response)
    } else {
        Err(Error::from_response(response).await)
    }
}

fn location(response: &Response) -> Result<Url, Error> {
    let header = response
        .headers()
        .get(LOCATION)
        .and_then(|header| header.to_str().ok());
    header
        .and_then(|location| response.url().join(location).ok())
        .ok_or(Error::Protocol("named no place for an upload"))
}
