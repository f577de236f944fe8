//! Builds the tree of an object and its descendants, with the health of each. The root cause of an
//! unhealthy object is the problem in its tree that best explains the object's state, such as a pod
//! whose image cannot be pulled.
//!
//! This module does no I/O. [`Kind`] describes each of Drover's kinds.

mod assess;
mod batch;
mod children;
mod dependencies;
mod pod;
mod progress;
mod startup;
#[cfg(test)]
mod tests;
mod verify;

use std::cmp::Reverse;

pub(crate) use assess::{WaitResult, has_finished, health, is_served, outcome};
pub(crate) use batch::FailedItems;
pub(crate) use children::ChildIndex;
use drover_core::{
    conditions::{RECONCILING, STALLED},
    health::{Code, Health, Lifetime},
    pod::ContainerStatus,
};
use jiff::Timestamp;
pub(crate) use progress::Progress;
use serde::{Serialize, Serializer};
pub(crate) use verify::pods_counted_as_ready;

use crate::{
    kind::Kind,
    object::{Fields, Object},
    sandbox::Task,
};

const PROBLEMS_OF_AN_AWAITED_POOL: usize = 3;

/// One object in the tree. Its serialized form is the output of `-o json`.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TreeNode {
    pub(crate) kind: Kind,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) status: Code,
    pub(crate) message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) progress: Option<Progress>,
    /// The root cause, which is set unless the object is healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cause: Option<RootCause>,
    /// Says that no controller seems to serve the object, and why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) no_controller: Option<String>,
    /// The last lines of the log of the container at fault.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) log: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) failed: Option<FailedItems>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) children: Vec<TreeNode>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) tasks: Vec<Task>,
    #[serde(skip)]
    pub(crate) created: Option<Timestamp>,
}

/// The reason why an object is not healthy.
#[derive(Clone, Debug)]
pub(crate) struct RootCause {
    /// A message that names the object at fault.
    pub(crate) message: String,
    /// The CamelCase reason of the condition or the container state that shows the problem.
    reason: String,
    severity: Severity,
    pub(crate) log: Option<LogSource>,
}

/// The container whose log may explain a cause.
#[derive(Clone, Debug)]
pub(crate) struct LogSource {
    pub(crate) pod: String,
    pub(crate) container: String,
    /// Whether the run that has failed is over, and the container is running again.
    pub(crate) is_previous: bool,
}

impl LogSource {
    /// Returns `None` for a container that has never run.
    fn of(pod: &Object, container: &ContainerStatus) -> Option<Self> {
        let (is_running, has_exited) = (
            container.state.is_running(),
            container.last_exit().is_some(),
        );
        (is_running || has_exited).then(|| Self {
            pod: pod.name().to_owned(),
            container: container.name.clone(),
            is_previous: is_running && has_exited,
        })
    }
}

impl Serialize for RootCause {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.message)
    }
}

/// The severity of a cause. A more severe cause is preferred as the root cause.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Severity {
    /// The object is progressing normally.
    Normal,
    /// The object waits for something that is known, as it would during a normal start.
    Starting,
    /// The object is blocked by a problem that may be transient.
    Blocked,
    /// The object has failed.
    Failure,
}

impl TreeNode {
    /// Builds the tree for one of Drover's objects.
    pub(crate) fn of(object: &Object, index: &ChildIndex<'_>) -> Self {
        if object.kind == Kind::RadixBatch {
            return Self::without_children(object)
                .with_children(batch::jobs(object, index), object)
                .with_quota(index);
        }
        let lifetime = if object.kind == Kind::Job {
            Lifetime::FromSpec
        } else {
            Lifetime::LongRunning
        };
        let node = |child: &Object| match child.kind {
            Kind::Pod if object.kind == Kind::Pool && index.is_granted(child) => {
                // A problem of a pod that is granted to a sandbox is not the pool's problem.
                let mut granted = pod::node(child, lifetime, index);
                if let Some(cause) = &mut granted.cause {
                    cause.severity = Severity::Normal;
                }
                granted
            }
            Kind::Pod => pod::node(child, lifetime, index),
            Kind::Pool | Kind::CNPool => Self::of_awaited_pool(child, index),
            _ => Self::of(child, index),
        };
        let children = index.children(object).into_iter().map(node).collect();
        Self::without_children(object)
            .with_children(children, object)
            .with_quota(index)
    }

    /// Builds the tree node for a pod that should run until it is deleted.
    pub(crate) fn of_pod(pod: &Object, index: &ChildIndex<'_>) -> Self {
        pod::node(pod, Lifetime::LongRunning, index)
    }

