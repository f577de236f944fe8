//! Which pods a sandbox creates from its template, and which it deletes.

use super::*;

#[test]
fn gaps_are_filled_and_the_highest_indexes_go_first() {
    let pods = [
        deleting(ready(0), "kept"),
        ready(2),
        ready(3),
        ready(10),
        deleting(ready(4), "kept"),
    ];
    let writes = World::new(sandbox(3), &pods).settle();
    assert_eq!(
        Vec::from_iter(
            writes
                .iter()
                .filter(|it| it.kind == "Pod")
                .map(ToString::to_string)
        ),
        ["delete Pod s-10", "delete Pod s-3", "create Pod s-1"]
    );
    assert_eq!(writes[0].to_string(), "update BatchSandbox s");
}

#[test]
fn nothing_is_created_once_deletion_is_due_or_while_paused() {
    let expired = merged(
        sandbox(1),
        json!({"spec": {"expireTime": "1970-01-01T00:00:00Z"}}),
    );
    assert_eq!(
        World::new(expired, &[]).history(),
        ["delete BatchSandbox s"]
    );
    assert_eq!(World::new(deleting(sandbox(1), "kept"), &[]).run(), NONE);
    assert_eq!(World::new(in_phase(Paused), &[]).run(), NONE);
}

#[test]
fn a_sandbox_is_deleted_at_its_expiry() {
    let mut world = running();
    // This is an hour and half a second after `START`.
    world
        .patch(json!({"spec": {"expireTime": "1970-01-12T14:46:40.500000+00:00"}}))
        .run();
    world.cluster.advance(Duration::from_millis(3_600_499));
    assert_eq!(world.run(), NONE);
    assert!(world.is_due_after(Duration::from_millis(1)));
    assert_eq!(world.run(), ["delete BatchSandbox s"]);
}

#[test]
fn endpoints_follow_the_index_and_are_cleared_only_if_they_were_set() {
    let mut world = World::new(sandbox(11), &[ready(10), pod(0, json!({})), ready(2)]);
    world.cluster.refuse(Verb::Create, "Pod", 403, "no");
    assert_eq!(world.settled().endpoints(), json!(["", "ip2", "ip10"]));
    assert_eq!(
        World::new(sandbox(0), &[]).settled().endpoints(),
        Value::Null
    );
    let emptied = annotated(sandbox(0), ENDPOINTS_ANNOTATION, json!(["ip0"]));
    assert_eq!(World::new(emptied, &[]).settled().endpoints(), json!([]));
}

#[test]
fn the_address_of_a_pod_that_has_ended_is_withdrawn() {
    let mut world = running();
    world
        .patch_pod("s-0", json!({"status": {"phase": "Failed"}}))
        .run();
    assert_eq!(world.endpoints(), json!([""]));
}

#[test]
fn a_spec_that_cannot_work_makes_no_pod_and_names_its_field() {
    let cases = [
        ("template", Value::Null, "either template or poolRef"),
        (
            "template",
            json!({"spec": {"containers": 1}}),
            "spec.template.spec.containers",
        ),
        (
            "replicas",
            json!(5001),
            "spec.replicas is 5001, and the limit is 5000",
        ),
        (
            "shardPatches",
            json!([{"spec": {"containers": null}}]),
            "spec.shardPatches[0]: with it, spec.template.spec",
        ),
    ];
    for (field, value, named) in cases {
        let mut sandbox = sandbox(1);
        sandbox["spec"][field] = value;
        let mut world = World::new(sandbox, &[]);
        assert!(
            world
                .settle()
                .iter()
                .all(|write| write.subresource.is_some())
        );
        assert!(world.message("Stalled").contains(named));
    }
}

#[test]
fn an_edited_template_is_dry_run_once_even_if_the_sandbox_never_had_replicas() {
    let mut world = World::new(sandbox(0), &[]).settled();
    let mut requests = world.cluster.take_requests();
    requests.retain(|it| !it.ends_with("/status"));
    assert_eq!(
        requests,
        ["POST pods s-0 (dry run)", "PATCH batchsandboxes s"]
    );
}
