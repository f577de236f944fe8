//! Decides what a change of a CollaSet's `volumeClaimTemplates` does to the PVCs of a pod.
//!
//! A PVC is patched if a patch can make it match its template. If only a new PVC can match, the
//! pod's update is blocked, unless `claimUpdatePolicy` is `Recreate`. The `id` in this file is the
//! id of a replica, which the replica's pod and PVCs have as a label.

use drover_core::{conditions::Cause, meta::MetaExt, pod::PvcVolume};
use drover_runtime::{Write, template::PodTemplate};
use serde_json::Value;

use super::{inputs::Desired, pvc_template, pvcs::pvc_volumes};
use crate::{
    model::{
        pod::Pod,
        pvc::{EXPANSION_REFUSED_ANNOTATION, Pvc, TemplateMatch},
        revision::{PvcTemplate, Variant},
    },
    reasons,
};

/// The cause of an update that is blocked because it would lose data. The remedy comes first,
/// because a long message is truncated.
pub(super) fn data_loss_cause(why: &str) -> Cause {
    let remedy =
        "revert the change, or set spec.claimUpdatePolicy to Recreate to get new, empty PVCs";
    let message = format!("the update is held to keep the data ({remedy}): {why}");
    Cause::new(reasons::CLAIM_UPDATE_HELD, message)
}

/// A patch that makes a PVC match its template.
#[derive(Clone)]
pub(super) struct PvcPatch {
    pub(super) write: Write,
    /// The write to send if the API server refuses the patch. The pod then gets a new PVC.
    pub(super) fallback: Option<Write>,
}

pub(super) enum PvcUpdate {
    None,
    /// These writes come before the pod's own update.
    Patch(Vec<PvcPatch>),
    /// The pod needs a new PVC in place of one that may hold data. The text says why.
    NewPvc(String),
    /// The pod needs a new PVC in place of one that holds no data, such as a PVC with a mistyped
    /// storage class. The text says why.
    NewUnusedPvc(String),
}

/// Whether `pod` cannot have written any data to `pvc`. `None` stands for a PVC that is not cached.
fn is_unused(pvc: Option<&Pvc>, pod: &Pod) -> bool {
    !pod.view.is_scheduled() && !pvc.is_some_and(Pvc::has_been_bound)
}

fn volumes(template: &PodTemplate) -> impl Iterator<Item = &Value> {
    let volumes = template.spec.get("volumes").and_then(Value::as_array);
    volumes.into_iter().flatten()
}

fn compare(desired: &Desired<'_>, pvc: &Pvc, template: &PvcTemplate) -> TemplateMatch {
    let inputs = desired.inputs;
    if inputs.pvcs.may_recreate
        && pvc.annotation(EXPANSION_REFUSED_ANNOTATION) == Some(&template.hash)
    {
        return TemplateMatch::Incompatible("cannot be expanded".into());
    }
    pvc.compare(template, &inputs.history, desired.updated_is_current)
}

/// Whether no patch can make `pvc` match `template`.
pub(super) fn is_incompatible(desired: &Desired<'_>, pvc: &Pvc, template: &PvcTemplate) -> bool {
    let comparison = compare(desired, pvc, template);
    matches!(comparison, TemplateMatch::Incompatible(_))
}

/// What the PVCs that `pod` mounts need in order to match the templates of `target`.
pub(super) fn for_pod(desired: &Desired<'_>, id: i64, pod: &Pod, target: &Variant) -> PvcUpdate {
    let Ok(target) = desired.renderer.render(target) else {
        return PvcUpdate::None;
    };
    let (mut patches, mut unused) = (Vec::new(), None);
    for template in &target.source.pvcs {
        let Some(pvc) = desired.inputs.pvcs.mounted_as(id, pod, &template.name) else {
            continue;
        };
        match compare(desired, pvc, template) {
            TemplateMatch::Exact => {}
            TemplateMatch::Patchable => patches.extend(patch(desired, id, pvc, template)),
            TemplateMatch::Incompatible(why) => {
                let why = format!("PVC {} {why}", pvc.name());
                if !is_unused(Some(pvc), pod) {
                    return PvcUpdate::NewPvc(why);
                }
                unused = Some(why);
            }
        }
    }
    if patches.is_empty() {
        unused.map_or(PvcUpdate::None, PvcUpdate::NewUnusedPvc)
    } else {
        PvcUpdate::Patch(patches)
    }
}

