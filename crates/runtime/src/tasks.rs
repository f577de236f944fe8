//! Background tasks, for I/O that is not a [`Write`](crate::Write): an exec, an HTTP call to a pod, or a
//! read of an object that no cache holds.
//!
//! A [`Plan`](crate::Plan) declares the tasks that its object needs, and the runtime starts, updates and
//! cancels tasks to match. A task reports an output, which enqueues the object. `observe` reads the outputs
//! like a cache.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    hash::Hash,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinSet};
use tracing::{Instrument, error};

use crate::{Key, Queue};

/// The delay before a task that has panicked runs again.
const RESTART_DELAY: Duration = Duration::from_secs(10);

/// One type of background work.
pub trait Task: Sized + Send + Sync + 'static {
    /// Identifies a task among those of one object. At most one task runs for each id.
    type Id: Clone + Eq + Hash + Send + Sync;
    /// What the task is asked to do. A task that has finished runs again when its input changes.
    type Input: Clone + PartialEq + Send + Sync;
    /// What the task reports.
    type Output: Clone + PartialEq + Send + Sync;

    /// If `false`, a task that is no longer declared runs to its end, and is visible until then.
    const IS_CANCELLABLE: bool = true;

    /// Does the work. It may return after one result, or loop until it is cancelled.
    fn run(&self, context: &TaskContext<Self>) -> impl Future<Output = ()> + Send;
}

/// The tasks of one type that a plan declares.
pub(crate) type Inputs<T> = Vec<(<T as Task>::Id, <T as Task>::Input)>;

/// [`Task::run`], or a test's replacement for it.
pub(crate) type RunFn<T> = Arc<dyn Fn(Arc<TaskContext<T>>) -> BoxFuture<'static, ()> + Send + Sync>;

/// The [`RunFn`] of each type of task that a test has replaced.
pub(crate) type TaskMocks = HashMap<TypeId, Arc<dyn Any + Send + Sync>>;

/// The state of one task, as `observe` sees it.
pub struct TaskStatus<T: Task> {
    /// The input that was declared last.
    pub input: T::Input,
    /// The output that was reported last, possibly for an earlier input.
    pub output: Option<T::Output>,
    /// Whether the task had read `input` when it reported `output`.
    pub output_matches_input: bool,
    /// Whether [`Task::run`] has yet to return.
    pub is_running: bool,
}

/// The link between a running task and its object.
pub struct TaskContext<T: Task> {
    object: Key,
    id: T::Id,
    queue: Queue,
    state: Mutex<State<T>>,
    input_changed: Notify,
}

struct State<T: Task> {
    status: TaskStatus<T>,
    has_read_input: bool,
}

impl<T: Task> TaskContext<T> {
    /// The object that has declared the task.
    pub fn object(&self) -> &Key {
        &self.object
    }

    /// The task's id.
    pub fn id(&self) -> &T::Id {
        &self.id
    }

    /// The input that was declared last.
    pub fn input(&self) -> T::Input {
        let mut state = self.state.lock();
        state.has_read_input = true;
        state.status.input.clone()
    }

    /// Returns once there is an input that the task has not read.
    pub async fn input_changed(&self) {
        while self.state.lock().has_read_input {
            self.input_changed.notified().await;
        }
    }

    /// Publishes `output`, and enqueues the object if that changes the task's status.
    pub fn report(&self, output: T::Output) {
        let State {
            status,
            has_read_input,
        } = &mut *self.state.lock();
        if status.output.as_ref() != Some(&output) || status.output_matches_input != *has_read_input
        {
            status.output = Some(output);
            status.output_matches_input = *has_read_input;
            self.queue.enqueue(self.object.clone());
        }
    }

    async fn run(self: Arc<Self>, task: RunFn<T>) {
        loop {
            self.state.lock().has_read_input = true;
            if AssertUnwindSafe(task(self.clone()))
                .catch_unwind()
                .await
                .is_err()
            {
                error!("a background task panicked");
                // A task that cannot be cancelled is not run again, because nothing could end its retries.
                if T::IS_CANCELLABLE {
                    tokio::time::sleep(RESTART_DELAY).await;
                    continue;
                }
            }
            let mut state = self.state.lock();
            if state.has_read_input {
                state.status.is_running = false;
                return self.queue.enqueue(self.object.clone());
            }
        }
    }
}

