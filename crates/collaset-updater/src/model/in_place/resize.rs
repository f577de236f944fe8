//! Changes CPU and memory through a pod's `resize` subresource.

use std::collections::BTreeMap;

use drover_core::{
    conditions,
    pod::{Container, PodView, Resources},
    quantity,
};
use drover_runtime::{json::items, template::Object};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::revision::normalize::differing_keys;

/// How long a node may defer a resize, or fail at it, before the resize counts as refused.
const RESIZE_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);

/// A part of a container's `resources`. It is keyed by section (`requests` or `limits`), and then
/// by resource (`cpu` or `memory`). A null removes the amount.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Amounts(BTreeMap<String, BTreeMap<String, Value>>);

impl Amounts {
    /// The amounts that differ between two normalized containers, in the notation of `written`. The
    /// error is a field that cannot be resized.
    pub(super) fn between(old: &Object, new: &Object, written: &Object) -> Result<Self, String> {
        let part = |object: &Object, key: &str| match object.get(key) {
            Some(Value::Object(fields)) => fields.clone(),
            _ => Object::new(),
        };
        let [old, new, written] = [old, new, written].map(|container| part(container, "resources"));
        let mut amounts = Self::default();
        for section in differing_keys(&old, &new) {
            if section != "requests" && section != "limits" {
                return Err(format!("resources.{section}"));
            }
            for resource in differing_keys(&part(&old, section), &part(&new, section)) {
                if resource != "cpu" && resource != "memory" {
                    return Err(format!("resources.{section}.{resource}"));
                }
                // A request that is omitted defaults to the limit.
                let amount_of = |section: &str| part(&written, section).remove(resource);
                let amount = amount_of(section).or_else(|| amount_of("limits"));
                amounts.insert(section, resource, amount.unwrap_or_default());
            }
        }
        Ok(amounts)
    }

    /// The section, the resource and the value of each amount.
    fn iter(&self) -> impl Iterator<Item = (&String, &String, &Value)> {
        self.0.iter().flat_map(|(section, amounts)| {
            amounts
                .iter()
                .map(move |(key, value)| (section, key, value))
        })
    }

    fn insert(&mut self, section: &str, resource: &str, amount: Value) {
        let amounts = self.0.entry(section.into()).or_default();
        amounts.insert(resource.into(), amount);
    }

    /// The field of a request or a limit that is removed.
    pub(super) fn removed_amount(&self) -> Option<String> {
        let (section, resource, _) = self.iter().find(|(.., amount)| amount.is_null())?;
        Some(format!("resources.{section}.{resource}"))
    }

    /// Whether the `resizePolicy` of `container` asks for a restart to change these amounts.
    pub(super) fn restarts(&self, container: &Object) -> bool {
        items(container.get("resizePolicy")).any(|policy| {
            let name = &policy["resourceName"];
            policy["restartPolicy"] == "RestartContainer"
                && self.iter().any(|(_, resource, _)| name == resource)
        })
    }

    /// Whether the amounts include a `field` such as `limits.cpu`.
    pub(super) fn has(&self, field: &str) -> bool {
        self.iter()
            .any(|(section, resource, _)| field == format!("{section}.{resource}"))
    }

    /// Replaces each amount with its value in `resources`.
    pub(super) fn read_from(&mut self, resources: Option<&Resources>) {
        for (section, amounts) in &mut self.0 {
            for (resource, amount) in amounts {
                let nanos = amount_in(resources, section, resource);
                *amount = json!((nanos != 0).then(|| format!("{nanos}n")));
            }
        }
    }

    pub(super) fn overwrite(&mut self, newer: &Self) {
        for (section, amounts) in newer.0.clone() {
            self.0.entry(section).or_default().extend(amounts);
        }
    }

    /// Whether `resources` has all of these amounts.
    fn are_in(&self, resources: Option<&Resources>) -> bool {
        // The API server rounds up to thousandths.
        let thousandths = |nanos: i128| nanos.saturating_add(999_999) / 1_000_000;
        self.iter().all(|(section, resource, amount)| {
            let desired = quantity::of_json(amount).or(amount.is_null().then_some(0));
            desired.map(thousandths) == Some(thousandths(amount_in(resources, section, resource)))
        })
    }
}

