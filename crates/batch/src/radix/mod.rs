//! The code that exists only for Radix, the application platform that the RadixBatch API comes from.
//!
//! It covers jobs that are made from a RadixDeployment, Radix's node pools, and the statuses that Radix's own
//! operator and its backups have written.

mod component;
mod deployment;
mod mounts;
pub(crate) mod placement;
pub(crate) mod resources;
pub(crate) mod takeover;
mod template;

pub(crate) use component::{CachedDeployment, ComponentRef, raise_memory_limit};
pub(crate) use deployment::{Component, RadixDeployment};
pub(crate) use template::{LABELS, job_template};
