//! Tests of batches that are close to the size that etcd can store.

use drover_core::conditions;
use drover_runtime::spec::OBJECT_SIZE_LIMIT;

use super::*;

/// `count` jobs that have a `restart` value. Their payloads fill the batch up to its size limit,
/// except for `room` bytes for each job.
fn large_jobs(count: usize, room: usize) -> Vec<Value> {
    let payload = "x".repeat(OBJECT_SIZE_LIMIT / count - room);
    (0..count)
        .map(|number| json!({"name": format!("j{number}"), "restart": "1", "payload": payload}))
        .collect()
}

/// Lets every Job succeed and then expire, and returns how many there were.
fn finish_jobs(cluster: &mut Cluster) -> usize {
    let names: Vec<_> = cluster
        .all("Job")
        .iter()
        .map(|job| job["metadata"]["name"].as_str().unwrap().to_owned())
        .collect();
    for name in &names {
        // The result of an externally managed Job needs no pod.
        cluster.patch(
            "Job",
            name,
            json!({"spec": {"managedBy": "example.com/queue"}, "status": ended("Complete")}),
        );
    }
    cluster.settle();
    for name in &names {
        assert_eq!(
            cluster.get("Job", name)["spec"]["ttlSecondsAfterFinished"],
            86400
        );
        cluster.delete("Job", name);
    }
    cluster.settle();
    names.len()
}

fn stalled_reason(status: &RadixBatchStatus) -> Option<&str> {
    conditions::find_true(&status.conditions, "Stalled").map(|stalled| &*stalled.reason)
}

#[test]
fn a_batch_with_little_room_runs_each_job_once_and_reports_its_end() {
    let mut cluster = World::inline(json!(large_jobs(60, 320))).cluster;
    cluster.admit(|write| {
        assert!(write.object.to_string().len() <= OBJECT_SIZE_LIMIT);
        Ok(())
    });
    cluster.settle();
    let waves = std::iter::repeat_with(|| finish_jobs(&mut cluster));
    let waves: Vec<_> = waves.take_while(|count| *count > 0).take(61).collect();
    assert!(
        waves.len() > 1 && waves.iter().sum::<usize>() == 60,
        "{waves:?}"
    );
    let status = stored_status(&cluster);
    assert!(conditions::is_true(&status.conditions, "Complete") && status.job_statuses.len() == 60);
}

#[test]
fn a_batch_over_the_limit_finishes_its_running_jobs_and_starts_no_others() {
    let first = json!({"name": "first", "restart": "1"});
    let mut cluster = World::inline(json!([first])).cluster;
    let mut jobs = large_jobs(20, 100);
    for job in &mut jobs {
        job["restart"] = json!("");
    }
    jobs.insert(0, first.clone());
    cluster
        .settle()
        .patch("RadixBatch", "b", json!({"spec": {"jobs": jobs}}))
        .settle();
    assert_eq!(finish_jobs(&mut cluster), 1);
    let status = stored_status(&cluster);
    assert_eq!(stalled_reason(&status), Some("LimitExceeded"));
    assert_eq!(
        json!(status.job_statuses),
        json!([{"name": "first", "phase": "Succeeded", "restart": "1"}])
    );
    assert_eq!(status.counts.unwrap().waiting, 20);
    assert!(cluster.all("Job").is_empty());

    cluster
        .patch(
            "RadixBatch",
            "b",
            json!({"spec": {"jobs": [first, {"name": "j0"}]}}),
        )
        .settle();
    assert_eq!(
        (
            cluster.all("Job").len(),
            stalled_reason(&stored_status(&cluster))
        ),
        (1, None)
    );
    assert!(cluster.find("Job", "b-j0").is_some());
}

#[test]
fn a_payload_counts_as_the_api_server_escapes_it() {
    for (character, reason) in [("x", None), ("<", Some("LimitExceeded"))] {
        let job = |name| json!({"name": name, "payload": character.repeat(100_000)});
        let status = World::inline(json!(["x", "y", "z"].map(job)))
            .settle()
            .status();
        assert_eq!(stalled_reason(&status), reason);
    }
}

#[test]
fn the_smallest_status_keeps_the_end_of_a_pod_whose_job_is_unfinished() {
    let mut jobs = large_jobs(20, 0);
    jobs.insert(0, json!({"name": "x"}));
    let attempts = |pod| {
        let active = World::inline(json!(jobs)).with_job("x", json!({"active": 1}));
        active.with_pod(0, pod).settle().entry().pod_statuses.len()
    };
    assert_eq!([running(), exited(0), exited(1)].map(attempts), [0, 1, 1]);
}
