//! Reads a batch's Jobs, Services and pods from the caches, and the responses to its background reads.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, LazyLock},
};

use drover_api::batch::{BatchJob, BatchPhase, JOB_LABEL, Layout, RadixBatch, RadixBatchStatus};
use drover_core::{
    conditions::{self, Cause},
    job::JobView,
    meta::MetaExt,
    pod::PodView,
};
use drover_runtime::{
    Cache, Index, Key, Tasks, UNKNOWN_FIELD, names,
    results::{Page, Store},
};
use kube::ResourceExt;
use serde_json::Value;

use super::{
    array::{
        self,
        sources::{SourceReader, SourceReads},
    },
    budget::StatusBudget,
    predecessors::Predecessors,
    results,
    spec::ValidatedSpec,
};
use crate::{
    inputs::{Reader, Reads},
    model::{ServiceView, disruption::UndisruptedPods, pod::is_named_after},
    options::Options,
    radix::{CachedDeployment, RadixDeployment, takeover},
};

const DEFAULT_ARRAY_PARALLEL: usize = 100;
/// Each open job has an entry in the status, which has to stay small.
const MAX_ARRAY_PARALLEL: usize = 1000;

/// The caches and tasks from which a batch is observed.
pub(super) struct Observer {
    pub(super) options: Arc<Options>,
    pub(super) jobs: Cache<JobView>,
    pub(super) jobs_by_controller: Index<JobView>,
    pub(super) services_by_controller: Index<ServiceView>,
    pub(super) pods_by_batch: Index<PodView>,
    pub(super) undisrupted_pods: UndisruptedPods,
    pub(super) deployments: Cache<RadixDeployment>,
    pub(super) reads: Arc<Tasks<Reader>>,
    pub(super) source_reads: Arc<Tasks<SourceReader>>,
    pub(super) pages_by_controller: Index<Page>,
    pub(super) batches: Cache<RadixBatch>,
    /// The batches by the names of the predecessors that they still wait for.
    pub(super) dependents: Index<RadixBatch>,
}

impl Observer {
    pub(super) fn observe(&self, batch: Arc<RadixBatch>) -> Observed {
        let pods = self.pods_by_batch.get(&*batch, batch.name());
        let reference = batch.spec.radix_deployment_job_ref.as_ref();
        let deployment = reference.map(|reference| Key::in_namespace_of(&*batch, &reference.name));
        let related = RelatedObjects {
            jobs: self.jobs_by_controller.get(&*batch, batch.uid_str()),
            services: self.services_by_controller.get(&*batch, batch.uid_str()),
            foreign_job_uids: self.foreign_job_uids(&batch, &pods),
            undisrupted_pods: self.undisrupted_pods.among(&pods),
            pods,
            deployment: deployment.and_then(|key| self.deployments.lookup(&key)),
            reads: self.reads.of(&Key::of(&*batch)),
            source_reads: self.source_reads.of(&Key::of(&*batch)),
            pages: self.pages_by_controller.get(&*batch, batch.uid_str()),
            predecessors: Predecessors::of(&batch, &self.batches),
            has_waiting_dependents: !self.dependents.get(&*batch, batch.name()).is_empty(),
        };
        Observed::new(batch, related, self.options.clone())
    }

    fn foreign_job_uids(&self, batch: &RadixBatch, pods: &[Arc<PodView>]) -> HashSet<String> {
        pods.iter()
            .filter_map(|pod| {
                self.jobs
                    .get(&Key::in_namespace_of(batch, &pod.controller()?.name))
            })
            .filter(|job| {
                job.controller()
                    .is_none_or(|owner| owner.uid != batch.uid_str())
            })
            .map(|job| job.uid_str().to_owned())
            .collect()
    }
}

