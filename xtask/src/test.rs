//! Runs the tests.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use drover_cluster::Provider;
use drover_e2e::{binaries::cargo, suite};

use crate::Local;

pub(crate) fn all(provider: &Provider, args: &[String]) -> Result<()> {
    run(
        cargo(&["test", "--workspace", "--no-fail-fast"]),
        provider,
        args,
    )
}

#[derive(Args)]
pub(crate) struct E2e {
    /// The cluster [default: kind if Docker is running, else local]
    #[arg(long)]
    provider: Option<ProviderName>,
    /// For the existing provider: the cluster of this file's current context. The tests install
    /// CRDs there, and work in namespaces of their own
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Run each controller in a pod, from its image and its chart
    #[arg(long, conflicts_with_all = ["simulated", "kubeconfig"])]
    charts: bool,
    #[command(flatten)]
    local: Local,
    /// Arguments for the test binary, such as a part of a test's name
    #[arg(trailing_var_arg = true)]
    args: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum ProviderName {
    Local,
    Kind,
    Existing,
}

impl E2e {
    pub(crate) async fn run(self) -> Result<()> {
        use ProviderName::*;
        const ASKED: &str = "as asked";
        let (provider, reason) = match (self.provider, self.kubeconfig, self.local.simulated) {
            (None, None, false) => Provider::detect().await,
            (None | Some(Local), None, _) => (self.local.provider(), ASKED),
            (Some(Kind), None, false) => (Provider::Kind, ASKED),
            (None | Some(Existing), Some(file), false) => (
                Provider::Existing(
                    file.canonicalize()
                        .with_context(|| format!("cannot read {}", file.display()))?,
                ),
                ASKED,
            ),
            (Some(Existing), None, _) => bail!(
                "--provider existing needs --kubeconfig FILE; your own kubeconfig is never used unasked"
            ),
            _ => {
                bail!(
                    "--kubeconfig goes with the existing provider only, and --simulated with the local one"
                )
            }
        };
        eprintln!(
            "Running the portable tests with the provider {} ({reason})",
            suite::provider_variable(&provider).1
        );
        let mut test = cargo(&["test", "--workspace", "--test=cluster"]);
        test.env(suite::PORTABLE_ONLY_VARIABLE, "1")
            .envs(self.charts.then_some((suite::CHARTS_VARIABLE, "1")));
        run(test, &provider, &self.args)
    }
}

fn run(mut test: Command, provider: &Provider, args: &[String]) -> Result<()> {
    // Hundreds of lines can follow a failure, so the failures are printed again at the end.
    let failures = tempfile::NamedTempFile::new()?;
    let status = test
        .env(suite::FAILURES_VARIABLE, failures.path())
        .envs([suite::provider_variable(provider)])
        .arg("--")
        .args(args)
        .status()
        .context("cannot run cargo")?;
    ensure!(
        status.success(),
        "some tests failed{}",
        fs::read_to_string(&failures)?
    );
    Ok(())
}
