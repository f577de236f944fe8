//! Tests of each controller's objects when their node is drained, and when it dies.
//!
//! All pods start on one of three simulated nodes. The scheduler, the node lifecycle controller and
//! `kubectl drain` are Kubernetes' own.

use std::collections::BTreeSet;

use anyhow::Result;
use drover_cluster::{ZONED_NODES, images};
use drover_e2e::{
    Binary, Json, Process, TestEnv, cases, collasets, fixtures::*, kinds::*, manifests, sandboxes,
};
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    OwnZones: [
        sandboxes_move_off_a_drained_node,
        a_sandbox_is_moved_before_a_drain_evicts_it_and_no_drain_hangs,
        a_batch_reruns_the_jobs_of_a_drained_node_that_allow_it,
        a_collaset_moves_off_a_drained_node,
        a_claim_set_moves_off_a_drained_node,
        sandboxes_wait_for_a_dead_node_and_then_move,
        a_batch_waits_for_a_dead_node_and_then_reruns_the_jobs_that_allow_it,
        a_collaset_waits_for_a_dead_node_only_where_a_pod_has_a_volume,
        a_claim_set_moves_off_a_dead_node,
    ],
    Local: [a_sandbox_that_should_move_has_a_budget_for_its_pods],
}

const FIRST_NODE: &str = ZONED_NODES[0];
const ON_FIRST_NODE: &str = "on node node-a";

/// A controller's objects, with their pods on the [`FIRST_NODE`], while the other nodes are cordoned.
struct Scenario {
    env: TestEnv,
    /// The objects under test, by kind and name.
    objects: Vec<(Kind, &'static str)>,
    _controller: Process,
}

impl Scenario {
    async fn start(env: TestEnv, binary: Binary) -> Result<Self> {
        let flags: &[&str] = if binary == Binary::CollaSet {
            &["--watch-nodes"]
        } else {
            &[]
        };
        let controller = env.start_with(binary, flags).await?;
        env.kubectl(&[&["cordon"], &ZONED_NODES[1..]].concat())
            .await?;
        let objects = match binary {
            Binary::Sandbox => vec![
                (POOL, sandboxes::POOL_NAME, sandboxes::pool(1, 4, "Delete")),
                (SANDBOX, "own", sandbox(2)),
                (SANDBOX, "pooled", sandboxes::pooled_sandbox(1)),
            ],
            Binary::Batch => {
                let mut jobs = json!([job("safe", IDLE_SCRIPT), job("once", IDLE_SCRIPT)]);
                jobs[0]["safeToRestart"] = json!(true);
                vec![(BATCH, "b", batch(jobs))]
            }
            Binary::CollaSet => {
                let volume = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/v"}});
                env.cluster_api(PERSISTENT_VOLUME)
                    .create("v", spec(volume))
                    .await?;
                let mut with_volume = collaset(1, collasets::idle_containers(images::NEW));
                with_volume["spec"]["volumeClaimTemplates"] = collasets::pvc_templates("1Gi");
                vec![
                    (COLLASET, "web", manifests::example(binary)?.remove(0)),
                    (COLLASET, "s", with_volume),
                ]
            }
            Binary::ClaimSet => {
                let mut example = manifests::example(binary)?;
                env.apply(vec![example.remove(0)]).await?;
                vec![(CLAIM_SET, "tenant", example.remove(0))]
            }
        };
        for (kind, name, object) in &objects {
            env.api(*kind).create(name, object.clone()).await?;
        }
        let scenario = Self {
            env,
            objects: objects
                .iter()
                .map(|(kind, name, _)| (*kind, *name))
                .collect(),
            _controller: controller,
        };
        if binary == Binary::Batch {
            scenario.until_phases(["Running", "Running"]).await?;
        } else {
            scenario.until_ready().await?;
        }
        Ok(scenario)
    }

    async fn drain(&self) -> Result<()> {
        let drain = ["drain", FIRST_NODE, "--timeout=2m"];
        self.env.kubectl(&drain).await.map(drop)
    }

    async fn uncordon_other_nodes(&self) -> Result<()> {
        let uncordon = [&["uncordon"], &ZONED_NODES[1..]].concat();
        self.env.kubectl(&uncordon).await.map(drop)
    }

    /// Stops the node, and waits until Kubernetes has evicted its pods. They then stay `Terminating`,
    /// because no kubelet confirms that their containers have stopped.
    async fn lose_node(&self) -> Result<()> {
        self.uncordon_other_nodes().await?;
        self.env.cluster.stop_node(FIRST_NODE).await?;
        let are_evicted = |pods: &[Value]| {
            pods.iter()
                .filter(|pod| is_on_first_node(pod))
                .all(Json::is_terminating)
        };
        self.env
            .api(POD)
            .until_all("the node's pods are evicted", are_evicted)
            .await
            .map(drop)
    }

