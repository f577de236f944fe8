//! A sandbox that creates its pods from its template.

use drover_api::sandbox::{INDEX_LABEL, NAME_LABEL};

use super::*;

pub(super) fn sandbox(replicas: i32) -> Value {
    json!({
        "metadata": {"name": "s", "uid": "u", "generation": 3},
        "spec": {"replicas": replicas, "template": {"spec": {"containers": [{"name": "c"}]}}},
    })
}

fn stored(mut sandbox: Value, status: &BatchSandboxStatus) -> Value {
    sandbox["status"] = json!(status);
    sandbox
}

fn in_phase(phase: drover_api::sandbox::SandboxPhase) -> Value {
    stored(
        sandbox(1),
        &BatchSandboxStatus {
            phase: Some(phase),
            ..Default::default()
        },
    )
}

fn pod(index: usize, status: Value) -> Value {
    json!({"metadata": {"name": format!("s-{index}"), "uid": format!("pod{index}")}, "spec": {"nodeName": "n"}, "status": status})
}

pub(super) fn ready(index: usize) -> Value {
    let ready = json!([{"type": "Ready", "status": "True"}]);
    pod(
        index,
        json!({"phase": "Running", "podIP": format!("ip{index}"), "conditions": ready}),
    )
}

pub(super) fn waiting(index: usize, list: &str, reason: &str) -> Value {
    pod(
        index,
        json!({list: [{"name": "c", "state": {"waiting": {"reason": reason}}}]}),
    )
}

fn observe(sandbox: Value, pods: &[Value]) -> Observed {
    Fixture {
        sandbox,
        own_pods: pods.to_vec(),
        ..Fixture::default()
    }
    .observe()
}

fn plan(sandbox: Value, pods: &[Value]) -> Plan {
    plan_at(&observe(sandbox, pods), NOW)
}

fn writes(sandbox: Value, pods: &[Value]) -> Vec<String> {
    described(&plan(sandbox, pods))
}

/// The status once the endpoints are written.
fn status(mut sandbox: Value, pods: &[Value]) -> BatchSandboxStatus {
    if let Some(endpoints) = decide(&observe(sandbox.clone(), pods), &[], NOW)
        .assessed
        .unpublished_endpoints
    {
        sandbox["metadata"]["annotations"] = json!({ENDPOINTS_ANNOTATION: endpoints});
    }
    status_at(&observe(sandbox, pods), &[], NOW).unwrap()
}

#[test]
fn gaps_are_filled_and_the_highest_indexes_go_first() {
    let pods = [
        terminating(ready(0)),
        ready(2),
        ready(3),
        ready(10),
        terminating(ready(4)),
    ];
    assert_eq!(
        writes(sandbox(3), &pods),
        [
            "update BatchSandbox s",
            "delete Pod s-10",
            "delete Pod s-3",
            "create Pod s-1"
        ]
    );
}

#[test]
fn a_pod_has_the_labels_and_the_owner_whatever_the_template_says() {
    let mut sandbox = sandbox(1);
    sandbox["spec"]["template"]["metadata"] =
        json!({"name": "x", "namespace": "y", "labels": {INDEX_LABEL: "9"}});
    let metadata = plan(sandbox, &[]).writes().next().unwrap().body()["metadata"].clone();
    assert_eq!(
        (&metadata["name"], &metadata["namespace"]),
        (&json!("s-0"), &Value::Null)
    );
    assert_eq!(
        metadata["labels"],
        json!({NAME_LABEL: "s", INDEX_LABEL: "0"})
    );
    assert_eq!(metadata["ownerReferences"][0]["uid"], "u");
    assert_eq!(metadata["ownerReferences"][0]["blockOwnerDeletion"], true);
}

#[test]
fn the_plan_for_a_huge_sandbox_is_bounded() {
    assert!((1..1000).contains(&writes(sandbox(5000), &[]).len()));
}

