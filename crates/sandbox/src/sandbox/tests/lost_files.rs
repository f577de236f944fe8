//! A sandbox that loses its files, with a pod or by a container's restart.

use super::*;

#[test]
fn a_restart_counts_only_after_the_pod_was_first_ready_whatever_the_clocks_say() {
    let mut world = with_pod(merged(ready(0), json!({"status": {"conditions": []}})));
    for (restarts, second, phase) in [(1, 5, Succeed), (2, -5, Failed)] {
        world.set_pod(restarted(restarts, second)).run();
        assert_eq!(world.phase(), phase);
    }
    // `kubectl replace` drops the records.
    world
        .patch(json!({"metadata": {"annotations": null}}))
        .run();
    assert_eq!(world.phase(), Failed);
}

#[test]
fn the_status_reveals_the_losses_of_a_sandbox_without_pod_records() {
    let marked = annotated(restarted(1, -9), "drover.dev/restarted", json!(true));
    for (pod, phase) in [
        (restarted(1, -1), Succeed),
        (restarted(1, 1), Failed),
        (marked, Failed),
    ] {
        let mut world = running();
        world.remove_annotation(STATE).set_pod(pod).run();
        assert_eq!(world.phase(), phase);
    }
    let mut world = running();
    world.remove_annotation(STATE).remove_pod("s-0").run();
    assert_eq!(
        world.message("PodReplaced"),
        "pods lost with their files: 1; the last was s-0"
    );
}

#[test]
fn the_status_that_alone_reveals_a_restart_is_kept_until_the_records_are_written() {
    for code in [500, 401] {
        let mut world = running();
        let before = world.status();
        world
            .cluster
            .refuse(Verb::Update, "BatchSandbox", code, "no");
        world
            .remove_annotation(STATE)
            .set_pod(restarted(1, 1))
            .run();
        assert_eq!(world.status(), before);
        world.cluster.admit_all().advance(MINUTE);
        assert_eq!(world.settled().phase(), Failed);
    }
}

#[test]
fn a_pod_that_the_kubelet_has_evicted_is_replaced_and_one_that_has_failed_is_left_with_a_warning() {
    let mut world = running();
    let failed = pod(0, json!({"phase": "Failed", "reason": "Evicted"}));
    assert_eq!(world.set_pod(failed).run(), NONE);
    let warning = world.cluster.events().pop().unwrap();
    assert!(warning.starts_with("Warning") && warning.ends_with("its files are lost"));
    let disrupted =
        json!({"status": {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}});
    assert_eq!(
        world.patch_pod("s-0", disrupted).run(),
        ["delete Pod s-0", "create Pod s-0"]
    );
    assert!(world.types().contains("PodReplaced"));
}

#[test]
fn a_pod_in_which_nothing_has_run_is_no_loss() {
    let mut world = with_pod(pod(0, json!({"phase": "Failed", "reason": "OutOfcpu"})));
    let other = merged(ready(0), json!({"metadata": {"uid": "other"}}));
    world.remove_pod("s-0").set_pod(other).run();
    assert_eq!(world.types(), "Ready AllReady");
}