/// What the caches and tasks hold for one batch.
#[derive(Default)]
pub(super) struct RelatedObjects {
    pub(super) jobs: Vec<Arc<JobView>>,
    pub(super) services: Vec<Arc<ServiceView>>,
    /// The pods that are labelled with the batch's name.
    pub(super) pods: Vec<Arc<PodView>>,
    /// The UIDs of the Jobs that control some of those pods, and that the batch does not control.
    pub(super) foreign_job_uids: HashSet<String>,
    /// The UIDs of the pods that were seen to end before their deletion.
    pub(super) undisrupted_pods: HashSet<String>,
    pub(super) deployment: CachedDeployment,
    pub(super) reads: Reads,
    source_reads: SourceReads,
    pages: Vec<Arc<Page>>,
    predecessors: Predecessors,
    has_waiting_dependents: bool,
}

pub(super) struct Observed {
    pub(super) batch: Arc<RadixBatch>,
    pub(super) options: Arc<Options>,
    pub(super) spec: Result<ValidatedSpec, Cause>,
    /// The hash of `spec.template`, if the batch has one.
    pub(super) template_hash: Option<String>,
    pub(super) budget: StatusBudget,
    /// The status that a backup has saved in an annotation. It is used until the batch has a status of its own.
    pub(super) restored_status: Result<Option<RadixBatchStatus>, Cause>,
    /// The Jobs that the batch controls, by name.
    pub(super) jobs: HashMap<String, Arc<JobView>>,
    /// The Services that the batch controls, by name.
    pub(super) services: HashMap<String, Arc<ServiceView>>,
    /// Every pod that is labelled with the batch's name, whoever owns it.
    pub(super) labelled_pods: Vec<Arc<PodView>>,
    /// The batch's own pods by the name of their Job, oldest first.
    pub(super) pods: HashMap<String, Vec<Arc<PodView>>>,
    /// The UIDs of the pods that were seen to end before their deletion.
    pub(super) undisrupted_pods: HashSet<String>,
    pub(super) reads: Reads,
    pub(super) source_reads: SourceReads,
    /// The [open jobs](mod@array) of an array.
    array_jobs: Vec<BatchJob>,
    /// The stored results, if the batch keeps any.
    pub(super) results: Option<Store>,
    pub(super) predecessors: Predecessors,
    /// Whether another batch has yet to record that this one is complete.
    pub(super) has_waiting_dependents: bool,
}

impl Observed {
    pub(super) fn new(
        batch: Arc<RadixBatch>,
        mut related: RelatedObjects,
        options: Arc<Options>,
    ) -> Self {
        related.pods.sort_by_key(|pod| pod.creation_timestamp());
        let template = batch.spec.template.as_ref().map(|raw| raw.to_value());
        let hash = |template: &Value| names::suffix([&*template.to_string()]);
        let restored_status = takeover::restored_status(&batch);
        let array_jobs = batch.spec.array.as_ref().map(|array| {
            let previous = previous_status(&batch, &restored_status);
            array::open_jobs(
                &batch,
                array,
                previous,
                &related,
                max_parallel(&batch, &options),
            )
        });
        let jobs = array_jobs.as_ref().unwrap_or(&batch.spec.jobs);
        Self {
            pods: own_pods_by_job(&batch, jobs, &related),
            array_jobs: array_jobs.unwrap_or_default(),
            source_reads: related.source_reads,
            results: results::store(&batch, related.pages),
            predecessors: related.predecessors,
            has_waiting_dependents: related.has_waiting_dependents,
            template_hash: template.as_ref().map(hash),
            spec: ValidatedSpec::new(&batch.spec, template, related.deployment, &options),
            budget: StatusBudget::of(&batch),
            restored_status,
            jobs: by_name(related.jobs),
            services: by_name(related.services),
            labelled_pods: related.pods,
            undisrupted_pods: related.undisrupted_pods,
            reads: related.reads,
            batch,
            options,
        }
    }

    /// Fails if the spec is invalid or the batch is too large. No new job can start in that case.
    pub(super) fn validate(&self) -> Result<(), Cause> {
        self.spec.as_ref().map_err(Cause::clone)?;
        self.budget.check()
    }

    /// The status on which the next one is based: the status from a backup, or else the stored status.
    pub(super) fn previous_status(&self) -> &RadixBatchStatus {
        previous_status(&self.batch, &self.restored_status)
    }

    /// The items of `spec.jobs`, or the open jobs of an array.
    pub(super) fn job_specs(&self) -> &[BatchJob] {
        match self.batch.spec.array {
            Some(_) => &self.array_jobs,
            None => &self.batch.spec.jobs,
        }
    }

