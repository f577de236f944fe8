//! Code that exists only so that Drover and KusionStack can take over from each other.

pub(crate) mod decorations;
pub(crate) mod go_types;
pub(crate) mod last_pod_status;
