//! How PodDecorations change pods. A PodDecoration adds containers, volumes and other parts to the
//! pods of the CollaSets that it selects. The controller for CollaSets applies it, and the
//! controller for PodDecorations reports on that.

mod apply;
mod rollout;
pub(crate) mod strategy;

pub(crate) use apply::{apply, upsert};
pub(crate) use rollout::{
    InstanceRef, Rollout, Rollouts, SetWithPods, has_partition, latest_revisions,
};
