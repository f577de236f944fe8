//! Converts a signal or a panic to an error, so that the cleanup after a step always runs. Without
//! the cleanup, the containers that are being saved would stay frozen.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};

use crate::{Error, error::Cause};

/// The time that a step may still take after the signal. At most three steps get this time, so the
/// total stays well within a pod's termination grace period.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// A future that completes when the process gets SIGTERM or SIGINT.
pub(crate) struct Cancellation(Shared<BoxFuture<'static, ()>>);

impl Cancellation {
    pub(crate) fn on(signal: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(signal.boxed().shared())
    }

    /// Runs a step that is cancelled at the signal, and is not started after it.
    pub(crate) async fn run_or_cancel<T>(
        &self,
        step: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        run_until(self.0.clone(), step).await
    }

    /// Runs a step that may continue for [`GRACE_PERIOD`] after the signal.
    pub(crate) async fn run_with_grace<T>(
        &self,
        step: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        run_until(
            self.0.clone().then(|()| tokio::time::sleep(GRACE_PERIOD)),
            step,
        )
        .await
    }
}

async fn run_until<T>(
    end: impl Future<Output = ()>,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::select! {
        biased;
        () = end => Err(Cause::Cancelled.into()),
        result = AssertUnwindSafe(step).catch_unwind() => result.unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(Cause::Panic(text.unwrap_or("a panic").to_owned()).into())
        }),
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[tokio::test]
    async fn a_panic_becomes_an_error() {
        let error = Cancellation::on(pending())
            .run_or_cancel::<()>(async { panic!("oops") })
            .await
            .unwrap_err();
        assert_eq!(
            (&*error.to_string(), error.is_cancelled()),
            ("internal error: oops", false)
        );
    }

    #[tokio::test]
    async fn after_the_signal_only_steps_with_a_grace_period_run() {
        let cancellation = Cancellation::on(ready(()));
        assert!(
            cancellation
                .run_or_cancel(ready(Ok(())))
                .await
                .unwrap_err()
                .is_cancelled()
        );
        assert!(
            cancellation
                .run_with_grace(tokio::task::yield_now().map(Ok))
                .await
                .is_ok()
        );
        assert!(
            cancellation
                .run_with_grace::<()>(pending())
                .await
                .unwrap_err()
                .is_cancelled()
        );
    }
}
