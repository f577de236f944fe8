//! A client that reads from the cluster, and only logs what it is asked to write.
//!
//! It answers each write as if it had been stored, so that a controller goes on to the steps that
//! follow. A preview that stopped at a harmless first step could hide a deletion behind it.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use drover_core::status::is_object_missing;
use http::{
    Method, Request, Response, StatusCode,
    header::{CONTENT_TYPE, UPGRADE},
    request::Parts,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Client, client::Body};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tower::BoxError;
use tracing::{debug, info};

use crate::strategic::{self, Schema};

/// Above any real version, so that the caches keep a pretended write whatever the watch reports.
const FIRST_VERSION: u64 = 1 << 62;

/// Wraps `cluster`. Only plain reads reach it.
pub(super) fn client(cluster: Client) -> Client {
    let namespace = cluster.default_namespace().to_owned();
    let pretence = Arc::new(Pretence {
        cluster,
        written: Mutex::default(),
        version: FIRST_VERSION.into(),
    });
    let answer = move |request| {
        let pretence = pretence.clone();
        async move { pretence.answer(request).await }
    };
    Client::new(tower::service_fn(answer), namespace)
}

struct Pretence {
    cluster: Client,
    /// By path; `None` for an object that would be gone.
    written: Mutex<HashMap<String, Option<Value>>>,
    version: AtomicU64,
}

/// The object that a request is for.
struct Address<'a> {
    path: String,
    resource: &'a str,
    namespace: &'a str,
    name: &'a str,
    subresource: Option<&'a str>,
}

impl<'a> Address<'a> {
    fn of(request: &'a Parts, body: &'a Value) -> Option<Self> {
        let (group, rest) = request.uri.path().split_once("/namespaces/")?;
        let mut segments = rest.split('/');
        let (namespace, resource) = (segments.next()?, segments.next()?);
        let name = segments.next().or(body["metadata"]["name"].as_str())?;
        let path = format!("{group}/namespaces/{namespace}/{resource}/{name}");
        Some(Self {
            path,
            resource,
            namespace,
            name,
            subresource: segments.next(),
        })
    }

    fn log(&self, verb: &str, body: Option<&Value>) {
        let Self {
            resource,
            namespace,
            name,
            subresource,
            ..
        } = self;
        let body = body.map(tracing::field::display);
        info!(resource, subresource, namespace, name, body, "would {verb}");
    }

    fn refusal(&self, code: StatusCode, reason: &str) -> Result<Response<Body>, BoxError> {
        let message = format!("{} {}: {reason}", self.resource, self.name);
        let status = json!({
            "kind": "Status", "status": "Failure", "code": code.as_u16(), "reason": reason, "message": message,
            "details": {"kind": self.resource, "name": self.name},
        });
        reply(code, &status)
    }
}

impl Pretence {
    async fn answer(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let (request, body) = request.into_parts();
        // An exec is a GET too.
        if request.method == Method::GET && !request.headers.contains_key(UPGRADE) {
            let known = self.written.lock().get(request.uri.path()).cloned();
            return match (known, Address::of(&request, &Value::Null)) {
                (Some(Some(object)), _) => reply(StatusCode::OK, &object),
                (Some(None), Some(address)) => address.refusal(StatusCode::NOT_FOUND, "NotFound"),
                _ => Ok(self
                    .cluster
                    .send(Request::from_parts(request, body))
                    .await?),
            };
        }
        let body: Value = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
        let address = Address::of(&request, &body).ok_or("a dry run sends no such request")?;
        if request.method == Method::GET {
            address.log("run a command", None);
            return address.refusal(StatusCode::FORBIDDEN, "DryRun");
        }
        // An event repeats a write or a warning, which the log has. A trial would store nothing.
        let is_trial = request
            .uri
            .query()
            .is_some_and(|query| query.contains("dryRun"))
            || body["dryRun"].is_array();
        if address.resource == "events" || is_trial {
            debug!(address.resource, address.name, "not sent");
            return reply(StatusCode::CREATED, &body);
        }
        self.write(&request, &address, &body).await
    }

    async fn write(
        &self,
        request: &Parts,
        address: &Address<'_>,
        body: &Value,
    ) -> Result<Response<Body>, BoxError> {
        let now = json!(Time(Timestamp::now()));
        let version = self.version.fetch_add(1, Ordering::Relaxed);
        let mut object = match (&request.method, self.read(address).await?) {
            (&Method::POST, Some(_)) => {
                return address.refusal(StatusCode::CONFLICT, "AlreadyExists");
            }
            (&Method::POST, None) => {
                address.log("create", Some(body));
                let metadata = json!({
                    "namespace": address.namespace, "uid": format!("dry-run-{}", version - FIRST_VERSION),
                    "creationTimestamp": now, "generation": 1,
                });
                let mut object = body.clone();
                json_patch::merge(&mut object, &json!({"metadata": metadata}));
                object
            }
            (_, None) => return address.refusal(StatusCode::NOT_FOUND, "NotFound"),
            (&Method::PATCH, Some(old)) => {
                let new = patched(&old, body, request)?;
                address.log("update", Some(&changes(&old, &new)));
                new
            }
            (&Method::DELETE, Some(mut object)) => {
                address.log("delete", None);
                json_patch::merge(
                    &mut object,
                    &json!({"metadata": {"deletionTimestamp": now}}),
                );
                object
            }
            (method, _) => return Err(format!("a dry run sends no {method}").into()),
        };
        json_patch::merge(
            &mut object,
            &json!({"metadata": {"resourceVersion": version.to_string()}}),
        );
        let metadata = &object["metadata"];
        let stays = metadata["deletionTimestamp"].is_null() || !metadata["finalizers"][0].is_null();
        self.written
            .lock()
            .insert(address.path.clone(), stays.then(|| object.clone()));
        reply(StatusCode::OK, &object)
    }

    async fn read(&self, address: &Address<'_>) -> Result<Option<Value>, BoxError> {
        if let Some(known) = self.written.lock().get(&address.path) {
            return Ok(known.clone());
        }
        match self
            .cluster
            .request(Request::get(&address.path).body(Vec::new())?)
            .await
        {
            Err(error) if is_object_missing(&error) => Ok(None),
            answer => Ok(Some(answer?)),
        }
    }
}

fn patched(old: &Value, patch: &Value, request: &Parts) -> Result<Value, BoxError> {
    let mut new = old.clone();
    match request.headers.get(CONTENT_TYPE) {
        Some(kind) if kind == "application/strategic-merge-patch+json" => {
            new = strategic::apply(old, patch, Schema::POD_WITH_STATUS)?;
        }
        _ => json_patch::merge(&mut new, patch),
    }
    let generation = old["metadata"]["generation"]
        .as_i64()
        .map(|it| it + i64::from(new["spec"] != old["spec"]));
    let metadata =
        json!({"generation": generation, "resourceVersion": old["metadata"]["resourceVersion"]});
    json_patch::merge(&mut new, &json!({"metadata": metadata}));
    Ok(new)
}

/// The least merge patch from `old` to `new`.
fn changes(old: &Value, new: &Value) -> Value {
    let (Value::Object(before), Value::Object(after)) = (old, new) else {
        return new.clone();
    };
    let differing = before
        .keys()
        .chain(after.keys())
        .filter(|key| old[key] != new[key]);
    differing
        .map(|key| (key.clone(), changes(&old[key], &new[key])))
        .collect()
}

fn reply(code: StatusCode, body: &Value) -> Result<Response<Body>, BoxError> {
    Ok(Response::builder()
        .status(code)
        .body(serde_json::to_vec(body)?.into())?)
}
