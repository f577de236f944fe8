//! Changes CPU and memory through a pod's `resize` subresource.

use std::collections::BTreeMap;

use drover_core::{
    conditions,
    pod::{PodView, Resources},
    quantity,
};
use drover_runtime::template::Object;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::revision::normalize::differing_keys;

/// How long a node may defer a resize, or fail at it, before the resize counts as refused.
const RESIZE_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);

/// A part of a container's `resources`, keyed by `requests` or `limits` and then by `cpu` or
/// `memory`. A null removes the amount.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Amounts(BTreeMap<String, BTreeMap<String, Value>>);

impl Amounts {
    /// The amounts that differ between two normalized containers, in the notation of `written`. The
    /// error is a field that cannot be resized.
    pub(super) fn between(old: &Object, new: &Object, written: &Object) -> Result<Self, String> {
        let part = |object: &Object, key: &str| {
            object
                .get(key)
                .and_then(Value::as_object)
                .cloned()
                .unwrap_or_default()
        };
        let [old, new, written] = [old, new, written].map(|container| part(container, "resources"));
        let mut amounts = Self::default();
        for side in differing_keys(&old, &new) {
            if side != "requests" && side != "limits" {
                return Err(format!("resources.{side}"));
            }
            for resource in differing_keys(&part(&old, side), &part(&new, side)) {
                if resource != "cpu" && resource != "memory" {
                    return Err(format!("resources.{side}.{resource}"));
                }
                // A request that is omitted defaults to the limit.
                let amount = [side, "limits"]
                    .into_iter()
                    .find_map(|side| part(&written, side).remove(resource))
                    .unwrap_or_default();
                amounts
                    .0
                    .entry(side.clone())
                    .or_default()
                    .insert(resource.clone(), amount);
            }
        }
        Ok(amounts)
    }

    /// The field of a request or a limit that is removed.
    pub(super) fn removed_amount(&self) -> Option<String> {
        let mut all = self
            .0
            .iter()
            .flat_map(|(side, amounts)| amounts.iter().map(move |amount| (side, amount)));
        all.find(|(_, (_, amount))| amount.is_null())
            .map(|(side, (resource, _))| format!("resources.{side}.{resource}"))
    }

    /// Whether the `resizePolicy` of `container` asks for a restart.
    pub(super) fn restart(&self, container: &Object) -> bool {
        let mut policies = container
            .get("resizePolicy")
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        policies.any(|policy| {
            policy["restartPolicy"] == "RestartContainer"
                && self
                    .0
                    .values()
                    .flat_map(BTreeMap::keys)
                    .any(|resource| policy["resourceName"] == **resource)
        })
    }

    /// Whether the amounts include a `resource` such as `limits.cpu`.
    pub(super) fn has(&self, resource: &str) -> bool {
        let found = |(side, name)| {
            self.0
                .get(side)
                .is_some_and(|amounts| amounts.contains_key(name))
        };
        resource.split_once('.').is_some_and(found)
    }

    /// Replaces each amount with its value in `resources`.
    pub(super) fn read_from(&mut self, resources: Option<&Resources>) {
        for (side, amounts) in &mut self.0 {
            for (resource, amount) in amounts {
                let nanos = amount_in(resources, side, resource);
                *amount = json!((nanos != 0).then(|| format!("{nanos}n")));
            }
        }
    }

    pub(super) fn overwrite(&mut self, newer: &Self) {
        newer.0.iter().for_each(|(side, amounts)| {
            self.0
                .entry(side.clone())
                .or_default()
                .extend(amounts.clone())
        });
    }

    fn equal(&self, resources: Option<&Resources>) -> bool {
        self.0.iter().all(|(side, amounts)| {
            amounts.iter().all(|(resource, amount)| {
                // The API server rounds up to thousandths.
                let thousandths = |nanos: i128| nanos.saturating_add(999_999) / 1_000_000;
                quantity::of_json(amount)
                    .or(amount.is_null().then_some(0))
                    .map(thousandths)
                    == Some(thousandths(amount_in(resources, side, resource)))
            })
        })
    }
}

