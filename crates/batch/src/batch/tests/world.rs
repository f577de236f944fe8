//! A batch `b` in an in-memory cluster. The tests play the Job controller and the kubelet.

use clap::{Args, Command, FromArgMatches};
use drover_api::batch::{BATCH_UID_ANNOTATION, RUN_ANNOTATION};
use drover_runtime::testing::Admission;

use super::*;
use crate::Options;

/// The controller runs only in [`Self::settle`]. It therefore finds all changes since the last call
/// at once, as it does after an outage.
pub(super) struct World {
    pub(super) cluster: Cluster,
    /// The controller's stored writes in the last call of `settle`.
    history: Vec<Admission>,
    /// The controller's requests in that call, whether they succeeded or not.
    requests: Vec<String>,
    /// The batch's status before that call.
    earlier_status: Value,
}

/// Parses `flags`, and ignores the environment variables that can stand for flags.
pub(super) fn options(flags: &[&str]) -> Options {
    let command = Options::augment_args(Command::new("c").no_binary_name(true));
    let matches = command
        .mut_args(|flag| flag.env(None))
        .get_matches_from(flags);
    Options::from_arg_matches(&matches).unwrap()
}

/// The owner references of an object that has this controller.
pub(super) fn controlled_by(kind: &str, name: &str, uid: &str) -> Value {
    json!([{"apiVersion": "v", "kind": kind, "name": name, "uid": uid, "controller": true}])
}

/// The metadata that the controller's Jobs give their pods.
pub(super) fn kept() -> Value {
    json!({"finalizers": [POD_FINALIZER], "annotations": {BATCH_UID_ANNOTATION: "u", RUN_ANNOTATION: ""}})
}

/// Like [`kept`], for a pod whose `deletionTimestamp` is at `second`.
pub(super) fn deleted_at(second: i64) -> Value {
    with(kept(), "deletionTimestamp", json!(time(second)))
}

/// The methods that change the cluster.
impl World {
    pub(super) fn new(flags: &[&str], spec: Value) -> Self {
        let mut cluster = Cluster::new(|manager| crate::register(manager, options(flags)));
        cluster.create(
            "RadixBatch",
            "b",
            json!({"metadata": {"uid": "u"}, "spec": spec}),
        );
        Self {
            cluster,
            history: Vec::new(),
            requests: Vec::new(),
            earlier_status: Value::Null,
        }
    }

    pub(super) fn inline(jobs: Value) -> Self {
        Self::new(&[], inline_spec(jobs))
    }

    /// A batch that refers to a RadixDeployment which does not exist yet.
    pub(super) fn referring(jobs: Value) -> Self {
        Self::new(&[], referring_spec(jobs))
    }

    pub(super) fn create(mut self, kind: &str, name: &str, object: Value) -> Self {
        self.cluster.create(kind, name, object);
        self
    }

    pub(super) fn patch(mut self, kind: &str, name: &str, patch: Value) -> Self {
        self.cluster.patch(kind, name, patch);
        self
    }

    /// Removes an object, whatever its finalizers.
    pub(super) fn remove(mut self, kind: &str, name: &str) -> Self {
        self.cluster.delete(kind, name);
        if self.cluster.find(kind, name).is_some() {
            self.cluster
                .patch(kind, name, json!({"metadata": {"finalizers": null}}));
        }
        self
    }

    pub(super) fn remove_all(self, kind: &str) -> Self {
        let objects = self.cluster.all(kind);
        objects.iter().fold(self, |world, object| {
            world.remove(kind, object["metadata"]["name"].as_str().unwrap())
        })
    }

    /// Sets a field of the spec, given by a path such as `jobs/0/stop`.
    pub(super) fn set(mut self, path: &str, value: Value) -> Self {
        self.cluster.edit("RadixBatch", "b", |batch| {
            *path
                .split('/')
                .fold(&mut batch["spec"], |at, step| match step.parse::<usize>() {
                    Ok(index) => &mut at[index],
                    Err(_) => &mut at[step],
                }) = value;
        });
        self
    }

    /// Gives the batch a status that an earlier process has stored.
    pub(super) fn with_status(mut self, status: Value) -> Self {
        self.cluster
            .edit("RadixBatch", "b", |batch| batch["status"] = status);
        self
    }

    /// Creates the RadixDeployment to which the batch refers.
    pub(super) fn with_component(self, component: Value) -> Self {
        let spec = json!({"appname": "app", "environment": "dev", "jobs": [component]});
        self.create("RadixDeployment", "d", json!({"spec": spec}))
    }

