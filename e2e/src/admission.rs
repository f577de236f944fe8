//! Admission policies and webhooks that apply to one test's namespace.
//!
//! These objects are cluster-scoped and outlive the namespace, so only tests on a local cluster may
//! use them.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use anyhow::{Context, Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use drover_cluster::Cluster;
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
    Objects, TestEnv,
    fixtures::spec,
    kinds::{ADMISSION_POLICY, ADMISSION_POLICY_BINDING, CONFIG_MAP, Kind, MUTATING_WEBHOOK},
    poll,
};

/// Returns rules that match `operations` on `resources` of `group`. They also match the creation of
/// a ConfigMap, which a caller sends as a dry run to see that the API server has loaded the
/// configuration.
fn rules(group: &str, operations: &[&str], resources: &[&str]) -> Value {
    let rule = |group: &str, operations: &[&str], resources: &[&str]| json!({"apiGroups": [group], "apiVersions": ["v1"], "operations": operations, "resources": resources});
    json!([
        rule(group, operations, resources),
        rule("", &["CREATE"], &["configmaps"])
    ])
}

fn namespace_selector(env: &TestEnv) -> Value {
    json!({"matchLabels": {"kubernetes.io/metadata.name": env.namespace}})
}

/// Refuses each `operation` on a pod for which the CEL expression `condition` is true, with
/// `message`.
pub async fn refuse(env: &TestEnv, operation: &str, condition: &str, message: &str) -> Result<()> {
    let expression =
        format!("request.name != 'probe' && !(request.kind.kind == 'Pod' && ({condition}))");
    let policy = json!({
        "matchConstraints": {"resourceRules": rules("", &[operation], &["pods"]), "namespaceSelector": namespace_selector(env)},
        "validations": [{"expression": expression, "message": message}],
    });
    env.cluster_api(ADMISSION_POLICY)
        .create(&env.namespace, spec(policy))
        .await?;
    let binding = json!({"policyName": env.namespace, "validationActions": ["Deny"]});
    env.cluster_api(ADMISSION_POLICY_BINDING)
        .create(&env.namespace, spec(binding))
        .await?;
    let is_refused = || async {
        Ok(env
            .api(CONFIG_MAP)
            .dry_run_create("probe", json!({}))
            .await
            .err())
    };
    poll("the policy to apply", is_refused).await.map(drop)
}

/// Removes the policy binding that [`refuse`] created.
pub async fn stop_refusing(env: &TestEnv) -> Result<()> {
    env.cluster_api(ADMISSION_POLICY_BINDING)
        .delete(&env.namespace)
        .await
}

/// What a webhook does with the requests that it matches.
#[derive(Clone, Copy)]
enum Behaviour {
    /// The webhook changes the spec of each object with this function.
    Mutate(fn(&mut Value)),
    /// The webhook closes each connection without a response.
    Fail,
    /// The webhook holds this many requests open, and allows the later ones.
    Hang(usize),
}

/// The counts of the requests that a webhook has matched.
#[derive(Default)]
struct Calls {
    received: AtomicUsize,
    abandoned: AtomicUsize,
}

/// A request that the webhook holds open. Dropping this value, which happens when the API server
/// closes the connection, counts the request as abandoned.
struct HeldRequest(Arc<Calls>);

impl Drop for HeldRequest {
    fn drop(&mut self) {
        self.0.abandoned.fetch_add(1, Ordering::Relaxed);
    }
}

/// A mutating webhook, which serves until it is dropped.
pub struct Webhook {
    calls: Arc<Calls>,
    _server: JoinSet<()>,
}

impl Webhook {
    /// Starts a webhook that calls `mutate` on the pod in each request that matches `operations`
    /// and `resources`. A resource may be a subresource, such as `pods/resize`.
    pub async fn start(
        env: &TestEnv,
        operations: &[&str],
        resources: &[&str],
        mutate: fn(&mut Value),
    ) -> Result<Self> {
        Self::register(
            env,
            rules("", operations, resources),
            Behaviour::Mutate(mutate),
        )
        .await
    }

    /// Starts a webhook that calls `mutate` on each new object of `kind`.
    pub async fn mutating(env: &TestEnv, kind: Kind, mutate: fn(&mut Value)) -> Result<Self> {
        let rules = rules(&kind.resource().group, &["CREATE"], &[kind.plural]);
        Self::register(env, rules, Behaviour::Mutate(mutate)).await
    }

    /// Starts a webhook that is down, so that every create of `kind` fails.
    pub async fn failing(env: &TestEnv, kind: Kind) -> Result<Self> {
        let rules = rules(&kind.resource().group, &["CREATE"], &[kind.plural]);
        Self::register(env, rules, Behaviour::Fail).await
    }

    /// Starts a webhook that never answers the first `count` creates of `kind`. The API server
    /// abandons each of them after 30 s.
    pub async fn hanging(env: &TestEnv, kind: Kind, count: usize) -> Result<Self> {
        let rules = rules(&kind.resource().group, &["CREATE"], &[kind.plural]);
        Self::register(env, rules, Behaviour::Hang(count)).await
    }

