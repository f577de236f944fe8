//! The next write to one pod: what its writer intends, carried through the lifecycle.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::{
    health::{self, Lifetime},
    meta::MetaExt,
};
use drover_runtime::Write;
use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use crate::{
    api::{PodDecoration, keys},
    caches::Namespace,
    drain_delay::{DrainDelays, Purpose},
    lifecycle::{self, Facts, Lifecycle, Stage},
    pod::Pod,
    revision::Variant,
    rules::Verdicts,
    traffic::{self, Service},
    updater::{self, InPlace, Progress},
};

/// The id of a set's operations.
pub(crate) const SET: &str = "collaset";
pub(crate) const UPDATE: &str = "update";
pub(crate) const SCALE_IN: &str = "scale-in";
/// The id of the operation that `to-delete` asks for.
const POD_DELETE: &str = "pod-delete";

/// What a pod's writer wants of it.
#[derive(Clone, Copy, Default)]
pub(crate) enum Intent<'a> {
    /// Nothing: what was written is finished, and what was not is undone.
    #[default]
    Rest,
    InPlace {
        change: &'a InPlace,
        to: &'a Variant,
    },
    Recreate {
        why: &'a str,
    },
    /// The pod is deleted once the set has recorded that its id is to go.
    ScaleIn {
        is_recorded: bool,
    },
}

/// Labels to set, or with `None` to remove.
pub(crate) type LabelChanges = BTreeMap<String, Option<String>>;

#[derive(Default)]
pub(crate) struct Next {
    pub(crate) write: Option<Write>,
    /// The write is the in-place update itself, and no step before or after it.
    pub(crate) is_update: bool,
    pub(crate) wake_at: Option<Timestamp>,
}

/// What operations wait for, beside the pod itself.
#[derive(Default)]
pub(crate) struct Surroundings {
    verdicts: Verdicts,
    services: Vec<Arc<Service>>,
    delays: DrainDelays,
}

impl Surroundings {
    pub(crate) fn of(namespace: &impl Namespace, delays: DrainDelays) -> Self {
        Self {
            verdicts: Verdicts::of(namespace.rules()),
            services: namespace.services(),
            delays,
        }
    }

    /// When `pod` will have been out of service for its delay. `None` until `lifecycle` allows the work.
    pub(crate) fn delay_ends(
        &self,
        pod: &Pod,
        lifecycle: &Lifecycle,
        purpose: Purpose,
    ) -> Option<Timestamp> {
        let since = lifecycle.allowed_since(if matches!(purpose, Purpose::Deletion) {
            POD_DELETE
        } else {
            SET
        })?;
        let delay = self.delays.get(
            purpose,
            self.services
                .iter()
                .any(|service| service.selects(&pod.view)),
        );
        // With no delay, the clock of whoever wrote the stamp does not matter.
        if delay.is_zero() {
            Some(Timestamp::MIN)
        } else {
            since.checked_add(delay).ok()
        }
    }

    /// Whether a transition rule keeps the set's update of `pod` from taking it out of service.
    pub(crate) fn is_held_by_rule(&self, pod: &Pod) -> bool {
        let mut requests = pod.lifecycle.requests(Stage::PreCheck);
        requests.any(|request| {
            (request.id, request.type_) == (SET, UPDATE)
                && self.verdicts.objection(pod, request).is_some()
        })
    }

