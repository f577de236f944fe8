use std::sync::Arc;

use drover_core::{conditions, meta::MetaExt};
use drover_runtime::{Verb, Write};
use jiff::Timestamp;
use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{
    decide,
    observe::{Member, Observed, is_adoptable},
    order, status,
};
use crate::{
    api::{CNClaim, keys},
    testing::{merge, view},
};

fn set(replicas: usize) -> Value {
    json!({
        "metadata": {"name": "s", "uid": "u", "finalizers": ["matrixorigin.io/cn-claimset-manager"]},
        "spec": {"replicas": replicas, "template": {"spec": {"selector": {}}}},
    })
}

/// Claim `c<index>` in the phase that `state` starts with; a later one is newer, and so is its pod.
/// `Surge` is a pending claim that takes only a current pod.
fn member(index: usize, state: &str) -> Member {
    let phase = state.trim_end_matches(" moving");
    let metadata = json!({
        "name": format!("c{index}"),
        "uid": format!("uid{index}"),
        "creationTimestamp": format!("2026-01-01T00:00:{index:02}Z"),
        "labels": {keys::INSTANCE_ID: "id"},
        "annotations": (phase != "Surge").then(|| json!({keys::ACCEPTS_OUTDATED: "true"})),
        "deletionTimestamp": (phase == "Deleting").then_some("2026-01-01T00:00:00Z"),
    });
    let pod = matches!(phase, "Bound" | "Outdated").then(|| view(&json!({"metadata": metadata})));
    let spec =
        json!({"selector": {}, "sourcePod": (phase != state).then(|| json!({"podName": "old"}))});
    Member {
        claim: view(&json!({"metadata": metadata, "spec": spec, "status": {"phase": phase}})),
        pod,
    }
}

fn observe(set: Value, states: &[&str]) -> Observed {
    let members = states
        .iter()
        .enumerate()
        .map(|(index, state)| member(index, state));
    Observed::new(view(&set), members.collect(), Vec::new())
}

fn writes(set: Value, phases: &[&str]) -> Vec<Write> {
    decide::plan(&observe(set, phases))
        .writes()
        .cloned()
        .collect()
}

/// `+` for a new claim, and the name of anything else that is written.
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
fn a_rollout_adds_one_claim_waits_for_it_and_drops_an_outdated_one() {
    assert_eq!(summary(set(2), &["Outdated", "Outdated"]), "+");
    assert_eq!(summary(set(2), &["Outdated", "Outdated", "Surge"]), "");
    assert_eq!(summary(set(2), &["Outdated", "Outdated", "Bound"]), "c1");
    assert_eq!(summary(set(2), &["Outdated", "Bound", "Bound"]), "c0");
    assert_eq!(summary(set(2), &["Bound", "Bound"]), "");
}

#[test]
fn only_the_claims_that_the_set_lacks_may_take_an_outdated_pod() {
    let accepts = |replicas, phases: &[&str]| -> Vec<_> {
        let accepts = |write: &Write| {
            write.body()["metadata"]["annotations"][keys::ACCEPTS_OUTDATED] == "true"
        };
        writes(set(replicas), phases).iter().map(accepts).collect()
    };
    assert_eq!(accepts(2, &["Outdated"]), [true]);
    assert_eq!(accepts(1, &["Outdated"]), [false]);
    assert_eq!(accepts(2, &["Outdated", "Surge"]), [true]);
    assert_eq!(accepts(1, &["Outdated", "Pending"]), [false]);
}

#[test]
fn scaling_in_works_while_claims_are_pending_and_takes_the_newest_first() {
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
    let id = claim["metadata"]["labels"][keys::INSTANCE_ID]
        .as_str()
        .unwrap();
    assert_eq!(
        (id.len(), &claim["metadata"]["name"]),
        (5, &json!(format!("s-{id}")))
    );
    assert_eq!(
        (
            &claim["metadata"]["labels"][keys::SET_NAME],
            &claim["spec"]["ownerName"]
        ),
        (&json!("s"), &json!("s"))
    );
    assert_eq!(writes(set(1), &[]), writes(set(1), &[]));
}

