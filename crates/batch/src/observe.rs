//! A batch, its Jobs and what they are made from, read once for a decision.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use drover_core::{conditions::Cause, job::JobView, meta::MetaExt};
use drover_runtime::Undecodable;

use crate::{
    api::{
        BatchJob, JOB_LABEL, JobPhase, JobStatus, RESTORED_STATUS_ANNOTATION, RadixBatch, RadixBatchStatus,
    },
    deployment::RadixDeployment,
    render::Blueprint,
};

pub(crate) const JOB_REFUSED: &str = "JobRefused";

pub(crate) struct Observed {
    pub(crate) batch: Arc<RadixBatch>,
    /// The Jobs that the batch controls, by their own name.
    jobs: HashMap<String, Arc<JobView>>,
    /// What Jobs are made from, or why none can be made.
    pub(crate) blueprint: Result<Blueprint, Cause>,
    restored: Option<Result<RadixBatchStatus, Cause>>,
}

/// One job of the spec, with all that is known of it.
pub(crate) struct Item<'a> {
    pub(crate) spec: &'a BatchJob,
    pub(crate) recorded: Option<&'a JobStatus>,
    pub(crate) job: Option<&'a JobView>,
    /// The name that its Job has or will have.
    pub(crate) job_name: String,
}

impl Observed {
    pub(crate) fn new(
        batch: Arc<RadixBatch>,
        jobs: Vec<Arc<JobView>>,
        deployment: Option<Result<Arc<RadixDeployment>, Arc<Undecodable>>>,
    ) -> Self {
        Self {
            jobs: jobs.into_iter().map(|job| (job.name().to_owned(), job)).collect(),
            blueprint: Blueprint::of(&batch.spec, deployment),
            restored: restored_status(&batch),
            batch,
        }
    }

    /// The status to go on from: the stored one, or that of a backup while nothing is stored.
    pub(crate) fn record(&self) -> Result<Option<&RadixBatchStatus>, &Cause> {
        self.restored.as_ref().map_or(Ok(self.batch.status.as_ref()), |restored| restored.as_ref().map(Some))
    }

    /// In the order of the spec.
    pub(crate) fn items(&self) -> Vec<Item<'_>> {
        let entries = self.record().ok().flatten().into_iter().flat_map(|status| &status.job_statuses);
        let recorded: HashMap<_, _> = entries.map(|entry| (&entry.name, entry)).collect();
        let items = self.batch.spec.jobs.iter().map(|spec| {
            let job_name = format!("{}-{}", self.batch.name(), spec.name);
            let job = self.jobs.get(&job_name).map(|job| &**job);
            Item { spec, recorded: recorded.get(&spec.name).copied(), job, job_name }
        });
        items.collect()
    }

    /// How many more Jobs may be created now.
    pub(crate) fn free_slots(&self) -> usize {
        let running = self.jobs.values().filter(|job| !job.is_finished()).count();
        let limit = self.batch.spec.max_parallel.map_or(usize::MAX, |limit| limit.try_into().unwrap_or(0));
        limit.saturating_sub(running)
    }

    /// The Jobs whose entry has been removed from the spec.
    pub(crate) fn abandoned_jobs(&self) -> impl Iterator<Item = &JobView> {
        let listed: HashSet<_> = self.batch.spec.jobs.iter().map(|job| job.name.as_str()).collect();
        let abandoned = move |job: &&JobView| job.label(JOB_LABEL).is_some_and(|name| !listed.contains(name));
        self.jobs.values().map(|job| &**job).filter(abandoned)
    }
}

impl Item<'_> {
    /// The final phase, once the status holds it.
    pub(crate) fn result(&self) -> Option<JobPhase> {
        self.recorded.map(|entry| entry.phase).filter(|phase| phase.is_done())
    }

    pub(crate) fn is_stop_requested(&self) -> bool {
        self.spec.stop == Some(true)
    }

    pub(crate) fn needs_job(&self) -> bool {
        self.job.is_none() && self.result().is_none() && !self.is_stop_requested()
    }

    /// Whether the API server would not have its Job the last time.
    pub(crate) fn was_refused(&self) -> bool {
        self.recorded.is_some_and(|entry| entry.reason == JOB_REFUSED)
    }

    pub(crate) fn is_restart_requested(&self) -> bool {
        !self.spec.restart.is_empty() && self.recorded.is_some_and(|entry| entry.restart != self.spec.restart)
    }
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
