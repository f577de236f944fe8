//! The health of a RadixBatch on Radix's own CRD, which prunes the conditions that the generic rule
//! reads.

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
    Some(
        match (status["condition"]["type"] == "Completed", unsuccessful) {
            (true, 0) => Health::healthy(),
            (true, _) => Health {
                status: Code::Degraded,
                message,
            },
            (false, _) => Health {
                status: Code::Progressing,
                message,
            },
        },
    )
}
