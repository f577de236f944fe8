//! Reads a batch's children and inputs.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use drover_api::batch::{BatchPhase, JOB_LABEL, RadixBatch, RadixBatchStatus};
use drover_core::{conditions::Cause, job::JobView, meta::MetaExt, pod::PodView};
use drover_runtime::{Cache, Index, Key, Tasks, UNKNOWN_FIELD, Undecodable, names};

use super::{budget::StatusBudget, item::Item, spec::ValidatedSpec};
use crate::{
    inputs::{Reader, Reads},
    model::{ServiceView, disruption::UndisruptedPods, pod::JobPodExt},
    options::Options,
    radix::{RadixDeployment, takeover},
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
        let jobs = self.jobs_by_controller.get(&*batch, batch.uid_str());
        let pods = self.pods_by_batch.get(&*batch, batch.name());
        let reference = batch.spec.radix_deployment_job_ref.as_ref();
        let related = RelatedObjects {
            foreign_jobs: self.foreign_jobs(&batch, &jobs, &pods),
            undisrupted_pods: self.undisrupted_pods.among(&pods),
            jobs,
            services: self.services_by_controller.get(&*batch, batch.uid_str()),
            pods,
            deployment: reference.and_then(|reference| {
                self.deployments
                    .lookup(&Key::beside(&*batch, &reference.name))
            }),
            reads: self.reads.of(&Key::of(&*batch)),
        };
        Observed::new(batch, related, self.options.clone())
    }

    fn foreign_jobs(
        &self,
        batch: &RadixBatch,
        own_jobs: &[Arc<JobView>],
        pods: &[Arc<PodView>],
    ) -> HashSet<String> {
        let own_uids: HashSet<_> = own_jobs.iter().map(|job| job.uid_str()).collect();
        pods.iter()
            .filter_map(|pod| pod.controller())
            .filter(|owner| !own_uids.contains(&*owner.uid))
            .filter_map(|owner| self.jobs.get(&Key::beside(batch, &owner.name)))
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
    pub(super) foreign_jobs: HashSet<String>,
    /// The UIDs of the pods that were seen to end before their deletion.
    pub(super) undisrupted_pods: HashSet<String>,
    pub(super) deployment: Option<Result<Arc<RadixDeployment>, Arc<Undecodable>>>,
    pub(super) reads: Reads,
}

pub(super) struct Observed {
    pub(super) batch: Arc<RadixBatch>,
    pub(super) options: Arc<Options>,
    pub(super) spec: Result<ValidatedSpec, Cause>,
    pub(super) template_hash: Option<String>,
    pub(super) budget: StatusBudget,
    /// The status from a backup, which is used until the batch has a status of its own.
    pub(super) restored_status: Result<Option<RadixBatchStatus>, Cause>,
    /// The Jobs that the batch controls, by name.
    pub(super) jobs: HashMap<String, Arc<JobView>>,
    /// The Services that the batch controls, by name.
    pub(super) services: HashMap<String, Arc<ServiceView>>,
    /// Every pod that is labelled with the batch's name, whoever owns it.
    pub(super) labelled_pods: Vec<Arc<PodView>>,
    /// The batch's own pods by the name of their Job, oldest first.
    pub(super) pods: HashMap<String, Vec<Arc<PodView>>>,
    undisrupted_pods: HashSet<String>,
    pub(super) reads: Reads,
}

