//! The `logs` command, which prints the logs of a batch's jobs, with each job's latest attempt first.

use std::cmp::Reverse;

use drover_api::batch::{BATCH_LABEL, BATCH_UID_ANNOTATION, JOB_LABEL};
use drover_core::text::error_chain;
use kube::api::LogParams;

use crate::{
    cli::LogsArgs,
    cluster::Cluster,
    error::Error,
    kind::Kind,
    object::{BatchJob, Fields, Object},
    target::Target,
    terminal,
};

/// The number of lines that `--failed` prints of each attempt, unless `--tail` is given.
const FAILED_TAIL: u32 = 20;

pub(super) async fn run(cluster: &Cluster, target: &Target, args: &LogsArgs) -> Result<(), Error> {
    let batch = cluster.get(target).await?;
    // Any index of an array stands for the job that has it.
    let index = args.job.as_ref().and_then(|name| name.parse::<u32>().ok());
    let items = index
        .zip(batch.array())
        .map(|(index, array)| array.layout().whole_jobs(index..index.saturating_add(1)));
    let is_selected = |job: &BatchJob<'_>| match &args.job {
        _ if let Some(items) = &items => !items.is_empty() && job.name() == items.start.to_string(),
        Some(name) => job.name() == name || job.kubernetes_job_name() == *name,
        None => job.phase() == "Failed",
    };
    let jobs: Vec<_> = batch.jobs().filter(is_selected).collect();
    if let (Some(name), []) = (&args.job, &jobs[..]) {
        return Err(Error::NoLogs {
            target: target.clone(),
            job: name.clone(),
        });
    }
    let mut pods = cluster
        .list_labelled(Kind::Pod, &format!("{BATCH_LABEL}={}", batch.name()))
        .await?;
    pods.retain(|pod| {
        pod.at("/metadata/annotations")[BATCH_UID_ANNOTATION]
            .as_str()
            .is_none_or(|uid| uid == batch.uid())
    });
    pods.sort_by_cached_key(|pod| Reverse(pod.text("/metadata/creationTimestamp").to_owned()));
    let tail = args.tail.or(args.failed.then_some(FAILED_TAIL));
    for job in &jobs {
        let pods: Vec<_> = pods
            .iter()
            .filter(|pod| pod.label(JOB_LABEL) == job.name())
            .collect();
        print_attempts(cluster, &batch, *job, &pods, tail).await?;
    }
    match batch.array() {
        _ if !args.failed => {}
        Some(array)
            if array.status.failed.len() as usize
                > jobs.len() * array.layout().items_per_job as usize =>
        {
            terminal::note(&format!(
                "Only the latest failed jobs keep their logs. For all of them, run: kubectl drover results {target} --failed"
            ));
        }
        _ if jobs.is_empty() => terminal::note("No job has failed."),
        _ => {}
    }
    Ok(())
}

/// Prints the log of each of `pods`, and then what the status says of the attempts whose pods are gone.
async fn print_attempts(
    cluster: &Cluster,
    batch: &Object,
    job: BatchJob<'_>,
    pods: &[&Object],
    tail: Option<u32>,
) -> Result<(), Error> {
    let heading = |text: String| {
        terminal::print(&format!(
            "==> job {}, {} <==\n",
            terminal::sanitize(job.name()),
            terminal::sanitize(&text)
        ))
    };
    let body = |text: &str| terminal::print_lines(text.lines());
    let attempts = job.status.list("/podStatuses");
    let describe = |name: &str| match attempts.iter().find(|attempt| attempt["name"] == name) {
        Some(attempt) if attempt["exitCode"].is_number() => {
            format!("pod {name}, exit code {}", attempt["exitCode"])
        }
        _ => format!("pod {name}"),
    };
    for pod in pods {
        heading(describe(pod.name()))?;
        // A webhook may have put other containers before the template's first.
        let container = match batch.text("/spec/template/spec/containers/0/name") {
            "" => pod.text("/spec/containers/0/name"),
            name => name,
        };
        let params = LogParams {
            container: Some(container.to_owned()),
            tail_lines: tail.map(i64::from),
            ..LogParams::default()
        };
        match cluster.log(pod.name(), &params).await {
            Ok(log) => body(&log)?,
            // The container has not started, or the pod has just been deleted.
            Err(error) if matches!(error.code(), Some(400 | 404)) => {
                terminal::warn(&error_chain(&error))
            }
            Err(error) => return Err(error),
        }
    }
    for attempt in attempts
        .iter()
        .rev()
        .filter(|attempt| pods.iter().all(|pod| attempt["name"] != pod.name()))
    {
        heading(format!("{}, deleted", describe(attempt.text("/name"))))?;
        body(attempt.text("/message"))?;
    }
    if pods.is_empty() && attempts.is_empty() {
        heading("no pod".into())?;
        body(job.status.text("/message"))?;
    }
    Ok(())
}
