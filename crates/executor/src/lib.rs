//! Runs a sandbox's task inside its pod, behind an HTTP API.

pub mod api;
mod error;
mod flags;
mod group;
mod http;
mod launch;
mod listen;
mod procfs;
mod server;
mod sidecar;
mod store;
mod task;
mod tasks;
mod wrapper;

pub use error::Error;
pub use flags::Flags;
pub use server::serve;
