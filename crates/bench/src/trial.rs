//! One run of one workload by one contender.
//!
//! A contender is what runs a workload: Drover, a peer (another controller of the same API), or the
//! floor (a client that sends only the minimum writes).

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fs::{self, File},
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use clap::{Args, FromArgMatches};
use drover_e2e::{Binary, Json, TestEnv, kinds::Kind, poll};
use drover_runtime::{Flags, Manager, Program};
use kube::Client;
use serde_json::Value;

use crate::{
    Contender, Sample, contender::ControllerProcess, object_cache::ObjectCache, writer::Writer,
};

/// The number of requests that the simulated user has in flight.
const USER_CONCURRENCY: usize = 16;
/// A controller that has sent no request for this long is assumed to have finished its deferred
/// work.
const QUIET_PERIOD: Duration = Duration::from_millis(1500);
/// The longest wait for a quiet period, because some controllers never stop sending requests.
const QUIET_TIMEOUT: Duration = Duration::from_secs(30);

/// The cluster, the clients and the controller process of one run.
pub(crate) struct Trial {
    pub(crate) env: TestEnv,
    /// The client for the writes of a user or a node. Its requests are not counted.
    pub(crate) user: Writer,
    /// The client that replaces the controller. It is set only for the floor.
    pub(crate) floor: Option<Writer>,
    contender: Contender,
    binary: Binary,
    controller: RefCell<Option<ControllerProcess>>,
}

impl Trial {
    pub(crate) async fn new(env: TestEnv, contender: &Contender, binary: Binary) -> Result<Self> {
        contender.prepare(&env).await?;
        let floor = match contender {
            Contender::Floor(concurrency) => Some(Writer::new(
                floor_client(&env).await?,
                &env.namespace,
                *concurrency,
            )),
            _ => None,
        };
        let user = Writer::new(env.cluster.client(), &env.namespace, USER_CONCURRENCY);
        Ok(Self {
            env,
            user,
            floor,
            contender: contender.clone(),
            binary,
            controller: RefCell::default(),
        })
    }

    pub(crate) fn start_controller(&self) -> Result<()> {
        self.controller
            .replace(self.contender.start(&self.env, self.binary)?);
        Ok(())
    }

    pub(crate) async fn stop_controller(&self) -> Result<()> {
        let Some(controller) = self.controller.take() else {
            return Ok(());
        };
        controller.stop().await
    }

    /// Completes only if the controller's process exits.
    pub(crate) async fn until_controller_exits(&self) -> anyhow::Error {
        loop {
            if let Some(Err(error)) = self
                .controller
                .borrow_mut()
                .as_mut()
                .map(ControllerProcess::ensure_running)
            {
                return error;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    pub(crate) async fn cache(&self, kind: Kind) -> Result<ObjectCache> {
        ObjectCache::of(self.env.api(kind)).await
    }

    /// Creates a workload's first object, and retries while a peer's webhook is not up yet.
    pub(crate) async fn create_when_admitted(
        &self,
        kind: Kind,
        name: &str,
        object: Value,
    ) -> Result<()> {
        let create = || async {
            match self.user.create(kind, name, object.clone()).await {
                Err(error) if format!("{error:#}").contains("failed calling webhook") => Ok(None),
                result => result.map(Some),
            }
        };
        poll("a webhook to answer", create).await
    }

    /// Times `work`. CPU and requests are counted until the controller stops sending requests, so
    /// that deferred work still counts.
    pub(crate) async fn measure<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(Sample, T)> {
        let (offset, cpu_before) = (
            self.until_quiet().await?,
            self.usage(ControllerProcess::cpu)?.unwrap_or_default(),
        );
        let start = Instant::now();
        let outcome = work.await?;
        let seconds = start.elapsed().as_secs_f64();
        self.until_quiet().await?;
        let sample = Sample {
            seconds,
            cpu_seconds: self
                .usage(ControllerProcess::cpu)?
                .map(|cpu| cpu.saturating_sub(cpu_before).as_secs_f64()),
            peak_mib: self.usage(ControllerProcess::peak_mib)?,
            requests: requests_since(self.audit_log()?, offset, &self.env.namespace)?,
            latency_ms: None,
            median_latency_ms: None,
            failed_and_sent_calls: None,
        };
        Ok((sample, outcome))
    }

    /// Waits until the controller stops sending requests, and returns the length of the audit log.
    pub(crate) async fn until_quiet(&self) -> Result<u64> {
        let (start, log) = (Instant::now(), self.audit_log()?);
        loop {
            let length = fs::metadata(log)?.len();
            tokio::time::sleep(QUIET_PERIOD).await;
            if requests_since(log, length, &self.env.namespace)?.is_empty()
                || start.elapsed() > QUIET_TIMEOUT
            {
                return Ok(fs::metadata(log)?.len());
            }
        }
    }

    fn usage<T>(&self, read: fn(&ControllerProcess) -> Result<T>) -> Result<Option<T>> {
        self.controller.borrow().as_ref().map(read).transpose()
    }

    fn audit_log(&self) -> Result<&Path> {
        self.env
            .cluster
            .audit_log()
            .context("only a local cluster has an audit log")
    }
}

/// Builds the same client that a controller uses, so that the floor's connections are just as fast.
async fn floor_client(env: &TestEnv) -> Result<Client> {
    const FLOOR: Program = Program {
        name: Contender::FLOOR,
        lease: "",
        crds: "",
    };
    let kubeconfig = env.cluster.controller_kubeconfig();
    let args = [
        FLOOR.name.as_ref(),
        "--kubeconfig".as_ref(),
        kubeconfig.as_os_str(),
    ];
    let args = Flags::augment_args(clap::Command::new(FLOOR.name)).try_get_matches_from(args)?;
    Ok(Manager::connect(FLOOR, Flags::from_arg_matches(&args)?)
        .await?
        .client())
}

/// Counts requests by verb and resource, with failed requests counted separately. Watches, Leases
/// and other namespaces are left out.
fn requests_since(log: &Path, offset: u64, namespace: &str) -> Result<BTreeMap<String, u32>> {
    let mut log = File::open(log)?;
    log.seek(SeekFrom::Start(offset))?;
    let mut counts = BTreeMap::new();
    for line in BufReader::new(log).lines() {
        let Ok(event) = serde_json::from_str::<Value>(&line?) else {
            continue;
        };
        let [verb, resource, subresource] =
            ["/verb", "/objectRef/resource", "/objectRef/subresource"]
                .map(|field| event.text(field));
        if verb != "watch"
            && resource != "leases"
            && ["", namespace].contains(&event.text("/objectRef/namespace"))
        {
            let request = format!("{verb} {resource}/{subresource}");
            let refused = if event.at("/responseStatus/code").as_u64() >= Some(400) {
                "refused "
            } else {
                ""
            };
            *counts
                .entry(format!("{refused}{}", request.trim_end_matches(['/', ' '])))
                .or_default() += 1;
        }
    }
    Ok(counts)
}
