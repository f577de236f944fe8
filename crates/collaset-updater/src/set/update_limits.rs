//! The limits on how many of a CollaSet's pods are updated at once: `maxUnavailable`, `maxSurge`, and the
//! PodDisruptionBudgets that select the pods.

use drover_core::{conditions::Cause, meta::MetaExt};

use super::{
    inputs::{Desired, Inputs},
    instances::{Action, Instance, Instances},
};
use crate::{
    model::{
        budget::{Budget, OwnPods},
        lifecycle::UPDATE,
        pod::Pod,
    },
    reasons,
};

/// What is left of each limit, as one pod after another is admitted.
pub(super) struct Limits<'a> {
    desired: &'a Desired<'a>,
    unavailable: usize,
    /// `maxUnavailable`, plus the surge pods that are available.
    max_unavailable: usize,
    /// The replacements that the update policy has started.
    replacements: usize,
    /// Each budget, with the number of pods that it still lets leave service.
    budgets: Vec<(&'a Budget, i64)>,
    is_rollout_stuck: bool,
}

impl<'a> Limits<'a> {
    pub(super) fn new(instances: &Instances, desired: &'a Desired<'a>) -> Self {
        let (inputs, spec) = (desired.inputs, &desired.spec.update);
        let surge = instances.iter().filter(|instance| {
            instance.entry.is_surge && instance.is_serving(inputs) && instance.operation().is_none()
        });
        let is_replaced =
            |it: &&Instance| it.entry.replacement.is_some() && !it.is_replacement_requested();
        let with_allowance =
            |budget: &'a Budget| Some((budget, budget.allowance(&own_pods(budget, instances))?));
        Self {
            desired,
            unavailable: instances
                .staying()
                .filter(|it| is_unavailable(it, inputs))
                .count(),
            max_unavailable: spec
                .max_unavailable
                .saturating_add(surge.count().min(spec.max_surge)),
            replacements: instances.iter().filter(is_replaced).count(),
            budgets: inputs
                .observed
                .budgets
                .iter()
                .filter_map(|it| with_allowance(it))
                .collect(),
            is_rollout_stuck: instances.is_rollout_stuck,
        }
    }

    /// Counts the instance's action against the limits, or says which limit keeps it waiting.
    pub(super) fn admit(&mut self, instance: &Instance, pod: &Pod) -> Result<(), Cause> {
        let (inputs, max_surge) = (self.desired.inputs, self.desired.spec.update.max_surge);
        let limit = match &instance.action {
            Action::Replace if instance.is_replacement_requested() => return Ok(()),
            Action::Replace if max_surge > 0 => return self.admit_replacement(instance, max_surge),
            action if action.takes_pod_out_of_service() => self.max_unavailable,
            // The pod stays in service, so it needs no surge pod.
            Action::InPlace(change, _) if !change.is_metadata_only() => self.max_unavailable.max(1),
            Action::Replace => self.max_unavailable,
            _ => return Ok(()),
        };
        let is_being_replaced =
            matches!(instance.action, Action::Replace) && instance.is_in_replacement();
        let has_begun = instance.is_draining() || pod.progress.is_some() || is_being_replaced;
        let may_skip_limit = has_begun || (!pod.view.is_ready() && !self.is_rollout_stuck);
        let others = self.unavailable - usize::from(is_unavailable(instance, inputs));
        if !may_skip_limit && others >= limit {
            let why = if limit == 0 {
                "no surge pod is available yet"
            } else {
                "maxUnavailable is reached"
            };
            return Err(Cause::new(reasons::UPDATING, why));
        }
        if instance.action.takes_pod_out_of_service()
            && pod.view.is_ready()
            && !is_leaving(instance, pod)
        {
            self.take_from_budgets(pod)?;
        }
        self.unavailable = others + 1;
        Ok(())
    }

    /// Under the policy `Replace`, the replacements are the surge pods.
    fn admit_replacement(&mut self, instance: &Instance, max_surge: usize) -> Result<(), Cause> {
        if instance.entry.replacement.is_none() {
            if self.replacements >= max_surge {
                return Err(Cause::new(reasons::UPDATING, "maxSurge is reached"));
            }
            self.replacements += 1;
        }
        Ok(())
    }

    fn take_from_budgets(&mut self, pod: &Pod) -> Result<(), Cause> {
        let mut budgets = Vec::from_iter(self.budgets.iter_mut().filter(|(it, _)| it.selects(pod)));
        if let Some((budget, _)) = budgets.iter().find(|(_, allowance)| *allowance <= 0) {
            let message = format!(
                "the PodDisruptionBudget {} lets no further pod leave service",
                budget.name()
            );
            return Err(Cause::new(reasons::DISRUPTION_BUDGET, message));
        }
        budgets
            .iter_mut()
            .for_each(|(_, allowance)| *allowance -= 1);
        Ok(())
    }
}

/// Whether the instance counts against `maxUnavailable`. A resize or a replacement counts, because
/// it may still fail.
pub(super) fn is_unavailable(instance: &Instance, inputs: &Inputs<'_>) -> bool {
    !instance.is_serving(inputs)
        || instance
            .active_pod()
            .is_some_and(|pod| pod.progress.is_some())
        || (instance.operation() == Some(UPDATE) && instance.is_draining())
        || instance.is_in_replacement()
}

fn is_leaving(instance: &Instance, pod: &Pod) -> bool {
    pod.lifecycle.is_out_of_service() || instance.is_marked_for_deletion() || instance.is_surplus
}

fn own_pods(budget: &Budget, instances: &Instances) -> OwnPods {
    let mut own = OwnPods::default();
    for instance in instances.iter() {
        match instance.active_pod() {
            Some(pod) if !budget.selects(pod) => continue,
            Some(pod) if pod.view.is_ready() && is_leaving(instance, pod) => own.leaving += 1,
            Some(pod) if pod.view.is_ready() => own.healthy += 1,
            _ => {}
        }
        own.total += 1;
        own.extra += i64::from(!instance.is_replica());
    }
    own
}
