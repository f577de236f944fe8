//! How PodDecorations change pods. A PodDecoration adds containers, volumes and other parts to the
//! pods of the CollaSets that it selects. The controller for CollaSets applies the decoration, and
//! the controller for PodDecorations reports how far its rollout has come.

mod apply;
mod rollout;
pub(crate) mod strategy;

pub(crate) use apply::{apply, upsert};
pub(crate) use rollout::{
    InstanceRef, Rollout, Rollouts, SetWithPods, has_partition, latest_revisions,
};
