//! Controllers that are installed with Helm, and run in pods under their own service accounts.

use std::{
    fs,
    path::{Path, PathBuf},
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
    api::{LogParams, Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    Binary, Json, Objects, TIMEOUT, TestEnv, binaries, images,
    kinds::{DEPLOYMENT, POD},
    manifests, output_of, root, strict, suite,
};

/// The namespace of all releases. It enforces the `restricted` level of Pod Security, and on a
/// local cluster has the whole [strict profile](strict).
pub const NAMESPACE: &str = "drover-system";

/// The flags that are set through chart values, because some permissions depend on those values.
const FLAG_TO_VALUE: [(&str, &str); 17] = [
    ("watch-label-selector", "watchLabelSelector"),
    ("watch-nodes", "watchNodes"),
    ("profiles-namespace", "profilesNamespace"),
    ("snapshot-registry", "snapshots.registry"),
    ("snapshot-registry-insecure", "snapshots.insecure"),
    ("snapshot-push-secret", "snapshots.pushSecret"),
    ("resume-pull-secret", "snapshots.pullSecret"),
    ("commit-job-namespace", "snapshots.jobNamespace"),
    (
        "commit-job-in-sandbox-namespace",
        "snapshots.jobInSandboxNamespace",
    ),
    ("commit-job-timeout", "snapshots.jobTimeout"),
    ("containerd-socket-path", "snapshots.containerdSocket"),
    ("platform", "radix.platform"),
    ("scope", "radix.scope"),
    ("binder", "binder.enabled"),
    ("migration-delay", "binder.migrationDelay"),
    ("drain-min-delay", "binder.drainMinDelay"),
    ("drain-timeout", "binder.drainTimeout"),
];

/// Returns the path of a controller's chart.
pub fn path(binary: Binary) -> PathBuf {
    root().join("charts").join(binary.name())
}

/// Runs Helm against `cluster` with `values`, if there are any, and returns what it prints.
pub async fn helm(cluster: &Cluster, args: &[&str], values: &Value) -> Result<String> {
    let mut helm = helm_command(&cluster.directory().join("helm")).await?;
    helm.args(args).env("KUBECONFIG", cluster.kubeconfig());
    run_with_values(helm, values).await
}

/// Returns a Helm command that keeps its own files in `home`, and runs in the repository's root.
pub async fn helm_command(home: &Path) -> Result<Command> {
    let mut helm = Command::new(drover_cluster::helm(suite::helm_version()?).await?);
    let homes = ["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"];
    helm.envs(homes.map(|name| (name, home)))
        .current_dir(root());
    Ok(helm)
}

async fn run_with_values(mut helm: Command, values: &Value) -> Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    if !values.is_null() {
        fs::write(&file, values.to_string())?;
        helm.arg("--values").arg(file.path());
    }
    output_of(helm).await
}

/// Returns a manifest that installs `chart` with `values`, and without Helm. The controller gets a
/// namespace of its own name, so that deleting one controller's namespace leaves the others alone.
pub async fn plain_manifest(binary: Binary, chart: &Path, values: &Value) -> Result<String> {
    let (home, name) = (tempfile::tempdir()?, binary.name());
    let mut helm = helm_command(home.path()).await?;
    helm.args([
        "template",
        name,
        "--namespace",
        name,
        "--set=test.enabled=false",
    ])
    .arg(chart);
    let mut objects = manifests::parse(&run_with_values(helm, values).await?)?;
    let labels =
        json!({"app.kubernetes.io/name": name, "pod-security.kubernetes.io/enforce": "restricted"});
    objects.insert(0, json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}));
    // kubectl applies the objects in order, and a pod is refused while its PriorityClass is missing.
    objects.sort_by_key(|object| object["kind"] == "Deployment");
    for object in &mut objects {
        for (map, key) in [
            ("/metadata/labels", "app.kubernetes.io/managed-by"),
            (
                "/spec/template/metadata/labels",
                "app.kubernetes.io/managed-by",
            ),
            ("/metadata/annotations", "helm.sh/resource-policy"),
        ] {
            if let Some(Value::Object(map)) = object.pointer_mut(map) {
                map.remove(key);
            }
        }
    }
    Ok(serde_saphyr::to_string_multiple(&objects)?)
}

