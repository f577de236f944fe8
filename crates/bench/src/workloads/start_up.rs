//! Starts a controller in a cluster with many idle pods, and times it until it has handled one
//! change. Then one pod's readiness is toggled repeatedly, and the latency is the time from each
//! toggle to the update of the owner's status.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use drover_cluster::images::NEW;
use drover_e2e::{
    Json,
    collasets::on,
    fixtures::{collaset, idle, sandbox},
    kinds::{COLLASET, Kind, POD, SANDBOX},
};
use serde_json::{Value, json};

use super::{agent_sandbox, condition, each, gated, is_ready, names, p99_ms, sandboxes::counts};
use crate::{Sample, trial::Trial};

const PODS_PER_OBJECT: usize = 100;
const GATE: &str = "example.com/serving";
const PROBE: &str = "probe";
/// The delay between toggles, so that the controller is idle at each one.
const TOGGLE_INTERVAL: Duration = Duration::from_millis(20);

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
        status: counts,
    };
    measure(trial, &owner_kind, size).await
}

pub(super) async fn collasets(trial: &Trial, size: usize) -> Result<Sample> {
    let object = |name: &str, replicas| {
        let mut set = collaset(replicas, on(NEW));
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
    let mut probe = (owner_kind.object)(PROBE, 1);
    probe["spec"]["template"]["spec"] = gated(GATE)["spec"].take();
    trial
        .create_when_admitted(owner_kind.kind, PROBE, probe)
        .await?;
    let pod = match &trial.floor {
        Some(_) => trial
            .user
            .create(POD, PROBE, gated(GATE))
            .await
            .map(|()| PROBE.to_owned())?,
        None => trial
            .lab
            .of(POD)
            .until_any("the first pod", |_| true)
            .await?
            .name()
            .to_owned(),
    };

    let idle_owners = names("r", size.div_ceil(PODS_PER_OBJECT));
    let replicas = size / idle_owners.len().max(1);
    each(&idle_owners, async |name| {
        trial
            .user
            .create(owner_kind.kind, name, (owner_kind.object)(name, replicas))
            .await
    })
    .await?;
    if trial.floor.is_some() {
        let names = names("p", size);
        each(&names, async |name| {
            trial.user.create(POD, name, idle()).await
        })
        .await?;
        pods.until_each(&names, is_ready).await?;
    } else {
        owners.until_each(&idle_owners, has_ready(replicas)).await?;
    }
    trial.until_quiet().await?;
    trial.stop().await?;

    let set_ready = async |ready: bool| {
        trial.user.status(POD, &pod, condition(GATE, ready)).await?;
        pods.until(&pod, |pod| is_ready(pod) == ready)
            .await
            .map(|(_, at)| at)
    };
    let until_reported = async |ready: bool| {
        if let Some(floor) = &trial.floor {
            floor
                .status(owner_kind.kind, PROBE, (owner_kind.status)(ready.into()))
                .await?;
        }
        owners
            .until(PROBE, has_ready(ready.into()))
            .await
            .map(|(_, at)| at)
    };
    set_ready(true).await?;
    let start = async {
        trial.start()?;
        if let Some(floor) = &trial.floor {
            futures::try_join!(floor.list(POD), floor.list(owner_kind.kind))?;
        }
        until_reported(true).await
    };
    let (sample, _) = trial.measure(start).await?;

    // A workload that is too small to measure is only a smoke test.
    let toggles = if (1..PODS_PER_OBJECT).contains(&size) {
        2
    } else {
        300
    };
    let mut spans: Vec<(Instant, Instant)> = Vec::new();
    for ready in [false, true].into_iter().cycle().take(toggles) {
        spans.push((set_ready(ready).await?, until_reported(ready).await?));
        tokio::time::sleep(TOGGLE_INTERVAL).await;
    }
    Ok(Sample {
        latency_ms: Some(p99_ms(spans).context("no latency was measured")?),
        ..sample
    })
}
