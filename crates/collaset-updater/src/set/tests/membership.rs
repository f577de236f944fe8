//! Running pods that join or leave a CollaSet.

use super::*;

fn is_orphan(object: &Value) -> bool {
    object.list("/metadata/ownerReferences").is_empty()
        && object.label_value(keys::ORPHANED_LABEL) == "true"
}

#[test]
fn a_pod_that_stops_matching_leaves_the_set_in_service_and_is_replaced() {
    let mut world = World::settled(1);
    let name = world.pod(0).object_name().to_owned();
    world
        .finalizers(0, &[TRAFFIC_FINALIZER])
        .image("b")
        .settle()
        .label(0, "app", Some("debug"))
        .settle()
        .assert_clean();
    let stray = world.get("Pod", &name);
    assert!(
        stray.is_clean()
            && stray.list("/metadata/ownerReferences").is_empty()
            && stray.image() == "a"
    );
}

#[test]
fn an_excluded_pod_keeps_running_with_its_pvc_and_the_set_refills_unless_it_shrinks() {
    for (replicas, pvcs) in [(2, 3), (1, 2)] {
        let mut world = with_pvcs(2);
        let name = world.settle().pod(0).object_name().to_owned();
        world
            .edit("scaleStrategy.podToExclude", json!([name]))
            .edit("replicas", json!(replicas))
            .settle()
            .assert_clean();
        let pod = world.get("Pod", &name);
        assert!(
            pod.is_clean()
                && is_orphan(pod)
                && is_orphan(world.get(
                    PVC,
                    pod.text("/spec/volumes/0/persistentVolumeClaim/claimName")
                ))
        );
        assert_eq!(
            (world.writes_like("delete P"), world.all(PVC).len()),
            (0, pvcs)
        );
    }
}

#[test]
fn an_included_pod_and_its_pvc_get_a_free_id_and_its_updates_go_in_place() {
    let mut world = with_disposable_pvcs(2);
    let pod = world.settle().pod(0).clone();
    world.label(0, keys::TO_EXCLUDE_LABEL, Some("1")).settle();
    world
        .edit("scaleStrategy.podToInclude", json!([pod.object_name()]))
        .edit("replicas", json!(3))
        .image("b")
        .settle()
        .assert_clean();
    assert_eq!(
        (world.pod(2).at("/metadata/uid"), world.pod(2).image()),
        (pod.at("/metadata/uid"), "b")
    );
    let pvc = world.get(
        PVC,
        pod.text("/spec/volumes/0/persistentVolumeClaim/claimName"),
    );
    assert_eq!(
        [
            pvc.label_value(keys::INSTANCE_ID_LABEL),
            pvc.label_value(keys::ORPHANED_LABEL),
            pvc.text("/metadata/ownerReferences/0/name")
        ],
        ["2", "", "s"]
    );
    assert_eq!(
        (world.writes_like("create P"), world.writes_like("delete")),
        (0, 0)
    );
}

#[test]
fn a_pod_of_another_set_brings_its_pvc_whatever_the_templates_are_called() {
    let mut world = with_pvcs(1);
    let pod = world.settle().pod(0).clone();
    let pvc = pod.text("/spec/volumes/0/persistentVolumeClaim/claimName");
    world
        .label(0, keys::TO_EXCLUDE_LABEL, Some("1"))
        .edit("replicas", json!(0))
        .settle();
    world.delete("CollaSet", "s").settle().add_set("s", 1);
    world
        .edit("updateStrategy.rollingUpdate.byLabel", json!({}))
        .edit("scaleStrategy.podToInclude", json!([pod.object_name()]))
        .settle();
    let annotations = &world.get(PVC, pvc)["metadata"]["annotations"];
    assert_eq!(
        annotations[crate::model::pvc::KEPT_BY_ANNOTATION],
        *world.set().at("/metadata/uid")
    );

    // The set has no template for the PVC, so the instance's next pod would not mount the PVC.
    world
        .label(0, keys::UPDATE_INCLUDED_LABEL, Some("1"))
        .settle()
        .assert_ready_condition_contains(&format!("would not mount PVC {pvc}"));
    world
        .edit(PVC_POLICY, json!("Recreate"))
        .edit(RETENTION, json!({"whenScaled": "Delete"}))
        .settle()
        .assert_clean();
    assert!(world.all(PVC).is_empty());
}

