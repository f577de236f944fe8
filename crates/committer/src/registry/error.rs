//! The errors of requests to a registry.

use std::time::Duration;

use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use reqwest::{
    Response, StatusCode,
    header::{HeaderMap, RETRY_AFTER},
};
use serde_json::Value;

use crate::{error::root_cause, retry::Retry};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}")]
    Connection(String),
    #[error(
        "the registry does not speak TLS, and plain HTTP needs SNAPSHOT_REGISTRY_INSECURE=true"
    )]
    NotTls,
    #[error("{0}")]
    Certificate(String),
    #[error("the registry does not answer")]
    Timeout,
    #[error("the registry refused the credentials")]
    CredentialsRejected,
    #[error(
        "the registry wants credentials, and there are none for it in the push Secret or the Docker login"
    )]
    CredentialsRequired,
    #[error("the registry answered {0}{1}")]
    Status(StatusCode, String),
    #[error("{0}, and asks for a wait of {seconds} s", seconds = .1.as_secs())]
    Throttled(Box<Self>, Duration),
    #[error(
        "anyone can pull from the repository {0} without credentials, so the sandbox's files would be public; make \
        the repository private, or allow this with --snapshot-registry-allow-public (snapshots.allowPublic in the chart)"
    )]
    Public(String),
    #[error("the registry {0}")]
    Protocol(&'static str),
}

impl Error {
    /// Returns how to retry after this error.
    pub(super) fn retry(&self) -> Retry {
        match self {
            Self::Connection(_) => Retry::WithBackoff,
            Self::Status(status, _) if matches!(status.as_u16(), 408 | 429 | 500 | 502..=504) => {
                Retry::WithBackoff
            }
            Self::Throttled(_, delay) => Retry::After(*delay),
            Self::Timeout => Retry::Once,
            _ => Retry::Never,
        }
    }

    /// Converts an error response. Only a message in the registry's error format is quoted, and
    /// not, for example, a proxy's error page.
    pub(super) async fn from_response(response: Response) -> Self {
        let (status, headers) = (response.status(), response.headers().clone());
        let message = read_json(response).await.ok().and_then(|body| {
            let first = &body["errors"][0];
            Some(format!(
                ": {}",
                first["message"].as_str().or(first["code"].as_str())?
            ))
        });
        Self::Status(status, message.unwrap_or_default()).with_retry_after(&headers)
    }

    /// Adds the response's `Retry-After` to a transient error.
    pub(super) fn with_retry_after(self, headers: &HeaderMap) -> Self {
        let delay = headers
            .get(RETRY_AFTER)
            .and_then(|value| parse_retry_after(value.to_str().ok()?));
        match delay {
            Some(delay) if self.retry() == Retry::WithBackoff => {
                Self::Throttled(Box::new(self), delay)
            }
            _ => self,
        }
    }
}

/// Parses the value of `Retry-After`, which is a number of seconds or a date.
fn parse_retry_after(text: &str) -> Option<Duration> {
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = DateTimeParser::new().parse_timestamp(text).ok()?;
    let remaining = date.duration_since(Timestamp::now());
    // A date in the past means no delay.
    Some(remaining.try_into().unwrap_or_default())
}

/// Reads a response's body. Returns null if the body is not JSON, or is too long to be a token or
/// an error.
pub(super) async fn read_json(mut response: Response) -> Result<Value, Error> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await?
        && body.len() < 1 << 20
    {
        body.extend_from_slice(&chunk);
    }
    Ok(serde_json::from_slice(&body).unwrap_or_default())
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        match tls_error(&error) {
            Some(rustls::Error::InvalidMessage(_)) if error.is_connect() => Self::NotTls,
            Some(invalid @ rustls::Error::InvalidCertificate(_)) => {
                Self::Certificate(invalid.to_string())
            }
            _ if error.is_timeout() => Self::Timeout,
            _ if error.is_builder() || error.is_redirect() => {
                Self::Protocol("leads to an address that is not HTTPS, or not usable")
            }
            _ => Self::Connection(root_cause(&error)),
        }
    }
}

fn tls_error<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    // The `source` method of an I/O error skips the error that it wraps.
    match error
        .downcast_ref::<std::io::Error>()
        .and_then(std::io::Error::get_ref)
    {
        Some(wrapped) => tls_error(wrapped),
        None => error.downcast_ref().or_else(|| tls_error(error.source()?)),
    }
}
