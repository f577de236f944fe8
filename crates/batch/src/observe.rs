//! A batch, its children and what they are made from, read once for a decision.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use drover_core::{conditions::Cause, job::JobView, meta::MetaExt, pod::PodView};
use drover_runtime::Undecodable;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use serde::Deserialize;

use crate::{
    Options,
    api::{BatchPhase, JOB_LABEL, RESTORED_STATUS_ANNOTATION, RadixBatch, RadixBatchStatus},
    deployment::RadixDeployment,
    inputs::{Inputs, Query},
    item::Item,
    render::Source,
    start::Starts,
};

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Service)]
pub(crate) struct ServiceView {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
}

pub(crate) struct Surroundings {
    pub(crate) jobs: Vec<Arc<JobView>>,
    pub(crate) services: Vec<Arc<ServiceView>>,
    /// Those that carry the batch's name.
    pub(crate) pods: Vec<Arc<PodView>>,
    pub(crate) deployment: Option<Result<Arc<RadixDeployment>, Arc<Undecodable>>>,
    pub(crate) inputs: Inputs,
    /// A random number.
    pub(crate) lot: usize,
}

pub(crate) struct Observed {
    pub(crate) batch: Arc<RadixBatch>,
    pub(crate) options: Arc<Options>,
    /// The Jobs that the batch controls, by their own name.
    pub(crate) jobs: HashMap<String, Arc<JobView>>,
    pub(crate) services: HashMap<String, Arc<ServiceView>>,
    /// By the name of their Job, oldest first.
    pods: HashMap<String, Vec<Arc<PodView>>>,
    /// What Jobs are made from, or why none can be made.
    pub(crate) source: Result<Source, Cause>,
    pub(crate) starts: Starts,
    pub(crate) due_reads: BTreeSet<Query>,
    restored: Option<Result<RadixBatchStatus, Cause>>,
}

impl Observed {
    pub(crate) fn new(batch: Arc<RadixBatch>, surroundings: Surroundings, options: Arc<Options>) -> Self {
        let Surroundings { jobs, services, pods: mut all_pods, deployment, inputs, lot } = surroundings;
        all_pods.sort_by_key(|pod| pod.metadata.creation_timestamp.clone());
        let mut pods = HashMap::<_, Vec<_>>::new();
        for pod in all_pods {
            let job = match pod.controller() {
                Some(owner) => (owner.kind == "Job").then(|| owner.name.clone()),
                // Its Job was deleted without it, and it may still run.
                None => pod.label(JOB_LABEL).map(|job| child_name(&batch, job)),
            };
            if let Some(job) = job {
                pods.entry(job).or_default().push(pod);
            }
        }
        let mut observed = Self {
            jobs: jobs.into_iter().map(|job| (job.name().to_owned(), job)).collect(),
            services: services.into_iter().map(|service| (service.name().to_owned(), service)).collect(),
            pods,
            source: Source::of(&batch.spec, deployment, &options),
            restored: restored_status(&batch),
            starts: Starts::default(),
            due_reads: BTreeSet::new(),
            batch,
            options,
        };
        if observed.record().is_ok() {
            observed.starts = Starts::new(&observed, &inputs, lot);
        }
        Self { due_reads: inputs.into_due(), ..observed }
    }

    /// The status to go on from: the stored one, or that of a backup while nothing is stored.
    pub(crate) fn record(&self) -> Result<Option<&RadixBatchStatus>, &Cause> {
        self.restored.as_ref().map_or(Ok(self.batch.status.as_ref()), |restored| restored.as_ref().map(Some))
    }

    pub(crate) fn is_recorded_as_completed(&self) -> bool {
        self.record()
            .ok()
            .flatten()
            .is_some_and(|status| status.condition.type_ == Some(BatchPhase::Completed))
    }

    /// In the order of the spec.
    pub(crate) fn items(&self) -> Vec<Item<'_>> {
        let entries = self.record().ok().flatten().into_iter().flat_map(|status| &status.job_statuses);
        let recorded: HashMap<_, _> = entries.map(|entry| (&entry.name, entry)).collect();
        let items = self.batch.spec.jobs.iter().map(|spec| {
            let child_name = child_name(&self.batch, &spec.name);
            Item {
                spec,
                recorded: recorded.get(&spec.name).copied(),
                job: self.jobs.get(&child_name).map(|job| &**job),
                service: self.services.get(&child_name).map(|service| &**service),
                pods: self.pods.get(&child_name).map_or(&[], Vec::as_slice),
                child_name,
            }
        });
        items.collect()
    }

    /// The run that replaces the present one now. Without a source there would be nothing in its place.
    pub(crate) fn due_restart<'a>(&self, item: &Item<'a>) -> Option<&'a str> {
        item.next_run().filter(|_| self.source.is_ok())
    }

    /// How many more jobs may start now. One holds its slot until neither its Job nor a pod of it runs.
    pub(crate) fn free_slots(&self) -> usize {
        let own = self.batch.spec.max_parallel.map(|limit| limit.try_into().unwrap_or(0));
        let jobs = self.jobs.iter().filter(|(_, job)| !job.is_finished()).map(|(name, _)| name);
        let pods = self
            .pods
            .iter()
            .filter(|(_, pods)| pods.iter().any(|pod| !pod.is_finished()))
            .map(|(name, _)| name);
        own.or(self.options.default_max_parallel)
            .unwrap_or(usize::MAX)
            .saturating_sub(jobs.chain(pods).collect::<HashSet<_>>().len())
    }

    /// When the batch's time is up. One that is being reopened has yet to store from when that counts.
    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        let reopened = self.record().ok()?.and_then(|status| status.reopen_time.as_ref());
        let since = reopened
            .or(self.batch.metadata.creation_timestamp.as_ref())
            .filter(|_| !self.is_recorded_as_completed())?;
        after(since.0, self.batch.spec.active_deadline_seconds?)
    }
}

fn child_name(batch: &RadixBatch, job: &str) -> String {
    format!("{}-{job}", batch.name())
}

pub(crate) fn after(time: Timestamp, seconds: i64) -> Option<Timestamp> {
    time.checked_add(SignedDuration::from_secs(seconds)).ok()
}

fn restored_status(batch: &RadixBatch) -> Option<Result<RadixBatchStatus, Cause>> {
    let json = batch.annotation(RESTORED_STATUS_ANNOTATION).filter(|json| !json.is_empty())?;
    let is_blank = |status: &RadixBatchStatus| {
        *status == RadixBatchStatus { observed_generation: status.observed_generation, ..Default::default() }
    };
    batch.status.as_ref().is_none_or(is_blank).then(|| {
        serde_json::from_str(json).map_err(|error| {
            let cure = "no job starts until it is corrected or removed";
            Cause::new(
                "InvalidRestoredStatus",
                format!("the annotation {RESTORED_STATUS_ANNOTATION} is not a status ({error}); {cure}"),
            )
        })
    })
}
