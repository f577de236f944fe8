use std::sync::Arc;

use drover_core::conditions;
use drover_runtime::{Failure, Plan, Refusal};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    api::{BatchPhase, JOB_LABEL, JobPhase, RESTORED_STATUS_ANNOTATION, RadixBatchStatus},
    decide,
    observe::Observed,
    status,
};

/// A batch `b`, its Jobs and its deployment.
#[derive(Clone)]
struct World {
    batch: Value,
    jobs: Vec<Value>,
    deployment: Option<Value>,
    second: i64,
}

impl World {
    fn inline(jobs: Value) -> Self {
        let template = json!({"spec": {"containers": [{"name": "c", "image": "app:1"}, {"name": "side"}]}});
        let batch =
            json!({"metadata": {"name": "b", "uid": "u"}, "spec": {"template": template, "jobs": jobs}});
        Self { batch, jobs: Vec::new(), deployment: None, second: 0 }
    }

    fn referring(jobs: Value, component: Option<Value>) -> Self {
        let mut world = Self::inline(json!([]));
        world.batch["spec"] = json!({"radixDeploymentJobRef": {"name": "d", "job": "Compute"}, "jobs": jobs});
        let deployment =
            |component| json!({"spec": {"appname": "app", "environment": "dev", "jobs": [component]}});
        Self { deployment: component.map(deployment), ..world }
    }

    fn with_job(mut self, name: &str, status: Value) -> Self {
        self.jobs.retain(|job| job["metadata"]["labels"][JOB_LABEL] != name);
        self.jobs.push(
            json!({"metadata": {"name": format!("b-{name}"), "labels": {JOB_LABEL: name}}, "status": status}),
        );
        self
    }

    fn without_jobs(self) -> Self {
        Self { jobs: Vec::new(), ..self }
    }

    /// Stores the status, and lets a second pass.
    fn recorded(mut self) -> Self {
        self.batch["status"] = json!(self.status());
        Self { second: self.second + 1, ..self }
    }

    fn observe(&self) -> Observed {
        fn decode<T: serde::de::DeserializeOwned>(json: &Value) -> Arc<T> {
            Arc::new(serde_json::from_value(json.clone()).unwrap())
        }
        Observed::new(
            decode(&self.batch),
            self.jobs.iter().map(decode).collect(),
            self.deployment.as_ref().map(decode).map(Ok),
        )
    }

    fn plan(&self) -> Plan {
        decide::plan(&self.observe())
    }

    fn writes(&self) -> Vec<String> {
        self.plan().writes().map(ToString::to_string).collect()
    }

    fn first_job(&self) -> Value {
        self.plan().writes().next().unwrap().body().clone()
    }

    fn status_after(&self, failures: &[Failure]) -> Option<RadixBatchStatus> {
        status::status(&self.observe(), failures, Timestamp::from_second(self.second).unwrap())
    }

    fn status(&self) -> RadixBatchStatus {
        self.status_after(&[]).unwrap()
    }

    fn phases(&self) -> Vec<JobPhase> {
        self.status().job_statuses.iter().map(|entry| entry.phase).collect()
    }

    fn true_conditions(&self) -> Vec<String> {
        self.status().conditions.into_iter().filter(|c| c.is_true()).map(|c| c.type_).collect()
    }
}

fn ended(type_: &str) -> Value {
    json!({"conditions": [{"type": type_, "status": "True", "reason": "Why"}]})
}

#[test]
fn a_templates_first_container_takes_the_overrides_and_nothing_else_is_added() {
    let job = World::inline(json!([{
        "name": "x", "imageTagName": "2", "args": [], "variables": {"B": "2", "A": "1"}, "runAsUser": 7,
        "timeLimitSeconds": 9, "resources": {"limits": {"cpu": "1", "memory": ""}},
        "payloadSecretRef": {"name": "s", "key": "k"},
        "failurePolicy": {"rules": [{"action": "Ignore", "onExitCodes": {"operator": "In", "values": [9, 3]}}]},
    }]))
    .first_job();
    let variable = |name, value| json!({"name": name, "value": value});
    assert_eq!(
        job["spec"]["template"]["spec"],
        json!({
            "restartPolicy": "Never",
            "activeDeadlineSeconds": 9,
            "volumes": [{"name": "job-payload", "secret": {"secretName": "s", "items": [{"key": "k", "path": "payload"}]}}],
            "containers": [{
                "name": "c", "image": "app:2", "args": [], "securityContext": {"runAsUser": 7},
                "env": [variable("RADIX_JOB_NAME", "b-x"), variable("A", "1"), variable("B", "2")],
                "resources": {"limits": {"cpu": "1"}, "requests": {}},
                "volumeMounts": [{"name": "job-payload", "mountPath": "/mnt/payload", "readOnly": true}],
            }, {"name": "side"}],
        })
    );
    assert_eq!(job["metadata"]["labels"], json!({"radix-batch-name": "b", "radix-batch-job-name": "x"}));
    assert_eq!(job["spec"]["backoffLimit"], 0);
    assert_eq!(job["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"], json!([3, 9]));
}

