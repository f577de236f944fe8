//! Decides how to replace idle pods after an edit of the template.
//!
//! By default the new pod is created first, and names the old pod in an annotation. The two count
//! as one idle pod, and the old pod is deleted when the new pod is ready. A template that does not
//! work therefore costs no ready pod.

use std::{collections::HashSet, sync::Arc};

use drover_core::{
    meta::MetaExt,
    pod::{self, Criterion},
};
use drover_runtime::{WRITES_PER_RECONCILE, spec::IntOrPercent};

use super::{observe::Observed, size::PodCounts};
use crate::model::pool_pod::PoolPod;

/// The annotation of a new pod with the name of the outdated pod that it replaces.
pub(super) const REPLACES_ANNOTATION: &str = "drover.dev/replaces";
const DEFAULT_SURGE: IntOrPercent = IntOrPercent::Percent(25);

pub(super) const LEAST_USEFUL: &[Criterion] = &[
    Criterion::Unscheduled,
    Criterion::NotRunning,
    Criterion::NotReady,
    Criterion::Cheaper,
    Criterion::MoreRestarts,
    Criterion::Newer,
];

#[derive(Default)]
pub(super) struct Update<'a> {
    /// The outdated pods whose replacements are ready.
    pub(super) replaced: Vec<&'a Arc<PoolPod>>,
    /// The outdated pods to delete before their replacements are created.
    pub(super) to_delete: Vec<&'a Arc<PoolPod>>,
    /// The outdated pods to create a replacement for.
    pub(super) to_replace: Vec<&'a Arc<PoolPod>>,
    /// Whether nothing can be done, since the pool is at `poolMax` and has one ready idle pod.
    pub(super) lacks_room: bool,
}

fn ready_and_outdated(observed: &Observed) -> impl Iterator<Item = &Arc<PoolPod>> {
    observed.available().filter(|pod| observed.is_outdated(pod))
}

/// The new pods whose old pod is still ready and idle.
pub(super) fn replacements(observed: &Observed) -> Vec<&Arc<PoolPod>> {
    let old: HashSet<_> = ready_and_outdated(observed).map(|pod| pod.name()).collect();
    let new = observed
        .idle
        .iter()
        .chain(&observed.finished)
        .filter(|pod| !observed.is_outdated(pod));
    new.filter(|pod| {
        pod.annotation(REPLACES_ANNOTATION)
            .is_some_and(|name| old.contains(name))
    })
    .collect()
}

/// `terminating_idle` is the number of idle pods that are being deleted.
pub(super) fn next_step<'a>(
    observed: &'a Observed,
    replacements: &[&'a Arc<PoolPod>],
    counts: &PodCounts,
    terminating_idle: usize,
) -> Update<'a> {
    let Ok(max_unavailable) = &observed.spec.max_unavailable else {
        return Update::default();
    };
    let (ready, starting): (Vec<_>, Vec<_>) = replacements
        .iter()
        .copied()
        .partition(|pod| observed.is_available(pod));
    let is_named_by = |new: &[&Arc<PoolPod>], old: &PoolPod| {
        new.iter()
            .any(|new| new.annotation(REPLACES_ANNOTATION) == Some(old.name()))
    };
    let (replaced, mut old): (Vec<_>, Vec<_>) =
        ready_and_outdated(observed).partition(|pod| is_named_by(&ready, pod));
    old.retain(|pod| !is_named_by(&starting, pod));
    old.sort_by(|a, b| pod::compare(LEAST_USEFUL, &a.view, &b.view));

    let unready = observed
        .idle
        .iter()
        .filter(|pod| observed.is_outdated(pod) && !observed.is_available(pod));
    let mut update = Update {
        replaced,
        to_delete: unready.collect(),
        ..Update::default()
    };
    let budget = |limit: &IntOrPercent, busy: usize| {
        limit
            .of(counts.size())
            .max(1)
            .saturating_sub(counts.unready + busy)
    };
    let room = counts.room(&observed.pool.spec.capacity_spec);
    if let Some(limit) = max_unavailable {
        update
            .to_delete
            .extend(old.into_iter().take(budget(limit, terminating_idle)));
    } else if room > 0 {
        update.to_replace.extend(
            old.into_iter()
                .take(budget(&DEFAULT_SURGE, starting.len()).min(room)),
        );
    } else if counts.leaving == 0 && counts.unready == 0 {
        // At poolMax, one old pod has to be deleted first. The last ready pod stays until the new
        // template has worked.
        let has_worked = observed
            .non_terminating()
            .any(|pod| !observed.is_outdated(pod) && observed.is_available(pod));
        update.lacks_room = !old.is_empty() && !has_worked && observed.available().count() == 1;
        if !update.lacks_room {
            update.to_delete.extend(old.first());
        }
    }
    update.to_delete.truncate(WRITES_PER_RECONCILE);
    update.to_replace.truncate(WRITES_PER_RECONCILE);
    update
}
