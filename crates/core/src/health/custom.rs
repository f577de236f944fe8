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

/// Reads conditions in kstatus's order, and also knows a deliberate pause.
pub(super) fn health(Object { metadata, status }: Object) -> Option<Health> {
    let stale = |observed: Option<i64>| Health::if_stale(metadata.generation, observed?);
    let verdict = |code: Code, condition: &Condition| {
        let fallback = format!("{} is {:?}", condition.type_, condition.status);
        stale(condition.observed_generation)
            .unwrap_or_else(|| Health::quoting(code, &condition.message, &fallback))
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
    if let Some(busy) = first_true([RECONCILING, STALLED]) {
        return Some(verdict(
            if busy.type_ == STALLED {
                Code::Degraded
            } else {
                Code::Progressing
            },
            busy,
        ));
    }
    if let Some(paused) = first_true(["Paused", "Suspended"]) {
        return Some(verdict(Code::Suspended, paused));
    }
    match conditions::find(&status.conditions, READY) {
        // An object that has completed its work is not ready any more, and never will be.
        Some(ready) if ready.reason == "Completed" => Some(verdict(Code::Healthy, ready)),
        Some(ready) => Some(verdict(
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