fn patch(desired: &Desired<'_>, id: i64, pvc: &Pvc, template: &PvcTemplate) -> Option<PvcPatch> {
    let inputs = desired.inputs;
    let render = |template| pvc_template::render(inputs.set, &desired.spec, template, id);
    let old = pvc.source(&inputs.history).map(render);
    let patch = pvc_template::patch(pvc, old.as_ref(), &render(template))?;
    let has_fallback = !patch["spec"].is_null() && inputs.pvcs.may_recreate;
    let message = format!("Patched PVC {} to match its template", pvc.name());
    let write = Write::patch(pvc, patch).tagged("template");
    Some(PvcPatch {
        write: write.with_event(reasons::UPDATED_PVC, message),
        fallback: has_fallback
            .then(|| Write::annotate(pvc, EXPANSION_REFUSED_ANNOTATION, Some(&template.hash))),
    })
}

/// Whether the next pod of `id` may have the updated revision instead of `revision`. It may if it
/// would mount the same PVCs, or if `claimUpdatePolicy` allows new ones.
pub(super) fn allows_update(desired: &Desired<'_>, id: i64, revision: &str) -> bool {
    let (pvcs, history) = (&desired.inputs.pvcs, &desired.inputs.history);
    if pvcs.may_recreate {
        return true;
    }
    let templates = [revision, &desired.updated].map(|name| history.set_templates(name));
    let [Some(old), Some(new)] = templates else {
        return true;
    };
    // A new PVC template would take the place of a PVC that the old pod template mounts by name.
    let replaces_named_pvc = volumes(&old.pod)
        .filter(|volume| volume["persistentVolumeClaim"].is_object())
        .filter_map(|volume| volume["name"].as_str())
        .any(|volume| new.has_pvc(volume) && !old.has_pvc(volume));
    let keeps_pvc = |template: &PvcTemplate| {
        let new_template = new.pvcs.iter().find(|new| new.name == template.name);
        let is_kept =
            |pvc: &&Pvc| new_template.is_some_and(|new| !is_incompatible(desired, pvc, new));
        pvcs.candidates(id, template, history)
            .first()
            .is_none_or(is_kept)
    };
    !replaces_named_pvc && old.pvcs.iter().all(keeps_pvc)
}

/// The name of a PVC of `pod` that may hold data, and that a new pod of `target` would not mount.
/// `id` is the new pod's id, or `None` if that pod gets a new id.
pub(super) fn lost_pvc<'p>(
    desired: &Desired<'_>,
    pod: &'p Pod,
    target: &Variant,
    id: Option<i64>,
) -> Option<&'p str> {
    let pvcs = &desired.inputs.pvcs;
    let old = desired.renderer.render(&pod.variant).ok();
    let new = desired.renderer.render(target).ok()?;
    let is_lost = |volume: &&PvcVolume| {
        let (name, pvc) = (&volume.name, pvcs.get(&volume.claim_name));
        if pvc.is_some_and(Pvc::is_terminating) || is_unused(pvc, pod) {
            return false;
        }
        if new.source.has_pvc(name) {
            return id.is_none_or(|id| pvcs.mounted_as(id, pod, name).is_none());
        }
        // The user may change a PVC that the pod template mounts by name, as in a Deployment.
        old.as_ref().is_none_or(|old| old.source.has_pvc(name))
            && !volumes(&new.template)
                .any(|other| other["persistentVolumeClaim"]["claimName"] == volume.claim_name)
    };
    Some(&pvc_volumes(pod).find(is_lost)?.claim_name)
}
