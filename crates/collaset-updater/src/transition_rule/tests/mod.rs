//! Tests of PodTransitionRules, and of the pods that wait for them.

mod webhooks;

use serde_json::{Value, json};

use crate::testing::{MAX_UNAVAILABLE, Object, POLICY, World};

const KIND: &str = "PodTransitionRule";

fn rule<'a>(world: &'a mut World, name: &str, mut rule: Value) -> &'a mut World {
    rule["name"] = json!("r");
    world.create(
        KIND,
        name,
        json!({"spec": {"selector": {"matchLabels": {"app": "s"}}, "rules": [rule]}}),
    )
}

fn one_at_a_time() -> Value {
    json!({"availablePolicy": {"maxUnavailableValue": 1}})
}

fn approval() -> Value {
    json!({"labelCheck": {"requires": {"matchLabels": {"approved": "yes"}}}})
}

#[test]
fn an_available_policy_paces_any_kind_of_update() {
    let policies = [
        (json!({"maxUnavailableValue": 1}), 3),
        (json!({"maxUnavailableValue": "30%"}), 2),
        (json!({"minAvailableValue": "80%"}), 3),
        (
            json!({"maxUnavailablePolicy": {"expFunc": {"pow": "0.5"}}}),
            2,
        ),
    ];
    for ((policy, fewest), upgrade) in policies.into_iter().zip(["Recreate", "", "Recreate", ""]) {
        let mut world = World::settled(4);
        rule(&mut world, "p", json!({"availablePolicy": policy}))
            .edit(POLICY, json!(upgrade))
            .edit(MAX_UNAVAILABLE, json!("100%"))
            .image("b")
            .settle()
            .assert_clean();
        assert_eq!(
            (world.fewest_ready(), world.count("b")),
            (fewest, 4),
            "{policy}"
        );
    }
}

#[test]
fn a_held_pod_serves_on_and_both_statuses_say_why_and_a_rollback_passes() {
    let mut world = World::settled(2);
    rule(&mut world, "p", one_at_a_time())
        .edit(MAX_UNAVAILABLE, json!("100%"))
        .image("unready")
        .settle();
    let status = &world.get(KIND, "p")["status"];
    assert_eq!(
        (status.list("/targets").len(), status.list("/details").len()),
        (2, 1)
    );
    assert_eq!(
        status.at("/details/0/rejectInfo"),
        &json!([{"ruleName": "r", "reason": "1 of 2 pods are unavailable, and the most allowed is 1"}])
    );
    assert!(world.get("Pod", status.text("/details/0/name")).is("Ready"));
    world.image("a").settle().assert_clean();
}

#[test]
fn a_label_check_holds_until_the_label_is_there_at_either_stage() {
    for (stage, image) in [("PreCheck", "a"), ("PostCheck", "b")] {
        let (mut world, mut check) = (World::settled(1), approval());
        check["stage"] = json!(stage);
        rule(&mut world, "p", check)
            .image("b")
            .settle()
            .assert_ready_condition_contains(
                "PodTransitionRule p holds it: its labels do not match approved=yes",
            );
        assert_eq!(
            (world.pod(0).image(), world.pod(0).is("Ready")),
            (image, image == "a")
        );
        world
            .label(0, "approved", Some("yes"))
            .settle()
            .assert_clean();
    }
}

#[test]
fn a_rule_does_not_block_a_pod_or_an_operation_that_it_does_not_apply_to() {
    let skip =
        json!({"podtransitionrule.kusionstack.io/skip-rule-conditions": r#"{"skipRules":["r"]}"#});
    let cases = [
        (json!({"disabled": true}), json!({})),
        (json!({"conditions": ["scale-in"]}), json!({})),
        (
            json!({"filter": {"labelSelector": {"matchLabels": {"tier": "other"}}}}),
            json!({}),
        ),
        (json!({}), skip),
    ];
    for (mut check, annotations) in cases {
        json_patch::merge(&mut check, &approval());
        let mut world = World::settled(1);
        rule(&mut world, "p", check)
            .patch_pod(0, json!({"metadata": {"annotations": annotations}}))
            .image("b")
            .settle()
            .assert_clean();
    }
}

#[test]
fn a_rule_that_cannot_be_evaluated_holds_the_pod_and_says_so() {
    let cases = [
        (
            json!({"webhook": {}}),
            "spec.rules[0].webhook.clientConfig: is required",
        ),
        (
            json!({"availablePolicy": {"minAvailableValue": "most"}}),
            "minAvailableValue: must be a number",
        ),
        (json!({"stage": "Sometime"}), "spec.rules[0].stage"),
    ];
    for (check, part) in cases {
        let mut world = World::settled(1);
        rule(&mut world, "p", check)
            .image("b")
            .settle()
            .assert_ready_condition_contains(part);
        assert!(
            world.get(KIND, "p").is("Stalled")
                && world.pod(0).is("Ready")
                && world.images() == ["a"]
        );
        world.delete(KIND, "p").settle().assert_clean();
    }
}

#[test]
fn a_pod_that_another_rule_blocks_does_not_count_against_an_availability_limit() {
    let mut world = World::settled(3);
    rule(
        rule(rule(&mut world, "a", one_at_a_time()), "b", approval()),
        "c",
        one_at_a_time(),
    )
    .image("b")
    .settle();
    for id in [2, 0, 1] {
        assert_eq!(
            world
                .label(id, "approved", Some("yes"))
                .settle()
                .pod(id)
                .image(),
            "b"
        );
    }
    world.assert_clean();
}

#[test]
fn pods_that_pass_a_rule_together_still_keep_to_max_unavailable() {
    let mut world = World::settled(3);
    rule(&mut world, "p", approval()).image("b").settle();
    (0..3).for_each(|id| _ = world.label(id, "approved", Some("yes")));
    world.settle().assert_clean();
    assert_eq!((world.fewest_ready(), world.count("b")), (2, 3));
}