#[test]
fn a_component_gives_radixs_labels_environment_and_security() {
    let component = json!({
        "name": "compute", "image": "app", "backoffLimit": 2, "timeLimitSeconds": 60,
        "environmentVariables": {"Z": "old", "RADIX_APP": "forged"}, "ports": [{"name": "http", "port": 8080}],
    });
    let job =
        World::referring(json!([{"name": "x", "variables": {"Z": "new"}}]), Some(component)).first_job();
    let pod = &job["spec"]["template"];
    let container = &pod["spec"]["containers"][0];
    let env = container["env"].as_array().unwrap().iter().map(|v| format!("{}={}", v["name"], v["value"]));
    assert_eq!(
        env.collect::<Vec<_>>().join(" ").replace('"', ""),
        "RADIX_APP=app RADIX_COMPONENT=compute RADIX_ENVIRONMENT=dev RADIX_PORTS=(8080) \
         RADIX_PORT_NAMES=(http) Z=new RADIX_JOB_NAME=b-x"
    );
    assert_eq!(pod["metadata"]["labels"]["radix-component"], "Compute");
    assert_eq!(pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"], "false");
    assert_eq!(container["securityContext"]["runAsNonRoot"], true);
    assert_eq!(job["spec"]["backoffLimit"], 2);
}

#[test]
fn no_job_starts_with_a_secret_or_payload_left_out() {
    let secret =
        World::referring(json!([{"name": "x"}]), Some(json!({"name": "compute", "secrets": ["TOKEN"]})));
    assert!(secret.writes().is_empty());
    assert!(secret.status().condition.message.contains("secrets"));
    let jobs = json!([{"name": "x", "payloadSecretRef": {"name": "s", "key": "k"}}, {"name": "y"}]);
    let payload = World::referring(jobs, Some(json!({"name": "compute"})));
    assert_eq!(payload.writes(), ["create Job b-y"]);
    assert_eq!(payload.status().job_statuses[0].reason, "NotSupported");
}

#[test]
fn a_batch_never_falls_back_to_waiting_and_keeps_its_times() {
    let world = World::inline(json!([{"name": "x"}])).recorded();
    assert_eq!(world.status().condition.type_, Some(BatchPhase::Waiting));
    let running = world.with_job("x", json!({"active": 1, "ready": 1})).recorded();
    let between = running.clone().with_job("x", json!({"failed": 1})).recorded();
    assert_eq!(between.phases(), [JobPhase::Running]);
    let done = between.with_job("x", ended("SuccessCriteriaMet")).recorded();
    assert_eq!(done.status().condition.type_, Some(BatchPhase::Completed));
    assert_eq!(done.status().condition.active_time, running.status().condition.active_time);
    assert_eq!(json!(done.status()), done.batch["status"]);
}

#[test]
fn complete_and_failed_exclude_each_other() {
    let world = World::inline(json!([{"name": "x"}, {"name": "y"}])).with_job("x", ended("Complete"));
    assert_eq!(world.true_conditions(), ["Reconciling"]);
    assert_eq!(
        world.clone().with_job("y", ended("Complete")).true_conditions(),
        ["Complete", "Finished", "Ready"]
    );
    assert_eq!(world.with_job("y", ended("Failed")).true_conditions(), ["Failed", "Finished", "Stalled"]);
}

#[test]
fn a_job_expires_only_after_its_result_is_recorded_and_then_never_runs_again() {
    let world = World::inline(json!([{"name": "x"}])).with_job("x", ended("Complete"));
    assert!(world.writes().is_empty());
    let recorded = world.recorded();
    assert_eq!(recorded.first_job()["spec"], json!({"ttlSecondsAfterFinished": 86400}));
    assert!(recorded.without_jobs().writes().is_empty());
}

#[test]
fn a_job_is_stopped_once_its_job_is_deleted_and_stays_so() {
    let world = World::inline(json!([{"name": "x", "stop": true}])).with_job("x", json!({"active": 1}));
    assert_eq!((world.writes(), world.phases()), (vec!["delete Job b-x".to_owned()], vec![JobPhase::Active]));
    let mut stopped = world.without_jobs().recorded();
    stopped.batch["spec"]["jobs"][0]["stop"] = json!(false);
    assert_eq!((stopped.writes(), stopped.phases()), (vec![], vec![JobPhase::Stopped]));
}

#[test]
fn a_stop_that_comes_too_late_does_not_hide_the_result() {
    let world = World::inline(json!([{"name": "x", "stop": true}, {"name": "y"}]));
    let world = world.with_job("x", ended("Failed")).with_job("y", json!({}));
    assert_eq!((world.writes(), world.phases()[0]), (vec![], JobPhase::Failed));
    assert_eq!(world.recorded().writes(), ["delete Job b-x"]);
}

#[test]
fn an_invalid_reference_is_reported_beside_the_true_state_until_all_jobs_are_done() {
    let world = World::referring(json!([{"name": "x"}]), None).with_job("x", json!({"active": 1}));
    let condition = world.status().condition;
    assert_eq!(
        (condition.type_, &*condition.reason),
        (Some(BatchPhase::Active), "InvalidDeploymentReference")
    );
    assert_eq!(condition.message, "radixdeployment 'd' not found");

    let other = World::referring(json!([{"name": "x"}]), Some(json!({"name": "other"})));
    assert_eq!(
        other.status().condition.message,
        "radixdeployment 'd' does not contain a job with name 'Compute'"
    );

    let stopped = World::referring(json!([{"name": "x", "stop": true}]), None).status();
    assert_eq!((stopped.condition.type_, &*stopped.condition.reason), (Some(BatchPhase::Completed), ""));
    assert_eq!(stopped.reconcile_status, "Succeeded");
}

#[test]
fn a_restored_status_keeps_done_jobs_from_running_and_a_bad_one_stops_everything() {
    let restoring = |annotation: &str| {
        let mut world = World::inline(json!([{"name": "x"}, {"name": "y"}]));
        world.batch["metadata"]["annotations"] = json!({RESTORED_STATUS_ANNOTATION: annotation});
        world.batch["status"] = json!({"observedGeneration": -1});
        world
    };
    let good = restoring(r#"{"jobStatuses": [{"name": "x", "phase": "Succeeded"}]}"#);
    assert_eq!(good.writes(), ["create Job b-y"]);
    assert_eq!(good.phases(), [JobPhase::Succeeded, JobPhase::Waiting]);

    let mut bad = restoring("{");
    assert_eq!((bad.writes(), bad.status_after(&[])), (vec![], None));
    assert_eq!(bad.plan().warnings()[0].reason, "InvalidRestoredStatus");
    bad.batch["status"] = json!(good.status());
    assert_eq!(bad.writes(), ["create Job b-y"]);
}

#[test]
fn jobs_beyond_max_parallel_are_queued_in_order() {
    let mut world = World::inline(json!([{"name": "z"}, {"name": "y"}, {"name": "x"}]));
    world.batch["spec"]["maxParallel"] = json!(1);
    assert_eq!(world.writes(), ["create Job b-z"]);
    let full = world.with_job("z", json!({"active": 1}));
    assert_eq!((full.writes(), &*full.status().job_statuses[2].reason), (vec![], "Queued"));
    assert_eq!(full.with_job("z", ended("Failed")).writes(), ["create Job b-y"]);
}

#[test]
fn a_refused_job_fails_only_if_it_can_never_work() {
    let world = World::inline(json!([{"name": "Bad_Name"}]));
    for (refusal, phase) in [(Refusal::Invalid, JobPhase::Failed), (Refusal::Transient, JobPhase::Waiting)] {
        let failure = Failure::new(world.plan().writes().next().unwrap(), &"no".repeat(999), refusal);
        let entry = world.status_after(&[failure]).unwrap().job_statuses.remove(0);
        assert_eq!((entry.phase, &*entry.reason, entry.message.len()), (phase, "FailedCreate", 400));
    }
}

#[test]
fn refused_jobs_leave_their_slot_to_the_next() {
    let mut world = World::inline(json!([{"name": "x"}, {"name": "y"}, {"name": "z"}]));
    world.batch["spec"]["maxParallel"] = json!(1);
    for refusal in [Refusal::NameTaken, Refusal::Forbidden] {
        let failure = Failure::new(world.plan().writes().next().unwrap(), "no", refusal);
        world.batch["status"] = json!(world.status_after(&[failure]));
    }
    assert_eq!(world.writes(), ["create Job b-z"]);
}

#[test]
fn the_largest_status_is_under_512_kib() {
    let names: Vec<_> = (0..500).map(|number| format!("{number:063}")).collect();
    let mut world =
        World::inline(names.iter().map(|name| json!({"name": name, "restart": "r".repeat(999)})).collect());
    assert_eq!((world.writes(), &*world.status().condition.reason), (vec![], "LimitExceeded"));
    let time = "2026-01-01T00:00:00Z";
    let end = json!({"type": "Failed", "status": "True", "reason": "BackoffLimitExceeded", "message": "m".repeat(999), "lastTransitionTime": time});
    let metadata = |name| json!({"name": format!("b-{name}"), "creationTimestamp": time});
    world.jobs = names.iter().map(|name| json!({"metadata": metadata(name), "status": {"startTime": time, "failed": 9, "conditions": [end]}})).collect();
    let size = json!(world.status()).to_string().len();
    assert!((384 << 10..512 << 10).contains(&size), "{size}");
}

#[test]
fn the_job_of_a_removed_entry_is_deleted() {
    let world = World::inline(json!([{"name": "x"}])).with_job("x", json!({})).with_job("old", json!({}));
    assert_eq!(world.writes(), ["delete Job b-old"]);
}

#[test]
fn a_restart_is_refused_aloud() {
    let mut world =
        World::inline(json!([{"name": "x", "restart": "1"}])).with_job("x", ended("Complete")).recorded();
    assert_eq!(world.status().reconcile_status, "Succeeded");
    world.batch["spec"]["jobs"][0]["restart"] = json!("2");
    assert!(
        conditions::find(&world.status().conditions, "Stalled")
            .unwrap()
            .message
            .starts_with("job x: restart")
    );
}
