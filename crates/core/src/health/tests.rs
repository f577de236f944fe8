//! Tests of the health rules, on objects given as JSON.

use serde_json::{Value, json};

use super::{Code::*, *};

#[track_caller]
fn assert_health(object: Value, code: Code, message_part: &str) {
    let health = assess(&object).unwrap();
    assert_eq!(health.status, code, "{health:?}");
    assert!(health.message.contains(message_part), "{health:?}");
    assert!(code == Healthy || !health.message.is_empty());
}

fn object(api_version: &str, kind: &str, spec: Value, status: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"generation": 2}, "spec": spec, "status": status})
}

fn terminating(mut object: Value) -> Value {
    object["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
    object
}

fn conditions(list: &[(&str, &str)]) -> Value {
    list.iter()
        .map(|(type_, status)| json!({"type": type_, "status": status, "message": type_}))
        .collect()
}

fn job(list: &[(&str, &str)]) -> Value {
    object(
        "batch/v1",
        "Job",
        json!({"suspend": false}),
        json!({"conditions": conditions(list)}),
    )
}

fn with_suspend(mut job: Value) -> Value {
    job["spec"]["suspend"] = json!(true);
    job
}

fn pod(policy: &str, status: Value) -> Value {
    let init = json!([{"name": "sidecar", "restartPolicy": "Always"}, {"name": "init"}]);
    object(
        "v1",
        "Pod",
        json!({"restartPolicy": policy, "initContainers": init}),
        status,
    )
}

fn waiting(name: &str, reason: &str) -> Value {
    json!({"name": name, "state": {"waiting": {"reason": reason}}})
}

fn exited(name: &str, code: i32) -> Value {
    json!({"name": name, "state": {"terminated": {"exitCode": code, "message": "termination message"}}})
}

#[test]
fn a_jobs_false_conditions_are_ignored() {
    assert_health(job(&[("Failed", "False")]), Progressing, "");
    assert_health(job(&[("Complete", "False")]), Progressing, "");
    assert_health(job(&[("Suspended", "False")]), Progressing, "");
}

#[test]
fn a_job_is_suspended_only_while_spec_and_condition_agree() {
    assert_health(
        with_suspend(job(&[("Suspended", "True")])),
        Suspended,
        "Suspended",
    );
    assert_health(job(&[("Suspended", "True")]), Progressing, "");
    assert_health(with_suspend(job(&[])), Progressing, "");
}

#[test]
fn a_jobs_result_is_reported_early_and_during_deletion() {
    assert_health(job(&[("FailureTarget", "True")]), Degraded, "FailureTarget");
    assert_health(
        terminating(job(&[("SuccessCriteriaMet", "True")])),
        Healthy,
        "",
    );
    assert_health(terminating(job(&[])), Progressing, "deletion");
    let finished = |job| {
        serde_json::from_value::<crate::job::JobView>(job)
            .unwrap()
            .is_finished()
    };
    assert!(!finished(job(&[("FailureTarget", "True")])));
    assert!(finished(job(&[("Failed", "True")])));
}

#[test]
fn init_containers_and_sidecars_degrade_a_long_running_pod() {
    for name in ["init", "sidecar"] {
        assert_health(
            pod(
                "Always",
                json!({"initContainerStatuses": [waiting(name, "CrashLoopBackOff")]}),
            ),
            Degraded,
            name,
        );
    }
    let mut recovered = exited("init", 0);
    recovered["lastState"] = json!({"terminated": {"exitCode": 1}});
    assert_health(
        pod("Always", json!({"initContainerStatuses": [recovered]})),
        Progressing,
        "",
    );
}

#[test]
fn a_pod_that_runs_to_completion_is_progressing_unless_its_image_name_is_invalid() {
    assert_health(
        pod(
            "Never",
            json!({"containerStatuses": [waiting("app", "ErrImagePull")]}),
        ),
        Progressing,
        "ErrImagePull",
    );
    assert_health(
        pod(
            "Never",
            json!({"containerStatuses": [waiting("app", "InvalidImageName")]}),
        ),
        Degraded,
        "app",
    );
    let unschedulable =
        json!([{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]);
    assert_health(
        pod("Never", json!({"conditions": unschedulable})),
        Progressing,
        "Unschedulable",
    );
}

#[test]
fn a_failed_pods_message_names_the_app_container_and_not_a_killed_sidecar() {
    let mut status = json!({
        "phase": "Failed",
        "initContainerStatuses": [exited("sidecar", 137), exited("init", 0)],
        "containerStatuses": [exited("fine", 0), exited("app", 3)],
    });
    assert_health(
        pod("Never", status.clone()),
        Degraded,
        "\"app\" exited with code 3",
    );
    status["message"] = json!("out of disk");
    assert_health(pod("Never", status), Degraded, "out of disk");
}

#[test]
fn a_past_exit_degrades_a_pod_only_if_it_was_a_failure_and_the_container_is_unready() {
    let running_pod = |ready: bool, code: i32| {
        let container =
            json!({"name": "app", "ready": ready, "lastState": {"terminated": {"exitCode": code}}});
        pod(
            "Always",
            json!({"phase": "Running", "containerStatuses": [container]}),
        )
    };
    for (ready, code, expected, message) in [
        (false, 1, Degraded, "code 1"),
        (false, 0, Progressing, ""),
        (true, 1, Progressing, ""),
    ] {
        assert_health(running_pod(ready, code), expected, message);
    }
    assert_health(pod("Always", Value::Null), Progressing, "");
    assert_health(pod("Always", json!({"phase": "Unknown"})), Unknown, "");
}

#[test]
fn a_pod_can_be_declared_long_running() {
    let mut serving = pod(
        "Never",
        json!({"phase": "Running", "conditions": conditions(&[("Ready", "True")])}),
    );
    assert_health(serving.clone(), Progressing, "");
    let view = serde_json::from_value(serving.clone()).unwrap();
    assert_eq!(of_pod(&view, Lifetime::LongRunning).status, Healthy);
    serving["metadata"]["annotations"] =
        json!({"argocd.argoproj.io/ignore-restart-policy": "true"});
    assert_health(serving, Healthy, "");
}

#[test]
fn an_autoscaler_that_can_scale_is_degraded_by_failing_metrics() {
    let list = json!([
        {"type": "AbleToScale", "status": "True"},
        {"type": "ScalingActive", "status": "False", "reason": "FailedGetExternalMetric"},
    ]);
    let autoscaler = object(
        "autoscaling/v2",
        "HorizontalPodAutoscaler",
        json!({}),
        json!({"conditions": list}),
    );
    assert_health(autoscaler, Degraded, "FailedGetExternalMetric");
}

#[test]
fn an_on_delete_daemon_set_still_needs_available_pods() {
    let daemon_set = |available: i32| {
        let status = json!({"observedGeneration": 2, "desiredNumberScheduled": 2, "numberAvailable": available});
        object(
            "apps/v1",
            "DaemonSet",
            json!({"updateStrategy": {"type": "OnDelete"}}),
            status,
        )
    };
    assert_health(daemon_set(0), Progressing, "0 of 2 pods are available");
    assert_health(daemon_set(2), Healthy, "");
}

#[test]
fn a_stateful_set_waits_for_the_pods_above_its_partition() {
    let stateful_set = |updated: i32| {
        let spec = json!({"replicas": 3, "updateStrategy": {"rollingUpdate": {"partition": 1}}});
        let status =
            json!({"observedGeneration": 2, "readyReplicas": 3, "updatedReplicas": updated});
        object("apps/v1", "StatefulSet", spec, status)
    };
    assert_health(stateful_set(1), Progressing, "1 of 2 pods are updated");
    assert_health(stateful_set(2), Healthy, "");
}

#[test]
fn a_replica_set_that_cannot_create_pods_is_degraded_once_observed() {
    let replica_set = |observed: i32| {
        let status = json!({"observedGeneration": observed, "conditions": conditions(&[("ReplicaFailure", "True")])});
        object("apps/v1", "ReplicaSet", json!({"replicas": 1}), status)
    };
    assert_health(replica_set(1), Progressing, "generation 2");
    assert_health(replica_set(2), Degraded, "ReplicaFailure");
}

#[test]
fn a_custom_resource_is_assessed_by_its_conditions() {
    let custom = |observed: i32, list: &[(&str, &str)]| {
        let status = json!({"observedGeneration": observed, "conditions": conditions(list)});
        object("example.com/v1", "Job", json!({}), status)
    };
    assert_health(custom(-1, &[]), Progressing, "generation 2");
    assert_health(
        custom(1, &[("Stalled", "True")]),
        Progressing,
        "generation 2",
    );
    assert_health(
        custom(2, &[("Ready", "False"), ("Stalled", "True")]),
        Degraded,
        "Stalled",
    );
    assert_health(
        custom(2, &[("Ready", "True"), ("Reconciling", "True")]),
        Progressing,
        "Reconciling",
    );
    assert_health(custom(2, &[("Ready", "Unknown")]), Progressing, "");
    assert_health(custom(2, &[("Paused", "True")]), Suspended, "");
    assert_health(
        custom(2, &[("Ready", "True"), ("Stalled", "False")]),
        Healthy,
        "",
    );
    assert_health(
        terminating(custom(2, &[("Ready", "True")])),
        Progressing,
        "deletion",
    );
}

#[test]
fn an_unreadable_object_is_unknown_and_one_without_status_has_no_health() {
    assert_health(
        object(
            "apps/v1",
            "Deployment",
            json!({"replicas": "two"}),
            json!({}),
        ),
        Unknown,
        "spec.replicas",
    );
    assert_eq!(
        assess(&json!({"apiVersion": "v1", "kind": "ConfigMap"})),
        None
    );
}
