//! The health of any kind that has no rule of its own, such as a custom resource.

use serde::Deserialize;

use super::{Code, Health};
use crate::conditions::{self, Condition, READY, RECONCILING, STALLED};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Object {
    metadata: Metadata,
    status: Status,
}

#[derive(Default, Deserialize)]
struct Metadata {
    generation: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: Option<i64>,
    conditions: Vec<Condition>,
}

/// Assesses an object by its conditions. The checks have the same order as in kstatus, the library
/// behind Flux and `helm --wait`, and add one for a paused or suspended object. Returns `None` if
/// the status has nothing to assess.
pub(super) fn health(Object { metadata, status }: Object) -> Option<Health> {
    // A status or a condition is stale if its `observedGeneration` is below the generation.
    let if_stale = |observed: Option<i64>| Health::if_stale(metadata.generation, observed?);
    let from_condition = |code: Code, condition: &Condition| {
        let fallback = format!("{} is {:?}", condition.type_, condition.status);
        if_stale(condition.observed_generation)
            .unwrap_or_else(|| Health::with_fallback(code, &condition.message, &fallback))
    };
    let first_true = |types: [&str; 2]| {
        status
            .conditions
            .iter()
            .find(|condition| condition.is_true() && types.contains(&condition.type_.as_str()))
    };

    if let Some(health) = if_stale(status.observed_generation) {
        return Some(health);
    }
    if let Some(condition) = first_true([RECONCILING, STALLED]) {
        let code = if condition.type_ == STALLED {
            Code::Degraded
        } else {
            Code::Progressing
        };
        return Some(from_condition(code, condition));
    }
    if let Some(paused) = first_true(["Paused", "Suspended"]) {
        return Some(from_condition(Code::Suspended, paused));
    }
    let Some(ready) = conditions::find(&status.conditions, READY) else {
        return status.observed_generation.is_some().then(Health::healthy);
    };
    // An object that has completed its work is healthy, although it will never be ready again.
    let code = if ready.is_true() || ready.reason == "Completed" {
        Code::Healthy
    } else {
        Code::Progressing
    };
    Some(from_condition(code, ready))
}
