//! One namespace of a cluster, and the controllers that serve it.

use std::{
    fs,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::{Context, Result};
use drover_cluster::Cluster;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::{
    Api,
    api::{AttachParams, DeleteParams, LogParams, PostParams},
};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::{
    Binary, Json, Objects, Process, TIMEOUT,
    kinds::{
        CLAIM, CLAIM_SET, COLLASET, DECORATION, EVENT, Kind, POD, SANDBOX, SERVICE_ACCOUNT,
        SNAPSHOT,
    },
    manifests, output_of, strict,
    suite::Skipped,
};

/// The environment of one test or of the demo: a cluster, a namespace in it, and the binaries to
/// run.
#[derive(Clone)]
pub struct TestEnv {
    /// The cluster, which other environments may share.
    pub cluster: Arc<Cluster>,
    /// This environment's own namespace.
    pub namespace: String,
    /// The directory that holds the controllers' binaries.
    pub binaries: PathBuf,
    /// Whether the controllers are installed from their charts instead of running as child
    /// processes.
    pub uses_charts: bool,
}

impl TestEnv {
    /// Creates an environment in a new namespace of `cluster`.
    pub async fn create(cluster: Arc<Cluster>, binaries: PathBuf) -> Result<Self> {
        let namespace =
            serde_json::from_value(json!({"metadata": {"generateName": "drover-test-"}}))?;
        let namespace = Api::<Namespace>::all(cluster.client())
            .create(&PostParams::default(), &namespace)
            .await?;
        let env = Self {
            cluster,
            namespace: namespace.metadata.name.unwrap_or_default(),
            binaries,
            uses_charts: false,
        };
        env.api(SERVICE_ACCOUNT)
            .until("default", "exists", |_| true)
            .await?;
        Ok(env)
    }

    /// Makes this environment install its controllers from their charts. On a local cluster, the
    /// namespace also gets the [strict profile](crate::strict).
    pub async fn with_charts(mut self) -> Result<Self> {
        self.uses_charts = true;
        strict::apply(&self.cluster, &self.namespace).await?;
        Ok(self)
    }

    /// Returns the minor version of Kubernetes, such as 34.
    pub async fn minor_version(&self) -> Result<u32> {
        let version = self.cluster.client().apiserver_version().await?;
        // Managed clusters append a `+`.
        Ok(version.minor.trim_end_matches('+').parse()?)
    }

    /// Skips the test if Kubernetes is older than `1.<minor>`, which has brought `feature`.
    pub async fn skip_before(&self, minor: u32, feature: &str) -> Result<()> {
        if self.minor_version().await? < minor {
            return Err(Skipped(format!("{feature} needs Kubernetes 1.{minor}")).into());
        }
        Ok(())
    }

    /// Runs a local cluster's kubectl, and returns what it prints.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        let program = self
            .cluster
            .kubectl()
            .context("only a local cluster has kubectl")?;
        // A cache of the API's kinds would miss a new CRD.
        let cache = tempfile::tempdir()?;
        let mut kubectl = tokio::process::Command::new(program);
        kubectl
            .args(args)
            .env("KUBECONFIG", self.cluster.kubeconfig())
            .env("KUBECACHEDIR", cache.path());
        output_of(kubectl).await
    }

    /// Deletes the namespace. The controllers have stopped, so this method removes their
    /// finalizers.
    pub async fn remove(&self) -> Result<()> {
        for objects in
            [CLAIM_SET, CLAIM, SANDBOX, SNAPSHOT, COLLASET, DECORATION].map(|kind| self.api(kind))
        {
            for object in objects.all().await.unwrap_or_default() {
                // The garbage collector may already have deleted the object.
                let _ = objects
                    .patch(object.name(), json!({"metadata": {"finalizers": null}}))
                    .await;
            }
        }
        for pod in self.api(POD).all().await.unwrap_or_default() {
            if pod
                .list("/metadata/finalizers")
                .iter()
                .any(|name| name == "drover.dev/job-result")
            {
                let _ = self
                    .api(POD)
                    .patch(pod.name(), json!({"metadata": {"finalizers": null}}))
                    .await;
            }
        }
        Api::<Namespace>::all(self.cluster.client())
            .delete(&self.namespace, &DeleteParams::default())
            .await?;
        Ok(())
    }

    /// Returns a client for the objects of `kind` in the namespace.
    pub fn api(&self, kind: Kind) -> Objects {
        Objects::new(self.cluster.client(), &self.namespace, kind)
    }

    /// Returns a client for the objects of a cluster-scoped `kind`. [`remove`](Self::remove) does
    /// not delete them.
    pub fn cluster_api(&self, kind: Kind) -> Objects {
        Objects::cluster_wide(self.cluster.client(), kind)
    }

    /// Applies `objects` in the namespace.
    pub async fn apply(&self, objects: Vec<Value>) -> Result<()> {
        for object in objects {
            manifests::apply(&self.cluster.client(), &self.namespace, object).await?;
        }
        Ok(())
    }

    /// Deletes an object with `--cascade=orphan`, and waits until it is gone.
    ///
    /// The garbage collector orphans only the dependents that it has seen, and later deletes the
    /// others. It starts to watch a new CRD up to 30 s late. This method therefore gives each of
    /// `dependents` a reference to an owner that does not exist, and waits until the garbage
    /// collector has removed that reference.
    pub async fn orphan(&self, kind: Kind, name: &str, dependents: Kind) -> Result<()> {
        const OWNERS: &str = "/metadata/ownerReferences";
        let (owner, dependents) = (self.api(kind).get(name).await?, self.api(dependents));
        let missing =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "missing", "uid": "missing"});
        for dependent in dependents.all().await? {
            let owners = dependent.list(OWNERS);
            if owners
                .iter()
                .any(|reference| reference["uid"] == owner.uid())
            {
                let owners: Vec<_> = owners.iter().chain([&missing]).collect();
                dependents
                    .patch(
                        dependent.name(),
                        json!({"metadata": {"ownerReferences": owners}}),
                    )
                    .await?;
                let is_reference_removed =
                    |dependent: &Value| !dependent.list(OWNERS).contains(&missing);
                dependents
                    .until(
                        dependent.name(),
                        "is known to the garbage collector",
                        is_reference_removed,
                    )
                    .await?;
            }
        }
        self.api(kind)
            .delete_with(name, &DeleteParams::orphan())
            .await?;
        self.api(kind).until_gone(name).await
    }

    /// Starts a controller for the namespace, and waits until it is ready.
    pub async fn start(&self, binary: Binary) -> Result<Process> {
        self.start_with(binary, &[]).await
    }

    /// Starts a controller as [`start`](Self::start) does, with further flags.
    pub async fn start_with(&self, binary: Binary, args: &[&str]) -> Result<Process> {
        if self.uses_charts {
            return Process::install(self, binary, args).await;
        }
        self.spawn(binary, &[&["--namespace", &self.namespace], args].concat())?
            .ready()
            .await
    }

    /// Starts a controller with only `args` as flags. The controller watches all namespaces unless
    /// `args` name one.
    pub fn spawn(&self, binary: Binary, args: &[&str]) -> Result<Process> {
        Process::spawn(
            &self.cluster,
            &self.binaries.join(binary.name()),
            args,
            self.new_log(binary.name()),
        )
    }

    /// Starts a controller as [`start_with`](Self::start_with) does, but inside a local cluster's
    /// network, where it can reach pods.
    pub async fn start_in_cluster_network(&self, binary: Binary, args: &[&str]) -> Result<Process> {
        if self.uses_charts {
            return Process::install(self, binary, args).await;
        }
        let args = [&["--namespace", &self.namespace], args].concat();
        self.spawn_in_cluster_network(binary, &args)?.ready().await
    }

    /// Starts a controller as [`spawn`](Self::spawn) does, but inside a local cluster's network.
    pub fn spawn_in_cluster_network(&self, binary: Binary, args: &[&str]) -> Result<Process> {
        Process::spawn_in_cluster_network(
            &self.cluster,
            &self.binaries.join(binary.name()),
            args,
            self.new_log(binary.name()),
        )
    }

    /// Returns the path of a new log file for `program`. The end of that file is shown if the test
    /// fails.
    pub fn new_log(&self, program: &str) -> PathBuf {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        self.cluster.directory().join(format!(
            "{}.{program}.{}.log",
            self.namespace,
            SERIAL.fetch_add(1, Ordering::Relaxed)
        ))
    }

    /// Runs a shell script in a container, and returns what it prints.
    pub async fn exec(&self, pod: &str, container: &str, script: &str) -> Result<String> {
        let pods = Api::<Pod>::namespaced(self.cluster.client(), &self.namespace);
        let params = AttachParams::default().container(container).stderr(false);
        let mut process = pods
            .exec(pod, ["sh", "-c", &format!("exec 2>&1; {script}")], &params)
            .await?;
        let mut output = String::new();
        let mut stdout = process.stdout().context("no output stream")?;
        tokio::time::timeout(TIMEOUT, stdout.read_to_string(&mut output))
            .await
            .context("the script did not end")??;
        Ok(output.trim_end().to_owned())
    }

    /// Waits for an event with `reason` on the object called `name`, and returns its message.
    pub async fn until_event(&self, name: &str, reason: &str) -> Result<String> {
        let is_match =
            |event: &Value| event.text("/involvedObject/name") == name && event["reason"] == reason;
        Ok(self
            .api(EVENT)
            .until_any(&format!("{reason} on {name}"), is_match)
            .await?
            .text("/message")
            .to_owned())
    }

    /// Waits until the only container of a pod has printed a line, and returns that line.
    pub async fn first_line(&self, pod: &str) -> Result<String> {
        let pods = Api::<Pod>::namespaced(self.cluster.client(), &self.namespace);
        let read = || async {
            Ok(pods
                .logs(pod, &LogParams::default())
                .await?
                .lines()
                .next()
                .map(str::to_owned))
        };
        crate::poll(&format!("output from {pod}"), read).await
    }

    /// Returns the end of each controller's log, for the report of a failure.
    pub fn controller_logs(&self) -> String {
        let files = fs::read_dir(self.cluster.directory())
            .into_iter()
            .flatten()
            .flatten();
        let tail = |file: fs::DirEntry| {
            let log = fs::read_to_string(file.path()).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            format!(
                "\n--- {}\n{}",
                file.file_name().display(),
                lines[lines.len().saturating_sub(25)..].join("\n")
            )
        };
        files
            .filter(|file| {
                file.file_name()
                    .to_string_lossy()
                    .starts_with(&self.namespace)
            })
            .map(tail)
            .collect()
    }
}
