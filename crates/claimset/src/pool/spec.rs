//! Validates the numbers in a CNPool's spec.

use std::ops::RangeInclusive;

use drover_api::claimset::CNPool;
use drover_core::{conditions::Cause, meta::MetaExt, names::LABEL_LIMIT};
use drover_runtime::spec::{count, invalid, within};
use jiff::SignedDuration;

const POD_LIMIT: usize = 10_000;
const DEFAULT_SCALE_DOWN_DELAY: i32 = 300;

pub(super) struct ValidatedSpec {
    /// The bounds of the spare pods. They are equal unless the pool has a target.
    pub(super) spares: RangeInclusive<usize>,
    pub(super) max_pods: usize,
    pub(super) scale_down_delay: SignedDuration,
}

impl ValidatedSpec {
    pub(super) fn of(pool: &CNPool) -> Result<Self, Cause> {
        within(
            "the length of metadata.name",
            pool.name().len(),
            LABEL_LIMIT,
        )?;
        let scale = &pool.spec.strategy.scale_strategy;
        let field = |name| format!("spec.strategy.scaleStrategy.{name}");
        let max_idle = count(&field("maxIdle"), scale.max_idle, POD_LIMIT)?;
        let min_idle = count(&field("minIdle"), scale.min_idle, POD_LIMIT)?;
        if min_idle > max_idle {
            return Err(invalid(&field("minIdle"), "must not exceed maxIdle"));
        }
        let max_pods = scale
            .max_pods
            .map(|it| count(&field("maxPods"), it, POD_LIMIT));
        let delay = scale.scale_down_delay_seconds;
        Ok(Self {
            spares: scale.target.map_or(max_idle, |_| min_idle)..=max_idle,
            max_pods: max_pods.transpose()?.unwrap_or(POD_LIMIT),
            scale_down_delay: SignedDuration::from_secs(
                delay.unwrap_or(DEFAULT_SCALE_DOWN_DELAY).into(),
            ),
        })
    }
}
