//! Takes objects from the work queue, and reconciles each in a task of its own.

use std::{any::Any, panic::AssertUnwindSafe, sync::Arc};

use drover_core::conditions::Cause;
use futures::{FutureExt, future::BoxFuture};
use kube::Resource;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error_span};

use super::{ObjectState, ReconcileResult, Reconciler};
use crate::{
    Controller, Key,
    reasons::RECONCILE_PANICKED,
    workqueue::{FinishedReconcile, Priority},
};

/// A [`Reconciler`] for any kind.
pub(crate) trait AnyReconciler: Send + Sync {
    /// Takes the next object from the work queue, and returns its reconcile. That reconcile sends at most
    /// `write_limit` writes.
    fn next(self: Arc<Self>, write_limit: usize) -> Option<BoxFuture<'static, ()>>;

    /// Reconciles until `stop` is cancelled, and then waits for the running reconciles.
    fn run(self: Arc<Self>, stop: CancellationToken) -> BoxFuture<'static, ()>;
}

impl<C: Controller> AnyReconciler for Reconciler<C> {
    fn next(self: Arc<Self>, write_limit: usize) -> Option<BoxFuture<'static, ()>> {
        let key = self.config.queue.pop(|key| {
            let lock_name = self.config.lock_name.as_ref()?;
            Some(key.with_name(&lock_name(&*self.config.objects.get(key)?)))
        })?;
        let span = error_span!("reconcile", controller = self.config.name, object = %key);
        Some(self.process(key, write_limit).instrument(span).boxed())
    }

    fn run(self: Arc<Self>, stop: CancellationToken) -> BoxFuture<'static, ()> {
        async move {
            let mut running = JoinSet::new();
            while !stop.is_cancelled() {
                while running.try_join_next().is_some() {}
                running.extend(std::iter::from_fn(|| self.clone().next(usize::MAX)));
                stop.run_until_cancelled(self.config.queue.changed()).await;
            }
            while running.join_next().await.is_some() {}
        }
        .boxed()
    }
}

impl<C: Controller> Reconciler<C> {
    /// Reconciles one object, and gives it back to the work queue. A panic counts as a failure of the object.
    async fn process(self: Arc<Self>, key: Key, write_limit: usize) {
        let timer = self.config.metrics.reconcile_time.start_timer();
        let mut state = self.states.lock().remove(&key).unwrap_or_default();
        let result = AssertUnwindSafe(self.reconcile(&key, &mut state, write_limit))
            .catch_unwind()
            .await;
        let outcome = result.unwrap_or_else(|panic| self.report_panic(&key, &*panic, &mut state));
        drop(timer);
        let Some(outcome) = outcome else {
            self.cancel_tasks(&key);
            return self.config.queue.done(&key, None);
        };
        self.count(&outcome);
        // The state's UID also says for which object the background tasks were started.
        if !state.is_empty()
            || self
                .config
                .tasks
                .iter()
                .any(|(_, tasks)| tasks.has_any(&key))
        {
            self.states.lock().insert(key.clone(), state);
        }
        if outcome.is_unfinished {
            self.config.queue.add(key.clone(), Priority::Low);
        }
        let finished = FinishedReconcile {
            requeue_at: outcome.requeue_at,
            is_failing: outcome.is_failing,
            noop_cpu: (self.env.is_rate_limited && !outcome.has_written).then_some(outcome.cpu),
        };
        self.config.queue.done(&key, Some(finished));
    }

    fn count(&self, outcome: &ReconcileResult) {
        let metrics = &self.config.metrics;
        match outcome {
            ReconcileResult {
                has_failed: true, ..
            } => metrics.count_failure(),
            ReconcileResult {
                is_unfinished: true,
                ..
            } => metrics.requeued.inc(),
            ReconcileResult {
                requeue_at: Some(_),
                ..
            } => metrics.requeued_after.inc(),
            _ => metrics.succeeded.inc(),
        }
    }

    fn report_panic(
        &self,
        key: &Key,
        panic: &(dyn Any + Send),
        state: &mut ObjectState,
    ) -> Option<ReconcileResult> {
        self.config.metrics.panics.inc();
        let owned = || panic.downcast_ref::<String>().map(String::as_str);
        let text = panic
            .downcast_ref::<&str>()
            .copied()
            .or_else(owned)
            .unwrap_or("no message");
        let cause = Cause::new(
            RECONCILE_PANICKED,
            format!("the controller met a bug, and will retry: {text}"),
        );
        self.warn(
            &self.current(key)?.object_ref(&()),
            &mut state.events,
            vec![cause],
        );
        Some(self.abort(state))
    }
}
