//! The waiting claims and the free pods of one namespace, paired oldest claim first.
//!
//! Claims with the same demand share a queue, of which only the head is ever looked at. So the cost of
//! a change grows with the number of different demands and of free pods that do not fit, but not with that
//! of claims.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use drover_core::meta::MetaExt;
use jiff::Timestamp;

use super::shelf::{Shelf, Spare};
use crate::{demand::Demand, pod::PoolPod};

/// A claim that has no pod and names none.
#[derive(Clone, Debug)]
pub(super) struct Waiter {
    pub(super) uid: String,
    pub(super) created: Option<Timestamp>,
    /// Orders the claims of one second. The first that the line is told of counts.
    pub(super) version: u64,
    pub(super) demand: Demand,
    pub(super) owner: Option<String>,
}

/// The lesser is served first. The last part is the claim's name.
type Place = (Option<Timestamp>, u64, String);

struct Member {
    waiter: Waiter,
    /// The pod that is kept for it. Without one, it is in its queue.
    offer: Option<String>,
}

struct FreePod {
    spare: Spare,
    offered_to: Option<String>,
}

/// After [`pair`](Self::pair), no claim without an offer fits a pod that is not on offer. So the next
/// has only to look at the queues and the pods that are new.
#[derive(Default)]
pub(super) struct Line {
    members: HashMap<String, Member>,
    /// By [`Demand::id`]. None is empty.
    queues: HashMap<String, BTreeSet<Place>>,
    pods: HashMap<String, FreePod>,
    /// The pods that are not on offer.
    spare: Shelf,
    new_queues: BTreeSet<String>,
    new_pods: Shelf,
}

impl Line {
    pub(super) fn is_empty(&self) -> bool {
        self.members.is_empty() && self.pods.is_empty()
    }

    /// Takes note that the claim called `name` waits, or does not.
    pub(super) fn set_claim(&mut self, name: &str, mut waiter: Option<Waiter>) {
        if let (Some(Member { waiter: known, .. }), Some(new)) =
            (self.members.get_mut(name), &mut waiter)
            && known.uid == new.uid
        {
            new.version = known.version;
            if known.demand == new.demand {
                return known.owner.clone_from(&new.owner);
            }
        }
        match self.members.remove(name) {
            Some(Member {
                offer: Some(pod), ..
            }) => self.make_spare(&pod),
            Some(Member { waiter, .. }) => self.dequeue(&waiter.demand.id(), &place(name, &waiter)),
            None => {}
        }
        waiter
            .into_iter()
            .for_each(|waiter| self.enqueue(name, waiter));
    }

    /// Takes note that the pod called `name` is free, or is not.
    pub(super) fn set_pod(&mut self, name: &str, spare: Option<Spare>) {
        let mut offered_to = self.pods.remove(name).and_then(|known| {
            self.spare.remove(&known.spare.pod);
            self.new_pods.remove(&known.spare.pod);
            known.offered_to
        });
        let still_fits = |claim: &str| {
            self.members
                .get(claim)
                .zip(spare.as_ref())
                .is_some_and(|(it, spare)| spare.meets(&it.waiter.demand))
        };
        if let Some(claim) = offered_to.take_if(|claim| !still_fits(claim))
            && let Some(member) = self.members.remove(&claim)
        {
            self.enqueue(&claim, member.waiter);
        }
        let Some(spare) = spare else { return };
        let is_spare = offered_to.is_none();
        self.pods
            .insert(name.to_owned(), FreePod { spare, offered_to });
        if is_spare {
            self.make_spare(name);
        }
    }

    /// Makes all offers that can be made, and returns the names of the claims that got one.
    pub(super) fn pair(&mut self) -> Vec<String> {
        let (new_queues, mut new_pods) = (
            std::mem::take(&mut self.new_queues),
            std::mem::take(&mut self.new_pods),
        );
        let concerned: Vec<_> = if new_pods.is_empty() {
            new_queues.iter().collect()
        } else {
            self.queues.keys().collect()
        };
        // The queues, by the place of their heads.
        let mut turns: BTreeMap<_, _> = concerned
            .into_iter()
            .filter_map(|id| Some((self.queues.get(id)?.first()?.clone(), id.clone())))
            .collect();

        let mut served = Vec::new();
        while let Some((head, id)) = turns.pop_first() {
            let Some(Member { waiter, offer }) = self.members.get_mut(&head.2) else {
                continue;
            };
            let untried = if new_queues.contains(&id) {
                &self.spare
            } else {
                &new_pods
            };
            let Some(pod) = untried
                .best(&waiter.demand, waiter.owner.as_deref())
                .cloned()
            else {
                continue;
            };
            self.spare.remove(&pod);
            new_pods.remove(&pod);
            self.pods
                .entry(pod.name().to_owned())
                .and_modify(|free| free.offered_to = Some(head.2.clone()));
            *offer = Some(pod.name().to_owned());
            self.dequeue(&id, &head);
            served.push(head.2);
            if let Some(next) = self.queues.get(&id).and_then(BTreeSet::first) {
                turns.insert(next.clone(), id);
            }
        }
        served
    }

    /// The pod that is kept for the claim called `name`.
    pub(super) fn offer(&self, name: &str) -> Option<Arc<PoolPod>> {
        Some(
            self.pods
                .get(self.members.get(name)?.offer.as_ref()?)?
                .spare
                .pod
                .clone(),
        )
    }

    /// The pods that fit `demand` and that no claim in the line has a use for.
    pub(super) fn spare(&self, demand: &Demand) -> Vec<Arc<PoolPod>> {
        self.spare.all_fitting(demand)
    }

    /// The names of the claims without an offer that select `pod`.
    pub(super) fn waiting_for(&self, pod: &PoolPod) -> impl Iterator<Item = &str> {
        let selects_it = move |queue: &&BTreeSet<Place>| {
            let head = queue.first().and_then(|(.., name)| self.members.get(name));
            head.is_some_and(|head| head.waiter.demand.fits(pod))
        };
        self.queues
            .values()
            .filter(selects_it)
            .flatten()
            .map(|(.., name)| &**name)
    }

    fn make_spare(&mut self, name: &str) {
        let Some(free) = self.pods.get_mut(name) else {
            return;
        };
        free.offered_to = None;
        self.spare.insert(&free.spare);
        self.new_pods.insert(&free.spare);
    }

    fn enqueue(&mut self, name: &str, waiter: Waiter) {
        let queue = self
            .queues
            .entry(waiter.demand.id())
            .or_insert_with_key(|id| {
                self.new_queues.insert(id.clone());
                BTreeSet::new()
            });
        queue.insert(place(name, &waiter));
        self.members.insert(
            name.to_owned(),
            Member {
                waiter,
                offer: None,
            },
        );
    }

    fn dequeue(&mut self, id: &str, place: &Place) {
        if self
            .queues
            .get_mut(id)
            .is_some_and(|queue| queue.remove(place) && queue.is_empty())
        {
            self.queues.remove(id);
        }
    }
}

fn place(name: &str, waiter: &Waiter) -> Place {
    (waiter.created, waiter.version, name.to_owned())
}
