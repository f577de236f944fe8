//! Tests that run the real executor and call it over loopback HTTP.

#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a helper's failure is its test's"
)]

mod api;
mod flags;
mod harness;
mod limits;
mod process;
mod restart;
mod secrets;
mod sidecar;
mod signatures;
mod stopping;
