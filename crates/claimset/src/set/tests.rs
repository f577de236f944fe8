use std::sync::Arc;

use drover_core::conditions;
use drover_runtime::{Verb, Write};
use jiff::Timestamp;
use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{
    decide,
    observe::{Member, Observed},
    status,
};
use crate::api::keys;

fn set(replicas: usize) -> Value {
    json!({
        "metadata": {"name": "s", "uid": "u", "finalizers": ["matrixorigin.io/cn-claimset-manager"]},
        "spec": {"replicas": replicas, "template": {"spec": {"selector": {}}}},
    })
}

/// Claims `c0`, `c1` and so on in these phases; a later one is newer, and so is its pod.
fn observe(set: Value, phases: &[&str]) -> Observed {
    let member = |(index, phase): (usize, &&str)| {
        let metadata = json!({
            "name": format!("c{index}"),
            "uid": format!("uid{index}"),
            "creationTimestamp": format!("2026-01-01T00:00:{index:02}Z"),
            "labels": {keys::INSTANCE_ID: "id"},
            "deletionTimestamp": (*phase == "Deleting").then_some("2026-01-01T00:00:00Z"),
        });
        let pod = matches!(*phase, "Bound" | "Outdated").then(|| json!({"metadata": metadata}));
        let claim = json!({"metadata": metadata, "spec": {"selector": {}}, "status": {"phase": phase}});
        Member {
            claim: Arc::new(serde_json::from_value(claim).unwrap()),
            pod: pod.map(|pod| Arc::new(serde_json::from_value(pod).unwrap())),
        }
    };
    Observed::new(
        Arc::new(serde_json::from_value(set).unwrap()),
        phases.iter().enumerate().map(member).collect(),
    )
}

fn writes(set: Value, phases: &[&str]) -> Vec<Write> {
    decide::plan(&observe(set, phases)).writes().cloned().collect()
}

