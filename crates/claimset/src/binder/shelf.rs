//! Free pods, kept in the order in which claims prefer them.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::meta::MetaExt;
use jiff::Timestamp;

use crate::{api::keys, demand::Demand, pod::PoolPod};

/// An owner, and the pod's age and name. A pod stands under no owner, and also under the one that it last served.
type Slot = (Option<String>, Option<Timestamp>, String);

#[derive(Default)]
pub(super) struct Shelf(BTreeMap<Slot, Arc<PoolPod>>);

impl Shelf {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn insert(&mut self, pod: &Arc<PoolPod>) {
        self.0.extend(slots(pod).map(|slot| (slot, pod.clone())));
    }

    /// Takes the version of the pod that was inserted.
    pub(super) fn remove(&mut self, pod: &PoolPod) {
        for slot in slots(pod) {
            self.0.remove(&slot);
        }
    }

    /// One that last served `owner`, and then the oldest.
    pub(super) fn best(&self, demand: &Demand, owner: Option<&str>) -> Option<&Arc<PoolPod>> {
        owner.into_iter().map(Some).chain([None]).find_map(|owner| self.fitting(demand, owner).next())
    }

    /// The oldest first. With an `owner`, only those that last served it.
    pub(super) fn fitting(
        &self,
        demand: &Demand,
        owner: Option<&str>,
    ) -> impl Iterator<Item = &Arc<PoolPod>> {
        let from = self.0.range((owner.map(str::to_owned), None, String::new())..);
        let pods = from.take_while(move |(slot, _)| slot.0.as_deref() == owner).map(|(_, pod)| pod);
        pods.filter(|pod| demand.fits(pod))
    }
}

fn slots(pod: &PoolPod) -> impl Iterator<Item = Slot> {
    let created = pod.view.metadata.creation_timestamp.as_ref().map(|time| time.0);
    let owners = [None].into_iter().chain(pod.label(keys::LAST_OWNER).map(Some));
    owners.map(move |owner| (owner.map(str::to_owned), created, pod.name().to_owned()))
}
