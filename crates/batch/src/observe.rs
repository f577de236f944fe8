//! A batch, its children and what they are made from, read once for a decision.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use drover_core::{conditions::Cause, job::JobView, meta::MetaExt};
use drover_runtime::{UNKNOWN_FIELD, Undecodable, names};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use serde::Deserialize;
use serde_json::json;

use crate::{
    Options,
    api::{
        BatchJob, BatchPhase, JOB_LABEL, RESTORED_STATUS_ANNOTATION, RadixBatch, RadixBatchStatus,
    },
    deployment::{Component, RadixDeployment},
    inputs::{Inputs, Query},
    item::Item,
    outcome::{Outcome, OutcomeKind, Retries},
    pod::JobPod,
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
    pub(crate) pods: Vec<Arc<JobPod>>,
    /// The UIDs of the Jobs that control some of those pods, and that the batch does not control.
    pub(crate) foreign_jobs: HashSet<String>,
    /// The UIDs of the pods that were seen to end before their deletion.
    pub(crate) clean_ends: HashSet<String>,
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
    /// Every pod that carries the batch's name, also a stranger's.
    pub(crate) labelled_pods: Vec<Arc<JobPod>>,
    /// The batch's own, by the name of their Job, oldest first.
    pods: HashMap<String, Vec<Arc<JobPod>>>,
    clean_ends: HashSet<String>,
    /// By the job's name.
    outcomes: HashMap<String, Outcome>,
    /// What Jobs are made from, or why none can be made.
    pub(crate) source: Result<Source, Cause>,
    pub(crate) template_hash: Option<String>,
    pub(crate) starts: Starts,
    pub(crate) due_reads: BTreeSet<Query>,
    restored: Option<Result<RadixBatchStatus, Cause>>,
}

