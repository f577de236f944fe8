//! A client that only writes: no retry, no cache, and it does not decode the replies.

use anyhow::{Context, Result};
use drover_e2e::kinds::Kind;
use http::{Method, Request, header::CONTENT_TYPE};
use kube::{Client, Resource, api::DynamicObject};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

pub(crate) struct Writer {
    client: Client,
    namespace: String,
    turns: Semaphore,
}

impl Writer {
    pub(crate) fn new(client: Client, namespace: &str, concurrency: usize) -> Self {
        Self { client, namespace: namespace.to_owned(), turns: Semaphore::new(concurrency) }
    }

    pub(crate) async fn create(&self, kind: Kind, name: &str, mut object: Value) -> Result<()> {
        object["apiVersion"] = kind.api_version.into();
        object["kind"] = kind.name.into();
        object["metadata"]["name"] = name.into();
        self.send(Method::POST, kind, "", "json", object).await
    }

    /// `path` is a name, or a name and a subresource.
    pub(crate) async fn patch(&self, kind: Kind, path: &str, patch: Value) -> Result<()> {
        let is_built_in = !kind.api_version.contains('.');
        let format = if is_built_in { "strategic-merge-patch+json" } else { "merge-patch+json" };
        self.send(Method::PATCH, kind, &format!("/{path}"), format, patch).await
    }

    pub(crate) async fn status(&self, kind: Kind, name: &str, status: Value) -> Result<()> {
        self.patch(kind, &format!("{name}/status"), json!({"status": status})).await
    }

    pub(crate) async fn delete(&self, kind: Kind, name: &str) -> Result<()> {
        self.send(Method::DELETE, kind, &format!("/{name}"), "json", json!({})).await
    }

    /// The least read that tells a starting controller of all objects.
    pub(crate) async fn list(&self, kind: Kind) -> Result<()> {
        self.send(Method::GET, kind, "?resourceVersion=0", "json", Value::Null).await
    }

    async fn send(&self, method: Method, kind: Kind, rest: &str, format: &str, body: Value) -> Result<()> {
        let uri = DynamicObject::url_path(&kind.resource(), Some(&self.namespace)) + rest;
        let body = if body.is_null() { Vec::new() } else { serde_json::to_vec(&body)? };
        let request = Request::builder().method(&method).uri(&uri);
        let request = request.header(CONTENT_TYPE, format!("application/{format}")).body(body)?;
        let _turn = self.turns.acquire().await?;
        self.client.request_text(request).await.map(drop).with_context(|| format!("{method} {uri}"))
    }
}
