//! Decides which pods are granted (assigned) to which sandboxes, and when those pods are marked.
//!
//! A grant is first stored in the [ledger](crate::model::ledger), an annotation of the pool. The
//! sandbox then publishes the pod, by listing it in its annotations and status. Last, the pool marks
//! the pod, by recording the sandbox on it, and removes the grant from the ledger.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use drover_core::meta::MetaExt;
use drover_runtime::spec::json_size;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::{
    holders::{HeldPod, HeldState},
    observe::Observed,
    recycle,
};
use crate::model::{containers, ledger::LedgerEntries, pool_pod::PoolPod};

/// How long a granted pod stays unmarked while sandboxes publish their pods. The writes that mark
/// pods would slow those sandboxes down.
const PUBLISH_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);
/// The ledger's size limit in bytes, which is half of what the API server allows for annotations.
/// Further grants wait until marking makes room.
const LEDGER_LIMIT: usize = 128 * 1024;
/// Upper bounds on the bytes that an entry adds to the ledger, besides its name.
const GRANT_OVERHEAD: usize = 80;
const POD_OVERHEAD: usize = 8;

/// The ledger without the pods that are marked or gone, and with the grants that can be made now.
pub(super) fn next_entries(observed: &Observed, now: Timestamp) -> LedgerEntries {
    let mut entries = observed.ledger.entries.clone();
    entries.alias.clone_from(&observed.alias);
    let held = observed.held.iter().map(|held| &held.pod);
    let unmarked = held.filter(|pod| pod.holder.is_none());
    let unmarked: HashSet<_> = unmarked.map(|pod| pod.name()).collect();
    entries.grants.retain(|_, grant| {
        grant.pods.retain(|pod, _| unmarked.contains(&**pod));
        !grant.pods.is_empty()
    });
    if observed.waiting.is_empty() || observed.policy.blocker.is_some() {
        return entries;
    }

    let mut free: Vec<_> = observed.available().collect();
    free.sort_by_key(|pod| (observed.is_outdated(pod), pod.creation_timestamp()));
    let mut free = VecDeque::from(free);
    let mut size = json_size(&entries);
    for waiter in &observed.waiting {
        let sandbox = &*waiter.sandbox;
        if sandbox.has_expired(now) {
            continue;
        }
        // A pod that the sandbox still lists as released would be taken back at once.
        let is_usable = |pod: &&Arc<PoolPod>| !waiter.allocation.releases(pod.name());
        for _ in 0..waiter.shortfall {
            if size >= LEDGER_LIMIT {
                return entries;
            }
            let position = free.iter().position(is_usable);
            let Some(pod) = position.and_then(|position| free.remove(position)) else {
                break;
            };
            let grant = entries.grants.entry(sandbox.uid_str().into()).or_default();
            if grant.pods.is_empty() {
                size += sandbox.name().len() + GRANT_OVERHEAD;
            }
            size += pod.name().len() + POD_OVERHEAD;
            (grant.name, grant.at) = (sandbox.name().to_owned(), now.as_second());
            let exits = containers::exits(&pod.view);
            grant.pods.insert(pod.name().to_owned(), exits);
            entries.epoch = observed.ledger.entries.epoch.wrapping_add(1);
        }
    }
    entries
}

/// The granted pods that lack the annotation or the owner reference that names their sandbox.
pub(super) fn unmarked(observed: &Observed) -> impl Iterator<Item = &HeldPod> {
    observed.held.iter().filter(|held| {
        let lacks_owner = held.state == HeldState::InUse && !held.pod.is_owned_by(&held.holder);
        (held.pod.holder.is_none() || lacks_owner) && !recycle::must_delete(observed, held)
    })
}

pub(super) struct Marking<'a> {
    /// The pods to mark now.
    pub(super) due: Vec<&'a HeldPod>,
    /// When the next pod is due.
    pub(super) next_at: Option<Timestamp>,
    /// The number of recently granted pods that their sandboxes have yet to publish.
    pub(super) unpublished: usize,
}

/// Decides which pods to mark. The stored ledger must be up to date.
pub(super) fn marking(observed: &Observed, now: Timestamp) -> Marking<'_> {
    let entries = &observed.ledger.entries;
    let publish_deadline = |held: &HeldPod| {
        let granted_at = Timestamp::from_second(entries.grants.get(&held.holder.uid)?.at).ok()?;
        let deadline = granted_at.checked_add(PUBLISH_TIMEOUT).ok()?;
        (deadline > now).then_some(deadline)
    };
    let is_granted = |held: &&HeldPod| held.state == HeldState::Granted;
    let granted = observed.held.iter().filter(is_granted);
    let unpublished = granted.filter_map(publish_deadline).count();
    let delays_all = unpublished > 0 && json_size(entries) < LEDGER_LIMIT / 2;
    let delayed_until = |held: &HeldPod| match held.state {
        HeldState::Granted => publish_deadline(held),
        HeldState::InUse if delays_all => publish_deadline(held),
        _ => None,
    };
    let due = unmarked(observed).filter(|held| delayed_until(held).is_none());
    Marking {
        due: due.collect(),
        next_at: observed.held.iter().filter_map(delayed_until).min(),
        unpublished,
    }
}
