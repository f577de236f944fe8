//! Replacing a CollaSet's pod (the origin) with a new pod under a new id (the replacement).

use super::*;

fn replacing(replicas: usize) -> World {
    let mut world = with_disposable_pvcs(replicas);
    world.edit(POLICY, json!("Replace")).settle();
    world
}

#[track_caller]
fn assert_no_pair(world: &World) {
    world.assert_clean();
    let all = json!([world.members(), world.entries()]).to_string();
    assert!(!all.to_lowercase().contains("replace"), "{all}");
    assert_eq!(
        [
            world.entries().len(),
            world.all("PersistentVolumeClaim").len()
        ],
        [world.members().len(); 2]
    );
}

#[test]
fn the_replacement_is_stored_first_and_the_origin_serves_until_the_new_pod_does() {
    let mut world = replacing(1);
    let origin = world.pod(0).object_name().to_owned();
    world
        .image("b")
        .run_until(|world| world.entries().len() == 2);
    assert_eq!(
        [
            world.entries()[0].text("/data/ReplaceNewPodID"),
            world.entries()[1].text("/data/ReplaceOriginPodID")
        ],
        ["1", "0"]
    );
    assert_eq!(world.writes_like("create P"), 0);
    world.run_until(|world| world.members().len() == 2);
    assert_eq!(
        [
            world.pod(0).label_value(keys::PAIR_NEW_ID_LABEL),
            world.pod(1).label_value(keys::PAIR_ORIGIN_NAME_LABEL)
        ],
        ["1", &origin]
    );
    assert_eq!(
        world.pod(0).label_value(keys::REPLACED_BY_UPDATE_LABEL),
        world.pod(1).label_value(keys::REVISION_LABEL)
    );
    assert_no_pair(world.settle());
    assert_eq!(
        (
            world.ids(),
            world.images(),
            world.fewest_ready(),
            world.writes_like("create Pod")
        ),
        (vec!["1"], vec!["b"], 1, 1)
    );
}

#[test]
fn max_unavailable_limits_the_replacements() {
    let mut world = replacing(3);
    assert_no_pair(world.edit(MAX_UNAVAILABLE, json!(1)).image("b").settle());
    assert_eq!(
        (
            world.pod_history.iter().map(Vec::len).max(),
            world.fewest_ready(),
            world.count("b")
        ),
        (Some(4), 3, 3)
    );
}

#[test]
fn a_pod_that_is_labelled_is_replaced_on_its_own_revision() {
    let mut world = with_disposable_pvcs(1);
    world
        .settle()
        .edit(PARTITION, json!(1))
        .image("b")
        .label(0, keys::TO_REPLACE_LABEL, Some("1"));
    assert_no_pair(world.settle());
    assert_eq!((world.ids(), world.images()), (vec!["1"], vec!["a"]));
}

#[test]
fn a_replacement_that_is_not_available_is_cancelled() {
    let cancellations: [fn(&mut World) -> &mut World; 2] = [
        |world| world.image("a"),
        |world| world.edit(PARTITION, json!(1)),
    ];
    for cancel in cancellations {
        let mut world = replacing(1);
        let before = world.uids();
        world.image("unready").settle();
        world.assert_ready_condition_contains(&format!("pod {}", world.pod(1).object_name()));
        assert_no_pair(cancel(&mut world).settle());
        assert_eq!(world.uids(), before);
    }

    let mut world = with_disposable_pvcs(1);
    world.settle().has_node = false;
    assert_eq!(
        world
            .label(0, keys::TO_REPLACE_LABEL, Some("1"))
            .settle()
            .ids(),
        ["0", "1"]
    );
    world
        .label(0, keys::TO_REPLACE_LABEL, None)
        .settle()
        .wait(60);
    assert_no_pair(world.settle());
    assert_eq!(world.ids(), ["0"]);
}

#[test]
fn an_update_retargets_a_replacement_and_a_lost_one_is_made_again() {
    let mut world = replacing(1);
    world.image("unready").settle().lose_pod(1).settle();
    assert_eq!(world.images(), ["a", "unready"]);
    assert_no_pair(world.image("b").settle());
    assert_eq!((world.images(), world.fewest_ready()), (vec!["b"], 1));
}

#[test]
fn scaling_in_an_origin_deletes_its_replacement_too() {
    let mut world = replacing(1);
    assert_no_pair(
        world
            .image("unready")
            .settle()
            .edit("replicas", json!(0))
            .settle(),
    );
}

#[test]
fn a_replacement_survives_the_loss_of_the_context() {
    let mut world = replacing(1);
    let before = world.image("unready").settle().uids();
    let entries = world.entries().to_vec();
    world.delete("ResourceContext", "s").settle();
    assert_eq!((world.uids(), world.entries()), (before, &entries[..]));
}

#[test]
fn retained_pvcs_outlive_a_replacement_and_no_later_one_gets_them() {
    let mut world = replacing(1);
    world
        .edit(RETENTION, json!({"whenScaled": "Retain"}))
        .image("b")
        .settle()
        .image("c")
        .settle()
        .assert_clean();
    assert_eq!(
        (world.all("PersistentVolumeClaim").len(), world.ids()),
        (3, vec!["2"])
    );
}

#[test]
fn an_origin_that_is_lost_before_its_replacement_works_keeps_its_pvc() {
    let mut world = replacing(1);
    let volumes = world.pod(0).at("/spec/volumes").clone();
    let replacement = world.image("unready").settle().uids().remove(1);
    assert_eq!(world.lose_pod(0).settle().uids()[1], replacement);
    assert_no_pair(world.image("a").settle());
    assert_eq!(world.pod(0).at("/spec/volumes"), &volumes);
}
