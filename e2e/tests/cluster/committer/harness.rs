//! Runs the committer, and inspects the node and the registry directly.
//!
//! The committer is the program that takes a snapshot of a pod. It freezes (suspends) the pod's
//! containers, pushes their files as images, and thaws (resumes) them.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering},
};

use anyhow::{Context, Result, ensure};
use drover_e2e::{Json, TIMEOUT, TestEnv, binaries::COMMITTER, fixtures::*, kinds::POD};
use http::{Method, Request};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{process::Child, time::timeout};

pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";

/// One run of the committer.
pub struct CommitterRun {
    pub process: Child,
    directory: TempDir,
    log: PathBuf,
}

#[derive(Debug)]
pub struct CommitterOutcome {
    pub code: Option<i32>,
    pub message: String,
    pub log: String,
}

impl CommitterRun {
    /// Starts the committer as its Job would: with no capabilities, no system root certificates,
    /// and `files` as its Secret. `NS` in `args` stands for the test's namespace.
    pub fn start(
        env: &TestEnv,
        args: &[&str],
        variables: &[(&str, &str)],
        files: &[(&str, &str)],
    ) -> Result<Self> {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        let directory = tempfile::tempdir()?;
        files
            .iter()
            .try_for_each(|(name, text)| fs::write(directory.path().join(name), text))?;
        let mut command = env.cluster.command_inside(Path::new("setpriv"))?;
        command
            .args(["--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"])
            .arg(env.binaries.join(COMMITTER))
            .args(
                args.iter()
                    .map(|arg| if *arg == "NS" { &env.namespace } else { *arg }),
            )
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("SSL_CERT_FILE", "/dev/null")
            .env("CONTAINERD_SOCKET", "/run/containerd/containerd.sock")
            .env("SNAPSHOT_REGISTRY_CONFIG_DIR", directory.path())
            .env("TERMINATION_LOG", directory.path().join("message"))
            .envs(variables.iter().copied());
        let log = format!(
            "{}.committer.{}.log",
            env.namespace,
            SERIAL.fetch_add(1, Ordering::Relaxed)
        );
        let log = env.cluster.directory().join(log);
        Ok(Self {
            process: env.cluster.spawn(command, &log)?,
            directory,
            log,
        })
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(&self.log)?)
    }

    pub async fn wait(mut self) -> Result<CommitterOutcome> {
        let code = timeout(TIMEOUT, self.process.wait())
            .await
            .context("the committer hangs")??
            .code();
        let message = fs::read_to_string(self.directory.path().join("message")).unwrap_or_default();
        Ok(CommitterOutcome {
            code,
            message,
            log: self.log()?,
        })
    }
}

impl CommitterOutcome {
    /// Checks that the commit succeeded, and returns each container's image by digest.
    #[track_caller]
    pub fn images(&self) -> Vec<String> {
        assert_eq!(self.code, Some(0), "{self:#?}");
        assert!(!self.log.contains("Cannot read the image"), "{self:#?}");
        let result: Value = serde_json::from_str(&self.message).unwrap();
        assert_eq!(result["pullable"], true);
        let by_digest = |pushed: &Value| {
            format!(
                "{}@{}",
                pushed.text("/image").rsplit_once(':').unwrap().0,
                pushed.text("/digest")
            )
        };
        result.list("/containers").iter().map(by_digest).collect()
    }

    /// Checks that the commit failed before it froze anything, and returns the termination message.
    #[track_caller]
    pub fn early_failure(&self) -> &str {
        assert!(
            self.code == Some(1) && !self.log.contains("frozen"),
            "{self:#?}"
        );
        &self.message
    }
}

/// A running container.
pub struct Container {
    env: TestEnv,
    id: String,
}

impl Container {
    /// Returns the container at `index` in a pod's status.
    pub fn of(env: &TestEnv, pod: &Value, index: usize) -> Self {
        let id = pod.list("/status/containerStatuses")[index].text("/containerID");
        Self {
            env: env.clone(),
            id: id.trim_start_matches("containerd://").to_owned(),
        }
    }

