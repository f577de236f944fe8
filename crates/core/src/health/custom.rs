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

/// Assesses an object by its conditions, in the same order as kstatus. It also recognises a paused
/// or suspended object.
pub(super) fn health(Object { metadata, status }: Object) -> Option<Health> {
    let stale = |observed: Option<i64>| Health::if_stale(metadata.generation, observed?);
    let from_condition = |code: Code, condition: &Condition| {
        let fallback = format!("{} is {:?}", condition.type_, condition.status);
        stale(condition.observed_generation)
            .unwrap_or_else(|| Health::with_fallback(code, &condition.message, &fallback))
    };
    let first_true = |types: [&str; 2]| {
        status
            .conditions
            .iter()
            .find(|condition| condition.is_true() && types.contains(&condition.type_.as_str()))
    };

    if let Some(stale) = stale(status.observed_generation) {
        return Some(stale);
    }
    if let Some(active) = first_true([RECONCILING, STALLED]) {
        return Some(from_condition(
            if active.type_ == STALLED {
                Code::Degraded
            } else {
                Code::Progressing
            },
            active,
        ));
    }
    if let Some(paused) = first_true(["Paused", "Suspended"]) {
        return Some(from_condition(Code::Suspended, paused));
    }
    match conditions::find(&status.conditions, READY) {
        // An object that has completed its work is healthy, although it will never be ready again.
        Some(ready) if ready.reason == "Completed" => Some(from_condition(Code::Healthy, ready)),
        Some(ready) => Some(from_condition(
            if ready.is_true() {
                Code::Healthy
            } else {
                Code::Progressing
            },
            ready,
        )),
        None => status.observed_generation.map(|_| Health::healthy()),
    }
}