#[test]
fn a_retry_picks_the_same_name_and_a_leaving_claims_name_renews_the_salt() {
    let both = writes(set(2), &[]);
    let beside_the_first = |phase| {
        let mut observed = observe(set(2), &[phase]);
        let first = observed
            .owned
            .iter_mut()
            .chain(&mut observed.lost)
            .next()
            .unwrap();
        Arc::make_mut(&mut first.claim).metadata.name =
            both[0].body()["metadata"]["name"].as_str().map(Into::into);
        decide::plan(&observed)
            .writes()
            .cloned()
            .collect::<Vec<_>>()
    };
    assert_eq!(beside_the_first("Pending"), both[1..]);
    assert_eq!(
        beside_the_first("Deleting")
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>(),
        ["update CNClaimSet s"]
    );
}

#[test]
fn the_finalizer_comes_first_and_goes_once_the_claims_are_deleted_or_orphaned() {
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
        let status = status::status(&observe(set, &[]), &[], Timestamp::UNIX_EPOCH).unwrap();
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
    let status = status::status(&observed, &[], Timestamp::UNIX_EPOCH).unwrap();
    assert_eq!(
        [
            status.replicas,
            status.ready_replicas,
            status.updated_replicas.unwrap()
        ],
        [2, 1, 0]
    );
    assert_eq!(status::bindings(&observed).len(), 2);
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
    let status = status::status(observed, &[], Timestamp::UNIX_EPOCH).unwrap();
    conditions::find(&status.conditions, "Ready")
        .unwrap()
        .reason
        .clone()
}

#[test]
fn a_moving_claim_goes_last_of_its_phase_and_is_waited_for() {
    assert_eq!(summary(set(1), &["Bound", "Bound moving"]), "c0");
    assert_eq!(summary(set(1), &["Outdated moving", "Bound"]), "");
    assert_eq!(
        reason(&observe(set(1), &["Outdated moving", "Bound"])),
        "AwaitingMigration"
    );
    assert_eq!(
        summary(set(0), &["Bound moving", "Bound", "Pending moving"]),
        "c2 c1"
    );
}

#[test]
fn a_set_is_not_ready_while_a_bound_claim_is_not() {
    let mut observed = observe(set(1), &["Bound"]);
    assert_eq!(reason(&observed), "ClaimsBound");
    let unready = serde_json::from_value(json!([{"type": "Ready", "status": "False"}])).unwrap();
    Arc::make_mut(&mut observed.owned[0].claim)
        .status
        .as_mut()
        .unwrap()
        .conditions = unready;
    assert_eq!(reason(&observed), "ClaimsNotReady");
}

#[test]
fn each_claim_has_labels_of_its_own_and_the_selector_may_use_the_sets_name() {
    let mut labelled = set(2);
    labelled["spec"]["template"]["metadata"] =
        json!({"labels": {"app": "x"}, "annotations": {"note": "y"}});
    labelled["spec"]["selector"] = json!({"matchLabels": {"app": "x", keys::SET_NAME: "s"}});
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
            json!({"app": "x", keys::SET_NAME: "s", keys::INSTANCE_ID: id})
        );
        assert_eq!(
            metadata["annotations"],
            json!({"note": "y", keys::ACCEPTS_OUTDATED: "true"})
        );
    }
}

#[test]
fn a_claim_is_born_with_its_finalizer_only_if_this_process_will_take_that_off() {
    let is_protected = |binder| {
        let plan = decide::plan(&Observed {
            binder,
            ..observe(set(1), &[])
        });
        plan.writes().next().unwrap().body()["metadata"]["finalizers"].is_array()
    };
    let another_shard = kube::core::Expression::Exists("shard".into()).into();
    assert_eq!(
        [Some(Default::default()), Some(another_shard), None].map(is_protected),
        [true, false, false]
    );
}

