//! Kubernetes objects, stored as JSON and read leniently. A field that is missing or has the wrong
//! type reads as its default value, and does not affect the other fields.

use std::collections::BTreeMap;

use drover_api::{
    batch::{Array, ArrayRequest, ArrayStatus, FinalPhase, Layout},
    sandbox::BatchSandboxSpec,
};
use drover_core::conditions::Condition;
use jiff::Timestamp;
use kube::{
    api::DynamicObject,
    core::object::{HasSpec, HasStatus},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{kind::Kind, target::Target};

/// Reads the value at a JSON pointer.
pub(crate) trait Fields {
    /// Returns the value at `pointer`, or null if there is none.
    fn at(&self, pointer: &str) -> &Value;

    /// Returns the string at `pointer`, or an empty string.
    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    /// Returns the non-negative integer at `pointer`, or 0.
    fn count(&self, pointer: &str) -> u64 {
        self.at(pointer).as_u64().unwrap_or(0)
    }

    /// Returns the timestamp at `pointer`.
    fn time(&self, pointer: &str) -> Option<Timestamp> {
        self.text(pointer).parse().ok()
    }

    /// Returns the items of the array at `pointer`, or no items.
    fn list(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }
}

impl Fields for Value {
    fn at(&self, pointer: &str) -> &Value {
        self.pointer(pointer).unwrap_or(&Value::Null)
    }
}

/// Decodes the JSON object `value` on top of the fields in `base`, and skips each field that does
/// not fit `T`. Returns `None` only if neither `value` nor `base` is a valid `T`.
fn decode_leniently<T: DeserializeOwned>(value: &Value, mut base: Value) -> Option<T> {
    if value.is_object()
        && let Ok(decoded) = T::deserialize(value)
    {
        return Some(decoded);
    }
    for (key, field) in value.as_object().into_iter().flatten() {
        let mut candidate = base.clone();
        candidate
            .as_object_mut()?
            .insert(key.clone(), field.clone());
        if T::deserialize(&candidate).is_ok() {
            base = candidate;
        }
    }
    T::deserialize(&base).ok()
}

/// Decodes `value`, and uses the default for each field that is missing or does not fit `T`.
fn decode_or_default<T: Default + DeserializeOwned + Serialize>(value: &Value) -> T {
    let defaults = serde_json::to_value(T::default()).unwrap_or_default();
    decode_leniently(value, defaults).unwrap_or_default()
}

/// Converts a count from a spec or a status. A negative count becomes 0.
pub(crate) fn unsigned(count: i32) -> u64 {
    count.try_into().unwrap_or(0)
}

/// An object that was read from the API server.
#[derive(Clone, Debug)]
pub(crate) struct Object {
    pub(crate) kind: Kind,
    pub(crate) json: Value,
    /// When anything but the status was last written.
    pub(crate) edited: Option<Timestamp>,
    /// When the status was last written.
    pub(crate) reported: Option<Timestamp>,
}

impl Fields for Object {
    fn at(&self, pointer: &str) -> &Value {
        self.json.at(pointer)
    }
}

impl Object {
    pub(crate) fn new(kind: Kind, mut stored: DynamicObject) -> Self {
        let writes = stored.metadata.managed_fields.take().unwrap_or_default();
        let [edited, reported] = [false, true].map(|of_status| {
            let matching = writes
                .iter()
                .filter(|it| (it.subresource.as_deref() == Some("status")) == of_status);
            matching.filter_map(|it| Some(it.time.as_ref()?.0)).max()
        });
        let (mut json, resource) = (json!(stored), kind.resource());
        // The items in a list of a built-in kind have no `apiVersion` or `kind`.
        json["apiVersion"] = resource.api_version.into();
        json["kind"] = resource.kind.into();
        Self {
            kind,
            json,
            edited,
            reported,
        }
    }

    /// Returns the spec of an object of the kind `K`.
    pub(crate) fn spec<K: HasSpec<Spec: Default + DeserializeOwned + Serialize>>(&self) -> K::Spec {
        decode_or_default(self.at("/spec"))
    }

    /// Returns the spec of a [BatchSandbox](Kind::BatchSandbox), whose type has serde defaults but
    /// no `Default`.
    pub(crate) fn sandbox_spec(&self) -> Option<BatchSandboxSpec> {
        decode_leniently(self.at("/spec"), json!({}))
    }

    /// Returns the status of an object of the kind `K`.
    pub(crate) fn status<K: HasStatus<Status: Default + DeserializeOwned + Serialize>>(
        &self,
    ) -> K::Status {
        decode_or_default(self.at("/status"))
    }

    pub(crate) fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    pub(crate) fn namespace(&self) -> &str {
        self.text("/metadata/namespace")
    }

    pub(crate) fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    pub(crate) fn target(&self) -> Target {
        Target {
            kind: self.kind,
            name: self.name().to_owned(),
        }
    }

    /// A reference for another object to this one, as an owner that is not its controller.
    pub(crate) fn owner_reference(&self) -> Value {
        json!({"apiVersion": self.at("/apiVersion"), "kind": self.at("/kind"), "name": self.name(), "uid": self.uid()})
    }

    pub(crate) fn label(&self, key: &str) -> &str {
        self.at("/metadata/labels")[key]
            .as_str()
            .unwrap_or_default()
    }

    pub(crate) fn labels(&self) -> BTreeMap<String, String> {
        self.strings("/metadata/labels")
    }

    /// Returns the map of strings at `pointer`.
    pub(crate) fn strings(&self, pointer: &str) -> BTreeMap<String, String> {
        decode_or_default(self.at(pointer))
    }

    pub(crate) fn is_controlled_by(&self, owner: &Self) -> bool {
        let mut references = self.list("/metadata/ownerReferences").iter();
        references.any(|it| it["controller"] == true && it["uid"] == owner.uid())
    }

    /// Parses an annotation as JSON. Returns null if it is missing or invalid.
    pub(crate) fn json_annotation(&self, key: &str) -> Value {
        let text = self.at("/metadata/annotations")[key].as_str();
        text.and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }

    pub(crate) fn is_terminating(&self) -> bool {
        !self.at("/metadata/deletionTimestamp").is_null()
    }

    /// Whether no controller has written the status yet. Drover's CRDs default `observedGeneration` to -1.
    pub(crate) fn is_unobserved(&self) -> bool {
        self.at("/status").is_null() || *self.at("/status/observedGeneration") == -1
    }

    /// Whether the status describes an earlier generation of the spec.
    pub(crate) fn has_stale_status(&self) -> bool {
        let observed = self.at("/status/observedGeneration").as_i64();
        observed.is_some() && observed < self.at("/metadata/generation").as_i64()
    }

    /// Returns when an [Event](Kind::Event) last occurred.
    pub(crate) fn last_seen(&self) -> Option<Timestamp> {
        let fields = ["/series/lastObservedTime", "/lastTimestamp", "/eventTime"];
        fields.iter().find_map(|field| self.time(field))
    }

    pub(crate) fn condition(&self, type_: &str) -> Option<Condition> {
        self.list("/status/conditions")
            .iter()
            .find(|condition| condition["type"] == type_)
            .map(decode_or_default)
    }

    pub(crate) fn true_condition(&self, type_: &str) -> Option<Condition> {
        self.condition(type_).filter(Condition::is_true)
    }

    pub(crate) fn is_condition_true(&self, type_: &str) -> bool {
        self.true_condition(type_).is_some()
    }

    /// Returns the array of a [RadixBatch](Kind::RadixBatch), if it has one.
    pub(crate) fn array(&self) -> Option<ArrayView> {
        self.at("/spec/array").is_object().then(|| ArrayView {
            spec: decode_or_default(self.at("/spec/array")),
            status: decode_or_default(self.at("/status/array")),
        })
    }

    /// Returns the jobs of a [RadixBatch](Kind::RadixBatch), in the order of its spec. Of an array, these are the
    /// jobs in its status, and each entry also stands for its job's spec.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = BatchJob<'_>> {
        let statuses = self.list("/status/jobStatuses");
        let specs = if self.at("/spec/array").is_object() {
            statuses
        } else {
            self.list("/spec/jobs")
        };
        specs.iter().enumerate().map(move |(index, spec)| {
            // A job's status is usually at the same index as its spec, so that index is tried
            // first.
            let mut candidates = statuses.get(index).into_iter().chain(statuses);
            let status = candidates
                .find(|status| status["name"] == spec["name"])
                .unwrap_or(&Value::Null);
            BatchJob {
                batch: self.name(),
                index,
                spec,
                status,
            }
        })
    }
}