impl Observed {
    pub(crate) fn new(
        batch: Arc<RadixBatch>,
        surroundings: Surroundings,
        options: Arc<Options>,
    ) -> Self {
        let Surroundings {
            jobs,
            services,
            pods: mut labelled_pods,
            foreign_jobs,
            clean_ends,
            deployment,
            inputs,
            lot,
        } = surroundings;
        labelled_pods.sort_by_key(|pod| pod.metadata.creation_timestamp.clone());
        let jobs: HashMap<_, _> = jobs
            .into_iter()
            .map(|job| (job.name().to_owned(), job))
            .collect();
        let listed: HashSet<_> = batch
            .spec
            .jobs
            .iter()
            .map(|job| child_name(&batch, &job.name))
            .collect();
        let mut pods = HashMap::<_, Vec<_>>::new();
        for pod in &labelled_pods {
            let job = match pod.controller() {
                Some(owner) => (owner.kind == "Job" && !foreign_jobs.contains(&owner.uid))
                    .then(|| owner.name.clone()),
                // Its Job was deleted without it, and it may still run.
                None => pod
                    .label(JOB_LABEL)
                    .map(|job| child_name(&batch, job))
                    .filter(|job| pod.is_named_after(job)),
            };
            if let Some(job) = job.filter(|job| listed.contains(job) || jobs.contains_key(job)) {
                pods.entry(job).or_default().push(pod.clone());
            }
        }
        let mut observed = Self {
            jobs,
            services: services
                .into_iter()
                .map(|service| (service.name().to_owned(), service))
                .collect(),
            labelled_pods,
            pods,
            clean_ends,
            outcomes: HashMap::new(),
            source: Source::of(&batch.spec, deployment, &options),
            template_hash: batch
                .spec
                .template
                .as_ref()
                .map(|it| names::suffix([&*json!(it).to_string()])),
            restored: restored_status(&batch),
            starts: Starts::default(),
            due_reads: BTreeSet::new(),
            batch,
            options,
        };
        if observed.record().is_ok() {
            let outcome = |item: &Item<'_>| {
                Some((
                    item.spec.name.clone(),
                    Outcome::of(&observed, item, &inputs)?,
                ))
            };
            let outcomes = observed.items().iter().filter_map(outcome).collect();
            observed.outcomes = outcomes;
            observed.starts = Starts::new(&observed, &inputs, lot);
        }
        Self {
            due_reads: inputs.into_due(),
            ..observed
        }
    }

    /// The status to go on from: the stored one, or that of a backup while nothing is stored.
    pub(crate) fn record(&self) -> Result<Option<&RadixBatchStatus>, &Cause> {
        self.restored
            .as_ref()
            .map_or(Ok(self.batch.status.as_ref()), |restored| {
                restored.as_ref().map(Some)
            })
    }

    pub(crate) fn is_recorded_as_completed(&self) -> bool {
        self.record()
            .ok()
            .flatten()
            .is_some_and(|status| status.condition.type_ == Some(BatchPhase::Completed))
    }

    /// The misspelt field that the stored status reports for the present spec.
    pub(crate) fn recorded_unknown_field(&self) -> Option<Cause> {
        let status = self
            .batch
            .status
            .as_ref()
            .filter(|it| it.observed_generation == self.batch.metadata.generation)?;
        (status.condition.reason == UNKNOWN_FIELD)
            .then(|| Cause::new(UNKNOWN_FIELD, &status.condition.message))
    }

    /// Whether `spec.template` has changed since the status first held its hash.
    pub(crate) fn is_template_edited(&self) -> bool {
        self.record().ok().flatten().is_some_and(|status| {
            status.template_edited
                || (status.first_template_hash.is_some()
                    && status.first_template_hash != self.template_hash)
        })
    }

    /// Whether the next Job of `item` replaces one of the same run that was made from the same template.
    /// The last release accepted a template with unknown fields, and its jobs must survive a disruption.
    pub(crate) fn tolerates_unknown_fields(&self, item: &Item<'_>) -> bool {
        item.is_wanted()
            && item
                .entry()
                .is_some_and(|entry| entry.creation_time.is_some())
            && !self.is_template_edited()
    }

    /// In the order of the spec.
    pub(crate) fn items(&self) -> Vec<Item<'_>> {
        let entries = self
            .record()
            .ok()
            .flatten()
            .into_iter()
            .flat_map(|status| &status.job_statuses);
        let recorded: HashMap<_, _> = entries.map(|entry| (&entry.name, entry)).collect();
        let items = self.batch.spec.jobs.iter().map(|spec| {
            let child_name = child_name(&self.batch, &spec.name);
            Item {
                spec,
                recorded: recorded.get(&spec.name).copied(),
                job: self.jobs.get(&child_name).map(|job| &**job),
                service: self.services.get(&child_name).map(|service| &**service),
                pods: self.pods.get(&child_name).map_or(&[], Vec::as_slice),
                outcome: self.outcomes.get(&spec.name),
                failure_policy: spec
                    .failure_policy
                    .as_ref()
                    .or_else(|| self.component()?.failure_policy.as_ref()),
                batch_uid: self.batch.uid_str(),
                clean_ends: &self.clean_ends,
                child_name,
            }
        });
        items.collect()
    }

    /// The run that replaces the present one now. Without a source there would be nothing in its place.
    pub(crate) fn due_restart<'a>(&self, item: &Item<'a>) -> Option<&'a str> {
        item.next_run().filter(|_| self.source.is_ok())
    }

    fn component(&self) -> Option<&Component> {
        self.source.as_ref().ok()?.component()
    }

    pub(crate) fn retries(&self, job: &BatchJob) -> Retries {
        Retries::of(job, self.component())
    }

    /// Why `job` may allow more retries than [`Self::retries`] says: the component that sets them is missing.
    pub(crate) fn why_retries_are_unknown(&self, job: &BatchJob) -> Option<&Cause> {
        let inherits = self.batch.spec.radix_deployment_job_ref.is_some()
            && (job.backoff_limit.is_none() || job.safe_to_restart.is_none());
        self.source.as_ref().err().filter(|_| inherits)
    }

    /// Whether nothing that the reader has answered is needed any more.
    pub(crate) fn needs_no_reads(&self) -> bool {
        self.starts.is_empty() && self.outcomes.is_empty()
    }

    /// How many more jobs may start now. One holds its slot until neither its Job nor a pod of it runs,
    /// and while a disruption may yet make it run again.
    pub(crate) fn free_slots(&self) -> usize {
        let own = self
            .batch
            .spec
            .max_parallel
            .map(|limit| limit.try_into().unwrap_or(0));
        let jobs = self
            .jobs
            .iter()
            .filter(|(_, job)| !job.is_finished())
            .map(|(name, _)| name);
        let pods = self
            .pods
            .iter()
            .filter(|(_, pods)| pods.iter().any(|pod| !pod.is_finished()))
            .map(|(name, _)| name);
        let reruns = self
            .outcomes
            .iter()
            .filter(|(_, it)| !matches!(it.kind, OutcomeKind::Succeeded | OutcomeKind::Failed));
        let reruns: Vec<_> = reruns
            .map(|(job, _)| child_name(&self.batch, job))
            .collect();
        own.or(self.options.default_max_parallel)
            .unwrap_or(usize::MAX)
            .saturating_sub(
                jobs.chain(pods)
                    .chain(&reruns)
                    .collect::<HashSet<_>>()
                    .len(),
            )
    }

    /// When the batch's time is up. One that is being reopened has yet to store from when that counts.
    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        let reopened = self
            .record()
            .ok()?
            .and_then(|status| status.reopen_time.as_ref());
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
    let json = batch
        .annotation(RESTORED_STATUS_ANNOTATION)
        .filter(|json| !json.is_empty())?;
    let is_blank = |status: &RadixBatchStatus| {
        *status
            == RadixBatchStatus {
                observed_generation: status.observed_generation,
                ..Default::default()
            }
    };
    batch.status.as_ref().is_none_or(is_blank).then(|| {
        serde_json::from_str(json).map_err(|error| {
            let cure = "no job starts until it is corrected or removed";
            Cause::new(
                "InvalidRestoredStatus",
                format!(
                    "the annotation {RESTORED_STATUS_ANNOTATION} is not a status ({error}); {cure}"
                ),
            )
        })
    })
}
