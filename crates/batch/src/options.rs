//! The flags that only the batch controller has.
//!
//! Radix is the application platform that the RadixBatch API comes from, and a *component* is a job definition
//! in one of its RadixDeployments. The environment variables are those that Radix's own operator reads.

use clap::{ArgAction, Args, ValueEnum};
use drover_api::batch::{APP_LABEL, RadixBatch};
use drover_core::{meta::MetaExt, quantity};

/// The batch controller's own flags.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Batches")]
pub struct Options {
    /// The kind of cluster. With radix, jobs from a RadixDeployment run on Radix's job node pool, and spec.template is off by default
    #[arg(long, default_value = "standalone")]
    pub(crate) platform: Platform,

    /// The batches to act on. With without-radix-app, batches with the label radix-app are left to Radix's operator
    #[arg(long, default_value = "all")]
    scope: Scope,

    /// Allow spec.template, which lets a batch's author run any pod in the namespace [default: true, or false with --platform=radix]
    #[arg(long, value_name = "BOOL", default_missing_value = "true", num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    inline_templates: Option<bool>,

    /// The maxParallel of a batch that sets none [default: no limit, or 100 for an array]
    #[arg(long, value_name = "N")]
    pub(crate) default_max_parallel: Option<usize>,

    /// The value of RADIX_CLUSTERNAME in jobs from a RadixDeployment [default: not set]
    #[arg(long, env = "RADIX_CLUSTERNAME", value_name = "NAME")]
    cluster_name: Option<String>,

    /// The value of RADIX_CLUSTER_TYPE in jobs from a RadixDeployment [default: not set]
    #[arg(long, env = "RADIXOPERATOR_CLUSTER_TYPE", value_name = "TYPE")]
    cluster_type: Option<String>,

    /// The value of RADIX_CONTAINER_REGISTRY in jobs from a RadixDeployment [default: not set]
    #[arg(long, env = "RADIX_CONTAINER_REGISTRY", value_name = "HOST")]
    container_registry: Option<String>,

    /// The value of RADIX_DNS_ZONE in jobs from a RadixDeployment [default: not set]
    #[arg(long, env = "DNS_ZONE", value_name = "ZONE")]
    dns_zone: Option<String>,

    /// An additional image pull Secret for all jobs from a RadixDeployment
    #[arg(
        long,
        env = "RADIX_EXTERNAL_REGISTRY_DEFAULT_AUTH_SECRET",
        value_name = "NAME"
    )]
    pub(crate) pull_secret: Option<String>,

    /// The namespaces' default memory limit. If a job from a RadixDeployment requests more and sets no limit, its request becomes its limit
    #[arg(long, env = "RADIXOPERATOR_APP_ENV_LIMITS_DEFAULT_MEMORY", value_name = "QUANTITY", value_parser = parse_quantity)]
    pub(crate) default_memory_limit: Option<i128>,

    /// The cluster autoscaler may evict a job from a RadixDeployment if the job's time limit is at least this long, unless safeToRestart is set
    #[arg(
        long,
        env = "RADIXOPERATOR_SAFE_TO_RESTART_BATCH_JOB_THRESHOLD",
        value_name = "SECONDS",
        default_value_t = 259_200
    )]
    pub(crate) safe_to_restart_threshold: i64,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub(crate) enum Platform {
    Standalone,
    Radix,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
enum Scope {
    All,
    WithoutRadixApp,
}

fn parse_quantity(text: &str) -> Result<i128, &'static str> {
    quantity::nanos(text).ok_or("expected a quantity, such as 500M")
}

impl Options {
    /// Whether the controller acts on `batch`: it is in scope, and is not being deleted.
    pub(crate) fn should_reconcile(&self, batch: &RadixBatch) -> bool {
        (self.scope == Scope::All || batch.label(APP_LABEL).is_none_or(str::is_empty))
            && !batch.is_terminating()
    }

    pub(crate) fn allows_templates(&self) -> bool {
        self.inline_templates
            .unwrap_or(self.platform == Platform::Standalone)
    }

    /// The environment variables that describe the cluster to a component's pods. Empty ones are left out.
    pub(crate) fn cluster_variables(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let all = [
            ("RADIX_CLUSTERNAME", &self.cluster_name),
            ("RADIX_CLUSTER_TYPE", &self.cluster_type),
            ("RADIX_CONTAINER_REGISTRY", &self.container_registry),
            ("RADIX_DNS_ZONE", &self.dns_zone),
        ];
        all.into_iter()
            .filter_map(|(name, value)| Some((name, value.as_deref()?)))
            .filter(|(_, value)| !value.is_empty())
    }
}
