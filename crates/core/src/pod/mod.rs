//! A reduced pod type for caches, the diagnosis of pod failures, and the order in which to delete
//! pods.

mod failure;
mod order;
mod view;

pub use failure::{Failure, FailureSummary};
pub(crate) use failure::{failed_phase_cause, failing_container, invalid_image};
pub use order::{Criterion, DELETION_ORDER, compare};
pub use view::{
    Compute, Container, ContainerState, ContainerStatus, Phase, PodSpec, PodStatus, PodView,
    PvcVolume, ReadinessGate, Resources, RestartPolicy, Terminated, Waiting,
};

/// The pod condition by which Kubernetes announces a disruption.
pub const DISRUPTION_TARGET: &str = "DisruptionTarget";
