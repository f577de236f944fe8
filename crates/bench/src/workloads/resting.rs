//! A controller starts beside resting pods and serves one change. Then one pod turns ready and unready
//! in turn, and the latency is from each turn to its owner's status.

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
/// Between turns, so that each meets a controller at rest.
const PAUSE: Duration = Duration::from_millis(20);

struct Api {
    kind: Kind,
    object: fn(&str, usize) -> Value,
    /// Where the status counts ready pods.
    ready: &'static str,
    status: fn(usize) -> Value,
}

pub(super) async fn sandboxes(trial: &Trial, size: usize) -> Result<Sample> {
    ensure!(
        !agent_sandbox::is_installed(trial).await?,
        "agent-sandbox has no object for many pods"
    );
    let api = Api {
        kind: SANDBOX,
        object: |_, replicas| sandbox(replicas),
        ready: "ready",
        status: counts,
    };
    start_up(trial, &api, size).await
}

pub(super) async fn collasets(trial: &Trial, size: usize) -> Result<Sample> {
    let object = |name: &str, replicas| {
        let mut set = collaset(replicas, on(NEW));
        set["spec"]["selector"]["matchLabels"]["app"] = name.into();
        set["spec"]["template"]["metadata"]["labels"]["app"] = name.into();
        set
    };
    let status = |ready| json!({"readyReplicas": ready});
    start_up(
        trial,
        &Api {
            kind: COLLASET,
            object,
            ready: "readyReplicas",
            status,
        },
        size,
    )
    .await
}

async fn start_up(trial: &Trial, api: &Api, size: usize) -> Result<Sample> {
    let (owners, pods) = (trial.board(api.kind).await?, trial.board(POD).await?);
    let has_ready = |count: usize| {
        move |owner: &Value| owner["status"][api.ready].as_u64().unwrap_or(0) == count as u64
    };
    let mut probe = (api.object)(PROBE, 1);
    probe["spec"]["template"]["spec"] = gated(GATE)["spec"].take();
    trial.create_when_admitted(api.kind, PROBE, probe).await?;
    let pod = match &trial.bare {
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

    let resting = names("r", size.div_ceil(PODS_PER_OBJECT));
    let replicas = size / resting.len().max(1);
    each(&resting, async |name| {
        trial
            .user
            .create(api.kind, name, (api.object)(name, replicas))
            .await
    })
    .await?;
    if trial.bare.is_some() {
        let names = names("p", size);
        each(&names, async |name| {
            trial.user.create(POD, name, idle()).await
        })
        .await?;
        pods.until_each(&names, is_ready).await?;
    } else {
        owners.until_each(&resting, has_ready(replicas)).await?;
    }
    trial.until_quiet().await?;
    trial.stop().await?;

    let turn = async |ready: bool| {
        trial.user.status(POD, &pod, condition(GATE, ready)).await?;
        pods.until(&pod, |pod| is_ready(pod) == ready)
            .await
            .map(|(_, at)| at)
    };
    let until_reported = async |ready: bool| {
        if let Some(bare) = &trial.bare {
            bare.status(api.kind, PROBE, (api.status)(ready.into()))
                .await?;
        }
        owners
            .until(PROBE, has_ready(ready.into()))
            .await
            .map(|(_, at)| at)
    };
    turn(true).await?;
    let start = async {
        trial.start()?;
        if let Some(bare) = &trial.bare {
            futures::try_join!(bare.list(POD), bare.list(api.kind))?;
        }
        until_reported(true).await
    };
    let (sample, _) = trial.measure(start).await?;

    // A workload too small to be measured is only being tried out.
    let turns = if (1..PODS_PER_OBJECT).contains(&size) {
        2
    } else {
        300
    };
    let mut spans: Vec<(Instant, Instant)> = Vec::new();
    for ready in [false, true].into_iter().cycle().take(turns) {
        spans.push((turn(ready).await?, until_reported(ready).await?));
        tokio::time::sleep(PAUSE).await;
    }
    Ok(Sample {
        latency_ms: Some(p99_ms(spans).context("no turn was taken")?),
        ..sample
    })
}
