//! Starts the real node of a test cluster as plain processes: an image registry, containerd, the
//! kubelet and kube-proxy.

use futures::FutureExt;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use serde_json::json;

use super::{
    cgroup,
    namespaces::{BRIDGE, NODE_IP, POD_NETWORK},
    processes::Processes,
};
use crate::{Result, error::IoContext, images};

const NODE_NAME: &str = "drover";
const REGISTRY: &str = "localhost:5000";
/// The socket is in the cluster's own `/run`, so its path is short enough and cannot collide with
/// another containerd's.
const SOCKET: &str = "/run/containerd/containerd.sock";

pub(super) async fn start(
    processes: &mut Processes<'_>,
    kubeconfig: &str,
    client: &Client,
) -> Result<()> {
    start_runtime(processes).await?;
    push_test_images(processes).await?;

    let state = processes.state;
    cgroup::create(&state.name()).context("create the cluster's cgroup")?;
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
        "cgroupDriver": "cgroupfs", "cgroupRoot": format!("/{}", state.name()),
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "failSwapOn": false, "resolvConf": "", "maxPods": 250, "registryPullQPS": 0, "oomScoreAdj": 0,
        // The disk is the developer's, so a full disk must not evict pods.
        "imageGCHighThresholdPercent": 100, "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
    });
    let kubeconfig = &format!("--kubeconfig={kubeconfig}");
    let name = &format!("--hostname-override={NODE_NAME}");
    processes.start(
        "kubelet",
        &[
            kubeconfig,
            name,
            &format!(
                "--config={}",
                state.write("kubelet.json", config.to_string())?
            ),
            &format!("--node-ip={NODE_IP}"),
            &format!("--volume-plugin-dir={}", state.path("flex")),
        ],
    )?;
    // The zero values keep kube-proxy from changing the machine's conntrack settings.
    processes.start(
        "kube-proxy",
        &[
            kubeconfig,
            name,
            "--oom-score-adj=0",
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
        ],
    )?;

    // A new node is tainted until the controller manager has seen it become ready.
    let is_schedulable = |node: Node| node.spec.is_some_and(|spec| spec.taints.is_none());
    let nodes = Api::<Node>::all(client.clone());
    processes
        .wait_until_ready("kubelet", |_| {
            nodes
                .get(NODE_NAME)
                .map(|node| node.is_ok_and(is_schedulable))
        })
        .await
}

async fn start_runtime(processes: &mut Processes<'_>) -> Result<()> {
    let state = processes.state;
    let registry = json!({"version": "0.1", "storage": {"filesystem": {"rootdirectory": state.path("registry")}, "delete": {"enabled": true}}, "http": {"addr": ":5000"}});
    processes.start(
        "docker-registry",
        &[
            "serve",
            &state.write("registry.json", registry.to_string())?,
        ],
    )?;

    let ipam =
        json!({"type": "host-local", "subnet": POD_NETWORK, "routes": [{"dst": "0.0.0.0/0"}]});
    let bridge = json!({"type": "bridge", "bridge": BRIDGE, "isGateway": true, "ipam": ipam});
    // Ubuntu 22.04 has version 0.9 of the plugins, which knows no later `cniVersion`.
    state.write(
        "cni/10-drover.conflist",
        json!({"cniVersion": "0.4.0", "name": NODE_NAME, "plugins": [bridge]}).to_string(),
    )?;
    // The setting `registry.mirrors` would keep the CRI plugin of containerd 2.2 from loading.
    let mirror = format!("[host.\"http://{REGISTRY}\"]\ncapabilities = [\"pull\", \"resolve\"]\n");
    state.write("hosts/_default/hosts.toml", mirror)?;
    // A JSON string is also a valid TOML string.
    let [root, opt, networks, hosts] =
        ["containerd", "opt", "cni", "hosts"].map(|directory| json!(state.path(directory)));
    let plugins = json!(
        processes
            .tools
            .get("host-local")?
            .with_file_name("")
            .to_string_lossy()
    );
    let config = format!(
        r#"version = 2
root = {root}
[plugins."io.containerd.internal.v1.opt"]
path = {opt}
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{REGISTRY}/pause:1"
# Without CAP_SYS_RESOURCE, runc cannot lower a container's OOM score.
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = {plugins}, conf_dir = {networks} }}
[plugins."io.containerd.grpc.v1.cri".registry]
config_path = {hosts}
"#
    );
    processes.start(
        "containerd",
        &["--config", &state.write("containerd.toml", config)?],
    )?;
    processes
        .wait_until_command_succeeds("containerd", "ctr", &["version"])
        .await?;
    processes
        .wait_until_command_succeeds(
            "docker-registry",
            "busybox",
            &["wget", "-qO-", "http://127.0.0.1:5000/v2/"],
        )
        .await
}

/// Builds an image and pushes it to the registry. It uses a containerd namespace that the kubelet
/// does not see, so that the kubelet really has to pull the image.
pub(super) async fn push_image(
    processes: &Processes<'_>,
    tags: &[String],
    command: &[&str],
    files: &images::Files,
) -> Result<()> {
    let archive = images::archive(&processes.tools.get("busybox")?, tags, command, files)
        .context("build an image")?;
    let file = processes.state.write(
        &format!("image-{}.tar", images::sha256(tags.concat().as_bytes())),
        archive,
    )?;
    processes
        .run(
            "ctr",
            &[
                "--namespace=build",
                "images",
                "import",
                "--no-unpack",
                &file,
            ],
        )
        .await?;
    for tag in tags {
        processes
            .run(
                "ctr",
                &["--namespace=build", "images", "push", "--plain-http", tag],
            )
            .await?;
    }
    std::fs::remove_file(file).context("remove an image's archive")
}

/// Returns the registry's reference for the image that pods call `name`.
pub(super) fn registry_reference(name: &str) -> String {
    format!("{REGISTRY}/library/{name}")
}

async fn push_test_images(processes: &Processes<'_>) -> Result<()> {
    let test_images: [(_, &[&str]); 3] = [
        (
            vec![format!("{REGISTRY}/pause:1")],
            &["sh", "-c", "trap exit TERM; sleep inf & wait"],
        ),
        (vec![registry_reference(images::OLD)], &["sh"]),
        (
            vec![
                registry_reference(images::NEW),
                registry_reference(images::NEW_ALIAS),
            ],
            &["sh"],
        ),
    ];
    for (tags, command) in test_images {
        push_image(processes, &tags, command, &Vec::new()).await?;
    }
    Ok(())
}
