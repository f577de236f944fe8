//! Chooses the instance IDs of a CNClaimSet's new claims.
//!
//! Each set has a fixed sequence of IDs, and new claims get the first unused ones. So the retry of a create picks the
//! same ID, and a create that is applied late makes no second claim.

use std::{collections::HashSet, sync::Arc};

use drover_api::claimset::CNClaimSet;
use drover_core::meta::MetaExt;
use drover_runtime::{WRITES_PER_RECONCILE, names};

use super::{members::Members, observe::Observed, render::claim_name};

/// The IDs for `count` new claims, or for as many as one reconcile creates.
pub(super) fn unused(observed: &Observed, count: usize) -> Vec<String> {
    let (set, active) = (&*observed.set, &observed.members.active);
    let mut chosen = HashSet::new();
    (observed.first_unused_id..)
        .map(|position| id_at(set, position))
        .filter(|id| !active.contains_key(&*claim_name(set, id)) && chosen.insert(id.clone()))
        .take(count.min(WRITES_PER_RECONCILE))
        .collect()
}

fn id_at(set: &CNClaimSet, position: u64) -> String {
    names::suffix([set.uid_str(), names::salt(set), &position.to_string()])
}

/// The start of a set's sequence, in which every ID is known to be in use. It saves each reconcile from searching the
/// sequence from the beginning.
#[derive(Default)]
pub(super) struct UsedIds {
    salt: String,
    length: u64,
    claim_names: HashSet<Arc<str>>,
}

impl UsedIds {
    /// Returns the position of the first ID that no active claim has.
    pub(super) fn first_unused(&mut self, set: &CNClaimSet, members: &Members) -> u64 {
        if self.salt != names::salt(set) {
            *self = Self {
                salt: names::salt(set).to_owned(),
                ..Self::default()
            };
        }
        let claim_at = |position| {
            let name = claim_name(set, &id_at(set, position));
            members.active.get_key_value(&*name)
        };
        while let Some((name, _)) = claim_at(self.length) {
            self.claim_names.insert(name.clone());
            self.length += 1;
        }
        self.length
    }

    /// Records that the claim with this name is no longer active.
    pub(super) fn release(&mut self, claim_name: &str) {
        if self.claim_names.contains(claim_name) {
            *self = Self::default();
        }
    }
}
