//! Invalid CollaSet specs. The CRD of KusionStack, the project that defines the API, accepts them.

use super::*;

#[test]
fn a_spec_from_which_no_pod_can_be_made_touches_none_and_names_its_field() {
    let cases = [
        ("selector", Value::Null, "spec.selector: is required"),
        (
            "selector.matchExpressions",
            json!([{"key": "a", "operator": "Near"}]),
            "spec.selector: ",
        ),
        (
            "selector.matchExpressions",
            json!([{"key": keys::REVISION_LABEL, "operator": "DoesNotExist"}]),
            "spec.selector: must not use the label",
        ),
        ("scaleStrategy.context", json!("../x"), "context: must be"),
        (
            "namingStrategy.podNamingSuffixPolicy",
            json!("Sequence"),
            "podNamingSuffixPolicy: must be",
        ),
    ];
    for (field, value, part) in cases {
        let mut world = World::settled(1);
        world
            .edit("replicas", json!(0))
            .edit(field, value)
            .settle()
            .assert_ready_condition_contains(part);
        assert!(
            world.set().is("Stalled") && world.writes.is_empty(),
            "{field}"
        );
    }
}

/// A field, an invalid value, a part of the error, and whether the set still updates and scales in.
fn invalid_fields() -> [(&'static str, Value, &'static str, (bool, bool)); 12] {
    let (no_update, no_scale_in, both) = ((false, true), (true, false), (true, true));
    [
        (
            "template.spec",
            json!([]),
            "spec.template.spec: ",
            no_update,
        ),
        (
            "template.metadata.labels.app",
            json!("other"),
            "spec.selector: does not match",
            no_update,
        ),
        (
            "volumeClaimTemplates",
            json!([{}]),
            "spec.volumeClaimTemplates[0].metadata.name",
            no_update,
        ),
        (
            MAX_UNAVAILABLE,
            json!(0),
            "maxUnavailable: must not be 0",
            no_update,
        ),
        (
            MAX_UNAVAILABLE,
            json!("1"),
            "maxUnavailable: must be a number",
            no_update,
        ),
        (
            PARTITION,
            json!(-1),
            "partition: must be a number or a percentage such as 25%, and not negative",
            no_update,
        ),
        (
            POLICY,
            json!("Sometimes"),
            "podUpgradePolicy: must be",
            no_update,
        ),
        (
            "updateStrategy.operationDelaySeconds",
            json!(-1),
            "updateStrategy.operationDelaySeconds",
            no_update,
        ),
        (
            "scaleStrategy.operationDelaySeconds",
            json!(-1),
            "scaleStrategy.operationDelaySeconds",
            no_scale_in,
        ),
        (
            "scaleStrategy",
            json!({"podToDelete": ["p"], "podToInclude": ["p"]}),
            "\"p\" is also",
            no_scale_in,
        ),
        (
            RETENTION,
            json!({"whenScaled": "delete"}),
            "whenScaled: must be Retain or Delete",
            both,
        ),
        (
            PVC_POLICY,
            json!("recreate"),
            "claimUpdatePolicy: must be Patch or Recreate",
            both,
        ),
    ]
}

#[test]
fn an_invalid_field_stops_only_what_it_governs() {
    for (field, value, part, (updates, scales_in)) in invalid_fields() {
        let mut world = with_pvcs(2);
        world
            .settle()
            .image("b")
            .edit(field, value)
            .settle()
            .assert_ready_condition_contains(part);
        assert_eq!(world.count("b"), if updates { 2 } else { 0 }, "{field}");
        assert_eq!(
            world.lose_pod(0).edit("replicas", json!(3)).settle().ids(),
            ["0", "1", "2"],
            "{field}"
        );
        assert_eq!(
            world.edit("replicas", json!(1)).settle().members().len() == 1,
            scales_in,
            "{field}"
        );
        assert!(
            world.set().is("Stalled") && world.all(PVC).len() == 3,
            "{field}"
        );
        assert_eq!(
            world.set()["status"]["observedGeneration"],
            world.set()["metadata"]["generation"]
        );
    }
}

#[test]
fn invalid_replicas_keep_the_pods_that_the_set_has() {
    for (replicas, part) in [(10_001, "spec.replicas is 10001"), (-1, "spec.replicas: ")] {
        let mut world = World::settled(2);
        world
            .edit("replicas", json!(replicas))
            .lose_pod(0)
            .image("b")
            .settle()
            .assert_ready_condition_contains(part);
        assert_eq!(world.images(), ["b", "b"]);
    }
}

#[test]
fn a_new_set_with_an_invalid_template_is_stalled() {
    let mut world = World::new(1);
    world
        .edit("template", Value::Null)
        .settle()
        .assert_ready_condition_contains("spec.template: is required");
    assert!(world.set().is("Stalled") && world.writes.is_empty());
}

#[test]
fn a_changed_selector_leaves_no_pod_behind() {
    let mut world = World::settled(2);
    let before = world.uids();
    world
        .edit("selector.matchLabels.tier", json!("1"))
        .settle()
        .assert_ready_condition_contains("does not match");
    world
        .edit("template.metadata.labels.tier", json!("1"))
        .settle()
        .assert_clean();
    assert_eq!(
        (
            world.uids(),
            world.all("Pod").len(),
            world.pod(0).label_value("tier")
        ),
        (before, 2, "1")
    );
}

#[test]
fn a_misspelt_field_in_a_stored_revision_changes_nothing_for_its_pods() {
    let mut world = World::new(1);
    let before = world
        .edit("template.metadata.lables", json!({"a": "1"}))
        .settle()
        .uids();
    assert_eq!(
        (world.all("ControllerRevision").len(), world.settle().uids()),
        (1, before)
    );
    world.lose_pod(0).settle().assert_clean();
}
