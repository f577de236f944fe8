//! A set's spec, checked.

use std::collections::HashSet;

use drover_core::conditions::Cause;
use drover_runtime::{
    names,
    spec::{self, Share},
};
use jiff::SignedDuration;
use kube::core::{Selector, SelectorExt};

use super::render;
use crate::{
    api::{CollaSet, ScaleStrategy, keys},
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
    pub(super) update_delay: SignedDuration,
    pub(super) scale_delay: SignedDuration,
}

impl Goal {
    /// With what the updated revision is to hold.
    pub(super) fn of(set: &CollaSet) -> Result<(Self, Content), Cause> {
        let (update, scale) = (&set.spec.update_strategy, &set.spec.scale_strategy);
        let replicas = spec::count("spec.replicas", set.spec.replicas.unwrap_or(0), MAX_REPLICAS)?;
        let content = Content::parse_set(&content::of_set(&set.spec))?;
        check_scale_strategy(scale, set.has_sequence_names())?;
        let delay = |field: &str, seconds: i32| {
            spec::count(field, seconds, usize::MAX).map(|_| SignedDuration::from_secs(seconds.into()))
        };
        let partition = update.rolling_update.by_partition.partition;
        let goal = Self {
            replicas,
            selector: selector(set)?,
            partition: spec::count(
                "spec.updateStrategy.rollingUpdate.byPartition.partition",
                partition,
                usize::MAX,
            )?,
            max_unavailable: max_unavailable(set, replicas)?,
            update_delay: delay("spec.updateStrategy.operationDelaySeconds", update.operation_delay_seconds)?,
            scale_delay: delay("spec.scaleStrategy.operationDelaySeconds", scale.operation_delay_seconds)?,
        };
        Ok((goal, content))
    }
}

fn selector(set: &CollaSet) -> Result<Selector, Cause> {
    let selector = spec::selector("spec.selector", &set.spec.selector.clone().unwrap_or_default())?;
    if selector.selects_all() {
        return Err(spec::invalid("spec.selector", "is required"));
    }
    // A pod would be let go as soon as we wrote such a label.
    let mut keys = selector.clone().into_iter().map(|expression| spec::key_of(&expression).to_owned());
    if let Some(key) = keys.find(|key| key != keys::CONTROL && render::is_ours(key)) {
        return Err(spec::invalid(
            "spec.selector",
            &format!("cannot go by {key}, which the controller writes"),
        ));
    }
    let mut labels = set.template_labels();
    labels.insert(keys::CONTROL.into(), "true".into());
    if !selector.matches(&labels) {
        return Err(spec::invalid("spec.selector", "does not match spec.template.metadata.labels"));
    }
    Ok(selector)
}

fn max_unavailable(set: &CollaSet, replicas: usize) -> Result<usize, Cause> {
    const FIELD: &str = "spec.updateStrategy.rollingUpdate.maxUnavailable";
    let Some(limit) = &set.spec.update_strategy.rolling_update.max_unavailable else { return Ok(usize::MAX) };
    match Share::parse(FIELD, limit)? {
        Share::Number(0) | Share::Percent(0) => {
            Err(spec::invalid(FIELD, "must not be 0, or no pod could be updated"))
        }
        share => Ok(share.of(replicas)),
    }
}

fn check_scale_strategy(scale: &ScaleStrategy, has_sequence_names: bool) -> Result<(), Cause> {
    let invalid =
        |field: &str, fault: &str| Err(spec::invalid(&format!("spec.scaleStrategy.{field}"), fault));
    if !scale.context.is_empty() && !names::is_legal(&scale.context) {
        return invalid("context", "must be an object's name");
    }
    let retention = &scale.persistent_volume_claim_retention_policy;
    for (field, policy) in [("whenDeleted", &retention.when_deleted), ("whenScaled", &retention.when_scaled)]
    {
        if !["", "Delete", "Retain"].contains(&&**policy) {
            return invalid(
                &format!("persistentVolumeClaimRetentionPolicy.{field}"),
                "must be Delete or Retain",
            );
        }
    }
    let mut listed: HashSet<_> = scale.pod_to_delete.iter().collect();
    for (field, names) in [("podToExclude", &scale.pod_to_exclude), ("podToInclude", &scale.pod_to_include)] {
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
