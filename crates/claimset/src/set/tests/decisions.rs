//! Tests of single decisions about a CNClaimSet, without an API server.

use std::sync::Arc;

use drover_api::claimset::{CNClaim, CNClaimSetStatus, keys};
use drover_core::{conditions, meta::MetaExt};
use drover_runtime::{Plan, Verb, Write, testing::START};
use jiff::Timestamp;
use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{replica, set};
use crate::{
    set::{
        decide::decide,
        members::Replica,
        observe::{Observed, is_adoptable},
        plan, status,
    },
    testing::{merge, view},
};

fn plan(observed: &Observed) -> Plan {
    plan::plan(&decide(observed, &[], START))
}

fn status(observed: &Observed) -> CNClaimSetStatus {
    CNClaimSetStatus {
        claims: status::bindings(&observed.members, &observed.set),
        ..status::without_claims(observed, &decide(observed, &[], START)).unwrap()
    }
}

fn observe(set: Value, states: &[&str]) -> Observed {
    let replicas = states
        .iter()
        .enumerate()
        .map(|(index, state)| replica(index, state));
    with_claims(set, replicas)
}

fn with_claims(set: Value, replicas: impl IntoIterator<Item = Replica>) -> Observed {
    Observed::new(view(&set), Arc::new(replicas.into_iter().collect()))
}

fn writes(set: Value, phases: &[&str]) -> Vec<Write> {
    plan(&observe(set, phases)).writes().cloned().collect()
}

