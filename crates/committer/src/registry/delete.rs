//! Deletes an image from its registry.

use std::sync::OnceLock;

use reqwest::{Method, StatusCode, header::ACCEPT};

use super::{Error, Reference, RegistryAccess, Repository, error_for_status, session::Session};
use crate::{error::Cause, retry::retry};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json";

/// Deletes the manifest that `reference` names. An image that does not exist counts as deleted. The registry frees
/// the layers at its next garbage collection.
pub(crate) async fn delete_image(
    reference: &Reference,
    access: &RegistryAccess,
) -> Result<(), Cause> {
    let login = access.login(reference)?;
    // The tag may be gone by the next attempt.
    let digest = OnceLock::new();
    let attempt = || async {
        let session = Session::open(reference, access, login.as_ref()).await?;
        Repository {
            reference: reference.clone(),
            session,
        }
        .delete_manifest(&digest)
        .await
    };
    retry(Error::retry, attempt)
        .await
        .map_err(|cause| Cause::Deletion {
            host: reference.host.clone(),
            cause,
        })
}

impl Repository {
    async fn delete_manifest(&self, digest: &OnceLock<String>) -> Result<(), Error> {
        let scopes = [format!("{},delete", self.scope())];
        let send = async |method, name: &str| {
            let url = self.url(&format!("manifests/{name}"));
            let response = self
                .session
                .send(method, &url, &scopes, |it| {
                    it.header(ACCEPT, MANIFEST_TYPES)
                })
                .await?;
            match response.status() {
                StatusCode::NOT_FOUND => Ok(None),
                _ => error_for_status(response).await.map(Some),
            }
        };
        let tag = &self.reference.tag;
        let digest = match digest.get() {
            Some(digest) => digest,
            None => {
                let Some(found) = send(Method::HEAD, tag).await? else {
                    return Ok(());
                };
                let named = found
                    .headers()
                    .get("docker-content-digest")
                    .and_then(|it| it.to_str().ok());
                let named =
                    named.filter(|it| it.chars().all(|c| c.is_ascii_alphanumeric() || c == ':'));
                let named = named.ok_or(Error::Protocol("named no digest for the image"))?;
                digest.get_or_init(|| named.to_owned())
            }
        };
        // Some registries refuse to delete a manifest that has a tag, and others cannot delete a tag.
        let _ = send(Method::DELETE, tag).await;
        send(Method::DELETE, digest).await.map(drop)
    }
}