    /// Tells Kubernetes that the node is off, as an administrator would. Kubernetes then removes its pods.
    async fn mark_node_out_of_service(&self) -> Result<()> {
        let taint = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute";
        self.env
            .kubectl(&["taint", "node", FIRST_NODE, taint])
            .await
            .map(drop)
    }

    async fn until_ready(&self) -> Result<()> {
        for (kind, name) in &self.objects {
            self.env
                .api(*kind)
                .until_is(name, ready_condition(*kind))
                .await?;
        }
        Ok(())
    }

    /// Waits until an object is `Reconciling`, with `cause` in its message.
    async fn until_waiting(&self, kind: Kind, name: &str, cause: &str) -> Result<()> {
        let is_waiting = |object: &Value| {
            let message = object.condition("Reconciling").text("/message");
            object.is("Reconciling") && message.contains(cause)
        };
        self.env
            .api(kind)
            .until(name, &format!("waits for {cause:?}"), is_waiting)
            .await
            .map(drop)
    }

    /// Waits until `count` pods are ready on other nodes, and returns them.
    async fn until_pods_moved(&self, count: usize) -> Result<Vec<Value>> {
        let has_moved =
            |pod: &Value| !is_on_first_node(pod) && pod.condition("Ready")["status"] == "True";
        let are_enough = |pods: &[Value]| pods.iter().filter(|pod| has_moved(pod)).count() == count;
        let mut pods = self
            .env
            .api(POD)
            .until_all("the pods have moved", are_enough)
            .await?;
        pods.retain(has_moved);
        Ok(pods)
    }

    /// Waits for the same, and until the objects are ready.
    async fn until_moved(&self, count: usize) -> Result<Vec<Value>> {
        let pods = self.until_pods_moved(count).await?;
        self.until_ready().await.map(|()| pods)
    }

    /// Checks that the sandboxes have three pods and the Pool has one, that the sandboxes report their loss,
    /// and that they publish only the new addresses.
    async fn until_sandboxes_have_moved(&self) -> Result<()> {
        let pods = self.until_moved(4).await?;
        for (name, replicas) in [("own", 2), ("pooled", 1)] {
            let sandbox = self.env.api(SANDBOX).until_is(name, "PodReplaced").await?;
            let is_new = |ip: &&String| pods.iter().any(|pod| pod.text("/status/podIP") == *ip);
            let endpoints = sandboxes::endpoints(&sandbox);
            assert_eq!(
                (endpoints.len(), endpoints.iter().filter(is_new).count()),
                (replicas, replicas)
            );
        }
        Ok(())
    }

    async fn until_phases(&self, expected: [&str; 2]) -> Result<Value> {
        let has_phases = |batch: &Value| phases(batch) == expected;
        self.env
            .api(BATCH)
            .until("b", &format!("has {expected:?}"), has_phases)
            .await
    }

    /// Waits until the job `safe` gives `reason` for not running.
    async fn until_job_waits_for(&self, reason: &str) -> Result<Value> {
        let has_reason = |batch: &Value| batch.text("/status/jobStatuses/0/reason") == reason;
        self.env
            .api(BATCH)
            .until("b", &format!("has a job with {reason}"), has_reason)
            .await
    }
}

fn ready_condition(kind: Kind) -> &'static str {
    if kind == SANDBOX { "AllReady" } else { "Ready" }
}

fn is_on_first_node(pod: &Value) -> bool {
    pod.text("/spec/nodeName") == FIRST_NODE
}

async fn sandboxes_move_off_a_drained_node(env: TestEnv) -> Result<()> {
    let scenario = Scenario::start(env, Binary::Sandbox).await?;
    scenario.drain().await?;
    for (kind, name, cause) in [
        (POOL, sandboxes::POOL_NAME, "Unschedulable"),
        (SANDBOX, "own", "Unschedulable"),
        (SANDBOX, "pooled", "ready pods from pool"),
    ] {
        scenario.until_waiting(kind, name, cause).await?;
    }
    scenario.uncordon_other_nodes().await?;
    scenario.until_sandboxes_have_moved().await
}

fn moving_sandbox(fields: Value) -> Value {
    sandboxes::with_spec(
        spec(fields),
        json!({"onNodeDrain": "Move", "template": idle_pod()}),
    )
}

