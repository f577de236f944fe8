//! Deletes the images of deleted snapshots from the registry, once nothing names them.
//!
//! The reconciled object is an [`ImageRecord`]. A Job does the deletion, because only the Jobs have the registry's
//! credentials.

pub(super) mod record;
mod users;

use std::sync::Arc;

use drover_api::sandbox::SandboxSnapshot;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan, Tasks, Write};
use jiff::{SignedDuration, Timestamp};

use self::{
    record::ImageRecord,
    users::{NamesImages, PodScan, ScanRequest, Usage, Users},
};
use super::{
    children::Children,
    outcome::{JobOutcome, ObservedJob},
    render,
};
use crate::{caches::Caches, options::SnapshotOptions, reasons};

const JOB_SUFFIX: &str = "-delete";
const RETRY_INTERVAL: SignedDuration = SignedDuration::from_hours(24);
/// A registry may allow no deletion at all, so the records must not stay for ever.
const MAX_ATTEMPTS: u32 = 7;

/// The cached records.
pub(super) struct Records {
    pub(super) cache: Cache<ImageRecord>,
    by_image: Index<ImageRecord>,
}

impl Records {
    /// The records that list the images of `snapshot`.
    pub(super) fn of_images(&self, snapshot: &SandboxSnapshot) -> Vec<Arc<ImageRecord>> {
        let image = snapshot.containers().first().map(|it| &*it.image_uri);
        let Some((_, tag)) = image.and_then(|it| it.rsplit_once(':')) else {
            return Vec::new();
        };
        let mut records = self.by_image.get(snapshot, tag);
        records.retain(|record| record.data.namespace == Key::of(snapshot).namespace());
        records
    }
}

pub(super) fn register(
    manager: &mut Manager,
    caches: &Caches,
    children: &Children,
    records: &Cache<ImageRecord>,
    options: &SnapshotOptions,
) -> Records {
    let options = Arc::new(options.clone());
    let (namespace, served) = (manager.namespace().map(str::to_owned), options.clone());
    let by_image = records.index_cluster_wide(NamesImages::image_keys);
    let mut builder = manager
        .controller("snapshotimages", records)
        .unsharded()
        .with_predicate(move |record| {
            !served.keeps_images && record.is_served(namespace.as_deref(), &served)
        })
        .owns(&children.jobs)
        .watches(&children.pods, |pod| {
            Some(Key::in_namespace_of(
                pod,
                pod.controller()?.name.strip_suffix(JOB_SUFFIX)?,
            ))
        })
        .watches_changes(&caches.own_pods, records_with_changed_use(&by_image))
        .watches_changes(&caches.pool_pods, records_with_changed_use(&by_image))
        .watches_changes(&caches.sandboxes, records_with_changed_use(&by_image))
        .watches_changes(&caches.pools, records_with_changed_use(&by_image))
        .watches_changes(&caches.snapshots, records_with_changed_use(&by_image));
    let reconciler = ImageCleanup {
        users: Users::index(caches),
        scans: builder.tasks(PodScan(manager.client())),
        children: children.clone(),
        options,
    };
    builder.build(manager, reconciler);
    Records {
        cache: records.clone(),
        by_image,
    }
}

/// Maps a change of an object to the records of the images that the object has begun or ceased to name.
fn records_with_changed_use<V: NamesImages>(
    records: &Index<ImageRecord>,
) -> impl Fn(Option<&Arc<V>>, Option<&Arc<V>>) -> Vec<Key> + use<V> {
    let records = records.clone();
    move |old, new| {
        let [before, after] = [old, new].map(|it| it.map(|it| it.image_keys()).unwrap_or_default());
        let Some(object) = old.or(new).filter(|_| before != after) else {
            return Vec::new();
        };
        let found = before
            .iter()
            .chain(&after)
            .flat_map(|key| records.get(&**object, key));
        found.map(|record| Key::of(&*record)).collect()
    }
}

struct ImageCleanup {
    users: Users,
    scans: Arc<Tasks<PodScan>>,
    children: Children,
    options: Arc<SnapshotOptions>,
}

struct Observed {
    record: Arc<ImageRecord>,
    usage: Usage,
    /// Whether a pod that is not cached names an image, once that has been checked.
    scan: Option<Result<bool, String>>,
    job: Option<ObservedJob>,
    options: Arc<SnapshotOptions>,
}

