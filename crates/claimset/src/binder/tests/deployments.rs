use serde_json::{Value, json};

use crate::{
    api::keys,
    testing::{World, deleted, of_template},
};

#[test]
fn a_binding_makes_the_claim_the_controller_until_the_release_and_records_the_origin() {
    let mut pod = of_template("v1");
    let other = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "other", "uid": "other"});
    pod["metadata"]["ownerReferences"].as_array_mut().unwrap().push(other.clone());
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
        (&owners[0], &owners[1]["uid"], &owners[1]["controller"]),
        (&other, &json!("a"), &json!(true))
    );
    assert_eq!(record, json!({"claimUid": "a", "origin": origin}));

    world.edit("a", deleted()).reconcile("a");
    assert_eq!(metadata(&world), (json!([other]), json!({"origin": origin})));
}

#[test]
fn only_pods_of_the_newest_replica_set_are_bound() {
    let mut world = World::default();
    world.add_template("v2", 10).add_template("v1", 9).add_claim("a", json!({}));
    world.add_pod("old", of_template("v1")).add_pod("unseen", of_template("v3"));
    assert_eq!(world.reconcile("a"), "a status");
    assert_eq!(world.add_pod("new", of_template("v2")).reconcile("a"), "new a status");
}

#[test]
fn a_claim_is_outdated_just_while_its_deployment_has_another_template() {
    let mut world = World::bound(json!({}), of_template("v1"));
    let mut after = |change: fn(&mut World) -> &mut World| {
        change(&mut world).reconcile("a");
        world.says("a")
    };
    assert_eq!(after(|world| world.add_template("v2", 2)), "Outdated p Outdated");
    assert_eq!(after(|world| world.revise("v1", 3)), "Bound p Bound", "a rollback");
    assert_eq!(after(|world| world.revise("v2", 4).remove("v1")), "Outdated p Outdated");
    assert_eq!(after(|world| world.remove("v2")), "Bound p Bound", "there is nothing to roll to");
    assert_eq!(after(|world| world.add_template("v0", 0)), "Bound p Bound", "the last of a deleted pool");
    let anew: fn(&mut World) -> &mut World = |world| {
        let mut owners = world.json("v0")["metadata"]["ownerReferences"].clone();
        owners[0]["uid"] = json!("anew");
        world.revise("v0", 7).edit("v0", json!({"metadata": {"labels": {"pod-template-hash": "v1"}}}));
        world.add_template("v5", 1).edit("v5", json!({"metadata": {"ownerReferences": owners}}))
    };
    assert_eq!(after(anew), "Outdated p Outdated", "a later Deployment of the same name");
}
