//! The command-line flags that only this controller has.

use std::time::Duration;

use clap::{ArgAction, Args};
use drover_runtime::{drain::NodeFlags, parse_duration};

/// The claim set controller's own flags.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Claims")]
pub struct Options {
    /// Serve CNPools, CNClaims and released pods; with false, serve only CNClaimSets
    #[arg(long, value_name = "BOOL", default_value = "true", action = ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) binder: bool,

    /// How long a migrating claim holds both pods before it releases the old one
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_duration)]
    pub(crate) migration_delay: Duration,

    #[command(flatten)]
    pub(crate) drain: DrainLimits,

    #[command(flatten)]
    pub(crate) nodes: NodeFlags,
}

/// The limits on a drain, in which a pod that its CNClaim has released finishes its work.
#[derive(Args, Clone, Copy, Debug)]
#[command(about = None, long_about = None)]
pub(crate) struct DrainLimits {
    /// The minimum time that a pod gets to finish its work after its claim releases it
    #[arg(long = "drain-min-delay", value_name = "DURATION", default_value = "15s", value_parser = parse_duration)]
    pub(crate) min_delay: Duration,

    /// How long a released pod may keep reporting work before it is deleted
    #[arg(long = "drain-timeout", value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    pub(crate) timeout: Duration,
}
