//! The health of a RadixBatch, a custom resource that runs a list of jobs.
//!
//! The kind comes from the Radix platform. Drover's CRD for it has `status.conditions`, but Radix's
//! own CRD prunes that field. This rule reads the phases of the jobs instead.

use serde_json::Value;

use super::{Code, Health};

/// Returns `None` if the batch has conditions, or if its status has no `jobStatuses` yet.
pub(super) fn health(batch: &Value) -> Option<Health> {
    let status = &batch["status"];
    if !status["conditions"][0].is_null() {
        return None;
    }
    let jobs = status["jobStatuses"].as_array()?;
    let observed = status["observedGeneration"].as_i64();
    let generation = batch["metadata"]["generation"].as_i64();
    if let Some(stale) = observed.and_then(|observed| Health::if_stale(generation, observed)) {
        return Some(stale);
    }
    let unsuccessful = jobs
        .iter()
        .filter(|job| job["phase"] != "Succeeded")
        .count();
    let message = format!("{unsuccessful} of {} jobs have not succeeded", jobs.len());
    let is_completed = status["condition"]["type"] == "Completed";
    Some(if !is_completed {
        Health::progressing(message)
    } else if unsuccessful > 0 {
        Health::new(Code::Degraded, message)
    } else {
        Health::healthy()
    })
}
