//! A running controller binary.

use std::{
    fs,
    net::SocketAddr,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
    sync::Arc,
};

use anyhow::{Context, Result, bail};
use drover_cluster::Cluster;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Child,
};

use crate::{Binary, Json, TIMEOUT, TestEnv, charts::Release, poll};

const RECONCILES: &str = "controller_runtime_reconcile_total";
const METRICS: &str = "--metrics-bind-address";
const PROBES: &str = "--health-probe-bind-address";

/// Counts of a controller's reconciles.
#[derive(Clone, Copy, Debug)]
pub struct Reconciles {
    /// The number of all reconciles.
    pub all: f64,
    /// The number of reconciles that were requeued because they failed, had more to do, or set a
    /// timer.
    pub requeued: f64,
}

/// Reads a memory field of `/proc/<pid>/status`, such as `VmHWM`.
pub fn memory_mib(pid: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = status.lines().find_map(|line| {
        line.strip_prefix(field)?
            .strip_prefix(':')?
            .strip_suffix("kB")
    });
    Ok(kib
        .with_context(|| format!("process {pid} has no {field}"))?
        .trim()
        .parse::<f64>()?
        / 1024.0)
}

/// Where a controller runs: in a child process, or in the pod of a Helm release.
enum Runner {
    Child(Child),
    Pod(Release),
}

/// A running controller, which is stopped when this value is dropped.
pub struct Process {
    runner: Runner,
    log: PathBuf,
    /// The cluster in whose network namespace the process runs, or `None` if the process runs in
    /// the test's network namespace.
    inside: Option<Arc<Cluster>>,
}

impl Process {
    /// Starts `program` against `cluster`, with its JSON log in `log`, and does not wait for it.
    pub fn spawn(cluster: &Cluster, program: &Path, args: &[&str], log: PathBuf) -> Result<Self> {
        let mut command = Command::new(program);
        command.env("KUBECONFIG", cluster.controller_kubeconfig());
        Self::run(cluster, command, args, log)
    }

    /// Starts `program` inside a local cluster's network, where it can reach pods.
    pub fn spawn_in_cluster_network(
        cluster: &Arc<Cluster>,
        program: &Path,
        args: &[&str],
        log: PathBuf,
    ) -> Result<Self> {
        Ok(Self {
            inside: Some(cluster.clone()),
            ..Self::run(cluster, cluster.command_inside(program)?, args, log)?
        })
    }

    fn run(cluster: &Cluster, mut command: Command, args: &[&str], log: PathBuf) -> Result<Self> {
        command.args([
            METRICS,
            "127.0.0.1:0",
            PROBES,
            "127.0.0.1:0",
            "--zap-encoder=json",
            "--zap-log-level=debug",
        ]);
        command.args(args);
        Ok(Self {
            runner: Runner::Child(cluster.spawn(command, &log)?),
            log,
            inside: None,
        })
    }

    /// Installs the chart of `binary` for `env`, and waits until its pod is the leader.
    pub(crate) async fn install(env: &TestEnv, binary: Binary, args: &[&str]) -> Result<Self> {
        let runner = Runner::Pod(Release::install(env, binary, args).await?);
        let process = Self {
            runner,
            log: env.new_log(binary.name()),
            inside: None,
        };
        process
            .until_logged("the controller to start", |line| {
                line["message"] == "started"
            })
            .await?;
        Ok(process)
    }

    fn child(&mut self) -> Result<&mut Child> {
        match &mut self.runner {
            Runner::Child(child) => Ok(child),
            Runner::Pod(_) => bail!("the controller is not a child of this process"),
        }
    }

    async fn metrics(&self) -> Result<String> {
        Ok(self.get(METRICS, "/metrics").await?.1)
    }

    /// Waits until `/readyz` passes.
    pub async fn ready(self) -> Result<Self> {
        let is_ready = || async { Ok((self.probe("/readyz").await? == 200).then_some(())) };
        poll("readiness", is_ready).await?;
        Ok(self)
    }

    /// The log so far, an object for each line.
    pub fn log(&self) -> Result<Vec<Value>> {
        let text = fs::read_to_string(&self.log)?;
        let whole_lines = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        whole_lines
            .map(|line| serde_json::from_str(line).with_context(|| format!("not JSON: {line}")))
            .collect()
    }

    /// Waits for a log line that passes `test`. Fails early if the controller logs another line at
    /// the level ERROR.
    pub async fn until_logged(
        &self,
        description: &str,
        test: impl Fn(&Value) -> bool + Sync,
    ) -> Result<Value> {
        poll(description, || async {
            if let Runner::Pod(release) = &self.runner {
                fs::write(&self.log, release.log().await?)?;
            }
            let log = self.log()?;
            match (
                log.iter().find(|line| test(line)),
                log.iter().find(|line| line["level"] == "ERROR"),
            ) {
                (None, Some(error)) => bail!("the controller failed: {}", error.text("/message")),
                (found, _) => Ok(found.cloned()),
            }
        })
        .await
    }

