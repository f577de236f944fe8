//! Images of Drover's in-pod programs, for a local cluster's real node.

use std::{collections::BTreeSet, fs, path::PathBuf, process::Command};

use anyhow::Result;
use drover_cluster::images::Files;
use tokio::sync::Mutex;

use crate::{Lab, binaries};

/// busybox with the task executor at `/workspace/server`, and a stand-in for OpenSandbox's in-pod agent.
pub const EXECUTOR: &str = "drover-task-executor:dev";

/// Makes [`EXECUTOR`] available to the lab's pods.
pub async fn push_executor(lab: &Lab) -> Result<()> {
    let files = || {
        Ok(vec![
            ("/workspace/server".into(), fs::read(lab.binaries.join(binaries::EXECUTOR))?),
            ("/execd".into(), b"#!/bin/sh\n".into()),
            ("/bootstrap.sh".into(), b"#!/bin/sh\nexec \"$@\"\n".into()),
        ])
    };
    push_once(lab, EXECUTOR, &["/workspace/server"], files).await
}

/// The committer, under the name that the controller uses by default.
pub const COMMITTER: &str = "image-committer:dev";

/// Makes [`COMMITTER`] available to the lab's pods, with the libraries that it needs from this machine.
pub async fn push_committer(lab: &Lab) -> Result<()> {
    let files = || {
        let program = lab.binaries.join(binaries::COMMITTER);
        let needs = String::from_utf8(Command::new("ldd").arg(&program).output()?.stdout)?;
        let libraries = needs
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
            .map(|path| Ok((path.into(), fs::read(path)?)));
        libraries.chain([Ok(("/usr/local/bin/image-committer".into(), fs::read(&program)?))]).collect()
    };
    push_once(lab, COMMITTER, &["sh"], files).await
}

async fn push_once(
    lab: &Lab,
    name: &'static str,
    command: &[&str],
    files: impl FnOnce() -> Result<Files>,
) -> Result<()> {
    static PUSHED: Mutex<BTreeSet<(PathBuf, &str)>> = Mutex::const_new(BTreeSet::new());
    let (mut pushed, image) = (PUSHED.lock().await, (lab.cluster.directory().to_owned(), name));
    if !pushed.contains(&image) {
        lab.cluster.push_image(name, command, &files()?).await?;
        pushed.insert(image);
    }
    Ok(())
}
