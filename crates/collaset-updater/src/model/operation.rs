//! Computes the next write to one pod.
//!
//! An operation is an update or a deletion for which a pod is first drained, that is, taken out of
//! service until its traffic has ended. The pod's labels record each step of an operation, as
//! [`Lifecycle`] describes. Given a [`DesiredOperation`], this module begins or ends the operation,
//! takes the steps that are due, and updates or deletes the pod once that is allowed.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::{
    health::{self, Lifetime},
    meta::MetaExt,
};
use drover_runtime::{Failure, FailureReason, Write};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    drain_delay::{DrainDelays, DrainPurpose},
    in_place::{self, InPlaceChange, Progress},
    lifecycle::{
        self, DELETE_OPERATION, Lifecycle, PodState, SCALE_IN, SET_OPERATION, Stage, UPDATE,
    },
    pod::Pod,
    restart::RestartRequest,
    revision::Variant,
    rules::NamespaceRules,
    traffic::{self, Service},
};
use crate::{
    api::{PodTransitionRule, keys},
    compat::decorations::owner_reference_removals,
    reasons,
};

/// The update or deletion that a pod's controller wants to carry out on the pod.
#[derive(Clone, Copy, Default)]
pub(crate) enum DesiredOperation<'a> {
    /// The controller wants nothing new. It finishes an update that has been written to the pod, and
    /// undoes any other operation of the pod's CollaSet.
    #[default]
    None,
    InPlace {
        change: &'a InPlaceChange,
        to: &'a Variant,
    },
    Recreate {
        why: &'a str,
    },
    /// The pod is deleted only once the ResourceContext records that its replica is scaled in.
    ScaleIn {
        is_recorded: bool,
    },
    /// The pod has the label `to-delete`, which overrides any other desired operation.
    Delete,
}

/// Labels to set. `None` removes a label.
pub(crate) type LabelChanges = BTreeMap<String, Option<String>>;

#[derive(Default)]
pub(crate) struct NextStep {
    pub(crate) write: Option<Write>,
    /// Whether the write is the in-place update itself, rather than a step before or after it.
    pub(crate) is_update: bool,
    pub(crate) requeue_at: Option<Timestamp>,
}

/// Everything that an operation depends on, apart from its pod.
pub(crate) struct Operations<'a> {
    rules: NamespaceRules,
    services: &'a [Arc<Service>],
    delays: DrainDelays,
    failures: &'a [Failure],
    now: Timestamp,
}

impl<'a> Operations<'a> {
    pub(crate) fn new(
        rules: &[Arc<PodTransitionRule>],
        services: &'a [Arc<Service>],
        delays: DrainDelays,
        failures: &'a [Failure],
        now: Timestamp,
    ) -> Self {
        Self {
            rules: NamespaceRules::parse(rules),
            services,
            delays,
            failures,
            now,
        }
    }

    /// When the drain delay of `pod` ends. Returns `None` until `lifecycle` allows the operation.
    pub(crate) fn delay_end(
        &self,
        pod: &Pod,
        lifecycle: &Lifecycle,
        purpose: DrainPurpose,
    ) -> Option<Timestamp> {
        let since = lifecycle.allowed_since(match purpose {
            DrainPurpose::Deletion => DELETE_OPERATION,
            DrainPurpose::Update | DrainPurpose::ScaleIn => SET_OPERATION,
        })?;
        let selects_pod = |service: &Arc<Service>| service.selects(&pod.view);
        let has_service = self.services.iter().any(selects_pod);
        let requested = match purpose {
            DrainPurpose::Update => {
                RestartRequest::pending(&pod.view).and_then(|it| it.delay_seconds)
            }
            _ => None,
        };
        let delay = requested.map_or(self.delays.get(purpose, has_service), |seconds| {
            SignedDuration::from_secs(seconds.into())
        });
        // Without a delay, the clock of the process that wrote the label must not matter.
        if delay.is_zero() {
            Some(Timestamp::MIN)
        } else {
            since.checked_add(delay).ok()
        }
    }

