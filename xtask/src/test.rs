//! Runs the tests.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use drover_cluster::{HelmVersion, Provider};
use drover_e2e::{binaries::cargo, suite};

use crate::Local;

pub(crate) fn all(local: Local, args: &[String]) -> Result<()> {
    let test = cargo(&["test", "--workspace", "--no-fail-fast"]);
    run(test, &local.provider(), local, args)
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
    /// Run each controller in a pod, from its image and its chart, and on a local cluster under the
    /// strict profile
    #[arg(long, conflicts_with_all = ["simulated", "kubeconfig"])]
    charts: bool,
    /// The major version of Helm: 3 or 4
    #[arg(long, value_name = "VERSION", default_value = "4")]
    helm_version: HelmVersion,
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
        let has_version = self.local.kubernetes_version.is_some();
        let (provider, reason) = match (self.provider, self.kubeconfig, self.local.simulated) {
            (None, None, false) if !has_version => Provider::detect().await,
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
        ensure!(
            !has_version || provider == self.local.provider(),
            "--kubernetes-version goes with the local provider only"
        );
        eprintln!(
            "Running the portable tests with the provider {} ({reason})",
            suite::provider_variable(&provider).1
        );
        let mut test = cargo(&["test", "--workspace", "--test=cluster"]);
        test.env(suite::PORTABLE_ONLY_VARIABLE, "1")
            .env(suite::HELM_VARIABLE, self.helm_version.to_string())
            .envs(self.charts.then_some((suite::CHARTS_VARIABLE, "1")));
        run(test, &provider, self.local, &self.args)
    }
}

fn run(mut test: Command, provider: &Provider, local: Local, args: &[String]) -> Result<()> {
    let version = local.kubernetes_version.map(|it| it.to_string());
    // Hundreds of lines can follow a failure, so the failures are printed again at the end.
    let failures = tempfile::NamedTempFile::new()?;
    let status = test
        .env(suite::FAILURES_VARIABLE, failures.path())
        .envs([suite::provider_variable(provider)])
        .envs(version.map(|version| (suite::KUBERNETES_VARIABLE, version)))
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
