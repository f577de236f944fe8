//! The phase and the conditions of a sandbox that creates its own pods.

use super::*;

#[test]
fn one_ready_pod_sets_ready_and_all_ready_pods_set_all_ready() {
    let mut world = World::new(sandbox(2), &[]).settled();
    assert_eq!(
        (world.phase(), &*world.types()),
        (Pending, "Progressing Reconciling")
    );

    world
        .set_pod(ready(0))
        .set_pod(deleting(ready(1), "kept"))
        .run();
    assert_eq!(
        (world.phase(), &*world.types()),
        (Succeed, "Reconciling Ready")
    );
    let half = world.status();
    assert_eq!((half.replicas, half.allocated, half.ready), (2, 2, 1));

    assert_eq!(world.remove_pod("s-1").run(), ["create Pod s-1"]);
    world.set_pod(ready(1)).run();
    assert_eq!(world.types(), "Ready AllReady");
    let all = world.status();
    assert_eq!(
        (all.observed_generation, all.pause_observed_generation),
        (Some(3), Some(3))
    );
}

#[test]
fn a_sandbox_is_pending_until_its_endpoint_is_published() {
    let mut world = World::new(sandbox(1), &[ready(0)]);
    world
        .cluster
        .refuse(Verb::Update, "BatchSandbox", 403, "no");
    world.run();
    assert_eq!(
        (world.phase(), &*world.types()),
        (Pending, "Progressing Reconciling")
    );
    world.cluster.admit_all().advance(MINUTE);
    assert_eq!(world.history(), [r#"endpoints ["ip0"]"#, "Succeed"]);
}

#[test]
fn a_failure_is_recomputed_and_ends_when_the_pod_recovers() {
    let failing = |reason| waiting(1, "containerStatuses", reason);
    let mut world = World::new(
        sandbox(2),
        &[ready(0), failing("CreateContainerConfigError")],
    )
    .settled();
    assert_eq!(
        (world.phase(), &*world.types()),
        (Failed, "PodFailed Reconciling")
    );
    assert_eq!(
        world.message("PodFailed"),
        "1/2 observed pods failed; primary reason=CreateContainerConfigError; sample pod=s-1"
    );
    world.set_pod(failing("CrashLoopBackOff")).run();
    assert!(world.message("PodFailed").contains("CrashLoopBackOff"));
    world.set_pod(ready(1)).run();
    assert_eq!(
        (world.phase(), &*world.types()),
        (Succeed, "Ready AllReady")
    );
}

#[test]
fn a_failed_init_container_or_pod_is_reported_with_the_containers_name() {
    let init = with_pod(waiting(0, "initContainerStatuses", "CrashLoopBackOff"));
    assert!(
        init.message("PodFailed")
            .ends_with("container \"c\" is waiting: CrashLoopBackOff")
    );
    let exit = json!([{"name": "c", "state": {"terminated": {"exitCode": 7, "reason": "Error"}}}]);
    let dead = with_pod(pod(
        0,
        json!({"phase": "Failed", "containerStatuses": exit}),
    ));
    assert_eq!(
        (dead.phase(), &*dead.types()),
        (Failed, "PodFailed Stalled")
    );
    assert!(
        dead.message("PodFailed")
            .ends_with("container \"c\" exited with code 7 (Error)")
    );
}

#[test]
fn a_refused_create_shows_in_the_status() {
    for (code, type_) in [(403, "Reconciling"), (422, "Stalled")] {
        let mut world = World::new(sandbox(1), &[]);
        world.cluster.refuse(Verb::Create, "Pod", code, "no");
        assert_eq!(world.settled().message(type_), "cannot create Pod s-0: no");
    }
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
        let mut world = World::new(sandbox(1), &[pod]);
        // The disrupted pod would otherwise be replaced before the status is stored.
        world.cluster.refuse(Verb::Delete, "Pod", 403, "no");
        assert_eq!(world.settled().phase(), phase);
    }
}

#[test]
fn the_registrys_answer_outlasts_a_back_off_that_omits_it() {
    let pulling = |reason: &str, message: &str| {
        let state = json!({"waiting": {"reason": reason, "message": message}});
        pod(
            0,
            json!({"containerStatuses": [{"name": "c", "state": state}]}),
        )
    };
    let mut world = with_pod(pulling("ErrImagePull", "denied"));
    world.set_pod(pulling("ImagePullBackOff", "Back-off")).run();
    assert_eq!(
        world.message("Progressing"),
        "pod s-0: container \"c\" cannot pull its image: denied"
    );
}

#[test]
fn a_completed_sandbox_stays_so_without_its_annotations() {
    let mut world = World::new(in_phase(Completed), &[]);
    assert_eq!((world.run(), world.phase()), (vec![], Completed));
}
