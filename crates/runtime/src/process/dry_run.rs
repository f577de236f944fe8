//! The client of a controller that is started with Drover's `--dry-run` flag. The client reads from
//! the cluster, and logs each write instead of sending it.
//!
//! The client answers each write as if it had been stored, so that a controller goes on to the steps that
//! follow. A preview that stopped at a harmless first step could hide a deletion behind that step.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use drover_core::status::is_object_missing;
use http::{Method, Request, Response, StatusCode, header::UPGRADE, request::Parts};
use jiff::Timestamp;
use kube::{Client, client::Body};
use parking_lot::Mutex;
use serde_json::Value;
use tower::BoxError;
use tracing::{debug, info};

use crate::emulation::{self, RequestTarget, response};

/// This is above any real `resourceVersion`, so the caches keep a simulated write whatever the watch reports.
const FIRST_VERSION: u64 = 1 << 62;

/// Wraps `cluster`, so that only GET requests other than an exec reach it.
pub(super) fn client(cluster: Client) -> Client {
    let namespace = cluster.default_namespace().to_owned();
    let dry_run = Arc::new(DryRun {
        cluster,
        written: Mutex::default(),
        version: FIRST_VERSION.into(),
    });
    let answer = move |request| {
        let dry_run = dry_run.clone();
        async move { dry_run.answer(request).await }
    };
    Client::new(tower::service_fn(answer), namespace)
}

struct DryRun {
    cluster: Client,
    /// The results of the simulated writes, by path. `None` is an object that would be gone.
    written: Mutex<HashMap<String, Option<Value>>>,
    version: AtomicU64,
}

impl DryRun {
    async fn answer(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let (request, body) = request.into_parts();
        // An exec is a GET with an Upgrade header, and must not reach the cluster.
        if request.method == Method::GET && !request.headers.contains_key(UPGRADE) {
            let known = self.written.lock().get(request.uri.path()).cloned();
            return match (known, RequestTarget::of(&request, &Value::Null)) {
                (Some(object), Some(target)) => {
                    Ok(response(object.ok_or_else(|| {
                        target.failure(StatusCode::NOT_FOUND, "NotFound")
                    })))
                }
                _ => Ok(self
                    .cluster
                    .send(Request::from_parts(request, body))
                    .await?),
            };
        }
        let body: Value = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
        let target = RequestTarget::of(&request, &body)
            .ok_or("--dry-run cannot simulate a request that is not for a resource")?;
        if request.method == Method::GET {
            log(&target, "run a command", None);
            return Ok(response(Err(
                target.failure(StatusCode::FORBIDDEN, "DryRun")
            )));
        }
        // A Kubernetes Event only describes a write or a warning that is already logged.
        if target.resource == "events" || emulation::is_server_side_dry_run(&request, &body) {
            debug!(
                target.resource,
                target.name, "skipped an Event or a server-side dry run"
            );
            return Ok(response(Ok(body)));
        }
        self.write(
            &request,
            &target,
            &emulation::with_field_owner(&request, &body),
        )
        .await
    }

    async fn write(
        &self,
        request: &Parts,
        target: &RequestTarget<'_>,
        body: &Value,
    ) -> Result<Response<Body>, BoxError> {
        let version = self.version.fetch_add(1, Ordering::Relaxed);
        let mut object = match (&request.method, self.read(target).await?) {
            (&Method::POST, Some(_)) => {
                return Ok(response(Err(
                    target.failure(StatusCode::CONFLICT, "AlreadyExists")
                )));
            }
            (method, None) if method == Method::POST || emulation::is_apply(request) => {
                log(target, "create", Some(body));
                let uid = format!("dry-run-{}", version - FIRST_VERSION);
                emulation::created(body.clone(), target.namespace, &uid, Timestamp::now())
            }
            (_, None) => {
                return Ok(response(Err(
                    target.failure(StatusCode::NOT_FOUND, "NotFound")
                )));
            }
            (&Method::PATCH, Some(old)) => {
                let new = emulation::patched(&old, body, request)?;
                log(target, "update", Some(&changes(&old, &new)));
                new
            }
            (&Method::DELETE, Some(old)) => {
                log(target, "delete", None);
                emulation::terminating(&old, Timestamp::now())
            }
            (method, _) => {
                return Err(format!("--dry-run cannot simulate a {method} request").into());
            }
        };
        object["metadata"]["resourceVersion"] = version.to_string().into();
        let stored = if emulation::is_finalized(&object) {
            None
        } else {
            Some(object.clone())
        };
        self.written.lock().insert(target.path(), stored);
        Ok(response(Ok(object)))
    }

    async fn read(&self, target: &RequestTarget<'_>) -> Result<Option<Value>, BoxError> {
        if let Some(known) = self.written.lock().get(&target.path()) {
            return Ok(known.clone());
        }
        match self
            .cluster
            .request(Request::get(target.path()).body(Vec::new())?)
            .await
        {
            Err(error) if is_object_missing(&error) => Ok(None),
            answer => Ok(Some(answer?)),
        }
    }
}

fn log(target: &RequestTarget<'_>, verb: &str, body: Option<&Value>) {
    let RequestTarget {
        resource,
        namespace,
        name,
        subresource,
        ..
    } = target;
    let body = body.map(tracing::field::display);
    info!(resource, subresource, namespace, name, body, "would {verb}");
}

/// The smallest merge patch from `old` to `new`.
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