/// The amount in billionths, or 0 if it is unset.
fn amount_in(resources: Option<&Resources>, side: &str, resource: &str) -> i128 {
    let side = resources.map(|resources| {
        if side == "limits" {
            &resources.limits
        } else {
            &resources.requests
        }
    });
    side.map_or(0, |side| {
        if resource == "cpu" {
            side.cpu
        } else {
            side.memory
        }
    })
}

/// The patch of the `resize` subresource that gives each container its `desired` amounts.
pub(super) fn patch(pod: &PodView, desired: &BTreeMap<String, Amounts>) -> Value {
    json!({"spec": container_patch(pod, |name| Some(("resources", json!(desired.get(name)?))))})
}

/// The progress of a resize.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Resize {
    /// This patch has yet to be sent.
    Pending(Value),
    /// The node has not carried out the resize. If the node has reported a reason, the wait has a
    /// deadline.
    InProgress {
        why: String,
        deadline: Option<Timestamp>,
    },
    Refused(String),
    Done,
}

impl Resize {
    /// `is_observed` says that the kubelet has observed the pod's present spec, or does not report
    /// that.
    pub(super) fn of(
        pod: &PodView,
        desired: &BTreeMap<String, Amounts>,
        is_observed: bool,
    ) -> Self {
        let containers = pod.spec.containers.iter().chain(&pod.spec.init_containers);
        let resized: Vec<_> = containers
            .filter_map(|spec| Some((spec, desired.get(&spec.name)?)))
            .collect();
        if resized.is_empty() {
            return Self::Done;
        }
        if resized
            .iter()
            .any(|(spec, amounts)| !amounts.equal(spec.resources.as_deref()))
        {
            return Self::Pending(patch(pod, desired));
        }
        let in_progress = Self::InProgress {
            why: "the node has yet to resize it".into(),
            deadline: None,
        };
        let report = ["PodResizePending", "PodResizeInProgress"]
            .into_iter()
            .find_map(|type_| conditions::find_true(&pod.status.conditions, type_));
        let is_in_status = || {
            resized.iter().all(|(spec, amounts)| {
                let status = pod.container_status(&spec.name);
                status.is_some_and(|status| amounts.equal(status.resources.as_deref()))
            })
        };
        match report {
            _ if !is_observed => in_progress,
            Some(report) if !report.reason.is_empty() => {
                let why = format!(
                    "the node has not resized it ({}): {}",
                    report.reason, report.message
                );
                let is_current = report
                    .observed_generation
                    .is_none_or(|seen| Some(seen) >= pod.metadata.generation);
                if report.reason == "Infeasible" && is_current {
                    return Self::Refused(why);
                }
                let deadline = report
                    .last_transition_time
                    .as_ref()
                    .and_then(|since| since.0.checked_add(RESIZE_TIMEOUT).ok());
                Self::InProgress { why, deadline }
            }
            None if pod.status.observed_generation.is_some() || is_in_status() => Self::Done,
            _ => in_progress,
        }
    }
}

/// The patch of a pod's spec that sets one field in each container for which `field` returns one.
/// It iterates over the pod's containers, because a merge would add a container that the pod lacks.
pub(super) fn container_patch(
    pod: &PodView,
    field: impl Fn(&str) -> Option<(&'static str, Value)>,
) -> Object {
    let mut patch = Object::new();
    for (list, containers) in [
        ("containers", &pod.spec.containers),
        ("initContainers", &pod.spec.init_containers),
    ] {
        let item = |name: &str| field(name).map(|(key, value)| json!({"name": name, key: value}));
        let items: Vec<_> = containers
            .iter()
            .filter_map(|container| item(&container.name))
            .collect();
        if !items.is_empty() {
            // Without this, the API server moves the containers that a patch names to the front.
            let order = containers
                .iter()
                .map(|container| json!({"name": container.name}))
                .collect();
            patch.extend([
                (format!("$setElementOrder/{list}"), order),
                (list.into(), items.into()),
            ]);
        }
    }
    patch
}
