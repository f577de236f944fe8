//! OpenSandbox's published Python server, unmodified, as a client of the sandbox controller.
//!
//! OpenSandbox is the project whose API the sandbox controller serves. Its server turns HTTP
//! requests into BatchSandboxes and Pools.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::{Value, json};
use tokio::{process::Child, sync::Mutex};

use crate::{TIMEOUT, TestEnv, images, poll, root};

const API_KEY: &str = "for-this-test-only";

/// A running server, which serves the test's namespace until this value is dropped.
pub struct Server {
    port: u16,
    python: PathBuf,
    _process: Child,
}

impl Server {
    /// Installs the server if need be, starts it on a loopback port, and waits until it answers.
    pub async fn start(env: &TestEnv) -> Result<Self> {
        let programs = install().await?;
        images::push_executor(env).await?;
        let home = env
            .cluster
            .directory()
            .join(format!("server-{}", env.namespace));
        fs::create_dir_all(&home)?;
        let port = std::net::TcpListener::bind("127.0.0.1:0")?
            .local_addr()?
            .port();
        // A JSON string is a TOML string too.
        let [kubeconfig, store] =
            [env.cluster.kubeconfig(), &home.join("store.db")].map(|path| json!(path));
        let config = format!(
            r#"
            server = {{ host = "127.0.0.1", port = {port}, api_key = "{API_KEY}" }}
            runtime = {{ type = "kubernetes", execd_image = "{agent}" }}
            store = {{ type = "sqlite", path = {store} }}
            kubernetes = {{ kubeconfig_path = {kubeconfig}, namespace = "{namespace}", workload_provider = "batchsandbox", metadata_sync_pods = true }}
            ingress = {{ mode = "direct" }}
            "#,
            agent = images::EXECUTOR,
            namespace = env.namespace,
        );
        fs::write(home.join("config.toml"), config)?;
        let mut command = Command::new(programs.join("opensandbox-server"));
        command
            .env_clear()
            .env("HOME", &home)
            .current_dir(&home)
            .arg("--config=config.toml");
        let server = Self {
            port,
            python: programs.join("python"),
            _process: env.cluster.spawn(command, &env.new_log("server"))?,
        };
        poll("the server to answer", || async {
            Ok(server.call("GET /health", Value::Null).await.ok())
        })
        .await?;
        Ok(server)
    }

    /// Sends a request such as `GET /v1/pools`. A status of 400 or more is an error, which quotes
    /// the reply.
    pub async fn call(&self, request: &str, body: Value) -> Result<Value> {
        let (method, path) = request
            .split_once(' ')
            .context("expected a method and a path")?;
        let body = Full::new(if body.is_null() {
            Bytes::new()
        } else {
            body.to_string().into()
        });
        let message = http::Request::builder()
            .method(method)
            .uri(format!("http://127.0.0.1:{}{path}", self.port));
        let message = message
            .header("content-type", "application/json")
            .header("OPEN-SANDBOX-API-KEY", API_KEY)
            .body(body)?;
        let reply = tokio::time::timeout(
            TIMEOUT,
            Client::builder(TokioExecutor::new())
                .build_http()
                .request(message),
        )
        .await??;
        let (status, body) = (
            reply.status(),
            reply.into_body().collect().await?.to_bytes(),
        );
        ensure!(
            status.as_u16() < 400,
            "{request}: {status}: {}",
            String::from_utf8_lossy(&body)
        );
        Ok(serde_json::from_slice(&body).unwrap_or_default())
    }

    /// Runs Python code that uses OpenSandbox's SDK, and returns what it prints. The code gets
    /// `args` as a list, and `config` with the connection to this server.
    pub async fn run_sdk(&self, code: &str, args: &[&str]) -> Result<String> {
        let script = format!(
            "import sys
from datetime import timedelta
from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfigSync
args = sys.argv[1:]
config = ConnectionConfigSync(domain='127.0.0.1:{}', api_key='{API_KEY}', request_timeout=timedelta(seconds={}), disable_metrics=True)
{code}",
            self.port,
            TIMEOUT.as_secs(),
        );
        let mut python = tokio::process::Command::new(&self.python);
        python.env_clear().arg("-c").arg(script).args(args);
        let output = python.kill_on_drop(true).output().await?;
        ensure!(
            output.status.success(),
            "{code}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    /// Waits until the server shows a sandbox in `state`.
    pub async fn until_state(&self, id: &str, state: &str) -> Result<Value> {
        let request = format!("GET /v1/sandboxes/{id}");
        let read_state = || async {
            Ok(Some(self.call(&request, Value::Null).await?)
                .filter(|sandbox| sandbox["status"]["state"] == state))
        };
        poll(&format!("the server to show {id} as {state}"), read_state).await
    }
}

/// Installs the server and its SDK in a virtual environment beside the cluster's tools, and returns the
/// directory of its programs.
async fn install() -> Result<PathBuf> {
    static INSTALL_LOCK: Mutex<()> = Mutex::const_new(());
    let _guard = INSTALL_LOCK.lock().await;
    let (requirements, environment) = (
        root().join("e2e/fixtures/requirements.txt"),
        drover_cluster::home()?.join("tools/opensandbox-server"),
    );
    let installed = environment.join("requirements.txt");
    if fs::read(&installed).ok() != Some(fs::read(&requirements)?) {
        eprintln!(
            "Installing opensandbox-server from PyPI into {}",
            environment.display()
        );
        let mut create = Command::new("python3");
        create.args(["-m", "venv", "--clear"]).arg(&environment);
        let mut pip_install = Command::new(environment.join("bin/pip"));
        pip_install
            .args(["install", "--quiet", "--no-compile", "--requirement"])
            .arg(&requirements);
        for command in [create, pip_install] {
            let output = tokio::process::Command::from(command)
                .output()
                .await
                .context("cannot run python3; install it and its venv module")?;
            ensure!(
                output.status.success(),
                "cannot install the server: {}",
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
            );
        }
        fs::copy(requirements, installed)?;
    }
    Ok(environment.join("bin"))
}