async fn a_sandbox_is_moved_before_a_drain_evicts_it_and_no_drain_hangs(
    env: TestEnv,
) -> Result<()> {
    // No commit ends on a simulated node, so the sandbox `stuck` cannot be moved.
    let flags = [
        "--watch-nodes",
        "--snapshot-registry=saved.test",
        "--image-committer-image=committer:waiting",
        "--commit-job-in-sandbox-namespace",
    ];
    let _controller = env.start_with(Binary::Sandbox, &flags).await?;
    env.kubectl(&[&["cordon"], &ZONED_NODES[1..]].concat())
        .await?;
    let volume = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/v"}});
    env.cluster_api(PERSISTENT_VOLUME)
        .create("v", spec(volume))
        .await?;
    let with_workspace =
        json!({"pauseMode": "Volumes", "volumeClaimTemplates": collasets::pvc_templates("1Gi")});
    for (name, fields) in [
        ("s", with_workspace),
        ("stuck", json!({"nodeDrainTimeoutSeconds": 3})),
    ] {
        env.api(SANDBOX)
            .create(name, moving_sandbox(fields))
            .await?;
        env.api(SANDBOX).until_is(name, "AllReady").await?;
    }
    let first = env.api(POD).get("s-0").await?;
    let are_protected = |all: &[Value]| {
        all.iter()
            .filter(|it| *it.at("/status/currentHealthy") == 1)
            .count()
            == 2
    };
    env.api(DISRUPTION_BUDGET)
        .until_all("each has its pod", are_protected)
        .await?;
    let mut pods = env.api(POD).history().await?;

    env.kubectl(&[&["uncordon"], &ZONED_NODES[1..]].concat())
        .await?;
    env.kubectl(&[
        "drain",
        FIRST_NODE,
        "--timeout=100s",
        "--delete-emptydir-data",
    ])
    .await?;
    let has_moved = |pod: &Value| pod.name() == "s-0" && pod.is("Ready") && !is_on_first_node(pod);
    let states = pods
        .until("s-0 has moved", |all| all.iter().any(has_moved))
        .await?;
    let evicted = states
        .iter()
        .flatten()
        .filter(|pod| pod.is("DisruptionTarget"));
    assert_eq!(
        BTreeSet::from_iter(evicted.map(Json::name)),
        ["stuck-0"].into()
    );
    let claim = |pod: &Value| {
        pod.at("/spec/volumes/0/persistentVolumeClaim/claimName")
            .clone()
    };
    assert!(claim(&first).is_string() && claim(&env.api(POD).get("s-0").await?) == claim(&first));
    let is_over = |it: &Value| it.is("AllReady") && it.at("/status/nodeDrain").is_null();
    let moved = env.api(SANDBOX).until("s", "has moved", is_over).await?;
    assert!(
        !moved.is("PodReplaced") && *moved.at("/metadata/generation") == 1,
        "{moved}"
    );
    Ok(())
}

async fn a_sandbox_that_should_move_has_a_budget_for_its_pods(env: TestEnv) -> Result<()> {
    let mut controller = env.start(Binary::Sandbox).await?;
    env.api(SANDBOX)
        .create("s", moving_sandbox(json!({"pauseMode": "Volumes"})))
        .await?;
    let stalled = env.api(SANDBOX).until_is("s", "Stalled").await?;
    assert_eq!(stalled.condition("Stalled")["reason"], "NodesNotWatched");
    controller.stop().await?;

    let _controller = env.start_with(Binary::Sandbox, &["--watch-nodes"]).await?;
    let budgets = env.api(DISRUPTION_BUDGET);
    for pods in [1, 2] {
        env.api(SANDBOX)
            .patch("s", spec(json!({"replicas": pods})))
            .await?;
        let counts = |it: &Value| {
            *it.at("/status/currentHealthy") == pods && *it.at("/spec/minAvailable") == pods
        };
        assert_eq!(
            *budgets
                .until_any("it has the pods", counts)
                .await?
                .at("/status/disruptionsAllowed"),
            0
        );
    }
    env.api(SANDBOX)
        .patch("s", spec(json!({"onNodeDrain": "Evict"})))
        .await?;
    budgets
        .until_all("there are none", <[_]>::is_empty)
        .await
        .map(drop)
}

async fn a_batch_reruns_the_jobs_of_a_drained_node_that_allow_it(env: TestEnv) -> Result<()> {
    let scenario = Scenario::start(env, Binary::Batch).await?;
    scenario.drain().await?;
    scenario.until_job_waits_for("Unschedulable").await?;
    scenario.uncordon_other_nodes().await?;
    let batch = scenario.until_phases(["Running", "Failed"]).await?;
    assert_eq!(
        batch.text("/status/jobStatuses/1/reason"),
        "EvictionByEvictionAPI"
    );
    Ok(())
}