/// The amount in billionths, or 0 if it is unset.
fn amount_in(resources: Option<&Resources>, section: &str, resource: &str) -> i128 {
    resources.map_or(0, |resources| match (section, resource) {
        ("limits", "cpu") => resources.limits.cpu,
        ("limits", _) => resources.limits.memory,
        (_, "cpu") => resources.requests.cpu,
        _ => resources.requests.memory,
    })
}

/// The containers of `pod`, and then its init containers.
pub(super) fn all_containers(pod: &PodView) -> impl Iterator<Item = &Container> {
    pod.spec.containers.iter().chain(&pod.spec.init_containers)
}

/// The patch of the `resize` subresource that gives each container its `desired` amounts.
pub(super) fn patch(pod: &PodView, desired: &BTreeMap<String, Amounts>) -> Value {
    json!({"spec": container_patch(pod, "resources", desired)})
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
    pub(super) fn of(pod: &PodView, desired: &BTreeMap<String, Amounts>) -> Self {
        let resized =
            || all_containers(pod).filter_map(|spec| Some((spec, desired.get(&spec.name)?)));
        if resized().next().is_none() {
            return Self::Done;
        }
        if !resized().all(|(spec, amounts)| amounts.are_in(spec.resources.as_deref())) {
            return Self::Pending(patch(pod, desired));
        }
        let is_in_status = resized().all(|(spec, amounts)| {
            let status = pod.container_status(&spec.name);
            status.is_some_and(|status| amounts.are_in(status.resources.as_deref()))
        });
        let in_progress = Self::InProgress {
            why: "the node has yet to resize it".into(),
            deadline: None,
        };
        let condition = |type_| conditions::find_true(&pod.status.conditions, type_);
        match condition("PodResizePending").or(condition("PodResizeInProgress")) {
            _ if !is_spec_observed(pod, pod.status.observed_generation) => in_progress,
            Some(report) if !report.reason.is_empty() => {
                let (reason, message) = (&report.reason, &report.message);
                let why = format!("the node has not resized it ({reason}): {message}");
                if reason == "Infeasible" && is_spec_observed(pod, report.observed_generation) {
                    return Self::Refused(why);
                }
                let since = report.last_transition_time.as_ref();
                let deadline = since.and_then(|since| since.0.checked_add(RESIZE_TIMEOUT).ok());
                Self::InProgress { why, deadline }
            }
            None if pod.status.observed_generation.is_some() || is_in_status => Self::Done,
            _ => in_progress,
        }
    }
}

/// Whether the kubelet has observed the present spec of `pod`. A kubelet that reports no
/// `observed_generation` is assumed to have done so.
pub(super) fn is_spec_observed(pod: &PodView, observed_generation: Option<i64>) -> bool {
    observed_generation.is_none() || observed_generation >= pod.metadata.generation
}

/// The patch of a pod's spec that sets `field` in each container for which `values` has a value. It
/// iterates over the pod's containers, because a merge would add a container that the pod lacks.
pub(super) fn container_patch(
    pod: &PodView,
    field: &str,
    values: &BTreeMap<String, impl Serialize>,
) -> Object {
    let mut patch = Object::new();
    for (list, containers) in [
        ("containers", &pod.spec.containers),
        ("initContainers", &pod.spec.init_containers),
    ] {
        let names = || containers.iter().map(|container| &container.name);
        let item = |name| {
            values
                .get(name)
                .map(|value| json!({"name": name, field: value}))
        };
        let changed: Vec<_> = names().filter_map(item).collect();
        if !changed.is_empty() {
            // Without this, the API server moves the containers that a patch names to the front.
            let order = names().map(|name| json!({"name": name})).collect();
            patch.insert(format!("$setElementOrder/{list}"), order);
            patch.insert(list.into(), changed.into());
        }
    }
    patch
}
