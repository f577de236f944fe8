//! A sandbox that runs a task in each pod, through the pod's executor.

use drover_executor::api::Terminated;

use super::*;

/// A sandbox with tasks that holds and lists the pool pods `a`, `b` and so on.
fn fixture(replicas: usize, policy: &str) -> Fixture {
    let task = json!({"spec": {"timeoutSeconds": 5, "process": {"command": ["run"], "env": [{"name": "A", "value": "a"}]}}});
    let sandbox = merged(
        pooled("s", replicas.try_into().unwrap()),
        json!({"spec": {"taskTemplate": task, "taskResourcePolicyWhenCompleted": policy}}),
    );
    let mut fixture = Fixture::pooled(
        sandbox,
        &["a", "b", "c"].map(|pod| held_pod(pod, "s"))[..replicas],
    );
    assert!(
        requests(&fixture.observe()).is_empty(),
        "an executor got a request before the finalizer was stored"
    );
    fixture.reconcile();
    fixture
}

impl Fixture {
    pub(super) fn report(&mut self, pod: &str, state: TaskState) -> &mut Self {
        self.reports.insert(
            format!("{pod}-uid"),
            ExecutorReport {
                state,
                ..ExecutorReport::default()
            },
        );
        self
    }

    fn desired(&self) -> Vec<String> {
        let describe = |desired: ExecutorRequest| {
            if let ExecutorRequest::Run(task, _) = desired {
                format!("Run {task}")
            } else {
                format!("{desired:?}")
            }
        };
        requests(&self.observe())
            .into_iter()
            .map(|request| describe(request.1))
            .collect()
    }

