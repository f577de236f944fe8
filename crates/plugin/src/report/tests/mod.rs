//! Tests of the health, the tree and the root cause of Drover's custom resources, which [`Kind`]
//! describes.

mod evidence;

use serde_json::{Value, json};

use super::*;
use crate::render::{self, Detail};

/// Creates an object with an up-to-date status and one true condition.
fn object(
    kind: Kind,
    name: &str,
    spec: Value,
    mut status: Value,
    (type_, reason): (&str, &str),
) -> Object {
    status["observedGeneration"] = 2.into();
    status["conditions"] =
        json!([{"type": type_, "status": "True", "reason": reason, "message": "its own message"}]);
    Object::fake(kind, name, json!({"spec": spec, "status": status}))
}

fn with_condition(kind: Kind, name: &str, condition: (&str, &str)) -> Object {
    object(kind, name, json!({"replicas": 1}), json!({}), condition)
}

fn owned_by(owner: &str, mut object: Object) -> Object {
    object.json["metadata"]["ownerReferences"] = json!([{"uid": owner, "controller": true}]);
    object
}

fn pod(name: &str, phase: &str, mut container: Value) -> Object {
    container["name"] = "app".into();
    let ready = if container["ready"] == true {
        "True"
    } else {
        "False"
    };
    let status = json!({"phase": phase, "containerStatuses": [container], "conditions": [{"type": "Ready", "status": ready}]});
    Object::fake(
        Kind::Pod,
        name,
        json!({"spec": {"containers": [{"name": "app", "image": "shop:2"}]}, "status": status}),
    )
}

fn serving(name: &str) -> Object {
    pod(name, "Running", json!({"ready": true}))
}

fn waiting(name: &str, reason: &str, message: &str) -> Object {
    pod(
        name,
        "Pending",
        json!({"state": {"waiting": {"reason": reason, "message": message}}}),
    )
}

fn missing_image(name: &str) -> Object {
    waiting(
        name,
        "ErrImagePull",
        "failed to resolve reference \"shop:2\": shop:2: not found",
    )
}

fn ended(name: &str, phase: &str, code: i32, reason: &str) -> Object {
    pod(
        name,
        phase,
        json!({"state": {"terminated": {"exitCode": code, "reason": reason}}}),
    )
}

fn root_cause(root: &Object, others: &[Object]) -> String {
    TreeNode::of(root, &ChildIndex::new(others))
        .explanation()
        .to_owned()
}

const STARTING: (&str, &str) = ("Reconciling", "PodsNotReady");
const NO_IMAGE: &str = "pod web-2, container app: image not found: shop:2";

#[test]
fn a_tree_has_its_cause_first_and_only_its_own_pods_in_order() {
    let pods = [
        owned_by("web", waiting("web-1", "ContainerCreating", "")),
        owned_by("web", serving("web-10")),
        owned_by("web", missing_image("web-2")),
        owned_by("other", missing_image("web-0")),
    ];
    let tree = TreeNode::of(
        &with_condition(Kind::CollaSet, "web", STARTING),
        &ChildIndex::new(&pods),
    );
    let expected = "\
pod web-2, container app: image not found: shop:2

NAME            HEALTH        MESSAGE
collaset/web    Progressing   its own message
├─ pod/web-1    Progressing   container app: has not started yet
├─ pod/web-2    Degraded      container app: image not found: shop:2
└─ pod/web-10   Healthy
";
    assert_eq!(
        anstream::adapter::strip_str(&render::tree(&tree, Detail::Summary).unwrap()).to_string(),
        expected
    );
}

