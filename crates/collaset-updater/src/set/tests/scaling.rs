//! Scaling and deleting a CollaSet. Each replica has an id, which a ResourceContext stores.

use super::*;

fn in_sequence(replicas: usize) -> World {
    let mut world = World::new(replicas);
    world
        .edit(
            "namingStrategy.podNamingSuffixPolicy",
            json!("PersistentSequence"),
        )
        .settle();
    world
}

#[test]
fn ids_are_stored_before_their_pods_and_the_lowest_free_is_taken() {
    let mut world = World::new(3);
    world.run_until(|world| !world.members().is_empty());
    assert_eq!(world.entries().len(), 3);
    assert_eq!(world.members()[0].steps(), ["creating"]);
    world.settle().assert_clean();
    assert_eq!(
        world.entries()[0],
        json!({"id": 0, "data": {"Owner": "s", "Revision": world.pod(0).label_value(keys::REVISION_LABEL)}})
    );
    assert_eq!(world.set()["status"]["selector"], "app=s");

    let name = world.pod(1).object_name().to_owned();
    world
        .edit("scaleStrategy.podToDelete", json!([name]))
        .edit("replicas", json!(2))
        .settle();
    assert_eq!(world.ids(), ["0", "2"]);
    assert_eq!(
        world.edit("replicas", json!(4)).settle().ids(),
        ["0", "1", "2", "3"]
    );
    assert!(
        world
            .edit("replicas", json!(0))
            .settle()
            .find("ResourceContext", "s")
            .is_none()
    );
}

#[test]
fn a_lost_pod_is_recreated_at_once_under_a_name_that_was_stored_first() {
    let mut world = World::settled(1);
    world
        .finalizers(0, &["example.com/slow"])
        .lose_pod(0)
        .run_until(|world| world.all("Pod").len() == 2);
    assert!(
        world.pod(0).object_name().ends_with(
            world.entries()[0]["data"]["drover.dev/suffix"]
                .as_str()
                .unwrap()
        )
    );
    assert_eq!(world.pod(0).steps(), ["completing"]);
    world.settle().assert_clean();
    assert_eq!(world.set()["status"]["terminatingReplicas"], 1);
}

#[test]
fn a_pod_named_by_its_id_is_recreated_only_after_the_old_pod_is_gone() {
    let mut world = in_sequence(2);
    assert_eq!(
        [
            world.pod(1).object_name(),
            world.pod(1).text("/spec/hostname")
        ],
        ["s-1"; 2]
    );
    assert_eq!(
        world
            .finalizers(1, &["example.com/slow"])
            .lose_pod(1)
            .settle()
            .ids(),
        ["0"]
    );
    world
        .patch("Pod", "s-1", json!({"metadata": {"finalizers": []}}))
        .settle()
        .assert_clean();
    assert_eq!(world.pod(1).object_name(), "s-1");
}

#[test]
fn scaling_in_deletes_unready_pods_first_and_then_the_newest() {
    let mut world = World::settled(1);
    for replicas in [2, 3] {
        world.wait(5).edit("replicas", json!(replicas)).settle();
    }
    world
        .patch_pod(
            0,
            json!({"spec": {"containers": [{"name": "c", "image": "unready"}]}}),
        )
        .settle();
    assert_eq!(world.edit("replicas", json!(2)).settle().ids(), ["1", "2"]);
    assert_eq!(world.edit("replicas", json!(1)).settle().ids(), ["1"]);
}

#[test]
fn scaling_in_drains_and_waits_for_its_own_delay() {
    let mut world = World::settled(1);
    world
        .edit("updateStrategy.operationDelaySeconds", json!(100))
        .edit("scaleStrategy.operationDelaySeconds", json!(10));
    world.edit("replicas", json!(0)).settle().wait(9).settle();
    assert!(!world.pod(0).is("Ready") && world.pod(0).steps().contains(&"preparing-to-delete"));
    world.assert_ready_condition_contains("operationDelaySeconds");
    world.wait(1).run_until(|world| world.members().is_empty());
    assert_eq!(world.entries()[0]["data"]["ScaleIn"], "true");
}

#[test]
fn raising_replicas_again_undoes_a_scale_in_at_any_point_before_the_deletion() {
    for steps in 0.. {
        let mut world = with_pvcs(1);
        let before = world.settle().uids();
        world.edit("replicas", json!(0));
        (0..steps).for_each(|_| _ = world.step());
        if world.members().is_empty() {
            return assert!(steps > 4);
        }
        world.edit("replicas", json!(1)).settle().assert_clean();
        assert_eq!((world.uids(), world.writes_like("delete")), (before, 0));
    }
}

#[test]
fn a_finished_pod_is_reported_and_replaced_once_it_is_old_enough() {
    for mut world in [World::settled(1), in_sequence(1)] {
        let before = world.uids();
        world
            .patch_pod(
                0,
                json!({"status": {"phase": "Failed", "message": "no room", "conditions": []}}),
            )
            .settle();
        world.assert_ready_condition_contains("no room");
        assert_eq!(world.uids(), before);
        world.wait(10);
        world.settle().assert_clean();
        assert_ne!(world.uids(), before);
    }
}