    /// Whether a PodTransitionRule keeps `pod` from being taken out of service for an update.
    pub(crate) fn is_held_by_rule(&self, pod: &Pod) -> bool {
        let mut requests = pod.lifecycle.requests(Stage::PreCheck);
        requests.any(|request| {
            (request.id, request.type_) == (SET_OPERATION, UPDATE)
                && self.rules.blocker(pod, request).is_some()
        })
    }

    /// Why a webhook refuses to let `pod` back into service after its update.
    pub(crate) fn refusal_after_update(&self, pod: &Pod) -> Option<String> {
        // While another update runs, the refusal is about the one before it.
        let is_over = pod.lifecycle.running(SET_OPERATION).is_none();
        let mut requests = pod.lifecycle.requests(Stage::PostCheck).filter(|_| is_over);
        self.rules
            .refusal(pod, requests.find(|request| request.id == SET_OPERATION)?)
    }

    /// The next step for `pod`. The write also makes the changes in `labels`.
    pub(crate) fn next_step(
        &self,
        pod: &Pod,
        mut desired_operation: DesiredOperation<'_>,
        mut labels: LabelChanges,
    ) -> NextStep {
        let now = self.now;
        if !pod.is_active() {
            return NextStep::default();
        }
        if pod.has_label(keys::TO_DELETE_LABEL) || labels.contains_key(keys::TO_DELETE_LABEL) {
            desired_operation = DesiredOperation::Delete;
        }
        let mut lifecycle = lifecycle_for(pod, desired_operation, now);

        let is_drained = (lifecycle.is_out_of_service() || lifecycle.has_running_operation())
            && traffic::drain_blocker(&pod.view, now).is_none();
        let state = PodState {
            is_drained,
            is_ready: pod.view.is_ready(),
            is_in_service: pod.view.is_ready()
                && traffic::is_gate_open(&pod.view) != Some(false)
                && traffic::missing_finalizer(&pod.view, self.services).is_none(),
            passes: &|request| self.rules.blocker(pod, request).is_none(),
        };
        lifecycle.advance(&state, &lifecycle::timestamp(now));

        let purpose = match desired_operation {
            DesiredOperation::Delete => Some(DrainPurpose::Deletion),
            DesiredOperation::InPlace { .. } | DesiredOperation::Recreate { .. } => {
                Some(DrainPurpose::Update)
            }
            DesiredOperation::ScaleIn { .. } => Some(DrainPurpose::ScaleIn),
            DesiredOperation::None => None,
        };
        let due = purpose.and_then(|purpose| self.delay_end(pod, &lifecycle, purpose));
        let may_act = is_drained && due.is_some_and(|due| due <= now);
        if may_act && let Some(deletion) = deletion(pod, desired_operation) {
            return NextStep {
                write: Some(deletion),
                ..NextStep::default()
            };
        }

        labels.extend(lifecycle.changes_from(&pod.lifecycle));
        let (write, is_update) = match desired_operation {
            DesiredOperation::InPlace { change, to } if may_act || !change.restarts() => {
                (Some(in_place_update(pod, change, to, labels)), true)
            }
            _ => (
                self.lifecycle_write(pod, &lifecycle, desired_operation, labels),
                false,
            ),
        };
        let resize_deadline = pod.progress.as_deref().and_then(Progress::deadline);
        let deadlines = [due, traffic::unready_deadline(&pod.view), resize_deadline];
        NextStep {
            write,
            is_update,
            requeue_at: deadlines.into_iter().flatten().filter(|at| *at > now).min(),
        }
    }

