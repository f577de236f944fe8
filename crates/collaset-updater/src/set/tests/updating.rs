//! Updating a CollaSet's pods, in place or by recreating them. To drain a pod is to take it out of
//! service, and is not a node drain.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::model::traffic::{AVAILABLE_CONDITIONS_ANNOTATION, READINESS_GATE};

fn is_allowed(world: &World) -> bool {
    world
        .members()
        .iter()
        .any(|pod| pod.steps().contains(&"operate"))
}

#[test]
fn an_image_changes_in_four_writes_and_only_once_the_pod_is_unready() {
    let mut world = World::settled(1);
    let before = world.uids();
    world.image("b").settle().assert_clean();
    assert_eq!((world.uids(), world.writes_like("update Pod")), (before, 4));
    let written = world
        .pod_history
        .iter()
        .map(|pods| &pods[0])
        .find(|pod| pod.image() == "b")
        .unwrap();
    assert!(!written.is("Ready") && !written.is(READINESS_GATE));
}

#[test]
fn a_change_of_metadata_is_one_write_with_no_drain_and_no_limit() {
    let mut world = World::settled(3);
    world
        .edit(MAX_UNAVAILABLE, json!(1))
        .edit("template.metadata.labels.tier", json!("1"))
        .settle()
        .assert_clean();
    assert_eq!(
        (
            world.writes_like("update Pod"),
            world.fewest_ready(),
            world.pod(2).label_value("tier")
        ),
        (3, 3, "1")
    );
}

#[test]
fn the_policy_and_the_change_decide_whether_a_pod_survives() {
    let (image, command) = (
        json!({"image": "b"}),
        json!({"image": "b", "command": ["x"]}),
    );
    for (policy, change, deletions) in [
        ("", &image, 0),
        ("", &command, 1),
        ("Recreate", &image, 1),
        ("InPlaceOnly", &image, 0),
    ] {
        let mut world = World::settled(1);
        world
            .edit(POLICY, json!(policy))
            .container(change.clone())
            .settle()
            .assert_clean();
        assert_eq!(
            (world.writes_like("delete Pod"), world.ids(), world.images()),
            (deletions, vec!["0"], vec!["b"])
        );
    }
}

#[test]
fn in_place_only_leaves_the_pod_and_names_the_field() {
    let mut world = World::settled(1);
    world
        .edit(POLICY, json!("InPlaceOnly"))
        .container(json!({"image": "b", "command": ["x"]}))
        .settle();
    world.assert_ready_condition_contains("spec.containers[0].command cannot change in place");
    assert!(
        world.set().is("Stalled")
            && world.writes_like("update Pod") == 0
            && world.images() == ["a"]
    );
}

#[test]
fn no_more_than_max_unavailable_pods_are_down() {
    for (policy, limit, fewest) in [
        ("", json!(1), 4),
        ("", json!("30%"), 3),
        ("Recreate", json!(2), 3),
        ("", json!("100%"), 0),
    ] {
        let mut world = World::settled(5);
        world
            .edit(POLICY, json!(policy))
            .edit(MAX_UNAVAILABLE, limit)
            .image("b")
            .settle()
            .assert_clean();
        assert_eq!((world.fewest_ready(), world.count("b")), (fewest, 5));
    }
}

#[test]
fn without_a_limit_a_quarter_of_the_pods_is_down_and_at_least_one() {
    for (replicas, flags, fewest) in [
        (3, &[][..], 2),
        (7, &[], 6),
        (8, &[], 6),
        (3, &["--default-max-unavailable=2"], 1),
    ] {
        let mut world = World::with_flags(replicas, flags);
        world.settle();
        world.image("b").settle().assert_clean();
        assert_eq!(world.fewest_ready(), fewest);
    }
}

