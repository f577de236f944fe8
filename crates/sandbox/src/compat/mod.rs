//! Code that exists only to take over from the controller of OpenSandbox, the project that defines
//! this API.

pub(crate) mod adoption;
pub(crate) mod flags;
pub(crate) mod revision_alias;
pub(crate) mod task_counts;
pub(crate) mod task_placement;
