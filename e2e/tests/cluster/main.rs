//! The cluster tests. They are one binary, so that they can share one cluster.
#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "these are tests, though not libtest's"
)]

mod api_throttling;
mod batch;
mod batch_array;
mod batch_disruption;
mod batch_kueue;
mod batch_load;
mod batch_radix;
mod batch_restart;
mod batch_validation;
mod batch_waiting;
mod blocked_names;
mod cache_memory;
mod chart_monitoring;
mod chart_permissions;
mod chart_values;
mod charts;
mod claimset;
mod claimset_binder;
mod claimset_disruption;
mod claimset_load;
mod claimset_pool;
mod claimset_sessions;
mod collaset;
mod collaset_admission;
mod collaset_canary;
mod collaset_convert;
mod collaset_decorations;
mod collaset_defaults;
mod collaset_lifecycle;
mod collaset_members;
mod collaset_volumes;
mod collaset_webhooks;
mod committer;
mod committer_refusals;
mod dry_run;
mod examples;
mod executor_auth;
mod failing_writes;
mod faults;
mod installation;
mod invalid_scalars;
mod leadership;
mod limits;
mod local_cluster;
mod migration;
mod nodes;
mod object_size;
mod pause;
mod pause_safety;
mod plugin;
mod plugin_causes;
mod plugin_check;
mod pool;
mod pool_edits;
mod pool_load;
mod pool_trust;
mod process;
mod reconcile;
mod sandbox;
mod sandbox_evaluation;
mod sandbox_files;
mod sandbox_forks;
mod sandbox_idle;
mod sandbox_network;
mod sandbox_server;
mod sandbox_templates;
mod sandbox_workspaces;
mod shards;
mod silent_watch;
mod snapshot_freeze;
mod snapshot_job;
mod snapshot_volumes;
mod status_debounce;
mod status_writer;
mod strategic;
mod takeover_batch;
mod takeover_claimset;
mod takeover_collaset;
mod task_outcomes;
mod tasks;
mod tutorials;
mod upgrade;
mod upstream;
mod workloads;

use std::process::ExitCode;

fn main() -> anyhow::Result<ExitCode> {
    local_cluster::run_a_cluster_if_child_process()?;
    drover_e2e::suite::main(all_cases())
}

fn all_cases() -> Vec<drover_e2e::suite::Case> {
    let modules = [
        charts::cases(),
        chart_permissions::cases(),
        tutorials::cases(),
        installation::cases(),
        nodes::cases(),
        chart_values::cases(),
        faults::cases(),
        silent_watch::cases(),
        object_size::cases(),
        cache_memory::cases(),
        failing_writes::cases(),
        blocked_names::cases(),
        api_throttling::cases(),
        upstream::if_files_are_available(status_debounce::cases()),
        workloads::cases(),
        local_cluster::cases(),
        migration::cases(),
        upgrade::cases(),
        committer::cases(),
        committer_refusals::cases(),
        snapshot_freeze::cases(),
        snapshot_job::cases(),
        snapshot_volumes::cases(),
        sandbox::cases(),
        pool::cases(),
        pool_trust::cases(),
        pool_load::cases(),
        tasks::cases(),
        executor_auth::cases(),
        task_outcomes::cases(),
        pause::cases(),
        pause_safety::cases(),
        pool_edits::cases(),
        sandbox_evaluation::cases(),
        sandbox_forks::cases(),
        sandbox_idle::cases(),
        sandbox_network::cases(),
        sandbox_workspaces::cases(),
        sandbox_files::cases(),
        sandbox_server::cases(),
        sandbox_templates::cases(),
        invalid_scalars::cases(),
        shards::cases(),
        batch::cases(),
        batch_array::cases(),
        batch_disruption::cases(),
        batch_restart::cases(),
        batch_validation::cases(),
        batch_waiting::cases(),
        batch_radix::cases(),
        batch_kueue::cases(),
        batch_load::cases(),
        takeover_batch::cases(),
        collaset_defaults::cases(),
        collaset::cases(),
        collaset_decorations::cases(),
        collaset_lifecycle::cases(),
        collaset_members::cases(),
        collaset_volumes::cases(),
        collaset_canary::cases(),
        collaset_convert::cases(),
        collaset_webhooks::cases(),
        collaset_admission::cases(),
        takeover_collaset::cases(),
        claimset::cases(),
        claimset_binder::cases(),
        claimset_pool::cases(),
        claimset_sessions::cases(),
        claimset_disruption::cases(),
        claimset_load::cases(),
        takeover_claimset::cases(),
        status_writer::cases(),
        strategic::cases(),
        reconcile::cases(),
        process::cases(),
        dry_run::cases(),
        leadership::cases(),
        limits::cases(),
        examples::cases(),
        plugin::cases(),
        plugin_causes::cases(),
        plugin_check::cases(),
        upstream::if_files_are_available(upstream::cases()),
    ];
    modules.into_iter().flatten().collect()
}
