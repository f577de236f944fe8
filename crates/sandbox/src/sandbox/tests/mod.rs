mod own_pods;
mod pausing;
mod pooled;
mod templates;
mod with_tasks;

use std::{collections::HashMap, sync::Arc};

use drover_core::{conditions, meta::MetaExt};
use serde_json::{Value, json};

use super::{
    decide,
    executors::{Access, Report},
    holdings::PoolSight,
    observe::{Observed, Surroundings},
    status,
};
use crate::{
    api::{BatchSandboxStatus, ENDPOINTS_ANNOTATION, Pool, SandboxPhase::*},
    grant::{Ledger, PoolPod},
    testing::*,
};

/// A sandbox and all that it can see.
#[derive(Clone, Default)]
struct Scene {
    sandbox: Value,
    own_pods: Vec<Value>,
    pool: Option<Value>,
    pool_pods: Vec<Value>,
    reports: HashMap<String, Report>,
    access: HashMap<String, Access>,
    snapshot: Option<Value>,
    flags: Vec<&'static str>,
}

impl Scene {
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
        let pool = PoolSight {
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
                    pod.mark
                        .as_ref()
                        .is_some_and(|mark| mark.uid == self.sandbox["metadata"]["uid"])
                })
                .cloned()
                .collect(),
            find_pod: &|name| pods.iter().find(|pod| pod.name() == name).cloned(),
        };
        let surroundings = Surroundings {
            own_pods: decode_all(&self.own_pods),
            pool,
            orphans: Vec::new(),
            candidates: Vec::new(),
            profiles: None,
            reports: self.reports.clone(),
            executor_access: self.access.clone(),
            keys: Arc::default(),
            snapshot: self.snapshot.as_ref().map(decode),
            options: &options(&self.flags),
        };
        Observed::new(decode(&self.sandbox), surroundings)
    }

    /// Plays a pass: applies its writes to the sandbox and its status, and returns the other writes.
    fn pass(&mut self) -> Vec<String> {
        for _ in 0..4 {
            let observed = self.observe();
            let plan = decide::plan(&observed, NOW);
            if let Some(own) = plan
                .writes()
                .find(|write| write.to_string().starts_with("update BatchSandbox"))
            {
                self.edit(own.body().clone());
                continue;
            }
            if let Some(status) = status::status(&observed, &[], NOW) {
                self.sandbox["status"] = json!(status);
            }
            return described(&plan);
        }
        panic!("it does not settle: {}", self.sandbox);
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

    /// The three lists.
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
