//! Chooses how each pod is updated to its target, and which updates may start now.

use std::{collections::HashMap, sync::Arc};

use drover_core::conditions::Cause;

use super::{
    inputs::Desired,
    instances::{Action, Instance, Instances},
    pvc_update::{self, PvcUpdate, PvcUpdater},
    render::Renderer,
    targets,
    update_checks::UpdateChecks,
};
use crate::{
    api::UpgradePolicy,
    model::{in_place::InPlaceChange, lifecycle::UPDATE, pod::Pod, revision::Variant},
    reasons,
};

pub(super) fn start_updates(instances: &mut Instances, desired: &Desired<'_>) {
    let order = order(instances, desired);
    let Instances {
        by_id,
        update_checks,
        is_rollout_stuck,
        warnings,
        ..
    } = instances;
    let mut unavailable = by_id
        .values()
        .filter(|instance| instance.stays() && is_unavailable(instance))
        .count();
    let mut chooser = ActionChooser {
        policy: desired.inputs.set.spec.update_strategy.pod_upgrade_policy,
        desired,
        renderer: &desired.renderer,
        pvcs: desired.pvc_updater(),
        checks: update_checks,
        known: HashMap::new(),
        warnings,
    };
    for id in order {
        let replacement = by_id
            .get(&id)
            .and_then(|instance| by_id.get(&instance.entry.replacement?))
            .map(|new| new.entry.variant.clone());
        let Some(instance) = by_id
            .get_mut(&id)
            .filter(|instance| instance.stays() && matches!(instance.action, Action::None))
        else {
            continue;
        };
        let Some(pod) = instance.active_pod().cloned() else {
            continue;
        };
        let action = chooser.choose(id, instance, &pod, replacement);

        let disrupts = match &action {
            Action::InPlace(change, _) => !change.is_metadata_only(),
            Action::Recreate(..) => true,
            Action::Replace => !instance.is_replacement_requested(),
            _ => false,
        };
        // A pod that a transition rule holds keeps serving, and must not keep other pods waiting.
        let is_limited = disrupts && !desired.inputs.operations.is_held_by_rule(&pod);
        let has_begun =
            is_out_of_service(instance) || pod.progress.is_some() || instance.is_in_replacement();
        let others = unavailable - usize::from(is_unavailable(instance));
        instance.action = if !is_limited {
            action
        } else if has_begun
            || (!pod.view.is_ready() && !*is_rollout_stuck)
            || others < desired.spec.max_unavailable
        {
            unavailable = others + 1;
            action
        } else {
            Action::Wait(Cause::new(reasons::UPDATING, "maxUnavailable is reached"))
        };

        if !instance.is_marked_for_deletion() && !matches!(instance.action, Action::AwaitDryRuns) {
            let is_updating = matches!(instance.action, Action::InPlace(..) | Action::Recreate(..));
            instance.entry.variant.clone_from(if is_updating {
                &instance.target
            } else {
                &pod.variant
            });
            instance.entry.is_recreating = matches!(instance.action, Action::Recreate(..));
        }
    }
}

fn order(instances: &Instances, desired: &Desired<'_>) -> Vec<i64> {
    let is_outdated = |instance: &Instance| {
        instance
            .active_pod()
            .is_some_and(|pod| pod.variant != instance.target)
    };
    let mut order = if instances.by_id.values().any(is_outdated) {
        targets::update_order(instances, desired)
    } else {
        instances.by_id.keys().copied().collect()
    };
    // Recorded updates come first, or another pod could be chosen after the record has been stored.
    order.sort_by_cached_key(|id| {
        instances
            .by_id
            .get(id)
            .is_none_or(|instance| instance.entry.variant != instance.target)
    });
    order
}

/// Whether the set has begun an operation on its pod, and the pod is leaving service or has left
/// it.
fn is_out_of_service(instance: &Instance) -> bool {
    instance.operation().is_some()
        && instance
            .active_pod()
            .is_some_and(|pod| pod.lifecycle.is_out_of_service())
}

