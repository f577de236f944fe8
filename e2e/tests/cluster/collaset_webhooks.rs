//! Tests of transition rules that call a webhook, against a server on the loopback interface.

use std::{convert::Infallible, sync::Arc};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    Binary::CollaSet, Json, TestEnv, admission::server_config, cases, collasets::*, fixtures::*,
    kinds::*,
};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;

cases! {
    Local: [a_webhook_holds_a_pod_until_a_verified_server_approves_it],
}

/// The method and path of each request, with its body.
type Requests = Arc<Mutex<Vec<(String, Value)>>>;

struct Server {
    address: String,
    ca_bundle: String,
    requests: Requests,
    _task: JoinSet<()>,
}

fn new_certificate() -> Result<rcgen::CertifiedKey<rcgen::KeyPair>> {
    Ok(rcgen::generate_simple_self_signed(
        ["127.0.0.1".to_owned()],
    )?)
}

impl Server {
    async fn start() -> Result<Self> {
        let identity = new_certificate()?;
        let config = server_config(&identity)?;
        let (acceptor, listener) = (
            TlsAcceptor::from(Arc::new(config)),
            TcpListener::bind("127.0.0.1:0").await?,
        );
        let (address, requests) = (listener.local_addr()?.to_string(), Requests::default());
        let seen = requests.clone();
        let serve = async move {
            while let Ok((stream, _)) = listener.accept().await {
                if let Ok(stream) = acceptor.accept(stream).await {
                    let service = service_fn(|request| answer(request, seen.clone()));
                    let _ = http1::Builder::new()
                        .keep_alive(false)
                        .serve_connection(TokioIo::new(stream), service)
                        .await;
                }
            }
        };
        let ca_bundle = BASE64_STANDARD.encode(identity.cert.pem());
        Ok(Self {
            address,
            ca_bundle,
            requests,
            _task: JoinSet::from_iter([serve]),
        })
    }

    fn client_config(&self, path: &str) -> Value {
        json!({"url": format!("https://{}{path}", self.address), "caBundle": self.ca_bundle})
    }
}

async fn answer(
    request: Request<Incoming>,
    requests: Requests,
) -> Result<Response<String>, Infallible> {
    let (head, body) = request.into_parts();
    let body =
        serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
    let line = format!("{} {}", head.method, head.uri);
    let mut requests = requests.lock();
    let is_repeated = requests.iter().any(|(earlier, _)| *earlier == line);
    requests.push((line, body));
    let (response, approval) = (Response::builder(), json!({"success": true}));
    Ok(match head.uri.path() {
        "/redirect" => response
            .status(307)
            .header("location", "/approve")
            .body(approval.to_string()),
        "/huge" => response.body(format!("{approval}{}", " ".repeat(1 << 20))),
        "/empty" => response.body("{}".into()),
        "/refuse" => response.body(
            json!({"success": false, "message": "not today", "finishedNames": null}).to_string(),
        ),
        "/start" => {
            response.body(json!({"success": true, "poll": true, "taskId": "a&b"}).to_string())
        }
        "/poll" => response.body(json!({"success": true, "finished": is_repeated}).to_string()),
        _ => response.body(approval.to_string()),
    }
    .unwrap())
}

async fn a_webhook_holds_a_pod_until_a_verified_server_approves_it(env: TestEnv) -> Result<()> {
    let (server, unlisted) = (Server::start().await?, Server::start().await?);
    let flag = format!("--webhook-hosts={}", server.address);
    let _controller = env.spawn(CollaSet, &[&flag])?.ready().await?;
    env.api(COLLASET)
        .create("s", collaset(1, idle_containers(OLD)))
        .await?;
    let pod = until_rolled_out(&env).await?.remove(0);
    let rules = |client: Value| {
        let parameters = json!([{"key": "ip", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}, {"key": "team", "value": "a"}]);
        let webhook =
            json!({"clientConfig": client, "failurePolicy": "Ignore", "parameters": parameters});
        spec(
            json!({"selector": {"matchLabels": {"app": "s"}}, "rules": [{"name": "ask", "webhook": webhook}]}),
        )
    };
    env.api(TRANSITION_RULE)
        .create("r", rules(unlisted.client_config("/approve")))
        .await?;
    env.api(TRANSITION_RULE).until_is("r", "Stalled").await?;
    set_containers(&env, idle_containers(NEW)).await?;
    until_ready_message(&env, "add it to the chart's value webhookHosts").await?;

    let mut with_other_ca = server.client_config("/approve");
    with_other_ca["caBundle"] = BASE64_STANDARD.encode(new_certificate()?.cert.pem()).into();
    for (client, cause) in [
        (with_other_ca, "invalid peer certificate"),
        (server.client_config("/redirect"), "307"),
        (server.client_config("/huge"), "length limit exceeded"),
        (server.client_config("/empty"), "missing field `success`"),
        (
            server.client_config("/refuse"),
            "has refused the pod: not today",
        ),
    ] {
        env.api(TRANSITION_RULE).patch("r", rules(client)).await?;
        let set = until_ready_message(&env, cause).await?;
        assert_eq!(set.at("/status/availableReplicas"), 1);
    }

    let mut polled = server.client_config("/start");
    polled["poll"] = server.client_config("/poll?v=1");
    polled["poll"]["intervalSeconds"] = json!(1);
    env.api(TRANSITION_RULE).patch("r", rules(polled)).await?;
    assert_eq!(
        until_rolled_out(&env).await?[0].image("/spec/containers/0/image"),
        NEW
    );

    let requests = server.requests.lock().clone();
    let (lines, bodies): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
    let poll = "GET /poll?v=1&task-id=a%26b";
    assert_eq!(lines[lines.len() - 3..], ["POST /start", poll, poll]);
    assert!(!lines.contains(&"POST /approve".to_owned()) && unlisted.requests.lock().is_empty());
    let resource = json!({"apiVersion": "core/v1", "kind": "Pod", "name": pod.name(), "parameters": {"ip": pod["status"]["podIP"], "team": "a"}});
    assert_eq!(
        (&bodies[0]["ruleName"], &bodies[0]["resources"]),
        (&json!("ask"), &json!([resource]))
    );
    Ok(())
}