/// The tasks of type `T`, for all objects of one controller.
pub struct Tasks<T: Task> {
    task: RunFn<T>,
    queue: Queue,
    entries: Mutex<HashMap<Key, Entries<T>>>,
}

type Entries<T> = HashMap<<T as Task>::Id, Entry<T>>;

struct Entry<T: Task> {
    context: Arc<TaskContext<T>>,
    /// Dropping the set cancels the task.
    _running: JoinSet<()>,
}

impl<T: Task> Tasks<T> {
    pub(crate) fn new(task: T, mocks: &TaskMocks, queue: Queue) -> Self {
        let task = Arc::new(task);
        let run: RunFn<T> = Arc::new(move |context| {
            let task = task.clone();
            async move { task.run(&context).await }.boxed()
        });
        let mock = mocks
            .get(&TypeId::of::<T>())
            .and_then(|mock| mock.downcast_ref());
        Self {
            task: mock.cloned().unwrap_or(run),
            queue,
            entries: Mutex::default(),
        }
    }

    /// The status of each task of `object`.
    pub fn of(&self, object: &Key) -> HashMap<T::Id, TaskStatus<T>> {
        let status = |entry: &Entry<T>| {
            let status = &entry.context.state.lock().status;
            TaskStatus {
                input: status.input.clone(),
                output: status.output.clone(),
                ..*status
            }
        };
        let entries = self.entries.lock();
        let entries = entries.get(object).into_iter().flatten();
        entries
            .map(|(id, entry)| (id.clone(), status(entry)))
            .collect()
    }

    fn start(&self, object: &Key, id: T::Id, input: T::Input) -> Entry<T> {
        let status = TaskStatus {
            input,
            output: None,
            output_matches_input: false,
            is_running: true,
        };
        self.spawn(Arc::new(TaskContext {
            object: object.clone(),
            id,
            queue: self.queue.clone(),
            state: Mutex::new(State {
                status,
                has_read_input: false,
            }),
            input_changed: Notify::new(),
        }))
    }

    fn update(&self, entry: Entry<T>, input: T::Input) -> Entry<T> {
        let was_running = {
            let State {
                status,
                has_read_input,
            } = &mut *entry.context.state.lock();
            if status.input == input {
                None
            } else {
                (status.input, status.output_matches_input, *has_read_input) =
                    (input, false, false);
                Some(std::mem::replace(&mut status.is_running, true))
            }
        };
        match was_running {
            Some(false) => return self.spawn(entry.context),
            Some(true) => entry.context.input_changed.notify_one(),
            None => {}
        }
        entry
    }

    fn spawn(&self, context: Arc<TaskContext<T>>) -> Entry<T> {
        let run = context.clone().run(self.task.clone()).in_current_span();
        Entry {
            context,
            _running: JoinSet::from_iter([run]),
        }
    }
}

/// [`Tasks`] of any type.
pub(crate) trait AnyTasks: Send + Sync {
    /// Makes the tasks of `object` match `declared`, which holds [`Inputs`].
    fn sync(&self, object: &Key, declared: Option<Box<dyn Any + Send + Sync>>);

    fn has_any(&self, object: &Key) -> bool;
}

impl<T: Task> AnyTasks for Tasks<T> {
    fn has_any(&self, object: &Key) -> bool {
        self.entries.lock().contains_key(object)
    }

    fn sync(&self, object: &Key, declared: Option<Box<dyn Any + Send + Sync>>) {
        let declared = declared.and_then(|inputs| inputs.downcast::<Inputs<T>>().ok());
        let mut all = self.entries.lock();
        let mut old = all.remove(object).unwrap_or_default();
        let mut new = Entries::new();
        for (id, input) in *declared.unwrap_or_default() {
            let entry = match old.remove(&id).or_else(|| new.remove(&id)) {
                Some(entry) => self.update(entry, input),
                None => self.start(object, id.clone(), input),
            };
            new.insert(id, entry);
        }
        if !T::IS_CANCELLABLE {
            new.extend(old.extract_if(|_, entry| entry.context.state.lock().status.is_running));
        }
        if !new.is_empty() {
            all.insert(object.clone(), new);
        }
    }
}
