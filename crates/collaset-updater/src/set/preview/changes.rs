//! Describes the actions of a CollaSet's instances as changes to pods and PVCs.

use drover_api::collaset::keys;
use drover_core::meta::MetaExt;
use drover_runtime::Verb;
use serde::Serialize;
use serde_json::Value;

use crate::{
    model::{context::EntryChanges, pod::instance_id, pvc::Pvc},
    set::{
        create::existing_pvc,
        inputs::Desired,
        instances::{Action, Instance, Instances},
        pvc_writes,
        writes::Writes,
    },
};

/// What would happen to a pod or a PVC. Of two effects on one object, the later one here is reported.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Effect {
    /// It stays as it is.
    Keep,
    /// Its metadata, or a PVC's size, is patched.
    Patch,
    /// The pod's CPU or memory changes while it serves.
    Resize,
    /// The pod leaves service, and some of its containers are restarted.
    Restart,
    /// The pod is deleted, and a new one is created.
    Recreate,
    /// A new pod is created, and then this one is deleted.
    Replace,
    /// It is new.
    Create,
    /// It is deleted.
    Delete,
    /// The PVC stays, but no pod mounts it any more.
    Retain,
    /// The pod joins the set.
    Adopt,
    /// The pod leaves the set, and keeps running.
    Exclude,
    /// The controller would not do what the spec asks.
    Blocked,
}

/// The prediction for one object.
#[derive(Clone, Debug, Serialize)]
pub struct Change {
    /// `Pod` or `PersistentVolumeClaim`.
    pub kind: &'static str,
    /// The name. It is empty for an object that is yet to be created.
    pub name: String,
    /// The instance ID of the pod.
    pub id: i64,
    /// What would happen.
    pub effect: Effect,
    /// The fields or the rule that cause the effect.
    pub cause: String,
}

pub(super) const POD: &str = "Pod";
pub(super) const PVC: &str = "PersistentVolumeClaim";

pub(super) fn of_all(instances: &Instances, desired: &Desired<'_>) -> Vec<Change> {
    let with_pods = instances
        .iter()
        .filter(|it| it.pod.is_some() || matches!(it.action, Action::Create(_)));
    let mut changes = Vec::from_iter(with_pods.flat_map(|instance| changes_of(instance, desired)));

    // PVCs that no pod mounts can be deleted too.
    let (pvcs, mut writes) = (&desired.inputs.pvcs, Writes::default());
    pvc_writes::add_instances(&mut writes, desired, instances, &EntryChanges::new());
    let leaving = instances
        .iter()
        .filter(|it| matches!(it.action, Action::ScaleIn | Action::Replace));
    writes
        .pvcs
        .extend(leaving.flat_map(|instance| pvcs.scale_in_deletions(instance.id)));
    for write in writes
        .pvcs
        .iter()
        .filter(|write| write.verb() == Verb::Delete)
    {
        let name = write.name();
        if changes.iter().all(|it| (it.kind, &*it.name) != (PVC, name)) {
            let id = pvcs.get(name).and_then(instance_id).unwrap_or_default();
            changes.push(Change {
                kind: PVC,
                name: name.to_owned(),
                id,
                effect: Effect::Delete,
                cause: "whenScaled is Delete".into(),
            });
        }
    }
    changes.sort_by_key(|change| change.id);
    changes
}