    /// The numbers of running, succeeded, failed, pending and unknown tasks.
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

fn ended(task: usize, exit_code: i32) -> TaskState {
    TaskState::Ended(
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
    let mut fixture = Fixture::pooled(new.clone(), &[held_pod("a", "s")]);
    fixture.reconcile();
    assert!(
        message(&fixture.status(), "Stalled")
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
    let mut fixture = Fixture::pooled(stored, &[held_pod("a", "s")]);
    fixture.reconcile();
    assert_eq!(fixture.status().task_failed, 0);
    assert_eq!(
        plan_at(&fixture.observe(), NOW).warnings()[0].reason,
        "UnknownField"
    );
    fixture
        .edit(json!({"spec": {"taskTemplate": {"spec": {"timeoutSeconds": 1}}}}))
        .reconcile();
    assert_eq!(fixture.status().task_failed, 1);
}

#[test]
fn a_shard_patch_is_applied_whole_and_harms_only_its_own_task() {
    let mut fixture = fixture(3, "Retain");
    fixture.sandbox["spec"]["shardTaskPatches"] = json!([
        {"spec": {"timeoutSeconds": 7, "process": {"env": [{"name": "A", "$patch": "delete"}]}}},
        {"spec": {"process": null}},
        {"spec": {"process": {"env": [{"name": "B", "valueFrom": {}}]}}},
    ]);
    fixture.pool_pods[0]["status"]["podIP"] = json!("fd00::1");
    ["a", "b", "c"]
        .into_iter()
        .for_each(|pod| _ = fixture.report(pod, TaskState::NoTask));
    fixture.reconcile();
    assert_eq!(
        (fixture.desired(), fixture.counts()),
        (
            ["Run 0", "Idle", "Idle"].map(String::from).into(),
            [0, 0, 2, 1, 0]
        )
    );
    let request = requests(&fixture.observe()).remove(0);
    assert_eq!(request.0.address.to_string(), "[fd00::1]:5758");
    assert!(
        matches!(request.1, ExecutorRequest::Run(_, process) if json!(*process) == json!({"command": ["run"], "timeoutSeconds": 7}))
    );
    fixture.sandbox["spec"]["shardTaskPatches"][1] = Value::Null;
    fixture.reconcile();
    assert!(message(&fixture.status(), "TaskFailed").contains(r#"the variable "B" has valueFrom"#));
}

#[test]
fn tasks_that_another_controller_placed_differently_each_run_once() {
    let mut fixture = fixture(3, "Retain");
    fixture
        .report("a", TaskState::NoTask)
        .report("b", TaskState::Running(0));
    assert_eq!(fixture.desired(), ["Poll"; 3]);
    fixture.report("c", ended(1, 0)).reconcile();
    fixture.reports.remove("c-uid");
    assert_eq!(fixture.desired(), ["Run 2", "Poll"]);
}

#[test]
fn an_outcome_ends_the_polling_and_outlasts_its_pod() {
    let mut fixture = fixture(1, "Retain");
    fixture.report("a", ended(0, 3)).reconcile();
    fixture.reports.clear();
    fixture.reconcile();
    assert_eq!(
        (fixture.desired().len(), fixture.counts()),
        (0, [0, 0, 1, 0, 0])
    );
    assert_eq!(
        message(&fixture.status(), "Stalled"),
        "1 of 1 tasks failed; task s-0 ended with code 3 (Failed)"
    );
    fixture.pool_pods = vec![held_pod("b", "s")];
    fixture.report("b", TaskState::NoTask).reconcile();
    assert_eq!(
        (fixture.desired(), fixture.counts()),
        (vec![], [0, 0, 1, 0, 0])
    );
}

#[test]
fn a_task_that_its_executor_has_forgotten_is_not_sent_again() {
    let reason = |fixture: &Fixture| {
        conditions::find(&fixture.status().conditions, "TaskFailed")
            .unwrap()
            .reason
            .clone()
    };
    let mut fixture = fixture(1, "Retain");
    fixture.report("a", TaskState::Missing(0)).reconcile();
    assert_eq!(
        (fixture.desired(), fixture.counts()),
        (vec!["Poll".into()], [1, 0, 0, 0, 0])
    );
    let mut unexplained = fixture.clone();
    unexplained.report("a", TaskState::Lost(0)).reconcile();
    assert_eq!(reason(&unexplained), "TaskLost");

    // A controller that has just started has never seen the task.
    let last = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
    fixture.pool_pods[0]["status"]["containerStatuses"] =
        json!([{"name": "c", "restartCount": 1, "state": {"running": {}}, "lastState": last}]);
    for state in [TaskState::Missing(0), TaskState::NoTask] {
        let mut fixture = fixture.clone();
        fixture.report("a", state).reconcile();
        assert_eq!(
            (fixture.desired(), &*reason(&fixture)),
            (vec![], "OOMKilled")
        );
    }
    // The restarted container is not the one that runs the task.
    fixture.report("a", TaskState::Running(0)).reconcile();
    assert_eq!(fixture.counts(), [1, 0, 0, 0, 0]);
}

#[test]
fn a_task_runs_again_only_if_its_pod_has_ended_by_a_disruption() {
    for (condition, failed) in [("DisruptionTarget", 0), ("Other", 1)] {
        let mut fixture = fixture(1, "Retain");
        fixture.pool_pods[0]["status"] =
            json!({"phase": "Failed", "conditions": [{"type": condition, "status": "True"}]});
        fixture.reconcile();
        assert_eq!(fixture.status().task_failed, failed);
    }
}

#[test]
fn a_restarted_controller_keeps_the_counts_until_the_executors_answer() {
    let mut fixture = fixture(2, "Retain");
    fixture
        .report("a", TaskState::Running(0))
        .report("b", TaskState::Running(1))
        .reconcile();
    let running = fixture.status();
    fixture.reports.clear();
    fixture.report("a", TaskState::NeverAnswered).reconcile();
    assert_eq!(
        (fixture.status(), fixture.counts()),
        (running, [2, 0, 0, 0, 0])
    );
}

#[test]
fn a_pod_is_recycled_only_after_a_confirmed_stop_and_else_deleted() {
    let mut fixture = fixture(2, "Release");
    fixture
        .report("a", ended(0, 0))
        .report("b", ended(1, 0))
        .reconcile();
    assert_eq!(
        (fixture.lists(), fixture.desired()),
        (
            json!([["a", "b"], ["a", "b"], null]),
            vec!["Stop".to_owned(); 2]
        )
    );
    assert_eq!(
        fixture.annotation("drover.dev/state")["stopped"],
        Value::Null
    );

    fixture.report("a", TaskState::Stopped).reports.insert(
        "b-uid".into(),
        ExecutorReport {
            is_stop_abandoned: true,
            ..ExecutorReport::default()
        },
    );
    assert_eq!(fixture.reconcile(), ["delete Pod b"]);
    assert_eq!(
        fixture.annotation("drover.dev/state")["stopped"],
        json!([0])
    );
    fixture.pool_pods.clear();
    fixture.reconcile();
    assert_eq!(
        (
            fixture.status().phase,
            types(&fixture.status()),
            fixture.counts()
        ),
        (Some(Succeed), vec!["AllReady"], [0, 2, 0, 0, 0])
    );
}

#[test]
fn a_surplus_pod_keeps_its_place_until_its_task_has_stopped() {
    let mut fixture = fixture(2, "Retain");
    fixture.sandbox["spec"]["replicas"] = json!(1);
    fixture.reconcile();
    assert_eq!(
        (fixture.lists(), &*fixture.desired()[1]),
        (json!([["a", "b"], null, null]), "Stop")
    );
    fixture.report("b", TaskState::Stopped).reconcile();
    assert_eq!(
        (fixture.lists(), fixture.desired().len()),
        (json!([["a"], ["b"], null]), 1)
    );
}

#[test]
fn one_missed_answer_at_a_takeover_starts_nothing() {
    let mut fixture = fixture(2, "Retain");
    fixture.sandbox["status"]["taskRunning"] = json!(1);
    assert_eq!(
        fixture
            .report("a", TaskState::NoTask)
            .report("b", TaskState::NeverAnswered)
            .desired(),
        ["Poll"; 2]
    );
}

#[test]
fn the_counts_of_tasks_that_another_controller_has_released_are_kept() {
    let mut fixture = fixture(2, "Release");
    let released = [RELEASE, RELEASED]
        .into_iter()
        .fold(fixture.sandbox.take(), |sandbox, list| {
            listing(sandbox, list, &["a", "b"])
        });
    fixture.sandbox = merged(
        released,
        json!({"metadata": {"annotations": {"drover.dev/state": null}}, "status": {"taskSucceed": 1, "taskFailed": 1}}),
    );
    fixture.pool_pods.clear();
    fixture.reconcile();
    fixture.reconcile();
    assert_eq!(
        (fixture.status().phase, fixture.counts()),
        (Some(Succeed), [0, 1, 1, 0, 0])
    );
}

#[test]
fn a_lasting_refusal_fails_the_task_only_once_its_pod_is_ready() {
    let mut fixture = fixture(1, "Retain");
    let mut starting = fixture
        .report("a", TaskState::Refusing(0, "no main process".into()))
        .clone();
    starting.pool_pods[0]["status"]["conditions"] = json!([]);
    assert_eq!(starting.desired(), ["Run 0"]);
    fixture.reconcile();
    assert!(message(&fixture.status(), "TaskFailed").ends_with("(StartError): no main process"));
}

#[test]
fn a_deletion_withdraws_the_endpoints_and_stops_even_a_pod_that_is_no_longer_listed() {
    let mut fixture = fixture(1, "Retain");
    fixture.sandbox = terminating(listing(fixture.sandbox.take(), STATUS, &[]));
    fixture.reconcile();
    assert_eq!(
        (fixture.desired(), fixture.annotation(ENDPOINTS_ANNOTATION)),
        (vec!["Stop".into()], Value::Null)
    );
    assert_eq!(
        fixture.sandbox["metadata"]["finalizers"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn a_task_that_was_never_sent_does_not_die_with_a_container() {
    let mut fixture = fixture(1, "Retain");
    fixture.pool_pods[0]["status"]["containerStatuses"][0]["restartCount"] = json!(1);
    assert_eq!(fixture.report("a", TaskState::NoTask).desired(), ["Run 0"]);
}

/// A sandbox with a task, whose own pod runs but is not ready.
fn with_own_pod() -> Fixture {
    let task = json!({"spec": {"taskTemplate": {"spec": {"process": {"command": ["run"]}}}}});
    let pod = json!({"metadata": {"name": "s-0", "uid": "a-uid"}, "status": {"phase": "Running", "podIP": "10.0.0.1"}});
    Fixture {
        sandbox: merged(own_pods::sandbox(1), task),
        own_pods: vec![pod],
        ..Fixture::default()
    }
}

#[test]
fn a_task_dies_with_a_pod_that_was_never_ready() {
    let mut fixture = with_own_pod();
    fixture.report("a", TaskState::Running(0)).reconcile();
    fixture.reports.clear();
    fixture.own_pods[0]["status"]["phase"] = json!("Failed");
    fixture.reconcile();
    assert_eq!(fixture.counts(), [0, 0, 1, 0, 0]);
}

#[test]
fn released_tasks_do_not_run_again_after_their_annotations_are_dropped() {
    let mut fixture = fixture(1, "Release");
    fixture.report("a", ended(0, 0)).reconcile();
    fixture.pool_pods.clear();
    fixture.reconcile();
    fixture
        .edit(json!({"metadata": {"annotations": null}}))
        .reconcile();
    fixture.pool_pods = vec![held_pod("b", "s")];
    fixture.report("b", TaskState::NoTask).reconcile();
    fixture.reconcile();
    assert_eq!(
        (fixture.desired(), fixture.counts()),
        (vec!["Stop".into()], [0, 1, 0, 0, 0])
    );
}

#[test]
fn a_plan_that_does_nothing_else_still_declares_the_tasks() {
    let fixture = fixture(1, "Retain");
    for (spec, write) in [
        (json!({}), "update BatchSandbox s"),
        (
            json!({"expireTime": NOW.to_string()}),
            "delete BatchSandbox s",
        ),
    ] {
        let mut fixture = fixture.clone();
        fixture.pool_pods.clear();
        fixture.own_pods = vec![merged(pool_pod("a"), json!({"metadata": {"name": "s-0"}}))];
        let plan = plan_at(&fixture.edit(json!({"spec": spec})).observe(), NOW);
        assert_eq!(described(&plan), [write]);
        assert_eq!(
            (
                plan.tasks::<ExecutorWorker>().len(),
                plan.tasks::<AccessCheck>().len()
            ),
            (1, 1)
        );
    }
}

#[test]
fn an_access_check_is_repeated_once_for_an_executor_that_comes_up_late() {
    let mut fixture = fixture(1, "Retain");
    let id = AccessCheckId::of(&decode(&fixture.pool_pods[0])).unwrap();
    fixture.report("a", TaskState::NoTask);
    for (access, input) in [
        (None, true),
        (Some(Access::NoAnswer), true),
        (Some(Access::Anyone), false),
    ] {
        fixture.access_checks.insert(
            id.clone(),
            AccessStatus {
                executor_was_up: false,
                access,
            },
        );
        assert_eq!(
            plan_at(&fixture.observe(), NOW).tasks::<AccessCheck>(),
            [(id.clone(), input)]
        );
    }
}

#[test]
fn the_report_of_an_ended_task_is_kept_until_its_outcome_is_stored() {
    let mut fixture = with_own_pod();
    fixture.report("a", TaskState::Running(0)).reconcile();
    fixture.report("a", ended(0, 0));
    fixture.own_pods[0]["status"]["phase"] = json!("Failed");
    assert_eq!(fixture.desired(), ["Idle"]);
    fixture.reconcile();
    assert_eq!((fixture.desired(), fixture.counts()[1]), (vec![], 1));
}
