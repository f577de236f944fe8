//! Builds the last release from git, and runs the upgrade test against it.

use std::{fs, path::Path, process::Command, sync::Arc};

use anyhow::{Context, Result, ensure};
use clap::Args;
use drover_cluster::{Cluster, Provider};
use drover_e2e::{
    binaries, root,
    upgrade::{self, Release},
};

use crate::Local;

#[derive(Args)]
pub(crate) struct Upgrade {
    /// Regenerate the test fixtures, which hold the objects as the old release leaves them. They
    /// are always made on a simulated node
    #[arg(long)]
    record: bool,
    /// Upgrade from this commit or tag. With --record, also save it as the default for later runs
    /// [default: the last release]
    #[arg(long, value_name = "REVISION")]
    from: Option<String>,
    #[command(flatten)]
    local: Local,
}

impl Upgrade {
    pub(crate) async fn run(self) -> Result<()> {
        let release = build(&self.from.map_or_else(upgrade::last_release, Ok)?)?;
        let current = binaries::build(binaries::Profile::Debug)?;
        let provider = if self.record {
            Provider::Simulated
        } else {
            self.local.provider()
        };
        let cluster =
            Arc::new(Cluster::start_version(&provider, self.local.kubernetes_version).await?);
        println!("Upgrading from {} on {}", release.commit, cluster.nodes());
        upgrade::from_release(&cluster, &release, &current, self.record).await?;
        println!("The upgrade test has passed in every scenario");
        Ok(())
    }
}

/// Builds `revision` in the cache directory, where it stays for the next run.
fn build(revision: &str) -> Result<Release> {
    let commit = run(git().args(["rev-parse", "--verify", &format!("{revision}^{{commit}}")]))
        .with_context(|| {
            format!("this clone lacks {revision}; a shallow one needs `git fetch --unshallow`")
        })?;
    let cache = drover_cluster::home()?.join("releases").join(&commit);
    let (source, target) = (cache.join("source"), cache.join("target"));
    if !source.exists() {
        fs::create_dir_all(&cache)?;
        export(&commit, &cache, &source)?;
    }
    // In a shared target directory, cargo would mistake the old release's build output for the
    // current one.
    let mut cargo = binaries::cargo(&["build", "--locked", "--workspace"]);
    cargo.current_dir(&source).arg("--target-dir").arg(&target);
    cargo.args(binaries::all().map(|program| format!("--bin={program}")));
    ensure!(
        cargo.status().context("cannot run cargo")?.success(),
        "the release does not build"
    );
    Ok(Release {
        commit,
        crds: source.join("crds"),
        binaries: target.join("debug"),
    })
}

/// Exports the files of `commit` to `source`. That directory appears only once it is complete, so
/// an interrupted export is repeated.
fn export(commit: &str, cache: &Path, source: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in(cache)?;
    let archive = scratch.path().join("source.tar");
    run(git()
        .args(["archive", "--prefix=source/", commit, "--output"])
        .arg(&archive))?;
    run(Command::new("tar")
        .arg("-xf")
        .arg(&archive)
        .current_dir(scratch.path()))?;
    Ok(fs::rename(scratch.path().join("source"), source)?)
}

fn git() -> Command {
    let mut git = Command::new("git");
    git.current_dir(root());
    git
}

/// Returns what the command prints.
fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
