//! The cluster tests. They are one binary, so that they can share one cluster.
#![allow(clippy::unwrap_used, clippy::panic, reason = "these are tests, though not libtest's")]

mod batch;
mod claimset;
mod collaset;
mod examples;
mod faults;
mod leadership;
mod limits;
mod local_cluster;
mod process;
mod reconcile;
mod sandbox;
mod status_writer;
mod strategic;
mod upstream;

use std::process::ExitCode;

fn main() -> anyhow::Result<ExitCode> {
    local_cluster::hold_a_cluster_if_asked()?;
    let modules = [
        faults::cases(),
        local_cluster::cases(),
        sandbox::cases(),
        batch::cases(),
        collaset::cases(),
        claimset::cases(),
        status_writer::cases(),
        strategic::cases(),
        reconcile::cases(),
        process::cases(),
        leadership::cases(),
        limits::cases(),
        examples::cases(),
        upstream::cases_if_given(),
    ];
    drover_e2e::suite::main(modules.into_iter().flatten().collect())
}
