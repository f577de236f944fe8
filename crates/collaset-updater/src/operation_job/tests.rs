//! Tests of OperationJobs, together with the set that carries them out.

use serde_json::{Value, json};

use crate::testing::{Object, World};

const KIND: &str = "OperationJob";

fn running(replicas: usize) -> World {
    let mut world = World::new(replicas);
    let containers = json!([{"name": "c", "image": "app:1"}, {"name": "side", "image": "side:1"}]);
    world.edit("template.spec.containers", containers).settle();
    world
}

/// Creates a job for the pods with `ids`.
fn create<'a>(world: &'a mut World, name: &str, ids: &[usize], mut spec: Value) -> &'a mut World {
    let target = |id: &usize| json!({"name": world.pod(*id).object_name(), "containers": spec["containers"].as_array().cloned().unwrap_or_default()});
    spec["targets"] = ids.iter().map(target).collect();
    world.create(KIND, name, json!({"spec": spec}))
}

fn progress<'a>(world: &'a World, name: &str) -> &'a str {
    world.get(KIND, name).text("/status/progress")
}

#[track_caller]
fn assert_no_marks(world: &World) {
    let pods = json!(world.all("Pod")).to_string();
    for mark in [
        "operation-job",
        "to-replace",
        "restart-request",
        "restart-done",
    ] {
        assert!(!pods.contains(mark), "{mark}");
    }
}

#[test]
fn pods_are_replaced_as_the_partition_rises_and_the_job_expires() {
    let mut world = running(2);
    create(
        &mut world,
        "j",
        &[0, 1],
        json!({"action": "Replace", "partition": 0}),
    )
    .settle();
    assert_eq!(
        (progress(&world, "j"), world.ids()),
        ("Pending", vec!["0", "1"])
    );
    world
        .patch(KIND, "j", json!({"spec": {"partition": 1}}))
        .settle();
    let details = world.get(KIND, "j").list("/status/targetDetails");
    assert_eq!(
        [&details[0]["progress"], &details[1]["progress"]],
        ["Succeeded", "Pending"]
    );
    assert_eq!(
        details[0].text("/extraInfo/NewPod"),
        world.pod(2).object_name()
    );

    world
        .patch(KIND, "j", json!({"spec": {"partition": 2}}))
        .settle()
        .assert_clean();
    assert_eq!(progress(&world, "j"), "Succeeded");
    assert!(world.get(KIND, "j").is("Ready"));
    assert_no_marks(&world);
    assert!(world.wait(1790).settle().find(KIND, "j").is_some());
    assert!(world.wait(11).settle().find(KIND, "j").is_none());
}

#[test]
fn two_jobs_for_one_pod_share_its_replacement() {
    let mut world = running(1);
    for name in ["j", "k"] {
        create(&mut world, name, &[0], json!({"action": "Replace"}));
    }
    world.settle().assert_clean();
    assert_eq!(
        [progress(&world, "j"), progress(&world, "k")],
        ["Succeeded"; 2]
    );
    assert_eq!(world.ids(), ["1"]);
}

#[test]
fn the_deadline_or_a_deletion_of_the_job_cancels_a_replacement() {
    for is_deleted in [false, true] {
        let mut world = running(1);
        world.has_node = false;
        create(
            &mut world,
            "j",
            &[0],
            json!({"action": "Replace", "activeDeadlineSeconds": 60}),
        )
        .settle();
        assert_eq!(
            (progress(&world, "j"), world.ids()),
            ("Processing", vec!["0", "1"])
        );
        if is_deleted {
            assert!(world.delete(KIND, "j").settle().find(KIND, "j").is_none());
        } else {
            let job = world.wait(60).settle().get(KIND, "j");
            assert_eq!(job.condition("Stalled")["reason"], "DeadlineExceeded");
        }
        assert_eq!(world.ids(), ["0"]);
        assert_no_marks(&world);
    }
}

#[test]
fn a_restart_changes_only_the_named_containers_and_each_job_restarts_once() {
    let mut world = running(2);
    let uids = world.uids();
    create(
        &mut world,
        "j",
        &[0],
        json!({"action": "Restart", "containers": ["side"]}),
    );
    create(&mut world, "k", &[0], json!({"action": "Restart"}))
        .settle()
        .assert_clean();
    let restarts = |id| {
        Vec::from_iter(
            world
                .pod(id)
                .list("/status/containerStatuses")
                .iter()
                .map(|it| &it["restartCount"]),
        )
    };
    assert_eq!([restarts(0), restarts(1)], [[1, 2], [0, 0]]);
    assert_eq!(
        ([progress(&world, "j"), progress(&world, "k")], world.uids()),
        (["Succeeded"; 2], uids)
    );
    assert_no_marks(&world);
}

#[test]
fn a_restart_that_has_to_recreate_the_pod_waits_for_the_jobs_delay_and_names_the_successor() {
    let mut world = World::settled(1);
    create(
        &mut world,
        "j",
        &[0],
        json!({"action": "Restart", "operationDelaySeconds": 30}),
    )
    .settle();
    assert_eq!(progress(world.wait(29).settle(), "j"), "Processing");
    let job = world.wait(2).settle().get(KIND, "j").clone();
    assert_eq!(
        job.text("/status/targetDetails/0/extraInfo/NewPod"),
        world.pod(0).object_name()
    );
}

#[test]
fn a_job_that_cannot_work_names_the_cause_and_touches_no_pod() {
    let mut world = running(1);
    let name = world.pod(0).object_name().to_owned();
    for (spec, cause) in [
        (
            json!({"action": "Replace", "targets": [{"name": "none"}]}),
            "PodNotFound",
        ),
        (
            json!({"action": "Restart", "targets": [{"name": name, "containers": ["none"]}]}),
            "ContainerNotFound",
        ),
        (
            json!({"action": "Reboot", "targets": [{"name": name}]}),
            "InvalidSpec",
        ),
        (
            json!({"action": "Replace", "targets": vec![json!({"name": name}); 1001]}),
            "LimitExceeded",
        ),
    ] {
        let job = cause.to_lowercase();
        world
            .edit("replicas", json!(1))
            .create(KIND, &job, json!({"spec": spec}))
            .settle();
        assert_eq!(world.get(KIND, &job).condition("Stalled")["reason"], cause);
        assert_eq!(world.writes_like("update Pod"), 0);
    }
}