/// The change of the instance's pod, and those of its PVCs.
fn changes_of(instance: &Instance, desired: &Desired<'_>) -> Vec<Change> {
    let (set, pvcs) = (desired.inputs.set, &desired.inputs.pvcs);
    let change = |kind, name: &str, effect, cause: &str| Change {
        kind,
        name: name.to_owned(),
        id: instance.id,
        effect,
        cause: cause.to_owned(),
    };
    let (effect, cause) = effect_on_pod(instance);
    let mut changes = vec![change(
        POD,
        instance.pod.as_ref().map_or("", |it| it.name()),
        effect,
        &cause,
    )];
    let mounted = instance.pod.iter().flat_map(|pod| pvcs.mounted_by(pod));
    let mut unused: Vec<&Pvc> = mounted
        .map(|(_, pvc)| pvc)
        .filter(|it| pvcs.is_owned(it))
        .collect();
    if let Action::Create(next) | Action::Recreate(_, next) = &instance.action {
        for template in &next.source.pvcs {
            let existing = existing_pvc(desired, instance, template);
            unused.retain(|pvc| Some(pvc.name()) != existing.map(MetaExt::name));
            changes.push(match existing {
                Some(pvc) => change(PVC, pvc.name(), Effect::Keep, ""),
                None => change(
                    PVC,
                    "",
                    Effect::Create,
                    &format!("it is empty, from the template {}", template.name),
                ),
            });
        }
    }
    let (effect, cause) = match effect {
        Effect::Recreate if instance.is_marked_for_deletion() => (Effect::Keep, ""),
        Effect::Recreate if !pvcs.may_recreate => (Effect::Retain, "claimUpdatePolicy is Patch"),
        Effect::Recreate | Effect::Replace | Effect::Delete if set.retains_pvcs_when_scaled() => {
            (Effect::Retain, "whenScaled is Retain")
        }
        Effect::Recreate | Effect::Replace | Effect::Delete => {
            (Effect::Delete, "whenScaled is Delete")
        }
        _ => (Effect::Keep, ""),
    };
    changes.extend(
        unused
            .iter()
            .map(|pvc| change(PVC, pvc.name(), effect, cause)),
    );
    changes
}

pub(super) fn effect_on_pod(instance: &Instance) -> (Effect, String) {
    let (effect, cause) = match &instance.action {
        Action::ScaleIn => (Effect::Delete, "spec.replicas"),
        _ if instance.is_marked_for_deletion() => (Effect::Recreate, "its deletion is requested"),
        Action::InPlace(change, _) => {
            let effect = match (change.restarts(), change.is_metadata_only()) {
                (true, _) => Effect::Restart,
                (false, false) => Effect::Resize,
                (false, true) => Effect::Patch,
            };
            if instance.variant() == &instance.target {
                return (effect, "a restart is requested".into());
            }
            return (effect, change.fields().join(", "));
        }
        Action::Recreate(why, _) => (Effect::Recreate, &**why),
        Action::Replace if instance.is_replacement_requested() => {
            (Effect::Replace, "its replacement is requested")
        }
        Action::Replace => (Effect::Replace, "the policy is Replace"),
        Action::Create(_) if instance.entry.origin.is_some() => {
            (Effect::Create, "it replaces another pod")
        }
        Action::Create(_) => (Effect::Create, "spec.replicas"),
        Action::Adopt => (Effect::Adopt, ""),
        Action::Exclude => (Effect::Exclude, ""),
        Action::Blocked(cause) => (Effect::Blocked, &*cause.message),
        Action::Wait(cause) => (Effect::Keep, &*cause.message),
        _ if instance.stays() && !instance.is_in_rollout => {
            (Effect::Keep, "byPartition or byLabel leaves it out")
        }
        Action::None | Action::AwaitDryRuns | Action::PatchPvcs(_) => (Effect::Keep, ""),
    };
    (effect, cause.to_owned())
}

/// The fields that a `patch` of a PVC changes.
pub(super) fn patched_fields(patch: &Value) -> String {
    let mut fields = Vec::new();
    if !patch["spec"].is_null() {
        fields.push("spec.resources.requests.storage".to_owned());
    }
    for part in ["labels", "annotations"] {
        let keys = patch["metadata"][part]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| key);
        let changed = keys.filter(|key| *key != keys::PVC_TEMPLATE_HASH_LABEL);
        fields.extend(changed.map(|key| format!("metadata.{part}[{key:?}]")));
    }
    fields.join(", ")
}
