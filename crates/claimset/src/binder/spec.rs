//! Validates a CNClaim's spec.

use drover_api::claimset::CNClaim;
use drover_core::{conditions::Cause, meta::MetaExt, names::LABEL_LIMIT};
use drover_runtime::spec::{json_size, within};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::idle_pods::PodClass;
use crate::model::{
    PoolPod,
    claim::{self, SPEC_SIZE_LIMIT},
};

/// The pods that a valid claim accepts.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ValidatedSpec {
    /// The claim's `selector` and `poolName` in one selector.
    pub(super) selector: Selector,
    /// Whether the claim [replaces an outdated one](claim::is_surge).
    pub(super) is_surge: bool,
    /// Whether the claim [has to leave a node](claim::must_move).
    is_moving: bool,
}

impl ValidatedSpec {
    pub(super) fn of(claim: &CNClaim) -> Result<Self, Cause> {
        let (name_length, spec_size) = (claim.name().len(), json_size(&claim.spec));
        within("the length of metadata.name", name_length, LABEL_LIMIT)?;
        within("the size of spec in bytes", spec_size, SPEC_SIZE_LIMIT)?;
        Ok(Self {
            selector: claim::validate("spec", &claim.spec)?,
            is_surge: claim::is_surge(claim),
            is_moving: claim::must_move(claim),
        })
    }

    pub(super) fn selects(&self, pod: &PoolPod) -> bool {
        self.selector.matches(pod.labels())
    }

    pub(super) fn accepts(&self, class: PodClass) -> bool {
        let suits = if self.is_surge {
            !class.is_outdated
        } else {
            class.is_for_any_claim
        };
        suits && !(self.is_moving && class.is_on_drained_node)
    }

    /// A key that only equal specs share. The printed selector would be ambiguous, since a value may
    /// contain a comma.
    pub(super) fn key(&self) -> String {
        format!("{self:?}")
    }
}
