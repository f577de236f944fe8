//! Which of the jobs that have no Job may start now.

use std::collections::HashMap;

use drover_core::names::{LABEL_LIMIT, is_dns_subdomain};
use drover_core::{conditions::Cause, job::JobView, meta::MetaExt};
use drover_runtime::WRITES_PER_RECONCILE;
use kube::ResourceExt;

use crate::{
    inputs::{Hold, Inputs},
    item::Item,
    observe::Observed,
    render::Blueprint,
};

/// Every change of a pod brings a pass, and under a full quota each retry is in vain.
const RETRIES_PER_ROUND: usize = 4;

#[derive(Debug, PartialEq)]
pub(crate) enum Start {
    Now,
    /// Its turn comes in a later round.
    Soon,
    /// All slots are taken.
    Queued,
    /// An earlier run has yet to end. A change of that wakes the batch.
    Behind(Cause),
    /// The batch's source is at fault.
    Blocked,
    Held(Hold),
}

#[derive(Default)]
pub(crate) struct Starts {
    /// By the job's name.
    by_job: HashMap<String, Start>,
    /// `None` unless some job's turn has come.
    pub(crate) blueprint: Option<Result<Blueprint, Hold>>,
}

impl Starts {
    /// `lot` picks which of the refused jobs is retried first, so that each has its turn.
    pub(crate) fn new(observed: &Observed, inputs: &Inputs, lot: usize) -> Self {
        let items = observed.items();
        let is_restarting = |item: &Item<'_>| observed.due_restart(item).is_some();
        let needs_a_job = |item: &Item<'_>| {
            item.is_wanted() && item.live_job().is_none() && item.outcome.is_none()
        };
        let unstarted = items
            .iter()
            .filter(|item| is_restarting(item) || needs_a_job(item));
        // One job is enough to learn whether the API server still refuses the template.
        let is_template_refused = observed.recorded_unknown_field().is_some();
        let per_round = if is_template_refused {
            1
        } else {
            WRITES_PER_RECONCILE
        };
        let is_exempt =
            |item: &Item<'_>| is_template_refused && observed.tolerates_unknown_fields(item);
        // A job that cannot start must not keep a slot from those behind it.
        let (mut refused, mut untried): (Vec<_>, Vec<_>) =
            unstarted.partition(|item| item.was_refused() && !is_restarting(item));
        untried.sort_by_key(|item| !is_exempt(item));
        let per_round = WRITES_PER_RECONCILE
            .min(per_round + untried.iter().filter(|item| is_exempt(item)).count());
        let first = lot.checked_rem(refused.len()).unwrap_or(0);
        refused.rotate_left(first);
        let (mut slots, mut taken, mut retried, mut starts) =
            (observed.free_slots(), 0, 0, Self::default());
        for item in untried.into_iter().chain(refused) {
            // One whose last run is being cleared away keeps its place, however many passes that takes.
            if item.job.map_or(is_restarting(item), goes_soon) && !item.holds_slot() {
                slots = slots.saturating_sub(1);
            }
            if is_restarting(item) {
                continue;
            }
            let start = match (&observed.source, check_name(item), predecessor(item)) {
                (_, Err(illegal), _) => Start::Held(Hold::Hopeless(illegal)),
                (_, _, Some(cause)) => Start::Behind(cause),
                (Err(_), ..) => Start::Blocked,
                _ if taken >= slots => Start::Queued,
                _ if taken >= per_round || retried >= RETRIES_PER_ROUND => Start::Soon,
                (Ok(source), ..) => {
                    let blueprint = starts.blueprint.get_or_insert_with(|| {
                        inputs.freshly(|inputs| source.blueprint(inputs, &observed.options))
                    });
                    let told = item.recorded.map_or("", |entry| &entry.reason);
                    let admit = |blueprint: &Blueprint| {
                        inputs
                            .freshly_unless_told(told, |inputs| blueprint.admit(item.spec, inputs))
                    };
                    blueprint
                        .as_ref()
                        .map_err(Hold::clone)
                        .and_then(admit)
                        .map_or_else(Start::Held, |()| Start::Now)
                }
            };
            // One whose inputs are being read keeps its place.
            taken += usize::from(matches!(
                start,
                Start::Now | Start::Soon | Start::Held(Hold::Reading)
            ));
            retried += usize::from(item.was_refused() && start == Start::Now);
            starts.by_job.insert(item.spec.name.clone(), start);
        }
        starts
    }

    pub(crate) fn of(&self, item: &Item<'_>) -> Option<&Start> {
        self.by_job.get(&item.spec.name)
    }

    /// Whether some job's turn has come, and its inputs are being read.
    pub(crate) fn is_reading(&self) -> bool {
        self.by_job
            .values()
            .any(|start| *start == Start::Held(Hold::Reading))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_job.is_empty()
    }
}

/// Whether a Job that is no longer wanted waits for Kubernetes alone. Another's finalizer may stay for ever.
fn goes_soon(job: &JobView) -> bool {
    job.finalizers()
        .iter()
        .all(|name| name == "foregroundDeletion")
}

fn check_name(item: &Item<'_>) -> Result<(), Cause> {
    let name = &item.child_name;
    if name.len() <= LABEL_LIMIT && is_dns_subdomain(name) && is_dns_subdomain(&item.spec.name) {
        return Ok(());
    }
    let rule = "up to 63 lower-case letters, digits, dashes and dots, with a letter or digit at each end of the job's name";
    Err(Cause::new(
        "InvalidName",
        format!("its Job would be called {name:?}, and that must be {rule}"),
    ))
}

fn predecessor(item: &Item<'_>) -> Option<Cause> {
    let pod = || {
        item.pods
            .iter()
            .find(|pod| !pod.is_finished())
            .map(|pod| format!("pod {}", pod.name()))
    };
    let what = item
        .job
        .map(|job| format!("Job {}", job.name()))
        .or_else(pod)?;
    Some(Cause::new(
        "PreviousRunEnding",
        format!("waiting for the earlier {what} to go"),
    ))
}
