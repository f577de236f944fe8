//! Starts a controller in a cluster with many idle pods, and measures the time until the controller
//! has handled one change. Then one pod's readiness is toggled repeatedly, and the latency is the
//! time from each toggle to the update of the owner's status.
//!
//! The owners are BatchSandboxes or CollaSets. The floor is a client that sends only the minimum
//! writes, in place of a controller.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use drover_cluster::images::NEW;
use drover_e2e::{
    Json,
    collasets::idle_containers,
    fixtures::{collaset, idle_pod, sandbox},
    kinds::{COLLASET, Kind, POD, SANDBOX},
};
use serde_json::{Value, json};

use super::{
    Readiness, agent_sandbox, for_each_concurrently, is_ready, names, p99_ms,
    pod_with_readiness_gate, sandboxes::sandbox_status,
};
use crate::{Sample, trial::Trial};

const PODS_PER_OBJECT: usize = 100;
const READINESS_GATE: &str = "example.com/serving";
/// The name of the owner whose only pod is toggled.
const TOGGLED_OWNER: &str = "probe";
/// The delay between toggles, so that the controller is idle at each one.
const TOGGLE_INTERVAL: Duration = Duration::from_millis(20);

/// How to create the owners of the pods, and how to read and write their status.
struct OwnerKind {
    kind: Kind,
    object: fn(&str, usize) -> Value,
    /// The status field that counts ready pods.
    ready: &'static str,
    status: fn(usize) -> Value,
}

pub(super) async fn sandboxes(trial: &Trial, size: usize) -> Result<Sample> {
    ensure!(
        !agent_sandbox::is_installed(trial).await?,
        "agent-sandbox has no object for many pods"
    );
    let owner_kind = OwnerKind {
        kind: SANDBOX,
        object: |_, replicas| sandbox(replicas),
        ready: "ready",
        status: sandbox_status,
    };
    measure(trial, &owner_kind, size).await
}

pub(super) async fn collasets(trial: &Trial, size: usize) -> Result<Sample> {
    let object = |name: &str, replicas| {
        let mut set = collaset(replicas, idle_containers(NEW));
        set["spec"]["selector"]["matchLabels"]["app"] = name.into();
        set["spec"]["template"]["metadata"]["labels"]["app"] = name.into();
        set
    };
    let status = |ready| json!({"readyReplicas": ready});
    measure(
        trial,
        &OwnerKind {
            kind: COLLASET,
            object,
            ready: "readyReplicas",
            status,
        },
        size,
    )
    .await
}

async fn measure(trial: &Trial, owner_kind: &OwnerKind, size: usize) -> Result<Sample> {
    let (owners, pods) = (trial.cache(owner_kind.kind).await?, trial.cache(POD).await?);
    let has_ready = |count: usize| {
        move |owner: &Value| owner["status"][owner_kind.ready].as_u64().unwrap_or(0) == count as u64
    };
    let pod = create_toggled_owner(trial, owner_kind).await?;

    let idle_owners = names("r", size.div_ceil(PODS_PER_OBJECT));
    let replicas = size / idle_owners.len().max(1);
    for_each_concurrently(&idle_owners, async |name| {
        trial
            .user
            .create(owner_kind.kind, name, (owner_kind.object)(name, replicas))
            .await
    })
    .await?;
    if trial.floor.is_some() {
        let names = names("p", size);
        for_each_concurrently(&names, async |name| {
            trial.user.create(POD, name, idle_pod()).await
        })
        .await?;
        pods.until_each(&names, is_ready).await?;
    } else {
        owners.until_each(&idle_owners, has_ready(replicas)).await?;
    }
    trial.until_quiet().await?;
    trial.stop_controller().await?;

    let set_readiness = async |readiness: Readiness| {
        trial
            .user
            .patch_status(POD, &pod, readiness.status(READINESS_GATE))
            .await?;
        pods.until(&pod, |pod| readiness.is_reported_by(pod))
            .await
            .map(|(_, at)| at)
    };
    let until_reported = async |readiness: Readiness| {
        let ready_pods = usize::from(readiness == Readiness::Ready);
        if let Some(floor) = &trial.floor {
            floor
                .patch_status(
                    owner_kind.kind,
                    TOGGLED_OWNER,
                    (owner_kind.status)(ready_pods),
                )
                .await?;
        }
        owners
            .until(TOGGLED_OWNER, has_ready(ready_pods))
            .await
            .map(|(_, at)| at)
    };
    set_readiness(Readiness::Ready).await?;
    let start = async {
        trial.start_controller()?;
        if let Some(floor) = &trial.floor {
            futures::try_join!(floor.list(POD), floor.list(owner_kind.kind))?;
        }
        until_reported(Readiness::Ready).await
    };
    let (sample, _) = trial.measure(start).await?;

    // A run with only a few pods is a smoke test, so two toggles are enough.
    let toggles = if (1..PODS_PER_OBJECT).contains(&size) {
        2
    } else {
        100
    };
    let mut spans: Vec<(Instant, Instant)> = Vec::new();
    for readiness in [Readiness::NotReady, Readiness::Ready]
        .into_iter()
        .cycle()
        .take(toggles)
    {
        spans.push((
            set_readiness(readiness).await?,
            until_reported(readiness).await?,
        ));
        tokio::time::sleep(TOGGLE_INTERVAL).await;
    }
    Ok(Sample {
        latency_ms: Some(p99_ms(spans).context("no latency was measured")?),
        ..sample
    })
}

/// Creates the owner [`TOGGLED_OWNER`], and returns the name of its pod.
async fn create_toggled_owner(trial: &Trial, owner_kind: &OwnerKind) -> Result<String> {
    let mut owner = (owner_kind.object)(TOGGLED_OWNER, 1);
    owner["spec"]["template"]["spec"] = pod_with_readiness_gate(READINESS_GATE)["spec"].take();
    trial
        .create_when_admitted(owner_kind.kind, TOGGLED_OWNER, owner)
        .await?;
    let pod = match &trial.floor {
        Some(_) => trial
            .user
            .create(POD, TOGGLED_OWNER, pod_with_readiness_gate(READINESS_GATE))
            .await
            .map(|()| TOGGLED_OWNER.to_owned())?,
        None => trial
            .env
            .api(POD)
            .until_any("the first pod exists", |_| true)
            .await?
            .name()
            .to_owned(),
    };
    Ok(pod)
}