    /// `labels` go into the same write.
    pub(crate) fn next(
        &self,
        pod: &Pod,
        intent: Intent<'_>,
        mut labels: LabelChanges,
        now: Timestamp,
    ) -> Next {
        if !pod.is_live() {
            return Next::default();
        }
        let stamp = lifecycle::stamp(now);
        let is_doomed = pod.has(keys::TO_DELETE) || labels.contains_key(keys::TO_DELETE);
        let intent = if is_doomed { Intent::Rest } else { intent };
        let mut lifecycle = pod.lifecycle.clone();
        declare(&mut lifecycle, pod, intent, is_doomed, now, &stamp);

        let is_drained = (lifecycle.is_withdrawn() || lifecycle.all_running().next().is_some())
            && traffic::undrained(&pod.view, now).is_none();
        let facts = Facts {
            is_drained,
            is_ready: pod.view.is_ready(),
            is_in_service: pod.view.is_ready()
                && traffic::is_gate_open(&pod.view) != Some(false)
                && traffic::unmet_expectation(&pod.view, &self.services).is_none(),
            passes: &|request| self.verdicts.objection(pod, request).is_none(),
        };
        lifecycle.advance(&facts, &stamp);

        let purpose = match intent {
            _ if is_doomed => Some(Purpose::Deletion),
            Intent::InPlace { .. } | Intent::Recreate { .. } => Some(Purpose::Update),
            Intent::ScaleIn { .. } => Some(Purpose::ScaleIn),
            Intent::Rest => None,
        };
        let due = purpose.and_then(|purpose| self.delay_ends(pod, &lifecycle, purpose));
        let may_act = is_drained && due.is_some_and(|due| due <= now);
        let deadlines = [
            due,
            traffic::patience_ends(&pod.view),
            pod.progress.as_ref().and_then(|p| p.deadline()),
        ];
        let wake_at = deadlines
            .into_iter()
            .flatten()
            .filter(|deadline| *deadline > now)
            .min();
        if let Some(deletion) = deletion(pod, intent, is_doomed).filter(|_| may_act) {
            return Next {
                write: Some(deletion),
                ..Next::default()
            };
        }

        labels.extend(lifecycle.changes_from(&pod.lifecycle));
        // A pod's status takes labels and annotations too, so a step and its move of the gate are one write.
        let step = |mut step: Value, labels| match gate_move(pod, &lifecycle, now) {
            Some(status) if decoration_references(pod).is_empty() => {
                step["status"] = status;
                patch(pod, step, labels).to_subresource("status")
            }
            _ => patch(pod, step, labels),
        };
        let is_update =
            matches!(intent, Intent::InPlace { change, .. } if may_act || !change.restarts());
        let write = match intent {
            Intent::InPlace { change, to } if is_update => {
                let message = format!(
                    "Updating pod {} from {} to {to} in place",
                    pod.name(),
                    pod.variant
                );
                let mut update = change.patch(&pod.view);
                if pod.has(keys::UPDATE_INCLUDED) && change.is_instant() && pod.progress.is_none() {
                    update["metadata"]["labels"][keys::UPDATE_INCLUDED] = Value::Null;
                }
                Some(patch(pod, update, labels).with_event("UpdateTarget", message))
            }
            Intent::Rest
                if pod
                    .progress
                    .as_ref()
                    .is_some_and(|progress| progress.is_over()) =>
            {
                labels.insert(keys::UPDATE_INCLUDED.into(), None);
                Some(step(updater::finishing_patch(), labels))
            }
            _ if !labels.is_empty()
                || !decoration_references(pod).is_empty()
                || gate_move(pod, &lifecycle, now).is_some() =>
            {
                Some(step(json!({}), labels))
            }
            _ => pod
                .progress
                .as_ref()
                .and_then(|progress| progress.resize(pod)),
        };
        Next {
            write,
            is_update,
            wake_at,
        }
    }

    /// What keeps a live pod from being available and at rest.
    pub(crate) fn awaited(&self, pod: &Pod, now: Timestamp) -> Option<String> {
        let lifecycle = &pod.lifecycle;
        let objection = |stage| {
            lifecycle
                .requests(stage)
                .find_map(|request| self.verdicts.objection(pod, request))
        };
        let is_draining = lifecycle.is_preparing() || lifecycle.allowed_since(SET).is_some();
        let unready = || health::of_pod(&pod.view, Lifetime::LongRunning).message;
        (pod.progress.as_deref().and_then(Progress::awaited))
            .or_else(|| traffic::undrained(&pod.view, now).filter(|_| is_draining))
            .or_else(|| objection(Stage::PreCheck))
            .or_else(
                || match lifecycle.all_running().min_by_key(|id| *id == SET)? {
                    SET | POD_DELETE => Some("its operationDelaySeconds are passing".into()),
                    id => Some(format!("the operation {id:?} is under way")),
                },
            )
            .or_else(|| objection(Stage::PostCheck))
            .or_else(|| {
                let why = match traffic::unmet_expectation(&pod.view, &self.services) {
                    _ if pod.is_available() => return None,
                    _ if lifecycle.stays_offline() => "it is labelled stay-offline".into(),
                    _ if !pod.view.is_serving() => unready(),
                    Some(expectation) => expectation,
                    None => "it is going into service".into(),
                };
                Some(why)
            })
    }
}

