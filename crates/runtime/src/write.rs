//! A request that changes the cluster, as plain data.

use std::{any::TypeId, fmt, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{Key, View, reconcile::events::Severity};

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

/// An object of a watched kind.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Target {
    pub(crate) view: TypeId,
    pub(crate) kind: String,
    pub(crate) name: String,
    /// `None` for that of the object that is being reconciled.
    namespace: Option<String>,
}

impl Target {
    pub(crate) fn of<V: View>(name: &str) -> Self {
        Self {
            view: TypeId::of::<V>(),
            kind: V::kind(&()).into_owned(),
            name: name.to_owned(),
            namespace: None,
        }
    }

    pub(crate) fn key(&self, reconciled: &Key) -> Key {
        self.namespace.as_ref().map_or_else(
            || reconciled.sibling(&self.name),
            |namespace| Key::new(namespace, &self.name),
        )
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Method {
    Create,
    MergePatch,
    StrategicPatch,
    Delete,
}

/// What happens to a create whose object has fields that the API server does not know.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FieldValidation {
    /// The API server drops those fields.
    Ignore,
    /// The API server drops those fields, and a Warning event names them.
    Warn,
    /// The create fails as [invalid](crate::Refusal::Invalid), and the failure names those fields.
    Strict,
}

/// What the API server is asked just before a write.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Guard {
    /// Whether it would accept this dry run.
    Trial(Write),
    /// For the objects that these dry runs would store.
    DryRuns(Vec<Write>, Fill),
    /// Whether the object with this UID is gone.
    Gone(Target, String),
    /// Whether the object with this UID is there, and not being deleted.
    Alive(Target, String),
    /// For the object with this UID, whole.
    Source(Target, String, Fill),
}

/// Completes a write's body from what the API server has said.
#[derive(Clone)]
pub(crate) struct Fill(pub(crate) Arc<FillFn>);

type FillFn = dyn Fn(&mut Value, Value) + Send + Sync;

impl fmt::Debug for Fill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Fill")
    }
}

/// Functions cannot be compared, and the rest of a write tells it from another.
impl PartialEq for Fill {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// One request that changes the cluster, by default in the namespace of the object that is being reconciled.
///
/// Every write is safe to send twice or late: a create has a name, and an update or a delete applies
/// only to the very version that was observed.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Write {
    pub(crate) target: Target,
    pub(crate) method: Method,
    pub(crate) body: Value,
    pub(crate) is_dry_run: bool,
    pub(crate) field_validation: FieldValidation,
    pub(crate) announcement: Option<(Severity, Cause)>,
    pub(crate) subresource: Option<&'static str>,
    pub(crate) guards: Vec<Guard>,
    pub(crate) renaming: Option<Box<Write>>,
    pub(crate) fallback: Option<Box<(Write, Fill)>>,
    pub(crate) waits_for_quota: bool,
    pub(crate) no_effect_fallback: Option<Box<Write>>,
}

impl Write {
    fn new<V: View>(name: &str, method: Method, body: Value) -> Self {
        Self {
            target: Target::of::<V>(name),
            method,
            body,
            is_dry_run: false,
            field_validation: FieldValidation::Ignore,
            announcement: None,
            subresource: None,
            guards: Vec::new(),
            renaming: None,
            fallback: None,
            waits_for_quota: true,
            no_effect_fallback: None,
        }
    }

    /// Creates `object`, a JSON object, under `name` as the kind that `V` is a view of.
    pub fn create<V: View>(name: &str, mut object: Value) -> Self {
        object["apiVersion"] = V::api_version(&()).into();
        object["kind"] = V::kind(&()).into();
        object["metadata"]["name"] = name.into();
        Self::new::<V>(name, Method::Create, object)
    }

    /// Sets how this create treats unknown fields, for an object that is made from a user's template.
    pub fn validating_fields(self, field_validation: FieldValidation) -> Self {
        Self {
            field_validation,
            ..self
        }
    }

