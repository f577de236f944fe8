//! Creates and deletes a test cluster with kind (Kubernetes in Docker).

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    Error, Provider, Result,
    command::{command, last_lines, run},
    state::{StateDirectory, name_of},
};

/// The file that stores the path of the kind program, so that a later run can delete the cluster of
/// a run that crashed.
const PROGRAM_FILE: &str = "kind";
const KUBECONFIG: &str = "kubeconfig";

/// Chooses kind if the programs `docker` and `kind` both work. Also returns the reason for the
/// choice.
pub(crate) async fn detect(docker: &Path, kind: &Path) -> (Provider, &'static str) {
    let succeeds = async |program, verb| {
        matches!(
            tokio::time::timeout(Duration::from_secs(15), run(command(program, [verb]))).await,
            Ok(Ok(()))
        )
    };
    if !succeeds(docker, "info").await {
        (Provider::Local, "Docker does not answer")
    } else if !succeeds(kind, "version").await {
        (Provider::Local, "Docker answers, but kind is not installed")
    } else {
        (Provider::Kind, "Docker answers")
    }
}

/// Creates the cluster, and returns the path of its kubeconfig.
pub(crate) async fn create(state: &StateDirectory, kind: &Path) -> Result<PathBuf> {
    state.write(PROGRAM_FILE, kind.as_os_str().as_encoded_bytes())?;
    let (name, kubeconfig) = (state.name(), state.path(KUBECONFIG));
    eprintln!("Creating the kind cluster {name}");
    run(state.with_marker(command(
        kind,
        [
            "create",
            "cluster",
            "--name",
            &name,
            "--kubeconfig",
            &kubeconfig,
            "--wait",
            "3m",
        ],
    )))
    .await?;
    Ok(kubeconfig.into())
}

/// Loads the image in `archive` onto the cluster's nodes.
pub(crate) async fn load(state: &StateDirectory, archive: &Path) -> Result<()> {
    let kind = fs::read_to_string(state.path(PROGRAM_FILE))
        .map_err(|_| Error::Prerequisite("use kind or a local cluster".into()))?;
    let mut load = command(kind, ["load", "image-archive", "--name", &state.name()]);
    load.arg(archive);
    run(load).await
}

/// Deletes the kind cluster that belongs to `directory`, if there is one.
pub(crate) fn delete(directory: &Path) -> io::Result<()> {
    let Ok(kind) = fs::read_to_string(directory.join(PROGRAM_FILE)) else {
        return Ok(());
    };
    let mut delete = command(
        kind,
        [
            "delete",
            "cluster",
            "--name",
            &name_of(directory),
            "--kubeconfig",
        ],
    );
    match delete.arg(directory.join(KUBECONFIG)).output() {
        Ok(output) if !output.status.success() => Err(io::Error::other(last_lines(&output.stderr))),
        // If the program does not exist, it cannot have created a cluster.
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Installs a fake kind that records its arguments, and whose `create` exits with
    /// `create_status`.
    async fn fake_kind(directory: &Path, create_status: u8) -> PathBuf {
        let (source, program) = (directory.join("source"), directory.join("kind"));
        let script = format!(
            "#!/bin/sh\necho \"$@\" >>\"$0.calls\"\n[ $1 != create ] || {{ echo no room; exit {create_status}; }}\n"
        );
        fs::write(&source, script).unwrap();
        // Another process copies the file, because executing a file that this process has had open
        // for writing can fail with ETXTBSY.
        run(command("install", [&source, &program])).await.unwrap();
        program
    }

    #[tokio::test]
    async fn the_cluster_has_its_own_kubeconfig_and_is_deleted_even_if_creating_it_failed() {
        for create_status in [0, 1] {
            let scratch = tempfile::tempdir().unwrap();
            let kind = fake_kind(scratch.path(), create_status).await;
            let state = StateDirectory::create().unwrap();
            let cluster_arguments = format!(
                "cluster --name {} --kubeconfig {}",
                state.name(),
                state.path(KUBECONFIG)
            );
            match create(&state, &kind).await {
                Ok(kubeconfig) => {
                    assert_eq!(
                        (create_status, kubeconfig.parent()),
                        (0, Some(state.directory()))
                    )
                }
                Err(error) => assert!(create_status == 1 && error.to_string().ends_with("no room")),
            }
            load(&state, Path::new("a.tar")).await.unwrap();
            let loaded = format!("load image-archive --name {} a.tar", state.name());
            drop(state);
            let calls = fs::read_to_string(kind.with_extension("calls")).unwrap();
            assert_eq!(
                calls,
                format!(
                    "create {cluster_arguments} --wait 3m\n{loaded}\ndelete {cluster_arguments}\n"
                )
            );
        }
    }

    #[tokio::test]
    async fn kind_is_chosen_only_where_it_can_run() {
        let [working, failing, absent] = ["true", "false", "/nonexistent"].map(Path::new);
        assert_eq!(detect(working, working).await.0, Provider::Kind);
        assert_eq!(
            detect(failing, working).await,
            (Provider::Local, "Docker does not answer")
        );
        assert_eq!(
            detect(working, absent).await,
            (Provider::Local, "Docker answers, but kind is not installed")
        );
    }
}
