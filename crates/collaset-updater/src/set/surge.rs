//! Runs extra pods while a CollaSet's updates take other pods out of service, up to `maxSurge`.
//!
//! A surge pod belongs to an [`Instance`] of its own, which does not count toward `replicas`. It is never updated,
//! and is scaled in when the updates are over. So the replicas keep their ids, and are still updated in place.

use super::{
    inputs::Desired,
    instances::{Instance, Instances},
    scale,
    update_limits::is_unavailable,
};
use crate::model::revision::Variant;

pub(super) fn sync(instances: &mut Instances, desired: &Desired<'_>) {
    let (inputs, spec) = (desired.inputs, &desired.spec.update);
    // A surge pod must not widen a canary.
    let is_canary = desired.partition > 0 || desired.is_in_step || spec.is_by_label;
    let revision = if is_canary {
        &desired.current
    } else {
        &desired.updated
    };
    let is_down = |instance: &Instance| is_unavailable(instance, inputs);
    let needed = instances
        .staying()
        .filter(|it| it.awaits_downtime || is_down(it))
        .count();
    let is_any_down = instances.staying().any(is_down);
    let variant = |instance: &Instance| {
        let source = if is_canary {
            instance.variant()
        } else {
            &instance.target
        };
        source.with_revision(revision)
    };
    let waiting = instances
        .staying()
        .filter(|instance| instance.awaits_downtime);
    let wanted: Vec<Variant> = waiting.take(spec.max_surge).map(variant).collect();
    // A pod that does not serve may never start, so it stays only if a new one would be the same.
    let is_wanted = |instance: &Instance| match instance.variant() {
        own if instance.is_serving(inputs) => {
            is_any_down || [revision, &desired.current].contains(&&own.revision)
        }
        own => wanted.contains(own) || (wanted.is_empty() && own.revision == *revision),
    };
    // An invalid strategy must not take away the pods that stand in for others.
    let max_surge = if desired.spec.may_update {
        spec.max_surge
    } else {
        usize::MAX
    };

    let is_surge = |instance: &&Instance| instance.entry.is_surge && !instance.is_scaled_in();
    let mut existing = Vec::from_iter(instances.iter().filter(is_surge));
    existing.sort_by_key(|it| {
        (
            !is_wanted(it),
            it.operation().is_some(),
            !it.is_serving(inputs),
        )
    });
    let kept = existing
        .iter()
        .filter(|it| is_wanted(it))
        .count()
        .min(needed)
        .min(max_surge);
    let surplus = Vec::from_iter(existing[kept..].iter().map(|instance| instance.id));

    let missing = wanted.into_iter().skip(existing.len());

    for id in surplus {
        if let Some(instance) = instances.get_mut(id) {
            instance.is_surplus = true;
            scale::scale_in(instance, desired);
        }
    }
    for variant in missing {
        // A surge pod must not mount another pod's data.
        instances
            .allocate(&variant, |id| !inputs.pvcs.has_id(id))
            .entry
            .is_surge = true;
    }
}
