use super::*;
use crate::{metrics::Metrics, testing::START};

const FAILING: FinishedReconcile = FinishedReconcile {
    requeue_at: None,
    is_failing: true,
    noop_cpu: None,
};

fn queue(workers: usize) -> Queue {
    Queue::new(
        workers,
        Clock::manual(START),
        Metrics::new().unwrap().controller("test"),
    )
}

fn keys(namespace: &str, count: usize) -> Vec<Key> {
    (0..count)
        .map(|n| Key::new(namespace, &n.to_string()))
        .collect()
}

fn add_all(queue: &Queue, keys: &[Key], priority: Priority) {
    keys.iter().for_each(|key| queue.add(key.clone(), priority));
}

/// Starts every reconcile that may start.
fn start_all(queue: &Queue) -> Vec<Key> {
    std::iter::from_fn(|| queue.pop(|_| None)).collect()
}

/// Reconciles one object at a time, until none is due.
fn reconcile_all(queue: &Queue, finished: FinishedReconcile) -> Vec<Key> {
    std::iter::from_fn(|| {
        queue
            .pop(|_| None)
            .inspect(|key| queue.done(key, Some(finished)))
    })
    .collect()
}

#[test]
fn requests_are_merged_and_an_object_never_runs_twice_at_once() {
    let (queue, keys) = (queue(16), keys("a", 1));
    add_all(&queue, &keys, Priority::Low);
    add_all(&queue, &keys, Priority::High);
    assert_eq!(start_all(&queue), keys);
    add_all(&queue, &keys, Priority::High);
    assert_eq!(start_all(&queue), []);
    queue.done(&keys[0], Some(FinishedReconcile::default()));
    assert_eq!(reconcile_all(&queue, FinishedReconcile::default()), keys);
}

#[test]
fn high_priority_goes_first_but_does_not_starve_low_priority() {
    let (queue, keys) = (queue(1), keys("a", 40));
    let (low, high) = keys.split_at(20);
    add_all(&queue, low, Priority::Low);
    add_all(&queue, high, Priority::High);
    let order = reconcile_all(&queue, FinishedReconcile::default());
    let early_low = order[..20].iter().filter(|key| low.contains(key)).count();
    assert!((1..10).contains(&early_low), "{early_low}");
    assert!(order.iter().filter(|key| low.contains(key)).eq(low));
}

#[test]
fn a_namespace_does_not_wait_for_the_backlog_of_another() {
    let queue = queue(1);
    add_all(&queue, &keys("a", 100), Priority::High);
    add_all(&queue, &keys("b", 1), Priority::Low);
    assert!(reconcile_all(&queue, FinishedReconcile::default())[..2].contains(&Key::new("b", "0")));
}

#[test]
fn no_namespace_holds_all_workers() {
    for workers in [2, 3, 16, 100] {
        let queue = queue(workers);
        add_all(&queue, &keys("a", 200), Priority::High);
        assert!((workers / 2..workers).contains(&start_all(&queue).len()));
        add_all(&queue, &keys("b", 1), Priority::Low);
        assert_eq!(start_all(&queue), keys("b", 1));
    }
}

#[test]
fn failing_objects_of_any_number_of_namespaces_leave_workers_free() {
    let queue = queue(16);
    let failing: Vec<_> = (0..50).flat_map(|n| keys(&n.to_string(), 4)).collect();
    add_all(&queue, &failing, Priority::Low);
    reconcile_all(&queue, FAILING);
    add_all(&queue, &failing, Priority::High);
    assert!(!start_all(&queue).is_empty());
    let healthy = Key::new("0", "healthy");
    queue.enqueue(healthy.clone());
    assert_eq!(start_all(&queue), [healthy]);
}

#[test]
fn objects_with_the_same_lock_run_one_at_a_time() {
    let (queue, keys) = (queue(16), keys("a", 3));
    let pop =
        || queue.pop(|key| Some(key.with_name(if key.name() == "2" { "own" } else { "shared" })));
    add_all(&queue, &keys, Priority::Low);
    assert_eq!(
        [pop(), pop(), pop()],
        [Some(keys[0].clone()), Some(keys[2].clone()), None]
    );
    queue.done(&keys[0], None);
    assert_eq!(pop().as_ref(), Some(&keys[1]));
}

#[tokio::test]
async fn a_deadline_replaces_the_previous_one_and_fires_once() {
    let (queue, keys) = (queue(1), keys("a", 1));
    for seconds in [1, 3] {
        add_all(&queue, &keys, Priority::Low);
        let requeue_at = Some(queue.0.clock.instant() + Duration::from_secs(seconds));
        reconcile_all(
            &queue,
            FinishedReconcile {
                requeue_at,
                ..FinishedReconcile::default()
            },
        );
    }
    let mut reconciles = Vec::new();
    for _ in 0..3 {
        queue.0.clock.sleep(Duration::from_secs(2)).await;
        reconciles.push(reconcile_all(&queue, FinishedReconcile::default()).len());
    }
    assert_eq!(reconciles, [0, 1, 0]);
}

#[tokio::test]
async fn reconciles_that_write_nothing_are_limited_but_the_last_change_is_not_lost() {
    let (queue, keys) = (queue(1), keys("a", 1));
    let run = |was_noop: bool| {
        let reconcile = |_| {
            add_all(&queue, &keys, Priority::High);
            reconcile_all(
                &queue,
                FinishedReconcile {
                    noop_cpu: was_noop.then_some(Duration::from_millis(2)),
                    ..FinishedReconcile::default()
                },
            )
            .len()
        };
        (0..100).map(reconcile).sum::<usize>()
    };
    assert_eq!([run(false), run(true)], [100, 21]);
    queue.0.clock.sleep(Duration::from_millis(100)).await;
    assert_eq!(reconcile_all(&queue, FinishedReconcile::default()), keys);
}

#[test]
fn a_lasting_load_does_not_starve_failing_objects() {
    let (queue, failing) = (queue(16), keys("failing", 1));
    add_all(&queue, &failing, Priority::Low);
    reconcile_all(&queue, FAILING);
    (0..20).for_each(|n| add_all(&queue, &keys(&n.to_string(), 50), Priority::High));
    let mut running = start_all(&queue);
    add_all(&queue, &failing, Priority::Low);
    for _ in 0..40 {
        queue.done(&running.remove(0), Some(FinishedReconcile::default()));
        running.extend(start_all(&queue));
        if running.contains(&failing[0]) {
            return;
        }
    }
    panic!("the failing object got no worker");
}
