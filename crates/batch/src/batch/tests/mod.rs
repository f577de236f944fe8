//! A lower-case *job* is an item of `spec.jobs`, and a *Job* is the Kubernetes object that runs it. The job's
//! *entry* is its item in `status.jobStatuses`.
//!
//! Most tests here are tables of single decisions, built with [`Scenario`]. The tests in `failures` and
//! `size` run the controller against an in-memory API server.

mod attempts;
mod disruptions;
mod failures;
mod lifecycle;
mod rendering;
mod restarts;
mod size;
mod templates;
mod waiting;

use std::{collections::HashSet, sync::Arc};

use clap::{Args, Command, FromArgMatches};
use drover_api::batch::{BatchPhase, JOB_LABEL, JobPhase, JobStatus, RadixBatchStatus};
use drover_runtime::{
    Controller, Failure, FailureReason, Plan, TaskStatus,
    testing::{Cluster, parse_args},
};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Batches,
    observe::{Observed, RelatedObjects},
    status,
};
use crate::{
    Options,
    inputs::{Kind, Query, Reader, Reads, Response},
};

const NO_WRITES: [&str; 0] = [];

fn time(second: i64) -> String {
    Timestamp::from_second(second).unwrap().to_string()
}

/// The input of one decision: a batch `b`, the objects around it, and the time.
#[derive(Clone, Default)]
struct Scenario {
    batch: Value,
    jobs: Vec<Value>,
    deployment: Option<Value>,
    services: Vec<Value>,
    pods: Vec<Value>,
    foreign_job_uids: HashSet<String>,
    undisrupted_pods: HashSet<String>,
    /// The objects that reads can find.
    inputs: Vec<(Kind, Value)>,
    flags: Vec<&'static str>,
    second: i64,
}

impl Scenario {
    fn inline(jobs: Value) -> Self {
        let template =
            json!({"spec": {"containers": [{"name": "c", "image": "app:1"}, {"name": "side"}]}});
        let batch = json!({"metadata": {"name": "b", "uid": "u", "creationTimestamp": time(0)}, "spec": {"template": template, "jobs": jobs}});
        Self {
            batch,
            ..Self::default()
        }
    }

    fn referring(jobs: Value, component: Option<Value>) -> Self {
        let mut scenario = Self::inline(json!([]));
        scenario.batch["spec"] =
            json!({"radixDeploymentJobRef": {"name": "d", "job": "Compute"}, "jobs": jobs});
        let deployment = |component| json!({"metadata": {"name": "d"}, "spec": {"appname": "app", "environment": "dev", "jobs": [component]}});
        Self {
            deployment: component.map(deployment),
            ..scenario
        }
    }

    /// Adds or replaces the Job of the job `name`. A successful Job without a pod also gets a successful pod.
    fn with_job(mut self, name: &str, mut status: Value) -> Self {
        let has_succeeded = ["Complete", "SuccessCriteriaMet"]
            .map(ended)
            .contains(&status);
        if has_succeeded
            && self
                .pods
                .iter()
                .all(|pod| pod["metadata"]["ownerReferences"][0]["uid"] != name)
        {
            let owner = json!({"apiVersion": "v", "kind": "Job", "name": format!("b-{name}"), "uid": name, "controller": true});
            let metadata = json!({"name": format!("of-{name}"), "creationTimestamp": time(0), "ownerReferences": [owner]});
            self.pods
                .push(json!({"metadata": metadata, "status": {"phase": "Succeeded"}}));
        }
        status
            .as_object_mut()
            .unwrap()
            .entry("startTime")
            .or_insert(json!(time(0)));
        self.jobs
            .retain(|job| job["metadata"]["labels"][JOB_LABEL] != name);
        self.jobs.push(
            json!({
                "metadata": {"name": format!("b-{name}"), "uid": name, "labels": {JOB_LABEL: name}, "creationTimestamp": time(0)},
                "spec": {"template": {"spec": {"containers": [{"name": "c"}]}}},
                "status": status,
            }),
        );
        self
    }

    /// Adds or replaces a pod of the Job of the job `x`, created at `second`.
    fn with_pod(mut self, second: i64, status: Value) -> Self {
        let (name, owner) = (
            format!("p{}", 99 - second),
            json!({"apiVersion": "v", "kind": "Job", "name": "b-x", "uid": "x", "controller": true}),
        );
        self.pods.retain(|pod| pod["metadata"]["name"] != name);
        let metadata = json!({"name": name, "uid": name, "creationTimestamp": time(second), "ownerReferences": [owner]});
        self.pods.push(json!({"metadata": metadata, "spec": {"restartPolicy": "Never", "containers": [{"name": "injected"}, {"name": "c", "image": "app:1"}]}, "status": status}));
        self
    }

    /// Sets a field of the spec, given by a path such as `jobs/0/stop`.
    fn set(mut self, path: &str, value: Value) -> Self {
        let steps = path.split('/');
        *steps.fold(&mut self.batch["spec"], |at, step| {
            match step.parse::<usize>() {
                Ok(index) => &mut at[index],
                Err(_) => &mut at[step],
            }
        }) = value;
        self
    }

    fn at(self, second: i64) -> Self {
        Self { second, ..self }
    }

    fn entry(&self) -> JobStatus {
        self.status().job_statuses.remove(0)
    }

    fn without_jobs(self) -> Self {
        Self {
            jobs: Vec::new(),
            ..self
        }
    }

    /// Stores the status, and advances the time by a second.
    fn stored(mut self) -> Self {
        self.batch["status"] = json!(self.status());
        Self {
            second: self.second + 1,
            ..self
        }
    }

