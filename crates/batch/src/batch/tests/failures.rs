//! Tests of writes and reads that keep failing.

use super::*;

fn take_creates(cluster: &mut Cluster) -> usize {
    cluster
        .take_requests()
        .iter()
        .filter(|request| request.starts_with("POST"))
        .count()
}

fn reasons(cluster: &Cluster) -> Vec<String> {
    stored_status(cluster)
        .job_statuses
        .into_iter()
        .map(|entry| entry.reason)
        .collect()
}

fn job_names(cluster: &Cluster) -> Vec<Value> {
    cluster
        .all("Job")
        .iter()
        .map(|job| job["metadata"]["name"].clone())
        .collect()
}

#[test]
fn a_full_quota_costs_four_creates_for_each_backoff_and_none_for_an_event() {
    let mut cluster = World::inline(numbered_jobs(200)).cluster;
    cluster
        .refuse(Verb::Create, "Job", 403, "exceeded quota: q")
        .settle();
    assert!(take_creates(&mut cluster) < 200);
    assert_eq!(reasons(&cluster), ["JobRefused"; 200]);
    for round in 0..3 {
        let pod = json!({"metadata": {"labels": {"radix-batch-name": "b"}}});
        cluster.create("Pod", &format!("p{round}"), pod).settle();
        assert_eq!(cluster.take_requests(), NONE);
        cluster.advance(LONGEST_BACKOFF).settle();
        assert_eq!(take_creates(&mut cluster), 4);
    }
    assert_eq!(cluster.events().len(), 1);

    cluster.admit_all().advance(LONGEST_BACKOFF).settle();
    assert_eq!(cluster.all("Job").len(), 200);
}

#[test]
fn stale_inputs_do_not_reset_the_backoff_of_a_refused_create() {
    let job = json!({"name": "x", "payloadSecretRef": {"name": "s", "key": "k"}});
    let mut cluster = World::inline(json!([job])).cluster;
    cluster.create("Secret", "s", json!({"data": {"k": ""}}));
    cluster.refuse(Verb::Create, "Job", 403, "exceeded quota: q");
    for _ in 0..1000 {
        cluster.settle().advance(Duration::from_millis(100));
    }
    // A back-off that started again after each read would cost about 60 creates. One retry may coincide
    // with a read.
    assert!((8..=24).contains(&take_creates(&mut cluster)));
}

#[test]
fn a_job_starts_when_its_missing_input_is_created() {
    let job = json!({"name": "x", "payloadSecretRef": {"name": "s", "key": "k"}});
    let mut cluster = World::inline(json!([job])).cluster;
    assert_eq!(reasons(cluster.settle()), ["PayloadNotFound"]);
    cluster.create("Secret", "s", json!({"data": {"k": ""}}));
    assert!(
        cluster
            .advance(Duration::from_secs(9))
            .settle()
            .all("Job")
            .is_empty()
    );
    assert_eq!(
        job_names(cluster.advance(Duration::from_secs(1)).settle()),
        ["b-x"]
    );

    cluster.take_requests();
    assert_eq!(
        cluster.advance(LONGEST_BACKOFF).settle().take_requests(),
        ["PATCH radixbatches b/status"]
    );
    assert_eq!(reasons(&cluster), ["NoPod"]);
}

#[test]
fn each_job_starts_as_soon_as_its_taken_name_is_free() {
    let mut cluster = World::inline(numbered_jobs(9)).cluster;
    for number in 0..8 {
        let foreign = json!({"metadata": {"labels": {"radix-batch-name": "other"}}});
        cluster.create("Job", &format!("b-j{number}"), foreign);
    }
    cluster.settle().advance(LONGEST_BACKOFF).settle();
    assert_eq!(reasons(&cluster)[..8], ["JobRefused"; 8]);
    for number in 0..8 {
        let name = format!("b-j{number}");
        let job = cluster.delete("Job", &name).settle().get("Job", &name);
        assert_eq!(job["metadata"]["ownerReferences"][0]["name"], "b");
    }
}

#[test]
fn a_denied_job_leaves_its_slot_to_the_next_and_is_not_retried_without_a_slot() {
    let mut cluster = World::inline(numbered_jobs(3))
        .set("maxParallel", json!(1))
        .cluster;
    cluster.admit(|write| match &*write.name {
        "b-j0" => Err(refusal(400, "admission webhook \"w\" denied the request")),
        _ => Ok(()),
    });
    assert_eq!(
        reasons(cluster.settle()),
        ["JobRefused", "Starting", "Queued"]
    );
    cluster.admit_all().advance(LONGEST_BACKOFF).settle();
    assert_eq!(job_names(&cluster), ["b-j1"]);
}

