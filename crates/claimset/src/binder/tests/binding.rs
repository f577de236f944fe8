use drover_core::conditions;
use drover_runtime::{Failure, Refusal};
use serde_json::{Value, json};

use crate::{
    api::keys,
    binder::{decide, status},
    testing::{EPOCH, World, annotations, deleted, labels, of_template},
};

fn plain() -> World {
    World::bound(json!({}), json!({}))
}

fn held_by(claim: &str) -> Value {
    labels(json!({keys::PHASE: "Bound", keys::CLAIMED_BY: claim}))
}

#[test]
fn a_binding_takes_four_writes_and_then_rests() {
    let spec = json!({"ownerName": "me", "cnLabels": [{"key": "z"}, {"key": "y"}]});
    let mut world = World::bound(spec, labels(json!({keys::POOL_NAME: "warm"})));
    assert_eq!(
        (world.state("p"), world.label("p", keys::OWNER)),
        ("Bound a".into(), "me")
    );
    let (spec, status) = (&world.json("a")["spec"], &world.json("a")["status"]);
    assert_eq!(
        [&spec["podName"], &spec["nodeName"], &spec["poolName"]],
        ["p", "n", "warm"]
    );
    assert_eq!(
        [&status["store"]["labels"][0]["key"], &status["podIP"]],
        ["y", "ip-p"]
    );
    assert_eq!(
        (world.says("a"), world.label("a", keys::POOL_NAME)),
        ("Bound p Bound".into(), "warm")
    );
    world.second = 99;
    assert_eq!(world.reconcile("a"), "");
}

#[test]
fn only_a_live_ready_current_matching_pod_is_taken_and_a_waiting_claim_has_its_pools_label() {
    let unfit = [
        json!({"status": {"conditions": []}}),
        json!({"status": {"phase": "Failed"}}),
        deleted(),
        labels(json!({keys::OUTDATED: ""})),
        labels(json!({"pool": "b"})),
        labels(json!({keys::POOL_NAME: "cold"})),
        labels(json!({keys::PHASE: "Draining"})),
        labels(json!({keys::PHASE: "Unknown"})),
        labels(json!({"matrixorigin.io/component": "CNSet"})),
        json!({"metadata": {"labels": null}}),
    ];
    let mut world = World::default();
    world.add_claim("a", json!({"poolName": "warm"}));
    for (index, patch) in unfit.into_iter().enumerate() {
        let name = format!("p{index}");
        world
            .add_pod(&name, labels(json!({keys::POOL_NAME: "warm"})))
            .edit(&name, patch);
    }
    assert_eq!(world.reconcile("a"), "a status");
    assert_eq!(
        (world.says("a"), world.label("a", keys::POOL_NAME)),
        ("Pending - NoIdlePod".into(), "warm")
    );
    assert_eq!(
        world
            .add_pod("fit", labels(json!({keys::POOL_NAME: "warm"})))
            .reconcile("a"),
        "fit a status"
    );
}

#[test]
fn the_last_owners_pod_is_preferred_and_then_the_oldest_by_its_whole_timestamp() {
    let created =
        |time: &str| json!({"metadata": {"creationTimestamp": format!("1970-01-01T00:{time}Z")}});
    let mut pool = World::default();
    pool.add_pod("new", created("02:01"))
        .add_pod("old", created("01:59"))
        .add_pod("mine", created("03:00"));
    pool.edit("mine", labels(json!({keys::LAST_OWNER: "me"})));
    assert_eq!(
        pool.clone()
            .add_claim("a", json!({"ownerName": "me"}))
            .reconcile("a"),
        "a mine a status"
    );
    assert_eq!(
        pool.add_claim("a", json!({})).reconcile("a"),
        "a old a status"
    );
}

#[test]
fn a_pod_that_one_claim_names_is_not_given_to_another() {
    let mut world = World::default();
    world
        .add_pod("p", json!({}))
        .add_claim("a", json!({}))
        .add_claim("b", json!({"podName": "p"}));
    assert_eq!(
        [world.reconcile("a"), world.reconcile("b")],
        ["a status", "b p b status"]
    );
}

#[test]
fn an_interrupted_binding_is_resumed_and_a_second_pod_released() {
    let mut world = World::default();
    world
        .add_pod("idle", json!({}))
        .add_pod("p1", held_by("a"))
        .add_pod("p2", held_by("a"));
    world.add_claim("a", json!({})).reconcile("a");
    assert_eq!(
        ["idle", "p1", "p2"].map(|pod| world.state(pod)),
        ["Idle", "Bound a", "Draining"]
    );
    assert_eq!(world.says("a"), "Bound p1 Bound");
}