    /// Applies `patch`, a JSON object, as a merge patch.
    pub fn patch<V: View>(object: &V, mut patch: Value) -> Self {
        patch["metadata"]["resourceVersion"] = json!(object.meta().resource_version);
        Self::new::<V>(object.name(), Method::MergePatch, patch)
    }

    /// Applies `patch`, a JSON object, as a strategic merge patch. For built-in kinds only.
    pub fn strategic_patch<V: View>(object: &V, patch: Value) -> Self {
        Self {
            method: Method::StrategicPatch,
            ..Self::patch(object, patch)
        }
    }

    /// Sends this patch to a subresource whose reply is the object, such as a pod's `resize`.
    pub fn to_subresource(self, name: &'static str) -> Self {
        Self {
            subresource: Some(name),
            ..self
        }
    }

    /// Deletes `object`, and its dependents in the background.
    pub fn delete<V: View>(object: &V) -> Self {
        Self::deletion(object, "Background")
    }

    /// Deletes `object`, which stays until its dependents are gone.
    pub fn delete_in_foreground<V: View>(object: &V) -> Self {
        Self::deletion(object, "Foreground")
    }

    /// Gives the pod that this deletes `seconds` to stop, in place of its own grace period.
    pub fn with_grace_period(mut self, seconds: u32) -> Self {
        self.body["gracePeriodSeconds"] = seconds.into();
        self
    }

    fn deletion<V: View>(object: &V, propagation: &str) -> Self {
        let preconditions =
            json!({"uid": object.uid_str(), "resourceVersion": object.meta().resource_version});
        let options = json!({"preconditions": preconditions, "propagationPolicy": propagation});
        Self::new::<V>(object.name(), Method::Delete, options)
    }

    /// Adds a finalizer; `None` if it is there.
    pub fn add_finalizer<V: View>(object: &V, finalizer: &str) -> Option<Self> {
        let all: Vec<_> = object
            .finalizers()
            .iter()
            .map(String::as_str)
            .chain([finalizer])
            .collect();
        (!object.holds_finalizer(finalizer))
            .then(|| Self::patch(object, json!({"metadata": {"finalizers": all}})))
    }

    /// Removes a finalizer; `None` if it is not there.
    pub fn remove_finalizer<V: View>(object: &V, finalizer: &str) -> Option<Self> {
        let rest: Vec<_> = object
            .finalizers()
            .iter()
            .filter(|held| *held != finalizer)
            .collect();
        object
            .holds_finalizer(finalizer)
            .then(|| Self::patch(object, json!({"metadata": {"finalizers": rest}})))
    }

    /// Publishes an event on the reconciled object once the write has succeeded.
    pub fn announce(self, reason: &str, message: impl Into<String>) -> Self {
        Self {
            announcement: Some((Severity::Normal, Cause::new(reason, message))),
            ..self
        }
    }

    /// Like [`announce`](Self::announce), with a Warning event. Those have no rate limit.
    pub fn announce_as_warning(self, reason: &str, message: impl Into<String>) -> Self {
        Self {
            announcement: Some((Severity::Warning, Cause::new(reason, message))),
            ..self
        }
    }

    /// Withholds this write if the API server refuses `object` in a dry run of its creation, for any
    /// reason but a taken name or a full quota. An unknown field is such a reason.
    pub fn if_valid<V: View>(self, name: &str, object: Value) -> Self {
        self.if_accepted(Self::create::<V>(name, object).validating_fields(FieldValidation::Strict))
    }

    /// Withholds this write if the API server refuses a dry run of `trial`, for any reason but a taken
    /// name or a full quota. The dry run stores nothing, so its unknown fields cause no Warning event.
    pub fn if_accepted(self, mut trial: Self) -> Self {
        if trial.field_validation == FieldValidation::Warn {
            trial.field_validation = FieldValidation::Ignore;
        }
        self.guarded(Guard::Trial(trial.as_dry_run()))
    }

    fn as_dry_run(&self) -> Self {
        Self {
            is_dry_run: true,
            ..self.clone()
        }
    }

