//! Upgrade scenarios with claims on the pods of a Deployment `pool`. The claim set is called `s`.
//!
//! A claim is a CNClaim, MatrixOne's resource that is bound to one pod from a pool of labelled idle
//! pods. A claim set (CNClaimSet) keeps a number of claims. A pod that a claim has released drains,
//! which means that the controller waits for its work to end.

use anyhow::{Result, ensure};
use drover_cluster::images::{NEW, OLD};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::{Json, TestEnv, collasets::idle_containers, fixtures::*, kinds::*, upgrade::Driver};

const PHASE_LABEL: &str = "pool.matrixorigin.io/phase";
/// This annotation says how much work a pod has. A released pod drains until the value is 0.
const SCORE_ANNOTATION: &str = "matrixorigin.io/score";
/// The readiness gate by which a scenario lets a rollout advance, one pod at a time.
const READINESS_GATE: &str = "drover.dev/test-gate";

/// Leaves a set of two claims, a claim `single` with a label for its pod, and one spare pod.
pub(super) async fn leave_at_rest(driver: &mut Driver) -> Result<()> {
    let env = &driver.env;
    create_pool_and_set(env, 2, "0").await?;
    let mut single = claim();
    single["spec"]["additionalPodLabels"] = json!({"tenant": "single"});
    env.api(CLAIM).create("single", single).await?;
    env.api(CLAIM).until_is("single", "Ready").await?;
    until_pods_are(env, &["Bound", "Bound", "Bound", "Idle"]).await
}

pub(super) async fn keeps_the_bindings(driver: &mut Driver) -> Result<()> {
    let env = driver.env.clone();
    env.api(CLAIM_SET)
        .patch("s", spec(json!({"replicas": 3})))
        .await?;
    env.api(CLAIM_SET).until_is("s", "Ready").await?;
    until_pods_are(&env, &["Bound", "Bound", "Bound", "Bound", "Idle"]).await?;
    driver.check_undisturbed().await?;
    for old in driver.baseline.all(CLAIM) {
        let new = env.api(CLAIM).get(old.name()).await?;
        let is_kept = new.text("/status/phase") == "Bound" && pod_of(&new) == pod_of(&old);
        ensure!(
            is_kept,
            "{} held {}, and is now {}",
            old.name(),
            pod_of(&old),
            new["status"]
        );
    }

    let pod = env
        .api(POD)
        .get(pod_of(&driver.baseline.get(CLAIM, "single")?))
        .await?;
    ensure!(
        pod.label("tenant") == "single",
        "{} has lost its claim's label",
        pod.name()
    );
    driver.allow_changes(CLAIM, "single");
    driver.allow_changes(POD, pod.name());
    env.api(CLAIM).delete("single").await?;
    env.api(CLAIM).until_gone("single").await?;
    env.api(POD).until_gone(pod.name()).await
}

/// Leaves a set of three claims that moves to a new image. One claim has been replaced, and its pod
/// still drains. Two claims are outdated, and a further claim is pending because the pool's next
/// pod is not ready.
pub(super) async fn leave_mid_rollout(driver: &mut Driver) -> Result<()> {
    let env = &driver.env;
    create_pool_and_set(env, 3, "1").await?;
    until_pods_are(env, &["Bound", "Bound", "Bound", "Idle"]).await?;
    let changed = json!({"containers": idle_containers(NEW), "readinessGates": [{"conditionType": READINESS_GATE}]});
    env.api(DEPLOYMENT)
        .patch("pool", spec(json!({"template": {"spec": changed}})))
        .await?;
    make_next_pod_ready(env).await?;
    next_pod(env).await?;
    env.api(POD)
        .until_any("one drains", |pod| pod.label(PHASE_LABEL) == "Draining")
        .await?;
    let is_midway = |all: &[Value]| {
        sorted(all, |claim| claim.text("/status/phase"))
            == ["Bound", "Outdated", "Outdated", "Pending"]
    };
    env.api(CLAIM)
        .until_all("one claim is replaced", is_midway)
        .await
        .map(drop)
}

