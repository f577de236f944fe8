//! Brief retries, since nobody runs a failed job again.

use std::{fmt::Display, time::Duration};

const PAUSES_MS: [u64; 4] = [100, 400, 1000, 2000];
/// A server that asks for a longer wait is given up on, since the sandbox may be frozen meanwhile.
const LONGEST_WAIT: Duration = Duration::from_mins(1);

/// Whether another attempt may fare better.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Retry {
    Never,
    /// For a timeout, of which each is long.
    Once,
    Briefly,
    /// The server has asked for this wait.
    After(Duration),
}

pub(crate) async fn retry<T, E: Display, F: Future<Output = Result<T, E>>>(
    judge: impl Fn(&E) -> Retry,
    mut attempt: impl FnMut() -> F,
) -> Result<T, E> {
    let mut has_timed_out = false;
    for pause in PAUSES_MS {
        let error = match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let mut pause = Duration::from_millis(pause);
        match judge(&error) {
            Retry::Briefly => {}
            Retry::After(wait) if wait <= LONGEST_WAIT => pause = pause.max(wait),
            Retry::Once if !has_timed_out => has_timed_out = true,
            Retry::Once | Retry::Never | Retry::After(_) => return Err(error),
        }
        tracing::warn!("Trying again after this: {error}");
        tokio::time::sleep(pause).await;
    }
    attempt().await
}
