//! Stands in for the background tasks that call executors, so that no test opens a socket. The
//! runtime still starts, updates and cancels those tasks, and passes on their outputs.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use drover_runtime::{Manager, Task, TaskContext};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::sandbox::executors::{
    access_check::AccessCheck,
    client::Access,
    report::{ExecutorId, ExecutorReport, ExecutorRequest},
    worker::ExecutorWorker,
};

#[derive(Default)]
pub(super) struct FakeExecutors {
    /// What each worker reports, by the UID of its pod.
    pub(super) reports: watch::Sender<HashMap<String, ExecutorReport>>,
    /// What every access check reports.
    pub(super) access: watch::Sender<Option<Access>>,
    workers: Running<ExecutorWorker>,
    access_checks: Running<AccessCheck>,
}

impl FakeExecutors {
    pub(super) fn install(self: &Arc<Self>, manager: &mut Manager) {
        let (for_workers, for_checks) = (self.clone(), self.clone());
        manager.mock_task(move |context| for_workers.clone().run_worker(context));
        manager.mock_task(move |context| for_checks.clone().run_access_check(context));
    }

    async fn run_worker(self: Arc<Self>, context: Arc<TaskContext<ExecutorWorker>>) {
        let uid = &context.id().pod_uid;
        let report = |reports: &HashMap<_, _>| Some(reports.get(uid).cloned().unwrap_or_default());
        self.workers.run(&context, &self.reports, report).await;
    }

    async fn run_access_check(self: Arc<Self>, context: Arc<TaskContext<AccessCheck>>) {
        self.access_checks
            .run(&context, &self.access, Clone::clone)
            .await;
    }

    /// The inputs of the running workers, in order of the UIDs of their pods.
    pub(super) fn requests(&self) -> Vec<(ExecutorId, ExecutorRequest)> {
        let mut requests = self.workers.inputs();
        requests.sort_by(|a, b| a.0.pod_uid.cmp(&b.0.pod_uid));
        requests
    }

    /// The inputs of the running access checks.
    pub(super) fn access_checks(&self) -> Vec<bool> {
        self.access_checks
            .inputs()
            .into_iter()
            .map(|(_, input)| input)
            .collect()
    }
}

/// The id and the last input of each task that was started. An entry is dropped with its task.
struct Running<T: Task>(Mutex<Vec<Weak<Entry<T>>>>);

type Entry<T> = (<T as Task>::Id, <T as Task>::Input);

impl<T: Task> Default for Running<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Task> Running<T> {
    /// Reports `output` after each change of `answers` or of the input, until the task is cancelled.
    async fn run<A>(
        &self,
        context: &TaskContext<T>,
        answers: &watch::Sender<A>,
        output: impl Fn(&A) -> Option<T::Output>,
    ) {
        let mut answers = answers.subscribe();
        loop {
            let entry = Arc::new((context.id().clone(), context.input()));
            self.0.lock().push(Arc::downgrade(&entry));
            if let Some(output) = output(&answers.borrow_and_update()) {
                context.report(output);
            }
            tokio::select! {
                () = context.input_changed() => {}
                _ = answers.changed() => {}
            }
        }
    }

    fn inputs(&self) -> Vec<Entry<T>> {
        let entries = self.0.lock();
        entries
            .iter()
            .filter_map(Weak::upgrade)
            .map(Arc::unwrap_or_clone)
            .collect()
    }
}
