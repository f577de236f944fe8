//! Code that exists only to take over from OpenSandbox's controller.

pub(crate) mod adoption;
pub(crate) mod flags;
pub(crate) mod revision_alias;
pub(crate) mod task_counts;
