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
    /// The maxUnavailable of CollaSets that do not set it: a number, or a percentage that is rounded down but
    /// gives at least 1 pod
    #[arg(long = "default-max-unavailable", value_name = "PODS", default_value = "25%", value_parser = parse_limit)]
    pub(crate) max_unavailable: IntOrPercent,

    /// How long a pod stays out of service before it is updated or deleted, if a Service selects the pod and
    /// its CollaSet sets no operationDelaySeconds
    #[arg(long = "default-operation-delay", value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    pub(crate) operation_delay: Duration,

    /// The claimUpdatePolicy of CollaSets that do not set it. Patch blocks an update that needs new PVCs, and
    /// Recreate gives the pod new, empty PVCs
    #[arg(long = "default-claim-update-policy", value_name = "POLICY", default_value = "Patch", value_parser = ["Patch", "Recreate"])]
    pub(crate) claim_update_policy: String,

    /// Keep a pod in service until its node has pulled the new images, in CollaSets that do not set
    /// prePull.enabled
    #[arg(long = "default-pre-pull", value_name = "BOOL", default_value = "true", action = ArgAction::Set)]
    pub(crate) pre_pull: bool,

    #[command(flatten)]
    pub(crate) nodes: NodeFlags,

    /// The hosts that the webhooks of PodTransitionRules may call, separated by commas, each as HOST or
    /// HOST:PORT. By default no host is allowed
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