pub(super) async fn finishes_the_rollout(driver: &mut Driver) -> Result<()> {
    let env = driver.env.clone();
    driver.check_undisturbed().await?;
    for claim in driver
        .baseline
        .all(CLAIM)
        .iter()
        .filter(|claim| claim.text("/status/phase") == "Outdated")
    {
        driver.allow_changes(CLAIM, claim.name());
    }
    let mut history = env.api(CLAIM_SET).history().await?;
    // The pool needs one pod for each outdated claim, and one spare pod.
    for _ in 0..3 {
        make_next_pod_ready(&env).await?;
    }
    for set in history
        .until("s is Ready", |all| all.iter().any(|set| set.is("Ready")))
        .await?
        .concat()
    {
        ensure!(
            set.at("/status/readyReplicas").as_u64() >= Some(3),
            "the set had fewer than 3 ready claims: {}",
            set["status"]
        );
    }

    // The old pods have work, so they must all still run.
    until_pods_are(
        &env,
        &[
            "Bound", "Bound", "Bound", "Draining", "Draining", "Draining", "Idle",
        ],
    )
    .await?;
    driver.check_undisturbed().await?;
    for pod in driver
        .baseline
        .all(POD)
        .iter()
        .filter(|pod| pod.text("/spec/containers/0/image") == OLD)
    {
        driver.allow_changes(POD, pod.name());
        env.api(POD)
            .patch(
                pod.name(),
                json!({"metadata": {"annotations": {SCORE_ANNOTATION: "0"}}}),
            )
            .await?;
        env.api(POD).until_gone(pod.name()).await?;
    }
    until_pods_are(&env, &["Bound", "Bound", "Bound", "Idle"]).await
}

/// Waits for a pod that runs, and whose readiness gate is not true yet.
async fn next_pod(env: &TestEnv) -> Result<Value> {
    let is_gated = |pod: &Value| {
        pod.text("/status/phase") == "Running"
            && !pod.list("/spec/readinessGates").is_empty()
            && !pod.is(READINESS_GATE)
    };
    env.api(POD)
        .until_any("one waits for its readiness gate", is_gated)
        .await
}

async fn make_next_pod_ready(env: &TestEnv) -> Result<()> {
    let pod = next_pod(env).await?;
    let open = Patch::Strategic(
        json!({"status": {"conditions": [{"type": READINESS_GATE, "status": "True"}]}}),
    );
    let pods = Api::<Pod>::namespaced(env.cluster.client(), &env.namespace);
    pods.patch_status(pod.name(), &PatchParams::default(), &open)
        .await?;
    env.api(POD).until_is(pod.name(), "Ready").await.map(drop)
}

async fn create_pool_and_set(env: &TestEnv, replicas: usize, score: &str) -> Result<()> {
    let mut template = idle_pool_pod();
    template["metadata"]["annotations"] = json!({SCORE_ANNOTATION: score});
    template["spec"]["containers"] = idle_containers(OLD);
    let pool = json!({
        "replicas": 1,
        "selector": {"matchLabels": template["metadata"]["labels"]},
        "strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        "template": template,
    });
    env.api(DEPLOYMENT).create("pool", spec(pool)).await?;
    env.api(CLAIM_SET).create("s", claim_set(replicas)).await?;
    env.api(CLAIM_SET).until_is("s", "Ready").await.map(drop)
}

/// Waits until all pods are ready, and have these phases in alphabetical order.
async fn until_pods_are(env: &TestEnv, phases: &[&str]) -> Result<()> {
    let have_phases = |all: &[Value]| {
        all.iter().all(|pod| pod.is("Ready")) && sorted(all, |pod| pod.label(PHASE_LABEL)) == phases
    };
    env.api(POD)
        .until_all(&format!("they are {phases:?}"), have_phases)
        .await
        .map(drop)
}

fn sorted(objects: &[Value], field: fn(&Value) -> &str) -> Vec<&str> {
    let mut values: Vec<_> = objects.iter().map(field).collect();
    values.sort_unstable();
    values
}

fn pod_of(claim: &Value) -> &str {
    claim.text("/status/store/string")
}
