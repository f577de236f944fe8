//! Tests of the local cluster that the other tests run on.
//!
//! Its node is either real, with a kubelet and containerd, or simulated by code that only reports
//! pod status.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
};

use anyhow::{Context, Result};
use drover_cluster::{Cluster, Provider, images};
use drover_e2e::{Json, Objects, TestEnv, cases, fixtures::*, kinds::POD};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

cases! {
    LocalKubelet: [
        a_cluster_leaves_nothing_behind_on_ctrl_c,
        a_crashed_cluster_is_removed_by_the_next_run,
        the_simulated_node_reports_what_a_real_one_does,
    ],
}

const CHILD_VARIABLE: &str = "DROVER_E2E_HOLD_A_CLUSTER";

/// In a child process of the tests below, runs a pod in a cluster, prints the cluster's directory
/// and waits.
pub fn run_a_cluster_if_child_process() -> Result<()> {
    if env::var_os(CHILD_VARIABLE).is_none() {
        return Ok(());
    }
    tokio::runtime::Runtime::new()?.block_on(async {
        drover_cluster::clean_up_on_signal()?;
        let cluster = Cluster::start(&Provider::Local).await?;
        let pods = Objects::new(cluster.client(), "default", POD);
        pods.create("p", idle_pod()).await?;
        pods.until_is("p", "Ready").await?;
        println!("{}", cluster.directory().display());
        // The read ends when the parent does, because the parent holds the other end of the pipe.
        tokio::task::spawn_blocking(|| std::io::stdin().read_line(&mut String::new())).await??;
        anyhow::bail!("the test has ended")
    })
}

/// Starts a cluster in another process and sends `signal` to that process. Returns the cluster's
/// name.
async fn interrupt_a_cluster(signal: Signal) -> Result<String> {
    let mut child = tokio::process::Command::new(env::current_exe()?);
    let mut child = child
        .env(CHILD_VARIABLE, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let directory = BufReader::new(child.stdout.take().unwrap())
        .lines()
        .next_line()
        .await?
        .context("no cluster")?;
    let name = Path::new(&directory)
        .file_name()
        .unwrap()
        .to_string_lossy()
        .into_owned();

    let found = leftovers(&name)?;
    assert!(
        found.iter().any(|path| path.ends_with("cgroup")),
        "expected a process in one of the cluster's cgroups: {found:?}"
    );

    let _still_open = child.stdin.take();
    kill_process(
        Pid::from_raw(child.id().unwrap().try_into()?).unwrap(),
        signal,
    )?;
    child.wait().await?;
    Ok(name)
}

fn processes() -> impl Iterator<Item = PathBuf> {
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.join("cmdline").exists())
}

/// Returns the processes, mounts, cgroups and files that have the cluster's name. The cluster's
/// Linux namespaces have no name, and last only as long as those processes and mounts.
fn leftovers(name: &str) -> Result<Vec<PathBuf>> {
    let mentions = |file: &PathBuf| {
        fs::read(file).is_ok_and(|text| String::from_utf8_lossy(&text).contains(name))
    };
    let alive = processes().filter(|process| fs::read_link(process.join("exe")).is_ok());
    let process_files = alive.flat_map(|process| {
        ["cmdline", "environ", "cgroup", "mountinfo"].map(|file| process.join(file))
    });
    let hierarchies = fs::read_dir("/sys/fs/cgroup")?
        .flatten()
        .map(|entry| entry.path());
    let parents = hierarchies.chain([
        "/sys/fs/cgroup".into(),
        drover_cluster::home()?.join("clusters"),
    ]);
    Ok(process_files
        .filter(mentions)
        .chain(
            parents
                .map(|parent| parent.join(name))
                .filter(|path| path.exists()),
        )
        .collect())
}

async fn a_cluster_leaves_nothing_behind_on_ctrl_c(_: TestEnv) -> Result<()> {
    assert_eq!(
        leftovers(&interrupt_a_cluster(Signal::INT).await?)?,
        Vec::<PathBuf>::new()
    );
    Ok(())
}

