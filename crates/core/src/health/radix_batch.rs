//! A RadixBatch on Radix's own CRD, which drops the conditions that the general rule reads.

use serde_json::Value;

use super::{Code, Health};

/// `None` if the batch has conditions, or no job has an entry yet.
pub(super) fn health(batch: &Value) -> Option<Health> {
    let status = &batch["status"];
    let jobs = status["jobStatuses"]
        .as_array()
        .filter(|_| status["conditions"][0].is_null())?;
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
