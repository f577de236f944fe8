//! Reads a batch's Jobs, Services and pods from the caches, and the responses to its background reads.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, LazyLock},
};

use drover_api::batch::{BatchPhase, JOB_LABEL, RadixBatch, RadixBatchStatus};
use drover_core::{conditions::Cause, job::JobView, meta::MetaExt, pod::PodView};
use drover_runtime::{Cache, Index, Key, Tasks, UNKNOWN_FIELD, names};
use kube::ResourceExt;
use serde_json::Value;

use super::{budget::StatusBudget, spec::ValidatedSpec};
use crate::{
    inputs::{Reader, Reads},
    model::{ServiceView, disruption::UndisruptedPods, pod::is_named_after},
    options::Options,
    radix::{CachedDeployment, RadixDeployment, takeover},
};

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
        Self {
            pods: own_pods_by_job(&batch, &related),
            template_hash: template.as_ref().map(hash),
            spec: ValidatedSpec::new(&batch.spec, template, related.deployment, &options),
            budget: StatusBudget::of(&batch),
            restored_status: takeover::restored_status(&batch),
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
        static EMPTY: LazyLock<RadixBatchStatus> = LazyLock::new(RadixBatchStatus::default);
        match &self.restored_status {
            Ok(Some(restored)) => restored,
            _ => self.batch.status.as_ref().unwrap_or(&EMPTY),
        }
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
    related: &RelatedObjects,
) -> HashMap<String, Vec<Arc<PodView>>> {
    let in_spec = batch
        .spec
        .jobs
        .iter()
        .map(|job| child_name(batch, &job.name));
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
