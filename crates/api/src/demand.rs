//! The fields of a pool that is sized by a waiting time, which Pools and CNPools share.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema::is_default;

/// How long a request for a pod may wait. The pool keeps as few idle pods as that allows.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WaitTarget {
    /// The longest wait for a pod to start. With 0, a request must find a ready pod.
    #[schemars(range(min = 0))]
    pub wait_seconds: i32,
    /// The percentage of requests that must wait no longer than waitSeconds. Defaults to 95.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 50, max = 99.99))]
    pub percentile: Option<f64>,
}

/// A summary of the recent requests for pods. A controller that starts continues from it.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DemandStatus {
    /// When a pod was last requested. The rate and the counts are those of that time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_request_time: Option<Time>,
    /// The rate of requests over the last few minutes, in pods per hour.
    #[serde(skip_serializing_if = "is_default")]
    pub pods_per_hour: i32,
    /// The time that each of the latest pods took from its creation until it was ready.
    #[serde(skip_serializing_if = "is_default")]
    pub start_seconds: Vec<i32>,
    /// How many pods were requested, by the number of idle pods that the request needed in order to meet the
    /// target. The key 0 counts the requests for which the rate had predicted enough idle pods. Each count
    /// halves in a day.
    #[serde(skip_serializing_if = "is_default")]
    pub requests_by_idle_pods: BTreeMap<String, f64>,
}
