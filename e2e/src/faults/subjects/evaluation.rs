//! The invariants and scenarios of a sandbox that runs its tasks over few pods, and stores their results.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};

use super::{condition_summary, is_observed};
use crate::{
    Binary, Json,
    faults::{Edit, Invariant, NamespaceState, PARENT, Scenario, Step, Subject, Transition},
    kinds::{CONFIG_MAP, POD, POOL, SANDBOX},
    sandboxes::*,
};

const TASKS: usize = 3;
const MAX_PARALLEL: usize = 2;
const FAILING_TASK: &str = "1";

pub(super) const SUBJECT: Subject = Subject {
    name: "evaluation",
    binary: Binary::Sandbox,
    flags: &[],
    watched: &[SANDBOX, POOL, POD, CONFIG_MAP],
    recorded: &[],
    quiet_period: Duration::from_millis(600),
    invariants: &[
        Invariant {
            name: "a stored result never changes",
            holds: keeps_results,
        },
        Invariant {
            name: "a task counts as ended only once its result is stored",
            holds: |transition| {
                let stored = results(transition.namespace.all(CONFIG_MAP));
                let (old, new) = transition.updated(SANDBOX)?;
                let (before, outcomes) = (outcomes(old), outcomes(new));
                let mut added = outcomes
                    .iter()
                    .filter(|(index, _)| !before.contains_key(*index));
                Some(added.all(|(index, outcome)| {
                    stored
                        .get(index)
                        .is_some_and(|it| it["exitCode"] == outcome["code"])
                }))
            },
        },
        Invariant {
            name: "no more than maxParallel pods have a task",
            holds: |transition| {
                Some(allocated_pods(transition.updated(SANDBOX)?.1).len() <= MAX_PARALLEL)
            },
        },
    ],
    is_settled,
    state: |namespace| {
        let results = results(namespace.all(CONFIG_MAP));
        let outputs = results
            .iter()
            .map(|(index, it)| json!([index, it["exitCode"], it["stdout"], it["result"]]));
        json!([
            Value::from_iter(outputs),
            namespace.get(SANDBOX, PARENT).map(condition_summary)
        ])
    },
    side_effects: |_| Value::Null,
    scenarios: || {
        let pooled = Step::new("create a pool and a sandbox", |_| {
            let pool = with_spec(
                pool(0, MAX_PARALLEL, "Delete"),
                json!({"template": executor_template()}),
            );
            vec![
                Edit::Create(POOL, POOL_NAME.into(), pool),
                Edit::Create(
                    SANDBOX,
                    PARENT.into(),
                    evaluation(json!({"poolRef": POOL_NAME})),
                ),
            ]
        });
        let own = Step::create(
            SANDBOX,
            evaluation(json!({"template": executor_template()})),
        );
        let scenario = |(name, create)| Scenario {
            name: format!("evaluation/{name}"),
            steps: vec![create, rerun()],
        };
        [("pooled", pooled), ("own", own)].map(scenario).into()
    },
    random_step: |_| rerun(),
};

/// Each task fails with 8 if another has run in its pod.
fn evaluation(source: Value) -> Value {
    let script = format!(
        r#"mkdir used || exit 8; echo "out $DROVER_INDEX"; echo done >"$DROVER_RESULT_FILE"; [ $DROVER_INDEX != {FAILING_TASK} ]"#
    );
    with_spec(
        json!({"spec": {"replicas": TASKS, "maxParallel": MAX_PARALLEL, "taskTemplate": task(&script)}}),
        source,
    )
}

fn rerun() -> Step {
    Step::new("rerun the failed task", |namespace| {
        let count = namespace
            .get(SANDBOX, PARENT)
            .and_then(|it| it.at("/spec/rerunFailed").as_i64());
        vec![Edit::spec(
            SANDBOX,
            json!({"rerunFailed": count.unwrap_or(0) + 1}),
        )]
    })
}

fn results<'a>(config_maps: impl IntoIterator<Item = &'a Value>) -> BTreeMap<String, Value> {
    let pages = config_maps
        .into_iter()
        .filter(|it| it.name().contains("-results-"));
    let data = pages.filter_map(|page| page["data"].as_object()).flatten();
    data.map(|(index, text)| {
        (
            index.clone(),
            serde_json::from_str(text.text("")).unwrap_or_default(),
        )
    })
    .collect()
}

fn stored_state(sandbox: &Value) -> Value {
    serde_json::from_str(sandbox.annotation("drover.dev/state")).unwrap_or_default()
}

fn outcomes(sandbox: &Value) -> BTreeMap<String, Value> {
    serde_json::from_value(stored_state(sandbox)["outcomes"].take()).unwrap_or_default()
}

/// Only the result of the failed task may go, and only once for each request to rerun it.
fn keeps_results(transition: &Transition<'_>) -> Option<bool> {
    let (old, new) = transition.updated(CONFIG_MAP)?;
    let (before, after) = (results([old]), results([new]));
    let has_failed = Vec::from_iter(
        transition
            .earlier(CONFIG_MAP)
            .filter(|it| it.uid() == new.uid())
            .map(|it| results([it]).contains_key(FAILING_TASK)),
    );
    let removals = has_failed
        .windows(2)
        .filter(|pair| pair == &[true, false])
        .count();
    let requests = transition
        .namespace
        .get(SANDBOX, PARENT)?
        .at("/spec/rerunFailed")
        .as_u64()
        .unwrap_or(0);
    Some(before.iter().all(|(index, result)| match after.get(index) {
        Some(kept) => kept == result,
        None => index == FAILING_TASK && (removals as u64) < requests,
    }))
}

fn is_settled(namespace: &NamespaceState) -> bool {
    namespace.get(SANDBOX, PARENT).is_some_and(|sandbox| {
        let TaskCounts {
            succeeded, failed, ..
        } = task_counts(sandbox);
        is_observed(sandbox)
            && stored_state(sandbox)["rerunFailed"] == *sandbox.at("/spec/rerunFailed")
            && succeeded + failed == TASKS as i64
            && *sandbox.at("/status/replicas") == 0
            && namespace.all(POD).is_empty()
            && results(namespace.all(CONFIG_MAP)).len() == TASKS
    })
}