#[test]
fn a_pod_behind_a_service_drains_for_five_seconds_unless_the_set_says_otherwise() {
    let operations: [fn(&mut World) -> &mut World; 4] = [
        |world| world.image("b"),
        |world| world.container(json!({"image": "b", "command": ["x"]})),
        |world| world.edit("replicas", json!(0)),
        |world| world.label(0, keys::TO_DELETE_LABEL, Some("1")),
    ];
    for operate in operations {
        for (selected, delay, waits) in [
            ("s", Value::Null, true),
            ("other", Value::Null, false),
            ("s", json!(0), false),
        ] {
            let mut world = World::settled(1);
            let before = world.uids();
            let is_untouched = |world: &World| world.uids() == before && world.images() == ["a"];
            world.create(
                "Service",
                "web",
                json!({"spec": {"selector": {"app": selected}}}),
            );
            world
                .edit("updateStrategy.operationDelaySeconds", delay.clone())
                .edit("scaleStrategy.operationDelaySeconds", delay);
            assert_eq!(
                is_untouched(operate(&mut world).settle().wait(4).settle()),
                waits
            );
            assert!(!is_untouched(world.wait(1).settle()));
        }
    }
}

#[test]
fn the_next_template_replaces_a_canary_and_the_old_one_reverts_it() {
    let mut world = World::settled(3);
    let canary = world
        .edit(PARTITION, json!(2))
        .image("b")
        .settle()
        .images()
        .iter()
        .position(|image| *image == "b");
    // Another pod is now the one that became ready last.
    world
        .wait(5)
        .lose_pod(usize::from(canary == Some(0)))
        .settle();
    world.image("c").settle();
    assert_eq!((world.count("a"), world.count("c")), (2, 1));
    assert_eq!(world.image("a").settle().count("a"), 3);

    world
        .edit("updateStrategy.rollingUpdate.byLabel", json!({}))
        .image("b")
        .settle();
    assert_eq!(
        world
            .label(0, keys::UPDATE_INCLUDED_LABEL, Some("1"))
            .settle()
            .count("b"),
        1
    );
    assert_eq!(world.image("a").settle().count("a"), 3);
}

#[test]
fn a_bad_image_does_not_spread_to_pods_that_are_lost_unready_or_new() {
    let mut world = World::settled(4);
    let old: Vec<_> = (0..4)
        .filter(|id| world.image("bad").settle().pod(*id).image() == "a")
        .collect();
    world
        .lose_pod(old[0])
        .settle()
        .edit("replicas", json!(5))
        .settle();
    world.has_node = false;
    world
        .patch_pod(old[1], json!({"status": {"conditions": []}}))
        .settle();
    assert_eq!((world.count("a"), world.count("bad")), (4, 1));
    world.has_node = true;
    world.image("b").settle().assert_clean();
    assert_eq!(world.count("b"), 5);
}

#[test]
fn a_bad_image_stops_at_the_limit_stalls_at_the_deadline_and_is_rolled_back() {
    let mut world = World::settled(3);
    let before = world.uids();
    world
        .edit("updateStrategy.progressDeadlineSeconds", json!(60))
        .edit(MAX_UNAVAILABLE, json!(1))
        .image("bad")
        .settle();
    let stuck = world
        .members()
        .into_iter()
        .find(|pod| pod.image() == "bad")
        .unwrap()
        .object_name()
        .to_owned();
    world.assert_ready_condition_contains(&format!(
        "ImagePullBackOff: 2 of 3 pods are available, 0 updated; pod {stuck}"
    ));
    let status = &world.set()["status"];
    assert_eq!(
        json!([
            status["updatedReplicas"],
            status["updatedReadyReplicas"],
            status["availableReplicas"]
        ]),
        json!([1, null, 2])
    );
    assert_ne!(status["currentRevision"], status["updatedRevision"]);

    assert!(!world.wait(58).settle().set().is("Stalled"));
    world.wait(2);
    assert_eq!(
        world.settle().set().condition("Stalled")["reason"],
        "ProgressDeadlineExceeded"
    );
    world.image("a").settle().assert_clean();
    assert_eq!(
        (world.uids(), world.set().at("/status/lastProgressTime")),
        (before, &Value::Null)
    );
}

