//! Tests of `spec.maxParallel`. A *slot* is one unit of it.

use super::*;

#[test]
fn jobs_beyond_max_parallel_are_queued_in_order() {
    let world = World::inline(json!([{"name": "z"}, {"name": "y"}, {"name": "x"}]))
        .set("maxParallel", json!(1))
        .settle();
    assert_eq!(world.writes(), ["create Job b-z"]);
    let full = world.with_job("z", json!({"active": 1})).settle();
    assert_eq!(
        (full.writes(), &*full.status().job_statuses[2].reason),
        (vec![], "Queued")
    );
    let freed = full.with_job("z", ended("Failed")).settle_without_status();
    assert_eq!(freed.writes(), ["create Job b-y"]);
}

#[test]
fn a_pod_that_has_lost_its_job_still_holds_the_name_and_the_slot() {
    let pod = json!({"metadata": {"labels": {BATCH_LABEL: "b", JOB_LABEL: "x"}}, "status": {"phase": "Running"}});
    let world = World::inline(json!([{"name": "x"}, {"name": "y"}]))
        .set("maxParallel", json!(1))
        .create("Pod", "b-x-abcde", pod)
        .settle();
    assert_eq!(world.writes(), NONE);
    assert_eq!(
        world.set("maxParallel", Value::Null).settle().writes(),
        ["create Job b-y"]
    );
}

#[test]
fn a_foreign_pod_with_the_batchs_labels_takes_no_slot() {
    let world =
        || World::inline(json!([{"name": "y"}, {"name": "x"}])).set("maxParallel", json!(1));
    let metadata = json!({"labels": {BATCH_LABEL: "b", JOB_LABEL: "x"}});
    let of_a_job_of_the_same_name = world()
        .create("Job", "b-x", json!({"metadata": metadata}))
        .with_pod(0, running());
    let owner = json!({"ownerReferences": controlled_by("Job", "debug", "x")});
    let of_another_job = world().with_pod_having(0, running(), owner);
    let by_hand = world().create(
        "Pod",
        "b-x-abcde-copy",
        json!({"metadata": metadata, "status": running()}),
    );
    for world in [of_a_job_of_the_same_name, of_another_job, by_hand] {
        assert_eq!(world.settle().writes(), ["create Job b-y"]);
    }
}

#[test]
fn a_slot_is_held_until_no_pod_runs_and_the_spec_overrides_the_default() {
    let full = || {
        let jobs = json!([{"name": "x", "stop": true}, {"name": "y"}, {"name": "z"}]);
        World::new(&["--default-max-parallel=1"], inline_spec(jobs))
            .with_pod(0, json!({"phase": "Running"}))
            .settle()
    };
    assert_eq!(full().writes(), NONE);
    for world in [
        full().set("maxParallel", json!(2)),
        full().with_pod(0, json!({"phase": "Failed"})),
    ] {
        assert_eq!(world.settle().writes(), ["create Job b-y"]);
    }
}