async fn a_collaset_moves_off_a_drained_node(env: TestEnv) -> Result<()> {
    let scenario = Scenario::start(env, Binary::CollaSet).await?;
    let (env, mut set) = (
        &scenario.env,
        collaset(1, collasets::idle_containers(images::NEW)),
    );
    set["spec"]["onNodeDrain"] = json!("Replace");
    set["spec"]["selector"]["matchLabels"]["app"] = json!("kept");
    set["spec"]["template"]["metadata"]["labels"]["app"] = json!("kept");
    env.api(COLLASET).create("kept", set).await?;
    let is_protected = |budget: &Value| budget.at("/status/currentHealthy") == 1;
    env.api(DISRUPTION_BUDGET)
        .until_any("protects the pod", is_protected)
        .await?;
    let mut history = env.api(POD).history().await?;

    let make_room = async {
        scenario
            .until_waiting(COLLASET, "web", "Unschedulable")
            .await?;
        scenario
            .until_waiting(COLLASET, "kept", "Unschedulable")
            .await?;
        scenario.uncordon_other_nodes().await
    };
    tokio::try_join!(scenario.drain(), make_room)?;
    scenario.until_moved(4).await?;
    let has_moved = |all: &[Value]| !all.iter().any(is_on_first_node);
    let serves =
        |pod: &Value| pod.label("app") == "kept" && pod.condition("Ready")["status"] == "True";
    let states = history.until("the node is empty", has_moved).await?;
    assert!(states.iter().all(|all| all.iter().any(serves)));
    Ok(())
}

async fn a_claim_set_moves_off_a_drained_node(env: TestEnv) -> Result<()> {
    let scenario = Scenario::start(env, Binary::ClaimSet).await?;
    scenario.drain().await?;
    scenario
        .until_waiting(CLAIM_SET, "tenant", "were unschedulable")
        .await?;
    scenario.uncordon_other_nodes().await?;
    // Three pods are bound, and two are idle.
    scenario.until_moved(5).await.map(drop)
}

async fn sandboxes_wait_for_a_dead_node_and_then_move(env: TestEnv) -> Result<()> {
    let scenario = Scenario::start(env, Binary::Sandbox).await?;
    scenario.lose_node().await?;
    // A pod from the template has a fixed name, so its replacement waits. A pool pod is replaced at once.
    scenario
        .until_waiting(SANDBOX, "own", ON_FIRST_NODE)
        .await?;
    let is_served_again = |it: &Value| it.is("PodReplaced") && it.is("AllReady");
    scenario
        .env
        .api(SANDBOX)
        .until("pooled", "has a new pod", is_served_again)
        .await?;
    scenario.mark_node_out_of_service().await?;
    scenario.until_sandboxes_have_moved().await
}

async fn a_batch_waits_for_a_dead_node_and_then_reruns_the_jobs_that_allow_it(
    env: TestEnv,
) -> Result<()> {
    let scenario = Scenario::start(env, Binary::Batch).await?;
    scenario.lose_node().await?;
    // The job may still be running on the node, so it must not start elsewhere.
    scenario
        .until_job_waits_for("DeletionByTaintManager")
        .await?;
    assert!(
        scenario
            .env
            .api(POD)
            .all()
            .await?
            .iter()
            .all(is_on_first_node)
    );
    scenario.mark_node_out_of_service().await?;
    let batch = scenario.until_phases(["Running", "Failed"]).await?;
    assert!(
        batch
            .text("/status/jobStatuses/1/reason")
            .starts_with("DeletionBy"),
        "{batch}"
    );
    Ok(())
}

async fn a_collaset_waits_for_a_dead_node_only_where_a_pod_has_a_volume(
    env: TestEnv,
) -> Result<()> {
    let scenario = Scenario::start(env, Binary::CollaSet).await?;
    scenario.lose_node().await?;
    scenario.until_pods_moved(2).await?;
    scenario.env.api(COLLASET).until_is("web", "Ready").await?;
    // Two pods must not share a volume, so that pod's replacement waits.
    scenario.until_waiting(COLLASET, "s", ON_FIRST_NODE).await?;
    // A node that comes back ends its pods.
    scenario.env.kubectl(&["cordon", FIRST_NODE]).await?;
    scenario.env.cluster.start_node(FIRST_NODE).await?;
    scenario.until_moved(3).await.map(drop)
}

async fn a_claim_set_moves_off_a_dead_node(env: TestEnv) -> Result<()> {
    let scenario = Scenario::start(env, Binary::ClaimSet).await?;
    scenario.lose_node().await?;
    let pods = scenario.until_moved(5).await?;
    let are_on_new_pods = |claims: &[Value]| {
        let is_on_new_pod = |claim: &&Value| names(&pods).contains(&claim.text("/spec/podName"));
        claims.len() == 3 && claims.iter().filter(is_on_new_pod).count() == 3
    };
    scenario
        .env
        .api(CLAIM)
        .until_all("are bound to new pods", are_on_new_pods)
        .await
        .map(drop)
}
