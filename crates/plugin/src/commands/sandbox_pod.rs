//! The `exec`, `cp` and `port-forward` commands. Each finds a pod of a sandbox, and hands it to kubectl.
//!
//! They count as activity for `spec.idlePolicy`: they wake the sandbox, and keep it awake while they run.

use std::{convert::Infallible, time::Duration};

use drover_api::sandbox::{
    ACTIVE_AT_ANNOTATION, BatchSandbox, NAME_LABEL, PauseReason, SandboxPhase,
};
use drover_core::text::error_chain;
use jiff::Timestamp;

use crate::{
    cli::{CpArgs, ExecArgs, PodArgs, PortForwardArgs},
    cluster::{Cluster, with_timeout},
    error::Error,
    kind::Kind,
    kubectl::Kubectl,
    object::{Fields, Object},
    report,
    sandbox::{self, PodLocator},
    target::{self, Target},
    terminal,
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_TOUCH_INTERVAL: Duration = Duration::from_mins(1);

/// The arguments of a kubectl command, given the name of the pod.
type Arguments<'a> = Box<dyn Fn(&str) -> Vec<String> + 'a>;

/// A kubectl command for one pod of a sandbox.
pub(super) struct PodCommand<'a> {
    pub(super) name: &'static str,
    sandbox: Target,
    pod: &'a PodArgs,
    arguments: Arguments<'a>,
}

impl<'a> PodCommand<'a> {
    pub(super) fn exec(args: &'a ExecArgs) -> Result<Self, Error> {
        let arguments = |pod: &str| {
            let mut arguments = vec![
                pod.into(),
                format!("--stdin={}", args.stdin),
                format!("--tty={}", args.tty),
            ];
            arguments.extend(container_flag(&args.container));
            [arguments, vec!["--".into()], args.command.clone()].concat()
        };
        let sandbox = target::sandbox("exec", &args.sandbox)?;
        Ok(Self {
            name: "exec",
            sandbox,
            pod: &args.pod,
            arguments: Box::new(arguments),
        })
    }

    pub(super) fn cp(args: &'a CpArgs) -> Result<Self, Error> {
        // As in kubectl, a path is in the pod if it has a colon.
        let remote = |path: &'a str| path.split_once(':');
        let paths = [&*args.source, &*args.destination];
        let ([Some((name, _)), None] | [None, Some((name, _))]) = paths.map(remote) else {
            return Err(Error::CopyPaths);
        };
        let arguments = move |pod: &str| {
            let in_pod = |path| {
                remote(path).map_or_else(|| path.into(), |(_, path)| format!("{pod}:{path}"))
            };
            let flags = container_flag(&args.container)
                .into_iter()
                .chain(["--".into()]);
            flags.chain(paths.map(in_pod)).collect()
        };
        Ok(Self {
            name: "cp",
            sandbox: target::sandbox("cp", name)?,
            pod: &args.pod,
            arguments: Box::new(arguments),
        })
    }

    pub(super) fn port_forward(args: &'a PortForwardArgs) -> Result<Self, Error> {
        let arguments = |pod: &str| {
            let addresses = args.address.iter().map(|it| format!("--address={it}"));
            addresses
                .chain(["--".into(), format!("pod/{pod}")])
                .chain(args.ports.clone())
                .collect()
        };
        let sandbox = target::sandbox("port-forward", &args.sandbox)?;
        Ok(Self {
            name: "port-forward",
            sandbox,
            pod: &args.pod,
            arguments: Box::new(arguments),
        })
    }

    pub(super) async fn run(&self, cluster: &Cluster, kubectl: &Kubectl) -> Result<(), Error> {
        let mut sandbox = cluster.get(&self.sandbox).await?;
        check_index(&sandbox, self.pod.index)?;
        let mut touched = None;
        if let Some(interval) = touch_interval(&sandbox) {
            match touch(cluster, &sandbox).await {
                Ok(latest) => (touched, sandbox) = (Some((latest.clone(), interval)), latest),
                Err(error) => terminal::warn(&format!(
                    "this does not count as activity: {}",
                    error_chain(&error)
                )),
            }
        }
        let timeout = self.pod.pod_running_timeout;
        let pod = with_timeout(timeout, wait_for_pod(cluster, &mut sandbox, self.pod.index)).await;
        let pod = pod.ok_or_else(|| Error::PodTimedOut {
            target: self.sandbox.clone(),
            timeout,
            cause: report::health(&sandbox).message,
        })??;
        let arguments = (self.arguments)(pod.name());
        tokio::select! {
            result = kubectl.run(self.name, &arguments) => result,
            never = keep_awake(cluster, touched) => match never {},
        }
    }
}

