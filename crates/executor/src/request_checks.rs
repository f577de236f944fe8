//! Middleware that verifies a request's signature and limits its body before the request reaches
//! its handler.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, HttpBody},
    extract::{Request, State},
    http::{
        HeaderValue, StatusCode,
        header::{AUTHORIZATION, WWW_AUTHENTICATE},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use http_body_util::BodyExt;
use tokio::{sync::Semaphore, time::timeout};

use crate::{
    http::{HEALTH_PATH, HttpError},
    signature::{AuthError, Verifier},
};

const MAX_BODY: usize = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// The size of the largest body that is read without a permit from the semaphore. At most
/// [`LARGE_BODIES_AT_ONCE`] larger bodies are in memory at once.
const SMALL_BODY: u64 = 16 * 1024;
const LARGE_BODIES_AT_ONCE: usize = 2;

pub(crate) struct RequestChecks {
    /// This is `None` if the executor has no key and serves unsigned requests.
    verifier: Option<Verifier>,
    large_bodies: Semaphore,
}

impl RequestChecks {
    pub(crate) fn new(verifier: Option<Verifier>) -> Self {
        Self {
            verifier,
            large_bodies: Semaphore::new(LARGE_BODIES_AT_ONCE),
        }
    }

    fn unauthorized(&self, error: &AuthError) -> Response {
        let mut reply = HttpError(StatusCode::UNAUTHORIZED, error.to_string()).into_response();
        if let Some(verifier) = &self.verifier
            && let Ok(challenge) = HeaderValue::try_from(verifier.challenge().to_string())
        {
            reply.headers_mut().insert(WWW_AUTHENTICATE, challenge);
        }
        reply
    }
}

/// Passes the request to its handler with the whole body in memory, or rejects it.
pub(crate) async fn check_request(
    State(checks): State<Arc<RequestChecks>>,
    request: Request,
    next: Next,
) -> Response {
    let (head, mut body) = request.into_parts();
    if head.uri.path() == HEALTH_PATH {
        return next.run(Request::from_parts(head, Body::empty())).await;
    }
    let path = head.uri.path_and_query().map_or("", |path| path.as_str());
    let header = head
        .headers
        .get(AUTHORIZATION)
        .and_then(|header| header.to_str().ok());
    let checked = checks
        .verifier
        .as_ref()
        .map(|verifier| verifier.check(head.method.as_str(), path, header));
    let signed_body = match checked.transpose() {
        Ok(signed_body) => signed_body,
        Err(error) => {
            discard(body).await;
            return checks.unauthorized(&error);
        }
    };

    let is_small = body
        .size_hint()
        .upper()
        .is_some_and(|size| size <= SMALL_BODY);
    let receive = async {
        let permit = if is_small {
            None
        } else {
            checks.large_bodies.acquire().await.ok()
        };
        Ok((read(&mut body).await?, permit))
    };
    let timed_out = || {
        HttpError(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive in {BODY_TIMEOUT:?}"),
        )
    };
    let (bytes, _permit) = match timeout(BODY_TIMEOUT, receive).await {
        Ok(Ok(received)) => received,
        Ok(Err::<_, HttpError>(failure)) => {
            discard(body).await;
            return failure.into_response();
        }
        Err(_) => return timed_out().into_response(),
    };
    match signed_body.map(|signed| signed.check(&bytes)) {
        Some(Err(error)) => checks.unauthorized(&error),
        _ => next.run(Request::from_parts(head, bytes.into())).await,
    }
}

async fn read(body: &mut Body) -> Result<Vec<u8>, HttpError> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame
            .map_err(|_| HttpError(StatusCode::BAD_REQUEST, "the body is incomplete".into()))?;
        let Some(data) = frame.data_ref() else {
            continue;
        };
        if bytes.len() + data.len() > MAX_BODY {
            return Err(HttpError(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over {MAX_BODY} bytes"),
            ));
        }
        bytes.extend_from_slice(data);
    }
    Ok(bytes)
}

/// Reads and drops the body of a rejected request. Closing a connection with unread data would
/// reset it, and the client could miss the response.
async fn discard(mut body: Body) {
    let drain = async {
        let mut size = 0;
        while size <= MAX_BODY
            && let Some(Ok(frame)) = body.frame().await
        {
            size += frame.data_ref().map_or(0, |data| data.len());
        }
    };
    let _ = timeout(BODY_TIMEOUT, drain).await;
}
