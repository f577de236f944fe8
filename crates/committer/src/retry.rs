//! Brief retries, since nobody runs a failed job again.

use std::{fmt::Display, time::Duration};

const PAUSES_MS: [u64; 4] = [100, 400, 1000, 2000];

/// Whether another attempt may fare better.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Retry {
    Never,
    /// For a timeout, of which each is long.
    Once,
    Briefly,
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
        match judge(&error) {
            Retry::Briefly => {}
            Retry::Once if !has_timed_out => has_timed_out = true,
            Retry::Once | Retry::Never => return Err(error),
        }
        tracing::warn!("Trying again after this: {error}");
        tokio::time::sleep(Duration::from_millis(pause)).await;
    }
    attempt().await
}