#[test]
fn including_a_pod_in_a_full_set_scales_one_in() {
    let mut world = World::settled(1);
    let name = world.pod(0).object_name().to_owned();
    world
        .label(0, keys::TO_EXCLUDE_LABEL, Some("1"))
        .wait(5)
        .settle()
        .edit("scaleStrategy.podToInclude", json!([name]))
        .settle()
        .assert_clean();
    assert_eq!(
        (world.all("Pod").len(), world.members()[0].object_name()),
        (1, &*name)
    );
}

#[test]
fn an_impossible_exclusion_or_inclusion_says_why_and_changes_nothing() {
    let mut world = World::new(1);
    world
        .edit(
            "template.spec.volumes",
            json!([{"name": "v", "persistentVolumeClaim": {"claimName": "shared"}}]),
        )
        .add_set("t", 1)
        .settle();
    let theirs = world.all("Pod").last().unwrap().object_name().to_owned();
    world
        .label(0, keys::TO_EXCLUDE_LABEL, Some("1"))
        .edit("scaleStrategy.podToInclude", json!(["absent", theirs]))
        .settle();
    for part in [
        "ExcludeNotAllowed",
        "PVC shared is not the set's",
        "IncludeNotAllowed",
        "the pod does not exist",
        "it has another controller",
    ] {
        assert!(world.warnings().contains(part), "{}", world.warnings());
    }
    let ours = world.pod(0).object_name().to_owned();
    assert!(
        world
            .edit("scaleStrategy.podToInclude", json!([ours]))
            .settle()
            .warnings()
            .contains("DupExIncludedTarget")
    );
    assert!(world.writes.is_empty());
}

#[test]
fn a_pod_that_cannot_be_excluded_is_not_scaled_in_instead() {
    let mut world = World::new(1);
    world
        .edit(
            "template.spec.volumes",
            json!([{"name": "v", "persistentVolumeClaim": {"claimName": "shared"}}]),
        )
        .settle();
    world
        .label(0, keys::TO_EXCLUDE_LABEL, Some("1"))
        .edit("replicas", json!(0))
        .settle()
        .assert_ready_condition_contains("cannot be excluded");
    assert!(world.pod(0).is_clean());
}

#[test]
fn a_pod_that_is_being_replaced_is_excluded_when_the_set_shrinks() {
    let mut world = World::settled(1);
    let name = world.pod(0).object_name().to_owned();
    world
        .edit(POLICY, json!("Replace"))
        .image("unready")
        .settle()
        .finalizers(1, &[TRAFFIC_FINALIZER]);
    world
        .edit("scaleStrategy.podToExclude", json!([name]))
        .edit("replicas", json!(0))
        .settle();
    world.finalizers(1, &[]).settle().assert_clean();
    assert!(
        world
            .all("Pod")
            .into_iter()
            .map(Object::object_name)
            .eq([&*name])
    );
}

#[test]
fn shrinking_by_the_new_pod_of_a_replacement_spares_the_other_pods() {
    for (list, left) in [("podToExclude", 2), ("podToDelete", 1)] {
        for origin in [0, 1] {
            let mut world = World::settled(2);
            let bystander = world.pod(1 - origin).object_name().to_owned();
            world.has_node = false;
            let new = world
                .label(origin, keys::TO_REPLACE_LABEL, Some("1"))
                .settle()
                .pod(2)
                .object_name()
                .to_owned();
            world
                .edit(&format!("scaleStrategy.{list}"), json!([new]))
                .edit("replicas", json!(1))
                .settle();
            world.has_node = true;
            world.settle().assert_clean();
            assert_eq!(
                (world.members()[0].object_name(), world.all("Pod").len()),
                (&*bystander, left),
                "{list}"
            );
            assert_eq!(
                world.find("Pod", &new).is_some_and(is_orphan),
                list == "podToExclude"
            );
        }
    }
}