#[test]
fn naming_anothers_pod_does_not_take_it_nor_does_sharing_its_holders_name() {
    let mut world = plain();
    assert_eq!(
        world.add_claim("b", json!({"podName": "p"})).reconcile("b"),
        "b status"
    );
    assert_eq!(world.says("b"), "Pending - PodClaimed");

    world
        .remove("b")
        .add_claim("a", json!({}))
        .edit("a", json!({"metadata": {"uid": "later"}}));
    assert_eq!(
        [world.reconcile("a"), world.says("a")],
        ["a status", "Pending - NoIdlePod"]
    );
}

#[test]
fn the_status_follows_the_pod_and_lost_is_final() {
    let mut world = plain();
    for (patch, says) in [
        (labels(json!({keys::OUTDATED: "y"})), "Outdated p Outdated"),
        (labels(json!({keys::OUTDATED: null})), "Bound p Bound"),
        (json!({"status": {"conditions": []}}), "Bound p PodNotReady"),
        (json!({"status": {"phase": "Failed"}}), "Lost - PodEnded"),
        (json!({"status": {"phase": "Running"}}), "Lost - PodEnded"),
    ] {
        world.edit("p", patch).reconcile("a");
        assert_eq!(world.says("a"), says);
    }
    assert_eq!(
        (
            &world.json("a")["spec"]["podName"],
            &world.json("a")["status"]["podIP"]
        ),
        (&json!("p"), &Value::Null)
    );
    // Another binder blanks the name of a pod that is gone.
    world
        .add_pod("idle", json!({}))
        .edit("a", json!({"spec": {"podName": null}}))
        .reconcile("a");
    assert_eq!(
        [world.says("a"), world.state("idle")],
        ["Lost - PodEnded", "Idle"]
    );
}

#[test]
fn a_vanished_or_replaced_pod_is_lost_at_once_and_one_never_seen_after_a_grace() {
    let harms: [fn(&mut World) -> &mut World; 4] = [
        |world| world.remove("p"),
        |world| world.edit("p", deleted()),
        |world| world.add_pod("p", json!({})),
        |world| world.edit("p", labels(json!({keys::PHASE: "Draining"}))),
    ];
    for harm in harms {
        let mut world = plain();
        assert_eq!(
            [harm(&mut world).reconcile("a"), world.says("a")],
            ["status", "Lost - PodGone"]
        );
    }
    let mut world = World::default();
    world.add_claim("a", json!({"podName": "p"})).reconcile("a");
    assert_eq!(
        (world.says("a"), world.wait_for_deadline("a")),
        ("Pending - PodGone".into(), 11)
    );
    assert_eq!(
        [world.reconcile("a"), world.says("a")],
        ["status", "Lost - PodGone"]
    );
}

