//! Emulates what the API server does with a write. Two callers need that: the client that simulates
//! writes when a Drover controller is started with its own `--dry-run` flag, and the in-memory API
//! server of the unit tests.

use http::{Response, StatusCode, header::CONTENT_TYPE, request::Parts};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::Status;
use serde_json::{Value, json};

use crate::{
    strategic::{self, Schema},
    write::FIELD_MANAGER,
};

/// The collection or the object that a request is for.
pub(crate) struct RequestTarget<'a> {
    /// The path up to the API version, such as `/apis/apps/v1`.
    pub(crate) api: &'a str,
    /// Empty for a cluster-scoped resource, and for all namespaces.
    pub(crate) namespace: &'a str,
    pub(crate) resource: &'a str,
    /// Empty for a collection.
    pub(crate) name: &'a str,
    pub(crate) subresource: Option<&'a str>,
}

impl<'a> RequestTarget<'a> {
    /// Returns `None` for a request that is not for a resource, such as `/version`.
    pub(crate) fn of(request: &'a Parts, body: &'a Value) -> Option<Self> {
        let path = request.uri.path();
        let api_segments = if path.starts_with("/api/") { 2 } else { 3 };
        let (api, rest) = path.split_at(path.match_indices('/').nth(api_segments)?.0);
        let segments: Vec<_> = rest.split('/').skip(1).collect();
        let (namespace, rest) = match segments.as_slice() {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            rest => ("", rest),
        };
        let name = rest
            .get(1)
            .copied()
            .or(body["metadata"]["name"].as_str())
            .unwrap_or_default();
        Some(Self {
            api,
            namespace,
            resource: rest.first()?,
            name,
            subresource: rest.get(2).copied(),
        })
    }

    /// The path of the object, without the subresource.
    pub(crate) fn path(&self) -> String {
        let Self {
            api,
            namespace,
            resource,
            name,
            ..
        } = self;
        match *namespace {
            "" => format!("{api}/{resource}/{name}"),
            _ => format!("{api}/namespaces/{namespace}/{resource}/{name}"),
        }
    }

    /// The API server's answer when it fails a request for this object with `reason`, such as `NotFound`.
    pub(crate) fn failure(&self, code: StatusCode, reason: &str) -> Status {
        let message = format!("{} {}: {reason}", self.resource, self.name);
        let mut status = Status::failure(&message, reason).with_code(code.as_u16());
        status.details =
            serde_json::from_value(json!({"kind": self.resource, "name": self.name})).ok();
        status
    }
}

pub(crate) fn is_server_side_dry_run(request: &Parts, body: &Value) -> bool {
    request
        .uri
        .query()
        .is_some_and(|query| query.contains("dryRun"))
        || body["dryRun"].is_array()
}

pub(crate) fn is_apply(request: &Parts) -> bool {
    request
        .headers
        .get(CONTENT_TYPE)
        .is_some_and(|type_| type_ == "application/apply-patch+yaml")
}

/// Returns `body`, with an entry in `managedFields` if the request is a server-side apply. A real
/// API server lists the applied fields in that entry. This emulation leaves `fieldsV1` empty, which
/// [`Write::apply`](crate::Write::apply) reads as ownership of every field.
pub(crate) fn with_field_owner(request: &Parts, body: &Value) -> Value {
    let mut body = body.clone();
    if is_apply(request) {
        body["metadata"]["managedFields"] =
            json!([{"manager": FIELD_MANAGER, "operation": "Apply", "fieldsV1": {}}]);
    }
    body
}

/// `object` with the metadata that the API server adds on creation.
pub(crate) fn created(mut object: Value, namespace: &str, uid: &str, now: Timestamp) -> Value {
    let namespace = (!namespace.is_empty()).then_some(namespace);
    let metadata = json!({"namespace": namespace, "uid": uid, "creationTimestamp": Time(now), "generation": 1});
    json_patch::merge(&mut object, &json!({"metadata": metadata}));
    object
}

/// `old` after a patch request. A server-side apply is approximated by a merge patch.
pub(crate) fn patched(
    old: &Value,
    patch: &Value,
    request: &Parts,
) -> Result<Value, strategic::Error> {
    let mut new = old.clone();
    match request.headers.get(CONTENT_TYPE) {
        Some(type_) if type_ == "application/strategic-merge-patch+json" => {
            new = strategic::apply(old, patch, Schema::POD_WITH_STATUS)?;
        }
        _ => json_patch::merge(&mut new, patch),
    }
    Ok(updated(old, new))
}

/// `new` as the successor of `old`: it has the old `resourceVersion`, and a new generation if the spec differs.
pub(crate) fn updated(old: &Value, mut new: Value) -> Value {
    let is_new_generation =
        new["spec"] != old["spec"] || is_terminating(&new) != is_terminating(old);
    let generation = old["metadata"]["generation"]
        .as_i64()
        .map(|old| old + i64::from(is_new_generation));
    let metadata =
        json!({"generation": generation, "resourceVersion": old["metadata"]["resourceVersion"]});
    json_patch::merge(&mut new, &json!({"metadata": metadata}));
    new
}

/// `old` after a delete request.
pub(crate) fn terminating(old: &Value, now: Timestamp) -> Value {
    let mut new = old.clone();
    if !is_terminating(old) {
        new["metadata"]["deletionTimestamp"] = json!(Time(now));
    }
    updated(old, new)
}

fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Whether the API server removes `object`, because it is terminating and has no finalizer.
pub(crate) fn is_finalized(object: &Value) -> bool {
    is_terminating(object) && object["metadata"]["finalizers"][0].is_null()
}

pub(crate) fn response<B: From<Vec<u8>>>(answer: Result<Value, Status>) -> Response<B> {
    let (code, body) = match answer {
        Ok(object) => (StatusCode::OK, object),
        Err(status) => (
            StatusCode::from_u16(status.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            json!(status),
        ),
    };
    let mut response = Response::new(body.to_string().into_bytes().into());
    *response.status_mut() = code;
    response
}
