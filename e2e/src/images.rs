//! Builds the images of Drover's programs: those that are shipped, and variants for tests.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use drover_packaging::{Image, VERSION};
use tokio::sync::Mutex;

use crate::{Binary, Lab, binaries};

/// The programs that have an image, which is named after them.
pub fn shipped() -> impl Iterator<Item = &'static str> {
    Binary::ALL
        .map(Binary::name)
        .into_iter()
        .chain([binaries::EXECUTOR, binaries::COMMITTER])
}

/// Returns the image of `program`, whose binary is in `directory`.
pub async fn ship(directory: &Path, program: &str) -> Result<Image> {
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
    let (file, scratch) = (
        directory.join(program),
        (program == binaries::EXECUTOR).then_some("/var/lib/sandbox"),
    );
    Ok(tokio::task::spawn_blocking(move || {
        Image::build(&file, &entrypoint, busybox.as_deref(), scratch)
    })
    .await??)
}

/// Returns the image of `program` without the debug symbols, which are most of a development build.
pub async fn ship_stripped(lab: &Lab, program: &str) -> Result<Image> {
    let directory = lab.cluster.directory().join(&lab.namespace);
    fs::create_dir_all(&directory)?;
    let mut strip = tokio::process::Command::new("strip");
    ensure!(
        strip
            .arg(lab.binaries.join(program))
            .arg("-o")
            .arg(directory.join(program))
            .status()
            .await?
            .success(),
        "cannot strip {program}"
    );
    ship(&directory, program).await
}

/// Gives the cluster's nodes the image of `program`, under the name that the charts use by default.
pub async fn load(lab: &Lab, program: &str) -> Result<()> {
    load_as(lab, program, &format!("{program}:{VERSION}")).await
}

async fn load_as(lab: &Lab, program: &str, name: &str) -> Result<()> {
    once(lab, name, async {
        let archive = lab.cluster.directory().join(format!("{program}.tar"));
        fs::write(&archive, ship_stripped(lab, program).await?.archive(name)?)?;
        Ok(lab.cluster.load_image(&archive).await?)
    })
    .await
}

/// A busybox image with the task executor at `/workspace/server`, and a stub of OpenSandbox's
/// in-pod agent.
pub const EXECUTOR: &str = "drover-task-executor:dev";

/// Makes [`EXECUTOR`] available to the lab's pods.
pub async fn push_executor(lab: &Lab) -> Result<()> {
    once(lab, EXECUTOR, async {
        let files = vec![
            (
                "/workspace/server".into(),
                fs::read(lab.binaries.join(binaries::EXECUTOR))?,
            ),
            ("/execd".into(), b"#!/bin/sh\n".into()),
            ("/bootstrap.sh".into(), b"#!/bin/sh\nexec \"$@\"\n".into()),
        ];
        Ok(lab
            .cluster
            .push_image(EXECUTOR, &["/workspace/server"], &files)
            .await?)
    })
    .await
}

/// The committer, under the name that the controller uses by default.
pub const COMMITTER: &str = "image-committer:dev";

/// Makes [`COMMITTER`] available to the lab's pods.
pub async fn push_committer(lab: &Lab) -> Result<()> {
    load_as(lab, binaries::COMMITTER, COMMITTER).await
}

async fn once(lab: &Lab, name: &str, provide: impl Future<Output = Result<()>>) -> Result<()> {
    static PROVIDED: Mutex<BTreeSet<(PathBuf, String)>> = Mutex::const_new(BTreeSet::new());
    let (mut provided, image) = (
        PROVIDED.lock().await,
        (lab.cluster.directory().to_owned(), name.to_owned()),
    );
    if !provided.contains(&image) {
        provide.await?;
        provided.insert(image);
    }
    Ok(())
}