    /// The write that stores `labels` and the readiness gate, or else the pending resize.
    fn lifecycle_write(
        &self,
        pod: &Pod,
        lifecycle: &Lifecycle,
        desired_operation: DesiredOperation<'_>,
        mut labels: LabelChanges,
    ) -> Option<Write> {
        let gate = gate_patch(pod, lifecycle, self.now);
        let has_stale_owners = !owner_reference_removals(pod).is_empty();
        let mut body = json!({});
        if matches!(
            desired_operation,
            DesiredOperation::None | DesiredOperation::Delete
        ) && pod.progress.as_deref().is_some_and(Progress::is_complete)
        {
            labels.insert(keys::UPDATE_INCLUDED_LABEL.into(), None);
            body = in_place::cleanup_patch();
        } else if labels.is_empty() && !has_stale_owners && gate.is_none() {
            return self.resize(pod);
        }
        // The status subresource accepts labels and annotations too, so one write can do both.
        match gate {
            Some(status) if !has_stale_owners => {
                body["status"] = status;
                Some(patch(pod, body, labels).to_subresource("status"))
            }
            _ => Some(patch(pod, body, labels)),
        }
    }

    /// The recorded resize if it has not been applied, or the write that records why it failed.
    fn resize(&self, pod: &Pod) -> Option<Write> {
        let progress = pod.progress.as_ref()?;
        let patch = progress.pending_resize()?.clone();
        let resize = Write::strategic_patch(pod, patch).to_subresource("resize");
        let Some(failure) = resize.failure(self.failures) else {
            return Some(resize);
        };
        let outcome = match failure.reason {
            // A webhook has adjusted the amounts, so the update waits for the stored amounts.
            FailureReason::NoEffect => in_place::adjusted_resize_patch(&pod.view),
            // A pod in service can wait for room in a quota. A drained pod must not wait.
            FailureReason::QuotaExceeded if !progress.resize_restarts => return Some(resize),
            reason if reason.is_refusal() => in_place::refused_resize_patch(&failure.cause.message),
            _ => return Some(resize),
        };
        Some(Write::strategic_patch(pod, outcome).tagged("resize-outcome"))
    }

    /// What an active pod waits for, unless it is available and has no operation in progress.
    pub(crate) fn waiting_for(&self, pod: &Pod) -> Option<String> {
        let lifecycle = &pod.lifecycle;
        let rule_blocker = |stage| {
            let mut requests = lifecycle.requests(stage);
            requests.find_map(|request| self.rules.blocker(pod, request))
        };
        if let Some(why) = pod.progress.as_deref().and_then(Progress::waiting_for) {
            return Some(why);
        }
        let is_draining =
            lifecycle.is_preparing() || lifecycle.allowed_since(SET_OPERATION).is_some();
        if is_draining && let Some(why) = traffic::drain_blocker(&pod.view, self.now) {
            return Some(why);
        }
        // The set's own operation is reported last, because any other operation explains the wait
        // better.
        let running = lifecycle
            .all_running()
            .min_by_key(|id| *id == SET_OPERATION);
        let operation = running.map(|id| match id {
            SET_OPERATION | DELETE_OPERATION => "it is waiting for operationDelaySeconds".into(),
            id => format!("the operation {id:?} is in progress"),
        });
        rule_blocker(Stage::PreCheck)
            .or(operation)
            .or_else(|| rule_blocker(Stage::PostCheck))
            .or_else(|| self.why_unavailable(pod))
    }

    fn why_unavailable(&self, pod: &Pod) -> Option<String> {
        if pod.is_available() {
            None
        } else if pod.lifecycle.stays_offline() {
            Some("it is labelled stay-offline".into())
        } else if !pod.view.is_serving() {
            Some(health::of_pod(&pod.view, Lifetime::LongRunning).message)
        } else {
            traffic::missing_finalizer(&pod.view, self.services)
                .or_else(|| Some("it is going into service".into()))
        }
    }
}