    /// The layout of the batch's array, if it has one.
    pub(super) fn layout(&self) -> Option<Layout> {
        let status = array::status_of(self.previous_status());
        Some(Layout::of(self.batch.spec.array.as_ref()?, status))
    }

    /// Whether the stored status says that the batch is suspended.
    pub(super) fn was_suspended(&self) -> bool {
        conditions::is_true(&self.previous_status().conditions, "Paused")
    }

    pub(super) fn was_completed(&self) -> bool {
        self.previous_status().condition.type_ == Some(BatchPhase::Completed)
    }

    /// The stored status's report that the template has an unknown field, if it is for the current generation.
    pub(super) fn reported_unknown_field(&self) -> Option<Cause> {
        let status = self.batch.status.as_ref()?;
        let is_reported = status.observed_generation == self.batch.metadata.generation
            && status.condition.reason == UNKNOWN_FIELD;
        is_reported.then(|| Cause::new(UNKNOWN_FIELD, &status.condition.message))
    }

    /// Whether `spec.template` has changed since its hash was first stored in the status.
    pub(super) fn is_template_edited(&self) -> bool {
        let status = self.previous_status();
        let first_hash = &status.first_template_hash;
        status.template_edited || (first_hash.is_some() && *first_hash != self.template_hash)
    }
}

fn previous_status<'a>(
    batch: &'a RadixBatch,
    restored: &'a Result<Option<RadixBatchStatus>, Cause>,
) -> &'a RadixBatchStatus {
    static EMPTY: LazyLock<RadixBatchStatus> = LazyLock::new(RadixBatchStatus::default);
    match restored {
        Ok(Some(restored)) => restored,
        _ => batch.status.as_ref().unwrap_or(&EMPTY),
    }
}

/// The most jobs that may run at once.
pub(super) fn max_parallel(batch: &RadixBatch, options: &Options) -> usize {
    let own = batch
        .spec
        .max_parallel
        .map(|limit| limit.try_into().unwrap_or(0));
    match (own.or(options.default_max_parallel), &batch.spec.array) {
        (limit, Some(_)) => limit
            .unwrap_or(DEFAULT_ARRAY_PARALLEL)
            .min(MAX_ARRAY_PARALLEL),
        (limit, None) => limit.unwrap_or(usize::MAX),
    }
}

/// The name of the Job and the Service for the item of `spec.jobs` that is called `job`.
pub(super) fn child_name(batch: &RadixBatch, job: &str) -> String {
    format!("{}-{job}", batch.name())
}

fn by_name<V: MetaExt>(objects: Vec<Arc<V>>) -> HashMap<String, Arc<V>> {
    let with_name = |object: Arc<V>| (V::name(&object).to_owned(), object);
    objects.into_iter().map(with_name).collect()
}

/// Groups the batch's pods by the name of their Job. Anyone can copy the batch's labels, so a pod must also
/// belong to a Job that the batch controls, or that its spec names.
fn own_pods_by_job(
    batch: &RadixBatch,
    jobs: &[BatchJob],
    related: &RelatedObjects,
) -> HashMap<String, Vec<Arc<PodView>>> {
    let in_spec = jobs.iter().map(|job| child_name(batch, &job.name));
    let existing = related.jobs.iter().map(|job| job.name().to_owned());
    let job_names: HashSet<_> = in_spec.chain(existing).collect();
    let mut pods = HashMap::<_, Vec<_>>::new();
    for pod in &related.pods {
        let job = match pod.controller() {
            Some(owner) if owner.kind != "Job" || related.foreign_job_uids.contains(&owner.uid) => {
                None
            }
            Some(owner) => Some(owner.name.clone()),
            // The pod was orphaned when its Job was deleted, and it may still be running.
            None => pod
                .label(JOB_LABEL)
                .map(|job| child_name(batch, job))
                .filter(|job| is_named_after(pod, job)),
        };
        if let Some(job) = job.filter(|job| job_names.contains(job)) {
            pods.entry(job).or_default().push(pod.clone());
        }
    }
    pods
}