async fn a_crashed_cluster_is_removed_by_the_next_run(_: TestEnv) -> Result<()> {
    let name = interrupt_a_cluster(Signal::KILL).await?;
    let _next = Cluster::start(&Provider::Simulated).await?;
    assert_eq!(leftovers(&name)?, Vec::<PathBuf>::new());
    Ok(())
}

async fn the_simulated_node_reports_what_a_real_one_does(real: TestEnv) -> Result<()> {
    let simulated = TestEnv::create(
        Arc::new(Cluster::start(&Provider::Simulated).await?),
        real.binaries.clone(),
    )
    .await?;
    let (real, simulated) = tokio::try_join!(run_sample_pods(&real), run_sample_pods(&simulated))?;
    assert_eq!(simulated, real);
    Ok(())
}

/// Runs some pods, and returns the fields that controllers read from each pod once its status has
/// settled.
async fn run_sample_pods(env: &TestEnv) -> Result<Vec<Value>> {
    let pods = env.api(POD);
    let without_restarts = |mut pod: Value| {
        pod["spec"]["restartPolicy"] = json!("Never");
        pod
    };
    let (mut bad_init, mut unpullable) = (without_restarts(idle_pod()), idle_pod());
    bad_init["spec"]["initContainers"] = json!([container("setup", images::NEW, "exit 2")]);
    unpullable["spec"]["containers"][0]["image"] = json!(images::MISSING);
    let cases = [
        ("serves", idle_pod(), "/status/phase", "Running"),
        (
            "succeeds",
            without_restarts(pod_running("exit 0")),
            "/status/phase",
            "Succeeded",
        ),
        (
            "fails",
            without_restarts(pod_running("exit 3")),
            "/status/phase",
            "Failed",
        ),
        ("bad-init", bad_init, "/status/phase", "Failed"),
        (
            "unpullable",
            unpullable,
            "/status/containerStatuses/0/state/waiting/reason",
            "ImagePullBackOff",
        ),
    ];
    for (name, pod, ..) in &cases {
        pods.create(name, pod.clone()).await?;
    }
    let mut seen = Vec::new();
    for (name, _, pointer, final_value) in cases {
        seen.push(observable_status(
            &pods
                .until(name, final_value, |pod| pod.at(pointer) == final_value)
                .await?,
        ));
    }

    for (restarts, image) in [(1, images::NEW_ALIAS), (2, images::OLD)] {
        let mut before = pods.get("serves").await?;
        before["spec"]["containers"][0]["image"] = json!(image);
        pods.patch(
            "serves",
            spec(json!({"containers": before["spec"]["containers"]})),
        )
        .await?;
        let restarted = |pod: &Value| {
            pod.at("/status/containerStatuses/0/restartCount") == restarts && pod.is("Ready")
        };
        let after = pods.until("serves", "has restarted", restarted).await?;
        let kept = [
            "/status/podIP",
            "/status/containerStatuses/0/imageID",
            "/status/containerStatuses/0/containerID",
        ];
        seen.extend([
            observable_status(&after),
            json!(kept.map(|pointer| after.at(pointer) == before.at(pointer))),
        ]);
    }
    pods.delete("serves").await?;
    pods.until_gone("serves").await?;
    Ok(seen)
}

fn observable_status(pod: &Value) -> Value {
    let containers = pod
        .list("/status/initContainerStatuses")
        .iter()
        .chain(pod.list("/status/containerStatuses"));
    let fields = [
        "/ready",
        "/restartCount",
        "/state/waiting/reason",
        "/state/terminated/exitCode",
        "/state/terminated/reason",
    ];
    let containers: Vec<_> = containers
        .map(|status| fields.map(|field| status.at(field)))
        .collect();
    json!([
        pod.name(),
        pod.at("/status/phase"),
        pod.condition("Ready")["status"],
        containers
    ])
}
