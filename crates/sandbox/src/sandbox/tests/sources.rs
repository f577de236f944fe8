//! What the snapshot reconciler is told about a sandbox's pods.

use super::*;

#[test]
fn a_listed_pod_of_another_sandbox_is_no_source() {
    // A sandbox can list another sandbox's pod after OpenSandbox's controller has paused it, and if
    // its manifest is a copy.
    for sandbox in [sandbox(1), pooled("s", 1)] {
        let sandbox = listing(sandbox, ALLOC_STATUS_ANNOTATION, &["a"]);
        let mut world = World::pooled(sandbox, &[held_pod("a", "other")]);
        // The sandbox keeps its list, and gets no pod of its own.
        world
            .cluster
            .refuse(Verb::Update, "BatchSandbox", 403, "no")
            .refuse(Verb::Create, "Pod", 403, "no");
        assert!(world.settled().source_pods().is_empty());
    }
}

#[test]
fn a_container_that_was_renamed_is_not_saved_and_an_injected_one_is_left_out() {
    let mut world = running();
    let mut saved = |containers: Value| {
        world
            .patch_pod("s-0", json!({"spec": {"containers": containers}}))
            .run();
        world.source_pods().remove(0).containers.ok()
    };
    assert_eq!(
        saved(json!([{"name": "c"}, {"name": "injected"}])),
        Some(vec!["c".into()])
    );
    assert_eq!(saved(json!([{"name": "old"}])), None);
}

#[test]
fn a_volume_that_the_template_no_longer_has_is_still_saved() {
    let volumes = |volumes| json!({"spec": {"template": {"spec": {"volumes": volumes}}}});
    let sandbox = merged(
        sandbox(1),
        volumes(json!([{"name": "work", "emptyDir": {}}])),
    );
    let mut world = World::new(sandbox, &[]).settled();
    world.set_pod(ready(0)).patch(volumes(Value::Null)).run();
    assert_eq!(
        world.source_pods().remove(0).template_volumes.unwrap(),
        ["work"]
    );
}
