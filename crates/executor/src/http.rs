//! The HTTP routes through which the sandbox controller starts, lists and deletes tasks (commands).
//!
//! The routes behave like those of OpenSandbox's executor, the Go program that this one replaces.
//! For example, a body is parsed as JSON whatever its content type.

use std::sync::Arc;

use axum::{
    Router,
    body::Bytes,
    extract::{Path, State, rejection::PathRejection},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    api::{self, ErrorReply, Task},
    error::{CreateError, excerpt},
    request_checks::{self, RequestChecks},
    server::SharedTasks,
    tasks::OnStartError,
};

/// The only route that needs no signature.
pub(crate) const HEALTH_PATH: &str = "/health";
/// The maximum number of task errors that one response lists.
const MAX_LISTED_ERRORS: usize = 5;

type Executor = State<Arc<SharedTasks>>;
type Name = Result<Path<String>, PathRejection>;
type Reply = Result<Response, HttpError>;

pub(crate) fn router(shared: Arc<SharedTasks>, checks: RequestChecks) -> Router {
    Router::new()
        .route(
            HEALTH_PATH,
            get(async || json(StatusCode::OK, &serde_json::json!({"status": "healthy"}))),
        )
        .route("/getTasks", get(list))
        .route("/setTasks", post(set))
        .route("/tasks", post(create))
        .route("/tasks/{name}", get(show).delete(delete))
        .fallback(async || HttpError(StatusCode::NOT_FOUND, "no such route".into()))
        .method_not_allowed_fallback(async || {
            HttpError(
                StatusCode::METHOD_NOT_ALLOWED,
                "the route does not take this method".into(),
            )
        })
        .layer(middleware::from_fn_with_state(
            Arc::new(checks),
            request_checks::check_request,
        ))
        .with_state(shared)
}

async fn list(State(executor): Executor) -> Response {
    json(StatusCode::OK, &executor.with_tasks(|tasks| tasks.list()))
}

/// Replaces the set of tasks with the one in the body.
async fn set(State(executor): Executor, body: Bytes) -> Reply {
    // Go serializes an empty list as null.
    let desired: Option<Vec<Option<Task>>> = parse(&body)?;
    let desired = desired
        .into_iter()
        .flatten()
        .flatten()
        .filter(|task| !task.name.is_empty())
        .collect();
    executor.with_tasks(|tasks| match tasks.set(desired).as_slice() {
        [] => Ok(json(StatusCode::OK, &tasks.list())),
        errors => Err(creation_error(errors)),
    })
}

async fn create(State(executor): Executor, body: Bytes) -> Reply {
    let task: Task = parse(&body)?;
    let name = task.name.clone();
    if name.is_empty() {
        return Err(HttpError(
            StatusCode::BAD_REQUEST,
            "the task has no name".into(),
        ));
    }
    let created = executor.with_tasks(|tasks| tasks.create(task, OnStartError::Discard));
    Ok(json(
        StatusCode::CREATED,
        &created.map_err(|error| creation_error(&[(name, error)]))?,
    ))
}

async fn show(State(executor): Executor, name: Name) -> Reply {
    let Path(name) = name?;
    match executor.with_tasks(|tasks| tasks.get(&name)) {
        Some(task) => Ok(json(StatusCode::OK, &task)),
        None => Err(HttpError(
            StatusCode::NOT_FOUND,
            format!("there is no task {:?}", excerpt(&name)),
        )),
    }
}

async fn delete(State(executor): Executor, name: Name) -> Reply {
    let Path(name) = name?;
    executor.with_tasks(|tasks| tasks.delete(&name));
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, HttpError> {
    let invalid = |error| {
        HttpError(
            StatusCode::BAD_REQUEST,
            excerpt(&format!("invalid JSON: {error}")),
        )
    };
    api::parse(body).map_err(invalid)
}

fn json(status: StatusCode, body: &impl Serialize) -> Response {
    match serde_json::to_vec(body) {
        Ok(body) => (status, [(CONTENT_TYPE, "application/json")], body).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

/// Reports tasks that were not created. The status is always 500, because OpenSandbox returns 500
/// for client errors too.
fn creation_error(errors: &[(String, CreateError)]) -> HttpError {
    let causes = errors
        .iter()
        .take(MAX_LISTED_ERRORS)
        .map(|(name, error)| format!("cannot start task {:?}: {error}", excerpt(name)));
    HttpError(
        StatusCode::INTERNAL_SERVER_ERROR,
        causes.collect::<Vec<_>>().join("; "),
    )
}

/// An error response, as its status code and its message.
pub(crate) struct HttpError(pub(crate) StatusCode, pub(crate) String);

impl From<PathRejection> for HttpError {
    fn from(rejection: PathRejection) -> Self {
        Self(rejection.status(), excerpt(&rejection.body_text()))
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let Self(status, message) = self;
        json(
            status,
            &ErrorReply {
                code: status.canonical_reason().unwrap_or_default().into(),
                message,
            },
        )
    }
}