/// The `spec.array` and the `status.array` of a RadixBatch.
pub(crate) struct ArrayView {
    pub(crate) spec: Array,
    pub(crate) status: ArrayStatus,
}

impl ArrayView {
    /// An array of a `count` has its items before the controller has seen it.
    pub(crate) fn layout(&self) -> Layout {
        let counted = ArrayStatus {
            items: self.status.items.or(self.spec.count),
            ..ArrayStatus::default()
        };
        Layout::of(&self.spec, &counted)
    }

    /// Returns the requests that the controller has yet to apply.
    pub(crate) fn open_requests(&self) -> impl Iterator<Item = &ArrayRequest> {
        self.spec
            .requests
            .iter()
            .filter(|request| request.id > self.status.last_request)
    }

    pub(crate) fn phase_without_entry(&self, index: u32) -> &'static str {
        match self.status.result_without_entry(index) {
            None => "Waiting",
            Some(FinalPhase::Succeeded) => "Succeeded",
            Some(FinalPhase::Failed) => "Failed",
            Some(FinalPhase::Stopped) => "Stopped",
        }
    }
}

/// One job of a RadixBatch: an item of `spec.jobs`, and its item in `status.jobStatuses`. Both stay
/// JSON, because their API types have required fields and closed enums, so one unexpected value
/// would hide the whole job.
#[derive(Clone, Copy)]
pub(crate) struct BatchJob<'a> {
    batch: &'a str,
    pub(crate) index: usize,
    pub(crate) spec: &'a Value,
    pub(crate) status: &'a Value,
}

