//! What the tests of the reconcilers share. They run all four controllers together, against a
//! namespace in memory.

mod kubelet;
mod object;
mod world;

pub(crate) use object::Object;
pub(crate) use world::World;

pub(crate) const PVC: &str = "PersistentVolumeClaim";

// These are paths in a set's spec, for `World::edit`.
pub(crate) const POLICY: &str = "updateStrategy.podUpgradePolicy";
pub(crate) const PARTITION: &str = "updateStrategy.rollingUpdate.byPartition.partition";
pub(crate) const MAX_UNAVAILABLE: &str = "updateStrategy.rollingUpdate.maxUnavailable";
pub(crate) const MAX_SURGE: &str = "updateStrategy.rollingUpdate.maxSurge";
pub(crate) const STEPS: &str = "updateStrategy.rollingUpdate.steps";
pub(crate) const ON_FAILURE: &str = "updateStrategy.onFailure";
