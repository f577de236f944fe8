//! What an update does to a pod's PersistentVolumeClaims.
//!
//! A claim is patched where it can be. Where only a new claim would do, the update is held, unless
//! `claimUpdatePolicy` is `Recreate`.

use drover_core::{conditions::Cause, meta::MetaExt, pod::PvcVolume};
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
    let way_out =
        "revert the change, or set spec.claimUpdatePolicy to Recreate to get new, empty PVCs";
    Cause::new(
        CLAIM_UPDATE_HELD,
        format!("the update is held to keep the data ({way_out}): {why}"),
    )
}

pub(super) enum ClaimUpdate {
    None,
    /// These writes come before the pod's own update.
    Patch(Vec<Write>),
    /// The pod needs a new claim in place of one that may hold data, for this reason.
    NewClaim(String),
    /// The same for a claim that has never been used, such as one with a mistyped storage class.
    NewUnusedClaim(String),
}

/// Whether no container can have written to the `claim` of `pod`. `None` stands for a claim that is not cached.
fn is_unused(claim: Option<&Claim>, pod: &Pod) -> bool {
    !pod.view.is_scheduled() && !claim.is_some_and(Claim::has_been_bound)
}

/// Compares a set's claims with the templates of its updated revision.
pub(super) struct ClaimUpdater<'a> {
    pub(super) claims: &'a Claims,
    pub(super) history: &'a History,
    pub(super) selector: &'a Selector,
    /// The updated revision is the last that all pods had, as in a rollback.
    pub(super) updated_is_current: bool,
}

impl ClaimUpdater<'_> {
    pub(super) fn fit(&self, claim: &Claim, template: &ClaimTemplate) -> Fit {
        if self.claims.may_recreate && claim.annotation(EXPANSION_REFUSED) == Some(&template.hash) {
            return Fit::Incompatible("cannot be expanded".into());
        }
        claim.fit(template, self.history, self.updated_is_current)
    }

    /// What the claims that the pod of `id` mounts need, to be as `blueprint` asks.
    pub(super) fn for_pod(&self, id: i64, pod: &Pod, blueprint: &Blueprint) -> ClaimUpdate {
        let (mut writes, mut unused) = (Vec::new(), None);
        for template in &blueprint.claims {
            let Some(claim) = self.claims.mounted_as(id, pod, &template.name) else {
                continue;
            };
            match self.fit(claim, template) {
                Fit::Exact => {}
                Fit::Patchable => writes.extend(self.patch(id, claim, template)),
                Fit::Incompatible(why) if is_unused(Some(claim), pod) => {
                    unused = Some(format!("PVC {} {why}", claim.name()))
                }
                Fit::Incompatible(why) => {
                    return ClaimUpdate::NewClaim(format!("PVC {} {why}", claim.name()));
                }
            }
        }
        if writes.is_empty() {
            unused.map_or(ClaimUpdate::None, ClaimUpdate::NewUnusedClaim)
        } else {
            ClaimUpdate::Patch(writes)
        }
    }

    fn patch(&self, id: i64, claim: &Claim, template: &ClaimTemplate) -> Option<Write> {
        let render =
            |template| claim_template::render(&self.claims.set, self.selector, template, id);
        let patch = claim_template::patch(
            claim,
            claim.source(self.history).map(render).as_ref(),
            &render(template),
        )?;
        let expands = !patch["spec"].is_null();
        let message = format!("Patched PVC {} to match its template", claim.name());
        let write = Write::patch(claim, patch).with_event("UpdatedPVC", message);
        if !(expands && self.claims.may_recreate) {
            return Some(write);
        }
        let note = json!({"metadata": {"annotations": {EXPANSION_REFUSED: template.hash}}});
        Some(write.if_refused(Write::patch(claim, note), |_, _| ()))
    }

    /// Whether the next pod of `id` would keep its claims if it were made from `new` rather than `old`.
    pub(super) fn carries_over(&self, id: i64, old: &Blueprint, new: &Blueprint) -> bool {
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
        if by_name.any(|volume| new.has_claim(volume) && !old.has_claim(volume)) {
            return false;
        }
        old.claims.iter().all(|template| {
            let successor = new
                .claims
                .iter()
                .find(|successor| successor.name == template.name);
            self.claims
                .best(id, template, self.history, |_| true)
                .is_none_or(|claim| {
                    successor.is_some_and(|successor| {
                        !matches!(self.fit(claim, successor), Fit::Incompatible(_))
                    })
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
        let volumes = successor
            .template
            .spec
            .get("volumes")
            .and_then(Value::as_array);
        let is_left_behind = |volume: &&PvcVolume| {
            let claim = self.claims.get(&volume.claim_name);
            if claim.is_some_and(Claim::is_terminating) || is_unused(claim, pod) {
                return false;
            }
            if successor.blueprint.has_claim(&volume.name) {
                return id
                    .and_then(|id| self.claims.mounted_as(id, pod, &volume.name))
                    .is_none();
            }
            // A claim that the pod template names is the user's to change, as in a Deployment.
            let names_it =
                |other: &Value| other["persistentVolumeClaim"]["claimName"] == volume.claim_name;
            own.is_none_or(|own| own.has_claim(&volume.name))
                && !volumes.into_iter().flatten().any(names_it)
        };
        pod.view
            .spec
            .claims
            .iter()
            .find(is_left_behind)
            .map(|volume| &*volume.claim_name)
    }
}
