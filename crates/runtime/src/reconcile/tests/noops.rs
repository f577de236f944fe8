use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::clock::Clock;

/// The test needs the real clock, because the manual one reports no CPU time.
#[test]
fn an_expensive_reconcile_that_writes_nothing_does_not_run_for_each_change() {
    const CHANGES: usize = 20;
    static RECONCILES: AtomicUsize = AtomicUsize::new(0);
    let script = with_plan(|observed, failures| {
        RECONCILES.fetch_add(1, Relaxed);
        let end = Clock::System.cpu_time() + Duration::from_millis(40);
        while Clock::System.cpu_time() < end {}
        (SCALE.plan)(observed, failures)
    });
    let mut cluster = Cluster::start(Clock::System, true, |manager| register(manager, script));
    cluster
        .create("Widget", "w", json!({"spec": {"replicas": 1}}))
        .settle();
    RECONCILES.store(0, Relaxed);
    for count in 0..CHANGES {
        touch(&mut cluster, "p0", count);
        cluster.settle();
    }
    let reconciles = RECONCILES.load(Relaxed);
    assert!(reconciles < CHANGES, "{reconciles} reconciles");
}
