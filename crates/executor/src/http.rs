//! The routes. Bodies are read as JSON whatever their content type, as Go's handlers do.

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
    admission::{self, Admission},
    api::{self, ErrorReply, Task},
    error::{Refusal, excerpt},
    server::Shared,
    tasks::OnFailure,
};

/// The one route that needs no signature.
pub(crate) const HEALTH: &str = "/health";
/// How many refusals one reply spells out.
const MAX_CAUSES: usize = 5;

type Executor = State<Arc<Shared>>;
type Name = Result<Path<String>, PathRejection>;
type Reply = Result<Response, Failure>;

pub(crate) fn router(shared: Arc<Shared>, admission: Admission) -> Router {
    Router::new()
        .route(
            HEALTH,
            get(async || json(StatusCode::OK, &serde_json::json!({"status": "healthy"}))),
        )
        .route("/getTasks", get(list))
        .route("/setTasks", post(set))
        .route("/tasks", post(create))
        .route("/tasks/{name}", get(show).delete(delete))
        .fallback(async || Failure(StatusCode::NOT_FOUND, "no such route".into()))
        .method_not_allowed_fallback(async || {
            Failure(
                StatusCode::METHOD_NOT_ALLOWED,
                "the route does not take this method".into(),
            )
        })
        .layer(middleware::from_fn_with_state(
            Arc::new(admission),
            admission::admit,
        ))
        .with_state(shared)
}

async fn list(State(executor): Executor) -> Response {
    json(StatusCode::OK, &executor.with(|tasks| tasks.list()))
}

async fn set(State(executor): Executor, body: Bytes) -> Reply {
    // Go prints an empty list as null.
    let wanted: Option<Vec<Option<Task>>> = parse(&body)?;
    let wanted = wanted
        .into_iter()
        .flatten()
        .flatten()
        .filter(|task| !task.name.is_empty())
        .collect();
    executor.with(|tasks| match tasks.set(wanted).as_slice() {
        [] => Ok(json(StatusCode::OK, &tasks.list())),
        refusals => Err(refused(refusals)),
    })
}

async fn create(State(executor): Executor, body: Bytes) -> Reply {
    let task: Task = parse(&body)?;
    let name = task.name.clone();
    if name.is_empty() {
        return Err(Failure(
            StatusCode::BAD_REQUEST,
            "the task has no name".into(),
        ));
    }
    let created = executor.with(|tasks| tasks.create(task, OnFailure::Forget));
    Ok(json(
        StatusCode::CREATED,
        &created.map_err(|refusal| refused(&[(name, refusal)]))?,
    ))
}

async fn show(State(executor): Executor, name: Name) -> Reply {
    let Path(name) = name?;
    match executor.with(|tasks| tasks.get(&name)) {
        Some(task) => Ok(json(StatusCode::OK, &task)),
        None => Err(Failure(
            StatusCode::NOT_FOUND,
            format!("there is no task {:?}", excerpt(&name)),
        )),
    }
}

async fn delete(State(executor): Executor, name: Name) -> Reply {
    let Path(name) = name?;
    executor.with(|tasks| tasks.delete(&name));
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    let invalid = |error| {
        Failure(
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

/// OpenSandbox answers 500 whoever is at fault.
fn refused(refusals: &[(String, Refusal)]) -> Failure {
    let causes = refusals
        .iter()
        .take(MAX_CAUSES)
        .map(|(name, why)| format!("cannot start task {:?}: {why}", excerpt(name)));
    Failure(
        StatusCode::INTERNAL_SERVER_ERROR,
        causes.collect::<Vec<_>>().join("; "),
    )
}

pub(crate) struct Failure(pub(crate) StatusCode, pub(crate) String);

impl From<PathRejection> for Failure {
    fn from(rejection: PathRejection) -> Self {
        Self(rejection.status(), excerpt(&rejection.body_text()))
    }
}

impl IntoResponse for Failure {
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