#[test]
fn a_pods_problem_is_described_in_plain_words() {
    let crashing = json!({"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": {"exitCode": 3}}});
    let unscheduled = json!([{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no cpu"}]);
    for (pod, expected) in [
        (
            waiting("p", "ImagePullBackOff", "401"),
            "pod p, container app: cannot pull image shop:2: 401",
        ),
        (
            waiting("p", "InvalidImageName", ""),
            "pod p, container app: invalid image name: shop:2",
        ),
        (
            pod("p", "Running", crashing),
            "pod p, container app: keeps crashing; last exited with code 3",
        ),
        (
            ended("p", "Failed", 137, "OOMKilled"),
            "pod p, container app: ran out of memory",
        ),
        (
            ended("p", "Succeeded", 0, "Completed"),
            "pod p, container app: exited with code 0",
        ),
        (
            waiting("p", "ContainerCreating", ""),
            "pod p, container app: has not started yet",
        ),
        (
            Object::fake(
                Kind::Pod,
                "p",
                json!({"status": {"conditions": unscheduled}}),
            ),
            "pod p: the pod has no node: Unschedulable: no cpu",
        ),
    ] {
        assert_eq!(
            root_cause(
                &with_condition(Kind::BatchSandbox, "s", STARTING),
                &[owned_by("s", pod)]
            ),
            expected
        );
    }
}

#[test]
fn a_pod_is_the_root_cause_only_of_conditions_that_it_explains() {
    let pods = [owned_by("web", missing_image("web-2"))];
    for (condition, expected) in [
        (("Stalled", "ProgressDeadlineExceeded"), NO_IMAGE),
        (("Stalled", "ErrImagePull"), NO_IMAGE),
        (("Stalled", "InvalidSpec"), "its own message"),
        (("Reconciling", "FailedCreate"), "its own message"),
        (("Ready", "PodsAvailable"), "its own message"),
    ] {
        assert_eq!(
            root_cause(&with_condition(Kind::CollaSet, "web", condition), &pods),
            expected,
            "{condition:?}"
        );
    }
    let mut stale = with_condition(Kind::CollaSet, "web", STARTING);
    stale.json["metadata"]["generation"] = 3.into();
    assert_eq!(
        root_cause(&stale, &pods),
        "generation 3 has not been observed yet"
    );
}

#[test]
fn a_waiting_sandbox_is_explained_by_its_pools_idle_pods_and_not_by_granted_pods() {
    let sandbox = object(
        Kind::BatchSandbox,
        "s",
        json!({"poolRef": "p"}),
        json!({}),
        ("Reconciling", "WaitingForPool"),
    );
    let mut granted = owned_by("p", missing_image("web-1"));
    granted.json["metadata"]["annotations"] = json!({"drover.dev/holder": r#"{"uid": "t"}"#});
    let others = [
        with_condition(Kind::Pool, "p", STARTING),
        granted,
        owned_by("p", missing_image("web-2")),
    ];
    assert_eq!(root_cause(&sandbox, &others), NO_IMAGE);
    assert_eq!(root_cause(&sandbox, &others[..2]), "its own message");
    assert!(
        root_cause(&with_condition(Kind::BatchSandbox, "t", STARTING), &others)
            .starts_with("pod web-1")
    );

    // A pod that is granted to another sandbox is not a child, even if this sandbox lists it.
    let mut listing = with_condition(Kind::BatchSandbox, "u", STARTING);
    listing.json["metadata"]["annotations"] =
        json!({"sandbox.opensandbox.io/alloc-status": r#"{"pods": ["web-1", "web-2"]}"#});
    assert_eq!(root_cause(&listing, &others), NO_IMAGE);
}

#[test]
fn a_claim_set_is_explained_by_a_pod_that_its_claim_has_bound_but_does_not_own() {
    let claim = object(
        Kind::CNClaim,
        "c",
        json!({"podName": "web-2"}),
        json!({}),
        ("Reconciling", "PodNotReady"),
    );
    let mut others = [owned_by("set", claim), missing_image("web-2")];
    let set = with_condition(Kind::CNClaimSet, "set", ("Reconciling", "ClaimsNotReady"));
    assert_eq!(root_cause(&set, &others), "cnclaim c: its own message");
    others[1].json["metadata"]["labels"] = json!({"pool.matrixorigin.io/claimed-by": "c"});
    assert_eq!(root_cause(&set, &others), NO_IMAGE);
}

#[test]
fn a_job_is_explained_by_its_latest_pod_or_by_its_last_pod_status() {
    let batch = |mut entry: Value| {
        entry["name"] = "x".into();
        let status = json!({"jobStatuses": [entry]});
        object(
            Kind::RadixBatch,
            "b",
            json!({"jobs": [{"name": "x"}]}),
            status,
            ("Reconciling", "JobsUnfinished"),
        )
    };
    let job = owned_by(
        "b",
        Object::fake(
            Kind::Job,
            "b-x",
            json!({"metadata": {"labels": {"radix-batch-job-name": "x"}}}),
        ),
    );
    let others = [
        job,
        owned_by("b-x", ended("b-x-1", "Failed", 2, "Error")),
        owned_by("b-x", serving("b-x-2")),
    ];
    let failed = batch(
        json!({"phase": "Failed", "podStatuses": [{"name": "gone", "phase": "Failed", "exitCode": 7}]}),
    );
    assert_eq!(
        root_cause(&failed, &others[..2]),
        "pod b-x-1, container app: exited with code 2"
    );
    assert_eq!(root_cause(&failed, &[]), "pod gone: exited with code 7");
    assert_eq!(
        root_cause(&batch(json!({"phase": "Running"})), &others),
        "its own message"
    );
    let timed_out =
        batch(json!({"phase": "Failed", "reason": "DeadlineExceeded", "message": "time is up"}));
    assert_eq!(
        root_cause(&timed_out, &others[..2]),
        "job b-x: failed: time is up"
    );
    assert_eq!(
        root_cause(
            &batch(json!({"phase": "Waiting", "reason": "JobRefused"})),
            &[]
        ),
        "job b-x: waiting: JobRefused"
    );
    assert_eq!(
        root_cause(&batch(json!({"phase": "Waiting", "reason": "Queued"})), &[]),
        "its own message"
    );
}

#[test]
fn a_cycle_of_owner_references_gives_a_finite_tree() {
    let objects = [
        owned_by("b", with_condition(Kind::CNClaimSet, "a", STARTING)),
        owned_by("a", with_condition(Kind::CNClaim, "b", STARTING)),
    ];
    let tree = TreeNode::of(&objects[0], &ChildIndex::new(&objects));
    assert_eq!(
        (tree.children.len(), tree.children[0].children.len()),
        (1, 0)
    );
}

#[test]
fn a_wait_continues_while_tasks_run_or_a_resume_is_pending() {
    let sandbox =
        |spec, status, type_| outcome(&object(Kind::BatchSandbox, "s", spec, status, (type_, "")));
    assert_eq!(
        sandbox(json!({}), json!({"taskRunning": 1}), "AllReady"),
        None
    );
    assert_eq!(
        sandbox(json!({}), json!({"taskSucceed": 1}), "AllReady"),
        Some(WaitResult::Done)
    );
    assert_eq!(
        sandbox(json!({}), json!({"taskRunning": 1}), "Stalled"),
        Some(WaitResult::Failed)
    );
    assert_eq!(
        sandbox(json!({"pause": true}), json!({"phase": "Paused"}), "Paused"),
        Some(WaitResult::Done)
    );
    assert_eq!(
        sandbox(
            json!({"pause": false}),
            json!({"phase": "Paused"}),
            "Paused"
        ),
        None
    );

    let mut set = with_condition(Kind::CollaSet, "web", ("Paused", "Paused"));
    for (ready, expected) in [("False", None), ("True", Some(WaitResult::Done))] {
        set.json["status"]["conditions"] =
            json!([{"type": "Paused", "status": "True"}, {"type": "Ready", "status": ready}]);
        assert_eq!(outcome(&set), expected);
    }
}

#[test]
fn without_conditions_the_phase_and_the_counts_decide() {
    let capacity = json!({"capacitySpec": {"bufferMin": 2, "poolMax": 3}});
    let jobs = |phase: &str| json!({"jobStatuses": [{"name": "x", "phase": phase}]});
    let (one_job, two) = (json!({"jobs": [{"name": "x"}]}), json!({"replicas": 2}));
    for (kind, spec, status, expected) in [
        (
            Kind::Pool,
            &capacity,
            json!({"observedGeneration": 2, "total": 1, "available": 1}),
            Code::Progressing,
        ),
        (
            Kind::Pool,
            &capacity,
            json!({"total": 3, "allocated": 2, "available": 1}),
            Code::Healthy,
        ),
        (Kind::Pool, &json!({}), Value::Null, Code::Progressing),
        (
            Kind::BatchSandbox,
            &two,
            json!({"observedGeneration": 2, "phase": "Succeed", "ready": 1}),
            Code::Progressing,
        ),
        (
            Kind::BatchSandbox,
            &two,
            json!({"observedGeneration": 2, "phase": "Failed"}),
            Code::Degraded,
        ),
        (
            Kind::RadixBatch,
            &one_job,
            jobs("Running"),
            Code::Progressing,
        ),
        (Kind::RadixBatch, &one_job, jobs("Failed"), Code::Degraded),
        (Kind::RadixBatch, &one_job, jobs("Stopped"), Code::Degraded),
        (Kind::RadixBatch, &one_job, jobs("Succeeded"), Code::Healthy),
        (
            Kind::CNClaimSet,
            &two,
            json!({"readyReplicas": 2}),
            Code::Healthy,
        ),
        (
            Kind::CNClaim,
            &two,
            json!({"phase": "Lost"}),
            Code::Degraded,
        ),
    ] {
        let object = Object::fake(kind, "o", json!({"spec": spec, "status": status}));
        assert_eq!(health(&object).status, expected, "{kind} with {status}");
    }
}

#[test]
fn a_healthy_sandbox_still_says_that_it_has_lost_a_pod() {
    let mut sandbox = with_condition(Kind::BatchSandbox, "s", ("AllReady", ""));
    sandbox.json["status"]["conditions"] = json!([
        {"type": "AllReady", "status": "True", "message": "ready"},
        {"type": "PodReplaced", "status": "True", "message": "lost"},
    ]);
    assert_eq!(assess::health(&sandbox).message, "ready; lost");
}

#[test]
fn a_wait_for_a_paused_sandbox_ends_only_if_no_resume_is_due() {
    let is_done = |pause: Value, reason: &str, active_at: &str| {
        let status = json!({
            "phase": "Paused",
            "pause": {"mode": "Volumes", "reason": reason},
            "idle": {"since": "2030-01-01T00:00:00Z", "activeAt": "seen"},
            "conditions": [{"type": "Paused", "status": "True"}],
        });
        let metadata = json!({"annotations": {"drover.dev/active-at": active_at}});
        let sandbox = json!({"metadata": metadata, "spec": {"pause": pause, "idlePolicy": {}}, "status": status});
        outcome(&Object::fake(Kind::BatchSandbox, "s", sandbox)) == Some(WaitResult::Done)
    };
    assert!(is_done(json!(false), "Idle", "seen") && is_done(json!(true), "Requested", "new"));
    assert!(!is_done(json!(null), "Idle", "new") && !is_done(json!(null), "NodeDrain", "seen"));
    assert!(!is_done(json!(false), "Requested", "seen"));
}
