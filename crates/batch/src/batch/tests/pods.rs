//! Methods of [`World`] that run the pod of a Job which the controller has created, and read what is left.

use super::*;

impl World {
    /// The pod of `job` exits now with `code` and the termination message `message`, and its Job ends.
    pub(super) fn exit(self, job: &str, code: i32, message: &str) -> Self {
        let reason = if code == 0 { "Completed" } else { "Error" };
        self.end_pod(
            job,
            json!({"exitCode": code, "reason": reason, "message": message}),
        )
    }

    pub(super) fn run_out_of_memory(self, job: &str) -> Self {
        self.end_pod(job, json!({"exitCode": 137, "reason": "OOMKilled"}))
    }

    fn end_pod(mut self, job: &str, exit: Value) -> Self {
        let (stored, now) = (self.job(job), json!(self.cluster.now().to_string()));
        let (name, uid) = (
            format!("b-{job}"),
            stored["metadata"]["uid"].as_str().unwrap(),
        );
        let (phase, mut status) = if exit["exitCode"] == 0 {
            ("Succeeded", ended("Complete"))
        } else {
            ("Failed", out_of_attempts(1))
        };
        let mut pod = stored["spec"]["template"].clone();
        pod["metadata"]["ownerReferences"] = controlled_by("Job", &name, uid);
        let container =
            json!({"name": "c", "state": {"terminated": with(exit, "finishedAt", now.clone())}});
        pod["status"] = json!({"phase": phase, "containerStatuses": [container]});
        status["conditions"][0]["lastTransitionTime"] = now;
        self.cluster.create("Pod", &format!("{name}-{uid}"), pod);
        self.with_job(job, status)
    }

    /// The jobs that have a Job, in alphabetical order.
    pub(super) fn jobs(&self) -> Vec<String> {
        let name = |job: &Value| {
            job["metadata"]["labels"][JOB_LABEL]
                .as_str()
                .unwrap()
                .to_owned()
        };
        self.cluster.all("Job").iter().map(name).collect()
    }

    /// The stored results, by the names of their jobs.
    pub(super) fn results(&self) -> Value {
        let mut pages = self.cluster.all("ConfigMap");
        pages.retain(|page| page["metadata"]["ownerReferences"].is_array());
        pages
            .iter()
            .flat_map(|page| page["data"].as_object().cloned().unwrap_or_default())
            .collect()
    }
}
