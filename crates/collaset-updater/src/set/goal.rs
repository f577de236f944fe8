//! A set's spec, checked. An invalid field stops only what it governs.

use std::collections::HashSet;

use drover_core::conditions::Cause;
use drover_core::names::is_dns_subdomain;
use drover_runtime::spec::{self, IntOrPercent};
use kube::core::Selector;

use super::render;
use crate::{
    Options,
    api::{CollaSet, NamingPolicy, ScaleStrategy, UpgradePolicy, keys},
    revision::{Content, content},
};

/// All ids are in one ResourceContext, which the API server must be able to store.
const MAX_REPLICAS: usize = 10_000;

#[derive(Clone)]
pub(super) struct Goal {
    pub(super) replicas: usize,
    pub(super) selector: Selector,
    pub(super) partition: usize,
    pub(super) max_unavailable: usize,
    /// What is wrong with the spec. The set is `Stalled`, and does what these leave possible.
    pub(super) faults: Vec<Cause>,
    pub(super) may_update: bool,
    pub(super) may_scale_in: bool,
    /// Whether `podToDelete`, `podToExclude` and `podToInclude` can be followed.
    pub(super) has_valid_lists: bool,
}

impl Goal {
    /// With what the updated revision is to hold, if the templates can be read. `present` is the number of
    /// ids that the set has, which stands in for invalid `replicas`. The error is a fault with which no pod
    /// can be made at all.
    pub(super) fn of(
        set: &CollaSet,
        options: &Options,
        present: usize,
    ) -> Result<(Self, Option<Content>), Cause> {
        let (update, scale) = (&set.spec.update_strategy, &set.spec.scale_strategy);
        let selector = selector(set)?;
        if !scale.context.is_empty() && !is_dns_subdomain(&scale.context) {
            return Err(spec::invalid(
                "spec.scaleStrategy.context",
                "must be an object's name",
            ));
        }
        if set.spec.naming_strategy.pod_naming_suffix_policy == NamingPolicy::Unknown {
            let field = "spec.namingStrategy.podNamingSuffixPolicy";
            return Err(spec::invalid(field, "must be Random or PersistentSequence"));
        }

        let mut faults = Faults::default();
        let replicas = match spec::count("spec.replicas", set.replicas(), MAX_REPLICAS) {
            Err(fault) if present == 0 => return Err(fault),
            replicas => faults.note(replicas),
        };
        let content = faults.note(templates(set, &selector));
        let partition = faults.note(spec::count(
            "spec.updateStrategy.rollingUpdate.byPartition.partition",
            update.rolling_update.by_partition.partition,
            usize::MAX,
        ));
        let max_unavailable =
            faults.note(max_unavailable(set, options, replicas.unwrap_or(present)));
        let update_strategy = faults.note(check_update_strategy(set));
        let scale_delay = faults.note(check_delay(
            "spec.scaleStrategy",
            scale.operation_delay_seconds,
        ));
        let has_valid_lists = faults
            .note(check_lists(scale, set.has_sequence_names()))
            .is_some();
        // An invalid policy counts as the one that keeps the data, so nothing has to stop.
        faults.note(check_claim_policies(set));

        let goal = Self {
            replicas: replicas.unwrap_or(present),
            selector,
            partition: partition.unwrap_or(MAX_REPLICAS),
            max_unavailable: max_unavailable.unwrap_or(1),
            faults: faults.0,
            may_update: partition
                .and(max_unavailable)
                .and(update_strategy)
                .is_some(),
            // A pod that was meant to be excluded must not be deleted instead.
            may_scale_in: replicas.and(scale_delay).is_some() && has_valid_lists,
            has_valid_lists,
        };
        Ok((goal, content))
    }
}

#[derive(Default)]
struct Faults(Vec<Cause>);

impl Faults {
    fn note<T>(&mut self, checked: Result<T, Cause>) -> Option<T> {
        checked.map_err(|fault| self.0.push(fault)).ok()
    }
}