    /// The HTTP status of a probe.
    pub async fn probe(&self, path: &str) -> Result<u16> {
        Ok(self.get(PROBES, path).await?.0)
    }

    /// The sum of the series whose name and labels contain `part`.
    pub async fn metric(&self, part: &str) -> Result<f64> {
        sum(&self.metrics().await?, part)
    }

    /// Returns how many metric series the controller serves.
    pub async fn series(&self) -> Result<usize> {
        Ok(self
            .metrics()
            .await?
            .lines()
            .filter(|line| !line.starts_with('#'))
            .count())
    }

    /// Returns the process's anonymous resident memory, which is its heap and its stacks.
    pub fn anonymous_mib(&self) -> Result<f64> {
        memory_mib(
            self.pid()
                .context("the controller has ended")?
                .as_raw_pid()
                .cast_unsigned(),
            "RssAnon",
        )
    }

    /// Returns the counts of the controller's reconciles.
    pub async fn reconciles(&self) -> Result<Reconciles> {
        let metrics = self.metrics().await?;
        let all = sum(&metrics, RECONCILES)?;
        Ok(Reconciles {
            all,
            requeued: all - sum(&metrics, r#"result="success""#)?,
        })
    }

    /// Waits until the controller has run at least `reconciles` reconciles, and has no queued work,
    /// active worker or pending event.
    pub async fn until_idle_after_reconciles(&self, reconciles: f64) -> Result<()> {
        let is_idle = || async {
            let metrics = self.metrics().await?;
            let work = [
                "workqueue_depth",
                "controller_runtime_active_workers",
                "drover_pending_events",
            ];
            let busy: f64 = work
                .iter()
                .map(|name| sum(&metrics, name))
                .sum::<Result<_>>()?;
            Ok((busy == 0.0 && sum(&metrics, RECONCILES)? >= reconciles).then_some(()))
        };
        poll("the controller to be idle", is_idle).await
    }

    /// Sends a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(
            self.pid().context("the controller has ended")?,
            signal,
        )?)
    }

    pub(crate) fn pid(&self) -> Option<Pid> {
        let Runner::Child(child) = &self.runner else {
            return None;
        };
        Pid::from_raw(child.id()?.try_into().ok()?)
    }

    /// Whether the process has ended.
    pub fn has_exited(&mut self) -> Result<bool> {
        Ok(self.child()?.try_wait()?.is_some())
    }

    /// Waits for the process to end.
    pub async fn exit(&mut self) -> Result<ExitStatus> {
        Ok(tokio::time::timeout(TIMEOUT, self.child()?.wait())
            .await
            .context("the controller did not exit")??)
    }

    /// Sends SIGTERM, and waits for the process to end.
    pub async fn stop(&mut self) -> Result<ExitStatus> {
        if let Runner::Pod(release) = &mut self.runner {
            return Ok(ExitStatus::from_raw(
                i32::try_from(release.uninstall().await?)? << 8,
            ));
        }
        self.signal(Signal::TERM)?;
        self.exit().await
    }

    /// Sends a GET to the address that the controller has bound for `flag`, and returns the status
    /// code and the body.
    async fn get(&self, flag: &str, path: &str) -> Result<(u16, String)> {
        let listening = self
            .until_logged("the controller to listen", |line| line["flag"] == flag)
            .await?;
        let mut address: SocketAddr = listening.text("/address").parse()?;
        if let Runner::Pod(release) = &self.runner {
            return release.get(address.port(), path).await;
        }
        let forwarded = self
            .inside
            .as_ref()
            .map(|cluster| cluster.forward(address.port()))
            .transpose()?;
        address.set_port(forwarded.as_ref().map_or(address.port(), |(port, _)| *port));
        let mut connection = TcpStream::connect(address).await.with_context(|| {
            format!(
                "the controller does not answer; its log ends: {}",
                self.log()
                    .ok()
                    .and_then(|mut log| log.pop())
                    .unwrap_or_default()
            )
        })?;
        connection
            .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
            .await?;
        let mut response = String::new();
        connection.read_to_string(&mut response).await?;
        let (head, body) = response.split_once("\r\n\r\n").context("no HTTP reply")?;
        Ok((
            head.split(' ').nth(1).context("no status line")?.parse()?,
            body.to_owned(),
        ))
    }
}

fn sum(metrics: &str, part: &str) -> Result<f64> {
    let series = metrics
        .lines()
        .filter(|line| !line.starts_with('#') && line.contains(part));
    let values = series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
    values
        .reduce(|sum, value| sum + value)
        .with_context(|| format!("there is no series {part}"))
}
