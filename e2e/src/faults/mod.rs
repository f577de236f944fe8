//! Injects a fault at each write of a real controller, and checks that the result is the same as
//! without the fault. Trying each fault at each write is called a sweep.
//!
//! ```text
//! controller ──▶ Proxy ──▶ API server ──▶ Recorder ──▶ invariants, end state
//! ```
//!
//! A [`Subject`] describes one controller and its invariants, and a [`Scenario`] lists a user's
//! steps. The controllers contain no code for fault injection.

mod committer;
mod containers;
mod invariant;
mod proxy;
mod recorder;
mod run;
mod scenario;
pub mod subjects;
mod sweep;

pub use invariant::{Invariant, Transition};
pub use proxy::{Fault, Proxy, Request};
pub use recorder::{NamespaceState, Recorder};
pub use run::Driver;
pub use scenario::{Edit, PARENT, Scenario, Step, Subject};
pub use sweep::{Summary, random, sweep};
