//! Validates a CollaSet's `updateStrategy`, and turns its percentages into numbers of pods.

use drover_core::conditions::Cause;
use drover_runtime::spec::{IntOrPercent, invalid};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::{pvcs, spec::check_delay};
use crate::{
    Options,
    api::{CollaSet, UpgradePolicy},
};

const FIELD: &str = "spec.updateStrategy.rollingUpdate";

pub(super) struct UpdateSpec {
    /// Whether the pods to update are chosen by a label instead of by `partition`.
    pub(super) is_by_label: bool,
    pub(super) partition: usize,
    pub(super) max_unavailable: usize,
    pub(super) max_surge: usize,
    /// How many pods run the new revision in each step.
    pub(super) step_sizes: Vec<usize>,
}

impl UpdateSpec {
    /// What a set with an invalid strategy goes by. No further pod gets a new revision.
    pub(super) const INVALID: Self = Self {
        is_by_label: false,
        partition: usize::MAX,
        max_unavailable: 1,
        max_surge: 0,
        step_sizes: Vec::new(),
    };

    pub(super) fn of(set: &CollaSet, options: &Options, replicas: usize) -> Result<Self, Cause> {
        let (update, rolling) = (
            &set.spec.update_strategy,
            &set.spec.update_strategy.rolling_update,
        );
        let parse = |field: &str, value: &IntOrString| {
            IntOrPercent::parse(&format!("{FIELD}.{field}"), value)
        };
        let parse_optional = |field, value: &Option<IntOrString>| {
            value.as_ref().map(|it| parse(field, it)).transpose()
        };
        let is_positive = |amount: &IntOrPercent| amount.of(100) > 0;
        let partition = parse_optional("byPartition.partition", &rolling.by_partition.partition)?
            .filter(is_positive);
        let surge = parse_optional("maxSurge", &rolling.max_surge)?.filter(is_positive);
        let max_unavailable = match (
            parse_optional("maxUnavailable", &rolling.max_unavailable)?,
            options.max_unavailable,
        ) {
            (Some(limit), _) if !is_positive(&limit) && surge.is_none() => {
                let fault = "must not be 0 without maxSurge, or no pod could be updated";
                return Err(invalid(&format!("{FIELD}.maxUnavailable"), fault));
            }
            (Some(limit), _) => limit.of(replicas),
            (None, IntOrPercent::Number(number)) => number,
            (None, IntOrPercent::Percent(percent)) => {
                (replicas.saturating_mul(percent) / 100).max(surge.is_none().into())
            }
        };
        if surge.is_some()
            && !set.spec.volume_claim_templates.is_empty()
            && !pvcs::may_recreate(set, options)
        {
            let fault = "needs claimUpdatePolicy: Recreate, because an extra pod would serve from new, empty PVCs";
            return Err(invalid(&format!("{FIELD}.maxSurge"), fault));
        }
        if !rolling.steps.is_empty() && (partition.is_some() || rolling.by_label.is_some()) {
            let fault = "cannot be combined with byPartition or byLabel";
            return Err(invalid(&format!("{FIELD}.steps"), fault));
        }
        let step_sizes = rolling.steps.iter().enumerate().map(|(position, step)| {
            let size = parse(&format!("steps[{position}].update"), &step.update)?;
            Ok(size.of(replicas).min(replicas))
        });
        if update.pod_upgrade_policy == UpgradePolicy::Unknown {
            let fault = "must be InPlaceIfPossible, InPlaceOnly, Recreate or Replace";
            return Err(invalid("spec.updateStrategy.podUpgradePolicy", fault));
        }
        check_delay("updateStrategy", update.operation_delay_seconds)?;
        Ok(Self {
            is_by_label: rolling.by_label.is_some(),
            partition: partition.map_or(0, |partition| partition.of(replicas)),
            max_unavailable,
            max_surge: surge.map_or(0, |surge| surge.of(replicas)),
            step_sizes: step_sizes.collect::<Result<_, Cause>>()?,
        })
    }
}
