//! How each pod gets to its target, and which may start now.

use std::{collections::HashMap, sync::Arc};

use drover_core::conditions::Cause;
use jiff::Timestamp;

use super::{
    claim_update::{self, ClaimUpdate, ClaimUpdater},
    render::Renderer,
    roster::{Course, Roster, Slot},
    update_checks::UpdateChecks,
};
use crate::{
    api::UpgradePolicy,
    caches::Namespace,
    operation::{Surroundings, UPDATE},
    pod::Pod,
    revision::Variant,
    updater::InPlace,
};

impl Roster {
    pub(super) fn start_updates(
        &mut self,
        renderer: &Renderer<'_, impl Namespace>,
        claims: &ClaimUpdater<'_>,
        surroundings: &Surroundings,
    ) {
        let mut down = self
            .slots
            .values()
            .filter(|slot| slot.stays() && is_down(slot))
            .count();
        let is_stale = |slot: &Slot| slot.live().is_some_and(|pod| pod.variant != slot.target);
        let mut order = if self.slots.values().any(is_stale) {
            self.update_order()
        } else {
            self.slots.keys().copied().collect()
        };
        // What has been recorded goes first, or the choice could change between the record and the deed.
        order.sort_by_cached_key(|id| {
            self.slots
                .get(id)
                .is_none_or(|slot| slot.entry.variant != slot.target)
        });
        let mut router = Router {
            policy: self.set.spec.update_strategy.pod_upgrade_policy,
            now: self.now,
            renderer,
            claims,
            checks: &mut self.update_checks,
            known: HashMap::new(),
            warnings: Vec::new(),
        };

        for id in order {
            let replacement = self
                .slots
                .get(&id)
                .and_then(|slot| self.slots.get(&slot.entry.replacement?));
            let replacement = replacement.map(|new| new.entry.variant.clone());
            let Some(slot) = self
                .slots
                .get_mut(&id)
                .filter(|slot| slot.stays() && matches!(slot.course, Course::Rest))
            else {
                continue;
            };
            let Some(pod) = slot.live().cloned() else {
                continue;
            };
            let is_held_back = self.revisions.is_frozen && slot.target != pod.variant;
            if is_held_back {
                slot.target = replacement.unwrap_or_else(|| slot.entry.variant.clone());
            }
            let course = if slot.is_doomed() {
                Course::Rest
            } else if slot.is_to_be_replaced_by_hand() {
                let course = router.replace(&slot.target);
                router.unless_held(course, id, slot, &pod)
            } else {
                let updates_claims =
                    !self.revisions.is_frozen && slot.target.revision == self.revisions.updated;
                match router.course(id, slot, &pod, updates_claims) {
                    Course::Rest if is_held_back => {
                        let why = if self.set.spec.paused {
                            "the set is paused"
                        } else {
                            "the spec is not accepted"
                        };
                        Course::Wait(Cause::new(
                            "Updating",
                            format!("its update waits, because {why}"),
                        ))
                    }
                    course => course,
                }
            };

            let is_limited = match &course {
                Course::InPlace(change, _) => !change.is_instant(),
                Course::Recreate(..) => true,
                Course::Replace => !slot.is_to_be_replaced_by_hand(),
                _ => false,
            };
            // A pod that a transition rule holds goes on serving, and must not keep other pods waiting.
            let is_limited = is_limited && !surroundings.is_held_by_rule(&pod);
            let has_begun = is_withdrawn(slot) || pod.progress.is_some() || slot.is_paired();
            let others_down = down - usize::from(is_down(slot));
            slot.course = if !is_limited
                || has_begun
                || (!pod.view.is_ready() && !self.is_rollout_stuck)
                || others_down < self.goal.max_unavailable
            {
                down = if is_limited { others_down + 1 } else { down };
                course
            } else {
                Course::Wait(Cause::new("Updating", "maxUnavailable is reached"))
            };

            let is_under_way = matches!(slot.course, Course::InPlace(..) | Course::Recreate(..));
            if !slot.is_doomed() && !matches!(slot.course, Course::AwaitDryRuns) {
                slot.entry.variant.clone_from(if is_under_way {
                    &slot.target
                } else {
                    &pod.variant
                });
                slot.entry.is_recreating = matches!(slot.course, Course::Recreate(..));
            }
        }
        self.warnings.extend(router.warnings);
    }
}

/// Whether the set has begun an operation on its pod, and the pod is leaving service or has left it.
fn is_withdrawn(slot: &Slot) -> bool {
    slot.operation().is_some() && slot.live().is_some_and(|pod| pod.lifecycle.is_withdrawn())
}

/// Whether it counts against `maxUnavailable`. A resize or a replacement does, since it may yet fail.
fn is_down(slot: &Slot) -> bool {
    slot.live()
        .is_none_or(|pod| !pod.is_available() || pod.progress.is_some())
        || (slot.operation() == Some(UPDATE) && is_withdrawn(slot))
        || slot.is_paired()
        || slot.is_doomed()
}

/// Chooses the way in which a pod is updated. It compares each two variants once.
struct Router<'a, N> {
    policy: UpgradePolicy,
    now: Timestamp,
    renderer: &'a Renderer<'a, N>,
    claims: &'a ClaimUpdater<'a>,
    checks: &'a mut UpdateChecks,
    known: HashMap<(Variant, Variant, bool), Course>,
    warnings: Vec<Cause>,
}

