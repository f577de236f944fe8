//! The views of pods, claims and ReplicaSets that the reconcilers share.

mod caches;
pub(crate) mod claim;
pub(crate) mod deployment;
mod owners;
mod pod;
pub(crate) mod pod_patch;
mod replica_set;

pub(crate) use caches::Caches;
pub(crate) use pod::{PoolPod, phase};
pub(crate) use replica_set::{Origin, ReplicaSetView};
