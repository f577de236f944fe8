//! Tests that run the real executor and call it over loopback HTTP. The executor is the HTTP server
//! that runs commands, called tasks, in a sandbox's pod.

#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a panic in a helper function fails its test"
)]

mod api;
mod flags;
mod harness;
mod limits;
mod output;
mod process;
mod restart;
mod secrets;
mod sidecar;
mod signatures;
mod stopping;
