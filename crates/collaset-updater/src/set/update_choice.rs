//! Chooses how one pod of a CollaSet gets to its target, regardless of the limits on updates.
//!
//! A target is a [`Variant`]: a revision of the set, together with one revision of each PodDecoration that
//! adds to the pod.

use std::{collections::HashMap, sync::Arc};

use drover_core::conditions::Cause;

use super::{
    inputs::Desired,
    instances::{Action, Instance},
    pvc_update::{self, PvcUpdate, data_loss_cause},
    pvcs::pvc_volumes,
    update_checks::UpdateChecks,
};
use crate::{
    api::UpgradePolicy,
    model::{in_place::InPlaceChange, pod::Pod, restart::Restart, revision::Variant},
    reasons,
};

pub(super) struct ActionChooser<'a> {
    desired: &'a Desired<'a>,
    checks: &'a mut UpdateChecks,
    /// The results of [`Self::action_between`], which are the same for many pods.
    cache: HashMap<(Variant, Variant, bool), Action>,
    warnings: &'a mut Vec<Cause>,
}

impl<'a> ActionChooser<'a> {
    pub(super) fn new(
        desired: &'a Desired<'a>,
        checks: &'a mut UpdateChecks,
        warnings: &'a mut Vec<Cause>,
    ) -> Self {
        Self {
            desired,
            checks,
            cache: HashMap::new(),
            warnings,
        }
    }

    /// The action that `pod` needs, regardless of `maxUnavailable`. `replacement` is the variant of
    /// the instance that is replacing this one.
    pub(super) fn choose(
        &mut self,
        instance: &mut Instance,
        pod: &Pod,
        replacement: Option<Variant>,
    ) -> Action {
        // While no update may start, only an update that the ResourceContext has stored goes on.
        let is_paused = self.desired.inputs.set.spec.paused;
        // A paused set goes on with a rollback, but not with decorations or restarts.
        let may_start = self.desired.may_start_updates
            && (!is_paused || instance.target.revision != pod.variant.revision);
        let is_postponed = !may_start && instance.target != pod.variant;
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
        let is_idle = matches!(action, Action::None);
        let restart = is_idle.then(|| self.due_restart(instance, pod)).flatten();
        let has_begun = instance.operation().is_some() || instance.entry.replacement.is_some();
        let action = match restart {
            Some(restart) if may_start || has_begun => self.restart(pod, &restart),
            Some(_) => return self.postponed(),
            None if is_idle && is_postponed => return self.postponed(),
            None => action,
        };
        let data_loss = self.data_loss(&action, instance, pod);
        let refusal = self.recent_refusal(&action, instance, pod);
        data_loss.or(refusal).map_or(action, Action::Blocked)
    }

    fn postponed(&self) -> Action {
        let why = if self.desired.inputs.set.spec.paused {
            "its update waits, because the set is paused"
        } else if self.desired.spec.errors.is_empty() && self.desired.is_template_stored {
            "its update waits, because the rollout is stopped"
        } else {
            "its update waits until the spec is valid and the template has passed a dry run"
        };
        Action::wait(reasons::UPDATING, why)
    }

    /// A restart waits until the pod's last update is over.
    fn due_restart(&self, instance: &Instance, pod: &Pod) -> Option<Restart> {
        let inputs = self.desired.inputs;
        let is_settled = pod.progress.is_none() && pod.variant == instance.target;
        Restart::due(inputs.set, &pod.view, inputs.now).filter(|_| is_settled)
    }

    /// `spec.restartAt` follows the update policy. An OperationJob names its pod, so it keeps the pod if it can.
    fn restart(&self, pod: &Pod, restart: &Restart) -> Action {
        let variant = &pod.variant;
        let rendered = match (
            self.desired.spec.policy,
            self.desired.renderer.render(variant),
        ) {
            (_, Err(cause)) => return Action::Blocked(cause),
            (UpgradePolicy::Replace, _) if !restart.is_for_job => return self.replace(variant),
            (UpgradePolicy::Recreate, _) if !restart.is_for_job => {
                return self.recreate("it is to be restarted, and the policy is Recreate", variant);
            }
            (_, Ok(rendered)) => rendered,
        };
        match InPlaceChange::restart(&pod.view, &rendered.template, restart) {
            Ok(change) => match change.obstacle_in(&pod.view) {
                Some(why) => self.recreate(why, variant),
                None => Action::InPlace(Arc::new(change), None),
            },
            Err(why) => self.recreate(&why, variant),
        }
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
