//! The ControllerRevisions of a CollaSet. They must be compatible with those of KusionStack, the
//! project that defines the API.

use super::*;

const REVISION: &str = "ControllerRevision";

fn numbers(world: &World) -> Vec<i64> {
    let mut numbers: Vec<_> = world
        .all(REVISION)
        .iter()
        .map(|revision| revision["revision"].as_i64().unwrap())
        .collect();
    numbers.sort_unstable();
    numbers
}

#[test]
fn a_revision_has_kusionstacks_bytes_and_name() {
    let mut world = World::new(0);
    world
        .edit("selector.matchLabels.app", json!("foo"))
        .edit("template.metadata.labels.app", json!("foo"))
        .settle();
    assert_eq!(
        world.get(REVISION, "s-64785cc885")["data"].to_string(),
        r#"{"spec":{"template":{"$patch":"replace","metadata":{"creationTimestamp":null,"labels":{"app":"foo"}},"spec":{"containers":[{"image":"a","name":"c","resources":{}}]}}}}"#
    );
}

#[test]
fn a_stored_revision_that_means_the_same_keeps_its_name_and_its_pods() {
    let mut world = World::settled(1);
    let mut theirs = world.all(REVISION)[0].clone();
    theirs["data"]["spec"]["template"]["spec"]["dnsPolicy"] = json!("ClusterFirst");
    world
        .delete(REVISION, theirs.object_name())
        .create(REVISION, "s-theirs", theirs)
        .label(0, keys::REVISION_LABEL, Some("s-theirs"));
    world.edit("replicas", json!(1)).settle().assert_clean();
    assert_eq!(
        (
            world.set().text("/status/updatedRevision"),
            &world.writes[..]
        ),
        ("s-theirs", &["update ResourceContext s".to_owned()][..])
    );
}

#[test]
fn fields_newer_than_our_types_reach_the_pod_and_make_a_revision() {
    let mut world = World::settled(1);
    world
        .container(json!({"image": "a", "future": {"on": true}}))
        .settle();
    assert_eq!(
        (
            world.pod(0).at("/spec/containers/0/future/on"),
            numbers(&world)
        ),
        (&json!(true), vec![1, 2])
    );
}

#[test]
fn an_old_template_gets_its_revision_back_as_the_newest() {
    assert_eq!(
        numbers(World::settled(1).image("b").settle().image("a").settle()),
        [2, 3]
    );
}

#[test]
fn twenty_unused_revisions_are_kept_by_default_and_any_that_an_id_names() {
    let mut world = World::settled(0);
    (0..25).for_each(|image| _ = world.image(&image.to_string()).settle());
    assert_eq!(numbers(&world), (6..=26).collect::<Vec<_>>());

    let mut world = World::settled(2);
    world
        .edit(
            "namingStrategy.podNamingSuffixPolicy",
            json!("PersistentSequence"),
        )
        .edit("historyLimit", json!(1));
    world
        .edit("updateStrategy.rollingUpdate.byLabel", json!({}))
        .image("b")
        .label(0, keys::UPDATE_INCLUDED_LABEL, Some("1"))
        .settle();
    let name = world.pod(0).object_name().to_owned();
    world
        .label(0, keys::REVISION_LABEL, None)
        .finalizers(0, &["example.com/slow"])
        .delete("Pod", &name);
    ["c", "d", "e"]
        .into_iter()
        .for_each(|image| _ = world.image(image).settle());
    assert_eq!(numbers(&world), [1, 2, 4, 5]);
}

#[test]
fn a_taken_name_raises_the_collision_count() {
    let mut world = World::settled(0);
    let name = world.all(REVISION)[0].object_name().to_owned();
    world
        .patch(REVISION, &name, json!({"data": {"spec": null}}))
        .settle();
    assert_ne!(world.set()["status"]["updatedRevision"], name);
    assert_eq!(world.set()["status"]["collisionCount"], 1);
}

#[test]
fn an_ownerless_revision_of_a_set_of_the_same_name_is_adopted() {
    let mut world = World::settled(0);
    let name = world.all(REVISION)[0].object_name().to_owned();
    world
        .patch(
            REVISION,
            &name,
            json!({"metadata": {"ownerReferences": []}}),
        )
        .settle();
    assert_eq!(
        (
            numbers(&world),
            world
                .get(REVISION, &name)
                .text("/metadata/ownerReferences/0/name")
        ),
        (vec![1], "s")
    );
}
