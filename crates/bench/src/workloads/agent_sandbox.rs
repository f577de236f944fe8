//! The sandbox workloads for agent-sandbox, a controller of Kubernetes SIG Apps that Drover is
//! compared with. Its API differs from Drover's, and has one object for each pod.

use anyhow::Result;
use drover_e2e::{
    Json,
    fixtures::{idle_pod, spec},
    kinds::{CRD, Kind, POD},
};
use kube::{Api, api::DynamicObject};
use serde_json::{Value, json};

use super::{for_each_concurrently, is_ready, names, sandboxes::measure_burst};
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

/// Whether the `--before` command has installed agent-sandbox's CRDs.
pub(super) async fn is_installed(trial: &Trial) -> Result<bool> {
    let crds = Api::<DynamicObject>::all_with(trial.env.cluster.client(), &CRD.resource());
    Ok(crds
        .get_metadata_opt("sandboxes.agents.x-k8s.io")
        .await?
        .is_some())
}

pub(super) async fn from_pool(trial: &Trial, pods: usize) -> Result<Sample> {
    let (pools, claims) = (trial.cache(POOL).await?, trial.cache(CLAIM).await?);
    trial
        .user
        .create(TEMPLATE, "t", pod_template_spec())
        .await?;
    let pool = spec(json!({"replicas": pods + 1, "sandboxTemplateRef": {"name": "t"}}));
    trial.user.create(POOL, "p", pool).await?;
    pools
        .until("p", |pool| pool.at("/status/readyReplicas") == pods + 1)
        .await?;
    let claim_pod = async |name: &str| {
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
    claim_pod("warm-up").await?;
    Ok(trial
        .measure(for_each_concurrently(&names("s", pods), claim_pod))
        .await?
        .0)
}

pub(super) async fn burst(trial: &Trial, size: usize) -> Result<Sample> {
    let (sandboxes, pods) = (trial.cache(SANDBOX).await?, trial.cache(POD).await?);
    let is_ready_with_addresses =
        |sandbox: &Value| is_ready(sandbox) && !sandbox.list("/status/podIPs").is_empty();
    let create_sandbox = async |name: &str| {
        trial
            .user
            .create(SANDBOX, name, pod_template_spec())
            .await?;
        Ok((
            pods.until(name, is_ready).await?.1,
            sandboxes.until(name, is_ready_with_addresses).await?.1,
        ))
    };
    measure_burst(trial, size, create_sandbox).await
}

fn pod_template_spec() -> Value {
    spec(json!({"podTemplate": idle_pod()}))
}
