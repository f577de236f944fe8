//! Finds the failures of updated pods for which `onFailure` gives a rollout up.

use drover_core::{meta::MetaExt, pod::Failure};

use crate::{
    api::RolloutFailure,
    model::{pod::Pod, restart::restarts_since_update},
    reasons,
    set::inputs::Inputs,
};

const DEFAULT_MAX_RESTARTS: i32 = 2;

pub(super) fn aborted() -> RolloutFailure {
    RolloutFailure {
        reason: reasons::ABORTED.into(),
        message: "the rollout was aborted on request".into(),
    }
}

/// The failure of the first pod on `revision` that has crashed too often, or that a rule has refused.
pub(super) fn of_pods(inputs: &Inputs<'_>, revision: &str) -> Option<RolloutFailure> {
    let policy = Some(&inputs.set.spec.update_strategy.on_failure).filter(|it| it.rolls_back())?;
    let max_restarts = policy.max_restarts.unwrap_or(DEFAULT_MAX_RESTARTS);
    let failure = |reason: &str, message| RolloutFailure {
        reason: reason.into(),
        message,
    };
    let of_pod = |pod: &Pod| {
        let name = pod.name();
        if restarts_since_update(&pod.view) > max_restarts.into() {
            let detail = Failure::of(&pod.view)
                .map(|it| format!(": {}", it.message))
                .unwrap_or_default();
            let message = format!(
                "pod {name} has restarted more often than maxRestarts ({max_restarts}) allows{detail}"
            );
            return Some(failure(reasons::TOO_MANY_RESTARTS, message));
        }
        let refusal = inputs.operations.refusal_after_update(pod)?;
        Some(failure(
            reasons::RULE_REFUSED,
            format!("pod {name} was refused by {refusal}"),
        ))
    };
    let pods = inputs.observed.pods.iter();
    let mut updated = pods.filter(|pod| pod.is_active() && *pod.variant.revision == *revision);
    updated.find_map(|pod| of_pod(pod))
}
