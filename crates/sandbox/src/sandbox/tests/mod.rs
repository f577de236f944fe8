//! Tests of the BatchSandbox reconciler. They run `decide`, `plan` and `status` on objects that are
//! given as JSON, with no API server.

mod own_pods;
mod pausing;
mod pooled;
mod templates;
mod with_tasks;

use std::{collections::HashMap, sync::Arc};

use drover_api::sandbox::{BatchSandboxStatus, ENDPOINTS_ANNOTATION, Pool, SandboxPhase::*};
use drover_core::{conditions, meta::MetaExt};
use drover_runtime::{Failure, FailureReason, Plan, TaskStatus};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    allocated_pods::PoolLookup,
    decide::decide,
    executors::{
        access_check::{AccessCheck, AccessCheckId},
        client::Access,
        report::{ExecutorId, ExecutorReport, ExecutorRequest, TaskState},
        worker::ExecutorWorker,
    },
    observe::{Inputs, Observed},
    spec::ParsedSandbox,
};
use crate::{
    model::{ledger::Ledger, pool_pod::PoolPod},
    testing::*,
};

fn plan_at(observed: &Observed, now: Timestamp) -> Plan {
    super::plan::plan(&decide(observed, &[], now))
}

fn status_at(
    observed: &Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Option<BatchSandboxStatus> {
    super::status::build(&decide(observed, failures, now))
}

fn requests(observed: &Observed) -> Vec<(ExecutorId, ExecutorRequest)> {
    plan_at(observed, NOW).tasks::<ExecutorWorker>().to_vec()
}

/// The input and the output of an access check.
#[derive(Clone)]
struct AccessStatus {
    executor_was_up: bool,
    access: Option<Access>,
}

/// The inputs of a decision, as JSON.
#[derive(Clone, Default)]
struct Fixture {
    sandbox: Value,
    own_pods: Vec<Value>,
    pool: Option<Value>,
    pool_pods: Vec<Value>,
    reports: HashMap<String, ExecutorReport>,
    access_checks: HashMap<AccessCheckId, AccessStatus>,
    snapshot: Option<Value>,
    flags: Vec<&'static str>,
}

impl Fixture {
    fn pooled(sandbox: Value, pool_pods: &[Value]) -> Self {
        Self {
            sandbox,
            pool: Some(pool([0, 0, 0, 9])),
            pool_pods: pool_pods.to_vec(),
            ..Self::default()
        }
    }

    fn observe(&self) -> Observed {
        let (pool, pods) = (
            self.pool.as_ref().map(decode::<Pool>),
            decode_all::<PoolPod>(&self.pool_pods),
        );
        let pool = PoolLookup {
            ledger: Arc::new(pool.as_deref().map(Ledger::of).unwrap_or_default()),
            pool: pool.clone(),
            find_pool: &|name| {
                pool.clone()
                    .filter(|pool| pool.name() == name)
                    .map(|it| (it.clone(), Arc::new(Ledger::of(&it))))
            },
            marked: pods
                .iter()
                .filter(|pod| {
                    pod.holder
                        .as_ref()
                        .is_some_and(|holder| holder.uid == self.sandbox["metadata"]["uid"])
                })
                .cloned()
                .collect(),
            find_pod: &|name| pods.iter().find(|pod| pod.name() == name).cloned(),
        };
        let access_checks = self.access_checks.iter().map(|(id, check)| {
            let status = TaskStatus {
                input: check.executor_was_up,
                output: check.access.clone(),
                is_current: true,
                is_running: false,
            };
            (id.clone(), status)
        });
        let inputs = Inputs {
            orphans: Vec::new(),
            candidate_pools: Vec::new(),
            profiles: None,
            reports: self.reports.clone(),
            access_checks: access_checks.collect(),
            keys: Arc::default(),
            snapshot: self.snapshot.as_ref().map(decode),
            options: Arc::new(options(&self.flags)),
        };
        Observed::new(
            decode(&self.sandbox),
            decode_all(&self.own_pods),
            pool,
            inputs,
        )
    }

    /// Applies the planned patches of the sandbox and then its status, and returns the other
    /// planned writes.
    fn reconcile(&mut self) -> Vec<String> {
        for _ in 0..4 {
            let observed = self.observe();
            let plan = plan_at(&observed, NOW);
            if let Some(own) = plan
                .writes()
                .find(|write| write.to_string().starts_with("update BatchSandbox"))
            {
                self.edit(own.body().clone());
                continue;
            }
            if let Some(status) = status_at(&observed, &[], NOW) {
                self.sandbox["status"] = json!(status);
            }
            return described(&plan);
        }
        panic!("the sandbox does not settle: {}", self.sandbox);
    }

    /// Applies a merge patch as the API server would.
    fn edit(&mut self, patch: Value) -> &mut Self {
        let before = self.sandbox.take();
        self.sandbox = merged(before.clone(), patch);
        let generation = before["metadata"]["generation"].as_i64().unwrap()
            + i64::from(before["spec"] != self.sandbox["spec"]);
        self.sandbox["metadata"]["generation"] = json!(generation);
        self
    }

    fn annotation(&self, key: &str) -> Value {
        serde_json::from_str(
            self.sandbox["metadata"]["annotations"][key]
                .as_str()
                .unwrap_or("null"),
        )
        .unwrap()
    }

    /// The pods that the annotations list as allocated, as being released and as released.
    fn lists(&self) -> Value {
        json!([STATUS, RELEASE, RELEASED].map(|key| self.annotation(key)["pods"].take()))
    }

    fn status(&self) -> BatchSandboxStatus {
        serde_json::from_value(self.sandbox["status"].clone()).unwrap()
    }
}

fn types(status: &BatchSandboxStatus) -> Vec<&str> {
    status
        .conditions
        .iter()
        .map(|condition| &*condition.type_)
        .collect()
}

fn message<'a>(status: &'a BatchSandboxStatus, type_: &str) -> &'a str {
    &conditions::find(&status.conditions, type_).unwrap().message
}
