//! Tests of PodDecorations, and of the pods that they decorate.

use drover_runtime::Verb;
use serde_json::{Value, json};

use crate::{
    api::keys,
    testing::{Object, PARTITION, POLICY, World},
};

const KIND: &str = "PodDecoration";

fn decorate<'a>(world: &'a mut World, name: &str, mut spec: Value) -> &'a mut World {
    spec["selector"] = json!({"matchExpressions": [{"key": "app", "operator": "Exists"}]});
    world.create(KIND, name, json!({"spec": spec}))
}

fn sidecar(image: &str) -> Value {
    json!({"template": {"containers": [{"name": "side", "image": image}]}})
}

fn with_sidecar(replicas: usize) -> World {
    let mut world = World::new(replicas);
    decorate(&mut world, "d", sidecar("1")).settle();
    world
}

fn change(world: &mut World, spec: Value) -> &mut World {
    world.patch(KIND, "d", json!({"spec": spec}))
}

fn sidecars(world: &World) -> Vec<&str> {
    let mut images: Vec<_> = world
        .all("Pod")
        .into_iter()
        .map(|pod| pod.text("/spec/containers/0/image"))
        .collect();
    images.sort_unstable();
    images
}

fn pod_with(template: Value) -> Value {
    let mut world = World::new(1);
    world.edit(
        "template.metadata.annotations",
        json!({"kept": "own", "json": r#"{"a":1,"b":1}"#}),
    );
    world.edit(
        "template.spec.tolerations",
        json!([{"key": "k", "effect": "NoSchedule", "value": "own"}]),
    );
    world.edit("template.spec.containers", json!([{"name": "c", "image": "a", "env": [{"name": "X", "value": "own"}]}, {"name": "e", "image": "a"}]));
    decorate(&mut world, "d", json!({"template": template}))
        .settle()
        .pod(0)
        .clone()
}

#[test]
fn a_first_pod_waits_for_its_decoration_and_the_status_counts_it() {
    let world = with_sidecar(1);
    let (pod, status) = (world.pod(0), &world.get(KIND, "d")["status"]);
    let revision = status.text("/updatedRevision");
    assert_eq!(
        (
            world.writes_like("create Pod"),
            pod.label_value("poddecoration.kusionstack.io/pd-d")
        ),
        (1, revision)
    );
    assert_eq!(
        pod["metadata"]["annotations"][keys::DECORATIONS_ANNOTATION],
        json!([{"name": "d", "revision": revision}]).to_string()
    );
    assert_eq!(
        status["details"],
        json!([{"collaSet": "s", "affectedReplicas": 1, "pods": [{"name": pod.object_name(), "revision": revision}]}])
    );
    assert_eq!(
        json!([
            status["matchedPods"],
            status["injectedPods"],
            status["updatedAvailablePods"],
            status["currentRevision"]
        ]),
        json!([1, 1, 1, revision])
    );
    assert!(world.get(KIND, "d").is("Ready"));
}

#[test]
fn metadata_is_retained_overwritten_or_merged() {
    let pod = pod_with(json!({"metadata": [
        {"patchPolicy": "Retain", "annotations": {"kept": "theirs", "added": "theirs"}, "labels": {"tier": "1"}},
        {"patchPolicy": "Overwrite", "labels": {"tier": "2"}},
        {"patchPolicy": "MergePatchJson", "annotations": {"json": r#"{"b":null,"c":2}"#}},
    ]}));
    let annotations = ["kept", "added", "json"].map(|key| &pod["metadata"]["annotations"][key]);
    assert_eq!(
        (json!(annotations), pod.label_value("tier")),
        (json!(["own", "theirs", r#"{"a":1,"c":2}"#]), "2")
    );
}

#[test]
fn containers_are_patched_added_on_either_side_and_overridden_by_name() {
    let pod = pod_with(json!({
        "primaryContainers": [{"targetPolicy": "First", "image": "b", "env": [{"name": "X", "value": "theirs"}]}],
        "containers": [{"name": "after", "image": "1", "injectPolicy": "AfterPrimaryContainer"}, {"name": "before", "image": "1"}, {"name": "e", "image": "1"}],
    }));
    let containers = pod.list("/spec/containers");
    assert!(
        containers
            .iter()
            .map(|container| [container.text("/name"), container.text("/image")])
            .eq([["before", "1"], ["c", "b"], ["e", "1"], ["after", "1"]])
    );
    assert_eq!(
        (&containers[1]["env"], &containers[3]["injectPolicy"]),
        (&json!([{"name": "X", "value": "theirs"}]), &Value::Null)
    );
}

#[test]
fn placement_is_applied_and_tolerations_go_by_key_and_effect_in_a_stable_order() {
    let tolerations = json!([{"key": "k", "effect": "NoSchedule", "value": "theirs"}, {"key": "k", "effect": "NoExecute"}, {"key": "a"}]);
    let terms = json!([{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}]);
    let pod = pod_with(
        json!({"tolerations": tolerations, "runtimeClassName": "fast", "affinity": {"nodeSelectorTerms": terms}}),
    );
    assert_eq!(
        (
            &pod["spec"]["tolerations"],
            pod.text("/spec/runtimeClassName")
        ),
        (&tolerations, "fast")
    );
    assert_eq!(
        pod.at(
            "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms"
        ),
        &terms
    );
}

#[test]
fn the_highest_weight_wins() {
    let mut world = World::new(1);
    for (name, weight) in [("a", 2), ("b", 1)] {
        decorate(
            &mut world,
            name,
            json!({"weight": weight, "template": {"primaryContainers": [{"image": format!("of-{name}")}]}}),
        );
    }
    assert_eq!(world.settle().images(), ["of-a"]);
}

#[test]
fn a_new_image_goes_in_place_whatever_the_sets_partition() {
    let mut world = with_sidecar(2);
    let before = world.edit(PARTITION, json!(2)).image("b").settle().uids();
    change(&mut world, sidecar("2")).settle().assert_clean();
    assert_eq!(
        (sidecars(&world), world.images(), world.uids()),
        (vec!["2", "2"], vec!["a", "a"], before)
    );
}

#[test]
fn a_partition_holds_pods_back_across_sets_and_a_lost_pod_keeps_its_place() {
    let mut world = with_sidecar(2);
    world.add_set("t", 2).settle();
    change(
        &mut world,
        json!({"updateStrategy": {"rollingUpdate": {"partition": 3}}}),
    );
    assert_eq!(
        sidecars(change(&mut world, sidecar("2")).settle()),
        ["1", "1", "1", "2"]
    );
    assert_eq!(
        sidecars(world.lose_pod(0).lose_pod(1).settle()),
        ["1", "1", "1", "2"]
    );
    let decoration = world.get(KIND, "d");
    assert!(
        decoration.is("Ready")
            && decoration["status"]["currentRevision"] != decoration["status"]["updatedRevision"]
    );
}

#[test]
fn a_selector_chooses_the_pods_to_update() {
    let mut world = with_sidecar(2);
    change(
        &mut world,
        json!({"updateStrategy": {"rollingUpdate": {"selector": {"matchLabels": {keys::INSTANCE_ID_LABEL: "1"}}}}}),
    );
    change(&mut world, sidecar("2"))
        .settle()
        .lose_pod(1)
        .settle();
    assert_eq!(
        [0, 1].map(|id| world.pod(id).text("/spec/containers/0/image")),
        ["1", "2"]
    );
}

#[test]
fn no_selector_matches_no_pod_in_the_status_either() {
    let mut world = World::new(1);
    world
        .create(KIND, "d", json!({"spec": sidecar("1")}))
        .settle();
    assert_eq!(
        (
            sidecars(&world),
            world.get(KIND, "d").at("/status/matchedPods")
        ),
        (vec!["a"], &Value::Null)
    );
}

#[test]
fn a_deleted_decoration_stays_until_no_pod_has_it_and_says_which_does() {
    let mut world = with_sidecar(1);
    world
        .edit(POLICY, json!("InPlaceOnly"))
        .delete(KIND, "d")
        .settle();
    let message = world.get(KIND, "d").condition("Ready").text("/message");
    assert!(
        message.contains(world.pod(0).object_name()) && message.contains("InPlaceOnly"),
        "{message}"
    );
    world.edit(POLICY, Value::Null).settle().assert_clean();
    assert_eq!((world.find(KIND, "d"), sidecars(&world)), (None, vec!["a"]));
}

#[test]
fn a_missing_revision_is_named_and_one_that_a_pod_has_is_not_pruned() {
    let mut world = with_sidecar(2);
    let by_id = |id: &str| json!({"historyLimit": 1, "updateStrategy": {"rollingUpdate": {"selector": {"matchLabels": {keys::INSTANCE_ID_LABEL: id}}}}});
    change(change(&mut world, by_id("1")), sidecar("2")).settle();
    let held = world
        .pod(1)
        .label_value("poddecoration.kusionstack.io/pd-d")
        .to_owned();
    change(&mut world, by_id("none"));
    ["3", "4", "5"]
        .into_iter()
        .for_each(|image| _ = change(&mut world, sidecar(image)).settle());
    assert_eq!(world.all("ControllerRevision").len(), 1 + 4);
    world
        .delete("ControllerRevision", &held)
        .image("b")
        .settle()
        .assert_ready_condition_contains(&held);
}

#[test]
fn an_invalid_decoration_changes_no_pod_and_names_its_field() {
    let cases = [
        (
            json!({"primaryContainers": [{"targetPolicy": "ByName"}]}),
            "primaryContainers[0].name",
        ),
        (
            json!({"metadata": [{"patchPolicy": "MergePatchJson", "labels": {"a": "1"}}]}),
            "metadata[0].labels",
        ),
        (
            json!({"containers": [{"image": "2"}]}),
            "containers[0].name",
        ),
    ];
    for (template, field) in cases {
        let mut world = with_sidecar(1);
        change(
            world.edit("replicas", json!(2)),
            json!({"template": template}),
        )
        .settle()
        .assert_clean();
        assert!(
            world
                .get(KIND, "d")
                .condition("Stalled")
                .text("/message")
                .contains(field)
        );
        assert_eq!(sidecars(&world), ["1", "1"]);

        let mut world = World::new(1);
        decorate(&mut world, "d", json!({"template": template}))
            .settle()
            .assert_clean();
        assert!(world.get(KIND, "d").is("Stalled"));
        assert_eq!(sidecars(&world), ["a"]);
    }
}

#[test]
fn a_decoration_for_a_label_that_admission_adds_recreates_each_pod_only_once() {
    let mut world = World::settled(1);
    let mut spec = sidecar("1");
    spec["selector"] = json!({"matchLabels": {"admitted": "yes"}});
    world
        .create(KIND, "d", json!({"spec": spec}))
        .label(0, "admitted", Some("yes"));
    world
        .edit("replicas", json!(1))
        .run_until(|world| world.writes_like("create Pod") == 1);
    world
        .label(0, "admitted", Some("yes"))
        .settle()
        .assert_clean();
    assert_eq!(
        (sidecars(&world), world.writes_like("create Pod")),
        (vec!["1"], 1)
    );
}

#[test]
fn a_decoration_that_has_never_worked_keeps_no_lost_pod_from_coming_back() {
    let mut world = World::settled(1);
    decorate(&mut world, "d", json!({"template": {"containers": [{}]}}))
        .settle()
        .lose_pod(0)
        .settle()
        .assert_clean();
}

#[test]
fn reverting_a_decoration_reverts_its_canary() {
    let mut world = with_sidecar(3);
    change(
        &mut world,
        json!({"updateStrategy": {"rollingUpdate": {"partition": 2}}}),
    )
    .settle();
    assert_eq!(
        sidecars(change(&mut world, sidecar("2")).settle()),
        ["1", "1", "2"]
    );
    assert_eq!(
        sidecars(change(&mut world, sidecar("1")).settle()),
        ["1"; 3]
    );
}

#[test]
fn a_bad_sidecar_does_not_spread_to_a_pod_that_is_lost() {
    let mut world = with_sidecar(4);
    change(&mut world, sidecar("bad")).settle();
    let sound = (0..4).find(|id| world.pod(*id).is("Ready")).unwrap();
    assert_eq!(
        sidecars(world.lose_pod(sound).settle()),
        ["1", "1", "1", "bad"]
    );
}

#[test]
fn a_refused_sidecar_does_not_delay_the_pods_of_another_decoration() {
    let mut world = World::new(2);
    for (name, id) in [("a", "0"), ("b", "1")] {
        let mut spec = sidecar(name);
        spec["selector"] = json!({"matchLabels": {keys::INSTANCE_ID_LABEL: id}});
        world.create(KIND, name, json!({"spec": spec}));
    }
    assert_eq!(sidecars(world.settle()), ["a", "b"]);
    world.refuse(403, "not this sidecar", |write| {
        write.kind == "Pod"
            && write.verb == Verb::Create
            && write.object.text("/spec/containers/0/image") == "a"
    });
    assert_eq!(sidecars(world.lose_pod(0).lose_pod(1).settle()), ["b"]);
}
