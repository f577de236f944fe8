use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::Semaphore;

use super::*;
use crate::{Key, Task, TaskContext, Tasks};

/// Reports its input, once the test has given it a permit.
struct Echo<const IS_CANCELLABLE: bool>(Arc<Gate>);

struct Gate {
    permits: Semaphore,
    runs: AtomicUsize,
}

impl<const IS_CANCELLABLE: bool> Task for Echo<IS_CANCELLABLE> {
    type Id = ();
    type Input = usize;
    type Output = usize;
    const IS_CANCELLABLE: bool = IS_CANCELLABLE;

    async fn run(&self, context: &TaskContext<Self>) {
        let input = context.input();
        self.0.permits.acquire().await.unwrap().forget();
        self.0.runs.fetch_add(1, Ordering::Relaxed);
        context.report(input);
    }
}

/// Declares a task whose input is `replicas`, unless that is 0, and copies the task's status to the widget's.
struct Echoes<T: Task>(Arc<Tasks<T>>);

impl<T: Task<Id = (), Input = usize, Output = usize>> Controller for Echoes<T> {
    type Object = Widget;
    type Observed = (usize, Value);
    type Decision<'a> = ();

    fn observe(&self, widget: Arc<Widget>) -> Self::Observed {
        let status = self.0.of(&Key::of(&*widget)).remove(&());
        (
            widget.spec.replicas,
            json!(status.map(|it| (it.output, it.output_matches_input, it.is_running))),
        )
    }

    fn decide(_: &Self::Observed, _: &[Failure], _: Timestamp) {}

    fn plan((replicas, _): &Self::Observed, (): &()) -> Plan {
        Plan::default().run_tasks::<T>((*replicas > 0).then_some(((), *replicas)))
    }

    fn status((replicas, task): &Self::Observed, (): &()) -> StatusUpdate<Widget> {
        StatusUpdate::immediate(json!({"replicas": replicas, "task": [task]}))
    }
}

struct Fixture(Cluster, Arc<Gate>);

impl Fixture {
    fn new<const IS_CANCELLABLE: bool>() -> Self {
        let gate = Arc::new(Gate {
            permits: Semaphore::new(0),
            runs: 0.into(),
        });
        let mut cluster = Cluster::new(|manager| {
            let widgets = manager.watch(Watch::all());
            let mut builder = manager.controller("widget", &widgets);
            let tasks = builder.tasks(Echo::<IS_CANCELLABLE>(gate.clone()));
            builder.build(manager, Echoes(tasks));
        });
        cluster
            .create("Widget", "w", json!({"spec": {"replicas": 1}}))
            .settle();
        Self(cluster, gate)
    }

    fn declare(&mut self, input: usize) -> Value {
        self.0
            .patch("Widget", "w", json!({"spec": {"replicas": input}}));
        self.task()
    }

    fn permit(&mut self) -> Value {
        self.1.permits.add_permits(1);
        self.task()
    }

    fn task(&mut self) -> Value {
        self.0.settle().get("Widget", "w")["status"]["task"][0].take()
    }
}

#[test]
fn a_task_runs_once_for_each_input_and_its_end_enqueues_the_object() {
    let mut fixture = Fixture::new::<true>();
    assert_eq!(fixture.task(), json!([null, false, true]));
    assert_eq!(fixture.permit(), json!([1, true, false]));
    assert_eq!(fixture.declare(2), json!([1, false, true]));
    assert_eq!(fixture.permit(), json!([2, true, false]));
    fixture.permit();
    assert_eq!(fixture.1.runs.load(Ordering::Relaxed), 2);
}

#[test]
fn an_output_for_an_earlier_input_is_not_current() {
    let mut fixture = Fixture::new::<true>();
    fixture.declare(2);
    assert_eq!(fixture.permit(), json!([1, false, true]));
    assert_eq!(fixture.permit(), json!([2, true, false]));
}

#[test]
fn a_task_is_cancelled_when_it_is_not_declared_or_its_object_is_gone() {
    let [mut undeclared, mut deleted] = [(); 2].map(|()| Fixture::new::<true>());
    assert_eq!(undeclared.declare(0), Value::Null);
    deleted.0.delete("Widget", "w").settle();
    for Fixture(mut cluster, gate) in [undeclared, deleted] {
        gate.permits.add_permits(1);
        cluster.settle();
        assert_eq!(gate.runs.load(Ordering::Relaxed), 0);
    }
}

#[test]
fn a_task_that_is_not_cancellable_is_visible_until_it_ends() {
    let mut fixture = Fixture::new::<false>();
    assert_eq!(fixture.declare(0), json!([null, false, true]));
    assert_eq!(fixture.permit(), Value::Null);
    assert_eq!(fixture.1.runs.load(Ordering::Relaxed), 1);
}
