//! An object and all that is below it, each with its health, and the deepest cause. Nothing here does I/O.

mod batch;
mod family;
mod pod;
mod progress;
#[cfg(test)]
mod tests;
mod verdict;

use drover_core::health::{Code, Health, Lifetime};
pub(crate) use family::Family;
use jiff::Timestamp;
pub(crate) use progress::Progress;
use serde::{Serialize, Serializer};
pub(crate) use verdict::{Outcome, health, outcome};

use crate::{
    kind::Kind,
    object::{Fields, Object},
};

/// Its serialized form is the output of `-o json`.
#[derive(Debug, Serialize)]
pub(crate) struct Node {
    pub(crate) kind: Kind,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) status: Code,
    pub(crate) message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) progress: Option<Progress>,
    /// There is one unless it is healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cause: Option<Cause>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) children: Vec<Node>,
    #[serde(skip)]
    pub(crate) created: Option<Timestamp>,
}

/// Why something is not healthy.
#[derive(Clone, Debug)]
pub(crate) struct Cause {
    /// Names the object at fault.
    pub(crate) words: String,
    reason: String,
    weight: Weight,
}

impl Serialize for Cause {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.words)
    }
}

/// How much a cause explains.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Weight {
    /// Things take their time.
    Routine,
    /// Something is in the way, and may pass.
    Obstacle,
    Failure,
}

impl Node {
    /// The tree under one of Drover's objects.
    pub(crate) fn of(object: &Object, family: &Family<'_>) -> Self {
        if object.kind == Kind::RadixBatch {
            return Self::own(object).above(batch::jobs(object, family), object);
        }
        let lifetime = if object.kind == Kind::Job {
            Lifetime::FromSpec
        } else {
            Lifetime::LongRunning
        };
        let node = |child: &Object| match child.kind {
            Kind::Pod if object.kind == Kind::Pool && family::holder(child).is_some() => {
                // What happens to a pod that a sandbox holds is not the pool's trouble.
                let mut held = pod::node(child, lifetime);
                held.cause
                    .iter_mut()
                    .for_each(|cause| cause.weight = Weight::Routine);
                held
            }
            Kind::Pod => pod::node(child, lifetime),
            _ => Self::of(child, family),
        };
        Self::own(object).above(
            family.children(object).into_iter().map(node).collect(),
            object,
        )
    }

    /// The deepest cause, or what a healthy object says of itself.
    pub(crate) fn explanation(&self) -> &str {
        let own = format!("{} {}: ", self.kind, self.name);
        self.cause.as_ref().map_or(&self.message, |cause| {
            cause.words.strip_prefix(&own).unwrap_or(&cause.words)
        })
    }

    /// A node that is its own cause. `beside` is any object of its namespace.
    fn new(
        kind: Kind,
        name: &str,
        beside: &Object,
        Health { status, message }: Health,
        reason: &str,
    ) -> Self {
        let weight = if status >= Code::Degraded {
            Weight::Failure
        } else {
            Weight::Routine
        };
        let cause = Cause {
            words: format!("{kind} {name}: {message}"),
            reason: reason.to_owned(),
            weight,
        };
        Self {
            kind,
            namespace: beside.namespace().to_owned(),
            name: name.to_owned(),
            status,
            message,
            progress: None,
            cause: (status != Code::Healthy).then_some(cause),
            children: Vec::new(),
            created: None,
        }
    }

    fn own(object: &Object) -> Self {
        let busy = ["Stalled", "Reconciling"]
            .into_iter()
            .find(|type_| object.holds(type_));
        let reason = busy
            .and_then(|type_| object.condition(type_))
            .map_or("", |busy| busy.text("/reason"));
        let node = Self {
            progress: Progress::of(object),
            created: object.text("/metadata/creationTimestamp").parse().ok(),
            ..Self::new(object.kind, object.name(), object, health(object), reason)
        };
        node.obstructed_if(matches!(
            reason,
            "FailedCreate" | "FailedUpdate" | "FailedDelete" | "BindRefused"
        ))
    }

    fn obstructed_if(mut self, is_obstructed: bool) -> Self {
        if let Some(cause) = self.cause.as_mut().filter(|_| is_obstructed) {
            cause.weight = cause.weight.max(Weight::Obstacle);
        }
        self
    }

    /// Adds the children, and takes the first of their weightiest causes if it explains the object's own.
    fn above(mut self, children: Vec<Self>, object: &Object) -> Self {
        let deepest = children
            .iter()
            .filter_map(|child| child.cause.as_ref())
            .rev()
            .max_by_key(|cause| cause.weight);
        if let (Some(own), Some(deepest)) = (&mut self.cause, deepest)
            && explains(deepest, own, object)
        {
            own.clone_from(deepest);
        }
        Self { children, ..self }
    }
}

fn explains(deeper: &Cause, own: &Cause, object: &Object) -> bool {
    match (own.weight, deeper.weight) {
        // It waits for its controller, whatever its pods do.
        _ if object.is_stale() => false,
        // A CollaSet knows more of a pod's lifecycle than the pod shows.
        (Weight::Routine, Weight::Routine) => {
            object.kind != Kind::CollaSet
                && matches!(
                    &*own.reason,
                    "PodsNotReady" | "PodNotReady" | "ClaimsNotReady"
                )
        }
        (Weight::Routine, _) => true,
        // A refused write or a bad spec would remain if every pod were well.
        (Weight::Obstacle, _) | (Weight::Failure, Weight::Routine) => false,
        (Weight::Failure, _) => {
            own.reason == deeper.reason
                || matches!(&*own.reason, "" | "JobsFailed" | "ProgressDeadlineExceeded")
        }
    }
}