    /// Waits until the webhook has received a request.
    pub async fn until_called(&self) -> Result<()> {
        let is_called =
            || async { Ok((self.calls.received.load(Ordering::Relaxed) > 0).then_some(())) };
        poll("a request to the webhook", is_called).await
    }

    /// Returns how many of the held requests the API server has abandoned.
    pub fn abandoned(&self) -> usize {
        self.calls.abandoned.load(Ordering::Relaxed)
    }

    async fn register(env: &TestEnv, rules: Value, behaviour: Behaviour) -> Result<Self> {
        let (calls, selector) = (Arc::<Calls>::default(), namespace_selector(env));
        let (webhook, server) = listen(&env.cluster, selector, rules, behaviour, calls.clone())?;
        let server = JoinSet::from_iter([server]);
        env.cluster_api(MUTATING_WEBHOOK)
            .create(&env.namespace, json!({"webhooks": [webhook]}))
            .await?;
        until_webhooks_apply(&env.api(CONFIG_MAP)).await?;
        Ok(Self {
            calls,
            _server: server,
        })
    }
}

/// Starts a webhook that serves as long as the cluster runs, and returns its item for a
/// MutatingWebhookConfiguration. It calls `mutate` on the pod of each `operation` in the namespaces
/// that `selector` matches.
pub(crate) fn lasting_webhook(
    cluster: &Cluster,
    selector: Value,
    operation: &str,
    mutate: fn(&mut Value),
) -> Result<Value> {
    let (rules, behaviour) = (
        rules("", &[operation], &["pods"]),
        Behaviour::Mutate(mutate),
    );
    let (mut webhook, server) = listen(cluster, selector, rules, behaviour, Arc::default())?;
    cluster.spawn_task(server);
    webhook["name"] = json!(format!("{}.test.drover.dev", operation.to_lowercase()));
    Ok(webhook)
}

/// Waits until the API server calls a webhook of this module for the namespace of `config_maps`.
pub(crate) async fn until_webhooks_apply(config_maps: &Objects) -> Result<()> {
    let is_called = || async {
        let probe = config_maps.dry_run_create("probe", json!({})).await?;
        Ok(probe.get("data").map(drop))
    };
    poll("the webhook to be called", is_called).await
}

/// The TLS settings of a server that presents `identity`.
pub fn server_config(identity: &rcgen::CertifiedKey<rcgen::KeyPair>) -> Result<ServerConfig> {
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but it is what the controllers use"
    )]
    let builder = ServerConfig::builder_with_provider(ring::default_provider().into());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key.into())?)
}

/// Returns a webhook's item for a MutatingWebhookConfiguration, and the future that serves it.
fn listen(
    cluster: &Cluster,
    selector: Value,
    rules: Value,
    behaviour: Behaviour,
    calls: Arc<Calls>,
) -> Result<(Value, impl Future<Output = ()> + Send + use<>)> {
    let serving = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let tls = server_config(&serving)?;
    let listener = cluster.listen()?;
    let webhook = json!({
        "name": "test.drover.dev",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {
            "url": format!("https://{}", listener.local_addr()?),
            "caBundle": BASE64_STANDARD.encode(serving.cert.pem()),
        },
        "namespaceSelector": selector,
        "rules": rules,
        "timeoutSeconds": 30,
    });
    Ok((
        webhook,
        serve(listener, Arc::new(tls).into(), behaviour, calls),
    ))
}

async fn serve(listener: TcpListener, tls: TlsAcceptor, behaviour: Behaviour, calls: Arc<Calls>) {
    let mut connections = JoinSet::new();
    while let Ok((connection, _)) = listener.accept().await {
        let (handshake, calls) = (tls.accept(connection), calls.clone());
        connections.spawn(async move {
            let service = service_fn(move |request| review(request, behaviour, calls.clone()));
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
    behaviour: Behaviour,
    calls: Arc<Calls>,
) -> Result<Response<Full<Bytes>>> {
    let mut review: Value =
        serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    let request = review
        .as_object_mut()
        .and_then(|review| review.remove("request"))
        .context("no request")?;
    let mut object = request["object"].clone();
    let patch = if object["kind"] == "ConfigMap" {
        let mark = json!({"op": "add", "path": "/data", "value": {"mutated": "true"}});
        Value::from_iter((request["name"] == "probe").then_some(mark))
    } else {
        let earlier = calls.received.fetch_add(1, Ordering::Relaxed);
        match behaviour {
            Behaviour::Mutate(mutate) => mutate(&mut object),
            Behaviour::Fail => bail!("the webhook is down"),
            Behaviour::Hang(count) if earlier < count => {
                let _held = HeldRequest(calls);
                std::future::pending::<()>().await;
            }
            Behaviour::Hang(_) => {}
        }
        json!([{"op": "replace", "path": "/spec", "value": object["spec"]}])
    };
    let patch = BASE64_STANDARD.encode(patch.to_string());
    review["response"] =
        json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
    Ok(Response::builder()
        .header("content-type", "application/json")
        .body(review.to_string().into())?)
}
