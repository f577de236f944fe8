//! Replaces idle pods after an edit of the template.
//!
//! By default the new pod is made first, and names the old one in an annotation. The two count as one idle pod,
//! and the old one is deleted when the new one is ready. So a template that does not work costs no ready pod.

use std::{collections::HashSet, sync::Arc};

use drover_core::{meta::MetaExt, pod};
use drover_runtime::{WRITES_PER_RECONCILE, spec::IntOrPercent};

use super::{decide::LEAST_USEFUL, observe::Observed, size::Census};
use crate::grant::PoolPod;

/// On a new pod: the name of the outdated pod that it is to replace.
pub(super) const REPLACES_ANNOTATION: &str = "drover.dev/replaces";
const DEFAULT_SURGE: IntOrPercent = IntOrPercent::Percent(25);

#[derive(Default)]
pub(super) struct Update<'a> {
    /// The outdated pods whose replacements are ready.
    pub(super) replaced: Vec<&'a Arc<PoolPod>>,
    /// The outdated pods to delete before their replacements are made.
    pub(super) to_delete: Vec<&'a Arc<PoolPod>>,
    /// The outdated pods to make a replacement for.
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

/// `retiring` is the number of idle pods that are being deleted.
pub(super) fn next_step<'a>(
    observed: &'a Observed,
    census: &Census,
    retiring: usize,
) -> Update<'a> {
    let Ok(max_unavailable) = &observed.recipe.max_unavailable else {
        return Update::default();
    };
    let (ready, starting): (Vec<_>, Vec<_>) = replacements(observed)
        .into_iter()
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
    let budget = |share: &IntOrPercent, busy: usize| {
        share
            .of(census.size())
            .max(1)
            .saturating_sub(census.unready + busy)
    };
    let room = census.room(&observed.pool.spec.capacity_spec);
    if let Some(share) = max_unavailable {
        update
            .to_delete
            .extend(old.into_iter().take(budget(share, retiring)));
    } else if room > 0 {
        update.to_replace.extend(
            old.into_iter()
                .take(budget(&DEFAULT_SURGE, starting.len()).min(room)),
        );
    } else if census.leaving == 0 && census.unready == 0 {
        // At poolMax one old pod has to go first, but never the last ready one before the new template has worked.
        let has_worked = observed
            .present()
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
