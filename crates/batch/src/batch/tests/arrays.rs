//! Tests of arrays: their items, their status and their requests.

use drover_api::index_set::IndexSet;

use super::*;

fn array(array: Value) -> World {
    let mut spec = inline_spec(Value::Null);
    spec.as_object_mut().unwrap().remove("jobs");
    World::new(&[], with(spec, "array", array))
}

pub(super) fn counted(count: u32, max_parallel: u32) -> World {
    array(json!({"count": count})).set("maxParallel", json!(max_parallel))
}

fn from_lines(format: &str) -> World {
    let source = |name| json!({"configMap": name, "key": "k", "format": format});
    array(json!({"itemsFrom": [source("one"), source("two")]}))
}

fn lines(text: &str) -> Value {
    json!({"immutable": true, "data": {"k": text}})
}

fn variable(world: &World, job: &str, name: &str) -> Value {
    let env = world.job(job)["spec"]["template"]["spec"]["containers"][0]["env"].take();
    let found = env.as_array().unwrap().iter().find(|it| it["name"] == name);
    found.map_or(Value::Null, |it| it["value"].clone())
}

fn payload(world: &World, job: &str) -> Value {
    world.job(job)["spec"]["template"]["metadata"]["annotations"]["drover.dev/payload"].take()
}

fn stored_array(world: &World) -> Value {
    world.batch()["status"]["array"].take()
}

fn request(world: World, request: Value) -> World {
    world.set("array/requests", json!([request])).settle()
}

#[test]
fn a_success_takes_no_space_and_its_job_is_deleted_after_its_result_is_stored() {
    let world = counted(1_000_000, 2).settle();
    assert_eq!(world.created_jobs(), ["b-0", "b-1"]);
    let world = world
        .exit("0", 0, "zero")
        .refusing(Verb::Create, "ConfigMap", 403, "no")
        .settle();
    assert_eq!(world.jobs(), ["0", "1"]);
    assert_eq!(state(&world.entry()), (JobPhase::Active, "Finishing"));

    let world = world.admitting_all().settle();
    assert_eq!(
        (world.jobs(), world.results()),
        (vec!["1".into(), "2".into()], json!({"0": "zero"}))
    );
    assert_eq!(stored_array(&world), json!({"items": 1_000_000, "next": 3}));
    let counts = world.status().counts.unwrap();
    assert_eq!(
        (counts.succeeded, counts.waiting + counts.active),
        (1, 999_999)
    );
    assert_eq!(world.reconcile_again().writes(), NONE);
}

#[test]
fn a_job_is_kept_until_the_status_has_its_success() {
    let world = counted(1, 1)
        .settle()
        .exit("0", 0, "")
        .settle_without_status();
    assert_eq!(world.writes(), NONE);
    let world = world.settle();
    assert_eq!(world.writes(), ["delete Job b-0"]);
    assert_eq!(world.true_conditions(), ["Complete", "Finished", "Ready"]);
}

#[test]
fn a_failure_is_added_to_a_set_that_is_stored_as_a_bitmap() {
    let failed: IndexSet = (0..400_000).map(|half| 2 * half..2 * half + 1).collect();
    let status = json!({"array": {"items": 1_000_000, "next": 900_000, "failed": failed}});
    let world = counted(1_000_000, 1).with_status(status).settle();
    let world = world.exit("900000", 1, "").settle();
    assert_eq!(world.created_jobs(), ["b-900001"]);
    assert_eq!(world.status().counts.unwrap().failed, 400_001);
}

#[test]
fn a_matrix_gives_each_job_one_combination() {
    let matrix =
        json!([{"name": "A", "values": ["x", "y"]}, {"name": "B", "values": ["1", "2", "3"]}]);
    let world = array(json!({"matrix": matrix})).settle();
    assert_eq!(world.jobs().len(), 6);
    assert_eq!(
        ["DROVER_INDEX", "A", "B"].map(|name| variable(&world, "4", name)),
        ["4", "y", "2"]
    );
    assert_eq!(payload(&world, "4"), "{\"A\":\"y\",\"B\":\"2\"}\n");
}

#[test]
fn no_job_starts_until_all_config_maps_exist_and_an_item_is_not_expanded() {
    let world = from_lines("JSON")
        .create("ConfigMap", "one", lines("{\"a b\": \"$(HOME)\"}\r\n\n"))
        .settle();
    assert_eq!(
        (world.jobs().len(), &*world.status().condition.reason),
        (0, "ItemsNotFound")
    );
    let world = world
        .create("ConfigMap", "two", lines("{\"n\": 1.50}"))
        .wait(10)
        .settle();
    assert_eq!(variable(&world, "0", "DROVER_ITEM_A_B"), "$$(HOME)");
    assert_eq!(payload(&world, "0"), "{\"a b\": \"$(HOME)\"}\n");
    assert_eq!(variable(&world, "1", "DROVER_ITEM_N"), "1.50");
}

#[test]
fn items_that_could_change_or_cannot_be_read_stall_the_batch() {
    for (config_map, fault) in [
        (json!({"data": {"k": "{}"}}), "must have immutable: true"),
        (json!({"immutable": true}), "has no key \"k\""),
        (lines("{}\n\n[]"), "line 3 is not a JSON object"),
    ] {
        let world = from_lines("JSON").create("ConfigMap", "one", lines("{}"));
        let world = world.create("ConfigMap", "two", config_map).settle();
        assert!(
            world.status().condition.message.contains(fault),
            "{:?}",
            world.status()
        );
        assert!(world.is_stalled() && world.jobs().is_empty());
    }
}

