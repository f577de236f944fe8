//! The order in which to delete pods when scaling down.

use std::cmp::Ordering;

use super::{Phase, PodView};
use crate::meta::MetaExt;

/// A criterion for deleting one pod before another.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Criterion {
    /// A pod without a node is deleted first.
    Unscheduled,
    /// Pods are deleted in this order: terminating or finished, `Pending`, `Unknown`, `Running`.
    NotRunning,
    /// A pod that is not ready is deleted first.
    NotReady,
    /// The pod with the lower `controller.kubernetes.io/pod-deletion-cost` is deleted first. A
    /// missing or invalid cost counts as 0.
    Cheaper,
    /// The pod that became ready more recently is deleted first.
    RecentlyReady,
    /// The pod with more container restarts is deleted first.
    MoreRestarts,
    /// The newer pod is deleted first.
    Newer,
}

/// The least disruptive deletion order, for controllers whose API does not prescribe one.
pub const DELETION_ORDER: &[Criterion] = &[
    Criterion::Unscheduled,
    Criterion::NotRunning,
    Criterion::NotReady,
    Criterion::Cheaper,
    Criterion::Newer,
];

/// Compares two pods by the first of `criteria` in which they differ. The lesser pod is deleted
/// first.
///
/// The name breaks ties, so the order is total. This matters because timestamps are whole seconds,
/// and pods that were created together are equal in everything else.
pub fn compare(criteria: &[Criterion], a: &PodView, b: &PodView) -> Ordering {
    let compare_by = |criterion: &Criterion| match criterion {
        Criterion::Unscheduled => a.is_scheduled().cmp(&b.is_scheduled()),
        Criterion::NotRunning => phase_rank(a).cmp(&phase_rank(b)),
        Criterion::NotReady => a.is_ready().cmp(&b.is_ready()),
        Criterion::Cheaper => deletion_cost(a).cmp(&deletion_cost(b)),
        Criterion::RecentlyReady => b.ready_since().cmp(&a.ready_since()),
        Criterion::MoreRestarts => b.restarts().cmp(&a.restarts()),
        Criterion::Newer => b
            .metadata
            .creation_timestamp
            .cmp(&a.metadata.creation_timestamp),
    };
    criteria
        .iter()
        .map(compare_by)
        .find(|order| order.is_ne())
        .unwrap_or_else(|| a.name().cmp(b.name()))
}

fn phase_rank(pod: &PodView) -> u8 {
    match pod.status.phase {
        _ if pod.is_terminating() => 0,
        Phase::Succeeded | Phase::Failed => 0,
        Phase::Pending => 1,
        Phase::Unknown => 2,
        Phase::Running => 3,
    }
}

fn deletion_cost(pod: &PodView) -> i32 {
    let cost = pod.annotation("controller.kubernetes.io/pod-deletion-cost");
    cost.and_then(|cost| cost.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    const READY: bool = true;
    const UNREADY: bool = false;

    fn pod(name: &str, node: &str, phase: &str, ready: bool, cost: &str, created: u8) -> PodView {
        let time = format!("2026-01-01T00:{created:02}:00Z");
        serde_json::from_value(json!({
            "metadata": {
                "name": name,
                "creationTimestamp": time,
                "annotations": {"controller.kubernetes.io/pod-deletion-cost": cost},
            },
            "spec": {"nodeName": node},
            "status": {"phase": phase, "conditions": [
                {"type": "Ready", "status": if ready { "True" } else { "False" }, "lastTransitionTime": time},
            ]},
        }))
        .unwrap()
    }

    #[test]
    fn each_criterion_outranks_those_after_it() {
        let expected = [
            pod("i", "", "Pending", UNREADY, "9", 0),
            pod("h", "n", "Failed", UNREADY, "9", 0),
            pod("g", "n", "Pending", UNREADY, "8", 1),
            pod("f", "n", "Unknown", UNREADY, "7", 2),
            pod("e", "n", "Running", UNREADY, "6", 3),
            pod("d", "n", "Running", READY, "-1", 4),
            pod("c", "n", "Running", READY, "junk", 6),
            pod("a", "n", "Running", READY, "0", 5),
            pod("b", "n", "Running", READY, "0", 5),
        ];
        let mut sorted: Vec<_> = expected.iter().rev().collect();
        sorted.sort_by(|a, b| compare(DELETION_ORDER, a, b));
        assert_eq!(
            sorted.iter().map(|pod| pod.name()).collect::<String>(),
            "ihgfedcab"
        );
    }

    #[test]
    fn the_pod_that_became_ready_last_is_deleted_first() {
        let (early, late) = (
            pod("a", "n", "Running", READY, "", 1),
            pod("b", "n", "Running", READY, "", 2),
        );
        assert!(compare(&[Criterion::RecentlyReady], &late, &early).is_lt());
    }

    fn any_pod(name: &'static str) -> impl Strategy<Value = PodView> {
        let phase = select(&["Pending", "Running", "Failed", "Succeeded", "Unknown"][..]);
        (
            select(&["", "n"][..]),
            phase,
            any::<bool>(),
            select(&["", "-1", "5"][..]),
            0..3u8,
        )
            .prop_map(move |(node, phase, ready, cost, created)| {
                pod(name, node, phase, ready, cost, created)
            })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_order_is_total(a in any_pod("a"), b in any_pod("b"), c in any_pod("c")) {
            let order = |x, y| compare(DELETION_ORDER, x, y);
            prop_assert!(order(&a, &b).is_ne());
            prop_assert_eq!(order(&a, &b), order(&b, &a).reverse());
            if order(&a, &b) == order(&b, &c) {
                prop_assert_eq!(order(&a, &c), order(&a, &b));
            }
        }
    }
}
