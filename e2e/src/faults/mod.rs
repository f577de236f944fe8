//! Interrupts a real controller at every write, and checks that nothing comes of it.
//!
//! ```text
//! controller ──▶ Proxy ──▶ API server ──▶ Recorder ──▶ invariants, end state
//! ```
//!
//! A [`Subject`] says what is true of one controller, and a [`Scenario`] what its user does. The
//! product has no hook for any of this.

mod committer;
mod containers;
mod invariant;
mod proxy;
mod recorder;
mod run;
mod scenario;
pub mod subjects;
mod sweep;

pub use invariant::{Invariant, Moment};
pub use proxy::{Fault, Proxy, Request};
pub use recorder::{Recorder, World};
pub use run::Driver;
pub use scenario::{Edit, MAIN, Scenario, Step, Subject};
pub use sweep::{Summary, random, sweep};