    fn observe_with(&self, reads: Reads) -> Observed {
        fn decode<T: serde::de::DeserializeOwned>(json: &Value) -> Arc<T> {
            Arc::new(serde_json::from_value(json.clone()).unwrap())
        }
        let flags = Options::augment_args(Command::new("c"))
            .mut_args(|flag| flag.env(None))
            .get_matches_from(["c"].iter().chain(&self.flags));
        let related = RelatedObjects {
            jobs: self.jobs.iter().map(decode).collect(),
            services: self.services.iter().map(decode).collect(),
            pods: self.pods.iter().map(decode).collect(),
            foreign_job_uids: self.foreign_job_uids.clone(),
            undisrupted_pods: self.undisrupted_pods.clone(),
            deployment: self.deployment.as_ref().map(decode).map(Ok),
            reads,
        };
        Observed::new(
            decode(&self.batch),
            related,
            Arc::new(Options::from_arg_matches(&flags).unwrap()),
        )
    }

    fn now(&self) -> Timestamp {
        Timestamp::from_second(self.second).unwrap()
    }

    /// Fresh responses to every query that the decision needs.
    fn reads(&self) -> Reads {
        let mut declared = Vec::new();
        loop {
            let reads = || {
                declared
                    .iter()
                    .cloned()
                    .map(|(query, input)| {
                        let output = Some(self.respond(&query));
                        (
                            query,
                            TaskStatus {
                                input,
                                output,
                                is_current: true,
                                is_running: false,
                            },
                        )
                    })
                    .collect()
            };
            let plan = self.plan_with(reads());
            if plan.tasks::<Reader>().len() <= declared.len() {
                return reads();
            }
            declared = plan.tasks::<Reader>().to_vec();
        }
    }

    fn respond(&self, query: &Query) -> Response {
        let matches = |(kind, object): &&(Kind, Value)| match query {
            Query::Get(wanted, name) => kind == wanted && object["metadata"]["name"] == *name,
            Query::List(Kind::POD, _) => *kind == Kind::POD,
            Query::List(wanted, selector) => {
                let (key, value) = selector.split_once('=').unwrap();
                kind == wanted && object["metadata"]["labels"][key] == value
            }
        };
        let objects = self
            .inputs
            .iter()
            .filter(matches)
            .map(|(_, object)| serde_json::from_value(object.clone()).unwrap());
        Response {
            objects: Ok(objects.collect()),
            time: self.now(),
        }
    }

    fn plan_with(&self, reads: Reads) -> Plan {
        let observed = self.observe_with(reads);
        Batches::plan(&observed, &Batches::decide(&observed, &[], self.now()))
    }

    fn plan(&self) -> Plan {
        self.plan_with(self.reads())
    }

    /// The planned writes, except those to pods.
    fn writes(&self) -> Vec<String> {
        self.plan()
            .writes()
            .map(ToString::to_string)
            .filter(|write| !write.starts_with("update Pod"))
            .collect()
    }

    /// For each planned write to a pod, the finalizers that the pod has afterwards.
    fn finalizer_writes(&self) -> Vec<Value> {
        let plan = self.plan();
        let writes = plan
            .writes()
            .filter(|write| write.to_string().starts_with("update Pod"));
        writes
            .map(|write| write.body()["metadata"]["finalizers"].clone())
            .collect()
    }

    fn first_write_body(&self) -> Value {
        self.plan().writes().next().unwrap().body().clone()
    }

    fn status_after(&self, failures: &[Failure]) -> Option<RadixBatchStatus> {
        let observed = self.observe_with(self.reads());
        let decision = Batches::decide(&observed, failures, self.now()).ok()?;
        Some(status::status(&observed, &decision))
    }

    fn status(&self) -> RadixBatchStatus {
        self.status_after(&[]).unwrap()
    }

    fn phases(&self) -> Vec<JobPhase> {
        self.status()
            .job_statuses
            .iter()
            .map(|entry| entry.phase)
            .collect()
    }

    fn true_conditions(&self) -> Vec<String> {
        self.status()
            .conditions
            .into_iter()
            .filter(|c| c.is_true())
            .map(|c| c.type_)
            .collect()
    }
}

/// Starts the controller, and creates the batch `b` with the spec of `scenario`.
fn cluster_with(scenario: Scenario) -> Cluster {
    let mut cluster = Cluster::new(|manager| crate::register(manager, parse_args(&scenario.flags)));
    cluster.create("RadixBatch", "b", json!({"spec": scenario.batch["spec"]}));
    cluster
}

fn stored_status(cluster: &Cluster) -> RadixBatchStatus {
    serde_json::from_value(cluster.get("RadixBatch", "b")["status"].take()).unwrap()
}

/// The jobs `j0`, `j1` and so on.
fn numbered_jobs(count: usize) -> Value {
    (0..count)
        .map(|number| json!({"name": format!("j{number}")}))
        .collect()
}

/// The status of a Job that has the condition `type_`.
fn ended(type_: &str) -> Value {
    json!({"conditions": [{"type": type_, "status": "True", "reason": "Why"}]})
}

/// The status of a ready pod whose container runs.
fn running() -> Value {
    json!({
        "phase": "Running",
        "conditions": [{"type": "Ready", "status": "True"}],
        "containerStatuses": [{"name": "c", "state": {"running": {}}}],
    })
}

/// The status of a pod whose container exited with `code` at second 10.
fn exited(code: i32) -> Value {
    let (phase, reason) = if code == 0 {
        ("Succeeded", "Completed")
    } else {
        ("Failed", "Error")
    };
    let exit = json!({"exitCode": code, "reason": reason, "finishedAt": time(10)});
    json!({"phase": phase, "containerStatuses": [{"name": "c", "state": {"terminated": exit}}]})
}
