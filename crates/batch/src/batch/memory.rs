//! Applies `spec.onOutOfMemory`: more memory for a job that was killed for lack of it, and for later jobs once
//! several have needed it.

use drover_api::batch::{JobPhase, JobStatus, MemoryStatus, PodStatus};
use drover_core::{meta::MetaExt, quantity};
use drover_runtime::template::PodTemplate;
use serde_json::{Value, json};

use super::{decide::JobDecision, item::Item, job_state::JobState, observe::Observed};
use crate::{model::template::object_at, reasons};

/// The annotation of a pod with the memory that the policy has given it.
const MEMORY_ANNOTATION: &str = "drover.dev/memory";
const DEFAULT_INCREASE_PERCENT: i32 = 100;
const DEFAULT_SHARE_AFTER: i32 = 3;
/// A mebibyte in the unit of [`quantity::nanos`].
const MEBIBYTE: i128 = (1 << 20) * 1_000_000_000;

fn amount(text: &str) -> i128 {
    quantity::of_json(&json!(text)).unwrap_or(0)
}

/// The memory for the next Job, if `last` is an attempt of the current Job that ran out of memory below the cap.
pub(super) fn raised(item: &Item<'_>, last: &PodStatus) -> Option<String> {
    let policy = item.observed.batch.spec.on_out_of_memory.as_ref()?;
    let job = item
        .current_job()
        .filter(|_| last.reason == reasons::OOM_KILLED)?;
    let Some(pod) = item.pods_of(job).find(|pod| pod.name() == last.name) else {
        let is_of_job = |entry: &&JobStatus| {
            entry.reason == reasons::OUT_OF_MEMORY
                && entry.creation_time == job.metadata.creation_timestamp
        };
        return item
            .entry()
            .filter(is_of_job)
            .map(|entry| entry.memory.clone());
    };
    // The pod's amounts include the defaults of a LimitRange.
    let container = pod
        .spec
        .containers
        .iter()
        .find(|it| it.name == job.spec.first_container)?;
    let resources = container.resources.as_ref()?;
    // Admission may have lowered the amount that the pod was given. It must grow all the same, or the retries would never end.
    let given = amount(pod.annotation(MEMORY_ANNOTATION).unwrap_or_default());
    let current = resources
        .limits
        .memory
        .max(resources.requests.memory)
        .max(given);
    let percent = 100 + i128::from(policy.increase_percent.unwrap_or(DEFAULT_INCREASE_PERCENT));
    let wanted = current.saturating_mul(percent) / 100;
    let mebibytes =
        (wanted.saturating_add(MEBIBYTE - 1) / MEBIBYTE).min(amount(&policy.max) / MEBIBYTE);
    (mebibytes * MEBIBYTE > current).then(|| format!("{mebibytes}Mi"))
}

/// Sets the request and the limit of the first container, if the job is to get more than `pod` has.
pub(super) fn apply(pod: &mut PodTemplate, item: &Item<'_>, status: &MemoryStatus) -> Option<()> {
    let policy = item.observed.batch.spec.on_out_of_memory.as_ref()?;
    let shared = Some(&status.shared).filter(|_| item.spec.resources.is_none());
    let candidates = item
        .entry()
        .map(|entry| &entry.memory)
        .into_iter()
        .chain(shared);
    let largest = candidates.max_by_key(|memory| amount(memory))?;
    let memory = [largest, &policy.max]
        .into_iter()
        .min_by_key(|memory| amount(memory))?;
    let container = pod.containers.first_mut()?;
    let own = |kind| {
        quantity::of_json(&container.get("resources").unwrap_or(&Value::Null)[kind]["memory"])
    };
    if amount(memory) <= own("limits").max(own("requests")).unwrap_or(0) {
        return None;
    }
    let resources = object_at(container, "resources")?;
    for kind in ["requests", "limits"] {
        object_at(resources, kind)?.insert("memory".into(), json!(memory));
    }
    pod.annotations
        .insert(MEMORY_ANNOTATION.into(), memory.clone());
    Some(())
}

/// The next `status.memory`. Only a success counts, so that a job which no amount satisfies raises nobody else's.
pub(super) fn status(observed: &Observed, jobs: &[JobDecision<'_>]) -> MemoryStatus {
    let mut status = observed.previous_status().memory.clone();
    let policy = observed.batch.spec.on_out_of_memory.as_ref();
    let share_after = policy.map_or(0, |policy| {
        policy.share_after.unwrap_or(DEFAULT_SHARE_AFTER)
    });
    let has_just_succeeded =
        |job: &&JobDecision<'_>| matches!(job.state, JobState::Current(JobPhase::Succeeded, ..));
    for job in jobs
        .iter()
        .filter(has_just_succeeded)
        .filter(|_| share_after > 0)
    {
        let memory = job.item.entry().map_or("", |entry| &entry.memory);
        if job.item.spec.resources.is_none() && amount(memory) > amount(&status.shared) {
            status.needed.push(memory.to_owned());
        }
        if status.needed.len() >= share_after as usize {
            status.shared = status
                .needed
                .drain(..)
                .min_by_key(|memory| amount(memory))
                .unwrap_or_default();
        }
    }
    status
}
