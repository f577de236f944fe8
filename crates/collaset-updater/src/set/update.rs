//! Chooses how each pod of a CollaSet is updated, and which updates may start now.
//!
//! Each [`Instance`] (one replica) has a target, which is the [`Variant`] that it should run: a
//! revision of the set, together with one revision of each PodDecoration that adds to the pod.

use std::{collections::HashMap, sync::Arc};

use drover_core::conditions::Cause;

use super::{
    inputs::Desired,
    instances::{Action, Instance, Instances},
    pvc_update::{self, PvcUpdate, data_loss_cause},
    pvcs::pvc_volumes,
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
    let mut unavailable = instances
        .staying()
        .filter(|instance| is_unavailable(instance))
        .count();
    let by_id = &mut instances.by_id;
    let mut chooser = ActionChooser {
        desired,
        checks: &mut instances.update_checks,
        cache: HashMap::new(),
        warnings: &mut instances.warnings,
    };
    for id in order {
        let replacement = by_id
            .get(&id)
            .and_then(|instance| by_id.get(&instance.entry.replacement?))
            .map(|new| new.entry.variant.clone());
        let Some(instance) = by_id.get_mut(&id) else {
            continue;
        };
        if !instance.stays() || instance.has_action() {
            continue;
        }
        let Some(pod) = instance.active_pod().cloned() else {
            continue;
        };
        instance.action = chooser.choose(instance, &pod, replacement);

        let disrupts = match &instance.action {
            Action::InPlace(change, _) => !change.is_metadata_only(),
            Action::Recreate(..) => true,
            Action::Replace => !instance.is_replacement_requested(),
            _ => false,
        };
        // A pod whose update a PodTransitionRule blocks keeps serving, and must not keep other pods
        // waiting.
        if disrupts && !desired.inputs.operations.is_held_by_rule(&pod) {
            let has_begun =
                is_draining(instance) || pod.progress.is_some() || instance.is_in_replacement();
            let may_skip_limit = has_begun || (!pod.view.is_ready() && !instances.is_rollout_stuck);
            let others = unavailable - usize::from(is_unavailable(instance));
            if may_skip_limit || others < desired.spec.max_unavailable {
                unavailable = others + 1;
            } else {
                instance.action = Action::wait(reasons::UPDATING, "maxUnavailable is reached");
            }
        }

        if !instance.is_marked_for_deletion() && !matches!(instance.action, Action::AwaitDryRuns) {
            instance.entry.variant = match instance.action {
                Action::InPlace(..) | Action::Recreate(..) => instance.target.clone(),
                _ => pod.variant.clone(),
            };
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
    let mut order = if instances.iter().any(is_outdated) {
        targets::update_order(instances, desired)
    } else {
        instances.by_id.keys().copied().collect()
    };
    // The updates that the ResourceContext has stored come first. Otherwise another pod could be
    // chosen between storing an update and starting it.
    let is_stored = |instance: &Instance| instance.entry.variant == instance.target;
    order.sort_by_cached_key(|id| !instances.by_id.get(id).is_some_and(is_stored));
    order
}

/// Whether the set is taking the instance's pod out of service, or has done so.
fn is_draining(instance: &Instance) -> bool {
    let pod = instance.active_pod();
    instance.operation().is_some() && pod.is_some_and(|pod| pod.lifecycle.is_out_of_service())
}

/// Whether the instance counts against `maxUnavailable`. A resize or a replacement counts, because
/// it may still fail.
fn is_unavailable(instance: &Instance) -> bool {
    let pod = instance.active_pod();
    pod.is_none_or(|pod| !pod.is_available() || pod.progress.is_some())
        || (instance.operation() == Some(UPDATE) && is_draining(instance))
        || instance.is_in_replacement()
        || instance.is_marked_for_deletion()
}

/// Chooses how a pod is updated.
struct ActionChooser<'a> {
    desired: &'a Desired<'a>,
    checks: &'a mut UpdateChecks,
    /// The results of [`Self::action_between`], which are the same for many pods.
    cache: HashMap<(Variant, Variant, bool), Action>,
    warnings: &'a mut Vec<Cause>,
}

impl ActionChooser<'_> {
    /// The action that `pod` needs, regardless of `maxUnavailable`. `replacement` is the variant of
    /// the instance that is replacing this one.
    fn choose(
        &mut self,
        instance: &mut Instance,
        pod: &Pod,
        replacement: Option<Variant>,
    ) -> Action {
        // While no update may start, only an update that the ResourceContext has stored goes on.
        let is_postponed = !self.desired.may_start_updates && instance.target != pod.variant;
        if is_postponed {
            instance.target = replacement.unwrap_or_else(|| instance.entry.variant.clone());
        }
        if instance.is_marked_for_deletion() {
            return Action::None;
        }
        let action = if instance.is_replacement_requested() {
            self.replace(&instance.target)
        } else {
            self.update_pvcs_and_pod(instance, pod)
        };
        if is_postponed && matches!(action, Action::None) {
            let why = if self.desired.inputs.set.spec.paused {
                "its update waits, because the set is paused"
            } else {
                "its update waits, because the spec is not accepted"
            };
            return Action::wait(reasons::UPDATING, why);
        }
        let data_loss = self.data_loss(&action, instance, pod);
        let refusal = self.recent_refusal(&action, instance, pod);
        data_loss.or(refusal).map_or(action, Action::Blocked)
    }

    fn update_pvcs_and_pod(&mut self, instance: &Instance, pod: &Pod) -> Action {
        let (desired, to) = (self.desired, &instance.target);
        // A replacement that is under way has PVCs of its own.
        let updates_pvcs = desired.may_start_updates
            && to.revision == desired.updated
            && pvc_volumes(pod).next().is_some()
            && instance.entry.replacement.is_none();
        if !updates_pvcs {
            return self.update_pod(pod, to);
        }
        match pvc_update::for_pod(desired, instance.id, pod, to) {
            PvcUpdate::None => self.update_pod(pod, to),
            PvcUpdate::Patch(patches) => Action::PatchPvcs(patches),
            PvcUpdate::NewPvc(why) if !desired.inputs.pvcs.may_recreate => {
                Action::Blocked(data_loss_cause(&why))
            }
            _ if desired.spec.policy == UpgradePolicy::Replace => self.replace(to),
            PvcUpdate::NewPvc(why) | PvcUpdate::NewUnusedPvc(why) => self.recreate(&why, to),
        }
    }

    fn update_pod(&mut self, pod: &Pod, to: &Variant) -> Action {
        let progress = pod.progress.as_ref();
        if pod.variant == *to {
            let refusal = progress.and_then(|progress| progress.refusal(self.desired.inputs.now));
            return refusal.map_or(Action::None, |why| self.recreate(why, to));
        }
        let is_resize_unapplied = progress.is_some_and(|progress| progress.is_resize_unapplied());
        let action = self.action_between(&pod.variant, to, is_resize_unapplied);
        let obstacle = match &action {
            Action::InPlace(change, _) => change.obstacle_in(&pod.view),
            _ => None,
        };
        obstacle.map_or(action, |why| self.recreate(why, to))
    }

    /// The cause that blocks `action`, if the next pod would not mount one of the PVCs of `pod`.
    fn data_loss(&self, action: &Action, instance: &Instance, pod: &Pod) -> Option<Cause> {
        let is_replaced = instance.entry.replacement.is_some();
        let (id, next_pod) = match action {
            _ if self.desired.inputs.pvcs.may_recreate => return None,
            Action::Recreate(..) => (Some(instance.id), "its successor"),
            Action::Replace if !is_replaced => (None, "its replacement under a new id"),
            _ => return None,
        };
        let pvc = pvc_update::lost_pvc(self.desired, pod, &instance.target, id)?;
        let why = format!("{next_pod} would not mount PVC {pvc}");
        Some(data_loss_cause(&why))
    }

    /// The cause that blocks `action`, if the API server has recently refused the patch or the
    /// deletion of a drained pod for the same update.
    fn recent_refusal(&mut self, action: &Action, instance: &Instance, pod: &Pod) -> Option<Cause> {
        let (from, to, now) = (&pod.variant, &instance.target, self.desired.inputs.now);
        match action {
            Action::InPlace(..) | Action::Recreate(..) => self.checks.refusal(from, to, now),
            _ => None,
        }
    }

    /// `is_resize_unapplied` says that the pod never got the CPU and memory of `from`.
    fn action_between(
        &mut self,
        from: &Variant,
        to: &Variant,
        is_resize_unapplied: bool,
    ) -> Action {
        let key = (from.clone(), to.clone(), is_resize_unapplied);
        if let Some(action) = self.cache.get(&key) {
            return action.clone();
        }
        let action = match self.desired.spec.policy {
            UpgradePolicy::Replace => self.replace(to),
            UpgradePolicy::Recreate => self.recreate("the policy is Recreate", to),
            // Under an unknown policy no update starts, but those that are under way are finished.
            UpgradePolicy::InPlaceIfPossible
            | UpgradePolicy::InPlaceOnly
            | UpgradePolicy::Unknown => self.in_place(from, to, is_resize_unapplied),
        };
        self.cache.insert(key, action.clone());
        action
    }

    fn in_place(&mut self, from: &Variant, to: &Variant, is_resize_unapplied: bool) -> Action {
        let renderer = &self.desired.renderer;
        let (old, new) = match (renderer.render(from), renderer.render_target(to)) {
            (Ok(old), Ok(new)) => (old, new),
            (_, Err(cause)) => return Action::Blocked(cause),
            (Err(cause), _) => {
                self.warnings.push(cause.clone());
                return self.recreate(&cause.message, to);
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
        // A request or a limit cannot be removed in place, unless the pod has never had it.
        let change = change.and_then(|change| match change.removed_amount() {
            Some(field) if !is_resize_unapplied => Err(field),
            _ => Ok(change),
        });
        let dry_run = (from.decorations() != to.decorations()).then_some(new);
        match change {
            Ok(change) => Action::InPlace(Arc::new(change), dry_run),
            Err(field) => self.recreate(&format!("the pod's {field} cannot change in place"), to),
        }
    }

    fn recreate(&self, why: &str, to: &Variant) -> Action {
        if let UpgradePolicy::InPlaceOnly | UpgradePolicy::Unknown = self.desired.spec.policy {
            let message = format!("{why}, and the policy is InPlaceOnly");
            return Action::Blocked(Cause::new(reasons::NOT_IN_PLACE, message));
        }
        let rendered = self.desired.renderer.render_target(to);
        rendered.map_or_else(Action::Blocked, |new| Action::Recreate(why.into(), new))
    }

    fn replace(&self, to: &Variant) -> Action {
        let rendered = self.desired.renderer.render_target(to);
        rendered.map_or_else(Action::Blocked, |_| Action::Replace)
    }
}
