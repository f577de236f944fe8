//! The upgrade test: the current build takes over the objects that the last release has left.
//!
//! Each scenario has a namespace and two functions, `before` and `after`. The last release runs
//! during `before`, or a recording of the objects that it left is restored. Then the current CRDs
//! are installed, and the current build runs during `after`.

mod baseline;
mod driver;
mod executors;
mod recording;
mod scenarios;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use driver::Driver;
use drover_cluster::Cluster;
use futures::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, api::PostParams};
pub use recording::last_release;
use scenarios::Scenario;
use serde_json::json;

use crate::{TestEnv, kinds::SERVICE_ACCOUNT, manifests, root};

/// A build of an earlier commit.
pub struct Release {
    /// The commit's full hash.
    pub commit: String,
    /// The directory with its CRDs.
    pub crds: PathBuf,
    /// The directory with its programs.
    pub binaries: PathBuf,
}

/// Upgrades from the recorded states to the programs in `current`. The cluster must have a
/// simulated node and no CRDs.
pub async fn from_recordings(cluster: &Arc<Cluster>, current: &Path) -> Result<()> {
    manifests::install_crds(&cluster.client(), &recording::crds_file()).await?;
    let envs = create_envs(cluster, current).await?;
    // In a half-restored namespace, Kubernetes would delete ownerless pods and replace missing
    // ones.
    let restore = for_each(&envs, "restoring its recording", async |_, env| {
        recording::restore(env).await
    });
    cluster.without_controller_manager(restore).await??;
    upgrade(cluster, envs, current).await
}

/// Runs `release`, and upgrades from it to the programs in `current`. With `record`, the states
/// that the release leaves replace the recorded ones. The cluster must have no CRDs.
pub async fn from_release(
    cluster: &Arc<Cluster>,
    release: &Release,
    current: &Path,
    record: bool,
) -> Result<()> {
    manifests::install_crds(&cluster.client(), &release.crds).await?;
    let envs = create_envs(cluster, &release.binaries).await?;
    for_each(&envs, "under the release", async |scenario, env| {
        let mut driver = Driver::start(env, scenario.controller).await?;
        (scenario.before)(&mut driver).await?;
        driver.stop_controller().await
    })
    .await?;
    if record {
        recording::save(release, &envs).await?;
    }
    upgrade(cluster, envs, current).await
}

async fn upgrade(cluster: &Cluster, envs: Vec<TestEnv>, current: &Path) -> Result<()> {
    manifests::install_crds(&cluster.client(), &root().join("crds")).await?;
    let envs: Vec<_> = envs
        .into_iter()
        .map(|env| TestEnv {
            binaries: current.to_owned(),
            ..env
        })
        .collect();
    for_each(&envs, "after the upgrade", async |scenario, env| {
        let mut driver = Driver::start(env, scenario.controller).await?;
        (scenario.after)(&mut driver).await?;
        driver.check_undisturbed().await
    })
    .await
}

/// Creates an environment for each scenario. A recording contains its namespace, so each namespace
/// is named after its scenario.
async fn create_envs(cluster: &Arc<Cluster>, binaries: &Path) -> Result<Vec<TestEnv>> {
    let create = async |scenario: &Scenario| {
        let namespace = serde_json::from_value(json!({"metadata": {"name": scenario.name}}))?;
        Api::<Namespace>::all(cluster.client())
            .create(&PostParams::default(), &namespace)
            .await?;
        let env = TestEnv {
            cluster: cluster.clone(),
            namespace: scenario.name.into(),
            binaries: binaries.to_owned(),
            uses_charts: false,
        };
        env.api(SERVICE_ACCOUNT)
            .until("default", "exists", |_| true)
            .await?;
        Ok(env)
    };
    try_join_all(scenarios::ALL.iter().map(create)).await
}

/// Runs `step` in all scenarios at once. The error lists each scenario that failed, and then their
/// logs.
async fn for_each(
    envs: &[TestEnv],
    when: &str,
    step: impl AsyncFn(&Scenario, &TestEnv) -> Result<()>,
) -> Result<()> {
    let results = join_all(
        scenarios::ALL
            .iter()
            .zip(envs)
            .map(|(scenario, env)| step(scenario, env)),
    )
    .await;
    let (mut failures, mut logs) = (Vec::new(), String::new());
    for (env, result) in envs.iter().zip(results) {
        if let Err(error) = result {
            failures.push(format!("{}, {when}: {error:#}", env.namespace));
            logs += &env.controller_logs();
        }
    }
    ensure!(failures.is_empty(), "{}{logs}", failures.join("\n"));
    Ok(())
}
