//! Tests of the order in which a CNClaimSet deletes its CNClaims.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use serde_json::json;

use crate::{
    set::{members::Replica, order},
    testing::view,
};

/// Claim `name`. `pod` is its node, its phase, whether it is ready and its deletion cost. Both have the
/// same `age`.
fn ranked(name: &str, phase: &str, pod: Option<(&str, &str, bool, &str)>, age: u8) -> Replica {
    let mut replica = super::replica(0, phase);
    let created = json!(format!("2026-01-01T00:{:02}:00Z", 59 - age));
    let metadata = &mut Arc::make_mut(&mut replica.claim).metadata;
    (metadata.name, metadata.creation_timestamp) = (
        Some(name.into()),
        serde_json::from_value(created.clone()).unwrap(),
    );
    replica.pod = pod.map(|(node, phase, ready, cost)| {
        view(&json!({
            "metadata": {
                "name": "p",
                "creationTimestamp": created,
                "deletionTimestamp": (phase == "Deleting").then_some(&created),
                "annotations": {"controller.kubernetes.io/pod-deletion-cost": cost},
            },
            "spec": {"nodeName": node},
            "status": {"phase": phase, "conditions": [{"type": "Ready", "status": if ready { "True" } else { "False" }}]},
        }))
    });
    replica
}

#[test]
fn each_criterion_for_deletion_outranks_those_after_it() {
    let healthy = Some(("n", "Running", true, "9"));
    let expected = [
        ranked("p", "", None, 1),
        ranked("o", "Pending", None, 2),
        ranked("n", "Bound", None, 0),
        ranked("j", "Bound", Some(("n", "Failed", false, "9")), 9),
        ranked("i", "Bound", Some(("n", "Deleting", true, "9")), 9),
        ranked("g", "Bound", Some(("n", "Unknown", false, "7")), 7),
        ranked("m", "Pending", healthy, 9),
        ranked("l", "Outdated migrating", healthy, 9),
        ranked("k", "Bound", Some(("", "Pending", false, "9")), 9),
        ranked("h", "Bound", Some(("n", "Pending", false, "8")), 8),
        ranked("f", "Bound", Some(("n", "Running", false, "6")), 6),
        ranked("e", "Bound", Some(("n", "Running", true, "-1")), 5),
        ranked("d", "Bound", Some(("n", "Running", true, "junk")), 3),
        ranked("b", "Bound", Some(("n", "Running", true, "0")), 4),
        ranked("c", "Bound", Some(("n", "Running", true, "0")), 4),
        ranked(
            "a",
            "Bound migrating",
            Some(("", "Pending", false, "-9")),
            0,
        ),
    ];
    let mut sorted: Vec<_> = expected.iter().rev().collect();
    sorted.sort_by(|a, b| order::compare(a, b));
    assert_eq!(
        sorted
            .iter()
            .map(|replica| replica.claim.name())
            .collect::<String>(),
        "ponjigmlkhfedbca"
    );
}

type Attributes = (
    &'static str,
    Option<(&'static str, &'static str, bool, &'static str)>,
    u8,
);

/// There are few values, so that ties are common.
fn any_attributes() -> impl Strategy<Value = Attributes> {
    let phase = select(&["", "Outdated", "Bound", "Bound", "Bound", "Bound migrating"][..]);
    let pod_phase = select(
        &[
            "Running", "Running", "Pending", "Failed", "Unknown", "Deleting",
        ][..],
    );
    let pod = (
        select(&["", "n"][..]),
        pod_phase,
        any::<bool>(),
        select(&["", "5"][..]),
    );
    (phase, prop::option::of(pod), 0..2_u8)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_deletion_order_is_total(attributes in prop::collection::vec(any_attributes(), 2..12)) {
        let replica = |(index, (phase, pod, age)): (usize, Attributes)| ranked(&format!("c{index}"), phase, pod, age);
        let replicas: Vec<_> = attributes.into_iter().enumerate().map(replica).collect();
        // A strict order is total exactly if it agrees, on every pair, with the number of lesser replicas.
        let lesser = |than| replicas.iter().filter(|replica| order::compare(replica, than).is_lt()).count();
        let ranks: Vec<_> = replicas.iter().map(lesser).collect();
        for (i, j) in (0..replicas.len()).flat_map(|i| (0..replicas.len()).map(move |j| (i, j))) {
            prop_assert_eq!(order::compare(&replicas[i], &replicas[j]), ranks[i].cmp(&ranks[j]));
            prop_assert_eq!(ranks[i] == ranks[j], i == j);
        }
    }
}
