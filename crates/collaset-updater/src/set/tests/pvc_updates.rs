//! Changes of a CollaSet's `volumeClaimTemplates`. An update that would lose data is blocked.

use super::*;

const TEMPLATES: &str = "volumeClaimTemplates";
const SIZE: &str = "/spec/resources/requests/storage";

#[test]
fn a_larger_size_is_patched_before_the_pod_is_updated_and_only_for_pods_in_the_rollout() {
    let mut world = with_pvcs(2);
    let before = world.settle().uids();
    world
        .edit(PARTITION, json!(1))
        .image("b")
        .edit(TEMPLATES, pvc_template("2Gi"))
        .settle()
        .assert_clean();
    let first = |start: &str| {
        world
            .writes
            .iter()
            .position(|write| write.starts_with(start))
            .unwrap()
    };
    assert!(first("update PersistentVolumeClaim") < first("update Pod"));
    for id in [0, 1] {
        assert_eq!(
            mounted(&world, id).text(SIZE),
            if world.pod(id).image() == "b" {
                "2Gi"
            } else {
                "1Gi"
            }
        );
    }
    assert_eq!(
        (world.count("b"), world.uids(), world.all(PVC).len()),
        (1, before, 2)
    );

    // The rollback must go ahead although it cannot shrink the PVC.
    world
        .image("a")
        .edit(TEMPLATES, pvc_template("1Gi"))
        .settle()
        .assert_clean();
    assert_eq!((world.count("a"), world.all(PVC).len()), (2, 2));
}

#[test]
fn a_change_that_needs_a_new_pvc_is_blocked_even_for_a_lost_pod_until_the_policy_allows_it() {
    let mut renamed = pvc_template("1Gi");
    renamed[0]["metadata"]["name"] = json!("other");
    let changes = [
        (
            TEMPLATES,
            of_class("fast"),
            "cannot change its spec.storageClassName",
        ),
        (TEMPLATES, pvc_template("512Mi"), "cannot shrink"),
        (
            TEMPLATES,
            renamed,
            "its successor would not mount PVC s-www-",
        ),
        (
            TEMPLATES,
            Value::Null,
            "its successor would not mount PVC s-www-",
        ),
        (
            POLICY,
            json!("Replace"),
            "its replacement under a new id would not mount",
        ),
    ];
    for (field, value, why) in changes {
        let mut world = with_pvcs(1);
        let pvc = mounted(
            world
                .edit(RETENTION, json!({"whenScaled": "Delete"}))
                .settle(),
            0,
        );
        world
            .image("b")
            .edit(field, value)
            .settle()
            .assert_ready_condition_contains(why);
        assert!(world.set().is("Stalled") && world.pod(0).is_clean());
        world
            .lose_pod(0)
            .settle()
            .assert_ready_condition_contains(why);
        assert_eq!(
            (mounted(&world, 0), world.images()),
            (pvc.clone(), vec!["a"])
        );

        world
            .edit(PVC_POLICY, json!("Recreate"))
            .settle()
            .assert_clean();
        assert_eq!(
            (world.images(), world.find(PVC, pvc.object_name())),
            (vec!["b"], None),
            "{why}"
        );
    }
}

#[test]
fn a_flag_allows_new_pvcs_where_the_crd_lacks_the_field() {
    let mut world = World::with_flags(1, &["--default-claim-update-policy=Recreate"]);
    world.edit(TEMPLATES, pvc_template("1Gi")).settle();
    world
        .edit(TEMPLATES, of_class("fast"))
        .settle()
        .assert_clean();
    assert_eq!(
        (
            mounted(&world, 0).text("/spec/storageClassName"),
            world.all(PVC).len()
        ),
        ("fast", 2)
    );
}

#[test]
fn a_further_template_and_a_default_that_is_spelled_out_keep_the_data() {
    let mut world = with_pvcs(1);
    let name = mounted(world.settle(), 0).object_name().to_owned();
    world.patch(
        PVC,
        &name,
        json!({"spec": {"storageClassName": "standard"}}),
    );
    let mut further = pvc_template("1Gi")[0].clone();
    further["metadata"]["name"] = json!("zzz");
    world
        .edit(TEMPLATES, json!([of_class("standard")[0], further]))
        .settle()
        .assert_clean();
    assert_eq!(
        (
            mounted(&world, 0).object_name(),
            world.pod(0).list("/spec/volumes").len()
        ),
        (&*name, 2)
    );
}

#[test]
fn a_template_does_not_displace_a_pvc_that_the_pod_mounts_by_name() {
    let mut world = World::new(1);
    let volumes = json!([{"name": "www", "persistentVolumeClaim": {"claimName": "mine"}}]);
    world
        .edit("template.spec.volumes", volumes)
        .settle()
        .patch_pod(0, json!({"spec": {"nodeName": "n"}}));
    world
        .edit(TEMPLATES, pvc_template("1Gi"))
        .settle()
        .assert_ready_condition_contains("would not mount PVC mine");
    world
        .lose_pod(0)
        .run_until(|world| !world.members().is_empty());
    assert_eq!(
        world
            .pod(0)
            .text("/spec/volumes/0/persistentVolumeClaim/claimName"),
        "mine"
    );
}