#[test]
fn a_pod_is_not_counted_as_running_a_revision_before_its_node_does() {
    let mut world = World::settled(1);
    world.edit("template.spec.readinessGates", json!([]));
    world
        .patch_pod(0, json!({"spec": {"readinessGates": null}}))
        .settle()
        .has_node = false;
    world
        .image("b")
        .settle()
        .assert_ready_condition_contains("container \"c\" has not started on its new image");
    let status = &world.set()["status"];
    assert_eq!(
        json!([
            status["readyReplicas"],
            status["updatedReplicas"],
            status["updatedReadyReplicas"]
        ]),
        json!([1, 1, null])
    );
}

#[test]
fn a_rollback_at_any_step_ends_clean() {
    for (delay, steps) in [0, 30]
        .into_iter()
        .flat_map(|delay| (0..20).map(move |steps| (delay, steps)))
    {
        let mut world = World::settled(1);
        world
            .edit("updateStrategy.operationDelaySeconds", json!(delay))
            .image("b");
        (0..steps).for_each(|_| _ = world.step());
        world.image("a").wait(60).settle().assert_clean();
        assert_eq!(world.images(), ["a"]);
        assert!(delay == 0 || world.pod(0).at("/status/containerStatuses/0/restartCount") == 0);
    }
}

#[test]
fn the_update_of_a_pod_that_leaves_the_rollout_is_finished_if_written_and_else_undone() {
    for (steps_on, image) in [
        (is_allowed as fn(&World) -> bool, "a"),
        (|world| world.count("b") == 1, "b"),
    ] {
        let mut world = World::settled(1);
        world
            .edit("updateStrategy.operationDelaySeconds", json!(5))
            .image("b")
            .settle()
            .wait(5)
            .run_until(steps_on);
        world.edit(PARTITION, json!(1)).settle().assert_clean();
        assert_eq!(
            (world.images(), world.entries()[0].text("/data/Revision")),
            (vec![image], world.pod(0).label_value(keys::REVISION_LABEL))
        );
    }
}

#[test]
fn a_delay_costs_no_write_and_counts_from_its_timestamp() {
    let mut world = World::settled(1);
    world
        .edit("updateStrategy.operationDelaySeconds", json!(10))
        .image("b")
        .settle();
    assert!(!world.wait(9).step());
    assert_eq!(world.wait(1).settle().images(), ["b"]);
}

#[test]
fn a_silent_node_is_waited_for_a_minute_and_a_traffic_controller_for_ever() {
    let mut world = World::settled(1);
    world.finalizers(0, &[TRAFFIC_FINALIZER]).has_node = false;
    assert_eq!(
        world
            .image("b")
            .settle()
            .finalizers(0, &[])
            .wait(58)
            .settle()
            .images(),
        ["a"]
    );
    world.assert_ready_condition_contains("waiting for it to become unready");
    world.wait(2);
    assert_eq!(world.settle().images(), ["b"]);

    let mut ungated = World::settled(1);
    ungated
        .finalizers(0, &[TRAFFIC_FINALIZER])
        .patch_pod(0, json!({"spec": {"readinessGates": null}}));
    assert_eq!(
        ungated.image("b").settle().wait(3600).settle().images(),
        ["a"]
    );
    ungated.finalizers(0, &[]).settle().assert_clean();
}

