//! Admission policies and webhooks that apply to one lab's namespace.
//!
//! They are cluster-scoped and outlive the namespace, so only tests on a local cluster may use them.

use std::sync::Arc;

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::ring, pki_types::PrivatePkcs8KeyDer},
};

use crate::{
    Lab,
    fixtures::spec,
    kinds::{ADMISSION_POLICY, ADMISSION_POLICY_BINDING, CONFIG_MAP, MUTATING_WEBHOOK},
    poll,
};

/// Matches `operations` on `resources` of the core group, and the creation of a ConfigMap, by which a
/// caller sees that the API server has loaded the configuration.
fn rules(operations: &[&str], resources: &[&str]) -> Value {
    let rule = |operations: &[&str], resources: &[&str]| json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": operations, "resources": resources});
    json!([
        rule(operations, resources),
        rule(&["CREATE"], &["configmaps"])
    ])
}

fn namespace_selector(lab: &Lab) -> Value {
    json!({"matchLabels": {"kubernetes.io/metadata.name": lab.namespace}})
}

/// Refuses each `operation` on a pod for which the CEL expression `refuses` is true, with `message`.
pub async fn refuse(lab: &Lab, operation: &str, refuses: &str, message: &str) -> Result<()> {
    let expression =
        format!("request.name != 'probe' && !(request.kind.kind == 'Pod' && ({refuses}))");
    let policy = json!({
        "matchConstraints": {"resourceRules": rules(&[operation], &["pods"]), "namespaceSelector": namespace_selector(lab)},
        "validations": [{"expression": expression, "message": message}],
    });
    lab.cluster_wide(ADMISSION_POLICY)
        .create(&lab.namespace, spec(policy))
        .await?;
    let binding = json!({"policyName": lab.namespace, "validationActions": ["Deny"]});
    lab.cluster_wide(ADMISSION_POLICY_BINDING)
        .create(&lab.namespace, spec(binding))
        .await?;
    let is_refused = || async {
        Ok(lab
            .of(CONFIG_MAP)
            .try_create("probe", json!({}))
            .await
            .err())
    };
    poll("the policy to apply", is_refused).await.map(drop)
}

/// Ends [`refuse`].
pub async fn stop_refusing(lab: &Lab) -> Result<()> {
    lab.cluster_wide(ADMISSION_POLICY_BINDING)
        .delete(&lab.namespace)
        .await
}

/// A mutating webhook for pods, which serves until it is dropped. It listens on loopback, so it needs a
/// control plane without a real node.
pub struct Webhook {
    _server: JoinSet<()>,
}

impl Webhook {
    /// `mutate` changes the pod of each of `operations` on one of `resources`, such as `pods/resize`.
    pub async fn start(
        lab: &Lab,
        operations: &[&str],
        resources: &[&str],
        mutate: fn(&mut Value),
    ) -> Result<Self> {
        let serving = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        let key = PrivatePkcs8KeyDer::from(serving.signing_key.serialize_der());
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but it is what the controllers use"
        )]
        let tls = ServerConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![serving.cert.der().clone()], key.into())?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let webhook = json!({
            "name": "test.drover.dev",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {
                "url": format!("https://{}", listener.local_addr()?),
                "caBundle": BASE64_STANDARD.encode(serving.cert.pem()),
            },
            "namespaceSelector": namespace_selector(lab),
            "rules": rules(operations, resources),
        });
        let server = JoinSet::from_iter([serve(listener, Arc::new(tls).into(), mutate)]);
        lab.cluster_wide(MUTATING_WEBHOOK)
            .create(&lab.namespace, json!({"webhooks": [webhook]}))
            .await?;
        let is_called = || async {
            Ok(lab
                .of(CONFIG_MAP)
                .try_create("probe", json!({}))
                .await?
                .get("data")
                .map(drop))
        };
        poll("the webhook to be called", is_called).await?;
        Ok(Self { _server: server })
    }
}

async fn serve(listener: TcpListener, tls: TlsAcceptor, mutate: fn(&mut Value)) {
    let mut connections = JoinSet::new();
    while let Ok((connection, _)) = listener.accept().await {
        let handshake = tls.accept(connection);
        connections.spawn(async move {
            let service = service_fn(move |request| review(request, mutate));
            anyhow::Ok(
                http1::Builder::new()
                    .serve_connection(TokioIo::new(handshake.await?), service)
                    .await?,
            )
        });
    }
}

async fn review(
    request: Request<Incoming>,
    mutate: fn(&mut Value),
) -> Result<Response<Full<Bytes>>> {
    let mut review: Value =
        serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    let request = review
        .as_object_mut()
        .and_then(|review| review.remove("request"))
        .context("no request")?;
    let mut object = request["object"].clone();
    let patch = if object["kind"] == "Pod" {
        mutate(&mut object);
        json!([{"op": "replace", "path": "/spec", "value": object["spec"]}])
    } else {
        json!([{"op": "add", "path": "/data", "value": {"mutated": "true"}}])
    };
    let patch = BASE64_STANDARD.encode(patch.to_string());
    review["response"] =
        json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
    Ok(Response::builder()
        .header("content-type", "application/json")
        .body(review.to_string().into())?)
}
