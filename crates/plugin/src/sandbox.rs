//! Reads the pods and the tasks of a BatchSandbox. This module does no I/O.

use std::collections::HashMap;

use drover_api::sandbox::{
    ACTIVE_AT_ANNOTATION, ALLOC_RELEASE_ANNOTATION, ALLOC_STATUS_ANNOTATION, HOLDER_ANNOTATION,
    INDEX_LABEL, MAX_POOLED, STATE_ANNOTATION,
};
use serde::Serialize;
use serde_json::Value;

use crate::object::{Fields, Object};

/// One task of a sandbox.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Task {
    pub(crate) index: usize,
    pub(crate) phase: TaskPhase,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) exit_code: Option<i64>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pod: Option<String>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
pub(crate) enum TaskPhase {
    Waiting,
    /// The task has not ended, and its pod is running.
    Running,
    Succeeded,
    Failed,
}

impl Task {
    pub(crate) fn has_ended(&self) -> bool {
        self.exit_code.is_some()
    }
}

pub(crate) fn has_tasks(sandbox: &Object) -> bool {
    sandbox.at("/spec/taskTemplate").is_object()
}

/// The tasks of `sandbox`, each with its pod if that is among `pods`.
pub(crate) fn tasks(sandbox: &Object, pods: &[&Object]) -> Vec<Task> {
    let state = Some(sandbox.json_annotation(STATE_ANNOTATION))
        .filter(|state| state["uid"] == sandbox.uid());
    let state = state.unwrap_or_default();
    let is_rerun_pending = sandbox.count("/spec/rerunFailed") > state.count("/rerunFailed");
    let locator = PodLocator::new(sandbox);
    // A task can have run in the pod of another index.
    let outcomes = state["outcomes"].as_object().into_iter().flatten();
    let number =
        |(index, outcome): (&String, &Value)| outcome["task"].as_u64().or(index.parse().ok());
    let outcomes: HashMap<_, _> = outcomes
        .filter_map(|entry| Some((number(entry)?, entry.1)))
        .collect();
    let task = |index: usize| {
        let outcome = outcomes
            .get(&(index as u64))
            .copied()
            .filter(|it| it["rerun"] != true && (it["code"] == 0 || !is_rerun_pending))
            .unwrap_or(&Value::Null);
        let (exit_code, pod) = (
            outcome["code"].as_i64(),
            locator.find(index, pods.iter().copied()),
        );
        let phase = match exit_code {
            Some(0) => TaskPhase::Succeeded,
            Some(_) => TaskPhase::Failed,
            None if pod.is_some_and(|pod| pod.text("/status/phase") == "Running") => {
                TaskPhase::Running
            }
            None => TaskPhase::Waiting,
        };
        Task {
            index,
            phase,
            exit_code,
            reason: outcome.text("/reason").to_owned(),
            message: outcome.text("/message").to_owned(),
            pod: pod.map(|pod| pod.name().to_owned()),
        }
    };
    let count = if has_tasks(sandbox) {
        replicas(sandbox)
    } else {
        0
    };
    (0..count.min(MAX_POOLED)).map(task).collect()
}

pub(crate) fn replicas(sandbox: &Object) -> usize {
    let replicas = sandbox.sandbox_spec().map_or(0, |spec| spec.replicas);
    replicas.try_into().unwrap_or(0)
}

/// Whether the controller has seen the sandbox's latest activity, or does not look for any.
pub(crate) fn is_activity_observed(sandbox: &Object) -> bool {
    let active_at = sandbox.at("/metadata/annotations")[ACTIVE_AT_ANNOTATION].as_str();
    // The status has only the start of a long value.
    let observed = sandbox
        .text("/status/idle/activeAt")
        .trim_end_matches("...");
    sandbox.at("/spec/idlePolicy").is_null()
        || active_at
            .is_none_or(|it| it.starts_with(observed) && it.is_empty() == observed.is_empty())
}