fn selector(set: &CollaSet) -> Result<Selector, Cause> {
    let selector = spec::selector(
        "spec.selector",
        &set.spec.selector.clone().unwrap_or_default(),
    )?;
    if selector.selects_all() {
        return Err(spec::invalid("spec.selector", "is required"));
    }
    // A pod would be let go as soon as we wrote such a label.
    let mut keys = selector
        .clone()
        .into_iter()
        .map(|expression| spec::key_of(&expression).to_owned());
    if let Some(key) = keys.find(|key| key != keys::CONTROL && render::is_ours(key)) {
        return Err(spec::invalid(
            "spec.selector",
            &format!("cannot go by {key}, which the controller writes"),
        ));
    }
    Ok(selector)
}

fn templates(set: &CollaSet, selector: &Selector) -> Result<Content, Cause> {
    let content = Content::parse_set(&content::of_set(&set.spec))?;
    if !content
        .blueprint()
        .is_some_and(|blueprint| blueprint.is_selected_by(selector))
    {
        return Err(spec::invalid(
            "spec.selector",
            "does not match spec.template.metadata.labels",
        ));
    }
    Ok(content)
}

fn max_unavailable(set: &CollaSet, options: &Options, replicas: usize) -> Result<usize, Cause> {
    const FIELD: &str = "spec.updateStrategy.rollingUpdate.maxUnavailable";
    let Some(limit) = &set.spec.update_strategy.rolling_update.max_unavailable else {
        return Ok(match options.max_unavailable {
            IntOrPercent::Number(number) => number,
            IntOrPercent::Percent(percent) => (replicas.saturating_mul(percent) / 100).max(1),
        });
    };
    match IntOrPercent::parse(FIELD, limit)? {
        IntOrPercent::Number(0) | IntOrPercent::Percent(0) => Err(spec::invalid(
            FIELD,
            "must not be 0, or no pod could be updated",
        )),
        share => Ok(share.of(replicas)),
    }
}

fn check_update_strategy(set: &CollaSet) -> Result<(), Cause> {
    let update = &set.spec.update_strategy;
    if update.pod_upgrade_policy == UpgradePolicy::Unknown {
        let fault = "must be InPlaceIfPossible, InPlaceOnly, Recreate or Replace";
        return Err(spec::invalid("spec.updateStrategy.podUpgradePolicy", fault));
    }
    check_delay("spec.updateStrategy", update.operation_delay_seconds)
}

fn check_delay(strategy: &str, seconds: Option<i32>) -> Result<(), Cause> {
    spec::count(
        &format!("{strategy}.operationDelaySeconds"),
        seconds.unwrap_or(0),
        usize::MAX,
    )
    .map(drop)
}

fn check_claim_policies(set: &CollaSet) -> Result<(), Cause> {
    let retention = &set
        .spec
        .scale_strategy
        .persistent_volume_claim_retention_policy;
    for (field, policy) in [
        ("whenDeleted", &retention.when_deleted),
        ("whenScaled", &retention.when_scaled),
    ] {
        if !["", "Retain", "Delete"].contains(&&**policy) {
            let field = format!("spec.scaleStrategy.persistentVolumeClaimRetentionPolicy.{field}");
            return Err(spec::invalid(&field, "must be Retain or Delete"));
        }
    }
    if !["", "Patch", "Recreate"].contains(&&*set.spec.claim_update_policy) {
        return Err(spec::invalid(
            "spec.claimUpdatePolicy",
            "must be Patch or Recreate",
        ));
    }
    Ok(())
}

fn check_lists(scale: &ScaleStrategy, has_sequence_names: bool) -> Result<(), Cause> {
    let invalid = |field: &str, fault: &str| {
        Err(spec::invalid(&format!("spec.scaleStrategy.{field}"), fault))
    };
    let mut listed: HashSet<_> = scale.pod_to_delete.iter().collect();
    for (field, names) in [
        ("podToExclude", &scale.pod_to_exclude),
        ("podToInclude", &scale.pod_to_include),
    ] {
        if has_sequence_names && !names.is_empty() {
            return invalid(field, "cannot be used with PersistentSequence");
        }
        if let Some(name) = names.iter().find(|name| listed.contains(name)) {
            return invalid(field, &format!("{name:?} is also in another list"));
        }
        listed.extend(names);
    }
    Ok(())
}
