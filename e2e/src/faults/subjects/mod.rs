//! Each controller's invariants and scenarios.

mod batch;
mod claimset;
mod collaset;
mod pause;
mod pool;
mod sandbox;

use serde_json::{Value, json};

use super::{Edit, Step, Subject, World};
use crate::{Binary, Json, kinds::POD};

/// Every subject.
pub const ALL: [Subject; 7] = [
    sandbox::SUBJECT,
    POOLS,
    PAUSES,
    pause::FAILING,
    batch::SUBJECT,
    collaset::SUBJECT,
    claimset::SUBJECT,
];

/// Pools and tasks.
pub const POOLS: Subject = pool::SUBJECT;

/// Pause and resume.
pub const PAUSES: Subject = pause::SUBJECT;

/// The subject for a controller's main path.
pub fn of(binary: Binary) -> Subject {
    match binary {
        Binary::Sandbox => sandbox::SUBJECT,
        Binary::Batch => batch::SUBJECT,
        Binary::CollaSet => collaset::SUBJECT,
        Binary::ClaimSet => claimset::SUBJECT,
    }
}

/// Returns the status and reason of each of an object's conditions, in an order that does not
/// depend on their history.
fn condition_summary(object: &Value) -> Value {
    let conditions = object.list("/status/conditions").iter();
    conditions
        .map(|condition| {
            (
                condition.text("/type"),
                json!([condition["status"], condition["reason"]]),
            )
        })
        .collect()
}

/// The values of `fields` in an object's status.
fn status_fields(object: &Value, fields: &[&str]) -> Value {
    fields
        .iter()
        .map(|field| (*field, object["status"][field].clone()))
        .collect()
}

fn is_observed(object: &Value) -> bool {
    object.at("/status/observedGeneration") == object.at("/metadata/generation")
}

fn sorted(values: impl Iterator<Item = Value>) -> Value {
    let mut values: Vec<_> = values.collect();
    values.sort_by_key(Value::to_string);
    values.into()
}

/// Returns the item at `position`, modulo the length of the list.
fn pick<T>(mut items: Vec<T>, position: usize) -> Option<T> {
    Some(items.swap_remove(position.checked_rem(items.len())?))
}

/// Ends a pod, as its kubelet would report it.
fn end_pod(pod: &Value, phase: &str) -> Edit {
    Edit::PatchStatus(
        POD,
        pod.name().into(),
        json!({"phase": phase, "conditions": [{"type": "Ready", "status": "False"}]}),
    )
}

/// Returns a step that deletes or fails one of the pods that `among` lists.
fn disrupt_pod(delete: bool, position: usize, among: fn(&World) -> Vec<&Value>) -> Step {
    let disrupt = move |pod: &Value| {
        if delete {
            Edit::Delete(POD, pod.name().into())
        } else {
            end_pod(pod, "Failed")
        }
    };
    let description = if delete { "delete a pod" } else { "fail a pod" };
    Step::new(description, move |world| {
        pick(among(world), position)
            .map(disrupt)
            .into_iter()
            .collect()
    })
}

fn all_pods(world: &World) -> Vec<&Value> {
    world.live(POD)
}
