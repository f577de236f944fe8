//! Runs the controller of an upgrade scenario, either before or after the upgrade.

use anyhow::{Result, ensure};
use drover_cluster::{NODE_IP, Nodes};

use super::baseline::Baseline;
use crate::{Binary, Process, TestEnv, kinds::Kind};

/// A scenario's namespace and its controller. The controller is the last release's before the
/// upgrade, and the current build's after it.
pub(super) struct Driver {
    pub(super) env: TestEnv,
    /// The namespace as it was just before the controller started.
    pub(super) baseline: Baseline,
    controller: Process,
}

impl Driver {
    pub(super) async fn start(env: &TestEnv, binary: Binary) -> Result<Self> {
        let baseline = Baseline::read(env).await?;
        let controller = match binary {
            Binary::Sandbox if has_real_node(env) => {
                let registry = format!("--snapshot-registry={NODE_IP}:5000/saved");
                let socket = "--containerd-socket-path=/run/containerd/containerd.sock";
                env.start_in_cluster_network(
                    binary,
                    &[&registry, "--snapshot-registry-insecure", socket],
                )
                .await?
            }
            Binary::Sandbox => {
                env.start_with(binary, &["--snapshot-registry=localhost:5000/saved"])
                    .await?
            }
            Binary::ClaimSet => {
                env.start_with(binary, &["--drain-min-delay=0s", "--drain-timeout=1h"])
                    .await?
            }
            Binary::Batch | Binary::CollaSet => env.start(binary).await?,
        };
        Ok(Self {
            env: env.clone(),
            baseline,
            controller,
        })
    }

    /// Stops the controller once it is idle, unless it has already exited.
    pub(super) async fn stop_controller(&mut self) -> Result<()> {
        if !self.controller.has_exited()? {
            self.controller.until_idle_after_reconciles(1.0).await?;
            let status = self.controller.stop().await?;
            ensure!(status.success(), "the controller ended with {status}");
        }
        Ok(())
    }

    /// Exempts the objects of `kind` whose names start with `prefix` from
    /// [`Self::check_undisturbed`].
    pub(super) fn allow_changes(&mut self, kind: Kind, prefix: &str) {
        self.baseline.exempt(kind, prefix);
    }

    /// Waits until the controller is idle, and checks that it has deleted, replaced and restarted
    /// nothing.
    pub(super) async fn check_undisturbed(&self) -> Result<()> {
        self.controller.until_idle_after_reconciles(1.0).await?;
        self.baseline.check(&self.env).await
    }
}

pub(super) fn has_real_node(env: &TestEnv) -> bool {
    env.cluster.nodes() == Nodes::Real
}
