//! The HTTP requests to a rule's web service, in the format of KusionStack, the Go project that defines this API.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use drover_core::text::error_chain;
use http::{Request, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use serde::Deserialize;
use serde_json::Value;

use crate::model::rules::webhook::{Endpoint, Poll};

const TIMEOUT: Duration = Duration::from_secs(30);
const MOST_REPLY_BYTES: usize = 1 << 20;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The reply to a call or to a poll. Go writes null for an empty list.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Reply {
    pub(super) success: bool,
    #[serde(default)]
    pub(super) message: String,
    pub(super) finished_names: Option<Vec<String>>,
    #[serde(default)]
    pub(super) poll: bool,
    /// The older name of `poll`.
    #[serde(default, rename = "async")]
    pub(super) is_async: bool,
    #[serde(default)]
    pub(super) task_id: String,
    /// The older name of `task_id`.
    #[serde(default)]
    pub(super) trace_id: String,
    #[serde(default)]
    pub(super) finished: bool,
    #[serde(default)]
    pub(super) stop: bool,
}

pub(super) async fn call(endpoint: &Endpoint, body: &Value) -> Result<Reply, String> {
    let request = Request::post(&endpoint.url).header(CONTENT_TYPE, "application/json");
    send(endpoint, request, body.to_string()).await
}

pub(super) async fn poll(poll: &Poll, task_id: &str) -> Result<Reply, String> {
    let url = &poll.endpoint.url;
    let query = form_urlencoded::Serializer::new(String::new())
        .append_pair(&poll.query_key, task_id)
        .finish();
    let separator = if url.query().is_some() { '&' } else { '?' };
    send(
        &poll.endpoint,
        Request::get(format!("{url}{separator}{query}")),
        String::new(),
    )
    .await
}

/// The client uses no proxy, and follows no redirect.
async fn send(
    endpoint: &Endpoint,
    request: http::request::Builder,
    body: String,
) -> Result<Reply, String> {
    let exchange = async {
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls_config(endpoint)?);
        let client = Client::builder(TokioExecutor::new())
            .build(connector.https_or_http().enable_http1().build());
        let response = client
            .request(request.body(Full::new(Bytes::from(body)))?)
            .await?;
        if !response.status().is_success() {
            return Err(format!("the answer is {}", response.status()).into());
        }
        let body = Limited::new(response.into_body(), MOST_REPLY_BYTES)
            .collect()
            .await?;
        Ok::<_, BoxError>(serde_json::from_slice(&body.to_bytes())?)
    };
    match tokio::time::timeout(TIMEOUT, exchange).await {
        Ok(reply) => reply.map_err(|error| error_chain(&*error)),
        Err(_) => Err(format!("there was no answer in {TIMEOUT:?}")),
    }
}

fn tls_config(endpoint: &Endpoint) -> Result<ClientConfig, rustls::Error> {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but it is what kube uses"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    // A plain HTTP call needs no authorities, and the controller's image has none.
    let builder =
        if endpoint.ca_certificates.is_empty() && endpoint.url.scheme_str() == Some("https") {
            builder.with_platform_verifier()?
        } else {
            let mut roots = RootCertStore::empty();
            for certificate in &endpoint.ca_certificates {
                roots.add(certificate.clone())?;
            }
            builder.with_root_certificates(roots)
        };
    Ok(builder.with_no_client_auth())
}
