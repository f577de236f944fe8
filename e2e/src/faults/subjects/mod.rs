//! The invariants and scenarios of each controller. A [`Subject`] is a controller, or a part of
//! one, as the system under test.

mod array;
mod batch;
mod canary;
mod claim_pool;
mod claimset;
mod collaset;
mod evaluation;
mod fork;
mod pause;
mod pool;
mod sandbox;
mod workspace;

use serde_json::{Value, json};

use super::{Edit, NamespaceState, Step, Subject};
use crate::{Binary, Json, kinds::POD};

/// Every subject.
pub const ALL: [Subject; 13] = [
    sandbox::SUBJECT,
    POOLS,
    PAUSES,
    pause::FAILING_COMMITS,
    EVALUATIONS,
    FORKS,
    WORKSPACES,
    batch::SUBJECT,
    ARRAYS,
    collaset::SUBJECT,
    CANARIES,
    claimset::SUBJECT,
    CLAIM_POOLS,
];

/// The sandbox controller's pools and tasks.
pub const POOLS: Subject = pool::SUBJECT;

/// The sandbox controller's pause and resume.
pub const PAUSES: Subject = pause::SUBJECT;

/// The sandbox controller's task results.
pub const EVALUATIONS: Subject = evaluation::SUBJECT;

/// The sandbox controller's forks, and its deletion of images.
pub const FORKS: Subject = fork::SUBJECT;

/// The sandbox controller's workspaces, Services, network policies, idle policies and moves.
pub const WORKSPACES: Subject = workspace::SUBJECT;

/// The batch controller's arrays, retries and stages.
pub const ARRAYS: Subject = array::SUBJECT;

/// The CollaSet controller's steps, surge pods and rollbacks.
pub const CANARIES: Subject = canary::SUBJECT;

/// The claim controller's CNPools, and its claims that expire or move.
pub const CLAIM_POOLS: Subject = claim_pool::SUBJECT;

/// Returns the subject that covers a controller's main resource.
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

/// Returns the values of `fields` in an object's status.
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

/// The way in which a step takes a pod away from its controller.
#[derive(Clone, Copy)]
enum PodLoss {
    Deletion,
    Failure,
}

/// Returns a step that deletes or fails one of the pods that `candidates` lists.
fn disrupt_pod(
    loss: PodLoss,
    position: usize,
    candidates: fn(&NamespaceState) -> Vec<&Value>,
) -> Step {
    let disrupt = move |pod: &Value| match loss {
        PodLoss::Deletion => Edit::Delete(POD, pod.name().into()),
        PodLoss::Failure => end_pod(pod, "Failed"),
    };
    let description = match loss {
        PodLoss::Deletion => "delete a pod",
        PodLoss::Failure => "fail a pod",
    };
    Step::new(description, move |namespace| {
        pick(candidates(namespace), position)
            .map(disrupt)
            .into_iter()
            .collect()
    })
}

fn live_pods(namespace: &NamespaceState) -> Vec<&Value> {
    namespace.live(POD)
}