/// Creates [`NAMESPACE`], and loads the images that the chart of `binary` names.
pub async fn prepare(env: &TestEnv, binary: Binary) -> Result<()> {
    let metadata =
        json!({"name": NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
    Api::<Namespace>::all(env.cluster.client())
        .patch(
            NAMESPACE,
            &PatchParams::apply("drover-e2e"),
            &Patch::Apply(namespace),
        )
        .await?;
    strict::apply(&env.cluster, NAMESPACE).await?;
    if binary == Binary::Sandbox {
        images::load(env, binaries::COMMITTER).await?;
    }
    images::load(env, binary.name()).await
}

/// Returns the chart values that turn on all optional permissions.
pub fn optional_permissions(binary: Binary) -> Value {
    match binary {
        Binary::Sandbox => json!({"allowExec": true}),
        Binary::Batch => json!({"allowSecrets": true, "radix": {"components": true}}),
        Binary::CollaSet | Binary::ClaimSet => json!({}),
    }
}

/// A Helm release that serves one test's namespace. The release is uninstalled when this value is
/// dropped.
pub(crate) struct Release {
    cluster: Arc<Cluster>,
    name: String,
    pod: String,
    is_installed: bool,
}

impl Release {
    /// Installs the chart with the values that correspond to `flags`, and waits until its pod is
    /// ready.
    pub(crate) async fn install(env: &TestEnv, binary: Binary, flags: &[&str]) -> Result<Self> {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        prepare(env, binary).await?;
        let name = format!(
            "{}-{}",
            binary.name(),
            SERIAL.fetch_add(1, Ordering::Relaxed)
        );
        let mut values = optional_permissions(binary);
        let mut set = |path: &str, value: Value| {
            *path
                .split('.')
                .fold(&mut values, |values, key| &mut values[key]) = value
        };
        set("crds.enabled", json!(false));
        // The test reads the log and the metrics of one pod.
        set("replicas", json!(1));
        set("log.level", json!("debug"));
        set("watchNamespace", json!(env.namespace));
        let (mut flags, mut extra) = (flags.iter().copied().peekable(), Vec::<&str>::new());
        while let Some(flag) = flags.next() {
            let next_argument = flags.next_if(|next| !next.starts_with("--"));
            let (key, value) = flag
                .split_once('=')
                .unwrap_or((flag, next_argument.unwrap_or("true")));
            match FLAG_TO_VALUE
                .iter()
                .find(|(known, _)| Some(*known) == key.strip_prefix("--"))
            {
                Some((_, path)) => set(
                    path,
                    value.parse::<bool>().map_or(json!(value), Value::Bool),
                ),
                None => extra.extend([Some(flag), next_argument].into_iter().flatten()),
            }
        }
        set("extraArgs", json!(extra));

        let chart = format!("charts/{}", binary.name());
        helm(
            &env.cluster,
            &["install", &name, &chart, "--namespace", NAMESPACE],
            &values,
        )
        .await?;
        let mut release = Self {
            cluster: env.cluster.clone(),
            name,
            pod: String::new(),
            is_installed: true,
        };
        let is_ready = |pod: &Value| {
            pod.label("app.kubernetes.io/instance") == release.name
                && pod.condition("Ready")["status"] == "True"
        };
        release.pod = release
            .pods()
            .until_any("the controller is ready", is_ready)
            .await?
            .name()
            .to_owned();
        Ok(release)
    }

    fn pods(&self) -> Objects {
        Objects::new(self.cluster.client(), NAMESPACE, POD)
    }

    /// Returns the pod's log.
    pub(crate) async fn log(&self) -> Result<String> {
        Ok(Api::<Pod>::namespaced(self.cluster.client(), NAMESPACE)
            .logs(&self.pod, &LogParams::default())
            .await?)
    }

    /// Sends a GET to the pod through the API server's proxy, and returns the status code and the
    /// body.
    pub(crate) async fn get(&self, port: u16, path: &str) -> Result<(u16, String)> {
        let uri = format!(
            "/api/v1/namespaces/{NAMESPACE}/pods/{}:{port}/proxy{path}",
            self.pod
        );
        let reply = self
            .cluster
            .client()
            .send(http::Request::get(uri).body(Vec::new().into())?)
            .await?;
        Ok((
            reply.status().into(),
            String::from_utf8(reply.into_body().collect_bytes().await?.into())?,
        ))
    }

    /// Stops the pod while it still has its permissions, uninstalls the release, and returns the
    /// pod's exit code.
    pub(crate) async fn uninstall(&mut self) -> Result<i64> {
        self.is_installed = false;
        let is_of_release = |pod: &&Value| pod.label("app.kubernetes.io/instance") == self.name;
        let mut history = self.pods().history().await?;
        Objects::new(self.cluster.client(), NAMESPACE, DEPLOYMENT)
            .delete(&self.name)
            .await?;
        let states = history
            .until("the controller's pod is gone", |all| {
                !all.iter().any(|pod| is_of_release(&pod))
            })
            .await?;
        let codes = states
            .iter()
            .flatten()
            .filter(is_of_release)
            .map(|pod| pod.at("/status/containerStatuses/0/state/terminated/exitCode"));
        let code = codes.filter_map(Value::as_i64).next_back();
        helm(
            &self.cluster,
            &["uninstall", &self.name, "--namespace", NAMESPACE],
            &Value::Null,
        )
        .await?;
        code.context("the controller's pod did not report its end")
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        // A test may rely on the controller being gone once this value has been dropped.
        if self.is_installed {
            let runtime = tokio::runtime::Handle::current();
            let uninstall = || {
                runtime.block_on(async { tokio::time::timeout(TIMEOUT, self.uninstall()).await })
            };
            std::thread::scope(|scope| drop(scope.spawn(uninstall).join()));
        }
    }
}
