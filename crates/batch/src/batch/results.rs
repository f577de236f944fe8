//! Stores each job's result, which is the termination message of its first container.

use std::sync::Arc;

use drover_api::{batch::RadixBatch, results::OWNER_LABEL};
use drover_core::conditions::Cause;
use drover_runtime::results::{Changes, Page, Store};

use super::{
    item::{Item, OutcomeKind},
    observe::Observed,
};
use crate::reasons;

/// The batch's store, if it keeps results. An array does by default, because it keeps nothing else of a success.
pub(super) fn store(batch: &RadixBatch, pages: Vec<Arc<Page>>) -> Option<Store> {
    let limits = batch
        .spec
        .results
        .or(batch.spec.array.as_ref().map(|_| Default::default()))?;
    Some(Store {
        pages,
        label: OWNER_LABEL,
        max_bytes: limits.max_bytes(),
        max_total_bytes: limits.max_total_bytes(),
    })
}

/// Returns the changes to the store, and keeps each job whose result is not stored yet from finishing.
pub(super) fn sync(observed: &Observed, items: &mut [Item<'_>]) -> Changes {
    let Some(store) = &observed.results else {
        return Changes::default();
    };
    let wanted = items.iter().filter_map(|item| {
        let result = match item.outcome_kind() {
            Some(kind) if kind.is_final() => termination_message(item),
            // The result of an earlier run is removed, so that it cannot pass for that of this run.
            None if item.result().is_none() => None,
            _ => return None,
        };
        Some((&*item.spec.name, result))
    });
    let changes = store.changes(&*observed.batch, wanted);
    for item in items
        .iter_mut()
        .filter(|item| changes.pending.contains(&item.spec.name))
    {
        if let Some(outcome) = &mut item.outcome {
            outcome.kind = OutcomeKind::StoringResult;
            outcome.cause = Cause::new(reasons::FINISHING, "waiting for its result to be stored");
        }
    }
    changes
}

fn termination_message<'a>(item: &Item<'a>) -> Option<&'a str> {
    let pod = item.pods_of_run().next_back()?;
    let container = pod.container_status(item.first_container(pod))?;
    // The kubelet keeps the last 4 KiB, and the bytes of a character that it has split would grow beyond that.
    let message = container
        .state
        .terminated
        .as_ref()?
        .message
        .trim_start_matches(char::REPLACEMENT_CHARACTER);
    (!message.is_empty()).then_some(message)
}
