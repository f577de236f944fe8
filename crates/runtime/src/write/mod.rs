//! Requests that change the cluster: their description as data, and their execution.

mod apply;
mod executor;
mod failure;
mod request;
mod retries;

use std::{
    any::TypeId,
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
};

pub use apply::AppliedView;
pub(crate) use apply::FIELD_MANAGER;
use drover_core::{conditions::Cause, meta::MetaExt};
pub use executor::WRITES_PER_RECONCILE;
pub(crate) use executor::{Caches, Executor, WriteGroup};
pub use failure::{Failure, FailureReason, UNKNOWN_FIELD};
use kube::ResourceExt;
pub(crate) use retries::{RETRY, Retries};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Key, View};

/// What a [`Write`] does.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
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

/// The object that a write is for.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct WriteTarget {
    pub(crate) view: TypeId,
    pub(crate) kind: String,
    pub(crate) name: String,
    /// `None` means the namespace of the object that is being reconciled.
    namespace: Option<String>,
}

impl WriteTarget {
    pub(crate) fn of<V: View>(name: &str) -> Self {
        Self {
            view: TypeId::of::<V>(),
            kind: V::kind(&()).into_owned(),
            name: name.to_owned(),
            namespace: None,
        }
    }

    pub(crate) fn key(&self, reconciled: &Key) -> Key {
        match &self.namespace {
            Some(namespace) => Key::new(namespace, &self.name),
            None => reconciled.with_name(&self.name),
        }
    }
}

/// What similar writes have in common: the verb, kind, subresource and [tag](Write::tagged). The writes of
/// one class share a back-off.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct WriteClass {
    verb: Verb,
    view: TypeId,
    subresource: Option<&'static str>,
    /// The hash of the tag, or 0.
    tag: u64,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Method {
    Create,
    MergePatch,
    StrategicPatch,
    /// A server-side apply that creates or updates, as the verb says.
    Apply(Verb),
    Delete,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum EventType {
    Normal,
    Warning,
}

/// What happens to a create whose object has fields that the API server does not know.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FieldValidation {
    /// The API server drops those fields.
    Ignore,
    /// The API server drops those fields, and a Warning event names them.
    Warn,
    /// The create fails as [invalid](FailureReason::Invalid), and the failure names those fields.
    Strict,
}

/// A request that is sent just before a write. Its answer can withhold the write, or complete its body.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Guard {
    /// The API server must accept this dry run.
    Accepted(Write),
    /// The object with this UID must be gone.
    Gone(WriteTarget, String),
    /// The object with this UID must exist, and must not be terminating.
    Alive(WriteTarget, String),
    /// The body is completed from the objects that these dry runs would store.
    FillFromDryRuns(Vec<Write>, Fill),
    /// The body is completed from the whole object with this UID.
    FillFromObject(WriteTarget, String, Fill),
}

/// Completes a write's body, the first argument, from the API server's answer, the second.
#[derive(Clone)]
pub(crate) struct Fill(pub(crate) Arc<FillFn>);

type FillFn = dyn Fn(&mut Value, Value) + Send + Sync;

impl fmt::Debug for Fill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Fill")
    }
}

/// Functions cannot be compared. The other fields of a write are enough to tell two writes apart.
impl PartialEq for Fill {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// One request that changes the cluster, by default in the namespace of the object that is being reconciled.
///
/// Every write is safe to send twice or late: a create has a fixed name, and an update or a delete applies
/// only to the `resourceVersion` that was observed.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Write {
    pub(crate) target: WriteTarget,
    pub(crate) method: Method,
    pub(crate) body: Value,
    pub(crate) is_dry_run: bool,
    pub(crate) field_validation: FieldValidation,
    pub(crate) subresource: Option<&'static str>,
    event: Option<(EventType, Cause)>,
    guards: Vec<Guard>,
    /// The hash of the tag, or 0.
    tag: u64,
}

impl Write {
    fn new<V: View>(name: &str, method: Method, body: Value) -> Self {
        Self {
            target: WriteTarget::of::<V>(name),
            method,
            body,
            is_dry_run: false,
            field_validation: FieldValidation::Ignore,
            subresource: None,
            event: None,
            guards: Vec::new(),
            tag: 0,
        }
    }

