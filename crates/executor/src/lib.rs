//! Runs a sandbox's task inside its pod, behind an HTTP API.

pub mod api;