/// Begins, finishes or undoes our operations, as an operator does.
fn declare(
    lifecycle: &mut Lifecycle,
    pod: &Pod,
    intent: Intent<'_>,
    is_doomed: bool,
    now: Timestamp,
    stamp: &str,
) {
    let was_ours = [SET, POD_DELETE]
        .iter()
        .any(|id| lifecycle.running(id).is_some());
    match intent {
        Intent::InPlace { change, .. } if change.restarts() => lifecycle.begin(SET, UPDATE, stamp),
        Intent::Recreate { .. } => lifecycle.begin(SET, UPDATE, stamp),
        Intent::ScaleIn { .. } => lifecycle.begin(SET, SCALE_IN, stamp),
        Intent::Rest | Intent::InPlace { .. } if lifecycle.running(SET).is_some() => {
            match pod
                .progress
                .as_ref()
                .filter(|_| lifecycle.allowed_since(SET).is_some())
            {
                Some(progress) if progress.is_at_rest(now) => lifecycle.finish(SET),
                Some(_) => lifecycle.begin(SET, UPDATE, stamp),
                None => lifecycle.undo(SET),
            }
        }
        Intent::Rest | Intent::InPlace { .. } => {}
    }
    if is_doomed {
        lifecycle.begin(POD_DELETE, "delete", stamp);
    } else if lifecycle.running(POD_DELETE).is_some() {
        lifecycle.undo(POD_DELETE);
    }

    let is_only_ours = lifecycle.all_running().all(|id| id == SET);
    if is_doomed || matches!(intent, Intent::Recreate { .. } | Intent::ScaleIn { .. }) {
        lifecycle.announce_deletion(Some(stamp));
    } else if was_ours && is_only_ours {
        lifecycle.announce_deletion(None);
    }
}

fn deletion(pod: &Pod, intent: Intent<'_>, is_doomed: bool) -> Option<Write> {
    let name = pod.name();
    let (reason, message) = match intent {
        _ if is_doomed => ("PodDeleted", format!("Deleted pod {name}")),
        Intent::Recreate { why, .. } => (
            "UpdateTarget",
            format!("Deleted pod {name} to update it: {why}"),
        ),
        Intent::ScaleIn {
            is_recorded: true, ..
        } => ("ScaleIn", format!("Deleted pod {name} to scale in")),
        _ => return None,
    };
    Some(Write::delete(pod).with_event(reason, message))
}

/// The patch of the pod's status that gives it the gate which `lifecycle` calls for, if it has another.
fn gate_move(pod: &Pod, lifecycle: &Lifecycle, now: Timestamp) -> Option<Value> {
    let wanted = lifecycle.gate()?;
    (traffic::is_gate_open(&pod.view)? != wanted).then(|| traffic::gate_patch(wanted, now))
}

fn patch(pod: &Pod, mut patch: Value, labels: LabelChanges) -> Write {
    for (key, value) in labels {
        patch["metadata"]["labels"][key] = json!(value);
    }
    let references = decoration_references(pod);
    if !references.is_empty() {
        patch["metadata"]["ownerReferences"] = references.into();
    }
    Write::strategic_patch(pod, patch)
}

/// Directives that remove the references to decorations that KusionStack adds. With a second owner, a pod
/// outlives its set's foreground deletion; with no other, it is deleted with the decoration.
pub(crate) fn decoration_references(pod: &Pod) -> Vec<Value> {
    let references = pod.owner_references().iter().filter(|owner| {
        owner.kind == PodDecoration::kind(&())
            && owner.api_version == PodDecoration::api_version(&())
    });
    references
        .map(|owner| json!({"uid": owner.uid, "$patch": "delete"}))
        .collect()
}
