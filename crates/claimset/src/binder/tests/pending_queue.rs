//! Tests of the queue that reserves idle pods for pending CNClaims.

use std::collections::BTreeMap;

use drover_api::claimset::keys;
use drover_core::meta::MetaExt;
use jiff::Timestamp;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use crate::{
    binder::{
        idle_pods::{IdlePod, PodClass, Preference},
        pending_queue::{PendingClaim, PendingQueue, Position},
        spec::ValidatedSpec,
    },
    testing::view,
};

const CURRENT: PodClass = PodClass {
    is_on_drained_node: false,
    is_outdated: false,
    is_for_any_claim: true,
};

/// A claim that was created at `second` and selects the label `pool`, or every pod if `pool` is 0.
fn pending(name: &str, second: i64, resource_version: u64, pool: u8) -> PendingClaim {
    let selector = json!({"matchLabels": (pool > 0).then(|| json!({"pool": pool.to_string()}))});
    let spec = ValidatedSpec::of(&view(
        &json!({"metadata": {}, "spec": {"selector": selector}}),
    ))
    .unwrap();
    PendingClaim {
        uid: second.to_string(),
        position: Position {
            created: Timestamp::from_second(second).ok(),
            resource_version,
            name: name.to_owned(),
        },
        spec,
        preferences: Vec::new(),
    }
}

fn pod(name: &str, pool: u8) -> IdlePod {
    IdlePod {
        pod: view(&json!({"metadata": {"name": name, "labels": {"pool": pool.to_string()}}})),
        deployment: None,
        zone: None,
        class: CURRENT,
    }
}

#[test]
fn claims_of_one_second_keep_the_order_in_which_they_came() {
    let mut queue = PendingQueue::default();
    for (name, resource_version) in [("z", 1), ("y", 2), ("z", 3)] {
        queue.set_claim(name, Some(pending(name, 0, resource_version, 0)));
    }
    queue.set_pod("p", Some(pod("p", 1)));
    assert_eq!(queue.pair(), ["z"]);
}

#[test]
fn a_pod_is_reserved_once_and_by_its_latest_labels() {
    let used = |name: &str, owner: &str, year: u32| {
        let created = format!("{year}-01-01T00:00:00Z");
        let metadata = json!({"name": name, "creationTimestamp": created, "labels": {keys::LAST_OWNER_LABEL: owner}});
        Some(IdlePod {
            pod: view(&json!({"metadata": metadata})),
            deployment: None,
            zone: None,
            class: CURRENT,
        })
    };
    let mut queue = PendingQueue::default();
    queue.set_pod("changed", used("changed", "me", 2000));
    for (name, owner, year) in [
        ("changed", "other", 2003),
        ("mine", "me", 2002),
        ("oldest", "other", 2001),
    ] {
        queue.set_pod(name, used(name, owner, year));
    }
    let reservations = [0, 1, 2, 3].map(|second| {
        queue.set_claim(
            &second.to_string(),
            Some(PendingClaim {
                preferences: vec![Preference::LastOwner("me".into())],
                ..pending(&second.to_string(), second, 0, 0)
            }),
        );
        queue.pair();
        queue
            .reserved_pod(&second.to_string())
            .map(|pod| pod.name().to_owned())
            .unwrap_or_default()
    });
    assert_eq!(reservations, ["mine", "oldest", "changed", ""]);
}

#[derive(Clone, Debug)]
enum Change {
    Claim(u8, Option<u8>),
    Pod(u8, Option<u8>),
}

fn any_change() -> impl Strategy<Value = Change> {
    prop_oneof![
        (0..8_u8, prop::option::of(0..3_u8)).prop_map(|(age, pool)| Change::Claim(age, pool)),
        (0..5_u8, prop::option::of(1..3_u8)).prop_map(|(name, pool)| Change::Pod(name, pool)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Claim `0` is the oldest, and pods tie on all but their names.
    #[test]
    fn the_queue_agrees_with_a_scan_of_all_claims_by_age(
        batches in prop::collection::vec(prop::collection::vec(any_change(), 1..4), 0..25),
    ) {
        let (mut queue, mut claims, mut pods) = (PendingQueue::default(), BTreeMap::new(), BTreeMap::new());
        let mut reservations = BTreeMap::<u8, u8>::new();
        let matches = |wanted: u8, pool: u8| wanted == 0 || wanted == pool;
        for batch in batches {
            for change in batch {
                match change {
                    Change::Claim(age, pool) => {
                        queue.set_claim(&age.to_string(), pool.map(|pool| pending(&age.to_string(), age.into(), 0, pool)));
                        if claims.insert(age, pool).flatten() != pool {
                            reservations.remove(&age);
                        }
                    }
                    Change::Pod(name, pool) => {
                        queue.set_pod(&name.to_string(), pool.map(|pool| pod(&name.to_string(), pool)));
                        pods.insert(name, pool);
                        reservations.retain(|age, pod| *pod != name || pool.is_some_and(|pool| matches(claims[age].unwrap(), pool)));
                    }
                }
            }
            let mut paired = Vec::new();
            for (age, wanted) in claims.iter().filter_map(|(age, wanted)| Some((*age, (*wanted)?))) {
                let idle = pods.iter().find(|(name, pool)| {
                    pool.is_some_and(|pool| matches(wanted, pool)) && !reservations.values().any(|reserved| reserved == *name)
                });
                if let Some((name, _)) = idle && !reservations.contains_key(&age) {
                    reservations.insert(age, *name);
                    paired.push(age.to_string());
                }
            }
            prop_assert_eq!(queue.pair(), paired);
            for age in claims.keys() {
                let reservation = queue.reserved_pod(&age.to_string()).map(|pod| pod.name().to_owned());
                prop_assert_eq!(reservation, reservations.get(age).map(u8::to_string));
            }
            prop_assert_eq!(queue.is_empty(), claims.values().chain(pods.values()).all(Option::is_none));
        }
    }
}
