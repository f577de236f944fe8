//! Tests of the reason that a job has while it is Waiting or Active.

use super::*;

fn with_job(status: Value) -> Scenario {
    Scenario::inline(json!([{"name": "x"}]))
        .set("startTimeoutSeconds", json!(60))
        .with_job("x", status)
}

fn unscheduled(reason: &str) -> Value {
    json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": reason}]})
}

#[test]
fn a_job_is_running_only_while_its_container_runs_and_else_says_why_not() {
    let was_running = with_job(json!({"active": 1, "ready": 1}))
        .with_pod(0, running())
        .stored();
    assert_eq!(
        (was_running.phases(), &*was_running.entry().reason),
        (vec![JobPhase::Running], "")
    );
    let (mut suspended, mut unready, mut sidecar_left) =
        (was_running.clone(), running(), exited(0));
    suspended.jobs[0]["spec"]["suspend"] = json!(true);
    unready["conditions"][0]["status"] = json!("False");
    sidecar_left["phase"] = json!("Running");
    let proxy = json!({"name": "injected", "state": {"running": {}}});
    sidecar_left["containerStatuses"]
        .as_array_mut()
        .unwrap()
        .push(proxy);
    let with_pod = |status| was_running.clone().with_pod(0, status);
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
        (was_running.clone().without_jobs(), "PreviousRunEnding"),
    ];
    for (scenario, reason) in cases {
        let entry = scenario.entry();
        assert_eq!((entry.phase, &*entry.reason), (JobPhase::Active, reason));
        assert!(!entry.message.is_empty());
    }
    assert_eq!(
        Scenario::referring(json!([{"name": "x"}]), None)
            .entry()
            .reason,
        "InvalidDeploymentReference"
    );
}

#[test]
fn a_job_with_no_pod_never_times_out() {
    let entry = with_job(json!({})).at(9999).entry();
    assert_eq!((entry.phase, &*entry.reason), (JobPhase::Waiting, "NoPod"));
    assert_eq!(
        with_job(json!({"startTime": time(9998)}))
            .at(9999)
            .entry()
            .reason,
        "Starting"
    );
}

#[test]
fn the_start_timeout_counts_from_when_a_scheduling_gate_opens() {
    let gated = with_job(json!({"active": 1}))
        .with_pod(0, unscheduled("SchedulingGated"))
        .at(500)
        .stored();
    let admitted = gated
        .with_pod(0, unscheduled("Unschedulable"))
        .at(1000)
        .stored();
    assert_eq!(admitted.clone().at(1059).phases(), [JobPhase::Active]);
    assert_eq!(admitted.at(1060).entry().reason, "StartTimeout");
}