/// The planned writes: `+` for a new claim, and the name of any other object that is written.
fn summary(set: Value, phases: &[&str]) -> String {
    let short = |write: &Write| match write.verb() {
        Verb::Create => "+".to_owned(),
        _ => write.to_string().rsplit(' ').next().unwrap().to_owned(),
    };
    writes(set, phases)
        .iter()
        .map(short)
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn a_rollout_adds_one_claim_waits_for_it_and_deletes_an_outdated_one() {
    assert_eq!(summary(set(2), &["Outdated", "Outdated"]), "+");
    assert_eq!(summary(set(2), &["Outdated", "Outdated", "Surge"]), "");
    assert_eq!(summary(set(2), &["Outdated", "Outdated", "Bound"]), "c1");
    assert_eq!(summary(set(2), &["Outdated", "Bound", "Bound"]), "c0");
    assert_eq!(summary(set(2), &["Bound", "Bound"]), "");
}

#[test]
fn only_the_claims_that_the_set_lacks_accept_an_outdated_pod() {
    let accepts = |replicas, phases: &[&str]| -> Vec<_> {
        let accepts = |write: &Write| {
            write.body()["metadata"]["annotations"][keys::ACCEPTS_OUTDATED_ANNOTATION] == "true"
        };
        writes(set(replicas), phases).iter().map(accepts).collect()
    };
    assert_eq!(accepts(2, &["Outdated"]), [true]);
    assert_eq!(accepts(1, &["Outdated"]), [false]);
    assert_eq!(accepts(2, &["Outdated", "Surge"]), [true]);
    assert_eq!(accepts(1, &["Outdated", "Pending"]), [false]);
}

#[test]
fn scaling_in_works_while_claims_are_pending_and_deletes_the_newest_first() {
    assert_eq!(summary(set(0), &["Pending", "Pending"]), "c1 c0");
    assert_eq!(
        summary(
            set(3),
            &["Pending", "", "Bound", "Pending", "Pending", "Bound"]
        ),
        "c4 c3 c1"
    );
}

#[test]
fn a_lost_claim_is_deleted_once_and_replaced_at_once() {
    assert_eq!(summary(set(2), &["Lost", "Deleting"]), "c0 + +");
}

#[test]
fn a_new_claim_is_the_template_with_the_sets_name_and_a_predictable_id() {
    let claim = writes(set(1), &[])[0].body().clone();
    let id = claim["metadata"]["labels"][keys::INSTANCE_ID_LABEL]
        .as_str()
        .unwrap();
    assert_eq!(
        (id.len(), &claim["metadata"]["name"]),
        (5, &json!(format!("s-{id}")))
    );
    assert_eq!(
        (
            &claim["metadata"]["labels"][keys::SET_NAME_LABEL],
            &claim["spec"]["ownerName"]
        ),
        (&json!("s"), &json!("s"))
    );
    assert_eq!(writes(set(1), &[]), writes(set(1), &[]));
}

#[test]
fn a_retry_picks_the_same_name_and_a_terminating_claims_name_renews_the_salt() {
    let both = writes(set(2), &[]);
    let writes_if_first_is = |phase| {
        let mut first = replica(0, phase);
        Arc::make_mut(&mut first.claim).metadata.name =
            both[0].body()["metadata"]["name"].as_str().map(Into::into);
        let observed = with_claims(set(2), [first]);
        plan(&observed).writes().cloned().collect::<Vec<_>>()
    };
    assert_eq!(writes_if_first_is("Pending"), both[1..]);
    assert_eq!(
        writes_if_first_is("Deleting")
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>(),
        ["update CNClaimSet s"]
    );
}

#[test]
fn the_finalizer_is_added_first_and_removed_once_the_claims_are_deleted_or_orphaned() {
    let mut bare = set(1);
    bare["metadata"]["finalizers"] = json!([]);
    assert_eq!(summary(bare, &[]), "s");

    let mut deleted = set(1);
    deleted["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
    assert_eq!(summary(deleted.clone(), &["Bound", "Deleting"]), "c0");
    assert_eq!(summary(deleted.clone(), &["Deleting"]), "");
    assert_eq!(summary(deleted.clone(), &[]), "s");
    deleted["metadata"]["finalizers"]
        .as_array_mut()
        .unwrap()
        .push(json!("orphan"));
    let [orphaning] = writes(deleted.clone(), &["Bound"]).try_into().unwrap();
    assert_eq!(orphaning.to_string(), "update CNClaim c0");
    assert_eq!(orphaning.body()["metadata"]["ownerReferences"], json!([]));
    assert_eq!(summary(deleted, &[]), "s");
}

#[test]
fn an_invalid_field_is_named_and_stops_new_claims_unless_it_is_the_selector() {
    let cases = [
        (
            "/spec/selector",
            json!({"matchLabels": {"no": "match"}}),
            "spec.selector",
        ),
        (
            "/spec/template/spec",
            json!({"selector": {}, "podName": "p"}),
            "spec.template.spec: podName",
        ),
        (
            "/spec/template/spec",
            Value::Null,
            "spec.template.spec: is required",
        ),
        (
            "/spec/selector",
            json!({"matchExpressions": [{"key": "a", "operator": "Near"}]}),
            "spec.selector",
        ),
        (
            "/spec/template/spec",
            json!({"selector": {}, "sourcePod": {}}),
            "spec.template.spec: podName",
        ),
        (
            "/spec/template/spec",
            json!({"selector": {}, "ownerName": "a b"}),
            "spec.template.spec.ownerName",
        ),
        ("/spec/replicas", json!(10_001), "spec.replicas is 10001"),
        ("/spec/replicas", json!(-1), "spec.replicas"),
        (
            "/metadata/name",
            json!("n".repeat(58)),
            "the length of metadata.name is 58",
        ),
    ];
    for (pointer, value, start) in cases {
        let mut set = set(2);
        set["spec"]["selector"] = Value::Null;
        *set.pointer_mut(pointer).unwrap() = value;
        assert_eq!(
            summary(set.clone(), &["Bound"]),
            if start == "spec.selector" { "+" } else { "" }
        );
        let status = status(&observe(set, &[]));
        assert!(
            conditions::find(&status.conditions, "Stalled")
                .unwrap()
                .message
                .starts_with(start)
        );
    }
}

#[test]
fn the_status_counts_the_surge_and_is_not_ready_before_the_rollout_ends() {
    let observed = observe(set(1), &["Outdated", "Pending", "Lost"]);
    let status = status(&observed);
    assert_eq!(
        [
            status.replicas,
            status.ready_replicas,
            status.updated_replicas.unwrap()
        ],
        [2, 1, 0]
    );
    assert_eq!(status.claims.len(), 2);
    assert_eq!(
        status.label_selector,
        "matrixorigin.io/claimset=s,pool.matrixorigin.io/phase=Bound"
    );
    assert_eq!(
        conditions::find(&status.conditions, "Reconciling")
            .unwrap()
            .reason,
        "RollingOut"
    );
}

fn reason(observed: &Observed) -> String {
    let status = status(observed);
    conditions::find(&status.conditions, "Ready")
        .unwrap()
        .reason
        .clone()
}

#[test]
fn a_migrating_claim_is_deleted_last_of_its_phase_and_is_waited_for() {
    assert_eq!(summary(set(1), &["Bound", "Bound migrating"]), "c0");
    assert_eq!(summary(set(1), &["Outdated migrating", "Bound"]), "");
    assert_eq!(
        reason(&observe(set(1), &["Outdated migrating", "Bound"])),
        "AwaitingMigration"
    );
    assert_eq!(
        summary(set(0), &["Bound migrating", "Bound", "Pending migrating"]),
        "c2 c1"
    );
}

#[test]
fn a_set_is_not_ready_while_a_bound_claim_is_not() {
    assert_eq!(reason(&observe(set(1), &["Bound"])), "ClaimsBound");
    let mut bound = replica(0, "Bound");
    let unready = serde_json::from_value(json!([{"type": "Ready", "status": "False"}])).unwrap();
    Arc::make_mut(&mut bound.claim)
        .status
        .as_mut()
        .unwrap()
        .conditions = unready;
    let observed = with_claims(set(1), [bound]);
    assert_eq!(reason(&observed), "ClaimsNotReady");
}

#[test]
fn each_claim_has_labels_of_its_own_and_the_selector_may_use_the_sets_name() {
    let mut labelled = set(2);
    labelled["spec"]["template"]["metadata"] =
        json!({"labels": {"app": "x"}, "annotations": {"note": "y"}});
    labelled["spec"]["selector"] = json!({"matchLabels": {"app": "x", keys::SET_NAME_LABEL: "s"}});
    let creates = writes(labelled, &[]);
    assert_eq!(creates.len(), 2);
    for metadata in creates.iter().map(|create| &create.body()["metadata"]) {
        let id = metadata["name"]
            .as_str()
            .unwrap()
            .strip_prefix("s-")
            .unwrap();
        assert_eq!(
            metadata["labels"],
            json!({"app": "x", keys::SET_NAME_LABEL: "s", keys::INSTANCE_ID_LABEL: id})
        );
        assert_eq!(
            metadata["annotations"],
            json!({"note": "y", keys::ACCEPTS_OUTDATED_ANNOTATION: "true"})
        );
    }
}

#[test]
fn a_claim_is_created_with_its_finalizer_only_if_this_process_will_remove_it() {
    let has_finalizer = |binder_shard| {
        let plan = plan(&Observed {
            binder_shard,
            ..observe(set(1), &[])
        });
        plan.writes().next().unwrap().body()["metadata"]["finalizers"].is_array()
    };
    let another_shard = kube::core::Expression::Exists("shard".into()).into();
    assert_eq!(
        [Some(Default::default()), Some(another_shard), None].map(has_finalizer),
        [true, false, false]
    );
}

#[test]
fn a_set_keeps_its_claims_when_its_selector_is_edited() {
    let mut edited = set(1);
    edited["spec"]["template"]["metadata"] = json!({"labels": {"app": "new"}});
    edited["spec"]["selector"] = json!({"matchLabels": {"app": "new"}});
    assert_eq!(summary(edited.clone(), &["Bound"]), "");
    assert_eq!(summary(edited, &["Bound", "Bound"]), "c1");
}

fn orphan(metadata: Value) -> Arc<CNClaim> {
    let labels = json!({"app": "x", keys::INSTANCE_ID_LABEL: "id"});
    let mut claim =
        json!({"metadata": {"name": "orphan", "labels": labels}, "spec": {"selector": {}}});
    merge(&mut claim["metadata"], &metadata);
    view(&claim)
}

#[test]
fn only_an_orphan_with_an_id_is_adopted_and_only_by_a_selector_that_names_labels() {
    let owner = json!({"apiVersion": "v", "kind": "CNClaimSet", "name": "t", "uid": "t", "controller": true});
    assert!(is_adoptable(&orphan(json!({}))));
    assert!(!is_adoptable(&orphan(json!({"ownerReferences": [owner]}))));
    assert!(!is_adoptable(&orphan(
        json!({"labels": {keys::INSTANCE_ID_LABEL: null}})
    )));

    let first_write = |selector: Value| {
        let mut set = set(1);
        set["spec"]["template"]["metadata"] = json!({"labels": {"app": "x", "tier": "y"}});
        set["spec"]["selector"] = selector;
        let plan = plan(&Observed {
            orphans: vec![orphan(json!({}))],
            ..observe(set, &[])
        });
        let [only] = plan
            .writes()
            .cloned()
            .collect::<Vec<_>>()
            .try_into()
            .unwrap();
        only
    };
    let adoption = first_write(json!({"matchLabels": {"app": "x"}}));
    assert_eq!(adoption.to_string(), "update CNClaim orphan");
    assert_eq!(
        adoption.body()["metadata"]["ownerReferences"][0]["uid"],
        "u"
    );
    for other in [
        Value::Null,
        json!({}),
        json!({"matchLabels": {"tier": "y"}}),
    ] {
        assert_eq!(first_write(other).verb(), Verb::Create);
    }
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

#[test]
fn a_current_pod_that_has_turned_unready_halts_the_rollout() {
    let mut replicas = vec![replica(0, "Outdated"), replica(1, "Bound")];
    let claim = Arc::make_mut(&mut replicas[1].claim);
    let unready = conditions::Readiness::working("PodNotReady", "it crashes");
    conditions::Editor::standard(
        &mut claim.status.as_mut().unwrap().conditions,
        None,
        Timestamp::UNIX_EPOCH,
    )
    .readiness(&unready);
    let observed = with_claims(set(2), replicas);
    assert_eq!(plan(&observed).writes().count(), 0);
    assert!(
        status(&observed).conditions[0]
            .message
            .ends_with("claim c1: it crashes")
    );
}

#[test]
fn a_claim_whose_pod_has_failed_is_deleted_before_an_outdated_one() {
    let mut failed = replica(1, "Bound");
    failed.pod = Some(view(
        &json!({"metadata": {"name": "p"}, "status": {"phase": "Failed"}}),
    ));
    let observed = with_claims(set(1), [replica(0, "Outdated"), failed]);
    assert!(
        plan(&observed)
            .writes()
            .map(ToString::to_string)
            .eq(["delete CNClaim c1"])
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_members_depend_only_on_the_latest_version_of_each_claim(
        versions in prop::collection::vec((0..5_usize, select(&["Pending", "Bound", "Outdated", "Lost", "Bound migrating"][..])), 0..30),
    ) {
        let summary = |versions: Vec<(usize, &str)>| {
            let observed = with_claims(set(2), versions.into_iter().map(|(index, state)| replica(index, state)));
            let members = &observed.members;
            let order = Vec::from_iter(members.in_deletion_order().map(|it| it.claim.metadata.name.clone()));
            let maps = [members.active.len(), members.inactive.len(), members.unready.len()];
            (members.bound, members.updated, members.uids_hash, maps, order)
        };
        let latest = std::collections::BTreeMap::from_iter(versions.clone());
        prop_assert_eq!(summary(versions), summary(latest.into_iter().collect()));
    }
}

#[test]
fn a_surplus_surge_claim_is_taken_from_the_zone_with_the_most_claims() {
    let claims = [
        ("Outdated", "a"),
        ("Outdated", "a"),
        ("Outdated", "b"),
        ("Surge", "a"),
        ("Surge", "b"),
    ];
    let replicas = claims
        .iter()
        .enumerate()
        .map(|(index, (state, zone))| Replica {
            zone: Some((*zone).to_owned()),
            ..replica(index, state)
        });
    let mut set = set(3);
    set["spec"]["spreadOverZones"] = true.into();
    let mut observed = with_claims(set, replicas);
    observed.are_nodes_watched = true;
    let deleted = decide(&observed, &[], START).changes.delete;
    assert_eq!(Vec::from_iter(deleted.iter().map(|it| it.name())), ["c3"]);
}
