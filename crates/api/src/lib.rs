//! The Rust types of the custom resources that Drover serves, with one module for each controller.
//!
//! `cargo xtask crds` generates `crds/` from these types. Their doc comments are the fields' descriptions.

pub mod batch;
mod cel;
pub mod claimset;
pub mod collaset;
pub mod demand;
pub mod drain;
pub mod index_set;
pub mod results;
pub mod sandbox;
pub mod schema;
pub mod service;
