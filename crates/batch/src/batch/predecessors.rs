//! Reads the state of the batches that a batch waits for through `spec.after`.
//!
//! The status records each predecessor that was seen to be complete. It may then be deleted or restarted.

use std::collections::HashSet;

use drover_api::batch::RadixBatch;
use drover_core::{
    conditions::{self, Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::{Cache, Key};

use super::holds::most_severe;
use crate::reasons;

#[derive(Default)]
pub(super) struct Predecessors {
    /// The names of the predecessors that are complete, or were.
    pub(super) completed: Vec<String>,
    /// Why the batch's jobs may not start.
    pub(super) hold: Option<Readiness>,
}

/// The names of the predecessors that the status of `batch` does not record as complete.
pub(super) fn awaited(batch: &RadixBatch) -> impl Iterator<Item = &str> {
    let completed = batch
        .status
        .as_ref()
        .map_or(&[][..], |it| &it.completed_predecessors);
    let names = batch.spec.after.iter().map(|it| &it.batch);
    names
        .filter(|name| !completed.contains(name))
        .map(String::as_str)
}

impl Predecessors {
    pub(super) fn of(batch: &RadixBatch, batches: &Cache<RadixBatch>) -> Self {
        let get = |name: &str| batches.get(&Key::in_namespace_of(batch, name));
        let holds =
            awaited(batch).filter_map(|name| Some((name, hold_for(name, get(name).as_deref())?)));
        let (unfinished, holds): (Vec<_>, Vec<_>) = holds.unzip();
        let names = batch.spec.after.iter().map(|it| it.batch.clone());
        let completed = names
            .filter(|name| !unfinished.contains(&&**name))
            .collect();

        let mut to_visit: Vec<_> = unfinished
            .iter()
            .map(|name| (*name, (*name).to_owned()))
            .collect();
        let mut visited = HashSet::new();
        while let Some((first, name)) = to_visit.pop() {
            if name == batch.name() {
                let message = format!("spec.after has a cycle: batch {first} waits for this batch");
                let hold = Some(Readiness::Stalled(Cause::new(
                    reasons::DEPENDENCY_CYCLE,
                    message,
                )));
                return Self { completed, hold };
            }
            if let Some(other) = get(&name).filter(|_| visited.insert(name)) {
                to_visit.extend(awaited(&other).map(|name| (first, name.to_owned())));
            }
        }
        let hold = most_severe(holds.into_iter());
        Self { completed, hold }
    }
}

fn hold_for(name: &str, predecessor: Option<&RadixBatch>) -> Option<Readiness> {
    let waiting = |message| {
        Some(Readiness::working(
            reasons::WAITING_FOR_PREDECESSOR,
            message,
        ))
    };
    let Some(predecessor) = predecessor else {
        return waiting(format!("waiting for batch {name}, which does not exist"));
    };
    let status = predecessor.status.as_ref();
    let current = status.filter(|it| it.observed_generation == predecessor.metadata.generation);
    let conditions = current.map_or(&[][..], |status| &status.conditions);
    match conditions::find(conditions, conditions::STALLED).filter(|it| it.is_true()) {
        _ if conditions::is_true(conditions, "Complete") => None,
        // The predecessor's message is left out. Along a chain of batches it would grow without end.
        Some(stalled) => {
            let message = format!(
                "batch {name} is stalled ({}); this batch goes on once that is complete",
                stalled.reason
            );
            Some(Readiness::Stalled(Cause::new(
                reasons::PREDECESSOR_FAILED,
                message,
            )))
        }
        None => waiting(format!("waiting for batch {name} to be complete")),
    }
}
