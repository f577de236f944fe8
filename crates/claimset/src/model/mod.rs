//! The cached forms of pods and ReplicaSets, and the rules and patches that the reconcilers share.

mod caches;
pub(crate) mod claim;
pub(crate) mod cn_pool;
mod deployment;
mod owners;
mod pod;
pub(crate) mod pod_patch;
mod replica_set;

pub(crate) use caches::{Caches, LeaseView, MislabelledPod};
pub(crate) use pod::{PoolPod, phase};
pub(crate) use replica_set::{DeploymentRevision, ReplicaSetView};