#[test]
fn an_expected_finalizer_is_waited_for_unless_its_service_does_not_select_the_pod() {
    let mut world = World::new(1);
    let expected = json!({"expectedFinalizers": {"Service/ns/web": TRAFFIC_FINALIZER}}).to_string();
    world.create(
        "Service",
        "web",
        json!({"spec": {"selector": {"app": "s"}}}),
    );
    world
        .edit(
            "template.metadata.annotations",
            json!({AVAILABLE_CONDITIONS_ANNOTATION: expected}),
        )
        .settle()
        .assert_ready_condition_contains("has yet to add the finalizer");
    world
        .patch(
            "Service",
            "web",
            json!({"spec": {"selector": {"app": "other"}}}),
        )
        .settle()
        .assert_clean();
}

#[test]
fn a_partition_leaves_that_many_pods_also_when_they_are_lost_or_new() {
    let mut world = World::settled(3);
    world
        .edit(PARTITION, json!(2))
        .image("b")
        .settle()
        .assert_clean();
    let before: Vec<_> = world.images().into_iter().map(str::to_owned).collect();
    assert_eq!(world.count("b"), 1);
    assert_eq!(
        world.lose_pod(0).lose_pod(1).lose_pod(2).settle().images(),
        before
    );
    assert_eq!(
        world
            .edit(PARTITION, json!(3))
            .edit("replicas", json!(5))
            .settle()
            .images()[3..],
        ["a", "b"]
    );
    assert_eq!(world.edit(PARTITION, json!(9)).settle().count("b"), 2);
    assert_ne!(
        world.set()["status"]["currentRevision"],
        world.set()["status"]["updatedRevision"]
    );
}

#[test]
fn a_partition_updates_unready_pods_first() {
    let mut world = World::settled(3);
    world
        .patch_pod(
            1,
            json!({"spec": {"containers": [{"name": "c", "image": "unready"}]}}),
        )
        .settle();
    assert_eq!(
        world.edit(PARTITION, json!(2)).image("b").settle().images(),
        ["a", "b", "a"]
    );
}

#[test]
fn by_label_updates_the_labelled_pods_and_removes_the_label() {
    for policy in ["", "Recreate"] {
        let mut world = World::settled(2);
        world
            .edit(POLICY, json!(policy))
            .edit("updateStrategy.rollingUpdate.byLabel", json!({}))
            .image("b")
            .settle();
        world
            .label(1, keys::UPDATE_INCLUDED_LABEL, Some("1"))
            .edit("replicas", json!(3))
            .settle()
            .assert_clean();
        assert_eq!(
            (
                world.images(),
                world.pod(1).label_value(keys::UPDATE_INCLUDED_LABEL)
            ),
            (vec!["a", "b", "a"], "")
        );
    }
}

#[test]
fn a_memory_resize_keeps_the_pods_in_service() {
    let mut world = World::new(2);
    let before = world.container(memory("1Gi")).settle().uids();
    world.container(memory("2Gi")).settle().assert_clean();
    assert_eq!((world.uids(), world.fewest_ready()), (before, 2));
    assert_eq!(
        world.pod(0).at("/spec/containers/0/resources"),
        &json!({"limits": {"memory": "2Gi"}, "requests": {"memory": "2Gi"}})
    );
}

#[test]
fn a_resize_that_the_node_refuses_falls_back_by_policy() {
    let mut world = World::new(2);
    let before = world.container(memory("1Gi")).settle().uids();
    world
        .edit(POLICY, json!("InPlaceOnly"))
        .edit(MAX_UNAVAILABLE, json!(1))
        .container(memory("1Ti"))
        .settle();
    world.assert_ready_condition_contains("(Infeasible): no room, and the policy is InPlaceOnly");
    assert_eq!((world.writes_like("delete"), world.fewest_ready()), (0, 2));
    world.container(memory("1Gi")).settle().assert_clean();
    assert_eq!(world.uids(), before);

    world
        .edit(POLICY, Value::Null)
        .container(memory("1Ti"))
        .settle()
        .assert_clean();
    assert_eq!(
        (world.writes_like("delete Pod"), world.fewest_ready()),
        (2, 1)
    );
}

