//! Resuming a paused sandbox, which creates a pod from its snapshot.

use drover_runtime::FieldValidation::{Strict, Warn};

use super::*;
use crate::{model::template_record::TemplateRecord, sandbox::field_checks};

fn pod_spec(world: &World) -> Value {
    world.cluster.get("Pod", "s-0")["spec"].take()
}

/// A sandbox whose resume has created a pod, which is now `pod`.
fn resumed_as(pod: Value) -> World {
    let mut world = paused();
    world.request_pause(false).run();
    assert_eq!(world.set_pod(pod).run(), NONE);
    world
}

#[test]
fn a_resume_pins_the_digest_before_the_pod_and_drops_the_snapshot_after_it() {
    let flags = [REGISTRY, "--resume-pull-secret=pull"];
    let mut world = pause(
        World::with_flags(&flags, sandbox(1), &[ready(0)]).settled(),
        "s-0",
    );
    let blank = json!({"spec": {"containers": [{"name": "c", "image": "blank"}]}});
    world.patch(json!({"spec": {"shardPatches": [blank]}}));
    assert_eq!(
        world.request_pause(false).history(),
        [
            "Resuming",
            "edit the spec",
            "create Pod s-0",
            r#"endpoints [""]"#
        ]
    );
    assert_eq!(
        pod_spec(&world)["containers"][0]["image"],
        "saved:1@sha256:d"
    );
    assert_eq!(
        pod_spec(&world)["imagePullSecrets"],
        json!([{"name": "pull"}])
    );
    assert_eq!(
        world.set_pod(ready(0)).history(),
        [r#"endpoints ["ip0"]"#, "Succeed", DELETE_SNAPSHOT]
    );
}

#[test]
fn a_template_from_before_the_field_check_stays_exempt_through_a_resume() {
    for (has_record, validation) in [(true, Strict), (false, Warn)] {
        let mut world = paused();
        if !has_record {
            world.remove_annotation(TemplateRecord::ANNOTATION);
        }
        assert_eq!(world.request_pause(false).run(), ["create Pod s-0"]);
        let sandbox = ParsedSandbox::new(decode(&world.sandbox()));
        assert_eq!(field_checks::validation(&sandbox), validation);
    }
}

#[test]
fn a_digest_that_is_not_known_to_be_a_manifests_is_not_pinned() {
    let mut world = paused();
    let unknown = json!({"metadata": {"annotations": {"drover.dev/pullable-digests": null}}});
    world.cluster.patch("SandboxSnapshot", "s-pause", unknown);
    world.request_pause(false).run();
    assert_eq!(
        world.sandbox()["spec"]["template"]["spec"]["containers"][0]["image"],
        "saved:1"
    );
}

#[test]
fn a_resume_that_would_start_blank_stays_paused() {
    let mut worlds = [paused(), paused(), paused()];
    worlds[0].cluster.delete("SandboxSnapshot", "s-pause");
    worlds[1].set_snapshot("Committing");
    worlds[2].patch(json!({"spec": {"template": {"spec": {"containers": [{"name": "renamed"}]}}}}));
    let reasons = ["SnapshotNotFound", "SnapshotNotReady", "ContainerNotFound"];
    for (mut world, reason) in worlds.into_iter().zip(reasons) {
        assert_eq!(
            (world.request_pause(false).run(), world.phase()),
            (vec![], Paused)
        );
        assert_eq!(
            [world.reason("ResumeFailed"), world.reason("Stalled")],
            [reason; 2]
        );
    }
}

#[test]
fn a_failed_resume_keeps_its_snapshot_until_the_pod_starts_or_it_is_paused_again() {
    let failed = || resumed_as(waiting(0, "containerStatuses", "ErrImagePull"));
    let mut world = failed();
    assert_eq!(world.phase(), Failed);
    assert!(
        world
            .message("ResumeFailed")
            .starts_with("1/1 observed pods failed during resume; ")
    );
    assert_eq!(world.set_pod(ready(0)).run(), [DELETE_SNAPSHOT]);
    assert_eq!(world.types(), "Ready AllReady");

    assert_eq!(failed().request_pause(true).run(), ["delete Pod s-0"]);
}

#[test]
fn a_resumed_pod_that_has_run_is_deleted_only_to_retry_once_it_is_dead() {
    let mut crashing = waiting(0, "containerStatuses", "CrashLoopBackOff");
    crashing["status"]["containerStatuses"][0]["containerID"] = json!("1");
    let mut world = resumed_as(crashing);
    assert_eq!(
        (world.request_pause(true).run(), world.phase()),
        (vec![], Failed)
    );
    assert_eq!(
        world
            .patch_pod("s-0", json!({"status": {"phase": "Failed"}}))
            .run(),
        NONE
    );
    assert_eq!(
        world.request_pause(false).run(),
        ["delete Pod s-0", "create Pod s-0"]
    );
}

#[test]
fn a_pool_that_comes_back_into_the_spec_does_not_take_the_restored_pod() {
    let mut world = pause(holding(pooled("s", 1), &["a"]), "a");
    world.request_pause(false).run();
    assert_eq!(world.set_pod(ready(0)).run(), [DELETE_SNAPSHOT]);
    assert_eq!(world.patch(json!({"spec": {"poolRef": "p"}})).run(), NONE);
    assert_eq!(world.status().ready, 1);
}

#[test]
fn a_sandbox_that_an_earlier_release_has_resumed_keeps_its_saved_image_when_its_template_is_reset()
{
    const SAVED: &str = "r.example/s-c:snap-gen2-0a1b@sha256:d";
    for (pause, image) in [(json!(false), json!(SAVED)), (Value::Null, Value::Null)] {
        let pod = merged(
            ready(0),
            json!({"spec": {"containers": [{"name": "c", "image": SAVED}]}}),
        );
        let sandbox = merged(sandbox(1), json!({"spec": {"pause": pause}}));
        let mut world = World::new(sandbox, &[pod]).settled();
        world.remove_pod("s-0").run();
        assert_eq!(pod_spec(&world)["containers"][0]["image"], image);
    }
}

#[test]
fn edits_during_a_pause_reach_the_resumed_pod_but_a_pool_does_not_replace_its_template() {
    let mut world = paused();
    world.cluster.create("Pool", "p", pool([0, 0, 0, 9]));
    // OpenSandbox's server resumes and changes the name of its egress Secret in one patch.
    let volumes = json!([{"name": "egress", "secret": {"secretName": "new"}}]);
    let template =
        json!({"spec": {"containers": [{"name": "c", "image": "blank"}], "volumes": volumes}});
    world
        .patch(json!({"spec": {"pause": false, "poolRef": "p", "template": template}}))
        .run();
    assert_eq!(
        pod_spec(&world)["containers"][0]["image"],
        "saved:1@sha256:d"
    );
    assert_eq!(pod_spec(&world)["volumes"], volumes);
}