impl<'a> BatchJob<'a> {
    pub(crate) fn name(self) -> &'a str {
        self.spec.text("/name")
    }

    /// Returns the name of the job's Kubernetes Job, whether or not that exists.
    pub(crate) fn kubernetes_job_name(self) -> String {
        format!("{}-{}", self.batch, self.name())
    }

    pub(crate) fn is_stop_requested(self) -> bool {
        self.spec["stop"] == true
    }

    /// Returns the job's phase. A user restarts a job by changing its `restart` field, which the
    /// controller copies to the status. Until then the status describes the previous run, so the
    /// job counts as `Waiting`.
    pub(crate) fn phase(self) -> &'a str {
        let requested = self.spec.text("/restart");
        let is_restart_pending = !requested.is_empty() && requested != self.status.text("/restart");
        match self.status.text("/phase") {
            "" => "Waiting",
            _ if is_restart_pending && !self.is_stop_requested() => "Waiting",
            phase => phase,
        }
    }

    pub(crate) fn is_done(self) -> bool {
        matches!(self.phase(), "Succeeded" | "Failed" | "Stopped")
    }
}

#[cfg(test)]
impl Object {
    /// Creates an object whose UID is its name.
    pub(crate) fn fake(kind: Kind, name: &str, mut json: Value) -> Self {
        json["metadata"]["name"] = name.into();
        json["metadata"]["uid"] = name.into();
        json["metadata"]["generation"] = 2.into();
        Self::new(kind, serde_json::from_value(json).unwrap())
    }
}

#[cfg(test)]
mod tests {
    use drover_api::sandbox::{BatchSandbox, SandboxPhase};

    use super::*;

    #[test]
    fn a_missing_or_mistyped_field_does_not_hide_the_others() {
        let spec = json!({"replicas": 3, "pause": "yes", "poolRef": "p"});
        let status = json!({"phase": "Paused", "ready": 2, "allocated": "two"});
        let sandbox = Object::fake(
            Kind::BatchSandbox,
            "s",
            json!({"spec": spec, "status": status}),
        );

        let spec = sandbox.sandbox_spec().unwrap();
        assert_eq!((spec.replicas, spec.pause, &*spec.pool_ref), (3, None, "p"));
        let status = sandbox.status::<BatchSandbox>();
        assert_eq!(
            (status.phase, status.ready, status.allocated),
            (Some(SandboxPhase::Paused), 2, 0)
        );
    }

    #[test]
    fn a_status_that_is_not_an_object_reads_as_empty() {
        for status in [Value::Null, json!(7), json!([1, 2])] {
            let sandbox = Object::fake(Kind::BatchSandbox, "s", json!({"status": status}));
            assert_eq!(sandbox.status::<BatchSandbox>(), Default::default());
        }
    }
}