#[test]
fn nothing_is_created_once_deletion_is_due_or_while_paused() {
    let expiring = |time: &str| {
        let mut sandbox = sandbox(1);
        sandbox["spec"]["expireTime"] = json!(time);
        sandbox
    };
    assert_eq!(
        writes(expiring("1970-01-01T00:00:00Z"), &[]),
        ["delete BatchSandbox s"]
    );
    let later = plan(expiring("1970-01-01T01:00:00.500000+00:00"), &[]);
    assert_eq!(
        later.deadline(),
        jiff::Timestamp::from_millisecond(3_600_500).ok()
    );
    assert!(writes(terminating(sandbox(1)), &[]).is_empty());
    assert!(writes(in_phase(Paused), &[]).is_empty());
}

#[test]
fn endpoints_follow_the_index_and_are_cleared_only_if_they_were_set() {
    let annotation = |sandbox, pods| {
        let plan = plan(sandbox, pods);
        plan.writes().next().and_then(|write| {
            write.body()["metadata"]["annotations"]
                .get(ENDPOINTS_ANNOTATION)
                .cloned()
        })
    };
    let pods = [ready(10), pod(0, json!({})), ready(2)];
    assert_eq!(
        annotation(sandbox(11), &pods),
        Some(json!(r#"["","ip2","ip10"]"#))
    );
    assert_eq!(annotation(sandbox(0), &[]), None);
    let mut emptied = sandbox(0);
    emptied["metadata"]["annotations"] = json!({ENDPOINTS_ANNOTATION: r#"["ip0"]"#});
    assert_eq!(annotation(emptied, &[]), Some(json!("[]")));
}

#[test]
fn one_ready_pod_sets_ready_and_all_ready_pods_set_all_ready() {
    assert_eq!(status_at(&observe(sandbox(2), &[]), &[], NOW), None);
    let starting = status(sandbox(2), &[pod(0, json!({}))]);
    assert_eq!(
        (starting.phase, types(&starting)),
        (Some(Pending), vec!["Progressing", "Reconciling"])
    );
    let half = status(
        stored(sandbox(2), &starting),
        &[ready(0), terminating(ready(1))],
    );
    assert_eq!(
        (half.phase, types(&half)),
        (Some(Succeed), vec!["Reconciling", "Ready"])
    );
    assert_eq!((half.replicas, half.allocated, half.ready), (2, 2, 1));
    let all = status(stored(sandbox(2), &half), &[ready(0), ready(1)]);
    assert_eq!(types(&all), ["Ready", "AllReady"]);
    assert_eq!(
        (all.observed_generation, all.pause_observed_generation),
        (Some(3), Some(3))
    );
}

#[test]
fn a_sandbox_is_pending_until_its_endpoint_is_published() {
    let unpublished = status_at(&observe(sandbox(1), &[ready(0)]), &[], NOW).unwrap();
    assert_eq!(
        (unpublished.phase, types(&unpublished)),
        (Some(Pending), vec!["Progressing", "Reconciling"])
    );
}

#[test]
fn a_failure_is_recomputed_and_ends_when_the_pod_recovers() {
    let failed = status(
        sandbox(2),
        &[
            ready(0),
            waiting(1, "containerStatuses", "CreateContainerConfigError"),
        ],
    );
    assert_eq!(
        (failed.phase, types(&failed)),
        (Some(Failed), vec!["PodFailed", "Reconciling"])
    );
    assert_eq!(
        message(&failed, "PodFailed"),
        "1/2 observed pods failed; primary reason=CreateContainerConfigError; sample pod=s-1"
    );
    let still = status(
        stored(sandbox(2), &failed),
        &[
            ready(0),
            waiting(1, "containerStatuses", "CrashLoopBackOff"),
        ],
    );
    assert!(message(&still, "PodFailed").contains("CrashLoopBackOff"));
    let recovered = status(stored(sandbox(2), &still), &[ready(0), ready(1)]);
    assert_eq!(
        (recovered.phase, types(&recovered)),
        (Some(Succeed), vec!["Ready", "AllReady"])
    );
}

#[test]
fn a_failed_init_container_or_pod_is_reported_with_the_containers_name() {
    let init = status(
        sandbox(1),
        &[waiting(0, "initContainerStatuses", "CrashLoopBackOff")],
    );
    assert!(message(&init, "PodFailed").ends_with("container \"c\" is waiting: CrashLoopBackOff"));
    let exit = json!([{"name": "c", "state": {"terminated": {"exitCode": 7, "reason": "Error"}}}]);
    let dead = status(
        sandbox(1),
        &[pod(
            0,
            json!({"phase": "Failed", "containerStatuses": exit}),
        )],
    );
    assert_eq!(
        (dead.phase, types(&dead)),
        (Some(Failed), vec!["PodFailed", "Stalled"])
    );
    assert!(message(&dead, "PodFailed").ends_with("container \"c\" exited with code 7 (Error)"));
}

#[test]
fn a_spec_that_cannot_work_makes_no_pod_and_names_its_field() {
    let cases = [
        ("template", Value::Null, "either template or poolRef"),
        (
            "template",
            json!({"spec": {"containers": 1}}),
            "spec.template.spec.containers",
        ),
        (
            "replicas",
            json!(5001),
            "spec.replicas is 5001, and the limit is 5000",
        ),
        (
            "shardPatches",
            json!([{"spec": {"containers": null}}]),
            "spec.shardPatches[0]: with it, spec.template.spec",
        ),
    ];
    for (field, value, named) in cases {
        let mut sandbox = sandbox(1);
        sandbox["spec"][field] = value;
        assert!(writes(sandbox.clone(), &[]).is_empty());
        assert!(message(&status(sandbox, &[]), "Stalled").contains(named));
    }
}

#[test]
fn a_refused_create_shows_in_the_status() {
    let observed = observe(sandbox(1), &[]);
    let plan = plan_at(&observed, NOW);
    for (refusal, type_) in [
        (FailureReason::Forbidden, "Reconciling"),
        (FailureReason::Invalid, "Stalled"),
    ] {
        let failure = Failure::new(plan.writes().next().unwrap(), "no", refusal);
        assert_eq!(
            message(&status_at(&observed, &[failure], NOW).unwrap(), type_),
            "cannot create Pod s-0: no"
        );
    }
}

/// The pod `s-0`, whose container has been restarted this often, the last time at `second` after
/// [`NOW`].
pub(super) fn restarted(count: i32, second: i64) -> Value {
    let finished = (NOW + jiff::SignedDuration::from_secs(second)).to_string();
    let last = json!({"terminated": {"exitCode": 1, "reason": "Error", "finishedAt": finished}});
    let status = json!({"name": "c", "ready": true, "restartCount": count, "state": {"running": {}}, "lastState": last});
    merged(ready(0), json!({"status": {"containerStatuses": [status]}}))
}

fn fixture(pod: Value) -> Fixture {
    let mut fixture = Fixture {
        sandbox: sandbox(1),
        own_pods: vec![pod],
        ..Fixture::default()
    };
    fixture.reconcile();
    fixture
}

#[test]
fn a_restart_counts_only_after_the_pod_was_first_ready_whatever_the_clocks_say() {
    let mut fixture = fixture(merged(ready(0), json!({"status": {"conditions": []}})));
    for (restarts, second, phase) in [(1, 5, Succeed), (2, -5, Failed)] {
        fixture.own_pods = vec![restarted(restarts, second)];
        fixture.reconcile();
        assert_eq!(fixture.status().phase, Some(phase));
    }
    // `kubectl replace` drops the records.
    fixture
        .edit(json!({"metadata": {"annotations": null}}))
        .reconcile();
    assert_eq!(fixture.status().phase, Some(Failed));
}

#[test]
fn the_status_reveals_the_losses_of_a_sandbox_without_pod_records() {
    let upgraded = |pods: Vec<Value>| {
        let mut fixture = fixture(ready(0));
        fixture
            .edit(json!({"metadata": {"annotations": {"drover.dev/state": null}}}))
            .own_pods = pods;
        fixture
    };
    let marked = merged(
        restarted(1, -9),
        json!({"metadata": {"annotations": {"drover.dev/restarted": "true"}}}),
    );
    for (pod, phase) in [
        (restarted(1, -1), Succeed),
        (restarted(1, 1), Failed),
        (marked, Failed),
    ] {
        let mut fixture = upgraded(vec![pod]);
        fixture.reconcile();
        fixture.reconcile();
        assert_eq!(fixture.status().phase, Some(phase));
    }
    let mut fixture = upgraded(Vec::new());
    fixture.reconcile();
    assert_eq!(
        message(&fixture.status(), "PodReplaced"),
        "pods lost with their files: 1; the last was s-0"
    );

    // Only the stored status shows the restart until the records are written.
    let observed = upgraded(vec![restarted(1, 1)]).observe();
    for refusal in [FailureReason::Unavailable, FailureReason::Unauthorized] {
        let failure = Failure::new(
            plan_at(&observed, NOW).writes().next().unwrap(),
            "no",
            refusal,
        );
        assert_eq!(status_at(&observed, &[failure], NOW), None);
    }
}

#[test]
fn the_address_of_a_pod_that_has_ended_is_withdrawn() {
    let mut fixture = fixture(ready(0));
    fixture.own_pods[0]["status"]["phase"] = json!("Failed");
    fixture.reconcile();
    assert_eq!(fixture.annotation(ENDPOINTS_ANNOTATION), json!([""]));
}

#[test]
fn an_exit_with_code_0_is_no_completion_if_the_kubelet_has_asked_for_it() {
    let exit = json!([{"name": "c", "state": {"terminated": {"exitCode": 0}}}]);
    let ended = json!({"spec": {"containers": [{"name": "c"}]}, "status": {"phase": "Succeeded", "containerStatuses": exit}});
    let disrupted = json!({"conditions": [{"type": "DisruptionTarget", "status": "True"}]});
    for (status, phase) in [
        (json!({}), Completed),
        (disrupted, Failed),
        (json!({"reason": "DeadlineExceeded"}), Failed),
    ] {
        let pod = merged(merged(ready(0), ended.clone()), json!({"status": status}));
        assert_eq!(fixture(pod).status().phase, Some(phase));
    }
}

#[test]
fn the_registrys_answer_outlasts_a_back_off_that_omits_it() {
    let pulling = |reason: &str, message: &str| {
        pod(
            0,
            json!({"containerStatuses": [{"name": "c", "state": {"waiting": {"reason": reason, "message": message}}}]}),
        )
    };
    let mut fixture = fixture(pulling("ErrImagePull", "denied"));
    fixture.own_pods = vec![pulling("ImagePullBackOff", "Back-off")];
    fixture.reconcile();
    assert_eq!(
        message(&fixture.status(), "Progressing"),
        "pod s-0: container \"c\" cannot pull its image: denied"
    );
}

#[test]
fn a_pod_that_the_kubelet_has_evicted_is_replaced_and_one_that_has_failed_is_left_with_a_warning() {
    let mut fixture = fixture(ready(0));
    fixture.own_pods[0]["status"] = json!({"phase": "Failed", "reason": "Evicted"});
    assert_eq!(fixture.reconcile(), [""; 0]);
    assert!(
        plan_at(&fixture.observe(), NOW).warnings()[0]
            .message
            .ends_with("its files are lost")
    );
    fixture.own_pods[0]["status"]["conditions"] =
        json!([{"type": "DisruptionTarget", "status": "True"}]);
    assert_eq!(fixture.reconcile(), ["delete Pod s-0"]);
    fixture.own_pods.clear();
    assert_eq!(
        (
            fixture.reconcile(),
            types(&fixture.status()).contains(&"PodReplaced")
        ),
        (vec!["create Pod s-0".into()], true)
    );
}

#[test]
fn a_pod_in_which_nothing_has_run_is_no_loss() {
    let mut fixture = fixture(pod(0, json!({"phase": "Failed", "reason": "OutOfcpu"})));
    fixture.own_pods = vec![merged(ready(0), json!({"metadata": {"uid": "other"}}))];
    fixture.reconcile();
    assert_eq!(types(&fixture.status()), ["Ready", "AllReady"]);
}

#[test]
fn a_completed_sandbox_stays_so_without_its_annotations() {
    let mut fixture = Fixture {
        sandbox: in_phase(Completed),
        ..Fixture::default()
    };
    assert_eq!(
        (fixture.reconcile(), fixture.status().phase),
        (vec![], Some(Completed))
    );
}