#[test]
fn a_create_with_an_unknown_outcome_keeps_its_slot() {
    let mut cluster = World::inline(numbered_jobs(2))
        .set("maxParallel", json!(1))
        .cluster;
    cluster
        .refuse(Verb::Create, "Job", 500, "failed calling webhook")
        .settle();
    assert_eq!(reasons(&cluster), ["FailedCreate", "Queued"]);
    assert_eq!(
        job_names(cluster.admit_all().advance(LONGEST_BACKOFF).settle()),
        ["b-j0"]
    );
}

#[test]
fn a_restart_whose_dry_run_fails_keeps_its_job_and_delays_no_stop() {
    let mut cluster = World::inline(numbered_jobs(2)).cluster;
    cluster
        .settle()
        .refuse(Verb::Create, "Job", 500, "failed calling webhook");
    let jobs = json!([{"name": "j0", "restart": "1"}, {"name": "j1", "stop": true}]);
    cluster
        .patch("RadixBatch", "b", json!({"spec": {"jobs": jobs}}))
        .settle();
    assert_eq!(job_names(&cluster), ["b-j0"]);
    assert_eq!(
        stored_status(&cluster).job_statuses[1].phase,
        JobPhase::Stopped
    );

    let job = cluster
        .admit_all()
        .advance(LONGEST_BACKOFF)
        .settle()
        .get("Job", "b-j0");
    assert_eq!(job["metadata"]["annotations"]["drover.dev/restart"], "1");
}

#[test]
fn a_full_quota_changes_neither_the_order_nor_the_reason_of_queued_jobs() {
    let mut cluster = World::inline(numbered_jobs(9))
        .set("maxParallel", json!(1))
        .cluster;
    cluster
        .refuse(Verb::Create, "Job", 403, "exceeded quota: q")
        .settle();
    assert_eq!(reasons(&cluster)[..3], ["JobRefused", "Queued", "Queued"]);
    assert_eq!(
        job_names(cluster.admit_all().advance(LONGEST_BACKOFF).settle()),
        ["b-j0"]
    );
}

#[test]
fn an_invalid_job_keeps_its_slot_until_its_result_is_stored() {
    let jobs = json!([{"name": "j0", "imageTagName": "bad"}, {"name": "j1"}]);
    let mut cluster = World::inline(jobs).set("maxParallel", json!(1)).cluster;
    cluster.admit(|write| match (&*write.name, &write.subresource) {
        ("b-j0", _) => Err(refusal(
            422,
            "spec.template.spec.containers[0].image: Invalid value",
        )),
        (_, Some(_)) => Err(refusal(500, "the status is not stored")),
        _ => Ok(()),
    });
    assert!(cluster.settle().all("Job").is_empty());
}

#[test]
fn the_refusals_of_other_writes_do_not_use_up_the_retries_of_refused_jobs() {
    let mut cluster = World::inline(numbered_jobs(5)).cluster;
    cluster.settle();
    cluster.admit(|write| match write.verb {
        Verb::Create => Err(refusal(403, "not now")),
        _ => Ok(()),
    });
    let mut jobs: Vec<_> = (0..5)
        .map(|n| json!({"name": format!("j{n}"), "restart": "1"}))
        .collect();
    jobs.push(json!({"name": "x", "payloadSecretRef": {"name": "s", "key": "k"}}));
    cluster.create("Secret", "s", json!({"data": {"k": ""}}));
    cluster
        .patch("RadixBatch", "b", json!({"spec": {"jobs": jobs}}))
        .settle();
    assert_eq!(reasons(&cluster)[5], "JobRefused");

    cluster.admit_all().admit(|write| {
        if write.is_dry_run {
            Err(refusal(403, "not now"))
        } else {
            Ok(())
        }
    });
    assert!(
        cluster
            .advance(LONGEST_BACKOFF)
            .settle()
            .find("Job", "b-x")
            .is_some()
    );
}

#[test]
fn a_refused_delete_of_a_job_that_runs_again_keeps_its_backoff() {
    let retried = |field, value| {
        let limits = json!({"limits": {"memory": "100Mi"}});
        let world = one_job().set("template/spec/containers/0/resources", limits);
        world.set(field, value).settle()
    };
    let retry = || retried("retry", json!({"limit": 1, "delaySeconds": 0}));
    let more_memory = retried("onOutOfMemory", json!({"max": "1Gi"}));
    for (world, reason) in [
        (retry().exit("x", 1, ""), "BackOff"),
        (evicted(retry(), 0), EVICTED),
        (more_memory.run_out_of_memory("x"), "OutOfMemory"),
    ] {
        let world = world.refusing(Verb::Delete, "Job", 403, "no").settle();
        assert_eq!(world.requested("DELETE jobs"), ["b-x"]);
        assert_eq!(world.entry().reason, reason);
        assert!(world.status().message.contains("cannot delete"));

        let world = world.admitting_all().wait(60).settle();
        assert_eq!(world.requested("DELETE jobs"), ["b-x"]);
    }
}
