//! Tests of the reason that a job has while it is Waiting or Active.

use super::*;

fn with_job(status: Value) -> World {
    one_job()
        .set("startTimeoutSeconds", json!(60))
        .with_job("x", status)
}

fn unscheduled(reason: &str) -> Value {
    json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": reason}]})
}

#[test]
fn a_job_is_running_only_while_its_container_runs_and_else_says_why_not() {
    let was_running = || {
        with_job(json!({"active": 1, "ready": 1}))
            .with_pod(0, running())
            .settle()
    };
    assert_eq!(state(&was_running().entry()), (JobPhase::Running, ""));
    let suspended = was_running().patch("Job", "b-x", json!({"spec": {"suspend": true}}));
    let (mut unready, mut sidecar_left) = (running(), exited(0));
    unready["conditions"][0]["status"] = json!("False");
    sidecar_left["phase"] = json!("Running");
    let proxy = json!({"name": "injected", "state": {"running": {}}});
    sidecar_left["containerStatuses"]
        .as_array_mut()
        .unwrap()
        .push(proxy);
    let with_pod = |status| was_running().with_pod(0, status);
    let cases = [
        (suspended, "Suspended"),
        (with_pod(unready), "PodNotReady"),
        (with_pod(sidecar_left), "ContainersStillRunning"),
        (with_pod(exited(0)), "Finishing"),
        (with_pod(exited(1)), "BackOff"),
        (
            with_pod(exited(1)).with_pod(1, unscheduled("Unschedulable")),
            "Unschedulable",
        ),
        (with_pod(exited(1)).with_pod(1, json!({})), "Starting"),
        (was_running().remove_all("Job"), "PreviousRunEnding"),
    ];
    for (world, reason) in cases {
        let entry = world.settle().entry();
        assert_eq!((entry.phase, &*entry.reason), (JobPhase::Active, reason));
        assert!(!entry.message.is_empty());
    }
    assert_eq!(
        World::referring(json!([{"name": "x"}]))
            .settle()
            .entry()
            .reason,
        "InvalidDeploymentReference"
    );
}

#[test]
fn the_start_timeout_counts_from_when_a_scheduling_gate_opens() {
    let gated = with_job(json!({"active": 1}))
        .with_pod(0, unscheduled("SchedulingGated"))
        .at(500)
        .settle();
    let admitted = gated
        .at(1000)
        .with_pod(0, unscheduled("Unschedulable"))
        .settle();
    let waiting = admitted.at(1059).settle();
    assert_eq!(waiting.phases(), [JobPhase::Active]);
    assert_eq!(waiting.at(1060).settle().entry().reason, "StartTimeout");
}

#[test]
fn a_refused_service_does_not_make_the_time_behind_a_scheduling_gate_count() {
    let ports = json!([{"containerPort": 80}]);
    let gated = with_job(json!({"active": 1}))
        .set("template/spec/containers/0/ports", ports)
        .refusing(Verb::Create, "Service", 403, "no")
        .with_pod(0, unscheduled("SchedulingGated"))
        .at(500)
        .settle();
    let admitted = gated.at(1000).with_pod(0, unscheduled("Unschedulable"));
    assert_eq!(admitted.settle().phases(), [JobPhase::Active]);
}
