//! Names and builds Drover's binaries.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::kinds::{self, Kind};

/// The file name of the task executor, the server that runs commands in a sandbox's pod. It is
/// statically linked, and so runs in any image.
pub const EXECUTOR: &str = "drover-task-executor";
/// The file name of the program that saves a pod's files as images for a snapshot.
pub const COMMITTER: &str = "drover-image-committer";
/// The file name of the kubectl plugin.
pub const PLUGIN: &str = "kubectl-drover";

/// One of Drover's four controllers.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[expect(missing_docs, reason = "each is the controller that it names")]
pub enum Binary {
    Sandbox,
    Batch,
    CollaSet,
    ClaimSet,
}

impl Binary {
    /// All four controllers.
    pub const ALL: [Self; 4] = [Self::Sandbox, Self::Batch, Self::CollaSet, Self::ClaimSet];

    /// Returns the binary's file name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sandbox => "drover-sandbox",
            Self::Batch => "drover-batch",
            Self::CollaSet => "drover-collaset-updater",
            Self::ClaimSet => "drover-claimset",
        }
    }

    /// Returns the name of the controller's directory under `crds/`, and of its file under
    /// `examples/`.
    pub fn short_name(self) -> &'static str {
        match self {
            Self::Sandbox => "sandbox",
            Self::Batch => "batch",
            Self::CollaSet => "collaset",
            Self::ClaimSet => "claimset",
        }
    }

    /// Returns the kind and name of the object in the controller's example, and the condition that
    /// is true once the object is done.
    pub fn example(self) -> (Kind, &'static str, &'static str) {
        match self {
            Self::Sandbox => (kinds::SANDBOX, "agents", "AllReady"),
            Self::Batch => (kinds::BATCH, "squares", "Complete"),
            Self::CollaSet => (kinds::COLLASET, "web", "Ready"),
            Self::ClaimSet => (kinds::CLAIM_SET, "tenant", "Ready"),
        }
    }
}

/// Returns a cargo command that runs in the repository's root.
pub fn cargo(args: &[&str]) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.args(args).current_dir(crate::root());
    // Build scripts watch the variables that cargo gave to this process, and would run again if the
    // child inherited them.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The file names of all programs. Each has an image of the same name.
pub fn all() -> impl Iterator<Item = &'static str> {
    Binary::ALL
        .map(Binary::name)
        .into_iter()
        .chain([EXECUTOR, COMMITTER, PLUGIN])
}

/// The cargo profile of a build.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Profile {
    /// The development build, which the tests use.
    Debug,
    /// An optimized build that links fast, for tuning.
    Bench,
    /// The optimised build, which is released and benchmarked.
    Release,
}

/// Brings all of Drover's programs up to date, and returns the directory that holds them.
pub fn build(profile: Profile) -> Result<PathBuf> {
    build_only(profile, &Vec::from_iter(all()))
}

/// Brings `programs` up to date, and returns the directory that holds them.
pub fn build_only(profile: Profile, programs: &[&str]) -> Result<PathBuf> {
    let mut build = cargo(&["build", "--message-format=json-render-diagnostics"]);
    let names = programs.iter();
    if profile == Profile::Release {
        build
            .arg("--release")
            .args(names.map(|name| format!("--package={name}")));
    } else {
        build.args((profile == Profile::Bench).then_some("--profile=bench"));
        // With `--workspace`, the dependencies have the same features as in the build of xtask, so
        // cargo does not build them again.
        build
            .arg("--workspace")
            .args(names.map(|name| format!("--bin={name}")));
    }
    let output = build
        .stderr(std::process::Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "the binaries do not build");
    let mut messages = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<serde_json::Value>()
        .flatten();
    let directory = messages.find_map(|message| {
        Some(
            Path::new(message["executable"].as_str()?)
                .parent()?
                .to_owned(),
        )
    });
    directory.context("cargo named no executable")
}
