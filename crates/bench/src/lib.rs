//! Benchmarks Drover's controllers. See `cargo xtask bench --help`.
//!
//! A *contender* runs a workload. It is Drover, a *peer* (another controller of the same API), or
//! the *floor* (a client that sends only the minimum writes). A workload looks only at the API, so
//! any controller of that API can run it.

mod chart;
pub mod cli;
mod contender;
mod object_cache;
mod results;
mod schedule;
mod steady;
mod table;
mod trial;
mod workloads;
mod writer;

pub use contender::Contender;
pub use results::Sample;
pub use workloads::{WORKLOADS, Workload};