#[test]
fn a_retained_pvc_is_reused_and_patched_whatever_template_it_came_from() {
    let mut world = with_pvcs(1);
    let name = mounted(world.settle(), 0).object_name().to_owned();
    world
        .edit("replicas", json!(0))
        .settle()
        .edit(TEMPLATES, pvc_template("2Gi"))
        .settle();
    world.edit("replicas", json!(1)).settle().assert_clean();
    assert_eq!(
        (
            mounted(&world, 0).object_name(),
            mounted(&world, 0).text(SIZE)
        ),
        (&*name, "2Gi")
    );
}

#[test]
fn of_two_pvcs_for_one_template_the_next_pod_gets_the_one_that_was_in_use() {
    let mut world = with_pvcs(1);
    world
        .edit(PVC_POLICY, json!("Recreate"))
        .edit(TEMPLATES, pvc_template("2Gi"))
        .settle();
    let in_use = mounted(
        world.wait(5).edit(TEMPLATES, pvc_template("1Gi")).settle(),
        0,
    );
    assert_eq!(world.all(PVC).len(), 2);
    // The old PVC is exactly what this template asks for.
    world
        .edit(TEMPLATES, pvc_template("2Gi"))
        .lose_pod(0)
        .settle()
        .assert_clean();
    assert_eq!(mounted(&world, 0).object_name(), in_use.object_name());
}

#[test]
fn an_expansion_that_the_storage_driver_gives_up_on_stalls_the_set() {
    let mut world = with_pvcs(1);
    let name = mounted(
        world.settle().edit(TEMPLATES, pvc_template("2Gi")).settle(),
        0,
    )
    .object_name()
    .to_owned();
    let states = json!({"storage": "ControllerResizeInfeasible"});
    world.patch(
        PVC,
        &name,
        json!({"status": {"capacity": {"storage": "1Gi"}, "allocatedResourceStatuses": states}}),
    );
    world
        .settle()
        .assert_ready_condition_contains("cannot be expanded by its storage driver");
    assert!(world.set().is("Stalled"));
    world
        .edit(TEMPLATES, pvc_template("1Gi"))
        .settle()
        .assert_clean();
}

#[test]
fn a_refused_expansion_gives_a_new_pvc_only_under_recreate() {
    let mut world = with_pvcs(1);
    let name = mounted(world.settle(), 0).object_name().to_owned();
    world.refuse(403, "cannot resize", |write| {
        write.kind == PVC && write.verb == Verb::Update && write.old["spec"] != write.object["spec"]
    });
    world
        .edit(TEMPLATES, pvc_template("2Gi"))
        .settle()
        .assert_ready_condition_contains("cannot resize");
    assert_eq!(
        world.set().condition("Stalled")["reason"],
        "ClaimUpdateHeld"
    );
    assert_eq!(world.all(PVC).len(), 1);
    world
        .edit(PVC_POLICY, json!("Recreate"))
        .settle()
        .assert_clean();
    assert_eq!(
        [
            world.get(PVC, &name).text(SIZE),
            mounted(&world, 0).text(SIZE)
        ],
        ["1Gi", "2Gi"]
    );
}

#[test]
fn a_pvc_that_was_never_bound_blocks_neither_a_correction_nor_a_revert() {
    let with_second = |class: &str| {
        let mut second = of_class(class)[0].clone();
        second["metadata"]["name"] = json!("zzz");
        json!([pvc_template("1Gi")[0], second])
    };
    for (templates, volumes) in [(with_second("fast"), 2), (pvc_template("1Gi"), 1)] {
        let mut world = with_pvcs(1);
        let pvc = mounted(world.settle(), 0);
        world
            .edit(TEMPLATES, with_second("typo"))
            .settle()
            .edit(TEMPLATES, templates)
            .settle()
            .assert_clean();
        assert_eq!(
            (mounted(&world, 0), world.pod(0).list("/spec/volumes").len()),
            (pvc, volumes)
        );
    }
}

#[test]
fn a_set_that_grows_while_an_update_is_blocked_can_still_revert() {
    let mut world = with_pvcs(1);
    world
        .settle()
        .edit(TEMPLATES, of_class("fast"))
        .settle()
        .edit("replicas", json!(2))
        .settle();
    assert_eq!(world.ids(), ["0", "1"]);
    world
        .edit(TEMPLATES, pvc_template("1Gi"))
        .settle()
        .assert_clean();
}

#[test]
fn a_requested_replacement_that_would_lose_data_is_blocked_too() {
    let mut world = with_pvcs(1);
    world
        .settle()
        .label(0, keys::TO_REPLACE_LABEL, Some("1"))
        .settle()
        .assert_ready_condition_contains("would not mount PVC");
    assert_eq!(world.all(PVC).len(), 1);
}

#[test]
fn an_infeasible_expansion_can_be_corrected_to_a_smaller_one() {
    let mut world = with_pvcs(1);
    let name = mounted(
        world.settle().edit(TEMPLATES, pvc_template("9Ti")).settle(),
        0,
    )
    .object_name()
    .to_owned();
    let states = json!({"storage": "ControllerResizeInfeasible"});
    world.patch(
        PVC,
        &name,
        json!({"status": {"capacity": {"storage": "1Gi"}, "allocatedResourceStatuses": states}}),
    );
    assert_eq!(
        mounted(world.edit(TEMPLATES, pvc_template("2Gi")).settle(), 0).text(SIZE),
        "2Gi"
    );
}