enum Step<'a> {
    WaitUntil(Option<Timestamp>),
    /// Check the pods of the namespace.
    Scan,
    CreateJob,
    DeleteJob(&'a ObservedJob),
    StoreFailure(&'a ObservedJob, String, Timestamp),
    /// Delete the record, whose images are deleted.
    Finish,
    /// Delete the record, because a snapshot with `deletionPolicy: Retain` names its images.
    Retain,
    /// Delete the record, and leave its images, because the last attempt has failed for this reason.
    Abandon(String),
}

impl Controller for ImageCleanup {
    type Object = ImageRecord;
    type Observed = Observed;
    type Decision<'a> = Step<'a>;

    fn observe(&self, record: Arc<ImageRecord>) -> Observed {
        let job = self
            .children
            .jobs
            .get(&Key::in_namespace_of(&*record, &job_name(&record)));
        let own_job = job.filter(|job| {
            job.controller()
                .is_some_and(|it| it.uid == record.uid_str())
        });
        Observed {
            usage: self.users.usage(&record),
            scan: self
                .scans
                .of(&Key::of(&*record))
                .remove(&())
                .and_then(|it| it.output),
            job: own_job.map(|job| self.children.observe_job(job)),
            options: self.options.clone(),
            record,
        }
    }

    fn decide<'a>(observed: &'a Observed, _: &'a [Failure], now: Timestamp) -> Step<'a> {
        let failure = observed.record.last_failure();
        if let Some(job) = &observed.job {
            return match job.outcome(&observed.options, now) {
                JobOutcome::Succeeded(_) => Step::Finish,
                _ if job.job.is_terminating() => Step::WaitUntil(None),
                JobOutcome::Pending(deadline) if observed.usage == Usage::Unused => {
                    Step::WaitUntil(deadline)
                }
                JobOutcome::Failed(why) | JobOutcome::NotStarted(why)
                    if failure
                        .as_ref()
                        .is_none_or(|it| it.job != job.job.uid_str()) =>
                {
                    Step::StoreFailure(job, why, now)
                }
                _ => Step::DeleteJob(job),
            };
        }
        let retry_at = failure
            .as_ref()
            .and_then(|it| it.time.0.checked_add(RETRY_INTERVAL).ok());
        match (observed.usage, failure) {
            (Usage::InUse, _) => Step::WaitUntil(None),
            (Usage::Retained, _) => Step::Retain,
            (_, Some(failure)) if failure.attempts >= MAX_ATTEMPTS => {
                Step::Abandon(failure.message)
            }
            _ if retry_at.is_some_and(|time| time > now) => Step::WaitUntil(retry_at),
            _ if observed.scan == Some(Ok(false)) => Step::CreateJob,
            _ => Step::Scan,
        }
    }

    fn plan(observed: &Observed, step: &Step<'_>) -> Plan {
        let (record, plan) = (&*observed.record, Plan::default());
        let images = format!(
            "the images of SandboxSnapshot {}/{}",
            record.data.namespace, record.data.snapshot
        );
        let not_deleted = |why: &str| {
            Cause::new(
                reasons::IMAGES_NOT_DELETED,
                format!("{images} are not deleted: {why}"),
            )
        };
        let scan = || {
            let keys = record.image_keys().into_iter().map(String::from).collect();
            [(
                (),
                ScanRequest {
                    namespace: record.data.namespace.clone(),
                    keys,
                },
            )]
        };
        match step {
            _ if record.is_terminating() => plan,
            Step::WaitUntil(deadline) => plan.requeue_at(*deadline),
            Step::Scan => {
                let error = observed.scan.as_ref().and_then(|it| it.as_ref().err());
                plan.run_tasks::<PodScan>(scan())
                    .warn(error.map(|it| not_deleted(it)))
            }
            Step::CreateJob => {
                let (snapshot, images) = (
                    Key::new(&record.data.namespace, &record.data.snapshot),
                    record.tagged_images(),
                );
                let create = render::delete_images(
                    &job_name(record),
                    record,
                    &snapshot,
                    images,
                    &observed.options,
                );
                plan.run_tasks::<PodScan>(scan()).write([create])
            }
            Step::DeleteJob(job) => plan.write([Write::delete(&*job.job)]),
            Step::StoreFailure(job, why, now) => {
                let Cause { reason, message } = not_deleted(why);
                plan.write([record
                    .store_failure(job.job.uid_str(), why, *now)
                    .with_warning(&reason, message)])
            }
            Step::Finish => plan.write([Write::delete(record)
                .with_event(reasons::IMAGES_DELETED, format!("Deleted {images}"))]),
            Step::Retain => plan.write([Write::delete(record)]),
            Step::Abandon(why) => {
                let names = Vec::from_iter(record.tagged_images()).join(", ");
                let Cause { reason, message } = not_deleted(&format!(
                    "{why}; that was the last attempt, so delete them yourself: {names}"
                ));
                plan.write([Write::delete(record).with_warning(&reason, message)])
            }
        }
    }
}

fn job_name(record: &ImageRecord) -> String {
    format!("{}{JOB_SUFFIX}", record.name())
}
