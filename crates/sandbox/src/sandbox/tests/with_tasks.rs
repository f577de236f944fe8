use drover_executor::api::Terminated;

use super::*;
use crate::sandbox::{
    executors::{Order, Seen},
    tasks,
};

/// A sandbox whose pods `a`, `b` and so on have been delivered.
fn scene(replicas: usize, policy: &str) -> Scene {
    let task = json!({"spec": {"timeoutSeconds": 5, "process": {"command": ["run"], "env": [{"name": "A", "value": "a"}]}}});
    let sandbox = merged(
        pooled("s", replicas.try_into().unwrap()),
        json!({"spec": {"taskTemplate": task, "taskResourcePolicyWhenCompleted": policy}}),
    );
    let mut scene = Scene::pooled(
        sandbox,
        &["a", "b", "c"].map(|pod| held_pod(pod, "s"))[..replicas],
    );
    assert!(
        tasks::errands(&scene.observe()).is_empty(),
        "nothing starts before the finalizer is stored"
    );
    scene.pass();
    scene
}

impl Scene {
    pub(super) fn hears(&mut self, pod: &str, seen: Seen) -> &mut Self {
        self.reports.insert(
            format!("{pod}-uid"),
            Report {
                seen,
                ..Report::default()
            },
        );
        self
    }

    fn orders(&self) -> Vec<String> {
        let describe = |order: Order| {
            if let Order::Run(task, _) = order {
                format!("Run {task}")
            } else {
                format!("{order:?}")
            }
        };
        tasks::errands(&self.observe())
            .into_iter()
            .map(|errand| describe(errand.order))
            .collect()
    }

    fn counts(&self) -> [i32; 5] {
        let status = self.status();
        [
            status.task_running,
            status.task_succeed,
            status.task_failed,
            status.task_pending,
            status.task_unknown,
        ]
    }
}

fn ended(task: usize, exit_code: i32) -> Seen {
    Seen::Ended(
        task,
        Terminated {
            exit_code,
            ..Terminated::default()
        },
    )
}

