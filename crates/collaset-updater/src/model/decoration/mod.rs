//! How PodDecorations change pods. Sets apply decorations, and their own controller reports on
//! that.

mod apply;
mod rollout;
pub(crate) mod strategy;

pub(crate) use apply::{apply, upsert};
pub(crate) use rollout::{
    InstanceRef, Rollout, Rollouts, SetWithPods, has_partition, latest_revisions,
};
