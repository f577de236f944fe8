//! Sizes a pool of pods by the time that a request for a pod may wait.
//!
//! [`Demand`] is the estimator. It is pure: the time is an argument, and there is no I/O. [`Recorder`] keeps one
//! estimator for each pool of a controller, which feeds it from its cache handlers.

mod estimator;
mod recorder;

pub use estimator::{Demand, Estimate};
pub use recorder::{Recorder, SizedPool};