/// Returns the UID of the sandbox that is marked on a pool pod as its holder.
pub(crate) fn holder_uid(pod: &Object) -> Option<String> {
    pod.json_annotation(HOLDER_ANNOTATION)["uid"]
        .as_str()
        .map(str::to_owned)
}

/// Finds the pod at an index of a sandbox.
pub(crate) struct PodLocator<'a> {
    sandbox: &'a Object,
    granted: Value,
    released: Value,
}

impl<'a> PodLocator<'a> {
    pub(crate) fn new(sandbox: &'a Object) -> Self {
        Self {
            sandbox,
            granted: sandbox.json_annotation(ALLOC_STATUS_ANNOTATION),
            released: sandbox.json_annotation(ALLOC_RELEASE_ANNOTATION),
        }
    }

    /// The name of the pool pod at `index`, unless the sandbox has released it.
    pub(crate) fn pool_pod(&self, index: usize) -> Option<&str> {
        let name = self.granted.list("/pods").get(index)?;
        name.as_str()
            .filter(|it| !it.is_empty() && !self.released.list("/pods").contains(name))
    }

    /// The one of `pods` that the sandbox has at `index`. A pod that has passed to another sandbox is not returned.
    pub(crate) fn find<'p>(
        &self,
        index: usize,
        pods: impl IntoIterator<Item = &'p Object>,
    ) -> Option<&'p Object> {
        let (uid, pool_pod, index) = (self.sandbox.uid(), self.pool_pod(index), index.to_string());
        pods.into_iter()
            .filter(|pod| !pod.is_terminating())
            .find(|pod| {
                if pool_pod == Some(pod.name()) {
                    return holder_uid(pod).is_none_or(|holder| holder == uid);
                }
                pod.label(INDEX_LABEL) == index
                    && pod
                        .list("/metadata/ownerReferences")
                        .iter()
                        .any(|it| it["uid"] == uid)
            })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kind::Kind;

    fn sandbox(rerun_failed: u32) -> Object {
        let outcomes = json!({"0": {"code": 0}, "1": {"code": 3, "reason": "Error"}, "2": {"code": 3, "rerun": true}});
        let annotations = json!({
            STATE_ANNOTATION: json!({"uid": "s", "rerunFailed": 1, "outcomes": outcomes}).to_string(),
            ALLOC_STATUS_ANNOTATION: r#"{"pods": ["a", "b", "c", "d", "e"]}"#,
            ALLOC_RELEASE_ANNOTATION: r#"{"pods": ["a", "c"]}"#,
        });
        let spec = json!({"replicas": 6, "taskTemplate": {}, "rerunFailed": rerun_failed});
        Object::fake(
            Kind::BatchSandbox,
            "s",
            json!({"metadata": {"annotations": annotations}, "spec": spec}),
        )
    }

    #[test]
    fn a_task_has_neither_the_outcome_of_an_earlier_run_nor_the_pod_of_another_sandbox() {
        use TaskPhase::*;
        let pod = |name, holder: &str| {
            let annotations = json!({HOLDER_ANNOTATION: json!({"uid": holder}).to_string()});
            Object::fake(
                Kind::Pod,
                name,
                json!({"metadata": {"annotations": annotations}, "status": {"phase": "Running"}}),
            )
        };
        let pods = [
            pod("a", "s"),
            pod("c", "s"),
            pod("d", "s"),
            pod("e", "other"),
        ];
        let pods = Vec::from_iter(&pods);
        let listed = tasks(&sandbox(1), &pods);
        let phases = Vec::from_iter(listed.iter().map(|it| it.phase));
        assert_eq!(
            phases,
            [Succeeded, Failed, Waiting, Running, Waiting, Waiting]
        );
        assert_eq!(
            Vec::from_iter(listed.iter().filter_map(|it| it.pod.as_deref())),
            ["d"]
        );
        assert_eq!(tasks(&sandbox(2), &pods)[1].phase, Waiting);
    }
}
