//! The flags that only this controller has.

use std::time::Duration;

use clap::{ArgAction, Args};
use drover_runtime::{drain::NodeFlags, parse_duration, spec::IntOrPercent};
use http::uri::Authority;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

/// The flags of the controller. The defaults for a CollaSet's fields also apply on the CRD of KusionStack,
/// the Go project that defines this API, which lacks most of those fields.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "CollaSets")]
pub struct Options {
    /// How many pods of a set may be unavailable for an update: a number, or a percentage that is
    /// rounded down to at least 1
    #[arg(long = "default-max-unavailable", value_name = "PODS", default_value = "25%", value_parser = parse_limit)]
    pub(crate) max_unavailable: IntOrPercent,

    /// How long a pod that a Service selects stays out of service before it is updated or deleted
    #[arg(long = "default-operation-delay", value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    pub(crate) operation_delay: Duration,

    /// Recreate lets an update give a pod new, empty PVCs
    #[arg(long = "default-claim-update-policy", value_name = "POLICY", default_value = "Patch", value_parser = ["Patch", "Recreate"])]
    pub(crate) claim_update_policy: String,

    /// Keep a pod in service until its node has pulled the new images
    #[arg(long = "default-pre-pull", value_name = "BOOL", default_value = "true", action = ArgAction::Set)]
    pub(crate) pre_pull: bool,

    #[command(flatten)]
    pub(crate) nodes: NodeFlags,

    /// The hosts that the webhooks of PodTransitionRules may call, each as HOST or HOST:PORT
    #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
    pub(crate) webhook_hosts: Vec<Authority>,
}

fn parse_limit(text: &str) -> Result<IntOrPercent, &'static str> {
    let value = text
        .parse()
        .map_or_else(|_| IntOrString::String(text.to_owned()), IntOrString::Int);
    let limit = IntOrPercent::parse("", &value)
        .ok()
        .filter(|limit| limit.of(100) > 0);
    limit.ok_or("expected a number or a percentage above 0, such as 1 or 25%")
}