pub(super) fn container_flag(container: &Option<String>) -> Option<String> {
    container.as_ref().map(|it| format!("--container={it}"))
}

pub(super) fn check_index(sandbox: &Object, index: usize) -> Result<(), Error> {
    match sandbox::replicas(sandbox) {
        replicas if index >= replicas => Err(no_pod(
            sandbox,
            index,
            format!("spec.replicas is {replicas}"),
        )),
        _ => Ok(()),
    }
}

pub(super) fn no_pod(sandbox: &Object, index: usize, cause: impl Into<String>) -> Error {
    Error::NoPod {
        target: sandbox.target(),
        index,
        cause: cause.into(),
    }
}

/// Reads the pod that `sandbox` has at `index`.
pub(super) async fn find_pod(
    cluster: &Cluster,
    sandbox: &Object,
    index: usize,
) -> Result<Option<Object>, Error> {
    let locator = PodLocator::new(sandbox);
    let mut pods = Vec::new();
    if let Some(name) = locator.pool_pod(index) {
        let name = target::validate_name("name", name)?;
        match cluster
            .get(&Target {
                kind: Kind::Pod,
                name,
            })
            .await
        {
            Err(Error::NotFound { .. }) => {}
            pod => pods.push(pod?),
        }
    }
    if pods.is_empty() && drover_core::names::is_label_value(sandbox.name()) {
        pods = cluster
            .list_labelled(Kind::Pod, &format!("{NAME_LABEL}={}", sandbox.name()))
            .await?;
    }
    Ok(locator.find(index, &pods).cloned())
}

/// Waits until the pod at `index` has started, and keeps `sandbox` up to date.
async fn wait_for_pod(
    cluster: &Cluster,
    sandbox: &mut Object,
    index: usize,
) -> Result<Object, Error> {
    let mut has_told = false;
    loop {
        let status = sandbox.status::<BatchSandbox>();
        let is_paused = matches!(
            status.phase,
            Some(SandboxPhase::Pausing | SandboxPhase::Paused)
        );
        let by_request = status.pause.unwrap_or_default().reason == PauseReason::Requested;
        let request = sandbox.at("/spec/pause").as_bool();
        if is_paused && (request == Some(true) || (by_request && request.is_none())) {
            let cause = format!(
                "it is paused; run: kubectl drover resume {}",
                sandbox.target()
            );
            return Err(no_pod(sandbox, index, cause));
        }
        // Until the controller has seen the activity, it may still start a pause.
        if !is_paused && sandbox::is_activity_observed(sandbox) {
            match find_pod(cluster, sandbox, index).await? {
                Some(pod) if pod.text("/status/phase") != "Pending" => return Ok(pod),
                None if sandbox::tasks(sandbox, &[])
                    .get(index)
                    .is_some_and(|it| it.has_ended()) =>
                {
                    return Err(no_pod(sandbox, index, "its task has ended"));
                }
                _ => {}
            }
        }
        if !has_told && status.phase != Some(SandboxPhase::Succeed) {
            terminal::note(&format!("waiting for the pod of {}", sandbox.target()));
            has_told = true;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        let latest = cluster.get(&sandbox.target()).await?;
        if latest.uid() != sandbox.uid() {
            return Err(Error::Deleted(sandbox.target()));
        }
        *sandbox = latest;
    }
}

/// Half the time after which the first step of the idle policy is due, if there is such a step.
fn touch_interval(sandbox: &Object) -> Option<Duration> {
    let policy = sandbox.sandbox_spec()?.idle_policy?;
    let times = [
        policy.shrink.map(|it| it.after_seconds),
        policy.pause_after_seconds,
        policy.delete_after_seconds,
    ];
    let seconds = times.into_iter().flatten().min()?.max(1).unsigned_abs();
    Some((Duration::from_secs(seconds.into()) / 2).min(MAX_TOUCH_INTERVAL))
}

async fn touch(cluster: &Cluster, sandbox: &Object) -> Result<Object, Error> {
    cluster
        .annotate(sandbox, ACTIVE_AT_ANNOTATION, &Timestamp::now().to_string())
        .await
}

/// Touches a sandbox at an interval. An error is not shown, because the terminal belongs to kubectl.
async fn keep_awake(cluster: &Cluster, sandbox: Option<(Object, Duration)>) -> Infallible {
    let Some((sandbox, interval)) = sandbox else {
        return std::future::pending().await;
    };
    loop {
        let _ = touch(cluster, &sandbox).await;
        tokio::time::sleep(interval).await;
    }
}
