//! Simulated nodes, which run no containers and only report the status of their pods.
//!
//! A cluster has either one such node, which takes every pod, or [three](ZONED_NODES) in different
//! zones. Those three have the real scheduler and the real node lifecycle controller.

mod kubelet;
mod pod_status;

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Node};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use parking_lot::Mutex;
pub use pod_status::ENDPOINT_ANNOTATION;
use serde_json::json;
use tokio::task::JoinSet;

use crate::{Error, Result};

/// The node of a cluster with one simulated node.
pub const ONLY_NODE: &str = "simulated";
/// The nodes of a [`Provider::Zoned`](crate::Provider::Zoned) cluster. `node-a` is in `zone-a`, and
/// so on.
pub const ZONED_NODES: [&str; 3] = ["node-a", "node-b", "node-c"];
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(2);

/// The tasks that stand in for each node's kubelet. They stop when this value is dropped.
pub(crate) struct SimulatedNodes {
    client: Client,
    running: Mutex<BTreeMap<String, JoinSet<()>>>,
}

impl SimulatedNodes {
    /// Starts one node, which also stands in for the scheduler.
    pub(crate) async fn single(client: Client) -> Result<Self> {
        register(&client, ONLY_NODE).await?;
        let task = kubelet::run(
            client.clone(),
            ONLY_NODE.into(),
            kubelet::Binding::ByThisNode,
        );
        let running = BTreeMap::from([(ONLY_NODE.into(), JoinSet::from_iter([task]))]);
        Ok(Self {
            client,
            running: running.into(),
        })
    }

    pub(crate) async fn zoned(client: Client) -> Result<Self> {
        let nodes = Self {
            client,
            running: Mutex::default(),
        };
        for name in ZONED_NODES {
            nodes.start(name).await?;
        }
        Ok(nodes)
    }

    /// Starts one of the [`ZONED_NODES`], or starts it again.
    pub(crate) async fn start(&self, name: &str) -> Result<()> {
        check_name(name)?;
        register(&self.client, name).await?;
        let mut tasks = JoinSet::new();
        let binding = kubelet::Binding::ByScheduler;
        tasks.spawn(kubelet::run(self.client.clone(), name.into(), binding));
        tasks.spawn(renew_lease(self.client.clone(), name.into()));
        self.running.lock().insert(name.into(), tasks);
        Ok(())
    }

    /// Stops the heartbeats and the pod updates of one of the [`ZONED_NODES`].
    pub(crate) async fn stop(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let tasks = self.running.lock().remove(name);
        tasks.unwrap_or_default().shutdown().await;
        Ok(())
    }
}

fn check_name(name: &str) -> Result<()> {
    if ZONED_NODES.contains(&name) {
        return Ok(());
    }
    let names = ZONED_NODES.join(", ");
    Err(Error::Prerequisite(format!(
        "name one of the nodes {names}"
    )))
}

/// Creates the Node if it is missing, and reports it as ready.
async fn register(client: &Client, name: &str) -> Result<()> {
    let labels = json!({
        "kubernetes.io/os": "linux",
        "kubernetes.io/hostname": name,
        "topology.kubernetes.io/zone": name.replace("node", "zone"),
    });
    let resources =
        json!({"cpu": "64", "memory": "256Gi", "ephemeral-storage": "1Ti", "pods": "1000"});
    let now = Timestamp::now().strftime("%FT%TZ").to_string();
    let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": now, "lastTransitionTime": now});
    let node = json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels},
        "status": {"capacity": resources, "allocatable": resources, "conditions": [ready]},
    });
    let nodes = Api::<Node>::all(client.clone());
    let params = PatchParams::apply("kubelet");
    nodes.patch(name, &params, &Patch::Apply(&node)).await?;
    let status = Patch::Merge(json!({"status": node["status"]}));
    nodes
        .patch_status(name, &PatchParams::default(), &status)
        .await?;
    Ok(())
}

async fn renew_lease(client: Client, node: String) {
    let leases = Api::<Lease>::namespaced(client, "kube-node-lease");
    loop {
        let now = format!("{:.6}", Timestamp::now());
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": node},
            "spec": {"holderIdentity": node, "leaseDurationSeconds": 40, "renewTime": now},
        });
        // A heartbeat that fails is made up for by the next.
        let _ = leases
            .patch(&node, &PatchParams::apply("kubelet"), &Patch::Apply(lease))
            .await;
        tokio::time::sleep(HEARTBEAT_PERIOD).await;
    }
}
