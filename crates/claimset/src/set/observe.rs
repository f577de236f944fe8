//! A set and its claims, read once for a decision.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::{
    names::{LABEL_LIMIT, SUFFIX_LENGTH},
    spec,
};
use kube::core::SelectorExt;

use crate::{
    CLAIM_SIZE_LIMIT,
    api::{CNClaim, CNClaimSet, CNClaimSpec, ClaimPhase, keys},
};

/// A claim's name goes into a label on its pod.
const LONGEST_NAME: usize = LABEL_LIMIT - SUFFIX_LENGTH - 1;
const MAX_REPLICAS: usize = 10_000;

pub(super) struct Observed {
    pub(super) set: Arc<CNClaimSet>,
    /// The claims that count as replicas, by name.
    pub(super) owned: Vec<Member>,
    /// The claims that are being deleted, or are to be.
    pub(super) lost: Vec<Member>,
    /// What the spec asks for, or why it cannot be followed.
    pub(super) goal: Result<Goal, Cause>,
}

pub(super) struct Member {
    pub(super) claim: Arc<CNClaim>,
    pub(super) pod: Option<Arc<PodView>>,
}

/// A valid spec.
pub(super) struct Goal {
    pub(super) replicas: usize,
    pub(super) claim: CNClaimSpec,
}

impl Observed {
    pub(super) fn new(set: Arc<CNClaimSet>, members: Vec<Member>) -> Self {
        let (lost, owned) = members.into_iter().partition(|Member { claim, .. }| {
            claim.phase() == ClaimPhase::Lost
                || claim.is_terminating()
                || claim.label(keys::INSTANCE_ID).is_none_or(str::is_empty)
        });
        Self { goal: goal(&set), set, owned, lost }
    }

    pub(super) fn claims(&self) -> impl Iterator<Item = &CNClaim> {
        self.owned.iter().chain(&self.lost).map(|member| &*member.claim)
    }

    /// The claims that hold a pod.
    pub(super) fn ready(&self) -> usize {
        self.owned.iter().filter(|member| member.claim.is_ready()).count()
    }

    /// The claims that hold a current pod.
    pub(super) fn updated(&self) -> usize {
        self.owned.iter().filter(|member| member.claim.phase() == ClaimPhase::Bound).count()
    }
}

pub(super) fn claim_labels(set: &CNClaimSet, id: &str) -> BTreeMap<String, String> {
    let mut labels = set.spec.template.metadata.labels.clone();
    labels.extend([(keys::SET_NAME.into(), set.name().into()), (keys::INSTANCE_ID.into(), id.into())]);
    labels
}

fn goal(set: &CNClaimSet) -> Result<Goal, Cause> {
    spec::within("the length of metadata.name", set.name().len(), LONGEST_NAME)?;
    spec::within(
        "the size of spec.template in bytes",
        spec::json_size(&set.spec.template),
        CLAIM_SIZE_LIMIT,
    )?;
    let mut claim =
        set.spec.template.spec.clone().ok_or_else(|| spec::invalid("spec.template.spec", "is required"))?;
    if !claim.pod_name.is_empty() || claim.source_pod.is_some() {
        return Err(spec::invalid("spec.template.spec", "podName and sourcePod cannot be shared by claims"));
    }
    spec::selector("spec.template.spec.selector", &claim.selector)?;
    if !spec::selector("spec.selector", &set.spec.selector.clone().unwrap_or_default())?
        .matches(&claim_labels(set, "id"))
    {
        return Err(spec::invalid("spec.selector", "does not match spec.template.metadata.labels"));
    }
    claim.owner_name.get_or_insert_with(|| set.name().to_owned());
    Ok(Goal { replicas: spec::count("spec.replicas", set.spec.replicas, MAX_REPLICAS)?, claim })
}
