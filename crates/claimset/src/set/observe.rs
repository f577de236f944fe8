//! A set and its claims, read once for a decision.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::spec;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::order;
use crate::{
    CLAIM_SIZE_LIMIT,
    api::{CNClaim, CNClaimSet, CNClaimSpec, ClaimPhase, LONGEST_SET_NAME, keys},
    binder::POD_NOT_READY,
    demand::Demand,
    pod::PoolPod,
};

const MAX_REPLICAS: usize = 10_000;

pub(super) struct Observed {
    pub(super) set: Arc<CNClaimSet>,
    /// The claims that count as replicas, by name.
    pub(super) owned: Vec<Member>,
    /// The claims that are being deleted, or are to be.
    pub(super) lost: Vec<Member>,
    /// The namespace's claims that a set has made and none controls.
    pub(super) orphans: Vec<Arc<CNClaim>>,
    /// How many of `owned` hold a pod.
    pub(super) ready: usize,
    /// How many hold a current one.
    pub(super) updated: usize,
    /// What the spec asks for, or why none of it can be followed.
    pub(super) goal: Result<Goal, Cause>,
    /// The claims that this process binds, if it binds any.
    pub(super) binder: Option<Selector>,
    /// The first of the set's pods that a disruption budget counts, if this process binds claims.
    pub(super) counted_pod: Option<Arc<PoolPod>>,
}

pub(super) struct Member {
    pub(super) claim: Arc<CNClaim>,
    /// Looked up only while claims are to be deleted.
    pub(super) pod: Option<Arc<PoolPod>>,
}

impl Member {
    fn is_current(&self) -> bool {
        self.claim.phase() == ClaimPhase::Bound
    }

    /// Whether it is serving its tenant while it moves to another pod.
    pub(super) fn is_migrating(&self) -> bool {
        self.claim.spec.source_pod.is_some() && self.claim.is_ready()
    }
}

/// What the spec asks for. A fault in one part stops only what that part governs.
pub(super) struct Goal {
    pub(super) replicas: usize,
    /// The spec of new claims.
    pub(super) claim: Result<CNClaimSpec, Cause>,
    /// The ownerless claims to adopt.
    selector: Result<Selector, Cause>,
}

impl Goal {
    /// An empty selector stands for the claims that the set has, and not for everybody's.
    pub(super) fn adopts(&self, orphan: &CNClaim) -> bool {
        self.selector
            .as_ref()
            .is_ok_and(|it| !it.selects_all() && it.matches(orphan.labels()))
    }

    pub(super) fn fault(&self) -> Option<&Cause> {
        self.claim.as_ref().err().or(self.selector.as_ref().err())
    }
}

pub(super) fn is_adoptable(claim: &CNClaim) -> bool {
    claim.controller().is_none() && !claim.is_terminating() && has_id(claim)
}

fn has_id(claim: &CNClaim) -> bool {
    claim
        .label(keys::INSTANCE_ID)
        .is_some_and(|id| !id.is_empty())
}

impl Observed {
    pub(super) fn new(
        set: Arc<CNClaimSet>,
        members: Vec<Member>,
        orphans: Vec<Arc<CNClaim>>,
    ) -> Self {
        let (lost, owned): (_, Vec<_>) =
            members.into_iter().partition(|Member { claim, .. }| {
                claim.phase() == ClaimPhase::Lost || claim.is_terminating() || !has_id(claim)
            });
        let ready = owned
            .iter()
            .filter(|member| member.claim.is_ready())
            .count();
        let updated = owned.iter().filter(|member| member.is_current()).count();
        Self {
            goal: goal(&set),
            set,
            owned,
            lost,
            ready,
            updated,
            orphans,
            binder: None,
            counted_pod: None,
        }
    }

    pub(super) fn claims(&self) -> impl Iterator<Item = &CNClaim> {
        self.owned
            .iter()
            .chain(&self.lost)
            .map(|member| &*member.claim)
    }

    /// One claim more than asked for, while all are ready and some outdated. Once it is bound, one is
    /// too many, and the deletion order picks an outdated one.
    pub(super) fn target(&self, goal: &Goal) -> usize {
        goal.replicas + usize::from(self.ready == goal.replicas && self.may_roll())
    }

    /// A current pod that is no longer ready halts a rollout, or one that crashes soon after its start
    /// would replace all that work.
    fn may_roll(&self) -> bool {
        let is_failing = |member: &Member| {
            member.is_current()
                && member
                    .claim
                    .ready_condition()
                    .is_some_and(|it| it.reason == POD_NOT_READY)
        };
        self.updated < self.ready && !self.owned.iter().any(is_failing)
    }

    pub(super) fn surplus_count(&self) -> usize {
        self.goal
            .as_ref()
            .map_or(0, |goal| self.owned.len().saturating_sub(self.target(goal)))
    }

    /// The claims beyond the target.
    pub(super) fn surplus(&self) -> Vec<&Member> {
        let count = self.surplus_count();
        let mut owned: Vec<_> = self.owned.iter().filter(|_| count > 0).collect();
        if count < owned.len() {
            owned.select_nth_unstable_by(count, |a, b| order::compare(a, b));
            owned.truncate(count);
        }
        owned.sort_by(|a, b| order::compare(a, b));
        owned
    }
}

pub(super) fn claim_labels(set: &CNClaimSet, id: &str) -> BTreeMap<String, String> {
    let mut labels = set.spec.template.metadata.labels.clone();
    labels.extend([
        (keys::SET_NAME.into(), set.name().into()),
        (keys::INSTANCE_ID.into(), id.into()),
    ]);
    labels
}

fn goal(set: &CNClaimSet) -> Result<Goal, Cause> {
    spec::within(
        "the length of metadata.name",
        set.name().len(),
        LONGEST_SET_NAME,
    )?;
    let replicas = spec::count("spec.replicas", set.spec.replicas, MAX_REPLICAS)?;
    Ok(Goal {
        replicas,
        claim: claim_spec(set),
        selector: selector(set),
    })
}

fn claim_spec(set: &CNClaimSet) -> Result<CNClaimSpec, Cause> {
    spec::within(
        "the size of spec.template in bytes",
        spec::json_size(&set.spec.template),
        CLAIM_SIZE_LIMIT,
    )?;
    let mut claim = set
        .spec
        .template
        .spec
        .clone()
        .ok_or_else(|| spec::invalid("spec.template.spec", "is required"))?;
    if !claim.pod_name.is_empty() || claim.source_pod.is_some() {
        return Err(spec::invalid(
            "spec.template.spec",
            "podName and sourcePod cannot be shared by claims",
        ));
    }
    Demand::parse("spec.template.spec", &claim)?;
    claim
        .owner_name
        .get_or_insert_with(|| set.name().to_owned());
    Ok(claim)
}

fn selector(set: &CNClaimSet) -> Result<Selector, Cause> {
    let selector = spec::selector(
        "spec.selector",
        &set.spec.selector.clone().unwrap_or_default(),
    )?;
    if !selector.matches(&claim_labels(set, "id")) {
        return Err(spec::invalid(
            "spec.selector",
            "does not match spec.template.metadata.labels",
        ));
    }
    Ok(selector)
}