impl Observed {
    pub(super) fn new(
        batch: Arc<RadixBatch>,
        mut related: RelatedObjects,
        options: Arc<Options>,
    ) -> Self {
        related
            .pods
            .sort_by_key(|pod| pod.metadata.creation_timestamp.clone());
        let template = batch
            .spec
            .template
            .as_ref()
            .map(|template| template.to_value());
        Self {
            pods: own_pods_by_job(&batch, &related),
            template_hash: template
                .as_ref()
                .map(|template| names::suffix([&*template.to_string()])),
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

    /// The status on which the next one is based: the status from a backup, or else the stored status.
    pub(super) fn previous_status(&self) -> Option<&RadixBatchStatus> {
        match &self.restored_status {
            Ok(Some(restored)) => Some(restored),
            _ => self.batch.status.as_ref(),
        }
    }

    pub(super) fn was_completed(&self) -> bool {
        self.previous_status()
            .is_some_and(|status| status.condition.type_ == Some(BatchPhase::Completed))
    }

    /// The unknown field of the template that the stored status reports for the current generation.
    pub(super) fn reported_unknown_field(&self) -> Option<Cause> {
        let status = self.batch.status.as_ref()?;
        let is_reported = status.observed_generation == self.batch.metadata.generation
            && status.condition.reason == UNKNOWN_FIELD;
        is_reported.then(|| Cause::new(UNKNOWN_FIELD, &status.condition.message))
    }

    /// Whether `spec.template` has changed since its hash was first stored in the status.
    pub(super) fn is_template_edited(&self) -> bool {
        self.previous_status().is_some_and(|status| {
            status.template_edited
                || (status.first_template_hash.is_some()
                    && status.first_template_hash != self.template_hash)
        })
    }

    /// Joins each item of `spec.jobs` with its entry and its children, in the order of the spec.
    pub(super) fn items(&self) -> Vec<Item<'_>> {
        let entries = self
            .previous_status()
            .into_iter()
            .flat_map(|status| &status.job_statuses);
        let entries: HashMap<_, _> = entries.map(|entry| (&entry.name, entry)).collect();
        let component = self.spec.as_ref().ok().and_then(ValidatedSpec::component);
        let can_restart = self.spec.is_ok() && self.budget.check().is_ok();
        let items = self.batch.spec.jobs.iter().map(|spec| {
            let child_name = child_name(&self.batch, &spec.name);
            Item {
                spec,
                component,
                can_restart,
                stored_entry: entries.get(&spec.name).copied(),
                job: self.jobs.get(&child_name).map(|job| &**job),
                service: self.services.get(&child_name).map(|service| &**service),
                pods: self.pods.get(&child_name).map_or(&[], Vec::as_slice),
                outcome: None,
                batch_uid: self.batch.uid_str(),
                undisrupted_pods: &self.undisrupted_pods,
                child_name,
            }
        });
        items.collect()
    }
}

fn child_name(batch: &RadixBatch, job: &str) -> String {
    format!("{}-{job}", batch.name())
}

fn by_name<V: MetaExt>(objects: Vec<Arc<V>>) -> HashMap<String, Arc<V>> {
    objects
        .into_iter()
        .map(|object| (V::name(&object).to_owned(), object))
        .collect()
}

/// Anyone can copy the batch's labels, so a pod must also belong to one of the batch's Jobs.
fn own_pods_by_job(
    batch: &RadixBatch,
    related: &RelatedObjects,
) -> HashMap<String, Vec<Arc<PodView>>> {
    let listed = batch
        .spec
        .jobs
        .iter()
        .map(|job| child_name(batch, &job.name));
    let job_names: HashSet<_> = listed
        .chain(related.jobs.iter().map(|job| job.name().to_owned()))
        .collect();
    let mut pods = HashMap::<_, Vec<_>>::new();
    for pod in &related.pods {
        let job = match pod.controller() {
            Some(owner) => (owner.kind == "Job" && !related.foreign_jobs.contains(&owner.uid))
                .then(|| owner.name.clone()),
            // The pod was orphaned when its Job was deleted, and it may still be running.
            None => pod
                .label(JOB_LABEL)
                .map(|job| child_name(batch, job))
                .filter(|job| pod.is_named_after(job)),
        };
        if let Some(job) = job.filter(|job| job_names.contains(job)) {
            pods.entry(job).or_default().push(pod.clone());
        }
    }
    pods
}
