//! What a controller decides: writes as plain data, warnings, and when to look again.

use std::{any::TypeId, fmt};

use drover_core::{conditions::Cause, meta::MetaExt};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::View;

/// The most writes that one call adds to a plan, and about the most that one pass sends, so that a
/// large object cannot starve a small one. The next pass plans the rest.
pub const WRITES_PER_PASS: usize = 128;

/// The writes that an object needs now.
///
/// They must not depend on each other. For a step that has to follow another, plan the first alone:
/// the runtime decides again as soon as it is done, exactly as it would after a crash at that point.
#[derive(Debug, Default)]
#[must_use]
pub struct Plan {
    pub(crate) groups: Vec<Group>,
    pub(crate) warnings: Vec<Cause>,
    pub(crate) wake_at: Option<Timestamp>,
}

#[derive(Debug)]
pub(crate) struct Group {
    pub(crate) writes: Vec<Write>,
    pub(crate) alike: bool,
}

impl Plan {
    /// Adds writes that stand or fall each on its own.
    pub fn write(self, writes: impl IntoIterator<Item = Write>) -> Self {
        self.group(writes, false)
    }

    /// Adds writes that are so alike that the refusal of one speaks for the rest, which are then not
    /// sent: a full quota or a bad template costs one request.
    pub fn write_alike(self, writes: impl IntoIterator<Item = Write>) -> Self {
        self.group(writes, true)
    }

    fn group(mut self, writes: impl IntoIterator<Item = Write>, alike: bool) -> Self {
        let writes: Vec<_> = writes.into_iter().take(WRITES_PER_PASS).collect();
        if !writes.is_empty() {
            self.groups.push(Group { writes, alike });
        }
        self
    }

    /// Adds standing warnings. Each becomes an event when it first appears, not on every pass.
    pub fn warn(mut self, causes: impl IntoIterator<Item = Cause>) -> Self {
        self.warnings.extend(causes);
        self
    }

    /// Asks for another pass no later than `deadline`.
    pub fn wake_at(mut self, deadline: Option<Timestamp>) -> Self {
        self.wake_at = self.wake_at.into_iter().chain(deadline).min();
        self
    }

    /// The planned writes, in order.
    pub fn writes(&self) -> impl Iterator<Item = &Write> {
        self.groups.iter().flat_map(|group| &group.writes)
    }

    /// The standing warnings.
    pub fn warnings(&self) -> &[Cause] {
        &self.warnings
    }

    /// When the next pass is due, if nothing changes before.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.wake_at
    }
}

/// What a [`Write`] does.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[expect(missing_docs, reason = "the verbs are the API's own")]
pub enum Verb {
    Create,
    Update,
    Delete,
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Create => "create",
            Self::Update => "update",
            Self::Delete => "delete",
        })
    }
}

/// An object of a watched kind, in the namespace of the object that is being reconciled.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Target {
    pub(crate) view: TypeId,
    pub(crate) kind: String,
    pub(crate) name: String,
}

impl Target {
    pub(crate) fn of<V: View>(name: &str) -> Self {
        Self { view: TypeId::of::<V>(), kind: V::kind(&()).into_owned(), name: name.to_owned() }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Method {
    Create,
    DryRunCreate,
    MergePatch,
    StrategicPatch,
    Delete,
}

/// One request that changes the cluster, in the namespace of the object that is being reconciled.
///
/// Every write is safe to send twice or late: a create has a name, and an update or a delete applies
/// only to the very version that was observed.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Write {
    pub(crate) target: Target,
    pub(crate) method: Method,
    pub(crate) body: Value,
    pub(crate) announcement: Option<Cause>,
    pub(crate) trial: Option<Box<Write>>,
}

impl Write {
    fn new<V: View>(name: &str, method: Method, body: Value) -> Self {
        Self { target: Target::of::<V>(name), method, body, announcement: None, trial: None }
    }

    /// Creates `object`, a JSON object, under `name` as the kind that `V` is a view of.
    pub fn create<V: View>(name: &str, mut object: Value) -> Self {
        object["apiVersion"] = V::api_version(&()).into();
        object["kind"] = V::kind(&()).into();
        object["metadata"]["name"] = name.into();
        Self::new::<V>(name, Method::Create, object)
    }

    /// Applies `patch`, a JSON object, as a merge patch.
    pub fn patch<V: View>(object: &V, mut patch: Value) -> Self {
        patch["metadata"]["resourceVersion"] = json!(object.meta().resource_version);
        Self::new::<V>(object.name(), Method::MergePatch, patch)
    }

    /// Applies `patch`, a JSON object, as a strategic merge patch. For built-in kinds only.
    pub fn strategic_patch<V: View>(object: &V, patch: Value) -> Self {
        Self { method: Method::StrategicPatch, ..Self::patch(object, patch) }
    }

    /// Deletes `object`, and its dependents in the background.
    pub fn delete<V: View>(object: &V) -> Self {
        let preconditions = json!({"uid": object.id(), "resourceVersion": object.meta().resource_version});
        let options = json!({"preconditions": preconditions, "propagationPolicy": "Background"});
        Self::new::<V>(object.name(), Method::Delete, options)
    }

    /// Adds a finalizer; `None` if it is there.
    pub fn add_finalizer<V: View>(object: &V, finalizer: &str) -> Option<Self> {
        let all: Vec<_> = object.finalizers().iter().map(String::as_str).chain([finalizer]).collect();
        (!object.holds_finalizer(finalizer))
            .then(|| Self::patch(object, json!({"metadata": {"finalizers": all}})))
    }

    /// Removes a finalizer; `None` if it is not there.
    pub fn remove_finalizer<V: View>(object: &V, finalizer: &str) -> Option<Self> {
        let rest: Vec<_> = object.finalizers().iter().filter(|held| *held != finalizer).collect();
        object
            .holds_finalizer(finalizer)
            .then(|| Self::patch(object, json!({"metadata": {"finalizers": rest}})))
    }

    /// Publishes an event on the reconciled object once the write has succeeded.
    pub fn announce(self, reason: &str, message: impl Into<String>) -> Self {
        Self { announcement: Some(Cause::new(reason, message)), ..self }
    }

    /// Withholds this write if the API server refuses `object` in a dry run of its creation, for any
    /// reason but a taken name or a full quota.
    pub fn if_valid<V: View>(self, name: &str, object: Value) -> Self {
        let trial = Self { method: Method::DryRunCreate, ..Self::create::<V>(name, object) };
        Self { trial: Some(Box::new(trial)), ..self }
    }

    /// What the write does.
    pub fn verb(&self) -> Verb {
        match self.method {
            Method::Create | Method::DryRunCreate => Verb::Create,
            Method::MergePatch | Method::StrategicPatch => Verb::Update,
            Method::Delete => Verb::Delete,
        }
    }

    /// The object, patch or delete options that it sends.
    pub fn body(&self) -> &Value {
        &self.body
    }
}

/// Such as `create Pod web-0`.
impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.verb(), self.target.kind, self.target.name)
    }
}
