//! Decides which pods are granted to which sandboxes, and when the granted pods are marked.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use drover_core::meta::MetaExt;
use drover_runtime::spec::json_size;
use jiff::{SignedDuration, Timestamp};

use super::{
    backoff,
    holders::{HeldPod, HeldState},
    observe::Observed,
    recycle,
};
use crate::model::{containers, ledger::LedgerEntries, pool_pod::PoolPod};

/// How long a granted pod stays unmarked while sandboxes publish their pods, which marking would
/// slow down.
const PUBLISH_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);
/// Half of what the API server allows for annotations. Further grants wait until marking makes
/// room.
const LEDGER_LIMIT: usize = 128 * 1024;
/// Upper bounds on the bytes that an entry adds to the ledger, besides its name.
const GRANT_OVERHEAD: usize = 80;
const POD_OVERHEAD: usize = 8;

/// The ledger without the pods that are marked or gone, and with the grants that can be made now.
pub(super) fn next_entries(observed: &Observed, now: Timestamp) -> LedgerEntries {
    let mut entries = LedgerEntries {
        alias: observed.alias.clone(),
        ..observed.ledger.entries.clone()
    };
    let unmarked: HashSet<_> = observed
        .held
        .iter()
        .filter(|held| held.pod.holder.is_none())
        .map(|held| held.pod.name())
        .collect();
    entries.grants.retain(|_, grant| {
        grant.pods.retain(|pod, _| unmarked.contains(&**pod));
        !grant.pods.is_empty()
    });
    if observed.waiting.is_empty() {
        return entries;
    }

    let mut free: VecDeque<_> = observed.available().collect();
    free.make_contiguous()
        .sort_by_key(|pod| (observed.is_outdated(pod), backoff::created(pod)));
    let mut size = json_size(&entries);
    for waiter in observed
        .waiting
        .iter()
        .filter(|waiter| !waiter.sandbox.has_expired(now))
    {
        let sandbox = &*waiter.sandbox;
        // A pod that the sandbox still lists as released would be recycled at once.
        let is_usable = |pod: &&Arc<PoolPod>| !waiter.allocation.releases(pod.name());
        for _ in 0..waiter.shortfall {
            if size >= LEDGER_LIMIT {
                return entries;
            }
            let Some(pod) = free
                .iter()
                .position(is_usable)
                .and_then(|position| free.remove(position))
            else {
                break;
            };
            let grant = entries
                .grants
                .entry(sandbox.uid_str().to_owned())
                .or_default();
            if grant.pods.is_empty() {
                size += sandbox.name().len() + GRANT_OVERHEAD;
            }
            size += pod.name().len() + POD_OVERHEAD;
            (grant.name, grant.at) = (sandbox.name().to_owned(), now.as_second());
            grant
                .pods
                .insert(pod.name().to_owned(), containers::exits(&pod.view));
            entries.epoch = observed.ledger.entries.epoch.wrapping_add(1);
        }
    }
    entries
}

/// The held pods that lack the holder annotation, or the owner reference that belongs to it.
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
        granted_at
            .checked_add(PUBLISH_TIMEOUT)
            .ok()
            .filter(|deadline| *deadline > now)
    };
    let granted = observed
        .held
        .iter()
        .filter(|held| held.state == HeldState::Granted);
    let unpublished = granted.filter_map(publish_deadline).count();
    let delays_all = unpublished > 0 && json_size(entries) < LEDGER_LIMIT / 2;
    let delayed_until = |held: &HeldPod| match held.state {
        HeldState::Granted => publish_deadline(held),
        HeldState::InUse if delays_all => publish_deadline(held),
        _ => None,
    };
    Marking {
        due: unmarked(observed)
            .filter(|held| delayed_until(held).is_none())
            .collect(),
        next_at: observed.held.iter().filter_map(delayed_until).min(),
        unpublished,
    }
}
