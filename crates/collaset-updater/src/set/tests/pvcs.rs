//! How a CollaSet creates, reuses, retains and deletes the PVCs of its replicas.

use super::*;
use crate::model::pvc::TEMPLATE_HASH_LABEL;

#[test]
fn a_pvc_has_kusionstacks_labels_and_displaces_a_volume_of_its_name() {
    let mut world = with_pvcs(1);
    world
        .edit(
            "template.spec.volumes",
            json!([{"name": "www", "emptyDir": {}}]),
        )
        .settle();
    let pvc = mounted(&world, 0);
    assert_eq!(
        world.pod(0).list("/spec/volumes"),
        [json!({"name": "www", "persistentVolumeClaim": {"claimName": pvc.object_name()}})]
    );
    assert!(pvc.object_name().starts_with("s-www-"));
    let labels = json!({
        "app": "s", keys::CONTROL_LABEL: "true", keys::INSTANCE_ID_LABEL: "0",
        "collaset.kusionstack.io/pvc-template-name": "www", TEMPLATE_HASH_LABEL: "6997d7f946",
    });
    assert_eq!(pvc["metadata"]["labels"], labels);
}

#[test]
fn a_pvc_stays_with_its_id_through_a_loss_and_a_recreate() {
    let mut world = with_pvcs(1);
    let pvc = mounted(world.settle(), 0);
    world
        .lose_pod(0)
        .settle()
        .edit(POLICY, json!("Recreate"))
        .image("b")
        .settle();
    assert_eq!(mounted(&world, 0), pvc);
}

#[test]
fn an_equivalent_template_or_another_controllers_hash_keeps_the_pvc() {
    let mut world = with_pvcs(1);
    let name = mounted(world.settle(), 0).object_name().to_owned();
    world.patch(
        PVC,
        &name,
        json!({"metadata": {"labels": {TEMPLATE_HASH_LABEL: "other"}}}),
    );
    assert!(
        world
            .edit("volumeClaimTemplates", pvc_template("1024Mi"))
            .settle()
            .writes
            .is_empty()
    );
    assert_eq!(mounted(world.lose_pod(0).settle(), 0).object_name(), name);
}

#[test]
fn scaling_in_deletes_pvcs_after_their_pod_unless_they_are_retained() {
    let mut world = with_disposable_pvcs(1);
    world.settle().edit("replicas", json!(0)).settle();
    let deletions = world
        .writes
        .iter()
        .filter_map(|write| write.strip_prefix("delete ")?.split(' ').next());
    assert!(deletions.eq(["Pod", PVC, "ResourceContext"]));

    let pvc = mounted(
        world
            .edit(RETENTION, Value::Null)
            .edit("replicas", json!(1))
            .settle(),
        0,
    );
    world
        .edit("replicas", json!(0))
        .settle()
        .edit("replicas", json!(1))
        .settle();
    assert_eq!(mounted(&world, 0), pvc);
}

#[test]
fn pvcs_that_outlive_a_set_go_to_the_next_with_its_selector_of_any_form() {
    let selector = json!({"matchLabels": null, "matchExpressions": [{"key": "app", "operator": "In", "values": ["s"]}]});
    let mut world = with_disposable_pvcs(1);
    let spec = world.edit("selector", selector).settle().set()["spec"].clone();
    let pvc = mounted(
        world
            .edit(RETENTION, json!({"whenDeleted": "Retain"}))
            .settle(),
        0,
    );
    assert_eq!(pvc.list("/metadata/ownerReferences").len(), 0);

    // A second set does not get the PVC while the first set exists.
    let mut rival = spec.clone();
    rival["scaleStrategy"] = json!({"context": "t"});
    assert_eq!(
        world
            .create("CollaSet", "t", json!({"spec": rival}))
            .settle()
            .all(PVC)
            .len(),
        2
    );

    // No garbage collector runs here, so the next set finds the name of its revision taken.
    world.is_stepwise = false;
    world
        .delete("CollaSet", "s")
        .settle()
        .create("CollaSet", "s", json!({"spec": spec}))
        .settle()
        .assert_clean();
    assert_eq!(mounted(&world, 0).object_name(), pvc.object_name());
    assert_eq!(
        mounted(&world, 0).at("/metadata/ownerReferences/0/uid"),
        world.set().at("/metadata/uid")
    );
}

#[test]
fn a_pvc_that_a_template_only_mounts_by_name_is_left_alone() {
    let mut world = with_pvcs(1);
    let pvc = mounted(
        world
            .edit(RETENTION, json!({"whenDeleted": "Retain"}))
            .settle(),
        0,
    );
    world.delete("CollaSet", "s").settle().add_set("s", 1);
    world.edit(
        "template.spec.volumes",
        json!([{"name": "www", "persistentVolumeClaim": {"claimName": pvc.object_name()}}]),
    );
    for replicas in [1, 2, 0] {
        assert_eq!(
            world
                .edit("replicas", json!(replicas))
                .settle()
                .get(PVC, pvc.object_name()),
            &pvc
        );
    }
}

