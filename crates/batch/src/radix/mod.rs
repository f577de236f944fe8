//! The code that exists only for the Radix platform: jobs that are made from a RadixDeployment, Radix's
//! node pools, and the statuses that Radix's operator and backups have written.

mod component;
mod deployment;
mod mounts;
pub(crate) mod placement;
pub(crate) mod resources;
pub(crate) mod takeover;
mod template;

pub(crate) use component::ComponentRef;
pub(crate) use deployment::{Component, RadixDeployment};