#[test]
fn a_pod_of_an_unknown_revision_is_recreated() {
    let mut world = World::settled(1);
    world.label(0, keys::REVISION_LABEL, Some("lost"));
    world.edit("replicas", json!(1)).settle().assert_clean();
    assert!(world.warnings().contains("TargetCurrentRevisionNotFound"));
    assert_eq!(world.writes_like("delete Pod"), 1);
}

#[derive(Clone, Debug)]
enum Act {
    Edit(&'static str, Value),
    Image(&'static str),
    Label(usize, &'static str, Option<&'static str>),
    Lose(usize),
}

fn any_act() -> impl Strategy<Value = Act> {
    use prop::sample::select;
    prop_oneof![
        3 => select(&["a", "b", "bad", "unready"]).prop_map(Act::Image),
        1 => (0..4).prop_map(|replicas| Act::Edit("replicas", json!(replicas))),
        1 => (0..3).prop_map(|partition| Act::Edit(PARTITION, json!(partition))),
        1 => any::<bool>().prop_map(|paused| Act::Edit("paused", json!(paused))),
        2 => select(&["InPlaceIfPossible", "Recreate", "Replace"]).prop_map(|policy| Act::Edit(POLICY, json!(policy))),
        1 => select(&["slow", "fast"]).prop_map(|class| Act::Edit("volumeClaimTemplates", of_class(class))),
        1 => select(&["1Gi", "2Gi"]).prop_map(|size| Act::Edit("volumeClaimTemplates", pvc_template(size))),
        2 => (0..4_usize, select(&[keys::TO_DELETE_LABEL, keys::TO_REPLACE_LABEL]), prop::option::weighted(0.8, Just("1")))
            .prop_map(|(position, key, value)| Act::Label(position, key, value)),
        1 => (0..4_usize).prop_map(Act::Lose),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 40, ..ProptestConfig::default() })]

    #[test]
    fn a_set_gets_to_its_spec_whatever_interrupts_it(in_sequence: bool, acts in prop::collection::vec((any_act(), 0..16), 1..8)) {
        let mut world = with_disposable_pvcs(2);
        world.edit("namingStrategy.podNamingSuffixPolicy", json!(if in_sequence { "PersistentSequence" } else { "Random" }));
        world.edit(MAX_UNAVAILABLE, json!(1)).settle();
        for (act, steps) in acts {
            let pod = |position: usize| world.members().get(position).map(|pod| pod.object_name().to_owned());
            match act {
                Act::Edit(path, value) => _ = world.edit(path, value),
                Act::Image(image) => _ = world.image(image),
                Act::Label(position, key, value) => _ = pod(position).map(|name| world.patch("Pod", &name, json!({"metadata": {"labels": {key: value}}}))),
                Act::Lose(position) => _ = pod(position).map(|name| world.delete("Pod", &name)),
            }
            (0..steps).for_each(|_| _ = world.step());
        }
        world.edit("paused", json!(false)).edit(PARTITION, json!(0)).image("last").settle().assert_clean();
        let pods = world.members().len();
        prop_assert_eq!([world.count("last"), world.entries().len(), world.all("PersistentVolumeClaim").len()], [pods; 3]);
        prop_assert!(!json!([world.members(), world.entries()]).to_string().to_lowercase().contains("replace"));
    }
}

#[test]
fn a_refused_resize_that_adds_a_limit_can_be_rolled_back_in_place() {
    let mut world = World::settled(1);
    world
        .refuse(422, "no", |write| {
            write.subresource.as_deref() == Some("resize")
        })
        .edit(POLICY, json!("InPlaceOnly"))
        .container(memory("1Gi"))
        .settle();
    world.assert_ready_condition_contains("no, and the policy is InPlaceOnly");
    world.admit_all().image("a").settle().assert_clean();

    world
        .container(memory("1Gi"))
        .settle()
        .image("a")
        .settle()
        .assert_ready_condition_contains("resources.limits.memory cannot change in place");
}