#[test]
fn a_config_map_that_is_recreated_with_other_items_starts_no_job() {
    let world = from_lines("Text")
        .create("ConfigMap", "one", lines("a"))
        .create("ConfigMap", "two", lines("b"));
    let world = world.settle().exit("0", 1, "").exit("1", 0, "").settle();
    let world = world
        .remove("ConfigMap", "one")
        .create("ConfigMap", "one", lines("other"));
    let world = request(
        world,
        json!({"id": 1, "action": "Rerun", "phases": ["Failed"]}),
    );
    assert_eq!(
        (world.jobs().len(), state(&world.entry())),
        (0, (JobPhase::Waiting, "InvalidItems"))
    );
}

#[test]
fn grouped_items_span_config_maps_and_fail_together() {
    let world = from_lines("Text").set("array/itemsPerJob", json!(3));
    let world = world
        .create("ConfigMap", "one", lines("a\nb"))
        .create("ConfigMap", "two", lines("c\nd"))
        .settle();
    assert_eq!(
        [payload(&world, "0"), payload(&world, "3")],
        ["a\nb\nc\n", "d\n"]
    );
    assert_eq!(variable(&world, "0", "DROVER_LAST_INDEX"), "2");
    assert_eq!(variable(&world, "3", "DROVER_ITEM"), Value::Null);
    let world = world.exit("0", 7, "").settle();
    assert_eq!(stored_array(&world)["failed"], "0-2");
    assert_eq!(
        stored_array(&world)["failures"],
        json!([{"reason": "Error", "exitCode": 7, "count": 3}])
    );
}

#[test]
fn only_the_latest_failed_jobs_are_kept() {
    let mut world = counted(4, 1)
        .set("array/failedJobsHistoryLimit", json!(2))
        .settle();
    for job in ["0", "1", "2", "3"] {
        world = world.wait(1).exit(job, 1, "").settle();
    }
    assert_eq!(
        (world.jobs(), world.phases().len()),
        (vec!["2".into(), "3".into()], 2)
    );
    assert_eq!(world.status().counts.unwrap().failed, 4);
    assert_eq!(world.true_conditions(), ["Failed", "Finished", "Stalled"]);
}

#[test]
fn a_request_reruns_the_failed_items_once_and_replaces_their_results() {
    let world = counted(2, 2)
        .settle()
        .exit("0", 0, "good")
        .exit("1", 1, "bad")
        .settle();
    let world = request(
        world,
        json!({"id": 1, "action": "Rerun", "phases": ["Failed"]}),
    );
    assert_eq!(
        (world.created_jobs(), world.results()),
        (vec!["b-1"], json!({"0": "good"}))
    );
    let world = world.exit("1", 2, "worse").settle().reconcile_again();
    assert_eq!(
        (world.created_jobs().len(), world.results()),
        (0, json!({"0": "good", "1": "worse"}))
    );
    assert_eq!(
        stored_array(&world)["failures"],
        json!([{"reason": "Error", "exitCode": 2, "count": 1}])
    );
}

#[test]
fn a_range_is_stopped_and_rerun() {
    let world = request(
        counted(10, 2).settle(),
        json!({"id": 1, "action": "Stop", "indexes": "1-8"}),
    );
    assert_eq!(world.jobs(), ["0", "9"]);
    assert_eq!(world.status().counts.unwrap().stopped, 8);
    let world = request(world, json!({"id": 2, "action": "Rerun", "indexes": "0,5"}));
    assert_eq!(world.writes(), NONE);
    assert_eq!(world.exit("0", 0, "").settle().jobs(), ["5", "9"]);
}

#[test]
fn a_request_for_an_item_that_does_not_exist_is_reported_and_not_applied() {
    let world = request(
        counted(2, 2).settle(),
        json!({"id": 1, "action": "Stop", "indexes": "0,7"}),
    );
    assert!(world.is_stalled() && world.status().message.contains("the last index is 1"));
    assert_eq!(world.writes(), NONE);
}

#[test]
fn the_deadline_fails_the_items_that_wait() {
    let world = counted(1000, 1)
        .set("activeDeadlineSeconds", json!(5))
        .settle()
        .at(5)
        .settle();
    assert_eq!(
        stored_array(&world)["failures"],
        json!([{"reason": "DeadlineExceeded", "count": 1000}])
    );
    assert_eq!(world.jobs().len(), 0);
}

#[test]
fn every_second_of_a_million_items_can_fail_and_be_rerun() {
    let failed: IndexSet = (0..500_000).map(|half| 2 * half..2 * half + 1).collect();
    let status = json!({"array": {"items": 1_000_000, "next": 1_000_000, "failed": failed}});
    let world = counted(1_000_000, 2).with_status(status);
    let world = request(
        world,
        json!({"id": 1, "action": "Rerun", "phases": ["Failed"]}),
    );
    assert_eq!(world.jobs(), ["0", "2"]);
    assert_eq!(world.status().counts.unwrap().succeeded, 500_000);
    assert!(world.batch().to_string().len() < 200_000);
}

#[test]
fn an_array_that_is_too_large_skips_no_item() {
    let values = vec!["x".repeat(1000); 550];
    let matrix = json!([{"name": "A", "values": values}, {"name": "B", "values": values}]);
    let mut world = array(json!({"matrix": matrix}));
    for _ in 0..4 {
        world.cluster.step();
    }
    assert_eq!(
        (world.status().counts.unwrap().succeeded, world.is_stalled()),
        (0, true)
    );
}

#[test]
fn an_array_whose_items_never_appear_is_stalled_at_its_deadline() {
    let world = from_lines("Text")
        .set("activeDeadlineSeconds", json!(5))
        .settle();
    assert!(!world.is_stalled());
    assert!(world.at(5).settle().is_stalled());
}
