use serde_json::{Value, json};

use super::{Code::*, *};

#[track_caller]
fn check(object: Value, code: Code, message_part: &str) {
    let health = assess(&object).unwrap();
    assert_eq!(health.status, code, "{health:?}");
    assert!(health.message.contains(message_part), "{health:?}");
    assert!(code == Healthy || !health.message.is_empty());
}

fn object(api_version: &str, kind: &str, spec: Value, status: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"generation": 2}, "spec": spec, "status": status})
}

fn deleted(mut object: Value) -> Value {
    object["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
    object
}

fn conditions(list: &[(&str, &str)]) -> Value {
    list.iter()
        .map(|(type_, status)| json!({"type": type_, "status": status, "message": type_}))
        .collect()
}

fn job(suspend: bool, list: &[(&str, &str)]) -> Value {
    object(
        "batch/v1",
        "Job",
        json!({"suspend": suspend}),
        json!({"conditions": conditions(list)}),
    )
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

fn waits(name: &str, reason: &str) -> Value {
    json!({"name": name, "state": {"waiting": {"reason": reason}}})
}

fn exited(name: &str, code: i32) -> Value {
    json!({"name": name, "state": {"terminated": {"exitCode": code, "message": "last words"}}})
}

#[test]
fn only_true_conditions_decide_a_job() {
    check(job(false, &[("Failed", "False")]), Progressing, "");
    check(job(false, &[("Complete", "False")]), Progressing, "");
    check(job(false, &[("Suspended", "False")]), Progressing, "");
}

#[test]
fn a_job_is_suspended_only_while_spec_and_condition_agree() {
    check(job(true, &[("Suspended", "True")]), Suspended, "Suspended");
    check(job(false, &[("Suspended", "True")]), Progressing, "");
    check(job(true, &[]), Progressing, "");
}

#[test]
fn a_jobs_result_is_reported_early_and_during_deletion() {
    check(
        job(false, &[("FailureTarget", "True")]),
        Degraded,
        "FailureTarget",
    );
    check(
        deleted(job(false, &[("SuccessCriteriaMet", "True")])),
        Healthy,
        "",
    );
    check(deleted(job(false, &[])), Progressing, "deletion");
    let finished = |job| {
        serde_json::from_value::<crate::job::JobView>(job)
            .unwrap()
            .is_finished()
    };
    assert!(!finished(job(false, &[("FailureTarget", "True")])));
    assert!(finished(job(false, &[("Failed", "True")])));
}

#[test]
fn init_containers_and_sidecars_degrade_a_long_running_pod() {
    for name in ["init", "sidecar"] {
        check(
            pod(
                "Always",
                json!({"initContainerStatuses": [waits(name, "CrashLoopBackOff")]}),
            ),
            Degraded,
            name,
        );
    }
    let mut recovered = exited("init", 0);
    recovered["lastState"] = json!({"terminated": {"exitCode": 1}});
    check(
        pod("Always", json!({"initContainerStatuses": [recovered]})),
        Progressing,
        "",
    );
}

#[test]
fn a_finite_pod_progresses_with_its_cause_unless_the_image_name_is_invalid() {
    check(
        pod(
            "Never",
            json!({"containerStatuses": [waits("app", "ErrImagePull")]}),
        ),
        Progressing,
        "ErrImagePull",
    );
    check(
        pod(
            "Never",
            json!({"containerStatuses": [waits("app", "InvalidImageName")]}),
        ),
        Degraded,
        "app",
    );
    let unschedulable =
        json!([{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]);
    check(
        pod("Never", json!({"conditions": unschedulable})),
        Progressing,
        "Unschedulable",
    );
}

#[test]
fn a_failed_pod_blames_the_app_before_a_killed_sidecar() {
    let mut status = json!({
        "phase": "Failed",
        "initContainerStatuses": [exited("sidecar", 137), exited("init", 0)],
        "containerStatuses": [exited("fine", 0), exited("app", 3)],
    });
    check(
        pod("Never", status.clone()),
        Degraded,
        "\"app\" exited with code 3",
    );
    status["message"] = json!("out of disk");
    check(pod("Never", status), Degraded, "out of disk");
}

#[test]
fn a_past_exit_degrades_only_an_unready_container_that_exited_badly() {
    let unready_pod = |ready: bool, code: i32| {
        let container =
            json!({"name": "app", "ready": ready, "lastState": {"terminated": {"exitCode": code}}});
        pod(
            "Always",
            json!({"phase": "Running", "containerStatuses": [container]}),
        )
    };
    check(unready_pod(false, 1), Degraded, "code 1");
    check(unready_pod(false, 0), Progressing, "");
    check(unready_pod(true, 1), Progressing, "");
    check(pod("Always", Value::Null), Progressing, "");
    check(pod("Always", json!({"phase": "Unknown"})), Unknown, "");
}

#[test]
fn a_pod_can_be_declared_long_running() {
    let mut serving = pod(
        "Never",
        json!({"phase": "Running", "conditions": conditions(&[("Ready", "True")])}),
    );
    check(serving.clone(), Progressing, "");
    let view = serde_json::from_value(serving.clone()).unwrap();
    assert_eq!(of_pod(&view, Lifetime::LongRunning).status, Healthy);
    serving["metadata"]["annotations"] =
        json!({"argocd.argoproj.io/ignore-restart-policy": "true"});
    check(serving, Healthy, "");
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
    check(autoscaler, Degraded, "FailedGetExternalMetric");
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
    check(daemon_set(0), Progressing, "0 of 2 pods are available");
    check(daemon_set(2), Healthy, "");
}

#[test]
fn a_stateful_set_waits_for_the_pods_above_its_partition() {
    let stateful_set = |updated: i32| {
        let spec = json!({"replicas": 3, "updateStrategy": {"rollingUpdate": {"partition": 1}}});
        let status =
            json!({"observedGeneration": 2, "readyReplicas": 3, "updatedReplicas": updated});
        object("apps/v1", "StatefulSet", spec, status)
    };
    check(stateful_set(1), Progressing, "1 of 2 pods are updated");
    check(stateful_set(2), Healthy, "");
}

#[test]
fn a_replica_set_that_cannot_create_pods_is_degraded_once_observed() {
    let replica_set = |observed: i32| {
        let status = json!({"observedGeneration": observed, "conditions": conditions(&[("ReplicaFailure", "True")])});
        object("apps/v1", "ReplicaSet", json!({"replicas": 1}), status)
    };
    check(replica_set(1), Progressing, "generation 2");
    check(replica_set(2), Degraded, "ReplicaFailure");
}

#[test]
fn a_custom_resource_is_assessed_by_its_conditions() {
    let custom = |observed: i32, list: &[(&str, &str)]| {
        let status = json!({"observedGeneration": observed, "conditions": conditions(list)});
        object("example.com/v1", "Job", json!({}), status)
    };
    check(custom(-1, &[]), Progressing, "generation 2");
    check(
        custom(1, &[("Stalled", "True")]),
        Progressing,
        "generation 2",
    );
    check(
        custom(2, &[("Ready", "False"), ("Stalled", "True")]),
        Degraded,
        "Stalled",
    );
    check(
        custom(2, &[("Ready", "True"), ("Reconciling", "True")]),
        Progressing,
        "Reconciling",
    );
    check(custom(2, &[("Ready", "Unknown")]), Progressing, "");
    check(custom(2, &[("Paused", "True")]), Suspended, "");
    check(
        custom(2, &[("Ready", "True"), ("Stalled", "False")]),
        Healthy,
        "",
    );
    check(
        deleted(custom(2, &[("Ready", "True")])),
        Progressing,
        "deletion",
    );
}

#[test]
fn an_unreadable_object_is_unknown_and_one_without_status_has_no_health() {
    check(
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
