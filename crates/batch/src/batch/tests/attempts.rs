//! Tests of a job's `podStatuses`. Each item of that list records one pod, and is called an *attempt*.

use drover_api::batch::PodPhase::{self, *};

use super::*;

fn active() -> World {
    one_job().settle().with_job("x", json!({"active": 1}))
}

fn in_state(phase: &str, state: Value) -> Value {
    json!({"phase": phase, "containerStatuses": [{"name": "injected", "ready": true}, {"name": "c", "imageID": "id", "state": state}]})
}

fn attempts(world: &World) -> Vec<(i32, PodPhase)> {
    world
        .entry()
        .pod_statuses
        .iter()
        .map(|pod| (pod.pod_index, pod.phase))
        .collect()
}

#[test]
fn a_pod_is_described_by_the_jobs_first_container_or_else_by_itself() {
    let exit = |code: i32, reason: &str| json!({"terminated": {"exitCode": code, "reason": reason, "message": "m"}});
    let mut timed_out = in_state("Failed", json!({"running": {}}));
    (timed_out["reason"], timed_out["message"]) = (json!("DeadlineExceeded"), json!("too long"));
    let unscheduled = json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no node"}]});
    let mut setup_failed = in_state("Failed", json!({"waiting": {"reason": "PodInitializing"}}));
    setup_failed["initContainerStatuses"] = json!([{"name": "i", "state": exit(2, "Error")}]);
    let cases = [
        (
            in_state(
                "Pending",
                json!({"waiting": {"reason": "ImagePullBackOff", "message": "m"}}),
            ),
            Pending,
            "ImagePullBackOff",
            "m",
        ),
        (
            in_state("Running", exit(0, "completed")),
            Succeeded,
            "completed",
            "m",
        ),
        (
            in_state("Failed", exit(0, "OOMKilled")),
            Failed,
            "OOMKilled",
            "Out of memory.\nm",
        ),
        (
            in_state("Succeeded", json!({"running": {}})),
            Succeeded,
            "",
            "",
        ),
        (timed_out, Failed, "DeadlineExceeded", "too long"),
        (unscheduled, Pending, "Unschedulable", "no node"),
        (
            setup_failed,
            Failed,
            "Error",
            "container \"i\" exited with code 2 (Error): m",
        ),
    ];
    for (pod, phase, reason, message) in cases {
        let seen = active()
            .with_pod(0, pod)
            .settle()
            .entry()
            .pod_statuses
            .remove(0);
        assert_eq!(
            (seen.phase, &*seen.reason, &*seen.message, &*seen.image),
            (phase, reason, message, "app:1")
        );
    }
}

#[test]
fn attempts_are_numbered_by_creation_and_outlive_their_pods() {
    let failed = || in_state("Failed", json!({"terminated": {"exitCode": 1}}));
    let running = in_state("Running", json!({"running": {"startedAt": time(3)}}));
    let world = active()
        .with_pod(2, running)
        .with_pod(1, failed())
        .settle()
        .with_pod(2, json!({"phase": "Unknown"}))
        .settle();
    assert_eq!(attempts(&world), [(0, Failed), (1, Running)]);
    let world = world.remove_all("Pod").settle();
    assert_eq!(
        (attempts(&world), &*world.entry().pod_statuses[1].reason),
        (vec![(0, Failed), (1, Failed)], "PodNotFound")
    );

    let many = (3..15)
        .fold(world, |world, second| world.with_pod(second, failed()))
        .settle();
    assert_eq!(
        attempts(&many),
        (4..14).map(|index| (index, Failed)).collect::<Vec<_>>()
    );
}

#[test]
fn a_stop_stops_the_open_attempts_for_good_and_invents_none() {
    let running = active()
        .with_pod(0, in_state("Running", json!({"running": {}})))
        .settle();
    let stopped = running.set("jobs/0/stop", json!(true)).settle();
    let ended = stopped.with_pod(0, json!({"phase": "Failed"})).settle();
    assert_eq!(attempts(&ended), [(0, Stopped)]);
    let without_pod = active().settle().set("jobs/0/stop", json!(true)).settle();
    assert_eq!(attempts(&without_pod), []);
}

#[test]
fn a_pods_end_counts_whether_it_is_seen_before_its_jobs_or_after() {
    let succeeded = in_state("Succeeded", json!({"terminated": {"reason": "Completed"}}));
    assert_eq!(
        active()
            .with_pod(0, succeeded.clone())
            .set("jobs/0/stop", json!(true))
            .settle()
            .writes(),
        NONE
    );
    let done = active()
        .with_pod(0, json!({"phase": "Running"}))
        .with_job("x", ended("Complete"))
        .settle();
    assert_eq!(
        (done.phases(), &*done.entry().reason),
        (vec![JobPhase::Active], "Finishing")
    );
    let done = done.with_pod(0, succeeded).settle();
    assert_eq!(
        (done.phases(), attempts(&done)),
        (vec![JobPhase::Succeeded], vec![(0, Succeeded)])
    );
}

#[test]
fn the_largest_status_is_under_512_kib_and_keeps_the_latest_attempts() {
    let names: Vec<_> = (0..500).map(|number| format!("{number:061}")).collect();
    let attempt = |index| json!({"name": "p".repeat(63), "phase": "Failed", "podIndex": index, "exitCode": 1, "restartCount": 0, "image": "i".repeat(80), "message": "m".repeat(400)});
    let entry = |name| json!({"name": name, "phase": "Failed", "message": "m".repeat(400), "podStatuses": (0..10).map(attempt).collect::<Value>()});
    let world = World::inline(names.iter().map(|name| json!({"name": name})).collect());
    let world = world
        .with_status(json!({"jobStatuses": names.iter().map(entry).collect::<Value>()}))
        .settle();
    let stored = world.batch()["status"].take();
    assert!(stored.to_string().len() < 512 << 10);
    assert_eq!(attempts(&world), [(9, Failed)]);
    assert_eq!(world.reconcile_again().batch()["status"], stored);
}

#[test]
fn a_termination_message_is_kept_as_it_is() {
    for (reason, written, shown) in [
        ("Error", "why\n", "why\n"),
        ("OOMKilled", "", "Out of memory."),
    ] {
        let exit = json!({"terminated": {"exitCode": 1, "reason": reason, "message": written}});
        assert_eq!(
            active()
                .with_pod(0, in_state("Failed", exit))
                .settle()
                .entry()
                .pod_statuses[0]
                .message,
            shown
        );
    }
}
