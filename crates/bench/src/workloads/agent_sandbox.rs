//! The sandbox workloads in the API of Kubernetes SIG Apps' agent-sandbox, which has an object for each pod.

use anyhow::Result;
use drover_e2e::{
    Json,
    fixtures::{idle, spec},
    kinds::{CRD, Kind, POD},
};
use kube::{Api, api::DynamicObject};
use serde_json::{Value, json};

use super::{each, is_ready, names, sandboxes::in_burst};
use crate::{Sample, trial::Trial};

const SANDBOX: Kind = Kind {
    api_version: "agents.x-k8s.io/v1beta1",
    name: "Sandbox",
    plural: "sandboxes",
};
const TEMPLATE: Kind = extension("SandboxTemplate", "sandboxtemplates");
const POOL: Kind = extension("SandboxWarmPool", "sandboxwarmpools");
const CLAIM: Kind = extension("SandboxClaim", "sandboxclaims");

const fn extension(name: &'static str, plural: &'static str) -> Kind {
    Kind {
        api_version: "extensions.agents.x-k8s.io/v1beta1",
        name,
        plural,
    }
}

/// Whether the contender's preparation has brought this API.
pub(super) async fn is_installed(trial: &Trial) -> Result<bool> {
    let crds = Api::<DynamicObject>::all_with(trial.lab.cluster.client(), &CRD.resource());
    Ok(crds
        .get_metadata_opt("sandboxes.agents.x-k8s.io")
        .await?
        .is_some())
}

pub(super) async fn from_pool(trial: &Trial, pods: usize) -> Result<Sample> {
    let (pools, claims) = (trial.board(POOL).await?, trial.board(CLAIM).await?);
    trial.user.create(TEMPLATE, "t", blueprint()).await?;
    let pool = spec(json!({"replicas": pods + 1, "sandboxTemplateRef": {"name": "t"}}));
    trial.user.create(POOL, "p", pool).await?;
    pools
        .until("p", |pool| pool.at("/status/readyReplicas") == pods + 1)
        .await?;
    let take = async |name: &str| {
        trial
            .user
            .create(CLAIM, name, spec(json!({"warmPoolRef": {"name": "p"}})))
            .await?;
        claims
            .until(name, |claim| {
                is_ready(claim) && !claim.list("/status/sandbox/podIPs").is_empty()
            })
            .await
    };
    take("warm-up").await?;
    Ok(trial.measure(each(&names("s", pods), take)).await?.0)
}

pub(super) async fn burst(trial: &Trial, size: usize) -> Result<Sample> {
    let (sandboxes, pods) = (trial.board(SANDBOX).await?, trial.board(POD).await?);
    let is_served =
        |sandbox: &Value| is_ready(sandbox) && !sandbox.list("/status/podIPs").is_empty();
    let make = async |name: &str| {
        trial.user.create(SANDBOX, name, blueprint()).await?;
        Ok((
            pods.until(name, is_ready).await?.1,
            sandboxes.until(name, is_served).await?.1,
        ))
    };
    in_burst(trial, size, make).await
}

fn blueprint() -> Value {
    spec(json!({"podTemplate": idle()}))
}
