//! Stops and restarts the items of an array, by adding to `spec.array.requests`.

use drover_api::{
    batch::{ArrayRequest, FinalPhase, RequestAction},
    index_set::IndexSet,
};
use serde_json::json;

use super::{Edit, EditError, add, with_preconditions};
use crate::object::{ArrayView, Object};

pub(super) fn stop(batch: &Object, array: &ArrayView, jobs: &[String]) -> Result<Edit, EditError> {
    let indexes = selection(batch, array, jobs)?;
    if batch.is_condition_true("Finished") && !batch.has_stale_status() {
        return Ok(Edit::Unchanged("no job is left to stop"));
    }
    let message = format!("stop requested for {}", describe(&indexes));
    Ok(request(
        batch,
        array,
        &indexes,
        &[(RequestAction::Stop, &[])],
        message,
    ))
}

/// With no `phases`, the items that have not finished are restarted too.
pub(super) fn restart(
    batch: &Object,
    array: &ArrayView,
    jobs: &[String],
    phases: &[FinalPhase],
) -> Result<Edit, EditError> {
    let indexes = selection(batch, array, jobs)?;
    if phases.is_empty() {
        let actions = [
            (RequestAction::Stop, phases),
            (RequestAction::Rerun, phases),
        ];
        return Ok(request(
            batch,
            array,
            &indexes,
            &actions,
            format!("restart requested for {}", describe(&indexes)),
        ));
    }
    let mut matching = IndexSet::default();
    for (phase, items) in [
        (FinalPhase::Failed, &array.status.failed),
        (FinalPhase::Stopped, &array.status.stopped),
    ] {
        if phases.contains(&phase) {
            matching = matching.union(items);
        }
    }
    if !indexes.is_empty() {
        matching = matching.intersection(&indexes);
    }
    let message = match matching.len() {
        // An open request may be about to stop some.
        0 if array.open_requests().next().is_none() => {
            return Ok(Edit::Unchanged(super::nothing_to_restart(phases)));
        }
        0 => "restart requested".to_owned(),
        _ => format!("restart requested for {}", describe(&matching)),
    };
    Ok(request(
        batch,
        array,
        &indexes,
        &[(RequestAction::Rerun, phases)],
        message,
    ))
}

/// The items that `jobs` names by index, by range or by the name of a Job. The set is empty if `jobs` is.
fn selection(batch: &Object, array: &ArrayView, jobs: &[String]) -> Result<IndexSet, EditError> {
    let mut selected = IndexSet::default();
    for job in jobs {
        let of_job = job
            .strip_prefix(batch.name())
            .and_then(|rest| rest.strip_prefix('-'));
        let indexes = job
            .parse::<IndexSet>()
            .ok()
            .or_else(|| of_job?.parse().ok());
        let exist = |set: &IndexSet| set.last().is_some_and(|last| last < array.layout().items);
        selected = selected.union(
            &indexes
                .filter(exist)
                .ok_or_else(|| EditError::NoSuchJob(job.clone()))?,
        );
    }
    Ok(selected)
}

fn describe(indexes: &IndexSet) -> String {
    match indexes.len() {
        0 => "all items".into(),
        1 => format!("item {indexes}"),
        count => format!("{count} items"),
    }
}

/// Appends a request for each of `actions`, and removes the requests that have been applied.
fn request(
    batch: &Object,
    array: &ArrayView,
    indexes: &IndexSet,
    actions: &[(RequestAction, &[FinalPhase])],
    message: String,
) -> Edit {
    let mut requests: Vec<_> = array.open_requests().cloned().collect();
    for (action, phases) in actions {
        let last = requests
            .iter()
            .map(|request| request.id)
            .max()
            .unwrap_or(array.status.last_request);
        requests.push(ArrayRequest {
            id: last.saturating_add(1),
            action: *action,
            indexes: indexes.to_string(),
            phases: phases.to_vec(),
        });
    }
    Edit::Request(
        with_preconditions(batch, [add(["spec", "array", "requests"], json!(requests))]),
        message,
    )
}
