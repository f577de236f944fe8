//! Decides which idle pods to create and which to delete.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use drover_core::{meta::MetaExt, pod};
use drover_runtime::{Failure, FailureReason, WRITES_PER_RECONCILE, names};
use jiff::{SignedDuration, Timestamp};

use super::{
    backoff,
    observe::Observed,
    size::PodCounts,
    update::{self, LEAST_USEFUL, REPLACES_ANNOTATION, Update},
};
use crate::model::{pool_pod::PoolPod, template_record::TemplateRecord};

/// How long after its grace period a terminating pod counts against the pool's limits. On a lost
/// node, the pod would stay for ever.
const TERMINATION_TIMEOUT: SignedDuration = SignedDuration::from_secs(30);

/// The size of the pool, and the progress of its update.
pub(super) struct Inventory<'a> {
    pub(super) counts: PodCounts,
    pub(super) update: Update<'a>,
    /// The new pods whose old pod is still ready and idle.
    replacements: Vec<&'a Arc<PoolPod>>,
    /// The number of terminating pods that have no holder.
    terminating_idle: usize,
    /// When the next terminating pod stops counting, or the next pod that has ended may be
    /// replaced.
    pub(super) changes_at: Option<Timestamp>,
}

impl<'a> Inventory<'a> {
    pub(super) fn new(observed: &'a Observed, now: Timestamp) -> Self {
        let counted_until = |pod: &'a Arc<PoolPod>| {
            let end = pod
                .view
                .metadata
                .deletion_timestamp
                .as_ref()?
                .0
                .checked_add(TERMINATION_TIMEOUT)
                .ok()?;
            (end > now).then_some((pod, end))
        };
        let terminating: Vec<_> = observed
            .terminating
            .iter()
            .filter_map(counted_until)
            .collect();
        let terminating_idle = terminating
            .iter()
            .filter(|(pod, _)| pod.holder.is_none())
            .count();
        let replacements = update::replacements(observed);
        // A pod that has ended counts as idle until it is replaced, so that the replacement can
        // back off.
        let idle = observed.idle.len() + observed.finished.len() - replacements.len();
        let ready = observed.available().count()
            - replacements
                .iter()
                .filter(|pod| observed.is_available(pod))
                .count();
        let counts = PodCounts {
            held: observed.held.len(),
            idle,
            unready: idle - ready,
            leaving: terminating.len() + observed.evicted.len() + replacements.len(),
            shortfall: observed.shortfall(),
        };
        let backing_off = observed
            .finished
            .iter()
            .filter(|pod| !is_due(observed, pod, now));
        let backoff_ends = backing_off.map(|pod| backoff::replacement_time(pod));
        Self {
            update: update::next_step(observed, &replacements, &counts, terminating_idle),
            changes_at: terminating
                .iter()
                .map(|(_, end)| *end)
                .chain(backoff_ends)
                .min(),
            counts,
            replacements,
            terminating_idle,
        }
    }
}

/// Whether a pod that has ended may be replaced now.
fn is_due(observed: &Observed, ended: &PoolPod, now: Timestamp) -> bool {
    observed.is_outdated(ended) || backoff::replacement_time(ended) <= now
}

#[derive(Default)]
pub(super) struct Scaling<'a> {
    /// The pods to delete, each with the reason in words.
    pub(super) deletions: Vec<(&'a PoolPod, &'static str)>,
    pub(super) template_action: Option<TemplateAction<'a>>,
}

/// What to do with the pool's template.
pub(super) enum TemplateAction<'a> {
    CreatePods(NewPods<'a>),
    /// Raise the ledger's epoch, because a name of the current epoch is in use.
    RaiseEpoch,
    /// Store this record, if a dry run of the template succeeds.
    DryRun(TemplateRecord),
}

pub(super) struct NewPods<'a> {
    /// The name of each new pod, and the outdated pod that it replaces.
    pub(super) pods: Vec<(String, Option<&'a Arc<PoolPod>>)>,
    /// The outdated pods to delete before their replacements exist.
    pub(super) outdated: Vec<&'a Arc<PoolPod>>,
    /// A free name, for the dry run that precedes each such deletion.
    pub(super) dry_run_name: String,
    /// How many pods in a row have ended before these.
    pub(super) failed_predecessors: Option<u32>,
}

