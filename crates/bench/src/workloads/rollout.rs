//! Updates the image of all pods of a CollaSet at once, in place, and waits until all are available
//! again.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! The floor is a client that sends only the minimum writes, in place of a controller.

use anyhow::{Result, ensure};
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    Json,
    collasets::{READINESS_GATE, idle_containers},
    fixtures::{collaset, spec},
    kinds::{COLLASET, DEPLOYMENT, POD},
};
use serde_json::{Value, json};

use super::{Readiness, for_each_concurrently, names, pod_with_readiness_gate};
use crate::{Sample, trial::Trial, writer::Writer};

const SET_NAME: &str = "s";

pub(super) async fn in_place(trial: &Trial, size: usize) -> Result<Sample> {
    let sets = trial.cache(COLLASET).await?;
    let edit = trial
        .user
        .patch(COLLASET, SET_NAME, with_containers(idle_containers(OLD)));
    let mut set = collaset(size, idle_containers(NEW));
    // KusionStack's own controller always updates all pods at once, and pulls no image first. Its CRD prunes these fields.
    set["spec"]["updateStrategy"] =
        json!({"rollingUpdate": {"maxUnavailable": "100%"}, "prePull": {"enabled": false}});
    trial.create_when_admitted(COLLASET, SET_NAME, set).await?;
    if let Some(floor) = &trial.floor {
        return run_floor(trial, floor, size, edit).await;
    }

    sets.until(SET_NAME, |set| is_set_done(set, 1)).await?;
    let uids = |pods: &[Value]| {
        pods.iter()
            .map(|pod| pod.uid().to_owned())
            .collect::<Vec<_>>()
    };
    let before = uids(&trial.env.api(POD).all().await?);
    let rollout = async {
        edit.await?;
        sets.until(SET_NAME, |set| is_set_done(set, 2)).await
    };
    let (sample, _) = trial.measure(rollout).await?;
    let pods = trial.env.api(POD).all().await?;
    ensure!(
        uids(&pods) == before && pods.iter().all(runs_updated_image),
        "the pods were not updated in place"
    );
    Ok(sample)
}

/// Gives the same pods a new image through a Deployment, which recreates them.
pub(super) async fn deployment(trial: &Trial, size: usize) -> Result<Sample> {
    let deployments = trial.cache(DEPLOYMENT).await?;
    let mut deployment = collaset(size, idle_containers(NEW));
    deployment["spec"]["strategy"] = json!({"rollingUpdate": {"maxUnavailable": "100%"}});
    trial.user.create(DEPLOYMENT, SET_NAME, deployment).await?;
    deployments
        .until(SET_NAME, |it| is_deployment_done(it, 1))
        .await?;
    let rollout = async {
        trial
            .user
            .patch(DEPLOYMENT, SET_NAME, with_containers(idle_containers(OLD)))
            .await?;
        deployments
            .until(SET_NAME, |it| is_deployment_done(it, 2))
            .await
    };
    Ok(trial.measure(rollout).await?.0)
}

pub(super) fn with_containers(containers: Value) -> Value {
    spec(json!({"template": {"spec": {"containers": containers}}}))
}

pub(super) fn is_set_done(set: &Value, generation: i64) -> bool {
    set.at("/status/observedGeneration") == generation
        && set.at("/status/updatedAvailableReplicas") == set.at("/spec/replicas")
        && set.at("/status/operatingReplicas").as_i64().unwrap_or(0) == 0
}

pub(super) fn is_deployment_done(deployment: &Value, generation: i64) -> bool {
    let counts = ["replicas", "updatedReplicas", "availableReplicas"];
    deployment.at("/status/observedGeneration") == generation
        && counts
            .iter()
            .all(|it| deployment["status"][it] == deployment["spec"]["replicas"])
}

/// Sends the minimum of three writes for each pod: to take it out of its Services, to set its
/// image, and to put it back.
async fn run_floor(
    trial: &Trial,
    floor: &Writer,
    size: usize,
    edit: impl Future<Output = Result<()>>,
) -> Result<Sample> {
    let (pods, names) = (trial.cache(POD).await?, names("p", size));
    let set_gate = async |pod: &str, readiness: Readiness| {
        floor
            .patch_status(POD, pod, readiness.status(READINESS_GATE))
            .await?;
        pods.until(pod, |pod| readiness.is_reported_by(pod)).await
    };
    for_each_concurrently(&names, async |pod| {
        trial
            .user
            .create(POD, pod, pod_with_readiness_gate(READINESS_GATE))
            .await
    })
    .await?;
    for_each_concurrently(&names, async |pod| set_gate(pod, Readiness::Ready).await).await?;
    let update = async |pod: &str| {
        set_gate(pod, Readiness::NotReady).await?;
        floor
            .patch(
                POD,
                pod,
                spec(json!({"containers": [{"name": "c", "image": OLD}]})),
            )
            .await?;
        pods.until(pod, runs_updated_image).await?;
        set_gate(pod, Readiness::Ready).await
    };
    let rollout = async {
        edit.await?;
        for_each_concurrently(&names, update).await?;
        floor
            .patch_status(
                COLLASET,
                SET_NAME,
                json!({"updatedAvailableReplicas": size}),
            )
            .await
    };
    Ok(trial.measure(rollout).await?.0)
}

fn runs_updated_image(pod: &Value) -> bool {
    pod.text("/status/containerStatuses/0/image") == OLD
}
