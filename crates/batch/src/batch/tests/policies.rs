//! Tests of the policies for a whole batch.

use super::{arrays::counted, *};

fn listed(count: usize, max_parallel: u32) -> World {
    World::inline(numbered_jobs(count)).set("maxParallel", json!(max_parallel))
}

fn memory(world: &World, job: &str) -> Value {
    world.job(job)["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"]
        .take()
}

#[test]
fn a_suspended_batch_starts_no_job_and_has_no_deadline() {
    let world = listed(2, 1)
        .set("activeDeadlineSeconds", json!(60))
        .settle();
    let world = world
        .set("suspend", json!(true))
        .exit("j0", 0, "")
        .settle()
        .at(100)
        .reconcile_again();
    assert_eq!(world.phases(), [JobPhase::Succeeded, JobPhase::Waiting]);
    assert!(world.true_conditions().contains(&"Paused".into()));
    let world = world.set("suspend", json!(false)).settle();
    assert_eq!(world.created_jobs(), ["b-j1"]);
    assert_eq!(world.wait(60).settle().phases()[1], JobPhase::Failed);
}

#[test]
fn a_failed_job_is_retried_with_a_growing_delay_up_to_the_limit() {
    let mut world = counted(1, 1)
        .set("retry", json!({"limit": 2, "delaySeconds": 5}))
        .settle();
    for delay in [5, 10] {
        world = world
            .exit("0", 1, "")
            .settle()
            .wait(delay - 2)
            .reconcile_again();
        assert_eq!(
            (world.writes().len(), state(&world.entry())),
            (0, (JobPhase::Active, "BackOff"))
        );
        world = world.wait(1).settle();
        assert_eq!(world.created_jobs(), ["b-0"]);
    }
    let entry = world.exit("0", 1, "").settle().entry();
    assert_eq!(
        (entry.phase, entry.failed, entry.pod_statuses.len()),
        (JobPhase::Failed, 3, 3)
    );
}

#[test]
fn a_disruption_is_free_even_with_no_retries() {
    let world = evicted(one_job().set("retry", json!({"limit": 0})).settle(), 0).settle();
    assert_eq!(
        (world.created_jobs(), world.entry().failed),
        (vec!["b-x"], 0)
    );
}

#[test]
fn too_many_failures_hold_the_other_jobs_until_the_limit_is_raised() {
    let world = counted(10, 1).set("maxFailed", json!("10%")).settle();
    let world = world.exit("0", 1, "").settle().exit("1", 1, "").settle();
    assert_eq!(world.jobs(), ["0", "1"]);
    assert_eq!(world.true_conditions(), ["Failed", "Stalled"]);
    assert_eq!(
        world.set("maxFailed", json!(2)).settle().created_jobs(),
        ["b-2"]
    );
}

#[test]
fn a_trial_holds_the_other_jobs_until_it_has_succeeded() {
    let world = listed(4, 4).set("trial", json!({"jobs": 2})).settle();
    let world = world.exit("j0", 0, "").exit("j1", 1, "").settle();
    assert_eq!((world.jobs().len(), world.is_stalled()), (2, true));
    let world = world.set("jobs/1/restart", json!("1")).settle();
    assert_eq!(world.created_jobs(), ["b-j1"]);
    assert_eq!(
        world.exit("j1", 0, "").settle().created_jobs(),
        ["b-j2", "b-j3"]
    );
}

#[test]
fn a_wrong_image_costs_a_million_items_only_the_trial() {
    let mut world = counted(1_000_000, 100).set("trial", json!({})).settle();
    assert_eq!(world.jobs().len(), 5);
    for job in world.jobs() {
        world = world.exit(&job, 127, "");
    }
    let world = world.settle();
    assert_eq!((world.created_jobs().len(), world.is_stalled()), (0, true));

    let mut world = world.set(
        "array/requests",
        json!([{"id": 1, "action": "Rerun", "phases": ["Failed"]}]),
    );
    world.cluster.step();
    assert!(!world.is_stalled());
    let mut world = world.settle();
    for job in ["0", "1", "2", "3", "4"] {
        world = world.exit(job, 0, "");
    }
    assert_eq!(world.settle().jobs().len(), 100);
}

#[test]
fn memory_grows_up_to_the_cap_and_is_shared_once_enough_jobs_have_needed_it() {
    let world = counted(4, 1).set(
        "template/spec/containers/0/resources",
        json!({"limits": {"memory": "100Mi"}}),
    );
    let mut world = world
        .set("onOutOfMemory", json!({"max": "300Mi", "shareAfter": 2}))
        .settle();
    for job in ["0", "1"] {
        assert_eq!(memory(&world, job), "100Mi");
        world = world.run_out_of_memory(job).settle().wait(1);
        assert_eq!(
            (memory(&world, job), world.entry().failed),
            (json!("200Mi"), 0)
        );
        world = world.exit(job, 0, "").settle();
    }
    for (job, amount) in [("2", "200Mi"), ("2", "300Mi")] {
        assert_eq!(memory(&world, job), amount);
        world = world.wait(1).run_out_of_memory(job).settle();
    }
    assert_eq!(
        (world.entry().phase, memory(&world, "3")),
        (JobPhase::Failed, json!("200Mi"))
    );
}