/// Whether the instance counts against `maxUnavailable`. A resize or a replacement counts, because
/// it may still fail.
fn is_unavailable(instance: &Instance) -> bool {
    instance
        .active_pod()
        .is_none_or(|pod| !pod.is_available() || pod.progress.is_some())
        || (instance.operation() == Some(UPDATE) && is_out_of_service(instance))
        || instance.is_in_replacement()
        || instance.is_marked_for_deletion()
}

/// Chooses how a pod is updated. It compares each pair of variants once.
struct ActionChooser<'a> {
    policy: UpgradePolicy,
    desired: &'a Desired<'a>,
    renderer: &'a Renderer<'a>,
    pvcs: PvcUpdater<'a>,
    checks: &'a mut UpdateChecks,
    known: HashMap<(Variant, Variant, bool), Action>,
    warnings: &'a mut Vec<Cause>,
}

impl ActionChooser<'_> {
    /// The action that `pod` needs, regardless of `maxUnavailable`. `replacement` is the variant of
    /// the instance that is replacing this one.
    fn choose(
        &mut self,
        id: i64,
        instance: &mut Instance,
        pod: &Pod,
        replacement: Option<Variant>,
    ) -> Action {
        let desired = self.desired;
        // While no update may start, only an update that has been recorded goes on.
        let is_postponed = desired.is_frozen && instance.target != pod.variant;
        if is_postponed {
            instance.target = replacement.unwrap_or_else(|| instance.entry.variant.clone());
        }
        if instance.is_marked_for_deletion() {
            return Action::None;
        }
        if instance.is_replacement_requested() {
            return self.unless_held(self.replace(&instance.target), id, instance, pod);
        }
        let updates_pvcs = !desired.is_frozen && instance.target.revision == desired.updated;
        match self.action(id, instance, pod, updates_pvcs) {
            Action::None if is_postponed => {
                let why = if desired.inputs.set.spec.paused {
                    "the set is paused"
                } else {
                    "the spec is not accepted"
                };
                Action::Wait(Cause::new(
                    reasons::UPDATING,
                    format!("its update waits, because {why}"),
                ))
            }
            action => action,
        }
    }

    /// The action that updates `pod`. If `updates_pvcs` is true, its PVCs are updated first.
    fn action(&mut self, id: i64, instance: &Instance, pod: &Pod, updates_pvcs: bool) -> Action {
        let (to, may_recreate) = (&instance.target, self.pvcs.pvcs.may_recreate);
        // A replacement that is under way has PVCs of its own.
        let updates_pvcs = updates_pvcs
            && !pod.view.spec.claims.is_empty()
            && instance.entry.replacement.is_none();
        let target = updates_pvcs
            .then(|| self.renderer.render(to).ok())
            .flatten();
        let action = match target.map_or(PvcUpdate::None, |target| {
            self.pvcs.for_pod(id, pod, &target.source)
        }) {
            PvcUpdate::None => self.pod_action(pod, to),
            PvcUpdate::Patch(writes) => Action::PatchPvcs(writes),
            PvcUpdate::NewPvc(why) if !may_recreate => Action::Blocked(pvc_update::held(&why)),
            _ if self.policy == UpgradePolicy::Replace => self.replace(to),
            PvcUpdate::NewPvc(why) | PvcUpdate::NewUnusedPvc(why) => self.recreate(&why, to),
        };
        self.unless_held(action, id, instance, pod)
    }

    fn pod_action(&mut self, pod: &Pod, to: &Variant) -> Action {
        let progress = pod.progress.as_ref();
        let action = match progress.and_then(|progress| progress.refusal(self.desired.inputs.now)) {
            _ if pod.variant != *to => self.action_between(
                &pod.variant,
                to,
                progress.is_some_and(|progress| progress.is_resize_unapplied()),
            ),
            Some(why) => self.recreate(why, to),
            None => Action::None,
        };
        match &action {
            Action::InPlace(change, _) if !change.matches_containers_of(&pod.view) => {
                self.recreate("admission gives a new pod other containers", to)
            }
            _ => action,
        }
    }

    /// Blocks an action that would lose a PVC, or whose last write the API server has recently
    /// refused.
    fn unless_held(&mut self, action: Action, id: i64, instance: &Instance, pod: &Pod) -> Action {
        let (to, keeps_data) = (&instance.target, !self.pvcs.pvcs.may_recreate);
        let hold = match action {
            Action::Recreate(..) if keeps_data => self.held_for_data(pod, to, Some(id)),
            Action::Replace if keeps_data && instance.entry.replacement.is_none() => {
                self.held_for_data(pod, to, None)
            }
            _ => None,
        };
        let drains = matches!(action, Action::InPlace(..) | Action::Recreate(..));
        let refusal = if drains {
            self.checks
                .refusal(&pod.variant, to, self.desired.inputs.now)
        } else {
            None
        };
        hold.or(refusal).map_or(action, Action::Blocked)
    }

    /// Why a pod of `to` must not take the place of `pod`. `id` is its instance id, or `None` for a
    /// new id.
    fn held_for_data(&self, pod: &Pod, to: &Variant, id: Option<i64>) -> Option<Cause> {
        let own = self.renderer.render(&pod.variant).ok();
        let own = own.as_ref().map(|own| &*own.source);
        let pvc =
            self.pvcs
                .unmounted_by_successor(pod, own, &*self.renderer.render(to).ok()?, id)?;
        let successor = if id.is_some() {
            "its successor"
        } else {
            "its replacement under a new id"
        };
        Some(pvc_update::held(&format!(
            "{successor} would not mount PVC {pvc}"
        )))
    }

    /// `is_resize_unapplied` says that the pod never got the amounts of `from`.
    fn action_between(
        &mut self,
        from: &Variant,
        to: &Variant,
        is_resize_unapplied: bool,
    ) -> Action {
        let key = (from.clone(), to.clone(), is_resize_unapplied);
        if let Some(action) = self.known.get(&key) {
            return action.clone();
        }
        let action = match self.policy {
            UpgradePolicy::Replace => self.replace(to),
            UpgradePolicy::Recreate => self.recreate("the policy is Recreate", to),
            // Under an unknown policy no update starts, and this only ends those that are under
            // way.
            UpgradePolicy::InPlaceIfPossible
            | UpgradePolicy::InPlaceOnly
            | UpgradePolicy::Unknown => self.in_place(from, to, is_resize_unapplied),
        };
        self.known.insert(key, action.clone());
        action
    }

    fn in_place(&mut self, from: &Variant, to: &Variant, is_resize_unapplied: bool) -> Action {
        let (old, new) = match (self.renderer.render(from), self.renderer.target(to)) {
            (Ok(old), Ok(new)) => (old, new),
            (_, Err(cause)) => return Action::Blocked(cause),
            (Err(cause), _) => {
                let action = self.recreate(&cause.message, to);
                self.warnings.push(cause);
                return action;
            }
        };
        if !old.source.has_same_pvc_names(&new.source) {
            return self.recreate("a PVC template cannot be added or removed in place", to);
        }
        let change = match InPlaceChange::between(&old.template, &new.template) {
            Ok(change) => match self.checks.admission((from, to), &change, [&old, &new]) {
                Some(admission) => admission.apply(change),
                None => return Action::AwaitDryRuns,
            },
            Err(field) => Err(field),
        };
        let possible = |change: InPlaceChange| match change.removed_amount() {
            Some(field) if !is_resize_unapplied => Err(field),
            _ => Ok(change),
        };
        match change.and_then(possible) {
            Ok(change) => Action::InPlace(
                Arc::new(change),
                (from.decorations() != to.decorations()).then_some(new),
            ),
            Err(field) => self.recreate(&format!("the pod's {field} cannot change in place"), to),
        }
    }

    fn recreate(&self, why: &str, to: &Variant) -> Action {
        if matches!(
            self.policy,
            UpgradePolicy::InPlaceOnly | UpgradePolicy::Unknown
        ) {
            return Action::Blocked(Cause::new(
                reasons::NOT_IN_PLACE,
                format!("{why}, and the policy is InPlaceOnly"),
            ));
        }
        self.renderer
            .target(to)
            .map_or_else(Action::Blocked, |successor| {
                Action::Recreate(why.into(), successor)
            })
    }

    fn replace(&self, to: &Variant) -> Action {
        self.renderer
            .target(to)
            .map_or_else(Action::Blocked, |_| Action::Replace)
    }
}