    /// Creates `object` under `name`, as the kind that `V` is a view of. `object` is a Kubernetes type, or
    /// a JSON object.
    pub fn create<V: View>(name: &str, object: impl Serialize) -> Self {
        let mut object = json!(object);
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

    /// Applies `patch`, a JSON object, as a strategic merge patch. Only built-in kinds support that.
    pub fn strategic_patch<V: View>(object: &V, patch: Value) -> Self {
        Self {
            method: Method::StrategicPatch,
            ..Self::patch(object, patch)
        }
    }

    /// Sets the annotation `key`, or removes it if `value` is `None`.
    pub fn annotate<V: View>(object: &V, key: &str, value: Option<&str>) -> Self {
        Self::patch(object, json!({"metadata": {"annotations": {key: value}}}))
    }

    /// Adds a finalizer. Returns `None` if the object already has it.
    pub fn add_finalizer<V: View>(object: &V, finalizer: &str) -> Option<Self> {
        if object.has_finalizer(finalizer) {
            return None;
        }
        let all: Vec<_> = object
            .finalizers()
            .iter()
            .map(String::as_str)
            .chain([finalizer])
            .collect();
        Some(Self::patch(object, json!({"metadata": {"finalizers": all}})).tagged("finalizer"))
    }

    /// Removes a finalizer. Returns `None` if the object does not have it.
    pub fn remove_finalizer<V: View>(object: &V, finalizer: &str) -> Option<Self> {
        if !object.has_finalizer(finalizer) {
            return None;
        }
        let rest: Vec<_> = object
            .finalizers()
            .iter()
            .filter(|held| *held != finalizer)
            .collect();
        Some(Self::patch(object, json!({"metadata": {"finalizers": rest}})).tagged("finalizer"))
    }

    /// Deletes `object`. The garbage collector deletes its dependents in the background.
    pub fn delete<V: View>(object: &V) -> Self {
        Self::deletion(object, "Background")
    }

    /// Deletes `object`, which stays until its dependents are gone.
    pub fn delete_in_foreground<V: View>(object: &V) -> Self {
        Self::deletion(object, "Foreground")
    }

    fn deletion<V: View>(object: &V, propagation: &str) -> Self {
        let preconditions =
            json!({"uid": object.uid_str(), "resourceVersion": object.meta().resource_version});
        let options = json!({"preconditions": preconditions, "propagationPolicy": propagation});
        Self::new::<V>(object.name(), Method::Delete, options)
    }

    /// Sets how this create treats unknown fields. Use it for an object that is made from a user's template.
    pub fn with_field_validation(self, field_validation: FieldValidation) -> Self {
        Self {
            field_validation,
            ..self
        }
    }

    /// Overrides the grace period of the pod that this write deletes.
    pub fn with_grace_period(mut self, seconds: u32) -> Self {
        self.body["gracePeriodSeconds"] = seconds.into();
        self
    }

    /// Sends this patch to a subresource whose reply is the whole object, such as a pod's `resize`.
    pub fn to_subresource(self, name: &'static str) -> Self {
        Self {
            subresource: Some(name),
            ..self
        }
    }

    /// Sends this write to `namespace`, if one is given. That includes the dry run of an earlier
    /// [`if_accepted`](Self::if_accepted).
    pub fn in_namespace(mut self, namespace: Option<&str>) -> Self {
        self.target.namespace = namespace.map(str::to_owned);
        for guard in &mut self.guards {
            if let Guard::Accepted(dry_run) = guard {
                dry_run.target.namespace.clone_from(&self.target.namespace);
            }
        }
        self
    }

    /// Names the purpose of this write. A failure delays only writes with the same tag, so a write that
    /// replaces a failed write to the same object needs a tag of its own.
    pub fn tagged(self, tag: impl Hash) -> Self {
        let tag = BuildHasherDefault::<DefaultHasher>::default().hash_one(tag);
        Self { tag, ..self }
    }

    /// Publishes a Normal event on the reconciled object once this write has succeeded.
    pub fn with_event(self, reason: &str, message: impl Into<String>) -> Self {
        Self {
            event: Some((EventType::Normal, Cause::new(reason, message))),
            ..self
        }
    }

    /// Publishes a Warning event on the reconciled object once this write has succeeded.
    pub fn with_warning(self, reason: &str, message: impl Into<String>) -> Self {
        Self {
            event: Some((EventType::Warning, Cause::new(reason, message))),
            ..self
        }
    }

    /// Like [`if_accepted`](Self::if_accepted), for the creation of `object` under strict field validation.
    pub fn if_valid<V: View>(self, name: &str, object: impl Serialize) -> Self {
        self.if_accepted(
            Self::create::<V>(name, object).with_field_validation(FieldValidation::Strict),
        )
    }

    /// Sends `other` as a dry run first. If the API server refuses the dry run, this write fails with that
    /// answer and is not sent. A taken name and a full quota do not count as refusals.
    pub fn if_accepted(self, mut other: Self) -> Self {
        // A dry run stores nothing, so its unknown fields are not worth a Warning event.
        if other.field_validation == FieldValidation::Warn {
            other.field_validation = FieldValidation::Ignore;
        }
        self.guarded(Guard::Accepted(other.as_dry_run()))
    }

    /// Sends this write only if a live read confirms that the object with this name and UID is gone.
    pub fn if_gone<V: View>(self, name: &str, uid: &str) -> Self {
        self.guarded(Guard::Gone(WriteTarget::of::<V>(name), uid.to_owned()))
    }

    /// Sends this write only if a live read confirms that `owner` is not being deleted. The garbage
    /// collector would delete whatever such an owner adopts.
    pub fn if_alive<V: View>(self, owner: &V) -> Self {
        self.guarded(Guard::Alive(
            WriteTarget::of::<V>(owner.name()),
            owner.uid_str().to_owned(),
        ))
    }

    /// Reads the whole JSON of `source`, and lets `fill` complete the body from it. Use it for fields that
    /// the cached view leaves out.
    pub fn filled_from<V: View>(self, source: &V, fill: fn(&mut Value, Value)) -> Self {
        let (target, uid) = (
            WriteTarget::of::<V>(source.name()),
            source.uid_str().to_owned(),
        );
        self.guarded(Guard::FillFromObject(target, uid, Fill(Arc::new(fill))))
    }

    /// Sends `others` as dry runs, and lets `fill` complete the body from the results. `fill` gets an array
    /// with one element for each dry run: the object after admission, or null if it was refused.
    pub fn filled_from_dry_runs(
        self,
        others: &[Self],
        fill: impl Fn(&mut Value, Value) + Send + Sync + 'static,
    ) -> Self {
        let dry_runs = others.iter().map(Self::as_dry_run).collect();
        self.guarded(Guard::FillFromDryRuns(dry_runs, Fill(Arc::new(fill))))
    }

    fn as_dry_run(&self) -> Self {
        Self {
            is_dry_run: true,
            ..self.clone()
        }
    }

    fn guarded(mut self, guard: Guard) -> Self {
        self.guards.push(guard);
        self
    }

    /// The failure of an earlier attempt at this write, if `failures` has one.
    ///
    /// Two writes are attempts at the same thing if they have the same verb, object, subresource and
    /// [tag](Self::tagged). Updates and deletes must also have the same `resourceVersion` or the same body.
    pub fn failure<'a>(&self, failures: &'a [Failure]) -> Option<&'a Failure> {
        failures
            .iter()
            .find(|failure| failure.fingerprint.matches(self))
    }

    /// What the write does.
    pub fn verb(&self) -> Verb {
        match self.method {
            Method::Create => Verb::Create,
            Method::MergePatch | Method::StrategicPatch => Verb::Update,
            Method::Apply(verb) => verb,
            Method::Delete => Verb::Delete,
        }
    }

    /// The name of the object that the write is for.
    pub fn name(&self) -> &str {
        &self.target.name
    }

    /// The object, patch or delete options that the write sends.
    pub fn body(&self) -> &Value {
        &self.body
    }

    fn class(&self) -> WriteClass {
        WriteClass {
            verb: self.verb(),
            view: self.target.view,
            subresource: self.subresource,
            tag: self.tag,
        }
    }

    /// The JSON pointer to the `resourceVersion` precondition in the body.
    fn version_pointer(&self) -> &'static str {
        match self.method {
            Method::Delete => "/preconditions/resourceVersion",
            _ => "/metadata/resourceVersion",
        }
    }

    fn resource_version(&self) -> Option<&str> {
        self.body.pointer(self.version_pointer())?.as_str()
    }
}

/// Such as `create Pod web-0` or `update Pod web-0/status`.
impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {} {}",
            self.verb(),
            self.target.kind,
            self.target.name
        )?;
        self.subresource.map_or(Ok(()), |name| write!(f, "/{name}"))
    }
}
