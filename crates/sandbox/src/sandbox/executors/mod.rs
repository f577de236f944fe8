//! The background tasks that call the pods' executors, so that a pod that does not answer delays no
//! reconcile. An executor is the HTTP server in a pod that runs the sandbox's task, a user's command.
//!
//! A plan declares what it wants from each executor, and `observe` reads the last report. Each pod
//! has one worker, so the calls to one executor never overlap.

pub(super) mod access_check;
pub(super) mod client;
pub(super) mod report;
pub(super) mod worker;
