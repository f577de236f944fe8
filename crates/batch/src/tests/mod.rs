mod attempts;
mod disruptions;
mod lifecycle;
mod rendering;
mod restarts;
mod templates;
mod waiting;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use clap::{Args, Command, FromArgMatches};
use drover_runtime::{Failure, Plan, Refusal};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    Options,
    api::{BatchPhase, JOB_LABEL, JobPhase, JobStatus, RadixBatchStatus},
    decide,
    inputs::{Answer, Inputs, Kind, Query},
    observe::{Observed, Surroundings},
    status,
};

const NO_WRITES: [&str; 0] = [];

fn time(second: i64) -> String {
    Timestamp::from_second(second).unwrap().to_string()
}

/// A batch `b`, and all that it can see.
#[derive(Clone, Default)]
struct World {
    batch: Value,
    jobs: Vec<Value>,
    deployment: Option<Value>,
    services: Vec<Value>,
    pods: Vec<Value>,
    foreign_jobs: HashSet<String>,
    clean_ends: HashSet<String>,
    /// What a read of each kind finds among.
    inputs: Vec<(Kind, Value)>,
    flags: Vec<&'static str>,
    second: i64,
}

impl World {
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
        let mut world = Self::inline(json!([]));
        world.batch["spec"] =
            json!({"radixDeploymentJobRef": {"name": "d", "job": "Compute"}, "jobs": jobs});
        let deployment = |component| json!({"metadata": {"name": "d"}, "spec": {"appname": "app", "environment": "dev", "jobs": [component]}});
        Self {
            deployment: component.map(deployment),
            ..world
        }
    }

    /// A Job that has succeeded, and has no pod yet, comes with one that has succeeded too.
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

    /// A pod of the Job of the job `x`, created at `second`.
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

    /// Stores the status, and lets a second pass.
    fn recorded(mut self) -> Self {
        self.batch["status"] = json!(self.status());
        Self {
            second: self.second + 1,
            ..self
        }
    }

    fn observe_with(&self, answers: HashMap<Query, Answer>) -> Observed {
        fn decode<T: serde::de::DeserializeOwned>(json: &Value) -> Arc<T> {
            Arc::new(serde_json::from_value(json.clone()).unwrap())
        }
        let flags = Options::augment_args(Command::new("c"))
            .mut_args(|flag| flag.env(None))
            .get_matches_from(["c"].iter().chain(&self.flags));
        let surroundings = Surroundings {
            jobs: self.jobs.iter().map(decode).collect(),
            services: self.services.iter().map(decode).collect(),
            pods: self.pods.iter().map(decode).collect(),
            foreign_jobs: self.foreign_jobs.clone(),
            clean_ends: self.clean_ends.clone(),
            deployment: self.deployment.as_ref().map(decode).map(Ok),
            inputs: Inputs::new(answers),
            lot: self.second as usize,
        };
        Observed::new(
            decode(&self.batch),
            surroundings,
            Arc::new(Options::from_arg_matches(&flags).unwrap()),
        )
    }

    /// Answers to all that it asks.
    fn answers(&self) -> HashMap<Query, Answer> {
        let mut answers = HashMap::new();
        while let Some(query) = self.observe_with(answers.clone()).due_reads.pop_first() {
            let matches = |(kind, object): &&(Kind, Value)| match &query {
                Query::Named(wanted, name) => kind == wanted && object["metadata"]["name"] == *name,
                Query::PodsOfJob(_) => *kind == Kind::Pod,
                Query::OfComponent(wanted, name) => {
                    kind == wanted && object["metadata"]["labels"]["radix-component"] == *name
                }
            };
            let found = self
                .inputs
                .iter()
                .filter(matches)
                .map(|(_, object)| serde_json::from_value(object.clone()).unwrap());
            answers.insert(
                query.clone(),
                Answer {
                    found: Ok(found.collect()),
                    is_fresh: true,
                },
            );
        }
        answers
    }

    fn observe(&self) -> Observed {
        self.observe_with(self.answers())
    }

    fn plan(&self) -> Plan {
        decide::plan(
            &self.observe(),
            Timestamp::from_second(self.second).unwrap(),
        )
    }

    /// All but those to pods.
    fn writes(&self) -> Vec<String> {
        self.plan()
            .writes()
            .map(ToString::to_string)
            .filter(|write| !write.starts_with("update Pod"))
            .collect()
    }

    /// The finalizers that each write to a pod leaves it with.
    fn finalizer_writes(&self) -> Vec<Value> {
        let plan = self.plan();
        let writes = plan
            .writes()
            .filter(|write| write.to_string().starts_with("update Pod"));
        writes
            .map(|write| write.body()["metadata"]["finalizers"].clone())
            .collect()
    }

    fn first_job(&self) -> Value {
        self.plan().writes().next().unwrap().body().clone()
    }

    fn status_after(&self, failures: &[Failure]) -> Option<RadixBatchStatus> {
        status::status(
            &self.observe(),
            failures,
            Timestamp::from_second(self.second).unwrap(),
        )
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
