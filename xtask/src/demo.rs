//! Shows each controller doing its job. It prints the kubectl commands that it runs, and their output.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    sync::Arc,
    time::Instant,
};

use anyhow::{Result, ensure};
use drover_cluster::Nodes;
use drover_e2e::{Binary, Process, TestEnv, binaries, images, manifests, pages, root};

use crate::Local;

/// A part of the demo.
struct Scene {
    title: &'static str,
    /// Shell commands, one on each line. A line that starts with `#` is printed as an explanation.
    script: &'static str,
}

const CLAIMS: Scene = Scene {
    title: "drover-claimset: a warm pod for each session",
    script: "\
kubectl apply -f examples/claimset-sessions.yaml
kubectl drover wait cnpool/sessions
# A new session takes a pod that is already running, and gets an address.
kubectl drover claim sessions bob --port 8080
kubectl get cnclaims",
};

const EVALUATION: Scene = Scene {
    title: "drover-sandbox: 20 tasks, each in a fresh pod from a pool",
    script: "\
kubectl apply -f examples/sandbox-pool.yaml
kubectl drover wait batchsandbox/evaluation
# The pods are gone, but their output is stored.
kubectl drover results batchsandbox/evaluation | sed -n '1,4p;$p'",
};

/// A simulated node runs no tasks.
const SANDBOX_PODS: Scene = Scene {
    title: "drover-sandbox: isolated pods",
    script: "\
kubectl apply -f examples/sandbox.yaml
kubectl drover wait batchsandbox/agents
kubectl drover status batchsandbox/agents",
};

const BATCH: Scene = Scene {
    title: "drover-batch: a job for each row of a CSV file",
    script: r#"kubectl drover run sizes --image busybox:1.37 --from examples/batch-rows.csv --retries 0 -- sh -c 'expr "$DROVER_ITEM_SIZE" + 1 >/dev/termination-log'
kubectl drover wait radixbatch/sizes --allow-failures
# Each row is shown with its result. A row that fails does not affect the others.
kubectl drover results radixbatch/sizes"#,
};

const CANARY: Scene = Scene {
    title: "drover-collaset-updater: a canary, updated in place",
    script: "\
kubectl apply -f examples/collaset-canary.yaml
kubectl drover wait collaset/canary
kubectl get pods -l app=canary -o custom-columns=NAME:.metadata.name,IP:.status.podIP,IMAGE:..spec.containers..image
kubectl drover set image collaset/canary web=busybox:1.37
# One pod is updated and watched for 10 s. Then a second is updated, and the rollout waits for approval.
kubectl wait collaset/canary --for='jsonpath={.status.conditions[?(@.type==\"Ready\")].reason}=AwaitingApproval' --timeout=3m
kubectl drover promote collaset/canary
kubectl drover wait collaset/canary
# The pods have the new image, and the same names and IPs.
kubectl get pods -l app=canary -o custom-columns=NAME:.metadata.name,IP:.status.podIP,IMAGE:..spec.containers..image",
};

const DIAGNOSIS: Scene = Scene {
    title: "kubectl drover: the cause of a failure",
    script: "kubectl drover status radixbatch/sizes --failed",
};

pub(crate) async fn run(local: Local) -> Result<()> {
    let binaries = binaries::build(binaries::Profile::Debug)?;
    let began = Instant::now();
    show_all(&start_cluster(local, binaries).await?).await?;
    println!(
        "\nThat took {:.0?}. The cluster is removed; `cargo xtask demo --keep` leaves it running.",
        began.elapsed()
    );
    Ok(())
}

pub(crate) async fn start_cluster(local: Local, binaries: PathBuf) -> Result<TestEnv> {
    println!("Starting a local cluster");
    let began = Instant::now();
    let cluster = local.start().await?;
    println!("  up in {:.0?}, with {}", began.elapsed(), cluster.nodes());
    Ok(TestEnv {
        cluster: Arc::new(cluster),
        namespace: "default".into(),
        binaries,
        uses_charts: false,
    })
}

/// Starts the controllers, and shows each scene. Returns the controllers, which run until they are dropped.
pub(crate) async fn show_all(env: &TestEnv) -> Result<Vec<Process>> {
    manifests::install_crds(&env.cluster.client(), &root().join("crds")).await?;
    let is_real = env.cluster.nodes() == Nodes::Real;
    let mut controllers = Vec::new();
    for binary in Binary::ALL {
        controllers.push(env.spawn_in_cluster_network(binary, &[])?.ready().await?);
    }
    let scenes: &[Scene] = if is_real {
        images::load(env, binaries::EXECUTOR).await?;
        &[CLAIMS, EVALUATION, BATCH, DIAGNOSIS, CANARY]
    } else {
        &[CLAIMS, SANDBOX_PODS, BATCH, CANARY]
    };
    for scene in scenes {
        println!("\n== {}\n", scene.title);
        for line in scene.script.lines() {
            show_line(env, line).await?;
        }
    }
    Ok(controllers)
}

async fn show_line(env: &TestEnv, line: &str) -> Result<()> {
    if line.starts_with('#') {
        println!("{line}");
        return Ok(());
    }
    println!("$ {line}");
    // On a terminal, a wait shows a progress bar. Anywhere else it prints a line for each change.
    let script = if io::stderr().is_terminal() {
        line.to_owned()
    } else {
        format!("{{ {line}; }} 2>&1 | sed '/^waiting: /d'")
    };
    let mut shell = pages::shell(env, &script).await?;
    let status = tokio::time::timeout(2 * drover_e2e::TIMEOUT, shell.status()).await??;
    ensure!(status.success(), "the command has failed");
    Ok(())
}
