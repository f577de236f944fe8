use std::collections::BTreeMap;

use drover_core::meta::MetaExt;
use jiff::Timestamp;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use crate::{
    api::keys,
    binder::{
        line::{Line, Waiter},
        shelf::Spare,
    },
    demand::Demand,
    testing::view,
};

/// Pool 0 stands for any.
fn waiter(second: i64, version: u64, pool: u8) -> Waiter {
    let selector = json!({"matchLabels": (pool > 0).then(|| json!({"pool": pool.to_string()}))});
    let demand = Demand::parse("spec", &view(&json!({"selector": selector}))).unwrap();
    Waiter {
        uid: second.to_string(),
        created: Timestamp::from_second(second).ok(),
        version,
        demand,
        owner: None,
    }
}

fn pod(name: &str, pool: u8) -> Spare {
    Spare {
        pod: view(&json!({"metadata": {"name": name, "labels": {"pool": pool.to_string()}}})),
        is_outdated: false,
    }
}

#[test]
fn claims_of_one_second_keep_the_order_in_which_they_came() {
    let mut line = Line::default();
    for (name, version) in [("z", 1), ("y", 2), ("z", 3)] {
        line.set_claim(name, Some(waiter(0, version, 0)));
    }
    line.set_pod("p", Some(pod("p", 1)));
    assert_eq!(line.pair(), ["z"]);
}

#[test]
fn a_pod_is_offered_once_and_as_it_is_now_also_to_its_last_owner() {
    let used = |name: &str, owner: &str, year: u32| {
        let created = format!("{year}-01-01T00:00:00Z");
        let metadata = json!({"name": name, "creationTimestamp": created, "labels": {keys::LAST_OWNER: owner}});
        Some(Spare {
            pod: view(&json!({"metadata": metadata})),
            is_outdated: false,
        })
    };
    let mut line = Line::default();
    line.set_pod("changed", used("changed", "me", 2000));
    for (name, owner, year) in [
        ("changed", "other", 2003),
        ("mine", "me", 2002),
        ("oldest", "other", 2001),
    ] {
        line.set_pod(name, used(name, owner, year));
    }
    let offers = [0, 1, 2, 3].map(|second| {
        line.set_claim(
            &second.to_string(),
            Some(Waiter {
                owner: Some("me".into()),
                ..waiter(second, 0, 0)
            }),
        );
        line.pair();
        line.offer(&second.to_string())
            .map(|pod| pod.name().to_owned())
            .unwrap_or_default()
    });
    assert_eq!(offers, ["mine", "oldest", "changed", ""]);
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
    fn the_line_agrees_with_going_through_all_claims_by_age(
        batches in prop::collection::vec(prop::collection::vec(any_change(), 1..4), 0..25),
    ) {
        let (mut line, mut claims, mut pods) = (Line::default(), BTreeMap::new(), BTreeMap::new());
        let mut offers = BTreeMap::<u8, u8>::new();
        let fits = |wanted: u8, pool: u8| wanted == 0 || wanted == pool;
        for batch in batches {
            for change in batch {
                match change {
                    Change::Claim(age, pool) => {
                        line.set_claim(&age.to_string(), pool.map(|pool| waiter(age.into(), 0, pool)));
                        if claims.insert(age, pool).flatten() != pool {
                            offers.remove(&age);
                        }
                    }
                    Change::Pod(name, pool) => {
                        line.set_pod(&name.to_string(), pool.map(|pool| pod(&name.to_string(), pool)));
                        pods.insert(name, pool);
                        offers.retain(|age, pod| *pod != name || pool.is_some_and(|pool| fits(claims[age].unwrap(), pool)));
                    }
                }
            }
            let mut served = Vec::new();
            for (age, wanted) in claims.iter().filter_map(|(age, wanted)| Some((*age, (*wanted)?))) {
                let spare = pods.iter().find(|(name, pool)| {
                    pool.is_some_and(|pool| fits(wanted, pool)) && !offers.values().any(|offered| offered == *name)
                });
                if let Some((name, _)) = spare.filter(|_| !offers.contains_key(&age)) {
                    offers.insert(age, *name);
                    served.push(age.to_string());
                }
            }
            prop_assert_eq!(line.pair(), served);
            for age in claims.keys() {
                let offer = line.offer(&age.to_string()).map(|pod| pod.name().to_owned());
                prop_assert_eq!(offer, offers.get(age).map(u8::to_string));
            }
            prop_assert_eq!(line.is_empty(), claims.values().chain(pods.values()).all(Option::is_none));
        }
    }
}
