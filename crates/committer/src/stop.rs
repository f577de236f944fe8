//! Turns a signal or a panic into an error, so that the clean-up after a step always runs.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};

use crate::{Error, error::Cause};

/// At most three steps get this, which keeps the sum well within a pod's grace period.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Stop(Shared<BoxFuture<'static, ()>>);

impl Stop {
    pub(crate) fn when(signal: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(signal.boxed().shared())
    }

    /// Runs a step that is dropped at the signal, and not begun after it.
    pub(crate) async fn abandons<T>(
        &self,
        step: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        until(self.0.clone(), step).await
    }

    /// Runs a step that gets a moment to finish, even after the signal.
    pub(crate) async fn hurries<T>(
        &self,
        step: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        until(self.0.clone().then(|()| tokio::time::sleep(GRACE)), step).await
    }
}

async fn until<T>(
    end: impl Future<Output = ()>,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::select! {
        biased;
        () = end => Err(Cause::Stopped.into()),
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
    async fn makes_an_error_of_a_panic() {
        let error = Stop::when(pending())
            .abandons::<()>(async { panic!("oops") })
            .await
            .unwrap_err();
        assert_eq!(
            (&*error.to_string(), error.is_stop()),
            ("internal error: oops", false)
        );
    }

    #[tokio::test]
    async fn runs_only_clean_up_after_the_signal() {
        let stop = Stop::when(ready(()));
        assert!(stop.abandons(ready(Ok(()))).await.unwrap_err().is_stop());
        assert!(stop.hurries(tokio::task::yield_now().map(Ok)).await.is_ok());
        assert!(stop.hurries::<()>(pending()).await.unwrap_err().is_stop());
    }
}
