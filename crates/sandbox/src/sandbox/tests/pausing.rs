//! Pausing a sandbox, which saves its files and deletes its pod.

use super::*;

#[test]
fn the_endpoint_goes_before_the_snapshot_and_the_pod_after_it() {
    let mut world = with_pod(merged(
        ready(0),
        json!({"metadata": {"finalizers": ["kept"]}}),
    ));
    assert_eq!(
        world.request_pause(true).history(),
        ["Pausing", "endpoints []", CREATE_SNAPSHOT]
    );
    assert_eq!(world.set_snapshot("Committing").history(), NONE);
    assert_eq!(world.set_snapshot("Succeed").history(), ["delete Pod s-0"]);
    world.patch_pod("s-0", json!({"status": {"phase": "Failed"}}));
    assert_eq!(world.history(), ["Paused"]);
    assert_eq!(world.types(), "Paused");
}

#[test]
fn an_unrelated_edit_does_not_repeat_a_pause_or_a_resume() {
    assert_eq!(paused().extend_expiry().history(), NONE);
    let mut world = running();
    assert_eq!(world.request_pause(false).history(), NONE);
    assert_eq!(world.extend_expiry().history(), NONE);
    assert_eq!(world.phase(), Succeed);
}

#[test]
fn a_request_that_comes_during_another_follows_it() {
    let mut world = running();
    world.request_pause(true).run();
    world
        .request_pause(false)
        .set_snapshot("Succeed")
        .remove_pod("s-0");
    assert_eq!(
        world.history(),
        [
            "Paused",
            "Resuming",
            "edit the spec",
            "create Pod s-0",
            r#"endpoints [""]"#
        ]
    );
    assert_eq!(
        world.request_pause(true).set_pod(ready(0)).history(),
        [
            r#"endpoints ["ip0"]"#,
            "Succeed",
            DELETE_SNAPSHOT,
            "Pausing",
            "endpoints []",
            CREATE_SNAPSHOT
        ]
    );
}

#[test]
fn a_pause_that_cannot_work_is_refused_at_once() {
    let refusal = |mut world: World| {
        let history = world.request_pause(true).history();
        assert!(
            history
                .iter()
                .all(|it| it == "create Pod s-1" || it.contains("ip0")),
            "{history:?}"
        );
        assert_eq!(world.phase(), Succeed);
        world.message("PauseFailed")
    };
    let mut world = running();
    world.patch(json!({"spec": {"replicas": 2}}));
    assert!(refusal(world).contains("spec.replicas is 2"));

    let world = World::with_flags(&["--snapshot-registry="], sandbox(1), &[ready(0)]).settled();
    assert!(refusal(world).contains("--snapshot-registry"));

    let mut world = running();
    let foreign = json!({"spec": {"sandboxName": "another"}});
    world
        .set_snapshot("Succeed")
        .cluster
        .patch("SandboxSnapshot", "s-pause", foreign);
    assert!(refusal(world).contains("belongs to something else"));
}

#[test]
fn a_pod_that_is_lost_unsaved_fails_the_sandbox_for_good() {
    let mut world = running();
    world.request_pause(true).run();
    assert_eq!(
        world.set_snapshot("Committing").remove_pod("s-0").run(),
        NONE
    );
    world.set_snapshot("Failed").run();
    world.set_pod(ready(0)).run();
    assert_eq!(
        (world.phase(), &*world.reason("PauseFailed")),
        (Failed, "PodNotFound")
    );
}

#[test]
fn a_lost_pod_is_still_reported_when_the_pause_is_requested_again() {
    let mut world = running();
    world
        .request_pause(true)
        .step_until(Pausing)
        .remove_pod("s-0")
        .run();
    world
        .set_pod(ready(0))
        .request_pause(false)
        .request_pause(true)
        .run();
    assert_eq!(
        (world.phase(), &*world.reason("PauseFailed")),
        (Failed, "PodNotFound")
    );
}

#[test]
fn a_pooled_pause_forgets_the_pod_and_leaves_the_pool() {
    let world = pause(holding(pooled("s", 1), &["a"]), "a");
    let sandbox = world.sandbox();
    assert_eq!(world.lists(), json!([null, null, null]));
    assert_eq!(
        sandbox["spec"]["template"]["spec"]["containers"],
        json!([{"name": "c"}])
    );
    assert!(!sandbox.to_string().contains(POOL_FINALIZER) && sandbox["spec"]["poolRef"].is_null());
}

#[test]
fn a_container_that_was_wiped_is_not_saved_as_if_it_were_whole() {
    for has_begun in [false, true] {
        let mut world = running();
        world.request_pause(true);
        if has_begun {
            world.step_until(Pausing);
        }
        assert_eq!(world.set_pod(restarted(1, 0)).run(), NONE);
        assert_eq!(
            (world.phase(), &*world.reason("PauseFailed")),
            (Failed, "ContainerRestarted")
        );
    }
}

#[test]
fn a_snapshot_that_is_refused_ends_the_pause_without_a_detour_through_pending() {
    let mut world = running();
    world
        .cluster
        .refuse(Verb::Create, "SandboxSnapshot", 403, "quota");
    assert_eq!(
        world.request_pause(true).history(),
        ["Pausing", "endpoints []", r#"endpoints ["ip0"]"#, "Succeed"]
    );
    assert!(world.message("PauseFailed").ends_with("quota"));
}

#[test]
fn a_failed_pause_of_an_earlier_release_is_not_retried_by_the_upgrade() {
    let mut world = running();
    world.request_pause(true).run();
    world.set_snapshot("Failed").run();
    assert_eq!(
        world.remove_annotation(STATE).extend_expiry().history(),
        NONE
    );
    assert_eq!(world.phase(), Succeed);
}