    /// For a create whose name is ours to choose: if a stranger has that, `renaming` is sent, after which
    /// the controller must choose another.
    pub fn if_name_taken(self, renaming: Self) -> Self {
        Self {
            renaming: Some(Box::new(renaming)),
            ..self
        }
    }

    /// Withholds this write if the API server, unlike the cache, has the object with this name and UID.
    pub fn if_gone<V: View>(self, name: &str, uid: &str) -> Self {
        self.guarded(Guard::Gone(Target::of::<V>(name), uid.to_owned()))
    }

    /// Withholds this write if the API server, unlike the cache, knows that `owner` is being deleted.
    /// What such an owner adopts, the garbage collector deletes.
    pub fn if_alive<V: View>(self, owner: &V) -> Self {
        self.guarded(Guard::Alive(
            Target::of::<V>(owner.name()),
            owner.uid_str().to_owned(),
        ))
    }

    /// If this write is invalid or forbidden, for any reason but a full quota, `fallback` is sent and
    /// nothing has failed. `explain` first gives its body the API server's answer, as a string.
    pub fn if_refused(
        self,
        fallback: Self,
        explain: impl Fn(&mut Value, Value) + Send + Sync + 'static,
    ) -> Self {
        Self {
            fallback: Some(Box::new((fallback, Fill(Arc::new(explain))))),
            ..self
        }
    }

    /// If this patch is accepted but changes nothing, as when admission adjusts it, `fallback` is sent and
    /// nothing has failed.
    pub fn if_no_effect(self, fallback: Self) -> Self {
        Self {
            no_effect_fallback: Some(Box::new(fallback)),
            ..self
        }
    }

    /// Lets a full quota count for [`if_refused`](Self::if_refused) too.
    pub fn even_for_quota(self) -> Self {
        Self {
            waits_for_quota: false,
            ..self
        }
    }

    fn guarded(mut self, guard: Guard) -> Self {
        self.guards.push(guard);
        self
    }

    /// Has `fill` complete the body from the whole JSON of `source`, for what its view leaves out.
    pub fn filled_from<V: View>(self, source: &V, fill: fn(&mut Value, Value)) -> Self {
        let target = Target::of::<V>(source.name());
        self.guarded(Guard::Source(
            target,
            source.uid_str().to_owned(),
            Fill(Arc::new(fill)),
        ))
    }

    /// Has `fill` complete the body from dry runs of `trials`. It gets an array with an element for each:
    /// the object as admission has left it, or null if the API server has refused it.
    pub fn filled_from_dry_runs(
        self,
        trials: &[Self],
        fill: impl Fn(&mut Value, Value) + Send + Sync + 'static,
    ) -> Self {
        self.guarded(Guard::DryRuns(
            trials.iter().map(Self::as_dry_run).collect(),
            Fill(Arc::new(fill)),
        ))
    }

    /// Sends this write, and the dry run that it has been given, to `namespace`, if one is given.
    pub fn in_namespace(mut self, namespace: Option<&str>) -> Self {
        self.target.namespace = namespace.map(str::to_owned);
        for guard in &mut self.guards {
            if let Guard::Trial(trial) = guard {
                trial.target.namespace.clone_from(&self.target.namespace);
            }
        }
        self
    }

    /// Whether both create one object, or patch the same part of one version of it.
    pub(crate) fn attempts_the_same_as(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|write| {
            (
                &write.target,
                write.method,
                write.subresource,
                &write.body["metadata"]["resourceVersion"],
            )
        });
        self.method != Method::Delete && ours == theirs
    }

    /// What the write does.
    pub fn verb(&self) -> Verb {
        match self.method {
            Method::Create => Verb::Create,
            Method::MergePatch | Method::StrategicPatch => Verb::Update,
            Method::Delete => Verb::Delete,
        }
    }

    /// The object, patch or delete options that it sends.
    pub fn body(&self) -> &Value {
        &self.body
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
