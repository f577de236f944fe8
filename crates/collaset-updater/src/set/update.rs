//! How each pod gets to its target, and which may start now.

use std::{collections::HashMap, sync::Arc};

use drover_core::conditions::Cause;

use super::{
    render::Renderer,
    roster::{Course, Roster, Slot},
};
use crate::{api::UpgradePolicy, caches::Namespace, operation::UPDATE, revision::Variant, updater::InPlace};

impl Roster {
    pub(super) fn start_updates(&mut self, renderer: &Renderer<'_, impl Namespace>) {
        let policy = self.set.spec.update_strategy.pod_upgrade_policy;
        let mut router = Router { policy, renderer, known: HashMap::new(), warnings: Vec::new() };
        let mut down = self.slots.values().filter(|slot| slot.stays() && is_down(slot)).count();
        let is_stale = |slot: &Slot| slot.live().is_some_and(|pod| pod.variant != slot.target);
        let mut order = if self.slots.values().any(is_stale) {
            self.update_order()
        } else {
            self.slots.keys().copied().collect()
        };
        // What has been recorded goes first, or the choice could change between the record and the deed.
        order
            .sort_by_cached_key(|id| self.slots.get(id).is_none_or(|slot| slot.entry.variant != slot.target));

        for id in order {
            let replacement = self.slots.get(&id).and_then(|slot| self.slots.get(&slot.entry.replacement?));
            let replacement = replacement.map(|new| new.entry.variant.clone());
            let Some(slot) =
                self.slots.get_mut(&id).filter(|slot| slot.stays() && matches!(slot.course, Course::Rest))
            else {
                continue;
            };
            let Some(pod) = slot.live().cloned() else { continue };
            let is_held_back = self.revisions.is_frozen && slot.target != pod.variant;
            if is_held_back {
                slot.target = replacement.unwrap_or_else(|| slot.entry.variant.clone());
            }
            let refusal = pod.progress.as_ref().and_then(|progress| progress.refusal(self.now));
            let course = match refusal {
                _ if slot.is_doomed() => Course::Rest,
                _ if slot.is_to_be_replaced_by_hand() => router.replace(&slot.target),
                _ if pod.variant != slot.target => router.route(
                    &pod.variant,
                    &slot.target,
                    pod.progress.as_ref().is_some_and(|progress| progress.is_unsent()),
                ),
                Some(why) => router.recreate(why, &slot.target),
                None if is_held_back => Course::Wait(Cause::new("Updating", "no update starts at present")),
                None => Course::Rest,
            };

            let is_limited = match &course {
                Course::InPlace(change, _) => !change.is_instant(),
                Course::Recreate(..) => true,
                Course::Replace => !slot.is_to_be_replaced_by_hand(),
                _ => false,
            };
            let has_begun = slot.operation().is_some() || pod.progress.is_some() || slot.is_paired();
            let others_down = down - usize::from(is_down(slot));
            slot.course = if !is_limited
                || has_begun
                || !pod.view.is_ready()
                || others_down < self.goal.max_unavailable
            {
                down = if is_limited { others_down + 1 } else { down };
                course
            } else {
                Course::Wait(Cause::new("Updating", "maxUnavailable is reached"))
            };

            let is_under_way = matches!(slot.course, Course::InPlace(..) | Course::Recreate(..));
            if !slot.is_doomed() {
                slot.entry.variant.clone_from(if is_under_way { &slot.target } else { &pod.variant });
                slot.entry.is_recreating = matches!(slot.course, Course::Recreate(..));
            }
        }
        self.warnings.extend(router.warnings);
    }
}

/// Whether it counts against `maxUnavailable`. A resize or a replacement does, since it may yet fail.
fn is_down(slot: &Slot) -> bool {
    slot.live().is_none_or(|pod| !pod.is_available() || pod.progress.is_some())
        || slot.operation() == Some(UPDATE)
        || slot.is_paired()
        || slot.is_doomed()
}

/// Compares each two variants once.
struct Router<'a, N> {
    policy: UpgradePolicy,
    renderer: &'a Renderer<'a, N>,
    known: HashMap<(Variant, Variant, bool), Course>,
    warnings: Vec<Cause>,
}

impl<N: Namespace> Router<'_, N> {
    /// `is_unsent` says that the pod has not got the amounts of `from`.
    fn route(&mut self, from: &Variant, to: &Variant, is_unsent: bool) -> Course {
        let key = (from.clone(), to.clone(), is_unsent);
        if let Some(course) = self.known.get(&key) {
            return course.clone();
        }
        let course = match self.policy {
            UpgradePolicy::Replace => self.replace(to),
            UpgradePolicy::Recreate => self.recreate("the policy is Recreate", to),
            UpgradePolicy::InPlaceIfPossible | UpgradePolicy::InPlaceOnly => {
                self.in_place(from, to, is_unsent)
            }
        };
        self.known.insert(key, course.clone());
        course
    }

    fn in_place(&mut self, from: &Variant, to: &Variant, is_unsent: bool) -> Course {
        let (old, new) = match (self.renderer.render(from), self.renderer.target(to)) {
            (Ok(old), Ok(new)) => (old, new),
            (_, Err(cause)) => return Course::Blocked(cause),
            (Err(cause), _) => {
                let course = self.recreate(&cause.message, to);
                self.warnings.push(cause);
                return course;
            }
        };
        if !old.blueprint.has_the_claims_of(&new.blueprint) {
            return self.recreate("spec.volumeClaimTemplates cannot change in place", to);
        }
        let possible = |change: InPlace| change.removal().filter(|_| !is_unsent).map_or(Ok(change), Err);
        match InPlace::between(&old.template, &new.template).and_then(possible) {
            Ok(change) => {
                Course::InPlace(Arc::new(change), (from.decorations() != to.decorations()).then_some(new))
            }
            Err(field) => self.recreate(&format!("the pod's {field} cannot change in place"), to),
        }
    }

    fn recreate(&self, why: &str, to: &Variant) -> Course {
        if self.policy == UpgradePolicy::InPlaceOnly {
            return Course::Blocked(Cause::new(
                "NotInPlace",
                format!("{why}, and the policy is InPlaceOnly"),
            ));
        }
        self.renderer
            .target(to)
            .map_or_else(Course::Blocked, |successor| Course::Recreate(why.into(), successor))
    }

    fn replace(&self, to: &Variant) -> Course {
        self.renderer.target(to).map_or_else(Course::Blocked, |_| Course::Replace)
    }
}
