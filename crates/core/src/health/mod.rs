//! Whether an object is healthy, and if not, why.
//!
//! ```
//! use drover_core::health::{self, Code};
//!
//! let claim = serde_json::json!({
//!     "apiVersion": "v1", "kind": "PersistentVolumeClaim", "status": {"phase": "Lost"},
//! });
//! assert_eq!(health::assess(&claim).unwrap().status, Code::Degraded);
//! ```

mod autoscaler;
mod custom;
mod pods;
mod radix_batch;
mod services;
#[cfg(test)]
mod tests;
mod workloads;

pub use pods::{Lifetime, of_job, of_pod};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

/// A verdict on health. Ordered from best to worst, so the greatest of several sums them up.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Code {
    /// As it should be.
    Healthy,
    /// Stopped on purpose.
    Suspended,
    /// Paused on purpose. For callers' own rules; none here yields it.
    Paused,
    /// Not healthy, but may yet get there.
    Progressing,
    /// Not in the cluster. For callers' own rules; none here yields it.
    Missing,
    /// Failed, or out of time.
    Degraded,
    /// Could not be assessed.
    Unknown,
}

/// A verdict and its cause. Every verdict but `Healthy` has a message.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Health {
    /// The verdict.
    pub status: Code,
    /// Its cause.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

impl Health {
    fn new(status: Code, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
        }
    }

    /// Quotes the object where it says something, and `fallback` where it does not.
    fn quoting(status: Code, message: &str, fallback: &str) -> Self {
        Self::new(
            status,
            if message.is_empty() {
                fallback
            } else {
                message
            },
        )
    }

    fn healthy() -> Self {
        Self::new(Code::Healthy, "")
    }

    fn progressing(message: impl Into<String>) -> Self {
        Self::new(Code::Progressing, message)
    }

    fn being_deleted() -> Self {
        Self::progressing("Pending deletion")
    }

    /// Progressing while the controller has not seen the latest spec.
    fn if_stale(generation: Option<i64>, observed: i64) -> Option<Self> {
        let generation = generation.filter(|generation| *generation > observed)?;
        Some(Self::progressing(format!(
            "generation {generation} has not been observed yet"
        )))
    }
}

/// The health of any object, given as JSON: built-in kinds by their own rules, and every other kind
/// by its conditions. `None` for an object that says nothing of its health, such as a ConfigMap.
pub fn assess(object: &Value) -> Option<Health> {
    let text = |key: &str| object.get(key).and_then(Value::as_str).unwrap_or_default();
    let group = text("apiVersion")
        .split_once('/')
        .map_or("", |(group, _)| group);
    let object = &without_nulls(object);
    let by_conditions = || decode(object).map_or_else(Some, custom::health);
    match (group, text("kind")) {
        ("batch", "Job") => Some(judge(object, |job| of_job(&job))),
        _ if object.pointer("/metadata/deletionTimestamp").is_some() => {
            Some(Health::being_deleted())
        }
        ("", "Pod") => Some(judge(object, |pod| of_pod(&pod, Lifetime::FromSpec))),
        ("", "PersistentVolumeClaim") => Some(judge(object, services::volume_claim)),
        ("", "Service") => Some(judge(object, services::service)),
        ("networking.k8s.io" | "extensions", "Ingress") => {
            Some(judge(object, services::load_balancer))
        }
        ("apiregistration.k8s.io", "APIService") => Some(judge(object, services::api_service)),
        ("apps", "Deployment") => Some(judge(object, workloads::deployment)),
        ("apps", "StatefulSet") => Some(judge(object, workloads::stateful_set)),
        ("apps", "DaemonSet") => Some(judge(object, workloads::daemon_set)),
        ("apps", "ReplicaSet") => Some(judge(object, workloads::replica_set)),
        ("autoscaling", "HorizontalPodAutoscaler") => Some(judge(object, autoscaler::health)),
        ("radix.equinor.com", "RadixBatch") => radix_batch::health(object).or_else(by_conditions),
        _ => by_conditions(),
    }
}

fn judge<T: DeserializeOwned>(object: &Value, rule: impl FnOnce(T) -> Health) -> Health {
    decode(object).map_or_else(|unknown| unknown, rule)
}

fn decode<T: DeserializeOwned>(object: &Value) -> Result<T, Health> {
    serde_path_to_error::deserialize(object)
        .map_err(|error| Health::new(Code::Unknown, format!("cannot read {error}")))
}

/// To the API server a null field is an absent one, and manifests have many.
fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => (fields.iter())
            .filter(|(_, field)| !field.is_null())
            .map(|(key, field)| (key.clone(), without_nulls(field)))
            .collect(),
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        scalar => scalar.clone(),
    }
}
