//! Validates a claim's spec.

use drover_api::claimset::CNClaim;
use drover_core::{conditions::Cause, meta::MetaExt, names::LABEL_LIMIT};
use drover_runtime::spec::{json_size, within};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use crate::model::{PoolPod, claim};

/// The pods that a valid claim accepts.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ValidatedSpec {
    /// The claim's `selector` and `poolName` in one selector.
    pub(super) selector: Selector,
    /// Whether the claim accepts a pod of an older template when no current pod is idle.
    pub(super) accepts_outdated: bool,
}

impl ValidatedSpec {
    pub(super) fn of(claim: &CNClaim) -> Result<Self, Cause> {
        within(
            "the length of metadata.name",
            claim.name().len(),
            LABEL_LIMIT,
        )?;
        within(
            "the size of spec in bytes",
            json_size(&claim.spec),
            claim::SPEC_SIZE_LIMIT,
        )?;
        Ok(Self {
            selector: claim::validate("spec", &claim.spec)?,
            accepts_outdated: claim.accepts_outdated_pod(),
        })
    }

    pub(super) fn selects(&self, pod: &PoolPod) -> bool {
        self.selector.matches(pod.labels())
    }

    /// A key that only equal specs share. The printed selector is not one, since a value may contain a comma.
    pub(super) fn key(&self) -> String {
        format!("{self:?}")
    }
}
