//! The task executor: an HTTP server that runs commands inside a sandbox's pod.
//!
//! A sandbox is an isolated pod that Drover's sandbox controller manages, and a task is a command
//! that the controller asks the pod to run. The API and the flags are the same as those of the
//! executor of OpenSandbox, the Go project from which the sandbox API comes.
//!
//! Each task runs under a wrapper, a shell that records the task's exit code. Tasks therefore
//! survive a restart of the executor.

pub mod api;
mod connections;
mod error;
mod flags;
mod group;
mod http;
mod launch;
mod listen;
mod output;
mod procfs;
mod request_checks;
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
