//! Builds the images of Drover's programs: those that are released, and variants for tests.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use drover_packaging::{Image, VERSION};
use tokio::sync::Mutex;

use crate::{TestEnv, binaries};

/// Returns the image of `program`, whose binary is in `directory`.
pub async fn build(directory: &Path, program: &str) -> Result<Image> {
    let (entrypoint, busybox) = match program {
        // A pod copies the executor with `cp`, and the executor's tasks need a shell.
        binaries::EXECUTOR => (
            "/workspace/server".into(),
            Some(drover_cluster::busybox().await?),
        ),
        binaries::COMMITTER => ("/usr/local/bin/image-committer".into(), None),
        _ => (format!("/usr/local/bin/{program}"), None),
    };
    // The executor keeps its tasks in this directory by default.
    let (file, writable_directory) = (
        directory.join(program),
        (program == binaries::EXECUTOR).then_some("/var/lib/sandbox"),
    );
    Ok(tokio::task::spawn_blocking(move || {
        Image::build(&file, &entrypoint, busybox.as_deref(), writable_directory)
    })
    .await??)
}

/// Returns the image of `program` without the debug symbols, which are most of a development build.
pub async fn build_stripped(env: &TestEnv, program: &str) -> Result<Image> {
    let directory = env.cluster.directory().join(&env.namespace);
    fs::create_dir_all(&directory)?;
    let mut strip = tokio::process::Command::new("strip");
    ensure!(
        strip
            .arg(env.binaries.join(program))
            .arg("-o")
            .arg(directory.join(program))
            .status()
            .await?
            .success(),
        "cannot strip {program}"
    );
    build(&directory, program).await
}

/// Gives the cluster's nodes the image of `program`, under the name that the charts use by default.
pub async fn load(env: &TestEnv, program: &str) -> Result<()> {
    load_as(env, program, &format!("{program}:{VERSION}")).await
}

/// The registry under whose name [`load_from_registry`] loads images.
pub const REGISTRY: &str = "localhost:5000/drover";

/// Gives the cluster's nodes the image of `program`, as if they had pulled it from [`REGISTRY`].
pub async fn load_from_registry(env: &TestEnv, program: &str) -> Result<()> {
    load_as(env, program, &format!("{REGISTRY}/{program}:{VERSION}")).await
}

async fn load_as(env: &TestEnv, program: &str, name: &str) -> Result<()> {
    provide_once(env, name, async {
        let archive = env.cluster.directory().join(format!("{program}.tar"));
        fs::write(&archive, build_stripped(env, program).await?.archive(name)?)?;
        Ok(env.cluster.load_image(&archive).await?)
    })
    .await
}

/// A busybox image with the task executor at `/workspace/server`, and a stub of the agent that
/// OpenSandbox's server copies into each pod.
pub const EXECUTOR: &str = "drover-task-executor:dev";

/// Makes [`EXECUTOR`] available to the test's pods.
pub async fn push_executor(env: &TestEnv) -> Result<()> {
    provide_once(env, EXECUTOR, async {
        let files = vec![
            (
                "/workspace/server".into(),
                fs::read(env.binaries.join(binaries::EXECUTOR))?,
            ),
            ("/execd".into(), b"#!/bin/sh\n".into()),
            ("/bootstrap.sh".into(), b"#!/bin/sh\nexec \"$@\"\n".into()),
        ];
        Ok(env
            .cluster
            .push_image(EXECUTOR, &["/workspace/server"], &files)
            .await?)
    })
    .await
}

/// The image of the program that takes snapshots, under the name that the controller uses by
/// default.
pub const COMMITTER: &str = "image-committer:dev";

/// Makes [`COMMITTER`] available to the test's pods.
pub async fn push_committer(env: &TestEnv) -> Result<()> {
    load_as(env, binaries::COMMITTER, COMMITTER).await
}

/// Runs `provide` only for the first test that needs the image `name` in this cluster.
async fn provide_once(
    env: &TestEnv,
    name: &str,
    provide: impl Future<Output = Result<()>>,
) -> Result<()> {
    static PROVIDED: Mutex<BTreeSet<(PathBuf, String)>> = Mutex::const_new(BTreeSet::new());
    let (mut provided, image) = (
        PROVIDED.lock().await,
        (env.cluster.directory().to_owned(), name.to_owned()),
    );
    if !provided.contains(&image) {
        provide.await?;
        provided.insert(image);
    }
    Ok(())
}