/// `unpublished` is the number of granted pods that their sandboxes have yet to publish.
pub(super) fn decide<'a>(
    observed: &'a Observed,
    inventory: &Inventory<'a>,
    unpublished: usize,
    failures: &[Failure],
    now: Timestamp,
) -> Scaling<'a> {
    let only_delete = |pods: Vec<&'a Arc<PoolPod>>, why| Scaling {
        deletions: pods.into_iter().map(|pod| (&**pod, why)).collect(),
        template_action: None,
    };
    if let Some(surplus) = surplus_pods(observed, inventory) {
        return only_delete(surplus, "the pool has too many pods");
    }
    if observed.spec.template.is_err() {
        return Scaling::default();
    }
    let unusable = released_by_all(observed, &inventory.counts);
    if !unusable.is_empty() {
        return only_delete(unusable, "every waiting sandbox has already released it");
    }

    let Update {
        replaced,
        to_delete: outdated,
        to_replace,
        ..
    } = &inventory.update;
    let ended: Vec<_> = observed
        .finished
        .iter()
        .filter(|pod| is_due(observed, pod, now))
        .collect();
    let growth = growth(observed, inventory, &ended, unpublished);
    let to_replace = if growth == 0 && ended.is_empty() {
        &to_replace[..]
    } else {
        &[]
    };
    let mut scaling = only_delete(replaced.clone(), "its replacement is ready");
    if growth == 0 && ended.is_empty() && outdated.is_empty() && to_replace.is_empty() {
        scaling.template_action = record_after_dry_run(observed).map(TemplateAction::DryRun);
        return scaling;
    }

    let deleted = ended.iter().chain(outdated).chain(replaced).copied();
    let leaving = observed
        .terminating
        .iter()
        .chain(&observed.evicted)
        .chain(deleted);
    let is_taken = |name: &String| {
        failures
            .iter()
            .any(|it| it.reason == FailureReason::NameTaken && it.name == *name)
    };
    let names = free_names(observed, leaving, (growth + to_replace.len()).max(1));
    let Some(names) = names.filter(|names| !names.iter().any(is_taken)) else {
        scaling.template_action = Some(TemplateAction::RaiseEpoch);
        return scaling;
    };
    let current = ended.iter().filter(|pod| !observed.is_outdated(pod));
    let stored_failures = Some(observed.ledger.entries.failures).filter(|count| *count > 0);
    let replaces = std::iter::repeat_n(None, growth).chain(to_replace.iter().copied().map(Some));
    scaling
        .deletions
        .extend(ended.iter().map(|pod| (&***pod, "it has ended")));
    scaling.template_action = Some(TemplateAction::CreatePods(NewPods {
        dry_run_name: names[0].clone(),
        pods: names.into_iter().zip(replaces).collect(),
        outdated: outdated.clone(),
        failed_predecessors: current
            .map(|pod| backoff::failure_count(pod, now) + 1)
            .max()
            .max(stored_failures),
    }));
    scaling
}

/// The surplus pods that may be deleted now, or `None` if the pool has no surplus.
fn surplus_pods<'a>(
    observed: &'a Observed,
    inventory: &Inventory<'_>,
) -> Option<Vec<&'a Arc<PoolPod>>> {
    let surplus = inventory.counts.surplus(&observed.pool.spec.capacity_spec);
    if surplus == 0 {
        return None;
    }
    let allowed = observed
        .spec
        .scale_limit()
        .of(inventory.counts.size())
        .max(1)
        .saturating_sub(inventory.terminating_idle);
    let mut idle: Vec<_> = observed.idle.iter().chain(&observed.finished).collect();
    idle.sort_by(|a, b| {
        let rank = |pod| (observed.is_available(pod), !observed.is_outdated(pod));
        rank(a)
            .cmp(&rank(b))
            .then_with(|| pod::compare(LEAST_USEFUL, &a.view, &b.view))
    });
    idle.truncate(surplus.min(allowed));
    Some(idle)
}

/// A sandbox is never granted a pod that it lists as released. A pod that every waiting sandbox
/// lists so would count against the shortfall without ever reducing it.
fn released_by_all<'a>(observed: &'a Observed, counts: &PodCounts) -> Vec<&'a Arc<PoolPod>> {
    observed
        .available()
        .filter(|pod| {
            observed
                .waiting
                .iter()
                .all(|waiter| waiter.allocation.releases(pod.name()))
        })
        .take(counts.shortfall.saturating_sub(counts.unready))
        .collect()
}