    /// Builds the tree of a pool for which another object waits. It has only the pool's first few problems.
    fn of_awaited_pool(pool: &Object, index: &ChildIndex<'_>) -> Self {
        if let Some(node) = index.pools.borrow().get(pool.uid()) {
            return node.clone();
        }
        let mut node = Self::of(pool, index);
        node.children.retain(|child| child.status != Code::Healthy);
        node.children.sort_by_key(Self::rank);
        node.children.truncate(PROBLEMS_OF_AN_AWAITED_POOL);
        index
            .pools
            .borrow_mut()
            .insert(pool.uid().into(), node.clone());
        node
    }

    /// A key that sorts the most severe problems first, and healthy objects last.
    pub(crate) fn rank(&self) -> impl Ord + use<> {
        Reverse(self.cause.as_ref().map(|cause| cause.severity))
    }

    /// Adds the quota that this tree node's own message names.
    fn with_quota(mut self, index: &ChildIndex<'_>) -> Self {
        self.children
            .extend(dependencies::quota(&self.message, index));
        self
    }

    /// Returns the root cause, or the object's own message if it is healthy.
    pub(crate) fn explanation(&self) -> &str {
        let own = format!("{} {}: ", self.kind, self.name);
        self.cause.as_ref().map_or(&self.message, |cause| {
            cause.message.strip_prefix(&own).unwrap_or(&cause.message)
        })
    }

    /// Creates a tree node whose cause is its own message.
    fn new(
        kind: Kind,
        namespace: &str,
        name: &str,
        Health { status, message }: Health,
        reason: &str,
    ) -> Self {
        let severity = if status >= Code::Degraded {
            Severity::Failure
        } else {
            Severity::Normal
        };
        let cause = RootCause {
            message: format!("{kind} {name}: {message}"),
            reason: reason.to_owned(),
            severity,
            log: None,
        };
        Self {
            kind,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            status,
            message,
            progress: None,
            cause: (status != Code::Healthy).then_some(cause),
            no_controller: None,
            log: Vec::new(),
            failed: None,
            children: Vec::new(),
            tasks: Vec::new(),
            created: None,
        }
    }

    fn without_children(object: &Object) -> Self {
        let condition = [STALLED, RECONCILING]
            .into_iter()
            .find_map(|type_| object.true_condition(type_));
        let reason = condition.as_ref().map_or("", |condition| &condition.reason);
        let node = Self {
            progress: Progress::of(object),
            failed: FailedItems::of(object),
            created: object.time("/metadata/creationTimestamp"),
            ..Self::new(
                object.kind,
                object.namespace(),
                object.name(),
                health(object),
                reason,
            )
        };
        // These reasons say that the API server has refused one of the controller's writes.
        match reason {
            "FailedCreate" | "FailedUpdate" | "FailedDelete" | "BindRefused" => {
                node.at_least(Severity::Blocked)
            }
            _ => node,
        }
    }

    /// Raises the severity of the cause to at least `severity`.
    fn at_least(mut self, severity: Severity) -> Self {
        if let Some(cause) = &mut self.cause {
            cause.severity = cause.severity.max(severity);
        }
        self
    }

    /// Adds the children. The most severe of their causes replaces this tree node's cause if it
    /// [`explains`] that cause. In a tie, the first child wins.
    fn with_children(mut self, children: Vec<Self>, object: &Object) -> Self {
        let most_severe = children
            .iter()
            .filter_map(|child| child.cause.as_ref())
            .rev()
            .max_by_key(|cause| cause.severity);
        if let (Some(own), Some(most_severe)) = (&mut self.cause, most_severe)
            && explains(most_severe, own, object)
        {
            own.clone_from(most_severe);
        }
        Self { children, ..self }
    }
}

/// Whether a child's cause explains the `own` cause of `object`, and so should be shown in its
/// place.
fn explains(of_child: &RootCause, own: &RootCause, object: &Object) -> bool {
    match (own.severity, of_child.severity) {
        // The object is waiting for its controller, whatever the state of its pods.
        _ if object.has_stale_status() => false,
        // A CollaSet's message says more about a pod's lifecycle than the pod itself does.
        (Severity::Normal, Severity::Normal) => {
            object.kind != Kind::CollaSet
                && matches!(
                    &*own.reason,
                    "PodsNotReady" | "PodNotReady" | "ClaimsNotReady"
                )
        }
        (Severity::Normal | Severity::Starting, _) => true,
        // A rejected write or an invalid spec would remain even if every pod were healthy.
        (Severity::Blocked, _) | (Severity::Failure, Severity::Normal) => false,
        (Severity::Failure, _) => {
            own.reason == of_child.reason
                || matches!(
                    &*own.reason,
                    "" | "JobsFailed"
                        | "MaxFailedExceeded"
                        | "TrialFailed"
                        | "ProgressDeadlineExceeded"
                        | "PodsCannotStart"
                )
        }
    }
}
