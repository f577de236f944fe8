//! The controllers for CNClaimSet and CNClaim: exclusive claims on warm pods.
//!
//! ```text
//! CNClaimSet ──controls──▶ CNClaim <set>-<id> ──binds, by label──▶ Pod of a pool
//! ```

pub mod api;
mod binder;
mod set;

use api::{CNClaim, CNClaimSet};
use clap::{ArgAction, Args};
use drover_core::pod::PodView;
use drover_runtime::{Manager, Program, Watch};

/// The binary's name, Lease and CRDs.
pub const PROGRAM: Program =
    Program { name: "drover-claimset", lease: "drover-claimset", crds: "crds/claimset/" };

/// A claim's labels are copied to its pod, its status and its set's status.
const CLAIM_SIZE_LIMIT: usize = 64 * 1024;

/// The flags of this controller alone.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// Bind claims to pods; turn it off where another controller does that
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true")]
    #[arg(num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    binder: bool,
}

/// Adds the controllers and their watches to `manager`.
pub fn register(manager: &mut Manager, options: &Options) {
    let sets = manager.watch::<CNClaimSet>(Watch::all());
    let claims = manager.watch::<CNClaim>(Watch::all());
    let pods = manager.watch::<PodView>(Watch::labelled(api::keys::PHASE));
    set::register(manager, &sets, &claims, &pods);
    if options.binder {
        binder::register(manager, &claims, &pods);
    }
}
