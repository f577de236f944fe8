//! Rolls out a new image with default settings on a real node, while a client calls the pods' Service.

use std::time::Instant;

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    collasets::{create_service, server_containers, with_traffic},
    fixtures,
    kinds::{COLLASET, DEPLOYMENT, Kind, POD},
};
use serde_json::Value;

use super::rollout::{is_deployment_done, is_set_done, with_containers};
use crate::{Sample, trial::Trial};

const NAME: &str = "s";

pub(super) async fn collaset(trial: &Trial, size: usize) -> Result<Sample> {
    roll_out(trial, size, COLLASET, is_set_done).await
}

pub(super) async fn deployment(trial: &Trial, size: usize) -> Result<Sample> {
    roll_out(trial, size, DEPLOYMENT, is_deployment_done).await
}

async fn roll_out(
    trial: &Trial,
    size: usize,
    kind: Kind,
    is_done: fn(&Value, i64) -> bool,
) -> Result<Sample> {
    let (env, workloads) = (&trial.env, trial.cache(kind).await?);
    create_service(env).await?;
    trial
        .create_when_admitted(kind, NAME, fixtures::collaset(size, server_containers(OLD)))
        .await?;
    workloads.until(NAME, |it| is_done(it, 1)).await?;
    let rollout = async {
        let start = Instant::now();
        trial
            .user
            .patch(kind, NAME, with_containers(server_containers(NEW)))
            .await?;
        workloads.until(NAME, |it| is_done(it, 2)).await?;
        Ok(start.elapsed())
    };
    let pods = env.api(POD).all().await?;
    // The time leaves out the client's first calls, which check that every pod answers.
    let (sample, (time, calls)) = trial
        .measure(with_traffic(env, NAME, &pods, rollout))
        .await?;
    Ok(Sample {
        seconds: time.as_secs_f64(),
        failed_and_sent_calls: Some(calls),
        ..sample
    })
}