#[test]
fn an_edited_selector_strands_no_claim() {
    let mut edited = set(1);
    edited["spec"]["template"]["metadata"] = json!({"labels": {"app": "new"}});
    edited["spec"]["selector"] = json!({"matchLabels": {"app": "new"}});
    assert_eq!(summary(edited.clone(), &["Bound"]), "");
    assert_eq!(summary(edited, &["Bound", "Bound"]), "c1");
}

fn orphan(metadata: Value) -> Arc<CNClaim> {
    let labels = json!({"app": "x", keys::INSTANCE_ID: "id"});
    let mut claim =
        json!({"metadata": {"name": "orphan", "labels": labels}, "spec": {"selector": {}}});
    merge(&mut claim["metadata"], &metadata);
    view(&claim)
}

#[test]
fn only_an_ownerless_claim_with_an_id_is_adopted_and_only_by_a_selector_that_names_labels() {
    let owner = json!({"apiVersion": "v", "kind": "CNClaimSet", "name": "t", "uid": "t", "controller": true});
    assert!(is_adoptable(&orphan(json!({}))));
    assert!(!is_adoptable(&orphan(json!({"ownerReferences": [owner]}))));
    assert!(!is_adoptable(&orphan(
        json!({"labels": {keys::INSTANCE_ID: null}})
    )));

    let first_write = |selector: Value| {
        let mut set = set(1);
        set["spec"]["template"]["metadata"] = json!({"labels": {"app": "x", "tier": "y"}});
        set["spec"]["selector"] = selector;
        let plan = decide::plan(&Observed::new(
            view(&set),
            Vec::new(),
            vec![orphan(json!({}))],
        ));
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

/// Claim `name`. `pod` is its node, its phase, whether it is ready and its cost; both have the same `age`.
fn ranked(name: &str, phase: &str, pod: Option<(&str, &str, bool, &str)>, age: u8) -> Member {
    let mut member = member(0, phase);
    let created = json!(format!("2026-01-01T00:{:02}:00Z", 59 - age));
    let metadata = &mut Arc::make_mut(&mut member.claim).metadata;
    (metadata.name, metadata.creation_timestamp) = (
        Some(name.into()),
        serde_json::from_value(created.clone()).unwrap(),
    );
    member.pod = pod.map(|(node, phase, ready, cost)| {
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
    member
}

#[test]
fn each_ground_for_deletion_outranks_those_after_it() {
    let healthy = Some(("n", "Running", true, "9"));
    let expected = [
        ranked("p", "", None, 1),
        ranked("o", "Pending", None, 2),
        ranked("n", "Bound", None, 0),
        ranked("j", "Bound", Some(("n", "Failed", false, "9")), 9),
        ranked("i", "Bound", Some(("n", "Deleting", true, "9")), 9),
        ranked("g", "Bound", Some(("n", "Unknown", false, "7")), 7),
        ranked("m", "Pending", healthy, 9),
        ranked("l", "Outdated moving", healthy, 9),
        ranked("k", "Bound", Some(("", "Pending", false, "9")), 9),
        ranked("h", "Bound", Some(("n", "Pending", false, "8")), 8),
        ranked("f", "Bound", Some(("n", "Running", false, "6")), 6),
        ranked("e", "Bound", Some(("n", "Running", true, "-1")), 5),
        ranked("d", "Bound", Some(("n", "Running", true, "junk")), 3),
        ranked("b", "Bound", Some(("n", "Running", true, "0")), 4),
        ranked("c", "Bound", Some(("n", "Running", true, "0")), 4),
        ranked("a", "Bound moving", Some(("", "Pending", false, "-9")), 0),
    ];
    let mut sorted: Vec<_> = expected.iter().rev().collect();
    sorted.sort_by(|a, b| order::compare(a, b));
    assert_eq!(
        sorted
            .iter()
            .map(|member| member.claim.name())
            .collect::<String>(),
        "ponjigmlkhfedbca"
    );
}

type Traits = (
    &'static str,
    Option<(&'static str, &'static str, bool, &'static str)>,
    u8,
);

/// From few values, so that ties are common.
fn any_traits() -> impl Strategy<Value = Traits> {
    let phase = select(&["", "Outdated", "Bound", "Bound", "Bound", "Bound moving"][..]);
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
    fn the_deletion_order_is_total(traits in prop::collection::vec(any_traits(), 2..12)) {
        let member = |(index, (phase, pod, age)): (usize, Traits)| ranked(&format!("c{index}"), phase, pod, age);
        let members: Vec<_> = traits.into_iter().enumerate().map(member).collect();
        // A strict order is total just if it agrees, on every pair, with the number of lesser members.
        let lesser = |than| members.iter().filter(|member| order::compare(member, than).is_lt()).count();
        let ranks: Vec<_> = members.iter().map(lesser).collect();
        for (i, j) in (0..members.len()).flat_map(|i| (0..members.len()).map(move |j| (i, j))) {
            prop_assert_eq!(order::compare(&members[i], &members[j]), ranks[i].cmp(&ranks[j]));
            prop_assert_eq!(ranks[i] == ranks[j], i == j);
        }
    }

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
    let mut members = vec![member(0, "Outdated"), member(1, "Bound")];
    let claim = Arc::make_mut(&mut members[1].claim);
    let unready = conditions::Readiness::working("PodNotReady", "it crashes");
    conditions::Editor::standard(
        &mut claim.status.as_mut().unwrap().conditions,
        None,
        Timestamp::UNIX_EPOCH,
    )
    .readiness(&unready);
    let observed = Observed::new(view(&set(2)), members, Vec::new());
    assert_eq!(decide::plan(&observed).writes().count(), 0);
    assert!(
        status::status(&observed, &[], Timestamp::UNIX_EPOCH)
            .unwrap()
            .conditions[0]
            .message
            .ends_with("claim c1: it crashes")
    );
}

#[test]
fn a_claim_whose_pod_is_dying_goes_before_an_outdated_one() {
    let mut observed = observe(set(1), &["Outdated", "Bound"]);
    observed.owned[1].pod = Some(view(
        &json!({"metadata": {"name": "p"}, "status": {"phase": "Failed"}}),
    ));
    assert!(
        decide::plan(&observed)
            .writes()
            .map(ToString::to_string)
            .eq(["delete CNClaim c1"])
    );
}

#[test]
fn a_staying_pod_is_written_only_after_the_releases_and_holds_up_no_other_write() {
    let mut pod = json!({"metadata": {"name": "p"}});
    let mut pass = |replicas, states: &[&str]| -> Vec<String> {
        let mut observed = Observed {
            counted_pod: Some(view(&pod)),
            ..observe(set(replicas), states)
        };
        observed.binder = Some(Default::default());
        for member in observed.owned.iter_mut().chain(&mut observed.lost) {
            Arc::make_mut(&mut member.claim).metadata.finalizers =
                Some(vec![crate::binder::FINALIZER.into()]);
        }
        let plan = decide::plan(&observed);
        plan.writes()
            .filter(|it| it.to_string() == "update Pod p")
            .for_each(|it| merge(&mut pod, it.body()));
        plan.writes().map(ToString::to_string).collect()
    };
    assert_eq!(pass(2, &["Bound", "Bound"]), ["update Pod p"]);
    assert_eq!(pass(2, &["Bound", "Bound"]), [""; 0]);
    assert_eq!(pass(1, &["Bound", "Bound"]), ["delete CNClaim c1"]);
    assert_eq!(pass(1, &["Bound", "Deleting"]), [""; 0]);
    assert!(matches!(&pass(1, &["Outdated"])[..], [surge] if surge.starts_with("create CNClaim")));
    assert_eq!(pass(1, &["Bound"]), ["update Pod p"]);
    assert_eq!(pass(1, &["Bound"]), [""; 0]);
}