    pub(super) fn with_service(self, job: &str) -> Self {
        let metadata = json!({"labels": {BATCH_LABEL: "b", JOB_LABEL: job}, "ownerReferences": controlled_by("RadixBatch", "b", "u")});
        self.create(
            "Service",
            &format!("b-{job}"),
            json!({"metadata": metadata}),
        )
    }

    /// Sets the status of the Job of `job`. If the controller has not created that Job, it is created
    /// as Radix would have, with no annotations. A successful Job without a pod gets a successful pod.
    pub(super) fn with_job(mut self, job: &str, mut status: Value) -> Self {
        let name = format!("b-{job}");
        if self.cluster.find("Job", &name).is_none() {
            let metadata = json!({
                "uid": job, "creationTimestamp": time(0), "labels": {BATCH_LABEL: "b", JOB_LABEL: job},
                "ownerReferences": controlled_by("RadixBatch", "b", "u"),
            });
            let spec = json!({"template": {"spec": {"containers": [{"name": "c"}]}}});
            self.cluster
                .create("Job", &name, json!({"metadata": metadata, "spec": spec}));
        }
        let has_succeeded = ["Complete", "SuccessCriteriaMet"]
            .map(ended)
            .contains(&status);
        let metadata = self.pod_metadata(job);
        let is_its_pod =
            |pod: &Value| pod["metadata"]["ownerReferences"] == metadata["ownerReferences"];
        if has_succeeded && !self.cluster.all("Pod").iter().any(is_its_pod) {
            let pod = json!({"metadata": metadata, "status": {"phase": "Succeeded"}});
            self.cluster.create("Pod", &format!("of-{job}"), pod);
        }
        if status["startTime"].is_null() {
            status["startTime"] = json!(time(0));
        }
        self.cluster
            .edit("Job", &name, |job| job["status"] = status);
        self
    }

    fn pod_metadata(&self, job: &str) -> Value {
        let name = format!("b-{job}");
        let stored = self.cluster.find("Job", &name).unwrap_or_default();
        let uid = stored["metadata"]["uid"].as_str().unwrap_or(job);
        json!({
            "labels": {BATCH_LABEL: "b", "batch.kubernetes.io/controller-uid": uid},
            "ownerReferences": controlled_by("Job", &name, uid),
        })
    }

    pub(super) fn with_pod(self, second: i64, status: Value) -> Self {
        self.with_pod_having(second, status, json!({}))
    }

    pub(super) fn with_kept_pod(self, second: i64, status: Value) -> Self {
        self.with_pod_having(second, status, kept())
    }

    /// Creates or changes the pod that the Job `b-x` creates at `second`. The watch sees the status and
    /// the fields of `metadata` in one event. Later pods have lower names: `p99`, `p98` and so on.
    pub(super) fn with_pod_having(mut self, second: i64, status: Value, metadata: Value) -> Self {
        let name = format!("p{}", 99 - second);
        let fill = |pod: &mut Value| {
            pod["status"] = status;
            for (field, value) in metadata.as_object().unwrap() {
                pod["metadata"][field] = value.clone();
            }
        };
        if self.cluster.find("Pod", &name).is_some() {
            self.cluster.edit("Pod", &name, fill);
        } else {
            let mut pod = json!({
                "metadata": with(self.pod_metadata("x"), "creationTimestamp", json!(time(second))),
                "spec": {"restartPolicy": "Never", "containers": [{"name": "injected"}, {"name": "c", "image": "app:1"}]},
            });
            fill(&mut pod);
            self.cluster.create("Pod", &name, pod);
        }
        self.at(second)
    }

    /// Moves the clock to `second`, unless it is already later.
    pub(super) fn at(self, second: i64) -> Self {
        let left = START.as_second() + second - self.cluster.now().as_second();
        self.wait(left.try_into().unwrap_or(0))
    }

    pub(super) fn wait(mut self, seconds: u64) -> Self {
        self.cluster.advance(Duration::from_secs(seconds));
        self
    }

    pub(super) fn refusing(
        mut self,
        verb: Verb,
        kind: &'static str,
        code: u16,
        message: &'static str,
    ) -> Self {
        self.cluster.refuse(verb, kind, code, message);
        self
    }