impl<N: Namespace> Router<'_, N> {
    /// The course of `pod`, which has `id`. Its claims come first, if it `updates_claims`.
    fn course(&mut self, id: i64, slot: &Slot, pod: &Pod, updates_claims: bool) -> Course {
        let (to, may_recreate) = (&slot.target, self.claims.claims.may_recreate);
        // A replacement that is under way has claims of its own.
        let updates_claims =
            updates_claims && !pod.view.spec.claims.is_empty() && slot.entry.replacement.is_none();
        let target = updates_claims
            .then(|| self.renderer.render(to).ok())
            .flatten();
        let course = match target.map_or(ClaimUpdate::None, |target| {
            self.claims.for_pod(id, pod, &target.blueprint)
        }) {
            ClaimUpdate::None => self.course_of_pod(pod, to),
            ClaimUpdate::Patch(writes) => Course::PatchClaims(writes),
            ClaimUpdate::NewClaim(why) if !may_recreate => {
                Course::Blocked(claim_update::held(&why))
            }
            _ if self.policy == UpgradePolicy::Replace => self.replace(to),
            ClaimUpdate::NewClaim(why) | ClaimUpdate::NewUnusedClaim(why) => {
                self.recreate(&why, to)
            }
        };
        self.unless_held(course, id, slot, pod)
    }

    fn course_of_pod(&mut self, pod: &Pod, to: &Variant) -> Course {
        let progress = pod.progress.as_ref();
        let course = match progress.and_then(|progress| progress.refusal(self.now)) {
            _ if pod.variant != *to => self.route(
                &pod.variant,
                to,
                progress.is_some_and(|progress| progress.is_unsent()),
            ),
            Some(why) => self.recreate(why, to),
            None => Course::Rest,
        };
        match &course {
            Course::InPlace(change, _) if !change.fits_containers_of(&pod.view) => {
                self.recreate("admission gives a new pod other containers", to)
            }
            _ => course,
        }
    }

    /// Holds a `course` that would cost the pod a claim, or whose last write the API server has just refused.
    fn unless_held(&mut self, course: Course, id: i64, slot: &Slot, pod: &Pod) -> Course {
        let (to, keeps_data) = (&slot.target, !self.claims.claims.may_recreate);
        let hold = match course {
            Course::Recreate(..) if keeps_data => self.held_for_data(pod, to, Some(id)),
            Course::Replace if keeps_data && slot.entry.replacement.is_none() => {
                self.held_for_data(pod, to, None)
            }
            _ => None,
        };
        let drains = matches!(course, Course::InPlace(..) | Course::Recreate(..));
        let refusal = drains
            .then(|| self.checks.refusal(&pod.variant, to, self.now))
            .flatten();
        hold.or(refusal).map_or(course, Course::Blocked)
    }

    /// Why `pod` must not give way to a pod of `to` under `id`, or with `None` under a new id.
    fn held_for_data(&self, pod: &Pod, to: &Variant, id: Option<i64>) -> Option<Cause> {
        let own = self.renderer.render(&pod.variant).ok();
        let own = own.as_ref().map(|own| &*own.blueprint);
        let claim = self
            .claims
            .left_behind(pod, own, &*self.renderer.render(to).ok()?, id)?;
        let successor = if id.is_some() {
            "its successor"
        } else {
            "its replacement under a new id"
        };
        Some(claim_update::held(&format!(
            "{successor} would not mount PVC {claim}"
        )))
    }

    /// `is_unsent` says that the pod has not got the amounts of `from`.
    fn route(&mut self, from: &Variant, to: &Variant, is_unsent: bool) -> Course {
        let key = (from.clone(), to.clone(), is_unsent);
        if let Some(course) = self.known.get(&key) {
            return course.clone();
        }
        let course = match self.policy {
            UpgradePolicy::Replace => self.replace(to),
            UpgradePolicy::Recreate => self.recreate("the policy is Recreate", to),
            // Under an unknown policy no update starts, and this only ends those that are under way.
            UpgradePolicy::InPlaceIfPossible
            | UpgradePolicy::InPlaceOnly
            | UpgradePolicy::Unknown => self.in_place(from, to, is_unsent),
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
        if !old.blueprint.has_the_claim_names_of(&new.blueprint) {
            return self.recreate("a claim template cannot be added or removed in place", to);
        }
        let change = match InPlace::between(&old.template, &new.template) {
            Ok(change) => match self.checks.admission((from, to), &change, [&old, &new]) {
                Some(admission) => admission.apply(change),
                None => return Course::AwaitDryRuns,
            },
            Err(field) => Err(field),
        };
        let possible = |change: InPlace| {
            change
                .removal()
                .filter(|_| !is_unsent)
                .map_or(Ok(change), Err)
        };
        match change.and_then(possible) {
            Ok(change) => Course::InPlace(
                Arc::new(change),
                (from.decorations() != to.decorations()).then_some(new),
            ),
            Err(field) => self.recreate(&format!("the pod's {field} cannot change in place"), to),
        }
    }

    fn recreate(&self, why: &str, to: &Variant) -> Course {
        if matches!(
            self.policy,
            UpgradePolicy::InPlaceOnly | UpgradePolicy::Unknown
        ) {
            return Course::Blocked(Cause::new(
                "NotInPlace",
                format!("{why}, and the policy is InPlaceOnly"),
            ));
        }
        self.renderer
            .target(to)
            .map_or_else(Course::Blocked, |successor| {
                Course::Recreate(why.into(), successor)
            })
    }

    fn replace(&self, to: &Variant) -> Course {
        self.renderer
            .target(to)
            .map_or_else(Course::Blocked, |_| Course::Replace)
    }
}
