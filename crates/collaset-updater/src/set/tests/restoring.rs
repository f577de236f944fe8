//! A CollaSet that is restored from a backup, and adopts its pods again.

use super::*;

/// Leaves the objects as a restore from a backup does: without owners, and the set without its
/// status.
fn restore(world: &mut World, kinds: &[&str]) {
    let spec = world.set()["spec"].clone();
    world
        .patch("CollaSet", "s", json!({"metadata": {"finalizers": []}}))
        .delete("CollaSet", "s");
    for kind in ["Pod", "ControllerRevision", "ResourceContext"] {
        let names: Vec<_> = world
            .all(kind)
            .iter()
            .map(|object| object.object_name().to_owned())
            .collect();
        for name in names {
            world.patch(kind, &name, json!({"metadata": {"ownerReferences": []}}));
            if !kinds.contains(&kind) {
                world.delete(kind, &name);
            }
        }
    }
    world
        .create("CollaSet", "s", json!({"spec": spec}))
        .writes
        .clear();
}

#[test]
fn a_restored_set_adopts_its_pods_and_leaves_a_canary_as_it_was() {
    for kinds in [
        &["Pod", "ControllerRevision", "ResourceContext"][..],
        &["Pod"],
    ] {
        let mut world = with_pvcs(3);
        let before = world
            .settle()
            .edit(PARTITION, json!(2))
            .image("b")
            .settle()
            .uids();
        restore(&mut world, kinds);
        world.settle().assert_clean();
        assert_eq!(
            (
                world.uids(),
                world.count("b"),
                world.writes_like("create P")
            ),
            (before, 1, 0)
        );
        for pvc in world.all(PVC) {
            assert_eq!(
                pvc["metadata"]["annotations"][crate::model::pvc::KEPT_BY_ANNOTATION],
                *world.set().at("/metadata/uid")
            );
        }
    }
}

#[test]
fn a_pod_that_is_restored_after_its_successor_was_made_is_drained_and_deleted() {
    let mut world = with_pvcs(1);
    let (before, mut restored) = (world.settle().uids(), world.pod(0).clone());
    restored["metadata"]["ownerReferences"] = json!([]);
    world
        .wait(5)
        .create("Pod", "a-restored", restored)
        .settle()
        .assert_clean();
    assert_eq!((world.uids(), world.all("Pod").len()), (before, 1));
}

#[test]
fn the_ownerless_pod_of_another_set_is_not_adopted() {
    let mut world = World::settled(1);
    let mut foreign = world.pod(0).clone();
    foreign["metadata"]["ownerReferences"] = json!([]);
    foreign["metadata"]["labels"][keys::REVISION_LABEL] = json!("t-64785cc885");
    world.create("Pod", "foreign", foreign).settle();
    assert_eq!(
        world.get("Pod", "foreign").at("/metadata/ownerReferences"),
        &json!([])
    );
}