#[test]
fn an_unknown_field_fails_a_task_unless_the_template_is_from_before_the_check() {
    let misspelt =
        json!({"spec": {"process": {"command": ["true"], "env": [{"name": "A", "vaule": "1"}]}}});
    let new = merged(pooled("s", 1), json!({"spec": {"taskTemplate": misspelt}}));
    let mut scene = Scene::pooled(new.clone(), &[held_pod("a", "s")]);
    scene.pass();
    assert!(
        message(&scene.status(), "Stalled")
            .ends_with(r#"unknown field "spec.process.env[0].vaule""#)
    );

    let status = BatchSandboxStatus {
        observed_generation: Some(1),
        ..Default::default()
    };
    let stored = merged(
        annotated(new, ENDPOINTS_ANNOTATION, json!([])),
        json!({"status": status}),
    );
    let mut scene = Scene::pooled(stored, &[held_pod("a", "s")]);
    scene.pass();
    assert_eq!(scene.status().task_failed, 0);
    assert_eq!(
        decide::plan(&scene.observe(), NOW).warnings()[0].reason,
        "UnknownField"
    );
    scene
        .edit(json!({"spec": {"taskTemplate": {"spec": {"timeoutSeconds": 1}}}}))
        .pass();
    assert_eq!(scene.status().task_failed, 1);
}

#[test]
fn a_shard_patch_is_applied_whole_and_harms_only_its_own_task() {
    let mut scene = scene(3, "Retain");
    scene.sandbox["spec"]["shardTaskPatches"] = json!([
        {"spec": {"timeoutSeconds": 7, "process": {"env": [{"name": "A", "$patch": "delete"}]}}},
        {"spec": {"process": null}},
        {"spec": {"process": {"env": [{"name": "B", "valueFrom": {}}]}}},
    ]);
    scene.pool_pods[0]["status"]["podIP"] = json!("fd00::1");
    ["a", "b", "c"]
        .into_iter()
        .for_each(|pod| _ = scene.hears(pod, Seen::Nothing));
    scene.pass();
    assert_eq!(
        (scene.orders(), scene.counts()),
        (
            ["Run 0", "Rest", "Rest"].map(String::from).into(),
            [0, 0, 2, 1, 0]
        )
    );
    let errand = tasks::errands(&scene.observe()).remove(0);
    assert_eq!(errand.address.to_string(), "[fd00::1]:5758");
    assert!(
        matches!(errand.order, Order::Run(_, process) if json!(*process) == json!({"command": ["run"], "timeoutSeconds": 7}))
    );
    scene.sandbox["spec"]["shardTaskPatches"][1] = Value::Null;
    scene.pass();
    assert!(message(&scene.status(), "TaskFailed").contains(r#"the variable "B" has valueFrom"#));
}

#[test]
fn tasks_that_another_controller_placed_differently_each_run_once() {
    let mut scene = scene(3, "Retain");
    scene.hears("a", Seen::Nothing).hears("b", Seen::Running(0));
    assert_eq!(scene.orders(), ["Look"; 3]);
    scene.hears("c", ended(1, 0)).pass();
    scene.reports.remove("c-uid");
    assert_eq!(scene.orders(), ["Run 2", "Look"]);
}

#[test]
fn an_outcome_ends_the_polling_and_outlasts_its_pod() {
    let mut scene = scene(1, "Retain");
    scene.hears("a", ended(0, 3)).pass();
    scene.reports.clear();
    scene.pass();
    assert_eq!((scene.orders().len(), scene.counts()), (0, [0, 0, 1, 0, 0]));
    assert_eq!(
        message(&scene.status(), "Stalled"),
        "1 of 1 tasks failed; task s-0 ended with code 3 (Failed)"
    );
    scene.pool_pods = vec![held_pod("b", "s")];
    scene.hears("b", Seen::Nothing).pass();
    assert_eq!((scene.orders(), scene.counts()), (vec![], [0, 0, 1, 0, 0]));
}

#[test]
fn a_task_that_its_executor_has_forgotten_is_not_sent_again() {
    let reason = |scene: &Scene| {
        conditions::find(&scene.status().conditions, "TaskFailed")
            .unwrap()
            .reason
            .clone()
    };
    let mut scene = scene(1, "Retain");
    scene.hears("a", Seen::Missing(0)).pass();
    assert_eq!(
        (scene.orders(), scene.counts()),
        (vec!["Look".into()], [1, 0, 0, 0, 0])
    );
    let mut unexplained = scene.clone();
    unexplained.hears("a", Seen::Lost(0)).pass();
    assert_eq!(reason(&unexplained), "TaskLost");

    // A controller that has just started has never seen the task.
    let last = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
    scene.pool_pods[0]["status"]["containerStatuses"] =
        json!([{"name": "c", "restartCount": 1, "state": {"running": {}}, "lastState": last}]);
    for seen in [Seen::Missing(0), Seen::Nothing] {
        let mut scene = scene.clone();
        scene.hears("a", seen).pass();
        assert_eq!((scene.orders(), &*reason(&scene)), (vec![], "OOMKilled"));
    }
    // Another container than the task's was restarted.
    scene.hears("a", Seen::Running(0)).pass();
    assert_eq!(scene.counts(), [1, 0, 0, 0, 0]);
}

#[test]
fn a_task_runs_again_only_if_its_pod_has_ended_by_a_disruption() {
    for (condition, failed) in [("DisruptionTarget", 0), ("Other", 1)] {
        let mut scene = scene(1, "Retain");
        scene.pool_pods[0]["status"] =
            json!({"phase": "Failed", "conditions": [{"type": condition, "status": "True"}]});
        scene.pass();
        assert_eq!(scene.status().task_failed, failed);
    }
}

#[test]
fn a_restarted_controller_keeps_the_counts_until_it_hears_otherwise() {
    let mut scene = scene(2, "Retain");
    scene
        .hears("a", Seen::Running(0))
        .hears("b", Seen::Running(1))
        .pass();
    let running = scene.status();
    scene.reports.clear();
    scene.hears("a", Seen::Silent).pass();
    assert_eq!((scene.status(), scene.counts()), (running, [2, 0, 0, 0, 0]));
}

#[test]
fn a_pod_is_let_go_only_after_a_confirmed_stop_and_else_deleted() {
    let mut scene = scene(2, "Release");
    scene.hears("a", ended(0, 0)).hears("b", ended(1, 0)).pass();
    assert_eq!(
        (scene.lists(), scene.orders()),
        (
            json!([["a", "b"], ["a", "b"], null]),
            vec!["Stop".to_owned(); 2]
        )
    );
    assert_eq!(scene.annotation("drover.dev/state")["stopped"], Value::Null);

    scene.hears("a", Seen::Stopped).reports.insert(
        "b-uid".into(),
        Report {
            has_given_up: true,
            ..Report::default()
        },
    );
    assert_eq!(scene.pass(), ["delete Pod b"]);
    assert_eq!(scene.annotation("drover.dev/state")["stopped"], json!([0]));
    scene.pool_pods.clear();
    scene.pass();
    assert_eq!(
        (scene.status().phase, types(&scene.status()), scene.counts()),
        (Some(Succeed), vec!["AllReady"], [0, 2, 0, 0, 0])
    );
}

#[test]
fn a_surplus_pod_keeps_its_place_until_its_task_has_stopped() {
    let mut scene = scene(2, "Retain");
    scene.sandbox["spec"]["replicas"] = json!(1);
    scene.pass();
    assert_eq!(
        (scene.lists(), &*scene.orders()[1]),
        (json!([["a", "b"], null, null]), "Stop")
    );
    scene.hears("b", Seen::Stopped).pass();
    assert_eq!(
        (scene.lists(), scene.orders().len()),
        (json!([["a"], ["b"], null]), 1)
    );
}

#[test]
fn one_missed_answer_at_a_takeover_starts_nothing() {
    let mut scene = scene(2, "Retain");
    scene.sandbox["status"]["taskRunning"] = json!(1);
    assert_eq!(
        scene
            .hears("a", Seen::Nothing)
            .hears("b", Seen::Silent)
            .orders(),
        ["Look"; 2]
    );
}

#[test]
fn the_counts_of_tasks_that_another_controller_has_released_are_kept() {
    let mut scene = scene(2, "Release");
    let released = [RELEASE, RELEASED]
        .into_iter()
        .fold(scene.sandbox.take(), |sandbox, list| {
            listing(sandbox, list, &["a", "b"])
        });
    scene.sandbox = merged(
        released,
        json!({"metadata": {"annotations": {"drover.dev/state": null}}, "status": {"taskSucceed": 1, "taskFailed": 1}}),
    );
    scene.pool_pods.clear();
    scene.pass();
    scene.pass();
    assert_eq!(
        (scene.status().phase, scene.counts()),
        (Some(Succeed), [0, 1, 1, 0, 0])
    );
}

#[test]
fn a_lasting_refusal_fails_the_task_only_once_its_pod_is_ready() {
    let mut scene = scene(1, "Retain");
    let mut starting = scene
        .hears("a", Seen::Refusing(0, "no main process".into()))
        .clone();
    starting.pool_pods[0]["status"]["conditions"] = json!([]);
    assert_eq!(starting.orders(), ["Run 0"]);
    scene.pass();
    assert!(message(&scene.status(), "TaskFailed").ends_with("(StartError): no main process"));
}

#[test]
fn a_deletion_withdraws_the_endpoints_and_stops_even_a_pod_that_is_no_longer_listed() {
    let mut scene = scene(1, "Retain");
    scene.sandbox = terminating(listing(scene.sandbox.take(), STATUS, &[]));
    scene.pass();
    assert_eq!(
        (scene.orders(), scene.annotation(ENDPOINTS_ANNOTATION)),
        (vec!["Stop".into()], Value::Null)
    );
    assert_eq!(
        scene.sandbox["metadata"]["finalizers"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn a_task_that_was_never_sent_does_not_die_with_a_container() {
    let mut scene = scene(1, "Retain");
    scene.pool_pods[0]["status"]["containerStatuses"][0]["restartCount"] = json!(1);
    assert_eq!(scene.hears("a", Seen::Nothing).orders(), ["Run 0"]);
}

#[test]
fn a_task_dies_with_a_pod_that_was_never_ready() {
    let task = json!({"spec": {"taskTemplate": {"spec": {"process": {"command": ["run"]}}}}});
    let pod = json!({"metadata": {"name": "s-0", "uid": "a-uid"}, "status": {"phase": "Running", "podIP": "10.0.0.1"}});
    let mut scene = Scene {
        sandbox: merged(own_pods::sandbox(1), task),
        own_pods: vec![pod],
        ..Scene::default()
    };
    scene.hears("a", Seen::Running(0)).pass();
    scene.reports.clear();
    scene.own_pods[0]["status"]["phase"] = json!("Failed");
    scene.pass();
    assert_eq!(scene.counts(), [0, 0, 1, 0, 0]);
}

#[test]
fn released_tasks_do_not_run_again_after_their_annotations_are_dropped() {
    let mut scene = scene(1, "Release");
    scene.hears("a", ended(0, 0)).pass();
    scene.pool_pods.clear();
    scene.pass();
    scene
        .edit(json!({"metadata": {"annotations": null}}))
        .pass();
    scene.pool_pods = vec![held_pod("b", "s")];
    scene.hears("b", Seen::Nothing).pass();
    scene.pass();
    assert_eq!(
        (scene.orders(), scene.counts()),
        (vec!["Stop".into()], [0, 1, 0, 0, 0])
    );
}
