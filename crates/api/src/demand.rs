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
    /// How many seconds a request may wait for a ready pod. With 0, a pod must be ready when the request arrives.
    #[schemars(range(min = 0))]
    pub wait_seconds: i32,
    /// The percentage of requests that must wait no longer than waitSeconds. Defaults to 95.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 50, max = 99.99))]
    pub percentile: Option<f64>,
}

/// A summary of the recent requests for pods. It lets the estimate survive a restart of the controller.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DemandStatus {
    /// When a pod was last requested. podsPerHour and requestsByIdlePods are as of this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_request_time: Option<Time>,
    /// The rate of requests over the last few minutes, in pods per hour.
    #[serde(skip_serializing_if = "is_default")]
    pub pods_per_hour: i32,
    /// The time that each of the latest pods took from its creation until it was ready.
    #[serde(skip_serializing_if = "is_default")]
    pub start_seconds: Vec<i32>,
    /// A histogram of past requests. Each key is the number of idle pods that a request needed to meet the target,
    /// and each value counts the requested pods. The key 0 counts requests for which the rate predicted enough idle
    /// pods. The counts halve each day.
    #[serde(skip_serializing_if = "is_default")]
    pub requests_by_idle_pods: BTreeMap<String, f64>,
}
