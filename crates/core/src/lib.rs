//! Status primitives for Kubernetes controllers.
//!
//! | Module | Answers |
//! |---|---|
//! | [`conditions`] | How is a condition set, so that `kubectl wait`, Flux and Helm read it correctly? |
//! | [`health`] | Is this object healthy, and if not, why? |
//! | [`pod`] | Which pods have failed, and which should be deleted first? |
//! | [`status`] | How is a status written without losing it or overwriting another writer's? |
//!
//! Every module except [`status`] is pure: the time is an argument, and there is no I/O.
//! `examples/monitor.rs` is a complete controller on plain kube-rs that uses three of the modules.

pub mod conditions;
pub mod health;
pub mod job;
pub mod meta;
pub mod names;
pub mod pod;
pub mod quantity;
pub mod status;
pub mod text;
