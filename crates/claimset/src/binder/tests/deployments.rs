use serde_json::{Value, json};

use crate::{
    api::keys,
    testing::{World, deleted, of_template},
};

#[test]
fn a_binding_makes_the_claim_the_controller_until_the_release_and_records_the_origin() {
    let mut pod = of_template("v1");
    let other = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "other", "uid": "other"});
    pod["metadata"]["ownerReferences"]
        .as_array_mut()
        .unwrap()
        .push(other.clone());
    let mut world = World::bound(json!({}), pod);
    let metadata = |world: &World| {
        let metadata = &world.json("p")["metadata"];
        let record: Value =
            serde_json::from_str(metadata["annotations"][keys::BINDING].as_str().unwrap()).unwrap();
        (metadata["ownerReferences"].clone(), record)
    };
    let origin = json!({"deployment": "warm", "uid": "warm", "revision": 1, "templateHash": "v1"});
    let (owners, record) = metadata(&world);
    assert_eq!(
        (
            &owners[0]["uid"],
            &owners[0]["controller"],
            &owners[1]["uid"],
            &owners[2]
        ),
        (&json!("a"), &json!(true), &json!("warm"), &other)
    );
    assert_eq!(record, json!({"claimUid": "a", "origin": origin}));

    world.edit("a", deleted()).reconcile("a");
    assert_eq!(
        metadata(&world),
        (json!([other]), json!({"origin": origin}))
    );
}

fn of_a_set() -> Value {
    let set = json!({"apiVersion": "core.matrixorigin.io/v1alpha1", "kind": "CNClaimSet", "name": "s", "uid": "s", "controller": true});
    json!({"metadata": {"ownerReferences": [set]}})
}

#[test]
fn a_stored_binding_gets_its_owners_in_one_write_and_a_deleted_deployment_is_not_added_again() {
    let mut world = World::bound(json!({}), of_template("v1"));
    let owners = |world: &World| {
        world.json("p")["metadata"]["ownerReferences"]
            .as_array()
            .unwrap()
            .clone()
    };
    let uids = |world: &World| {
        owners(world)
            .iter()
            .map(|owner| owner["uid"].clone())
            .collect::<Value>()
    };
    let stored =
        json!({"labels": {"pod-template-hash": "v1"}, "ownerReferences": owners(&world)[..1]});
    assert_eq!(
        world
            .edit("p", json!({"metadata": stored}))
            .edit("a", of_a_set())
            .reconcile("a"),
        "p"
    );
    assert_eq!(
        (uids(&world), world.label("p", "pod-template-hash")),
        (json!(["s", "a", "warm"]), "")
    );

    let collected = json!({"metadata": {"ownerReferences": owners(&world)[..2]}});
    assert_eq!(world.edit("p", collected).reconcile("a"), "");
}

#[test]
fn a_pod_of_an_older_replica_set_is_bound_only_while_the_newest_template_has_no_ready_pod() {
    let mut world = World::default();
    world
        .add_template("v2", 10)
        .add_template("v1", 9)
        .add_template("v0", 8);
    world.edit(
        "v0",
        json!({"spec": {"replicas": 1}, "status": {"replicas": 2}}),
    );
    for (pod, template) in [
        ("leaving", "v0"),
        ("unseen", "v3"),
        ("old", "v1"),
        ("older", "v1"),
        ("new", "v2"),
    ] {
        world.add_pod(pod, of_template(template));
    }
    world.add_claim("a", json!({})).reconcile("a");
    assert_eq!(world.says("a"), "Bound new Bound");
    world.add_claim("early", json!({})).reconcile("early");
    assert_eq!(
        world.says("early"),
        "Pending - NoIdlePod",
        "the bound pod shows that the rollout goes on"
    );

    world
        .remove("early")
        .edit("new", json!({"status": {"conditions": []}}));
    let mut bind = |claim: &str, patch: Value| {
        world
            .add_claim(claim, json!({}))
            .edit(claim, patch)
            .reconcile(claim);
        world.says(claim)
    };
    assert_eq!(bind("surge", of_a_set()), "Pending - NoIdlePod");
    assert_eq!(bind("b", json!({})), "Outdated old Outdated");
    let mut needed = of_a_set();
    needed["metadata"]["annotations"] = json!({keys::ACCEPTS_OUTDATED: "true"});
    assert_eq!(bind("needed", needed), "Outdated older Outdated");
    assert_eq!(bind("c", json!({})), "Pending - NoIdlePod");
}

#[test]
fn a_claim_is_outdated_just_while_its_deployment_has_another_template() {
    let mut world = World::bound(json!({}), of_template("v1"));
    let mut after = |change: fn(&mut World) -> &mut World| {
        change(&mut world).reconcile("a");
        world.says("a")
    };
    assert_eq!(
        after(|world| world.add_template("v2", 2)),
        "Outdated p Outdated"
    );
    assert_eq!(
        after(|world| world.revise("v1", 3)),
        "Bound p Bound",
        "a rollback"
    );
    assert_eq!(
        after(|world| world.revise("v2", 4).remove("v1")),
        "Outdated p Outdated"
    );
    assert_eq!(
        after(|world| world.remove("v2")),
        "Bound p Bound",
        "there is nothing to roll to"
    );
    assert_eq!(
        after(|world| world.add_template("v0", 0)),
        "Bound p Bound",
        "the last of a deleted pool"
    );
    let anew: fn(&mut World) -> &mut World = |world| {
        let mut owners = world.json("v0")["metadata"]["ownerReferences"].clone();
        owners[0]["uid"] = json!("anew");
        world.revise("v0", 7).edit(
            "v0",
            json!({"metadata": {"labels": {"pod-template-hash": "v1"}}}),
        );
        world
            .add_template("v5", 1)
            .edit("v5", json!({"metadata": {"ownerReferences": owners}}))
    };
    assert_eq!(
        after(anew),
        "Outdated p Outdated",
        "a later Deployment of the same name"
    );
}
