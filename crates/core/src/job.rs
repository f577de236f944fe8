//! [`JobView`], a Job with only the fields that controllers read, which keeps a cache small.

use k8s_openapi::{
    api::batch::v1::Job,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::Resource;
use serde::{Deserialize, Deserializer};

use crate::{
    conditions::{self, Condition},
    pod::PodSpec,
};

/// The fields of a Job that controllers read, without the pod template. It deserializes from a
/// Job's JSON.
#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = Job)]
#[serde(default)]
#[non_exhaustive]
pub struct JobView {
    /// The metadata, without the large parts that [`crate::meta::slim`] drops.
    #[serde(deserialize_with = "crate::meta::slim")]
    pub metadata: ObjectMeta,
    /// Part of the spec.
    pub spec: JobSpec,
    /// Part of the status.
    pub status: JobStatus,
}

/// The fields of a Job's spec that [`JobView`] keeps.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct JobSpec {
    pub suspend: bool,
    pub managed_by: Option<String>,
    pub ttl_seconds_after_finished: Option<i32>,
    /// The name of the first container in the pod template. Admission webhooks may insert other
    /// containers before it in a pod.
    #[serde(rename = "template", deserialize_with = "first_container")]
    pub first_container: String,
}

/// Deserializes a pod template to the name of its first container.
fn first_container<'de, D: Deserializer<'de>>(template: D) -> Result<String, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Template {
        spec: PodSpec,
    }
    Ok(Template::deserialize(template)?
        .spec
        .containers
        .first()
        .map(|first| first.name.clone())
        .unwrap_or_default())
}

/// The fields of a Job's status that [`JobView`] keeps.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct JobStatus {
    pub conditions: Box<[Condition]>,
    pub start_time: Option<Time>,
    pub active: i32,
    pub ready: i32,
    pub failed: i32,
}

impl JobView {
    /// Returns the condition that says that the Job has failed, or will fail once its pods have
    /// stopped.
    pub fn failure(&self) -> Option<&Condition> {
        self.true_condition("Failed")
            .or_else(|| self.true_condition("FailureTarget"))
    }

    /// Returns the condition that says that the Job has succeeded, or will succeed once its pods
    /// have stopped.
    pub fn success(&self) -> Option<&Condition> {
        self.true_condition("Complete")
            .or_else(|| self.true_condition("SuccessCriteriaMet"))
    }

    /// Whether the Job is `Complete` or `Failed`. Its result can be certain earlier, while pods
    /// still run.
    pub fn is_finished(&self) -> bool {
        self.true_condition("Complete")
            .or_else(|| self.true_condition("Failed"))
            .is_some()
    }

    /// Whether `spec.managedBy` names an external controller. Such a Job may have no pods in this
    /// cluster.
    pub fn is_managed_externally(&self) -> bool {
        self.spec
            .managed_by
            .as_ref()
            .is_some_and(|manager| manager != "kubernetes.io/job-controller")
    }

    pub(crate) fn true_condition(&self, type_: &str) -> Option<&Condition> {
        conditions::find_true(&self.status.conditions, type_)
    }
}

impl TryFrom<&Job> for JobView {
    type Error = serde_json::Error;

    fn try_from(job: &Job) -> Result<Self, Self::Error> {
        serde_json::from_value(serde_json::to_value(job)?)
    }
}
