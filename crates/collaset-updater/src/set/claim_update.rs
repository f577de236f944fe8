//! What an update does to a pod's PersistentVolumeClaims.
//!
//! A claim is patched where it can be. Where only a new claim would do, the update is held, unless
//! `claimUpdatePolicy` is `Recreate`.

use drover_core::{conditions::Cause, meta::MetaExt, pod::ClaimVolume};
use drover_runtime::Write;
use kube::core::Selector;
use serde_json::{Value, json};

use super::{claim_template, claims::Claims, render::Rendered};
use crate::{
    claim::{Claim, EXPANSION_REFUSED, Fit},
    pod::Pod,
    revision::{Blueprint, ClaimTemplate, History},
};

const CLAIM_UPDATE_HELD: &str = "ClaimUpdateHeld";

/// The cause of a held update. The way out comes first, since a long answer from the API server is cut.
pub(super) fn held(why: &str) -> Cause {
    let way_out = "revert the change, or set spec.claimUpdatePolicy to Recreate to get new, empty PVCs";
    Cause::new(CLAIM_UPDATE_HELD, format!("the update is held to keep the data ({way_out}): {why}"))
}

pub(super) enum ClaimUpdate {
    None,
    /// These writes come before the pod's own update.
    Patch(Vec<Write>),
    /// Why the pod needs a new claim.
    NewClaim(String),
}

/// Compares a set's claims with the templates of its updated revision.
pub(super) struct ClaimUpdater<'a> {
    pub(super) claims: &'a Claims,
    pub(super) history: &'a History,
    pub(super) selector: &'a Selector,
    /// The set is going back to the last revision that all its pods had.
    pub(super) is_rollback: bool,
}

impl ClaimUpdater<'_> {
    pub(super) fn fit(&self, claim: &Claim, template: &ClaimTemplate) -> Fit {
        if self.claims.may_recreate && claim.annotation(EXPANSION_REFUSED) == Some(&template.hash) {
            return Fit::Incompatible("cannot be expanded".into());
        }
        claim.fit(template, self.history, self.is_rollback)
    }

    /// What the claims that the pod of `id` mounts need, to be as `blueprint` asks.
    pub(super) fn for_pod(&self, id: i64, pod: &Pod, blueprint: &Blueprint) -> ClaimUpdate {
        let mut writes = Vec::new();
        for template in &blueprint.claims {
            let Some(claim) = self.claims.mounted_as(id, pod, &template.name) else { continue };
            match self.fit(claim, template) {
                Fit::Exact => {}
                Fit::Patchable => writes.extend(self.patch(id, claim, template)),
                Fit::Incompatible(why) => {
                    return ClaimUpdate::NewClaim(format!("PVC {} {why}", claim.name()));
                }
            }
        }
        if writes.is_empty() { ClaimUpdate::None } else { ClaimUpdate::Patch(writes) }
    }

    fn patch(&self, id: i64, claim: &Claim, template: &ClaimTemplate) -> Option<Write> {
        let render = |template| claim_template::render(&self.claims.set, self.selector, template, id);
        let patch =
            claim_template::patch(claim, claim.source(self.history).map(render).as_ref(), &render(template))?;
        let expands = !patch["spec"].is_null();
        let message = format!("Patched PVC {} to match its template", claim.name());
        let write = Write::patch(claim, patch).announce("UpdatedPVC", message);
        if !(expands && self.claims.may_recreate) {
            return Some(write);
        }
        let note = json!({"metadata": {"annotations": {EXPANSION_REFUSED: template.hash}}});
        Some(write.if_refused(Write::patch(claim, note), |_, _| ()))
    }

    /// Whether the next pod of `id` would keep its claims if it were made from `new` rather than `old`.
    pub(super) fn carries_over(&self, id: i64, old: &Blueprint, new: &Blueprint) -> bool {
        old.claims.iter().all(|template| {
            let successor = new.claims.iter().find(|successor| successor.name == template.name);
            self.claims.best(id, template, self.history, |_| true).is_none_or(|claim| {
                successor.is_some_and(|successor| !matches!(self.fit(claim, successor), Fit::Incompatible(_)))
            })
        })
    }

    /// A claim of `pod` that a `successor` would not mount. `id` is the successor's, or `None` for a new id.
    /// `own` is what the pod was made from, if that is known.
    pub(super) fn left_behind<'p>(
        &self,
        pod: &'p Pod,
        own: Option<&Blueprint>,
        successor: &Rendered,
        id: Option<i64>,
    ) -> Option<&'p str> {
        let has_template =
            |blueprint: &Blueprint, name: &str| blueprint.claims.iter().any(|template| template.name == name);
        let volumes = successor.template.spec.get("volumes").and_then(Value::as_array);
        let is_left_behind = |volume: &&ClaimVolume| {
            let is_gone =
                self.claims.get(&volume.claim_name).map_or(!pod.view.is_scheduled(), Claim::is_terminating);
            if is_gone {
                return false;
            }
            if has_template(&successor.blueprint, &volume.name) {
                return id.and_then(|id| self.claims.mounted_as(id, pod, &volume.name)).is_none();
            }
            // A claim that the pod template names is the user's to change, as in a Deployment.
            let names_it = |other: &Value| other["persistentVolumeClaim"]["claimName"] == volume.claim_name;
            own.is_none_or(|own| has_template(own, &volume.name))
                && !volumes.into_iter().flatten().any(names_it)
        };
        pod.view.spec.claims.iter().find(is_left_behind).map(|volume| &*volume.claim_name)
    }
}