/// How many pods to create, given that the `ended` pods and the update's outdated pods are being
/// deleted.
fn growth(
    observed: &Observed,
    inventory: &Inventory<'_>,
    ended: &[&Arc<PoolPod>],
    unpublished: usize,
) -> usize {
    let (capacity, outdated) = (
        &observed.pool.spec.capacity_spec,
        &inventory.update.to_delete,
    );
    let mut counts = inventory.counts;
    let target = counts.target(capacity);
    // A replacement that has ended was not counted as idle, and is created again once it is gone.
    let is_replacement = |pod: &PoolPod| {
        inventory
            .replacements
            .iter()
            .any(|other| other.uid_str() == pod.uid_str())
    };
    let counted = ended.iter().filter(|pod| !is_replacement(pod)).count();
    counts.idle -= counted + outdated.len();
    counts.unready -= counted
        + outdated
            .iter()
            .filter(|pod| !observed.is_available(pod))
            .count();
    counts.leaving += outdated.len() + ended.iter().filter(|pod| !pod.view.is_finished()).count();
    // A refill that only the unpublished grants call for waits for them, because it would slow them
    // down.
    let may_wait = unpublished > 0
        && counts.shortfall == 0
        && ended.is_empty()
        && outdated.is_empty()
        && counts.idle + unpublished >= capacity.buffer_min.try_into().unwrap_or(0);
    if may_wait {
        return 0;
    }
    counts
        .growth(target, capacity, observed.spec.scale_limit())
        .min(WRITES_PER_RECONCILE)
}

/// A template from which no pod is created for now gets a dry run, so that an error shows before a
/// sandbox waits for such a pod.
fn record_after_dry_run(observed: &Observed) -> Option<TemplateRecord> {
    if observed
        .non_terminating()
        .any(|pod| observed.has_current_template(pod))
    {
        return None;
    }
    let (record, checked) = (
        TemplateRecord::stored(&*observed.pool)?,
        observed.spec.template_hash(),
    );
    (record.checked != checked && record.exempt_pod_template_hash != checked)
        .then_some(TemplateRecord { checked, ..record })
}

/// The count of failures for the ledger. A pod that has ended but still runs may have to be gone
/// before there is room for its replacement, so the ledger keeps the count until the pool has all
/// its pods again.
pub(super) fn failures_to_store(observed: &Observed, counts: &PodCounts, now: Timestamp) -> u32 {
    let due = observed.finished.iter().filter(|pod| {
        let is_replaced_later =
            !pod.view.is_finished() || pod.annotation(REPLACES_ANNOTATION).is_some();
        is_replaced_later && !observed.is_outdated(pod) && is_due(observed, pod, now)
    });
    let lacks_pods = counts.size() < counts.target(&observed.pool.spec.capacity_spec)
        || (!observed.idle.is_empty() && observed.idle.iter().all(|pod| observed.is_outdated(pod)));
    let stored = if lacks_pods {
        observed.ledger.entries.failures
    } else {
        0
    };
    due.map(|pod| backoff::failure_count(pod, now) + 1)
        .fold(stored, u32::max)
}

/// The first `count` unused names of this epoch, or `None` if a pod that is being deleted has one
/// of them. Such a name cannot be skipped: it is soon free again, so the retry of a create would
/// choose another name.
fn free_names<'a>(
    observed: &'a Observed,
    leaving: impl Iterator<Item = &'a Arc<PoolPod>>,
    count: usize,
) -> Option<Vec<String>> {
    let stays: HashMap<_, _> = observed
        .non_terminating()
        .map(|pod| (pod.name(), true))
        .chain(leaving.map(|pod| (pod.name(), false)))
        .collect();
    let (pool, epoch) = (&*observed.pool, observed.ledger.entries.epoch.to_string());
    let mut seen = HashSet::new();
    (0_u64..)
        .map(|serial| {
            names::join(
                pool.name(),
                &names::suffix([pool.uid_str(), &epoch, &serial.to_string()]),
            )
        })
        .filter(|name| stays.get(&**name) != Some(&true) && seen.insert(name.clone()))
        .take(count)
        .map(|name| (!stays.contains_key(&*name)).then_some(name))
        .collect()
}
