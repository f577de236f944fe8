//! Retries requests for a few seconds. The Job that runs this program is not retried, so a brief
//! outage would otherwise fail it.

use std::{fmt::Display, time::Duration};

const BACKOFF_MS: [u64; 4] = [100, 400, 1000, 2000];
/// The longest `Retry-After` that is honoured. A longer one fails the request, because the
/// containers that are being saved may be frozen during the wait.
const MAX_RETRY_AFTER: Duration = Duration::from_mins(1);

/// How to retry after an error.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Retry {
    Never,
    /// Retry only once. This is for timeouts, because each attempt takes long.
    Once,
    WithBackoff,
    /// Retry after the delay that the server asked for.
    After(Duration),
}

pub(crate) async fn retry<T, E: Display, F: Future<Output = Result<T, E>>>(
    classify: impl Fn(&E) -> Retry,
    mut attempt: impl FnMut() -> F,
) -> Result<T, E> {
    let mut has_retried_once = false;
    for delay in BACKOFF_MS {
        let error = match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let mut delay = Duration::from_millis(delay);
        match classify(&error) {
            Retry::WithBackoff => {}
            Retry::After(wait) if wait <= MAX_RETRY_AFTER => delay = delay.max(wait),
            Retry::Once if !has_retried_once => has_retried_once = true,
            Retry::Once | Retry::Never | Retry::After(_) => return Err(error),
        }
        tracing::warn!("Trying again after this: {error}");
        tokio::time::sleep(delay).await;
    }
    attempt().await
}