    /// Starts a pod with one idle container `c`.
    pub async fn start(env: &TestEnv, pod: &str, image: &str) -> Result<Self> {
        let mut manifest = idle_pod();
        manifest["spec"]["containers"][0]["image"] = json!(image);
        env.api(POD).create(pod, manifest).await?;
        Ok(Self::of(
            env,
            &env.api(POD).until_is(pod, "Ready").await?,
            0,
        ))
    }

    pub async fn sh(&self, script: &str) -> Result<String> {
        ctr(
            &self.env,
            &[
                "tasks",
                "exec",
                "--exec-id=test",
                &self.id,
                "sh",
                "-ec",
                script,
            ],
        )
        .await
    }

    pub async fn freeze(&self) -> Result<()> {
        ctr(&self.env, &["tasks", "pause", &self.id])
            .await
            .map(drop)
    }

    pub async fn state(&self) -> Result<String> {
        let tasks = ctr(&self.env, &["tasks", "list"]).await?;
        let state = tasks
            .lines()
            .find(|line| line.starts_with(&self.id))
            .and_then(|it| it.split_whitespace().last());
        Ok(state.context("the container has no task")?.to_owned())
    }

    /// Returns how many read-only views containerd has of the filesystem snapshot of the
    /// container's image. No other test may use that image.
    pub async fn count_snapshot_views(&self) -> Result<usize> {
        let info: Value =
            serde_json::from_str(&ctr(&self.env, &["snapshots", "info", &self.id]).await?)?;
        let snapshots = ctr(&self.env, &["snapshots", "list"]).await?;
        Ok(snapshots
            .lines()
            .filter(|line| {
                line.split_whitespace()
                    .skip(1)
                    .eq([info.text("/Parent"), "View"])
            })
            .count())
    }
}

/// Runs containerd's command-line client, and returns what it prints.
pub async fn ctr(env: &TestEnv, args: &[&str]) -> Result<String> {
    let mut command = tokio::process::Command::from(env.cluster.tool_command("ctr")?);
    command
        .arg("--namespace=k8s.io")
        .args(args)
        .stdin(std::process::Stdio::null())
        .kill_on_drop(true);
    let output = timeout(TIMEOUT, command.output()).await??;
    ensure!(
        output.status.success(),
        "ctr {args:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Pushes an image whose layer no other test shares, and returns its name.
pub async fn push_unique_image(env: &TestEnv, tag: &str) -> Result<String> {
    let name = format!("{}:{tag}", env.namespace);
    let files = ["etc/changed", "etc/deleted", "opt/replaced/old"]
        .map(|path| (path.into(), b"base\n".into()));
    env.cluster
        .push_image(&name, &["sh"], &files.into())
        .await?;
    Ok(name)
}

/// Returns the manifest of `host/repository@digest`.
pub async fn fetch_manifest(env: &TestEnv, image: &str) -> Result<Value> {
    let path = image
        .split_once('/')
        .context("no host")?
        .1
        .replace('@', "/manifests/");
    Ok(serde_json::from_str(
        &registry_request(env, Method::GET, &path, &Value::Null)
            .await?
            .1,
    )?)
}

/// Requests a manifest from the cluster's own registry, and returns the manifest's digest and the
/// response's body.
pub async fn registry_request(
    env: &TestEnv,
    method: Method,
    path: &str,
    document: &Value,
) -> Result<(String, String)> {
    let (port, _open) = env.cluster.forward(5000)?;
    let request = Request::builder()
        .method(method)
        .uri(format!("http://127.0.0.1:{port}/v2/{path}"))
        .header("accept", format!("{OCI_MANIFEST}, {DOCKER_MANIFEST}"))
        .header("content-type", document.text("/mediaType"))
        .body(if document.is_null() {
            String::new()
        } else {
            document.to_string()
        })?;
    let (head, body) = Client::builder(TokioExecutor::new())
        .build_http()
        .request(request)
        .await?
        .into_parts();
    let body = String::from_utf8(body.collect().await?.to_bytes().into())?;
    ensure!(head.status.is_success(), "{path}: {body}");
    Ok((
        head.headers["docker-content-digest"].to_str()?.to_owned(),
        body,
    ))
}
