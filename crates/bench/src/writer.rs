//! A minimal client: it does not retry, cache or decode responses.

use std::time::Instant;

use anyhow::{Context, Result};
use drover_e2e::kinds::Kind;
use http::{Method, Request, header::CONTENT_TYPE};
use kube::{Client, Resource, api::DynamicObject};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

pub(crate) struct Writer {
    client: Client,
    namespace: String,
    permits: Semaphore,
}

impl Writer {
    pub(crate) fn new(client: Client, namespace: &str, concurrency: usize) -> Self {
        Self {
            client,
            namespace: namespace.to_owned(),
            permits: Semaphore::new(concurrency),
        }
    }

    pub(crate) async fn create(&self, kind: Kind, name: &str, mut object: Value) -> Result<()> {
        object["apiVersion"] = kind.api_version.into();
        object["kind"] = kind.name.into();
        object["metadata"]["name"] = name.into();
        self.send(Method::POST, kind, "", "json", object)
            .await
            .map(drop)
    }

    /// Patches an object. `path` is a name, or a name and a subresource.
    pub(crate) async fn patch(&self, kind: Kind, path: &str, patch: Value) -> Result<()> {
        self.send(
            Method::PATCH,
            kind,
            &format!("/{path}"),
            patch_format(kind),
            patch,
        )
        .await
        .map(drop)
    }

    pub(crate) async fn patch_status(&self, kind: Kind, name: &str, status: Value) -> Result<()> {
        self.timed_patch_status(kind, name, status).await.map(drop)
    }

    /// Patches the status, and returns the time at which the request was sent, after any wait for a
    /// permit.
    pub(crate) async fn timed_patch_status(
        &self,
        kind: Kind,
        name: &str,
        status: Value,
    ) -> Result<Instant> {
        let path = format!("/{name}/status");
        self.send(
            Method::PATCH,
            kind,
            &path,
            patch_format(kind),
            json!({"status": status}),
        )
        .await
    }

    pub(crate) async fn delete(&self, kind: Kind, name: &str) -> Result<()> {
        // By default, the pods of a Job would be orphaned.
        let options = json!({"propagationPolicy": "Background"});
        self.send(Method::DELETE, kind, &format!("/{name}"), "json", options)
            .await
            .map(drop)
    }

    /// Sends the cheapest list that gives a starting controller all objects.
    pub(crate) async fn list(&self, kind: Kind) -> Result<()> {
        self.send(Method::GET, kind, "?resourceVersion=0", "json", Value::Null)
            .await
            .map(drop)
    }

    async fn send(
        &self,
        method: Method,
        kind: Kind,
        rest: &str,
        format: &str,
        body: Value,
    ) -> Result<Instant> {
        let uri = DynamicObject::url_path(&kind.resource(), Some(&self.namespace)) + rest;
        let body = if body.is_null() {
            Vec::new()
        } else {
            serde_json::to_vec(&body)?
        };
        let request = Request::builder().method(&method).uri(&uri);
        let request = request
            .header(CONTENT_TYPE, format!("application/{format}"))
            .body(body)?;
        let _permit = self.permits.acquire().await?;
        let sent = Instant::now();
        self.client
            .request_text(request)
            .await
            .with_context(|| format!("{method} {uri}"))?;
        Ok(sent)
    }
}

fn patch_format(kind: Kind) -> &'static str {
    let is_built_in = !kind.api_version.contains('.');
    if is_built_in {
        "strategic-merge-patch+json"
    } else {
        "merge-patch+json"
    }
}