#[test]
fn a_pod_that_is_lost_during_a_scale_in_does_not_take_the_place_of_the_one_that_drains() {
    let mut world = with_disposable_pvcs(2);
    world
        .settle()
        .edit("scaleStrategy.operationDelaySeconds", json!(30))
        .edit("replicas", json!(1))
        .settle();
    let staying = usize::from(world.pod(1).is("Ready"));
    let pvc = mounted(&world, staying);
    assert_eq!(
        world.lose_pod(staying).settle().wait(30).settle().all(PVC),
        [&pvc]
    );
}

#[test]
fn deleting_the_set_deletes_pvcs_only_on_request_and_after_their_pods() {
    for (mut world, deletions) in [
        (with_pvcs(1), &["Pod"][..]),
        (with_disposable_pvcs(1), &["Pod", PVC]),
    ] {
        world.settle().writes.clear();
        world.delete("CollaSet", "s").settle();
        let deleted = world
            .writes
            .iter()
            .filter_map(|write| write.strip_prefix("delete ")?.split(' ').next());
        assert_eq!(
            deleted
                .filter(|kind| *kind != "ResourceContext")
                .collect::<Vec<_>>(),
            deletions
        );
    }
}

#[test]
fn a_foreground_deletion_reports_the_pvcs_that_the_garbage_collector_deletes() {
    let mut world = with_disposable_pvcs(1);
    let pvc = mounted(world.settle(), 0);
    let finalizers =
        json!({"metadata": {"finalizers": [keys::SET_FINALIZER, "foregroundDeletion"]}});
    world
        .patch("CollaSet", "s", finalizers)
        .delete("CollaSet", "s");
    assert!(
        world
            .settle()
            .warnings()
            .contains(&format!("DeletedPVC: Deleted PVC {}", pvc.object_name()))
    );
}

#[test]
fn a_pvc_without_an_owner_tells_argo_cd_to_leave_it_and_keeps_the_users_options() {
    const OPTIONS: &str = "argocd.argoproj.io/sync-options";
    let mut world = with_disposable_pvcs(1);
    let name = mounted(world.settle(), 0).object_name().to_owned();
    world.patch(
        PVC,
        &name,
        json!({"metadata": {"annotations": {OPTIONS: "Replace=true,Delete=confirm"}}}),
    );
    // The retention policy takes effect even while no pod can be made.
    world
        .edit("selector", Value::Null)
        .edit(RETENTION, Value::Null)
        .settle();
    let metadata = &world.get(PVC, &name)["metadata"];
    assert_eq!(metadata["ownerReferences"], json!([]));
    assert_eq!(
        metadata["annotations"][OPTIONS],
        "Replace=true,Delete=confirm,Prune=false"
    );
}

#[test]
fn a_new_pod_waits_for_any_pod_that_still_uses_its_pvc() {
    let leavings: [fn(&mut World) -> &mut World; 2] = [
        |world| world.lose_pod(0),
        |world| world.label(0, "app", Some("debug")),
    ];
    for leave in leavings {
        let mut world = with_pvcs(1);
        let (old, pvc) = (
            world.settle().pod(0).object_name().to_owned(),
            mounted(&world, 0),
        );
        leave(world.finalizers(0, &["example.com/slow"])).settle();
        world.assert_ready_condition_contains(&format!(
            "pod {old} still uses its PVC {}",
            pvc.object_name()
        ));
        assert_eq!(world.all("Pod").len(), 1);
        world
            .patch("Pod", &old, json!({"status": {"phase": "Failed"}}))
            .settle()
            .assert_clean();
        assert_eq!(mounted(&world, 0), pvc);
    }
}

#[test]
fn the_pvcs_that_were_in_use_come_back_after_a_scale_to_zero() {
    let mut world = with_pvcs(3);
    world.settle().wait(5).lose_pod(0).settle();
    assert_eq!(world.edit("replicas", json!(2)).settle().ids(), ["0", "1"]);

    // `podToDelete` scales in id 0, and its PVC is deleted too.
    let name = world.pod(0).object_name().to_owned();
    let pvc = mounted(&world, 0);
    world
        .edit("scaleStrategy.podToDelete", json!([name]))
        .edit("replicas", json!(1))
        .settle();
    world
        .delete(PVC, pvc.object_name())
        .edit("replicas", json!(0))
        .settle();
    assert_eq!(world.edit("replicas", json!(1)).settle().ids(), ["1"]);
}