    /// Refuses the writes to the objects called `name`.
    pub(super) fn refusing_name(mut self, name: &'static str, code: u16, message: &str) -> Self {
        let answer = refusal(code, message);
        self.cluster.admit(move |write| {
            if write.name == name {
                Err(answer.clone())
            } else {
                Ok(())
            }
        });
        self
    }

    /// Ends all refusals, and waits until the refused writes are due again.
    pub(super) fn admitting_all(mut self) -> Self {
        self.cluster.admit_all().advance(LONGEST_BACKOFF);
        self
    }

    #[track_caller]
    pub(super) fn settle(mut self) -> Self {
        self.earlier_status = self.batch()["status"].take();
        self.history = self.cluster.settle().take_writes();
        self.requests = self.cluster.take_requests();
        self
    }

    /// Settles while the API server stores no status, which shows the writes that do not wait for one.
    /// Then ends all refusals, and waits for a second, so that the status is due again.
    #[track_caller]
    pub(super) fn settle_without_status(mut self) -> Self {
        self.cluster.admit(|write| match write.subresource {
            Some(_) => Err(refusal(500, "the status is not stored")),
            None => Ok(()),
        });
        self = self.settle();
        self.cluster.admit_all();
        self.wait(1)
    }

    /// Causes a reconcile a second later, with an event that changes nothing for the batch.
    #[track_caller]
    pub(super) fn reconcile_again(self) -> Self {
        let pod = json!({"metadata": {"labels": {BATCH_LABEL: "b"}}});
        self.wait(1)
            .create("Pod", "other", pod)
            .remove("Pod", "other")
            .settle()
    }
}

/// The methods that read the stored objects.
impl World {
    pub(super) fn batch(&self) -> Value {
        self.cluster.get("RadixBatch", "b")
    }

    pub(super) fn job(&self, job: &str) -> Value {
        self.cluster.get("Job", &format!("b-{job}"))
    }

    pub(super) fn status(&self) -> RadixBatchStatus {
        stored_status(&self.cluster)
    }

    /// The entry of the first job.
    pub(super) fn entry(&self) -> JobStatus {
        self.status().job_statuses.remove(0)
    }

    pub(super) fn phases(&self) -> Vec<JobPhase> {
        self.status()
            .job_statuses
            .iter()
            .map(|entry| entry.phase)
            .collect()
    }

    pub(super) fn true_conditions(&self) -> Vec<String> {
        let conditions = self.status().conditions.into_iter();
        conditions
            .filter(|it| it.is_true())
            .map(|it| it.type_)
            .collect()
    }

    pub(super) fn is_stalled(&self) -> bool {
        drover_core::conditions::is_true(&self.status().conditions, "Stalled")
    }
}

/// The methods that tell what the controller did in the last call of `settle`.
impl World {
    /// The stored writes, except those to pods and to the status.
    pub(super) fn writes(&self) -> Vec<String> {
        let writes = self
            .history
            .iter()
            .filter(|write| write.kind != "Pod" && write.subresource.is_none());
        writes.map(ToString::to_string).collect()
    }

    /// The names of the Jobs that were created.
    pub(super) fn created_jobs(&self) -> Vec<&str> {
        let creates = self
            .history
            .iter()
            .filter(|write| write.verb == Verb::Create && write.kind == "Job");
        creates.map(|write| &*write.name).collect()
    }

    /// For each write to a pod, the finalizers that the pod had afterwards.
    pub(super) fn pod_finalizers(&self) -> Vec<Value> {
        let writes = self.history.iter().filter(|write| write.kind == "Pod");
        writes
            .map(|write| write.object["metadata"]["finalizers"].clone())
            .collect()
    }

    /// The names in the requests that start like `POST jobs`, in alphabetical order.
    pub(super) fn requested(&self, start: &str) -> Vec<&str> {
        let names = self
            .requests
            .iter()
            .filter_map(|request| request.strip_prefix(start));
        let mut names: Vec<_> = names.map(str::trim).collect();
        names.sort_unstable();
        names
    }

    /// The first job's entry, as it was stored at the time of the first write with `verb` to a Job.
    #[track_caller]
    pub(super) fn entry_before(&self, verb: Verb) -> JobStatus {
        let position = self
            .history
            .iter()
            .position(|write| write.verb == verb && write.kind == "Job");
        let earlier = &self.history[..position.expect("there was such a write")];
        let last = earlier.iter().rfind(|write| write.kind == "RadixBatch");
        let status = last.map_or(&self.earlier_status, |write| &write.object["status"]);
        serde_json::from_value(status["jobStatuses"][0].clone()).unwrap()
    }
}
