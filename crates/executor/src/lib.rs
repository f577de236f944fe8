//! Runs a sandbox's task inside its pod, behind an HTTP API.

mod admission;
pub mod api;
mod connections;
mod error;
mod flags;
mod group;
mod http;
mod launch;
mod listen;
mod procfs;
mod server;
mod sidecar;
pub mod signature;
mod store;
mod task;
mod tasks;
mod wrapper;

pub use error::Error;
pub use flags::Flags;
pub use server::serve;