/// The lifecycle of `pod` after the controller has begun, finished or undone its operations, as
/// `desired_operation` requires.
fn lifecycle_for(pod: &Pod, desired_operation: DesiredOperation<'_>, now: Timestamp) -> Lifecycle {
    let timestamp = &lifecycle::timestamp(now);
    let was_running = |id| pod.lifecycle.running(id).is_some();
    let mut lifecycle = pod.lifecycle.clone();
    let is_update_allowed = lifecycle.allowed_since(SET_OPERATION).is_some();
    match desired_operation {
        DesiredOperation::InPlace { change, .. } if change.restarts() => {
            lifecycle.begin(SET_OPERATION, UPDATE, timestamp)
        }
        DesiredOperation::Recreate { .. } => lifecycle.begin(SET_OPERATION, UPDATE, timestamp),
        DesiredOperation::ScaleIn { .. } => lifecycle.begin(SET_OPERATION, SCALE_IN, timestamp),
        _ if !was_running(SET_OPERATION) => {}
        _ => match &pod.progress {
            Some(progress) if is_update_allowed && progress.are_restarts_done(now) => {
                lifecycle.finish(SET_OPERATION)
            }
            Some(_) if is_update_allowed => lifecycle.begin(SET_OPERATION, UPDATE, timestamp),
            _ => lifecycle.undo(SET_OPERATION),
        },
    }
    if matches!(desired_operation, DesiredOperation::Delete) {
        lifecycle.begin(DELETE_OPERATION, "delete", timestamp);
    } else if was_running(DELETE_OPERATION) {
        lifecycle.undo(DELETE_OPERATION);
    }

    let had_operation = was_running(SET_OPERATION) || was_running(DELETE_OPERATION);
    if let DesiredOperation::Delete
    | DesiredOperation::Recreate { .. }
    | DesiredOperation::ScaleIn { .. } = desired_operation
    {
        lifecycle.set_preparing_to_delete(Some(timestamp));
    } else if had_operation && lifecycle.all_running().all(|id| id == SET_OPERATION) {
        lifecycle.set_preparing_to_delete(None);
    }
    lifecycle
}

fn in_place_update(pod: &Pod, change: &InPlaceChange, to: &Variant, labels: LabelChanges) -> Write {
    let mut update = change.patch(&pod.view);
    if pod.has_label(keys::UPDATE_INCLUDED_LABEL)
        && change.is_metadata_only()
        && pod.progress.is_none()
    {
        update["metadata"]["labels"][keys::UPDATE_INCLUDED_LABEL] = Value::Null;
    }
    let (name, from) = (pod.name(), &pod.variant);
    let message = if from == to {
        format!("Restarting pod {name} in place")
    } else {
        format!("Updating pod {name} from {from} to {to} in place")
    };
    patch(pod, update, labels).with_event(reasons::UPDATE_TARGET, message)
}

fn deletion(pod: &Pod, desired_operation: DesiredOperation<'_>) -> Option<Write> {
    let name = pod.name();
    let (reason, message) = match desired_operation {
        DesiredOperation::Delete => (reasons::POD_DELETED, format!("Deleted pod {name}")),
        DesiredOperation::Recreate { why } => (
            reasons::UPDATE_TARGET,
            format!("Deleted pod {name} to update it: {why}"),
        ),
        DesiredOperation::ScaleIn { is_recorded: true } => {
            (reasons::SCALE_IN, format!("Deleted pod {name} to scale in"))
        }
        _ => return None,
    };
    Some(Write::delete(pod).with_event(reason, message))
}

/// The status patch that sets the readiness gate as `lifecycle` requires, if the gate differs.
fn gate_patch(pod: &Pod, lifecycle: &Lifecycle, now: Timestamp) -> Option<Value> {
    let desired = lifecycle.gate()?;
    (traffic::is_gate_open(&pod.view)? != desired).then(|| traffic::gate_patch(desired, now))
}

/// Adds `labels` to `patch`, and the removal of any owner references to PodDecorations.
fn patch(pod: &Pod, mut patch: Value, labels: LabelChanges) -> Write {
    for (key, value) in labels {
        patch["metadata"]["labels"][key] = json!(value);
    }
    let references = owner_reference_removals(pod);
    if !references.is_empty() {
        patch["metadata"]["ownerReferences"] = references.into();
    }
    Write::strategic_patch(pod, patch)
}