#[test]
fn a_failed_job_holds_its_dependents_until_a_restart_succeeds() {
    let world =
        World::inline(json!([{"name": "sum", "after": [{"job": "x"}]}, {"name": "x"}])).settle();
    assert_eq!(
        state(&world.entry()),
        (JobPhase::Waiting, "WaitingForPredecessor")
    );
    let world = world.exit("x", 1, "").settle();
    assert_eq!(
        (state(&world.entry()), world.is_stalled()),
        ((JobPhase::Waiting, "PredecessorFailed"), true)
    );
    let world = world.set("jobs/1/restart", json!("1")).settle();
    assert_eq!(world.created_jobs(), ["b-x"]);
    assert_eq!(world.exit("x", 0, "").settle().created_jobs(), ["b-sum"]);
}

#[test]
fn a_cycle_or_an_unknown_job_stalls_the_batch_and_holds_only_its_own_jobs() {
    for (other, fault) in [("a", "has a cycle"), ("typo", "there is no job \"typo\"")] {
        let jobs = json!([{"name": "a", "after": [{"job": "b"}]}, {"name": "b", "after": [{"job": other}]}, {"name": "x"}]);
        let world = World::inline(jobs).settle();
        assert!(
            world.is_stalled() && world.status().message.contains(fault),
            "{:?}",
            world.status()
        );
        assert_eq!(world.jobs(), ["x"]);
    }
}

#[test]
fn a_batch_waits_for_another_which_outlives_its_ttl_until_that_is_recorded() {
    let next = json!({"spec": with(inline_spec(json!([{"name": "y"}])), "after", json!([{"batch": "b"}]))});
    let world = one_job()
        .set("ttlSecondsAfterFinished", json!(0))
        .create("RadixBatch", "next", next)
        .settle();
    assert_eq!(world.created_jobs(), ["b-x"]);
    let mut world = world.exit("x", 0, "");
    world.cluster.settle();
    assert!(
        world.cluster.find("Job", "next-y").is_some()
            && world.cluster.find("RadixBatch", "b").is_none()
    );
}

#[test]
fn batches_that_wait_for_each_other_are_stalled() {
    let other = json!({"spec": with(inline_spec(json!([{"name": "y"}])), "after", json!([{"batch": "b"}]))});
    let world = one_job().set("after", json!([{"batch": "other"}])).settle();
    assert!(!world.is_stalled());
    let world = world.create("RadixBatch", "other", other).settle();
    assert_eq!(
        (state(&world.entry()), world.is_stalled()),
        ((JobPhase::Waiting, "DependencyCycle"), true)
    );
}

#[test]
fn a_result_over_a_limit_is_dropped_and_reported_once() {
    let world = listed(3, 3)
        .set("results", json!({"maxBytes": 3, "maxTotalBytes": 100}))
        .settle();
    let world = world
        .exit("j0", 0, "long")
        .exit("j1", 0, "abc")
        .exit("j2", 0, "def")
        .settle()
        .reconcile_again();
    assert_eq!(
        (world.results(), world.status().dropped_results),
        (json!({"j1": "abc"}), 2)
    );
    assert!(world.true_conditions().contains(&"ResultsDropped".into()));
}

#[test]
fn results_fill_one_config_map_after_another() {
    let mut world = counted(70, 70).settle();
    for job in world.jobs() {
        world = world.exit(&job, 0, &format!("{job:>4096}"));
    }
    let world = world.settle();
    assert_eq!(world.cluster.all("ConfigMap").len(), 3);
    assert!((0..70).all(|job| world.results()[job.to_string()] == format!("{job:>4096}")));
}

#[test]
fn finished_jobs_are_kept_as_long_as_the_spec_says() {
    let world = one_job()
        .set("jobTTLSecondsAfterFinished", json!(5))
        .settle()
        .exit("x", 0, "")
        .settle();
    assert_eq!(world.job("x")["spec"]["ttlSecondsAfterFinished"], 5);
}

#[test]
fn the_retries_for_memory_end_even_if_admission_resets_the_amount() {
    let mut world = counted(1, 1).set("onOutOfMemory", json!({"max": "400Mi"}));
    world.cluster.admit(|write| {
        if (write.verb, &*write.kind) == (Verb::Create, "Job") {
            write.object["spec"]["template"]["spec"]["containers"][0]["resources"] =
                json!({"limits": {"memory": "100Mi"}});
        }
        Ok(())
    });
    for _ in ["100Mi", "200Mi", "400Mi"] {
        world = world.settle().wait(1).run_out_of_memory("0");
    }
    assert_eq!(world.settle().entry().phase, JobPhase::Failed);
}
