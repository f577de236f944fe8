//! Decides how a pool replaces its idle pods after an edit of the template. An idle pod is one that
//! is not assigned to any sandbox.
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

/// The annotation of a new pod with the name of the outdated or ended pod that it replaces.
pub(super) const REPLACES_ANNOTATION: &str = "drover.dev/replaces";
const DEFAULT_SURGE: IntOrPercent = IntOrPercent::Percent(25);

/// The order in which idle pods are deleted.
pub(super) const DELETION_ORDER: &[Criterion] = &[
    Criterion::Unscheduled,
    Criterion::NotRunning,
    Criterion::NotReady,
    Criterion::Cheaper,
    Criterion::MoreRestarts,
    Criterion::Newer,
];

#[derive(Default)]
pub(super) struct Update<'a> {
    /// The outdated pods to delete because they have replacements.
    pub(super) replaced: Vec<&'a Arc<PoolPod>>,
    /// The outdated pods to delete before their replacements are created.
    pub(super) to_delete: Vec<&'a Arc<PoolPod>>,
    /// The outdated pods to create a replacement for.
    pub(super) to_replace: Vec<&'a Arc<PoolPod>>,
    /// Whether the update is blocked, because the pool is at `poolMax` and has one ready idle pod.
    pub(super) lacks_room: bool,
}

/// The new pods whose old pod is still ready and idle.
pub(super) fn replacements(observed: &Observed) -> Vec<&Arc<PoolPod>> {
    let old = observed.available().filter(|pod| observed.is_outdated(pod));
    let old: HashSet<_> = old.map(|pod| pod.name()).collect();
    let names_old_pod = |pod: &PoolPod| {
        let replaced = pod.annotation(REPLACES_ANNOTATION);
        replaced.is_some_and(|name| old.contains(name))
    };
    let pods = observed.idle.iter().chain(&observed.ended);
    pods.filter(|pod| !observed.is_outdated(pod) && names_old_pod(pod))
        .collect()
}

pub(super) fn next_step<'a>(
    observed: &'a Observed,
    replacements: &[&'a Arc<PoolPod>],
    counts: &PodCounts,
) -> Update<'a> {
    let mut update = Update::default();
    let Ok(max_unavailable) = observed.spec.max_unavailable else {
        return update;
    };
    let is_ready = |pod: &PoolPod| observed.is_available(pod);
    let (ready, starting): (Vec<&Arc<PoolPod>>, Vec<_>) =
        replacements.iter().partition(|pod| is_ready(pod));
    // These are the ready outdated pods that have no replacement yet.
    let mut old = Vec::new();
    // These are the ready outdated pods whose replacement is starting.
    let mut paired = Vec::new();
    for pod in observed.idle.iter().filter(|pod| observed.is_outdated(pod)) {
        let replaces_it =
            |new: &&Arc<PoolPod>| new.annotation(REPLACES_ANNOTATION) == Some(pod.name());
        if !is_ready(pod) {
            update.to_delete.push(pod);
        } else if ready.iter().any(replaces_it) {
            update.replaced.push(pod);
        } else if starting.iter().any(replaces_it) {
            paired.push(pod);
        } else {
            old.push(pod);
        }
    }
    old.sort_by(|a, b| pod::compare(DELETION_ORDER, &a.view, &b.view));

    let budget = |limit: IntOrPercent, in_progress: usize| {
        let limit = limit.of(counts.size()).max(1);
        limit.saturating_sub(counts.unready + in_progress)
    };
    if let Some(limit) = max_unavailable {
        paired.truncate(budget(limit, counts.terminating_idle));
        update.replaced.extend(paired);
        old.truncate(budget(limit, counts.terminating_idle + starting.len()));
        update.to_delete.extend(old);
    } else if counts.room() > 0 {
        old.truncate(budget(DEFAULT_SURGE, starting.len()).min(counts.room()));
        update.to_replace = old;
    } else if counts.extra == 0 && counts.unready == 0 {
        // At poolMax, one old pod has to be deleted first. The last ready pod stays until the new
        // template has worked.
        let mut pods = observed.non_terminating();
        let has_worked = pods.any(|pod| !observed.is_outdated(pod) && is_ready(pod));
        update.lacks_room = !old.is_empty() && !has_worked && observed.available().count() == 1;
        if !update.lacks_room {
            update.to_delete.extend(old.first());
        }
    }
    update.to_delete.truncate(WRITES_PER_RECONCILE);
    update.to_replace.truncate(WRITES_PER_RECONCILE);
    update
}