#[test]
fn a_spec_that_cannot_work_takes_no_pod_and_names_its_field() {
    let cases = [
        (
            json!({"selector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}}),
            "spec.selector: ",
        ),
        (json!({"ownerName": "a b"}), "spec.ownerName: "),
        (json!({"poolName": "a,b"}), "spec.poolName: "),
        (
            json!({"additionalPodLabels": {"a b": "c"}}),
            "spec.additionalPodLabels[a b]: is not",
        ),
        (
            json!({"additionalPodLabels": {"a": "b c"}}),
            "spec.additionalPodLabels[a]: must",
        ),
        (
            json!({"additionalPodLabels": {keys::OUTDATED: "y"}}),
            "spec.additionalPodLabels[matrixorigin",
        ),
        (
            json!({"cnLabels": [{"key": "x".repeat(70_000)}]}),
            "the size of spec",
        ),
    ];
    for (spec, start) in cases {
        let mut world = World::default();
        world
            .add_pod("p", json!({}))
            .add_claim("a", spec)
            .add_claim("b", json!({}));
        assert_eq!(
            [world.reconcile("a"), world.reconcile("b")],
            ["status", "b p b status"]
        );
        let status = world.observe("a").claim.status.clone().unwrap();
        assert!(
            conditions::find(&status.conditions, "Stalled")
                .unwrap()
                .message
                .starts_with(start),
            "{status:?}"
        );
    }
}

#[test]
fn a_claim_that_is_refused_keeps_its_pod_and_still_notices_its_loss() {
    let mut world = plain();
    world
        .edit("a", json!({"spec": {"ownerName": "a b"}}))
        .reconcile("a");
    assert_eq!(world.says("a"), "Bound p InvalidSpec");
    world.remove("p").reconcile("a");
    assert_eq!(world.says("a"), "Lost - PodGone");
}

#[test]
fn only_a_refusal_costs_a_claim_its_place_and_not_an_outage() {
    let mut world = World::default();
    let observed = world
        .add_pod("p", json!({}))
        .add_claim("a", json!({}))
        .observe("a");
    let plan = decide::plan(&observed, world.now());
    for (refusal, reason) in [
        (Refusal::Forbidden, "BindRefused"),
        (Refusal::Transient, "FailedUpdate"),
        (Refusal::Unauthorized, "FailedUpdate"),
    ] {
        let failure = Failure::new(plan.writes().next().unwrap(), "no", refusal);
        assert_eq!(
            status::status(&observed, &[failure], world.now())
                .unwrap()
                .conditions[0]
                .reason,
            reason
        );
    }
}

#[test]
fn a_pod_of_matrixone_and_its_claim_are_left_alone() {
    let mut world = World::default();
    world
        .add_pod("p", held_by("a"))
        .edit("p", labels(json!({"matrixorigin.io/component": "CNSet"})));
    let finalizer = json!({"metadata": {"finalizers": ["matrixorigin.io/cn-claim-manager"]}});
    for name in ["a", "b"] {
        assert_eq!(
            world
                .add_claim(name, json!({"podName": "p"}))
                .edit(name, finalizer.clone())
                .reconcile(name),
            ""
        );
    }
    assert_eq!(world.edit("a", deleted()).reconcile("a"), "");
    assert_eq!(
        world.edit("b", deleted()).reconcile("b"),
        "b",
        "it only names the pod"
    );
}

#[test]
fn a_release_undoes_exactly_what_the_binding_did_before_the_finalizer_goes() {
    let additional =
        json!({"tier": "gold", "extra": "1", "dropped": "1", keys::CLAIMED_BY: "forged"});
    let spec = json!({"ownerName": "me", "additionalPodLabels": additional});
    let mut world = World::bound(spec, labels(json!({"tier": "plain"})));
    assert_eq!(
        (world.label("p", "tier"), world.state("p")),
        ("gold", "Bound a".into())
    );
    world.edit("a", labels(json!({keys::SET_NAME: "s"})));
    world
        .edit(
            "a",
            json!({"spec": {"additionalPodLabels": {"dropped": null}}}),
        )
        .reconcile("a");
    assert_eq!(
        [
            world.label("p", "dropped"),
            world.label("p", keys::SET_NAME)
        ],
        ["", "s"]
    );

    assert_eq!(world.edit("a", deleted()).reconcile("a"), "p a");
    let metadata = &world.json("p")["metadata"];
    assert_eq!(
        metadata["labels"],
        json!({"pool": "a", "tier": "plain", keys::PHASE: "Draining", keys::LAST_OWNER: "me"})
    );
    assert_eq!(metadata["annotations"], json!({keys::RECLAIMED_AT: EPOCH}));
}

#[test]
fn a_deleted_claim_hands_its_pod_to_one_that_names_it_unless_the_pod_serves_once() {
    let heir_of = |pod: Value| {
        let mut world = World::bound(
            json!({"ownerName": "me", "additionalPodLabels": {"mine": "1"}}),
            pod,
        );
        world.add_claim("b", json!({"podName": "p"})).reconcile("b");
        assert_eq!(world.edit("a", deleted()).reconcile("a"), "p a");
        world.reconcile("b");
        assert_eq!(
            [world.label("p", "mine"), world.label("p", keys::LAST_OWNER)],
            ["", "me"]
        );
        [world.state("p"), world.says("b")]
    };
    assert_eq!(heir_of(json!({})), ["Bound b", "Bound p Bound"]);
    assert_eq!(
        heir_of(annotations(json!({keys::DELETE_ON_RECLAIM: ""}))),
        ["Draining", "Pending - PodUnavailable"]
    );
    assert_eq!(
        heir_of(of_template("v1")),
        ["Draining", "Pending - PodUnavailable"]
    );
}