#[test]
fn a_listed_or_labelled_pod_is_drained_and_deleted_once() {
    for mut world in [World::settled(2), in_sequence(2)] {
        let name = world.pod(0).object_name().to_owned();
        world
            .finalizers(0, &[TRAFFIC_FINALIZER])
            .edit("scaleStrategy.podToDelete", json!([name]))
            .settle();
        world.assert_ready_condition_contains(TRAFFIC_FINALIZER);
        world
            .finalizers(0, &[])
            .settle()
            .label(1, keys::TO_DELETE_LABEL, Some(""))
            .settle()
            .assert_clean();
        assert_eq!(
            (world.writes_like("delete Pod"), world.ids()),
            (2, vec!["0", "1"])
        );
    }
}

#[test]
fn sets_that_share_a_context_change_only_their_own_entries() {
    let mut world = World::settled(2);
    world
        .add_set("t", 2)
        .patch(
            "CollaSet",
            "t",
            json!({"spec": {"scaleStrategy": {"context": "s"}}}),
        )
        .settle();
    let theirs = world.entries()[2..].to_vec();
    assert!(
        theirs
            .iter()
            .map(|entry| entry.text("/data/Owner"))
            .eq(["t", "t"])
    );
    assert_eq!(
        world.edit("replicas", json!(3)).settle().ids(),
        ["0", "1", "4"]
    );
    assert_eq!(world.delete("CollaSet", "s").settle().entries(), theirs);
}

#[test]
fn a_lost_context_is_rebuilt_from_the_pods() {
    let mut world = World::settled(2);
    let (entries, uids) = (world.entries().to_vec(), world.uids());
    world.delete("ResourceContext", "s").settle();
    assert_eq!((world.entries(), world.uids()), (&entries[..], uids));
}

#[test]
fn a_second_pod_of_an_id_is_drained_and_deleted() {
    let mut world = World::settled(1);
    let (before, double) = (world.uids(), world.pod(0).clone());
    world
        .wait(5)
        .create("Pod", "a-double", double)
        .settle()
        .assert_clean();
    assert_eq!(world.uids(), before);
}

#[test]
fn a_paused_set_starts_nothing_but_finishes_running_operations_and_recreates_a_lost_pod() {
    let mut world = World::settled(2);
    world
        .edit(MAX_UNAVAILABLE, json!(1))
        .image("b")
        .run_until(|world| world.all("Pod").iter().any(|pod| !pod.is("Ready")));
    world
        .edit("paused", json!(true))
        .edit("replicas", json!(3))
        .settle();
    assert_eq!((world.count("a"), world.count("b")), (1, 1));
    assert!(world.set().is("Paused") && !world.set().is("Ready") && !world.set().is("Reconciling"));
    assert!(world.members().iter().all(|pod| pod.is_clean()));

    world
        .lose_pod(0)
        .lose_pod(1)
        .settle()
        .edit("replicas", json!(1))
        .settle();
    assert_eq!((world.count("a"), world.count("b")), (1, 1));
    assert_eq!(world.edit("paused", json!(false)).settle().images(), ["b"]);
}

#[test]
fn a_deleted_set_drains_its_pods_frees_its_ids_and_reports_that_before_it_is_removed() {
    let mut world = World::settled(2);
    world
        .finalizers(0, &[TRAFFIC_FINALIZER])
        .delete("CollaSet", "s")
        .settle();
    assert_eq!((world.ids(), world.entries().len()), (vec!["0"], 2));
    assert_eq!(
        world.set().condition("Terminating")["reason"],
        "ReclaimingTargetsDeletion"
    );
    world.assert_ready_condition_contains(TRAFFIC_FINALIZER);
    world
        .finalizers(0, &[])
        .run_until(|world| world.set().is("Terminating"));
    assert!(world.entries().is_empty());
    assert!(world.settle().find("CollaSet", "s").is_none());
}

#[test]
fn a_set_that_is_deleted_with_orphaning_touches_no_pod() {
    let mut world = World::settled(1);
    world
        .patch(
            "CollaSet",
            "s",
            json!({"metadata": {"finalizers": [keys::SET_FINALIZER, "orphan"]}}),
        )
        .delete("CollaSet", "s");
    assert_eq!(world.edit("replicas", json!(1)).settle().writes.len(), 0);
    world.patch_pod(0, json!({"metadata": {"ownerReferences": []}}));
    world
        .patch(
            "CollaSet",
            "s",
            json!({"metadata": {"finalizers": [keys::SET_FINALIZER]}}),
        )
        .settle();
    assert!(world.find("CollaSet", "s").is_none() && world.all("Pod")[0].is_clean());
}

#[test]
fn a_sequence_scales_in_from_the_highest_ordinal_whatever_state_the_pods_are_in() {
    let mut world = in_sequence(4);
    world.wait(5).lose_pod(1).settle();
    world
        .patch_pod(
            0,
            json!({"spec": {"containers": [{"name": "c", "image": "unready"}]}}),
        )
        .settle();
    assert_eq!(
        world.lose_pod(2).edit("replicas", json!(3)).settle().ids(),
        ["0", "1", "2"]
    );
}

#[test]
fn a_set_without_replicas_has_one_pod() {
    assert_eq!(
        World::settled(3)
            .edit("replicas", Value::Null)
            .settle()
            .members()
            .len(),
        1
    );
}

#[test]
fn managed_labels_that_were_copied_into_a_template_reach_no_pod() {
    let mut world = World::new(1);
    world.edit(
        "template.metadata.labels",
        json!({keys::TO_DELETE_LABEL: "1", keys::TO_REPLACE_LABEL: "1", keys::INSTANCE_ID_LABEL: "7"}),
    );
    world.settle().assert_clean();
    assert_eq!(
        (world.ids(), world.writes_like("create Pod")),
        (vec!["0"], 1)
    );
}
