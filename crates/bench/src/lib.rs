//! Measures Drover's controllers beside others, and beside a bare client: `cargo xtask bench --help`.
//!
//! A workload judges only by what the API says, so any controller of that API can run it.

mod board;
pub mod cli;
mod contender;
mod report;
mod results;
mod schedule;
mod steady;
mod targets;
mod trial;
mod workloads;
mod writer;

pub use contender::Contender;
pub use results::Sample;
pub use workloads::{WORKLOADS, Workload};
