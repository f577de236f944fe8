//! What a claim's spec asks of a pod, and whether it can be followed.

use std::fmt;

use drover_core::names::{LABEL_LIMIT, is_label_key, is_label_value};
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::spec;
use kube::{
    ResourceExt,
    core::{Expression, Selector, SelectorExt},
};

use crate::{
    CLAIM_SIZE_LIMIT,
    api::{CNClaim, CNClaimSpec, keys},
    pod::PoolPod,
};

const NO_LABEL_VALUE: &str = "must be a label value: up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

/// Which pods will do for a claim.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Demand {
    /// The claim's `selector` and `poolName` in one.
    selector: Selector,
    /// Whether a pod of an older template will do, if no current one is free.
    pub(crate) accepts_outdated: bool,
}

impl Demand {
    pub(crate) fn of(claim: &CNClaim) -> Result<Self, Cause> {
        spec::within(
            "the length of metadata.name",
            claim.name().len(),
            LABEL_LIMIT,
        )?;
        spec::within(
            "the size of spec in bytes",
            spec::json_size(&claim.spec),
            CLAIM_SIZE_LIMIT,
        )?;
        Ok(Self {
            accepts_outdated: claim.accepts_outdated_pod(),
            ..Self::parse("spec", &claim.spec)?
        })
    }

    /// Checks the claim spec at `field`, and with it all that a binding would put in labels.
    pub(crate) fn parse(field: &str, claim: &CNClaimSpec) -> Result<Self, Cause> {
        let invalid =
            |part: &str, fault: &str| Err(spec::invalid(&format!("{field}.{part}"), fault));
        let owner = claim.owner_name.as_deref().unwrap_or_default();
        for (part, value) in [("ownerName", owner), ("poolName", &claim.pool_name)] {
            if !is_label_value(value) {
                return invalid(part, NO_LABEL_VALUE);
            }
        }
        for (key, value) in &claim.additional_pod_labels {
            let fault = match () {
                () if !is_label_key(key) => "is not a label key",
                () if !is_label_value(value) => NO_LABEL_VALUE,
                () if key == keys::OUTDATED => {
                    "would have every pod replaced as soon as it is bound"
                }
                () => continue,
            };
            return invalid(&format!("additionalPodLabels[{key}]"), fault);
        }
        let mut selector = spec::selector(&format!("{field}.selector"), &claim.selector)?;
        if !claim.pool_name.is_empty() {
            selector.extend([Expression::Equal(
                keys::POOL_NAME.into(),
                claim.pool_name.clone(),
            )]);
        }
        Ok(Self {
            selector,
            accepts_outdated: false,
        })
    }

    pub(crate) fn fits(&self, pod: &PoolPod) -> bool {
        self.selector.matches(pod.labels())
    }

    /// Equal for equal demands only. The printed form is not, since a value may hold a comma.
    pub(crate) fn id(&self) -> String {
        format!("{self:?}")
    }
}

impl fmt::Display for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.selector.selects_all() {
            f.write_str("the empty selector")
        } else {
            self.selector.fmt(f)
        }
    }
}
