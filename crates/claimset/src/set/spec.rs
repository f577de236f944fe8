//! Validates a CNClaimSet's spec.

use drover_api::claimset::{CNClaim, CNClaimSet, CNClaimSpec, LONGEST_SET_NAME};
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::spec::{self, IntOrPercent, invalid, json_size, within};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::render::claim_labels;
use crate::model::claim::{self, SPEC_SIZE_LIMIT};

const MAX_REPLICAS: usize = 10_000;

/// A spec whose name, `replicas` and `maxSurge` are valid. An error in another field stops only what that field governs.
pub(super) struct ValidatedSpec<'a> {
    pub(super) replicas: usize,
    /// How many claims a rollout adds. It is at least 1.
    pub(super) max_surge: usize,
    pub(super) template: Result<Template<'a>, Cause>,
    /// The selector for the claims without a controller that the set adopts.
    selector: Result<Selector, Cause>,
}

/// The spec of new claims.
pub(super) struct Template<'a> {
    pub(super) spec: &'a CNClaimSpec,
    /// Selects the pods that the claims accept.
    pub(super) selector: Selector,
}

impl<'a> ValidatedSpec<'a> {
    pub(super) fn of(set: &'a CNClaimSet) -> Result<Self, Cause> {
        let name_length = set.name().len();
        within("the length of metadata.name", name_length, LONGEST_SET_NAME)?;
        let replicas = spec::count("spec.replicas", set.spec.replicas, MAX_REPLICAS)?;
        let max_surge = set.spec.update_strategy.max_surge.as_ref();
        let max_surge = max_surge.map(|it| IntOrPercent::parse("spec.updateStrategy.maxSurge", it));
        Ok(Self {
            replicas,
            max_surge: max_surge
                .transpose()?
                .map_or(1, |it| it.of(replicas).max(1)),
            template: template(set),
            selector: selector(set),
        })
    }

    /// An empty selector adopts nothing, because it would match the orphans of every other set.
    pub(super) fn adopts(&self, orphan: &CNClaim) -> bool {
        let selector = self.selector.as_ref();
        selector.is_ok_and(|selector| !selector.selects_all() && selector.matches(orphan.labels()))
    }

    /// The error in the template, or else in the selector.
    pub(super) fn error(&self) -> Option<&Cause> {
        self.template.as_ref().and(self.selector.as_ref()).err()
    }
}

fn template(set: &CNClaimSet) -> Result<Template<'_>, Cause> {
    const FIELD: &str = "spec.template.spec";
    let size = json_size(&set.spec.template);
    within("the size of spec.template in bytes", size, SPEC_SIZE_LIMIT)?;
    let Some(spec) = &set.spec.template.spec else {
        return Err(invalid(FIELD, "is required"));
    };
    if !spec.pod_name.is_empty() || spec.source_pod.is_some() {
        let error = "podName and sourcePod cannot be shared by claims";
        return Err(invalid(FIELD, error));
    }
    let selector = claim::validate(FIELD, spec)?;
    Ok(Template { spec, selector })
}

fn selector(set: &CNClaimSet) -> Result<Selector, Cause> {
    const FIELD: &str = "spec.selector";
    let selector = spec::selector(FIELD, &set.spec.selector.clone().unwrap_or_default())?;
    if !selector.matches(&claim_labels(set, "id")) {
        let error = "does not match spec.template.metadata.labels";
        return Err(invalid(FIELD, error));
    }
    Ok(selector)
}
