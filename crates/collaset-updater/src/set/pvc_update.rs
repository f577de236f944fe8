//! What an update does to a pod's PersistentVolumeClaims.
//!
//! A PVC is patched where it can be. Where only a new PVC would do, the update is held, unless
//! `claimUpdatePolicy` is `Recreate`.

use drover_core::{conditions::Cause, meta::MetaExt, pod::PvcVolume};
use drover_runtime::Write;
use serde_json::{Value, json};

use super::{pvc_template, pvcs::Pvcs, spec::ValidatedSpec};
use crate::{
    model::{
        pod::Pod,
        pod_template::RenderedTemplate,
        pvc::{EXPANSION_REFUSED, Pvc, TemplateMatch},
        revision::{History, PvcTemplate, SetTemplates},
    },
    reasons,
};

/// The cause of a held update. The remedy comes first, because a long message is truncated.
pub(super) fn held(why: &str) -> Cause {
    let remedy =
        "revert the change, or set spec.claimUpdatePolicy to Recreate to get new, empty PVCs";
    Cause::new(
        reasons::CLAIM_UPDATE_HELD,
        format!("the update is held to keep the data ({remedy}): {why}"),
    )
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
    /// The pod needs a new PVC in place of one that may hold data, for this reason.
    NewPvc(String),
    /// The pod needs a new PVC in place of an unused one, such as one with a mistyped storage
    /// class.
    NewUnusedPvc(String),
}

/// Whether `pod` cannot have written any data to `pvc`. `None` stands for a PVC that is not cached.
fn is_unused(pvc: Option<&Pvc>, pod: &Pod) -> bool {
    !pod.view.is_scheduled() && !pvc.is_some_and(Pvc::has_been_bound)
}

/// Compares a set's PVCs with the templates of its updated revision.
pub(super) struct PvcUpdater<'a> {
    pub(super) pvcs: &'a Pvcs,
    pub(super) history: &'a History<'a>,
    pub(super) spec: &'a ValidatedSpec,
    /// The updated revision is the last that all pods had, as in a rollback.
    pub(super) updated_is_current: bool,
}

impl PvcUpdater<'_> {
    pub(super) fn compare(&self, pvc: &Pvc, template: &PvcTemplate) -> TemplateMatch {
        if self.pvcs.may_recreate && pvc.annotation(EXPANSION_REFUSED) == Some(&template.hash) {
            return TemplateMatch::Incompatible("cannot be expanded".into());
        }
        pvc.compare(template, self.history, self.updated_is_current)
    }

    /// What the PVCs that `pod` mounts need in order to match `templates`.
    pub(super) fn for_pod(&self, id: i64, pod: &Pod, templates: &SetTemplates) -> PvcUpdate {
        let (mut writes, mut unused) = (Vec::new(), None);
        for template in &templates.pvcs {
            let Some(pvc) = self.pvcs.mounted_as(id, pod, &template.name) else {
                continue;
            };
            match self.compare(pvc, template) {
                TemplateMatch::Exact => {}
                TemplateMatch::Patchable => writes.extend(self.patch(id, pvc, template)),
                TemplateMatch::Incompatible(why) if is_unused(Some(pvc), pod) => {
                    unused = Some(format!("PVC {} {why}", pvc.name()))
                }
                TemplateMatch::Incompatible(why) => {
                    return PvcUpdate::NewPvc(format!("PVC {} {why}", pvc.name()));
                }
            }
        }
        if writes.is_empty() {
            unused.map_or(PvcUpdate::None, PvcUpdate::NewUnusedPvc)
        } else {
            PvcUpdate::Patch(writes)
        }
    }

    fn patch(&self, id: i64, pvc: &Pvc, template: &PvcTemplate) -> Option<PvcPatch> {
        let render = |template| pvc_template::render(&self.pvcs.set, self.spec, template, id);
        let patch = pvc_template::patch(
            pvc,
            pvc.source(self.history).map(render).as_ref(),
            &render(template),
        )?;
        let expands = !patch["spec"].is_null();
        let message = format!("Patched PVC {} to match its template", pvc.name());
        let write = Write::patch(pvc, patch)
            .tagged("template")
            .with_event(reasons::UPDATED_PVC, message);
        let refusal = json!({"metadata": {"annotations": {EXPANSION_REFUSED: template.hash}}});
        let fallback = (expands && self.pvcs.may_recreate).then(|| Write::patch(pvc, refusal));
        Some(PvcPatch { write, fallback })
    }

    /// Whether the next pod of `id` would keep its PVCs if it were made from `new` rather than
    /// `old`.
    pub(super) fn keeps_pvcs(&self, id: i64, old: &SetTemplates, new: &SetTemplates) -> bool {
        let volumes = old
            .pod
            .spec
            .get("volumes")
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        let mut by_name = volumes
            .filter(|volume| volume["persistentVolumeClaim"].is_object())
            .filter_map(|volume| volume["name"].as_str());
        if by_name.any(|volume| new.has_pvc(volume) && !old.has_pvc(volume)) {
            return false;
        }
        old.pvcs.iter().all(|template| {
            let successor = new
                .pvcs
                .iter()
                .find(|successor| successor.name == template.name);
            self.pvcs
                .best(id, template, self.history, |_| true)
                .is_none_or(|pvc| {
                    successor.is_some_and(|successor| {
                        !matches!(self.compare(pvc, successor), TemplateMatch::Incompatible(_))
                    })
                })
        })
    }

    /// A PVC of `pod` that `successor` would not mount. `id` is the successor's instance id, or
    /// `None` for a new instance. `own` are the templates of `pod`, if they are known.
    pub(super) fn unmounted_by_successor<'p>(
        &self,
        pod: &'p Pod,
        own: Option<&SetTemplates>,
        successor: &RenderedTemplate,
        id: Option<i64>,
    ) -> Option<&'p str> {
        let volumes = successor
            .template
            .spec
            .get("volumes")
            .and_then(Value::as_array);
        let is_unmounted = |volume: &&PvcVolume| {
            let pvc = self.pvcs.get(&volume.claim_name);
            if pvc.is_some_and(Pvc::is_terminating) || is_unused(pvc, pod) {
                return false;
            }
            if successor.source.has_pvc(&volume.name) {
                return id
                    .and_then(|id| self.pvcs.mounted_as(id, pod, &volume.name))
                    .is_none();
            }
            // The user may change a PVC that the pod template mounts by name, as in a Deployment.
            let mounts_it =
                |other: &Value| other["persistentVolumeClaim"]["claimName"] == volume.claim_name;
            own.is_none_or(|own| own.has_pvc(&volume.name))
                && !volumes.into_iter().flatten().any(mounts_it)
        };
        pod.view
            .spec
            .claims
            .iter()
            .find(is_unmounted)
            .map(|volume| &*volume.claim_name)
    }
}
