//! What the tests of the reconcilers share. They run all four controllers together, against a
//! namespace in memory.

mod kubelet;
mod world;

pub(crate) use world::{Object, World};

pub(crate) const PVC: &str = "PersistentVolumeClaim";

// These are paths in a set's spec, for `World::edit`.
pub(crate) const POLICY: &str = "updateStrategy.podUpgradePolicy";
pub(crate) const PARTITION: &str = "updateStrategy.rollingUpdate.byPartition.partition";
pub(crate) const MAX_UNAVAILABLE: &str = "updateStrategy.rollingUpdate.maxUnavailable";
