//! The states in which Drover's last release is stopped, and what the current build must do from
//! each state.
//!
//! A scenario's `after` function checks what users can see, never which writes were made. When that
//! function has returned, everything that the release left must be undisturbed, except what the
//! scenario has allowed to change.

mod batch;
mod claimset;
mod collaset;
mod sandbox;

use anyhow::Result;
use futures::future::LocalBoxFuture;

use super::Driver;
use crate::Binary;

type ScenarioFn = fn(&mut Driver) -> LocalBoxFuture<'_, Result<()>>;

pub(super) struct Scenario {
    /// The scenario's name, which is also the name of its namespace and of its recording.
    pub(super) name: &'static str,
    pub(super) controller: Binary,
    /// This function runs under the last release. After a change to this function, the states must
    /// be recorded again.
    pub(super) before: ScenarioFn,
    /// This function runs under the current build.
    pub(super) after: ScenarioFn,
}

macro_rules! scenario {
    ($name:literal, $controller:ident, $before:path, $after:path) => {
        Scenario {
            name: $name,
            controller: Binary::$controller,
            before: |driver| Box::pin($before(driver)),
            after: |driver| Box::pin($after(driver)),
        }
    };
}

pub(super) const ALL: &[Scenario] = &[
    scenario!(
        "collaset-at-rest",
        CollaSet,
        collaset::leave_at_rest,
        collaset::keeps_pods_and_pvcs
    ),
    scenario!(
        "collaset-misspelt",
        CollaSet,
        collaset::leave_misspelt,
        collaset::replaces_a_lost_pod
    ),
    scenario!(
        "collaset-mid-update",
        CollaSet,
        collaset::leave_mid_update,
        collaset::finishes_the_update
    ),
    scenario!(
        "collaset-partition",
        CollaSet,
        collaset::leave_partitioned,
        collaset::keeps_the_partition
    ),
    scenario!(
        "collaset-paused",
        CollaSet,
        collaset::leave_paused,
        collaset::stays_paused
    ),
    scenario!(
        "batch-mid-run",
        Batch,
        batch::leave_mid_run,
        batch::runs_each_job_once
    ),
    scenario!(
        "claims-at-rest",
        ClaimSet,
        claimset::leave_at_rest,
        claimset::keeps_the_bindings
    ),
    scenario!(
        "claims-mid-rollout",
        ClaimSet,
        claimset::leave_mid_rollout,
        claimset::finishes_the_rollout
    ),
    scenario!(
        "sandbox-own-pods",
        Sandbox,
        sandbox::leave_own_pods,
        sandbox::keeps_the_endpoints
    ),
    scenario!(
        "sandbox-pool",
        Sandbox,
        sandbox::leave_pool,
        sandbox::keeps_the_grants
    ),
    scenario!(
        "sandbox-paused",
        Sandbox,
        sandbox::leave_paused,
        sandbox::resumes_from_the_snapshot
    ),
    scenario!(
        "sandbox-tasks",
        Sandbox,
        sandbox::leave_tasks,
        sandbox::runs_each_task_once
    ),
];
