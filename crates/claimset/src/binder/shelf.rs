//! Free pods, kept in the order in which claims prefer them.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::meta::MetaExt;
use jiff::Timestamp;

use crate::{api::keys, demand::Demand, pod::PoolPod};

/// A pod that a claim may take.
#[derive(Clone)]
pub(super) struct Spare {
    pub(super) pod: Arc<PoolPod>,
    /// Whether it is of an older template of its Deployment.
    pub(super) is_outdated: bool,
}

impl Spare {
    pub(super) fn meets(&self, demand: &Demand) -> bool {
        demand.fits(&self.pod) && (demand.accepts_outdated || !self.is_outdated)
    }
}

/// Whether the pod is of an older template, an owner, and the pod's age and name. A pod is listed under no
/// owner, and also under the one that it last served.
type Slot = (bool, Option<String>, Option<Timestamp>, String);

#[derive(Default)]
pub(super) struct Shelf(BTreeMap<Slot, Arc<PoolPod>>);

impl Shelf {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn insert(&mut self, spare: &Spare) {
        self.0
            .extend(slots(&spare.pod, spare.is_outdated).map(|slot| (slot, spare.pod.clone())));
    }

    /// Takes the version of the pod that was inserted.
    pub(super) fn remove(&mut self, pod: &PoolPod) {
        for slot in slots(pod, false).chain(slots(pod, true)) {
            self.0.remove(&slot);
        }
    }

    /// A current pod before an outdated one, then one that last served `owner`, and then the oldest.
    pub(super) fn best(&self, demand: &Demand, owner: Option<&str>) -> Option<&Arc<PoolPod>> {
        [false, true].into_iter().find_map(|is_outdated| {
            let mut owners = owner.into_iter().map(Some).chain([None]);
            owners.find_map(|owner| self.fitting(demand, is_outdated, owner).next())
        })
    }

    /// The current pods that fit, or if there are none, the outdated ones.
    pub(super) fn all_fitting(&self, demand: &Demand) -> Vec<Arc<PoolPod>> {
        let current: Vec<_> = self.fitting(demand, false, None).cloned().collect();
        if current.is_empty() {
            self.fitting(demand, true, None).cloned().collect()
        } else {
            current
        }
    }

    /// The oldest first. With an `owner`, only those that last served it.
    fn fitting(
        &self,
        demand: &Demand,
        is_outdated: bool,
        owner: Option<&str>,
    ) -> impl Iterator<Item = &Arc<PoolPod>> {
        let is_accepted = !is_outdated || demand.accepts_outdated;
        let from = self
            .0
            .range((is_outdated, owner.map(str::to_owned), None, String::new())..);
        from.take_while(move |(slot, _)| {
            is_accepted && slot.0 == is_outdated && slot.1.as_deref() == owner
        })
        .map(|(_, pod)| pod)
        .filter(|pod| demand.fits(pod))
    }
}

fn slots(pod: &PoolPod, is_outdated: bool) -> impl Iterator<Item = Slot> {
    let created = pod
        .view
        .metadata
        .creation_timestamp
        .as_ref()
        .map(|time| time.0);
    let owners = [None]
        .into_iter()
        .chain(pod.label(keys::LAST_OWNER).map(Some));
    owners.map(move |owner| {
        (
            is_outdated,
            owner.map(str::to_owned),
            created,
            pod.name().to_owned(),
        )
    })
}