/// `+` for a new claim, and the name of anything else that is written.
fn summary(set: Value, phases: &[&str]) -> String {
    let short = |write: &Write| match write.verb() {
        Verb::Create => "+".to_owned(),
        _ => write.to_string().rsplit(' ').next().unwrap().to_owned(),
    };
    writes(set, phases).iter().map(short).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_rollout_adds_one_claim_waits_for_it_and_drops_an_outdated_one() {
    assert_eq!(summary(set(2), &["Outdated", "Outdated"]), "+");
    assert_eq!(summary(set(2), &["Outdated", "Outdated", "Pending"]), "");
    assert_eq!(summary(set(2), &["Outdated", "Outdated", "Bound"]), "c1");
    assert_eq!(summary(set(2), &["Outdated", "Bound", "Bound"]), "c0");
    assert_eq!(summary(set(2), &["Bound", "Bound"]), "");
}

#[test]
fn scaling_in_works_while_claims_are_pending_and_takes_the_newest_first() {
    assert_eq!(summary(set(0), &["Pending", "Pending"]), "c1 c0");
    assert_eq!(summary(set(3), &["Pending", "", "Bound", "Pending", "Pending", "Bound"]), "c4 c3 c1");
}

#[test]
fn a_lost_claim_is_deleted_once_and_replaced_at_once() {
    assert_eq!(summary(set(2), &["Lost", "Deleting"]), "c0 + +");
}

#[test]
fn a_new_claim_is_the_template_with_the_sets_name_and_a_predictable_id() {
    let claim = writes(set(1), &[])[0].body().clone();
    let id = claim["metadata"]["labels"][keys::INSTANCE_ID].as_str().unwrap();
    assert_eq!((id.len(), &claim["metadata"]["name"]), (5, &json!(format!("s-{id}"))));
    assert_eq!(
        (&claim["metadata"]["labels"][keys::SET_NAME], &claim["spec"]["ownerName"]),
        (&json!("s"), &json!("s"))
    );
    assert_eq!(writes(set(1), &[]), writes(set(1), &[]));
}

#[test]
fn a_retry_picks_the_same_name_and_a_leaving_claims_name_renews_the_salt() {
    let both = writes(set(2), &[]);
    let beside_the_first = |phase| {
        let mut observed = observe(set(2), &[phase]);
        let first = observed.owned.iter_mut().chain(&mut observed.lost).next().unwrap();
        Arc::make_mut(&mut first.claim).metadata.name =
            both[0].body()["metadata"]["name"].as_str().map(Into::into);
        decide::plan(&observed).writes().cloned().collect::<Vec<_>>()
    };
    assert_eq!(beside_the_first("Pending"), both[1..]);
    assert_eq!(
        beside_the_first("Deleting").iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["update CNClaimSet s"]
    );
}

#[test]
fn the_finalizer_comes_first_and_goes_last_or_when_orphaning() {
    let mut bare = set(1);
    bare["metadata"]["finalizers"] = json!([]);
    assert_eq!(summary(bare, &[]), "s");

    let mut deleted = set(1);
    deleted["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
    assert_eq!(summary(deleted.clone(), &["Bound", "Deleting"]), "c0");
    assert_eq!(summary(deleted.clone(), &["Deleting"]), "");
    assert_eq!(summary(deleted.clone(), &[]), "s");
    deleted["metadata"]["finalizers"].as_array_mut().unwrap().push(json!("orphan"));
    assert_eq!(summary(deleted, &["Bound"]), "s");
}

#[test]
fn a_spec_that_cannot_work_creates_nothing_and_names_its_field() {
    let cases = [
        ("/spec/selector", json!({"matchLabels": {"no": "match"}}), "spec.selector"),
        ("/spec/template/spec", json!({"selector": {}, "podName": "p"}), "spec.template.spec: podName"),
        ("/spec/template/spec", Value::Null, "spec.template.spec: is required"),
        ("/spec/replicas", json!(10_001), "spec.replicas is 10001"),
        ("/spec/replicas", json!(-1), "spec.replicas"),
        ("/metadata/name", json!("n".repeat(58)), "the length of metadata.name is 58"),
    ];
    for (pointer, value, start) in cases {
        let mut set = set(2);
        set["spec"]["selector"] = Value::Null;
        *set.pointer_mut(pointer).unwrap() = value;
        assert_eq!(summary(set.clone(), &["Bound"]), "");
        let status = status::status(&observe(set, &[]), &[], Timestamp::UNIX_EPOCH).unwrap();
        assert!(conditions::find(&status.conditions, "Stalled").unwrap().message.starts_with(start));
    }
}

#[test]
fn the_status_counts_the_surge_and_is_not_ready_before_the_rollout_ends() {
    let status =
        status::status(&observe(set(1), &["Outdated", "Pending", "Lost"]), &[], Timestamp::UNIX_EPOCH)
            .unwrap();
    assert_eq!((status.replicas, status.ready_replicas, status.claims.len()), (2, 1, 2));
    assert_eq!(status.label_selector, "matrixorigin.io/claimset=s,pool.matrixorigin.io/phase=Bound");
    assert_eq!(conditions::find(&status.conditions, "Reconciling").unwrap().reason, "RollingOut");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_plan_reaches_the_target_and_never_takes_ready_claims_below_it(
        replicas in 0..6_usize,
        phases in prop::collection::vec(select(&["Pending", "Bound", "Outdated", "Lost"][..]), 0..9),
    ) {
        let plan = summary(set(replicas), &phases);
        let left: Vec<_> = phases.iter().enumerate().filter(|(i, _)| !plan.contains(&format!("c{i}"))).map(|(_, p)| *p).collect();
        let ready = |phases: &[&str]| phases.iter().filter(|phase| matches!(**phase, "Bound" | "Outdated")).count();
        prop_assert!(ready(&left) >= ready(&phases).min(replicas));
        prop_assert!(!left.contains(&"Lost"));
        prop_assert!((replicas..=replicas + 1).contains(&(left.len() + plan.matches('+').count())));
    }
}
