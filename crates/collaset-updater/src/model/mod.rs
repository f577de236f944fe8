//! The cached forms of objects, which hold only the fields that are read, and the logic that
//! several controllers share.

pub(crate) mod budget;
pub(crate) mod context;
pub(crate) mod decoration;
pub(crate) mod drain_delay;
pub(crate) mod failures;
pub(crate) mod in_place;
pub(crate) mod lifecycle;
pub(crate) mod operation;
pub(crate) mod pod;
pub(crate) mod pod_template;
pub(crate) mod pvc;
pub(crate) mod restart;
pub(crate) mod revision;
pub(crate) mod rules;
pub(crate) mod traffic;
