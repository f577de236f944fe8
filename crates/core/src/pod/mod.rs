//! A small view of a pod, what is wrong with it, and which pod should go first.

mod failure;
mod order;
mod view;

pub use failure::{Failure, FailureSummary};
pub(crate) use failure::{failing_container, invalid_image, why_failed};
pub use order::{Criterion, DELETION_ORDER, compare};
pub use view::{
    ClaimVolume, Compute, Container, ContainerState, ContainerStatus, Phase, PodSpec, PodStatus,
    PodView, ReadinessGate, Resources, RestartPolicy, Terminated, Waiting,
};

/// The pod condition by which Kubernetes announces a disruption.
pub const DISRUPTION_TARGET: &str = "DisruptionTarget";
