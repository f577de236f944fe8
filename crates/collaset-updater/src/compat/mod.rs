//! Code that exists only so that Drover and KusionStack, the Go project that defines this API, can
//! take over objects from each other.

pub(crate) mod decorations;
pub(crate) mod go_types;
pub(crate) mod last_pod_status;
pub(crate) mod transition_rules;
